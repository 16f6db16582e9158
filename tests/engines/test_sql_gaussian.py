"""The engine for reals in the database, against dense closed forms and against the engine in memory."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import prmdb
from oracle.crossed import LATENTS, MODEL, SCORE, CrossedCase
from oracle.runner import get_seeds
from prmdb.errors import DataError, ModelError, RefusedError

TEAMS = """
classes:
  Team:
    sql: >
      SELECT 'n ' || range % 2 AS "the league", range AS id, 'n ' || (range - 2) % 2 AS old_league,
        CASE WHEN range > 1 THEN range - 2 END AS old_id, CASE WHEN range = 3 THEN 0.4 END AS skill,
        range % 3 = 0 AS is_rich FROM range(8)
    key: [the league, id]
    references: {old: {to: Team, via: [old_league, old_id], fill: none}}
    attributes:
      is_rich: {p: 0.3}
      coaching: {p: {normal: 1, sd: 2}}
      skill:
        p:
          - old IS NULL: {normal: 0, sd: 1}
          - else: {normal: 0.9 * old.skill + is_rich::INT, sd: 0.4}
      doubled: {value: 2 * old.skill + 1}
  Reserve:
    extends: Team
    where: id = 6
    attributes: {skill: {value: coaching - 1}}
  Game:
    sql: >
      SELECT range AS id, range % 8 AS home_id, 'n ' || range % 2 AS home_league, range % 7 AS away_id,
        'n ' || range % 7 % 2 AS away_league, 1 + range % 3 AS n, CASE WHEN range % 5 > 0 THEN sin(range) END AS margin,
        exp(cos(range)) AS crowd FROM range(56)
    frequency: n
    references:
      home: {to: Team, via: [home_league, home_id]}
      away: {to: Team, via: [away_league, away_id]}
    attributes:
      margin: {p: {normal: home.skill - away.skill, sd: CASE WHEN home.is_rich THEN 1 ELSE 2 END}}
      crowd: {p: {lognormal: 'coalesce(home.doubled, 0) / 4', sd: 1}}
