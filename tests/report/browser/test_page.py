"""Browser tests of the HTML report."""

import json
import re

import pandas as pd
import pytest

from prmdb_cli.main import run
from report.browser.page_driver import wait_until
from report.school import write_and_open_model

INJECTION_STRINGS = [
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(2)</script>",
    "{{ 7 * 7 }} ${alert(3)} \"'&amp;",
    "__proto__",
    "constructor",
]


def get_row_headings(page):
    return page.get_texts(".row h4")


def search_posteriors(page, text):
    page.set_value("#posteriors [type=search]", text)


def test_real_is_drawn_as_an_interval(open_page, open_single_class, tmp_path):
    model = open_single_class("x: {p: {normal: 10 * id, sd: 2}}", rows="[{id: 1}, {id: 2}, {id: 3, x: 12.5}]")
    model.report(tmp_path / "r.html")
    page = open_page(tmp_path / "r.html")
    page.set_value("select", "Highest x")
    cells = ["xmean 20.0095%: 16.08 to 23.92", "x12.5", "xmean 10.0095%: 6.08 to 13.92"]
    assert page.get_texts(".row .cell") == cells
    fill, track = (page.get_boxes(f".row .{part}")[0] for part in ("fill", "track"))
    assert (fill["x"] - track["x"]) / track["width"] == pytest.approx(10 / 17.84, abs=0.005)


def test_posteriors_are_searched_sorted_and_drawn_to_scale(open_page, school_report):
    page = open_page(school_report)
    assert get_row_headings(page) == ["Bob1", "Zoë2", "Ann3"]
    page.set_value("select", "Highest smart")
    assert get_row_headings(page) == ["Zoë2", "Ann3", "Bob1"]
    search_posteriors(page, "ZOE smart")
    assert page.get_texts(".row .cell") == ["smart54.5%"]
    fill, track = (page.get_boxes(f".row .{part}")[0]["width"] for part in ("fill", "track"))
    assert fill / track == pytest.approx(6 / 11, abs=0.005)
    search_posteriors(page, "Exam[3].passed")
    assert page.get_texts(".row") == ["3student Annpassed66.0%"]
    search_posteriors(page, "")
    page.click_element("[type=checkbox]")
    assert get_row_headings(page) == ["3"]
    search_posteriors(page, "nobody")
    assert page.get_text("#posteriors .pager span") == "No uncertain row or attribute in this tab matches “nobody”."


def test_a_sampled_answer_has_its_error_bar(open_page, tmp_path):
    model = write_and_open_model(tmp_path)
    model.report(tmp_path / "r.html", query="Student[2].smart", method="sample")
    error = model.query("Student[2].smart", method="sample").error[1]
    page = open_page(tmp_path / "r.html")
    whisker, track = (page.get_boxes(f".row .{part}")[0]["width"] for part in ("whisker", "track"))
    assert whisker == pytest.approx(max(2, 2 * error * track), abs=0.2)
    assert 0 <= float(page.get_text(".row .value small").removeprefix(" ±")) - 100 * error < 0.1


def test_many_states_render_expandable_histogram(open_page, tmp_path):
    text = "classes: {A: {rows: [{id: 1}], attributes: {n: {states: [0, 1, 2, 3, 4, 8], p: {weights: state}}}}}"
    write_and_open_model(tmp_path, text).report(tmp_path / "r.html")
    page = open_page(tmp_path / "r.html")
    assert page.get_text(".row .heading") == "nmean 5.22"
    heights = page.map_elements(".columns .fill", "element.offsetHeight")
    assert [round(8 * height / max(heights)) for height in heights] == [0, 1, 2, 3, 4, 0, 0, 0, 8]
    page.click_element(".row summary")
    assert wait_until(lambda: page.get_texts(".row .states .value")) == [
        "0%",
        "5.6%",
        "11.1%",
        "16.7%",
        "22.2%",
        "44.4%",
    ]


def test_charts_are_drawn_paged_and_searched(open_page, school_report):
    page = open_page(school_report)
    assert page.get_text(".changes .pager span") == "1–10 of 22"
    assert page.get_texts(".changes svg text").count("+14.5") == 7
    page.set_value(".changes input", "plan 0")
    wait_until(lambda: page.get_texts(".changes svg text").count("impossible") == 1)
    assert page.count_elements(".histogram rect") == 2
    assert page.count_elements(".grid rect") == 9
    assert page.count_elements(".shares rect") == 3
    assert "Nothing to show." in page.get_texts(".shares")[-1]


