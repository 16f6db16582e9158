import gc
import inspect
import pickle

import duckdb
import numpy as np
import pandas as pd
import pytest

import prmdb
from prmdb_cli.app import COMMANDS

# P(rain | wet) = 0.2 * 0.9 / (0.2 * 0.9 + 0.8 * 0.1) = 9/13
LAWNS = """
classes:
  Lawn:
    table: lawn
    attributes:
      rain: {p: 0.2}
      wet: {p: CASE WHEN rain THEN 0.9 ELSE 0.1 END}
"""


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "lawns.yaml"
    path.write_text(LAWNS)
    return path


@pytest.fixture
def model(model_path):
    return prmdb.open(str(model_path), db={"lawn": pd.DataFrame({"id": [1, 2], "size": [10, 20], "wet": [True, None]})})


def get_true_probabilities(frame):
    return frame[frame.state == "true"].set_index("variable").probability.to_dict()


def test_all_exported_names_are_defined():
    errors = [getattr(prmdb, name) for name in prmdb.__all__ if "Error" in name]
    assert all(issubclass(error, prmdb.PrmdbError) for error in errors)
    assert set(prmdb.__all__) <= set(dir(prmdb))
    assert not hasattr(prmdb, "close")


def test_query_returns_dataframe(model):
    frame = model.query("Lawn.rain")
    assert list(frame.columns) == ["variable", "state", "probability", "error", "method"]
    assert get_true_probabilities(frame) == pytest.approx({"Lawn[1].rain": 9 / 13, "Lawn[2].rain": 0.2})
    assert set(frame.method) == {"exact"}
    assert isinstance(frame.attrs["notes"], list)


@pytest.mark.parametrize("given", ["Lawn[2].wet", ["Lawn[2].wet"], pd.Series(["Lawn[2].wet"])])
def test_given_accepts_string_list_or_series(model, given):
    assert get_true_probabilities(model.query(["Lawn[2].rain"], given=given)) == pytest.approx({"Lawn[2].rain": 9 / 13})


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"do": "Lawn[1].wet = true", "where": "size = 10"}, {"Lawn[1].rain": 0.2}),
        ({"forget": "Lawn[1].wet", "where": "size = 10"}, {"Lawn[1].rain": 0.2}),
        ({"likelihood": "Lawn[2].rain = true: 16, false: 1", "top": 1}, {"Lawn[2].rain": 0.8}),
        ({"given": None, "tolerance": None, "top": 1}, {"Lawn[1].rain": 9 / 13}),
        ({"tolerance": np.float32(0.1), "threads": np.int64(1), "top": 1}, {"Lawn[1].rain": 9 / 13}),
        ({"executor": "numpy", "threads": 1, "memory_limit": "1GB", "top": 1}, {"Lawn[1].rain": 9 / 13}),
    ],
)
def test_query_applies_keywords(model, keywords, expected):
    assert get_true_probabilities(model.query("Lawn.rain", **keywords)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tolerence": 0.1}, "did you mean tolerance"),
        ({"given": {"Lawn[1].wet": True}}, "not a text"),
        ({"given": [True]}, "not a text"),
        ({"method": "guess"}, "guess"),
        ({"tolerance": -1}, "tolerance"),
        ({"where": 3}, "where: 3 is not a text"),
        ({"out": 3}, "out: .* not a path"),
        ({"progress": True}, "progress: expected a function"),
    ],
)
def test_invalid_keyword_error_names_keyword(model, keywords, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        model.query("Lawn.rain", **keywords)


def test_check_accepts_only_limit_keywords(model):
    assert model.check(threads=1)[["class", "rows"]].to_numpy().tolist() == [["Lawn", 2]]
    with pytest.raises(prmdb.QuestionError, match="given"):
        model.check(given="Lawn[1].wet")


def test_explain_returns_plan_as_string(model):
    assert "Plan: exact" in model.explain("Lawn[1].rain", plan=True)


def test_infer_and_status_on_caller_connection(model_path):
    connection = duckdb.connect()
    connection.sql("CREATE TABLE lawn (id INT PRIMARY KEY, wet BOOL); INSERT INTO lawn VALUES (1, true)")
    model = prmdb.open(model_path, db=connection)
    assert "odds.marginals" in set(model.infer(schema="odds")["view"])
    assert connection.sql("SELECT rain_true FROM odds.lawn").fetchall()[0] == pytest.approx((9 / 13,))
    assert len(model.status(schema="odds")) == 1
    connection.sql("UPDATE lawn SET wet = NULL")
    with pytest.raises(prmdb.StaleError):
        model.status(schema="odds")
    model.infer(schema="odds", live=True)
    connection.sql("UPDATE lawn SET wet = false")
    assert connection.sql("SELECT rain_true FROM odds.lawn").fetchall()[0] == pytest.approx((1 / 37,))


def test_out_accepts_string_path(model, tmp_path):
    out = str(tmp_path / "results.duckdb")
    model.infer(out=out)
    assert model.status(out=out).status.tolist() == ["current"]


@pytest.mark.parametrize("name", COMMANDS)
def test_commands_have_typed_and_documented_functions(name):
    function = getattr(prmdb.OpenModel, name, None) or getattr(prmdb, {"import": "import_model"}.get(name, name))
    assert function.__doc__
    assert function.__annotations__.keys() == {*inspect.signature(function).parameters, "return"} - {"self"}


def test_non_path_argument_raises_question_error(model):
    for function in (prmdb.open, model.learn, model.sample, model.report, model.export):
        with pytest.raises(prmdb.QuestionError, match="not a path"):
            function(None)


def test_paths_expand_home_directory(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model.export("~/lawns.bif")
    assert prmdb.import_model("~/lawns.bif", "~/net").check().rows.tolist() == [1]
    assert prmdb.open("~/net/model.yaml").check().rows.tolist() == [1]


def test_report_accepts_series_of_queries(model, tmp_path):
    result = model.report(tmp_path / "lawns.html", query=pd.Series(["Lawn[1].rain", "Lawn[2].rain"]))
    assert result["items"].tolist() == [1, 2]


def test_demo_returns_open_model(tmp_path):
    assert prmdb.demo("university", tmp_path, size=5).query("Student.at_risk").variable.nunique() == 5
    with pytest.raises(prmdb.QuestionError, match="did you mean university"):
        prmdb.demo("universty")


def test_errors_are_picklable():
    error = prmdb.SeveralErrors([prmdb.ModelError("here", "wrong", "mend it"), prmdb.DataError("there", "missing")])
    assert list(map(str, pickle.loads(pickle.dumps(error)).errors)) == list(map(str, error.errors))


def test_failed_query_restores_gc_threshold(tmp_path):
    (tmp_path / "m.yaml").write_text("classes: {T: {rows: [{id: 1}], attributes: {x: {p: 0.5}}}}")
    before, model = gc.get_threshold(), prmdb.open(tmp_path / "m.yaml")
    with pytest.raises(prmdb.QuestionError):
        model.query("T.y")
    assert gc.get_threshold() == before
