"""Hidden discrete variables that are linked to reals, against enumeration, dense algebra and quadrature."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import prmdb
from fixtures.inline_models import write_class, write_model
from oracle.mixtures import generate_mixture_case
from oracle.runner import get_seeds


def get_standardized_errors(frame, expected):
    """Return each estimate's distance from `expected`, in units of its reported error."""
    estimates = frame["mean"] if "probability" not in frame else frame.probability
    if "mean" in frame and "probability" in frame:
        estimates = frame.probability.fillna(frame["mean"])
    return abs(estimates.to_numpy(float) - expected) / frame.error.to_numpy(float)


def assert_errors_hold(frame, expected):
    assert set(frame.method) == {"sampled"}
    assert get_standardized_errors(frame, expected).max() < 2.2


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(3))
def test_enumeration_matches_dense_algebra(open_model, seed):
    case = generate_mixture_case(seed, separation=[2, 20][seed % 2], has_shift=seed % 3 > 0)
    frame = open_model(case.text).query("Unit.kind", "Unit.level", interval=0.8)
    kinds, levels = frame[frame.state.notna()], frame[frame.state.isna()]
    assert set(frame.method) == {"exact"}
    np.testing.assert_allclose(kinds.probability, case.get_kind_probabilities().ravel(), atol=1e-9)
    np.testing.assert_allclose(levels[["mean", "sd"]].T, case.get_level_moments(), atol=1e-8)
    np.testing.assert_allclose(case.compute_level_cdfs(levels.upper.to_numpy(float)), 0.9, atol=1e-8)


@pytest.mark.seeded
def test_chains_cover_enumeration(open_model):
    """The errors of one run are correlated, so coverage is pooled. At seed 3, no chain visits a state of mass 5e-4."""
    errors = []
    for seed, (index, separation) in itertools.product([3 + seed for seed in get_seeds(1)], enumerate((2, 20))):
        case = generate_mixture_case(10 * seed + index, separation=separation, has_shift=index < 1)
        frame = open_model(case.text).query("Unit.kind", "Unit.level", method="sample", tolerance=0.03, seed=seed)
        expected = np.append(case.get_kind_probabilities(), case.get_level_moments()[0])
        errors += list(get_standardized_errors(frame, expected))
    assert np.mean(np.array(errors) <= 1) > 0.8
    assert max(errors) < 2.5


def test_hidden_markov_model_with_real_and_count_emissions_is_exact(open_model):
    rng, count = np.random.default_rng(0), 300
    readings, calls = rng.normal(1, 2, count).round(2), rng.poisson(2, count)
    columns = {"previous_id": [None, *range(count - 1)], "reading": [*readings[:-1], None], "calls": calls}
    attributes = [
        "busy: {p: [{previous.busy: 0.9}, {else: 0.2}]}",
        "reading: {p: [{busy: {normal: 2, sd: 2}}, {else: {student_t: 0, scale: 1, df: 4}}]}",
        "calls: {p: {poisson: CASE WHEN busy THEN 3 ELSE 1 END}}",
        "load: {p: [{busy: {gamma: 5, shape: 2}}, {else: {normal: 1, sd: 1}}]}",
    ]
    model = open_model(
        write_model(write_class("Day", columns, attributes, "previous: {to: Day, via: previous_id, fill: none}"))
    )
    emissions = np.array([stats.t.pdf(readings, 4), stats.norm.pdf(readings, 2, 2)]).T
    emissions[-1] = 1
    emissions *= stats.poisson.pmf(calls[:, None], [1, 3])
    transitions, forward, backward = np.array([[0.8, 0.2], [0.1, 0.9]]), [np.array([1, 0])], [np.ones(2)]
    for emission, later_emission in zip(emissions, emissions[::-1], strict=True):
        forward.append(forward[-1] @ transitions * emission / forward[-1].sum())
        backward.append(transitions @ (later_emission * backward[-1]) / backward[-1].sum())
    expected = np.array(forward[1:]) * backward[-2::-1]
    expected /= expected.sum(axis=1, keepdims=True)
    busy, load = model.query("Day.busy"), model.query("Day.load")
    assert {*busy.method, *load.method} == {"exact"}
    np.testing.assert_allclose(busy.probability, expected.ravel(), atol=1e-9)
    np.testing.assert_allclose(load["mean"], expected @ [1, 5])
    upper = load.upper.to_numpy(float)
    cdfs = np.array([stats.norm.cdf(upper, 1), stats.gamma.cdf(upper, 2, scale=2.5)]).T
    np.testing.assert_allclose((expected * cdfs).sum(axis=1), 0.975)
    both = model.query("Day[0].busy AND Day[0].load > 3")
    assert_errors_hold(both[both.state == "true"], expected[0, 1] * stats.gamma.sf(3, 2, scale=2.5))


