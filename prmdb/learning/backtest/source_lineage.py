"""Lineage through a source's views, macros and generated columns, and through the model's classes."""

import re
from collections.abc import Mapping
from dataclasses import replace

from sqlglot import exp
from sqlglot.tokens import TokenType

from prmdb.errors import ModelError
from prmdb.learning.backtest.lineage import ColumnLineage, ColumnOrigin, RelationLineage, TableScan
from prmdb.learning.backtest.query_tracer import LineageCatalog, QueryTracer
from prmdb.model.queries import parse_query
from prmdb.model.spec import ModelSpec
from prmdb.model.tokens import TokenizedSql
from prmdb.skeleton.queries import check_query, find_table_references, get_qualified_name, substitute_tables
from prmdb.source.base import Source
from prmdb.source.tables import SourceTable
from prmdb.source.transactions import get_catalog_database
from prmdb_sql import build, definitions
from prmdb_sql.build import SqlExpr


def get_origin_table(name: str) -> str:
    """Return the name by which origins refer to a table: without its schema, which a definition may omit."""
    return name.rpartition(".")[2].lower()


class SourceLineage:
    """Traces the columns of a source's tables and of a model's classes to the source columns that they depend on."""

    def __init__(self, source: Source, model: ModelSpec) -> None:
        self._source, self._model = source, model
        # Other sources are copied into a private database, which has no user-defined objects.
        is_duckdb, database = source.catalog is not None, get_catalog_database(source)
        self._views = definitions.fetch_views(database) if is_duckdb else {}
        # The bodies of all the macros with each lower-case name.
        self._macros = dict[str, str]()
        for macro in definitions.fetch_macros(database) if is_duckdb else ():
            self._macros[macro.name.lower()] = f"{self._macros.get(macro.name.lower(), '')} {macro.body}"
        self._generated_columns = _fetch_generated_columns(source)
        self._external_views = _fetch_external_views(source)
        # The DuckDB views that can be run again on masked tables, each after the views that it reads.
        self._view_queries: dict[str, tuple[SourceTable, SqlExpr]] = {}

    def trace_class(self, name: str) -> RelationLineage:
        spec = self._model.classes[name.lower()]
        if spec.sql:
            relation = QueryTracer(LineageCatalog(self._trace_table_or_class, self._trace_macro)).trace_query(spec.sql)
        elif spec.table:
            relation = self.trace_table(spec.table)
        else:
            labels = dict.fromkeys(label.lower() for row in spec.rows or () for label in row)
            relation = RelationLineage(tuple((label, ColumnLineage()) for label in labels))
        # A class without a key numbers its rows in this column.
        expressions = {relation.aligned_scan: build.template("row_number() OVER ()")} if relation.aligned_scan else {}
        names = {name for name, _ in relation.columns}
        has_key = spec.key or "id" in names or (spec.table and self._has_primary_key(spec.table))
        label = next(label for label in ("row", "row_position", "_row") if label not in names)
        row_number = () if has_key else ((label, ColumnLineage(relation.row_origins, expressions=expressions)),)
        return replace(relation, columns=relation.columns + row_number)

    def _has_primary_key(self, name: str) -> bool:
        return bool((table := self._source.get_table(name)) and table.primary_key)

    def _trace_table_or_class(self, name: str) -> RelationLineage:
        is_class = name.lower() in self._model.classes and not self._source.get_table(name)
        return self.trace_class(name) if is_class else self.trace_table(name)

    def trace_table(self, name: str) -> RelationLineage:
        if (table := self._source.get_table(name)) is None:
            return self._trace_external_table(name)
        if definition := self._external_views.get(table.name.lower()):
            return self._trace_opaque_view(table, self._trace_external_view(definition))
        if (definition := self._views.get(get_qualified_name(table.stored_relation))) is None:
            return self.trace_base_table(table)
        if (query := _parse_view(definition)) is None:
            return self._trace_opaque_view(table, self._trace_text(definition))
        catalog = LineageCatalog(lambda name: self.trace_table(self._qualify_name(name, table)), self._trace_macro)
        relation = QueryTracer(catalog).trace_query(query)
        if not self._is_replayable(query, table):
            # A table function such as query_table('t') may read any table that its arguments name.
            calls = [build.render(item.this) for item in query.find_all(exp.Table) if isinstance(item.this, exp.Func)]
            origins = self._trace_text(f"SELECT * FROM {' '.join(calls)}").unlisted_origins
            relation = replace(relation.add_origins(origins), unlisted_origins=relation.unlisted_origins | origins)
            return self._trace_opaque_view(table, relation)
        self._view_queries.setdefault(table.name, (table, query))
        return relation.rename_columns(table.columns)

    def trace_base_table(self, table: SourceTable) -> RelationLineage:
        scan, columns = TableScan(table), dict[str, ColumnLineage]()
        key = get_qualified_name(table.stored_relation) if self._source.catalog else table.name.lower()
        generated, column_names = self._generated_columns.get(key, {}), {*map(str.lower, table.columns)}
        for name in table.columns:
            inputs = _find_column_inputs(name.lower(), generated) & column_names
            origins = frozenset(ColumnOrigin(get_origin_table(table.name), column) for column in inputs)
            direct = frozenset((scan, origin) for origin in origins)
            columns[name.lower()] = ColumnLineage(origins, direct, {scan: build.column(name)})
        return RelationLineage(tuple(columns.items()), aligned_scan=scan)

    def _trace_opaque_view(self, view: SourceTable, inner: RelationLineage) -> RelationLineage:
        """Treat `view` as a base table whose columns also have the origins in `inner`, behind a barrier."""
        relation, barrier = self.trace_base_table(view), get_origin_table(view.name)
        inner = inner if inner.has_unlisted_columns() else inner.rename_columns(view.columns)
        columns = tuple(
            (name, column.add_origins(_add_barrier(inner.get_column(name).origins, barrier, name)))
            for name, column in relation.columns
        )
        return replace(relation, columns=columns, row_origins=_add_barrier(inner.row_origins, barrier))

    def _trace_external_table(self, name: str) -> RelationLineage:
        """Trace a table of another database without copying it, and so without its column names."""
        if definition := self._external_views.get(name.lower().removeprefix("main.")):
            return self._trace_external_view(definition)
        table, generated = get_origin_table(name), self._generated_columns.get(name.lower().removeprefix("main."), {})
        columns = dict[str, ColumnLineage]()
        for column in generated:
            inputs = _find_column_inputs(column, generated)
            columns[column] = ColumnLineage(frozenset(ColumnOrigin(table, word) for word in inputs))
        return RelationLineage(tuple(columns.items()), unlisted_tables=frozenset([table]))

    def _trace_external_view(self, definition: str) -> RelationLineage:
        if (query := _parse_view(definition)) is None:
            origins = frozenset(ColumnOrigin(word, "*") for word in _find_words(definition))
            return RelationLineage(row_origins=origins, unlisted_origins=origins)
        return QueryTracer(LineageCatalog(self._trace_external_table, self._trace_macro)).trace_query(query)

    def _trace_macro(self, name: str) -> frozenset[ColumnOrigin] | None:
        if name not in self._macros:
            return None
        return _add_barrier(self._trace_text(self._macros[name]).unlisted_origins, f"{name}()")

    def _trace_text(self, text: str) -> RelationLineage:
        """Over-approximate the lineage of unparsed SQL by the tables and columns that its words name."""
        words, pending = set[str](), _find_words(text)
        while pending:
            words.add(word := pending.pop())
            pending |= _find_words(self._macros.get(word, "")) - words
        origins = set[ColumnOrigin]()
        for name in self._source.list_table_names() if "from" in words else ():
            table = self._source.get_table(name) if get_origin_table(name) in words else None
            if table and self._views.get(get_qualified_name(table.stored_relation)) != text:
                relation = self.trace_table(name)
                named = (column for label, column in relation.columns if not words.isdisjoint([label, "*", "columns"]))
                origins = origins.union(relation.row_origins, *(column.origins for column in named))
        return RelationLineage(row_origins=frozenset(origins), unlisted_origins=frozenset(origins))

    def _qualify_name(self, name: str, view: SourceTable) -> str:
        """DuckDB resolves a name in a view against the view's own schema and catalog first."""
        relation = view.stored_relation
        candidates = (f"{relation.catalog}.{relation.db}.{name}", f"{relation.catalog}.{name}")
        return next((candidate for candidate in candidates if self._source.get_table(candidate)), name)

    def _is_replayable(self, query: SqlExpr, view: SourceTable) -> bool:
        try:
            check_query(query, view.name, ModelError)
        except ModelError:
            return False
        return all(
            self._source.get_table(self._qualify_name(get_qualified_name(table), view))
            for table in find_table_references(query)
        )

    def recompute_views(self, masked_tables: Mapping[str, SourceTable]) -> dict[str, SourceTable]:
        """Return `masked_tables`, and every traced view that reads one of them, recomputed from the masked rows."""
        tables = dict(masked_tables)
        for view, query in self._view_queries.values():
            names = map(get_qualified_name, find_table_references(query))
            inputs = {
                name: table for name in names if (table := self._source.get_table(self._qualify_name(name, view)))
            }
            if any(table.name in tables for table in inputs.values()):
                relations = {name: tables.get(table.name, table).relation for name, table in inputs.items()}
                alias = exp.TableAlias(this=build.identifier("t"), columns=list(map(build.identifier, view.columns)))
                rows = exp.Subquery(this=substitute_tables(query, relations.__getitem__), alias=alias)
                select = exp.Select(expressions=[exp.Star()], from_=exp.From(this=rows))
                tables[view.name] = view._replace(relation=self._source.database.materialize_query(select))
        return tables


