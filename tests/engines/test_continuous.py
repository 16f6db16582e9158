"""Inference on models with reals: evidence, closed forms, forward sampling, plans and errors."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from prmdb.errors import ImpossibleEvidenceError, ModelError, QuestionError, RefusedError

STANDARD = "x: {p: {normal: 0, sd: 1}}"
CHAIN = """
classes:
  Step:
    sql: SELECT range AS id, nullif(range - 1, -1) AS previous_id, {columns} FROM range({length})
    references: {{previous: {{to: Step, via: previous_id, fill: none}}}}
    attributes: {{{attributes}}}
"""
CROWD = """
classes:
  Group:
    rows: [{{id: 0, seen: 1.5}}, {{id: 1}}, {{id: 2}}]
    attributes: {{{attributes}}}
  Member:
    rows: [{{id: 0, group_id: 0}}, {{id: 1, group_id: 0}}, {{id: 2, group_id: 1}}]
    references: {{group: {{to: Group, via: group_id, inverse: members}}}}
    attributes: {{x: {{p: {{normal: 0, sd: 1}}}}}}
"""


def get_probabilities(frame):
    return dict(zip(frame.state, frame.probability, strict=True))


def assert_means(frame, expected):
    assert (abs(frame["mean"] - expected) <= 2 * frame.error + 1e-9).all(), frame


def assert_probabilities(frame, expected):
    assert list(frame.state) == list(expected)
    assert (abs(frame.probability - list(expected.values())) <= 2 * frame.error + 1e-9).all(), frame


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        ("{lognormal: 1, sd: 0.5}", stats.lognorm(0.5, scale=math.e)),
        ("{gamma: 6, shape: 3}", stats.gamma(3, scale=2)),
        ("{student_t: 1, scale: 2, df: 7}", stats.t(7, 1, 2)),
        ("{poisson: 4}", stats.poisson(4)),
        ("{negative_binomial: 6, dispersion: 2}", stats.nbinom(2, 0.25)),
        ("{binomial: 0.3, trials: 9}", stats.binom(9, 0.3)),
    ],
)
def test_prior_is_exact_and_its_draws_agree(open_single_class, distribution, expected):
    model = open_single_class(f"x: {{p: {distribution}}}")
    exact, sampled = model.query("T.x", method="exact").iloc[0], model.query("T.x + 0 * T.x")
    assert list(exact[["mean", "sd", "lower", "upper"]]) == pytest.approx(
        [expected.mean(), expected.std(), *expected.interval(0.95)]
    )
    assert_means(sampled, expected.mean())
    assert sampled.sd[0] == pytest.approx(expected.std(), rel=0.12)


def test_bands_of_one_linear_form_are_exact(open_single_class):
    value = "CASE WHEN x < -1 THEN 'low' WHEN 2 * x < 1 THEN 'mid' ELSE 'high' END"
    model = open_single_class(STANDARD, f"band: {{states: [low, mid, high], value: {value}}}")
    frame = model.query("T.band", method="exact")
    assert get_probabilities(frame) == pytest.approx(
        dict(zip(["low", "mid", "high"], np.diff(special.ndtr([-np.inf, -1, 0.5, np.inf])), strict=True))
    )
    assert model.query("T.x > 9").probability.iloc[-1] == pytest.approx(special.ndtr(-9), rel=1e-9, abs=0)
    assert_means(model.query("T.x", given="T[1].band >= 'mid'"), stats.truncnorm(-1, np.inf).mean())


def test_joint_of_two_conditions_is_sampled(open_single_class):
    model = open_single_class(STANDARD, "y: {p: {normal: x, sd: 1}}")
    expected = {"(false, false)": 3 / 8, "(false, true)": 1 / 8, "(true, false)": 1 / 8, "(true, true)": 3 / 8}
    assert_probabilities(model.query("(T[1].x > 0, T[1].y > 0)"), expected)
    with pytest.raises(RefusedError, match="has no closed form"):
        model.query("T[1].x > 0 AND T[1].y > 0", method="exact")


def test_condition_with_one_state_is_an_observation(open_single_class):
    model = open_single_class(STANDARD, "passed: {p: {logit: x - 14}}", "count: {p: {poisson: exp(x - 14)}}")
    # Rejection would keep one draw in a million.
    assert_means(model.query("T.x", given="T[1].passed"), 1)
    assert_means(model.query("T.x", given="T[1].count = 2"), 2)


def test_condition_and_likelihood_on_barren_discrete_variable(open_single_class):
    model = open_single_class(STANDARD, "grade: {states: [c, b, a], p: {ordered_logit: x, cuts: [-1, 1]}}")

    def compute_mean(weigh):
        def integrate_power(power):
            return integrate.quad(lambda x: x**power * weigh(x) * stats.norm.pdf(x), -9, 9)[0]

        return integrate_power(1) / integrate_power(0)

    assert_means(model.query("T.x", given="T[1].grade > 'c'"), compute_mean(lambda x: special.expit(x + 1)))
    frame = model.query("T.x", likelihood="T[1].grade = a: 4, b: 1, c: 1")
    assert_means(frame, compute_mean(lambda x: 1 + 3 * special.expit(x - 1)))
    assert_probabilities(model.query("T.grade", given="T[1].grade <> 'b'"), {"c": 0.5, "b": 0, "a": 0.5})


def test_far_tail_of_normal_as_evidence_is_exact(open_single_class):
    model = open_single_class("x: {p: {normal: 1, sd: 2}}", "y: {p: {normal: x, sd: 1}}")
    for given, expected in (
        ("3 - T[1].x < -28", stats.truncnorm(15, np.inf, 1, 2)),
        ("NOT T[1].x > -9", stats.truncnorm(-np.inf, -5, 1, 2)),
    ):
        frame = model.query("T.x", "T.y", given=given)
        assert_means(frame, expected.mean())
        assert (frame.sd[0], frame.error[0]) == (pytest.approx(expected.std()), 0)


def test_stored_comparisons_are_a_probit(open_model):
    model = open_model("""
        classes:
          Player: {rows: [{id: 1}], attributes: {skill: {p: {normal: 0, sd: 1}}}}
          Game:
            sql: SELECT range AS id, range % 5 - 2 AS bar, range % 3 > 0 AS won FROM range(60)
            attributes:
              form: {p: {normal: "Player[1].skill", sd: 2}}
              won: {value: 2 * form > bar}
    """)
    skills, ids = np.linspace(-4, 4, 401)[:, None], np.arange(60)
    limits, signs = ((ids % 5 - 2) / 2 - skills) / 2, np.where(ids % 3 > 0, 1, -1)
    weights = special.softmax(special.log_ndtr(-signs * limits).sum(axis=1) - skills[:, 0] ** 2 / 2)
    forms = skills + 2 * signs * stats.norm.pdf(limits) / special.ndtr(-signs * limits)
    assert_means(model.query("Player.skill", "Game.form"), weights @ np.hstack([skills, forms]))


def test_frequency_does_not_repeat_a_comparison_of_a_shared_parent(open_model):
    model = open_model("""
        classes:
          Player:
            rows: [{id: 1}]
            attributes: {skill: {p: {normal: 0, sd: 1}}, form: {p: {normal: skill, sd: 1}}}
          Game:
            rows: [{id: 1, won: true, n: 5}]
            frequency: n
            attributes: {won: {value: "Player[1].form > 0"}}
    """)
    with pytest.raises(RefusedError, match="`frequency`"):
        model.query("Player.skill")


@pytest.mark.parametrize("given", [(), "T[1].x BETWEEN -1 AND 1"], ids=["controls", "rejection"])
@pytest.mark.parametrize("target", ["sqrt(T[1].x)", "sum(ln(T.x))"])
def test_undefined_value_is_an_error_and_not_a_null(open_single_class, target, given):
    model = open_single_class(STANDARD, rows="[{id: 1}, {id: 2}]")
    with pytest.raises(QuestionError, match="undefined for some values"):
        model.query(target, given=given)


def test_value_that_is_defined_wherever_the_evidence_holds(open_single_class):
    model, expected = open_single_class(STANDARD), stats.halfnorm.expect(math.sqrt)
    assert_means(model.query("sqrt(T[1].x)", given="T[1].x BETWEEN 0 AND 50"), expected)
    assert_means(model.query("CASE WHEN T[1].x > 0 THEN sqrt(T[1].x) END"), expected)


def test_heavy_tail_has_quantiles_but_no_variance(open_single_class):
    model = open_single_class(STANDARD, "y: {p: {student_t: 3 + x / 100, scale: 1, df: id}}", rows="[{id: 1}, {id: 2}]")
    frame = model.query("T.y", interval=0.5)
    np.testing.assert_allclose(frame[["mean", "sd"]], [[np.nan, np.nan], [3, np.inf]], atol=1e-3)
    np.testing.assert_allclose(frame.upper, stats.t([1, 2], 3).ppf(0.75), atol=0.25)


def test_long_running_total_is_sampled(open_model):
    attributes = f'{STANDARD}, total: {{value: "coalesce(previous.total, 0) + x + 1"}}'
    model = open_model(CHAIN.format(columns="1", length=6000, attributes=attributes))
    assert model.query("Step[99].total", method="exact").sd[0] == pytest.approx(10)
    assert "Plan: sampled" in model.explain("Step[5999].total", plan=True)


def test_aggregates_of_reals(open_model):
    model = open_model(CROWD.format(attributes="best: {value: max(members.x)}"))
    frame = model.query("Group.best")
    assert_means(frame[:2], [1 / math.sqrt(math.pi), 0])
    assert np.isnan(frame["mean"][2])
    assert_probabilities(model.query("count_if(Member.x > 0)"), {"0": 1 / 8, "1": 3 / 8, "2": 3 / 8, "3": 1 / 8})
    assert_probabilities(model.query("mode(Member.x > 0)"), {"false": 0.5, "true": 0.5})
    assert_probabilities(model.query("bool_and(Member.x > 0)"), {"false": 7 / 8, "true": 1 / 8})
    assert model.query("median(Member.x)").sd[0] == pytest.approx(math.sqrt(1 - math.sqrt(3) / math.pi), rel=0.08)
    # It is NULL in one draw of eight, and the summary is of the others.
    assert_means(model.query("avg(Member.x) FILTER (WHERE Member.x > 0)"), math.sqrt(2 / math.pi))


@pytest.mark.parametrize(
    ("aggregate", "combine"),
    [("sum(exp(members.x))", lambda x, y: np.exp(x) + np.exp(y)), ("max(members.x)", np.maximum)],
)
def test_nonlinear_aggregate_above_evidence(open_model, aggregate, combine):
    model = open_model(CROWD.format(attributes=f'seen: {{p: {{normal: "coalesce({aggregate}, 0)", sd: 1}}}}'))
    x, y = np.meshgrid(*[np.linspace(-6, 6, 301)] * 2)
    weights = np.exp(-(x**2 + y**2 + (combine(x, y) - 1.5) ** 2) / 2)
    assert_means(model.query("Member.x"), [*[np.average(x, weights=weights)] * 2, 0])


@pytest.mark.parametrize(
    ("attributes", "given", "expected"),
    [
        ("seen: {value: sum(members.x)}", None, 0.75),
        ("seen: {value: avg(members.x)}", None, 1.5),
        ("total: {value: sum(members.x)}", "Group[0].total = 3", 1.5),
        ("total: {value: sum(members.x)}", "sum(Member.x) = 3", 1),
        ("is_high: {value: bool_and(members.x > 0)}", "Group[0].is_high", math.sqrt(2 / math.pi)),
        ("high_count: {value: count_if(members.x > 0)}", "Group[0].high_count = 0", -math.sqrt(2 / math.pi)),
    ],
)
def test_observed_aggregate_is_evidence_about_its_terms(open_model, attributes, given, expected):
    model = open_model(CROWD.format(attributes=attributes))
    assert_means(model.query("Member[0].x", given=given or ()), expected)


def test_long_barren_chain_is_exact(open_model):
    attributes = 'x: {p: {normal: "coalesce(previous.x, 0) + slope", sd: 2}}'
    frame = open_model(CHAIN.format(columns="0.5 AS slope", length=20_000, attributes=attributes)).query(
        "Step[19999].x"
    )
    assert list(frame.iloc[0][["mean", "sd", "method"]]) == [
        pytest.approx(10_000),
        pytest.approx(2 * 20_000**0.5),
        "exact",
    ]


def test_recursive_values_of_observed_reals(open_model):
    attributes = (
        'x: {p: {normal: 0, sd: 1}}, total: {value: "coalesce(previous.total, 0) + x"}, '
        'peak: {value: "greatest(previous.peak, x)"}, broken: {value: previous.broken + x}'
    )
    model = open_model(CHAIN.format(columns="sin(range) AS x", length=300, attributes=attributes))
    values = np.sin(np.arange(300))
    frame = model.query("Step.total", "Step.peak", "Step.broken", method="exact")
    expected = [*values.cumsum(), *np.maximum.accumulate(values), *[np.nan] * 300]
    np.testing.assert_allclose(frame["mean"], expected, atol=1e-9)


def test_barren_chains_are_drawn_forward(open_model):
    attributes = (
        'walk: {p: {student_t: "coalesce(previous.walk, 0) + 1", scale: 1, df: 10}}, '
        'size: {p: {gamma: "coalesce(1.02 * previous.size, 1)", shape: 200}}'
    )
    frame = open_model(CHAIN.format(columns="1", length=50, attributes=attributes)).query(
        "Step[49].walk", "Step[49].size"
    )
    assert_means(frame, [50, 1.02**49])
    assert frame.sd[0] == pytest.approx(math.sqrt(50 * 10 / 8), rel=0.08)


def test_hidden_discrete_parent_of_barren_real(open_single_class):
    model = open_single_class(
        "kind: {states: [a, b], p: {a: 0.25, b: 0.75}}",
        "x: {p: [{kind = 'a': {normal: 8, sd: 1}}, {else: {gamma: 4, shape: 2}}]}",
    )
    frame = model.query("T.kind", "T.x")
    assert list(frame.probability[:2]) == pytest.approx([0.25, 0.75])
    assert_means(frame[2:], 5)


def test_intervention_cuts_off_parents(open_single_class):
    model = open_single_class(
        STANDARD, "y: {p: {normal: x, sd: 1}}", "z: {p: {normal: y, sd: 2}}", rows="[{id: 1}, {id: 2}]"
    )
    frame = model.query("T.x", "T.z", do="T[1].y = 3")
    np.testing.assert_allclose(frame[["mean", "sd"]], [[0, 1], [0, 1], [3, 2], [0, 6**0.5]], atol=1e-9)


def test_frequency_counts_a_row_several_times(open_model):
    model = open_model("""
        classes:
          Source: {rows: [{id: 1}], attributes: {x: {p: {normal: 0, sd: 1}}}}
          Reading:
            rows: [{id: 1, y: 2, n: 3}, {id: 2, y: -1, n: 0.5}, {id: 3, y: 9, n: 0}]
            frequency: n
            attributes: {y: {p: {normal: "Source[1].x", sd: 1}}}
    """)
    assert list(model.query("Source.x").iloc[0][["mean", "sd"]]) == pytest.approx([5.5 / 4.5, 4.5**-0.5])


def test_independent_discrete_part_stays_exact_in_infer(open_single_class, connection):
    model = open_single_class(
        "cause: {p: 0.1}", "alarm: {p: [{cause: 0.9}, {else: 0.2}]}", STANDARD, "y: {p: {normal: x, sd: 1}}",
        rows="[{id: 1, alarm: true, y: 2}]",
    )  # fmt: skip
    model.infer()
    ((probability, mean),) = connection.sql("SELECT cause_true, x_mean FROM posterior.t").fetchall()
    assert (probability, mean) == pytest.approx((1 / 3, 1))
    ((method, log_evidence),) = connection.sql("SELECT method, log_evidence FROM posterior.run").fetchall()
    assert (method, log_evidence) == ("exact", pytest.approx(math.log(0.27) + stats.norm(0, 2**0.5).logpdf(2)))
    plan = model.explain(plan=True)
    assert "Plan: exact, on the ground network" in plan
    assert "Plan: exact, by a sparse Gaussian" in plan


def test_laplace_is_labelled_approximate(open_single_class):
    model = open_single_class(STANDARD, "y: {p: {poisson: exp(x)}}", rows="[{id: 1, y: 1}]")
    frame = model.query("T.x", "exp(T.x)", method="laplace")
    assert list(frame.iloc[0][["mean", "sd"]]) == pytest.approx([0, 0.5**0.5], abs=1e-6)
    assert set(frame.method) == {"approximate"}
    assert frame.error.isna().all()
    with pytest.raises(RefusedError, match="not Gaussian"):
        model.query("T.x", method="exact")
    with pytest.raises(RefusedError, match="is not normal"):
        model.query("T.x", executor="duckdb")
    with pytest.raises(QuestionError, match="the model has none"):
        open_single_class("a: {p: 0.5}").query("T.a", method="laplace")


def test_tolerance_applies_to_top_rows(open_model):
    model = open_model(
        CHAIN.format(columns="1", length=40, attributes=f"{STANDARD}, y: {{p: {{logit: x + 100 * (id > 35)::INT}}}}")
    )
    frame = model.query("Step.y", top=2, tolerance=0.001)
    assert list(frame.probability) == pytest.approx([0, 1, 0, 1], abs=1e-9)
    # The other rows would need about 200,000.
    assert int(frame.attrs["notes"][0].split()[1].replace(",", "")) < 10_000


@pytest.mark.parametrize(
    ("attribute", "error_type", "message"),
    [
        ("y: {p: {normal: x, sd: c}}", ModelError, r"the sd of T\[2\].y is -1\n.*above 0"),
        ('y: {p: {normal: "x + nullif(c, -1)", sd: 1}}', ModelError, r"the mean of T\[2\].y is NULL"),
        ("y: {p: [{c > 0: {normal: x, sd: 1}}]}", ModelError, r"no case applies for T\[2\].y"),
        ("y: {p: [{x > c: {normal: x, sd: 1}}]}", ModelError, r"no case applies for T\[1\].y"),
        ("y: {p: {poisson: x}}", ModelError, r"the mean of T\[1\].y can be -"),
        ("y: {p: x}", ModelError, r"the probability of \w+ of T\[1\].y can be -"),
        ("y: {states: [0, 1], value: floor(x)}", ModelError, r"of T\[\d\].y is not one of its states"),
        ("y: {value: even(x)}", RefusedError, r"even\(\) cannot be applied to T.x"),
        ("y: {value: x + 'a' || c}", (ModelError, RefusedError), "T.y"),
    ],
)
def test_invalid_distribution_names_row_and_cause(open_single_class, attribute, error_type, message):
    with pytest.raises(error_type, match=message):
        open_single_class(STANDARD, attribute, rows="[{id: 1, c: 1}, {id: 2, c: -1}]").query("T.y")


@pytest.mark.parametrize(
    ("given", "error_type", "message"),
    [
        (["T[1].x * T[2].x = 1"], RefusedError, "not linear"),
        (["T[1].x + T[2].x = 1", "2 * T[1].x + 2 * T[2].x = 1"], ImpossibleEvidenceError, "impossible"),
        (["T[1].x = 1", "T[1].x > 2"], ImpossibleEvidenceError, "impossible"),
        (["T[1].x BETWEEN 30 AND 31"], RefusedError, "too rare"),
    ],
)
def test_unusable_evidence_is_reported(open_single_class, given, error_type, message):
    with pytest.raises(error_type, match=message):
        open_single_class(STANDARD, rows="[{id: 1}, {id: 2}]").query("T.x", given=given)


@pytest.mark.parametrize("given", ["T.copy = 2.5", "T.copy = -1", "T.n + 0 = 2.5", "T.rate + 0 = -1"])
def test_implied_observation_outside_the_support_is_impossible(open_single_class, given):
    model = open_single_class("rate: {p: {gamma: 2, shape: 2}}", "n: {p: {poisson: rate}}", "copy: {value: n}")
    with pytest.raises(ImpossibleEvidenceError):
        model.query("T.rate", given=given)


def test_cycle_names_its_rows(open_model):
    text = CHAIN.format(columns="1", length=3, attributes="x: {p: {normal: previous.x, sd: 1}}")
    with pytest.raises(Exception, match=r"cycle.*Step\[0\].x → Step\[2\].x"):
        open_model(text.replace("nullif(range - 1, -1)", "(range + 2) % 3")).query("Step.x")


def test_stored_comparisons_are_learned_as_a_probit(open_model, tmp_path):
    attributes = "x: {p: {normal: shift, sd: 2}}, high: {value: x > 1}"
    text = CHAIN.format(columns="range % 4 > 0 AS high", length=40, attributes=attributes)
    frame = open_model("parameters: {shift: 0}" + text).learn(out=tmp_path / "fitted.yaml")
    assert frame.value[0] == pytest.approx(1 + 2 * special.ndtri(0.75), rel=1e-4)


def test_extreme_ratio_of_linked_sds_is_refused_as_singular(open_model):
    attributes = "x: {p: {normal: 0, sd: 1e13}}, y: {p: {normal: x, sd: 1}}, z: {p: {normal: y - x, sd: 1}}"
    model = open_model(CHAIN.format(columns="1 AS z", length=1, attributes=attributes))
    with pytest.raises(RefusedError, match="singular to working precision"):
        model.query("Step[0].x")
