"""The data records of each report chart."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import binomtest

from prmdb.output.result import Result
from prmdb.report import charts


def build_result(names, *rows):
    return Result({name: [row[index] for row in rows] for index, name in enumerate(names.split())})


def get_fields(chart, *names):
    return [tuple(record[name] for name in names) for record in chart.records]


def test_whatif_chart_sorts_by_delta_with_impossible_last():
    (chart,) = charts.build_whatif_charts(
        build_result(
            "scenario variable state baseline probability delta error method",
            ("muddle", None, None, None, None, None, None, "impossible"),
            ("new", "A[9].x", "true", None, 1.0, None, 0, "exact"),
            ("hint", "A[1].x", "false", 0.5, 0.4, -0.1, 0, "exact"),
            ("hint", "A[1].x", "true", 0.5, 0.6, 0.1, 0, "exact"),
            ("hint", "A[2].x", "false", 1.0, 1.0, 0.0, 0, "exact"),
            ("hint", "A[1].y", "low", 0.9, 0.2, -0.7, 0, "exact"),
        )
    )
    assert get_fields(chart, "scenario", "outcome", "delta") == [
        ("hint", "A[1].y = low", -0.7),
        ("hint", "A[1].x", 0.1),
        ("new", "A[9].x", None),
        ("hint", "A[2].x", 0),
        ("muddle", None, None),
    ]
    assert get_fields(chart, "baseline", "probability")[3] == (0, 0)


@pytest.mark.parametrize("names", ["team place", "place team"])
def test_rank_grid_is_sorted_by_expected_rank(names):
    rows = [("Ash", 10, 0.9), ("Yew", 2, 0.9), ("Ash", 2, 0.1), ("Yew", 10, 0.1)]
    ordered = [(*(row[:2] if names == "team place" else row[1::-1]), row[2], 0.0123) for row in rows]
    chart = charts.build_simulation_chart(build_result(f"{names} probability error", *ordered), None, "", 0.01)
    assert (chart.chart_type, chart.axes) == ("grid", {"row": "team", "column": "place"})
    assert get_fields(chart, "row", "column") == [("Yew", "2"), ("Yew", "10"), ("Ash", "2"), ("Ash", "10")]


def test_text_values_follow_order_in_query():
    rows = [(team, outcome, 0.5, 0.1) for team in "abc" for outcome in ("down", "up")]
    chart = charts.build_simulation_chart(
        build_result("team fate probability error", *rows), None, "SELECT 'up', 'down'", 0.01
    )
    assert get_fields(chart, "column")[:2] == [("up",), ("down",)]


def test_one_column_of_numbers_makes_a_histogram():
    chart = charts.build_simulation_chart(
        build_result("n probability error", (10, 0.7, 0.1), (9, 0.3, 0.1)), None, "", 0.01
    )
    assert (chart.chart_type, get_fields(chart, "value", "probability")) == ("histogram", [("9", 0.3), ("10", 0.7)])


def test_other_results_are_ranked_and_truncated(monkeypatch):
    monkeypatch.setattr(charts, "MAX_RECORDS", 2)
    rows = [("a", 1, True, 0.5, 0.1), (None, None, False, 0.3, 0.1), ("c", 3, True, 0.2, 0.1)]
    chart = charts.build_simulation_chart(build_result("who method ok probability error", *rows), None, "", 0.01)
    assert get_fields(chart, "outcome") == [("a, method = 1, ok = true",), ("NULL, method = NULL, ok = false",)]
    assert chart.notes == ("The page holds the largest 2 of 3.",)


@pytest.mark.parametrize("names", ["n probability error", "scenario n baseline probability delta error method"])
def test_no_rows_make_an_empty_chart(names):
    assert charts.build_simulation_chart(build_result(names), None, "", 0.01).records == []


def test_calibration_uses_ten_bins():
    probabilities = np.repeat([0.12, 0.18, 1.0], [10, 30, 5])
    outcomes = np.repeat([True, False, True], [8, 32, 5])
    predictions = [
        {"state": state, "probability": probability, "outcome": "true" if is_true else "false"}
        for predicted, is_true in zip(probabilities, outcomes, strict=True)
        for state, probability in (("false", 1 - predicted), ("true", predicted))
    ]
    chart = charts.build_calibration_chart(pd.DataFrame(predictions).to_dict("list"), "A.x")
    assert get_fields(chart, "state", "forecasts") == [("true", 40), ("true", 5)]
    for record, (forecast, hit_count, count) in zip(chart.records, [(0.165, 8, 40), (1, 5, 5)], strict=True):
        interval = binomtest(hit_count, count).proportion_ci(method="wilson")
        result = [record[name] for name in ("forecast", "frequency", "low", "high")]
        assert result == approx([forecast, hit_count / count, *interval])
