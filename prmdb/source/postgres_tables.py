"""PostgreSQL source: copies tables and views into DuckDB on demand, all from one snapshot."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial

from prmdb.errors import DataError, translate_sql_errors
from prmdb.source.base import Source
from prmdb.source.copies import copy_external_table
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.address import PostgresAddress
from prmdb_sql.database import Database
from prmdb_sql.postgres import catalog, reader
from prmdb_sql.postgres.catalog import PostgresRelation
from prmdb_sql.postgres.server import PostgresServer
from prmdb_sql.publish import MARKER_PREFIX
from prmdb_sql.types import CopiedType

QualifiedName = tuple[str, str]


@contextmanager
def open_postgres_source(database: Database, address: PostgresAddress) -> Iterator[Source]:
    with closing(PostgresServer(address)) as server:
        database_name, search_path = catalog.get_search_path(server)
        unknown_zone = reader.adopt_time_zone(database, server)
        relations = catalog.list_relations(server)
        relations.sort(
            key=lambda relation: (
                search_path.index(relation.schema) if relation.schema in search_path else len(search_path)
            )
        )

        # Each table gets its shortest name that is not shadowed by a table earlier on the search path.
        names: dict[QualifiedName, str] = {}
        aliases: dict[str, str] = {}
        for relation in relations:
            candidate_names = [relation.name] if relation.schema in search_path else []
            candidate_names += [
                f"{relation.schema}.{relation.name}",
                f"{database_name}.{relation.schema}.{relation.name}",
            ]
            for alias in (*candidate_names, build.render(relation.relation)):
                if alias not in aliases:
                    aliases[alias] = names.setdefault((relation.schema, relation.name), alias)

        relations_by_name = {names[relation.schema, relation.name]: relation for relation in relations}
        readable_names = {
            (relation.schema, relation.name): name
            for name, relation in relations_by_name.items()
            if relation.is_readable
        }
        yield Source(
            database,
            address.description,
            {
                name: partial(_load_table, database, server, name, relation, readable_names, unknown_zone)
                for name, relation in relations_by_name.items()
            },
            aliases=aliases,
            address=address,
            unlisted={name for name, relation in relations_by_name.items() if not _is_listed(relation)},
            release_snapshot=server.close,
        )


def _is_listed(relation: PostgresRelation) -> bool:
    return relation.is_readable and not relation.is_internal and not (relation.comment or "").startswith(MARKER_PREFIX)


def _load_table(
    database: Database,
    server: PostgresServer,
    name: str,
    relation: PostgresRelation,
    table_names: Mapping[QualifiedName, str],
    unknown_zone: str | None,
) -> SourceTable:
    location = f"table {name}"
    if not relation.is_readable:
        raise DataError(location, "permission denied", "grant the role SELECT on it, and USAGE on its schema")
    with (
        translate_sql_errors(location, "repair it in the database, so that a SELECT from it succeeds", DataError),
        server.savepoint_scope(),
    ):
        definition = catalog.read_declaration(server, relation)
        if not definition.columns:
            raise DataError(location, "it has no columns", "give it at least a key column")
        copy_rows = partial(reader.copy_table, database, server, relation, definition.columns)
        table = copy_external_table(database, (relation.schema, relation.name), definition, table_names, copy_rows)
    if unknown_zone and any(sql_type.startswith("TIMESTAMP WITH") for sql_type in table.columns.values()):
        problem = f"it has a timestamptz column, and DuckDB does not know the session's time zone {unknown_zone}"
        raise DataError(location, problem, "name a zone such as Europe/Paris, in PGTZ or in the role's TimeZone")
    types = zip(table.columns.items(), definition.columns.values(), strict=True)
    return table._replace(
        columns={
            name: CopiedType.from_types(duckdb_type, postgres_type) for (name, duckdb_type), postgres_type in types
        }
    )
