"""`learn` on reals agrees with closed forms, with dense likelihoods that SciPy maximizes, and with lme4."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import prmdb
from prmdb.engines.gaussian import analysis
from prmdb.learning.marginal import optimizer

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
CROSSED = """
parameters: {parameters}
classes:
  A: {{sql: SELECT DISTINCT a AS id FROM t, attributes: {{effect: {{p: {{normal: 0, sd: a_sd}}}}}}}}
  B: {{sql: SELECT DISTINCT b AS id FROM t, attributes: {{effect: {{p: {{normal: 0, sd: b_sd}}}}}}}}
  T:
    table: t
    references: {{first: {{to: A, via: a}}, second: {{to: B, via: b}}}}
    attributes:
      y: {{p: {distribution}}}
"""
SCORE = "mean + slope * x + first.effect + second.effect"
NORMAL = f"{{normal: {SCORE}, sd: noise}}"
NORMAL_START = {"mean": 0, "slope": 0, "a_sd": 1, "b_sd": 1, "noise": 1}
LOGIT_START = {"mean": 0, "slope": 0, "a_sd": 1, "b_sd": 1}


@pytest.fixture
def learn(open_model):
    def learn_model(text, table, **options):
        result = open_model(text, t={"id": range(len(table["y"])), **table}).learn("fitted.yaml", **options)
        return result.set_index("parameter")

    return learn_model


def make_crossed_table(seed=0, row_count=90):
    rng = np.random.default_rng(seed)
    a, b, x = np.arange(row_count) % 10, rng.integers(7, size=row_count), rng.normal(size=row_count)
    score = 0.5 * x + rng.normal(size=10)[a] + rng.normal(size=7)[b]
    return {"a": a, "b": b, "x": x, "y": score + 0.7 * rng.normal(size=row_count)}


def make_flat_model(parameters, attribute, extra=""):
    return (
        f"parameters: {parameters}\nclasses:\n  T:\n    table: t\n    {extra}\n    attributes:\n      y: {attribute}\n"
    )


def assert_is_maximum(result, compute_log_likelihood, tolerance=1e-3):
    """Check the gradient, the standard errors and the reported value, by central differences of the oracle."""
    values, errors = result.value.to_numpy(), result.standard_error.to_numpy(float)
    steps = 0.01 * np.diag(errors)

    def differentiate(point):
        return np.array([compute_log_likelihood(point + step) - compute_log_likelihood(point - step) for step in steps])

    hessian = np.array([differentiate(values + step) - differentiate(values - step) for step in steps]) / 0.02**2
    assert np.linalg.solve(hessian, differentiate(values) / 0.02) == pytest.approx(0, abs=tolerance)
    assert np.sqrt(np.linalg.inv(-hessian).diagonal()) == pytest.approx(1, abs=10 * tolerance)
    reported = float(result.attrs["notes"][0].split()[-1].rstrip(".").replace(",", ""))
    assert reported == pytest.approx(compute_log_likelihood(values), abs=2e-3)
    assert result.attrs["notes"][0].startswith("Converged") and result.pinned.all()


def compute_crossed_normal_likelihood(table, values):
    mean, slope, a_sd, b_sd, noise = values
    covariance = sum(sd**2 * np.equal.outer(table[key], table[key]) for key, sd in (("a", a_sd), ("b", b_sd)))
    covariance += noise**2 * np.eye(len(covariance))
    return stats.multivariate_normal.logpdf(table["y"], mean + slope * table["x"], covariance)


@pytest.mark.parametrize(
    "start",
    [
        {"mean": -1000, "slope": 50, "a_sd": 0.001, "b_sd": 1000, "noise": 0.01},
        {"mean": 0, "slope": 0, "a_sd": 0.0001, "b_sd": 0.0001, "noise": 100},
    ],
)
def test_crossed_normal_matches_dense_likelihood_from_any_start(learn, start):
    table = make_crossed_table()
    result = learn(CROSSED.format(parameters=start, distribution=NORMAL), table)
    assert_is_maximum(result, lambda values: compute_crossed_normal_likelihood(table, values))
    assert (
        prmdb.open("fitted.yaml", db={"t": pd.DataFrame(table).reset_index(names="id")}).query("A[0].effect").sd[0] > 0
    )


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1e-6), (1e7, 1)])
def test_correlated_random_slopes_do_not_depend_on_units(learn, x_unit, y_unit):
    text = """
    parameters: {mean: 0, slope: 0, level_sd: 1, slope_sd: 1, loading: 0, noise: 1}
    classes:
      A:
        sql: SELECT DISTINCT a AS id FROM t
        attributes: {level: {p: {normal: 0, sd: level_sd}}, trend: {p: {normal: loading * level, sd: slope_sd}}}
      T:
        table: t
        references: {unit: {to: A, via: a}}
        attributes: {y: {p: {normal: mean + unit.level + (slope + unit.trend) * x, sd: noise}}}
    """
    rng, a, x = np.random.default_rng(0), np.arange(120) % 15, np.arange(120) // 15
    y = rng.normal(rng.normal(250, 25, 15)[a] + rng.normal(10, 6, 15)[a] * x, 20)
    expected = learn(text, {"a": a, "x": x, "y": y}).value.to_numpy()
    units = np.array([y_unit, y_unit / x_unit, y_unit, y_unit / x_unit, 1 / x_unit, y_unit])
    result = learn(text, {"a": a, "x": x * x_unit, "y": y * y_unit})
    assert result.value.to_numpy() / units == pytest.approx(expected, rel=1e-3) and result.pinned.all()


def test_average_information_of_large_problems_is_close_to_hessian(learn, monkeypatch):
    monkeypatch.setattr(optimizer, "MAX_SMALL_SIZE", 0)
    table = make_crossed_table()
    result = learn(CROSSED.format(parameters=NORMAL_START, distribution=NORMAL), table)
    assert_is_maximum(result, lambda values: compute_crossed_normal_likelihood(table, values), tolerance=0.03)


def test_random_probes_stay_within_a_fraction_of_the_standard_errors(learn, monkeypatch):
    text, table = CROSSED.format(parameters=NORMAL_START, distribution=NORMAL), make_crossed_table()
    expected = learn(text, table)
    monkeypatch.setattr(analysis, "MAX_CHOLESKY_FLOPS", 1)
    monkeypatch.setattr(optimizer, "MAX_SMALL_SIZE", 0)
    result = learn(text, table)
    assert result.attrs["notes"][0].startswith("Converged") and "random probes" in result.attrs["notes"][1]
    assert (abs(result.value - expected.value) < 0.5 * expected.standard_error).all()
    assert list(result.standard_error) == pytest.approx(list(expected.standard_error), 0.3)


def compute_crossed_laplace(table, values, compute_log_probabilities):
    """The Laplace approximation with dense matrices, and numerical derivatives of each row's log probability."""
    mean, slope, a_sd, b_sd, *others = values
    design = np.hstack([a_sd * np.eye(10)[table["a"]], b_sd * np.eye(7)[table["b"]]])
    effects = np.zeros(17)
    for _ in range(9):
        scores = mean + slope * table["x"] + design @ effects
        low, middle, high = compute_log_probabilities(scores + np.array([[-3e-3], [0], [3e-3]]), *others)
        precision = np.eye(17) + design.T * (2 * middle - low - high) / 3e-3**2 @ design
        effects += np.linalg.solve(precision, design.T @ (high - low) / 6e-3 - effects)
    return middle.sum() - effects @ effects / 2 - np.linalg.slogdet(precision)[1] / 2


