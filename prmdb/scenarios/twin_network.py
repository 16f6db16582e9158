"""The twin network: one ground network of the baseline and of the variables that its variants change.

If no changed variable has evidence at or below it, the copies are barren. The posterior of the shared variables is then
the baseline's in every scenario, and one inference run answers them all.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    IntArray,
    compute_offsets,
    concat_ranges,
    expand_segments,
    factorize_keys,
    factorize_rows,
    find_reachable,
)
from prmdb.engines.results import fetch_target_keys
from prmdb.ground.aggregates.decomposition import compute_table_lengths
from prmdb.ground.grounder import Grounding
from prmdb.ground.network import FUNCTION, TABLE, GroundNetwork
from prmdb.ground.row_tables import RowTables
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.scenarios.baseline import WhatIfBaseline
from prmdb.scenarios.overlays import fetch_row_scenario_ids
from prmdb.skeleton.rows import Relation
lazy from prmdb.ground.continuous.network import ContinuousNetwork


class ScenarioInstances(NamedTuple):
    """The `rows` of `target` to record, with the scenario id and the name code of each."""

    target: QueryTarget
    rows: IntArray
    scenario_ids: IntArray
    name_codes: IntArray


class TwinInstances(NamedTuple):
    """The instances of one target in a twin network. Each unchanged pair is a scenario id and a name code."""

    baseline_rows: IntArray
    baseline_codes: IntArray
    copies: ScenarioInstances
    unchanged_pairs: tuple[IntArray, IntArray]


class TwinRows:
    """The rows of an overlay of variants: the variant and the original of each.

    Args:
        scenario_matrix: A sparse boolean array of variants by the scenarios that have them.
    """

    conflicting_ids: IntArray

    def __init__(self, graph: TemplateGraph, row_tables: RowTables, scenario_matrix: Any) -> None:
        self.graph, self.row_tables, self._scenario_matrix = graph, row_tables, scenario_matrix
        self._row_maps: dict[Relation, tuple[IntArray, IntArray]] = {}

    def _get_row_maps(self, relation: Relation) -> tuple[IntArray, IntArray]:
        if relation not in self._row_maps:
            row_tables = self.row_tables
            first_rows = row_tables[relation].find_representative_rows(list(relation.build_key_columns()))
            self._row_maps[relation] = fetch_row_scenario_ids(row_tables, relation), np.asarray(first_rows, np.int64)
        return self._row_maps[relation]

    def get_variant_ids(self, relation: Relation) -> IntArray:
        """Return the variant of each row of `relation`, which is negative for the baseline's rows."""
        return self._get_row_maps(relation)[0]

    def get_first_rows(self, relation: Relation) -> IntArray:
        """Return, for each row of `relation`, the first row with the same key. The baseline's rows come first."""
        return self._get_row_maps(relation)[1]

    def get_original_rows(self, relation: Relation) -> IntArray:
        """Return, for each row of `relation`, the baseline's row with the same key, or -1."""
        variant_ids, first_rows = self._get_row_maps(relation)
        return np.where(variant_ids[first_rows] < 0, first_rows, -1)

    def expand_to_scenarios(self, variant_ids: IntArray) -> tuple[IntArray, IntArray]:
        """Return an index into `variant_ids` and a scenario id, for each scenario that has each of those variants."""
        starts = self._scenario_matrix.indptr.astype(np.int64)
        sizes = np.diff(starts)[variant_ids]
        scenario_ids = self._scenario_matrix.indices[concat_ranges(starts[variant_ids], sizes)]
        return expand_segments(sizes)[0], scenario_ids.astype(np.int64)


def iter_twin_instances(
    baseline: WhatIfBaseline, scenario_ids: IntArray, twin: TwinRows, network: Grounding | ContinuousNetwork
) -> Iterator[TwinInstances]:
    """Yield the instances of each target of `twin`, whose ground `network` has the variants of `scenario_ids`."""
    requested = baseline.iter_requested_instances(scenario_ids)
    for target, (_, requested_ids, _, requested_codes) in zip(twin.graph.targets, requested, strict=True):
        relation, (rows, keys) = target.template.relation, fetch_target_keys(network, target)
        variant_ids = twin.get_variant_ids(relation)
        representatives, identities = factorize_keys(twin.get_first_rows(relation)[rows])
        row_codes = np.full(len(variant_ids) + 1, -1)
        row_codes[rows] = baseline.results.encode_instances(target, keys, representatives)[identities]
        baseline_rows, rows = rows[variant_ids[rows] < 0], rows[variant_ids[rows] >= 0]
        indices, row_scenario_ids = twin.expand_to_scenarios(variant_ids[rows])
        instances = ScenarioInstances(target, rows[indices], row_scenario_ids, row_codes[rows[indices]])
        # A copied row replaces its original, even if the copy is not an instance of the target.
        copies = np.flatnonzero(variant_ids >= 0)
        indices, copy_scenario_ids = twin.expand_to_scenarios(variant_ids[copies])
        replaced_keys = copy_scenario_ids << 32 | row_codes[twin.get_original_rows(relation)[copies[indices]]]
        is_unchanged = ~np.isin(requested_ids << 32 | requested_codes, replaced_keys)
        unchanged_pairs = requested_ids[is_unchanged], requested_codes[is_unchanged]
        yield TwinInstances(baseline_rows, row_codes[baseline_rows], instances, unchanged_pairs)


