"""The learning problem on one ground network: its parameters and tables, their prior, and the M-step of EM."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.ground.grounder import Grounding
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, StochasticCpd
from prmdb.learning.parameters.marking import TableName, find_parameters, find_structural_parameters
from prmdb.learning.parameters.parameters import NamedParameters, ParameterState
from prmdb.learning.parameters.tables import CptLayouts, LearnedTables, RowKey
from prmdb.model.spec import ModelSpec

# A starting table is moved this far towards uniform, so that no observation is impossible under it.
_INITIAL_SMOOTHING = 1e-3


class ParameterValues(NamedTuple):
    """A point in parameter space: the state of the named parameters, and the log of each table entry."""

    parameter_state: ParameterState
    entries: FloatArray

    def to_vector(self) -> FloatArray:
        return np.concatenate([self.parameter_state.values, self.entries])


class NamedValues(NamedTuple):
    """Parameter values and table rows keyed by name, which are valid for any grounding of the model."""

    parameters: Mapping[str, float]
    tables: Mapping[TableName, Mapping[RowKey, FloatArray]]


class LearningProblem:
    """All that is fitted in one ground network. `fixed_parameters` determine its structure, and so cannot be fitted."""

    def __init__(self, model: ModelSpec, graph: TemplateGraph, grounding: Grounding, cpt_layouts: CptLayouts) -> None:
        self.graph, self.grounding, self.cpt_layouts, database = graph, grounding, cpt_layouts, graph.skeleton.database
        computed = (
            expression
            for template in graph.templates
            if isinstance(template.cpd, DeterministicCpd)
            for expression in template.get_expressions()
        )
        self.fixed_parameters = find_structural_parameters(model) | find_parameters(*computed)
        self.tables = LearnedTables(database, model, cpt_layouts)
        free = {name: float(value) for name, value in model.parameters.items() if name not in self.fixed_parameters}
        self.parameters = NamedParameters(
            database, cpt_layouts, self.tables.is_table_row, free, grounding.network.tables
        )

    def find_hidden_templates(self) -> list[FactorTemplate]:
        """Return the stochastic templates that are observed on no row and are ancestors of an observation."""
        network = self.grounding.network
        is_observed = network.observed >= 0
        template_ids = np.setdiff1d(
            network.template_ids[network.find_ancestors(is_observed)], network.template_ids[is_observed]
        )
        return [
            network.templates[template_id]
            for template_id in template_ids
            if isinstance(network.templates[template_id].cpd, StochasticCpd)
            and not network.templates[template_id].is_shared
        ]

    def get_initial_point(self) -> ParameterValues:
        """Return the values written in the model, with the tables smoothed slightly toward uniform."""
        tables = self.tables
        probabilities = np.exp(
            tables.compute_log_probabilities(
                tables.sum_cells(np.exp(np.minimum(self.grounding.network.tables, 0))) + 1e-300
            )
        )
        return ParameterValues(
            self.parameters.initial_state,
            np.log((1 - _INITIAL_SMOOTHING) * probabilities + _INITIAL_SMOOTHING * tables.prior),
        )

    def get_fitted_cells(self) -> IntArray:
        """Return the indices of the ground tables' cells that depend on an unknown."""
        return concat_ints(self.tables.cell_indices, *(cpd.cell_indices for cpd in self.parameters.cpds))

    def evaluate_vector(self, vector: FloatArray) -> ParameterValues | None:
        """Convert `vector` to a point with normalized tables, or return None if its parameter values are invalid."""
        values, entries = np.split(vector, [len(self.parameters.names)])
        parameter_state = self.parameters.evaluate_values(values)
        return parameter_state and ParameterValues(parameter_state, self.tables.normalize_logs(entries))

    def build_ground_tables(self, point: ParameterValues) -> FloatArray:
        """Return the ground network's log tables under `point`."""
        cells = self.grounding.network.tables.copy()
        for cpd, logs in zip(self.parameters.cpds, point.parameter_state.logs, strict=True):
            cells[cpd.cell_indices] = logs
        cells[self.tables.cell_indices] = point.entries[self.tables.entries]
        if self.grounding.frequency_factors:
            self.grounding.frequency_factors.update_tables(cells)
        return cells

    def weight_counts(self, counts: FloatArray) -> FloatArray:
        """Return the expected `counts` of the ground tables' cells, each multiplied by the frequency of its rows."""
        return factors.weight_counts(counts) if (factors := self.grounding.frequency_factors) else counts

    def build_grounding(self, point: ParameterValues) -> Grounding:
        return self.grounding._replace(network=self.grounding.network._replace(tables=self.build_ground_tables(point)))

    def compute_log_prior(self, point: ParameterValues) -> float:
        return self.parameters.compute_log_prior(point.parameter_state) + float(self.tables.prior @ point.entries)

    def maximize_entries(self, counts: FloatArray) -> FloatArray:
        return self.tables.compute_log_probabilities(self.tables.sum_cells(counts) + self.tables.prior)

    def run_m_step(self, point: ParameterValues, counts: FloatArray) -> ParameterValues:
        return ParameterValues(self.parameters.run_m_step(point.parameter_state, counts), self.maximize_entries(counts))

    def pool_unseen_rows(self, point: ParameterValues, counts: FloatArray) -> ParameterValues:
        """Give a row that no observation uses its table's pooled distribution.

        A row with an expected count n below 1 gets the weight 1 - n of it, so the result is continuous in `counts`.
        """
        entries, row_counts = point.entries.copy(), self.tables.sum_rows(self.tables.sum_cells(counts))
        for table, pooled in zip(self.tables.all, self.tables.pool_rows(counts), strict=True):
            logs, weights = table.get_rows(entries), table.get_rows(row_counts)
            is_unseen = weights[:, 0] < 1 - 1e-6
            weights = weights[is_unseen]
            logs[is_unseen] = np.log(weights * np.exp(logs[is_unseen]) + (1 - weights) * pooled)
        return point._replace(entries=entries)

    def get_named_values(self, point: ParameterValues) -> NamedValues:
        """Return the values of `point`, keyed by parameter name and by table row."""
        probabilities = np.exp(point.entries)
        return NamedValues(
            dict(zip(self.parameters.names, point.parameter_state.values.tolist(), strict=True)),
            {
                table.name: dict(zip(table.keys, table.get_rows(probabilities), strict=True))
                for table in self.tables.all
            },
        )

    def restore_point(self, named_values: NamedValues, pooled_rows: Sequence[FloatArray] = ()) -> ParameterValues:
        """Convert `named_values` from a previous fit to a point. Missing or invalid values keep their initial
        values, except that a missing row of a table gets that table's entry in `pooled_rows`, if it has one.
        """
        start = self.get_initial_point()
        for table, pooled in zip(self.tables.all, pooled_rows, strict=False):
            table.get_rows(start.entries)[:] = np.log(pooled)
        for table in self.tables.all:
            for row, key in zip(table.get_rows(start.entries), table.keys, strict=True):
                if key in named_values.tables[table.name]:
                    row[:] = np.log(named_values.tables[table.name][key])
        values = list(
            map(named_values.parameters.get, self.parameters.names, start.parameter_state.values.tolist(), strict=False)
        )
        return start._replace(
            parameter_state=self.parameters.evaluate_values(np.array(values, float)) or start.parameter_state
        )
