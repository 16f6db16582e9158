"""Summaries of totals in scenarios. On a twin network, each is the baseline's plus the terms that change."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, hstack

from prmdb.arrays import BoolArray, IntArray, build_adjacency_matrix, concat_ints, factorize_keys, factorize_rows
from prmdb.budget import require_memory
from prmdb.compiler.aggregates import SumTerms
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.totals import TotalTarget, compile_total
from prmdb.engines.results import NumericSummary
from prmdb.ground.evidence_changes import BASELINE_SCENARIO_ID
from prmdb.ir.graph import QueryTarget
from prmdb.planner.total_terms import (
    GroundSum,
    GroundTotal,
    TotalColumns,
    build_incidence_array,
    plan_totals,
    summarize_columns,
    summarize_instances,
)
from prmdb.scenarios import table
from prmdb.scenarios.baseline import BYTES_PER_RESULT_ROW, BuildRowFilter, WhatIfRequest
from prmdb.scenarios.results import ScenarioResults
from prmdb.scenarios.solver import CopiedBatch
from prmdb.scenarios.table import ScenarioTable
from prmdb.scenarios.twin_network import TwinNetwork
from prmdb.skeleton.rows import Relation


class _TotalCache(dict[str, TotalTarget]):
    """The compiled total of each target's text."""


class TotalSolver:
    """The `ScenarioSolver` for the means, standard deviations and intervals of the `baseline` totals."""

    categories = (table.COLUMN, table.ROW, table.EVIDENCE)

    def __init__(
        self, request: WhatIfRequest, query: CompiledQuery, baseline: Sequence[GroundTotal], results: ScenarioResults
    ) -> None:
        self.request, self.baseline, self.results, self._root_relation = (
            request,
            baseline,
            results,
            query.skeleton.root_relation,
        )
        row_count = sum(len(total.rows) for total in baseline) * len(results.is_impossible)
        require_memory(
            row_count * BYTES_PER_RESULT_ROW, "whatif", f"the {row_count:,} rows of the result", "ask for fewer totals"
        )
        self._name_codes = [results.encode_instances(total.total.instances, total.keys) for total in baseline]
        # Half of the squared tolerance is left for each side of a delta between independent samples.
        self._settings = request.settings._replace(tolerance=request.settings.tolerance / math.sqrt(2))
        self._plan = plan_totals(baseline, False, self._settings)
        self.is_exact, self._has_baseline = self._plan.is_exact, False

    def _compile_totals(self, query: CompiledQuery) -> list[TotalTarget]:
        cache, texts = query.skeleton.get_cache(_TotalCache), [total.total.instances.text for total in self.baseline]
        for text in (text for text in texts if text not in cache):
            total = compile_total(query, text, groups=self.request.grouping.get_groups(query, text))
            assert total
            cache[text] = total
        return [cache[text] for text in texts]

    def compile_targets(
        self, query: CompiledQuery, scenarios: ScenarioTable, build_row_filter: BuildRowFilter
    ) -> list[QueryTarget]:
        return [target for total in self._compile_totals(query) for target in total.list_graph_targets()]

    def record_baseline(self) -> None:
        """Compute the baseline's totals, unless a twin network has provided them."""
        if not self._has_baseline:
            summaries, estimates = summarize_instances(self._plan, self.baseline)
            for name_codes, summary in zip(self._name_codes, summaries, strict=True):
                self.results.summaries.add_rows(BASELINE_SCENARIO_ID, name_codes, summary, estimates)
            self._has_baseline = True

    def solve_twin(self, scenario_ids: IntArray, query: CompiledQuery, twin: TwinNetwork) -> bool:
        totals = [GroundTotal(twin.grounding, total) for total in self._compile_totals(query)]
        is_complete = len(scenario_ids) == len(self.results.is_impossible)
        plan = plan_totals(totals, False, self.request.settings if is_complete else self._settings)
        if self.is_exact and not plan.is_exact:
            return False
        layouts = [_lay_out_columns(twin, total) for total in totals]
        summaries, estimates = summarize_columns(plan, [layout.columns for layout in layouts])
        for total, layout, summary in zip(totals, layouts, summaries, strict=True):
            name_codes = self.results.encode_instances(total.total.instances, total.keys, layout.instance_indices)
            bases, is_base = layout.columns.bases, layout.scenario_ids == BASELINE_SCENARIO_ID
            deltas = np.where(bases < 0, np.nan, summary.means - summary.means[bases])
            is_recorded = layout.is_present & ~(is_base & self._has_baseline)
            self.results.summaries.add_rows(
                layout.scenario_ids[is_recorded],
                name_codes[is_recorded],
                NumericSummary(*(column[is_recorded] for column in summary[:5])),
                estimates,
                deltas[is_recorded],
            )
            pair_keys = (scenario_ids[:, None] << 32 | name_codes[is_base]).ravel()
            pair_keys = pair_keys[~np.isin(pair_keys, layout.scenario_ids << 32 | name_codes)]
            self.results.summaries.add_unchanged(*np.divmod(pair_keys, 2**32))
        self._has_baseline = True
        return True

    def solve_batch(self, batch: CopiedBatch) -> bool:
        totals = [GroundTotal(batch.grounding, total) for total in self._compile_totals(batch.query)]
        # All scenarios have the same random numbers, which are independent of the baseline's.
        settings = self._settings._replace(seed=self._settings.seed + 1, progress=lambda *_: None)
        plan = plan_totals(totals, True, settings)
        if self.is_exact and not plan.is_exact and len(batch.scenario_ids) > 1:
            return False
        summaries, estimates = summarize_columns(plan, [total.build_instance_columns() for total in totals])
        for total, summary, baseline, baseline_codes in zip(
            totals, summaries, self.baseline, self._name_codes, strict=True
        ):
            target = total.total.instances
            name_codes = self.results.encode_instances(target, total.keys, np.arange(len(total.rows)))
            scenario_ids = batch.get_scenario_ids(target.template.relation)[total.rows]
            self.results.summaries.add_rows(scenario_ids, name_codes, summary, estimates)
            scenario_ids, indices = (
                grid.ravel() for grid in np.meshgrid(batch.scenario_ids, np.arange(len(baseline.rows)))
            )
            pairs = batch.find_unaffected(
                baseline.total.instances, self._root_relation, scenario_ids, baseline.rows[indices]
            )
            self.results.summaries.add_unchanged(scenario_ids[pairs], baseline_codes[indices[pairs]])
        return True


