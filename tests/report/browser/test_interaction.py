"""Search, export, the address and touch input."""

import csv
import io
import json

import pandas as pd
import pytest

from report.browser.page_driver import wait_until
from report.school import write_and_open_model

OFFICE = """
classes:
  Computer:
    sql: SELECT range AS id, range % 3 + 1 AS room_id FROM range(130)
    references: {room: {to: Room, via: room_id}}
    attributes: {ok: {p: 0.9}, has_printer: {p: 0.5}}
  Printer:
    sql: SELECT range AS id, range % 3 + 1 AS room_id FROM range(120)
    references: {room: {to: Room, via: room_id}}
    attributes: {ok: {p: id / 200}}
  Room:
    rows: [{id: 1, name: Attic}, {id: 2, name: "=1+1"}, {id: 3}]
  Student:
    rows: [{id: kate}, {id: nathan}, {id: "o'neil, jr"}, {id: ann}, {id: joanna}]
    attributes: {at_risk: {p: 0.25}, hardWorking: {p: 0.5}, height: {p: {normal: 170, sd: 10}}}
"""
STUDENTS = ["ann", "joanna", "kate", "nathan", "o'neil, jr"]
STUDENT_ATTRIBUTES = ["at_risk", "hardWorking", "height"]
SEARCHES = {
    "at risk": ("Student", STUDENTS, ["at_risk"]),
    "AT-RI": ("Student", STUDENTS, ["at_risk"]),
    "hard working kate": ("Student", ["kate"], ["hardWorking"]),
    "Student.height": ("Student", STUDENTS, ["height"]),
    "risk nathan": ("Student", ["nathan"], ["at_risk"]),
    "ann": ("Student", ["ann", "joanna"], STUDENT_ATTRIBUTES),
    "Student['o''neil, jr'].at_risk": ("Student", ["o'neil, jr"], ["at_risk"]),
    "computer 11": ("Computer", ["11"], ["ok", "has_printer"]),
    "printer 11": ("Printer", ["11"], ["ok"]),
    "has printer 7": ("Computer", ["7"], ["has_printer"]),
    "Printer[1].ok": ("Printer", ["1"], ["ok"]),
    "printer 125": ("Printer", [], []),
    "Computer[999]": ("Computer", [], []),
    "printers attic 9": ("Printer", ["9"], ["ok"]),
}
LONG_NAME = "a scenario with a name that is much too long for a phone, number 17"


@pytest.fixture(scope="module")
def office_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("office")
    write_and_open_model(directory, OFFICE).report(directory / "r.html")
    return directory / "r.html"


@pytest.fixture(scope="module")
def grid_report(tmp_path_factory):
    """A report with a diagonal grid of 12 by 12 cells, and a scenario whose only outcome has probability 0."""
    directory = tmp_path_factory.mktemp("grid")
    rows = [{"id": index} for index in range(12)]
    attributes = {"x": {"p": 0.5}, "never": {"value": "x AND id < 0"}}
    model = write_and_open_model(directory, json.dumps({"classes": {"A": {"rows": rows, "attributes": attributes}}}))
    scenarios = pd.DataFrame([{"scenario": LONG_NAME, "class": "A", "key": 1, "attribute": "x", "value": True}])
    sql = "SELECT 'the football club of the town, team ' || id AS team, id AS place FROM A WHERE x"
    model.report(directory / "r.html", whatif=scenarios, target="A[1].never", simulate=sql, worlds=1000)
    return directory / "r.html"


def read_view(page):
    """Return the selected tab, the row headings and the attribute names."""
    (tab,) = page.map_elements("[aria-pressed=true]", "element.firstChild.textContent")
    return tab, page.get_texts("h4"), list(dict.fromkeys(page.get_texts(".cell .name")))


def download_rows(page, selector):
    content = page.capture_download(lambda: page.click_element(f"{selector} button", "Download CSV"))
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))


