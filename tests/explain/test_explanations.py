"""Cases of `explain` and `map` that random models rarely cover: paths, batching, unretractable evidence and bad
requests.
"""

import json

import pandas as pd
import pytest
from pytest import approx

import prmdb
from prmdb_cli.main import run
from prmdb_datasets import printers

CHAIN = """
classes:
  Day:
    table: day
    references: {before: {to: Day, via: before_id, fill: none}}
    attributes:
      wet: {p: "CASE before.wet WHEN true THEN 0.99 WHEN false THEN 0.02 ELSE 0.5 END"}
"""
LEAGUE = """
classes:
  Team:
    rows: [{id: 0}, {id: 1}, {id: 2}, {id: 3}]
    attributes:
      strong: {p: 0.5}
      wins: {value: count_if(hosted.won)}
  Game:
    table: game
    references:
      host: {to: Team, via: home, inverse: hosted}
      guest: {to: Team, via: away}
    attributes:
      won: {p: 0.5 + 0.3 * (host.strong::INT - guest.strong::INT)}
      cheered: {p: "CASE WHEN won THEN 0.8 ELSE 0.3 END"}
"""
GAMES = pd.DataFrame(
    [
        {"id": 4 * home + away, "home": home, "away": away, "won": None if away == 3 else home < away}
        for home in range(4)
        for away in range(4)
        if home != away
    ]
).assign(cheered=[True, False, None] * 4)
FLIP = """
classes:
  Coin:
    rows: [{id: 1, side: a, heard: true, bent: true}]
    attributes:
      side: {states: [a, b], p: {a: 0.5, b: 0.5}}
      bent: {}
      loud: {p: [{side = 'a' AND bent: 0.6}, {side = 'a': 0.5}]}
      heard: {p: CASE WHEN loud THEN 0.9 ELSE 0.2 END}
"""


def select_rows(frame, kind):
    return frame[frame.kind == kind]


def assert_equal_to_queries(loaded_model, target, frame, get_tolerance=lambda row: 1e-9):
    without = select_rows(frame, "without")
    baseline = loaded_model.query(target).set_index("state").probability
    assert len(without)
    for name, rows in without.groupby("variable"):
        expected = loaded_model.query(target, forget=name).set_index("state").probability
        for row in rows.itertuples():
            delta = expected.get(row.state, 0) - baseline.get(row.state, 0)
            assert row.delta == approx(delta, abs=get_tolerance(row)), row


@pytest.fixture
def office(tmp_path):
    printers.generate(tmp_path / "office.duckdb", 3, 2, 4, 0.5, 1)
    return prmdb.open(printers.MODEL, db=tmp_path / "office.duckdb")


def test_path_follows_active_trail(office):
    frame = office.explain("Computer[2].has_printer", top=1)
    assert_equal_to_queries(office, "Computer[2].has_printer", frame)
    (path,) = set(select_rows(frame, "without").path)
    assert path.startswith("Computer[2].has_printer ←room─ bool_or(room.printer.ok) on Room[1] ─room→ Computer[")
    assert "Power" not in path


def test_aliased_variable_is_listed_once(office):
    names = select_rows(office.explain("Printer[1].ok", top=100, forget="Computer.can_print"), "next").variable
    assert names.str.endswith("has_printer").sum() == 3
    assert "Printer[1].ok" not in set(names)


def test_candidate_filters_next_observations(office):
    all_bits = select_rows(office.explain("Printer[1].ok", top=100), "next").set_index("variable").bits
    filtered_rows = select_rows(
        office.explain("Printer[1].ok", candidate=["Computer.can_print", "Printer[2].ok"]), "next"
    )
    assert {name for name in all_bits.index if name.endswith("can_print")} | {"Printer[2].ok"} == set(
        filtered_rows.variable
    )
    assert filtered_rows.bits.tolist() == approx(all_bits[filtered_rows.variable].tolist())


def test_long_path_is_abbreviated(open_model):
    days = pd.DataFrame({"id": range(40), "before_id": pd.array([None, *range(39)]), "wet": [True] + [None] * 39})
    (path,) = set(select_rows(open_model(CHAIN, day=days).explain("Day[39].wet"), "without").path)
    assert "Day[34].wet ←before─ Day[33].wet … 27 steps … Day[6].wet ←before─ Day[5].wet" in path
    assert path.endswith("Day[1].wet ←before─ Day[0].wet")


