"""Lines about generic parts and uncertain references give the results of `given` and `do`."""

import pandas as pd
import pytest
from pytest import approx

import prmdb

MODEL = """
classes:
  Motor:
    attributes:
      worn: {p: 0.2}
      spins: {p: [{worn: 0.3}, {else: 0.95}]}
  Drive:
    references: {motor: {to: Motor}}
    attributes:
      ok: {p: [{motor.spins: 0.9}, {else: 0.1}]}
  Room:
    rows: [{id: 1}]
    references: {server: {to: Computer, fill: {among: computers, weight: CASE WHEN candidate.boots THEN 4 ELSE 1 END}}}
    attributes:
      online: {p: [{server.boots: 0.99}, {else: 0.05}]}
  Computer:
    rows: [{id: a, room_id: 1}, {id: b, room_id: 1}]
    references: {hd: {to: Drive}, room: {to: Room, via: room_id, inverse: computers}}
    attributes:
      boots: {p: [{hd.ok: 0.97}, {else: 0.2}]}
"""
TARGETS = ["Computer[a].hd.motor.worn", "Computer.boots", "Room[1].online", "spare.ok"]
COLUMNS = ["scenario", "action", "class", "key", "where", "attribute", "value"]
LINES_AND_KEYWORDS = [
    (("observe", "Computer", "a", None, "hd.ok", "false"), {"given": ["NOT Computer[a].hd.ok"]}),
    (("observe", "Computer", None, "true", "hd.motor.spins", "false"), {"given": ["NOT Computer.hd.motor.spins"]}),
    (("observe", "Room", "1", None, "server.hd.ok", "false"), {"given": ["NOT Room[1].server.hd.ok"]}),
    (("do", "Computer", "a", None, "hd.motor.spins", "false"), {"do": ["Computer[a].hd.motor.spins = false"]}),
    (("do", "Computer", "b", None, "room.online", "false"), {"do": ["Room[1].online = false"]}),
    (("do", "Room", "1", None, "server", "a"), {"do": ["Room[1].server = a"]}),
    (("do", "Room", None, "id = 1", "server", "b"), {"do": ["Room[1].server = b"]}),
    (("observe", "spare", None, None, "motor.worn", "true"), {"given": ["spare.motor.worn"]}),
    (("do", "spare", None, None, "motor.spins", "false"), {"do": ["spare.motor.spins = false"]}),
]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL)
    return prmdb.open(tmp_path / "model.yaml")


def test_lines_equal_query_modifiers(model):
    scenarios = pd.DataFrame([(index, *line) for index, (line, _) in enumerate(LINES_AND_KEYWORDS)], columns=COLUMNS)
    result = model.whatif(scenarios, target=TARGETS, new=["spare=Drive"])
    for index, (line, keywords) in enumerate(LINES_AND_KEYWORDS):
        expected = model.query(*TARGETS, new=["spare=Drive"], **keywords).query("state == 'true'")
        rows = result[(result.scenario == index) & (result.state == "true")]
        assert dict(zip(rows.variable, rows.probability, strict=True)) == approx(
            dict(zip(expected.variable, expected.probability, strict=True))
        ), line


def test_ask_line_follows_chain(model):
    result = model.whatif(pd.DataFrame([("s", "ask", "Computer", "b", None, "hd.motor.worn", None)], columns=COLUMNS))
    assert set(result.variable) == {"Computer[b].hd.motor.worn"}
    assert list(result.probability) == approx([0.8, 0.2])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (("observe", "Computer", "a", None, "hd.okay", "true"), "did you mean ok"),
        (("observe", "Computer", "a", None, "hd.ok", "maybe"), "is not a state"),
        (("observe", "Computer", "a", None, "hd.ok OR true", "true"), "is not an attribute or a chain"),
        (("do", "Room", "1", None, "server", "c"), "c is not a key of Computer"),
        (("do", "Room", "1", None, "server.boots", "true"), "different instances in different worlds"),
    ],
)
def test_invalid_line_is_reported(model, line, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        model.whatif(pd.DataFrame([("s", *line)], columns=COLUMNS), target=["Computer.boots"])
