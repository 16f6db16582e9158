"""Detects the columns that a model uses as identifiers rather than numbers, so that 1.10 stays distinct from 1.1."""

from collections.abc import Iterator
from functools import cached_property

from sqlglot import exp

from prmdb.model.spec import AttributeSpec, ClassSpec, ModelSpec, ParsedExpression, StoredCptSpec, iter_expressions
from prmdb_sql.build import SqlExpr

_EQUALITY_TYPES = (exp.EQ, exp.NEQ, exp.In, exp.NullSafeEQ, exp.NullSafeNEQ)
_NON_ARITHMETIC_TYPES = (exp.Is, exp.Case, exp.Like, exp.ILike, exp.DPipe, exp.Select, exp.Group, exp.Join)
_NON_NUMERIC_FUNCTIONS = ("count", "concat", "starts_with", "split_part", "length")
_PASS_THROUGH_TYPES = (exp.Alias, exp.Paren, exp.Array, exp.Explode, exp.Distinct)


class IdentifierColumns:
    """The lower-case names, in any table, of the keys, foreign keys and text columns that are not used as numbers."""

    def __init__(self, model: ModelSpec) -> None:
        self._classes = model.classes.values()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    @cached_property
    def _names(self) -> set[str]:
        names, numeric_names = (
            {"id", *(name.lower() for spec in self._classes for name in _iter_declared_identifiers(spec))},
            set(),
        )
        for name, usage_node in (usage for spec in self._classes for usage in _iter_column_usages(spec)):
            if _is_compared_with_string(usage_node):
                names.add(name)
            elif _is_used_as_number(usage_node):
                numeric_names.add(name)
        numeric_names -= {name for spec in self._classes for name in spec.references}
        equivalent_groups = [group for spec in self._classes for group in _iter_equivalent_columns(spec)]
        return _expand_names(names, equivalent_groups) - _expand_names(numeric_names, equivalent_groups)


def _expand_names(names: set[str], equivalent_groups: list[set[str]]) -> set[str]:
    """Return the transitive closure of `names` under `equivalent_groups`."""
    while new_names := {name for group in equivalent_groups if group & names for name in group} - names:
        names = names | new_names
    return names


def _iter_column_usages(spec: ClassSpec) -> Iterator[tuple[str, SqlExpr]]:
    """Yield each name that may refer to a column, with the node that uses it.

    The name of one of the class's attributes refers to a column only inside `observed`.
    """
    observed_ids = {id(attribute.observed) for attribute in spec.attributes.values()}
    for expression in _iter_computed_expressions(spec):
        for node in expression.tree.find_all(exp.Placeholder):
            *prefix, last = expression.chains[node.name]
            if prefix or id(expression) in observed_ids or last.name.lower() not in spec.attributes:
                yield last.name.lower(), node
    for column in spec.sql.find_all(exp.Column) if spec.sql else ():
        usage_node: SqlExpr = column
        while usage_node.parent and _is_pass_through(usage_node.parent):
            usage_node = usage_node.parent
        yield column.name.lower(), usage_node


def _iter_declared_identifiers(spec: ClassSpec) -> Iterator[str]:
    """Yield the names of the key columns, the foreign keys and the columns that store string states."""
    yield from spec.key or ()
    for name, reference in spec.references.items():
        yield from (name, *reference.via)
    for name, attribute in spec.attributes.items():
        if attribute.states and isinstance(attribute.states[0], str):
            yield from _get_bare_name(attribute.observed) if attribute.observed else [name]
            yield from ["state"] * bool(_get_stored_cpts(attribute))


def _get_bare_name(expression: ParsedExpression | None) -> set[str]:
    """Return the last name of `expression`, as a set, if the expression is only a chain; otherwise an empty set."""
    if expression and isinstance(expression.tree, exp.Placeholder):
        return {expression.chains[expression.tree.name][-1].name.lower()}
    return set()


def _get_stored_cpts(attribute: AttributeSpec) -> list[StoredCptSpec]:
    return [case.distribution for case in attribute.cases if isinstance(case.distribution, StoredCptSpec)]


def _iter_computed_expressions(spec: ClassSpec) -> Iterator[ParsedExpression]:
    """Yield the expressions that may compute numbers. Outside a probability, a bare name only selects a state
    or row.
    """
    selector_ids = set[int]()
    for attribute in spec.attributes.values():
        lookup_keys = (value for table in _get_stored_cpts(attribute) for value in table.on.values())
        terms = attribute.regression.variables.values() if attribute.regression else ()
        selector_ids.update(
            map(
                id,
                filter(
                    _get_bare_name,
                    (attribute.observed, attribute.value, *(attribute.parents or ()), *lookup_keys, *terms),
                ),
            )
        )
    return (expression for expression in iter_expressions(spec) if id(expression) not in selector_ids)


def _is_compared_with_string(node: SqlExpr) -> bool:
    operands = node.parent.iter_expressions() if isinstance(node.parent, exp.Predicate) else ()
    return any(operand.is_string for operand in operands)


def _is_used_as_number(node: SqlExpr) -> bool:
    if isinstance(node.parent, exp.Anonymous):
        return node.parent.name.lower() not in _NON_NUMERIC_FUNCTIONS
    if isinstance(node.parent, _EQUALITY_TYPES):
        return any(operand.is_number for operand in node.parent.iter_expressions())
    return not isinstance(node.parent, _NON_ARITHMETIC_TYPES) or node.arg_key == "default"


def _iter_equivalent_columns(spec: ClassSpec) -> Iterator[set[str]]:
    """Yield groups of column names that contain the same values."""
    for table in (table for attribute in spec.attributes.values() for table in _get_stored_cpts(attribute)):
        yield from ({column, *_get_bare_name(value)} for column, value in table.on.items())
    yield from _iter_query_equivalences(spec.sql) if spec.sql else ()


def _iter_query_equivalences(query: SqlExpr) -> Iterator[set[str]]:
    """Yield the columns that `query` equates: an alias and its source, the sides of `=`, and the columns of a union."""
    for node in query.find_all(exp.Alias, exp.EQ):
        yield _collect_column_names(node)
    for union in query.find_all(exp.SetOperation):
        for pair in zip(union.left.selects, union.right.selects, strict=False):
            yield _collect_column_names(pair[0]) | _collect_column_names(pair[1])


def _is_pass_through(node: SqlExpr) -> bool:
    is_call = isinstance(node, exp.Anonymous) and node.name.lower() in ("unnest", "coalesce", "nullif", "trim")
    return is_call or isinstance(node, _PASS_THROUGH_TYPES)


def _collect_column_names(node: SqlExpr) -> set[str]:
    """Return the names of the columns and aliases whose values pass through `node`, or that it equates."""
    if isinstance(node, exp.Column):
        return {node.name.lower()}
    if _is_pass_through(node) or isinstance(node, exp.EQ):
        names = {name for child in node.iter_expressions() for name in _collect_column_names(child)}
        return names | {node.alias.lower()} if isinstance(node, exp.Alias) else names
    return set()