def test_search_selects_tab_rows_and_attributes(open_page, office_report):
    page, views = open_page(office_report), {}
    for text in SEARCHES:
        page.set_value("#posteriors [type=search]", text)
        views[text] = read_view(page)
    assert views == SEARCHES
    assert page.get_texts(".row .target") == ["room Attic"]


def test_address_restores_tab_search_and_sort(open_page, office_report):
    page = open_page(office_report)
    page.set_value("#posteriors [type=search]", "attic")
    page.click_element(".tabs button", "Printer")
    page.set_value("select", "Highest ok")
    page.click_element(".tabs button", "Computer")
    page.click_element(".tabs button", "Printer")
    page.click_element("nav a", "Model")
    expected = ("Printer", [str(key) for key in range(117, 57, -3)], ["ok"])
    assert read_view(page) == expected
    page = open_page(office_report, fragment=page.get_fragment())
    assert read_view(page) == expected


def test_export_has_all_matching_rows_and_no_formula(open_page, office_report):
    page = open_page(office_report, fragment="#tab=Printer&sort.Printer=desc.ok")
    rows = download_rows(page, "#posteriors")
    assert len(rows) == 121
    assert rows[:3] == [
        ["Printer", "room", "attribute", "state", "probability", "error"],
        ["119", "3", "ok", "true", "0.595", "0"],
        ["118", "'=1+1", "ok", "true", "0.59", "0"],
    ]
    page.set_value("[type=search]", "neil height")
    page.click_element(".export button", "Copy")
    assert wait_until(lambda: page.get_text(".export span")) == "Copied 1 row."
    page.set_value("[type=search]", "")
    page.click_element("[type=search]")
    page.press_paste()
    header, values = wait_until(lambda: page.map_elements("[type=search]", "element.value")[0]).split("error")
    assert header.split() == ["Student", "attribute", "state", "probability", "mean", "sd", "lower", "upper"]
    assert values.split()[:3] == ["o'neil,", "jr", "height"]
    assert list(map(float, values.split()[3:])) == pytest.approx([170, 10, 150.4, 189.6, 0], abs=0.01)


def test_chart_search_is_restored_exported_and_explained(open_page, school_report):
    page = open_page(school_report, fragment="#chart1=plan+3+Student[3].smart")
    header, row = download_rows(page, ".changes")
    assert header == ["scenario", "outcome", "baseline", "probability", "delta", "error"]
    assert (row[:2], float(row[3])) == (["plan 3", "Student[3].smart"], pytest.approx(6 / 11))
    page.set_value(".changes input", "Zoë")
    assert "No scenario in this chart is named “Zoë”" in page.get_text(".changes .pager span")


def test_phone_shows_every_figure_label_ends_and_tapped_values(open_page, grid_report):
    page = open_page(grid_report, width=340)
    assert page.map_elements("html", "element.scrollWidth") == [340]
    texts = page.get_texts(".grid .marks text")
    assert (len(texts), texts.count("<1"), texts.count("±0.3")) == (288, 132, 132)
    assert all(texts)
    labels = [text for text in page.get_texts(".grid .y-tick") if "…" in text]
    assert [label.split()[-1] for label in labels] == list(map(str, range(12)))
    assert [text[-9:] for text in page.get_texts(".changes svg text") if "…" in text] == ["number 17"]
    dot, track = page.get_boxes(".changes .dot")[-1], page.get_boxes(".changes .row-track")[0]
    assert dot["x"] == pytest.approx(track["x"], abs=15)

    def get_visible_tooltip():
        return "".join(page.get_texts("#tooltip:not([hidden])"))

    page.point_at("tap", ".grid rect", index=1)
    wait_until(lambda: "place: 1probability: 0% ±0.3" in get_visible_tooltip())
    page.point_at("tap", ".changes .dot", y_offset=14)
    wait_until(lambda: f"{LONG_NAME}outcome: A[1].neverbaseline: 0%probability: 0%" in get_visible_tooltip())
    page.point_at("tap", "h1")
    wait_until(lambda: not get_visible_tooltip())
