"""Value of information in a model with reals: exact between linear normal variables, and otherwise from draws."""

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_unique, concat_ints
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.strategies import create_posterior
from prmdb.engines.continuous.worlds import RejectionSampler
from prmdb.errors import RefusedError, format_list
from prmdb.explain.context import RECOVERABLE_ERRORS, format_error_reason
from prmdb.explain.continuous.context import ContinuousContext
from prmdb.explain.mutual_information import estimate_mutual_information
from prmdb.explain.value_of_information import InformationGain, build_information_gains
from prmdb.ground.continuous.sampling import ForwardSampler
from prmdb.ir.templates import FactorTemplate
from prmdb.planner.planner import choose_real_strategy, is_exact_required
from prmdb_sql.option_names import format_option

# A variable with more than `_MAX_UNBINNED_VALUES` values in the pilot draws is cut at quantiles into `_BIN_COUNT` bins.
_BIN_COUNT, _MAX_UNBINNED_VALUES = 8, 12
_PILOT_DRAW_COUNT = 1024
_SHORTLIST_FACTOR, _MIN_SHORTLIST_SIZE = 10, 100
# A real's bits meet the tolerance T when their error is at most this times T.
_TOLERANCE_FACTOR = 5
# A candidate that leaves less than this fraction of the target's variance determines it.
_MIN_RESIDUAL_FRACTION = 1e-12


class _BinnedSampler:
    """Draws the bin index of each of `variables`. Pilot draws choose the bins, and the last one is for NULL."""

    def __init__(self, sampler: RejectionSampler, variables: IntArray) -> None:
        self._sampler, self._variables, self.count = sampler, variables, 0
        self._edges = [_choose_bin_edges(values[~np.isnan(values)]) for values in self._draw_values(_PILOT_DRAW_COUNT)]
        self.cardinalities = concat_ints([len(edges) + 2 for edges in self._edges])

    def _draw_values(self, count: int) -> FloatArray:
        batches = []
        while count > 0:
            batches.append(
                self._sampler.draw_batch(max(count, _PILOT_DRAW_COUNT))[0].get_values(self._variables)[:, :count]
            )
            count -= batches[-1].shape[1]
        return np.hstack(batches)

    def draw_worlds(self, count: int) -> IntArray:
        self.count += count
        rows = zip(self._edges, self._draw_values(count), strict=True)
        return np.array([np.searchsorted(edges, values) + np.isnan(values) for edges, values in rows]).T


def _choose_bin_edges(values: FloatArray) -> FloatArray:
    """Return the upper limit of each bin but the last."""
    if len(distinct := np.unique(values)) <= _MAX_UNBINNED_VALUES:
        return distinct
    return np.unique(np.quantile(values, np.arange(1, _BIN_COUNT) / _BIN_COUNT, method="inverted_cdf"))


def _compute_gaussian_bits(posterior: ContinuousPosterior, target: int, variables: IntArray) -> FloatArray:
    matrix, target_form = posterior.coordinates.matrix[variables], posterior.coordinates.matrix[[target]]
    gains = posterior.fit.solve(target_form.T.toarray())
    with np.errstate(all="ignore"):
        explained = (matrix @ gains)[:, 0] ** 2 / posterior.fit.get_linear_variances(matrix) / (target_form @ gains)[0]
        explained = np.nan_to_num(explained, posinf=0)
        return np.where(explained > 1 - _MIN_RESIDUAL_FRACTION, np.inf, -np.log1p(-explained) / np.log(4))


def _screen_candidates(sampler: RejectionSampler, target: int, variables: IntArray) -> FloatArray:
    """Return the magnitude of the correlation of each of `variables` with `target`, from running sums."""
    variables, sums, origins = concat_ints(target, variables), np.zeros((3, len(variables) + 1)), None
    while sampler.accepted_count < _PILOT_DRAW_COUNT:
        values = sampler.draw_batch(_PILOT_DRAW_COUNT)[0].get_values(variables)
        if values.size:
            origins = np.nan_to_num(values[:, :1]) if origins is None else origins
            values = np.nan_to_num(values - origins)
            sums += [values.sum(axis=1), np.einsum("ij,ij->i", values, values), values @ values[0]]
    means, squares, products = sums / sampler.accepted_count
    with np.errstate(all="ignore"):
        return np.nan_to_num(abs(products - means * means[0]) / np.sqrt(squares - means**2))[1:]


