"""Errors of reweighted and filtered estimates hold where a scenario makes a rare state likely.

The oracle enumerates a small network of Boolean variables: cause -> link0 -> link1 ... -> three tests.
"""

import itertools
import math

import numpy as np
import pandas as pd
import pytest

import prmdb
from scenarios.batches import COLUMNS

TOLERANCE = 0.02
TESTS = ["test0", "test1", "test2"]


def build_network(prior, link_count, sensitivity=0.95, false_positive_rate=0.01, clean_rate=None):
    """Map each variable to its parent, and its probabilities when that is true and false."""
    network, parent = {"cause": (None, prior, prior), "strong": ("cause", 0.9, 0.5)}, "cause"
    for index in range(link_count):
        network[f"link{index}"], parent = (parent, 0.9, prior / 4), f"link{index}"
    network |= dict.fromkeys(TESTS, (parent, sensitivity, false_positive_rate))
    return network if clean_rate is None else network | {"clean": (parent, clean_rate, 0.99)}


def compute_probability(network, event, evidence):
    weights = {False: 0.0, True: 0.0}
    for states in itertools.product((False, True), repeat=len(network)):
        world = dict(zip(network, states, strict=True))
        if evidence.items() <= world.items():
            rates = {name: high if world.get(parent) else low for name, (parent, high, low) in network.items()}
            weight = math.prod(rate if world[name] else 1 - rate for name, rate in rates.items())
            weights[event.items() <= world.items()] += weight
    return weights[True] / sum(weights.values())


def open_model(directory, network, evidence, row_count=1):
    columns = "".join(f", {value} AS {name}" for name, value in evidence.items())
    lines = [
        "classes:",
        "  Player:",
        f"    sql: SELECT range AS id{columns} FROM range({row_count})",
        "    attributes:",
    ]
    for name, (parent, high, low) in network.items():
        rule = f"[{{{parent}: {high:.12f}}}, {{else: {low:.12f}}}]" if parent else f"{high:.12f}"
        lines.append(f"      {name}: {{p: {rule}}}")
    (directory / "model.yaml").write_text("\n".join(lines))
    return prmdb.open(directory / "model.yaml")


def build_scenarios(scenarios):
    lines = [
        (index, "observe", "Player", "0", name, str(value).lower())
        for index, observations in enumerate(scenarios)
        for name, value in observations.items()
    ]
    return pd.DataFrame(lines, columns=COLUMNS)


def assert_errors_hold(estimates):
    deviations, errors = np.array([(abs(value - expected), error) for value, expected, error in estimates]).T
    assert np.mean(deviations <= errors) >= 0.85
    assert (deviations <= 2.5 * errors).all()


SCENARIOS = [
    *(dict.fromkeys(TESTS[:count], True) for count in (1, 2, 3)),
    {"test0": True, "test1": True, "test2": False},
    dict.fromkeys([*TESTS, "strong"], True),
    {"cause": True, "test0": False},
]


@pytest.mark.parametrize(
    ("prior", "link_count", "false_positive_rate"),
    [(1e-5, 0, 0.01), (1e-5, 3, 0.01), (3e-4, 1, 0.01), (3e-3, 2, 0.05), (1e-6, 1, 0)],
)
def test_whatif_errors_hold_when_a_rare_cause_becomes_likely(tmp_path, prior, link_count, false_positive_rate):
    network, estimates = build_network(prior, link_count, false_positive_rate=false_positive_rate), []
    model, targets = open_model(tmp_path, network, {}), ["Player[0].cause", "Player[0].strong"]
    for seed in range(3):
        frame = model.whatif(build_scenarios(SCENARIOS), targets, method="sample", tolerance=TOLERANCE, seed=seed)
        assert len(frame) == 4 * len(SCENARIOS) and frame.error.max() <= TOLERANCE
        for row in frame[frame.state == "true"].itertuples():
            event = {row.variable.split(".")[1]: True}
            before, after = (
                compute_probability(network, event, observed) for observed in ({}, SCENARIOS[int(row.scenario)])
            )
            estimates.append((row.delta, after - before, row.error))
    assert_errors_hold(estimates)


def test_whatif_reweights_ordinary_scenarios_without_a_replay(tmp_path, monkeypatch):
    monkeypatch.delattr("prmdb.scenarios.reevaluation.ScenarioEvaluator.evaluate_scenarios")
    network = build_network(0.3, 1, sensitivity=0.7, false_positive_rate=0.2)
    frame = open_model(tmp_path, network, {}).whatif(build_scenarios(SCENARIOS), "Player[0].link0", method="sample")
    rows, event = frame[frame.state == "true"], {"link0": True}
    expected = [
        compute_probability(network, event, observed) - compute_probability(network, event, {})
        for observed in SCENARIOS
    ]
    assert (abs(rows.delta - expected) <= 2 * rows.error).all()


