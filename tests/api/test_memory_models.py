"""Models that need no file: `from_yaml`, `fit`, and `save`."""

from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import prmdb

TEXT = """
    classes:
      Visit:
        table: visit
        attributes:
          came: {parents: [clinic]}  # by clinic
"""
VISITS = pd.DataFrame({"id": range(9), "clinic": [1, 2] * 4 + [1], "came": [True, False] * 4 + [None]})


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict_true(model):
    return model.predict("Visit.came")["came_true"].tolist()


def test_fit_equals_learn_and_writes_nothing():
    model = prmdb.from_yaml(TEXT, db={"visit": VISITS})
    fitted = model.fit()
    assert predict_true(fitted)[0] > 0.8
    assert (list(Path().iterdir()), model.estimates) == ([], None)
    with pytest.raises(prmdb.ModelError, match=r"from_yaml:6.*not been learned"):
        predict_true(model)
    pd.testing.assert_frame_equal(fitted.estimates, model.learn("learned.yaml"))
    fitted.save("saved.yaml")
    assert Path("saved.yaml").read_text() == Path("learned.yaml").read_text()


def test_tables_beyond_the_inline_budget_go_to_the_table_file(monkeypatch):
    text = f"{TEXT}          paid: {{parents: [clinic]}}\n          left: {{regression: [clinic::VARCHAR]}}\n"
    model = prmdb.from_yaml(text, db={"visit": VISITS.assign(paid=VISITS.came, left=VISITS.came)})
    monkeypatch.setattr("prmdb.model.fitted_tables.MAX_INLINE_BYTES", 140)
    model.learn("fitted.yaml")
    assert len(Path("fitted.tables.jsonl").read_text().splitlines()) == 2
    frame = prmdb.open("fitted.yaml", db={"visit": VISITS.assign(paid=None, left=None)}).query("Visit[8].paid")
    assert frame.probability[1] > 0.8


def test_saved_model_finds_its_source_and_large_tables(monkeypatch):
    monkeypatch.setattr("prmdb.model.fitted_tables.MAX_INLINE_ROWS", 1)
    VISITS.to_csv("visit.csv", index=False)
    fitted = prmdb.from_yaml(f"    database: visit.csv{TEXT}").fit()
    Path("models").mkdir()
    fitted.fit().save("models/first.yaml")
    prmdb.open("models/first.yaml").save("second.yaml")
    Path("models/first.tables.jsonl").unlink()
    assert predict_true(prmdb.open("second.yaml")) == approx(predict_true(fitted))


def test_table_file_of_input_model_is_never_replaced(monkeypatch):
    monkeypatch.setattr("prmdb.model.fitted_tables.MAX_INLINE_ROWS", 1)
    prmdb.from_yaml(TEXT, db={"visit": VISITS}).learn("fitted.yaml")
    Path("best.yaml").write_text(Path("fitted.yaml").read_text())
    expected_bytes = Path("fitted.tables.jsonl").read_bytes()
    model = prmdb.open("best.yaml", db={"visit": VISITS[:5]})
    for write_model in (model.learn, model.save):
        with pytest.raises(prmdb.QuestionError, match="overwrite an input"):
            write_model("fitted.yaml", overwrite=True)
    assert Path("fitted.tables.jsonl").read_bytes() == expected_bytes


def test_model_fitted_in_memory_is_iconized_with_its_large_tables(monkeypatch):
    monkeypatch.setattr("prmdb.model.fitted_tables.MAX_INLINE_ROWS", 1)
    text = TEXT + "          ill: {p: 0.2, private: true}\n          rests: {p: CASE WHEN ill THEN 0.9 ELSE 0.1 END}"
    fitted = prmdb.from_yaml(text, db={"visit": VISITS}).fit()
    fitted.iconize("Visit", out="icon.yaml")
    assert predict_true(prmdb.open("icon.yaml", db={"visit": VISITS})) == approx(predict_true(fitted))


def test_row_with_columns_file_and_checksum_is_saved_as_data():
    text = "classes: {Upload: {rows: [{file: a, checksum: b}], key: file, attributes: {intact: {p: 0.5}}}}\n"
    prmdb.from_yaml(text).save("saved.yaml")
    assert Path("saved.yaml").read_text().startswith(text)


def test_save_keeps_foreign_file_and_source():
    VISITS.to_csv("visit.csv", index=False)
    model = prmdb.from_yaml(TEXT, db="visit.csv")
    Path("mine.yaml").write_text("mine")
    for path, overwrite in (("mine.yaml", False), ("visit.csv", True)):
        with pytest.raises(prmdb.PrmdbError):
            model.save(path, overwrite=overwrite)
    assert Path("mine.yaml").read_text() == "mine"
    model.save("mine.yaml", overwrite=True)
    assert predict_true(prmdb.open("mine.yaml").fit())[0] > 0.8


def test_fitted_model_publishes_and_reports_its_status():
    fitted = prmdb.from_yaml(TEXT, db={"visit": VISITS}).fit()
    fitted.infer(out="results.duckdb")
    assert len(fitted.status(out="results.duckdb"))
    assert fitted.report("visits.html")["items"].sum() > 0


@pytest.mark.parametrize("out", [None, "results/"])
def test_model_from_different_text_does_not_overwrite_results(out):
    text = "classes: {Coin: {rows: [{id: 1}], attributes: {%s: {p: 0.5}}}}"
    for _ in range(2):
        prmdb.from_yaml(text % "heads").infer(out=out)
    with pytest.raises(prmdb.PrmdbError, match="another model"):
        prmdb.from_yaml(text % "bent").infer(out=out)
    assert prmdb.from_yaml(text % "heads").status(out=out).status[0] == "current"


def test_only_fit_of_same_model_overwrites_results():
    def publish_fit(directory, visits):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "model.yaml").write_text(TEXT)
        prmdb.open(f"{directory}/model.yaml", db={"visit": visits}).fit().infer(out="results.duckdb")

    publish_fit("first", VISITS)
    publish_fit("first", VISITS[2:])
    with pytest.raises(prmdb.PrmdbError, match="another model"):
        publish_fit("second", VISITS)


@pytest.mark.parametrize(("text", "error_type"), [(Path("m.yaml"), prmdb.QuestionError), ("m.yaml", prmdb.ModelError)])
def test_path_is_not_a_model_text(text, error_type):
    with pytest.raises(error_type):
        prmdb.from_yaml(text)
