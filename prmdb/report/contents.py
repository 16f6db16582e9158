"""The content options of a report, and the execution of the commands whose results it charts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from prmdb.errors import QuestionError
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.session import Project
from prmdb.simulation.query import SimulationQuery
from prmdb.skeleton.queries import load_query_text
from prmdb_sql import build
from prmdb_sql.option_names import format_option, quote_option
lazy from prmdb.learning.backtest.run import cross_validate
lazy from prmdb.report.charts import (
    Chart,
    build_calibration_chart,
    build_forecasts_chart,
    build_scores_chart,
    build_simulation_chart,
    build_whatif_charts,
    choose_bin_widths,
)
lazy from prmdb.scenarios.run import run_whatif
lazy from prmdb.simulation.simulate import simulate_cases

_REQUIRED_OPTION = {
    **dict.fromkeys(("where", "top"), "query"),
    "target": "whatif",
    **dict.fromkeys(("worlds", "scenarios"), "simulate"),
    **dict.fromkeys(("by", "from_", "keep"), "backtest"),
}


class ChartSection(NamedTuple):
    """A titled section of the page and its charts."""

    name: str
    charts: Sequence[Chart]


class ReportContents(NamedTuple):
    """The content options of `report`. Each field is named after its option."""

    title: str | None = None
    query: tuple[str, ...] = ()
    where: str | None = None
    top: int | None = None
    whatif: Any = None
    target: tuple[str, ...] = ()
    simulate: tuple[Any, ...] = ()
    worlds: int | None = None
    scenarios: Any = None
    backtest: str | None = None
    by: str | None = None
    from_: object = None
    keep: tuple[str, ...] = ()

    def validate_options(self, is_svg: bool) -> None:
        """Raise an error if an option lacks the option that it depends on, is set for SVG output, or holds
        invalid SQL.
        """
        set_options = [
            name
            for name, value in self._asdict().items()
            if (bool(value) if isinstance(value, tuple) else value is not None)
        ]
        for name in set_options:
            if is_svg:
                raise QuestionError(
                    format_option(name), "an .svg file holds the class graph alone", "write to an .html file"
                )
            if (required := _REQUIRED_OPTION.get(name, name)) not in set_options:
                raise QuestionError(
                    format_option(name),
                    f"this option requires {quote_option(required)}",
                    f"add {quote_option(required)}, or remove {quote_option(name)}",
                )
        for sql in self.simulate:
            SimulationQuery(sql)


def build_chart_sections(
    project: Project, contents: ReportContents, modifiers: QueryModifiers, options: InferenceOptions
) -> Iterator[ChartSection]:
    """Run the what-if, simulation and backtest that `contents` requests, and yield a section for each."""
    if contents.whatif is not None:
        result = run_whatif(project, contents.whatif, contents.target, modifiers, options)
        yield ChartSection("What if", list(build_whatif_charts(result)))
    if contents.simulate:
        charts = [
            chart
            for sql in contents.simulate
            for chart in _build_simulation_charts(project, sql, contents, modifiers, options)
        ]
        yield ChartSection("Simulation", charts)
    if contents.backtest is not None:
        yield ChartSection(
            "Backtest", _build_backtest_charts(project, str(contents.backtest), contents, modifiers, options)
        )


def _build_simulation_charts(
    project: Project, sql: Any, contents: ReportContents, modifiers: QueryModifiers, options: InferenceOptions
) -> Iterator[Chart]:

    location, text = load_query_text(sql)
    title = None if location == "SQL" else Path(location).stem.replace("_", " ").capitalize()
    world_count = 10_000 if contents.worlds is None else contents.worlds
    options = replace(options, executor="auto")
    simulation = simulate_cases(project, sql, modifiers, options, world_count, None)
    # Counting the worlds again gives each bin an error, which cannot be derived from those of its values.
    if bin_widths := choose_bin_widths(simulation.baseline):
        sql = _build_binned_query(sql, bin_widths)
    # Both charts come from one run, so that they show the same baseline.
    if bin_widths or contents.scenarios is not None:
        simulation = simulate_cases(project, sql, modifiers, options, world_count, contents.scenarios)
    notes = [f"{name} is rounded to a multiple of {width:g}." for name, width in bin_widths.items()]
    for result in filter(None, (simulation.baseline, simulation.deltas)):
        chart = build_simulation_chart(result, title, text, simulation.absent_row_error)
        yield chart._replace(asked=text.strip(), notes=(*chart.notes, *notes))


def _build_binned_query(sql: Any, bin_widths: Mapping[str, float]) -> str:
    """Return the query `sql` with each column in `bin_widths` rounded to the nearest multiple of its width."""
    replacements = [
        build.template(
            "round(round($value / $width) * $width, $decimals) + 0",
            value=build.column(name),
            width=build.literal(width),
            decimals=build.literal(-math.floor(math.log10(width))),
        ).as_(build.identifier(name))
        for name, width in bin_widths.items()
    ]
    query = build.select({}, SimulationQuery(sql).tree, star=True)
    query.expressions[0].this.set("replace", replacements)
    return build.render(query)


def _build_backtest_charts(
    project: Project, target: str, contents: ReportContents, modifiers: QueryModifiers, options: InferenceOptions
) -> list[Chart]:

    by, start = (None if value is None else str(value) for value in (contents.by, contents.from_))
    scores, predictions = cross_validate(project, target, options, by, start, contents.keep, with_predictions=True)
    notes = list(scores.notes)
    notes += ["It uses the tables alone, without the evidence at the top of the page."] if any(modifiers) else []
    # The forecast of a real or a count has a mean and an interval, and no probabilities to calibrate.
    if "mean" in predictions.columns:
        chart = build_forecasts_chart(predictions.columns, scores, target)
    else:
        chart = build_calibration_chart(predictions.columns, target)
    if math.isnan(scores.columns["log_loss"][-1]):
        return [chart._replace(notes=(*chart.notes, *notes))]
    return [chart, build_scores_chart(scores._replace(notes=tuple(notes)))]
