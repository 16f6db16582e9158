"""The joint mode of a model with reals, on the natural scale of each variable."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
lazy from scipy import stats

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, find_reachable
from prmdb.density.concavity import is_provably_concave
from prmdb.density.expressions import make_predictor
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.density.model import FactorGroup
from prmdb.engines.continuous.strategies import Strategy, create_posterior
from prmdb.engines.continuous.worlds import RejectionSampler
from prmdb.engines.gaussian.errors import InvalidDensityError, NoFiniteModeError
from prmdb.engines.gaussian.laplace import LaplaceFit, fit_laplace
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.settings import EngineSettings
from prmdb.errors import ImpossibleEvidenceError, RefusedError, format_list
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Conditional, collect_edges, select_rules
from prmdb.ground.continuous.conditioning import condition_network
from prmdb.ground.continuous.coordinates import build_coordinates
from prmdb.ground.continuous.density import build_density
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ground.continuous.relevance import RelevantNetwork, select_relevant
from prmdb.ground.continuous.sampling import ForwardSampler, compute_prior_center

_STATE_DRAW_COUNT = 512
_MAX_ALTERNATIONS = 20
# A density that may have several modes is searched again from pairs of opposite points, with this many rows in all.
_MAX_RESTART_PAIRS, _MAX_RESTARTED_ROWS = 16, 50_000


class JointMode(NamedTuple):
    """The encoded value of each variable, and why the values may not be the most probable, or None."""

    values: FloatArray
    approximation_reason: str | None


def find_joint_mode(
    network: ContinuousNetwork, targets: IntArray, settings: EngineSettings, strategy: Strategy, use_all_evidence: bool
) -> JointMode:
    """Return the most probable values of `targets`.

    Raises:
        RefusedError: If the density has no finite mode, or its mode violates a condition.
        UnsupportedModelError: If the variables have no joint density.
    """
    relevant = select_relevant(
        condition_network(network), targets, use_all_evidence=use_all_evidence, allow_discrete=True
    )
    is_real, _, is_discrete = _classify_unknowns(relevant)
    reals, is_target = np.flatnonzero(is_real), np.zeros_like(is_real)
    is_target[targets] = True
    is_random = is_real | is_discrete | ~np.isnan(network.observed)
    parents, children = collect_edges(relevant.get_rules(is_random | relevant.conditioned.is_unknown))
    has_random_descendant = np.zeros_like(is_real)
    has_random_descendant[parents[find_reachable(children, parents, is_random)[children]]] = True
    leaves = np.flatnonzero(is_discrete & ~has_random_descendant)
    if len(inner := np.flatnonzero(is_discrete & has_random_descendant)):
        network = _observe_frequent_states(network, inner, settings, strategy)

    states, values = np.full(len(leaves), np.nan), None
    for _ in range(_MAX_ALTERNATIONS):
        values, reasons = _maximize_reals(network.replace_observations(leaves, states), reals, is_target, values)
        previous_states = states
        states = _find_leaf_modes(network.replace_observations(reals, values[reals]), leaves)
        if np.array_equal(states, previous_states, equal_nan=True):
            break
    assert values is not None
    # Leaves that read no unknown are independent of everything else.
    is_coupled = np.isin(leaves, children[relevant.conditioned.is_unknown[parents]]) | ~is_target[leaves]
    if len(coupled := concat_ints(inner, leaves[is_coupled])):
        reasons.append(f"the states of {_format_templates(network, coupled)} were chosen one variable at a time")
    network = network.replace_observations(reals, values[reals]).replace_observations(leaves, states)
    return JointMode(condition_network(network).values, "; and ".join(reasons) or None)


def _format_templates(network: ContinuousNetwork, variables: IntArray) -> str:
    offsets = [block.offset for block in network.blocks.values()]
    templates = list(network.blocks)
    return format_list(templates[index] for index in np.unique(np.searchsorted(offsets, variables, "right") - 1))


def _classify_unknowns(relevant: RelevantNetwork) -> tuple[BoolArray, BoolArray, BoolArray]:
    """Return the masks of the random unknowns that are real, of the positive ones, and of those that are discrete."""
    is_real, is_positive, is_discrete = np.zeros((3, len(relevant.is_latent)), bool)
    for rule in relevant.get_rules(relevant.conditioned.is_unknown):
        if isinstance(rule, Conditional) and rule.is_random:
            supports = {NUMERIC_FAMILIES[case.family].support for case in rule.cases if case.family in NUMERIC_FAMILIES}
            (is_real if supports & {"real", "positive"} else is_discrete)[rule.variables] = True
            is_positive[rule.variables] = supports == {"positive"}
    return is_real, is_positive, is_discrete


def _observe_frequent_states(
    network: ContinuousNetwork, variables: IntArray, settings: EngineSettings, strategy: Strategy
) -> ContinuousNetwork:
    """Observe each of `variables` in its most frequent state in posterior draws, or in one draw if those conflict."""
    posterior = create_posterior(network, variables, settings, strategy)
    sampler = RejectionSampler(posterior, ForwardSampler(posterior.relevant, posterior.coordinates, variables))
    batches = []
    while sampler.accepted_count < _STATE_DRAW_COUNT:
        batches.append(sampler.draw_batch(_STATE_DRAW_COUNT)[0].get_values(variables))
    draws = np.hstack(batches)
    with suppress(ImpossibleEvidenceError):
        observed = network.replace_observations(variables, stats.mode(draws, axis=1).mode)
        create_posterior(observed, variables, settings, strategy, use_all_evidence=True)
        return observed
    return network.replace_observations(variables, draws[:, 0])


def _find_leaf_modes(network: ContinuousNetwork, leaves: IntArray) -> FloatArray:
    """Return the most probable value of each of the discrete `leaves`, whose parents must all be known."""
    if not len(leaves):
        return np.zeros(0)
    conditioned = condition_network(network)
    values, is_leaf = conditioned.values.copy(), np.zeros_like(conditioned.is_unknown)
    is_leaf[leaves] = conditioned.is_unknown[leaves]
    for rule in select_rules(conditioned.get_rules(), is_leaf):
        assert isinstance(rule, Conditional)
        sampler, shape = CaseSampler(network, rule), (len(rule.variables), 1)
        if rule.block.states:
            probabilities = [
                np.broadcast_to(column, shape) for column in sampler.compute_probabilities(rule, np.zeros_like)
            ]
            values[rule.variables] = rule.block.state_values[np.hstack(probabilities).argmax(axis=1)]
            continue
        for family, _, arguments in sampler.iter_cases(rule, np.zeros_like):
            distribution = NUMERIC_FAMILIES[family].make_distribution(*arguments)
            # Each count family has its mode within 1 of this point, where successive probabilities are equal.
            centers = distribution.mean() - (arguments[0] / arguments[1] if family == "negative_binomial" else 0)
            candidates = np.broadcast_to(np.maximum(np.floor(centers), 0), shape) + np.arange(2)
            values[rule.variables] = candidates[:, 0] + distribution.logpmf(candidates).argmax(axis=1)
    return values[leaves]


def _maximize_reals(
    network: ContinuousNetwork, reals: IntArray, is_target: BoolArray, start_values: FloatArray | None
) -> tuple[FloatArray, list[str]]:
    """Return values in which `reals` are at their mode, and the reasons why it may not be that of the targets."""
    conditioned = condition_network(network)
    relevant = select_relevant(conditioned, concat_ints(reals, np.flatnonzero(is_target)), use_all_evidence=False)
    is_real, is_positive, _ = _classify_unknowns(relevant)
    # A barren real that is not linear and normal has no coordinate yet.
    relevant = relevant._replace(
        is_latent=is_real, is_log_scaled=is_positive, is_affine=relevant.is_affine | (is_real & ~is_positive)
    )
    coordinates = build_coordinates(relevant)
    density = build_density(relevant, coordinates).density
    # The coordinate of a positive variable is its logarithm, so its density has a Jacobian that a target must lose.
    if len(positives := np.flatnonzero(is_positive & is_target)):
        jacobians = FactorGroup(len(positives), -make_predictor(0), (coordinates.matrix[positives],), ())
        density = density._replace(groups=(*density.groups, jacobians))
    objective, latents, reasons = Objective(density), coordinates.latents, []
    if start_values is None:
        start = compute_prior_center(relevant, coordinates)
    else:
        start = start_values[latents]
        start[is_positive[latents]] = np.log(start[is_positive[latents]])
    fit, rng = fit_laplace(objective, start), np.random.default_rng(0)
    if not (objective.is_quadratic or is_provably_concave(density)):
        reasons.append("the density is not known to be log-concave, so this is the best mode that a local search found")
        fit = _search_from_restarts(fit, rng)
    # The mode of a Gaussian is also that of any of its linear forms.
    is_linear = (relevant.is_affine | is_real)[is_target & conditioned.is_unknown].all()
    if len(others := np.flatnonzero(is_real & ~is_target)) and not (objective.is_quadratic and is_linear):
        reasons.append(f"{_format_templates(network, others)} could not be integrated out, and took the joint mode too")
    sampler = ForwardSampler(relevant, coordinates, reals)
    draws = sampler.draw(fit.mode[:, None], rng)
    if (weights := sampler.compute_weights(draws, rng)) is not None:
        if weights[0] == 0:
            raise RefusedError(
                network.get_block(int(relevant.is_event.argmax())).template.location,
                "the density is highest where the conditions on reals fail, so it has no smooth mode within them",
                "observe a value in place of a range, or use `query` for the mean and the interval",
            )
        if weights[0] < 1 or (len(others) and not reasons):
            reasons.append("a condition or a likelihood on reals was checked, but not maximized")
    values = np.full(len(network.observed), np.nan)
    values[reals] = draws.get_values(reals)[:, 0]
    return values, reasons


def _search_from_restarts(fit: LaplaceFit, rng: np.random.Generator) -> LaplaceFit:
    """Return the best of the modes that are found from around that of `fit`, in each independent component."""
    objective, modes = fit.objective, [fit.mode]
    pair_count = int(np.clip(_MAX_RESTARTED_ROWS // objective.row_count // 2, 1, _MAX_RESTART_PAIRS))
    deviations = fit.factor.draw(pair_count, rng) * np.geomspace(2, 20, pair_count)
    for start in (fit.mode[:, None] + np.hstack([deviations, -deviations])).T:
        with suppress(InvalidDensityError, NoFiniteModeError):
            modes.append(fit_laplace(objective, start).mode)
    points = np.stack(modes, axis=1)
    best = objective.compute_component_values(points).argmax(axis=1)[objective.components.labels]
    return fit_laplace(objective, points[np.arange(len(points)), best])
