"""Fitting the parameters of a ground network with reals."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, concat_ints
from prmdb.density.expressions import apply_operator, find_leaves
from prmdb.density.logarithms import find_log_odds
from prmdb.density.model import FactorGroup, LogDensity
from prmdb.engines.continuous.mixed_posterior import MixedModel
from prmdb.engines.continuous.posterior import compute_warm_start
from prmdb.engines.gaussian.blas_threads import limit_blas_threads
from prmdb.engines.mixed.exact import plan_exact_posterior
from prmdb.engines.mixed.summation import sum_out_local_latents
from prmdb.engines.settings import EngineSettings
from prmdb.errors import ModelError, RefusedError
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.conditioning import condition_network
from prmdb.ground.continuous.coordinates import build_coordinates
from prmdb.ground.continuous.density import build_density
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ground.continuous.relevance import HiddenDiscreteError, RelevantNetwork, select_relevant
from prmdb.ground.continuous.validation import check_known_arguments, list_case_requirements
from prmdb.learning.marginal.likelihood import MarginalLikelihood
from prmdb.learning.marginal.mixtures import MixtureLikelihood, MixtureOptimizer
from prmdb.learning.marginal.optimizer import Optimizer, Optimum
from prmdb.learning.marginal.partition import build_linked_table_error
from prmdb.learning.parameters.marking import find_structural_parameters
from prmdb.learning.parameters.timeout import FitTimeout
from prmdb.model.spec import ModelSpec
from prmdb.planner.planner import is_exact_required
from prmdb_sql.option_names import format_option, quote_option

# The draws that check the distributions of a mixture, and whose median starts the search for its mode.
_PRIOR_DRAW_COUNT = 15


class MarginalFit(NamedTuple):
    """The result of a fit.

    Attributes:
        values: The fitted value of each parameter that the likelihood reads.
        modes: For each variable of the network, its coordinate at the mode, or NaN if it has none.
        is_exact: Whether `log_likelihood` is exact, and not a Laplace approximation.
    """

    values: Mapping[str, float]
    modes: FloatArray
    log_likelihood: float
    is_exact: bool
    optimizer: Optimizer
    optimum: Optimum


def find_fixed_parameters(model: ModelSpec, network: ContinuousNetwork) -> set[str]:
    """Return the parameters of `network` of which the likelihood is not a smooth function."""
    cases = (case for block in network.blocks.values() for case in block.cases)
    trials = find_leaves([case.arguments[1] for case in cases if case.family == "binomial"], "parameter")
    return find_structural_parameters(model) | network.fixed_parameters | {leaf.value for leaf in trials}


@limit_blas_threads()
def fit_network(
    model: ModelSpec,
    network: ContinuousNetwork,
    settings: EngineSettings,
    modes: FloatArray | None = None,
    *,
    is_for_forecasts: bool = False,
) -> MarginalFit:
    """Maximize the marginal likelihood of the observations of `network`, from its parameters.

    Args:
        modes: Those of the fit to a subset of the same data that gave `network` its parameters, for a warm start.
        is_for_forecasts: As for `Optimizer.maximize`.

    Raises:
        UnsupportedModelError: The evidence has no density over reals alone.
    """
    free_names = network.parameters.keys() - find_fixed_parameters(model, network)
    conditioned = condition_network(network, free_names)
    try:
        relevant = select_relevant(conditioned, concat_ints(), use_all_evidence=True)
    except HiddenDiscreteError:
        relevant = select_relevant(conditioned, concat_ints(), use_all_evidence=True, allow_discrete=True)
        return _fit_mixture(model, relevant, settings)._replace(modes=np.full(len(network.observed), np.nan))
    _check_no_events(relevant)
    for block in network.blocks.values():
        if block.is_input and relevant.has_evidence_below[block.variable_slice].any():
            raise build_linked_table_error(block.template)
    coordinates = build_coordinates(relevant)
    likelihood = MarginalLikelihood(*_constrain_density(model, relevant, build_density(relevant, coordinates).density))
    is_exact, start = likelihood.objective.is_quadratic, None
    if not is_exact:
        _reject_exact_method(settings)
        start = compute_warm_start(relevant, coordinates, modes)
    optimizer = Optimizer(likelihood, FitTimeout(settings.max_seconds), lambda stage: settings.progress(stage, 0.0))
    optimum = optimizer.maximize(start, is_warm=modes is not None, is_for_forecasts=is_for_forecasts)
    modes = np.full(len(network.observed), np.nan)
    modes[coordinates.latents] = optimum.iterate.evaluation.fit.mode
    values = dict(zip(likelihood.names, optimum.values.tolist(), strict=True))
    _check_fitted_values(relevant, values)
    return MarginalFit(values, modes, optimum.log_likelihood + coordinates.log_jacobian, is_exact, optimizer, optimum)


def _fit_mixture(model: ModelSpec, relevant: RelevantNetwork, settings: EngineSettings) -> MarginalFit:
    """Fit a network with discrete latents: exactly if possible, or else with those summed out of the density."""
    _check_no_events(relevant)
    mixed, network = MixedModel(relevant, build_coordinates(relevant)), relevant.conditioned.network
    rng, start = np.random.default_rng(settings.seed), None
    arguments = FitTimeout(settings.max_seconds), lambda stage: settings.progress(stage, 0.0)
    optimizer: Optimizer
    if solver := plan_exact_posterior(mixed.density):
        mixed.solve_and_check(solver, rng)

        def compute_log_evidence(values: Mapping[str, float]) -> float:
            return mixed.solve_exactly(solver, mixed.density.with_parameters(values)).log_evidence

        density, names = _constrain_density(model, relevant, mixed.density.joint)
        optimizer = MixtureOptimizer(MixtureLikelihood(density, names, compute_log_evidence), *arguments)
    # The Laplace approximation needs one mode, and a real with a discrete parent has one for each state.
    elif not mixed.build_children_matrix().nnz and (summed := sum_out_local_latents(mixed.density)):
        _reject_exact_method(settings)
        start = np.median(mixed.draw_prior(_PRIOR_DRAW_COUNT, rng), axis=1)[mixed.density.real_latents]
        optimizer = Optimizer(MarginalLikelihood(*_constrain_density(model, relevant, summed)), *arguments)
    else:
        variable = int(relevant.is_discrete.argmax())
        problem = (
            f"{network.format_variable_name(variable)} is discrete and unobserved, and can be neither enumerated nor "
            "summed out beside the unknown reals, so the likelihood cannot be computed"
        )
        fix = "make each parameter an attribute with a prior, and query it"
        raise RefusedError(network.get_block(variable).template.location, problem, fix)
    optimum = optimizer.maximize(start)
    values = dict(zip(optimizer.likelihood.names, optimum.values.tolist(), strict=True))
    _check_fitted_values(relevant, values)
    log_likelihood = optimum.log_likelihood + mixed.coordinates.log_jacobian
    return MarginalFit(values, np.zeros(0), log_likelihood, bool(solver), optimizer, optimum)


def _constrain_density(
    model: ModelSpec, relevant: RelevantNetwork, density: LogDensity
) -> tuple[LogDensity, list[str]]:
    """Return `density` with the factors that keep its arguments in range, and the parameters that it reads."""
    density = density._replace(groups=(*density.groups, *_iter_range_constraints(relevant)))
    read_names = {leaf.value for leaf in find_leaves([group.log_density for group in density.groups], "parameter")}
    return density, [name for name in model.parameters if name in read_names]


def _reject_exact_method(settings: EngineSettings) -> None:
    if is_exact_required(settings):
        problem = "the posterior of the reals is not Gaussian, so the likelihood has no closed form"
        raise RefusedError(format_option("method", "exact"), problem, f"leave out {quote_option('method')}")


def _check_no_events(relevant: RelevantNetwork) -> None:
    network = relevant.conditioned.network
    for variable in np.flatnonzero(relevant.is_event)[:1]:
        problem = (
            f"{network.format_variable_name(variable)} is observed and is a `value` of unobserved variables, "
            "so the likelihood is not smooth in them"
        )
        fix = "give it a distribution, such as {logit: …} or {ordered_logit: …}"
        raise RefusedError(network.get_block(variable).template.location, problem, fix)


def _get_fitted_rules(relevant: RelevantNetwork) -> list[Conditional]:
    rules = relevant.get_rules(relevant.is_likelihood | relevant.is_latent)
    return [rule for rule in rules if isinstance(rule, Conditional) and rule.family]


def _iter_range_constraints(relevant: RelevantNetwork) -> Iterator[FactorGroup]:
    """Yield factors of weight 0 that are undefined where an argument leaves its range.

    The likelihood alone may not be, as when no row is between two cuts, or every count is 0.
    """
    for rule in _get_fitted_rules(relevant):
        for _, value, constraint in list_case_requirements(rule.block, rule.cases[0]):
            is_bounded = value.operator == "exp" or find_log_odds(value) is not None
            if is_bounded or find_leaves([value], "predictor") or not find_leaves([value], "parameter"):
                continue
            allows_negative, allows_zero, allows_large = constraint.is_satisfied(np.array([-1.0, 0.0, 2.0]))
            margins = [value] * int(allows_zero and not allows_negative) + [1 - value] * int(allows_zero > allows_large)
            row_count = len(rule.variables) if find_leaves([value], "column") else 1
            for margin in margins:
                # The offset keeps the logarithm finite on the bound itself.
                log_margin, columns = apply_operator("log", margin + 1e-300), rule.select_rows(slice(row_count)).columns
                yield FactorGroup(row_count, log_margin, (), columns, weights=np.zeros(row_count))


def _check_fitted_values(relevant: RelevantNetwork, values: Mapping[str, float]) -> None:
    """Raise if `values` break a requirement that is no range, such as that probabilities sum to 1."""
    network = relevant.conditioned.network.replace_parameters(values)
    for rule in (rule for rule in _get_fitted_rules(relevant) if rule.family == "weights"):
        try:
            check_known_arguments(network, rule)
        except ModelError as error:
            raise RefusedError(error.place, f"with the fitted parameters, {error.problem}", error.fix) from None
