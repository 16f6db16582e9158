"""`explain` and `map` on races whose weights have too many totals for a variable."""

import numpy as np
import pytest
from scipy.integrate import quad

import prmdb

RUNNER_COUNT, PACES = 30, np.arange(-2, 3)
PRIOR = np.exp(-(PACES**2) / 2) / np.exp(-(PACES**2) / 2).sum()


def open_races(*winners):
    return prmdb.from_yaml(f"""
        classes:
          Runner:
            sql: SELECT range AS id FROM range({RUNNER_COUNT})
            attributes:
              pace: {{states: {{from: -2, to: 2}}, p: {{weights: exp(-state * state / 2)}}}}
          Race:
            rows: {[{"id": index, "winner_id": winner} for index, winner in enumerate(winners)]}
            references:
              winner: {{to: Runner, via: winner_id, fill: {{among: Runner, weight: exp(candidate.pace)}}}}
        """)


def test_explain_retracts_each_stored_winner_of_a_large_race():
    def compute_density(time):
        return np.exp(2 - time * np.exp(2)) * (PRIOR @ np.exp(-time * np.exp(PACES))) ** (RUNNER_COUNT - 1)

    result = open_races(3, 4).explain("Runner[3].pace = 2", candidate="Runner[4].pace")
    effects = result.query("kind == 'without' and state == 'true'").set_index("variable")
    assert effects.value.to_dict() == {"Race[0].winner": "3", "Race[1].winner": "4"}
    fastest_given_win = RUNNER_COUNT * PRIOR[-1] * quad(compute_density, 0, 1)[0]
    # By symmetry, the losers share the remaining expected number of the fastest runners.
    fastest_given_loss = (RUNNER_COUNT * PRIOR[-1] - fastest_given_win) / (RUNNER_COUNT - 1)
    assert effects.probability.tolist() == pytest.approx([fastest_given_loss, fastest_given_win])


def test_map_assigns_the_paces_of_a_large_race():
    scores = np.log(PRIOR) + PACES - np.log(np.exp(PACES) + RUNNER_COUNT - 1)
    expected = ["0"] * RUNNER_COUNT
    expected[3] = str(PACES[scores.argmax()])
    assert open_races(3).map("Runner.pace").state.tolist() == expected
