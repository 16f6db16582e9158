"""A CSV column of ambiguous type raises an error only in models and queries that read it."""

import pytest

import prmdb

VISITS = "id;day;fee;age;late\n1;03/04/2021;1.234;30;true\n2;05/06/2021;2.500;about 40;\n3;07/08/2021;1.234;50;false\n"
DAY_ERROR = r"visit.csv:2: day is 03/04/2021, which may mean 2021-04-03 or 2021-03-04"
FEE_ERROR = r"visit.csv:2: fee is 1.234, which may mean 1.234 or 1234"


@pytest.fixture
def open_model(tmp_path):
    def write_and_open(rows="table: visit", attribute="late: {p: 0.25}", preceding_class=""):
        (tmp_path / "visit.csv").write_text(VISITS)
        text = f"classes:\n  {preceding_class}\n  Visit:\n    {rows}\n    attributes:\n      {attribute}\n"
        (tmp_path / "model.yaml").write_text(text)
        return prmdb.open(tmp_path / "model.yaml", db=tmp_path / "visit.csv")

    return write_and_open


def test_unused_ambiguous_column_is_ignored(open_model):
    assert open_model().query("Visit[2].late").probability.tolist() == pytest.approx([0.75, 0.25])
    assert open_model().simulate("SELECT count(*) AS n FROM visit", worlds=64).n.tolist() == [3]


@pytest.mark.parametrize(
    ("model_options", "message"),
    [
        ({"attribute": "late: {p: fee / 5000}"}, FEE_ERROR),
        ({"attribute": "late: {p: 0.5, observed: day > '04'}"}, DAY_ERROR),
        ({"attribute": "fee: {states: [1.234, 2.5], p: {weights: 1}}"}, FEE_ERROR),
        ({"rows": "table: visit\n    key: day"}, DAY_ERROR),
        ({"rows": "sql: SELECT id, late FROM visit ORDER BY day LIMIT 2"}, DAY_ERROR),
        ({"rows": "sql: SELECT * FROM visit", "attribute": "late: {p: length(day) / 20}"}, DAY_ERROR),
        (
            {"preceding_class": "Raw: {sql: SELECT * FROM visit}", "rows": "sql: SELECT max(day) AS id FROM Raw"},
            DAY_ERROR,
        ),
    ],
)
def test_model_reading_ambiguous_column_is_refused(open_model, model_options, message):
    with pytest.raises(prmdb.PrmdbError, match=message):
        open_model(**model_options).check()


def test_query_reading_ambiguous_column_is_refused(open_model, tmp_path):
    with pytest.raises(prmdb.DataError, match=DAY_ERROR):
        open_model().query("Visit.late", where="day > '04'")
    with pytest.raises(prmdb.DataError, match=FEE_ERROR):
        open_model().simulate("SELECT max(fee) FROM visit")
    (tmp_path / "plans.csv").write_text("scenario;action;class;key;attribute;value\na;set;Visit;1;age;1.234\n")
    with pytest.raises(prmdb.DataError, match=r"plans\.csv:2: value is 1\.234"):
        open_model().whatif(tmp_path / "plans.csv", "Visit.late")


def test_strptime_resolves_ambiguous_date(open_model):
    preceding_class = "Raw:\n    sql: SELECT id, strptime(day, '%d/%m/%Y') AS day, late FROM visit"
    dated = open_model("sql: SELECT id, day, late FROM Raw", "late: {p: month(day) / 10}", preceding_class)
    assert dated.query("Visit[2].late").probability.tolist() == pytest.approx([0.4, 0.6])
    assert dated.simulate("SELECT month(max(day)) AS m FROM Visit", worlds=64).m.tolist() == [8]


@pytest.mark.parametrize("probability_sql", ["age / 100", "(age > 35)::INT", "(age = 30)::INT"])
def test_type_error_reports_non_numeric_cell(open_model, probability_sql):
    with pytest.raises(prmdb.PrmdbError, match="age is text, because row 2 of visit has 'about 40'"):
        open_model(attribute=f"late:\n        p: {probability_sql}").query("Visit.late")