@pytest.mark.parametrize(("prior", "count"), [(0.3, 3), (1e-6, 9)])
def test_chains_weigh_distant_modes_that_are_not_gaussian(open_model, prior, count):
    """The modes of `heat` are 20 sds apart, with unequal weights and widths."""
    attributes = [
        f"faulty: {{p: {prior:.6f}}}",
        "heat: {p: [{faulty: {normal: 20, sd: 1}}, {else: {normal: 0, sd: 0.2}}]}",
        "alarms: {p: {poisson: exp(heat / 10)}}",
    ]
    model = open_model(write_model(write_class("Pump", {"alarms": [count]}, attributes)))
    heats = np.linspace(-3, 27, 3001)
    weights = np.array([(1 - prior) * stats.norm.pdf(heats, 0, 0.2), prior * stats.norm.pdf(heats, 20, 1)])
    weights *= stats.poisson.pmf(count, np.exp(heats / 10))
    weights /= weights.sum()
    assert_errors_hold(model.query("Pump.faulty", "Pump.heat"), [*weights.sum(axis=1), weights.sum(axis=0) @ heats])


@pytest.mark.parametrize("prior_mean", [0, 1])
def test_chains_weigh_the_labelings_of_a_mixture(open_model, prior_mean):
    values = np.random.default_rng(1).normal(np.repeat([-10, 10], 20), 1).round(2)
    means = [f"low: {{p: {{normal: {-prior_mean}, sd: 8}}}}", f"high: {{p: {{normal: {prior_mean}, sd: 8}}}}"]
    attributes = ["is_high: {p: 0.5}", "y: {p: {normal: CASE WHEN is_high THEN mix.high ELSE mix.low END, sd: 1}}"]
    points = write_class("Point", {"y": values, "mix_id": [0] * 40}, attributes, "mix: {to: Mix, via: mix_id}")
    # Only the two labelings that split the clusters have any mass.
    labelings = [(values[:20], values[20:]), (values[20:], values[:20])]
    weights = special.softmax(
        [
            stats.multivariate_normal.logpdf(low, np.full(20, -prior_mean), 64 + np.eye(20))
            + stats.multivariate_normal.logpdf(high, np.full(20, prior_mean), 64 + np.eye(20))
            for low, high in labelings
        ]
    )
    expected = weights @ [(high.sum() + prior_mean / 64) / (20 + 1 / 64) for _, high in labelings]
    model = open_model(write_model(write_class("Mix", {}, means), points))
    assert_errors_hold(model.query("Point[0].is_high", "Mix.high", tolerance=0.02), [*weights, expected])


def test_missing_category_of_a_regression_is_exact(open_model):
    groups, ys = ["a", "b", None, "b", None, "a"], np.array([0.1, 2.2, 1.7, 2.9, 0.4, -0.6])
    attributes = [
        "kind: {states: [a, b], p: {a: 0.7, b: 0.3}}",
        "y: {p: {normal: fit.base + CASE WHEN kind = 'b' THEN fit.gain ELSE 0 END, sd: 0.8}}",
    ]
    fit = write_class("Fit", {}, ["base: {p: {normal: 0, sd: 3}}", "gain: {p: {normal: 0, sd: 3}}"])
    rows = write_class("Row", {"kind": groups, "y": ys, "fit_id": [0] * 6}, attributes, "fit: {to: Fit, via: fit_id}")
    weights, gains = [], []
    for first, second in itertools.product([0, 1], repeat=2):
        design = np.array([0, 1, first, 1, second, 0])
        covariance = 9 + 9 * np.outer(design, design) + 0.64 * np.eye(6)
        weights.append((3 / 7) ** (first + second) * stats.multivariate_normal.pdf(ys, cov=covariance))
        gains.append(9 * design @ np.linalg.solve(covariance, ys))
    frame = open_model(write_model(fit, rows)).query("Fit.gain", method="exact")
    assert frame["mean"][0] == pytest.approx(np.average(gains, weights=weights))


def test_uncertain_reference_that_selects_a_real_is_exact(open_model):
    centers, ys = np.array([0, 3, 6]), np.array([2.0, 4, 1])
    sources = write_class("Source", {"center": centers}, ["level: {p: {normal: center, sd: 1}}"])
    reference = "source: {to: Source, via: source_id, fill: {among: Source}}"
    attributes = ["y: {p: {normal: source.level, sd: 1}}"]
    signals = write_class("Signal", {"y": ys, "source_id": [None, None, 0]}, attributes, reference)
    weights = np.zeros((3, 3))
    for first, second in itertools.product(range(3), repeat=2):
        design = np.eye(3)[[first, second, 0]]
        weights[first, second] = stats.multivariate_normal.pdf(ys, design @ centers, design @ design.T + np.eye(3))
    frame = open_model(write_model(sources, signals)).query("Signal[0].source", method="exact")
    np.testing.assert_allclose(frame.probability, weights.sum(axis=1) / weights.sum())


