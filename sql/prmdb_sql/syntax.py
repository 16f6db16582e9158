"""DuckDB's own parser, as the authority on the meaning of SQL text.

sqlglot's grammar differs from DuckDB's in operator precedence, and its generator rewrites some constructs. Callers
compare a rendered tree with the original text by `is_equivalent`, and on a mismatch parse `normalize_query` instead.
"""

import json
from functools import cache
from typing import Any

from prmdb_sql.instances import borrow_parser_connection

SyntaxNode = dict[str, Any]

_IGNORED_FIELDS = {
    *("query_location", "query_location_length"),
    *("is_operator", "is_legacy_function_call", "is_implicit", "syntax_type"),
}
_FUNCTION_SYNONYMS = {"^": "power", "**": "power", "pow": "power", "^@": "starts_with", "position": "strpos"}
_INFIX_OPERATORS = ("+", "-", "*", "/", "//", "%", "||")


class SqlSyntaxError(ValueError):
    """DuckDB's parser rejected a text at the character `offset`."""

    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message)
        self.offset = offset


class NotSerializableError(ValueError):
    """The text is valid, but DuckDB does not parse it as a single SELECT."""


def _fetch_rows(statement: str, *parameters: str) -> list[tuple[Any, ...]]:
    # Bound parameters would import pandas, which slows start-up.
    literals = ("'" + parameter.replace("'", "''") + "'" for parameter in parameters)
    with borrow_parser_connection() as connection:
        return connection.execute(statement.format(*literals)).fetchall()


def _serialize_query(text: str) -> str:
    return _fetch_rows("SELECT json_serialize_sql({})", text)[0][0]


def _parse_syntax_tree(text: str, **decoder_options: Any) -> SyntaxNode:
    result = json.loads(_serialize_query(text), **decoder_options)
    if result["error"] and result["error_type"] == "parser":
        raise SqlSyntaxError(result["error_message"], int(result.get("position", 0)))
    if result["error"]:
        raise NotSerializableError(result["error_message"])
    return result


@cache
def _get_type_synonyms() -> dict[str, str]:
    condition = "database_name = 'system' AND logical_type <> 'VARCHAR'"
    return dict(_fetch_rows(f"SELECT lower(type_name), logical_type FROM duckdb_types() WHERE {condition}"))


def _canonicalize_node(node: SyntaxNode) -> SyntaxNode:
    """Remove the differences in spelling that do not change the meaning of `node`."""
    node = {field: value for field, value in node.items() if field not in _IGNORED_FIELDS}
    match node:
        case {"function_name": "+", "arguments": [argument]}:
            return argument["expression"] | {"alias": node["alias"]}
        case {"function_name": "list_value", "arguments": arguments}:
            return {"alias": node["alias"], "list": [argument["expression"] for argument in arguments]}
        case {"function_name": "date_part", "arguments": [{"expression": {"literal": {"text": str(part)}}}, value]}:
            return {"alias": node["alias"], "date_part": [part.lower(), value]}
        case {"function_name": name, "qualified_name": {"path": path}}:
            name = _FUNCTION_SYNONYMS.get(name.lower(), name.lower())
            return node | {"function_name": name, "qualified_name": path[:-1]}
        case {"column_names": names}:
            return node | {"column_names": [name.lower() for name in names]}
        case {"type": "ARRAY_CONSTRUCTOR"}:
            return {"alias": node["alias"], "list": node["children"]}
        case {"type_name": name, "qualified_name": {"path": path}}:
            name = "varchar" if name.lower() in ("text", "string") else name.lower()
            return node | {"type_name": name, "qualified_name": path[:-1]}
        case {"null_order": null_order, "type": direction}:
            return node | {"type": direction == "DESCENDING", "null_order": "FIRST" in null_order}
        case {"type": "OPERATOR_IS_NOT_NULL"}:
            return _negate_node(node | {"type": "OPERATOR_IS_NULL"})
        case {"type": "COMPARE_DISTINCT_FROM"}:
            return _negate_node(node | {"type": "COMPARE_NOT_DISTINCT_FROM"})
        case {"kind": "NUMERIC" | "INTEGER", "text": text}:
            return node | {"text": text.replace("_", "").lstrip("0")}
        case {"type_expr": {"type_name": "double"}, "child": {"literal": {"text": str(text)}}} if text.isdigit():
            # sqlglot renders INTERVAL 6 MONTH as INTERVAL '6' MONTH, and DuckDB casts either count to DOUBLE.
            return node | {"child": text.lstrip("0")}
        case {"join_type": "INNER", "condition": {"literal": {"kind": "BOOLEAN", "text": "true"}}}:
            return node | {"condition": None, "ref_type": "CROSS"}
    return node


def _negate_node(node: SyntaxNode) -> SyntaxNode:
    return {"class": "OPERATOR", "type": "OPERATOR_NOT", "alias": node["alias"], "children": [node | {"alias": ""}]}


def _resolve_type_synonyms(node: SyntaxNode) -> SyntaxNode:
    node = _canonicalize_node(node)
    if "type_name" in node:
        node["type_name"] = _get_type_synonyms().get(node["type_name"], node["type_name"])
    return node


def is_equivalent(original: str, rendered: str) -> bool:
    """Return whether DuckDB parses both queries to the same syntax tree.

    Raises:
        SqlSyntaxError: If `original` is invalid.
        NotSerializableError: If `original` is not a single SELECT.
    """
    # Listing the type synonyms is slow, so the first comparison does without them.
    for object_hook in (_canonicalize_node, _resolve_type_synonyms):
        expected = _parse_syntax_tree(original, object_hook=object_hook)
        if json.loads(_serialize_query(rendered), object_hook=object_hook) == expected:
            return True
    return False


def _rewrite_operator_as_call(node: SyntaxNode) -> SyntaxNode:
    if node.get("is_operator") and node["function_name"] not in _INFIX_OPERATORS:
        return node | {"is_operator": False}
    if node.get("syntax_type") == "SINGLE_ARROW" and node["expr"]["class"] == "CONSTANT":
        call = _parse_syntax_tree("SELECT json_extract()")["statements"][0]["node"]["select_list"][0]
        arguments = [{"name": "", "expression": node[side]} for side in ("lhs", "expr")]
        return call | {"alias": node["alias"], "arguments": arguments}
    return node


def normalize_query(text: str) -> str:
    """Return the query as DuckDB prints it: fully parenthesized, and with uncommon operators as function calls."""
    syntax_tree = _parse_syntax_tree(text, object_hook=_rewrite_operator_as_call)
    return _fetch_rows("SELECT json_deserialize_sql({})", json.dumps(syntax_tree))[0][0]
