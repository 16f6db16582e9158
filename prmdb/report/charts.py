"""Conversion of results to charts. A chart is plain records plus the name of the renderer that draws them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from prmdb.model.spec import format_state
from prmdb.output.result import Result, convert_to_frame

MAX_RECORDS = 100_000
_MAX_BARS = 200
_MAX_GRID_SHAPE = (60, 40)
_CALIBRATION_BINS = 10
_MAX_CURVES = 6
_MAX_FORECAST_POINTS = 500
_TARGET_BIN_COUNT = 20
_Z_95 = 1.959964


class Chart(NamedTuple):
    """The data of one chart. The page template and the scripts read these fields by name.

    Attributes:
        chart_type: A key of `RENDERERS` in files/renderers.js.
        axes: The display name of each fixed field name in `records`.
        asked: The SQL that produced the records, if any.
    """

    chart_type: str
    title: str
    records: list[dict[str, Any]]
    axes: Mapping[str, str] = {}
    notes: tuple[str, ...] = ()
    asked: str = ""


def build_whatif_charts(result: Result) -> Iterator[Chart]:
    """Chart the change that each scenario causes: in one chart for all probabilities, and in one for each real
    attribute, since each has its own unit.
    """
    frame = convert_to_frame(result)
    is_real, is_impossible = frame["state"].isna() & frame["variable"].notna(), frame["method"] == "impossible"
    if not is_real.any() or frame["state"].notna().any():
        yield _build_probability_changes_chart(frame[~is_real], result.notes)
    attributes = _remove_keys(frame["variable"][is_real])
    for attribute, rows in frame[is_real].groupby(attributes, sort=False):
        shown = pd.concat([rows, frame[is_impossible]])
        title = f"What each scenario changes: {attribute}"
        yield _build_changes_chart(title, shown, shown["variable"], result.notes, "mean")


def _remove_keys(variables: pd.Series) -> pd.Series:
    """Return the attribute of each of `variables`: `Student[jane].smart` becomes `Student.smart`."""
    return variables.astype("str").str.replace(r"\[(?:'[^']*'|[^\]'])*\]", "", regex=True)


def _build_probability_changes_chart(frame: pd.DataFrame, notes: tuple[str, ...]) -> Chart:
    """Chart the rows of a what-if `frame`. Every boolean is plotted by its state `true`, and never by `false`."""
    states, attributes = frame["state"], _remove_keys(frame["variable"])
    is_boolean = states.isin(["true", "false", "NULL"]).groupby(attributes, dropna=False).transform("all")
    is_boolean &= states.isin(["true", "false"]).groupby(attributes, dropna=False).transform("any")
    has_true = states.eq("true").groupby([frame["scenario"], frame["variable"]], dropna=False).transform("any")
    is_false = is_boolean & states.eq("false")
    # A computed boolean has no row for `true` where its probability is 0, so the row for `false` is replaced by one.
    is_replaced = is_false & ~has_true
    frame = frame.assign(
        **{
            name: frame[name].mask(is_replaced & frame[name].notna(), 0.0)
            for name in ("baseline", "probability", "delta")
        }
    )
    outcomes = frame["variable"].where(is_boolean & states.ne("NULL"), frame["variable"] + " = " + states)
    is_shown = ~is_false | is_replaced
    return _build_changes_chart("What each scenario changes", frame[is_shown], outcomes[is_shown], notes)


def choose_bin_widths(result: Result) -> dict[str, float]:
    """Return a round bin width for each float column of a simulation `result` with too many values to chart."""
    widths = {}
    for name in _get_query_columns(result):
        values = np.unique([cell for cell in result.columns[name] if isinstance(cell, float) and np.isfinite(cell)])
        if len(values) > _MAX_BARS:
            min_width = np.ptp(np.quantile(values, [0.005, 0.995])) / _TARGET_BIN_COUNT / 1.5
            candidates = 10 ** np.floor(np.log10(min_width)) * np.array([1, 2, 5, 10])
            widths[name] = float(f"{candidates[candidates >= min_width][0]:.0e}")
    return widths


def _get_query_columns(result: Result) -> list[str]:
    """Return the names of the columns of a simulation `result` that come from its query."""
    names = list(result.columns)
    return names[1 : names.index("baseline")] if names[-1] == "method" else names[: names.index("probability")]


def build_simulation_chart(result: Result, title: str | None, sql: str, absent_row_error: float) -> Chart:
    """Chart a simulation `result` as a histogram, a heat map or ranked bars, depending on the columns of the query
    `sql`. `absent_row_error` is the error of the probability 0 of a row that no world produced.
    """
    has_scenarios, query_columns = list(result.columns)[-1] == "method", _get_query_columns(result)
    frame = convert_to_frame(
        Result({name: column for name, column in result.columns.items() if name not in query_columns})
    )
    title = title or f"The chances of each {', '.join(query_columns)}"
    values = {name: list(result.columns[name]) for name in query_columns}
    texts = {name: pd.Series(list(map(format_state, cells)), dtype=object) for name, cells in values.items()}
    if not has_scenarios and len(frame):
        numeric_columns = [name for name in query_columns if all(map(_is_number, values[name]))]
        cardinalities = {name: texts[name].nunique() for name in query_columns}
        if len(query_columns) == 1 and numeric_columns and len(frame) <= _MAX_BARS:
            records = frame.assign(value=texts[query_columns[0]]).iloc[
                np.argsort(values[query_columns[0]], kind="stable")
            ]
            return Chart("histogram", title, _convert_to_records(records), {"value": query_columns[0]}, result.notes)
        if len(query_columns) == 2:
            row_field, column_field = sorted(
                query_columns,
                key=lambda name: (name in numeric_columns, 0 if name in numeric_columns else -cardinalities[name]),
            )
            if cardinalities[row_field] <= _MAX_GRID_SHAPE[0] and cardinalities[column_field] <= _MAX_GRID_SHAPE[1]:
                cells = frame.assign(row=texts[row_field], column=texts[column_field])
                row_ranks, column_ranks = (
                    _rank_cells(values[name], name in numeric_columns, sql) for name in (row_field, column_field)
                )
                records = _sort_grid(cells, row_ranks, column_ranks, sort_rows=row_field not in numeric_columns)
                return Chart(
                    "grid",
                    title,
                    _convert_to_records(_fill_grid(records, absent_row_error)),
                    {"row": row_field, "column": column_field},
                    result.notes,
                )
    label_parts = [
        name + " = " + labels if len(query_columns) == 1 or _has_no_text(values[name]) else labels
        for name, labels in texts.items()
    ]
    outcomes = reduce(lambda prefix, part: prefix + ", " + part, label_parts)
    if has_scenarios:
        return _build_changes_chart(f"{title}: what each scenario changes", frame, outcomes, result.notes)
    return _build_ranked_chart("shares", title, frame.assign(outcome=outcomes), result.notes)


def _is_number(cell: object) -> bool:
    return isinstance(cell, Real) and not isinstance(cell, bool)


def _has_no_text(cells: Sequence[Any]) -> bool:
    return str not in set(map(type, cells))


def _rank_cells(cells: Sequence[Any], is_numeric: bool, sql: str) -> list[int]:
    """Return the sort rank of each of `cells`. Numbers ascend; strings that are literals in `sql` keep their order
    there.
    """
    ordered = sorted(set(cells), key=lambda cell: cell if is_numeric else (sql.find(f"'{cell}'"), format_state(cell)))
    return list(map({cell: rank for rank, cell in enumerate(ordered)}.__getitem__, cells))


def _sort_grid(cells: pd.DataFrame, row_ranks: list[int], column_ranks: list[int], sort_rows: bool) -> pd.DataFrame:
    """Add the ranks to `cells` and sort by them.

    With `sort_rows`, rows are ordered by their expected column offset, so that a league appears as its expected
    standings.
    """
    ranks = np.array(row_ranks)
    if sort_rows:
        expected_offsets = np.bincount(
            row_ranks, cells["probability"] * (np.array(column_ranks) - max(column_ranks) / 2)
        )
        ranks = np.argsort(np.argsort(expected_offsets, kind="stable"))[ranks]
    return cells.assign(row_rank=ranks, column_rank=column_ranks).sort_values(["row_rank", "column_rank"])


def _fill_grid(cells: pd.DataFrame, absent_row_error: float) -> pd.DataFrame:
    """Return `cells` with one for every row and column. Those added have probability 0 and `absent_row_error`."""
    rows, columns = (
        cells[[f"{axis}_rank", axis]].drop_duplicates().sort_values(f"{axis}_rank") for axis in ("row", "column")
    )
    grid = rows.merge(columns, how="cross").merge(cells, how="left")
    is_absent = grid["probability"].isna()
    return grid.assign(probability=grid["probability"].fillna(0), error=grid["error"].mask(is_absent, absent_row_error))


def _build_changes_chart(
    title: str, frame: pd.DataFrame, outcomes: pd.Series, notes: tuple[str, ...], value_column: str = "probability"
) -> Chart:
    """Chart the deltas of `value_column` by descending magnitude. An impossible scenario has no outcome and is last."""
    interval_columns = ["lower", "upper"] if value_column == "mean" else []
    records = frame[["baseline", value_column, "delta", "error", *interval_columns]].astype(float)
    records = records.assign(
        scenario=frame["scenario"].map(format_state), outcome=outcomes.where(frame["method"] != "impossible")
    )
    order = np.lexsort((records[value_column].isna(), -records["delta"].abs().round(12).fillna(0)))
    return _build_ranked_chart("changes", title, records.iloc[order], notes)._replace(axes={"value": value_column})


def _build_ranked_chart(chart_type: str, title: str, frame: pd.DataFrame, notes: tuple[str, ...]) -> Chart:
    if len(frame) > MAX_RECORDS:
        notes = (*notes, f"The page holds the largest {MAX_RECORDS:,} of {len(frame):,}.")
    return Chart(chart_type, title, _convert_to_records(frame.head(MAX_RECORDS)), notes=notes)


def build_calibration_chart(predictions: Mapping[str, Any], target: str) -> Chart:
    """Build a reliability diagram. `predictions` has the columns `state`, `probability` and `outcome`,
    with a row for each state of each held-out row.
    """
    forecasts = pd.DataFrame(predictions).assign(happened=lambda rows: rows["state"] == rows["outcome"])
    states = set(forecasts["state"])
    if states == {"false", "true"}:
        forecasts = forecasts[forecasts["state"] == "true"]
    elif len(states) > _MAX_CURVES:
        forecasts = forecasts.assign(state="any state")
    bins = (forecasts["probability"] * _CALIBRATION_BINS).clip(upper=_CALIBRATION_BINS - 1).astype(int).rename("bin")
    groups = forecasts.groupby([pd.Series(pd.factorize(forecasts["state"])[0], forecasts.index), bins])
    points = groups.agg(
        state=("state", "first"),
        forecast=("probability", "mean"),
        frequency=("happened", "mean"),
        forecasts=("happened", "size"),
    )
    # The Wilson score interval, which remains valid for a frequency of 0 or 1.
    frequency, shrinkage = points["frequency"], _Z_95**2 / points["forecasts"]
    center, half_width = (
        (frequency + shrinkage / 2) / (1 + shrinkage),
        np.sqrt(shrinkage * frequency * (1 - frequency) + shrinkage**2 / 4) / (1 + shrinkage),
    )
    note = "Forecasts are grouped by tenths. A well calibrated model lies on the diagonal; the bars are 95% intervals."
    records = _convert_to_records(points.assign(low=center - half_width, high=center + half_width))
    return Chart("calibration", f"How often the forecasts of {target} came true", records, notes=(note,))


def build_forecasts_chart(predictions: Mapping[str, Any], scores: Result, target: str) -> Chart:
    """Plot the outcomes of a real or a count against their forecasts, with the totals of the backtest's `scores`."""
    frame = pd.DataFrame({name: predictions[name] for name in ("variable", "mean", "lower", "upper", "outcome")})
    shown = frame.astype({"outcome": float}).sort_values("mean").iloc[:: -(-len(frame) // _MAX_FORECAST_POINTS)]
    rmse, coverage = (scores.columns[name][-1] for name in ("rmse", "coverage"))
    title = f"Forecasts of {target}: RMSE {rmse:.4g}, with {coverage:.1%} of the outcomes inside their intervals"
    note = f"{len(shown):,} of the {len(frame):,} forecasts are shown. A bar is a forecast's interval."
    return Chart("forecasts", title, _convert_to_records(shown), notes=(note,))


def build_scores_chart(result: Result) -> Chart:
    """Chart the scores of each fold of a backtest `result`."""
    names = ["fold", "rows", "log_loss", "brier", "baseline_log_loss", "rmse", "coverage"]
    frame = convert_to_frame(result).filter(names).dropna(axis="columns", how="all")
    note = "Lower is better. The baseline predicts the distribution of the rows that were trained on."
    total = frame.iloc[-1]
    losses = f"{total['log_loss']:.4f}, against the baseline's {total['baseline_log_loss']:.4f}"
    title = f"Log loss on {total['rows']:,} held-out rows: {losses}"
    return Chart("scores", title, _convert_to_records(frame), notes=(note, *result.notes))


def _convert_to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert `frame` to one dict per row, with None for NaN and infinity, which JSON cannot represent."""
    is_valid = frame.notna() & ~frame.isin([np.inf, -np.inf])
    rows = frame.astype(object).where(is_valid, None).to_numpy().tolist()
    return [dict(zip(frame.columns, row, strict=True)) for row in rows]
