"""Input formats and validation of scenario tables."""

import pandas as pd
import pytest
from pytest import approx

import prmdb
from prmdb import PrmdbError, QuestionError, RefusedError
from scenarios.batches import COLUMNS

JANE = "Student[jane].smart"
LINES = [
    ("an A", "observe", "Registration", "jane, 1", "grade", "A"),
    ("made smart", "do", "Student", "jane", "smart", True),
    ("rarer", "set", None, None, "prior", 0.25),
    ("a resit", "add", "Registration", "jane,3", "grade", "C"),
    ("a new year", "set", "student", "jane", "YEAR", 3),
]
SMART = {"an A": 2 / 3, "made smart": 1, "rarer": 0.25, "a resit": 2 / 17, "a new year": 0.4}


def build_scenarios(*lines):
    return pd.DataFrame(list(lines), columns=COLUMNS)


def get_true_probabilities(result, variable=JANE):
    rows = result[(result.variable == variable) & (result.state == "true")]
    return dict(zip(rows.scenario, rows.probability, strict=True))


@pytest.mark.parametrize("form", ["frame", "table", "select", "csv", "parquet"])
def test_input_formats_agree_and_leave_database_unchanged(form, school, connection, tmp_path):
    mixed = build_scenarios(*LINES)
    connection.execute("CREATE TABLE plans AS FROM mixed")
    mixed.to_csv(tmp_path / "plans.csv", index=False)
    connection.table("plans").write_parquet(str(tmp_path / "plans.parquet"))
    scenarios = {"frame": mixed, "table": "plans", "select": "SELECT * FROM plans"}.get(
        form, tmp_path / f"plans.{form}"
    )

    def snapshot_tables():
        return {name: connection.table(name).fetchall() for (name,) in connection.sql("SHOW TABLES").fetchall()}

    before = snapshot_tables()
    assert get_true_probabilities(school.whatif(scenarios, JANE)) == approx(SMART)
    assert snapshot_tables() == before


def test_select_scenario_edits_multiple_rows(school):
    scenario_sql = """SELECT 'all A' AS scenario, 'Registration' AS class, [student_id, course::TEXT] AS key,
        'grade' AS attribute, 'A' AS value FROM registration"""
    result = school.whatif(scenario_sql, "Student.smart")
    assert get_true_probabilities(result) == approx({"all A": 6 / 7})
    assert get_true_probabilities(result, "Student[bob].smart") == approx({"all A": 2 / 3})


def test_a_frame_may_mix_types_in_a_column(school):
    lines = [(1, "observe", "Registration", ("jane", 1.0), "grade", "A"), ("b", "do", "Student", "jane", "smart", 1.0)]
    assert get_true_probabilities(school.whatif(build_scenarios(*lines), JANE)) == approx({"1": 2 / 3, "b": 1})


def test_numeric_looking_csv_keys_and_names_stay_distinct(school, tmp_path):
    build_scenarios(*((key, "do", "Student", key, "smart", "TRUE") for key in ("1.1", "1.10"))).to_csv(
        tmp_path / "s.csv", index=False
    )
    assert get_true_probabilities(school.whatif(tmp_path / "s.csv", "Student.smart"), "Student[1.10].smart") == approx(
        {"1.1": 0.4, "1.10": 1}
    )


def test_an_added_row_has_no_baseline_and_a_removed_one_is_null(school):
    lines = [("new", "add", "Student", "zoe", None, None), ("gone", "remove", "Student", "1.1", None, None)]
    result = school.whatif(build_scenarios(*lines), ["Student.smart", "NOT Student['1.1'].smart"])
    zoe = result[result.variable == "Student[zoe].smart"]
    assert set(zoe.scenario) == {"new"} and zoe.baseline.isna().all() and zoe.delta.isna().all()
    assert list(get_true_probabilities(result, "Student[1.1].smart")) == ["new"]
    removed_rows = result[(result.scenario == "gone") & result.variable.str.startswith("NOT")]
    assert dict(zip(removed_rows.state, removed_rows.delta, strict=True)) == approx(
        {"false": -0.4, "true": -0.6, "NULL": 1}
    )


