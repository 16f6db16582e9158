"""Builds the relation of one class from its `table`, `sql` or `rows`, and determines its key."""

from collections.abc import Container, Mapping, Sequence

from sqlglot import exp

from prmdb.errors import ModelError, StatementError, suggest_name, translate_sql_errors
from prmdb.model.spec import CellValue, ClassSpec, format_state
from prmdb.skeleton.blank_columns import build_blank_value, is_date_operand
from prmdb.skeleton.queries import check_query, find_table_references, get_qualified_name, substitute_tables
from prmdb.skeleton.rows import Relation
from prmdb.source.csv.ambiguity import check_query_unambiguous, check_unambiguous
from prmdb.source.open_source import Source
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import quote_option
from prmdb_sql.types import infer_value_type


def find_table(source: Source, name: str, location: str) -> SourceTable:
    """Return the table `name` of `source`, or raise a `ModelError` at `location`."""
    if table := source.get_table(name):
        return table
    table_names = source.list_table_names()
    fix = (
        suggest_name(name, table_names)
        if table_names
        else f"name the database with {quote_option('db')}, or with `database:` in the model"
    )
    raise ModelError(location, f"there is no table {name}{f' in {source.description}' if table_names else ''}", fix)


def find_column(columns: Mapping[str, str], name: str, location: str) -> str:
    """Return the one of `columns` that equals `name` ignoring case, or raise a `ModelError` at `location`."""
    for column in columns:
        if column.lower() == name.lower():
            return column
    raise ModelError(location, f"there is no column {name}", suggest_name(name, columns))


def build_class_relation(
    spec: ClassSpec,
    source: Source,
    earlier_classes: Mapping[str, SqlExpr],
    live: bool,
    inherited_key: tuple[str, ...] = (),
) -> tuple[Relation, SourceTable | None]:
    """Return the relation of the class `spec`, and its source table if it has one.

    Unless `live`, a query is materialized, so that every statement sees the same rows. A class with no key gets a row
    number column as its key.
    """
    table, row_count = None, 0
    table_expression: SqlExpr
    if spec.table is not None:
        table = find_table(source, spec.table, spec.location)
        table_expression, columns, row_count = table.relation, dict(table.columns), table.estimated_row_count
    elif spec.sql is not None:
        table_expression = resolve_class_query(spec.sql, source, earlier_classes, spec.location)
        with translate_sql_errors(spec.location, "correct the query under `sql`"):
            if not live:
                table_expression, row_count = source.database.create_temp_table(table_expression)
            columns = source.database.get_column_types(build.select({}, table_expression, star=True))
    else:
        table_expression, columns = _build_inline_rows(spec.rows or ())
        table_expression = table_expression if live else source.database.create_temp_table(table_expression)[0]

    key = _resolve_key(spec, columns, table, inherited_key)
    check_unambiguous(source.loaded_tables, (column for column in key if columns[column] == "VARCHAR"))
    is_key_verified = not key or (
        table is not None and table.is_primary_key_valid and set(key) == set(table.primary_key)
    )
    if not key:
        key = (next(name for name in ("row", "row_position", "_row") if name not in map(str.lower, columns)),)
        table_expression = build.select({key[0]: build.template("row_number() OVER ()")}, table_expression, star=True)
        columns[key[0]] = "BIGINT"
    relation = Relation(
        spec.name, table_expression, columns, key, f"table {table.name}" if table else f"class {spec.name}"
    )
    relation.is_key_verified, relation.estimated_row_count = is_key_verified, row_count
    return relation, table


def _resolve_key(
    spec: ClassSpec, columns: Mapping[str, str], table: SourceTable | None, inherited_key: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the first that exists of the declared `key`, `inherited_key`, the primary key and `id`; or an
    empty tuple.
    """
    if spec.key:
        return tuple(find_column(columns, key_column, spec.location) for key_column in spec.key)
    columns_by_lowercase = {column.lower(): column for column in columns}
    if inherited_key and all(key_column.lower() in columns_by_lowercase for key_column in inherited_key):
        return tuple(columns_by_lowercase[key_column.lower()] for key_column in inherited_key)
    if table and table.primary_key:
        return table.primary_key
    if inherited_key and "id" not in columns_by_lowercase:
        raise ModelError(spec.location, f"no column holds the key of {spec.extends}", "name that column with `key:`")
    return (columns_by_lowercase["id"],) if "id" in columns_by_lowercase else ()


def resolve_class_query(
    query: SqlExpr, source: Source, earlier_classes: Mapping[str, SqlExpr], location: str
) -> SqlExpr:
    """Validate `query`, and resolve each table name in it to a table of `source`, or else to one of
    `earlier_classes`.
    """
    check_query(query, location, ModelError)

    def resolve_table(name: str) -> SqlExpr:
        is_class = name.lower() in earlier_classes and not source.get_table(name)
        return earlier_classes[name.lower()] if is_class else find_table(source, name, location).relation

    resolved = substitute_tables(query, resolve_table)
    input_queries = (
        build.select({}, resolve_table(get_qualified_name(table)), star=True) for table in find_table_references(query)
    )
    check_query_unambiguous(source.loaded_tables, query, map(source.database.get_column_types, input_queries))
    if any(table.blank_columns for table in source.loaded_tables):
        try:
            source.database.get_column_types(resolved)
        except StatementError as error:
            # A column with no values suits any expression, which an untyped NULL does where VARCHAR does not.
            if error.is_text_mismatch:
                date_names = {column.name.lower() for column in query.find_all(exp.Column) if is_date_operand(column)}
                return substitute_tables(
                    query, lambda name: _untype_blank_columns(source, name, date_names) or resolve_table(name)
                )
    return resolved


def _untype_blank_columns(source: Source, table_name: str, date_names: Container[str]) -> SqlExpr | None:
    """Return a query of the table with NULL for each blank column, untyped unless in `date_names`; or None."""
    if (table := source.get_table(table_name)) is None or not table.blank_columns:
        return None
    columns = {
        name: build_blank_value(name.lower() in date_names) if name in table.blank_columns else build.column(name)
        for name in table.columns
    }
    return build.select(columns, table.relation)


def _build_inline_rows(rows: Sequence[Mapping[str, CellValue]]) -> tuple[SqlExpr, dict[str, str]]:
    """Return a SELECT that produces the inline `rows`, and its column types."""
    column_names = {name.lower(): name for row in reversed(rows) for name in row} or {"row": "row"}
    lowercase_rows = [{name.lower(): value for name, value in row.items()} for row in rows]
    values_by_column = {
        name: [row.get(lowercase_name) for row in lowercase_rows] for lowercase_name, name in column_names.items()
    }
    if not any(rows):
        values_by_column = {"id": list(range(1, len(rows) + 1))}
    types = {
        name: infer_value_type(values) if set(values) != {None} else "VARCHAR"
        for name, values in values_by_column.items()
    }

    def build_column(name: str) -> SqlExpr:
        texts = (build.literal(None if value is None else format_state(value)) for value in values_by_column[name])
        return build.call("unnest", build.cast(build.array(texts), f"{types[name]}[]"))

    return build.select({name: build_column(name) for name in values_by_column}), types
