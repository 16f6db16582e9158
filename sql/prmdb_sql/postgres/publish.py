"""Publishing posteriors to PostgreSQL. The new tables are populated first, so readers block only while views are
replaced.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

from sqlglot import exp

from prmdb_sql import build, publish, views
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.posterior import ClassPosterior
from prmdb_sql.postgres import catalog, names, privileges, view_replacement, writer
from prmdb_sql.postgres.catalog import PostgresRelation
from prmdb_sql.postgres.server import PostgresServer
from prmdb_sql.publish import MARGINALS_VIEW, RUN_VIEW, Publisher, StoredClass, ViewName
from prmdb_sql.result_tables import ResultTable

_READ_ONLY_QUERY = "SELECT CAST(current_setting('transaction_read_only') AS BOOLEAN)"
_SCHEMA_EXISTS_QUERY = "SELECT 1 FROM pg_namespace WHERE nspname = $schema"
_CREATE_PRIVILEGE_QUERY = """
    SELECT coalesce(
        (SELECT has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE')
            FROM pg_namespace WHERE nspname = $schema),
        has_database_privilege(current_database(), 'CREATE')
    )
"""
# CREATE OR REPLACE keeps a view's comment, so a view that reads outside the storage schema counts as redefined.
_REDEFINED_VIEWS_QUERY = """
    SELECT DISTINCT CAST(r.ev_class AS BIGINT) FROM pg_rewrite AS r
    JOIN pg_class AS v ON v.oid = r.ev_class JOIN pg_namespace AS vn ON vn.oid = v.relnamespace
    JOIN pg_depend AS d ON d.classid = r.tableoid AND d.objid = r.oid AND d.refclassid = v.tableoid
    JOIN pg_class AS c ON c.oid = d.refobjid JOIN pg_namespace AS n ON n.oid = c.relnamespace
    WHERE vn.nspname = $views AND n.nspname <> $store AND c.oid <> v.oid
"""


class PostgresSchemas(publish.OutputSchemas):
    """Output schemas whose names fit PostgreSQL's limit on identifiers."""

    @property
    def storage_schema(self) -> str:
        return names.abbreviate_name(super().storage_schema)

    def adapt_names(self, view_names: list[str]) -> list[str]:
        return names.shorten_names(view_names)


def list_objects(server: PostgresServer, schemas: PostgresSchemas) -> list[PostgresRelation]:
    """Return the relations in the two output schemas. A view that a user has redefined is returned without its
    comment.
    """
    schema_names = {"views": build.literal(schemas.view_schema), "store": build.literal(schemas.storage_schema)}
    redefined_oids = {oid for (oid,) in server.fetch_rows(build.template(_REDEFINED_VIEWS_QUERY, **schema_names))}
    relations = (
        relation
        for relation in catalog.list_relations(server)
        if relation.schema in (schemas.view_schema, schemas.storage_schema)
    )
    return [relation._replace(comment=None) if relation.oid in redefined_oids else relation for relation in relations]


def read_run_record(server: PostgresServer, schemas: PostgresSchemas, has_view: bool) -> dict[str, Any]:
    """Return the run's metadata, from the view schema if `has_view`, since the role may lack access to the storage
    schema.
    """
    record = server.fetch_record(
        build.select({}, build.table(RUN_VIEW, schemas.view_schema if has_view else schemas.storage_schema), star=True)
    )
    record.pop("log_evidence", None)
    return record | {"created_at": str(record.get("created_at"))}


def is_read_only(server: PostgresServer) -> bool:
    return server.fetch_rows(build.template(_READ_ONLY_QUERY))[0][0]


def has_create_privilege(server: PostgresServer, schema: str) -> bool:
    """Return whether the current role can create objects in `schema`, or create `schema` if it does not exist."""
    return server.fetch_rows(build.template(_CREATE_PRIVILEGE_QUERY, schema=build.literal(schema)))[0][0]


def acquire_publish_lock(server: PostgresServer, schemas: PostgresSchemas) -> None:
    """Take the advisory lock of `schemas` for this transaction, waiting for any other run that holds it."""
    lock = build.call("pg_advisory_xact_lock", build.call("hashtext", build.literal(schemas.marker)))
    server.fetch_rows(build.select({"taken": build.cast(lock, "text")}))


