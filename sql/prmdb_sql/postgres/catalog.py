"""Queries of pg_catalog. information_schema is not used, because it hides keys from a role that has only SELECT."""

from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import NOCASE
from prmdb_sql.external_tables import DeclaredForeignKey, TableDeclaration
from prmdb_sql.postgres.server import PostgresServer

_RELATIONS_QUERY = """
    SELECT CAST(c.oid AS BIGINT), CAST(n.nspname AS TEXT), CAST(c.relname AS TEXT), CAST(c.relkind AS TEXT),
        d.description,
        has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT'),
        c.relispartition OR EXISTS (
            SELECT 1 FROM pg_depend AS e WHERE e.classid = c.tableoid AND e.objid = c.oid AND e.deptype = 'e'
        ),
        c.relkind = 'r' AND c.relhassubclass
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
    LEFT JOIN pg_description AS d ON d.classoid = c.tableoid AND d.objoid = c.oid AND d.objsubid = 0
    WHERE c.relkind IN ('r', 'p', 'f', 'v', 'm')
        AND substr(n.nspname, 1, 3) <> 'pg_' AND n.nspname <> 'information_schema'
    ORDER BY n.nspname, c.relname
"""
_SEARCH_PATH_QUERY = "SELECT CAST(current_database() AS TEXT), CAST(current_schemas(false) AS TEXT[])"
# A domain is read as its base type.
_COLUMNS_QUERY = """
    WITH RECURSIVE typed AS (
        SELECT attnum, attname, attnotnull, attcollation, atttypid AS kind, atttypmod AS size FROM pg_attribute
        WHERE attrelid = $oid AND attnum > 0 AND NOT attisdropped AND has_column_privilege(attrelid, attnum, 'SELECT')
        UNION ALL
        SELECT attnum, attname, attnotnull, attcollation, typbasetype, greatest(size, typtypmod)
        FROM typed JOIN pg_type AS t ON t.oid = kind WHERE typtype = 'd'
    )
    SELECT CAST(attname AS TEXT), format_type(kind, size), attnotnull, t.typname = 'citext',
        (SELECT $labels FROM pg_enum WHERE enumtypid = kind),
        (SELECT CAST(CAST(c.oid AS regcollation) AS TEXT) FROM pg_collation AS c
            WHERE c.oid = attcollation AND NOT c.collisdeterministic)
    FROM typed JOIN pg_type AS t ON t.oid = kind WHERE typtype <> 'd' ORDER BY attnum
"""
# A foreign key to a partitioned table has a child constraint for each partition; those are skipped.
_KEYS_QUERY = """
    SELECT CAST(k.contype AS TEXT), CAST(n.nspname AS TEXT), CAST(c.relname AS TEXT),
        (SELECT $ours FROM pg_attribute WHERE attrelid = k.conrelid AND array_position(k.conkey, attnum) > 0),
        (SELECT $theirs FROM pg_attribute WHERE attrelid = k.confrelid AND array_position(k.confkey, attnum) > 0
            HAVING bool_and(has_column_privilege(attrelid, attnum, 'SELECT')))
    FROM pg_constraint AS k
    LEFT JOIN pg_class AS c ON c.oid = k.confrelid LEFT JOIN pg_namespace AS n ON n.oid = c.relnamespace
    WHERE k.conrelid = $oid AND k.contype IN ('p', 'f')
        AND NOT EXISTS (SELECT 1 FROM pg_constraint AS p WHERE p.oid = k.conparentid AND p.conrelid = k.conrelid)
    ORDER BY k.conname
"""
_ENUM_LABELS = "array_agg(CAST(enumlabel AS TEXT) ORDER BY enumsortorder)"
_ENUMS_QUERY = """
    SELECT format_type(t.oid, NULL), $labels FROM pg_type AS t JOIN pg_enum ON enumtypid = t.oid
    WHERE has_schema_privilege(t.typnamespace, 'USAGE') AND has_type_privilege(t.oid, 'USAGE') GROUP BY t.oid
"""
_TIME_ZONE_QUERY = "SELECT current_setting('TimeZone'), CAST(date_part('timezone', now()) AS INT)"
# For each of DuckDB's collations, two texts that only it makes equal.
_COLLATION_PROBES = {"nocase": ("a", "A"), "noaccent": ("e", "é")}
_ORDERED_COLUMN_NAMES = "array_agg(CAST(attname AS TEXT) ORDER BY array_position($numbers, attnum))"
# pg_class is seen as of the snapshot, and the two functions see the current state.
_REPLACED_TABLES_QUERY = """
    SELECT CAST(c.relname AS TEXT) FROM pg_class AS c
    WHERE c.oid = $oid AND $now IS DISTINCT FROM $oid
        OR c.relkind IN ('r', 'm') AND c.relfilenode <> 0 AND c.relfilenode <> pg_relation_filenode(c.oid)
        AND c.oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())
"""


