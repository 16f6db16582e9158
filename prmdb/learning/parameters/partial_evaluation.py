"""Partial evaluation of a CPD in NumPy: the subexpressions that read no parameter are computed once for a fit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import BoolArray, FloatArray
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import make_column
from prmdb.density.finite_families import FINITE_FAMILIES
from prmdb.ir.array_evaluation import ArrayEvaluator, ArrayInput
from prmdb.ir.array_types import BOOLEAN, DOUBLE, NotEvaluableError, TypedArray, require_evaluable
from prmdb.ir.cpd_evaluation import (
    CACHE_BATCH_CELLS,
    ParentConfigurations,
    build_weight_columns,
    load_array_input,
    select_configurations,
    should_use_arrays,
    write_log_probabilities,
)
from prmdb.ir.domains import format_state, make_domain
from prmdb.ir.templates import ChildState, DiscreteDomain, FactorTemplate, ParametricCase, StochasticCpd
from prmdb.skeleton.rows import get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class PartiallyEvaluatedCpd:
    """The CPD of `template` in `configurations`, as a function of the values of the symbols `parameters`.

    Attributes:
        cache_bytes: An estimate of the memory of the cached subexpressions.
    """

    def __init__(
        self, template: FactorTemplate, configurations: ParentConfigurations, parameters: Sequence[Any]
    ) -> None:
        domain = make_domain(template.declared_states or ())
        self._cases, self._parameters = _compile_cases(template, domain), parameters
        self._columns = {
            f"{index}.{name}": column for index, case in enumerate(self._cases) for name, column in case.columns.items()
        }
        self._shape = state_count, size = len(domain.values), configurations.size
        self._batches, self.cache_bytes = list[tuple[slice, _CachingEvaluator]](), 0
        if not should_use_arrays(self._columns, state_count * size):
            return
        invariants = _find_invariants(self._columns.values(), parameters)
        for node in invariants:
            if symbols := [get_symbol(part) for part in node.find_all(exp.Placeholder)]:
                self.cache_bytes += 8 * size * (state_count if ChildState() in symbols else 1)
        node_ids, batch_size = frozenset(map(id, invariants)), max(1, CACHE_BATCH_CELLS // state_count)
        for start in range(0, size, batch_size):
            rows = slice(start, min(start + batch_size, size))
            self._batches.append((rows, _CachingEvaluator(configurations, rows, domain, node_ids)))

    def evaluate_points(self, points: FloatArray) -> FloatArray | None:
        """Return the log probabilities by row of `points`, configuration and state, with configurations contiguous.

        The result is None if the CPD needs a statement, or is invalid at one of `points`.
        """
        if not self._batches:
            return None
        logs = np.empty((len(points), *self._shape))
        point_count = max(1, CACHE_BATCH_CELLS // logs[0].size)
        for rows, evaluator in self._batches:
            for start in range(0, len(points), point_count):
                indices = slice(start, start + point_count)
                evaluator.parameter_values = dict(
                    zip(self._parameters, points[indices].T[..., None, None], strict=True)
                )
                try:
                    values = evaluator.evaluate_expressions(self._columns, allow_rounding=True)
                    self._write_cases(iter(values.values()), logs[indices, :, rows])
                except NotEvaluableError:
                    return None
        return logs.swapaxes(1, 2)

    def _write_cases(self, values: Iterator[TypedArray], output: FloatArray) -> None:
        """Write the log probabilities of the first case that applies, given the `values` of all the cases' columns."""
        is_pending: Any = np.True_
        for case in self._cases:
            condition, *arguments = islice(values, len(case.columns))
            require_evaluable(condition.type == BOOLEAN)
            is_active, is_pending = is_pending & (condition.data == 1), is_pending & (condition.data != 1)
            logs = output if is_active.all() else np.empty_like(output)
            is_invalid = case.write_logs([argument.data for argument in arguments], logs)
            require_evaluable(not (is_invalid & is_active).any())
            if logs is not output:
                np.copyto(output, logs, where=is_active)
            if not is_pending.any():
                return
        raise NotEvaluableError