def test_crossed_logit_matches_dense_laplace_from_a_saturated_start(learn):
    table, start = make_crossed_table(), {"mean": 40, "slope": -9, "a_sd": 0.01, "b_sd": 20}
    table["y"] = table["y"] > 0
    result = learn(CROSSED.format(parameters=start, distribution=f"{{logit: {SCORE}}}"), table)
    signs = np.where(table["y"], 1, -1)
    assert_is_maximum(
        result, lambda values: compute_crossed_laplace(table, values, lambda s: special.log_expit(signs * s))
    )
    assert "Laplace" in result.attrs["notes"][0]


def test_crossed_negative_binomial_matches_dense_laplace(learn):
    table = make_crossed_table()
    table["y"] = counts = np.random.default_rng(1).poisson(np.exp(1 + table["y"] / 2))
    distribution = f"{{negative_binomial: exp({SCORE}), dispersion: k}}"
    result = learn(CROSSED.format(parameters={**LOGIT_START, "k": 500}, distribution=distribution), table)

    def compute_log_probabilities(scores, k):
        return stats.nbinom.logpmf(counts, k, k / (k + np.exp(scores)))

    assert_is_maximum(result, lambda values: compute_crossed_laplace(table, values, compute_log_probabilities), 5e-3)


def test_autoregression_with_uneven_gaps_matches_dense_likelihood(learn):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.uniform(0.2, 2, 120))

    def build_covariance(spread, scale, noise):
        return spread**2 * np.exp(-np.abs(times - times[:, None]) / scale) + noise**2 * np.eye(120)

    y = rng.multivariate_normal(np.full(120, 20), build_covariance(2, 5, 1))
    text = """
parameters: {mean: 0, spread: 1, scale: 1, noise: 1}
classes:
  T:
    sql: SELECT *, lag(id) OVER (ORDER BY id) AS previous_id, time - lag(time) OVER (ORDER BY id) AS gap FROM t
    references: {previous: {to: T, via: previous_id, fill: none}}
    attributes:
      level:
        p:
          - gap IS NULL: {normal: mean, sd: spread}
          - else:
              normal: mean + exp(-gap / scale) * (previous.level - mean)
              sd: spread * sqrt(1 - exp(-2 * gap / scale))
      y: {p: {normal: level, sd: noise}}
"""
    result = learn(text, {"time": times, "y": y})
    assert_is_maximum(
        result, lambda values: stats.multivariate_normal.logpdf(y - values[0], cov=build_covariance(*values[1:]))
    )