class PostgresRelation(NamedTuple):
    """A table or view in pg_class.

    Attributes:
        kind: Its `relkind` letter.
        is_internal: Whether it is a partition or belongs to an extension.
        has_child_tables: Whether other tables inherit from it.
    """

    oid: int
    schema: str
    name: str
    kind: str
    comment: str | None
    is_readable: bool
    is_internal: bool
    has_child_tables: bool

    @property
    def relation(self) -> exp.Table:
        return build.table(self.name, self.schema)


class PostgresColumn(NamedTuple):
    """A column. `sql_type` is PostgreSQL's type name, and `collation` the DuckDB collation with the same equality."""

    name: str
    sql_type: str
    is_not_null: bool
    enum_labels: tuple[str, ...]
    collation: str | None


def list_relations(server: PostgresServer) -> list[PostgresRelation]:
    return [PostgresRelation(*row) for row in server.fetch_rows(build.template(_RELATIONS_QUERY))]


def get_search_path(server: PostgresServer) -> tuple[str, list[str]]:
    """Return the name of the database, and the schemas in which an unqualified name is resolved."""
    return server.fetch_rows(build.template(_SEARCH_PATH_QUERY))[0]


def list_columns(server: PostgresServer, oid: int) -> list[tuple[str, str, bool]]:
    """Return the name and type of each column that the role can read, and whether it is NOT NULL."""
    return [(column.name, column.sql_type, column.is_not_null) for column in describe_columns(server, oid)]


def describe_columns(server: PostgresServer, oid: int) -> list[PostgresColumn]:
    """Describe each column that the role may read."""
    rows = server.fetch_rows(
        build.template(_COLUMNS_QUERY, oid=build.literal(oid), labels=build.template(_ENUM_LABELS))
    )
    return [
        PostgresColumn(
            name,
            sql_type,
            is_not_null,
            tuple(labels or ()),
            NOCASE if is_citext else _match_collation(server, collation),
        )
        for name, sql_type, is_not_null, is_citext, labels, collation in rows
    ]


def _match_collation(server: PostgresServer, collation: str | None) -> str | None:
    """Return DuckDB's collation that ignores case and accents where the nondeterministic `collation` does."""
    if collation is None:
        return None
    probes = {
        name: build.equal(
            build.literal(first), exp.Collate(this=build.literal(second), expression=exp.Var(this=collation))
        )
        for name, (first, second) in _COLLATION_PROBES.items()
    }
    return ".".join(name for name, is_equal in server.fetch_record(build.select(probes)).items() if is_equal) or None


def find_enum_type(server: PostgresServer, labels: tuple[str, ...]) -> str | None:
    """Return the name of the enum type that has these `labels`, or None unless the role may use exactly one."""
    enums = server.fetch_rows(build.template(_ENUMS_QUERY, labels=build.template(_ENUM_LABELS)))
    names = [name for name, enum_labels in enums if tuple(enum_labels) == labels]
    return names[0] if len(names) == 1 else None


def get_time_zone(server: PostgresServer) -> tuple[str, int]:
    """Return the name of the session's time zone, and its current offset from UTC in seconds."""
    return server.fetch_rows(build.template(_TIME_ZONE_QUERY))[0]


def read_declaration(server: PostgresServer, relation: PostgresRelation) -> TableDeclaration:
    """Return the columns of `relation` that the role can read, and the constraints on those columns."""
    readable_columns = list_columns(server, relation.oid)
    types = {name: sql_type for name, sql_type, _ in readable_columns}
    source_names, target_names = (
        build.template(_ORDERED_COLUMN_NAMES, numbers=build.column(key_field, "k"))
        for key_field in ("conkey", "confkey")
    )
    key_rows = server.fetch_rows(
        build.template(_KEYS_QUERY, oid=build.literal(relation.oid), ours=source_names, theirs=target_names)
    )
    keys = [key for key in key_rows if set(key[3]) <= types.keys()]
    primary_key = next((tuple(names) for constraint_type, _, _, names, _ in keys if constraint_type == "p"), ())
    foreign_keys = [
        DeclaredForeignKey(tuple(source_columns), (schema, name), tuple(target_columns))
        for _, schema, name, source_columns, target_columns in keys
        if target_columns
    ]
    # A scan includes the rows of child tables, to which the parent's constraints do not apply.
    is_enforced = not relation.has_child_tables and relation.kind != "f"
    not_null = frozenset(name for name, _, is_not_null in readable_columns if is_not_null and is_enforced)
    return TableDeclaration(types, primary_key, tuple(foreign_keys), not_null, is_enforced)


def find_replaced_tables(server: PostgresServer, relation: PostgresRelation) -> list[str]:
    """Return the tables just read that were truncated, rewritten or swapped since the snapshot, and so are not isolated
    by it.
    """
    query = build.template(
        _REPLACED_TABLES_QUERY, oid=build.literal(relation.oid), now=build_oid_lookup(relation.relation)
    )
    return [name for (name,) in server.fetch_rows(query)]


def build_oid_lookup(table: exp.Table) -> SqlExpr:
    """Build the expression for the OID of `table`, which is NULL if it does not exist."""
    return build.cast(build.call("to_regclass", build.literal(build.render(table))), "bigint")
