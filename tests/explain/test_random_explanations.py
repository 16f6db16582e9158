"""On random models, `explain` matches leave-one-out inference by enumeration."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from pytest import approx

import prmdb
from oracle import loopy
from oracle.case import Edits
from oracle.enumeration import EnumerationOracle, OracleNetwork, expand_target
from oracle.expressions import AttributeRead
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import EXACT_TOLERANCE, CaseRunner, get_seeds
from oracle.values import format_label

TOLERANCE = 0.02


def generate_random_query(family, seed):
    generator = CaseGenerator(seed, FAMILIES[family]._replace(most_worlds=100))
    edits = generator.edits()
    oracle = EnumerationOracle(generator.case, edits)
    targets = [
        candidate for target in generator.targets() for candidate in expand_target(oracle.network.instances, target)
    ]
    generator.rng.shuffle(targets)
    # One in four may be certain, or observed itself.
    prefers_uncertain = generator.rng.random() < 0.75
    target = max(
        targets,
        key=lambda candidate: (
            prefers_uncertain and max(oracle.compute_distribution(candidate).values()) < 1 - EXACT_TOLERANCE
        ),
    )
    return generator.case, target, edits


def format_variable_name(variable):
    """Format `variable` as results do, quoting a key only where necessary."""
    root, key, attribute = variable
    parts = (
        text
        if text.replace("_", "").replace("-", "").replace(".", "").isalnum()
        else "'" + text.replace("'", "''") + "'"
        for text in map(format_label, key)
    )
    return f"{root}[{', '.join(parts)}].{attribute}"


def compute_leave_one_out(case, target, edits):
    """Return the distribution of `target` without each observation, keyed by the observation's name."""
    edits_by_observation = {
        format_variable_name(variable): (node, replace(edits, forget=[*edits.forget, AttributeRead.of(*variable)]))
        for variable, node in OracleNetwork(case, edits).nodes.items()
        if node.observed is not None
    }
    for condition in edits.given:
        edits_by_observation[f"--given {condition}"] = (
            None,
            replace(edits, given=[other_condition for other_condition in edits.given if other_condition != condition]),
        )
    for text in edits.to_keywords().get("likelihood", ()):
        edits_by_observation[f"--likelihood {text}"] = None, replace(edits, likelihood={})
    return {
        name: EnumerationOracle(case, reduced_edits).compute_distribution(target)
        for name, (_, reduced_edits) in edits_by_observation.items()
    }


def compute_entropy(weights):
    total = math.fsum(weights.values())
    return -math.fsum(weight / total * math.log2(weight / total) for weight in weights.values())


def compute_information_gains(oracle, target):
    evaluate_target, bits = oracle.network.ground(target), {}
    for variable in oracle.network.nodes:
        target_weights, variable_weights, joint_weights = Counter(), Counter(), Counter()
        for world, weight in oracle.worlds:
            for counter, key in (
                (target_weights, evaluate_target(world)),
                (variable_weights, world[variable]),
                (joint_weights, (evaluate_target(world), world[variable])),
            ):
                counter[key] += weight
        bits[format_variable_name(variable)] = (
            compute_entropy(target_weights) + compute_entropy(variable_weights) - compute_entropy(joint_weights)
        )
    return bits


def assert_matches_enumeration(case, target, edits, trial, get_tolerance, **options):
    frame = prmdb.open(trial.model).explain(str(target), top=10_000, **edits.to_keywords(), **options)
    assert not [note for note in frame.attrs["notes"] if "Not ranked" in note or "not known" in note]
    answer, without, next_rows = (frame[frame.kind == kind] for kind in ("answer", "without", "next"))
    oracle = EnumerationOracle(case, edits)
    baseline, expected = oracle.compute_distribution(target), compute_leave_one_out(case, target, edits)
    assert answer.probability.sum() == approx(1)
    for row in answer.itertuples():
        assert row.probability == approx(baseline.get(row.state, 0), abs=get_tolerance(row)), row

    assert set(without.variable) <= expected.keys()
    for name, distribution in expected.items():
        rows = {row.state: row for row in without[without.variable == name].itertuples()}
        for state in {*baseline, *distribution, *rows}:
            delta = distribution.get(state, 0) - baseline.get(state, 0)
            row = rows.get(state)
            assert (row.delta if row else 0) == approx(delta, abs=get_tolerance(row)), (name, state, row)
    shifts = without.delta.abs().groupby(without.variable, sort=False).sum()
    assert (shifts.diff().dropna() <= 1e-8).all()
    stored = without[without.value.notna()]
    assert all(path.endswith(name) for name, path in zip(stored.variable, stored.path, strict=True))

    bits = compute_information_gains(oracle, target)
    for row in next_rows.itertuples():
        assert row.bits == approx(bits[row.variable], abs=get_tolerance(row)), row
    assert (next_rows.bits.diff().dropna() <= 1e-11).all()
    # An unlisted variable is independent of the target, is the target, or is an alias of a listed variable.
    for name, expected_bits in bits.items():
        listed = [(0, None), (compute_entropy({state: p for state, p in baseline.items() if p}), None)]
        listed += [(row.bits, row) for row in next_rows.itertuples()]
        assert any(abs(expected_bits - value) <= get_tolerance(row) for value, row in listed), name
    return frame


def get_exact_tolerance(row):
    assert row is None or (row.method, row.error) == ("exact", 0)
    return EXACT_TOLERANCE


def get_sampled_tolerance(row):
    assert row is None or row.error <= TOLERANCE
    return TOLERANCE / 2 if row is None else 3 * row.error + TOLERANCE / 10


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
@pytest.mark.parametrize("family", FAMILIES)
def test_exact_explanations_equal_enumeration(family, seed, tmp_path):
    case, target, edits = generate_random_query(family, seed)
    with CaseRunner(case, tmp_path, seed).annotate_failures() as trial:
        assert_matches_enumeration(case, target, edits, trial, get_exact_tolerance)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"sampled{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["chains", "zeros", "aggregates", "subclasses"])
def test_sampled_explanations_match_enumeration_within_error(family, seed, tmp_path):
    case, target, edits = generate_random_query(family, seed)
    with CaseRunner(case, tmp_path, seed).annotate_failures() as trial:
        assert_matches_enumeration(
            case, target, edits, trial, get_sampled_tolerance, method="sample", tolerance=TOLERANCE
        )


def test_sampled_league_does_not_rerun_inference_per_observation(tmp_path, monkeypatch):
    case, _ = loopy.build_league_case()
    monkeypatch.delattr("prmdb.explain.leave_one_out.LeaveOneOutEffects._evaluate_independently")
    target = AttributeRead.of("Game", (0, 1), "result")
    frame = assert_matches_enumeration(
        case,
        target,
        Edits(),
        CaseRunner(case, tmp_path, 0),
        get_sampled_tolerance,
        method="sample",
        tolerance=TOLERANCE,
    )
    assert frame[frame.kind == "without"].variable.nunique() == 19
