"""Simulated scenario probabilities match closed-form results, with both reused and resampled worlds."""

import pandas as pd
import pytest

import prmdb

COLUMNS = ["scenario", "action", "class", "key", "attribute", "value"]
RAINS = "SELECT id FROM lawn WHERE rain"
BASELINE = {1: 9 / 13, 2: 0.2, 3: 1 / 37, 4: 0.2}
# The lines of each scenario, and the probabilities of rain that differ from the baseline's.
SCENARIOS = {
    "seen": ([("observe", "Garden", 2, "wet", "true")], {2: 9 / 13}),
    "two seen": (
        [("observe", "Garden", 2, "wet", "false"), ("observe", "Garden", 4, "rain", "true")],
        {2: 1 / 37, 4: 1},
    ),
    "uncommon": ([("observe", "Garden", 3, "rain", "true")], {3: 1}),
    "rare": ([("observe", "Garden", 4, "flooded", "true")], {4: 1}),
    "as stored": ([("observe", "Garden", 1, "wet", "true")], {}),
    "replaced": ([("observe", "Garden", 1, "wet", "false")], {1: 1 / 37}),
    "never": ([("observe", "Garden", 2, "flooded", "true")], None),
    "at odds": ([("observe", "Garden", 4, "flooded", "true"), ("observe", "Garden", 4, "rain", "false")], None),
    "done": ([("do", "Garden", 1, "wet", "true")], {1: 0.2}),
    "forgotten": ([("forget", "Garden", 3, "wet", None)], {3: 0.2}),
    "wetter": ([("set", None, None, "chance", "0.5")], {1: 0.9, 2: 0.5, 3: 0.1, 4: 0.5}),
    "added": ([("add", "Garden", 5, "size", "50")], {5: 0.2}),
    "removed": ([("remove", "Garden", 1, None, None)], {1: 0}),
}


def build_scenarios(*names):
    return pd.DataFrame([(name, *line) for name in names for line in SCENARIOS[name][0]], columns=COLUMNS)


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_every_action(lawns, method):
    frame = lawns.simulate(RAINS, scenarios=build_scenarios(*SCENARIOS), worlds=4000, method=method)
    assert list(frame) == ["scenario", "id", "baseline", "probability", "delta", "error", "method"]
    assert frame.scenario.unique().tolist() == list(SCENARIOS)
    for name, rows in frame.groupby("scenario"):
        if (changed := SCENARIOS[name][1]) is None:
            assert rows.method.tolist() == ["impossible"]
            assert rows.drop(columns=["scenario", "method"]).isna().all(axis=None)
            continue
        expected = BASELINE | changed
        assert sorted(rows.id) == sorted(expected)
        for row in rows.itertuples():
            assert row.delta == pytest.approx(expected[row.id] - BASELINE.get(row.id, 0), abs=2.5 * row.error), name
            assert row.probability - row.baseline == row.delta
            assert 0 < row.error < 0.07


def test_observations_reuse_baseline_worlds_unless_rare(lawns):
    notes = " ".join(
        lawns.simulate(RAINS, scenarios=build_scenarios("seen", "two seen", "rare"), worlds=4000).attrs["notes"]
    )
    assert "from those worlds: 2," in notes
    assert "separately: 1," in notes


def test_extra_worlds_are_sampled_for_rejection(lawns):
    notes = lawns.simulate(RAINS, scenarios=build_scenarios("seen"), worlds=100).attrs["notes"]
    assert len(notes) == 2
    assert int(notes[1].split("each from ")[1].split()[0]) >= 200


def test_common_random_numbers_reduce_delta_error(lawns):
    perturbation = pd.DataFrame([("nudged", "set", None, None, "chance", "0.21")], columns=COLUMNS)
    sql = "SELECT rain FROM lawn WHERE id = 2"
    assert lawns.simulate(sql, scenarios=perturbation).error.max() < lawns.simulate(sql).error.max() / 2


def test_scenario_irrelevant_to_query_is_still_checked(lawns):
    frame = lawns.simulate(
        "SELECT count(*) AS lawns FROM lawn", scenarios=build_scenarios("at odds", "seen", "removed")
    )
    assert frame.method.tolist()[0] == "impossible"
    assert frame.iloc[1:, :-2].to_numpy().tolist() == [
        ["seen", 4, 1, 1, 0],
        ["removed", 3, 0, 1, 1],
        ["removed", 4, 1, 0, -1],
    ]
    assert set(frame.method[1:]) == {"exact"}


def test_given_holds_in_every_scenario(lawns):
    frame = lawns.simulate(RAINS, scenarios=build_scenarios("seen", "done"), given="Garden[4].rain", worlds=500)
    assert frame[frame.id == 4].probability.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [(("observe", "Garden", 2, "wett", "true"), "row 1"), (("set", None, None, "chance", "2"), "scenario odd")],
)
def test_error_identifies_scenario(lawns, line, message):
    with pytest.raises(prmdb.PrmdbError, match=message):
        lawns.simulate(RAINS, scenarios=pd.DataFrame([("odd", *line)], columns=COLUMNS), worlds=100)


def test_ask_lines_are_ignored_with_note(lawns):
    ask_lines = pd.DataFrame([("seen", "ask", "Garden", 4, "rain", None)], columns=COLUMNS)
    without_ask = lawns.simulate(RAINS, scenarios=build_scenarios("seen"), worlds=1000)
    with_ask = lawns.simulate(RAINS, scenarios=pd.concat([build_scenarios("seen"), ask_lines]), worlds=1000)
    assert with_ask.equals(without_ask)
    assert ["`ask`" in " ".join(result.attrs["notes"]) for result in (without_ask, with_ask)] == [False, True]
