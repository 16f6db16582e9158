"""NULLs, errors, impossible evidence, heavy tails and thresholds in models with reals."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import prmdb


@pytest.mark.parametrize(
    "formula", ["0 * y", "y * zero", "zero / y", "y ^ 0", "pow(zero + 1, y)", "x * missing * zero"]
)
def test_absorbed_operand_keeps_its_null(open_single_class, formula):
    model = open_single_class(
        "x: {p: {normal: 0, sd: 1}}",
        "y: {value: CASE WHEN x > 1 THEN x END}",
        f'z: {{value: "{formula}"}}',
        rows="[{id: 1, zero: 0, missing: null}, {id: 2, zero: 0, missing: 1}]",
    )
    result = model.query("T[1].z IS NULL", tolerance=0.03).set_index("state")
    expected = 1 if "missing" in formula else stats.norm.cdf(1)
    assert result.loc["true", "probability"] == approx(expected, abs=2 * result.loc["true", "error"] + 1e-9)


@pytest.mark.parametrize("definition", ["{{value: {} * x}}", "{{p: {{normal: {}, sd: 1}}}}", "{{p: 0.{}}}"])
@pytest.mark.parametrize("limit", [-1, 1])
def test_sibling_conflict_on_a_hidden_real_is_an_error(open_model, definition, limit):
    model = open_model(f"""
        classes:
          T:
            rows: [{{id: 1}}]
            attributes: {{x: {{p: {{normal: 0, sd: 1}}}}, y: {definition.format(1)}}}
          High: {{extends: T, where: x > 0, attributes: {{y: {definition.format(2)}}}}}
          Low: {{extends: T, where: x < {limit}, attributes: {{y: {definition.format(3)}}}}}
    """)
    if limit < 0:
        assert model.query("T.y", tolerance=0.05)["error"].max() > 0
    else:
        with pytest.raises(prmdb.ModelError, match="exclude each other"):
            model.query("T.y", tolerance=0.05)


@pytest.mark.parametrize("target", ["T[1].n", "T[1].x"])
def test_impossible_count_is_detected_whatever_the_target(open_single_class, target):
    model = open_single_class(
        "k: {states: [2, 3], p: {2: 0.5, 3: 0.5}}",
        "n: {p: {binomial: 0.5, trials: k}}",
        "x: {p: {normal: 0, sd: 1}}",
    )
    assert model.query("T[1].n", given="T[1].n = 3")["mean"].tolist() == [3]
    with pytest.raises(prmdb.ImpossibleEvidenceError):
        model.query(target, given="T[1].n = 4")


@pytest.mark.parametrize("given", [(), "T[1].x > -1"])
@pytest.mark.parametrize("expression", ["T[1].x / T[1].y", "T[1].t + 1"])
def test_target_without_a_variance_is_refused(open_single_class, expression, given):
    model = open_single_class(
        "x: {p: {normal: 0, sd: 1}}", "y: {p: {normal: 0, sd: 1}}", "t: {p: {student_t: x, scale: 1, df: 1.5}}"
    )
    with pytest.raises(prmdb.ToleranceError, match="tails are too heavy"):
        model.query(expression, given=given, tolerance=0.05)


@pytest.mark.parametrize("expression", ["exp(T[1].x)", "T[1].t + 1"])
def test_skewed_target_with_a_variance_is_answered(open_single_class, expression):
    model = open_single_class("x: {p: {normal: 0, sd: 1}}", "t: {p: {student_t: 0, scale: 1, df: 5}}")
    row = model.query(expression, given="T[1].x > -1", tolerance=0.02).iloc[0]
    expected = np.exp(0.5) * stats.norm.cdf(2) / stats.norm.cdf(1) if "exp" in expression else 1
    assert row["mean"] == approx(expected, abs=2 * row["error"])


def test_threshold_is_reversed_through_values(open_model):
    model = open_model("""
        classes:
          Team:
            rows: [{id: 1}]
            attributes: {skill: {p: {normal: 0, sd: 1}}}
          Game:
            sql: SELECT i AS id, 1 AS team_id, i / 30 AS par, i % 3 > 0 AS won FROM range(60) t(i)
            references: {team: {to: Team, via: team_id}}
            attributes:
              form: {p: {normal: team.skill, sd: 2}}
              gap: {value: form - par}
              points: {value: 3 * gap}
              won: {value: points > 0}
    """)
    grid, games = np.linspace(-5, 5, 2001), np.arange(60)[:, None]
    weights = stats.norm.pdf(grid) * stats.norm.cdf(np.where(games % 3, 1, -1) * (grid - games / 30) / 2).prod(axis=0)
    result = model.query("Team[1].skill", "Game[1].points", tolerance=0.03)
    assert result["mean"][0] == approx(np.average(grid, weights=weights), abs=2 * result["error"][0])
    assert result["lower"][1] > 0


@pytest.mark.parametrize(
    ("attribute", "outcome"), [("{p: level}", "i % 3 = 0"), ("{p: {normal: level, sd: 1}}", "sin(i)")]
)
def test_backtest_scores_count_each_row_by_its_frequency(open_model, attribute, outcome):
    def compute_scores(copies, frequency):
        model = open_model(f"""
            parameters: {{level: 0.5}}
            classes:
              T:
                sql: SELECT 10 * i + j AS id, i // 6 AS day, 1 + i % 4 AS n, (1 + i % 5) / 6 AS odds, {outcome} AS y
                     FROM range(18) a(i), range(4) b(j) WHERE j < {copies}
                {frequency}
                attributes: {{y: {attribute}}}
        """)
        return model.backtest("T.y", by="day", against="odds" if "=" in outcome else None).set_index("fold")

    expected = compute_scores("1 + i % 4", "")
    assert compute_scores("1", "frequency: n").to_numpy(float) == approx(
        expected.to_numpy(float), abs=1e-3, nan_ok=True
    )
