"""The log weight of each total of independent terms, to full relative precision in any tail, by exponential tilting.

Multiplying each term's weights by exp(θ × value) multiplies the weight of the total s by exp(θ × s), and leaves the
terms' posterior given s unchanged. A tilt θ that moves the mean to s therefore resolves the totals near s, however
improbable they are, and gives an upper bound for all the others.
"""

import math

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.engines.convolution.product_tree import MIN_PROBABILITY, ProductTree, TermLayout

# The probability that a product tree drops in total, if it has fewer than 10^10 cells.
_MAX_DROPPED_PROBABILITY = 1e10 * MIN_PROBABILITY
# From this tilted probability on, the dropped probability is less than the rounding error.
_MIN_RESOLVED_PROBABILITY = 1e16 * _MAX_DROPPED_PROBABILITY
# A tilt whose totals have less posterior probability than this is left out of the terms' posteriors.
_MIN_TILT_POSTERIOR = 1e-100
_MAX_SEARCH_STEPS = 200


class TiltedSum:
    """The sum of the terms of `layout`, whose elements have the unnormalized `log_weights`.

    Attributes:
        log_totals: The log weight of each total from 0 where `is_resolved`, and elsewhere an upper bound on it.
        is_resolved: Whether each of `log_totals` is exact.
        is_covered: Whether each total is resolved, or lies in a gap that another tilt is not expected to resolve.
    """

    def __init__(self, layout: TermLayout, log_weights: FloatArray, total_count: int) -> None:
        self._layout, self._log_weights = layout, log_weights
        is_possible, totals = log_weights > -np.inf, np.arange(total_count)
        lowest = np.minimum.reduceat(np.where(is_possible, layout.values, total_count), layout.starts).sum()
        highest = np.maximum.reduceat(is_possible * layout.values, layout.starts).sum()
        self.is_resolved = (totals < lowest) | (totals > highest)
        self.is_covered = self.is_resolved.copy()
        self.log_totals = np.where(self.is_resolved, -np.inf, np.inf)
        self._tilts: list[float] = []
        self._tilt_indices = np.full(total_count, -1)

    def _apply_tilt(self, tilt: float) -> tuple[FloatArray, float]:
        """Return the elements' normalized probabilities under `tilt`, and the sum of the terms' log normalizers."""
        term_ids, starts = self._layout.term_ids, self._layout.starts
        log_weights = self._log_weights + tilt * self._layout.values
        maxima = np.maximum.reduceat(log_weights, starts)
        weights = np.exp(log_weights - maxima[term_ids])
        normalizers = np.add.reduceat(weights, starts)
        return weights / normalizers[term_ids], float((maxima + np.log(normalizers)).sum())

    def _find_tilt(self, total: int) -> float:
        """Return a tilt whose mean is within about one standard deviation of `total`, by safeguarded Newton steps."""
        values, tilt, lower, upper = self._layout.values, 0.0, -math.inf, math.inf
        for _ in range(_MAX_SEARCH_STEPS):
            moments = self._apply_tilt(tilt)[0] * values
            means = np.add.reduceat(moments, self._layout.starts)
            error, variance = means.sum() - total, max(moments @ values - means @ means, MIN_PROBABILITY)
            if error**2 <= variance + 0.01:
                break
            lower, upper = (lower, tilt) if error > 0 else (tilt, upper)
            max_step = 1 + abs(tilt)
            tilt -= float(np.clip(error / variance, -max_step, max_step))
            if not lower < tilt < upper:
                tilt = (lower + upper) / 2
        return tilt

    def resolve_totals(self, total: int | None) -> None:
        """Resolve the totals around `total`, or around the mean if it is None."""
        if self.is_resolved.all():
            return
        tilt = 0.0 if total is None or self.is_resolved[total] else self._find_tilt(total)
        element_probabilities, log_normalizer = self._apply_tilt(tilt)
        probabilities = self._expand_root(ProductTree(self._layout, element_probabilities))
        is_precise = probabilities >= _MIN_RESOLVED_PROBABILITY
        log_totals = (
            np.log(probabilities + _MAX_DROPPED_PROBABILITY) + log_normalizer - tilt * np.arange(len(probabilities))
        )
        np.minimum(self.log_totals, log_totals, out=self.log_totals, where=~self.is_resolved)
        self._tilt_indices[is_precise & ~self.is_resolved] = len(self._tilts)
        self._tilts.append(tilt)
        self.is_resolved |= is_precise
        covered_totals = np.append(np.flatnonzero(is_precise), [] if total is None else [total])
        self.is_covered[int(covered_totals.min()) : int(covered_totals.max()) + 1] = True

    def _expand_root(self, tree: ProductTree) -> FloatArray:
        probabilities = np.zeros(len(self.log_totals))
        window = probabilities[tree.root.start :][: len(tree.root.probabilities)]
        window[:] = tree.root.probabilities[: len(window)]
        return probabilities

    def compute_term_posteriors(self, total_posteriors: FloatArray) -> FloatArray:
        """Return the posterior probability of each element, given that of each resolved total."""
        posteriors = np.zeros(len(self._log_weights))
        for tilt_index, tilt in enumerate(self._tilts):
            totals = np.flatnonzero(self._tilt_indices == tilt_index)
            if total_posteriors[totals].sum() >= _MIN_TILT_POSTERIOR:
                probabilities = self._apply_tilt(tilt)[0]
                tree = ProductTree(self._layout, probabilities)
                gradient, indices = np.zeros(len(tree.root.probabilities)), totals - tree.root.start
                gradient[indices] = total_posteriors[totals] / tree.root.probabilities[indices]
                posteriors += probabilities * tree.compute_gradients(gradient)
        return posteriors
