"""Fast path that renders the simple scalar expressions of a query, which are most of a generated statement.

The text equals that of sqlglot's generator, which still renders the clauses and every other expression.
"""

from collections.abc import Callable
from typing import Any

from sqlglot import exp

_OPERATORS = {
    **{exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.And: "AND", exp.Or: "OR"},
    **{exp.EQ: "=", exp.NEQ: "<>", exp.GT: ">", exp.GTE: ">=", exp.LT: "<", exp.LTE: "<="},
}
# The text around the only operand.
_AFFIXES = {exp.Paren: ("(", ")"), exp.Not: ("NOT ", ""), exp.Exp: ("EXP(", ")"), exp.Ln: ("LN(", ")")}
# The generator does not inspect the scalar expressions below these.
_CLAUSE_TYPES = (exp.Create, exp.Describe, exp.Subquery, exp.From, exp.Join, exp.With, exp.CTE, exp.Union)


class _NotSimpleError(Exception):
    """The expression needs sqlglot's generator."""


def _get_arguments(node: exp.Expr, *names: str) -> list[Any]:
    """Return the arguments `names` of `node`. Any other argument that is set might change its text."""
    arguments = node.args
    for name, value in arguments.items():
        if value and name not in names:
            raise _NotSimpleError
    return [arguments.get(name) for name in names]


def _render_scalar(node: Any) -> str:
    node_type = type(node)
    if node_type is exp.Identifier and node.args.get("quoted"):
        return '"' + node.args["this"].replace('"', '""') + '"'
    if node_type is exp.Column:
        table, name = _get_arguments(node, "table", "this")
        return f"{_render_scalar(table)}.{_render_scalar(name)}" if table else _render_scalar(name)
    if node_type is exp.Literal or node_type is exp.Var:
        if type(text := node.args["this"]) is str and text:
            return "'" + text.replace("'", "''") + "'" if node.args.get("is_string") else text
    elif operator := _OPERATORS.get(node_type):
        left, right = _get_arguments(node, "this", "expression")
        return f"{_render_scalar(left)} {operator} {_render_scalar(right)}"
    elif affixes := _AFFIXES.get(node_type):
        return _render_scalar(*_get_arguments(node, "this")).join(affixes)
    elif node_type is exp.Alias or node_type is exp.Cast:
        value, name = map(_render_scalar, _get_arguments(node, "this", "alias" if node_type is exp.Alias else "to"))
        return f"{value} AS {name}" if node_type is exp.Alias else f"CAST({value} AS {name})"
    elif node_type is exp.Anonymous and type(node.this) is str:
        name, operands = _get_arguments(node, "this", "expressions")
        return f"{name.upper()}({', '.join(map(_render_scalar, operands or ()))})"
    elif node_type is exp.Case:
        return _render_case(node)
    elif node_type is exp.Is and type(node.expression) is exp.Null:
        return f"{_render_scalar(_get_arguments(node, 'this', 'expression')[0])} IS NULL"
    elif node_type is exp.Greatest and node.args.get("ignore_nulls"):
        first, others, _ = _get_arguments(node, "this", "expressions", "ignore_nulls")
        return f"GREATEST({', '.join(map(_render_scalar, [first, *(others or ())]))})"
    elif node_type is exp.Neg and not (operand := _render_scalar(node.this)).startswith("-"):
        return f"-{operand}"
    elif node_type is exp.Boolean:
        return "TRUE" if node.this else "FALSE"
    elif node_type is exp.Null:
        return "NULL"
    raise _NotSimpleError


def _render_case(node: exp.Expr) -> str:
    operand, branches, default = _get_arguments(node, "this", "ifs", "default")
    parts = [f"CASE {_render_scalar(operand)}" if operand else "CASE"]
    parts += [f"WHEN {_render_scalar(branch.this)} THEN {_render_scalar(branch.args['true'])}" for branch in branches]
    return " ".join([*parts, f"ELSE {_render_scalar(default)} END" if default else "END"])


def collapse_projections(node: Any, copy_tree: Callable[[exp.Expr], exp.Expr]) -> Any:
    """Return a copy of the statement `node` in which each simple column of a SELECT is one leaf of rendered text.

    `copy_tree` copies any other part.
    """
    if type(node) is list:
        return [collapse_projections(child, copy_tree) for child in node]
    if type(node) is not exp.Select and type(node) not in _CLAUSE_TYPES:
        return copy_tree(node) if isinstance(node, exp.Expr) else node
    arguments = {}
    for name, value in node.args.items():
        is_projection = name == "expressions" and type(node) is exp.Select and not node.args.get("connect")
        arguments[name] = (
            [_collapse_column(column, copy_tree) for column in value or ()]
            if is_projection
            else value and collapse_projections(value, copy_tree)
        )
    return type(node)(**arguments)


def _collapse_column(column: exp.Expr, copy_tree: Callable[[exp.Expr], exp.Expr]) -> exp.Expr:
    try:
        return exp.Var(this=_render_scalar(column))
    except _NotSimpleError, RecursionError:
        return copy_tree(column)
