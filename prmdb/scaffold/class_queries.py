"""The query of a generated class whose table lacks a key or the exact columns of a reference.

A `via` must hold keys of its target or NULL. So the query adds the columns that an implied foreign key borrows, and
looks up the target's key for a foreign key that has dangling values or leads to other columns.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb.scaffold.foreign_keys import ForeignKeyCandidate
from prmdb.scaffold.key_discovery import DiscoveredKeys
from prmdb.scaffold.profiles import ColumnProfile, TableProfile
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.views import deduplicate_names


class ClassRows(NamedTuple):
    """The rows of a class, and the columns of its key and its foreign keys among them.

    `query` is the SQL of the class, or None if it reads its table directly. `profile` describes its result.
    """

    profile: TableProfile
    key: tuple[str, ...]
    foreign_keys: Sequence[ForeignKeyCandidate]
    query: str | None = None
    is_key_generated: bool = False


def derive_class_rows(
    database: Database, profiles: Mapping[str, TableProfile], discovered: DiscoveredKeys
) -> dict[str, ClassRows]:
    """Return the rows of each table's class, by table name. The result of a query is stored in a temporary table."""
    query_tables = _find_query_tables(profiles, discovered)
    return {
        table_name: _QueryBuilder(profile, profiles, discovered.keys).derive_rows(
            database, discovered.foreign_keys[table_name]
        )
        if table_name in query_tables
        else ClassRows(profile, discovered.keys[table_name], discovered.foreign_keys[table_name])
        for table_name, profile in profiles.items()
    }


def _find_query_tables(profiles: Mapping[str, TableProfile], discovered: DiscoveredKeys) -> set[str]:
    """Return the names of the tables whose class needs a query."""
    keys, query_tables = discovered.keys, set()
    for table_name, profile in profiles.items():
        has_default_key = profile.table.primary_key or "id" in map(str.lower, profile.columns)
        if (has_default_key and not keys[table_name]) or any(
            foreign_key.dangling_count
            if foreign_key.is_declared
            else not foreign_key.rejection_reason and (foreign_key.bridge or _needs_lookup(foreign_key, keys))
            for foreign_key in discovered.foreign_keys[table_name]
        ):
            query_tables.add(table_name)
    # A declared foreign key can lead to other columns than the key only between two classes that have a `table`.
    while dependent_tables := {
        table_name
        for table_name in profiles.keys() - query_tables
        for foreign_key in discovered.foreign_keys[table_name]
        if foreign_key.is_declared and foreign_key.target in query_tables and _needs_lookup(foreign_key, keys)
    }:
        query_tables |= dependent_tables
    return query_tables


def _needs_lookup(foreign_key: ForeignKeyCandidate, keys: Mapping[str, tuple[str, ...]]) -> bool:
    return foreign_key.dangling_count > 0 or foreign_key.target_keys != keys[foreign_key.target]


class _QueryBuilder:
    """Collects the joins and the added columns of one class's query."""

    def __init__(
        self, profile: TableProfile, profiles: Mapping[str, TableProfile], keys: Mapping[str, tuple[str, ...]]
    ) -> None:
        self.profile = profile
        self.profiles = profiles
        self.keys = keys
        self.columns = dict(profile.columns)
        self.added_columns: dict[str, SqlExpr] = {}
        self.joins: dict[ForeignKeyCandidate, tuple[str, SqlExpr]] = {}
        self.row_number_name = None if keys[profile.name] else deduplicate_names([*profile.columns, "row"])[-1]
        if self.row_number_name:
            row_count = profile.row_count
            self.columns[self.row_number_name] = ColumnProfile(self.row_number_name, "BIGINT", row_count, row_count)

    def derive_rows(self, database: Database, foreign_keys: Sequence[ForeignKeyCandidate]) -> ClassRows:
        resolved_keys = [
            foreign_key if foreign_key.rejection_reason else self._resolve_foreign_key(foreign_key)
            for foreign_key in foreign_keys
            if self.keys[foreign_key.target]
        ]
        key = (self.row_number_name,) if self.row_number_name else self.keys[self.profile.name]
        rows = self._build_query(lambda profile: profile.table.relation)
        # A fixed order makes samples of the rows repeatable.
        order = [build.column(name, "t") for name in key]
        relation, _ = database.create_temp_table(build.select({}, rows, star=True, order_by=order))
        types = {name: column.sql_type for name, column in self.columns.items()}
        table = self.profile.table._replace(relation=relation, columns=types)
        return ClassRows(
            TableProfile(table, self.profile.row_count, self.columns),
            key,
            resolved_keys,
            build.render(self._build_query(lambda profile: build.table(profile.name))),
            is_key_generated=bool(self.row_number_name),
        )

    def _resolve_foreign_key(self, foreign_key: ForeignKeyCandidate) -> ForeignKeyCandidate:
        """Return `foreign_key` as an ordinary one over columns of the query, which are added if need be."""
        stored_keys = tuple(name for name in foreign_key.source_keys if name not in foreign_key.borrowed_keys)
        target_keys, matched_count = (
            self.keys[foreign_key.target],
            foreign_key.non_null_count - foreign_key.dangling_count,
        )
        if _needs_lookup(foreign_key, self.keys):
            prefix = foreign_key.target.split(".")[-1] if foreign_key.source_keys[1:] else stored_keys[0]
            source_keys = tuple(
                self._add_column(f"{prefix}_{name if target_keys[1:] else 'key'}", foreign_key, name, matched_count)
                for name in target_keys
            )
        elif foreign_key.bridge:
            source_keys = tuple(
                name if name in stored_keys else self._add_column(name, foreign_key.bridge, name, matched_count)
                for name in foreign_key.source_keys
            )
        else:
            return foreign_key
        return foreign_key._replace(
            source_keys=source_keys,
            target_keys=target_keys,
            borrowed_keys=(),
            stored_keys=stored_keys,
            non_null_count=matched_count,
        )

    def _add_column(self, name: str, foreign_key: ForeignKeyCandidate, target_column: str, non_null_count: int) -> str:
        """Select `target_column` of the target of `foreign_key`, and return its unique name, which is like `name`."""
        name = deduplicate_names([*self.columns, name])[-1]
        column = self.profiles[foreign_key.target].columns[target_column]
        self.added_columns[name] = build.column(target_column, self._add_join(foreign_key))
        self.columns[name] = ColumnProfile(name, column.sql_type, non_null_count, column.distinct_count)
        return name

    def _add_join(self, foreign_key: ForeignKeyCandidate) -> str:
        """Join the target of `foreign_key`, once, and return its alias."""
        if foreign_key not in self.joins:
            bridge_key = foreign_key.bridge
            bridge = (self.profiles[bridge_key.target], self._add_join(bridge_key)) if bridge_key else None
            alias, target = f"r{len(self.joins) + 1}", self.profiles[foreign_key.target]
            self.joins[foreign_key] = alias, foreign_key.build_join_condition(self.profile, target, alias, bridge)
        return self.joins[foreign_key][0]

    def _build_query(self, get_relation: Callable[[TableProfile], exp.Table]) -> SqlExpr:
        rows: SqlExpr = get_relation(self.profile)
        if self.row_number_name:
            # Rows are numbered before the joins, which may reorder them.
            rows = build.select({self.row_number_name: build.template("row_number() OVER ()")}, rows, star=True)
            if not self.joins:
                return rows
        joins = [
            build.join(get_relation(self.profiles[foreign_key.target]), alias, condition, "LEFT")
            for foreign_key, (alias, condition) in self.joins.items()
        ]
        return build.select(self.added_columns, rows, star=True, joins=joins)