"""


@pytest.fixture
def open_text(tmp_path, set_tuning):
    """Return a function that opens a model whose crossed blocks stay in the database."""
    set_tuning(max_fetched_rows=0)

    def open_model(text, tables=None):
        (path := tmp_path / "model.yaml").write_text(text)
        return prmdb.open(path, db=tables)

    return open_model


def assert_same_summaries(actual, expected):
    assert list(actual.variable) == list(expected.variable)
    columns = [name for name in ("probability", "mean", "sd", "lower", "upper") if name in expected]
    assert_allclose(actual[columns].astype(float), expected[columns].astype(float), atol=2e-5)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
def test_errors_cover_dense_posterior(open_text, seed):
    case = CrossedCase(seed, has_rivals=seed % 2 == 1, rater_count=120, item_count=60, row_count=1500)
    frame = open_text(case.model_text, case.tables).query(*LATENTS, "Rating.y", executor="duckdb", seed=seed)
    means, sds = map(np.concatenate, zip((case.means, case.sds), case.compute_ratings(), strict=True))
    assert set(frame.method) == {"sampled"}
    assert_allclose(frame["mean"], means, atol=1e-5)
    assert (frame.error <= 0.05 * frame.sd + 1e-12).all()
    is_sampled, deviations = frame.error > 1e-5, abs(frame.sd - sds)
    assert deviations[~is_sampled].max() < 2e-5
    ratios = (deviations / frame.error)[is_sampled]
    assert (ratios <= 1).mean() > 0.9
    assert 0.08 < ratios.median() < 0.45


def test_few_targets_and_exact_method_are_solved_exactly(open_text):
    case = CrossedCase(3)
    model = open_text(case.model_text, case.tables)
    frame = model.query("Rater[0].bias - Item[2].effect", "Genre.effect", executor="duckdb")
    difference = np.eye(len(case.means))[29] - np.eye(len(case.means))[6]
    assert set(frame.method) == {"exact"}
    assert_allclose(frame["mean"], [difference @ case.means, *case.means[1:4]], atol=1e-6)
    assert_allclose(frame.sd, [np.sqrt(difference @ case.covariance @ difference), *case.sds[1:4]], rtol=1e-7)
    frame = model.query("Rater.bias", executor="duckdb", method="exact", where="id < 20", top=3)
    top = np.argsort(-case.means[29:49])[:3]
    assert list(frame.variable) == [f"Rater[{index}].bias" for index in top]
    assert_allclose(frame.sd, case.sds[29 + top], rtol=1e-7)
    with pytest.raises(RefusedError, match=r"rows of Rating\.y would be sampled"):
        model.query("Rating.y", executor="duckdb", method="exact")


def test_infer_falls_back_to_database_beyond_memory_limit(open_text, set_tuning):
    case, connection = CrossedCase(4), duckdb.connect()
    for name, frame in case.tables.items():
        connection.from_df(frame).create(name)
    model = open_text(case.model_text, connection)
    assert "in NumPy" in model.explain(plan=True).split("Plan:")[1].splitlines()[0]
    set_tuning(bytes_per_variable=10**9)
    plan = model.explain(plan=True)
    assert "Plan: exact means and sampled sds, by conjugate gradients, in DuckDB" in plan
    assert "-- Rating.y, grouped by item" in plan
    assert set(model.infer(tolerance=0.05).method) == {"sampled"}
    ratings, (means, sds) = connection.sql("FROM posterior.rating ORDER BY id").df(), case.compute_ratings()
    assert_allclose(ratings.y, means, atol=1e-5)
    assert_allclose(ratings.y_sd, sds, rtol=0.2)
    assert_allclose(ratings.y_upper, means + 1.959964 * ratings.y_sd, atol=1e-4)
    with pytest.raises(RefusedError, match=r"no plan in the database, because .* is not linear"):
        model.query("exp(Rater.bias)")


@pytest.mark.parametrize(
    ("max_flop_count", "target", "options", "expected"),
    [
        (1e11, "Rater.bias", {}, "exact, by a sparse Gaussian, in NumPy"),
        (1e3, "Rater.bias", {}, "exact means and sampled sds, by conjugate gradients, in DuckDB"),
        (1e3, "Genre.effect", {}, "exact, by a sparse Gaussian, in NumPy"),
        (1e3, "Rater.bias", {"method": "exact"}, "exact, by a sparse Gaussian, in NumPy"),
        (1e3, "Rater.bias", {"executor": "numpy"}, "exact, by a sparse Gaussian, in NumPy"),
    ],
)
def test_auto_uses_database_only_for_many_variances_of_costly_factor(
    open_text, monkeypatch, max_flop_count, target, options, expected
):
    monkeypatch.setattr("prmdb.engines.continuous.plan.MAX_CHEAP_CHOLESKY_FLOPS", max_flop_count)
    case = CrossedCase(0, rater_count=300, item_count=20, row_count=1500)
    assert f"Plan: {expected}" in open_text(case.model_text, case.tables).explain(target, plan=True, **options)


def test_costly_factor_is_computed_if_database_has_no_plan(open_text, monkeypatch):
    monkeypatch.setattr("prmdb.engines.continuous.plan.MAX_CHEAP_CHOLESKY_FLOPS", 1e3)
    case = CrossedCase(0, rater_count=300, item_count=20, row_count=1500)
    model = open_text(case.model_text, case.tables)
    sampled = model.query("Rater.taste")
    exact = model.query("Rater.taste", "sum(Item.effect)").iloc[:-1]
    assert set(sampled.method) == {"sampled"} and set(exact.method) == {"exact"}
    assert_allclose(exact.sd, case.sds[-300:], rtol=1e-7)
    assert_allclose(sampled["mean"], case.means[-300:], atol=1e-5)


def test_language_features_match_engine_in_memory(open_text):
    model, targets = open_text(TEAMS), ("Team.skill", "Team.doubled", "Game.margin", "Team.is_rich")
    question = {"given": "Game[0].margin = 2", "do": "Team['n 1', 5].skill = 1", "method": "exact"}
    assert_same_summaries(model.query(*targets, executor="duckdb", **question), model.query(*targets, **question))


@pytest.mark.parametrize(
    ("distribution", "transform"),
    [
        ("{logit: 'SCORE - 3'}", lambda y: (y > 3).astype("boolean").mask(y.isna())),
        ("{poisson: 'noise * exp(SCORE)'}", lambda y: (y.fillna(0) ** 2).round()),
    ],
)
def test_laplace_matches_engine_in_memory(open_text, distribution, transform):
    case = CrossedCase(5, rater_count=8, item_count=12, row_count=150)
    ratings = case.tables["rating"]
    tables = case.tables | {"rating": ratings.assign(y=transform(ratings.y))}
    model = open_text(MODEL.format(distribution=distribution.replace("SCORE", SCORE)), tables)
    actual = model.query(*LATENTS[:3], method="laplace", executor="duckdb")
    assert set(actual.method) == {"approximate"}
    assert actual.error.isna().all()
    assert_same_summaries(actual, model.query(*LATENTS[:3], method="laplace"))
    with pytest.raises(RefusedError, match=r"Rating\.y is not normal"):
        model.query("Item.effect", executor="duckdb")


def test_laplace_predicts_states(open_text):
    model = open_text("""
