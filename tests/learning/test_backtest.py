"""Backtest scores match their definitions, and forecasts are independent of held-out outcomes."""

import numpy as np
import pandas as pd
import pytest

import prmdb
from prmdb.learning.backtest import discrete_forecaster
from prmdb.learning.backtest.shared_grounding import SharedGrounding
from prmdb_cli.main import run

COINS = "classes: {T: {table: t, attributes: {x: {parents: []}}}}"
# An outcome can leak through its row's `cheer`, the next game, a stored total, its Report row, and the fit.
GAMES = """
parameters: {habit: 0}
classes:
  Team:
    table: team
    attributes:
      strong: {parents: [], p: 0.5}
      wins: {value: count_if(games.won)}
      famous: {p: [wins > 5: 0.9, else: 0.2]}
  Game:
    table: game
    references:
      team: {to: Team, via: team_id, inverse: games}
      previous: {to: Game, via: previous_id, fill: none}
    attributes:
      goals:
        states: {from: 0, to: 3}
        p: {weights: "exp(state * (team.strong::INT + habit * coalesce(previous.goals, 0)))"}
      won: {value: goals > 1}
      cheer: {p: [won: 0.9, else: 0.1]}
  Report:
    table: report
    references: {game: {to: Game, via: id}}
    attributes:
      glowing: {parents: [game.won], p: 0.5}
"""


