"""Newton's method for the mode of a log density that need not be concave."""

from typing import NamedTuple

import numpy as np
lazy from scipy.sparse.linalg import LinearOperator, cg

from prmdb.arrays import FloatArray
from prmdb.engines.gaussian.analysis import Factor
from prmdb.engines.gaussian.errors import NoFiniteModeError, NotPositiveDefiniteError, build_singular_error
from prmdb.engines.gaussian.objective import Objective

# The decrement is the squared length of a Newton step, in posterior standard deviations.
DEFAULT_MAX_DECREMENT = 1e-12
# Below this decrement, the gain of a step can be smaller than the rounding error of the log density.
_ROUNDING_DECREMENT = 1e-5
_MAX_FACTORIZATIONS = 200
_MAX_SADDLE_ESCAPES = 8
_MAX_QUASI_NEWTON_STEPS, _MAX_HISTORY = 40, 8
_MIN_PRECONDITIONED_FLOPS, _MAX_INEXACT_STEPS, _MAX_INNER_ITERATIONS = 2e9, 12, 300
# The cost of a step, in LAPACK's floating-point operations.
_FLOPS_PER_ROW, _FLOPS_PER_FACTOR_ENTRY = 1000, 20


class ModeSearch(NamedTuple):
    """The last `point` of a search, its log density, and a positive definite precision there.

    Attributes:
        direction: None if `point` is a smooth mode. Otherwise a direction in which the density does not curve down.
    """

    point: FloatArray
    value: float
    factor: Factor
    direction: FloatArray | None


@np.errstate(all="ignore")
def find_finite_start(objective: Objective, start: FloatArray) -> FloatArray:
    """Return `start`, moved in the components in which the density or its gradient is not finite there."""
    if np.isfinite(objective.compute_value(start) + objective.compute_gradients(start[:, None]).sum()):
        return start
    rng, point = np.random.default_rng(0), start[:, None]
    for scale in 2.0 ** np.arange(-1, 12):
        for offsets in (1.0, -1.0, rng.random(point.shape), rng.standard_normal(point.shape)):
            gradient_sums = objective.components.sum_latents(objective.compute_gradients(point))
            is_finite = np.isfinite(objective.compute_component_values(point) + gradient_sums)
            if is_finite.all():
                objective.check_finite(point[:, 0])
                return point[:, 0]
            point = np.where(is_finite[objective.components.labels], point, start[:, None] + scale * offsets)
    objective.check_finite(point[:, 0])
    return point[:, 0]


def factorize_precision(objective: Objective, *batches: FloatArray) -> tuple[Factor, bool]:
    """Factorize the mean precision at the points in `batches`, or a positive definite substitute.

    Returns:
        The factor, and whether it is of the precision itself.
    """

    def compute_mean_precision(is_convexified: bool) -> FloatArray:
        precisions = (objective.compute_precisions(points, is_convexified, is_averaged=True) for points in batches)
        return np.hstack(list(precisions)).mean(axis=1)

    values = compute_mean_precision(False)
    if not np.isfinite(values).all():
        objective.check_finite(batches[0][:, 0])
    try:
        return objective.analysis.factorize(values), True
    except NotPositiveDefiniteError:
        convexified = compute_mean_precision(True)
    diagonal = convexified[: objective.latent_count]
    diagonal += np.where(diagonal > 0, 1e-10 * diagonal, 1)
    try:
        return objective.analysis.factorize(0.8 * values + 0.2 * convexified), False
    except NotPositiveDefiniteError:
        pass
    try:
        return objective.analysis.factorize(convexified), False
    except NotPositiveDefiniteError as error:
        raise build_no_mode_error(objective, error.latent_index) from None


