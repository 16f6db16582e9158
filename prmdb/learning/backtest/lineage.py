"""Column lineage: the source columns on which a relation's columns, and its set of rows, may depend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from prmdb.source.tables import SourceTable
from prmdb_sql.build import SqlExpr

SORT_PREDICATE = "ORDER BY"


class ColumnOrigin(NamedTuple):
    """A source column, by lower-case names.

    Attributes:
        predicate: The filter or join condition through which it is read; empty if it is read as a value.
        barrier: The view or macro through which it is read, if that cannot be run again on masked tables.
        barrier_column: That view's own column.
        sorted_pair: The keys of this column and another, if it is read only after sorting the two values.
    """

    table: str
    column: str
    predicate: str = ""
    barrier: str = ""
    barrier_column: str = ""
    sorted_pair: tuple[tuple[str, str], ...] = ()

    @property
    def key(self) -> tuple[str, str]:
        return self.table, self.column


@dataclass(eq=False, frozen=True)
class TableScan:
    """One occurrence of a table in a query."""

    table: SourceTable


@dataclass(frozen=True)
class ColumnLineage:
    """The inputs of one column.

    Attributes:
        direct: The origins that are read from the row's own source rows, and not through a window or subquery.
        expressions: For a scan, an expression over its table that gives this column's value on the source row.
        filters: The origins of the WHERE conditions that those source rows have passed.
    """

    origins: frozenset[ColumnOrigin] = frozenset()
    direct: frozenset[tuple[TableScan, ColumnOrigin]] = frozenset()
    expressions: Mapping[TableScan, SqlExpr] = field(default_factory=dict)
    filters: frozenset[ColumnOrigin] = frozenset()

    def add_origins(self, origins: Iterable[ColumnOrigin]) -> ColumnLineage:
        return replace(self, origins=self.origins.union(origins))


@dataclass(frozen=True)
class RelationLineage:
    """The inputs of a table or query.

    Attributes:
        row_origins: The origins that decide which rows exist, and their order.
        aligned_scan: The scan whose rows are exactly this relation's rows, in the same order.
        unlisted_tables: Tables that contribute columns whose names are not in `columns`.
        unlisted_origins: The origins of any other column that is not in `columns`.
    """

    columns: tuple[tuple[str, ColumnLineage], ...] = ()
    row_origins: frozenset[ColumnOrigin] = frozenset()
    aligned_scan: TableScan | None = None
    unlisted_tables: frozenset[str] = frozenset()
    unlisted_origins: frozenset[ColumnOrigin] = frozenset()

    def find_column(self, name: str) -> ColumnLineage | None:
        if column := next((column for label, column in self.columns if label == name), None):
            return column
        origins = self.unlisted_origins | {ColumnOrigin(table, name) for table in self.unlisted_tables}
        return ColumnLineage(origins) if origins else None

    def get_column(self, name: str) -> ColumnLineage:
        return self.find_column(name.lower()) or ColumnLineage(self.collect_origins())

    def collect_origins(self) -> frozenset[ColumnOrigin]:
        unlisted = {ColumnOrigin(table, "*") for table in self.unlisted_tables}
        return self.unlisted_origins.union(unlisted, *(column.origins for _, column in self.columns))

    def add_origins(self, origins: frozenset[ColumnOrigin]) -> RelationLineage:
        return replace(self, columns=tuple((name, column.add_origins(origins)) for name, column in self.columns))

    def has_unlisted_columns(self) -> bool:
        return bool(self.unlisted_tables or self.unlisted_origins)

    def rename_columns(self, names: Iterable[str]) -> RelationLineage:
        """Rename the first columns by position."""
        labels = [name.lower() for name in names]
        if labels and self.has_unlisted_columns():
            return merge_columns([self])
        renamed = tuple((label, column) for label, (_, column) in zip(labels, self.columns, strict=False))
        return replace(self, columns=renamed + self.columns[len(renamed) :])


def merge_columns(relations: list[RelationLineage]) -> RelationLineage:
    """Return a relation in which every column, and the set of rows, depends on all inputs of `relations`."""
    origins = frozenset[ColumnOrigin]().union(
        *(relation.collect_origins() | relation.row_origins for relation in relations)
    )
    return RelationLineage(row_origins=origins, unlisted_origins=origins)