class ContinuousRanking:
    """Ranks the candidates of `context` by information gain. The attributes are those of `InformationGainRanking`."""

    def __init__(self, context: ContinuousContext, top: int) -> None:
        self._context, self._top, self.notes = context, top, list(context.notes)
        trails, network = context.trails, context.network
        self._bits, self._errors = np.full((2, len(network.observed)), np.nan)
        self._methods = np.full(len(network.observed), "sampled", object)
        is_connected = np.isfinite(trails.distances).any(axis=0) & trails.is_unknown[:-1]
        is_connected &= trails.is_unknown[context.variable]
        is_connected[context.variable] = False
        candidates = {candidate.text: network.get_target_variables(candidate) for candidate in context.candidates}
        candidates = {text: ids[is_connected[ids]] for text, ids in candidates.items() if is_connected[ids].any()}
        # After a failure each candidate is ranked alone, so that an invalid one does not affect the others.
        if candidates and self._try_ranking(concat_ints(*candidates.values())):
            failures = {text: self._try_ranking(variables) for text, variables in candidates.items()}
            for reason in filter(None, dict.fromkeys(failures.values())):
                names = format_list(text for text in failures if failures[text] == reason)
                self.notes.append(f"What {names} would tell is not known. {reason}.")
        self.bits: dict[FactorTemplate, FloatArray] = {
            template: self._bits[block.variable_slice] for template, block in network.blocks.items()
        }
        trails.weight_by_information(self.bits)
        ranked = np.flatnonzero(~np.isnan(self._bits))
        self.best: list[InformationGain] = build_information_gains(
            trails, ranked, self._bits[ranked], self._errors[ranked], self._methods[ranked], top
        )
        if any(gain.result_label == "sampled" for gain in self.best):
            self.notes.append(
                f"Sampled bits are a lower bound: they count each real as {_BIN_COUNT} equally likely bins."
            )

    def _try_ranking(self, variables: IntArray) -> str | None:
        """Record the bits of `variables`, or return why they cannot be computed."""
        try:
            self._rank_variables(compute_unique(variables))
        except RECOVERABLE_ERRORS as error:
            return format_error_reason(error)
        return None

    def _rank_variables(self, variables: IntArray) -> None:
        target, settings = self._context.variable, self._context.settings
        strategy = choose_real_strategy(settings)
        posterior = create_posterior(self._context.network, concat_ints(target, variables), settings, strategy)
        relevant = posterior.relevant
        is_approximate = posterior.use_laplace and not posterior.objective.is_quadratic
        is_gaussian = posterior.is_gaussian and not posterior.has_events and strategy != "sample"
        if is_gaussian and relevant.is_affine[target] and posterior.fit.is_direct:
            linear, variables = variables[relevant.is_affine[variables]], variables[~relevant.is_affine[variables]]
            self._bits[linear], self._errors[linear] = _compute_gaussian_bits(posterior, target, linear), 0
            self._methods[linear] = "exact"
        if len(variables):
            if is_exact_required(settings):
                raise RefusedError(format_option("method", "exact"), "its bits have no closed form", "")
            self._estimate_bits(posterior, variables)
        if is_approximate:
            self._methods[posterior.targets], self._errors[posterior.targets] = "approximate", np.nan

    def _estimate_bits(self, posterior: ContinuousPosterior, variables: IntArray) -> None:
        target, settings = self._context.variable, self._context.settings

        def create_sampler() -> RejectionSampler:
            read_variables = concat_ints(target, variables)
            return RejectionSampler(
                posterior, ForwardSampler(posterior.relevant, posterior.coordinates, read_variables)
            )

        if len(variables) > (size := max(_SHORTLIST_FACTOR * self._top, _MIN_SHORTLIST_SIZE)):
            variables = variables[np.argsort(-_screen_candidates(create_sampler(), target, variables))[:size]]
        sampler = _BinnedSampler(create_sampler(), concat_ints(target, variables))
        settings = settings._replace(tolerance=_TOLERANCE_FACTOR * settings.tolerance)
        result = estimate_mutual_information(sampler, sampler.cardinalities, 0, settings)
        self._bits[variables], self._errors[variables] = result.bits[1:], result.errors[1:]
