"""The data-dependent parts of a model template: the outcome's distribution, the period and the initial values."""

import math
from typing import NamedTuple

from prmdb.errors import QuestionError
from prmdb.model.quoting import format_equality
from prmdb.model.spec import format_state
from prmdb.scaffold.profiles import ColumnProfile, fetch_aggregates, profile_relation
from prmdb.scaffold.templates import ModelTemplate
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.option_names import format_option, quote_option

PERIODS = ("1 DAY", "1 WEEK", "1 MONTH", "3 MONTH", "6 MONTH", "1 YEAR", "2 YEAR")
# A shorter period adds variables, and too few games in each to show that a strength has changed.
_MIN_GAMES_PER_PERIOD = 12
_MAX_GOALS = 9
_HIGH_SCORE_SQL = "greatest(quantile_disc(home_goals, 0.99), quantile_disc(away_goals, 0.99))"
_MAX_GRADED_STATES = 11
_MAX_BINOMIAL_TRIALS = 20
_GAMES_PER_PERIOD_SQL = """
    SELECT sum(n * n) / sum(n), count(*) / count(DISTINCT side)
    FROM (
        SELECT side, count(*) AS n FROM (SELECT unnest($sides) AS side, $period AS period FROM $rows)
        GROUP BY side, period
    )
"""
_POINTS_SQL = """
    SELECT bool_and(is_whole AND low >= 0), max(high), count(DISTINCT high), max(level_count) <= 1 AND min(low) = 0
    FROM (
        SELECT bool_and(points = floor(points)) AS is_whole, min(points) AS low,
            greatest(max(points), max(max_points)) AS high,
            count(DISTINCT points) FILTER (points <> 0)
                + coalesce(bool_or(points > 0 AND points < max_points), false)::INT AS level_count
        FROM $rows GROUP BY question
    )
"""


class AdaptedTemplate(NamedTuple):
    template: ModelTemplate
    notes: list[str]


def build_period(date: SqlExpr, period: str) -> SqlExpr:
    """Return the first day of the period that contains `date`. `period` is one of `PERIODS`."""
    return build.template(f"time_bucket(INTERVAL {period}, $date)", date=date)


def choose_period(database: Database, rows: SqlExpr, side_columns: list[str]) -> str:
    """Return the shortest of `PERIODS` in which a side typically plays `_MIN_GAMES_PER_PERIOD` games, or in which
    nearly every side plays all its games. Outcomes are not read.
    """
    sides = build.array(map(build.column, side_columns))
    for period in PERIODS:
        query = build.template(
            _GAMES_PER_PERIOD_SQL, sides=sides, period=build_period(build.column("date"), period), rows=rows
        )
        ((game_count, period_count),) = database.fetch_rows(query)
        if game_count >= _MIN_GAMES_PER_PERIOD or (period_count < 1.5 and period.endswith(("MONTH", "YEAR"))):
            break
    return period


def adapt_template(database: Database, template: ModelTemplate, rows: SqlExpr) -> AdaptedTemplate:
    """Choose the variant of `template` that suits the outcomes in `rows`, and set its states and initial values.

    `rows` has every column that a variant reads.
    """
    scale = None
    match template.name:
        case "league":
            template = _widen_goal_states(database, template, rows)
        case "margins" if _has_row(database, rows, "home_points = away_points"):
            template = template.apply_variant("draws")
        case "matches" if not _has_row(database, rows, "result = 'draw'"):
            template = template.apply_variant("no_draws")
        case "ratings":
            column = _profile_column(database, rows, "rating")
            if column.distinct_count < 2:
                problem = "the ratings have fewer than two different values"
                raise QuestionError(
                    format_option("template"), problem, f"name their column with {quote_option('column')}"
                )
            template, scale = (template, column) if column.state_counts else (template.apply_variant("real"), None)
        case "items":
            column = _profile_column(database, rows, "points")
            if variant := _choose_credit_variant(database, rows, column):
                template, scale = template.apply_variant(variant), column if variant == "graded" else None
            if scale:
                template = template.replace_text("points = 1", format_equality("points", [*scale.state_counts][-1]))
    notes = []
    if scale:
        template = template.replace_ordinal_scale(scale.name, scale.state_counts)
        notes.append(
            f"The scale of {scale.name}, from low to high, is {', '.join(map(format_state, scale.state_counts))}."
        )
    values = fetch_aggregates(database, rows, list(map(build.template, template.starts.values())))
    for parameter, value in zip(template.starts, values, strict=True):
        if value is not None and math.isfinite(value):
            template = template.replace_parameter_value(parameter, value)
    return AdaptedTemplate(template, notes)


def _widen_goal_states(database: Database, template: ModelTemplate, rows: SqlExpr) -> ModelTemplate:
    """Raise the top state of the goals if over 1% of either side's scores exceed it."""
    (percentile,) = fetch_aggregates(database, rows, [build.template(_HIGH_SCORE_SQL)])
    if (percentile or 0) <= _MAX_GOALS:
        return template
    return template.replace_text(f"to: {_MAX_GOALS}}}", f"to: {math.ceil(percentile + math.sqrt(percentile))}}}")


def _has_row(database: Database, rows: SqlExpr, condition: str) -> bool:
    return database.has_rows(build.select({}, rows, star=True, where=build.template(condition)))


def _profile_column(database: Database, rows: SqlExpr, name: str) -> ColumnProfile:
    return profile_relation(database, rows, {name: database.get_column_types(rows)[name]})[1][name]


def _choose_credit_variant(database: Database, rows: SqlExpr, points: ColumnProfile) -> str | None:
    """Return the variant for partial credit, or None if every answer is either right or wrong."""
    if points.sql_type == "BOOLEAN" or not points.non_null_count:
        return None
    if points.is_text:
        return "graded" if len(points.state_counts) > 1 else None
    ((is_whole, max_points, maxima_count, is_all_or_nothing),) = database.fetch_rows(
        build.template(_POINTS_SQL, rows=rows)
    )
    if is_all_or_nothing or list(points.state_counts) == [1]:
        return None
    if is_whole and max_points <= _MAX_BINOMIAL_TRIALS and maxima_count > 1:
        return "binomial"
    return "graded" if 1 < len(points.state_counts) <= _MAX_GRADED_STATES else "real"