def make_game_tables(goals):
    ids = np.arange(len(goals))
    wins = np.bincount(ids % 4, goals > 1).astype(int)
    previous = pd.arrays.IntegerArray(ids - 4, mask=ids < 4)
    game = {"id": ids, "team_id": ids % 4, "previous_id": previous, "month": ids // 16, "goals": goals}
    return {
        "team": {"id": range(4), "wins": wins, "famous": wins > 5},
        "game": {**game, "cheer": goals > 1},
        "report": {"id": ids, "glowing": goals > 1},
    }


def compute_predictions(loaded_model, target, **options):
    loaded_model.backtest(target, predictions="predictions.csv", **options)
    return pd.read_csv("predictions.csv", dtype={"fold": str})


@pytest.mark.parametrize(
    "options", [{"by": "month"}, {"by": "month", "method": "sample", "tolerance": 0.05}, {}], ids=str
)
def test_changing_held_out_outcomes_changes_no_forecast(open_model, options):
    goals = np.random.default_rng(0).integers(4, size=48)
    first = compute_predictions(open_model(GAMES, **make_game_tables(goals)), "Game.won", **options)
    # Use the last random fold, to detect a leak through parameters reused from an earlier fold.
    is_fold = first.fold == ("1" if options else "4")
    changed_ids = first.variable[is_fold | bool(options)].str.extract(r"(\d+)")[0].astype(int).unique()
    goals[changed_ids] = 3 - goals[changed_ids]
    second = compute_predictions(open_model(GAMES, **make_game_tables(goals)), "Game.won", **options)
    assert (first.outcome != second.outcome)[is_fold].all()
    assert list(first.probability[is_fold]) == list(second.probability[is_fold])
    assert (first.probability != second.probability)[~is_fold].any()


@pytest.mark.parametrize(
    ("cheer", "options", "grounding_count"),
    [
        ("{parents: [goals]}", {"by": "month"}, 0),
        ("{parents: [goals]}", {"keep": ["Game.rain"]}, 0),
        ("{p: [won: 0.9, else: 0.1]}", {"by": "month"}, 2),
    ],
)
def test_shared_grounding_gives_the_forecasts_of_separate_ones(
    open_model, monkeypatch, cheer, options, grounding_count
):
    model = f"""
        parameters: {{slope: 0.5}}
        classes:
          Team: {{table: team, attributes: {{strong: {{p: 0.4}}}}}}
          Game:
            table: game
            references: {{team: {{to: Team, via: team_id}}}}
            attributes:
              rain: {{p: 0.3}}
              goals: {{states: [0, 1, 2, 3], p: {{weights: 'exp(slope * state * (team.strong::INT - rain::INT))'}}}}
              won: {{value: goals > 1}}
              cheer: {cheer}"""
    generator, groundings = np.random.default_rng(0), []
    tables = make_game_tables(generator.integers(4, size=48))
    tables["game"]["rain"] = generator.random(48) < 0.3
    build_problem = discrete_forecaster.build_learning_problem
    monkeypatch.setattr(
        discrete_forecaster,
        "build_learning_problem",
        lambda *arguments: groundings.append(arguments) or build_problem(*arguments),
    )
    predictions = compute_predictions(open_model(model, **tables), "Game.goals", **options)
    assert len(groundings) == grounding_count
    monkeypatch.setattr(SharedGrounding, "build_learning_problem", lambda *_: None)
    expected = compute_predictions(open_model(model, **tables), "Game.goals", overwrite=True, **options)
    pd.testing.assert_frame_equal(predictions, expected, rtol=1e-6)


def test_walk_forward_trains_on_earlier_folds(open_model):
    days = pd.to_datetime(["2024-01-05"] * 3 + ["2024-02-05"] * 2 + ["2024-03-05"] * 2 + [None])
    loaded_model = open_model(COINS, t={"day": days, "x": pd.array([1, 1, 0, 1, 0, 1, None, 0], "boolean")})
    scores = loaded_model.backtest("T.x", by="day").set_index("fold")
    assert list(scores.index) == ["2024-02-05", "2024-03-05", "all"]
    assert list(scores.rows) == [2, 1, 3]
    outcome_probabilities = np.array([2.5 / 4, 1.5 / 4, 3.5 / 6])
    assert scores.log_loss["all"] == pytest.approx(-np.log(outcome_probabilities).mean())
    assert scores.brier["all"] == pytest.approx((2 * (1 - outcome_probabilities) ** 2).mean())
    assert scores.baseline_log_loss["all"] == pytest.approx(-np.log([2 / 3, 1 / 3, 3 / 5]).mean())
    later_scores = loaded_model.backtest("T.x", by="T.day", from_="2024-03").set_index("fold")
    assert list(later_scores.log_loss) == pytest.approx([scores.log_loss["2024-03-05"]] * 2)


def test_random_folds_hold_out_each_known_row_once(open_model):
    x = pd.array([*(np.arange(23) % 3 == 0), None], "boolean")
    predictions = compute_predictions(open_model(COINS, t={"x": x}), "T.x").query("state")
    assert sorted(predictions.variable) == sorted(f"T[{row}].x" for row in range(1, 24))
    assert sorted(predictions.fold.value_counts()) == [4, 4, 5, 5, 5]
    for _, fold in predictions.groupby("fold"):
        assert list(fold.probability) == pytest.approx([(8.5 - fold.outcome.sum()) / (24 - len(fold))] * len(fold))


def test_instance_first_seen_in_held_out_rows_uses_prior(open_model):
    loaded_model = open_model(
        """
        classes:
          Team:
            sql: SELECT DISTINCT name AS id FROM game
            attributes: {strong: {p: 0.25}}
          Game:
            table: game
            references: {team: {to: Team, via: name}}
            attributes: {won: {p: [team.strong: 0.9, else: 0.1]}}
        """,
        game={"name": ["old", "old", "new"], "week": [1, 2, 2], "won": True},
    )
    assert list(compute_predictions(loaded_model, "Game.won", by="week").query("state").probability) == pytest.approx(
        [0.7, 0.3]
    )


def test_outcome_read_as_plain_column_is_rejected_or_masked(open_model):
    table = {"margin": [1, -1, 2, 3]}
    text = "classes: {T: {SOURCE, attributes: {won: {observed: margin > 0, p: [FORM > 0: 0.9, else: 0.1]}}}}"
    with pytest.raises(prmdb.ModelError, match="plain column margin"):
        open_model(text.replace("SOURCE", "table: t").replace("FORM", "avg(T.margin)"), t=table).backtest("T.won")
    summed = text.replace("SOURCE", 'sql: "SELECT *, avg(margin) OVER () AS form FROM t"').replace("FORM", "form")
    assert "set t.margin to NULL" in open_model(summed, t=table).backtest("T.won").attrs["notes"][0]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--target T.xx", 1, "did you mean x"),
        ("--target x", 1, "Game.result"),
        ("--target T[1].x", 1, "not an attribute of a class"),
        ("--target T.hidden", 1, "no row"),
        ("--target T.x --by dya", 1, "did you mean day"),
        ("--target T.x --by hidden", 1, "uncertain"),
        ("--target T.x --by 1", 1, "fewer than two values"),
        ("--target T.x --by day --from 9", 1, "the last value with a known T.x is 2"),
        ("--target T.x --by day --from soon", 1, "--from soon"),
        ("--target T.x --from 1", 2, "--by"),
        ("--target T.x --predictions model.yaml", 1, "--predictions"),
        ("--target T.x --predictions a.csv --out a.csv", 2, "same file"),
    ],
)
def test_invalid_arguments_report_error(open_model, capsys, flags, code, message):
    open_model(
        "classes: {T: {rows: [{day: 1, x: true}, {day: 2, x: false}], attributes: {x: {p: 0.5}, hidden: {p: 0.5}}}}"
    )
    assert run(["backtest", "model.yaml", *flags.split()]) == code
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("count", "is_warned"), [("n", True), ("n + 1", True), ("2", False)])
def test_rows_leaking_held_out_count_produce_warning(open_model, count, is_warned):
    text = """
    classes:
      Policy:
        sql: SELECT range AS id, range // 4 AS year, range % 2 AS n FROM range(8)
        references: {claims: {to: Claim, count: COUNT, inverse: policy}}
        attributes: {n: {states: [0, 1], p: {weights: 1}}}
      Claim:
        sql: SELECT range AS id, range * 2 + 1 AS policy_id FROM range(4)
        references: {policy: {to: Policy, via: policy_id}}
    """
    notes = open_model(text.replace("COUNT", count)).backtest("Policy.n", by="year").attrs["notes"]
    assert any("at least that of its rows. The scores are too good" in note for note in notes) == is_warned


