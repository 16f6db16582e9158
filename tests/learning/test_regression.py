"""`regression` in a model: what `learn` writes, and that every command evaluates it as a reading of that file does."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import optimize, special, stats

import prmdb

SCHOOL = """
    classes:
      Course: {table: course}
      Student:
        table: student
        references:
          course: {to: Course, via: course_id}
        attributes:
          OUTCOME
      Quiz:
        table: quiz
        references:
          student: {to: Student, via: student_id, inverse: quizzes}
"""
TERMS = "[age, course, 'avg(quizzes.score)', joined, [\"town\", age], [age, course.level]]"
OUTCOMES = {
    "passed": f"passed: {{regression: {TERMS}}}",
    "grade": f"grade:\n            states: [low, mid, high]\n            regression: {TERMS}  # a comment",
    "mark": f"mark: {{type: real, regression: {TERMS}}}",
}


def make_school(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    student = pd.DataFrame(
        {
            "id": np.arange(row_count),
            "course_id": rng.integers(0, 6, row_count),
            "age": np.where(rng.random(row_count) < 0.1, np.nan, rng.uniform(18, 40, row_count)),
            "town": rng.choice(np.array(["O'Neill, |x", "null", "", "7", None]), row_count),
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 700, row_count), "D"),
        }
    )
    quiz = pd.DataFrame({"id": range(600), "student_id": rng.integers(0, row_count, 600), "score": rng.random(600)})
    slopes = np.where(student.town == "7", 0.3, -0.1) + 0.05 * (student.course_id % 3)
    scores = (slopes * (student.age - 29)).fillna(2) + student.course_id % 2 + (student.joined.dt.year - 2024)
    marks = (
        scores + 2 * student.id.map(quiz.groupby("student_id").score.mean()).fillna(0) + rng.logistic(size=row_count)
    )
    student = student.assign(
        mark=marks, passed=marks > 2, grade=np.array(["low", "mid", "high"])[np.digitize(marks, [1, 3])]
    )
    return {"student": student, "quiz": quiz, "course": pd.DataFrame({"id": range(7), "level": np.arange(7) % 3})}


def read_coefficients(name, class_name="Student"):
    return yaml.safe_load(Path("fitted.yaml").read_text())["classes"][class_name]["attributes"][name]["coefficients"]


def interpolate_rows(rows, values):
    """Return the effects for `values` of the first columns of `rows`, which are knots."""
    if not rows or not values:
        return np.array(rows[0]) if rows else 0.0
    by_knot = {}
    for knot, *rest in rows:
        by_knot.setdefault(pd.Timestamp(knot).timestamp() if isinstance(knot, str) else knot, []).append(rest)
    if pd.isna(values[0]):
        return interpolate_rows(by_knot.get(None), values[1:])
    knots = sorted(by_knot.keys() - {None})
    effects = np.array([interpolate_rows(by_knot[knot], values[1:]) for knot in knots])
    value = values[0].timestamp() if isinstance(values[0], pd.Timestamp) else values[0]
    return np.array([np.interp(value, knots, column) for column in effects.T])


def compute_scores(coefficients, row):
    scores = np.atleast_1d(coefficients["intercept"]).astype(float)
    for term in coefficients["terms"]:
        level = [None if pd.isna(row[name]) else str(row[name]) for name in term.get("levels", [])]
        rows = [cells[len(level) :] for cells in term["effects"] if cells[: len(level)] == level]
        scores += interpolate_rows(rows, [row[name] for name in term.get("smooth", [])])
    return scores


def compute_expected(name, tables):
    student, coefficients = tables["student"], read_coefficients(name)
    variables = {
        "course": student.course_id,
        "course.level": student.course_id % 3,
        "avg(quizzes.score)": student.id.map(tables["quiz"].groupby("student_id").score.mean()),
    }
    scores = np.array([compute_scores(coefficients, row) for row in student.assign(**variables).to_dict("records")])
    return special.softmax(scores, axis=1) if name == "grade" else special.expit(scores) if name == "passed" else scores


def get_forecasts(frame, name):
    if name == "mark":
        return frame["mean"].to_numpy()[:, None]
    return frame.probability.to_numpy().reshape(-1, 3) if name == "grade" else frame.probability.to_numpy()[1::2, None]


def make_new_school():
    """Return unobserved rows, some with new levels and with numbers beyond the training range."""
    tables = make_school(30, seed=1)
    student = tables["student"].drop(columns=list(OUTCOMES))
    student.loc[:2, ["course_id", "town", "age"]] = [[6, "new", 45], [1, "7", 1e9], [2, "7", 3]]
    return {**tables, "student": student}


@pytest.mark.parametrize("name", OUTCOMES)
def test_commands_evaluate_the_written_coefficients(learn_model, set_tuning, name):
    learn_model(SCHOOL.replace("OUTCOME", OUTCOMES[name]), **make_school())
    tables = make_new_school()
    model, expected = prmdb.open("fitted.yaml", db=tables), compute_expected(name, tables)
    assert expected.std(axis=0).min() > 0.05
    assert get_forecasts(model.query(f"Student.{name}"), name) == pytest.approx(expected, abs=1e-9)
    scenarios = pd.DataFrame(
        [["older", "set", "Student", "4", "age", "39"], ["older", "set", "Quiz", "0", "score", "9"]],
        columns=["scenario", "action", "class", "key", "attribute", "value"],
    )
    changed = {table_name: table.copy() for table_name, table in tables.items()}
    changed["student"].loc[4, "age"], changed["quiz"].loc[0, "score"] = 39, 9
    indices = [4, changed["quiz"].student_id[0]]
    frame = model.whatif(scenarios, [f"Student[{index}].{name}" for index in indices])
    assert get_forecasts(frame[frame.scenario == "older"], name) == pytest.approx(
        compute_expected(name, changed)[indices]
    )
    if name != "mark":
        set_tuning(min_variables_for_sql=0)
        assert "hierarchical SQL" in model.explain(f"Student.{name}", plan=True)
        assert get_forecasts(model.query(f"Student.{name}"), name) == pytest.approx(expected, abs=1e-9)


def test_a_fitted_model_is_fitted_again(learn_model):
    tables = make_school()
    estimates = learn_model(SCHOOL.replace("OUTCOME", OUTCOMES["grade"]), **tables)
    assert estimates.value["Student.grade: sd of the effect of [town, age]"] > 0.2
    first_text = Path("fitted.yaml").read_text()
    assert "# a comment" in first_text
    prmdb.open("fitted.yaml", db=make_school(seed=2)).learn("second.yaml")
    assert Path("second.yaml").read_text() != first_text
    prmdb.open("second.yaml", db=tables).learn("third.yaml")
    assert Path("third.yaml").read_text() == first_text


def write_model(attributes, extra=""):
    return f"classes:\n  T:\n    table: t\n    attributes: {{{attributes}}}\n{extra}"


def test_a_frequency_counts_as_repeated_rows(learn_model):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=60), "n": rng.integers(0, 9, 60)})
    rows["y"] = rows.x + rng.logistic(size=60) > 0
    weighted = learn_model(write_model("y: {regression: [x]}", "    frequency: n"), t=rows)
    repeated = learn_model(write_model("y: {regression: [x]}"), t=rows.loc[rows.index.repeat(rows.n)])
    assert weighted.value.tolist() == pytest.approx(repeated.value.tolist(), abs=1e-4)


def test_an_unknown_discrete_parent_is_summed_out(learn_model):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=400), "keen": rng.random(400) < 0.3, "size": rng.integers(1, 4, 400)})
    rows["y"] = np.where(rows.keen, 2, -1) * rows.x + rows["size"] - 2 + rng.logistic(size=400) > 0
    attributes = "keen: {p: 0.3}, size: {states: [1, 2, 3], p: {weights: 1}}, y: {regression: [[keen, x], [size, x]]}"
    learn_model(write_model(attributes), t=rows)
    coefficients = read_coefficients("y", "T")
    likelihoods = [
        np.mean(
            [special.expit(compute_scores(coefficients, {"keen": keen, "size": size, "x": 1.5})) for size in (1, 2, 3)]
        )
        for keen in ("false", "true")
    ]
    expected = 0.3 * likelihoods[1] / (0.7 * likelihoods[0] + 0.3 * likelihoods[1])
    model = prmdb.open("fitted.yaml", db={"t": pd.DataFrame({"id": [1], "x": [1.5], "y": [True]})})
    assert model.query("T[1].keen").probability[1] == pytest.approx(expected) and expected > 0.5


def test_learn_maximizes_the_likelihood_with_an_unknown_parent_summed_out(learn_model):
    rng = np.random.default_rng(0)
    keen, is_known = rng.random(3000) < 0.3, rng.random(3000) < 0.03
    outcomes = 5 + 3 * keen + rng.normal(size=3000)
    rows = {"keen": pd.array(np.where(is_known, keen, None), "boolean"), "y": outcomes}
    learn_model(write_model("keen: {p: 0.3}, y: {type: real, regression: [keen]}"), t=rows)
    priors = np.where(is_known, [~keen, keen], [[0.7], [0.3]])
    expected = optimize.minimize(
        lambda point: -np.log((priors * stats.norm.pdf(outcomes, point[:2, None], point[2])).sum(axis=0)).sum(),
        [5, 8, 1],
        method="Nelder-Mead",
    ).x
    coefficients = read_coefficients("y", "T")
    means = [compute_scores(coefficients, {"keen": state})[0] for state in ("false", "true")]
    assert [*means, coefficients["sd"]] == pytest.approx(expected, abs=0.01)


def test_unknown_parents_with_a_table_and_a_regression_are_fitted(learn_model):
    rng = np.random.default_rng(0)
    size, x = rng.choice([1, 2], 3000, p=[0.8, 0.2]), rng.normal(size=3000)
    keen = 2 * x + rng.logistic(size=3000) > 0
    rows = pd.DataFrame(
        {"size": size, "x": x, "keen": keen, "y": 3 * keen - 2 * size + 1 + rng.logistic(size=3000) > 0}
    )
    rows[["size", "keen"]] = rows[["size", "keen"]].convert_dtypes().mask(rng.random((3000, 2)) < 0.4)
    attributes = "y: {regression: [size, keen]}, size: {states: [1, 2], parents: []}, keen: {regression: [x]}"
    assert learn_model(write_model(attributes), t=rows).value["P(T.size = 2)"] == pytest.approx(0.2, abs=0.03)
    cases = [{"keen": "false", "size": 1}, {"keen": "true", "size": 1}, {"keen": "true", "size": 2}]
    scores = [compute_scores(read_coefficients("y", "T"), case)[0] for case in cases]
    assert scores == pytest.approx([-1, 2, 0], abs=0.25)


def test_an_unknown_real_parent_is_integrated_out(learn_model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    rows = {"x": x, "y": x + 0.3 * x**2 + rng.normal(0, 0.7, 400)}
    learn_model(write_model("x: {p: {normal: 0, sd: 1}}, y: {type: real, regression: [x]}"), t=rows)
    coefficients, grid = read_coefficients("y", "T"), np.linspace(-6, 6, 601)
    means = np.array([compute_scores(coefficients, {"x": value})[0] for value in grid])
    weights = np.exp(-0.5 * grid**2 - 0.5 * ((1.5 - means) / coefficients["sd"]) ** 2)
    result = prmdb.open("fitted.yaml", db={"t": pd.DataFrame({"id": [1], "y": [1.5]})}).query("T[1].x", tolerance=0.02)
    assert result["mean"][0] == pytest.approx(np.average(grid, weights=weights), abs=0.1)


def test_subclasses_and_parameters_are_fitted_to_their_own_rows(learn_model):
    rows = {"kind": ["a", "b"] * 50, "y": [1.0, 11.0, 3.0, 13.0] * 25, "z": [True, False, False, False] * 25}
    text = write_model(
        "y: {type: real, regression: []}, z: {p: rate}",
        "  B: {extends: T, where: kind = 'b', attributes: {y: {regression: []}}}\nparameters: {rate: 0.5}",
    )
    values = learn_model(text, t=rows).value
    assert values[["T.y: intercept", "B.y: intercept", "rate"]].tolist() == pytest.approx([2, 12, 0.25], abs=0.01)


@pytest.mark.parametrize("attribute", ["y: {regression: [key]}", "y: {states: [0, 1, 2], regression: [key]}"])
def test_a_backtest_fits_each_fold_to_its_training_rows(open_model, attribute):
    # Each level has one outcome. A level's four rows are on one date, so a walk forward has never seen it.
    levels = np.arange(160) // 4
    rows = {
        "key": levels.astype(str),
        "day": levels // 20,
        "half": np.arange(160) % 2,
        "y": np.random.default_rng(0).integers(0, 2, 40)[levels],
    }
    model = open_model(write_model(attribute), t=rows)
    model.learn("fitted.yaml")
    fitted = prmdb.open("fitted.yaml", db={"t": pd.DataFrame(rows)})
    assert fitted.backtest("T.y", by="day", from_="1").log_loss.iloc[-1] > 0.6
    assert fitted.backtest("T.y", by="half", from_="1").log_loss.iloc[-1] < 0.4


@pytest.mark.parametrize(
    ("attributes", "command", "message"),
    [
        ("y: {regression: [x]}", "check", "the regression of T.y has not been learned yet"),
        ("y: {regression: [x], coefficients: {intercept: 0}}", "check", "its `regression` differ in x"),
        ("y: {regression: [], coefficients: {intercept: 0, sd: 1}}", "check", "fitted for other states"),
        ("y: {regression: [x], parents: []}", "check", "cannot have both `regression` and `parents`"),
        ("y: {regression: [[x, x + 1, x + 2, x + 3]]}", "check", "at most 3 expressions"),
        (
            "y: {regression: [x], coefficients: {intercept: 0, terms: [{smooth: x, effects: [[1]]}]}}",
            "check",
            "2 values",
        ),
        ("y: {regression: [missing]}", "learn", "missing"),
        ("z: {regression: [x]}", "learn", "T.z is observed on no row"),
        ("z: {p: 0.5}, y: {regression: [z]}", "learn", "reads z, which is unknown on 2 of the 2 rows"),
        ("z: {observed: 'nullif(x, 1)', p: {normal: 0, sd: 1}}, y: {regression: [z]}", "learn", "is real-valued"),
        ("z: {observed: y, regression: [y]}", "backtest", "it reads the plain column y"),
    ],
)
def test_an_invalid_regression_is_reported(open_model, attributes, command, message):
    arguments = {"check": [], "learn": ["fitted.yaml"], "backtest": ["T.z"]}[command]
    with pytest.raises(prmdb.PrmdbError, match=message):
        getattr(open_model(write_model(attributes), t={"x": [1, 2], "y": [True, False]}), command)(*arguments)


LARGE_ROWS = pd.DataFrame({"a": np.arange(2400) % 1200, "b": 0.5, "y": np.arange(2400) % 3 == 0}).astype({"a": str})


@pytest.mark.parametrize("attribute", ["y: {regression: [a]}", "y: {parents: [a, b]}"])
def test_a_large_table_is_stored_beside_the_model(learn_model, attribute):
    learn_model(write_model(attribute), t=LARGE_ROWS)
    assert len(Path("fitted.yaml").read_text()) < 500
    new_rows = {"t": pd.DataFrame({"a": ["3", "new", None], "b": 0.5})}
    probabilities = prmdb.open("fitted.yaml", db=new_rows).query("T.y").probability[1::2].tolist()
    assert probabilities[0] > 0.7
    assert probabilities[1] == probabilities[2] == pytest.approx(1 / 3, abs=0.08)
    content = (path := Path("fitted.tables.jsonl")).read_bytes()
    model = prmdb.open("model.yaml", db={"t": LARGE_ROWS[:9]})
    path.write_bytes(content.replace(b"0.", b"1.", 1))
    with pytest.raises(prmdb.ModelError, match=r"fitted\.tables\.jsonl does not match the model"):
        prmdb.open("fitted.yaml")
    with pytest.raises(prmdb.QuestionError, match="overwrite"):
        model.learn("fitted.yaml")
    path.unlink()
    with pytest.raises(prmdb.ModelError, match="there is no such file"):
        prmdb.open("fitted.yaml")
    path.write_bytes(content)
    model.learn("fitted.yaml")
    assert not path.exists() and len(prmdb.open("fitted.yaml", db=new_rows).query("T.y")) == 6


def test_iconize_copies_the_large_tables(learn_model):
    icon = "  Part: {attributes: {worn: {p: 0.2, private: true}, noisy: {p: [worn: 0.9, else: 0.1]}}}"
    learn_model(write_model("y: {regression: [a]}", icon), t=LARGE_ROWS)
    tables = {"t": pd.DataFrame({"a": ["3"]})}
    Path("icons").mkdir()
    prmdb.open("fitted.yaml", db=tables).iconize("Part", "icons/icon.yaml")
    Path("fitted.tables.jsonl").unlink()
    assert prmdb.open("icons/icon.yaml", db=tables).query("T.y").probability[1] > 0.7


def test_a_backtest_uses_the_fit_for_generic_instances(open_model):
    text = """
        classes:
          Part: {table: part, attributes: {worn: {regression: []}}}
          Machine:
            table: machine
            references: {part: {to: Part, fill: generic}}
            attributes: {noisy: {p: [part.worn: 1, else: 0]}}
    """
    model = open_model(
        text, part={"worn": [True] * 900 + [False] * 100}, machine={"noisy": [True] * 4, "day": [1, 1, 2, 2]}
    )
    assert model.backtest("Machine.noisy", by="day", from_="2").log_loss.iloc[-1] == pytest.approx(
        -np.log(0.9), abs=1e-3
    )
