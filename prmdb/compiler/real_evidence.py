"""Evidence of the form `X = 3.2` on a real attribute, which is an observation and not an event of probability 0."""

from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.context import Binder
from prmdb.compiler.instances import is_uncertain
from prmdb.compiler.resolver import ResolvedName
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import QuestionError, translate_sql_errors
from prmdb.ir.cpd_builders import cast_to_double
from prmdb.ir.edits import observe_real
from prmdb.ir.real_observations import generate_support_violations
from prmdb.ir.reals import is_count
from prmdb.ir.templates import FactorTemplate
from prmdb.model import spec
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.rows import ColumnRef, find_symbols, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import quote_option


class RealObservation(NamedTuple):
    """The parsed `name` of a real attribute, and its compiled `value`. If `is_count`, it is also a valid event."""

    name: SqlExpr
    value: SqlExpr
    is_count: bool


def match_real_observation(
    binder: Binder, conjunct: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
) -> RealObservation | None:
    """Return the observation that `conjunct`, a subtree of `expression`, states, or None if it is an event."""
    if not isinstance(equality := conjunct.unnest(), exp.EQ | exp.NullSafeEQ):
        return None
    sides = [equality.this.unnest(), equality.expression.unnest()]
    for name, other_side in (sides, sides[::-1]):
        chain = expression.chains[name.name] if isinstance(name, exp.Placeholder) else ()
        resolved = binder.resolver.resolve_name(chain, scope.context) if chain[1:] else None
        if not isinstance(resolved, ResolvedName) or not resolved.member or isinstance(resolved.member, ColumnRef):
            continue
        if not all(template.is_real for template in resolved.member):
            continue
        value = binder.bind_subexpression(other_side, expression, scope)
        if is_uncertain(value):
            return None
        if scope.relation is binder.skeleton.root_relation and find_symbols(value, ColumnRef):
            # The attribute is on other rows than those on which the value is defined.
            with translate_sql_errors(expression.location, "compare it with a number", QuestionError):
                query = select_from(scope.relation, {"value": cast_to_double(value)})
                value = build.literal(binder.skeleton.database.fetch_rows(query)[0][0])
        return RealObservation(name, value, all(map(is_count, resolved.member)))
    return None


def add_real_observation(
    skeleton: Skeleton, template: FactorTemplate, row_filter: SqlExpr, value: SqlExpr, location: str
) -> FactorTemplate:
    """Return `template` observed as `value` on the rows of `row_filter`.

    Raises:
        QuestionError: `value` is outside the support of the distribution, or differs from an existing observation.
    """
    number = cast_to_double(value)

    def holds_on_any_row(condition: SqlExpr) -> bool:
        with translate_sql_errors(location, "compare it with a number", QuestionError):
            return skeleton.has_row(template.relation, build.all_of([row_filter, condition]))

    for condition, expected in (
        (build.is_null(number), "a number, not NULL"),
        *generate_support_violations(template, number),
    ):
        if holds_on_any_row(condition):
            raise QuestionError(location, f"{template} must be {expected}", "correct the value")
    if template.observed_value and holds_on_any_row(build.binary(exp.NEQ, template.observed_value, number)):
        fix = f"retract a stored observation with {quote_option('forget')}, or remove one of the two values"
        raise QuestionError(location, f"{template} is already observed there, with a different value", fix)
    return observe_real(template, row_filter, value)
