"""The twin network of a model with reals."""

from typing import Any

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, find_reachable
from prmdb.ground.continuous.network import Block, ContinuousNetwork
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import AggregateCpd
from prmdb.scenarios.twin_network import TwinRows


class RealTwinNetwork(TwinRows):
    """A grounded overlay of variants, in which each copy that equals its original variable is replaced by it.

    Attributes:
        conflicting_ids: The scenarios that change evidence, or a variable above it.
    """

    def __init__(self, graph: TemplateGraph, network: ContinuousNetwork, scenario_matrix: Any) -> None:
        super().__init__(graph, network.row_tables, scenario_matrix)
        blocks, variant_ids, originals = network.blocks.values(), [], []
        for block in blocks:
            rows = self.get_original_rows(block.template.relation)
            variant_ids.append(self.get_variant_ids(block.template.relation))
            originals.append(np.where(rows < 0, -1, block.offset + rows))
        variants, original_ids = concat_ints(*variant_ids, -1), concat_ints(*originals, -1)
        is_changed = (original_ids < 0) | (network.is_present != network.is_present[original_ids])
        is_changed |= _find_differences(network.observed, original_ids)
        for block in blocks:
            is_changed[block.variable_slice] |= _find_changed_cpds(network, block, original_ids)
        is_changed = (variants >= 0) & find_reachable(*network.collect_edges(), is_changed & (variants >= 0))
        is_observed = ~np.isnan(network.observed)
        conflicts = variants[is_changed & (is_observed | is_observed[original_ids])]
        self.conflicting_ids = np.unique(self.expand_to_scenarios(conflicts)[1])
        is_replaced = (variants >= 0) & ~is_changed
        replacements = np.where(is_replaced, original_ids, np.append(np.arange(len(variants) - 1), -1))
        self.network = network._replace(
            blocks={
                block.template: block._replace(parents=tuple(replacements[ids] for ids in block.parents))
                for block in blocks
            },
            is_present=network.is_present & ~is_replaced,
            observed=np.where(is_replaced, np.nan, network.observed),
            replacements=replacements,
        )


def _find_differences(values: FloatArray, indices: IntArray) -> BoolArray:
    """Return which of `values` differ from those at `indices`. NULL equals NULL."""
    return (values != values[indices]) & ~(np.isnan(values) & np.isnan(values[indices]))


def _find_changed_cpds(network: ContinuousNetwork, block: Block, originals: IntArray) -> BoolArray:
    """Return which rows of `block` differ from their originals in a column, or in which parents they read."""
    rows = (originals[block.variable_slice] - block.offset).clip(0)
    is_changed = np.zeros(block.row_count, bool)
    for values in (*block.columns, *([] if block.weights is None else [block.weights])):
        is_changed |= _find_differences(values, rows)
    for parents in block.parents:
        is_changed |= (originals[parents] != parents[rows]) | ((parents < 0) != (parents[rows] < 0))
    if isinstance(cpd := block.template.cpd, AggregateCpd) and block.owner_rows is not None:
        term_block, terms = network.blocks[cpd.term], np.flatnonzero(block.owner_rows >= 0)
        owners, original_terms = block.owner_rows[terms], (originals[term_block.offset + terms] - term_block.offset)
        term_counts = np.bincount(owners, minlength=block.row_count)
        is_changed |= term_counts != term_counts[rows]
        is_changed[owners[block.owner_rows[original_terms.clip(0)] != rows[owners]]] = True
    return is_changed