class _CompiledCase:
    """A case of a CPD. `columns` has its condition, and then the arguments of its distribution."""

    def __init__(self, case: ParametricCase, domain: DiscreteDomain) -> None:
        self.columns = {"condition": case.condition or build.literal(True)}
        self._evaluator: Evaluator | None = None
        if case.family == "weights":
            self.columns |= build_weight_columns(*case.arguments)
            return
        self.columns |= {f"argument{index}": argument for index, argument in enumerate(case.arguments)}
        family, labels = FINITE_FAMILIES[case.family], list(map(format_state, domain.values))
        leaves = list(map(make_column, range(len(case.arguments))))
        self._requirements = family.list_requirements(leaves, labels)
        required_values = [requirement.value for requirement in self._requirements]
        self._evaluator = Evaluator([*family.build_log_probabilities(leaves, labels), *required_values])

    def write_logs(self, arguments: Sequence[Any], output: FloatArray) -> BoolArray:
        """Write the log probabilities to `output`, and return the configurations in which they cannot be used."""
        if not self._evaluator:
            weights, exponents, normalizations = arguments
            return write_log_probabilities(weights, exponents, normalizations, output)
        results, state_count = self._evaluator(lambda leaf: arguments[leaf.value]), output.shape[1]
        for index, logs in enumerate(results[:state_count]):
            output[:, index, None] = logs
        # The far tail of a Poisson underflows here, and does not in SQL.
        is_invalid = ~np.isfinite(output).all(axis=1, keepdims=True)
        for requirement, value in zip(self._requirements, results[state_count:], strict=True):
            is_invalid |= ~requirement.constraint.is_satisfied(value)
        return is_invalid


def _compile_cases(template: FactorTemplate, domain: DiscreteDomain) -> list[_CompiledCase]:
    """Return the cases of `template` by family, since the SQL of a Poisson or an ordered logit needs a statement."""
    assert isinstance(template.cpd, StochasticCpd)
    cases = template.cpd.get_cases()
    if any(case.family not in FINITE_FAMILIES for case in cases):
        cases = template.cpd._replace(cases=()).get_cases()
    return [_CompiledCase(case, domain) for case in cases]


class _CachingEvaluator(ArrayEvaluator):
    """Evaluates the `rows` of `configurations`, and keeps the values of the nodes whose `id` is in `node_ids`."""

    def __init__(
        self, configurations: ParentConfigurations, rows: slice, domain: DiscreteDomain, node_ids: frozenset[int]
    ) -> None:
        super().__init__(partial(_load_rows, configurations, rows, domain))
        self.parameter_values: Mapping[Any, FloatArray] = {}
        self._node_ids = node_ids
        self._cache: dict[tuple[int, bool], TypedArray] = {}

    def _load_input(self, symbol: Any) -> TypedArray:
        if symbol in self.parameter_values:
            return TypedArray(self.parameter_values[symbol], DOUBLE)
        return super()._load_input(symbol)

    def evaluate_node(self, node: SqlExpr, allow_rounding: bool = False) -> TypedArray:
        if id(node) not in self._node_ids:
            return super().evaluate_node(node, allow_rounding)
        if (key := (id(node), allow_rounding)) not in self._cache:
            self._cache[key] = super().evaluate_node(node, allow_rounding)
        return self._cache[key]


def _load_rows(configurations: ParentConfigurations, rows: slice, domain: DiscreteDomain, symbol: Any) -> ArrayInput:
    return load_array_input(select_configurations(configurations, np.arange(rows.start, rows.stop)), domain, symbol)


def _find_invariants(roots: Iterable[SqlExpr], parameters: Sequence[Any]) -> list[SqlExpr]:
    """Return the largest subexpressions of `roots` that read none of `parameters`."""
    pending, invariants, varying_ids, symbols = list(roots), [], set(), set(parameters)
    for root in pending:
        # In reverse breadth-first order, a node's operands precede it.
        for node in reversed(list(root.walk())):
            if get_symbol(node) in symbols or any(id(operand) in varying_ids for operand in node.iter_expressions()):
                varying_ids.add(id(node))
    while pending:
        # A branch of a CASE is no expression, but a pair of them.
        if id(node := pending.pop()) in varying_ids or isinstance(node, exp.If):
            pending += node.iter_expressions()
        else:
            invariants.append(node)
    return invariants
