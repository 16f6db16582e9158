"""The file that `learn` writes."""

import datetime
from pathlib import Path

import pandas as pd
import pytest

import prmdb
from prmdb_cli.main import run

ORIGINAL_MODEL = """\
# Coins.
parameters:
  bias:   0.1   # a guess
classes:

  Coin:  # four of them
    rows: [{a: true, b: true, c: true}, {a: true, b: true}, {a: true, b: false}, {a: false, b: true, c: false}]
    attributes:
      a:
        parents: []   # none
        # after
      b:
        p:
          # inside
          - a: 0.5
          - else: 0.1   # last

        # between
        parents: [a]
      c: {p: bias}
"""
EXPECTED_MODEL = """\
# Coins.
parameters:
  bias:   BIAS   # a guess
classes:

  Coin:  # four of them
    rows: [{a: true, b: true, c: true}, {a: true, b: true}, {a: true, b: false}, {a: false, b: true, c: false}]
    attributes:
      a:
        parents: []   # none
        p: 0.7
        # after
      b:
        # inside
        p:
          - NOT a: 0.75
          - a: 0.625
          - else: 0.7   # last

        # between
        parents: [a]
      c: {p: bias}
"""
ONE_TABLE = "classes: {T: {table: t, attributes: {x: {parents: []}}}}"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_comments_and_layout_are_kept(newline):
    Path("model.yaml").write_bytes(ORIGINAL_MODEL.replace("\n", newline).encode())
    bias = prmdb.open("model.yaml").learn("fitted.yaml").value[0]
    expected = EXPECTED_MODEL.replace("BIAS", f"{bias:.8g}").replace("\n", newline)
    text, checksum_footer = Path("fitted.yaml").read_bytes().decode().split("# prmdb learn may replace")
    assert (text, checksum_footer[-len(newline) :]) == (expected, newline)


@pytest.mark.parametrize("layout", ["y: {{parents: [{}]}}", "y:\n        parents: [{}]"])
@pytest.mark.parametrize(
    ("parent", "values"),
    [
        ("v", ["it's: #1", 'a "b", {c}\n\U0001f600\x85', None]),
        ("v", ["x" * 1500, "true", "1"]),
        ("v / 3", [1, -2, 10**12]),
        ("v", [datetime.date(2024, 1, 2), datetime.date(2024, 1, 3), None]),
        ("v > 1 OR v < 0", [1, 2, None]),
    ],
)
def test_parent_values_round_trip_through_fitted_file(learn_model, layout, parent, values):
    table = {"v": [*values, *values[1:], values[2]], "y": True}
    learn_model(f"classes:\n  T:\n    table: t\n    attributes:\n      {layout.format(parent)}\n", t=table)
    result = prmdb.open("fitted.yaml", db={"t": pd.DataFrame(table)}).query("T.y", forget="T.y")
    assert list(result.probability[1:6:2]) == pytest.approx([1.5 / 2, 2.5 / 3, 3.5 / 4], abs=1e-6)


def test_override_and_aggregate_parent_get_separate_cpts(learn_model):
    result = learn_model(
        """
        classes:
          Room:
            rows: [{id: 1, ok: true}, {id: 2, ok: false}, {id: 3, ok: true, big: true}]
            attributes:
              ok: {parents: [count_if(lamps.lit)]}
          Hall:
            extends: Room
            where: big
            attributes:
              ok: {parents: []}
          Lamp:
            rows: [{at: 1, lit: true}, {at: 1, lit: true}, {at: 2, lit: false}, {at: 3, lit: false}]
            references: {room: {to: Room, via: at, inverse: lamps}}
            attributes:
              lit: {p: 0.5}
        """
    )
    assert dict(result.value) == pytest.approx(
        {
            "P(Room.ok = true | (count_if(lamps.lit)) = 0)": 0.25,
            "P(Room.ok = true | (count_if(lamps.lit)) = 2)": 0.75,
            "P(Hall.ok = true)": 0.75,
        }
    )


@pytest.mark.parametrize(("header", "flags"), [("database: data\n", []), ("", ["--db", "models/data"])])
def test_database_path_is_relative_to_fitted_file(header, flags):
    for directory in ("models/data", "far/away"):
        Path(directory).mkdir(parents=True)
    Path("models/data/t.csv").write_text("id,x\n1,true\n2,\n")
    Path("models/m.yaml").write_text(header + ONE_TABLE)
    assert run(["learn", "models/m.yaml", "--out", "far/away/f.yaml", *flags]) == 0
    assert prmdb.open("far/away/f.yaml").query("T[2].x").probability[1] == pytest.approx(0.75)


def test_learn_overwrites_only_previous_fit(open_model):
    loaded_model = open_model(ONE_TABLE, t={"x": [True]})
    Path("mine.yaml").write_text(ONE_TABLE)
    for name, message in {
        "mine.yaml": "cannot verify",
        "model.yaml": "the model",
        "no/f.yaml": "no such directory",
    }.items():
        with pytest.raises(prmdb.QuestionError, match=message):
            loaded_model.learn(name)
    assert Path("mine.yaml").read_text() == Path("model.yaml").read_text() == ONE_TABLE
    assert loaded_model.learn("fitted.yaml").equals(loaded_model.learn("fitted.yaml"))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("{x: {p: 0.5}}", "nothing to learn"),
        ("{x: &same {parents: []}, y: *same}", "alias"),
        ("{x: {parents: [xx]}}", "did you mean x"),
    ],
)
def test_unlearnable_model_is_rejected(learn_model, attributes, message):
    with pytest.raises(prmdb.PrmdbError, match=message):
        learn_model(f"classes: {{T: {{rows: [{{x: true}}], attributes: {attributes}}}}}")
    assert not Path("fitted.yaml").exists()
