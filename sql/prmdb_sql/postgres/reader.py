"""Copying a PostgreSQL table into DuckDB. Types that the driver would alter are transferred as text and cast back."""

import re
from collections.abc import Iterator, Mapping, Sequence

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import apply_collation
from prmdb_sql.database import Database
from prmdb_sql.errors import DatabaseError, StatementError
from prmdb_sql.external_tables import ColumnConversion, store_converted
from prmdb_sql.postgres import catalog
from prmdb_sql.postgres.catalog import PostgresRelation
from prmdb_sql.postgres.server import PostgresServer
from prmdb_sql.types import format_enum_type

# These two map PostgreSQL's type names to DuckDB's.
NATIVE_TYPES = {
    "boolean": "BOOLEAN",
    "smallint": "SMALLINT",
    "integer": "INTEGER",
    "bigint": "BIGINT",
    "real": "FLOAT",
    "double precision": "DOUBLE",
    "text": "VARCHAR",
    "bytea": "BLOB",
}
TEXT_TRANSFER_TYPES = {
    "date": "DATE",
    "timestamp without time zone": "TIMESTAMP",
    "timestamp with time zone": "TIMESTAMPTZ",
    "time without time zone": "TIME",
    "time with time zone": "TIME WITH TIME ZONE",
    "uuid": "UUID",
}
_MAX_PRECISION = 38
_FIXED_OFFSET = re.compile(r"(<.*>|[A-Za-z]*)[+-]?[\d:]+")
_DIGIT_COUNT_QUERY = """
    SELECT max(length(ltrim(split_part($x, '.', 1), '-0'))), max(length(rtrim(split_part($x, '.', 2), '0'))) FROM $rows
"""
# DuckDB would ignore PostgreSQL's BC suffix.
_ERA_CONVERSION = r"CASE WHEN ends_with($x, ' BC') THEN $moved ELSE $x END"


def copy_table(
    database: Database,
    server: PostgresServer,
    relation: PostgresRelation,
    types: Mapping[str, str],
    names: Sequence[str],
) -> exp.Table:
    """Copy `relation`, whose column `types` are given, to a temporary table with the column `names`."""
    transferred_columns = {
        f"c{index}": _build_transfer_cast(build.column(name, "t"), postgres_type)
        for index, (name, postgres_type) in enumerate(types.items())
    }
    with server.fetch_batches(build.select(transferred_columns, relation.relation)) as batches:
        with database.register_arrow(batches.schema.empty_table()) as empty_table:
            rows, _ = database.create_temp_table(
                build.select(dict(zip(names, map(build.column, transferred_columns), strict=True)), empty_table)
            )
        for batch in batches:
            with database.register_arrow(batch) as registered_batch:
                database.execute(exp.Insert(this=rows, expression=build.select({}, registered_batch, star=True)))
    if replaced_names := catalog.find_replaced_tables(server, relation):
        problem = f"the table {replaced_names[0]} was truncated or replaced while the others were being read"
        raise DatabaseError(server.address.description, problem, "try again")
    conversions = [
        ColumnConversion(column, value)
        for column, postgres_type in zip(names, types.values(), strict=True)
        for value in _iter_conversions(database, rows, build.column(column), postgres_type)
    ]
    for name, column in zip(names, catalog.describe_columns(server, relation.oid), strict=True):
        if column.enum_labels:
            conversions.append(
                ColumnConversion(name, build.cast(build.column(name), format_enum_type(column.enum_labels)))
            )
        elif column.collation and not column.sql_type.endswith("[]"):
            conversions.append(ColumnConversion(name, apply_collation(build.column(name), column.collation)))
    if not conversions:
        return rows
    table_copy = store_converted(database, rows, {name: name for name in names}, conversions)
    database.drop_temp_table(rows)
    return table_copy


def adopt_time_zone(database: Database, server: PostgresServer) -> str | None:
    """Set DuckDB's time zone to that of the PostgreSQL session. Return its name if DuckDB has no such zone."""
    name, offset_seconds = catalog.get_time_zone(server)
    zone = name.removeprefix("posix/")
    # POSIX counts an offset such as UTC+3 westwards, and DuckDB eastwards.
    if _FIXED_OFFSET.fullmatch(name):
        minutes, seconds = divmod(abs(offset_seconds), 60)
        zone = f"GMT{'-' if offset_seconds < 0 else '+'}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    try:
        database.set_option("TimeZone", zone)
    except StatementError:
        return name
    return None


def _strip_type_modifier(postgres_type: str) -> str:
    return re.sub(r"\(.*\)", "", postgres_type)


def _build_transfer_cast(cell: SqlExpr, postgres_type: str) -> SqlExpr:
    """Build the PostgreSQL expression that transfers `cell`: unchanged for a native type or an interval, otherwise as
    text.
    """
    if postgres_type in NATIVE_TYPES or _strip_type_modifier(postgres_type) == "interval":
        return cell
    if postgres_type.endswith("[]"):
        cell = build.call("array_to_json", cell)
    return build.cast(build.cast(cell, "numeric") if postgres_type == "money" else cell, "text")


def _iter_conversions(database: Database, rows: exp.Table, cell: SqlExpr, postgres_type: str) -> Iterator[SqlExpr]:
    """Yield the candidate conversions of `cell` from text to a DuckDB type, in order of preference."""
    base_type = _strip_type_modifier(postgres_type)
    if base_type in TEXT_TRANSFER_TYPES:
        rewritten_date = build.call(
            "regexp_replace", cell, build.literal(r"^(\S+)(.*) BC$"), build.literal(r"\1 (BC)\2")
        )
        yield build.try_cast(
            build.template(_ERA_CONVERSION, x=cell, moved=rewritten_date), TEXT_TRANSFER_TYPES[base_type]
        )
    elif base_type in ("numeric", "money", "oid"):
        yield from (
            build.try_cast(cell, sql_type) for sql_type in _iter_numeric_types(database, rows, cell, postgres_type)
        )
    elif base_type.endswith("[]") and base_type != "bytea[]":
        element_type = (NATIVE_TYPES | TEXT_TRANSFER_TYPES | {"numeric": "DOUBLE"}).get(base_type[:-2], "VARCHAR")
        # An array of several dimensions stays text.
        is_flat = build.not_(build.call("starts_with", cell, build.literal("[[")))
        yield build.case([(is_flat, build.call("try", build.cast(build.cast(cell, "JSON"), f"{element_type}[]")))])


def _iter_numeric_types(database: Database, rows: exp.Table, cell: SqlExpr, postgres_type: str) -> Iterator[str]:
    """Yield candidate types for a numeric column, exact ones first.

    Only NaN, infinities and fractions of over 38 digits need DOUBLE. An integer of over 38 digits stays text.
    """
    type_match = re.fullmatch(r"numeric\((\d+),(\d+)\)", postgres_type)
    if type_match and 0 < int(type_match[2]) <= int(type_match[1]) <= _MAX_PRECISION:
        yield f"DECIMAL({type_match[1]}, {type_match[2]})"
    else:
        integer_digits, scale = (
            digit_count or 0
            for digit_count in database.fetch_rows(build.template(_DIGIT_COUNT_QUERY, x=cell, rows=rows))[0]
        )
        if integer_digits > _MAX_PRECISION and not scale:
            return
        if not scale:
            yield from ("BIGINT", "HUGEINT")
        elif integer_digits + scale <= _MAX_PRECISION:
            yield f"DECIMAL({18 if integer_digits + scale <= 18 else _MAX_PRECISION}, {scale})"
    yield "DOUBLE"