@pytest.mark.parametrize(
    ("distribution", "start", "make_distribution"),
    [
        ("{normal: a + b * x, sd: c}", [0, 0, 1], lambda x, a, b, c: stats.norm(a + b * x, c)),
        ("{normal: a, sd: b + c * x}", [0, 9, 1], lambda x, a, b, c: stats.norm(a, b + c * x)),
        ("{lognormal: a + b * x, sd: c}", [0, 0, 9], lambda x, a, b, c: stats.lognorm(c, scale=np.exp(a + b * x))),
        (
            "{gamma: a * exp(b * x), shape: c}",
            [900, 0, 1],
            lambda x, a, b, c: stats.gamma(c, scale=a * np.exp(b * x) / c),
        ),
        ("{student_t: a, scale: b, df: c}", [50, 1, 30], lambda x, a, b, c: stats.t(c, a, b)),
    ],
)
def test_observed_reals_get_ordinary_maximum_likelihood(learn, distribution, start, make_distribution):
    rng = np.random.default_rng(0)
    x = rng.random(200)
    y = rng.gamma(3, np.exp(x))
    result = learn(make_flat_model(dict(zip("abc", start, strict=True)), f"{{p: {distribution}}}"), {"x": x, "y": y})
    assert_is_maximum(result, lambda values: make_distribution(x, *values).logpdf(y).sum())


def test_logistic_regression_honours_frequency(learn):
    rng = np.random.default_rng(0)
    x, counts = rng.normal(size=60), rng.integers(4, size=60) * 0.75
    y = rng.random(60) < special.expit(x)
    text = make_flat_model({"a": 9, "b": 0}, "{p: {logit: a + b * x}}", "frequency: n")
    result = learn(text, {"x": x, "y": y, "n": counts})
    assert_is_maximum(
        result, lambda values: counts @ stats.bernoulli.logpmf(y, special.expit(values[0] + values[1] * x))
    )


def test_saturation_curve_is_not_fitted_across_its_poles(learn):
    x = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    y = np.random.default_rng(0).normal(200 * x / (0.06 + x), 10)
    expected, _ = optimize.curve_fit(lambda x, top, half: top * x / (half + x), x, y, [200, 0.06])
    text = make_flat_model({"top": 100, "half": 1, "noise": 1}, "{p: {normal: top * x / (half + x), sd: noise}}")
    assert learn(text, {"x": x, "y": y}).value.to_numpy()[:2] == pytest.approx(expected, rel=1e-4)


