"""Subquery decorrelation: rewrites many correlated lookups in one table as a single join to a pivot of that table.

A distribution stored in a table has a subquery for each cell, and each one can double the size of Spark's plan.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.lookups import find_lookups, is_lookup
from prmdb_sql.spark.scalars import get_arguments, get_function_name

# Each guard that is split on doubles the sums of a cell.
_MAX_GUARDS = 4


@dataclass
class _LookupPivot:
    """A pivot of `table` with a column for each sum. It is grouped and joined by `keys`, which are (inner, outer)
    pairs.
    """

    table: exp.Table
    alias: str
    keys: Sequence[tuple[SqlExpr, SqlExpr]]
    compared_columns: dict[SqlExpr, str] = field(default_factory=dict)
    sums: dict[SqlExpr, str] = field(default_factory=dict)

    def add_sum(self, term: SqlExpr, conditions: Sequence[SqlExpr]) -> SqlExpr:
        """Return the pivot column that sums `term` over the rows that satisfy `conditions`, adding it if it is new."""
        filtered_term = build.case([(build.all_of(map(self._extract_left_operand, conditions)), term)])
        return build.column(self.sums.setdefault(filtered_term, f"prmdb_sum{len(self.sums)}"), self.alias)

    def _extract_left_operand(self, condition: SqlExpr) -> SqlExpr:
        """Replace the left side of an equality by a shared column. A state's index is a long expression that every cell
        compares.
        """
        if not isinstance(condition, exp.EQ):
            return condition
        name = self.compared_columns.setdefault(condition.this, f"prmdb_left{len(self.compared_columns)}")
        return build.equal(build.column(name, self.table.alias), condition.expression)

    def build_join(self) -> exp.Join:
        table_alias = self.table.alias
        rows = build.select(
            {name: expression for expression, name in self.compared_columns.items()}, self.table, table_alias, star=True
        )
        keys = {f"prmdb_key{index}": inner for index, (inner, _) in enumerate(self.keys)}
        sums = {name: build.call("sum", expression) for expression, name in self.sums.items()}
        pairs = zip(keys, self.keys, strict=True)
        key_conditions = [
            build.binary(exp.NullSafeEQ, build.column(name, self.alias), outer) for name, (_, outer) in pairs
        ]
        grouped = build.select(keys | sums, rows, table_alias, group_by=list(keys.values()))
        return build.join(grouped, self.alias, build.all_of(key_conditions), "LEFT")


def decorrelate_lookups(select: exp.Select, get_column_names: Callable[[exp.Table], Collection[str]]) -> exp.Select:
    """Replace each `(SELECT coalesce(sum(x), c) FROM table WHERE …)` in the projections of `select` by a column of a
    joined pivot.
    """
    # A bare `*` would select the pivot's columns too, and a GROUP BY would hide them.
    has_bare_star = any(isinstance(projection, exp.Star) for projection in select.expressions)
    if has_bare_star or select.args.get("group") or not select.args.get("from_"):
        return select
    if not any(map(find_lookups, select.expressions)):
        return select
    pivots: dict[tuple[SqlExpr, ...], _LookupPivot] = {}

    def build_pivot_sum(
        table: exp.Table,
        term: SqlExpr,
        inner_conditions: list[SqlExpr],
        keys: list[tuple[SqlExpr, SqlExpr]],
        remaining_guards: int,
    ) -> SqlExpr:
        for index, (inner, outer) in enumerate(keys):
            other_keys = keys[:index] + keys[index + 1 :]
            if not outer.find(exp.Column):
                return build_pivot_sum(
                    table,
                    term,
                    [*inner_conditions, build.binary(exp.NullSafeEQ, inner, outer)],
                    other_keys,
                    remaining_guards,
                )
            if remaining_guards and (branch := _match_guarded_constant(outer)):
                present_sum, absent_sum = (
                    build_pivot_sum(
                        table, term, inner_conditions, [(inner, key_value), *other_keys], remaining_guards - 1
                    )
                    for key_value in (branch.args["true"], exp.Null())
                )
                return build.case([(branch.this, present_sum)], absent_sum)
        pivot_key = (table, *(operand for pair in keys for operand in pair))
        return pivots.setdefault(pivot_key, _LookupPivot(table, f"prmdb_pivot{len(pivots)}", keys)).add_sum(
            term, inner_conditions
        )

    def replace_lookup(node: SqlExpr) -> SqlExpr | None:
        if not isinstance(node, exp.Query):
            return None
        if not (is_lookup(node) and (parts := _split_lookup(node.this))):
            return node
        table, term, default, condition = parts
        inner_names = {column_name.lower() for column_name in get_column_names(table)}

        def classify_columns(expression: SqlExpr) -> set[bool]:
            """Return a set with True if `expression` reads the lookup table, and with False if it reads the
            outer row.
            """
            columns = expression.find_all(exp.Column)
            return {
                column.table.lower() == table.alias.lower() if column.table else column.name.lower() in inner_names
                for column in columns
            }

        inner_conditions, keys = [], []
        for conjunct in build.iter_conjuncts(condition):
            if False not in classify_columns(conjunct):
                inner_conditions.append(conjunct)
            elif isinstance(conjunct, exp.NullSafeEQ) and (
                classify_columns(conjunct.this),
                classify_columns(conjunct.expression),
            ) == ({True}, {False}):
                keys.append((conjunct.this, conjunct.expression))
            else:
                return node
        if not inner_names or False in classify_columns(term) or classify_columns(default):
            return node
        return build.call("coalesce", build_pivot_sum(table, term, inner_conditions, keys, _MAX_GUARDS), default)

    expressions = [build.rewrite_tree(projection, replace_lookup) for projection in select.expressions]
    joins = [*(select.args.get("joins") or ()), *(pivot.build_join() for pivot in pivots.values())]
    return exp.Select(**{**select.args, "expressions": expressions, "joins": joins})


def _split_lookup(query: SqlExpr) -> tuple[exp.Table, SqlExpr, SqlExpr, SqlExpr] | None:
    """Return the table, summed term, default and condition of a lookup `query`, or None if it has another form."""
    if len(list(query.find_all(exp.Select))) > 1:
        return None
    table, value = query.args["from_"].this, query.expressions[0].unalias()
    if not (isinstance(table, exp.Table) and table.alias and get_function_name(value) == "coalesce"):
        return None
    total, *defaults = get_arguments(value)
    if get_function_name(total) != "sum" or len(defaults) != 1:
        return None
    return table, get_arguments(total)[0], defaults[0], query.args["where"].this


def _match_guarded_constant(value: SqlExpr) -> exp.If | None:
    """Return the branch of `CASE WHEN guard THEN constant END`, the state of a parent that may be absent, or None."""
    case = value.unnest()
    if isinstance(case, exp.Case) and not case.this and not case.args.get("default"):
        first, *others = case.args["ifs"]
        return None if others or first.args["true"].find(exp.Column) else first
    return None
