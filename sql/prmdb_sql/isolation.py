"""Isolating prmdb's statements from a caller's open transaction.

DuckDB has no savepoints, and any failed statement aborts the transaction that it runs in. So users' expressions run on
a second connection to the same database. That connection cannot see uncommitted or temporary objects, which are copied.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import sqlglot
from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import TEMP_CATALOG, CatalogEntry
from prmdb_sql.collations import apply_collation, get_collation, resolve_collations
from prmdb_sql.database import Connection, Database, translate_duckdb_errors
from prmdb_sql.definitions import Macro, fetch_macros
from prmdb_sql.errors import StatementError
from prmdb_sql.statement_log import log_statement

# Returns the copy of the table or table macro that a name refers to, or None if there is none.
TableResolver = Callable[[exp.Table], exp.Table | None]

# Arrow cannot hold every value of these types, so they are transferred as text.
_TEXT_TRANSFER_TYPES = re.compile(r"HUGEINT|BIT|BIGNUM|TIME WITH|INTERVAL|ENUM|VARIANT|GEOMETRY")
_SETTINGS_QUERY = "SELECT name, value FROM duckdb_settings()"
_VARIABLES_QUERY = "SELECT name, value, type FROM duckdb_variables()"
_QUALIFIED_CALL = re.compile(r'\.(?:"([^"]+)"|(\w+))\(')
_DYNAMIC_TABLE_FUNCTIONS = ("query", "query_table")
_VIEW_DEFINITION_QUERY = """
    SELECT sql FROM duckdb_views() WHERE database_name = $catalog AND schema_name = $schema AND view_name = $name
"""


class SiblingDatabase(Database):
    """The second connection. A temporary macro hides each of `copied_macros`, but only from an unqualified call."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, owned=False)
        self.copied_macros: set[str] = set()

    def execute(self, statement: SqlExpr) -> Connection:
        if self.copied_macros:
            self.check_macro_calls(build.render(statement))
        return super().execute(statement)

    def check_macro_calls(self, sql: str) -> None:
        """Raise if `sql` has a qualified call of a copied macro, which would reach the committed macro and rows."""
        for quoted_name, name in _QUALIFIED_CALL.findall(sql):
            if (name or quoted_name).lower() in self.copied_macros:
                problem = f"inside an open transaction, the macro {name or quoted_name} cannot follow a dot"
                raise StatementError("DuckDB", problem, "call it by its name alone, or commit the transaction first")


@contextmanager
def open_sibling(caller: Database) -> Iterator[SiblingDatabase]:
    """Yield a second connection to the caller's database, in autocommit mode, with the caller's session settings."""
    with translate_duckdb_errors():
        connection = caller.connection.cursor()
    with closing(connection), (sibling := SiblingDatabase(connection)):
        defaults = dict(sibling.fetch_rows(build.template(_SETTINGS_QUERY)))
        for name, value in caller.fetch_rows(build.template(_SETTINGS_QUERY)):
            if value != defaults.get(name):
                # The search path may name a schema that is not committed yet.
                with suppress(*[StatementError] * (name in ("schema", "search_path"))):
                    sibling.set_option(f"SESSION {name}", value)
        for name, value, sql_type in caller.fetch_rows(build.template(_VARIABLES_QUERY)):
            typed_value = build.render(build.cast(build.literal(value), sql_type))
            sibling.execute(exp.Var(this=f"SET VARIABLE {build.render(build.identifier(name))} = {typed_value}"))
        for name in _DYNAMIC_TABLE_FUNCTIONS:
            # These take table names as values, which cannot be redirected, so they would read the committed rows.
            problem = f"'{name}(' || source::TEXT || ') cannot be read inside an open transaction, so commit it first'"
            _create_macro(
                sibling, name, [f"(source, by_name := false) AS TABLE FROM system.main.query(error({problem}))"]
            )
        yield sibling


def transfer_rows(source: Database, query: SqlExpr, target: Database) -> exp.Table:
    """Run `query` on `source`, and copy its rows, in order and with their types, to a temporary table of `target`."""
    exported: dict[str, SqlExpr] = {}
    imported: dict[str, SqlExpr] = {}
    for index, (name, sql_type) in enumerate(resolve_collations(source, query, source.get_column_types(query)).items()):
        column = build.column(name)
        exported[f"c{index}"] = build.cast(column, "VARCHAR") if _TEXT_TRANSFER_TYPES.search(sql_type) else column
        value = build.cast(build.column(f"c{index}"), sql_type)
        imported[name] = apply_collation(value, get_collation(sql_type))
    with translate_duckdb_errors(), log_statement("DuckDB", build.render(build.select(exported, query))) as sql:
        arrow_table = source.connection.sql(sql).to_arrow_table()
    with target.register_arrow(arrow_table) as rows:
        return build.table(target.materialize_query(build.select(imported, rows)).name, "main", TEMP_CATALOG)


