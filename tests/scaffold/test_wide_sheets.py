"""`init` reads gradebooks and other tables that have a column for each question."""

from pathlib import Path

import pytest

import prmdb
from prmdb.model.loader import load_model

MARKS = ["1,1,1,1", "0,1,0,0", "1,0,1,0", "1,1,0,0", "0,0,1,1"]
NAMES = ["Max", "Bo", "Cy", "Di", "Eve"]
QUESTIONS = "SELECT string_agg(question, '|' ORDER BY question) FROM (SELECT DISTINCT question FROM Input)"
STUDENTS = "SELECT string_agg(student, ' ' ORDER BY row) FROM Input WHERE question = 'q1'"
CORRECT = "SELECT string_agg(coalesce(correct::INT::VARCHAR, '?'), '' ORDER BY row) FROM Input"
EXPECTED_CORRECT = "".join(MARKS).replace(",", "")


@pytest.fixture
def init_sheet(write_csv_files):
    """Return a function that runs `init` on CSV lines, and returns the notes as one string."""

    def run_init(*lines, template="items", **column):
        frame = prmdb.init(write_csv_files(sheet="\n".join([*lines, ""])), template, column=column)
        return " ".join(frame.attrs["notes"])

    return run_init


def join_columns(*columns):
    return [",".join(map(str, cells)) for cells in zip(*columns, strict=True)]


@pytest.mark.parametrize(
    ("cell", "expected"), [("-", "?"), ("EX", "?"), ("late", "?"), ("yes", "1"), ("1.00", "1"), ('"1,00"', "1")]
)
def test_one_text_cell_does_not_drop_the_question(init_sheet, query_input, cell, expected):
    notes = init_sheet("name,q1,q2,q3,q4", *join_columns(NAMES, [f"{cell},1,1,1", *MARKS[1:]]))
    assert query_input(CORRECT) == expected + EXPECTED_CORRECT[1:]
    assert (f"{cell!r} is read as unknown" in notes) == (expected == "?")


@pytest.mark.parametrize(
    ("questions", "other_name", "other_values"),
    [
        ("q1,q2,q3,q4", "scholarship", "0 1 0 0 1"),
        ("q1,q2,q3,q4", "year2", "0 1 0 0 1"),
        ("q1,q2,q3,q4", "score", "4 1 2 2 2"),
        ("Quiz 1,Quiz 2,Quiz 3,final exam", "Quiz total", "4 1 2 2 2"),
        ("algebra,calculus,geometry,logic", "female", "0 1 0 0 1"),
        ("algebra,calculus,geometry,logic", "scholarship", "no yes no no yes"),
        ("algebra,calculus,geometry,logic", "height", "170 165 180 175 160"),
        ("algebra,calculus,geometry,logic", "room", "A A B B B"),
    ],
)
def test_other_columns_are_not_questions(init_sheet, query_input, questions, other_name, other_values):
    notes = init_sheet(f"student,{other_name},{questions}", *join_columns(NAMES, other_values.split(), MARKS))
    assert query_input(QUESTIONS) == questions.replace(",", "|")
    assert f"leaves out the columns {other_name}." in notes


def test_questions_can_be_listed(init_sheet, query_input):
    init_sheet("student,q1,q2,part b,q4", *join_columns(NAMES, MARKS), question="q1, part b")
    assert query_input(QUESTIONS) == "part b|q1"


@pytest.mark.parametrize(
    ("header", "labels", "expected"),
    [
        ("id", "9 7 5 3 1", "9 7 5 3 1"),
        ("Email address", "a@x b@x c@x d@x e@x", "a@x b@x c@x d@x e@x"),
        ("Student,ID", "Al,9 Al,7 Bo,5 Cy,3 Di,1", "9 7 5 3 1"),
        ("section", "A A B B B", "1 2 3 4 5"),
    ],
)
def test_unique_column_is_the_key(init_sheet, query_input, header, labels, expected):
    init_sheet(f"{header},q1,q2,q3,q4", *join_columns(labels.split(), MARKS))
    assert query_input(STUDENTS) == expected


@pytest.mark.parametrize(
    "closing_row",
    ["Class average,0.6,0.6,0.6,0.4", "Mittelwert,0.60,0.60,0.60,0.40", ",0.6,0.6,0.6,0.4", "Summe,3,3,3,2"],
)
def test_summary_rows_are_not_students(init_sheet, query_input, closing_row):
    notes = init_sheet("student,q1,q2,q3,q4", "  Points Possible,1,1,1,1", *join_columns(NAMES, MARKS), closing_row)
    assert (query_input(STUDENTS), query_input(CORRECT)) == (" ".join(NAMES), EXPECTED_CORRECT)
    assert ("Row 1 of sheet" in notes, "Row 7 of sheet" in notes, "for having no" in notes) == (True, True, False)


def test_closing_averages_of_a_sheet_without_names_are_left_out(init_sheet, query_input):
    init_sheet("q1,q2,q3,q4", *MARKS, "0.6,0.6,0.6,0.4")
    assert query_input(CORRECT) == EXPECTED_CORRECT


