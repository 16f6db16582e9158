"""Choices among too many candidates for a table over their pairs, or over the total of their weights."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import quad

from prmdb import PrmdbError, RefusedError

RACE = """
    Runner:
      sql: SELECT range AS id, CASE WHEN range = 0 THEN 2 END AS pace FROM range(%d)
      attributes: {pace: {states: {from: -2, to: 2}, p: {weights: 1}}}
    Race:
      rows: [{id: 1, winner_id: %s}]
      references: {winner: {to: Runner, via: winner_id, fill: {among: Runner, weight: exp(candidate.pace)}}}
"""
WEIGHTS = np.exp(np.arange(-2, 3))


def compute_win_probability(weight, known_total, rival_count, end=1):
    """Integrate, adaptively, the chance that `weight` beats `known_total` and rivals whose weights are `WEIGHTS`."""

    def compute_density(time):
        return weight * np.exp(-time * (weight + known_total)) * np.exp(-time * WEIGHTS).mean() ** rival_count

    return quad(compute_density, 0, end, epsabs=1e-14, points=[0.01, 0.1, 0.9])[0]


def test_race_of_a_hundred_runners_is_exact(open_classes):
    result = open_classes(RACE % (100, "null")).query("Race[1].winner", method="exact")
    assert result.probability[0] == pytest.approx(compute_win_probability(WEIGHTS[-1], 0, 99), rel=1e-9)


def test_stored_winner_of_many_is_evidence_until_a_scenario_sets_it(open_classes):
    model = open_classes(RACE % (100, 1))
    likelihoods = np.array([compute_win_probability(weight, WEIGHTS[-1], 98) for weight in WEIGHTS])
    result = model.query("Runner[1].pace", method="exact")
    assert list(result.probability) == pytest.approx(likelihoods / likelihoods.sum(), rel=1e-9)
    line = {"scenario": "fixed", "action": "do", "class": "Race", "key": "1", "attribute": "winner", "value": "1"}
    result = model.whatif(pd.DataFrame([line]), "Runner[1].pace")
    assert list(result.query("scenario == 'fixed'").probability) == pytest.approx([0.2] * 5)


def test_race_is_exact_under_interventions_outside_the_range_of_its_weights(open_classes):
    text = """
    Runner:
      sql: SELECT range AS id FROM range(30)
      attributes: {pace: {states: {from: -2, to: 2}, p: {weights: 1}}, effort: {value: 1 + 0 * pace}}
    Race:
      rows: [{id: 1, winner_id: 0}]
      references:
        winner: {to: Runner, via: winner_id, fill: {among: Runner, weight: candidate.effort * exp(candidate.pace)}}
    """
    model = open_classes(text)
    likelihoods = np.array([compute_win_probability(weight, 0, 29, end=40) for weight in WEIGHTS])
    result = model.query("Runner[0].pace", do="Runner.effort = 0.002")
    assert list(result.probability) == pytest.approx(likelihoods / likelihoods.sum(), rel=1e-9)
    result = model.query("Race[1].winner IS NULL", do="Runner.effort = 0", forget="Race.winner")
    assert result.probability.iloc[-1] == pytest.approx(1) and result.state.iloc[-1] == "true"
    with pytest.raises(PrmdbError, match="beyond the range of its formula"):
        model.query("Runner[0].pace", do="Runner.effort = 0.0000001")


def test_attribute_of_one_of_a_thousand_candidates_fits_memory_limit(open_classes):
    model = open_classes("""
        Teacher:
          sql: SELECT range AS id, 1 + range % 3 AS hours FROM range(1000)
          attributes: {good: {p: 0.25 * hours}}
        Course:
          rows: [{id: 1, liked: true}]
          references: {teacher: {to: Teacher, fill: {among: Teacher, weight: candidate.hours}}}
          attributes: {liked: {p: CASE WHEN teacher.good THEN 0.9 ELSE 0.3 END}}
    """)
    hours = 1 + np.arange(1000) % 3
    masses = hours * (0.3 + 0.6 * 0.25 * hours)
    result = model.query("Course[1].teacher", method="exact", memory_limit="300MB")
    assert list(result.probability) == pytest.approx(masses / masses.sum(), rel=1e-9)


def test_real_weights_give_the_mean_share(open_classes):
    model = open_classes(
        RACE.replace("states: {from: -2, to: 2}, p: {weights: 1}", "p: {normal: 0, sd: 1}") % (5, "null")
    )
    rivals = np.exp(np.random.default_rng(0).normal(size=(100_000, 4))).sum(axis=1)
    result = model.query("Race[1].winner", tolerance=0.01)
    assert result.probability[0] == pytest.approx((1 / (1 + rivals / WEIGHTS[-1])).mean(), abs=0.02)


GENERIC_RUNNERS = """
    Runner: {attributes: {fast: {p: 0.5}}}
    Race: {rows: [{id: 1}], references: {runners: {to: Runner, count: 3}}}
    Medal:
      rows: [{id: gold, race_id: 1}, {id: silver, race_id: 1}]
      references:
        race: {to: Race, via: race_id}
        holder: {to: Runner, inverse: medals, fill: {among: race.runners, distinct: true}}
"""


def test_distinct_applies_to_generic_candidates(open_classes):
    result = open_classes(GENERIC_RUNNERS).query("Medal[gold].holder.fast = Medal[silver].holder.fast")
    assert list(result.probability) == pytest.approx([0.5, 0.5])


def test_inverse_of_a_generic_candidate_is_refused(open_classes):
    with pytest.raises(RefusedError, match="the inverse of holder cannot be listed"):
        open_classes(GENERIC_RUNNERS).query("count(Race[1].runners.medals)")


def open_uneven_race(open_classes, exponent, frequency=""):
    return open_classes(f"""
        Runner:
          rows: [{{id: 1}}, {{id: 2}}]
          attributes: {{fit: {{p: 0.5}}}}
        Race:
          rows: [{{id: 1, winner_id: 1, n: 1}}]
          {frequency}
          references:
            winner:
              to: Runner
              via: winner_id
              fill: {{among: Runner, weight: exp(1 - {exponent} * (NOT candidate.fit)::INT)}}
    """)


@pytest.mark.parametrize("exponent", [26, 40])
def test_weights_of_very_different_sizes_keep_their_digits(open_classes, exponent):
    result = open_uneven_race(open_classes, exponent).query("Runner[1].fit")
    assert result.probability.tolist() == pytest.approx([0.25, 0.75], rel=1e-9)


def test_total_weight_that_would_lose_digits_is_refused(open_classes):
    result = open_uneven_race(open_classes, 12, "frequency: n").query("Runner[1].fit")
    assert result.probability[1] == pytest.approx(0.25 + 0.5 / (1 + math.exp(-12)), rel=1e-9)
    with pytest.raises(RefusedError, match="span too many digits"):
        open_uneven_race(open_classes, 26, "frequency: n").query("Runner[1].fit")
