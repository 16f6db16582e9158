"""The terms of a compiled total on a ground network, and their assembly into `LinearTotals`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, hstack

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ints, expand_segments
from prmdb.budget import MemoryLimitError
from prmdb.compiler.aggregates import SumTerms
from prmdb.compiler.grouping import Grouping
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.totals import LinearForm, TotalTarget, compile_total
from prmdb.engines.elimination.conflicts import ZeroProbabilityError, explain_conflict
from prmdb.engines.results import NumericSummary, fetch_target_keys
from prmdb.engines.settings import EngineSettings
from prmdb.engines.totals.linear import LinearTotals, TotalEstimates
from prmdb.errors import RefusedError
from prmdb.ground.aggregates.numbers import convert_to_fractions
from prmdb.ground.grounder import Grounding
from prmdb.ground.row_tables import RowTables
from prmdb.planner.planner import can_eliminate_or_sample_in_numpy
from prmdb.planner.problem import check_and_ground
from prmdb.planner.totals import TotalsPlan
from prmdb.skeleton.rows import Relation
from prmdb_sql.option_names import quote_option
from prmdb_sql.types import is_numeric


class UncertainDenominatorError(RefusedError):
    """A total's denominator is random, so the total is not linear."""


class GroundSum(NamedTuple):
    """The terms of one count or sum, with one on each row of `relation`.

    Attributes:
        owner_rows: The row that each term is summed into, or -1.
        instance_indices: The instance of the total that each term belongs to, or -1.
        weights: A sparse array of slots by rows, with the values of the uncertain terms.
        constants: The value of each certain term, and 0 for the others.
        variables: The variables that the terms of the instances read.
    """

    relation: Relation
    owner_rows: IntArray
    instance_indices: IntArray
    weights: Any
    constants: FloatArray
    variables: IntArray


class TotalColumns(NamedTuple):
    """Columns of `LinearTotals`, with their `denominators` in place of scales. Those of a total with a base add up."""

    weights: Any
    constants: FloatArray
    denominators: FloatArray
    bases: IntArray


class GroundTotal:
    """A total on a ground network.

    Attributes:
        rows: The row of each instance.
        keys: The key of each instance, as `fetch_target_keys` returns it.
        sums: The terms of each distinct count or sum in the total.
        variables: The variables that those terms read.

    Raises:
        UncertainDenominatorError: If a term of the denominator is uncertain.
    """

    def __init__(self, grounding: Grounding, total: TotalTarget) -> None:
        self.grounding, self.total = grounding, total
        self.rows, self.keys = fetch_target_keys(grounding, total.instances)
        joins = [join for terms in total.list_sums() for join in (terms.join, *terms.owner_chain)]
        row_tables = RowTables(grounding.row_tables.database, joins, ())
        self.sums = {terms: self._ground_sum(terms, row_tables) for terms in total.list_sums()}
        if any(self.sums[terms].weights.nnz for _, terms in total.denominator.sums):
            fix = f"ask for the numerator and the denominator separately, or leave out {quote_option('summary')}"
            raise UncertainDenominatorError(total.instances.text, "the number that it divides by is uncertain", fix)
        self.variables = concat_ints(*(ground_sum.variables for ground_sum in self.sums.values()))

    def _ground_sum(self, terms: SumTerms, row_tables: RowTables) -> GroundSum:
        network, relation = self.grounding.network, terms.join.source
        instance_owners = row_tables.resolve_target_rows(self.total.instances.template.relation, terms.owner_chain)
        owner_instances = np.full(row_tables[terms.join.target].row_count + 1, -1)
        owner_instances[instance_owners[self.rows]] = np.arange(len(self.rows))
        owner_instances[-1] = -1
        owner_rows = row_tables.resolve_target_rows(relation, (terms.join,))
        instance_indices = owner_instances[owner_rows]

        block = self.grounding.variable_blocks[terms.template]
        is_number = block.states.sql_type == "BOOLEAN" or is_numeric(block.states.sql_type)
        if not is_number or not all(value is None or math.isfinite(value) for value in block.states.values):
            convert_to_fractions(terms.template, block.states)
        # A NULL term adds nothing.
        values = np.nan_to_num(np.array([*block.states.values, None], float))[block.domains]
        rows = np.flatnonzero(instance_indices >= 0)
        block = block.select_rows(rows)
        observed_states = np.append(network.observed, 0)[block.variables]
        is_uncertain = (observed_states < 0) & (block.sizes > 1)
        constants = np.zeros(len(instance_indices))
        constants[rows] = values[block.starts + np.maximum(observed_states, 0) * (block.sizes > 1)] * ~is_uncertain
        indices, states = expand_segments(block.sizes * is_uncertain)
        slot_starts = compute_offsets(network.cardinalities)
        entries = slot_starts[block.variables[indices]] + states, rows[indices]
        weights = csr_array((values[block.starts[indices] + states], entries), (slot_starts[-1], len(constants)))
        weights.eliminate_zeros()
        variables = block.variables[block.variables >= 0]
        return GroundSum(relation, owner_rows, instance_indices, weights, constants, variables)

    def combine_terms(self, incidence_arrays: Sequence[Any], bases: IntArray) -> TotalColumns:
        """Return a column for each of `bases`.

        Args:
            incidence_arrays: For each of `sums`, a sparse array with how often each term counts in each column.
        """
        incidences = dict(zip(self.sums, incidence_arrays, strict=True))

        def sum_constants(form: LinearForm) -> FloatArray:
            parts = (weight * (self.sums[terms].constants @ incidences[terms]) for weight, terms in form.sums)
            return sum(parts, np.where(bases < 0, float(form.constant), 0.0))

        weights = csr_array((int(self.grounding.network.cardinalities.sum()), len(bases)))
        for weight, terms in self.total.numerator.sums:
            weights += weight * (self.sums[terms].weights @ incidences[terms])
        return TotalColumns(weights, sum_constants(self.total.numerator), sum_constants(self.total.denominator), bases)

    def build_instance_columns(self) -> TotalColumns:
        """Return a column for each instance."""
        return self.combine_terms(
            [build_incidence_array(ground_sum.instance_indices, len(self.rows)) for ground_sum in self.sums.values()],
            np.full(len(self.rows), -1),
        )