@pytest.mark.parametrize(
    ("marks", "attributes", "parameter"),
    [
        ("2,0,5 0,3,5 2,3,0 0,0,0", ["correct"], "base"),
        ("1,0.5,0 0,1,1 0.5,0,1 1,1,0", ["points", "correct"], "cut2"),
        ("2,1,5 1,3,4 0,2,0 2,0,3", ["points", "correct"], "base"),
        ("81,64.5,90 45,71,88 67,59,73 92,38,99", ["points"], "noise"),
    ],
)
def test_partial_credit_selects_the_distribution(init_sheet, marks, attributes, parameter):
    init_sheet("student,q1,q2,q3", *join_columns(NAMES[:4], marks.split()))
    prmdb.open("model.yaml").check()
    model = load_model(Path("model.yaml"))
    assert (list(model.classes["answer"].attributes), parameter in model.parameters) == (attributes, True)


@pytest.mark.parametrize(
    "first_lines", [["student,q1,q2,q3", "Points Possible,2,4,10"], ["student,q1 /2,q2 /4,q3 /10"]]
)
def test_stated_maximum_bounds_the_forecast(init_sheet, first_lines):
    init_sheet(*first_lines, *join_columns(NAMES[:4], ["2,1,5", "1,3,4", "0,2,0", "2,0,"]))
    forecast = prmdb.open("model.yaml").query("Answer[12].points > 5", "Answer[12].points > 10")
    probabilities = forecast[forecast.state == "true"].probability.tolist()
    assert (probabilities[0] > 0.05, sum(probabilities[1:])) == (True, 0)


@pytest.mark.parametrize("scale", ["1 2 3 4", "poor fair good excellent"])
def test_wide_ratings(init_sheet, query_input, scale):
    low, fair, good, high = scale.split()
    rows = [f"Al,31,{low},{good},{high}", f"Bo,45,{fair},-,{good}", f"Cy,28,{good},{high},{fair}"]
    init_sheet("taster,age,tea,cocoa,chai", *rows, template="ratings")
    prmdb.open("model.yaml").check()
    assert (
        query_input("SELECT string_agg(item, ' ' ORDER BY row) FROM Input WHERE rater = 'Bo' AND rating IS NOT NULL")
        == "tea chai"
    )
    assert list(map(str, load_model(Path("model.yaml")).classes["rating"].attributes["rating"].states)) == scale.split()


def test_long_table_with_unnamed_roles_is_not_read_as_wide(init_sheet):
    rows = [f"{row},{row // 3},{100 + row % 3},{1 + row % 4},{1 + row % 5},{1 + row * row % 5}" for row in range(12)]
    with pytest.raises(prmdb.PrmdbError, match="rater could be"):
        init_sheet("rownames,s,d,a,b,y", *rows, template="ratings")


@pytest.mark.parametrize(
    ("columns", "cell_suffix"),
    [
        ("{0} [Total Pts: 5 Score] |53428", ""),
        ("{0} Points Grade <Numeric MaxPoints:5 Weight:25>", ""),
        ("{0},{0} - Max Points", ",5"),
    ],
    ids=["Blackboard", "Brightspace", "Gradescope"],
)
def test_maxima_in_headers_and_columns(init_sheet, query_input, columns, cell_suffix):
    questions = ",".join(map(columns.format, ["Quiz 1", "Quiz 2", "Essay", "Poster"]))
    marks = [",".join(f"{mark}{cell_suffix}" for mark in row) for row in ["1234", "0121", "2203", "4100", "3312"]]
    totals = "Total [Total Pts: up to 20 Score] |5,Calculated Final Grade Numerator"
    init_sheet(f"Username,{totals},{questions}", *join_columns(NAMES, [1, 4, 7, 5, 9], [1, 4, 7, 5, 9], marks))
    assert query_input("SELECT concat_ws(' ', count(*), sum(points)::INT) FROM Input") == "20 35"
    assert "the maxima in the sheet" in prmdb.init(load_model(Path("model.yaml")).database, "items").column.tolist()


def test_canvas_policy_row_and_computed_columns(init_sheet, query_input):
    init_sheet(
        "Student,Intro (91),Current Events (92),Quiz (93),Lab (94),Week 1 Labs Final Points,Week 2 Labs Final Points",
        ",Manual Posting,,Manual Posting,,,",
        "    Points Possible,1.00,1.00,1.00,1.00,(read only),(read only)",
        *join_columns(NAMES, MARKS, [2, 1, 1, 2, 0], [2, 0, 1, 0, 2]),
    )
    assert query_input(QUESTIONS) == "Current Events (92)|Intro (91)|Lab (94)|Quiz (93)"
    assert query_input(CORRECT) == EXPECTED_CORRECT


@pytest.mark.parametrize("options", ["ABCD", "1234"])
def test_responses_are_scored_against_answer_key(init_sheet, query_input, options):
    rows = ["ACBD", "BCAA", "ADBB", "ACCC", "DBBD", "-CB "]
    responses = [",".join(row.translate(str.maketrans("ABCD", options))) for row in ["ACBD", *rows]]
    init_sheet("name,q1,q2,q3,q4", *join_columns(["KEY", *NAMES, "Key"], responses))
    assert query_input(CORRECT) == f"{EXPECTED_CORRECT}?11?"
