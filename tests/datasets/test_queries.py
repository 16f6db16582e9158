"""The demos' SQL queries and scenarios, compared with independent computations."""

import shutil
from collections import Counter
from itertools import permutations

import duckdb
import numpy as np
import pandas as pd
import pytest

import prmdb
from prmdb_datasets.demo_files import write_demo
from prmdb_datasets.demos import DEMOS

OUTCOMES_SQL = next(path for path in DEMOS["league"].list_query_files() if path.name == "fates.sql").read_text()
TEAMS = "abcdefgh"


def compute_outcomes(games, uses_head_to_head=True):
    sides = [*games, *((away, home, conceded, scored) for home, away, scored, conceded in games)]

    def compute_record(team, opponents):
        scores = [
            (scored, conceded) for side, opponent, scored, conceded in sides if side == team and opponent in opponents
        ]
        points = sum(3 * (scored > conceded) + (scored == conceded) for scored, conceded in scores)
        return points, sum(scored - conceded for scored, conceded in scores), sum(scored for scored, _ in scores)

    records = {team: compute_record(team, TEAMS) for team in TEAMS}
    tied_teams = {team: [other for other in TEAMS if records[other] == records[team]] for team in TEAMS}
    order = sorted(
        TEAMS, key=lambda t: (records[t], uses_head_to_head and compute_record(t, tied_teams[t])[0]), reverse=True
    )
    outcomes = {"title": order[:1], "top four": order[:4], "relegation": order[-3:]}
    return {(team, outcome) for outcome, teams in outcomes.items() for team in teams}


def test_league_outcomes_apply_tie_breakers():
    rng, case_counts = np.random.default_rng(0), Counter()
    with duckdb.connect() as connection:
        for _ in range(100):
            games = [(*pair, *map(int, rng.random(2) < 0.15)) for pair in permutations(TEAMS, 2)]
            connection.register("game", pd.DataFrame(games, columns=["home", "away", "home_goals", "away_goals"]))
            assert set(connection.sql(OUTCOMES_SQL).fetchall()) == compute_outcomes(games)
            case_counts["decided head to head"] += compute_outcomes(games) != compute_outcomes(
                games, uses_head_to_head=False
            )
    assert case_counts["decided head to head"]


@pytest.mark.parametrize(
    ("scenario", "edit"),
    [
        ("tutoring in biology", "UPDATE registration SET tutored = true WHERE {} AND course_id = 'biology'"),
        ("biology with cedar", "UPDATE registration SET professor_id = 'cedar' WHERE {} AND course_id = 'biology'"),
        ("resit of algebra", "INSERT INTO resit SELECT student_id, 'algebra' FROM registration WHERE {} LIMIT 1"),
    ],
)
def test_scenario_equals_editing_tables(tmp_path, scenario, edit):
    files = write_demo(DEMOS["university"], tmp_path)
    results = prmdb.open(files.model).whatif(tmp_path / "help.csv")
    actual = results[results.scenario == f"ximena: {scenario}"]
    with duckdb.connect(shutil.copy(files.database, tmp_path / "edited.duckdb")) as connection:
        connection.execute(edit.format("student_id = 'ximena'"))
        expected = prmdb.open(files.model, db=connection).query("Student[ximena].at_risk")
    assert actual.probability.tolist() == pytest.approx(expected.probability.tolist())
    assert actual.delta.abs().min() > 0.01
    assert set(results.method) == {"exact"}