DESKS = """
classes:
  Desk:
    rows: [{id: 0, rate: 0.1}, {id: 1, rate: 0.9}]
    attributes: {busy: {p: rate}}
  Order:
    sql: SELECT range AS id, range // 4 AS day, range % 2 AS code, 0 AS usual, NULL::INT AS blank FROM range(8)
    references: {desk: {to: Desk, REFERENCE}}
    attributes: {late: {observed: code <> OTHER, p: "CHANCE"}}
"""


def build_desk_model(reference, probability="0.1 + 0.8 * desk.busy::INT", comparand="0"):
    return DESKS.replace("REFERENCE", reference).replace("CHANCE", probability).replace("OTHER", comparand)


@pytest.mark.parametrize(
    "text",
    [
        build_desk_model("via: code"),
        build_desk_model('via: blank, fill: [{code = 1: "Desk[1]"}, {else: "Desk[0]"}]'),
        build_desk_model('via: blank, fill: {among: Desk, weight: "1 + code * candidate.id"}'),
        build_desk_model("fill: generic, bind: {rate: code / 2}"),
        build_desk_model("fill: generic, count: code", "0.1 + 0.8 * count(desk)"),
    ],
    ids=["via", "cases", "weight", "bind", "count"],
)
def test_reference_depending_on_outcome_is_rejected(open_model, text):
    with pytest.raises(prmdb.ModelError, match=r"code, .* shows Order\.late"):
        open_model(text).backtest("Order.late", by="day")


def test_unused_or_outcome_independent_reference_is_allowed(open_model):
    for text in (build_desk_model("via: code", "0.1"), build_desk_model("via: usual", "desk.rate", "usual")):
        assert open_model(text).backtest("Order.late", by="day").log_loss[0] == pytest.approx(-np.log(0.1 * 0.9) / 2)
