import numpy as np
import pytest

from prmdb.output.result import Result
from prmdb_cli.output import MAX_PRINTED_ROWS, Output
from prmdb_cli.table import format_table


def make_posterior(probabilities, error=0.0, method="exact", variable="x"):
    count = len(probabilities)
    return {
        "variable": [variable] * count,
        "state": [f"s{index}" for index in range(count)],
        "probability": probabilities,
        "error": [error] * count,
        "method": [method] * count,
    }


def test_exact_posterior_has_bars_and_no_errors():
    assert format_table(make_posterior([0.25, 0.75])).splitlines() == [
        "variable  state  probability                   method",
        "────────  ─────  ───────────                   ──────",
        "x         s0          0.2500  █████            exact",
        "          s1          0.7500  ███████████████",
    ]


def test_sampled_posterior_shows_its_errors():
    text = format_table(make_posterior([0.25, 0.75], error=0.0042, method="sampled"))
    assert text.count("± 0.0042") == 2
    assert "sampled" in text


@pytest.mark.parametrize(
    ("probability", "expected"),
    [(0.0, "0"), (1.0, "1"), (3.2e-7, "3.2e-07"), (1e-300, "1.0e-300"), (1 - 1e-9, ">0.9999")],
)
def test_probabilities_are_not_rounded_to_zero_or_one(probability, expected):
    assert format_table(make_posterior([probability])).splitlines()[2].split()[2] == expected


def test_prediction_prints_keys_without_separators_and_no_zero_errors():
    lines = format_table({"id": [1536], "error": [0.0], "method": ["exact"]}).split("\n")
    assert [lines[0].split(), lines[2].split()] == [["id", "method"], ["1536", "exact"]]


def test_markup_is_literal_and_control_characters_are_escaped():
    text = format_table(make_posterior([1.0], variable="Student[bold]\x1b[2J\x9b\n[/]"))
    assert r"Student[bold]\x1b[2J\x9b\n[/]" in text


def test_wide_characters_keep_columns_aligned():
    lines = format_table({"class": ["学生", "abcd"], "rows": [1200, None]}).splitlines()
    assert lines[2:] == ["学生   1,200", "abcd"]


def test_empty_result_prints_only_header():
    assert len(format_table(make_posterior([])).splitlines()) == 2


def test_long_result_is_truncated_at_variable_boundary(capsys):
    names = np.arange(1000).repeat(3).astype(str)
    Output().write(Result({"variable": names, "probability": np.full(3000, 1 / 3)}, ("a remark",)))
    out, err = capsys.readouterr()
    assert len(out.splitlines()) - 2 == MAX_PRINTED_ROWS // 3 * 3
    assert "of 3,000 rows" in err
    assert "--format csv" in err
    assert "a remark" in err
