"""Reads a caller's DuckDB connection that has an open transaction, so that a failed statement cannot abort it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from sqlglot import exp

from prmdb.errors import DataError, translate_sql_errors
from prmdb.source.base import Source
from prmdb.source.duckdb_tables import DuckdbSource
from prmdb.source.tables import SourceTable
from prmdb_sql import build, catalog, isolation
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.errors import StatementError
from prmdb_sql.posterior import ClassPosterior, LivePlan


class IsolatedSource(Source):
    """The tables of `original`, each copied on first use to `database`, a second connection with no transaction."""

    def __init__(self, original: DuckdbSource, database: Database) -> None:
        super().__init__(database, original.description, {}, catalog=original.catalog)
        self.original = original
        self._pending: list[catalog.CatalogEntry] = []
        self._copies: dict[exp.Table, exp.Table] = {}

    def list_table_names(self) -> list[str]:
        return self.original.list_table_names()

    def get_table(self, name: str) -> SourceTable | None:
        if (entry := self.original.find_entry(name)) is None:
            return None
        fix = "repair it in the database, so that a SELECT from it succeeds"
        with translate_sql_errors(f"{entry.kind.lower()} {name}", fix, DataError):
            # First, because the caller's connection must not bind a view whose definition is invalid.
            copy = self._copy_relation(entry)
        table = self.original.get_table(name)
        assert table
        return self._loaded_tables.setdefault(table.name, table._replace(relation=copy, origin=table.relation))

    def _copy_relation(self, entry: catalog.CatalogEntry) -> exp.Table:
        if entry.relation not in self._copies:
            if entry in self._pending:
                raise StatementError("DuckDB", f"the view {entry.name} reads itself")
            self._pending.append(entry)
            try:
                self._copies[entry.relation] = isolation.copy_relation(
                    self.original.database, entry, self.database, partial(self.resolve_table, view=entry)
                )
            finally:
                self._pending.pop()
        return self._copies[entry.relation]

    def resolve_table(self, table: exp.Table, view: catalog.CatalogEntry | None = None) -> exp.Table | None:
        """Return the copy of `table`, which is looked up beside `view` first, as DuckDB does in a view's definition."""
        if isinstance(table.this, exp.Anonymous):
            resolve = partial(self.resolve_table, view=view)
            return isolation.copy_table_macro(self.original.database, table.this.name, self.database, resolve)
        name = ".".join(part.name for part in table.parts)
        names = [f"{view.catalog}.{view.schema}.{name}", f"{view.catalog}.{name}", name] if view else [name]
        entry = next(filter(None, map(self.original.find_entry, names)), None)
        return self._copy_relation(entry) if entry else None

    def export_posterior(self, posterior: ClassPosterior, live: bool) -> ClassPosterior:
        """Return `posterior` as SQL that the caller's connection can run."""
        export_query = self._restore_origins if live else self.export_rows
        return posterior._replace(query=export_query(posterior.query), shared_rows=None)

    def export_plan(self, plan: LivePlan) -> LivePlan:
        """Return `plan` as SQL that the caller's connection can run."""
        return plan._replace(ctes={name: self._restore_origins(query) for name, query in plan.ctes.items()})

    def export_rows(self, query: SqlExpr) -> SqlExpr:
        """Return the rows of `query` as a query that the caller's connection can run."""
        return build.select({}, isolation.transfer_rows(self.database, query, self.original.database), star=True)

    def export_scalar(self, expression: SqlExpr, live: bool) -> SqlExpr:
        """Return the DOUBLE `expression` as SQL that the caller's connection can run."""
        if live:
            return self._restore_origins(expression)
        return build.literal(self.database.fetch_rows(build.select({"value": build.cast(expression, "DOUBLE")}))[0][0])

    def _restore_origins(self, tree: SqlExpr) -> SqlExpr:
        origins = {copy.name: origin for origin, copy in self._copies.items()}

        def restore_origin(node: SqlExpr) -> SqlExpr | None:
            if isinstance(node, exp.Table) and node.name in origins:
                joins = [self._restore_origins(join) for join in node.args.get("joins") or ()]
                return exp.Table(**(node.args | origins[node.name].args | {"joins": joins or None}))
            if isinstance(node, exp.Var):
                # Rendered SQL, from `build.verbatim`. The names of the copies are random, so only they can match.
                text = node.name
                for origin, copy in self._copies.items():
                    text = text.replace(build.render(copy), build.render(origin))
                return exp.Var(this=text)
            return None

        return build.rewrite_tree(tree, restore_origin)


@contextmanager
def isolate_source(original: DuckdbSource) -> Iterator[Source]:
    with isolation.open_sibling(original.database) as sibling:
        source = IsolatedSource(original, sibling)
        isolation.copy_macros(original.database, sibling, source.resolve_table)
        yield source


def get_catalog_database(source: Source) -> Database:
    """Return the connection on which the source's catalog is read, and results are published."""
    return source.original.database if isinstance(source, IsolatedSource) else source.database