def test_factor_that_is_too_wide_for_a_table_is_sampled(open_model):
    box = write_class("Box", {"weight": [25]}, ["weight: {p: {normal: 3 * sum(parts.bad::INT), sd: 4}}"])
    parts = write_class("Part", {"box_id": [0] * 18}, ["bad: {p: 0.2}"], "box: {to: Box, via: box_id, inverse: parts}")
    counts = np.arange(19)
    share = np.average(counts, weights=stats.binom.pmf(counts, 18, 0.2) * stats.norm.pdf(25, 3 * counts, 4)) / 18
    assert_errors_hold(open_model(write_model(box, parts)).query("Part[0].bad", tolerance=0.03), [1 - share, share])


def test_hidden_discrete_child_of_a_real_matches_quadrature(open_model):
    attributes = [
        "stress: {p: {normal: 0, sd: 2}}",
        "cracked: {p: {logit: 3 * stress - 2}}",
        "noisy: {p: [{cracked: 0.9}, {else: 0.1}]}",
    ]
    model = open_model(write_model(write_class("Beam", {"noisy": [True]}, attributes)))
    stresses = np.linspace(-12, 12, 2001)
    cracked = special.expit(3 * stresses - 2)
    weights = np.array([0.1 * (1 - cracked), 0.9 * cracked]) * stats.norm.pdf(stresses, 0, 2)
    weights /= weights.sum()
    frame = model.query("Beam.cracked", "Beam.stress", tolerance=0.02)
    assert_errors_hold(frame, [*weights.sum(axis=1), weights.sum(axis=0) @ stresses])


PUMP = ["faulty: {p: 0.1}", "heat: {p: {normal: CASE WHEN faulty THEN 4 ELSE 0 END, sd: 1}}"]
READING = "reading: {p: {normal: heat, sd: 1}}"


def test_discrete_evidence_joins_the_enumeration(open_model):
    model = open_model(write_model(write_class("Pump", {"reading": [2.5, 1]}, [*PUMP, READING])))
    odds = stats.norm.pdf([2.5, 1], 4, 2**0.5) / stats.norm.pdf([2.5, 1], 0, 2**0.5) / 9
    frame = model.query("Pump[0].faulty", given="Pump[0].faulty OR Pump[1].faulty", method="exact")
    assert frame.probability[1] == pytest.approx(odds[0] * (1 + odds[1]) / (np.prod(1 + odds) - 1))
    total = model.query("sum(Pump.heat)", tolerance=0.005)
    assert_errors_hold(total, (np.array([2.5, 1]) / 2 + 2 * odds / (1 + odds)).sum())


def test_real_of_an_uncertain_subclass_is_null_in_other_worlds(open_model):
    text = write_model(
        write_class("Pump", {"reading": [2.5]}, ["faulty: {p: 0.1}", "reading: {p: {normal: 0, sd: 1}}"])
    )
    text += "  Worn:\n    extends: Pump\n    where: faulty\n    attributes:\n"
    model = open_model(f"{text}      heat: {{p: {{normal: 4, sd: 1}}}}\n      {READING}\n")
    odds = stats.norm.pdf(2.5, 4, 2**0.5) / stats.norm.pdf(2.5) / 9
    assert model.query("Pump.faulty", method="exact").probability[1] == pytest.approx(odds / (1 + odds))
    assert_errors_hold(model.query("Worn.heat"), 3.25)


def test_joint_draws_follow_the_mixture(open_model):
    model = open_model(write_model(write_class("Pump", {"reading": [2.5]}, [*PUMP, READING])))
    odds = stats.norm.pdf(2.5, 4, 2**0.5) / stats.norm.pdf(2.5, 0, 2**0.5) / 9
    frame = model.query("Pump[0].faulty", given="Pump[0].heat BETWEEN 2 AND 3")
    masses = np.diff(stats.norm.cdf([2, 3], [[1.25], [3.25]], 0.5**0.5))[:, 0] * [1, odds]
    assert_errors_hold(frame, masses / masses.sum())


@pytest.mark.parametrize(
    ("attributes", "options", "error_type", "problem"),
    [
        ([*PUMP, READING], {"method": "laplace"}, prmdb.RefusedError, "the posterior is a mixture"),
        ([*PUMP, "reading: {p: {poisson: exp(heat)}}"], {"method": "exact"}, prmdb.RefusedError, "not Gaussian"),
        (["heat: {p: {poisson: 3}}", READING], {}, prmdb.RefusedError, "a count with no last state"),
        (
            ["faulty: {p: 0.000001}", "heat: {p: {normal: 0, sd: CASE WHEN faulty THEN -1 ELSE 1 END}}", READING],
            {},
            prmdb.RefusedError,
            r"Pump\[0\].heat: its distribution is undefined",
        ),
        (
            ["heat: {states: [0, 1], p: {0: 0.5, 1: 0.5}}", "reading: {p: {binomial: 0.5, trials: heat}}"],
            {},
            prmdb.ImpossibleEvidenceError,
            "impossible",
        ),
    ],
)
def test_refusals_give_the_reason(open_model, attributes, options, error_type, problem):
    model = open_model(write_model(write_class("Pump", {"reading": [2]}, attributes)))
    with pytest.raises(error_type, match=problem):
        model.query("Pump.heat", **options)
