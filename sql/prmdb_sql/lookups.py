"""Lookups: subqueries that sum the matching rows of a table. Those in one table are merged into a single subquery.

DuckDB's planning time grows with about the cube of the correlated subqueries in a statement, and cannot be interrupted.
"""

from collections.abc import Sequence

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def is_lookup(node: SqlExpr) -> bool:
    """Return whether `node` is a generated subquery of the form `(SELECT f(sum(x)) FROM table WHERE …)`."""
    return (
        isinstance(node, exp.Subquery)
        and {name for name, clause in node.this.args.items() if clause} == {"expressions", "from_", "where"}
        and any(map(_is_sum, node.this.expressions[0].walk()))
    )


def find_lookups(expression: SqlExpr) -> list[SqlExpr]:
    return list(filter(is_lookup, expression.walk(prune=lambda node: isinstance(node, exp.Subquery))))


def qualify_outer_columns(lookup: SqlExpr, alias: str) -> SqlExpr:
    """Qualify the bare columns in the conditions of `lookup` by `alias`, so that its table's columns hide none."""
    where = build.rewrite_tree(
        lookup.this.args["where"],
        lambda node: build.column(node.name, alias) if isinstance(node, exp.Column) and not node.table else None,
    )
    return exp.Subquery(this=exp.Select(**(lookup.this.args | {"where": where})))


def _is_sum(node: SqlExpr) -> bool:
    return isinstance(node, exp.Anonymous) and node.name == "sum"


def merge_lookups(lookups: Sequence[SqlExpr]) -> SqlExpr:
    """Return a subquery whose value is the list of the values of `lookups`.

    They differ only in their conditions. The conjuncts that all share stay in the WHERE clause, where they can become
    the keys of a join.
    """
    conditions = [list(build.iter_conjuncts(lookup.this.args["where"].this)) for lookup in lookups]
    shared = [conjunct for conjunct in conditions[0] if all(conjunct in others for others in conditions)]
    first = lookups[0].this

    def build_value(conjuncts: Sequence[SqlExpr]) -> SqlExpr:
        is_match = build.all_of(conjunct for conjunct in conjuncts if conjunct not in shared)

        def filter_sum(node: SqlExpr) -> SqlExpr | None:
            return build.call("sum", build.case([(is_match, node.expressions[0])])) if _is_sum(node) else None

        return build.rewrite_tree(first.expressions[0].unalias(), filter_sum)

    clauses = {
        "expressions": [build.array(map(build_value, conditions))],
        "where": exp.Where(this=build.all_of(shared)),
    }
    return exp.Subquery(this=exp.Select(**(first.args | clauses)))