def test_intervention_blocks_upstream_evidence(open_model):
    days = pd.DataFrame({"id": range(3), "before_id": pd.array([None, 0, 1]), "wet": [True, None, None]})
    frame = open_model(CHAIN, day=days).explain("Day[2].wet", do="Day[1].wet = true")
    assert set(frame.kind) == {"answer"}
    assert frame.attrs["notes"] == ["0 observations can bear on this answer."]


def test_large_query_reads_only_its_subgraph(open_model, set_tuning):
    previous_ids = pd.array([None if day_id % 4 == 0 else day_id - 1 for day_id in range(4_000)])
    days = pd.DataFrame({"id": range(4_000), "before_id": previous_ids, "wet": [True, None, None, False] * 1_000})
    loaded_model = open_model(CHAIN, day=days)
    expected = loaded_model.explain("Day[5].wet")
    set_tuning(min_variables_for_subgraph=100)
    set_tuning(bytes_per_variable=1_000_000)
    pd.testing.assert_frame_equal(loaded_model.explain("Day[5].wet", memory_limit="200MB"), expected)


def test_retraction_is_batched_when_factor_size_limit_is_exceeded(open_model, monkeypatch, set_tuning):
    loaded_model = open_model(LEAGUE, game=GAMES.assign(won=GAMES.home < GAMES.away))
    target, batches = "count_if(Game.won) + Team[0].strong::INT", []
    set_tuning(max_factor_size=64)
    frame = loaded_model.explain(target, top=100, method="exact", progress=lambda *event: batches.append(event))
    monkeypatch.undo()
    assert batches.count(("forgetting", 0)) > 1
    assert select_rows(frame, "without").variable.nunique() == 12
    assert_equal_to_queries(loaded_model, target, frame)


@pytest.mark.parametrize("target", ["Team[0].wins", "Game[1].won"])
def test_sampling_redraws_descendants_of_retracted_observation(open_model, monkeypatch, target):
    loaded_model = open_model(LEAGUE, game=GAMES)
    monkeypatch.delattr("prmdb.explain.leave_one_out.LeaveOneOutEffects._evaluate_independently")
    frame = loaded_model.explain(f"({target}, Team[0].strong)", top=5, method="sample", tolerance=0.02)
    assert set(frame.method) == {"sampled"}
    assert_equal_to_queries(loaded_model, f"({target}, Team[0].strong)", frame, lambda row: 2.5 * row.error)


def test_intractable_effects_on_deterministic_target_are_sampled_once(open_model, monkeypatch, set_tuning):
    loaded_model, stages = open_model(LEAGUE, game=GAMES.assign(won=GAMES.home < GAMES.away, cheered=None)), []
    set_tuning(max_factor_size=4)
    frame = loaded_model.explain(
        "count_if(Game.won)", top=3, tolerance=0.03, progress=lambda stage, _: stages.append(stage)
    )
    monkeypatch.undo()
    assert stages.count("preparing the sampler") == 2
    assert (set(select_rows(frame, "answer").method), set(select_rows(frame, "without").method)) == (
        {"exact"},
        {"sampled"},
    )
    assert_equal_to_queries(loaded_model, "count_if(Game.won)", frame, lambda row: 2.5 * row.error)


def test_unretractable_observation_is_noted_and_others_are_ranked(open_model):
    frame = open_model(FLIP).explain("Coin[1].loud")
    assert select_rows(frame, "without").set_index("variable").probability.to_dict() == approx({"Coin[1].heard": 0.6})
    assert frame.attrs["notes"][0] == "2 observations can bear on this answer."
    assert "Not ranked: 1 of Coin.side" in frame.attrs["notes"][1]
    assert "side = b" in frame.attrs["notes"][1]


