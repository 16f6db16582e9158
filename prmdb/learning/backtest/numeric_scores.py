"""Scores of the forecasts of a real or a count."""

import numpy as np
lazy from scipy.special import logsumexp

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.density.expressions import apply_operator, make_column, make_constant
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.worlds import RejectionSampler
from prmdb.engines.results import NumericSummary
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.forward import Draws
from prmdb.ground.continuous.sampling import ForwardSampler
from prmdb.learning.backtest.scores import RowScores, TrainingRows, compute_frequency_log_losses

# The draws behind a predictive density, as a multiple of 1 / tolerance. The bias of its logarithm is about 1 / draws.
_DRAWS_PER_TOLERANCE = 10


def score_numeric_forecasts(
    posterior: ContinuousPosterior,
    summary: NumericSummary,
    outcomes: FloatArray,
    training: TrainingRows,
    is_count: bool,
) -> RowScores:
    """Score the forecasts `summary` of the targets of `posterior`.

    The baseline is the distribution of `training`: its frequencies for a count, and otherwise a normal.
    """
    shares = training.frequencies / training.frequencies.sum()
    mean = shares @ training.outcomes
    with np.errstate(all="ignore"):
        log_losses = _compute_normal_losses(outcomes, summary.means, summary.sds)
        baseline_losses = (
            compute_frequency_log_losses(training, outcomes)
            if is_count
            else _compute_normal_losses(outcomes, mean, np.sqrt(shares @ (training.outcomes - mean) ** 2))
        )
    is_normal = posterior.relevant.is_affine[posterior.targets] & (posterior.is_gaussian and not posterior.has_events)
    if not is_normal.all():
        log_losses[~is_normal] = -_estimate_log_densities(
            posterior, posterior.targets[~is_normal], outcomes[~is_normal], is_count
        )
    return RowScores(
        log_losses,
        np.full(len(outcomes), np.nan),
        baseline_losses,
        squared_errors=(outcomes - summary.means) ** 2,
        is_covered=(summary.lowers <= outcomes) & (outcomes <= summary.uppers),
    )


def _compute_normal_losses(outcomes: FloatArray, means: FloatArray | float, sds: FloatArray | float) -> FloatArray:
    return ((outcomes - means) / sds) ** 2 / 2 + np.log(sds * np.sqrt(2 * np.pi))


def _estimate_log_densities(
    posterior: ContinuousPosterior, variables: IntArray, outcomes: FloatArray, is_count: bool
) -> FloatArray:
    """Return the log predictive density of `outcomes`, as the mean over draws of their density given their parents.

    A count that is a `value` gets its frequency among the draws. A real one has no known density, and gets NaN.
    """
    values, log_totals = np.full((2, len(posterior.network.observed)), np.nan)
    values[variables] = outcomes
    rules = posterior.relevant.get_rules(~np.isnan(values))
    random_rules = [rule for rule in rules if isinstance(rule, Conditional) and rule.is_random]
    counted = (
        np.setdiff1d(variables, concat_ints(*(rule.variables for rule in random_rules))) if is_count else variables[:0]
    )
    read_variables = concat_ints(counted, *(parents for rule in random_rules for parents in rule.parents))
    sampler = RejectionSampler(posterior, ForwardSampler(posterior.relevant, posterior.coordinates, read_variables))
    draw_count = int(_DRAWS_PER_TOLERANCE / posterior.settings.tolerance) if len(read_variables) else 1
    log_totals[concat_ints(*(rule.variables for rule in random_rules))], hit_counts = -np.inf, np.zeros(len(counted))
    while sampler.accepted_count < draw_count:
        posterior.settings.progress("scoring", sampler.accepted_count / draw_count)
        draws, replicates = sampler.draw_batch(draw_count - sampler.accepted_count)
        hit_counts += (draws.get_values(counted) == values[counted, None]).sum(axis=1)
        for rule in random_rules if len(replicates) else ():
            log_densities = _evaluate_log_densities(posterior, rule, values[rule.variables], draws)
            log_totals[rule.variables] = np.logaddexp(log_totals[rule.variables], logsumexp(log_densities, axis=1))
    # An outcome that was never drawn counts as half a draw.
    log_totals[counted] = np.log(np.maximum(hit_counts, 0.5))
    return log_totals[variables] - np.log(sampler.accepted_count)


def _evaluate_log_densities(
    posterior: ContinuousPosterior, rule: Conditional, outcomes: FloatArray, draws: Draws
) -> FloatArray:
    value, log_density = make_column(len(rule.columns)), make_constant(-np.inf)
    for condition, family, arguments in reversed(rule.cases):
        case_density = (
            NUMERIC_FAMILIES[family].build_log_density(value, *arguments)
            if family in NUMERIC_FAMILIES
            else apply_operator("log", apply_operator("equal", value, arguments[0]))
        )
        log_density = apply_operator("where", condition, case_density, log_density)
    (log_densities,) = rule._replace(columns=(*rule.columns, outcomes)).evaluate_expressions(
        [log_density], posterior.network.parameters, draws.get_values
    )
    return np.broadcast_to(
        np.nan_to_num(log_densities, nan=-np.inf, neginf=-np.inf), (len(outcomes), draws.matrix.shape[1])
    )
