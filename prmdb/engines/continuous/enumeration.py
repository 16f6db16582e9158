"""Rao-Blackwellization of a value over a few barren discrete variables, such as a game's result over its two scores."""

import math

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.engines.continuous.features import FeatureGroup
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Conditional, Rule
from prmdb.ground.continuous.forward import Draws
from prmdb.ir.templates import find_ancestors

_MAX_JOINT_STATES = 1024
# Draws are processed in blocks of about this many values for each state, which stay in the CPU cache.
_BLOCK_VALUES, _MIN_BLOCK_SIZE = 2**14, 16


class EnumeratedGroup(FeatureGroup):
    """The state probabilities of a value, summed over the joint states of its parents given a draw of their parents.

    Args:
        parent_rules: For each parent leaf of `rule`, the rules of its variables.
        indicators: Whether the value is each state (first axis) for each state of each parent (the other axes).
    """

    def __init__(
        self,
        posterior: ContinuousPosterior,
        rule: Conditional,
        parent_rules: list[list[Conditional]],
        indicators: FloatArray,
    ) -> None:
        super().__init__(posterior, rule)
        self.state_values, self._indicators = rule.block.state_values, indicators
        self._samplers = [
            [(part, CaseSampler(self.network, part, is_for_sums=True)) for part in parts] for parts in parent_rules
        ]
        self._row_indices: list[IntArray] = []
        for parents, parts in zip(rule.parents, parent_rules, strict=True):
            variables = concat_ints(*(part.variables for part in parts))
            order = np.argsort(variables)
            self._row_indices.append(order[np.searchsorted(variables, parents, sorter=order)])

    def get_read_variables(self) -> IntArray:
        return concat_ints(*(part.get_edges()[0] for samplers in self._samplers for part, _ in samplers))

    def compute_features(self, draws: Draws) -> FloatArray:
        block_size = max(_BLOCK_VALUES // len(self.variables), _MIN_BLOCK_SIZE)
        blocks = np.hsplit(draws.matrix, range(block_size, draws.matrix.shape[1], block_size))
        return np.hstack([self._sum_over_parents(draws._replace(matrix=block)) for block in blocks])

    def _sum_over_parents(self, draws: Draws) -> FloatArray:
        draw_count, marginals = draws.matrix.shape[1], []
        for samplers, row_indices in zip(self._samplers, self._row_indices, strict=True):
            parts = [
                [
                    np.broadcast_to(matrix, (len(part.variables), draw_count))
                    for matrix in sampler.compute_probabilities(part, draws.get_values)
                ]
                for part, sampler in samplers
            ]
            matrices = np.concatenate(parts, axis=1) if len(parts) > 1 else np.array(parts[0])
            marginals.append(matrices.take(row_indices, axis=1).reshape(len(matrices), -1))
        features = self._indicators @ marginals.pop()
        for marginal in reversed(marginals):
            features = np.einsum("...sv,sv->...v", features, marginal)
        return features.reshape(-1, draw_count)


def create_enumerated_group(posterior: ContinuousPosterior, rule: Rule) -> EnumeratedGroup | None:
    """Return the group of `rule`, or None unless its parents are barren, finite and independent given their own."""
    if not (isinstance(rule, Conditional) and rule.block.states and rule.parents) or rule.is_random or rule.columns:
        return None
    relevant, network = posterior.relevant, posterior.network
    blocks = [network.get_block(parents[0]) for parents in rule.parents]
    shape, templates = [len(block.state_values) for block in blocks], {block.template for block in blocks}
    ancestors = find_ancestors(
        {template: template.get_parent_templates() for template in network.blocks},
        [parent for template in templates for parent in template.get_parent_templates()],
    )
    if not 0 < math.prod(shape) <= _MAX_JOINT_STATES or len(templates) < len(blocks) or templates & ancestors.keys():
        return None
    parent_rules = []
    for parents in rule.parents:
        is_parent = np.zeros_like(relevant.is_latent)
        is_parent[parents] = True
        parts = [part for part in relevant.get_rules(is_parent) if isinstance(part, Conditional) and part.is_random]
        is_excluded = relevant.has_evidence_below[parents] | relevant.conditioned.may_be_null[parents]
        if is_excluded.any() or sum(len(part.variables) for part in parts) < is_parent.sum():
            return None
        parent_rules.append(parts)
    grids = np.meshgrid(*(block.state_values for block in blocks), indexing="ij")
    grid_by_offset = {block.offset: grid for block, grid in zip(blocks, grids, strict=True)}
    (values,) = rule.evaluate_expressions(
        rule.cases[0].arguments,
        network.parameters,
        lambda parents: grid_by_offset[network.get_block(parents[0]).offset],
    )
    state_indices = rule.block.find_state_indices(np.broadcast_to(values, shape))
    if (state_indices < 0).any():
        return None
    indicators = np.equal.outer(np.arange(len(rule.block.state_values)), state_indices).astype(float)
    return EnumeratedGroup(posterior, rule, parent_rules, indicators)
