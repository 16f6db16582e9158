"""The reported error of a sampled delta has about 95% coverage, for observations and interventions."""

import pandas as pd
import pytest

from oracle import loopy
from oracle.case import Edits
from oracle.enumeration import EnumerationOracle
from oracle.expressions import AttributeRead, Constant, apply_operator
from oracle.runner import CaseRunner, get_seeds
from oracle.values import format_label
from scenarios.batches import COLUMNS

GAME, TEAM = AttributeRead.of("Game", (0, 1), "result"), AttributeRead.of("Team", (2,), "strength")


def build_observations(case):
    """Return observations of a leaf (likelihood weighting) and of a parent (rejection sampling)."""
    results = case.classes["Game"].attributes["result"].states
    observed_states = [*((GAME, state) for state in results), (TEAM, 0), (TEAM, 1)]
    return [
        ("observe", target, state, Edits(given=[apply_operator("=", target, Constant(state))]))
        for target, state in observed_states
    ]


def build_interventions(case):
    played = AttributeRead.of("Game", (2, 3), "result")
    do_scenarios = [("do", TEAM, state, Edits(do={TEAM: state})) for state in (-1, 2)]
    return [*do_scenarios, ("forget", played, None, Edits(forget=[played]))]


@pytest.mark.seeded
# An intervention's error includes a bound of 3/N on unsampled worlds, which widens the intervals of a short run, so its
# tolerance is small. The rows of one run share their baseline, so its coverage has a standard deviation of about 0.08.
# A scenario is sampled with the next seed, so consecutive seeds would give dependent runs.
@pytest.mark.parametrize(
    ("scenarios", "tolerance", "seeds"),
    [(build_observations, 0.02, get_seeds(12)), (build_interventions, 0.004, [100 * seed for seed in get_seeds(36)])],
    ids=["observations", "interventions"],
)
def test_95_percent_intervals_cover_true_delta(scenarios, tolerance, seeds, tmp_path):
    case, targets = loopy.build_league_case()
    before, lines, after = EnumerationOracle(case).query(targets), [], []
    for index, (action, target, state, edits) in enumerate(scenarios(case)):
        key, value = ", ".join(map(str, target.path.key)), None if state is None else format_label(state)
        lines.append((index, action, target.path.start, key, target.name, value))
        after.append(EnumerationOracle(case, edits).query(targets))
    is_covered, frame = [], pd.DataFrame(lines, columns=COLUMNS)
    with CaseRunner(case, tmp_path, "several").annotate_failures() as trial:
        for seed in seeds:
            for row in trial.whatif(frame, targets, Edits(), method="sample", tolerance=tolerance, seed=seed):
                delta = after[row.scenario][row.variable][row.state] - before[row.variable][row.state]
                assert row.method == "sampled" and 0 < row.error <= tolerance
                is_covered.append(abs(row.delta - delta) <= row.error)
    assert 0.91 <= sum(is_covered) / len(is_covered) <= 0.99
