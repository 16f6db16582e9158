"""Parsers for the text of assignments (evidence and interventions) and of likelihoods (virtual evidence)."""

import math

from sqlglot.tokens import TokenType

from prmdb.errors import QuestionError
from prmdb.model.expressions import parse_expression
from prmdb.model.spec import ParsedExpression
from prmdb.model.tokens import TokenizedSql, format_excerpt

_ASSIGNMENT_FIX = 'write it as in "Student[jane].smart = true"'
_LIKELIHOOD_FIX = 'write it as in "Student[jane].smart = true: 0.8, false: 0.2"'


def parse_assignment(text: str, location: str) -> tuple[ParsedExpression, str]:
    """Parse `X = v` into the expression X and the unquoted text of the state v."""
    tokens = TokenizedSql(text, location, QuestionError)
    target, state_span = _split_assignment(tokens, _ASSIGNMENT_FIX)
    return target, tokens.get_unquoted_text(state_span)


def parse_likelihood(text: str, location: str) -> tuple[ParsedExpression, dict[str, float]]:
    """Parse `X = v1: 0.8, v2: 0.2` into the expression X and the weight of each listed state."""
    tokens = TokenizedSql(text, location, QuestionError)
    target, pairs_span = _split_assignment(tokens, _LIKELIHOOD_FIX)
    weights: dict[str, float] = {}
    for pair_span in tokens.split_span(pairs_span, TokenType.COMMA):
        weight_span = tokens.split_span(pair_span, TokenType.COLON)[-1]
        state_span = range(pair_span.start, weight_span.start - 1)
        if not state_span or not weight_span:
            raise tokens.make_error("each state needs a `:` and a weight", _LIKELIHOOD_FIX)
        state = tokens.get_unquoted_text(state_span)
        if state in weights:
            raise tokens.make_error(f"the state {state} is given twice", "give each state one weight")
        weights[state] = _parse_weight(tokens, tokens.get_source_text(weight_span[0], weight_span[-1]))
    if not any(weights.values()):
        raise tokens.make_error("every weight is 0", "give at least one state a weight above 0")
    return target, weights


def _split_assignment(tokens: TokenizedSql, fix: str) -> tuple[ParsedExpression, range]:
    """Return the expression to the left of `=`, and the token span to its right."""
    target_span, *value_spans = tokens.split_span(range(len(tokens)), TokenType.EQ)
    if not target_span or not value_spans or not value_spans[0]:
        raise tokens.make_error("a variable, `=` and a state are needed", fix)
    if len(value_spans) > 1:
        raise tokens.make_error(
            "more than one `=`", "pass each variable as a separate value, and quote a state that contains `=`"
        )
    return parse_expression(
        tokens.get_source_text(target_span[0], target_span[-1]), tokens.location, QuestionError
    ), value_spans[0]


def _parse_weight(tokens: TokenizedSql, text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise tokens.make_error(
            f"the weight {format_excerpt(text)} is not a finite number of at least 0", _LIKELIHOOD_FIX
        )
    return weight
