"""Generators of synthetic data for the ready-made models, sampled from each model with the parameter values
given here.
"""

import math
from pathlib import Path

import numpy as np
import pandas as pd

from prmdb_datasets.drawing import check_counts, generate_ids, generate_names, sample_bernoulli
from prmdb_datasets.league import TEAM_NAMES, schedule_round_robin
from prmdb_datasets.storing import GeneratedTable, format_provenance, write_database

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")

LEAGUE_PARAMETERS = {"base": 0.25, "home_advantage": 0.3, "spread": 0.2, "drift": 0.1, "openness_spread": 0.1}
RATINGS_PARAMETERS = {
    "leniency_spread": 0.7,
    "quality_spread": 1.25,
    "cut1": -2.5,
    "cut2": -1.2,
    "cut3": 0.1,
    "cut4": 1.8,
}
ITEMS_PARAMETERS = {"base": 0.6, "ability_spread": 1.2, "difficulty_spread": 1.2}

_RATINGS_PER_RATER, _ANSWERS_PER_STUDENT, _UNPLAYED_ROUNDS = 12, 15, 2
# The correlation of a team's openness with that of half a year before, as in the league model.
_OPENNESS_CORRELATION = math.exp(-0.5 / 5)


def _sample_assignments(
    rng: np.random.Generator, person_count: int, item_count: int, items_per_person: int
) -> tuple[np.ndarray, np.ndarray]:
    """Assign each person consecutive items, cyclically from a random start. Return the person and item index of each
    pair.
    """
    start_indices = rng.integers(item_count, size=(person_count, 1))
    return np.repeat(np.arange(person_count), items_per_person), (
        (start_indices + np.arange(items_per_person)) % item_count
    ).ravel()


def generate_results(path: str | Path, teams: int = 16, seasons: int = 6, seed: int = 0) -> Path:
    """Write a database for the league model. A season is a double round-robin in one calendar year.

    The last two rounds of the last season are unplayed.
    """
    check_counts(2, teams=teams, seasons=seasons)
    check_counts(0, seed=seed)
    rng, (base, advantage, spread, drift, openness_spread) = np.random.default_rng(seed), LEAGUE_PARAMETERS.values()
    step_sds = [spread, *[drift * math.sqrt(0.5)] * (2 * seasons - 1)]
    strength = np.cumsum(rng.normal(0, np.array(step_sds)[:, None], (2 * seasons, teams)), axis=0)
    openness = rng.normal(0, openness_spread, (2 * seasons, teams))
    for index in range(1, 2 * seasons):
        innovation = math.sqrt(1 - _OPENNESS_CORRELATION**2) * openness[index]
        openness[index] = _OPENNESS_CORRELATION * openness[index - 1] + innovation
    attack, defence = strength + openness, strength - openness
    rounds, home, away = (np.tile(column, seasons) for column in schedule_round_robin(teams))
    season = np.repeat(np.arange(seasons), len(rounds) // seasons)
    years = np.datetime64("2020") + season * np.timedelta64(1, "Y")
    dates = years.astype("datetime64[D]") + (31 + (rounds - 1) * 300 // rounds.max()) * np.timedelta64(1, "D")
    half = (dates.astype("datetime64[M]") - np.datetime64("2020-01")).astype(int) // 6
    home_goals = rng.poisson(np.exp(base + advantage / 2 + attack[half, home] - defence[half, away]))
    away_goals = rng.poisson(np.exp(base - advantage / 2 + attack[half, away] - defence[half, home]))
    is_unplayed, team_names = (
        (season == seasons - 1) & (rounds > rounds.max() - _UNPLAYED_ROUNDS),
        generate_names(TEAM_NAMES, teams),
    )
    columns = {
        "date": dates.astype(str),
        "home": team_names[home],
        "away": team_names[away],
        "home_goals": pd.arrays.IntegerArray(home_goals, mask=is_unplayed),
        "away_goals": pd.arrays.IntegerArray(away_goals, mask=is_unplayed),
    }
    definition = "CREATE TABLE results (date DATE, home TEXT, away TEXT, home_goals INT, away_goals INT)"
    return write_database(
        path, format_provenance("league", teams=teams, seasons=seasons, seed=seed), GeneratedTable(definition, columns)
    )


def generate_ratings(path: str | Path, raters: int = 400, seed: int = 0) -> Path:
    """Write a database for the ratings model, in which each rater rates 12 items."""
    check_counts(2, raters=raters)
    check_counts(0, seed=seed)
    rng, items = np.random.default_rng(seed), max(raters // 4, _RATINGS_PER_RATER)
    leniency_spread, quality_spread, *cuts = RATINGS_PARAMETERS.values()
    leniency, quality = rng.normal(0, leniency_spread, raters), rng.normal(0, quality_spread, items)
    rater, item = _sample_assignments(rng, raters, items, _RATINGS_PER_RATER)
    latent_score = leniency[rater] + quality[item] + rng.logistic(size=len(rater))
    columns = {
        "rater": generate_ids(raters)[rater],
        "item": generate_ids(items)[item],
        "rating": 1 + np.searchsorted(cuts, latent_score),
    }
    definition = "CREATE TABLE ratings (rater INT, item INT, rating INT)"
    return write_database(
        path, format_provenance("ratings", raters=raters, seed=seed), GeneratedTable(definition, columns)
    )


def generate_answers(path: str | Path, students: int = 300, seed: int = 0) -> Path:
    """Write a database for the items model, in which each student answers 15 questions."""
    check_counts(2, students=students)
    check_counts(0, seed=seed)
    rng, questions = np.random.default_rng(seed), max(students // 4, _ANSWERS_PER_STUDENT)
    base, ability_spread, difficulty_spread = ITEMS_PARAMETERS.values()
    ability, difficulty = rng.normal(0, ability_spread, students), rng.normal(0, difficulty_spread, questions)
    student, question = _sample_assignments(rng, students, questions, _ANSWERS_PER_STUDENT)
    log_odds = base + ability[student] - difficulty[question]
    correct = sample_bernoulli(rng, 1 / (1 + np.exp(-log_odds)), len(student))
    columns = {
        "student": generate_ids(students)[student],
        "question": generate_ids(questions)[question],
        "correct": correct,
    }
    definition = "CREATE TABLE answers (student INT, question INT, correct BOOLEAN)"
    return write_database(
        path, format_provenance("items", students=students, seed=seed), GeneratedTable(definition, columns)
    )
