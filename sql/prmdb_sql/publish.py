"""Publishing posteriors: replaces the previous run's tables and views in the view schema and the storage schema."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from sqlglot import exp

from prmdb_sql import build, catalog, packing, views
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import CatalogEntry
from prmdb_sql.database import Database
from prmdb_sql.posterior import ClassPosterior
from prmdb_sql.result_tables import ResultTable

MARGINALS_VIEW = "marginals"
RUN_VIEW = "run"
MARKER_PREFIX = "Made by prmdb infer"
_RECORD_TYPES = {bool: "BOOLEAN", int: "BIGINT", str: "VARCHAR"}


class OutputSchemas(NamedTuple):
    """The schemas of published results: users query `view_schema`, whose views read the tables in `storage_schema`."""

    catalog: str
    view_schema: str

    @property
    def storage_schema(self) -> str:
        return f"{self.view_schema}_store"

    @property
    def marker(self) -> str:
        """The comment on every object that prmdb creates. An object that a user replaces loses it."""
        return f"{MARKER_PREFIX} for the schema {self.view_schema.lower()}"

    def get_view_names(self, results: Sequence[ClassPosterior | ResultTable]) -> list[str]:
        """Return a unique view name for each of `results`, distinct from the marginals and run views."""
        # DuckDB ignores the case of ASCII letters only.
        names = [result.name.lower() if result.name.isascii() else result.name for result in results]
        return self.adapt_names(views.deduplicate_names([MARGINALS_VIEW, RUN_VIEW, *names]))[2:]

    def adapt_names(self, view_names: list[str]) -> list[str]:
        """Adapt the unique `view_names` to the catalog's rules for identifiers, keeping them unique."""
        return view_names


class PublishedView(NamedTuple):
    """A summary of one published view.

    Attributes:
        row_count: None if it is unknown without querying the view.
        renamed_columns: The description of each column that was renamed to resolve a name conflict, by its new name.
        nulled_columns: Columns of an earlier run that could not be dropped, and now hold NULL.
    """

    name: str
    row_count: int | None
    method: str
    renamed_columns: Mapping[str, str] = {}
    nulled_columns: tuple[str, ...] = ()


class StoredClass(NamedTuple):
    """The stored posteriors of one class.

    Attributes:
        rows: The table or query that reads them back.
        row_count: None if it is unknown.
        columns: The columns of the class's view, as expressions over `rows`.
        renamed_columns: As in `PublishedView`.
    """

    rows: SqlExpr
    row_count: int | None
    columns: dict[str, SqlExpr]
    renamed_columns: dict[str, str]


# A view's schema and name.
ViewName = tuple[str, str]


