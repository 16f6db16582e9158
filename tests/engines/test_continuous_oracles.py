"""Models with reals, through the YAML and the API, against dense linear algebra, quadrature and DuckDB."""

import duckdb
import numpy as np
import pytest
from scipy import stats

from oracle.linear_normal import generate_linear_normal_case
from oracle.quadrature import LIKELIHOODS, generate_quadrature_case
from oracle.runner import get_seeds

ATTRIBUTES = ["Team.skill", "Team.mean_margin", "Team.budget", "Day.level", "Day.total", "Game.edge", "Game.margin"]


@pytest.mark.seeded
@pytest.mark.parametrize("seed", sorted({*get_seeds(5), 11}))
def test_linear_normal_model_matches_dense_algebra(open_model, seed):
    case = generate_linear_normal_case(seed)
    difference = case.variables["Game[1].margin"] - 2 * case.variables["Team[0].budget"]
    condition = "Game[1].margin - 2 * Team[0].budget"
    frame = open_model(case.text).query(*ATTRIBUTES, f"{condition} BETWEEN -4 AND 3.005", interval=0.8)
    assert set(frame.method) == {"exact"}
    reals = frame[frame.state.isna()]
    means, sds = np.transpose([case.compute_posterior(case.variables[name]) for name in reals.variable])
    assert len(reals) == len(case.variables)
    np.testing.assert_allclose(reals[["mean", "sd"]].T, [means, sds], atol=1e-6)
    np.testing.assert_allclose(reals.upper, means + stats.norm.ppf(0.9) * sds, atol=1e-6)
    expected = np.diff(stats.norm.cdf([-4, 3.005], *np.add(case.compute_posterior(difference), [0, 1e-12])))[0]
    assert frame[frame.state == "true"].probability.sum() == pytest.approx(expected, abs=1e-8)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
def test_linear_equation_as_evidence_is_exact(open_model, seed):
    case = generate_linear_normal_case(seed)
    total = sum(vector for name, vector in case.variables.items() if name.endswith("margin") and "Game" in name)
    equation = total - case.variables["Team[2].skill"] / 2
    frame = open_model(case.text).query("Day.level", "Team.skill", given="sum(Game.margin) = 5 + Team[2].skill / 2")
    expected = [case.compute_posterior(case.variables[name], [(equation, 5)]) for name in frame.variable]
    assert set(frame.method) == {"exact"}
    np.testing.assert_allclose(frame[["mean", "sd"]], expected, atol=1e-6)


@pytest.mark.seeded
@pytest.mark.parametrize("family", LIKELIHOODS)
def test_log_density_matches_scipy(open_model, family):
    """The mode on the grid is the Laplace mean, whatever the sampler does."""
    case = generate_quadrature_case(len(family), family, unit_count=4)
    modes = case.levels[case.weights.max(axis=2).argmax(axis=1), 0]
    np.testing.assert_allclose(open_model(case.text).query("Unit.level", method="laplace")["mean"], modes, atol=0.06)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
def test_intervals_cover_quadrature(open_model, seed):
    standardized_errors = []
    for index, family in enumerate(("gamma", "poisson", "binomial", "ordered_logit", "weights")):
        _, make_log_density, outcomes = LIKELIHOODS[family]
        case = generate_quadrature_case(100 * seed + index, family, unit_count=20)
        model = open_model(case.text)
        is_count = family in ("poisson", "negative_binomial", "binomial")
        is_real = not is_count and isinstance(outcomes[0], float)
        forecast = "Reading.y < 1" if is_real or is_count else "Reading.y"
        frame = model.query("Unit.level", "Unit.scale", forecast, seed=seed, tolerance=0.02)
        for name, values in (("level", case.levels), ("scale", case.scales)):
            rows = frame[frame.variable.str.endswith(name)]
            means = case.compute_means(values)
            np.testing.assert_allclose(rows.sd, np.sqrt(case.compute_means(values**2) - means**2), rtol=0.3)
            assert (rows.error <= 0.1 * rows.sd + 1e-12).all()
            is_sampled = rows.error > 0
            np.testing.assert_allclose(rows["mean"][~is_sampled], means[~is_sampled], rtol=1e-3)
            standardized_errors += list((abs(rows["mean"] - means) / rows.error)[is_sampled])
        log_density = make_log_density(case.levels + 0 * case.scales, case.scales)
        probabilities = log_density.__self__.cdf(1) if is_real else np.exp(log_density(0))
        state = "false" if is_real or is_count or len(outcomes) == 2 else "0"
        # A result of a comparison that no draw has is not listed, and "true" is the rare one.
        probabilities = 1 - probabilities if is_real or is_count else probabilities
        rows = frame[frame.variable.str.startswith("Reading[-") & (frame.state == state)]
        assert (rows.error <= 0.02).all()
        standardized_errors += list(abs(rows.probability - case.compute_means(probabilities)[::-1]) / rows.error)
    assert max(standardized_errors) < 2.5
    assert 0.9 <= np.mean(np.array(standardized_errors) <= 1) <= 0.995


