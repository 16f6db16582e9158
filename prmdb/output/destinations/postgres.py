"""Publishes results in the PostgreSQL database that contains the source tables."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from prmdb.errors import DatabaseError, StatementError, format_list
from prmdb.output.destinations.base import Run, ServerDestination
from prmdb.source.base import Source
from prmdb_sql import build
from prmdb_sql.address import PostgresAddress
from prmdb_sql.catalog import CatalogEntry
from prmdb_sql.posterior import LivePlan
from prmdb_sql.postgres import names, publish
from prmdb_sql.postgres.server import PostgresServer, format_write_to_file_fix
from prmdb_sql.publish import MARGINALS_VIEW, RUN_VIEW, Publisher


class PostgresDestination(ServerDestination):
    """Opens a separate connection for each operation, so that none is held during inference."""

    schemas: publish.PostgresSchemas
    _server: PostgresServer

    def __init__(
        self, source: Source, address: PostgresAddress, model_path: Path, model_text: str, schema: str
    ) -> None:
        super().__init__(source, model_path, model_text, schema, reserved_pattern="public|information_schema|pg_.*")
        self._address = address
        self.schemas = publish.PostgresSchemas("", names.truncate_name(schema))
        self.description = address.description

    @contextmanager
    def _open_connection(self, write: bool) -> Iterator[None]:
        with closing(PostgresServer(self._address, write)) as self._server:
            try:
                yield
            except StatementError as error:
                fix = (
                    format_write_to_file_fix()
                    if write
                    else f"grant the role USAGE on {self.schemas.view_schema}, and SELECT on its views"
                )
                raise DatabaseError(error.place, error.problem, fix) from None

    def _list_entries(self) -> list[CatalogEntry]:
        relations = publish.list_objects(self._server, self.schemas)
        return [
            CatalogEntry(
                "", relation.schema, relation.name, "VIEW" if relation.kind == "v" else "TABLE", relation.comment
            )
            for relation in relations
        ]

    def _read_run_record(self, entries: Sequence[CatalogEntry]) -> dict[str, Any]:
        has_view = any((entry.schema, entry.name) == (self.schemas.view_schema, RUN_VIEW) for entry in entries)
        return publish.read_run_record(self._server, self.schemas, has_view)

    def check_replaceable(self) -> None:
        with self._open_connection(write=True):
            if publish.is_read_only(self._server):
                raise DatabaseError(self.description, "the database is read-only", format_write_to_file_fix())
            for schema in (self.schemas.view_schema, self.schemas.storage_schema):
                if not publish.has_create_privilege(self._server, schema):
                    problem = f"permission denied: the role may not create the schema {schema}, or write in it"
                    raise DatabaseError(
                        self.description, problem, f"{format_write_to_file_fix()}, or grant the role CREATE"
                    )
            super().check_replaceable()

    def fetch_last_run(self) -> tuple[Run | None, list[str]]:
        with self._open_connection(write=False):
            return super().fetch_last_run()

    @contextmanager
    def _open_publisher(self, live_plan: LivePlan | None) -> Iterator[Publisher]:
        with self._open_connection(write=True):
            publish.acquire_publish_lock(self._server, self.schemas)
            # Another run may have published in the meantime.
            super().check_replaceable()
            sources = [table.origin for table in self._source.loaded_tables if table.origin]
            yield (publisher := publish.PostgresPublisher(self._database, self.schemas, self._server, sources))
        if publisher.revoked_roles:
            roles = format_list(publisher.revoked_roles)
            self.notes.append(f"Revoked access to the results from roles that cannot read the whole source: {roles}.")

    def format_read_command(self) -> str:
        query = f"SELECT * FROM {build.render(build.identifier(self.schemas.view_schema))}.{MARGINALS_VIEW} LIMIT 20"
        return shlex.join(["psql", self.description, "-c", query])
