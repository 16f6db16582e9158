"""Summaries and groups of totals, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import binom

import prmdb
from prmdb.scenarios.reevaluation import ScenarioEvaluator

MODEL = """
classes:
  Course:
    sql: SELECT range AS id FROM range(2)
    attributes:
      hard: {p: 0.5}
  Enrolment:
    sql: >-
      SELECT range AS id, range % 2 AS course_id, nullif(range * 2 // ROWS, 1) AS year, false AS tutored,
        range = 0 AS is_past, CASE WHEN range = 0 THEN true END AS fails
      FROM range(ROWS)
    references: {course: {to: Course, via: course_id, inverse: enrolments}}
    attributes:
      fails: {p: [{NOT course.hard: 0.1}, {tutored AND NOT is_past: 0.25}, {else: 0.4}]}
"""
COLUMNS = ["scenario", "action", "class", "where", "attribute", "value"]
TOTAL = "count_if(Enrolment.fails)"
# Enrolment 0, in course 0, is observed to have failed.
HARD_PROBABILITIES = (0.8, 0.5)


def open_model(directory, row_count):
    (directory / "model.yaml").write_text(MODEL.replace("ROWS", str(row_count)))
    return prmdb.open(directory / "model.yaml")


def make_scenarios(**lines):
    return pd.DataFrame([(name, "set", "Enrolment", *line) for name, line in lines.items()], columns=COLUMNS)


def compute_distribution(row_count, hard_rates=(0.4, 0.4)):
    """Return the probability of each number of failures, given each course's rate of failure if it is hard."""
    distribution = np.array([0, 1])
    for size, hard, rate in zip((row_count // 2 - 1, row_count // 2), HARD_PROBABILITIES, hard_rates, strict=True):
        counts = np.arange(size + 1)
        mixture = hard * binom.pmf(counts, size, rate) + (1 - hard) * binom.pmf(counts, size, 0.1)
        distribution = np.convolve(distribution, mixture)
    return distribution


def compute_moments(distribution):
    mean = (values := np.arange(len(distribution))) @ distribution
    return mean, np.sqrt((values - mean) ** 2 @ distribution)


@pytest.fixture
def forbid_reevaluation(monkeypatch):
    monkeypatch.setattr(ScenarioEvaluator, "evaluate_scenarios", lambda *_: pytest.fail("a scenario was re-evaluated"))


def test_large_total_has_exact_moments_and_limits_within_stated_error(tmp_path, forbid_reevaluation):
    scenarios = make_scenarios(first=("course_id = 0", "tutored", "true"), both=("true", "tutored", "true"))
    result = open_model(tmp_path, 8000).whatif(scenarios, TOTAL, summary=True)
    (note,) = result.attrs["notes"]
    stated_error = float(note.split("within ")[1].split()[0])
    assert stated_error < 0.01 and set(result.method) == {"exact"}
    for row, hard_rates in zip(result.itertuples(), [(0.25, 0.4), (0.25, 0.25)], strict=True):
        distribution = compute_distribution(8000, hard_rates)
        assert (row.mean, row.sd) == approx(compute_moments(distribution), rel=1e-9)
        assert row.baseline == approx(compute_moments(compute_distribution(8000))[0], rel=1e-9)
        cumulative = distribution.cumsum()
        for limit, level in ((int(row.lower), 0.025), (int(row.upper), 0.975)):
            assert cumulative[limit - 1] - 2 * stated_error < level < cumulative[limit] + 2 * stated_error


def test_linear_combinations_equal_summaries_of_their_distributions(tmp_path):
    texts = [
        f"1 - 100 * {TOTAL} / count(Enrolment.id)",
        f"-{TOTAL} + 2.5 * count_if(Course.hard)",
        "count_if(Course.enrolments.fails)",
        "count_if(Course.enrolments.fails) + 0 * Course.id",
        "avg(Course[1].enrolments.fails::INT)",
        "avg(Enrolment.id) FILTER (WHERE Enrolment.fails)",
    ]
    model = open_model(tmp_path, 8)
    result = model.query(texts, summary=True, interval=0.77)
    expected = model.query([f"coalesce({text})" for text in texts], summary=True, interval=0.77)
    columns = ["mean", "sd", "lower", "upper"]
    assert result[columns].to_numpy() == approx(expected[columns].to_numpy())


@pytest.mark.parametrize(("target", "summary"), [(TOTAL, True), ("bool_and(Enrolment.fails)", False)])
def test_groups_equal_filtered_aggregates(tmp_path, target, summary):
    model = open_model(tmp_path, 8)
    scenarios = make_scenarios(tutor=("id > 2", "tutored", "true"), move=("year = 0", "year", "7"))
    result = model.whatif(scenarios, target, summary=summary, group_by="year")
    assert result.year.fillna(-1).drop_duplicates().tolist() == [0, -1, 7]
    for (scenario, year), rows in result.groupby(["scenario", result.year.fillna(-1)]):
        filtered = f"{target} FILTER (WHERE coalesce(Enrolment.year, -1) = {int(year)})"
        expected = model.whatif(scenarios[scenarios.scenario == scenario], filtered, summary=summary)
        if year == 7:
            assert rows.baseline.isna().all()
            rows, expected = rows.assign(baseline=0), expected.assign(baseline=0).query("probability != 0")
        columns = ["baseline", "mean", "sd", "upper"] if summary else ["baseline", "probability"]
        assert rows[columns].to_numpy() == approx(expected[columns].to_numpy()), (scenario, year)


def test_query_groups_by_several_expressions(tmp_path):
    result = open_model(tmp_path, 8).query(TOTAL, "Course[1].hard", summary=True, group_by=["course.id", "id < 4"])
    assert list(zip(result["course.id"][:4], result["id < 4"][:4], strict=True)) == [
        (0, False),
        (0, True),
        (1, False),
        (1, True),
    ]
    assert result["mean"].tolist() == approx([0.68, 1.34, 0.5, 0.5, 0.5])
    assert pd.isna(result["course.id"][4])


@pytest.mark.parametrize(
    ("target", "group_by", "message"),
    [
        ("Enrolment.fails", "year", "no expression is one"),
        (TOTAL, "course.hard", "is uncertain"),
        (TOTAL, "yaer", "year"),
    ],
)
def test_invalid_grouping_is_reported(tmp_path, target, group_by, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        open_model(tmp_path, 8).query(target, group_by=group_by)


@pytest.mark.parametrize(("target", "summary"), [(TOTAL, True), ("Enrolment[2].fails", False)])
def test_sampled_scenarios_below_the_evidence_share_one_run(tmp_path, forbid_reevaluation, target, summary):
    model = open_model(tmp_path, 12)
    scenarios = make_scenarios(tutor=("true", "tutored", "true"), move=("id IN (2, 4)", "course", "1"))
    result = model.whatif(scenarios, target, summary=summary, method="sample")
    deltas = (-0.15 * (5 * 0.8 + 6 * 0.5), -0.18) if summary else (0.12, -0.12, 0.09, -0.09)
    assert (abs(result.delta.to_numpy() - deltas) <= 2 * result.error).all()
    assert (result.error <= (0.05 * result.sd if summary else 0.01)).all()


def test_invalid_scenario_among_policies_is_named(tmp_path):
    scenarios = make_scenarios(
        a=("id = 1", "tutored", "true"), b=("id = 2", "course", "9"), c=("id = 3", "course", "0")
    )
    with pytest.raises(prmdb.QuestionError, match="in the scenario b"):
        open_model(tmp_path, 8).whatif(scenarios, TOTAL, summary=True)


@pytest.mark.parametrize(
    ("target", "group_by", "baselines", "means"),
    [
        # A failure has probability 0.34 in course 0 and 0.25 in course 1. Enrolment 0 has failed.
        ("count_if(Course.enrolments.fails)", None, [3.02], [2.84]),
        ("count_if(Course.enrolments.fails)", "id", [2.02, 1], [1.34, 1.5]),
        ("count(Course[0].enrolments.course.enrolments)", None, [16], [4]),
    ],
)
def test_total_over_paths_drops_those_of_redirected_rows(
    tmp_path, forbid_reevaluation, target, group_by, baselines, means
):
    scenarios = make_scenarios(move=("id IN (2, 4)", "course", "1"))
    result = open_model(tmp_path, 8).whatif(scenarios, target, summary=True, group_by=group_by)
    assert result.baseline.tolist() == approx(baselines)
    assert result["mean"].tolist() == approx(means)