def test_a_backtest_shows_its_calibration_and_its_scores(open_page, tmp_path):
    text = """
    classes:
      Toss:
        sql: SELECT range AS id, range // 10 AS day, CASE WHEN range % 5 = 0 THEN 'constructor' ELSE 'b' END AS side
          FROM range(40)
        attributes: {side: {states: [constructor, b], p: {constructor: 0.25, b: 0.75}}}
    """
    write_and_open_model(tmp_path, text)
    options = ["--out", str(tmp_path / "r.html"), "--backtest", "Toss.side", "--by", "day", "--from", "2"]
    assert run(["report", str(tmp_path / "school.yaml"), *options]) == 0
    page = open_page(tmp_path / "r.html")
    assert page.get_texts(".calibration td") == [
        *("constructor", "20", "25.0%", "20.0%", "8.1% to 41.6%"),
        *("b", "20", "75.0%", "80.0%", "58.4% to 91.9%"),
    ]
    assert page.count_elements(".calibration .dot") == 2
    # -0.2 ln 0.25 - 0.8 ln 0.75, and -0.2 ln 0.2 - 0.8 ln 0.8.
    assert page.get_text(".scores h3") == "Log loss on 20 held-out rows: 0.5074, against the baseline's 0.5004"
    assert page.count_elements(".scores .dot") == 6
    assert "use other numbers: those in school.yaml" in page.get_text("header")
    assert "Wrote" not in page.get_text("main")


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_layout_fits_narrow_viewport_in_both_color_schemes(open_page, school_report, scheme, is_dark):
    page = open_page(school_report, width=340, color_scheme=scheme)
    assert page.map_elements("html", "element.scrollWidth") == [340]

    def get_brightness(selector, name):
        colour = page.map_elements(selector, f"getComputedStyle(element).{name}")[0]
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    backgrounds = [get_brightness(".card", "backgroundColor"), get_brightness(".prmdb-graph .class rect", "fill")]
    foregrounds = [
        get_brightness("h1", "color"),
        *(get_brightness(f"{selector} text", "fill") for selector in (".prmdb-graph", ".shares")),
    ]
    assert all((level < 100) == is_dark for level in backgrounds) and all(
        (level > 128) == is_dark for level in foregrounds
    )


def test_user_text_is_escaped(open_page, tmp_path):
    name, attribute = INJECTION_STRINGS[:2]
    states = {"states": INJECTION_STRINGS, "p": {"weights": 1}}
    rows = [{"id": text, "name": text} for text in INJECTION_STRINGS]
    model = write_and_open_model(
        tmp_path, json.dumps({"classes": {name: {"rows": rows, "attributes": {attribute: states}}}})
    )
    scenarios = pd.DataFrame(
        {
            "scenario": INJECTION_STRINGS,
            "class": name,
            "key": INJECTION_STRINGS,
            "attribute": attribute,
            "value": INJECTION_STRINGS,
        }
    )
    column, target = f'"{attribute}"', f'"{name}"."{attribute}"'
    selects = [f'SELECT id AS "{name}", {column} FROM "{name}"', f'SELECT count(*) AS {column} FROM "{name}"']
    given = f"\"{name}\"[constructor].{column} <> '{name}'"
    out = tmp_path / "r.html"
    model.report(out, title=attribute, whatif=scenarios, target=target, simulate=selects, worlds=500, given=given)
    page = open_page(out)
    assert page.get_text("title") == page.get_text("h1") == attribute
    assert page.get_text(".edit code") == given
    assert sorted(page.get_texts(".row h4")) == sorted(INJECTION_STRINGS)
    assert page.get_texts(".row:first-child .states span:not(.value)") == INJECTION_STRINGS
    assert page.count_elements(".grid rect") == 25
    assert set(INJECTION_STRINGS) <= set(page.get_texts(".changes svg text"))
    page.point_at("hover", ".grid rect")
    wait_until(lambda: f"{name}: " in page.get_text("#tooltip"))
    assert (page.count_elements("img"), page.count_elements("script")) == (0, 2)


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    text = "classes: {A: {sql: SELECT range AS id FROM range(100000), attributes: {x: {p: id / 100000}}}}"
    write_and_open_model(directory, text).report(directory / "r.html")
    return directory / "r.html"


def test_large_table_is_searchable_and_paginated(open_page, large_report):
    page = open_page(large_report)
    page.click_element("#posteriors button", "Next")
    assert page.get_text("#posteriors .pager span") == "21–40 of 100,000"
    assert page.count_elements("*") < 400
    page.set_value("select", "Highest x")
    assert page.get_text(".row") == "99999x>99.9%"
    search_posteriors(page, "87654")
    assert page.get_texts(".row") == ["87654x87.7%"]
