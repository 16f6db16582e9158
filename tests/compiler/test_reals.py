"""Real-valued attributes and `logit` in the model language. The expected values are closed forms."""

import math

import duckdb
import pytest
from numpy.testing import assert_allclose

from fixtures.result_helpers import get_distribution, get_error_message, get_probability

PUPILS = """
classes:
  School:
    rows: [{id: 1}, {id: 2}]
    attributes:
      effect: {p: {normal: 0, sd: 2}}
      total: {value: sum(pupils.score)}
  Pupil:
    rows: [{id: 1, school_id: 1, score: 55}, {id: 2, school_id: 1}, {id: 3, school_id: 2}]
    references: {school: {to: School, via: school_id, inverse: pupils}}
    attributes:
      score: {p: {normal: 50 + school.effect, sd: 1}}
      rested: {p: 0.3}
"""
PARTS = """
classes:
  Machine:
    rows: [{id: 1, weight: 10}]
    references:
      frame: {to: Part, bind: {size: scale}}
      parts: {to: Part, count: 3, bind: {size: scale}}
    attributes:
      scale: {p: {normal: 2, sd: 1}}
  Part:
    attributes:
      size: {type: real}
      mass: {p: {normal: 2 * size, sd: 3}}
"""


def assert_moments(frame, *expected):
    """Assert that the rows of `frame` are exact, with the (mean, variance) pairs in `expected`."""
    assert set(frame.method) == {"exact"}
    assert_allclose(list(zip(frame["mean"], frame.sd**2, strict=True)), expected, atol=1e-9)


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
@pytest.mark.parametrize("log_odds", [-700, -40, 0.5, 40, 700])
def test_logit_is_accurate_in_the_tails(open_single_class, log_odds, executor):
    model = open_single_class("x: {p: {logit: z}}", rows=f"[{{id: 1, z: {log_odds}}}]")
    expected = [1 / (1 + math.exp(log_odds)), 1 / (1 + math.exp(-log_odds))]
    assert_allclose(model.query("T.x", executor=executor).probability, expected, rtol=1e-12)


def test_logit_evidence_does_not_underflow(open_single_class):
    model = open_single_class("h: {p: 0.5}", "x: {p: [h: {logit: -2000}, else: {logit: -2001}], observed: true}")
    assert get_probability(model.query("T.h")) == pytest.approx(1 / (1 + math.exp(-1)))


def test_distribution_keys_are_still_names_of_states(open_single_class):
    states = {"normal": 0.4, "sd": 0.3, "logit": 0.2, "gamma": 0.1}
    model = open_single_class(f"x: {{states: {list(states)}, p: {states}}}")
    assert get_distribution(model.query("T.x")) == pytest.approx(states)


@pytest.mark.parametrize(
    ("distribution", "value", "expected"),
    [
        ("{normal: 0, sd: 1}", "'inf'::DOUBLE", "inf, but must be a finite number"),
        ("{normal: 0, sd: 1}", "'nan'::DOUBLE", "nan, but must be a finite number"),
        ("{normal: 0, sd: 1}", "'tall'", "tall, but must be a finite number"),
        ("{lognormal: 0, sd: 1}", "0", "0, but must be above 0"),
        ("{gamma: 1, shape: 1}", "-2.5", "-2.5, but must be above 0"),
        ("{poisson: 1}", "1.5", "1.5, but must be a whole number"),
        ("{negative_binomial: 1, dispersion: 1}", "-1", "-1, but must be a whole number"),
        ("{binomial: 0.5, trials: id}", "3", "3, but must be at most `trials`"),
        ("[id = 1: {normal: 0, sd: 1}, else: {poisson: 1}]", "-1", "-1, but must be a whole number"),
    ],
)
def test_invalid_observation_names_the_row(open_model, distribution, value, expected):
    text = f"classes: {{T: {{table: t, attributes: {{x: {{p: {distribution}}}}}}}}}"
    model = open_model(text, f"CREATE TABLE t AS FROM (VALUES (1, NULL), (2, {value})) AS t(id, x)")
    message = get_error_message(model.query, "T.x")
    assert "row 2" in message and f"T.x is observed as {expected}" in message


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("Pupil[1].score = 56", "already observed"),
        ("Pupil[2].score = NULL", "must be a number"),
        ("Pupil[2].score = 'inf'", "must be a finite number"),
        ("Pupil[2].score = 'high'", "compare it with a number"),
    ],
)
def test_invalid_given_value_is_rejected(open_model, given, expected):
    assert expected in get_error_message(open_model(PUPILS).query, "School.effect", given=given)


def test_given_value_must_agree_with_do(open_model):
    edits = {"do": "Pupil[2].score = 40", "given": "Pupil[2].score = 41"}
    assert "the value to which it is set" in get_error_message(open_model(PUPILS).query, "School.effect", **edits)


def test_capped_count_has_states(open_single_class):
    answer = open_single_class("goals: {p: {poisson: 1}}").query("least(T[1].goals, 2)")
    assert answer.state.tolist() == ["0", "1", "2"]
    assert_allclose(answer.probability, [1 / math.e, 1 / math.e, 1 - 2 / math.e], atol=0.02)


def test_discrete_query_beside_reals_keeps_its_columns(open_model):
    answer = open_model(PUPILS).query("Pupil[1].rested")
    assert list(answer) == ["variable", "state", "probability", "error", "method"]


