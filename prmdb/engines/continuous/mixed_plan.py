"""The closed forms of an exact mixed posterior: the discrete latents, and the variables that are finite mixtures."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
lazy from scipy import special

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.engines.base import Operation
from prmdb.engines.continuous.closed_forms import ClosedForm
from prmdb.engines.continuous.mixed_posterior import MixedPosterior
from prmdb.engines.continuous.plan import ContinuousPlan
from prmdb.engines.continuous.result import DiscretePart, MarginalPart, NumericPart
from prmdb.engines.mixed.density import find_components
from prmdb.engines.mixed.exact import EnumeratedPosterior
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Conditional, Rule, select_rules
from prmdb.ground.continuous.network import CONSTANT

_BISECTION_COUNT = 48

# Maps discrete latents of one template to the probabilities of their states, with a row for each state.
type GetProbabilities = Callable[[IntArray], FloatArray]


def plan_mixed_targets(posterior: MixedPosterior, plan: ContinuousPlan) -> ContinuousPlan:
    """Return `plan` with closed forms for those of its sampled rules that have one."""
    forms, is_discrete = [], posterior.relevant.is_discrete
    if plan.operation is Operation.MARGINALS and posterior.solver and not posterior.has_events:
        forms = list(_plan_exact_forms(posterior, plan.sampled_rules))
    is_sampled = np.ones_like(is_discrete)
    is_sampled[concat_ints(*(form.variables for form in forms))] = False
    rules = [
        rule for mask in (is_discrete, ~is_discrete) for rule in select_rules(plan.sampled_rules, is_sampled & mask)
    ]
    return plan._replace(closed_forms=plan.closed_forms + forms, sampled_rules=rules)


def _plan_exact_forms(posterior: MixedPosterior, rules: list[Rule]) -> Iterator[ClosedForm]:
    relevant, get_all_probabilities = posterior.relevant, cache(lambda: posterior.exact.compute_state_probabilities())

    def get_probabilities(variables: IntArray) -> FloatArray:
        state_count = len(posterior.network.get_block(variables[0]).state_values)
        return get_all_probabilities()[posterior.get_state_cells(variables, state_count)]

    for rule in select_rules(rules, relevant.is_discrete):
        yield ClosedForm(rule.variables, partial(_summarize_latents, rule, get_probabilities))
    for rule in select_rules(rules, relevant.is_affine):
        if rule.block.template.is_real and posterior.objective.latent_count:
            matrix = posterior.coordinates.select_forms(rule.variables)[0][:, posterior.density.real_latents]
            labels = find_components(posterior.density).find_form_blocks(matrix)
            variables = rule.variables[labels >= 0]
            yield ClosedForm(variables, partial(_summarize_linear_forms, posterior, variables, labels[labels >= 0]))
    for rule in select_rules(rules, ~relevant.is_latent):
        if isinstance(rule, Conditional) and len(rule.parents) == 1 and _has_mixture_form(rule):
            is_barren = ~relevant.has_evidence_below[rule.variables] | (not rule.is_random)
            rule = rule.select_rows(np.flatnonzero(relevant.is_discrete[rule.parents[0]] & is_barren))
            yield ClosedForm(rule.variables, partial(_summarize_children, posterior, rule, get_probabilities))


def _has_mixture_form(rule: Conditional) -> bool:
    if rule.block.template.is_real:
        return all(case.family in NUMERIC_FAMILIES and case.family != "student_t" for case in rule.cases)
    return not rule.is_random or all(case.family != CONSTANT for case in rule.cases)


def _summarize_latents(rule: Rule, get_probabilities: GetProbabilities) -> DiscretePart:
    values = rule.block.state_values[:, None]
    return DiscretePart(rule.variables, values, get_probabilities(rule.variables), np.zeros(1))


def _summarize_linear_forms(posterior: MixedPosterior, variables: IntArray, labels: IntArray) -> NumericPart:
    (matrix, offsets), exact = posterior.coordinates.select_forms(variables), posterior.exact
    assert isinstance(exact, EnumeratedPosterior)
    means, variances = exact.compute_form_moments(matrix[:, posterior.density.real_latents])
    means, sds = means + offsets[:, None], np.sqrt(variances).clip(1e-150)
    return _summarize_mixtures(
        variables,
        exact.weights[labels],
        (means, variances),
        lambda values: special.ndtr((values - means) / sds),
        posterior.settings.interval,
    )


def _summarize_children(
    posterior: MixedPosterior, rule: Conditional, get_probabilities: GetProbabilities
) -> MarginalPart:
    """Return the marginals of `rule`, whose only unknown parent is a discrete latent."""
    weights, sampler = get_probabilities(rule.parents[0]).T, CaseSampler(posterior.network, rule)
    states = posterior.network.get_block(rule.parents[0][0]).state_values
    # An impossible state is replaced by a possible one, because the child may have no distribution in it.
    parent_values = np.where(weights > 0, states, states[weights.argmax(axis=1), None])
    if not rule.is_random:
        values = sampler.draw_values(rule, lambda _: parent_values, len(states), posterior.rng)
        return DiscretePart(rule.variables, values.T, weights.T, np.zeros(1))
    if not rule.block.template.is_real:
        probabilities = sampler.compute_probabilities(rule, lambda _: parent_values)
        totals = np.array([(weights * matrix).sum(axis=1) for matrix in probabilities])
        return DiscretePart(rule.variables, rule.block.state_values[:, None], totals, np.zeros(1))
    cases = [
        (is_active, NUMERIC_FAMILIES[family].make_distribution(*arguments))
        for family, is_active, arguments in sampler.iter_cases(rule, lambda _: parent_values)
    ]

    def evaluate_cases(method: str, *arguments: FloatArray) -> Any:
        return sum(np.where(is_active, getattr(member, method)(*arguments), 0) for is_active, member in cases)

    moments, interval = (evaluate_cases("mean"), evaluate_cases("var")), posterior.settings.interval
    part = _summarize_mixtures(rule.variables, weights, moments, partial(evaluate_cases, "cdf"), interval)
    if all(NUMERIC_FAMILIES[case.family].support == "count" for case in rule.cases):
        part.statistics[2:4] = part.statistics[2:4].round() + 0.0
    return part


def _summarize_mixtures(
    variables: IntArray,
    weights: FloatArray,
    moments: tuple[FloatArray, FloatArray],
    compute_cdfs: Callable[[FloatArray], FloatArray],
    interval: float,
) -> NumericPart:
    """Summarize the mixture of each variable, whose members are the columns of `weights`, `moments` and the CDFs."""
    means = (weights * moments[0]).sum(axis=1)
    sds = np.sqrt((weights * (moments[1] + (moments[0] - means[:, None]) ** 2)).sum(axis=1))
    tail, bounds = (1 - interval) / 2, []
    for level in (tail, 1 - tail):
        # By Chebyshev's inequality, the quantile is in this range.
        lows, highs = means - sds / np.sqrt(tail), means + sds / np.sqrt(tail)
        for _ in range(_BISECTION_COUNT):
            middles = (lows + highs) / 2
            is_below: BoolArray = (weights * compute_cdfs(middles[:, None])).sum(axis=1) < level
            lows, highs = np.where(is_below, middles, lows), np.where(is_below, highs, middles)
        bounds.append(highs)
    return NumericPart(variables, np.array([means, sds, *bounds, np.zeros(len(means))]))