def test_impossible_scenario_does_not_affect_others(school):
    result = school.whatif(build_scenarios(("too many", "observe", "Student", "jane", "passes", 3), LINES[0]), JANE)
    assert result.method.tolist() == ["impossible", "exact", "exact"]
    assert result.probability.tolist() == approx([float("nan"), 1 / 3, 2 / 3], nan_ok=True)


def test_set_on_inline_rows_accepts_higher_precision(tmp_path):
    (tmp_path / "m.yaml").write_text("classes: {Coin: {rows: [{id: 1, bias: 0.5}], attributes: {heads: {p: bias}}}}")
    result = prmdb.open(tmp_path / "m.yaml").whatif(
        build_scenarios(("fine", "set", "Coin", 1, "bias", 0.125)), "Coin.heads"
    )
    assert get_true_probabilities(result, "Coin[1].heads") == approx({"fine": 0.125})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (("obsrve", "Student", "jane", "smart", "true"), "no action obsrve.*did you mean observe"),
        (("observe", "Studnt", "jane", "smart", "true"), "no class Studnt.*did you mean Student"),
        (("observe", None, "jane", "smart", "true"), "names no class"),
        (("observe", "Student", "jnae", "smart", "true"), "no row jnae.*did you mean jane"),
        (("observe", "Student", None, "smart", "true"), "names no key"),
        (("observe", "Student", "jane", "smrt", "true"), "no attribute smrt.*did you mean smart"),
        (("observe", "Student", "jane", "year", "2"), "no attribute year.*`set`"),
        (("observe", "Student", "jane", "smart", None), "an empty value is not a state.*`forget`"),
        (("observe", "Student", "jane", "passes", "many"), "many is not a state.*a number"),
        (("do", "Registration", "jane, 1", "grade", "a"), "a is not a state.*C, B, A"),
        (("forget", "Registration", "jane, 1.2", "grade", None), "no row jane, 1.2"),
        (("ask", "Senior", "jane", "smart", None), "Senior has no row jane"),
        (("set", "Senior", "jane", "fee", "1"), "Senior has no row jane"),
        (("set", "Student", "jane", "smart", "true"), "no column smart.*`observe` or `do`"),
        (("set", "Student", "jane", "year", "1.6"), "1.6 does not fit year"),
        (("set", "Student", "jane", "fee", "1.25"), "1.25 does not fit fee"),
        (("set", "Student", "jane", "id", "joan"), "part of the key"),
        (("set", None, None, "pior", "0.5"), "none named pior.*did you mean prior"),
        (("set", None, None, "prior", "high"), "high is not a number"),
        (("set", None, None, "prior", "1.5"), "Student.smart.*1.5"),
        (("add", "Student", "bob", "year", "1"), "already has a row bob"),
        (("add", "Student", "zoe", None, "1"), "1 has no target column"),
        (("add", "Senior", "zoe", "year", "1"), "not a Senior"),
        (("add", "Registration", "jane", "grade", "A"), "jane is not a valid key of Registration"),
        (("add", "Registration", "zoe, 1", "grade", "A"), "points at zoe"),
        (("add", "Registration", "jane, 3", "grade", "Z"), "Z is not a state"),
        (("remove", "Student", "jane", None, None), "points at jane"),
        (("remove", "Registration", "jane, 1", "grade", None), "takes a whole row"),
    ],
)
def test_invalid_line_reports_row_number(line, message, school):
    with pytest.raises(QuestionError, match=f"(?s)row 2.*scenario bad.*{message}") as raised:
        school.whatif(build_scenarios(LINES[0], ("bad", *line), LINES[3]), JANE)
    assert raised.value.fix


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([("set", "Student", "bob", "year", 1), ("set", "Student", "bob", "year", 2)], "already set this to 1"),
        ([("remove", "Student", "1.1", None, None), ("ask", "Student", "1.1", "smart", None)], "removes 1.1"),
        ([("set", "Student", "bob", "year", 1), ("do", "Senior", "bob", "employed", True)], "not a Senior"),
    ],
)
def test_conflicting_lines_raise(lines, message, school):
    with pytest.raises(QuestionError, match=f"2.*{message}"):
        school.whatif(build_scenarios(*(("bad", *line) for line in lines)), JANE)


