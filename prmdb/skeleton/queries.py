"""Loads and validates a user's SELECT, lists the tables that it reads, and substitutes other relations for them."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from sqlglot import ErrorLevel, UnsupportedError, exp

from prmdb.errors import PrmdbError, QuestionError
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import quote_option

# Other table functions read files or settings, and a query may read only its own source.
_ROW_GENERATORS = ("range", "generate_series", "unnest", "repeat")
_SIDE_EFFECT_FUNCTIONS = ("nextval", "setval", "setseed", "write_log")


def load_query_text(sql: object) -> tuple[str, str]:
    """Return the location for error messages, and the query text. `sql` is the text itself or the path of a file."""
    if not isinstance(sql, str | os.PathLike):
        raise QuestionError("SQL", f"a {type(sql).__name__} is not a query", "give the text of a SELECT, or its file")
    is_path = isinstance(sql, os.PathLike) or re.fullmatch(r".*\.sql", sql, re.IGNORECASE)
    if not is_path and not os.path.isfile(sql):  # noqa: PTH113  (never raises)
        return "SQL", str(sql)
    try:
        return str(sql), Path(sql).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise QuestionError(str(sql), str(error.strerror), "name a file that holds one SELECT") from None
    except UnicodeDecodeError:
        raise QuestionError(str(sql), "the file is not UTF-8 text", "save it as UTF-8") from None


def get_qualified_name(node: exp.Table | exp.Column) -> str:
    return ".".join(part.name for part in node.parts)


def get_function_name(call: SqlExpr) -> str:
    return (call.name if isinstance(call, exp.Anonymous) else build.render(call).split("(")[0]).lower()


def find_table_references(query: SqlExpr) -> list[exp.Table]:
    """Return each table reference in `query` that does not refer to one of its common table expressions."""
    return [
        table
        for table in query.find_all(exp.Table)
        if isinstance(table.this, exp.Identifier) and not _is_cte_reference(table)
    ]


def _is_cte_reference(table: exp.Table) -> bool:
    """Return whether `table` names a CTE in scope. A CTE sees earlier CTEs, and itself in its recursive term."""
    inner: SqlExpr = table
    while not table.db and (outer := inner.parent):
        ctes: list[SqlExpr] = []
        if isinstance(outer, exp.With) and isinstance(inner, exp.CTE):
            is_recursive = outer.args.get("recursive") and isinstance(inner.this.unnest(), exp.Union)
            is_in_anchor = is_recursive and any(
                anchor_table is table for anchor_table in inner.this.unnest().this.find_all(exp.Table)
            )
            ctes = outer.expressions[: (inner.index or 0) + bool(is_recursive and not is_in_anchor)]
        elif (clause := outer.args.get("with_")) and clause is not inner:
            ctes = clause.expressions
        if any(cte.alias.lower() == table.name.lower() for cte in ctes):
            return True
        inner = outer
    return False


def check_query(query: SqlExpr, location: str, error_type: type[PrmdbError]) -> None:
    """Raise `error_type` if `query` reads outside the source, has side effects, or cannot be rendered for DuckDB."""
    for node in query.walk():
        is_source = isinstance(node, exp.Table | exp.Lateral)
        if is_source and not node.this:
            raise error_type(location, "ROWS FROM is not understood", "select from each function on its own")
        elif is_source and not isinstance(node.this, exp.Identifier | exp.Subquery | exp.Values):
            if (function := get_function_name(node.this)) not in _ROW_GENERATORS:
                problem = f"the query may read only the tables of the source, not {function}()"
                raise error_type(
                    location,
                    problem,
                    f"put the file in the directory that {quote_option('db')} names, and use it by its name",
                )
        elif isinstance(node, exp.Describe | exp.Summarize | exp.Show):
            raise error_type(location, f"the query holds {node.key.upper()}", "write one SELECT over the tables")
        elif isinstance(node, exp.Func) and (function := get_function_name(node)) in _SIDE_EFFECT_FUNCTIONS:
            raise error_type(location, f"{function}() is volatile, and a query may only read", "remove the call")
    try:
        query.sql(dialect="duckdb", unsupported_level=ErrorLevel.IMMEDIATE)
    except UnsupportedError as error:
        raise error_type(
            location, f"a part of the query would be lost: {error}", "write that part another way"
        ) from None


def substitute_tables(query: SqlExpr, resolve_table: Callable[[str], SqlExpr]) -> SqlExpr:
    """Return `query` with each table replaced by `resolve_table(name)`, aliased to the table's own name."""
    tables = {id(table): table for table in find_table_references(query)}
    cte_reference_ids = {
        id(table) for table in query.find_all(exp.Table) if isinstance(table.this, exp.Identifier)
    } - tables.keys()
    qualifiers = tuple(f"{get_qualified_name(table).lower()}." for table in tables.values() if table.db)

    def substitute_node(node: SqlExpr) -> SqlExpr | None:
        if (
            isinstance(node, exp.Column)
            and node.args.get("db")
            and get_qualified_name(node).lower().startswith(qualifiers)
        ):
            return exp.Column(this=node.this.copy(), table=node.args["table"].copy())
        if isinstance(node, exp.Identifier) and "." in node.name and node.parent and node.arg_key == "this":
            is_cte_name = isinstance(node.parent, exp.TableAlias) and isinstance(node.parent.parent, exp.CTE)
            return _escape_cte_name(node) if is_cte_name else None
        if isinstance(node, exp.Table) and "." in node.name and id(node) in cte_reference_ids:
            cte_reference_ids.remove(id(node))
            clauses = build.rewrite_tree(node, substitute_node).args
            alias = clauses.get("alias") or exp.TableAlias(this=clauses["this"])
            return exp.Table(**{**clauses, "this": _escape_cte_name(node), "alias": alias})
        if not isinstance(node, exp.Table) or not tables.pop(id(node), None):
            return None
        clauses = build.rewrite_tree(node, substitute_node).args
        item = build.from_item(resolve_table(get_qualified_name(node)), node.name)
        preserved_clauses = {
            key: value for key, value in clauses.items() if value and key not in ("this", "db", "catalog")
        }
        return type(item)(**{**item.args, **preserved_clauses})

    return build.rewrite_tree(query, substitute_node)


def _escape_cte_name(name: SqlExpr) -> SqlExpr:
    """Replace the dots in a CTE's name, which DuckDB would read as a file name wherever the CTE is out of scope."""
    return build.identifier(name.name.replace(".", "\N{ONE DOT LEADER}"))