def test_commands_that_need_tables_refuse_reals(open_model, tmp_path):
    model = open_model(PUPILS.replace("sd: 2}", "sd: 2}, private: true").replace("50 + school.effect", "50"))
    assert "real-valued" in get_error_message(model.export, tmp_path / "pupils.bif")
    assert "real-valued" in get_error_message(model.iconize, "School", tmp_path / "icon.yaml")
    assert "real-valued" in get_error_message(model.infer, live=True)


@pytest.mark.parametrize("value", ["'3'", "3::TINYINT", "3::DECIMAL(4, 1)", "3::FLOAT"])
def test_observation_may_have_any_numeric_type(open_model, value):
    text = "classes: {T: {table: t, attributes: {h: {p: {normal: 0, sd: 1}}, x: {p: {normal: h, sd: 1}}}}}"
    model = open_model(text, f"CREATE TABLE t AS SELECT 1 AS id, {value} AS x")
    assert_moments(model.query("T.h", "T.x"), (1.5, 0.5), (3, 0))


def test_values_and_aggregates_of_reals_are_real(open_model):
    answer = open_model(PUPILS).query("School.total", "avg(School.effect)", "Pupil[2].school.effect")
    assert_moments(answer, (109, 1.8), (50, 5), (2, 1.2), (4, 0.8))


def test_given_observes_and_do_sets_a_real(open_model):
    model = open_model(PUPILS)
    assert_moments(model.query("School[2].effect", given="4.5e1 = Pupil[3].score"), (-4, 0.8))
    assert_moments(model.query("School[2].effect", "School[2].total", do="Pupil[3].score = 45"), (0, 4), (45, 0))
    assert_moments(model.query("School[1].effect", forget="Pupil[1].score"), (0, 4))
    assert_moments(model.query("School[1].effect", forget="Pupil.score", given="Pupil[1].score = 45"), (-4, 0.8))


def test_given_inequality_is_an_event(open_model):
    (answer,) = open_model(PUPILS).query("School[2].effect", given="School[2].effect > 0").itertuples()
    assert answer.mean == pytest.approx(2 * math.sqrt(2 / math.pi), abs=2 * answer.error + 1e-9)


def test_long_sum_of_reals_stays_exact(open_single_class):
    names = [f"x{index}" for index in range(12)]
    terms = (f"{name}: {{p: {{normal: 1, sd: 1}}}}" for name in names)
    model = open_single_class(*terms, f"y: {{p: {{normal: {' + '.join(names)}, sd: 2}}, observed: 28}}")
    assert_moments(model.query("T.x0"), (2, 15 / 16))


def test_overrides_of_a_real(open_model):
    model = open_model("""
        classes:
          Item:
            rows: [{id: 1}, {id: 2}, {id: 3}]
            attributes:
              size: {p: {normal: 1, sd: 1}}
          Large:
            extends: Item
            where: id = 2
            attributes:
              extra: {p: {normal: 5, sd: 2}}
              size: {p: {normal: extra, sd: 1}}
          Standard: {extends: Item, where: id = 3, attributes: {size: {value: 7}}}
    """)
    assert_moments(model.query("Item.size"), (1, 1), (5, 5), (7, 0))
    assert_allclose(model.query("Item.extra")["mean"], [math.nan, 5, math.nan])


def test_generic_instances_with_reals_are_unrolled(open_model):
    model = open_model(PARTS)
    answer = model.query("Machine[1].frame.mass", "sum(Machine[1].parts.mass)", "avg(Machine[1].parts.mass)")
    assert_moments(answer, (4, 13), (12, 63), (4, 7))
    assert_moments(model.query("Machine[1].scale", given="Machine[1].frame.mass = 17"), (4, 9 / 13))
    assert_moments(model.query("x.mass", new="x=Part", do="x.size = 1.5"), (3, 9))


def test_frequency_weights_a_real_observation(open_model):
    model = open_model(PUPILS.replace("    references", "    frequency: 0.25\n    references"))
    assert_moments(model.query("School[1].effect"), (2.5, 2))


def test_check_counts_reals(open_model):
    assert open_model(PUPILS).check().observed.tolist() == [0, 1]


def test_infer_publishes_reals_beside_states(open_model, tmp_path):
    model = open_model(PUPILS)
    summary = model.infer(out=(path := tmp_path / "out.duckdb"), interval=0.5)
    assert model.status(out=path).status.tolist() == ["current"]
    with duckdb.connect(path, read_only=True) as connection:
        pupils = connection.sql("FROM posterior.pupil ORDER BY id").df()
        marginals = connection.sql("FROM posterior.marginals").df()
    assert list(pupils)[:6] == ["id", "score", "score_mean", "score_sd", "score_lower", "score_upper"]
    sd = math.sqrt(1.8)
    expected = [[55, 55, 0, 55, 55], [54, 54, sd, 54 - 0.67449 * sd, 54 + 0.67449 * sd]]
    assert_allclose(pupils.iloc[:2, 1:6], expected, atol=1e-5)
    assert_allclose(pupils.rested_true, 0.3)
    assert summary.rows[0] == len(marginals) == 2 * 2 + 3 * 3
    assert (marginals["mean"].isna() == marginals.state.notna()).all()
    assert marginals.query("attribute == 'effect' and key == '1'")["mean"].tolist() == pytest.approx([4])
