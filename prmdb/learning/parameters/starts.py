"""Starting points for EM that break the symmetry between the states of hidden attributes."""

from collections.abc import Iterator

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.ir.templates import FactorTemplate, ParentRef
from prmdb.learning.parameters.marking import find_marked_parents
from prmdb.learning.parameters.problem import LearningProblem, ParameterValues
from prmdb.learning.parameters.tables import LearnedTable
from prmdb.skeleton.rows import find_symbols

_SCALING_ITERATIONS = 5


class StartGenerator:
    """Draws starting points. `is_blank` is whether the model has a hidden attribute and a table without a `p`."""

    def __init__(self, learning_problem: LearningProblem, seed: int) -> None:
        self.learning_problem, self.generator = learning_problem, np.random.default_rng(seed)
        hidden_nodes = set(learning_problem.find_hidden_templates())
        self.has_hidden = bool(hidden_nodes)
        self.is_blank = self.has_hidden and any(
            table.keys and not table.attribute.cases for table in learning_problem.tables.all
        )
        # By table, and by the index of each parent that reads hidden attributes: those attributes.
        self.hidden_parents = [dict[int, frozenset[FactorTemplate]]() for _ in learning_problem.tables.all]
        for template in learning_problem.tables.is_table_row:
            for mark, expression in find_marked_parents(template.get_expressions()[0]).items():
                if templates := hidden_nodes.intersection(
                    parent.template for parent in find_symbols(expression, ParentRef)
                ):
                    self.hidden_parents[mark.table - 1][mark.parent] = frozenset(templates)

    def draw_first(self) -> ParameterValues:
        """Return the model as written, with its blank tables drawn at random."""
        start, tables = self.learning_problem.get_initial_point(), self.learning_problem.tables
        if not self.is_blank:
            return start
        noise = self.generator.standard_normal(tables.size)
        for table in tables.all:
            table.get_rows(noise)[:] *= (not table.attribute.cases) if table.keys[1:] else 0.1
        return start._replace(entries=tables.normalize_logs(start.entries + noise))

    def draw_others(self, counts: FloatArray, pair_count: int) -> Iterator[ParameterValues]:
        """Yield antithetic pairs around the model as written. Blank tables centre on the frequencies in `counts`."""
        centre, tables = self.learning_problem.get_initial_point(), self.learning_problem.tables
        for table, pooled in zip(tables.all, tables.pool_rows(counts), strict=True):
            if not table.attribute.cases:
                table.get_rows(centre.entries)[:] = np.log(pooled)
        for _ in range(pair_count):
            yield from self.perturb_point(centre, 1.0)

    def perturb_point(self, centre: ParameterValues, amplitude: float) -> Iterator[ParameterValues]:
        """Yield `centre` plus random noise, and then `centre` minus that noise."""
        parameters, tables, values = (
            self.learning_problem.parameters,
            self.learning_problem.tables,
            centre.parameter_state.values,
        )
        noises = list(map(self._draw_table_noise, tables.all, self.hidden_parents, strict=True))
        unit_information = parameters.compute_unit_information(centre.parameter_state)
        step = (
            0.3
            * amplitude
            * self.generator.standard_normal(len(unit_information))
            / np.sqrt(np.where(unit_information > 0, unit_information, 1))
        )
        # A parameter that changes no probability stays, unless it is 0 and may be multiplied by another.
        is_read = np.isin(
            np.arange(len(unit_information)), concat_ints(*(cpd.parameter_indices for cpd in parameters.cpds))
        )
        step *= is_read & ~parameters.is_discontinuous & ((unit_information > 0) | (values == 0))
        # The sign of a coefficient gives a hidden attribute its meaning, so no start changes it.
        step = np.where(values == 0, step, np.clip(step, -0.7 * abs(values), 0.7 * abs(values)))
        for sign in (1, -1):
            candidates = (parameters.evaluate_values(values + sign * step / 4**reduction) for reduction in range(4))
            entries = centre.entries.copy()
            for table, noise in zip(tables.all, noises, strict=True):
                scale = sign * amplitude * (0.7 if table.attribute.cases else 1)
                table.get_rows(entries)[:] = _add_noise(table.get_rows(entries), scale * noise)
            yield ParameterValues(next(filter(None, candidates), centre.parameter_state), entries)

    def _draw_table_noise(
        self, table: LearnedTable, hidden_parents: dict[int, frozenset[FactorTemplate]]
    ) -> FloatArray:
        """Between several hidden parents the noise is an interaction: a main effect would empty all states but one."""
        noise = self.generator.standard_normal((len(table.keys), len(table.states)))
        if len(hidden_parents) < 2 or len(table.keys) < 2:
            return noise * (1 if table.keys[1:] else 0.1)
        pairs = [
            (first, second)
            for first, first_nodes in hidden_parents.items()
            for second, second_nodes in hidden_parents.items()
            if first < second and first_nodes == second_nodes
        ]
        if pairs:
            # One attribute on two instances: the clusters of a graph show in whether the two states are equal.
            equal_counts = np.array([sum(key[first] == key[second] for first, second in pairs) for key in table.keys])
            noise = np.outer(equal_counts, _standardize_noise(noise[:1])) + 0.1 * noise
        for index in hidden_parents:
            codes = _factorize_keys([key[:index] + key[index + 1 :] for key in table.keys])
            totals = np.column_stack([np.bincount(codes, column) for column in noise.T])
            noise -= (totals / np.bincount(codes)[:, None])[codes]
        return 0.6 * _standardize_noise(noise)


def _factorize_keys(keys: list[tuple[object, ...]]) -> IntArray:
    codes = {key: code for code, key in enumerate(dict.fromkeys(keys))}
    return concat_ints([codes[key] for key in keys])


def _standardize_noise(noise: FloatArray) -> FloatArray:
    """Centre each row, and scale the whole to a root mean square of 1."""
    centred = noise - noise.mean(axis=1, keepdims=True)
    return centred / max(float(centred.std()), 1e-9)


def _add_noise(logs: FloatArray, noise: FloatArray) -> FloatArray:
    """Add `noise` to a table of log probabilities. Proportional fitting keeps the mean of several rows unchanged."""
    probabilities = np.exp(logs + noise)
    for _ in range(_SCALING_ITERATIONS if len(logs) > 1 else 0):
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        probabilities *= np.exp(logs).sum(axis=0) / probabilities.sum(axis=0)
    return np.log(probabilities / probabilities.sum(axis=1, keepdims=True))