class Publisher(ABC):
    """Publishes one run. A subclass for each database defines how rows are stored and how the old views are
    replaced.
    """

    def __init__(self, database: Database, schemas: OutputSchemas) -> None:
        self.database, self.schemas = database, schemas

    @abstractmethod
    def _write_scope(self) -> AbstractContextManager[None]:
        """Return the context that encloses all writes. Both schemas exist inside it.

        After an `OutOfMemoryError` the writes are repeated in a new scope, so this one must leave nothing behind.
        """

    @abstractmethod
    def _store_class(self, name: str, posterior: ClassPosterior) -> StoredClass:
        """Store the rows of `posterior` for the view `name`."""
        ...

    @abstractmethod
    def _store_table(self, name: str, table: ResultTable) -> tuple[SqlExpr, int | None]:
        """Store the rows of `table` for the view `name`. Return the view's SELECT, and the row count."""

    @abstractmethod
    def _create_views(self, queries: Mapping[ViewName, SqlExpr]) -> Mapping[ViewName, Sequence[str]]:
        """Create a view for each of `queries`, in order. Return each view's obsolete columns that now hold NULL."""

    def _prepare_log_evidence(self, log_evidence: SqlExpr) -> SqlExpr:
        """Return the expression that the run view has for the DOUBLE `log_evidence`."""
        return build.literal(self.database.fetch_rows(build.select({"value": log_evidence}))[0][0])

    def publish_run(
        self,
        classes: Sequence[ClassPosterior],
        method: str,
        log_evidence: SqlExpr,
        record: Mapping[str, build.Scalar],
        tables: Sequence[ResultTable] = (),
    ) -> list[PublishedView]:
        """Store the posteriors of `classes`, create the views over them, and return a summary of each view.

        Args:
            method: The inference method of the run, as the views report it.
            log_evidence: The expression for the log probability of the evidence.
            record: The run's metadata, which becomes the one row of the run view.
            tables: Further results, whose views follow those of the classes.
        """
        return self.database.run_within_memory(lambda: self._write_run(classes, method, log_evidence, record, tables))

    def _write_run(
        self,
        classes: Sequence[ClassPosterior],
        method: str,
        log_evidence: SqlExpr,
        record: Mapping[str, build.Scalar],
        tables: Sequence[ResultTable],
    ) -> list[PublishedView]:
        names = self.schemas.get_view_names([*classes, *tables])
        view_names, table_views = [(self.schemas.view_schema, name) for name in names[: len(classes)]], []
        log_evidence = self._prepare_log_evidence(build.cast(log_evidence, "DOUBLE"))
        with self._write_scope():
            stored_classes = [
                self._store_class(name, posterior) for (_, name), posterior in zip(view_names, classes, strict=True)
            ]
            queries: dict[ViewName, SqlExpr] = {
                view_name: build.select(stored_class.columns, stored_class.rows)
                for view_name, stored_class in zip(view_names, stored_classes, strict=True)
            }
            for name, table in zip(names[len(classes) :], tables, strict=True):
                queries[self.schemas.view_schema, name], row_count = self._store_table(name, table)
                table_views.append(PublishedView(name, row_count, table.method))
            marginal_sources = [
                views.MarginalSource(posterior, stored_class.rows)
                for posterior, stored_class in zip(classes, stored_classes, strict=True)
            ]
            queries[self.schemas.view_schema, MARGINALS_VIEW] = views.build_marginals_view(marginal_sources, method)
            queries[self.schemas.storage_schema, RUN_VIEW], queries[self.schemas.view_schema, RUN_VIEW] = (
                _build_run_views(record, log_evidence)
            )
            nulled_columns = self._create_views(queries)
        published = [
            PublishedView(
                view_name[1],
                stored_class.row_count,
                views.get_reported_method(posterior.attributes, method),
                stored_class.renamed_columns,
                tuple(nulled_columns.get(view_name, ())),
            )
            for view_name, posterior, stored_class in zip(view_names, classes, stored_classes, strict=True)
        ]
        return [
            PublishedView(MARGINALS_VIEW, _count_marginal_rows(classes, stored_classes), method),
            *published,
            *table_views,
            PublishedView(RUN_VIEW, 1, method),
        ]


def _build_run_views(record: Mapping[str, build.Scalar], log_evidence: SqlExpr) -> tuple[SqlExpr, SqlExpr]:
    """Build the SELECT of `record` for the storage schema, and the one for the view schema, which adds
    `log_evidence`.
    """
    stored_columns = {
        name: build.cast(build.literal(value), _RECORD_TYPES[type(value)]) for name, value in record.items()
    }
    view_columns: dict[str, SqlExpr] = {}
    for name, expression in stored_columns.items():
        view_columns[name] = build.cast(expression, "TIMESTAMP") if name == "created_at" else expression
        if name == "method":
            view_columns["log_evidence"] = build.cast(log_evidence, "DOUBLE")
    return build.select(stored_columns), build.select(view_columns)


def _count_marginal_rows(classes: Sequence[ClassPosterior], stored_classes: Sequence[StoredClass]) -> int | None:
    total = 0
    for posterior, stored_class in zip(classes, stored_classes, strict=True):
        marginals_per_row = views.count_marginals_per_row(posterior)
        if marginals_per_row is None or stored_class.row_count is None:
            return None
        total += marginals_per_row * stored_class.row_count
    return total


