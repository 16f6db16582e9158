"""A command replaces its own unedited output, but no file that was written or edited by anything else."""

from pathlib import Path

import pandas as pd
import pytest

import prmdb as library

MODEL = "parameters: {a: 0.5}\nclasses: {T: {rows: [{x: true}, {x: false}, {x: null}], attributes: {x: {p: a}}}}\n"
BIF = "variable a { type discrete [ 2 ] { y, n }; }\nprobability ( a ) { table 0.2, 0.8; }\n"
OUTPUT_PATH = Path("out/model.yaml")
MODEL_COMMANDS = {
    "init": ["init", "--db", "data", "--out", OUTPUT_PATH],
    "learn": ["learn", "m.yaml", "--out", OUTPUT_PATH],
    "iconize": ["iconize", "m.yaml", "T", "--out", OUTPUT_PATH],
    "import": ["import", "a.bif", "--out", OUTPUT_PATH.parent],
}
SELECT = "SELECT x AS name FROM t"


@pytest.fixture(autouse=True)
def inputs(lawns):
    Path("m.yaml").write_text(MODEL)
    Path("a.bif").write_text(BIF)
    OUTPUT_PATH.parent.mkdir()


@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_model_is_replaced_only_by_same_command_while_unedited(prmdb, command):
    assert [prmdb(*MODEL_COMMANDS[command]).code for _ in range(2)] == [0, 0]
    written = OUTPUT_PATH.read_text()
    assert [name for name, arguments in MODEL_COMMANDS.items() if prmdb(*arguments).code == 0] == [command]
    for edited in (f"# mine\n{written}", f"{written}# mine\n", written.replace("classes:", "classes: ")):
        OUTPUT_PATH.write_text(edited)
        assert "unedited" in prmdb(*MODEL_COMMANDS[command]).err
        assert OUTPUT_PATH.read_text() == edited


@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_overwrite_replaces_edited_model_and_preserves_file_mode(prmdb, command):
    assert prmdb(*MODEL_COMMANDS[command]).code == 0
    written = OUTPUT_PATH.read_text()
    OUTPUT_PATH.write_text("mine")
    OUTPUT_PATH.chmod(0o640)
    assert "--overwrite" in prmdb(*MODEL_COMMANDS[command]).err
    assert prmdb(*MODEL_COMMANDS[command], "--overwrite").code == 0
    assert (OUTPUT_PATH.read_text(), OUTPUT_PATH.stat().st_mode & 0o777) == (written, 0o640)


def test_overwrite_applies_to_predictions(prmdb):
    arguments = ["backtest", "m.yaml", "--target", "T.x", "--predictions", "p.csv"]
    Path("p.csv").write_text("mine")
    assert "--overwrite" in prmdb(*arguments).err
    assert prmdb(*arguments, "--overwrite").code == 0
    assert Path("p.csv").read_text().startswith("fold,")


def test_import_overwrite_preserves_unrelated_database(prmdb):
    (database := OUTPUT_PATH.with_name("tables.duckdb")).write_text("mine")
    assert prmdb(*MODEL_COMMANDS["import"], "--overwrite").code == 0
    assert prmdb(*MODEL_COMMANDS["import"]).code == 1
    assert database.read_text() == "mine"


def test_edit_during_learn_is_preserved():
    model = library.open("m.yaml")
    model.learn(OUTPUT_PATH)
    with pytest.raises(library.QuestionError, match="unedited"):
        model.learn(OUTPUT_PATH, progress=lambda stage, fraction: OUTPUT_PATH.write_text("mine"))
    assert OUTPUT_PATH.read_text() == "mine"


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
@pytest.mark.parametrize(
    "user_columns",
    [
        {"name": ["a", "b"], "probability": [0.7, 0.3], "error": [0.02, 0.01]},
        {"name": ["a", "b"], "probability": [0.3, 0.7], "error": [1 / 30, 1 / 70]},
        {"name": ["a"], "probability": [0.5**0.5], "error": [1 / 30]},
        {"name": ["a"], "probability": ["high"], "error": [None]},
        {"variable": ["a"], "state": ["b"], "method": ["survey"]},
        {"note": ["mine"], "variable": ["a"], "state": ["b"], "probability": [1], "error": [0], "method": ["exact"]},
    ],
)
def test_user_file_resembling_result_is_not_overwritten(prmdb, suffix, user_columns):
    out, frame = Path(f"odds.{suffix}"), pd.DataFrame(user_columns)
    getattr(frame, f"to_{suffix}")(out, **({"orient": "records"} if suffix == "json" else {"index": False}))
    written = out.read_bytes()
    assert "--overwrite" in prmdb("simulate", "m.yaml", SELECT, "--out", out).err
    assert out.read_bytes() == written