class _ColumnLayout(NamedTuple):
    """The columns of a total on a twin network: the baseline's instances, then those that each scenario touches.

    Attributes:
        instance_indices: For each column, an instance of the total that has its key.
        is_present: Whether the column's instance exists in its scenario.
    """

    columns: TotalColumns
    scenario_ids: IntArray
    instance_indices: IntArray
    is_present: BoolArray


class _VariantRows(NamedTuple):
    """Baseline `rows`, each with the variant that replaces it. A row of -1 stands for no row."""

    rows: IntArray
    variant_ids: IntArray


def _find_replaced_rows(twin: TwinNetwork, relation: Relation) -> _VariantRows:
    """Return the original of each copied row of `relation`."""
    variant_ids = twin.get_variant_ids(relation)
    copies = np.flatnonzero(variant_ids >= 0)
    return _VariantRows(twin.get_original_rows(relation)[copies], variant_ids[copies])


def _find_replaced_terms(twin: TwinNetwork, terms: SumTerms, ground_sum: GroundSum) -> _VariantRows:
    """Return the baseline's terms that each variant replaces.

    A variant that copies an owner derives all its paths again, so it also replaces those that no longer exist.
    """
    if ground_sum.relation.inherits_baseline:
        return _find_replaced_rows(twin, ground_sum.relation)
    owners, owner_count = _find_replaced_rows(twin, terms.join.target), len(twin.get_variant_ids(terms.join.target))
    paths = np.flatnonzero((twin.get_variant_ids(ground_sum.relation) < 0) & (ground_sum.owner_rows >= 0))
    owner_paths = build_adjacency_matrix(ground_sum.owner_rows[paths], paths, owner_count, len(ground_sum.owner_rows))
    is_stored = owners.rows >= 0
    owner_indices, rows = owner_paths[owners.rows[is_stored]].nonzero()
    return _VariantRows(rows, owners.variant_ids[is_stored][owner_indices])


