"""Declared order and validation of text states in a simulated query.

A text attribute is an ENUM column, so sorting, `min` and `max` follow the declared order. DuckDB converts an ENUM to
VARCHAR wherever it meets text, so this module casts the text to the ENUM in comparisons and conditional expressions.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb.errors import QuestionError
from prmdb.ir.domains import describe_invalid_state, has_custom_order
from prmdb.simulation.query import SimulationQuery
from prmdb.skeleton.queries import get_function_name, substitute_tables
from prmdb_sql import build
from prmdb_sql.bound_types import BoundType, infer_types
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

_EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ)
_INEQUALITIES = (exp.LT, exp.LTE, exp.GT, exp.GTE)


class TextStates(NamedTuple):
    """The declared states of a text attribute, in order."""

    attribute: str
    values: tuple[str, ...]


class _OperandGroup(NamedTuple):
    """Operands that DuckDB converts to a common type. Unless `is_comparison`, they are alternative results."""

    operands: list[SqlExpr]
    is_comparison: bool = True
    is_ordered: bool = False


def cast_to_states(value: SqlExpr, states: TextStates) -> SqlExpr:
    """Cast `value` to an ENUM of `states`."""
    labels = ", ".join(build.render(build.literal(state)) for state in states.values)
    return build.cast(build.cast(value, "VARCHAR"), f"ENUM({labels})")


def apply_state_order(
    database: Database,
    query: SimulationQuery,
    column_types: Mapping[str, Mapping[str, str]],
    text_states: Sequence[TextStates],
) -> SqlExpr:
    """Return the query with each text operand cast to the state type of the operands beside it.

    Args:
        column_types: The SQL type of each column, by the lower-case name of each table that the query reads.

    Raises:
        QuestionError: If a compared literal is not a state, or two attributes have no common order.
    """

    def build_schema_stub(table_name: str) -> SqlExpr:
        types = column_types[table_name.lower()]
        return build.select({name: build.cast(exp.Null(), sql_type) for name, sql_type in types.items()})

    tree, states_by_values = query.tree.copy(), {states.values: states for states in text_states}
    for column in list(tree.find_all(exp.Column)):
        if isinstance(column.parent, exp.Select) and column.arg_key == "expressions" and not column.is_star:
            # The alias keeps the column's name when the expression is wrapped.
            column.replace(exp.Alias(this=column.copy(), alias=column.this.copy()))
    # A cast can change the type of an enclosing expression, so types are inferred again until nothing changes.
    while True:
        groups = [group for node in tree.walk() for group in _find_operand_groups(node)]
        operands = [operand for group in groups for operand in group.operands if not _is_constant(operand)]
        if not operands:
            return tree
        inferred = infer_types(database, tree, operands, lambda probe: substitute_tables(probe, build_schema_stub))
        types = dict(zip(map(id, operands), inferred, strict=True))
        casts = {
            id(operand): (operand, states)
            for group in groups
            for operand, states in _plan_casts(group, types, states_by_values, query.location)
        }
        if not casts:
            return tree
        for operand, states in casts.values():
            placeholder = operand.replace(exp.Null())
            placeholder.replace(cast_to_states(operand, states))


def _is_constant(operand: SqlExpr) -> bool:
    return isinstance(operand, exp.Literal | exp.Null | exp.Boolean)


def _plan_casts(
    group: _OperandGroup,
    types: Mapping[int, set[BoundType]],
    states_by_values: Mapping[tuple[str, ...], TextStates],
    location: str,
) -> list[tuple[SqlExpr, TextStates]]:
    """Return the operands of `group` to cast, each with its target type."""
    group_types = {bound for operand in group.operands for bound in types.get(id(operand), ())}
    candidates = sorted(
        states_by_values[bound_type.enum_values]
        for bound_type in group_types
        if bound_type.enum_values in states_by_values
    )
    if len(candidates) > 1 and group.is_ordered and any(has_custom_order(states.values) for states in candidates):
        problem = f"the text states of {candidates[0].attribute} and {candidates[1].attribute} have no common order"
        raise QuestionError(location, problem, "declare the same states for both, or compare each with a state")
    if len(candidates) != 1:
        return []
    (states,) = candidates
    literals = [operand for operand in group.operands if operand.is_string]
    unknown = [literal.name for literal in literals if literal.name not in states.values]
    if unknown and group.is_comparison:
        raise QuestionError(location, *describe_invalid_state(unknown[0], states.attribute, states.values))
    other_texts = {
        bound_type
        for bound_type in group_types
        if bound_type.name in ("VARCHAR", "ENUM") and bound_type.enum_values != states.values
    }
    if not group.is_ordered and (unknown or other_texts):
        return []
    computed = [operand for operand in group.operands if not other_texts.isdisjoint(types.get(id(operand), ()))]
    return [(operand, states) for operand in (*literals, *computed)]


def _find_operand_groups(node: SqlExpr) -> Iterator[_OperandGroup]:
    if isinstance(node, (*_EQUALITIES, *_INEQUALITIES)):
        yield from _split_rows([node.this, node.expression], isinstance(node, _INEQUALITIES))
    elif isinstance(node, exp.Between):
        yield from _split_rows([node.this, node.args["low"], node.args["high"]], True)
    elif isinstance(node, exp.In) and not isinstance(node.parent, exp.Pivot):
        collection = node.args.get("query") or node.args.get("field")
        yield from _split_rows([node.this, *(_get_elements(collection) if collection else node.expressions)], False)
    elif isinstance(node, exp.Case):
        if node.this:
            yield from _split_rows([node.this, *(branch.this for branch in node.args["ifs"])], False)
        results = [*(branch.args["true"] for branch in node.args["ifs"]), node.args.get("default")]
        yield _OperandGroup([_strip_parentheses(result) for result in results if result], is_comparison=False)
    elif isinstance(node, exp.SetOperation) and not node.args.get("by_name"):
        for projections in zip(*map(_get_projections, _get_branches(node)), strict=False):
            yield _OperandGroup(list(projections), is_comparison=False)
    elif isinstance(node, exp.Func) and node.arg_key != "ifs":
        name, arguments = get_function_name(node), list(map(_strip_parentheses, node.iter_expressions()))
        if name in ("greatest", "least", "nullif"):
            yield _OperandGroup(arguments, is_ordered=name != "nullif")
        elif name in ("coalesce", "ifnull"):
            yield _OperandGroup(arguments, is_comparison=False)
        elif name == "if" or isinstance(node, exp.If):
            yield _OperandGroup(arguments[1:], is_comparison=False)
        elif name in ("contains", "list_contains", "array_contains", "list_has") and len(arguments) == 2:
            yield from _split_rows([arguments[1], *_get_elements(arguments[0])], False)


def _split_rows(operands: Sequence[SqlExpr], is_ordered: bool) -> Iterator[_OperandGroup]:
    """Yield the operands of a comparison as one group, or as one group per field if they are rows."""
    expanded = [
        _strip_parentheses(element)
        for operand in operands
        for element in (_get_elements(operand.this) if isinstance(operand, exp.Any | exp.All) else [operand])
    ]
    if expanded and all(isinstance(operand, exp.Tuple) for operand in expanded):
        for fields in zip(*(operand.expressions for operand in expanded), strict=False):
            yield from _split_rows(fields, is_ordered)
    else:
        yield _OperandGroup(expanded, is_ordered=is_ordered)


def _strip_parentheses(node: SqlExpr) -> SqlExpr:
    return _strip_parentheses(node.this) if isinstance(node, exp.Paren) else node


def _get_elements(collection: SqlExpr) -> list[SqlExpr]:
    """Return the expressions that produce the elements of a list literal or a single-column subquery."""
    collection = _strip_parentheses(collection)
    if isinstance(collection, exp.Query):
        return [columns[0] for columns in map(_get_projections, _get_branches(collection)) if len(columns) == 1]
    is_list = isinstance(collection, exp.Array) or collection.name.lower() == "list_value"
    return [element for element in collection.expressions if not isinstance(element, exp.Select)] if is_list else []


def _get_branches(query: SqlExpr) -> list[SqlExpr]:
    query = query.unnest()
    if isinstance(query, exp.SetOperation):
        return [*_get_branches(query.this), *_get_branches(query.expression)]
    return [query]


def _get_projections(select: SqlExpr) -> list[SqlExpr]:
    """Return the projected expressions, or none if a star hides their positions."""
    if not isinstance(select, exp.Select) or select.is_star or select.find(exp.Columns):
        return []
    return [_strip_parentheses(projection.unalias()) for projection in select.expressions]
