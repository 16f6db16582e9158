"""Compiles a query expression that is linear in counts and sums to its terms, so that no sum needs a variable."""

from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.aggregates import SumTerms, compile_sum_terms, get_aggregate_name
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import QuestionError
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DeterministicCpd, FactorTemplate
from prmdb.model.expressions import is_aggregate, parse_expression
from prmdb.model.spec import ParsedExpression
from prmdb.skeleton.aggregate_rows import GroupRelation
from prmdb_sql.build import SqlExpr, literal


class LinearForm(NamedTuple):
    """`constant` plus a weighted sum of counts and sums. Each of `sums` is a coefficient and its terms."""

    constant: float
    sums: tuple[tuple[float, SumTerms], ...] = ()

    def scale_by(self, factor: float) -> LinearForm:
        return LinearForm(factor * self.constant, tuple((factor * weight, terms) for weight, terms in self.sums))

    def add_form(self, other: LinearForm) -> LinearForm:
        return LinearForm(self.constant + other.constant, self.sums + other.sums)


_ONE = LinearForm(1.0)


class TotalTarget(NamedTuple):
    """A ratio of two linear forms, for each row that the constant target `instances` selects."""

    instances: QueryTarget
    numerator: LinearForm
    denominator: LinearForm

    def list_sums(self) -> list[SumTerms]:
        return [terms for _, terms in (*self.numerator.sums, *self.denominator.sums)]

    def list_graph_targets(self) -> list[QueryTarget]:
        """Return the targets that a template graph needs to ground the total."""
        return [self.instances, *(QueryTarget("", terms.template, None) for terms in self.list_sums())]


def compile_total(
    query: CompiledQuery, text: str, where: str | None = None, groups: GroupRelation | None = None
) -> TotalTarget | None:
    """Compile `text` as `CompiledQuery.compile_target` does, or return None if it is not a total.

    A total combines `count`, `count_if`, `sum` and `avg` with numbers by `+`, `-`, `*` and `/`, so that it is a ratio
    of two linear forms. Whether the denominator is certain is known only after grounding.
    """
    expression = parse_expression(text, f"query {text}", QuestionError)
    if not any(map(is_aggregate, expression.tree.walk())):
        return None
    scope, model_class, row_filter = query.create_target_scope(expression, where, groups)
    if not (ratio := _compile_ratio(query, expression.tree, expression, scope)):
        return None
    template = FactorTemplate(text, scope.relation, expression.location)
    template.set_cpd(DeterministicCpd((literal(0),)))
    return TotalTarget(QueryTarget(text, template.freeze(), row_filter, model_class), *ratio)


def _compile_ratio(
    query: CompiledQuery, node: SqlExpr, expression: ParsedExpression, scope: ExpressionScope
) -> tuple[LinearForm, LinearForm] | None:
    """Return the numerator and the denominator of `node`, or None if it is not a ratio of linear forms."""
    node = node.unnest()
    if isinstance(node, exp.Literal) and node.is_number:
        return LinearForm(float(node.this)), _ONE
    if is_aggregate(node):
        name = get_aggregate_name(node)
        functions = ("sum", "count") if name == "avg" else (name,) if name in ("count", "count_if", "sum") else ()
        sums = [compile_sum_terms(query.compiled_model.compiler, node, expression, scope, name) for name in functions]
        forms = [LinearForm(0.0, ((1.0, terms),)) for terms in sums if terms]
        return (forms[0], forms[1] if forms[1:] else _ONE) if forms else None
    if isinstance(node, exp.Neg):
        operand = _compile_ratio(query, node.this, expression, scope)
        return operand and (operand[0].scale_by(-1), operand[1])
    if not isinstance(node, exp.Add | exp.Sub | exp.Mul | exp.Div):
        return None
    left, right = (_compile_ratio(query, operand, expression, scope) for operand in (node.this, node.expression))
    if not left or not right:
        return None
    if isinstance(node, exp.Div):
        # The reciprocal of a ratio would be 0, and not NULL, where that ratio's denominator is 0.
        if right[1].sums or right[0] == LinearForm(0.0):
            return None
        right = right[1], right[0]
    denominator = _multiply_forms(left[1], right[1])
    if isinstance(node, exp.Mul | exp.Div):
        numerator = _multiply_forms(left[0], right[0])
    else:
        first, second = _multiply_forms(left[0], right[1]), _multiply_forms(right[0], left[1])
        numerator = first and second and first.add_form(second.scale_by(1 if isinstance(node, exp.Add) else -1))
    return numerator and denominator and (numerator, denominator)


def _multiply_forms(left: LinearForm, right: LinearForm) -> LinearForm | None:
    """Return the product of two forms, or None unless one of them is constant."""
    if left.sums and right.sums:
        return None
    return left.scale_by(right.constant) if left.sums else right.scale_by(left.constant)