def copy_relation(caller: Database, entry: CatalogEntry, sibling: Database, resolve: TableResolver) -> exp.Table:
    """Copy a table as the caller's transaction sees it. A view is evaluated on `sibling`, as its SQL may fail."""
    all_rows = build.select({}, entry.relation, star=True)
    if entry.kind == "TABLE":
        return transfer_rows(caller, all_rows, sibling)
    names = {field: build.literal(getattr(entry, field)) for field in ("catalog", "schema", "name")}
    ((definition,),) = caller.fetch_rows(build.template(_VIEW_DEFINITION_QUERY, **names))
    expression = _parse_definition(definition or "SELECT 1")
    if not definition or any(table.alias.startswith("__duckdb_source") for table in expression.find_all(exp.Table)):
        # A registered frame, which only the caller's connection can scan.
        return transfer_rows(caller, all_rows, sibling)
    view = expression.find(exp.Table)
    assert view
    view_copy = build.table(sibling.generate_name())
    body = _redirect_tables(definition, expression, resolve, ignored=view)[view.this.meta["end"] + 1 :]
    sibling.execute(exp.Var(this=f"CREATE TEMP VIEW {build.render(view_copy)} {body}"))
    return build.table(sibling.materialize_query(build.select({}, view_copy, star=True)).name, "main", TEMP_CATALOG)


def copy_macros(caller: Database, sibling: SiblingDatabase, resolve: TableResolver) -> None:
    """Define on `sibling` the scalar macros that are temporary or uncommitted, or that read a table."""
    committed, macros = fetch_macros(sibling), [macro for macro in fetch_macros(caller) if not macro.is_table_macro]
    overloads: dict[str, list[str]] = {}
    for macro in macros:
        try:
            sibling.check_macro_calls(macro.body)
            body = _redirect_tables(macro.body, _parse_definition(macro.body), resolve)
            if body == macro.body and macro in committed:
                continue
            _check_single_schema([other for other in macros if other.name.lower() == macro.name.lower()])
        except StatementError as error:
            # Only an expression that calls the macro fails. It must not reach the committed definition.
            # A bare error() has the type of NULL, so an operator on it would be folded to NULL.
            body = f"CASE WHEN error({build.render(build.literal(f'{macro.name}(): {error.problem}'))}) THEN 0 END"
        overloads.setdefault(macro.name.lower(), []).append(_render_overload(macro, body))
        sibling.copied_macros.add(macro.name.lower())
    for name, definitions in overloads.items():
        with suppress(StatementError):
            _create_macro(sibling, name, list(dict.fromkeys(definitions)))


def copy_table_macro(caller: Database, name: str, sibling: Database, resolve: TableResolver) -> exp.Table | None:
    """Define on `sibling` the user's table macro `name`, reading the copies. Return its new name, if there is one."""
    macros = [macro for macro in fetch_macros(caller) if macro.is_table_macro and macro.name.lower() == name.lower()]
    if not macros:
        return None
    _check_single_schema(macros)
    overloads = [
        _render_overload(macro, f"TABLE {_redirect_tables(macro.body, _parse_definition(macro.body), resolve)}")
        for macro in macros
    ]
    _create_macro(sibling, copy_name := sibling.generate_name(), overloads)
    return build.table(copy_name)


def _check_single_schema(overloads: list[Macro]) -> None:
    """Raise if macros of one name are in several schemas, since their copies would share the temporary one."""
    if len({(macro.catalog, macro.schema) for macro in overloads}) > 1:
        problem = f"inside an open transaction, the macro {overloads[0].name} cannot be in several schemas"
        raise StatementError("DuckDB", problem, "commit the transaction first")


def _render_overload(macro: Macro, body: str) -> str:
    return f"({', '.join(build.render(build.identifier(parameter)) for parameter in macro.parameters)}) AS {body}"


def _create_macro(sibling: Database, name: str, overloads: list[str]) -> None:
    sibling.execute(exp.Var(this=f"CREATE TEMP MACRO {build.render(build.identifier(name))} {', '.join(overloads)}"))


def _parse_definition(sql: str) -> SqlExpr:
    try:
        return sqlglot.parse_one(sql, dialect="duckdb")
    except sqlglot.errors.SqlglotError:
        problem = "its definition cannot be parsed, so it cannot be read inside an open transaction"
        raise StatementError("DuckDB", problem, "commit the transaction first") from None


def _redirect_tables(sql: str, expression: SqlExpr, resolve: TableResolver, ignored: exp.Table | None = None) -> str:
    """Replace each table name in `sql` by that of its copy. The rest of the text, and so its meaning, is unchanged."""
    tables = [
        table for table in expression.find_all(exp.Table) if isinstance(table.this, exp.Identifier | exp.Anonymous)
    ]
    for table in sorted(tables, key=lambda table: table.this.meta["start"], reverse=True):
        if table is not ignored and not _is_cte_reference(table) and (copy := resolve(table)):
            is_call = isinstance(table.this, exp.Anonymous)
            alias = "" if table.alias or is_call else f" AS {build.render(build.identifier(table.name))}"
            start, end = table.parts[0].meta["start"], table.this.meta["end"] + 1
            sql = f"{sql[:start]}{build.render(copy)}{alias}{sql[end:]}"
    return sql


def _is_cte_reference(table: exp.Table) -> bool:
    """Return whether `table` names a CTE that is in scope: an earlier one, or in a recursive WITH its own."""
    enclosing_ctes: list[SqlExpr] = []
    node: SqlExpr | None = table
    while node is not None and not table.db:
        if isinstance(node, exp.CTE):
            enclosing_ctes.append(node)
        if with_clause := node.args.get("with_"):
            for cte in with_clause.expressions:
                is_enclosing = any(cte is enclosing for enclosing in enclosing_ctes)
                if cte.alias.lower() == table.name.lower() and (with_clause.recursive or not is_enclosing):
                    return True
                if is_enclosing:
                    break
        node = node.parent
    return False