def collect_leave_one_out_estimates(model, network, evidence, seed):
    frame = model.explain("Player[0].cause", top=10, method="sample", tolerance=TOLERANCE, seed=seed)
    rows = frame[(frame.kind == "without") & (frame.state == "true")].set_index("variable")
    assert rows.error.max() <= TOLERANCE
    baseline = compute_probability(network, {"cause": True}, evidence)
    for name in evidence:
        others = {other: value for other, value in evidence.items() if other != name}
        expected = compute_probability(network, {"cause": True}, others) - baseline
        if (variable := f"Player[0].{name}") in rows.index:
            yield rows.delta[variable], expected, rows.error[variable]
        else:
            assert expected == pytest.approx(0, abs=1e-12), f"{variable} matters, but has no row"


@pytest.mark.parametrize(
    ("prior", "link_count", "clean_rate", "evidence"),
    [
        (0.3, 0, 1e-5, {"clean": True, "strong": True}),
        (0.3, 0, 0, {"clean": True, "strong": True}),
        (0.3, 3, 1e-6, {"clean": True, "strong": False}),
        (0.3, 1, 2e-3, {"clean": True, "test0": False}),
        # The cause is rare both with all the evidence and with none.
        (1e-5, 1, 1e-7, dict.fromkeys(["clean", *TESTS], True)),
        # The observation has observed children, which make its other state likely.
        (0.01, 1, None, {"link0": False, **dict.fromkeys(TESTS, True)}),
    ],
)
def test_explain_errors_hold_when_an_observation_excludes_a_state(tmp_path, prior, link_count, clean_rate, evidence):
    network = build_network(prior, link_count, clean_rate=clean_rate)
    model = open_model(tmp_path, network, evidence)
    assert_errors_hold(
        [estimate for seed in range(4) for estimate in collect_leave_one_out_estimates(model, network, evidence, seed)]
    )


@pytest.mark.parametrize("clean_rate", [0, 1e-6])
def test_explain_shares_one_run_among_observations_that_exclude_a_state(tmp_path, monkeypatch, clean_rate):
    monkeypatch.delattr("prmdb.explain.leave_one_out.LeaveOneOutEffects._evaluate_independently")
    network = {"cause": (None, 0.05, 0.05), "clean": ("cause", clean_rate, 0.99)}
    model, estimates = open_model(tmp_path, network, {"clean": True}, row_count=30), []
    for seed in range(3):
        frame = model.explain("bool_or(Player.cause)", top=30, method="sample", tolerance=TOLERANCE, seed=seed)
        rows = frame[(frame.kind == "without") & (frame.state == "true")]
        assert len(rows) == 30
        estimates += [(row.delta, 0.05, row.error) for row in rows.itertuples()]
    assert_errors_hold(estimates)


@pytest.mark.parametrize("prior", [1e-4, 3e-3, 0.3])
def test_sampled_information_errors_hold_for_a_rare_cause(tmp_path, prior):
    network, estimates = build_network(prior, 1), []
    model = open_model(tmp_path, network, {})
    for seed in range(4):
        frame = model.explain("Player[0].cause", method="sample", tolerance=TOLERANCE, seed=seed)
        rows = frame[frame.kind == "next"].set_index("variable")
        for name in network.keys() - {"cause"}:
            expected = 0
            for cause, state in itertools.product((False, True), repeat=2):
                events = {"cause": cause, name: state}, {"cause": cause}, {name: state}
                joint, first, second = (compute_probability(network, event, {}) for event in events)
                expected += joint * math.log2(joint / first / second)
            variable = f"Player[0].{name}"
            estimates.append((rows.bits.get(variable, 0), expected, rows.error.get(variable, TOLERANCE)))
    assert_errors_hold(estimates)


@pytest.mark.parametrize(("prior", "link_count"), [(1e-5, 2), (3e-3, 0)])
def test_simulate_errors_hold_when_a_rare_cause_becomes_likely(tmp_path, prior, link_count):
    network, estimates = build_network(prior, link_count, false_positive_rate=0.03), []
    model, scenarios = open_model(tmp_path, network, {}), SCENARIOS[:3]
    for seed in range(3):
        frame = model.simulate("SELECT cause FROM Player", scenarios=build_scenarios(scenarios), worlds=4000, seed=seed)
        rows = frame[frame.cause.eq(False)]
        assert len(rows) == len(scenarios)
        for row, observations in zip(rows.itertuples(), scenarios, strict=True):
            before, after = (
                compute_probability(network, {"cause": False}, observed) for observed in ({}, observations)
            )
            estimates.append((row.delta, after - before, row.error))
    assert_errors_hold(estimates)


def test_whatif_error_covers_a_computed_state_that_no_matching_world_has(tmp_path):
    network, missing_count = {"cause": (None, 0.02, 0.02), "strong": ("cause", 0.001, 0.0002)}, 0
    network["test0"] = ("cause", 0.5, 0.5)
    model, scenarios = open_model(tmp_path, network, {}), build_scenarios([{"cause": True}])
    expected = 0.001 - compute_probability(network, {"strong": True}, {})
    for seed in range(4):
        frame = model.whatif(scenarios, "count_if(Player.strong)", method="sample", seed=seed)
        (row,) = frame[frame.state == "1"].itertuples()
        missing_count += row.probability == 0
        assert abs(row.delta - expected) <= row.error
    assert missing_count > 0
