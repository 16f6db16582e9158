"""Stochastic EM on grids of levels, and block sampling of Markov chains."""

import numpy as np
import pytest

import prmdb
from fixtures import grid_models
from prmdb.engines.gibbs import moves, schedule
from prmdb.model.loader import load_model
from prmdb_datasets import ready

HISTORIES = """
parameters: {drift: DRIFT, step: 0.5}
classes:
  Form:
    sql: SELECT range AS id, CASE WHEN range % 4 > 0 THEN range - 1 END AS last FROM range(12)
    references: {previous: {to: Form, via: last, fill: none}}
    attributes:
      level:
        states: {from: -2, to: 2}
        p: {weights: "exp(-pow((state - coalesce(previous.level, 0)) / drift, 2) / 2)"}
  Game:
    sql: SELECT range AS id, range % 12 AS a, (range + 4) % 12 AS b, nullif(hash(range) % 4, 3) AS goals FROM range(60)
    references: {host: {to: Form, via: a, inverse: home}, guest: {to: Form, via: b, inverse: away}}
    attributes:
      goals: {states: {from: 0, to: 2}, p: {poisson: "exp(step * (host.level - guest.level))"}}
"""


@pytest.mark.parametrize("drift", ["0.6", "1.5"])
def test_markov_chain_block_sampling_matches_exact_marginals(open_model, monkeypatch, drift):
    blocks, build_blocks = [], moves.build_markov_chain_blocks
    monkeypatch.setattr(
        moves, "build_markov_chain_blocks", lambda *arguments: blocks.append(build_blocks(*arguments)) or blocks[-1]
    )
    loaded_model, targets = open_model(HISTORIES.replace("DRIFT", drift)), ("Form.level", "Game.goals")
    exact, sampled = (loaded_model.query(*targets, method=method, tolerance=0.005) for method in ("exact", "sample"))
    assert list(np.diff(blocks[0].first_members)) == [4, 4, 4]
    assert (abs(exact.probability - sampled.probability) <= 2.5 * sampled.error + 1e-9).all()


def test_multiple_ancestral_draws_per_sweep_match_exact_marginals(open_model, monkeypatch):
    monkeypatch.setattr(schedule, "_COSTLY_SWEEP_WORK", 0)
    schedules, assemble = [], schedule._assemble_schedule
    monkeypatch.setattr(
        schedule, "_assemble_schedule", lambda *arguments: schedules.append(assemble(*arguments)) or schedules[-1]
    )
    loaded_model = open_model(HISTORIES.replace("DRIFT", "1").replace("range(60)", "range(240)"))
    targets, options = ("Form[1].level", "Game[1].goals", "Game[1].goals > 0"), {"forget": "Game[1].goals"}
    exact, sampled = (loaded_model.query(*targets, method=method, **options) for method in ("exact", "sample"))
    assert schedules[0].sweep_arrays.ancestral_draw_count > 1
    assert (abs(exact.probability - sampled.probability) <= 2.5 * sampled.error).all()


def test_stochastic_em_matches_exact_em_for_any_thread_count(learn_model):
    text = HISTORIES.replace("DRIFT", "1").replace("step: 0.5", "base: 0").replace("step *", "base + 0.5 *")
    exact, sampled = learn_model(text), learn_model(text, {"method": "sample"})
    assert list(sampled.value) == pytest.approx(list(exact.value), abs=0.03)
    assert sampled.equals(learn_model(text, {"method": "sample", "threads": 1}))


@pytest.mark.parametrize(
    ("name", "generate", "true_parameters", "tolerances"),
    [
        (
            "ratings",
            lambda: ready.generate_ratings("data.duckdb", 600),
            {"leniency_step": 0.4, "quality_step": 0.5, "cut1": -2.5, "cut2": -1.2, "cut3": 0.1, "cut4": 1.8},
            {"cut": 0.3, "leniency": 0.05, "quality": 0.08},
        ),
        (
            "items",
            lambda: ready.generate_answers("data.duckdb", 600),
            {"base": 0.6, "ability_step": 0.6, "difficulty_step": 0.3},
            {"base": 0.3, "ability": 0.07, "difficulty": 0.05},
        ),
        (
            "league",
            grid_models.generate_league_tables,
            grid_models.LEAGUE_PARAMETERS,
            {"base": 0.25, "home": 0.07, "step": 0.035, "drift": 0.35, "balance": 0.07},
        ),
    ],
)
def test_grid_model_recovers_generating_parameters(name, generate, true_parameters, tolerances):
    """Each tolerance is about three standard errors. A true step is the generator's sd over the sd of the levels."""
    result = prmdb.open(grid_models.MODEL_DIRECTORY / f"{name}.yaml", db=generate()).learn("fitted.yaml")
    assert result.attrs["notes"][0].startswith("Converged")
    fitted = result.set_index("parameter")
    assert list(fitted.index[fitted.pinned]) == list(true_parameters)
    for unused in fitted.index.difference(list(true_parameters)):
        assert fitted.value[unused] == pytest.approx(
            load_model(grid_models.MODEL_DIRECTORY / f"{name}.yaml").parameters[unused]
        )
    for parameter, value in true_parameters.items():
        assert fitted.value[parameter] == pytest.approx(
            value, abs=tolerances[parameter.partition("_")[0].rstrip("1234")]
        )


def test_feasible_but_slow_exact_plan_falls_back_to_stochastic_em(open_model):
    """Four questions of 25 levels make a table of five million cells for each student."""
    rows = np.arange(24)
    answers = {"student": rows // 4, "question": rows % 4, "correct": rows % 3 == 0}
    result = open_model((grid_models.MODEL_DIRECTORY / "items.yaml").read_text(), answers=answers).learn("fitted.yaml")
    assert "stochastic EM" in result.attrs["notes"][0]
