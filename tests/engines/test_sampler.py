from math import comb
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from fixtures.result_helpers import get_distribution, get_error_message, get_probability

FOOTBALL = Path(__file__).parents[3] / "shared/data/football/premier_league_2025-26_partial.csv"

# Every pair is observed as friendly, which depends on both votes. The treewidth is too large for exact inference.
VOTERS = """
classes:
  Town: {rows: [{id: 1}], attributes: {united: {p: 0.5}}}
  Voter:
    sql: SELECT range AS id FROM range(40)
    attributes: {yes: {p: "CASE WHEN Town[1].united THEN %s ELSE %s END"}}
  Pair:
    sql: SELECT a.id AS x, b.id AS y, true AS friendly FROM Voter a, Voter b WHERE a.id < b.id
    references: {a: {to: Voter, via: x}, b: {to: Voter, via: y}}
    attributes: {friendly: {p: CASE WHEN a.yes = b.yes THEN %s ELSE %s END}}
"""

UNIVERSITY = """
classes:
  Student: {table: student, attributes: {smart: {p: 0.4}, gpa: {value: avg(entry.grade)}}}
  Course: {table: course, attributes: {hard: {p: 0.5}, middle: {value: median(entry.grade)}}}
  Entry:
    table: entry
    references: {student: {to: Student, via: s}, course: {to: Course, via: c}}
    attributes:
      grade: {states: [1, 2, 3, 4], p: {ordered_logit: 2 * student.smart::INT - course.hard::INT, cuts: [-1, 0, 1]}}
      top: {value: grade > course.middle}
"""

LEAGUE = """
classes:
  Team:
    sql: SELECT DISTINCT home AS id FROM game
    attributes:
      strength: {states: {from: -4, to: 4}, p: {weights: "exp(-pow(state, 2) / 8)"}}
      points:
        value: >
          sum(CASE home_games.result WHEN 'home' THEN 3 WHEN 'draw' THEN 1 ELSE 0 END)
          + sum(CASE away_games.result WHEN 'away' THEN 3 WHEN 'draw' THEN 1 ELSE 0 END)
      rank: {value: 1 + count_if(Team.points > points)}
  Game:
    table: game
    references: {host: {to: Team, via: home, inverse: home_games}, guest: {to: Team, via: away, inverse: away_games}}
    attributes:
      result:
        states: [away, draw, home]
        observed: CASE sign(home_goals - away_goals) WHEN 1 THEN 'home' WHEN 0 THEN 'draw' WHEN -1 THEN 'away' END
        p: {ordered_logit: 0.3 + 0.35 * (host.strength - guest.strength), cuts: [-0.6, 0.6]}
"""


@pytest.mark.parametrize(
    ("united", "divided", "alike", "unlike"), [(0.99, 0.3, 0.5, 0.49), (0.9999, 0.5, 0.5, 0.5)], ids=["seen", "blind"]
)
def test_common_cause_of_many_latent_variables_matches_closed_form(open_model, united, divided, alike, unlike):
    def compute_likelihood(p):
        return sum(comb(40, k) * p**k * (1 - p) ** (40 - k) * (unlike / alike) ** (k * (40 - k)) for k in range(41))

    result = open_model(VOTERS % (united, divided, alike, unlike)).query("Town[1].united")
    expected = compute_likelihood(united) / (compute_likelihood(united) + compute_likelihood(divided))
    assert result.error.max() <= 0.01
    assert get_probability(result) == approx(expected, abs=2 * result.error.max())


def test_symmetric_modes_have_equal_weight(open_model):
    result = open_model(VOTERS % (0.5, 0.5, 0.9, 0.1)).query("Voter[0].yes")
    assert get_probability(result) == approx(0.5, abs=0.02)


def test_oversized_exact_plan_error_names_largest_factor_scope(open_model):
    message = get_error_message(open_model(VOTERS % (0.5, 0.5, 0.9, 0.1)).query, "Voter[0].yes", method="exact")
    assert "Voter.yes (40)" in message and "method='sample'" in message


def generate_tables(student_count, course_count, courses_per_student):
    """Return random tables in which student 0 always has the top grade. The model does not read the grade column
    `drawn`.
    """
    rng = np.random.default_rng(1)
    course_ids = np.concatenate(
        [rng.choice(course_count, courses_per_student, replace=False) for _ in range(student_count)]
    )
    entry = pd.DataFrame(
        {
            "s": np.repeat(range(student_count), courses_per_student),
            "c": course_ids,
            "drawn": rng.integers(1, 5, len(course_ids)),
        }
    )
    entry.loc[entry.s == 0, "drawn"] = 4
    row_counts = {"student": student_count, "course": course_count}
    return {"entry": entry, **{name: pd.DataFrame({"id": range(size)}) for name, size in row_counts.items()}}


@pytest.mark.parametrize(("student_count", "courses_per_student"), [(300, 4), (100, 12)])
def test_observed_avg_is_evidence(open_model, student_count, courses_per_student):
    tables = generate_tables(student_count, 40, courses_per_student)
    tables["student"]["gpa"] = tables["entry"].groupby("s").drawn.mean()
    # The best grade is at least 0.73 / 0.27 times as likely from a smart student, so four give odds of 36 to 1.
    assert get_probability(open_model(UNIVERSITY, db=tables).query("Student[0].smart", tolerance=0.03)) > 0.94


def test_observed_comparison_with_median_is_evidence(open_model):
    tables = generate_tables(12, 4, 3)
    entry = tables["entry"]
    entry["top"] = entry.drawn > entry.groupby("c").drawn.transform("median")
    assert get_probability(open_model(UNIVERSITY, db=tables).query("Student[0].smart", tolerance=0.05)) > 0.6


@pytest.mark.skipif(not FOOTBALL.exists(), reason="the football results are absent")
def test_conditioning_on_rank_matches_joint_query(open_model):
    league = open_model(LEAGUE, db={"game": pd.read_csv(FOOTBALL)})
    city, arsenal = "Team['Manchester City FC'].rank", "Team['Arsenal FC'].rank"
    joint = get_distribution(league.query(f"({city} = 1, {arsenal} = 1)", tolerance=0.003))
    expected = joint["(true, true)"] / (joint["(true, true)"] + joint["(true, false)"])
    result = league.query(f"{arsenal} = 1", given=f"{city} = 1", tolerance=0.02)
    assert get_probability(result) == approx(expected, abs=0.05)
    assert "impossible evidence" in get_error_message(league.query, city, given=f"{arsenal} = 21", max_seconds=5)


def test_long_chain_without_evidence_uses_ancestral_sampling(open_model):
    loaded_model = open_model("""
        classes:
          Day:
            sql: SELECT range * 37 % 500 AS id, CASE WHEN range > 0 THEN (range - 1) * 37 % 500 END AS p FROM range(500)
            references: {previous: {to: Day, via: p, fill: none}}
            attributes: {broken: {p: [{previous.broken: 1}, {else: 0.002}]}}
    """)
    result = loaded_model.query(f"Day[{499 * 37 % 500}].broken", method="sample")
    assert get_probability(result) == approx(1 - 0.998**500, abs=0.02)