def test_probability_stays_in_range(learn):
    text = make_flat_model({"chance": 0.01}, "{p: {binomial: chance, trials: 100}}")
    result = learn(text, {"y": [99, 100, 100]})
    assert (result.value.chance, result.standard_error.chance) == pytest.approx(
        (299 / 300, (299 / 300**3) ** 0.5), 1e-2
    )
    result = learn(text, {"y": [100, 100]})
    assert 1 - 1e-6 < result.value.chance <= 1 and not result.pinned.chance


def test_poisson_mean_stays_in_range_without_events(learn):
    result = learn(make_flat_model({"a": 1, "b": 1}, "{p: {poisson: a + b * x}}"), {"x": [0, 1, 2], "y": [0, 0, 6]})
    assert list(result.value) == pytest.approx([0, 2], abs=1e-5) and result.value.a >= 0


def test_cuts_stay_ordered_around_an_unseen_state(learn):
    rng = np.random.default_rng(0)
    x, text = rng.normal(size=80), "{states: [0, 1, 2, 3], p: {ordered_logit: b * x, cuts: [c0, c1, c2]}}"
    y = np.array([0, 1, 3])[np.digitize(x + rng.logistic(size=80), [2 - 3, 2])]
    model = make_flat_model({"b": 0, "c0": -9, "c1": -8, "c2": 9}, text) + "      x: {type: real}\n"
    result = learn(model, {"x": x, "y": y})

    def compute_loss(values):
        cuts = np.array([-np.inf, values[1], values[2], values[2], np.inf])
        return -np.log(special.expit(cuts[y + 1] - values[0] * x) - special.expit(cuts[y] - values[0] * x)).sum()

    expected = optimize.minimize(compute_loss, [1, -1, 2]).x
    assert list(result.value) == pytest.approx(expected[[0, 1, 2, 2]], abs=1e-3)
    assert result.value.c1 <= result.value.c2


def test_variance_at_zero_is_reported_and_recovers(learn):
    table = make_crossed_table()
    groups = pd.Series(table["y"]).groupby(table["a"])
    text = CROSSED.format(parameters=NORMAL_START, distribution="{normal: mean + first.effect, sd: noise}")
    result = learn(text, {**table, "y": table["y"] - groups.transform("mean")})
    assert 0 < result.value.a_sd < 2e-3 and not result.pinned.a_sd
    assert result.value.noise == pytest.approx(np.sqrt(groups.var(ddof=0).mean()), 1e-5)
    assert "The data does not identify slope, b_sd." in result.attrs["notes"]
    assert any("sd of 0" in note and note.endswith("a_sd.") for note in result.attrs["notes"])
    within = groups.var().mean()
    expected = np.sqrt(groups.mean().var(ddof=0) - within / 9)
    assert learn(Path("fitted.yaml").read_text(), table).value.a_sd == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        ("{normal: mean + slope + first.effect + second.effect, sd: noise}", {"mean", "slope"}),
        ("{normal: mean + slope * first.effect + second.effect, sd: noise}", {"slope", "a_sd"}),
    ],
)
def test_parameters_on_a_ridge_are_not_identified(learn, distribution, expected):
    table = make_crossed_table()
    result = learn(CROSSED.format(parameters=NORMAL_START, distribution=distribution), table)
    assert set(result.index[~result.pinned]) == expected
    reference = learn(CROSSED.format(parameters=NORMAL_START, distribution=NORMAL.replace(" * x", " * 0")), table)
    assert result.loc["noise"].tolist() == pytest.approx(reference.loc["noise"].tolist(), 1e-2)


def test_separated_coefficient_is_not_identified(learn):
    result = learn(
        make_flat_model({"a": 0, "b": 0}, "{p: {logit: a + b * x}}"),
        {"x": [0, 0, 0, 1, 1], "y": [True, False, False, True, True]},
    )
    assert (result.value.a, result.standard_error.a) == pytest.approx((-np.log(2), 1.5**0.5), 1e-3)
    assert list(result.pinned) == [True, False]


def test_dispersion_of_underdispersed_counts_is_not_identified(learn):
    text = make_flat_model({"a": 1, "k": 1}, "{p: {negative_binomial: a, dispersion: k}}")
    result = learn(text, {"y": [4, 5, 6, 5] * 50})
    assert result.value.a == pytest.approx(5, 1e-4) and list(result.pinned) == [True, False]