def test_error_in_unrelated_attribute_skips_only_that_attribute(open_model):
    text = "classes: {A: {rows: [{id: 1}], attributes: {x: {p: 0.5}, y: {value: x}, z: {p: [{x: 0.5}]}}}}"
    frame = open_model(text).explain("A[1].x")
    assert select_rows(frame, "next").set_index("variable").bits.to_dict() == approx({"A[1].y": 1})
    assert "What A.z would tell is not known" in frame.attrs["notes"][1]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["Coin.loud"], {}, "name a row"),
        ([], {}, "one answer"),
        (["Coin[1].loud", "Coin[1].side"], {}, "one answer"),
        (["Coin[1].loud"], {"top": 0}, "whole number"),
        (["Coin[1].loud"], {"candidate": "Coin.herd"}, "heard"),
        (["Coin[1].loud"], {"live": True}, "plan=False"),
        (["Coin[1].loud"], {"plan": True, "top": 3}, "plan=True"),
    ],
)
def test_invalid_request_is_rejected(open_model, arguments, keywords, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        open_model(FLIP).explain(*arguments, **keywords)


def test_impossible_evidence_is_reported(open_model):
    loaded_model, given = open_model(LEAGUE, game=GAMES), ["Team[3].strong", "NOT Team[3].strong"]
    with pytest.raises(prmdb.ImpossibleEvidenceError, match="strong"):
        loaded_model.explain("Team[0].wins", given=given)
    with pytest.raises(prmdb.ImpossibleEvidenceError, match="strong"):
        loaded_model.map(given=given)


def test_cli_prints_records_and_escapes_control_characters(tmp_path, capsys):
    path = tmp_path / "model.yaml"
    path.write_text(FLIP.replace("id: 1", 'id: "\\e[2J"'))
    assert run(["explain", str(path), "bool_or(Coin.loud)"]) == 0
    assert "\x1b" not in (text := capsys.readouterr().out)
    assert text.count(r"Coin['\x1b[2J'].heard") == 2
    assert run(["explain", str(path), "bool_or(Coin.loud)", "--format", "json"]) == 0
    last_record = json.loads(capsys.readouterr().out)[-1]
    assert (last_record["kind"], last_record["variable"], last_record["probability"]) == (
        "next",
        "Coin['\x1b[2J'].loud",
        None,
    )


def test_recursive_model_reports_error_bounds(open_model):
    loaded_model = open_model("""
classes:
  Day:
    rows: [{id: 1}, {id: 2, before_id: 1, wet: true}, {id: 3, before_id: 1, wet: true}, {id: 4, before_id: 1}]
    references: {before: {to: Day, via: before_id, fill: generic}}
    attributes:
      wet: {p: CASE WHEN before.wet THEN 0.7 ELSE 0.1 END}
""")
    frame = loaded_model.explain("Day[1].wet")
    assert set(zip(frame.kind, frame.method, strict=True)) == {
        (kind, "bounded") for kind in ("answer", "without", "next")
    }
    # A quarter of all days are wet, so one wet day after it gives 0.25 × 0.7 / 0.25.
    for row in select_rows(frame, "without").query("state == 'true'").itertuples():
        assert row.delta == approx(0.7 - 0.49 / 0.52, abs=row.error + 1e-14)
    assignment = loaded_model.map()
    assert (assignment.state.tolist(), set(assignment.method)) == (["true"] * 4, {"approximate"})
    with pytest.raises(prmdb.RefusedError):
        loaded_model.map(method="exact")


VISITS = """
classes:
  Visit:
    rows: [{id: 1, 'Reminded?': true}, {id: 2, 'Reminded?': false, Showed up: true}]
    attributes:
      'Reminded?': {p: 0.5}
      Showed up: {p: 'CASE WHEN "Reminded?" THEN 0.9 ELSE 0.3 END'}
"""


def test_result_variable_names_are_valid_queries(open_model):
    visits, target = open_model(VISITS), 'Visit[1]."Showed up"'
    row = visits.explain(target).query("kind == 'without' and state == 'true'").iloc[0]
    assert row.path == 'Visit[1]."Showed up" ← Visit[1]."Reminded?"'
    assert visits.query(target, forget=row.variable).probability.tolist() == pytest.approx([0.4, 0.6])
    assert visits.explain('count_if(Visit."Showed up")').path.dropna().str.startswith('count_if(Visit."Showed').all()
    names = visits.map().variable
    assert set(visits.query(names).variable) == set(names)


def test_map_assigns_only_rows_matching_where(open_model):
    visits = open_model(VISITS)
    result = visits.map('Visit."Showed up"', where='"Showed up" IS NULL')
    assert result[["variable", "state"]].to_numpy().tolist() == [['Visit[1]."Showed up"', "true"]]
    with pytest.raises(prmdb.QuestionError, match="name what to assign"):
        visits.map(where="id = 1")
