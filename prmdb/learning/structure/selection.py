"""Stepwise selection of the terms of a regression, by cross-validated likelihood.

Each step ranks the candidates by score tests, fits the best few with the current model held fixed, and cross-validates
the best of those jointly with it. Main effects come first, and then interactions of two columns.
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.learning.regression.families import Family
from prmdb.learning.structure.cross_validation import CrossValidator, HeldOutFit, Term
from prmdb.learning.structure.screening import BinnedColumn, ScoreTest, TrendTest

MAX_TERMS = 20
# A term must gain log(candidates / this) nats, which roughly bounds the probability that noise gets a term.
_FALSE_SELECTION_RATE = 0.005
# It must also gain this many standard errors, which guards against outliers.
_MIN_STANDARD_ERRORS = 1.5
# A minimum gain per row keeps the model short. A large term has many coefficients, which are slow to fit and to read.
_MIN_GAIN_PER_ROW, _MIN_LARGE_GAIN_PER_ROW = 1e-3, 3e-3
# An interaction is a large term, and so is a column with more levels than this.
_MAX_SMALL_LEVEL_COUNT = 1_000
# A column's cost doubles at a gain of this many nats, so that it stays comparable with a large gain's uncertainty.
_COST_DOUBLING_GAIN = 50.0
# The estimates before cross-validation are low for correlated columns, so they need only this part of the threshold.
_SCREENING_FRACTION = 0.2
# The shortlist has up to this many terms, each with at least this fraction of the best one's score.
_SHORTLIST_SIZE, _MIN_SHORTLIST_FRACTION = 4, 0.6
_MAX_REJECTIONS = 2
_MAX_PAIRED_COLUMNS = 24
# A pair needs this many rows for each of its cells, within these limits on the number of cells.
_MIN_ROWS_PER_CELL, _PAIR_CELL_LIMITS = 10, (16, 1_000)
# A term is tested for removal once the loss from zeroing it has fallen to this fraction of what it was.
_MAX_ABLATION_RATIO = 0.5
# A real whose residual sd is below this fraction of its own has only rounding error left.
_MIN_RELATIVE_SD = 1e-4


class SelectedTerm(NamedTuple):
    """A term by its column indices, and the held-out log loss per row that it saves, given the terms before it."""

    columns: Term
    gain: float


class Selection(NamedTuple):
    """The selected `terms`, and the held-out log loss per row with none of them and with all.

    An interaction implies its main effects. `unexplained_fraction` is the ratio of the two log losses, or for a real of
    the two mean squared errors.
    """

    terms: tuple[SelectedTerm, ...]
    baseline_loss: float
    loss: float
    unexplained_fraction: float


def select_terms(
    columns: Sequence[np.ndarray],
    outcomes: np.ndarray,
    family: Family,
    weights: FloatArray | None = None,
    *,
    required: Sequence[int] = (),
    costs: Sequence[float] | None = None,
    max_terms: int = MAX_TERMS,
    with_interactions: bool = True,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Selection:
    """Select the terms over `columns` that predict `outcomes`, which has at least two rows.

    Args:
        columns: Float arrays for numbers, with NaN for NULL, and integer arrays for level codes.
        weights: Positive frequencies.
        required: The indices of columns that are selected whatever they gain.
        costs: For each column, the least nats by which it must beat a free one to be preferred to it.
        max_terms: The limit on the terms that are selected in addition to `required`.
    """
    search = _StepwiseSearch(
        CrossValidator(columns, outcomes, family, weights), required, costs or [0.0] * len(columns)
    )
    max_terms += len(required)

    def add_terms(are_pairs: bool) -> bool:
        """Add main effects, or pairs, while they pay. Return whether any did."""
        initial_count = len(search.steps)
        while len(search.steps) < max_terms and search.add_term(are_pairs):
            progress(len(search.steps) / max_terms)
        return len(search.steps) > initial_count

    add_terms(are_pairs=False)
    search.remove_redundant_terms()
    while with_interactions and add_terms(are_pairs=True):
        search.remove_redundant_terms()
        if not add_terms(are_pairs=False):
            break
    search.remove_redundant_terms()
    return search.build_selection()


def _expand_terms(steps: Sequence[Term]) -> list[Term]:
    """Return `steps` with the main effects of their interactions."""
    return list(dict.fromkeys(term for step in steps for term in (*((index,) for index in step), step)))


class _StepwiseSearch:
    """The state of a search. `steps` are the selected terms, in order."""

    def __init__(self, validator: CrossValidator, required: Sequence[int], costs: Sequence[float]) -> None:
        self._validator, self._costs, self._required_count = validator, costs, len(required)
        self._binned = [BinnedColumn(column) for column in validator.columns]
        self._total_weight = float(validator.weights.sum())
        # Of equivalent columns, the required or else the cheapest one is the candidate.
        by_signature: dict[int, int] = {}
        for index in (*required, *sorted(range(len(costs)), key=costs.__getitem__)):
            binned = self._binned[index]
            if binned.distinct_count > 1 and (binned.is_binned or binned.distinct_count < self._total_weight):
                by_signature.setdefault(binned.signature, index)
        self._candidates = list(by_signature.values())
        self._rejected: set[Term] = set()
        self._ablation_losses: dict[Term, float] = {}
        self._losses_by_steps: dict[tuple[Term, ...], float] = {}
        self._baseline = self._current = validator.fit_terms([])
        self._reset_trend_test()
        self._set_steps((), self._baseline)
        if required:
            steps = tuple((index,) for index in required)
            self._set_steps(steps, validator.fit_terms(steps))

    def _reset_trend_test(self) -> None:
        self._regressed_terms: set[Term] = set()
        self._trend_test = TrendTest(
            {index: self._binned[index] for index in self._candidates}, len(self._validator.outcomes)
        )

    def _set_steps(self, steps: tuple[Term, ...], fit: HeldOutFit) -> None:
        self.steps, self._current = steps, fit
        self._losses_by_steps[steps] = self._compute_mean_loss(fit)

    def _compute_mean_loss(self, fit: HeldOutFit) -> float:
        return float(fit.losses @ self._validator.weights) / self._total_weight

    def _compute_threshold(self, candidate_count: int, min_gain_per_row: float = _MIN_GAIN_PER_ROW) -> float:
        """Return the nats that the best of `candidate_count` terms must gain."""
        scale = 1.0 if self._validator.family.is_real else min(self._losses_by_steps[()], 1.0)
        return max(
            math.log(max(candidate_count, 1) / _FALSE_SELECTION_RATE), min_gain_per_row * scale * self._total_weight
        )

    def _is_significant(self, smaller: HeldOutFit, larger: HeldOutFit, threshold: float) -> bool:
        gains, weights = smaller.losses - larger.losses, self._validator.weights
        gain = float(gains @ weights)
        standard_error = math.sqrt(float((gains - gain / self._total_weight) ** 2 @ weights))
        return gain > max(threshold, _MIN_STANDARD_ERRORS * standard_error)

    def _list_pairs(self) -> list[Term]:
        """Return the pairs among the selected columns and the cheapest others, which may matter only jointly."""
        selected = [index for step in self.steps for index in step]
        indices = list(dict.fromkeys([*selected, *self._candidates]))[: max(_MAX_PAIRED_COLUMNS, len(set(selected)))]
        max_cell_count = np.clip(self._total_weight / _MIN_ROWS_PER_CELL, *_PAIR_CELL_LIMITS)
        return [
            pair
            for pair in combinations(sorted(indices), 2)
            if math.prod(self._binned[index].coarse_cell_count for index in pair) <= max_cell_count
        ]

    def add_term(self, is_pair: bool) -> bool:
        """Add the best main effect, or the best pair, if it passes the threshold. Return whether it did."""
        validator, current = self._validator, self._current
        if validator.family.is_real and current.sds.max() <= _MIN_RELATIVE_SD * self._baseline.sds.max():
            return False
        terms = self._list_pairs() if is_pair else [(index,) for index in self._candidates]
        large_threshold = self._compute_threshold(len(terms), _MIN_LARGE_GAIN_PER_ROW)
        threshold = large_threshold if is_pair else self._compute_threshold(len(terms))
        derivatives = validator.compute_derivatives(current)
        test, trend_scores = ScoreTest(*derivatives), {} if is_pair else self._score_trends(*derivatives)
        score_term: Callable[..., float] = test.score_pair if is_pair else test.score_column
        scores = {
            term: max(score_term(*(self._binned[index] for index in term)), trend_scores.get(term, 0.0))
            for term in terms
            if term not in current.terms and term not in self._rejected
        }
        min_score = max(_SCREENING_FRACTION * threshold, _MIN_SHORTLIST_FRACTION * max(scores.values(), default=0.0))
        shortlist = self._rank_terms(scores, min_score)[:_SHORTLIST_SIZE]
        if not shortlist:
            return False
        new_terms = {term: [new for new in _expand_terms([term]) if new not in current.terms] for term in shortlist}
        increments = {term: validator.fit_increment(new_terms[term], current) for term in shortlist}
        evidence = validator.fit_increment([], current).log_evidence
        increment_gains = {term: increment.log_evidence - evidence for term, increment in increments.items()}
        gains = {term: max(gain, trend_scores.get(term, 0.0)) for term, gain in increment_gains.items()}
        for term in self._rank_terms(gains, _SCREENING_FRACTION * threshold)[:_MAX_REJECTIONS]:
            # The increment's coefficients have seen the held-out rows. If it missed the gain, it overshrinks.
            starts = {
                new: fit._replace(coefficients=np.zeros_like(fit.coefficients))
                for new, fit in zip(new_terms[term], increments[term].terms, strict=True)
                if 2 * increment_gains[term] > gains[term]
            }
            fit = validator.fit_terms(_expand_terms([*self.steps, term]), current, starts)
            # The ablation shows that the gain is the term's own, and not from further iterations on the others.
            ablation_loss = validator.compute_ablation_loss(fit, new_terms[term])
            is_large = self._binned[term[0]].coarse_cell_count > _MAX_SMALL_LEVEL_COUNT
            min_gain = large_threshold if is_large else threshold
            if self._is_significant(current, fit, min_gain) and ablation_loss > min_gain:
                self._set_steps((*self.steps, term), fit)
                self._ablation_losses[term] = ablation_loss
                return True
            self._rejected.add(term)
        return False

    def _score_trends(self, gradients: FloatArray, curvatures: FloatArray) -> dict[Term, float]:
        if not self._regressed_terms.issubset(self._current.terms):
            self._reset_trend_test()
        for term in self._current.terms:
            if term not in self._regressed_terms:
                self._regressed_terms.add(term)
                self._trend_test.add_design(self._validator.build_design(term)[1])
        return {(index,): score for index, score in self._trend_test.score_columns(gradients, curvatures).items()}

    def _rank_terms(self, gains: dict[Term, float], min_gain: float) -> list[Term]:
        """Return the terms that gain over `min_gain`, best first by their gain net of costs."""
        net_gains = {
            term: gain - sum(self._costs[index] for index in term) * (1 + gain / _COST_DOUBLING_GAIN)
            for term, gain in gains.items()
            if gain > min_gain
        }
        return sorted(net_gains, key=net_gains.__getitem__, reverse=True)

    def remove_redundant_terms(self) -> None:
        """Remove each term that later ones have replaced."""
        threshold = self._compute_threshold(len(self._candidates))
        for step in self.steps[self._required_count : -1]:
            steps = tuple(other for other in self.steps if other != step)
            terms = _expand_terms(steps)
            removed_terms = [term for term in self._current.terms if term not in terms]
            ablation_loss = self._validator.compute_ablation_loss(self._current, removed_terms)
            if step in terms or ablation_loss > _MAX_ABLATION_RATIO * self._ablation_losses[step]:
                continue
            self._ablation_losses[step] = ablation_loss
            fit = self._validator.fit_terms(terms, self._current)
            if not self._is_significant(fit, self._current, threshold):
                self._set_steps(steps, fit)
                self._rejected.add(step)

    def build_selection(self) -> Selection:
        # After a removal, some prefixes of the steps have not been fitted.
        fit = self._current
        for length in range(len(self.steps) - 1, 0, -1):
            if self.steps[:length] not in self._losses_by_steps:
                fit = self._validator.fit_terms(_expand_terms(self.steps[:length]), fit)
                self._losses_by_steps[self.steps[:length]] = self._compute_mean_loss(fit)
        losses = [self._losses_by_steps[self.steps[:length]] for length in range(len(self.steps) + 1)]
        terms = tuple(SelectedTerm(step, losses[index] - losses[index + 1]) for index, step in enumerate(self.steps))
        is_real = self._validator.family.is_real
        fraction = math.exp(2 * min(losses[-1] - losses[0], 0.0)) if is_real else losses[-1] / losses[0]
        return Selection(terms, losses[0], losses[-1], fraction)
