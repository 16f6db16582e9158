"""The marginals that need no sampling: of known values, of known distributions, and of a Gaussian's linear forms."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import (
    Expression,
    apply_operator,
    find_leaves,
    make_predictor,
    sort_subexpressions,
    substitute_expressions,
)
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.density.finite_families import FINITE_FAMILIES
from prmdb.density.folding import is_affine
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.result import DiscretePart, MarginalPart, NumericPart
from prmdb.engines.continuous.updates import UpdatedRows
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Conditional, fold_conditional
from prmdb.ground.continuous.linear_rules import linearize_expression
from prmdb.ground.continuous.thresholds import ValueInliner


class ClosedForm(NamedTuple):
    """A function that computes the marginals of `variables`.

    If `needs_fit`, it reads the Gaussian's variances, and takes optional `UpdatedRows` to compute instead.
    """

    variables: IntArray
    compute_marginals: Callable[..., MarginalPart]
    needs_fit: bool = False


def plan_closed_forms(posterior: ContinuousPosterior, use_fit: bool) -> Iterator[ClosedForm]:
    """Yield the closed forms of the targets that have one. `use_fit` says that the Gaussian fit is the posterior."""
    relevant, is_target = posterior.relevant, np.zeros_like(posterior.relevant.is_latent)
    conditioned, is_target[posterior.targets] = relevant.conditioned, True
    is_linear = np.zeros_like(is_target)
    for block in posterior.network.blocks.values():
        variables = block.offset + np.flatnonzero(is_target[block.variable_slice])
        if len(known := variables[~conditioned.is_unknown[variables]]):
            yield ClosedForm(
                known, partial(_build_point_masses, known, conditioned.values[known], block.template.is_real)
            )
        if use_fit and block.template.is_real and len(linear := variables[relevant.is_affine[variables]]):
            is_linear[linear] = True
            yield ClosedForm(linear, partial(_summarize_linear_forms, posterior, linear), needs_fit=True)
    for rule in relevant.get_rules(is_target & conditioned.is_unknown & ~is_linear):
        if not isinstance(rule, Conditional):
            continue
        if rule.is_random and not rule.parents:
            rule = rule.select_rows(np.flatnonzero(~relevant.has_evidence_below[rule.variables]))
            yield ClosedForm(rule.variables, partial(_summarize_prior, posterior, rule))
        elif use_fit and not rule.is_random and not rule.block.template.is_real:
            for inlined in _inline_discrete_values(posterior, rule):
                yield from _plan_comparisons(posterior, inlined)


def _inline_discrete_values(posterior: ContinuousPosterior, rule: Conditional) -> list[Conditional]:
    """Return `rule` in groups of rows, with the formula of each discrete `value` in place of its variable."""
    relevant = posterior.relevant
    if relevant.is_affine[concat_ints(*rule.parents)].all():
        return [rule]
    values = [
        parent
        for parent in relevant.get_rules(relevant.conditioned.is_unknown & ~relevant.is_latent)
        if not (parent.is_random or parent.block.template.is_real)
    ]
    groups = ValueInliner(values, len(relevant.is_latent)).inline_parents(rule)
    return [part for group in groups for part in fold_conditional(group, {})]


def _build_point_masses(variables: IntArray, values: FloatArray, is_real: bool) -> MarginalPart:
    if is_real:
        zeros = np.where(np.isnan(values), np.nan, 0)
        return NumericPart(variables, np.array([values, zeros, values, values, zeros]))
    return DiscretePart(variables, values, np.ones(1), np.zeros(1))


def _build_normal_part(variables: IntArray, means: FloatArray, sds: FloatArray, interval: float) -> NumericPart:
    half_widths = sds * special.ndtri((1 + interval) / 2)
    return NumericPart(
        variables, np.array([means, sds, means - half_widths, means + half_widths, np.zeros(len(means))])
    )


def _compute_moments(
    posterior: ContinuousPosterior, form: tuple[Any, FloatArray], variances: FloatArray, updated: UpdatedRows | None
) -> tuple[FloatArray, FloatArray]:
    """Return the means and the variances of the rows of `form`, or of those that are `updated`."""
    matrix, offsets = form
    means = matrix @ posterior.fit.mode + offsets
    return updated.updates.update_moments(matrix, means, variances, *updated[1:]) if updated else (means, variances)


def _summarize_linear_forms(
    posterior: ContinuousPosterior, variables: IntArray, updated: UpdatedRows | None = None
) -> NumericPart:
    form = posterior.coordinates.select_forms(variables)
    means, variances = _compute_moments(posterior, form, posterior.fit.get_linear_variances(form[0]), updated)
    variables = variables[updated.rows] if updated else variables
    return _build_normal_part(variables, means, np.sqrt(variances), posterior.settings.interval)


def _summarize_prior(posterior: ContinuousPosterior, rule: Conditional) -> MarginalPart:
    """Return the distribution of `rule`, whose arguments are known."""
    if rule.family in FINITE_FAMILIES:
        probabilities = CaseSampler(posterior.network, rule).compute_probabilities(rule, np.zeros_like)
        matrix = np.array([np.broadcast_to(column, (len(rule.variables), 1))[:, 0] for column in probabilities])
        return DiscretePart(rule.variables, rule.block.state_values[:, None], matrix, np.zeros(1))
    arguments, interval = rule.evaluate_row_values(rule.cases[0].arguments, {}), posterior.settings.interval
    if rule.family == "normal":
        return _build_normal_part(rule.variables, arguments[0], arguments[1], interval)
    distribution = NUMERIC_FAMILIES[rule.cases[0].family].make_distribution(*arguments)
    with np.errstate(all="ignore"):
        means, sds, bounds = distribution.mean(), distribution.std(), distribution.interval(interval)
    # SciPy gives Student's t with at most 1 degree of freedom an infinite mean, which is undefined.
    return NumericPart(
        rule.variables, np.array([np.where(np.isinf(means), np.nan, means), sds, *bounds, np.zeros(len(sds))])
    )


def isolate_comparisons(rule: Conditional) -> tuple[list[Expression], list[Expression]] | None:
    """Return the linear comparisons of `rule`, or None unless it reads its parents through such alone.

    Returns:
        The comparisons; and the expressions of `rule`, in which the difference between the operands of each is a new
        predictor leaf.
    """
    comparisons = [
        node
        for node in sort_subexpressions(rule.get_expressions())
        if node.operator in ("less", "less_equal", "equal")
        and all(map(is_affine, node.operands))
        and not is_affine(node)
    ]
    leaves = [make_predictor(len(rule.parents) + index) for index in range(len(comparisons))]
    tests = {node: apply_operator(node.operator, leaf, 0) for node, leaf in zip(comparisons, leaves, strict=True)}
    outcomes = [substitute_expressions(expression, tests) for expression in rule.get_expressions()]
    return (comparisons, outcomes) if comparisons and set(find_leaves(outcomes, "predictor")) <= set(leaves) else None


def _plan_comparisons(posterior: ContinuousPosterior, rule: Conditional) -> Iterator[ClosedForm]:
    """Yield the rows of `rule` that read the unknowns only by comparing one linear form with known thresholds."""
    if not (isolated := isolate_comparisons(rule)):
        return
    (comparisons, (_, outcome)), relevant = isolated, posterior.relevant
    rule = rule.select_rows(np.flatnonzero(np.all([relevant.is_affine[parents] for parents in rule.parents], axis=0)))
    differences = [
        posterior.coordinates.compose_forms(linearize_expression(rule, node.operands[0] - node.operands[1]))
        for node in comparisons
    ]
    direction = differences[0][0]
    norms = (direction * direction).sum(axis=1)
    slopes = np.array([(matrix * direction).sum(axis=1) / np.where(norms, norms, 1) for matrix, _ in differences])
    squared_norms = np.array([(matrix * matrix).sum(axis=1) for matrix, _ in differences])
    rows = np.flatnonzero((squared_norms - slopes**2 * norms <= 1e-14 * squared_norms).all(axis=0))
    forms = [(matrix[rows], offsets[rows]) for matrix, offsets in differences]
    compute = partial(_integrate_intervals, posterior, rule.select_rows(rows), outcome, forms, slopes[:, rows])
    yield ClosedForm(rule.variables[rows], compute, needs_fit=True)


def _integrate_intervals(
    posterior: ContinuousPosterior,
    rule: Conditional,
    outcome: Expression,
    forms: list[Any],
    slopes: FloatArray,
    updated: UpdatedRows | None = None,
) -> DiscretePart:
    """Return the value of `outcome` and the Gaussian mass between each two thresholds on the first of `forms`."""
    variances = posterior.fit.get_linear_variances(forms[0][0])
    moments = [
        _compute_moments(posterior, form, variances * slope**2, updated)
        for form, slope in zip(forms, slopes, strict=True)
    ]
    if updated:
        rule, slopes = rule.select_rows(updated.rows), slopes[:, updated.rows]
    means = np.array([form_means for form_means, _ in moments])
    scales = np.sign(slopes) * np.sqrt([form_variances for _, form_variances in moments])
    thresholds = np.sort(np.nan_to_num(-means / np.where(scales, scales, np.nan)), axis=0)
    lows = np.vstack([np.full(len(rule.variables), -np.inf), thresholds])
    highs = np.vstack([thresholds, np.full(len(rule.variables), np.inf)])
    probabilities = np.where(
        lows > 0, special.ndtr(-lows) - special.ndtr(-highs), special.ndtr(highs) - special.ndtr(lows)
    )
    margins = 1 + abs(thresholds).max(axis=0)
    points = (np.maximum(lows, -2 * margins) + np.minimum(highs, 2 * margins)) / 2

    def get_leaf_value(leaf: Expression) -> FloatArray:
        index = leaf.value - len(rule.parents)
        return rule.columns[leaf.value] if leaf.operator == "column" else means[index] + scales[index] * points

    return DiscretePart(rule.variables, Evaluator([outcome])(get_leaf_value)[0], probabilities, np.zeros(1))
