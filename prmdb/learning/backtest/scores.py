"""Scoring rules for forecasts: log loss, Brier score, AUC, RMSE, coverage, and the paired difference from a rival."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from scipy.special import stdtrit

from prmdb.arrays import BoolArray, FloatArray
from prmdb.engines.results import SparseMarginals
from prmdb.ir.domains import format_state

_RIVAL_QUANTILE = 0.975
# A cumulative probability that is within rounding error of a quantile's level reaches it.
_ROUNDING_ERROR = 1e-9


class RowScores(NamedTuple):
    """The scores of each forecast row. A field is None if it does not apply to the target's type.

    Attributes:
        probabilities, is_true: For a boolean, the forecast probability of true, and the outcome.
        squared_errors, is_covered: For a number, the squared error of the forecast mean, and whether the outcome is in
            the forecast interval.
        rival_log_losses: The log loss of the rival forecast, or NaN where it has none.
        frequencies: The number of alike rows that each row stands for.
    """

    log_losses: FloatArray
    brier_scores: FloatArray
    baseline_log_losses: FloatArray
    probabilities: FloatArray | None = None
    is_true: BoolArray | None = None
    squared_errors: FloatArray | None = None
    is_covered: BoolArray | None = None
    rival_log_losses: FloatArray | None = None
    frequencies: Any = None


class TrainingRows(NamedTuple):
    """The outcome and the frequency of each training row, from which the baseline's forecast comes."""

    outcomes: Any
    frequencies: Any


def get_state_labels(entries: SparseMarginals) -> Any:
    return np.array(list(map(format_state, entries.states.values)), object)[entries.state_indices]


def score_state_forecasts(
    entries: SparseMarginals, outcomes: Any, training: TrainingRows, interval: float
) -> RowScores:
    """Score the forecasts `entries` of a discrete target.

    Args:
        outcomes: The label of each forecast row's true state.
        training: The training rows, with labels as their outcomes.
        interval: The central mass of the forecast interval of a number.
    """
    labels, row_count = get_state_labels(entries), len(outcomes)
    is_outcome = labels == outcomes[entries.instance_indices]

    def sum_by_row(values: FloatArray) -> FloatArray:
        return np.bincount(entries.instance_indices, values, row_count).astype(float)

    # A state that was never sampled gets half of its error bound as its probability.
    probabilities = np.where(entries.probabilities > 0, entries.probabilities, np.nan_to_num(entries.errors) / 2)
    scores = RowScores(
        _compute_log_losses(sum_by_row(probabilities * is_outcome)),
        sum_by_row(entries.probabilities * (entries.probabilities - 2 * is_outcome)) + 1,
        compute_frequency_log_losses(training, outcomes),
    )
    state_types = {type(value) for value in entries.states.values if value is not None}
    if state_types == {bool}:
        return scores._replace(
            probabilities=sum_by_row(entries.probabilities * (labels == "true")), is_true=outcomes == "true"
        )
    if state_types and state_types <= {int, float, Decimal}:
        values = np.array(entries.states.values, float)[entries.state_indices]
        weights, numbers = entries.probabilities * ~np.isnan(values), outcomes.astype(float)
        weights = weights / np.maximum(sum_by_row(weights), np.finfo(float).tiny)[entries.instance_indices]
        offsets = np.where(is_outcome, 0, np.nan_to_num(values) - numbers[entries.instance_indices])
        tail = (1 - interval) / 2 - _ROUNDING_ERROR
        return scores._replace(
            squared_errors=sum_by_row(weights * offsets) ** 2,
            is_covered=np.minimum(sum_by_row(weights * (offsets <= 0)), sum_by_row(weights * (offsets >= 0))) >= tail,
        )
    return scores


def compute_frequency_log_losses(training: TrainingRows, outcomes: Any) -> FloatArray:
    """Return the log loss of each outcome's frequency in `training`, where an unseen outcome counts as half a row."""
    codes, values = pd.factorize(np.concatenate([training.outcomes, outcomes]), use_na_sentinel=False)
    training_codes, outcome_codes = np.split(codes, [len(training.outcomes)])
    counts, total = (
        np.bincount(training_codes, training.frequencies, len(values))[outcome_codes],
        training.frequencies.sum(),
    )
    return _compute_log_losses(np.where(counts > 0, counts / (total or 1), 0.5 / (total + 0.5)))