def build_incidence_array(columns: IntArray, column_count: int) -> Any:
    """Return a sparse array whose row i has a 1 in `columns[i]`, and is empty if that is -1."""
    rows = np.flatnonzero(columns >= 0)
    return csr_array((np.ones(len(rows)), (rows, columns[rows])), (len(columns), column_count))


def ground_linear_totals(
    query: CompiledQuery, texts: Sequence[str], grouping: Grouping, where: str | None, settings: EngineSettings
) -> dict[str, GroundTotal]:
    """Ground those of `texts` that are totals, on one network. The others can be summarized from their distributions.

    A total is left out if it reads a real variable or has an uncertain denominator. All are left out if the settings or
    the source rule out NumPy, or the network exceeds the memory limit.
    """
    if query.skeleton.source.is_remote or not can_eliminate_or_sample_in_numpy(settings):
        return {}
    totals = [total for text in texts if (total := compile_total(query, text, where, grouping.get_groups(query, text)))]
    if query.skeleton.model.find_real_attribute():
        totals = [
            total for total in totals if not build_template_graph(query, total.list_graph_targets(), False).has_reals
        ]
    if not totals:
        return {}
    graph = build_template_graph(query, [target for total in totals for target in total.list_graph_targets()], False)
    try:
        grounding = check_and_ground(graph, settings)
    except MemoryLimitError:
        return {}
    ground_totals = {}
    for total in totals:
        with suppress(UncertainDenominatorError):
            ground_totals[total.instances.text] = GroundTotal(grounding, total)
    return ground_totals


def plan_totals(totals: Sequence[GroundTotal], use_all_evidence: bool, settings: EngineSettings) -> TotalsPlan:
    """Return the plan for `totals`, which share a network."""
    return TotalsPlan(
        totals[0].grounding, concat_ints(*(total.variables for total in totals)), use_all_evidence, settings
    )


def summarize_columns(plan: TotalsPlan, parts: Sequence[TotalColumns]) -> tuple[list[NumericSummary], TotalEstimates]:
    """Run `plan` for all `parts`. Return each part's summary, and the estimates, which describe the method.

    A total whose denominator is 0 is NULL.
    """
    offsets = compute_offsets(np.array([len(part.bases) for part in parts]))
    bases = concat_ints(
        *(np.where(part.bases < 0, -1, part.bases + offset) for part, offset in zip(parts, offsets, strict=False))
    )
    weights = csr_array(hstack([part.weights for part in parts], format="csr"))
    totals = LinearTotals(weights, np.concatenate([part.constants for part in parts]), np.zeros(len(bases)), bases)
    denominators = totals.add_bases(np.concatenate([part.denominators for part in parts]))
    np.divide(1, denominators, out=totals.scales, where=denominators != 0)
    estimates = plan.summarize_totals(totals)
    # Adding 0 turns -0.0 into 0.0.
    columns = [np.where(denominators == 0, np.nan, column + 0.0) for column in estimates.summary[:4]]
    columns.append(np.where(denominators == 0, 0, estimates.summary.errors))
    split_columns = (np.split(column, offsets[1:-1]) for column in columns)
    return [NumericSummary(*part) for part in zip(*split_columns, strict=True)], estimates


def summarize_instances(plan: TotalsPlan, totals: Sequence[GroundTotal]) -> tuple[list[NumericSummary], TotalEstimates]:
    """Apply `summarize_columns` to the instances of `totals`, and name the observations if they are impossible."""
    try:
        return summarize_columns(plan, [total.build_instance_columns() for total in totals])
    except ZeroProbabilityError:
        raise explain_conflict(plan.problem.grounding, plan.problem.is_relevant) from None