@pytest.mark.parametrize(
    ("column", "name", "message"),
    [
        ("action", "acton", "did you mean action"),
        ("value", "amount", "no column value"),
        ("scenario", "x", "no column scenario"),
    ],
)
def test_a_misnamed_column_is_an_error(column, name, message, school):
    with pytest.raises(QuestionError, match=message):
        school.whatif(build_scenarios(*LINES).rename(columns={column: name}), JANE)


def test_one_bad_row_is_found_in_a_large_table(school):
    lines = """SELECT range AS scenario, 'Student' AS class, 'jane' AS key, 'smart' AS attribute,
        CASE range WHEN 54320 THEN 'ture' ELSE 'true' END AS value FROM range(60000)"""
    with pytest.raises(QuestionError, match=r"row 54321 .*ture is not a state"):
        school.whatif(lines, JANE)


def test_error_report_is_truncated(school):
    lines = "SELECT range AS scenario, 'Student' AS class, 'jane' AS key, range AS attribute FROM range(60000)"
    with pytest.raises(PrmdbError, match=r"^10 problems"):
        school.whatif(lines, JANE)


def test_a_result_too_large_for_memory_is_refused(school):
    lines = """SELECT range AS scenario, 'forget' AS action, 'Student' AS class, 'bob' AS key, 'smart' AS attribute
        FROM range(200000)"""
    with pytest.raises(RefusedError, match=r"(?s)1,600,000 rows.*`ask`"):
        school.whatif(lines, "Student.smart", memory_limit="400MB")


def test_scenarios_from_sql_file(school, tmp_path):
    text = "-- a top grade\nSELECT 'top' AS scenario, 'Registration' AS class, 'jane, 1' AS key, 'grade' AS attribute"
    (tmp_path / "top.sql").write_text(f"{text}, 'A' AS value")
    result = school.whatif(tmp_path / "top.sql", target="Student[jane].smart")
    assert list(result.probability) == pytest.approx([1 / 3, 2 / 3])


@pytest.mark.parametrize("rows", ["table: game", "rows: [{id: 1, ours: null, ground: null}]"])
def test_all_null_column_accepts_numbers_or_text(rows, tmp_path):
    (tmp_path / "game.csv").write_text("id,ours,ground\n1,,\n")
    won = """{observed: ours - 1 > 0, p: "if(ground = 'home', 0.7, 0.4)"}"""
    (tmp_path / "m.yaml").write_text(f"database: .\nclasses: {{Game: {{{rows}, attributes: {{won: {won}}}}}}}")
    lines = "scenario,action,class,key,attribute,value\na,set,Game,1,ours,2\nb,set,Game,1,ground,home\n"
    (tmp_path / "lines.csv").write_text(lines)
    result = prmdb.open(tmp_path / "m.yaml").whatif(tmp_path / "lines.csv", target="Game[1].won")
    assert list(result.query("state == 'true'").probability) == pytest.approx([1, 0.7])


@pytest.mark.parametrize(
    ("lines", "expected_column"),
    [
        ([("add", "Day", 2, "cloud", 0.5)], "Day.Name,"),
        ([("add", "Day", 2, "cloud", 0.5), ("add", "Day", 2, "name", "Tue")], None),
        ([("add", "Day", 2, "cloud", 0.5), ("set", "Day", 1, "name", "Sun")], "Day.Name,"),
        ([("set", "Day", 1, "name", None)], "Day.Name,"),
        ([("remove", "Day", 1, None, None)], None),
    ],
)
def test_not_null_violation_is_noted(lines, expected_column, connection, tmp_path):
    columns = "id INT PRIMARY KEY, Name TEXT NOT NULL, cloud DOUBLE NOT NULL, rain BOOL NOT NULL"
    connection.execute(f"CREATE TABLE day ({columns}); INSERT INTO day VALUES (1, 'Mon', 0.2, true)")
    (tmp_path / "m.yaml").write_text("classes: {Day: {table: day, attributes: {rain: {p: cloud}}}}")
    result = prmdb.open(tmp_path / "m.yaml", db=connection).whatif(
        build_scenarios(*(("s", *line) for line in lines)), "Day.rain"
    )
    assert [f"NULL in {expected_column} which" in note for note in result.attrs["notes"]] == (
        [True] if expected_column else []
    )
