"""The ticks of the charts' axes, and the positions of marks relative to them."""

import numpy as np
import pandas as pd
import pytest

from report.school import read_report_data


def to_milliseconds(*timestamps):
    return [pd.Timestamp(timestamp).value // 10**6 for timestamp in timestamps]


# The name of a scale, its input values, and its expected tick labels.
SCALE_CASES = [
    ("Linear", [-1.5, None, 1.9], "−1.5|−1.0|−0.5|0.0|0.5|1.0|1.5|2.0"),
    ("Linear", [0.1, 0.1 + 0.2], "0.10|0.15|0.20|0.25|0.30"),
    ("Linear", [1200, 4800], "1,000|2,000|3,000|4,000|5,000"),
    ("Linear", [0.3, 0.1 + 0.2], "0.27|0.28|0.29|0.30|0.31|0.32|0.33"),
    ("Linear", [0, 0], "−1.0|−0.5|0.0|0.5|1.0"),
    ("Linear", [None], "0.0|0.2|0.4|0.6|0.8|1.0"),
    ("Linear", [-2e-9, 3e-9], "−2e-9|−1e-9|0|1e-9|2e-9|3e-9"),
    ("Linear", [1e15, 1.5e15], "1.0e+15|1.1e+15|1.2e+15|1.3e+15|1.4e+15|1.5e+15"),
    ("Probability", [0, None], "0%|20%|40%|60%|80%|100%"),
    ("Probability", [0.0042], "0.0%|0.1%|0.2%|0.3%|0.4%|0.5%"),
    ("Period", [2020], "2019|2020|2021"),
    ("Period", [2020, 2022], "2020|2021|2022"),
    ("Date", to_milliseconds("1950-06-01", "1991-01-01"), "1955|1960|1965|1970|1975|1980|1985|1990"),
    ("Date", to_milliseconds("2023-10-15", "2024-04-01"), "2023-11|2023-12|2024-01|2024-02|2024-03|2024-04"),
    ("Date", to_milliseconds("2024-02-28", "2024-03-01"), "2024-02-28|2024-02-29|2024-03-01"),
    ("Date", to_milliseconds("2024-02-28"), "2024-02-27|2024-02-28|2024-02-29"),
    (
        "Date",
        to_milliseconds("2024-01-31 22:05", "2024-02-01 00:00"),
        "22:15|22:30|22:45|23:00|23:15|23:30|23:45|00:00",
    ),
]


def test_tick_labels_are_round_and_distinct(open_page, school_report):
    labels = open_page(school_report).evaluate_function(
        "cases => cases.map(([name, values]) => window[`create${name}Scale`](values).ticks.map(tick => tick.label))",
        SCALE_CASES,
    )
    assert labels == [expected.split("|") for _, _, expected in SCALE_CASES]


def test_bars_and_error_bars_end_at_their_values_on_the_axis(open_page, school_report):
    page = open_page(school_report)
    (records,) = (
        chart["records"] for chart in read_report_data(school_report)["charts"] if chart["chart_type"] == "histogram"
    )
    tick_values = [float(text.removesuffix("%")) / 100 for text in page.get_texts(".histogram .y-tick")]
    tick_positions = page.map_elements(".histogram .y-tick", "element.y.baseVal[0].value")
    get_value = np.polynomial.Polynomial.fit(tick_positions, tick_values, 1)
    for selector, attribute, expected in (
        (".bar", "y", [record["probability"] for record in records]),
        (".error-bar", "y2", [record["probability"] + record["error"] for record in records]),
    ):
        positions = page.map_elements(f".histogram {selector}", f"element.{attribute}.baseVal.value")
        assert get_value(np.array(positions)) == pytest.approx(expected, abs=1e-5)


def test_labels_of_a_crowded_axis_neither_overlap_nor_leave_the_chart(open_page, open_model, tmp_path):
    model = open_model(
        "classes: {A: {rows: [{id: 1}], attributes: {x: {states: {from: 1000, to: 1059}, p: {weights: 1}}}}}"
    )
    model.report(tmp_path / "r.html", simulate="SELECT x FROM A", worlds=1000)
    page = open_page(tmp_path / "r.html", width=340)
    (chart_box,), label_boxes = page.get_boxes(".histogram svg"), page.get_boxes(".histogram .x-tick")
    edges = [
        chart_box["left"] - 1,
        *(box[side] for box in label_boxes for side in ("left", "right")),
        chart_box["right"] + 1,
    ]
    assert len(label_boxes) >= 4 and edges == sorted(edges)