def test_table_above_a_real_may_be_unobserved_only_where_the_real_is(learn):
    text = make_flat_model({"a": 0, "b": 0}, "{p: {normal: CASE WHEN kind THEN a ELSE b END, sd: 1}}")
    text, kinds = text + "      kind: {parents: []}\n", pd.array([True, True, False, None], "boolean")
    assert list(learn(text, {"y": [1, 3, 8, np.nan], "kind": kinds}).value) == pytest.approx([2, 8, 2.5 / 4])
    with pytest.raises(prmdb.RefusedError, match=r"T\.kind is learned as a table"):
        learn(text, {"y": [1, 3, 8, 5], "kind": kinds})


def test_spread_of_few_groups_is_noted_as_uncertain(learn):
    result = learn(CROSSED.format(parameters=NORMAL_START, distribution=NORMAL), make_crossed_table())
    assert result.attrs["notes"][1].startswith("Too uncertain to take as known: mean, a_sd, b_sd.")


def test_discrete_table_and_real_part_are_both_learned(learn):
    text = make_flat_model(
        {"a": 0, "b": 0, "c": 1, "rate": 0.5}, "{p: {normal: CASE WHEN kind THEN a ELSE b END, sd: c}}"
    )
    text += "      kind: {parents: []}\n      other: {p: rate}\n"
    table = {"y": [1.0, 3, 2, 8, 10], "kind": [True] * 3 + [False] * 2, "other": [True] + [False] * 4}
    assert dict(learn(text, table).value) == pytest.approx(
        {"a": 2, "b": 9, "c": 0.8**0.5, "rate": 0.25, "P(T.kind = true)": 3.5 / 6}, 0.05
    )


@pytest.mark.parametrize(
    ("attributes", "options", "problem"),
    [
        ("high: {parents: [y > 2]}", {}, "is learned as a table, or with one, and is linked to a real"),
        (
            "z: {p: {normal: a, sd: 1}}\n      high: {value: z BETWEEN 0 AND 1}",
            {},
            "is a `value` of unobserved variables",
        ),
        ("z: {p: {normal: a, sd: 1}}\n      high: {p: {logit: z}}", {"method": "exact"}, "not Gaussian"),
        ("", {"method": "sample"}, "without sampling"),
    ],
)
def test_unsupported_fits_are_refused(learn, attributes, options, problem):
    text = make_flat_model({"a": 0}, "{p: {normal: a, sd: 1}}") + f"      {attributes}\n"
    with pytest.raises(prmdb.RefusedError, match=problem):
        learn(text, {"y": [1.0, 3.0], "high": [False, True]}, **options)


def test_expired_timeout_keeps_the_values_reached(learn, monkeypatch):
    monkeypatch.setattr(optimizer.FitTimeout, "get_remaining_seconds", lambda _: 0.0)
    result = learn(CROSSED.format(parameters=NORMAL_START, distribution=NORMAL), make_crossed_table())
    assert result.attrs["notes"][0].startswith("Not converged after 1 step of Fisher scoring: raise max_seconds")


@pytest.mark.skipif(not DATA_DIRECTORY.exists(), reason="the data directory is absent")
@pytest.mark.parametrize(
    ("file", "columns", "distribution", "values", "errors"),
    [
        (
            "insteval/InstEval.csv",
            {"a": "s", "b": "d", "x": "service", "y": "y"},
            NORMAL,
            [3.2832794, -0.0911362, 0.325018, 0.520774, 1.177540],
            [0.0188073, 0.0132705],
        ),
        (
            "student_item/VerbAgg.csv",
            {"a": "id", "b": "item", "x": "Anger", "y": "r2 == 'Y'"},
            f"{{logit: {SCORE}}}",
            [-1.3003024, 0.0568772, 1.34740, 1.12947],
            [0.4169593, 0.0168774],
        ),
    ],
)
def test_agrees_with_lme4(learn, file, columns, distribution, values, errors):
    frame = pd.read_csv(DATA_DIRECTORY / file)
    start = dict(list(NORMAL_START.items())[: len(values)])
    table = {name: frame.eval(expression) for name, expression in columns.items()}
    result = learn(CROSSED.format(parameters=start, distribution=distribution), table)
    assert list(result.value) == pytest.approx(values, 1e-3)
    assert list(result.standard_error[:2]) == pytest.approx(errors, 5e-3)
