"""The `backtest` command: for each fold, hide its outcomes, fit the model, forecast them, and score the forecasts."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prmdb.engines.settings import EngineSettings, resolve_settings
from prmdb.errors import DataError, QuestionError, format_list
from prmdb.learning.backtest.discrete_forecaster import DiscreteForecaster
from prmdb.learning.backtest.folds import build_random_folds, build_walk_forward_folds
from prmdb.learning.backtest.holdout import Forecaster, Holdout
from prmdb.learning.backtest.kept_attributes import format_default_notes, format_hidden_parent_notes
from prmdb.learning.backtest.rival import fetch_rival_probabilities
from prmdb.learning.backtest.scores import RowScores, add_rival_scores, build_score_columns
from prmdb.learning.marginal.partition import has_table_above_reals, partition_for_learning
from prmdb.options import InferenceOptions, check_integer
from prmdb.output.files import FORMAT_BY_SUFFIX, OutputTarget
from prmdb.output.result import Result
from prmdb.output.row_columns import RowColumns
from prmdb.session import Project
from prmdb_sql.option_names import format_option, quote_option
lazy from prmdb.learning.backtest.continuous_forecaster import ContinuousForecaster


def backtest(
    project: Project,
    target: str,
    options: InferenceOptions,
    by: str | None = None,
    start: str | None = None,
    predictions: Path | None = None,
    keep: Sequence[str] = (),
    overwrite: bool = False,
    *,
    refit_every: int | None = None,
    against: str | None = None,
    with_: Sequence[str] = (),
) -> Result:
    """Return the scores of `cross_validate`. If `predictions` is given, the forecasts are written to that file."""
    if with_ and not predictions:
        problem = f"it adds columns to the forecasts, which only {quote_option('predictions')} writes"
        raise QuestionError(format_option("with_"), problem, f"add {quote_option('predictions')}")
    output_target = predictions and _create_output_target(project, predictions.expanduser(), overwrite)
    scores, forecasts = cross_validate(
        project,
        target,
        options,
        by,
        start,
        keep,
        bool(output_target),
        refit_every=refit_every,
        against=against,
        with_=with_,
    )
    if not output_target:
        return scores
    return scores._replace(notes=(*scores.notes, output_target.save_result(forecasts, project.table_source)))


def cross_validate(
    project: Project,
    target: str,
    options: InferenceOptions,
    by: str | None,
    start: str | None,
    keep: Sequence[str],
    with_predictions: bool,
    *,
    refit_every: int | None = None,
    against: str | None = None,
    with_: Sequence[str] = (),
) -> tuple[Result, Result]:
    """Cross-validate the forecasts of the attribute `target`.

    The folds are random, or walk forward over the values of `by` from `start`. The attributes in `keep` stay observed
    on held-out rows. The parameters are fitted on every `refit_every`-th fold. `against` is a rival's probability.
    `with_` are plain columns to add to the predictions.

    Returns:
        The scores of each fold and of all folds, and the predictions, which have no columns unless `with_predictions`.
    """
    _check_split_options(by, start, refit_every)
    settings = resolve_settings(options)
    scores, prediction_parts, unconverged = list[RowScores](), list[dict[str, Any]](), list[str]()
    with project.connect_source(options) as source:
        holdout = Holdout(source, project.model, target, keep, by is not None)
        row_columns = RowColumns(holdout.query, with_, [holdout.target])
        forecaster = _create_forecaster(holdout, settings)
        _check_outcome_count(target, int(forecaster.is_known.sum()))
        if by is None:
            folds = build_random_folds(forecaster.is_known, settings.seed)
        else:
            folds = build_walk_forward_folds(holdout.query, holdout.target, forecaster.is_known, by, start)
        if against is not None:
            rival_probabilities = fetch_rival_probabilities(holdout.query, holdout.target, against, folds.is_known)
        should_refit = forecaster.schedule_refits(folds, refit_every)
        for index, fold in enumerate(folds.iter_folds()):

            def report_progress(
                stage: str, _: float, name: str = fold.name, fraction: float = index / len(folds.names)
            ) -> None:
                settings.progress(f"fold {name}: {stage}", fraction)

            with source.database.temp_table_scope(), holdout.source_mask.explain_errors():
                fold_scores, predictions, has_converged = forecaster.forecast_fold(
                    fold, bool(should_refit[index]), settings._replace(progress=report_progress)
                )
            if against is not None:
                _check_boolean_target(target, against, fold_scores)
                fold_scores = add_rival_scores(fold_scores, rival_probabilities[fold.is_scored])
            scores.append(fold_scores._replace(frequencies=holdout.get_frequencies(fold.is_scored)))
            if with_predictions:
                prediction_parts.append({"fold": np.full(len(predictions["error"]), fold.name, object), **predictions})
            unconverged += [] if has_converged else [fold.name]
        prediction_names = prediction_parts[0] if prediction_parts else ()
        columns = {name: np.concatenate([part[name] for part in prediction_parts]) for name in prediction_names}
        forecasts = row_columns.add_to(Result(columns))
    notes = tuple(_generate_notes(holdout, scores, unconverged))
    notes += () if keep else tuple(format_default_notes(holdout.target, holdout.kept))
    if refit_every is None and forecaster.has_parameters and not should_refit.all():
        notes += (
            f"The parameters were fitted on {should_refit.sum():,} of the {len(scores):,} folds, each time that the "
            f"training rows had grown by a tenth. {format_option('refit_every', 1)} fits them on every fold.",
        )
    return Result(build_score_columns(list(folds.names.values()), scores), notes), forecasts


def _create_forecaster(holdout: Holdout, settings: EngineSettings) -> Forecaster:
    graph = holdout.build_graph()
    if has_table_above_reals(graph):
        holdout.is_fitted_whole = True
        return ContinuousForecaster(holdout, graph, graph, settings)
    discrete, continuous = partition_for_learning(graph)
    if continuous and continuous.targets:
        return ContinuousForecaster(holdout, graph, continuous, settings)
    return DiscreteForecaster(holdout, graph, discrete or graph, settings)


def _check_split_options(by: str | None, start: str | None, refit_every: int | None) -> None:
    if start is not None and by is None:
        problem = f"it sets the start of a walk-forward split, which requires {quote_option('by')}"
        raise QuestionError(format_option("from_"), problem, f"add {quote_option('by')}")
    if refit_every is not None:
        check_integer("refit_every", refit_every)
        if refit_every > 1 and by is None:
            problem = "a random fold cannot reuse the parameters of another, which were fitted to its outcomes"
            raise QuestionError(format_option("refit_every", refit_every), problem, f"add {quote_option('by')}")


def _check_outcome_count(target: str, known_count: int) -> None:
    if known_count < 2:
        problem = f"it is observed on {'one row' if known_count else 'no row'}, and scoring requires at least two"
        fix = "name an attribute that is observed, or computed from observed ones"
        raise DataError(format_option("target", target), problem, fix)


def _check_boolean_target(target: str, against: str, scores: RowScores) -> None:
    if scores.is_true is None:
        problem = f"it is the probability of a boolean, and {target} is not boolean"
        fix = "add a boolean attribute, as in `home_win: {value: home_points > away_points}`, and make it the target"
        raise QuestionError(format_option("against", against), problem, fix)


def _create_output_target(project: Project, path: Path, overwrite: bool) -> OutputTarget:
    location = format_option("predictions", path)
    if path.suffix.lower() not in FORMAT_BY_SUFFIX:
        raise QuestionError(location, "unknown file extension", f"use one of {format_list(FORMAT_BY_SUFFIX)}")
    output_target = OutputTarget(path, FORMAT_BY_SUFFIX[path.suffix.lower()], "predictions", overwrite)
    try:
        output_target.check_writable(project)
    except QuestionError as error:
        raise QuestionError(location, error.problem, error.fix) from None
    return output_target


def _generate_notes(holdout: Holdout, scores: list[RowScores], unconverged: list[str]) -> Iterator[str]:
    if holdout.retracted_attributes:
        yield (
            f"Observations of {format_list(holdout.retracted_attributes)} that follow from held-out outcomes were "
            f"not used as evidence."
        )
    if unconverged:
        yield f"The fit did not converge in the folds {format_list(unconverged)}: raise {format_option('max_seconds')}."
    if any(np.isposinf(fold_scores.log_losses).any() for fold_scores in scores):
        yield "The log loss is infinite, since the model gave probability 0 to something that happened."
    if any(np.isnan(fold_scores.log_losses).any() for fold_scores in scores):
        yield f"The log loss is NULL, since {holdout.target.text} is a real `value` whose density has no closed form."
    rival_losses = [fold_scores.rival_log_losses for fold_scores in scores if fold_scores.rival_log_losses is not None]
    if missing_count := sum(int(np.isnan(losses).sum()) for losses in rival_losses):
        yield f"{quote_option('against')} is NULL on {missing_count:,} of the rows, which the comparison leaves out."
    if holdout.source_mask.is_needed:
        yield (
            f"Each fold set {holdout.source_mask.description} to NULL on held-out rows "
            f"before any `sql` or view read it."
        )
    yield from format_hidden_parent_notes(holdout.query, holdout.target, holdout.kept, holdout.outcome_columns)
    for constraint in holdout.leaking_constraints:
        yield (
            f"It cannot be hidden on held-out rows that {constraint}. The scores are too good unless that is "
            f"known beforehand."
        )
