"""The distribution of a conditional's variables given draws of their parents: samples and probabilities."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import Expression
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.density.finite_families import FINITE_FAMILIES, build_probabilities
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.network import CONSTANT, ContinuousNetwork
from prmdb.ground.continuous.validation import build_missing_case_error, check_requirements, list_case_requirements

# Maps variable ids to a matrix with a row for each of them, and a column for each draw.
type GetValues = Callable[[IntArray], FloatArray]


class CaseSampler:
    """Evaluates the cases of `rule`. Each method takes `rule` again, or any selection of its rows.

    Args:
        is_for_sums: Only `compute_probabilities` is called, and its results need no relative precision.
    """

    def __init__(self, network: ContinuousNetwork, rule: Conditional, *, is_for_sums: bool = False) -> None:
        self.network, self._is_for_sums = network, is_for_sums
        self._compiled_cases = []
        for case in rule.cases:
            requirements, family = list_case_requirements(rule.block, case), FINITE_FAMILIES.get(case.family)
            outputs: Sequence[Expression] = case.arguments
            if family:
                build_outputs = (
                    partial(build_probabilities, case.family) if is_for_sums else family.build_log_probabilities
                )
                outputs = build_outputs(case.arguments, rule.block.state_labels)
            evaluator = Evaluator([case.condition, *(requirement.value for requirement in requirements), *outputs])
            self._compiled_cases.append((case.family, requirements, evaluator))

    def iter_cases(self, rule: Conditional, get_values: GetValues) -> Iterator[tuple[str, Any, list[Any]]]:
        """Yield each case's family, the mask of where it applies, and its arguments or its log probabilities."""
        is_pending: Any = np.True_
        for family, requirements, evaluator in self._compiled_cases:
            condition, *results = rule.evaluate_expressions(evaluator, self.network.parameters, get_values)
            is_active, is_pending = is_pending & (condition == 1), is_pending & (condition != 1)
            check_requirements(self.network, rule, requirements, results[: len(requirements)], is_active)
            outputs = results[len(requirements) :]
            # 1 is valid as every argument, so it stands in where another case applies.
            yield (
                family,
                is_active,
                outputs if is_active.all() else [np.where(is_active, output, 1) for output in outputs],
            )
        if is_pending.any():
            index = np.broadcast_arrays(is_pending, rule.variables[:, None])[0].any(axis=1).argmax()
            raise build_missing_case_error(self.network, rule.variables[index])

    def draw_values(self, rule: Conditional, get_values: GetValues, draw_count: int, rng: np.random.Generator) -> Any:
        """Return one draw of each variable for each draw of its parents."""
        shape = (len(rule.variables), draw_count)
        result: Any = np.nan
        for family, is_active, outputs in self.iter_cases(rule, get_values):
            if family == CONSTANT:
                (values,) = outputs
            elif family in NUMERIC_FAMILIES:
                values = NUMERIC_FAMILIES[family].draw_values(rng, shape, *outputs)
            else:
                remaining_mass, indices = rng.random(shape), np.zeros(shape, np.int32)
                for log_probability in outputs[:-1]:
                    remaining_mass -= np.exp(log_probability)
                    indices += remaining_mass >= 0
                values = rule.block.state_values[indices]
            result = values if is_active.all() else np.where(is_active, values, result)
        return np.broadcast_to(result, shape)

    def compute_probabilities(self, rule: Conditional, get_values: GetValues) -> list[Any]:
        """Return the probability of each state of a variable with declared states, for each draw of its parents."""
        probabilities: list[Any] = [0.0] * len(rule.block.state_values)
        for _, is_active, outputs in self.iter_cases(rule, get_values):
            masses = outputs if self._is_for_sums else [np.exp(log_probability) for log_probability in outputs]
            if is_active.all():
                return masses
            probabilities = [
                np.where(is_active, mass, other) for mass, other in zip(masses, probabilities, strict=True)
            ]
        return probabilities
