"""The charts of real-valued attributes: over time, in scenarios, in simulations and in backtests."""

import numpy as np
import pytest
from scipy.stats import norm

from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.result import Result
from prmdb.report import charts, contents
from prmdb.report.posteriors import compute_report_posteriors

PREVIOUS = "references: {previous: {to: T, via: parent, fill: none}}"


@pytest.mark.parametrize(
    ("columns", "declaration", "expected"),
    [
        ("i AS id, DATE '2020-01-01' + i::INT AS taken", "", ("taken", None)),
        ("i AS id, i // 2 AS week, i % 2 AS store", "", ("week", "store")),
        ("(2000 + i // 3) || '/xx' AS season, i % 3 AS team", "key: [season, team]", ("season", "team")),
        ("i * i AS year", "key: year", ("year", None)),
        ("i AS id, nullif(i - 1, -1) AS parent", PREVIOUS, ("id", None)),
        ("i AS id, i % 2 AS side, CASE WHEN i > 1 THEN i - 2 END AS parent", PREVIOUS, ("id", "side")),
        ("i AS id, CASE WHEN i > 0 THEN 0 END AS parent", PREVIOUS, None),
        ("i AS id, DATE '2000-01-01' + (i * i * i)::INT AS born", "", None),
        ("i AS id", "", None),
    ],
)
def test_time_axis_is_chosen_from_the_columns(open_model, columns, declaration, expected):
    model = open_model(
        f"classes:\n  T:\n    sql: SELECT {columns} FROM range(12) t(i)\n    {declaration}\n"
        "    attributes: {x: {p: {normal: 0, sd: 1}}}"
    )
    (table,) = compute_report_posteriors(model._project, (), None, None, QueryModifiers(), InferenceOptions()).tables
    timeline = table["timeline"]
    assert (timeline and (timeline["timeTitle"], timeline["seriesTitle"])) == expected


def test_each_real_attribute_has_its_own_whatif_chart():
    names = "scenario variable state baseline probability delta mean sd lower upper error method".split()  # noqa: SIM905
    rows = [
        ("a", "T[1].x", None, 1.0, None, 0.5, 1.5, 1.0, -0.5, 3.5, 0.0, "exact"),
        ("a", "T['p]'].x", None, 1.0, None, -2.0, -1.0, 1.0, -3.0, 1.0, 0.0, "exact"),
        ("a", "T[1].y", None, 100.0, None, 20.0, 120.0, 5.0, 110.0, 130.0, 0.0, "exact"),
        ("a", "T[1].z", "true", 0.5, 0.6, 0.1, None, None, None, None, 0.0, "exact"),
        ("b", *[None] * 10, "impossible"),
    ]
    result = Result(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))
    outcomes = [[record["outcome"] for record in chart.records] for chart in charts.build_whatif_charts(result)]
    assert outcomes == [["T[1].z", None], ["T['p]'].x", "T[1].x", None], ["T[1].y", None]]


def test_simulated_real_is_binned(open_model):
    model = open_model("classes: {T: {sql: SELECT i AS id FROM range(200) t(i), attributes: {x: {p: 0.5}}}}")
    request = contents.ReportContents(simulate=("SELECT sum(sqrt(id) * x::INT) AS total FROM T;",), worlds=2000)
    (section,) = contents.build_chart_sections(model._project, request, QueryModifiers(), InferenceOptions())
    (chart,) = section.charts
    assert (chart.chart_type, chart.notes[-1]) == ("histogram", "total is rounded to a multiple of 20.")
    terms = np.sqrt(np.arange(200))
    total = norm(terms.sum() / 2, np.linalg.norm(terms) / 2)
    for record in chart.records:
        expected = np.diff(total.cdf(float(record["value"]) + np.array([-10, 10])))[0]
        assert record["probability"] == pytest.approx(expected, abs=2 * record["error"])