classes:
  T:
    rows: [{id: 1, first_id: 1, y: low}, {id: 2, first_id: 1}]
    references: {first: {to: T, via: first_id}}
    attributes:
      x: {p: {normal: 0, sd: 1}}
      y: {states: [low, middle, high], p: {ordered_logit: first.x, cuts: [-1, 0.5]}}
""")
    frame = model.query("T[1].x", "T.y", method="laplace", executor="duckdb")
    draws = np.random.default_rng(0).normal(frame["mean"][0], frame.sd[0], 400_000)
    low, not_high = ((1 / (1 + np.exp(draws - cut))).mean() for cut in (-1, 0.5))
    assert_allclose(frame.probability[1:], [1, 0, 0, low, not_high - low, 1 - not_high], atol=2e-3)


@pytest.mark.parametrize(
    ("column", "value", "y", "message"),
    [
        ("noise", -1.0, 1.0, r"the sd of Rating\[7\]\.y is -1"),
        ("noise", 0.0, None, r"the sd of Rating\[7\]\.y is 0"),
        ("x", None, 1.0, r"the mean of Rating\[7\]\.y is NULL"),
    ],
)
def test_invalid_argument_names_its_row(open_text, column, value, y, message):
    case = CrossedCase(6, row_count=10)
    case.tables["rating"].loc[7, [column, "y"]] = [pd.NA if value is None else value, pd.NA if y is None else y]
    with pytest.raises(ModelError, match=message):
        open_text(case.model_text, case.tables).query("Rating.y", "Item.effect", executor="duckdb")


def test_empty_observations_leave_priors(open_text):
    case = CrossedCase(7, row_count=0)
    frame = open_text(case.model_text, case.tables).query(*LATENTS, "Rating.y", executor="duckdb")
    assert_allclose(frame[["mean", "sd"]].T, [case.means, case.sds], atol=1e-9)


def test_cycle_and_hidden_sd_are_rejected(open_text):
    text = """
classes:
  T:
    rows: [{id: 1, other_id: 2}, {id: 2, other_id: 1}]
    references: {other: {to: T, via: other_id}}
    attributes: {x: {p: {normal: MEAN, sd: 1}}, y: {p: {normal: 0, sd: exp(x)}}}
"""
    with pytest.raises(DataError, match="there is a cycle"):
        open_text(text.replace("MEAN", "other.x / 2")).query("T.x", executor="duckdb")
    with pytest.raises(RefusedError, match="not normal with a known sd"):
        open_text(text.replace("MEAN", "0")).query("T.y", executor="duckdb")