class PostgresPublisher(Publisher):
    """Publishes a run in one transaction, and restricts the results to the roles that can read the `sources`."""

    schemas: PostgresSchemas

    def __init__(
        self, database: Database, schemas: PostgresSchemas, server: PostgresServer, sources: Sequence[exp.Table]
    ) -> None:
        super().__init__(database, schemas)
        self._sources = sources
        self.revoked_roles: list[str] = []
        self._server = server
        self._previous_relations = {
            (relation.schema, relation.name): relation for relation in list_objects(server, schemas)
        }

    @contextmanager
    def _write_scope(self) -> Iterator[None]:
        for schema in (self.schemas.view_schema, self.schemas.storage_schema):
            # IF NOT EXISTS would still require the privilege to create a schema.
            if not self._server.fetch_rows(build.template(_SCHEMA_EXISTS_QUERY, schema=build.literal(schema))):
                self._server.execute(exp.Create(this=build.table(schema), kind="SCHEMA"))
        with self._server.savepoint_scope():
            yield
        obsolete = (
            relation for relation in self._previous_relations.values() if relation.comment == self.schemas.marker
        )
        for relation in sorted(obsolete, key=lambda relation: relation.kind != "v"):
            if relation.kind == "v":
                view_replacement.drop_view(self._server, relation)
            else:
                self._server.execute(exp.Drop(tables=[relation.relation], kind="TABLE"))
        results = [
            relation for relation in list_objects(self._server, self.schemas) if relation.comment == self.schemas.marker
        ]
        self.revoked_roles = privileges.restrict_results(self._server, results, self._sources)
        self._server.commit()

    def _store_class(self, name: str, posterior: ClassPosterior) -> StoredClass:
        rows, row_count, columns, renamed_columns = writer.write_posterior(
            self.database, self._server, posterior, table := self._generate_table_name()
        )
        self._set_marker(table, "TABLE")
        short_names = dict(zip(columns, names.shorten_names(list(columns)), strict=True))
        renamed_columns = {
            short_name: renamed_columns.get(column_name, column_name)
            for column_name, short_name in short_names.items()
            if short_name != column_name or column_name in renamed_columns
        }
        return StoredClass(
            rows,
            row_count,
            {short_names[column_name]: expression for column_name, expression in columns.items()},
            renamed_columns,
        )

    def _store_table(self, name: str, table: ResultTable) -> tuple[SqlExpr, int | None]:
        # A view's column may have any name, and a stored one needs a short name that the driver can load.
        column_names = cast("exp.Query", table.query).named_selects
        stored_names = {column_name: f"c{index}" for index, column_name in enumerate(column_names)}
        rows, row_count = writer.write_rows(
            self.database,
            self._server,
            build.select({stored: build.column(shown) for shown, stored in stored_names.items()}, table.query),
            {stored_names[key]: sql_type for key, sql_type in table.key_types.items()},
            relation := self._generate_table_name(),
        )
        self._set_marker(relation, "TABLE")
        columns = zip(names.shorten_names(column_names), map(build.column, stored_names.values()), strict=True)
        return build.select(dict(columns), rows), row_count

    def _create_views(self, queries: Mapping[ViewName, SqlExpr]) -> Mapping[ViewName, Sequence[str]]:
        nulled_columns = {}
        for (schema, name), query in queries.items():
            if name == MARGINALS_VIEW:
                typed_columns = {
                    column_name: build.cast(build.column(column_name), sql_type)
                    for column_name, sql_type in (views.MARGINAL_TYPES | views.SUMMARY_TYPES).items()
                    if column_name in cast("exp.Query", query).named_selects
                }
                query = build.select(typed_columns, query)
            relation, query = build.table(name, schema), writer.translate_view_query(query)
            if previous_view := self._previous_relations.pop((schema, name), None):
                nulled_columns[schema, name] = view_replacement.replace_view(
                    self._server, previous_view, query, self._generate_table_name()
                )
            else:
                self._server.execute(exp.Create(this=relation, kind="VIEW", expression=query))
            self._set_marker(relation, "VIEW")
        return nulled_columns

    def _generate_table_name(self) -> exp.Table:
        return build.table(self.database.generate_name(), self.schemas.storage_schema)

    def _set_marker(self, relation: exp.Table, kind: str) -> None:
        self._server.execute(exp.Comment(this=relation, kind=kind, expression=build.literal(self.schemas.marker)))