def _lay_out_columns(twin: TwinNetwork, total: GroundTotal) -> _ColumnLayout:
    """Return the columns of `total`. A scenario's column adds the copied terms and subtracts their originals."""
    relation = total.total.instances.template.relation
    # Instances with equal keys have equal identities. The baseline's come first.
    representatives, identities = factorize_keys(twin.get_first_rows(relation)[total.rows])
    base_identities = identities[twin.get_variant_ids(relation)[total.rows] < 0]
    base_columns = np.full(len(representatives) + 1, -1)
    base_columns[base_identities] = np.arange(len(base_identities))
    identities = np.append(identities, -1)

    def list_changes(rows_relation: Relation, instance_indices: IntArray, replaced: _VariantRows) -> IntArray:
        """Return the row, the sign, the variant and the identity of each change to the instances' terms."""
        variant_ids = twin.get_variant_ids(rows_relation)
        copies = np.flatnonzero(variant_ids >= 0)
        rows = concat_ints(copies, replaced.rows)
        row_identities = identities[np.append(instance_indices, -1)[rows]]
        signs = np.repeat([1, -1], [len(copies), len(replaced.rows)])
        changes = np.array([rows, signs, concat_ints(variant_ids[copies], replaced.variant_ids), row_identities])
        return changes[:, row_identities >= 0]

    row_instances = np.full(len(twin.get_variant_ids(relation)), -1)
    row_instances[total.rows] = np.arange(len(total.rows))
    # An instance is counted like a term of itself, to tell whether it exists.
    changes = [list_changes(relation, row_instances, _find_replaced_rows(twin, relation))]
    changes += [
        list_changes(ground_sum.relation, ground_sum.instance_indices, _find_replaced_terms(twin, terms, ground_sum))
        for terms, ground_sum in total.sums.items()
    ]
    _, _, variant_ids, changed_identities = np.hstack(changes)
    pairs, pair_ids = factorize_rows([variant_ids, changed_identities], len(variant_ids))
    pair_indices, scenario_ids = twin.expand_to_scenarios(variant_ids[pairs])
    column_identities = changed_identities[pairs][pair_indices]
    columns, column_ids = factorize_rows([scenario_ids, column_identities], len(scenario_ids))
    pair_columns = csr_array((np.ones(len(column_ids)), (pair_indices, column_ids)), (len(pairs), len(columns)))
    pair_ids_by_sum = np.split(pair_ids, np.cumsum([part.shape[1] for part in changes])[:-1])

    def build_change_array(index: int, row_count: int) -> Any:
        rows, signs, _, _ = changes[index]
        return csr_array((signs.astype(float), (rows, pair_ids_by_sum[index])), (row_count, len(pairs))) @ pair_columns

    def build_incidence(index: int, ground_sum: GroundSum) -> Any:
        is_baseline = twin.get_variant_ids(ground_sum.relation) < 0
        row_columns = np.where(is_baseline, base_columns[identities[ground_sum.instance_indices]], -1)
        parts = build_incidence_array(row_columns, len(base_identities)), build_change_array(index, len(row_columns))
        return hstack(parts, format="csr")

    bases = concat_ints(np.full(len(base_identities), -1), base_columns[column_identities[columns]])
    incidences = [build_incidence(index, ground_sum) for index, ground_sum in enumerate(total.sums.values(), 1)]
    instance_counts = build_change_array(0, len(row_instances)).sum(axis=0) + (bases[len(base_identities) :] >= 0)
    return _ColumnLayout(
        total.combine_terms(incidences, bases),
        concat_ints(np.full(len(base_identities), BASELINE_SCENARIO_ID), scenario_ids[columns]),
        representatives[concat_ints(base_identities, column_identities[columns])],
        np.concatenate([np.ones(len(base_identities), bool), instance_counts > 0]),
    )
