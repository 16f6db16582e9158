"""Validates the SELECT that `simulate` runs on each sampled world, and finds the tables and columns that it reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sqlglot import exp

from prmdb.errors import ModelError, QuestionError
from prmdb.model.functions import FORBIDDEN_FUNCTIONS
from prmdb.model.queries import parse_query
from prmdb.skeleton.queries import (
    check_query,
    find_table_references,
    get_function_name,
    get_qualified_name,
    load_query_text,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_VOLATILE_FUNCTIONS = {name for name, (problem, _) in FORBIDDEN_FUNCTIONS.items() if problem == "is volatile"}
_ORDER_SENSITIVE_FUNCTIONS = {
    *("any_value", "arbitrary", "first", "last", "array_agg", "list", "group_concat", "listagg", "string_agg"),
    *("json_group_array", "json_group_object"),
    *("first_value", "last_value", "nth_value", "lag", "lead", "ntile", "row_number"),
}
_ARBITRARY_VALUE_AGGREGATES = ("any_value", "arbitrary", "first", "last")
_ORDER_DISCARDING_FUNCTIONS = ("list_sort", "array_sort", "list_reverse_sort", "len", "length", "list_contains")
_RANDOMNESS_FIX = "remove it; for a random event, declare an attribute with a `p`"


class TableReference(NamedTuple):
    """One reference to a table. Unless it `reads_all_columns`, only the columns that the query names are read."""

    name: str
    reads_all_columns: bool


class SimulationQuery:
    """A parsed and validated query for `simulate`. `identifiers` has every identifier in it, in lower case."""

    def __init__(self, sql: str | Path) -> None:
        self.location, text = load_query_text(sql)
        try:
            self.tree = parse_query(
                text, lambda line: self.location if self.location == "SQL" else f"{sql}:{line + 1}", "the text"
            )
        except ModelError as error:
            raise QuestionError(error.place, error.problem, error.fix) from None
        check_query(self.tree, self.location, QuestionError)
        self._check_functions()
        self._check_order()
        self.identifiers = {identifier.name.lower() for identifier in self.tree.find_all(exp.Identifier)}
        self.table_references = [
            TableReference(get_qualified_name(table).lower(), self._reads_all_columns(table))
            for table in find_table_references(self.tree)
        ]

    def _make_error(self, problem: str, fix: str) -> QuestionError:
        return QuestionError(self.location, problem, fix)

    def _check_functions(self) -> None:
        for node in self.tree.walk():
            if isinstance(node, exp.TableSample):
                raise self._make_error("a sample of rows would not follow the seed", _RANDOMNESS_FIX)
            elif isinstance(node, exp.Func) and (function := get_function_name(node)) in _VOLATILE_FUNCTIONS:
                raise self._make_error(f"{function}() is volatile", _RANDOMNESS_FIX)
            elif isinstance(node, exp.Pivot) and not node.args.get("unpivot") and node.args.get("this"):
                problem = "the columns of a PIVOT statement could differ from world to world"
                raise self._make_error(problem, "list them: FROM t PIVOT (count(*) FOR x IN (…))")

    def _check_order(self) -> None:
        """Refuse constructs that depend on the input order of rows, which is lost when worlds share a statement."""
        if self.tree.find(exp.Table, exp.Values) and (construct := next(_find_unordered_constructs(self.tree), None)):
            problem = f"{construct} has no ORDER BY, and the rows of a table or subquery have no order in a world"
            raise self._make_error(problem, f"give {construct} an ORDER BY of its own, such as by the table's key")
        if any(join.method.upper() == "POSITIONAL" for join in self.tree.find_all(exp.Join)):
            raise self._make_error(
                "POSITIONAL JOIN depends on the order of rows", "join on row_number() OVER (ORDER BY …)"
            )

    def _reads_all_columns(self, table: exp.Table) -> bool:
        alias, select = table.alias_or_name.lower(), table.find_ancestor(exp.Select)
        # `g.*` gives every column, and so does `g` alone, as a struct.
        columns = self.tree.find_all(exp.Column)
        if any((column.table if column.is_star else get_qualified_name(column)).lower() == alias for column in columns):
            return True
        if select is None or table.alias_column_names or table.find_ancestor(exp.Pivot):
            return True
        select_nodes = select.walk(prune=lambda node: isinstance(node, exp.Select) and node is not select)
        return any(map(_reads_unnamed_columns, select_nodes))


def _reads_unnamed_columns(node: SqlExpr) -> bool:
    if isinstance(node, exp.Star):
        return not isinstance(node.parent, exp.Func) or get_function_name(node.parent) != "count"
    if isinstance(node, exp.Anonymous):
        return node.name.lower() == "columns"
    is_natural = isinstance(node, exp.Join) and node.method.upper() == "NATURAL"
    return is_natural or isinstance(node, exp.Columns | exp.PositionalColumn | exp.Pivot)


def _find_unordered_constructs(tree: SqlExpr) -> Iterator[str]:
    """Yield the name of each construct whose result depends on an input order that the query does not specify."""
    for node in tree.walk():
        if isinstance(node, exp.Query) and not _has_sort_key(node):
            if (node.args.get("limit") or node.args.get("offset")) and not isinstance(node.parent, exp.Exists):
                yield "LIMIT"
            if (distinct := node.args.get("distinct")) and isinstance(distinct, SqlExpr) and distinct.args.get("on"):
                yield "DISTINCT ON"
            if isinstance(node.parent, exp.Array | exp.Anonymous) and isinstance(node, exp.Select | exp.SetOperation):
                yield "ARRAY(SELECT …)"
        elif isinstance(node, exp.Window) and node.arg_key != "windows" and not _is_window_ordered(node):
            frame = next(filter(None, (window.args.get("spec") for window in _resolve_windows(node))), None)
            if frame and frame.text("kind").upper() == "ROWS" and not _is_whole_partition(frame):
                yield "a window with a ROWS frame"
        elif isinstance(node, exp.Func) and (function := get_function_name(node)) in _ORDER_SENSITIVE_FUNCTIONS:
            yield from () if _is_call_ordered(node) or _selects_arbitrary_value(node) else [f"{function}()"]


def guard_arbitrary_values(query: SqlExpr) -> SqlExpr:
    """Return `query` with each unordered `first`, `any_value` or the like failing on a group whose values differ."""

    def guard_call(call: SqlExpr) -> SqlExpr | None:
        if not _selects_arbitrary_value(call):
            return None
        name, (argument,) = get_function_name(call), map(guard_arbitrary_values, call.iter_expressions())
        # Only `any_value` skips NULL. In a list, NULL counts as a distinct value.
        counted = argument.copy() if name == "any_value" else build.array([argument.copy()])
        problem = f"{name}() has no ORDER BY, and the values of a group differ: add one, such as by the table's key"
        return build.template(
            "CASE WHEN count(DISTINCT $counted) > 1 THEN error($problem) ELSE $value END",
            counted=counted,
            problem=build.literal(problem),
            value=build.call(name, argument),
        )

    return build.rewrite_tree(query, guard_call)


def _selects_arbitrary_value(call: SqlExpr) -> bool:
    """Test whether `call` is an aggregate that returns one of its inputs, with no ORDER BY, FILTER or OVER."""
    if not isinstance(call, exp.Func) or get_function_name(call) not in _ARBITRARY_VALUE_AGGREGATES:
        return False
    modifiers = (exp.Window, exp.Filter, exp.IgnoreNulls, exp.RespectNulls, exp.WithinGroup)
    arguments = list(call.iter_expressions())
    has_modifier = isinstance(call.parent, modifiers) and call.arg_key == "this"
    return not has_modifier and len(arguments) == 1 and not isinstance(arguments[0], exp.Order | exp.Distinct)


def _has_sort_key(node: SqlExpr) -> bool:
    order = node if isinstance(node, exp.Order) else node.args.get("order")
    return order is not None and any(not isinstance(key.this, exp.Null | exp.Boolean) for key in order.expressions)


def _resolve_windows(window: SqlExpr) -> list[SqlExpr]:
    """Return `window` and the named windows that it extends."""
    select = window.find_ancestor(exp.Select)
    definitions = {definition.name.lower(): definition for definition in (select and select.args.get("windows")) or ()}
    windows = [window]
    while parent := definitions.pop(windows[-1].alias.lower(), None):
        windows.append(parent)
    return windows


def _is_window_ordered(window: SqlExpr) -> bool:
    return any(map(_has_sort_key, _resolve_windows(window)))


def _is_whole_partition(frame: SqlExpr) -> bool:
    return frame.text("start").upper() == frame.text("end").upper() == "UNBOUNDED"


def _is_call_ordered(call: SqlExpr) -> bool:
    arguments = call.walk(prune=lambda node: node is not call and isinstance(node, exp.Func | exp.Query | exp.Window))
    if any(isinstance(node, exp.Order) and _has_sort_key(node) for node in arguments):
        return True
    while isinstance(call.parent, exp.Filter | exp.IgnoreNulls | exp.RespectNulls) and call.arg_key == "this":
        call = call.parent
    if isinstance(call.parent, exp.Window) and call.arg_key == "this":
        return _is_window_ordered(call.parent)
    is_order_discarded = (
        isinstance(call.parent, exp.Func) and get_function_name(call.parent) in _ORDER_DISCARDING_FUNCTIONS
    )
    return is_order_discarded or isinstance(call.parent, exp.WithinGroup)
