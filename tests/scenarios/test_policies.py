"""A line with `where` equals one line for each row that passes the condition."""

import pandas as pd
import pytest

from prmdb import QuestionError

COLUMNS = ["scenario", "action", "class", "key", "where", "attribute", "value"]
TARGETS = ["Student.smart", "Student.passes", "Senior.employed"]
FIRST_YEAR_KEYS = ["jane", "1.1", "1.10"]


def run_whatif(model, *lines):
    return model.whatif(pd.DataFrame([("s", *line) for line in lines], columns=COLUMNS), target=TARGETS)


POLICIES = [
    ("set", "Student", "year = 1", FIRST_YEAR_KEYS, "year", "4"),
    ("observe", "Student", "Student.fee > 1", ["jane", "bob"], "smart", "true"),
    ("do", "Registration", "student.year = 1 AND course < 2", ["jane, 1"], "grade", "A"),
    ("forget", "Registration", "grade = 'C'", ["bob, 1"], "grade", None),
    ("remove", "Registration", "course = 1", ["jane, 1", "bob, 1"], None, None),
    ("ask", "Registration", "grade IS NULL", ["jane, 1", "jane, 2"], "grade", None),
    ("observe", "Student", "true", ["bob"], "employed", "false"),
    ("observe", "Registration", "course = 2", ["jane, 2"], "student.smart", "false"),
]


def test_policies_equal_keyed_lines(school):
    lines = []
    for index, (action, class_name, condition, keys, *change) in enumerate(POLICIES):
        lines.append((index, action, class_name, None, condition, *change))
        lines += [(len(POLICIES) + index, action, class_name, key, None, *change) for key in keys]
    result = school.whatif(pd.DataFrame(lines, columns=COLUMNS), target=TARGETS)
    is_policy = result.scenario < len(POLICIES)
    expected = result[~is_policy].assign(scenario=result.scenario - len(POLICIES))
    pd.testing.assert_frame_equal(result[is_policy].reset_index(drop=True), expected.reset_index(drop=True))


def test_policy_skips_rows_that_its_scenario_removes(school):
    removal = ("remove", "Registration", "jane, 1", None, None, None)
    result = run_whatif(school, removal, ("observe", "Registration", None, "grade IS NULL", "grade", "A"))
    expected = run_whatif(school, removal, ("observe", "Registration", "jane, 2", None, "grade", "A"))
    pd.testing.assert_frame_equal(result, expected)


def test_policy_without_matches_equals_baseline_and_adds_note(school):
    result = run_whatif(school, ("set", "Student", None, "year > 9", "year", "1"))
    assert len(result) and not result.delta.any()
    assert "No row passes `where` in scenarios, row 1." in result.attrs["notes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (("set", "Student", "bob", "year = 1", "year", "2"), "both `key` and `where`"),
        (("add", "Student", None, "year = 1", "year", "2"), "`add` needs the key"),
        (("set", None, None, "true", "prior", "0.5"), "a parameter has no rows"),
        (("set", "Student", None, "smart", "year", "2"), "Student.smart is uncertain"),
        (("set", "Student", None, "yaer = 1", "year", "2"), "did you mean year"),
        (("set", "Student", None, "id::INT = 1", "fee", "2"), "convert"),
        (("set", "Student", None, "year > 9", "year", "x"), "does not fit year"),
        (("set", "Student", None, "fee > 1", "year", "5"), "already set this to 2"),
    ],
)
def test_invalid_policy_is_reported_with_its_row(school, line, message):
    with pytest.raises(QuestionError, match=message) as error:
        run_whatif(school, ("set", "Student", None, "year = 3", "year", "2"), line)
    assert "row 2 (scenario s)" in str(error.value)
