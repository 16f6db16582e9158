"""Parsing of a state in a query as a typed SQL literal."""

import re
from decimal import Decimal

from prmdb.compiler.binder import ExpressionBinder
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import QuestionError, translate_sql_errors
from prmdb.ir.domain_types import replace_parents_with_nulls
from prmdb.ir.domains import (
    describe_invalid_state,
    parse_state,
)
from prmdb.ir.templates import ParentRef
from prmdb.skeleton.rows import get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import is_numeric


def parse_state_literal(binder: ExpressionBinder, text: str, expression: SqlExpr, scope: ExpressionScope) -> SqlExpr:
    """Return `text` from a query as a literal that `expression` can equal, or raise `QuestionError`."""
    location, parent, skeleton = scope.context.location, get_symbol(expression.unnest()), binder.skeleton
    variable_name = str(parent.template) if isinstance(parent, ParentRef) else "the expression"
    states = binder.get_state_order(expression)
    if states is None:
        with translate_sql_errors(location, "correct the expression", QuestionError):
            sql_type = skeleton.infer_type(scope.relation, replace_parents_with_nulls(skeleton, expression))
        if is_numeric(sql_type) and not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", text):
            raise QuestionError(
                location, f"{text} is not a state of {variable_name}, which is a number", "use a numeric value"
            )
        if not is_numeric(sql_type) and sql_type not in ("BOOLEAN", "VARCHAR", '"NULL"'):
            state_value = build.try_cast(build.literal(text), sql_type)
            if skeleton.database.fetch_rows(build.select({"is_invalid": build.is_null(state_value)}))[0][0]:
                problem = f"{text} is not a state of {variable_name}, whose type is {sql_type}"
                raise QuestionError(location, problem, f"use a value of type {sql_type}")
            return build.cast(build.literal(text), sql_type)
        states = (False, True) if sql_type == "BOOLEAN" else (Decimal(text),) if is_numeric(sql_type) else (text,)
    if (state := parse_state(text, states)) is None:
        raise QuestionError(location, *describe_invalid_state(text, variable_name, states))
    return build.literal(state)


def build_likelihood(
    binder: ExpressionBinder, expression: SqlExpr, weights: dict[str, float], scope: ExpressionScope
) -> SqlExpr:
    """Return a probability that is proportional to the weight of the state of `expression`, or 0 if it has none."""
    scale = max(1.0, *weights.values())
    branches = [
        (parse_state_literal(binder, state, expression, scope), build.literal(weight / scale))
        for state, weight in weights.items()
    ]
    return build.case(branches, build.literal(0.0), operand=build.parenthesize(expression))
