"""Cross-validated fits of regressions that differ by a few terms, each warm-started from another."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from prmdb.arrays import FloatArray, IntArray
from prmdb.learning.regression.basis import TermBasis, build_basis
from prmdb.learning.regression.families import Family
from prmdb.learning.regression.solver import RegressionFit, TermFit, fit_regression

# The indices of a term's columns, ascending. Two make an interaction.
Term = tuple[int, ...]

# The number of folds, by the most rows for which it is used. With many rows, fewer folds lose little and save time.
_FOLD_COUNTS = {1_000: 5, 10_000: 3, math.inf: 2}
# The convergence tolerance of a fit, in nats: this much per row, and at least the minimum.
_TOLERANCE_PER_ROW, _MIN_TOLERANCE = 1e-4, 0.3


class HeldOutFit(NamedTuple):
    """The fit of `terms` on each fold, and each row's `predictors`, `sds` and `losses` from the fit that omits it."""

    terms: tuple[Term, ...]
    fits: tuple[RegressionFit, ...]
    predictors: FloatArray
    sds: FloatArray
    losses: FloatArray


class CrossValidator:
    """Fits regressions of `outcomes` on `columns`, on fixed folds that are stratified by outcome.

    With `weights`, the alike rows that a row stands for are dealt to the folds at random, so the attributes `columns`,
    `outcomes` and `weights` have up to one copy of the row for each fold.
    """

    def __init__(
        self, columns: Sequence[np.ndarray], outcomes: np.ndarray, family: Family, weights: FloatArray | None
    ) -> None:
        generator = np.random.default_rng(0)
        fold_count = next(count for max_rows, count in _FOLD_COUNTS.items() if len(outcomes) <= max_rows)
        if weights is None:
            folds = np.empty(len(outcomes), np.int64)
            order = np.lexsort((generator.random(len(outcomes)), outcomes))
            # Each run of `fold_count` rows is shuffled, so that no fold gets the larger of real outcomes.
            run_count = -(-len(outcomes) // fold_count)
            runs = generator.permuted(np.tile(np.arange(fold_count), (run_count, 1)), axis=1)
            folds[order], weights = runs.ravel()[: len(outcomes)], np.ones(len(outcomes))
        else:
            counts = np.ceil(weights).astype(np.int64)
            fold_counts = generator.multinomial(counts, np.full(fold_count, 1 / fold_count))
            rows, folds = np.nonzero(fold_counts)
            weights = fold_counts[rows, folds] * weights[rows] / counts[rows]
            columns, outcomes = [column[rows] for column in columns], outcomes[rows]
        self.columns, self.outcomes, self.family, self.weights = columns, outcomes, family, weights
        self._splits: list[tuple[IntArray, IntArray]] = [
            (np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)
        ]
        self._tolerance = max(_TOLERANCE_PER_ROW * len(outcomes), _MIN_TOLERANCE)
        self._fold_designs: dict[Term, tuple[TermBasis, list[tuple[sparse.csr_array, sparse.csr_array]]]] = {}

    def build_design(self, term: Term) -> tuple[TermBasis, sparse.csr_array]:
        """Return the basis of `term`, and its design on all rows."""
        columns = [self.columns[index] for index in term]
        basis = build_basis(columns, self.weights)
        return basis, basis.build_design(columns)

    def _get_fold_design(self, term: Term, fold: int) -> tuple[TermBasis, sparse.csr_array, sparse.csr_array]:
        """Return the basis of `term`, and its design on the training rows and on the held-out rows of `fold`."""
        if term not in self._fold_designs:
            basis, design = self.build_design(term)
            self._fold_designs[term] = basis, [(design[training], design[test]) for training, test in self._splits]
        basis, designs = self._fold_designs[term]
        return basis, *designs[fold]

    def fit_terms(
        self, terms: Sequence[Term], start: HeldOutFit | None = None, new_starts: Mapping[Term, TermFit] = {}
    ) -> HeldOutFit:
        """Fit `terms` on each fold. Each starts from its fit in `start`, or else from that in `new_starts`."""
        row_count = len(self.outcomes)
        predictors, sds, losses = (
            np.zeros((self.family.output_count, row_count)),
            np.ones(row_count),
            np.zeros(row_count),
        )
        fits = []
        for fold, (training, test) in enumerate(self._splits):
            designs = [self._get_fold_design(term, fold) for term in terms]
            term_starts = {
                **new_starts,
                **(dict(zip(start.terms, start.fits[fold].terms, strict=True)) if start else {}),
            }
            fit = fit_regression(
                [basis for basis, _, _ in designs],
                [design for _, design, _ in designs],
                self.outcomes[training],
                self.family,
                self.weights[training],
                start_intercepts=start.fits[fold].intercepts if start else None,
                start_terms=[term_starts.get(term) for term in terms],
                tolerance=self._tolerance,
            )
            fits.append(fit)
            predictors[:, test], sds[test] = (
                fit.compute_predictors([design for _, _, design in designs], len(test)),
                fit.sd,
            )
            losses[test] = self._compute_losses(predictors[:, test], test, fit.sd)
        return HeldOutFit(tuple(terms), tuple(fits), predictors, sds, losses)

    def _compute_losses(self, predictors: FloatArray, rows: IntArray, sd: float) -> FloatArray:
        """Return the log loss of `rows`. Each state gets half a pseudo-count, in case a fold has no row of it."""
        losses = self.family.compute_losses(predictors, self.outcomes[rows], sd)
        if self.family.state_count is None:
            return losses
        total_weight = self.weights.sum()
        return -np.log((total_weight * np.exp(-losses) + 0.5) / (total_weight + 0.5 * self.family.state_count))

    def fit_increment(self, terms: Sequence[Term], current: HeldOutFit) -> RegressionFit:
        """Fit `terms` on all rows, with the held-out predictors of `current` as fixed offsets."""
        designs = [self.build_design(term) for term in terms]
        return fit_regression(
            [basis for basis, _ in designs],
            [design for _, design in designs],
            self.outcomes,
            self.family,
            self.weights,
            offsets=current.predictors,
            tolerance=self._tolerance,
        )

    def compute_ablation_loss(self, current: HeldOutFit, terms: Sequence[Term]) -> float:
        """Return the held-out loss that `current` gains if `terms` are replaced by their means, with no refit."""
        total = 0.0
        for fold, ((_, test), fit) in enumerate(zip(self._splits, current.fits, strict=True)):
            effects = np.zeros((self.family.output_count, len(test)))
            for term in terms:
                coefficients = fit.terms[current.terms.index(term)].coefficients
                effects += (self._get_fold_design(term, fold)[2] @ coefficients.T).T
            predictors = current.predictors[:, test] - effects + effects.mean(axis=1, keepdims=True)
            losses = self._compute_losses(predictors, test, fit.sd)
            total += float((losses - current.losses[test]) @ self.weights[test])
        return total

    def compute_derivatives(self, current: HeldOutFit) -> tuple[FloatArray, FloatArray]:
        """Return the gradient and the curvature of the held-out log likelihood, in units of a real's residual sd."""
        targets = self.family.encode_outcomes(self.outcomes)
        means = self.family.evaluate_predictors(current.predictors, targets)[0]
        residuals = targets - means
        if self.family.is_real:
            residuals /= np.sqrt(np.average(residuals[0] ** 2, weights=self.weights)) or 1.0
        return residuals * self.weights, self.family.compute_variances(means) * self.weights
