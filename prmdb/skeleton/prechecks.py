"""Cheap tests on integer keys, which prove that an integrity check would find no violation.

The arrays of a small table are tested in NumPy, which is faster than planning SQL. Any other table is scanned.
"""

from typing import Any, NamedTuple

import numpy as np

from prmdb.skeleton.rows import ColumnRef, Relation, make_symbol, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

# Keys that are stored in strictly ascending order are unique, which a scan shows without a hash table.
_IS_ASCENDING_SQL = """
    SELECT count(*) = count(k0) AND coalesce(bool_and(k0 > previous), true)
    FROM (SELECT k0, lag(k0) OVER () AS previous FROM $key_rows)
"""
# Between consecutive integers no foreign key can dangle, which the least and the greatest show without a join.
_IS_IN_RANGE_SQL = """
    SELECT CAST(t.high AS DOUBLE) < 1e15 AND CAST(t.low AS DOUBLE) > -1e15
        AND CAST(t.high AS DOUBLE) - t.low + 1 = t.key_count AND s.low >= t.low AND s.high <= t.high
    FROM (SELECT min(k0) AS low, max(k0) AS high, count(DISTINCT k0) AS key_count FROM $targets) AS t,
        (SELECT min(k0) AS low, max(k0) AS high FROM $sources) AS s
"""


class IntegerColumn(NamedTuple):
    relation: Relation
    name: str

    def build_query(self) -> SqlExpr:
        return select_from(self.relation, {"k0": make_symbol(ColumnRef((), self.name))})

    def load_values(self) -> Any | None:
        """Return the masked array of the column, or None if it stays in the database."""
        arrays = self.relation.load_arrays()
        return arrays.values.get(self.name) if arrays else None


class UniqueKeyPrecheck(NamedTuple):
    """Tests that `key` is unique and never NULL."""

    key: IntegerColumn

    def build_query(self) -> SqlExpr:
        return build.template(_IS_ASCENDING_SQL, key_rows=self.key.build_query())

    def test_values(self, *columns: Any) -> bool:
        (keys,) = columns
        return not np.ma.is_masked(keys) and bool(np.diff(np.sort(keys)).all())


class ForeignKeyPrecheck(NamedTuple):
    """Tests that each non-NULL value of `source` is a value of `target`."""

    source: IntegerColumn
    target: IntegerColumn

    def build_query(self) -> SqlExpr:
        return build.template(_IS_IN_RANGE_SQL, sources=self.source.build_query(), targets=self.target.build_query())

    def test_values(self, *columns: Any) -> bool:
        source_keys, target_keys = map(np.ma.compressed, columns)
        return bool(np.isin(source_keys, target_keys).all())


type Precheck = UniqueKeyPrecheck | ForeignKeyPrecheck


def is_precheck_satisfied(database: Database, precheck: Precheck) -> bool:
    """Return True if `precheck` proves its constraint. Its SQL needs ordered rows, which a cluster lacks."""
    if database.is_distributed:
        return False
    columns = [column.load_values() for column in precheck]
    if all(values is not None for values in columns):
        return precheck.test_values(*columns)
    return bool(database.fetch_rows(precheck.build_query())[0][0])
