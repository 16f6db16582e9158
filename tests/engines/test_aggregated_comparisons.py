"""Aggregates of comparisons of reals, against quadrature over a student's level."""

import numpy as np
import pytest
from scipy import stats

MODEL = """
classes:
  Student:
    sql: SELECT range AS id, range / 8 AS bar FROM range(13)
    attributes:
      level: {{p: {{normal: 1, sd: 1}}}}
      result: {result}
  Exam:
    sql: >
      SELECT range AS id, floor(sqrt(range))::INT AS student_id,
        CASE WHEN range % 3 = 1 AND range > 15 THEN 0.5 + range % 7 / 4 END AS grade FROM range(144)
    references: {{student: {{to: Student, via: student_id, inverse: exams}}}}
    attributes:
      grade: {{p: {{{family}: student.level, sd: 1.5}}}}
      percent: {{value: 20 * grade}}
      is_high: {{value: percent > 50}}
"""
EXAMS = np.arange(144)
GRADES = np.where((EXAMS % 3 == 1) & (EXAMS > 15), 0.5 + EXAMS % 7 / 4, np.nan)
LEVELS = np.linspace(-6, 8, 2800)


def compute_count_distribution(student, get_range, family="normal"):
    """Return the number of exams, and the distribution of the number whose grade is in the half-open range."""
    grades, (low, high) = GRADES[student**2 : (student + 1) ** 2], get_range(student)
    distribution = stats.norm(LEVELS, 1.5) if family == "normal" else stats.lognorm(1.5, scale=np.exp(LEVELS))
    masses, probabilities = stats.norm.pdf(LEVELS, 1, 1)[None], distribution.cdf(high) - distribution.cdf(low)
    for grade in grades:
        success = probabilities if np.isnan(grade) else np.logical_and(low < grade, grade <= high) * 1.0
        masses = np.pad(masses * (1 - success), [(0, 1), (0, 0)]) + np.pad(masses * success, [(1, 0), (0, 0)])
        masses *= 1 if np.isnan(grade) else distribution.pdf(grade)
    return len(grades), masses.sum(axis=1) / masses.sum()


def assert_matches_quadrature(frame, get_range, get_state, family="normal"):
    ratios = []
    for student in range(13):
        exam_count, probabilities = compute_count_distribution(student, get_range, family)
        states = np.array([str(get_state(count, exam_count)).lower() for count in range(exam_count + 1)])
        rows = frame[frame.variable == f"Student[{student}].result"]
        assert rows.probability.sum() == pytest.approx(1)
        ratios += [
            abs(row.probability - probabilities[states == row.state].sum()) / (row.error + 1e-9)
            for row in rows.itertuples()
        ]
    assert max(ratios) < 2 and np.mean(np.array(ratios) < 1) > 0.8


def get_draw_count(frame):
    return int(frame.attrs["notes"][0].split()[1].replace(",", ""))


@pytest.mark.parametrize(
    ("formula", "get_range", "get_state"),
    [
        ("bool_or(exams.grade > 1.8)", lambda _: (1.8, np.inf), lambda count, _: count > 0),
        ("bool_and(exams.grade BETWEEN -1 AND 4)", lambda _: (-1, 4), lambda count, total: count == total),
        ("count_if(exams.is_high)", lambda _: (2.5, np.inf), lambda count, _: count),
        ("count_if(-exams.grade >= -1) >= 3", lambda _: (-np.inf, 1), lambda count, _: count >= 3),
        ("coalesce(max(exams.percent) > 40, false)", lambda _: (2, np.inf), lambda count, _: count > 0),
        ("coalesce(min(exams.grade) <= bar, false)", lambda key: (-np.inf, key / 8), lambda count, _: count > 0),
        ("count_if(exams.grade > level + 0.5)", lambda _: (LEVELS + 0.5, np.inf), lambda count, _: count),
    ],
)
def test_aggregate_needs_few_draws(open_model, formula, get_range, get_state):
    frame = open_model(MODEL.format(result=f'{{value: "{formula}"}}', family="normal")).query("Student.result")
    assert_matches_quadrature(frame, get_range, get_state)
    # Indicators of the states would take over 10,000.
    assert frame.error.max() <= 0.01 and get_draw_count(frame) < 3000


def test_lognormal_terms_below_a_random_attribute(open_model):
    model = open_model(MODEL.format(result='{p: [{"bool_or(exams.grade > 9)": 0.9}, {else: 0.2}]}', family="lognormal"))
    frame = model.query("Student.result")
    failures = [compute_count_distribution(student, lambda _: (9, np.inf), "lognormal")[1][0] for student in range(13)]
    rows = frame[frame.state == "true"]
    assert (abs(rows.probability - (0.9 - 0.7 * np.array(failures))) <= 2 * rows.error + 1e-9).all()
    assert get_draw_count(frame) < 3000


