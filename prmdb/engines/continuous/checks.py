"""Checks that need draws of unknown parents, which the posterior of the targets may not have."""

from contextlib import suppress

import numpy as np

from prmdb.arrays import IntArray, concat_ints
from prmdb.density.derivatives import STEP_OPERATORS
from prmdb.density.expressions import find_leaves, sort_subexpressions
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.strategies import Strategy, create_posterior
from prmdb.engines.continuous.worlds import RejectionSampler
from prmdb.ground.continuous.conditionals import Conditional, collect_edges, select_rules
from prmdb.ground.continuous.network import Block, UnsupportedModelError
from prmdb.ground.continuous.sampling import ForwardSampler

_DRAW_COUNT = 4096


def check_given_counts(posterior: ContinuousPosterior, strategy: Strategy) -> None:
    """Raise if the query observes a count in a way that no value of its unknown parents allows."""
    network, conditioned = posterior.network, posterior.relevant.conditioned
    is_given = np.zeros_like(conditioned.is_unknown)
    for template, block in network.blocks.items():
        is_revised = template.observed_value is not template.original.observed_value
        is_given[block.variable_slice] = is_revised and template.is_real and block.sql_type != "DOUBLE"
    rules = [
        rule
        for rule in select_rules(conditioned.get_rules(), is_given & ~np.isnan(network.observed))
        if isinstance(rule, Conditional) and rule.is_random and not _has_fixed_support(posterior, rule)
    ]
    if len(parents := collect_edges(rules)[0]):
        # An unbounded count as a parent has no posterior here, and allows every value.
        with suppress(UnsupportedModelError):
            create_posterior(network, parents, posterior.settings, strategy).draw_coordinates(1)


def _has_fixed_support(posterior: ContinuousPosterior, rule: Conditional) -> bool:
    """Return whether `rule` is a smooth function of reals, which cannot change the set of its possible values."""
    return (
        rule.family is not None
        and not (rule.family == "binomial" and find_leaves(rule.cases[0].arguments[1:], "predictor"))
        and all(posterior.network.get_block(parents[0]).template.is_real for parents in rule.parents)
        and not any(node.operator in STEP_OPERATORS for node in sort_subexpressions(rule.get_expressions()))
    )


def check_failures(posterior: ContinuousPosterior, strategy: Strategy) -> None:
    """Raise the error of a CPD that `posterior` reads, such as a conflict of subclasses, if some draw reaches it."""
    blocks = [block for block in posterior.network.blocks.values() if block.failures]
    if blocks:
        rules = [rule for component in posterior.relevant.components for rule in component]
        variables = np.unique(
            concat_ints(posterior.targets, collect_edges(rules)[0], *(rule.variables for rule in rules))
        )
        for block in blocks:
            selected = variables[(variables >= block.offset) & (variables < block.offset + block.row_count)]
            if len(selected := selected[posterior.network.is_present[selected]]):
                _check_block_failures(posterior, strategy, block, selected - block.offset)


def _check_block_failures(posterior: ContinuousPosterior, strategy: Strategy, block: Block, rows: IntArray) -> None:
    network, conditions = posterior.network, [failure.condition for failure in block.failures]
    rule = Conditional(block, block.offset + np.arange(block.row_count), (), block.parents, block.columns).select_rows(
        rows
    )
    parents = concat_ints(*(rule.parents[leaf.value] for leaf in find_leaves(conditions, "predictor")))
    parent_posterior = create_posterior(network, parents[parents >= 0], posterior.settings, strategy)
    sampler = RejectionSampler(
        parent_posterior, ForwardSampler(parent_posterior.relevant, parent_posterior.coordinates, parents)
    )
    while sampler.accepted_count < _DRAW_COUNT:
        draws, _ = sampler.draw_batch(_DRAW_COUNT)
        results = rule.evaluate_expressions(conditions, network.parameters, draws.get_values)
        for failure, result in zip(block.failures, results, strict=True):
            if np.any(result == 1):
                raise block.template.error_type(block.template.location, failure.problem, failure.fix)
