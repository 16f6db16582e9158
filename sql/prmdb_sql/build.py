"""Constructors of sqlglot expressions. Names become quoted identifiers and values literals, so no text is parsed as
SQL.

The constructors never copy or mutate their arguments, so one subtree can be shared by many statements. To transform an
expression use `rewrite_tree`, which leaves the original unchanged.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cache

import sqlglot
from sqlglot import exp

from prmdb_sql.fast_rendering import collapse_projections

SqlExpr = exp.Expr
Scalar = bool | int | float | Decimal | str | None


def identifier(name: str) -> exp.Identifier:
    return exp.Identifier(this=name, quoted=True)


def column(name: str, table: str | None = None) -> exp.Column:
    return exp.Column(this=identifier(name), table=identifier(table) if table else None)


def table(name: str, schema: str | None = None, catalog: str | None = None) -> exp.Table:
    return exp.Table(
        this=identifier(name),
        db=identifier(schema) if schema else None,
        catalog=identifier(catalog) if catalog else None,
    )


def cast(expression: SqlExpr, sql_type: str) -> SqlExpr:
    """Build a CAST. `sql_type` is not escaped, so it must come from prmdb or the catalog, never from the user."""
    return exp.Cast(this=expression, to=exp.Var(this=sql_type))


def try_cast(expression: SqlExpr, sql_type: str) -> SqlExpr:
    return exp.TryCast(this=expression, to=exp.Var(this=sql_type))


_ANNOTATION_KEY = "prmdb_annotation"


def literal(value: Scalar) -> SqlExpr:
    if value is None:
        return exp.Null()
    if isinstance(value, bool):
        return exp.Boolean(this=value)
    if isinstance(value, str):
        return exp.Literal(this=value, is_string=True)
    if isinstance(value, float) and not math.isfinite(value):
        return cast(literal(str(value)), "DOUBLE")
    # Without an exponent DuckDB reads a float as a DECIMAL.
    text = f"{value:.17e}" if isinstance(value, float) else f"{value:f}" if isinstance(value, Decimal) else str(value)
    number = exp.Literal(this=text, is_string=False)
    return exp.Paren(this=number) if text.startswith("-") else number


def call(function: str, *arguments: SqlExpr) -> SqlExpr:
    return exp.Anonymous(this=function, expressions=list(arguments))


def parenthesize(expression: SqlExpr) -> SqlExpr:
    """Return `expression` in parentheses, unless it is safe as an operand without them."""
    is_atom = isinstance(expression, exp.Column | exp.Literal | exp.Paren | exp.Anonymous | exp.Cast | exp.Case)
    return expression if is_atom else exp.Paren(this=expression)


def binary(operator: type[SqlExpr], left: SqlExpr, right: SqlExpr) -> SqlExpr:
    return operator(this=parenthesize(left), expression=parenthesize(right))


def fold_balanced(operator: type[SqlExpr], expressions: Sequence[SqlExpr], identity: Scalar) -> SqlExpr:
    """Combine `expressions` with an associative `operator`, or return `identity` if there are none.

    The tree is balanced, because DuckDB limits the depth of an expression.
    """
    if len(expressions) < 2:
        return expressions[0] if expressions else literal(identity)
    midpoint = len(expressions) // 2
    return binary(
        operator,
        fold_balanced(operator, expressions[:midpoint], identity),
        fold_balanced(operator, expressions[midpoint:], identity),
    )


def sum_of(expressions: Iterable[SqlExpr]) -> SqlExpr:
    return fold_balanced(exp.Add, list(expressions), 0.0)


def all_of(expressions: Iterable[SqlExpr]) -> SqlExpr:
    return fold_balanced(exp.And, list(expressions), True)


def any_of(expressions: Iterable[SqlExpr]) -> SqlExpr:
    return fold_balanced(exp.Or, list(expressions), False)


def iter_conjuncts(expression: SqlExpr) -> Iterator[SqlExpr]:
    """Yield the operands of nested ANDs, without their parentheses."""
    expression = expression.unnest()
    if isinstance(expression, exp.And):
        yield from iter_conjuncts(expression.this)
        yield from iter_conjuncts(expression.expression)
    else:
        yield expression


def equal(left: SqlExpr, right: SqlExpr) -> SqlExpr:
    return binary(exp.EQ, left, right)


def not_(expression: SqlExpr) -> SqlExpr:
    return exp.Not(this=parenthesize(expression))


def is_null(expression: SqlExpr) -> SqlExpr:
    return exp.Is(this=parenthesize(expression), expression=exp.Null())


def is_in(expression: SqlExpr, query: SqlExpr) -> SqlExpr:
    """Build `expression IN (…)` over the single column of the table or query `query`."""
    return exp.In(this=parenthesize(expression), query=scalar_subquery(select({}, query, star=True)))


def is_true(expression: SqlExpr) -> SqlExpr:
    """Build a condition that is false, rather than NULL, where `expression` is NULL."""
    return call("coalesce", cast(expression, "BOOLEAN"), literal(False))


def case(
    branches: Iterable[tuple[SqlExpr, SqlExpr]], default: SqlExpr | None = None, operand: SqlExpr | None = None
) -> SqlExpr:
    """Build a CASE from (condition, value) `branches`. With `operand`, build a simple CASE that compares it to each."""
    ifs = [exp.If(this=condition, true=value) for condition, value in branches]
    return exp.Case(this=operand, ifs=ifs, default=default) if ifs else default or exp.Null()


def array(expressions: Iterable[SqlExpr]) -> SqlExpr:
    return call("list_value", *expressions)


def from_item(source: SqlExpr, alias: str) -> SqlExpr:
    """Wrap a table or a query as a FROM item named `alias`."""
    table_alias = exp.TableAlias(this=identifier(alias))
    if isinstance(source, exp.Table):
        return exp.Table(**{**source.args, "alias": table_alias})
    return exp.Subquery(this=source, alias=table_alias)


def join(source: SqlExpr, alias: str, on: SqlExpr | None = None, side: str | None = None) -> exp.Join:
    """Build an inner join, or a LEFT, SEMI or ANTI join according to `side`. Without `on`, build a cross join."""
    join_kind = "CROSS" if on is None else side if side in ("SEMI", "ANTI") else None
    return exp.Join(this=from_item(source, alias), on=on, kind=join_kind, side=side if side == "LEFT" else None)


def select(
    columns: Mapping[str, SqlExpr],
    source: SqlExpr | None = None,
    alias: str = "t",
    *,
    star: bool = False,
    joins: Sequence[exp.Join] = (),
    where: SqlExpr | None = None,
    group_by: Sequence[SqlExpr] = (),
    having: SqlExpr | None = None,
    order_by: Sequence[SqlExpr] = (),
    distinct: bool = False,
    limit: int | None = None,
) -> exp.Select:
    """Build a SELECT of `columns`, keyed by their aliases. With `star`, all columns of `source` precede them."""
    star_columns = [exp.Column(this=exp.Star(), table=identifier(alias))] if star else []
    return exp.Select(
        expressions=star_columns
        + [exp.Alias(this=expression, alias=identifier(label)) for label, expression in columns.items()],
        from_=None if source is None else exp.From(this=from_item(source, alias)),
        joins=list(joins) or None,
        where=None if where is None else exp.Where(this=where),
        group=exp.Group(expressions=list(group_by)) if group_by else None,
        having=None if having is None else exp.Having(this=having),
        order=exp.Order(expressions=list(order_by)) if order_by else None,
        distinct=exp.Distinct() if distinct else None,
        limit=None if limit is None else exp.Limit(expression=literal(limit)),
    )


def union_all(selects: Sequence[SqlExpr]) -> SqlExpr:
    if len(selects) == 1:
        return selects[0]
    midpoint = len(selects) // 2
    left, right = (exp.Subquery(this=union_all(part)) for part in (selects[:midpoint], selects[midpoint:]))
    return exp.Union(this=left, expression=right, distinct=False)


def annotate(expression: SqlExpr, annotation: Hashable) -> SqlExpr:
    """Attach `annotation` to the root node of `expression`, in place, and return the expression.

    A node has at most one annotation. `rewrite_tree` preserves it, and it does not affect the rendered SQL.
    """
    expression.meta[_ANNOTATION_KEY] = annotation
    return expression


def get_annotation[T](expression: SqlExpr, annotation_type: type[T]) -> T | None:
    """Return the annotation of the root node of `expression` if it is an `annotation_type`, and otherwise None."""
    annotation = expression.meta_get(_ANNOTATION_KEY)
    return annotation if isinstance(annotation, annotation_type) else None


class ArbitraryHash:
    """The annotation of a hash for which any well-mixed function serves, so that another database may use its own."""


def arbitrary_hash(*values: SqlExpr) -> SqlExpr:
    """Build a non-negative BIGINT whose bits are a pseudorandom function of `values`."""
    # DuckDB combines the hashes of several values weakly, so the result is hashed again.
    bits = binary(exp.BitwiseRightShift, call("hash", call("hash", *values)), literal(1))
    return annotate(cast(bits, "BIGINT"), ArbitraryHash())


def rewrite_tree(expression: SqlExpr, replace: Callable[[SqlExpr], SqlExpr | None]) -> SqlExpr:
    """Return a copy of `expression` in which each outermost node that `replace` maps to a non-None value is
    replaced.
    """
    if (replacement := replace(expression)) is not None:
        return replacement
    arguments = expression.args.copy()
    for key, value in arguments.items():
        if isinstance(value, exp.Expr):
            arguments[key] = rewrite_tree(value, replace)
        elif isinstance(value, list):
            arguments[key] = [rewrite_tree(child, replace) if isinstance(child, exp.Expr) else child for child in value]
    rewritten = type(expression)(**arguments)
    annotation = expression.meta_get(_ANNOTATION_KEY)
    return rewritten if annotation is None else annotate(rewritten, annotation)


@cache
def _parse_template(text: str) -> SqlExpr:
    return sqlglot.parse_one(text, dialect="duckdb")


def template(text: str, **substitutions: SqlExpr) -> SqlExpr:
    """Parse the trusted SQL `text`, and replace each `$name` placeholder with `substitutions[name]`."""

    def substitute_placeholder(node: SqlExpr) -> SqlExpr | None:
        if isinstance(node, exp.Placeholder):
            replacement = substitutions[node.name]
            is_operand = isinstance(node.parent, exp.Binary | exp.Unary | exp.Between | exp.In)
            return parenthesize(replacement) if is_operand and not isinstance(node.parent, exp.Paren) else replacement
        if isinstance(node, exp.Table) and isinstance(node.this, exp.Placeholder):
            return from_item(substitutions[node.this.name], node.alias or node.this.name)
        return None

    return rewrite_tree(_parse_template(text), substitute_placeholder)


def _copy_tree(expression: SqlExpr) -> SqlExpr:
    return rewrite_tree(expression, lambda node: node if type(node) in (exp.Identifier, exp.Var) else None)


def render(expression: SqlExpr, pretty: bool = False) -> str:
    """Return `expression` as DuckDB SQL."""
    # The generator rewrites some constructs in place, though never a name, and subtrees are shared.
    expression_copy = _copy_tree(expression) if pretty else collapse_projections(expression, _copy_tree)
    return expression_copy.sql(dialect="duckdb", copy=False, pretty=pretty, comments=False)


def prerender(expression: SqlExpr) -> SqlExpr:
    """Render `expression` to a single leaf of DuckDB SQL, for a large subtree that many statements repeat."""
    return exp.Var(this=render(expression))


def with_ctes(cte_queries: Mapping[str, SqlExpr], query: exp.Select) -> exp.Select:
    """Return `query` with a WITH clause that defines `cte_queries` in order."""
    ctes = [
        exp.CTE(this=cte_query, alias=exp.TableAlias(this=identifier(label)))
        for label, cte_query in cte_queries.items()
    ]
    return exp.Select(**{**query.args, "with_": exp.With(expressions=ctes)}) if ctes else query


def scalar_subquery(query: SqlExpr) -> SqlExpr:
    """Wrap a `query` of one row and one column as a value."""
    return exp.Subquery(this=query)
