"""Batched reading and writing keep the order of the factors, and report the first invalid token."""

import pytest

import prmdb

MODEL = """
classes:
  Coin:
    sql: SELECT range AS id FROM range(1, 6)
    attributes:
      bent: {p: 0.25}
      heads: {p: "CASE WHEN bent THEN id / 8 ELSE 0.5 END", observed: "CASE WHEN id = 2 THEN true END"}
"""


def test_uai_export_lists_factors_by_variable_across_chunks(open_model, tmp_path, monkeypatch):
    monkeypatch.setattr("prmdb.exchange.network._CELLS_PER_CHUNK", 7)
    monkeypatch.setattr("prmdb.exchange.network._LINES_PER_CHUNK", 3)
    open_model(MODEL).export(tmp_path / "coins.uai")
    tokens = (tmp_path / "coins.uai").read_text().split()
    expected = [10, *[2] * 10, 10]
    expected += [number for index in range(5) for number in (1, index)]
    expected += [number for index in range(5) for number in (2, index, 5 + index)]
    expected += [2, 0.75, 0.25] * 5
    expected += [number for key in range(1, 6) for number in (4, 0.5, 0.5, 1 - key / 8, key / 8)]
    assert list(map(float, tokens[1:])) == pytest.approx(expected)
    assert (tmp_path / "coins.uai.evid").read_text() == "1 6 1\n"
    assert (tmp_path / "coins.uai.names").read_text().splitlines()[9] == '["Coin.5.heads", ["false", "true"]]'


@pytest.mark.parametrize(
    ("scopes", "message"),
    [
        ("1 0\n2 1 1\n1 7", r"bad.uai:4.*names a variable twice"),
        ("1 0\n1 7\n2 1 1", r"bad.uai:4.*a variable's number cannot be 7"),
        ("1 0\n1 1\n1.5 0", r"bad.uai:5.*not a whole number"),
        ("1 0\n1 1\n2 0", r"bad.uai:5.*the file ends"),
        ("1 0\n1 1\n2 0 1\n2 1 1\n2 0 0\n4 0 0 0 0", r"bad.uai:7.*every entry of this factor is 0"),
    ],
)
def test_uai_import_reports_first_invalid_factor(tmp_path, scopes, message):
    (tmp_path / "bad.uai").write_text(f"MARKOV\n2 2 2 3\n{scopes}\n")
    with pytest.raises(prmdb.ModelError, match=message):
        prmdb.import_model(tmp_path / "bad.uai", tmp_path / "imported", as_rows=True)
