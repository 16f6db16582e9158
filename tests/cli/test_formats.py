import csv
import io
import json

import duckdb
import numpy as np
import pytest

from prmdb.errors import QuestionError
from prmdb.output import formats
from prmdb.output.files import OutputTarget
from prmdb.output.result import Result
from prmdb_cli.output import Output

RESULT = Result(
    {
        "state": ['a, "b"\nc', "é\rx", None],
        "probability": np.array([1 / 3, 5e-324, np.nan]),
        "rows": [np.int64(7), None, 2**60],
    },
    notes=("a remark",),
)


def read_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_stdout_contains_only_full_precision_json(capsys):
    Output("json").write(RESULT)
    out, err = capsys.readouterr()
    assert json.loads(out) == [
        {"state": 'a, "b"\nc', "probability": 1 / 3, "rows": 7},
        {"state": "é\rx", "probability": 5e-324, "rows": None},
        {"state": None, "probability": None, "rows": 2**60},
    ]
    assert err == "a remark\n"


def test_stdout_contains_only_full_precision_csv(capsys):
    Output("csv").write(RESULT)
    assert read_csv(capsys.readouterr().out) == [
        ["state", "probability", "rows"],
        ['a, "b"\nc', repr(1 / 3), "7"],
        ["é\rx", "5e-324", ""],
        ["", "", str(2**60)],
    ]


@pytest.mark.parametrize("row_count", [0, 4, 5])
def test_batches_concatenate_to_valid_output(monkeypatch, row_count):
    monkeypatch.setattr(formats, "_BATCH_ROWS", 2)
    result = Result({"n": np.arange(row_count)})
    assert json.loads("".join(formats.format_json(result))) == [{"n": n} for n in range(row_count)]
    assert "".join(formats.format_csv(result)).split() == ["n", *map(str, range(row_count))]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=1", " =1", "-1\n=2", "-Team[a].attack"])
def test_csv_escapes_spreadsheet_formulas(text):
    assert read_csv("".join(formats.format_csv(Result({text: [text]})))) == [[f"'{text}"]] * 2


@pytest.mark.parametrize("text", ["-1", "+2", "-0.25", "-1e-07", "-", "A-", "(-1, 2)"])
def test_csv_does_not_escape_numbers_or_plain_text(text):
    assert read_csv("".join(formats.format_csv(Result({"state": [text]}))))[1] == [text]


def test_csv_on_tty_escapes_control_characters(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    Output("csv").write(Result({"state": ["\x1b[2J"]}))
    assert capsys.readouterr().out == "state\n\\x1b[2J\n"


def test_parquet_keeps_values_and_nulls(tmp_path):
    path = tmp_path / "it's.parquet"
    OutputTarget(path, "parquet").save_result(Result({"state": ["=1", None], "probability": np.array([1 / 3, np.nan])}))
    assert duckdb.connect().read_parquet(str(path)).fetchall() == [("=1", 1 / 3), (None, None)]


@pytest.mark.parametrize(
    ("error_type", "expected_type"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, QuestionError)]
)
def test_failed_write_preserves_existing_file(tmp_path, monkeypatch, error_type, expected_type):
    def raise_error(result):
        raise error_type

    path = tmp_path / "result.csv"
    path.write_text("before")
    monkeypatch.setattr(formats, "iter_batches", raise_error)
    with pytest.raises(expected_type):
        OutputTarget(path, "csv").save_result(RESULT)
    assert path.read_text() == "before"
    assert list(tmp_path.iterdir()) == [path]