def add_rival_scores(scores: RowScores, rival_probabilities: FloatArray) -> RowScores:
    """Return `scores` of a boolean with the log losses of the rival's probabilities of true."""
    assert scores.is_true is not None
    outcome_probabilities = np.where(scores.is_true, rival_probabilities, 1 - rival_probabilities)
    return scores._replace(rival_log_losses=_compute_log_losses(outcome_probabilities))


def _compute_log_losses(probabilities: FloatArray) -> FloatArray:
    with np.errstate(divide="ignore"):
        return -np.log(probabilities) + 0.0


def build_score_columns(fold_names: Sequence[str], fold_scores: Sequence[RowScores]) -> dict[str, list[Any]]:
    """Return the result's columns: a row for each fold, and then one for the rows of all folds."""
    all_scores = RowScores._make(
        None if any(part is None for part in parts) else np.concatenate(parts)
        for parts in zip(*fold_scores, strict=True)
    )
    rows = [_summarize_scores(scores) for scores in (*fold_scores, all_scores)]
    return {"fold": [*fold_names, "all"], **{name: [row[name] for row in rows] for name in rows[-1]}}


def _compute_mean(values: FloatArray | BoolArray, frequencies: FloatArray) -> float:
    """Return the mean of `values` on rows with `frequencies`, or NaN if these are all 0."""
    is_counted = frequencies > 0
    return float(np.average(values[is_counted], weights=frequencies[is_counted])) if is_counted.any() else np.nan


def _summarize_scores(scores: RowScores) -> dict[str, Any]:
    frequencies = scores.frequencies
    assert frequencies is not None
    summary = {
        "rows": int(total) if (total := float(frequencies.sum())).is_integer() else total,
        "log_loss": _compute_mean(scores.log_losses, frequencies),
        "brier": _compute_mean(scores.brier_scores, frequencies),
        "baseline_log_loss": _compute_mean(scores.baseline_log_losses, frequencies),
    }
    if scores.probabilities is not None and scores.is_true is not None:
        summary["auc"] = _compute_auc(scores.probabilities, scores.is_true, frequencies)
    if scores.squared_errors is not None and scores.is_covered is not None:
        summary["rmse"] = _compute_mean(scores.squared_errors, frequencies) ** 0.5
        summary["coverage"] = _compute_mean(scores.is_covered, frequencies)
    if scores.rival_log_losses is not None:
        summary |= _compare_with_rival(scores.log_losses, scores.rival_log_losses, frequencies)
    return summary


def _compute_auc(probabilities: FloatArray, is_true: BoolArray, frequencies: FloatArray) -> float:
    """Return the Mann-Whitney statistic, in which a tie counts as half. It is NaN if all outcomes are the same."""
    if not frequencies[~is_true].any():
        return np.nan
    # Rounding restores the ties between equal forecasts that were computed in different orders.
    _, ranks = np.unique(probabilities.round(12), return_inverse=True)
    false_counts = np.bincount(ranks, frequencies * ~is_true)
    wins = (np.cumsum(false_counts) - false_counts / 2)[ranks]
    return _compute_mean(wins, frequencies * is_true) / float(false_counts.sum())


def _compare_with_rival(
    log_losses: FloatArray, rival_log_losses: FloatArray, frequencies: FloatArray
) -> dict[str, float]:
    """Return the rival's log loss, and the paired t interval of the model's less the rival's, on the rival's rows."""
    frequencies = frequencies * ~np.isnan(rival_log_losses)
    degrees = float(frequencies.sum()) - 1
    with np.errstate(invalid="ignore"):
        differences = log_losses - rival_log_losses
        mean = _compute_mean(differences, frequencies)
        variance = _compute_mean((differences - mean) ** 2, frequencies)
        margin = stdtrit(degrees, _RIVAL_QUANTILE) * (variance / degrees) ** 0.5 if degrees > 0 else np.nan
    return {
        "against_log_loss": _compute_mean(rival_log_losses, frequencies),
        "difference": mean,
        "difference_lower": float(mean - margin),
        "difference_upper": float(mean + margin),
    }
