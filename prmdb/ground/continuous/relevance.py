"""The part of a conditioned network that a query needs, and the role of each of its variables."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, IntArray, compute_topological_levels, concat_ints, find_reachable, label_components
from prmdb.density.derivatives import differentiate_expression
from prmdb.density.expressions import NULL, ZERO, find_leaves
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.ground.continuous.conditionals import Conditional, Rule, collect_edges, select_rules
from prmdb.ground.continuous.conditioning import ConditionedNetwork
from prmdb.ground.continuous.discrete_latents import find_discrete_events, find_discrete_latents
from prmdb.ground.continuous.fixed_cases import split_fixed_cases
from prmdb.ground.continuous.linear_rules import has_linear_location, linearize_rule
from prmdb.ground.continuous.network import CONSTANT, ContinuousNetwork, UnsupportedModelError
from prmdb.ground.continuous.validation import build_impossible_evidence_error, check_known_arguments

# A running total with no evidence below it is sampled, if its linear forms could have more entries than this.
_MAX_RECURSIVE_ENTRIES = 2**25


class HiddenDiscreteError(UnsupportedModelError):
    """An unobserved discrete variable has evidence below it, so the density over reals is a mixture."""


class RelevantNetwork(NamedTuple):
    """The variables of `conditioned` that can affect a query. Each mask is over all variables.

    Attributes:
        components: The rules of those variables, as in `ConditionedNetwork`.
        is_latent: The unknown reals of the log density: those with evidence below them, and any barren normal one that
            is linear in others.
        is_discrete: The latents that have a finite domain. The coordinate of one is the value of its state.
        is_log_scaled: The latents that are positive, and whose logarithm is the coordinate.
        is_affine: The unknowns that are linear functions of the coordinates.
        is_likelihood: The observed random variables whose factors are in the log density.
        is_constraint: The observed computed variables that are equations between latents.
        is_event: The other observed variables that read unknowns. Their likelihood is the weight of a draw.
        has_evidence_below: The unknowns with a path of unknowns to an observed variable.
    """

    conditioned: ConditionedNetwork
    components: tuple[Sequence[Rule], ...]
    is_latent: BoolArray
    is_discrete: BoolArray
    is_log_scaled: BoolArray
    is_affine: BoolArray
    is_likelihood: BoolArray
    is_constraint: BoolArray
    is_event: BoolArray
    has_evidence_below: BoolArray

    def get_rules(self, is_selected: BoolArray) -> list[Rule]:
        return select_rules([rule for component in self.components for rule in component], is_selected)


def select_relevant(
    conditioned: ConditionedNetwork,
    targets: IntArray,
    *,
    use_all_evidence: bool,
    include_barren: bool = True,
    allow_discrete: bool = False,
) -> RelevantNetwork:
    """Select the variables that can affect `targets`, and check their known arguments.

    Args:
        use_all_evidence: Keep the evidence that is independent of `targets` too.
        include_barren: Make barren normal ancestors of `targets` latents, so that their posterior can be exact.
        allow_discrete: Make the discrete variables above evidence latents, and do not raise `HiddenDiscreteError`.

    Raises:
        UnsupportedModelError: The evidence has no density over reals alone.
    """
    conditioned = split_fixed_cases(conditioned) if allow_discrete else conditioned
    network, rules = conditioned.network, conditioned.get_rules()
    parents, children = collect_edges(rules)
    is_open = conditioned.is_unknown[parents]
    parents, children = parents[is_open], children[is_open]
    is_observed, is_start = ~np.isnan(network.observed), np.zeros_like(conditioned.is_unknown)
    is_start[targets] = conditioned.is_unknown[targets]
    for block in network.blocks.values():
        is_start[block.variable_slice] |= block.template.is_query_evidence
    is_relevant = find_reachable(children, parents, is_start | is_observed)
    if not use_all_evidence:
        is_open = is_relevant[children]
        endpoints = parents[is_open], children[is_open]
        is_relevant = find_reachable(concat_ints(*endpoints), concat_ints(*endpoints[::-1]), is_start)
    components = tuple(select_rules(component, is_relevant) for component in conditioned.components)
    rules = [rule for component in components for rule in component]
    for rule in rules:
        if isinstance(rule, Conditional):
            check_known_arguments(network, rule)

    is_open = is_relevant[children]
    parents, children = parents[is_open], children[is_open]
    is_likelihood, is_constraint, is_event = _classify_evidence(conditioned, select_rules(rules, is_observed))
    _reject_frequencies(network, select_rules(rules, is_event), "is a condition on unknown reals")
    is_above_evidence = find_reachable(children, parents, is_likelihood | is_constraint) & conditioned.is_unknown
    is_discrete = np.zeros_like(is_above_evidence)
    if allow_discrete:
        is_factor = is_event & find_discrete_events(conditioned, rules, parents, children)
        is_likelihood, is_event = is_likelihood | is_factor, is_event & ~is_factor
        is_above_evidence |= find_reachable(children, parents, is_factor) & conditioned.is_unknown
        is_discrete = find_discrete_latents(conditioned, components, is_above_evidence)
        _reject_frequencies(network, select_rules(rules, is_discrete), "is unobserved and has evidence below it")
    is_latent, is_log_scaled = _classify_latents(conditioned, select_rules(rules, is_above_evidence & ~is_discrete))
    is_latent |= is_discrete

    # An unknown is affine unless it, or an ancestor that is reached through no latent, is a nonlinear function.
    is_nonlinear, is_normal = is_relevant & conditioned.is_unknown, np.zeros_like(is_latent)
    for rule in select_rules(rules, is_nonlinear & ~is_latent):
        if isinstance(rule, Conditional) and include_barren and has_linear_location(rule, "normal"):
            is_nonlinear[rule.variables], is_normal[rule.variables] = False, True
        elif forms := linearize_rule(rule, conditioned.may_be_null, (CONSTANT,)):
            is_nonlinear[forms.variables] = False
    for component in components:
        is_nonlinear[_find_long_recursions(select_rules(component, conditioned.is_unknown & ~is_above_evidence))] = True
    is_nonlinear[is_latent] = (is_log_scaled | is_discrete)[is_latent]
    is_open = ~is_latent[children]
    is_affine = (
        is_relevant & conditioned.is_unknown & ~find_reachable(parents[is_open], children[is_open], is_nonlinear)
    )
    is_latent |= is_normal & is_affine
    has_evidence_below = find_reachable(children, parents, is_above_evidence | is_event)
    return RelevantNetwork(
        conditioned,
        components,
        is_latent,
        is_discrete,
        is_log_scaled,
        is_affine,
        is_likelihood,
        is_constraint,
        is_event,
        has_evidence_below,
    )


def _find_long_recursions(rules: list[Rule]) -> IntArray:
    """Return the computed variables of `rules` whose linear forms would take memory quadratic in a long chain."""
    rules = [rule for rule in rules if not rule.is_random]
    variables = np.sort(concat_ints(*(rule.variables for rule in rules)))
    if len(variables) ** 2 <= _MAX_RECURSIVE_ENTRIES:
        return concat_ints()
    parents, children = collect_edges(rules)
    is_inner = np.isin(parents, variables)
    edges = np.searchsorted(variables, parents[is_inner]), np.searchsorted(variables, children[is_inner])
    if compute_topological_levels(*edges, len(variables)).max() * len(variables) <= _MAX_RECURSIVE_ENTRIES:
        return concat_ints()
    sizes = np.bincount(label_components(*edges, len(variables)))
    return variables if sizes @ sizes > _MAX_RECURSIVE_ENTRIES else concat_ints()


def _classify_evidence(conditioned: ConditionedNetwork, rules: list[Rule]) -> tuple[BoolArray, BoolArray, BoolArray]:
    """Return the masks of likelihoods, constraints and events among the observed `rules`. Check the known ones."""
    network = conditioned.network
    is_likelihood, is_constraint, is_event = np.zeros((3, len(network.observed)), bool)
    for rule in rules:
        assert isinstance(rule, Conditional)
        observed = network.observed[rule.variables]
        if rule.is_random:
            is_weight = rule.block.template.is_query_evidence and bool(rule.parents)
            (is_event if is_weight else is_likelihood)[rule.variables] = True
            continue
        (value,) = rule.cases[0].arguments
        if not rule.parents:
            (computed,) = rule.evaluate_row_values([value], network.parameters)
            if not (is_match := np.isclose(computed, observed, rtol=1e-9, atol=1e-9)).all():
                raise build_impossible_evidence_error(network, rule.variables[is_match.argmin()])
        elif value.operator == "equal" and _is_continuous(conditioned, rule):
            is_constraint[rule.variables], is_event[rule.variables] = observed == 1, observed != 1
        else:
            is_equation = rule.block.template.is_real and _is_continuous(conditioned, rule)
            (is_constraint if is_equation else is_event)[rule.variables] = True
    return is_likelihood, is_constraint, is_event


def _is_continuous(conditioned: ConditionedNetwork, rule: Conditional) -> bool:
    """Return whether the value of `rule`, or the difference that it compares with 0, varies smoothly with a real."""
    (value,) = rule.cases[0].arguments
    value = value.operands[0] - value.operands[1] if value.operator == "equal" else value
    blocks = {
        leaf: conditioned.network.get_block(rule.parents[leaf.value][0]) for leaf in find_leaves([value], "predictor")
    }
    return any(
        block.template.is_real and block.sql_type == "DOUBLE" and differentiate_expression(value, leaf) is not ZERO
        for leaf, block in blocks.items()
    )


def _classify_latents(conditioned: ConditionedNetwork, rules: list[Rule]) -> tuple[BoolArray, BoolArray]:
    """Return the masks of the random variables of `rules`, which are above evidence, and of the positive ones."""
    network = conditioned.network
    _reject_frequencies(network, [rule for rule in rules if rule.is_random], "is unobserved and has evidence below it")
    is_latent, is_log_scaled = np.zeros((2, len(network.observed)), bool)
    for rule in (rule for rule in rules if isinstance(rule, Conditional) and rule.is_random):
        families = (NUMERIC_FAMILIES.get(case.family) for case in rule.cases)
        supports, location = (
            {family.support if family else "finite" for family in families},
            rule.block.template.location,
        )
        if not supports <= {"real", "positive"}:
            subject = f"{network.format_variable_name(rule.variables[0])} is unobserved and has evidence below it"
            if any(case.family == CONSTANT for case in rule.cases) and (
                not rule.block.states or any(case.arguments[0] is NULL for case in rule.cases)
            ):
                problem = f"{subject}, and an unknown decides whether it has a distribution"
                raise UnsupportedModelError(location, problem, "give it a distribution in every case and subclass")
            if "count" in supports:
                problem = f"{subject}, and is a count with no last state"
                raise UnsupportedModelError(
                    location, problem, "give it `states`, such as {from: 0, to: 20}, or make it real"
                )
            problem = f"{subject}, and is discrete and linked to a real"
            raise HiddenDiscreteError(location, problem, "observe it, or make it real")
        is_latent[rule.variables], is_log_scaled[rule.variables] = True, supports == {"positive"}
    return is_latent, is_log_scaled


def _reject_frequencies(network: ContinuousNetwork, rules: list[Rule], description: str) -> None:
    """Raise if a variable of `rules`, whose role `description` states, is on a row with a frequency other than 1."""
    for rule in rules:
        weights = rule.block.weights
        if weights is not None and (is_weighted := weights[rule.variables - rule.block.offset] != 1).any():
            name = network.format_variable_name(rule.variables[is_weighted.argmax()])
            problem, fix = f"{name} {description}, but its row has a `frequency`", "list such rows one by one"
            raise UnsupportedModelError(rule.block.template.location, problem, fix)