@np.errstate(all="ignore")
def search_mode(
    objective: Objective,
    start: FloatArray,
    stale_factor: Factor | None = None,
    max_decrement: float = DEFAULT_MAX_DECREMENT,
) -> ModeSearch:
    """Ascend from `start`. Each factor, first `stale_factor`, is reused for several steps."""
    point = find_finite_start(objective, start)
    value = objective.compute_value(point)
    symbolic = objective.analysis.symbolic
    if (
        stale_factor is None
        and symbolic
        and symbolic.flop_count > _MIN_PRECONDITIONED_FLOPS
        and not objective.is_quadratic
    ):
        point, value = _approach_mode(objective, point, value, max_decrement)
    elif stale_factor is not None and not objective.is_quadratic:
        point, value = _take_steps(objective, stale_factor, point, value, max_decrement)
    rng, escape_count, previous_decrement = np.random.default_rng(0), 0, np.inf
    for _ in range(_MAX_FACTORIZATIONS):
        factor, is_concave = factorize_precision(objective, point[:, None])
        step, decrement = _compute_step(objective, factor, point)
        if is_concave and objective.is_quadratic:
            # The second step is iterative refinement.
            point = point + step
            point += _compute_step(objective, factor, point)[0]
            return ModeSearch(point, objective.compute_value(point), factor, None)
        if is_concave and (decrement <= max_decrement or previous_decrement / 1.2 <= decrement < _ROUNDING_DECREMENT):
            # The decrement also vanishes along an asymptote, where a far point is no worse.
            is_asymptote = decrement > 0 and objective.compute_value(point + step / decrement**0.5) > value - 1e-6
            return (
                ModeSearch(point, value, factor, step)
                if is_asymptote
                else ModeSearch(point + step, value, factor, None)
            )
        previous_decrement, previous_value, previous_point = decrement, value, point
        if not is_concave and decrement < _ROUNDING_DECREMENT:
            step = _find_flattest_direction(objective, factor, point, rng)
            if (escape_count := escape_count + 1) > _MAX_SADDLE_ESCAPES or objective.is_quadratic:
                break
            point, value = _search_line(objective, point, step, 1.0)
            continue
        point, value = _take_steps(objective, factor, point, value, max_decrement)
        may_be_stalled = objective.has_steps or np.array_equal(point, previous_point)
        if not np.abs(point).max() < 1e100 or (
            may_be_stalled and _is_stalled(objective, value - previous_value, decrement)
        ):
            break
    return ModeSearch(point, value, factor, step)


def _approach_mode(
    objective: Objective, point: FloatArray, value: float, max_decrement: float
) -> tuple[FloatArray, float]:
    """Take inexact Newton steps by conjugate gradients, so that one costly factorization may suffice."""
    tolerance = 0.1
    for _ in range(_MAX_INEXACT_STEPS):
        values = objective.compute_precisions(point[:, None], is_convexified=True)[:, 0]
        gradient = objective.compute_gradients(point[:, None])[:, 0]
        matrix = objective.analysis.assembler.pattern.build_matrix(values)
        try:
            preconditioner = LinearOperator(
                matrix.shape, objective.analysis.build_preconditioner(values).solve, dtype=float
            )
        except NotPositiveDefiniteError:
            break
        step, is_unconverged = cg(matrix, gradient, rtol=tolerance, maxiter=_MAX_INNER_ITERATIONS, M=preconditioner)
        decrement, new_value = float(gradient @ step), objective.compute_value(point + step)
        if value + 0.1 * decrement - _ROUNDING_DECREMENT <= new_value < np.inf:
            point, value = point + step, new_value
        else:
            point, value = _search_line(objective, point, step, 0.5)
        if is_unconverged or not 10 * decrement * max(tolerance**2, decrement) > max_decrement:
            break
        tolerance = float(np.clip(np.sqrt(decrement / objective.latent_count), 1e-4, 0.1))
    return point, value


def _is_stalled(objective: Objective, gain: float, decrement: float) -> bool:
    """Return whether a step gained nothing, or was cut short by a kink or by the boundary of the support."""
    return decrement >= _ROUNDING_DECREMENT and gain <= (0.02 * min(decrement, 1) if objective.has_steps else 0)


def build_no_mode_error(objective: Objective, latent_index: int) -> NoFiniteModeError:
    location = objective.density.format_latent(latent_index)
    if objective.is_quadratic:
        # Normal priors give a quadratic density a mode, so only rounding can have hidden it.
        return build_singular_error(location, latent_index)
    error = NoFiniteModeError(
        location,
        "the posterior has no finite, smooth mode: its density is flat, unbounded or cut off along this variable",
        "give the variable a narrower prior, and keep every sd that depends on it away from 0",
    )
    error.latent_index = latent_index
    return error


def _compute_step(objective: Objective, factor: Factor, point: FloatArray) -> tuple[FloatArray, float]:
    gradient = objective.compute_gradients(point[:, None])[:, 0]
    with np.errstate(all="ignore"):
        step = factor.solve(gradient)
        return step, float(gradient @ step)