def _fetch_external_views(source: Source) -> dict[str, str]:
    if source.address:
        return definitions.fetch_postgres_views(source.address)
    return definitions.fetch_sqlite_views(source.path) if source.is_snapshot and source.path else {}


def _fetch_generated_columns(source: Source) -> dict[str, dict[str, str]]:
    if source.catalog:
        return definitions.fetch_generated_columns(get_catalog_database(source))
    if source.address:
        return definitions.fetch_postgres_generated_columns(source.address)
    return definitions.fetch_sqlite_generated_columns(source.path) if source.is_snapshot and source.path else {}


def _find_column_inputs(column: str, generation_expressions: Mapping[str, str]) -> set[str]:
    """Return `column` and, transitively, the words of the expressions that generate it."""
    inputs, pending = set[str](), {column}
    while pending:
        inputs.add(current := pending.pop())
        pending |= _find_words(generation_expressions.get(current, "")) - inputs
    return inputs


def _add_barrier(origins: frozenset[ColumnOrigin], barrier: str, column: str = "") -> frozenset[ColumnOrigin]:
    return frozenset(origin._replace(barrier=barrier, barrier_column=column) for origin in origins)


def _find_words(text: str) -> set[str]:
    """Return the lower-case words and quoted names in `text`, and `*` if it selects all columns."""
    text = text.lower()
    return {*re.findall(r"\w+", text), *re.findall(r'"([^"]+)"', text), *re.findall(r"(?:select |, |\.)(\*)", text)}


def _parse_view(definition: str) -> SqlExpr | None:
    """Return the query of a CREATE VIEW statement, or None if it cannot be parsed."""
    try:
        tokens = TokenizedSql(definition, "view", ModelError)
        index = next(
            index
            for index in tokens.get_top_level_indices(range(len(tokens)))
            if tokens.get_token_type(index) == TokenType.ALIAS
        )
        return parse_query(definition[tokens.get_token(index).end + 1 :], str)
    except ModelError:
        return None