def list_objects(database: Database, schemas: OutputSchemas) -> list[CatalogEntry]:
    """Return the tables and views in the two output schemas."""
    schema_keys = {(schemas.catalog, schema.lower()) for schema in (schemas.view_schema, schemas.storage_schema)}
    return [entry for entry in catalog.list_entries(database) if (entry.catalog, entry.schema.lower()) in schema_keys]


def read_run_record(database: Database, schemas: OutputSchemas) -> dict[str, Any]:
    """Return the run's metadata, which is readable even if the source tables of a live view have been dropped."""
    result = database.execute(
        build.select({}, build.table(RUN_VIEW, schemas.storage_schema, schemas.catalog), star=True)
    )
    return dict(zip((column[0] for column in result.description), result.fetchall()[0], strict=True))


class DuckdbPublisher(Publisher):
    """Drops the objects of the previous run and writes the new run, in one transaction.

    Names are qualified with their catalog. DuckDB omits a view's own catalog from its stored SQL, so the file can be
    renamed.
    """

    @contextmanager
    def _write_scope(self) -> Iterator[None]:
        self._user_entries: dict[ViewName, CatalogEntry] = {}
        with self.database.transaction_scope():
            for entry in list_objects(self.database, self.schemas):
                if entry.comment == self.schemas.marker:
                    self.database.execute(exp.Drop(tables=[entry.relation], kind=entry.kind))
                else:
                    self._user_entries[entry.schema.lower(), entry.name.lower()] = entry
            for schema in (self.schemas.view_schema, self.schemas.storage_schema):
                qualified_schema = build.table(schema, self.schemas.catalog)
                self.database.execute(exp.Create(this=qualified_schema, kind="SCHEMA", exists=True))
            yield

    def _store_class(self, name: str, posterior: ClassPosterior) -> StoredClass:
        relation = self._get_storage_relation(name)
        if shared_rows := posterior.shared_rows:
            row_count = self._create_relation("TABLE", relation, shared_rows.instances)
            class_table = self._get_storage_relation(f"{name} (distinct posteriors)")
            by_class = posterior._replace(
                query=shared_rows.classes, keys={key: key for key in shared_rows.join_columns}
            )
            self._create_relation("TABLE", class_table, packing.pack_posterior(by_class))
            stored_rows = shared_rows._replace(
                instances=relation, classes=packing.unpack_posterior(by_class, class_table)
            )
            names = [*posterior.keys.values(), *posterior.list_value_columns()]
            rows = stored_rows.build_join({column: build.column(column) for column in names})
        else:
            row_count = self._create_relation("TABLE", relation, packing.pack_posterior(posterior))
            rows = packing.unpack_posterior(posterior, relation)
        return StoredClass(rows, row_count, *views.build_class_columns(posterior))

    def _get_storage_relation(self, name: str) -> exp.Table:
        return build.table(name, self.schemas.storage_schema, self.schemas.catalog)

    def _store_table(self, name: str, table: ResultTable) -> tuple[SqlExpr, int | None]:
        relation = self._get_storage_relation(name)
        return build.select({}, relation, star=True), self._create_relation("TABLE", relation, table.query)

    def _create_views(self, queries: Mapping[ViewName, SqlExpr]) -> Mapping[ViewName, Sequence[str]]:
        for (schema, name), query in queries.items():
            self._create_relation("VIEW", build.table(name, schema, self.schemas.catalog), query)
        return {}

    def _create_relation(self, kind: str, relation: exp.Table, query: SqlExpr) -> int | None:
        """Create a TABLE or VIEW with the marker comment. Return a table's row count, or None for a view."""
        # Without --overwrite, the destination has already rejected a name that a user's object has.
        if entry := self._user_entries.get((relation.db.lower(), relation.name.lower())):
            self.database.execute(exp.Drop(tables=[entry.relation], kind=entry.kind))
        counts = self.database.fetch_rows(exp.Create(this=relation, kind=kind, expression=query))
        self.database.execute(exp.Comment(this=relation, kind=kind, expression=build.literal(self.schemas.marker)))
        return counts[0][0] if counts else None