def _take_steps(
    objective: Objective, factor: Factor, point: FloatArray, value: float, max_decrement: float
) -> tuple[FloatArray, float]:
    """Run L-BFGS with `factor` as the initial precision, for about as long as a new factor would take.

    Returns:
        The last point and its log density.
    """
    step_cost = _FLOPS_PER_ROW * objective.row_count + _FLOPS_PER_FACTOR_ENTRY * factor.entry_count
    history: list[tuple[FloatArray, FloatArray]] = []
    previous_decrement = np.inf
    gradient = objective.compute_gradients(point[:, None])[:, 0]
    for step_index in range(_MAX_QUASI_NEWTON_STEPS):
        step = _solve_with_history(factor, history, gradient)
        decrement = float(gradient @ step)
        if decrement <= max_decrement / 100:
            break
        if step_index > 2 * factor.flop_count / step_cost and not decrement < previous_decrement / 10:
            break
        new_point = point + step
        new_value, new_gradient = (
            objective.compute_value(new_point),
            objective.compute_gradients(new_point[:, None])[:, 0],
        )
        # Near the mode, the slope is a more precise test of the step than the value, whose terms may cancel.
        if decrement < 1 and not objective.has_steps and np.isfinite(new_value):
            is_acceptable = abs(float(new_gradient @ step)) <= 0.8 * decrement
        else:
            is_acceptable = abs(new_value - value - decrement / 2) <= 0.4 * decrement + _ROUNDING_DECREMENT
        if not is_acceptable:
            size = 1.0 if new_value > value + decrement / 2 else 0.5
            new_point, new_value = _search_line(objective, point, step, size)
            if _is_stalled(objective, new_value - value, decrement):
                return new_point, new_value
            new_gradient = objective.compute_gradients(new_point[:, None])[:, 0]
        history.append((new_point - point, gradient - new_gradient))
        point, value, gradient, previous_decrement = new_point, new_value, new_gradient, decrement
        if not history[-1][0] @ history[-1][1] > 0:
            break
        del history[:-_MAX_HISTORY]
    return point, value


def _solve_with_history(
    factor: Factor, history: list[tuple[FloatArray, FloatArray]], gradient: FloatArray
) -> FloatArray:
    """Apply the two-loop recursion of L-BFGS. `history` pairs each step with the decrease of the gradient."""
    coefficients = []
    for step, change in reversed(history):
        coefficients.append(step @ gradient / (step @ change))
        gradient = gradient - coefficients[-1] * change
    result = factor.solve(gradient)
    for (step, change), coefficient in zip(history, reversed(coefficients), strict=True):
        result += (coefficient - change @ result / (step @ change)) * step
    return result


def _search_line(objective: Objective, point: FloatArray, step: FloatArray, size: float) -> tuple[FloatArray, float]:
    """Scale `step` in each component by a power of 2 that is a local optimum, starting from `size`."""
    labels = objective.components.labels

    def compute_values(sizes: FloatArray) -> FloatArray:
        values = objective.compute_component_values((point + sizes[labels] * step)[:, None])[:, 0]
        return np.where(np.isfinite(values), values, -np.inf)

    step = np.nan_to_num(step, posinf=1e100, neginf=-1e100)
    best_sizes = np.zeros(labels.max() + 1)
    best_values = compute_values(best_sizes)
    sizes, ratios = best_sizes + size, np.full(len(best_sizes), 0.5)
    is_active = objective.components.sum_latents(np.abs(step)) > 0
    for iteration in range(60):
        values = compute_values(sizes)
        is_better = is_active & (values > best_values)
        if iteration == 0 and size >= 1:
            ratios[is_better] = 2
        is_active &= is_better | ((best_sizes == 0) & (values < best_values - 1e-12 * np.abs(best_values)))
        best_sizes[is_better], best_values[is_better] = sizes[is_better], values[is_better]
        is_active &= sizes < 64
        if not is_active.any():
            break
        sizes *= ratios
    point = point + best_sizes[labels] * step
    return point, objective.compute_value(point)


def _find_flattest_direction(
    objective: Objective, factor: Factor, point: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return a direction of least curvature in each component, by power iteration against the substitute `factor`."""
    precision = objective.analysis.assembler.pattern.build_matrix(objective.compute_precisions(point[:, None])[:, 0])
    substitute = objective.analysis.assembler.pattern.build_matrix(factor.values)
    direction = factor.draw(1, rng)
    for _ in range(30):
        direction -= factor.solve(precision @ direction)
        lengths = np.sqrt(np.abs(objective.components.sum_latents(direction * (substitute @ direction))))
        direction /= np.maximum(lengths, 1e-6)[objective.components.labels]
    return direction[:, 0]