def test_aggregate_that_an_observation_decides_has_no_error(open_model):
    model = open_model(MODEL.format(result='{value: "bool_or(exams.grade > 1.8)"}', family="normal"))
    frame = model.query("Student[9].result")
    assert frame[["state", "probability", "error"]].values.tolist() == [["true", 1, 0]]


def test_aggregate_over_a_whole_class(open_model):
    frame = open_model(MODEL.format(result="{value: level}", family="normal")).query("bool_or(Exam.grade > 5)")
    expected = np.prod([compute_count_distribution(key, lambda _: (5, np.inf))[1][0] for key in range(13)])
    row = frame.set_index("state").loc["false"]
    assert row.probability == pytest.approx(expected, abs=2 * row.error) and get_draw_count(frame) < 3000


@pytest.mark.parametrize(("high", "low"), [("a", "b"), ("b", "a")])
def test_maximum_of_texts_follows_their_order(open_single_class, high, low):
    model = open_single_class("x: {p: {normal: 0, sd: 1}}", rows="[{id: 1}, {id: 2}]")
    frame = model.query(f"max(CASE WHEN T.x > 0 THEN '{high}' ELSE '{low}' END)", tolerance=0.05)
    row = frame.set_index("state").loc["b"]
    assert row.probability == pytest.approx(0.75, abs=2 * row.error)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("max(CASE WHEN T.x > 0 THEN T.price ELSE 0 END) >= 10", 0.75),
        ("min(CASE WHEN T.x > 0 THEN T.price ELSE 0 END) < 10", 0.75),
        ("max(T.x * (T.id - 1)) >= 0", 1),
    ],
)
def test_extreme_that_can_equal_its_threshold(open_single_class, formula, expected):
    attributes = "x: {p: {normal: 0, sd: 1}}", "price: {p: {normal: 10, sd: 1}}"
    model = open_single_class(*attributes, rows="[{id: 1, price: 10}, {id: 2, price: 10}]")
    row = model.query(formula, tolerance=0.05).set_index("state").loc["true"]
    assert row.probability == pytest.approx(expected, abs=2 * row.error)


def test_terms_below_a_hidden_boolean(open_single_class):
    attributes = "k: {p: 0.5}", "y: {p: {normal: 2 * k::INT, sd: 1}}", "z: {p: {normal: 2 * k::INT, sd: 1}}"
    model = open_single_class(*attributes, rows="[{id: 1, y: 1}, {id: 2, y: 1}]")
    row = model.query("bool_or(T.z > 1)", tolerance=0.03).set_index("state").loc["true"]
    assert row.probability == pytest.approx(0.75, abs=2 * row.error)


def test_top_ranks_by_the_expected_count(open_model):
    model = open_model(MODEL.format(result='{value: "count_if(exams.is_high)"}', family="normal"))
    means = [
        (p := compute_count_distribution(key, lambda _: (2.5, np.inf))[1]) @ np.arange(len(p)) for key in range(13)
    ]
    assert set(model.query("Student.result", top=1).variable) == {f"Student[{np.argmax(means)}].result"}


@pytest.mark.parametrize(
    ("second", "expected"),
    [("{p: {normal: x, sd: 1}}", 1 / 4 + np.arcsin(0.5**0.5) / (2 * np.pi)), ("{value: 2 * x}", 1 / 2)],
)
def test_dependent_terms_are_not_multiplied(open_model, second, expected):
    model = open_model(f"""
        classes:
          T:
            rows: [{{id: 1}}, {{id: 2, first_id: 1}}]
            references: {{first: {{to: T, via: first_id, fill: none}}}}
            attributes: {{x: {{p: {{normal: 0, sd: 1}}}}}}
          Second: {{extends: T, where: id = 2, attributes: {{x: {second.replace("x", "first.x")}}}}}
    """)
    row = model.query("bool_and(T.x > 0)", tolerance=0.03).set_index("state").loc["true"]
    assert row.probability == pytest.approx(expected, abs=2 * row.error)


@pytest.mark.parametrize("given", ["T[1].y > 0", "T[1].passed"])
def test_terms_below_a_posterior_that_is_not_gaussian(open_model, given):
    model = open_model("""
        classes:
          T:
            rows: [{id: 1}]
            attributes: {x: {p: {normal: 0, sd: 1}}, y: {value: x * x - 1}, passed: {p: {logit: 3 * x}}}
          U:
            sql: SELECT range AS id, 1 AS t_id FROM range(3)
            references: {t: {to: T, via: t_id}}
            attributes: {z: {p: {normal: t.x, sd: 1}}}
    """)
    weights = stats.norm.pdf(LEVELS) * (abs(LEVELS) > 1 if ">" in given else stats.logistic.cdf(3 * LEVELS))
    row = model.query("bool_or(U.z > 1)", given=given, tolerance=0.02).set_index("state").loc["true"]
    expected = 1 - np.average(stats.norm.cdf(1 - LEVELS) ** 3, weights=weights)
    assert row.probability == pytest.approx(expected, abs=2 * row.error)