class TwinNetwork(TwinRows):
    """A grounded overlay of variants, in which each copy that equals its original variable is replaced by it.

    Attributes:
        conflicting_ids: The scenarios that change evidence, or a variable above it. Unless there are none, the network
            is not valid for any scenario.
    """

    def __init__(self, graph: TemplateGraph, grounding: Grounding, scenario_matrix: Any) -> None:
        super().__init__(graph, grounding.row_tables, scenario_matrix)
        self.grounding = grounding
        network = grounding.network
        variant_ids, originals = self._match_variables()
        is_changed = _find_changed_variables(network, variant_ids >= 0, originals)
        replacements = np.append(np.where(is_changed, np.arange(len(originals)), originals), -1)
        conflicts = [variant_ids[is_changed & (network.observed >= 0)]]
        for template, block in grounding.variable_blocks.items():
            if template.observed_value is not None:
                row_variants, original_rows = (
                    self.get_variant_ids(template.relation),
                    self.get_original_rows(template.relation),
                )
                variables, states = replacements[block.variables], block.observed
                is_observed = (states[:-1] >= 0) | (states[original_rows] >= 0)
                differs = (variables[:-1] != variables[original_rows]) | (states[:-1] != states[original_rows])
                conflicts.append(row_variants[is_observed & differs])
        self.conflicting_ids = np.unique(self.expand_to_scenarios(np.concatenate(conflicts))[1])

        is_replaced = (variant_ids >= 0) & ~is_changed
        is_kept = ~is_replaced[network.children]
        self.grounding = grounding._replace(
            network=network._replace(
                observed=np.where(is_replaced, -1, network.observed),
                children=network.children[is_kept],
                parents=replacements[network.parents[is_kept]],
                strides=network.strides[is_kept],
            ),
            variable_blocks={
                template: block._replace(variables=replacements[block.variables])
                for template, block in grounding.variable_blocks.items()
            },
            query_evidence=replacements[grounding.query_evidence],
        )

    def _match_variables(self) -> tuple[IntArray, IntArray]:
        """Return each variable's variant, and its original: the baseline's variable of its template and key, or -1."""
        network = self.grounding.network
        variant_ids, originals = np.full((2, len(network.cardinalities)), -1)
        order = np.argsort(network.template_ids, kind="stable")
        offsets = compute_offsets(np.bincount(network.template_ids, minlength=len(network.templates)))
        for template_id, template in enumerate(network.templates):
            rows = network.rows[variables := order[offsets[template_id] : offsets[template_id + 1]]]
            original_rows = self.get_original_rows(template.relation)
            variant_ids[variables] = self.get_variant_ids(template.relation)[rows]
            # A row with several variables, such as one with a contradiction, matches none.
            is_single = np.bincount(rows, minlength=len(original_rows))[rows] == 1
            row_variables = np.full(len(original_rows) + 1, -1)
            row_variables[rows[is_single]] = variables[is_single]
            originals[variables[is_single]] = row_variables[original_rows[rows[is_single]]]
        return variant_ids, np.where(variant_ids < 0, np.arange(len(originals)), originals)


def _find_changed_variables(network: GroundNetwork, is_copy: BoolArray, originals: IntArray) -> BoolArray:
    """Return which copies differ from their `originals` in their CPD, their observation or an ancestor."""
    parent_counts = np.bincount(network.children, minlength=len(originals))
    copies = np.flatnonzero(is_copy & (originals >= 0))
    for values in (parent_counts, network.cpd_types, network.cardinalities, network.observed):
        copies = copies[values[copies] == values[originals[copies]]]
    edge_offsets = compute_offsets(parent_counts)
    edges, original_edges = (
        concat_ranges(edge_offsets[ids], parent_counts[copies]) for ids in (copies, originals[copies])
    )
    is_different = originals[network.parents[edges]] != network.parents[original_edges]
    is_different |= network.strides[edges] != network.strides[original_edges]
    copies = copies[~network.make_mask(network.children[edges[is_different]])[copies]]

    # Rows with different inputs have separate tables, which may still be equal. Each pair of tables is compared once.
    is_equal = network.offsets[copies] == network.offsets[originals[copies]]
    is_compared = ~is_equal & (network.cpd_types[copies] <= FUNCTION)
    compared = copies[is_compared]
    lengths = (compute_table_lengths(network) + (network.cardinalities - 1) * (network.cpd_types == TABLE))[compared]
    offsets, original_offsets = network.offsets[compared], network.offsets[originals[compared]]
    pairs, pair_ids = factorize_rows([offsets, original_offsets, lengths], len(compared))
    cells, original_cells = (
        network.tables[concat_ranges(starts[pairs], lengths[pairs])] for starts in (offsets, original_offsets)
    )
    different_counts = np.bincount(expand_segments(lengths[pairs])[0], cells != original_cells, len(pairs))
    is_equal[is_compared] = different_counts[pair_ids] == 0
    is_changed = is_copy & ~network.make_mask(copies[is_equal])
    return is_copy & find_reachable(network.parents, network.children, is_changed)