def test_intervals_cover_truncated_normal_given_event(open_model):
    model = open_model("""
classes:
  Cell:
    sql: SELECT range AS id FROM range(200)
    attributes:
      x: {p: {normal: "Source[1].z * id / 100", sd: 1}}
  Source: {rows: [{id: 1}], attributes: {z: {p: {normal: 0, sd: 0.2}}}}
""")
    frame = model.query("Cell.x", given="Source[1].z > 0.1")
    truncated, slopes = stats.truncnorm(0.5, np.inf, scale=0.2), np.arange(200) / 100
    assert 0.9 <= np.mean(abs(frame["mean"] - slopes * truncated.mean()) <= frame.error) < 1
    np.testing.assert_allclose(frame.sd, np.hypot(1, slopes * truncated.std()), rtol=0.1)


NUMERIC_EXPRESSIONS = [
    "greatest(x, n, NULL) - least(x, 1)",
    "coalesce(nullif(k, 2), x) + ifnull(n, 7) * x",
    "k // 2 + x // 2 + (k - 3) // 2",
    "x % 2 + mod(k - 3, 2)",
    "round(x) + round(x, 1) + trunc(x) + ceil(x) + floor(x) + x::INT",
    "log(abs(x)) + log2(abs(x)) + ln(abs(x)) + log(3, abs(x)) + cbrt(x) + pow(x, 2) + x ** 3 + 2 ^ x",
    "tan(x) + sinh(x) + cosh(x) + tanh(x) + asinh(x) + atanh(x / 9) + asin(x / 9) + acos(x / 9) + radians(degrees(x))",
    "CASE WHEN n > x THEN x WHEN NOT n > x THEN -x ELSE 2 * x END",
    "CASE k WHEN 2 THEN x WHEN 5 THEN n END",
    "x + (n > x OR x > 0)::INT",
    "x + (n > x AND x > 0)::INT",
    "x + ((n > x) IS NULL)::INT + (n IS DISTINCT FROM x)::INT + ((n > x) IS NOT TRUE)::INT",
    "x + (k IN (2, n))::INT + (x NOT BETWEEN -1 AND k)::INT",
    "x * length(grade || label) + CASE WHEN grade = label THEN 1 ELSE 0 END",
    "CASE WHEN label <> 'low' THEN x * CAST(label AS DOUBLE) END",
    "x + (CASE WHEN x > 0 THEN 'low' ELSE grade END = label)::INT",
]


def test_expressions_over_reals_agree_with_duckdb(open_model):
    rows = """SELECT * FROM (VALUES (1, 1.26e0, 2, NULL, 'low', 'low'), (2, -2.71e0, 5, 1, 'high', '3'),
        (3, -0.44e0, 0, NULL, 'low', '2'), (4, 3.52e0, 2, 4, 'high', 'low')) t(id, x, k, n, grade, label)"""
    values = "".join(f'      v{index}: {{value: "{text}"}}\n' for index, text in enumerate(NUMERIC_EXPRESSIONS))
    model = open_model(f"""
classes:
  Row:
    sql: "{rows}"
    attributes:
      x: {{p: {{normal: 0, sd: 1}}}}
      k: {{p: {{poisson: 2}}}}
      grade: {{states: [low, high], p: {{low: 0.5, high: 0.5}}}}
{values}""")
    frame = model.query(*(f"Row.v{index}" for index in range(len(NUMERIC_EXPRESSIONS))))
    columns = ", ".join(f"({text})::DOUBLE" for text in NUMERIC_EXPRESSIONS)
    expected = np.array(duckdb.sql(f"SELECT {columns} FROM ({rows}) ORDER BY id").fetchall(), float)
    np.testing.assert_allclose(frame["mean"].to_numpy(float).reshape(-1, 4), expected.T)
