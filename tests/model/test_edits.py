import pytest

from prmdb.errors import QuestionError
from prmdb.model.edits import parse_assignment, parse_likelihood


@pytest.mark.parametrize(
    ("text", "target", "state"),
    [
        ("Lawn[1].wet = true", "Lawn[1].wet", "true"),
        ("Team['a=b'].form='very good'", "Team['a=b'].form", "very good"),
        ("Team[a=b].strength = -1", "Team[a=b].strength", "-1"),
        ("Team[a].strength=-1", "Team[a].strength", "-1"),
        ("Mark[2].grade = C+", "Mark[2].grade", "C+"),
        ("Agent[1].code = 007", "Agent[1].code", "007"),
    ],
)
def test_assignment(text, target, state):
    expression, value = parse_assignment(text, "--do")
    assert (expression.text, expression.location, value) == (target, "--do", state)


def test_likelihood():
    expression, weights = parse_likelihood("Mark[1, 2].grade = C+: 0.8, 'a, b: c':2e-1, -1: 0, 10:30: 3", "here")
    assert expression.text == "Mark[1, 2].grade"
    assert weights == {"C+": 0.8, "a, b: c": 0.2, "-1": 0, "10:30": 3}


@pytest.mark.parametrize("text", ["", "a", "a =", "= 1", "a >= 1", "a = 1 AND b = 2", "a + = 1", "a = 'b"])
def test_bad_assignment(text):
    with pytest.raises(QuestionError, match="--do"):
        parse_assignment(text, "--do")


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("a", "weight"),
        ("a: 1,", "weight"),
        (": 1", "weight"),
        ("a: -1", "at least 0"),
        ("a: nan", "finite"),
        ("a: 1e999", "finite"),
        ("a: much", "much"),
        ("a: 0, b: 0", "every weight is 0"),
        ("a: 1, 'a': 2", "twice"),
    ],
)
def test_bad_likelihood(pairs, message):
    with pytest.raises(QuestionError, match=message):
        parse_likelihood(f"x = {pairs}", "here")
