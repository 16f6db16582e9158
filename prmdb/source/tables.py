"""Descriptions of a source's tables, columns and declared keys, common to all source types."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from sqlglot import exp


class ForeignKey(NamedTuple):
    """A declared foreign key. `columns` and `target_columns` correspond by position; `target` is a table's `name`."""

    columns: tuple[str, ...]
    target: str
    target_columns: tuple[str, ...]


class SourceTable(NamedTuple):
    """A table or view of a source. The keys spell column names as `columns` does.

    Attributes:
        relation: The SQL reference by which the table is queried.
        columns: The DuckDB type of each column.
        is_primary_key_valid: Whether the primary key is known to hold. If not, it must be checked before use.
        are_foreign_keys_valid: The same, for the foreign keys.
        schema: The schema of a copied table whose `name` is schema-qualified.
        checksum: For a table that DuckDB cannot read, a function that returns its row count and its hash.
        origin: The stored table of which `relation` is a copy.
        blank_columns: The columns of a text file that have no values, and so are VARCHAR only by default.
        is_view: Whether it is a view in a DuckDB database. Each read of one may give other rows, or another order.
        estimated_row_count: The size that is known without a scan, or 0. It may count deleted rows.
    """

    name: str
    relation: exp.Table
    columns: Mapping[str, str]
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    not_null: frozenset[str] = frozenset()
    is_primary_key_valid: bool = True
    are_foreign_keys_valid: bool = True
    schema: str | None = None
    checksum: Callable[[], tuple[int, int | None]] | None = None
    origin: exp.Table | None = None
    blank_columns: frozenset[str] = frozenset()
    is_view: bool = False
    estimated_row_count: int = 0

    @property
    def stored_relation(self) -> exp.Table:
        """The name of the table in its own database, whether or not `relation` is a copy."""
        return self.origin or self.relation
