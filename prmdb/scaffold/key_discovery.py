"""Finds the keys and the foreign keys of a set of tables, declared or not."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prmdb.scaffold.composite_foreign_keys import CompositeForeignKeyDetector
from prmdb.scaffold.foreign_keys import ForeignKeyCandidate, KeyedTables
from prmdb.scaffold.inclusion import can_be_foreign_key
from prmdb.scaffold.key_names import TableNames
from prmdb.scaffold.keys import infer_keys
from prmdb.scaffold.profiles import TableProfile
from prmdb.scaffold.simple_foreign_keys import MAX_DANGLING_FRACTION, SimpleForeignKeyDetector
from prmdb_sql.database import Database


class DiscoveredKeys(NamedTuple):
    """The key columns of each table, and its validated foreign keys, rejected ones included; both by table name."""

    keys: Mapping[str, tuple[str, ...]]
    foreign_keys: Mapping[str, list[ForeignKeyCandidate]]


def discover_keys(database: Database, profiles: Mapping[str, TableProfile]) -> DiscoveredKeys:
    """Return the keys of `profiles`. A table's foreign keys are in column order, and its implied ones are last."""
    names = {table_name: TableNames(profile) for table_name, profile in profiles.items()}
    tables = KeyedTables(database, profiles, names, infer_keys(database, profiles, names))
    foreign_keys = {table_name: list(_iter_declared_keys(tables, profile)) for table_name, profile in profiles.items()}
    _add_simple_keys(tables, foreign_keys)
    simple_keys = {
        table_name: [foreign_key for foreign_key in valid_keys if len(foreign_key.source_keys) == 1]
        for table_name, valid_keys in _filter_valid_keys(foreign_keys).items()
    }
    detector = CompositeForeignKeyDetector(tables, simple_keys)
    for table_name, profile in profiles.items():
        foreign_keys[table_name] += detector.find_direct_keys(profile, foreign_keys[table_name])
        foreign_keys[table_name].sort(key=lambda foreign_key: list(profile.columns).index(foreign_key.source_keys[0]))
    direct_keys = _filter_valid_keys(foreign_keys)
    for table_name, profile in profiles.items():
        foreign_keys[table_name] += detector.find_implied_keys(profile, direct_keys)
    return DiscoveredKeys(tables.keys, foreign_keys)


def _iter_declared_keys(tables: KeyedTables, profile: TableProfile) -> Iterator[ForeignKeyCandidate]:
    for key in profile.table.foreign_keys:
        if key.target in tables.profiles:
            names_by_lowercase = {name.lower(): name for name in tables.profiles[key.target].columns}
            source_by_target = {
                names_by_lowercase.get(target_key.lower(), target_key): source_key
                for target_key, source_key in zip(key.target_columns, key.columns, strict=True)
            }
            target_key_columns = tables.keys[key.target]
            target_keys = (
                target_key_columns if set(source_by_target) == set(target_key_columns) else tuple(source_by_target)
            )
            source_keys = tuple(source_by_target[name] for name in target_keys)
            candidate = ForeignKeyCandidate(source_keys, key.target, target_keys, is_declared=True)
            yield tables.validate_foreign_key(profile, candidate, MAX_DANGLING_FRACTION)


def _add_simple_keys(tables: KeyedTables, foreign_keys: Mapping[str, list[ForeignKeyCandidate]]) -> None:
    """Append to `foreign_keys` those of single columns that are in no declared foreign key."""
    detector = SimpleForeignKeyDetector(tables)
    columns = [
        (profile, column)
        for profile in tables.profiles.values()
        for column in profile.columns.values()
        if can_be_foreign_key(column) and not any(column.name in key.columns for key in profile.table.foreign_keys)
    ]
    extended_tables = {
        table_name: foreign_key.target
        for table_name, valid_keys in _filter_valid_keys(foreign_keys).items()
        for foreign_key in valid_keys
        if foreign_key.source_keys == tables.keys[table_name]
    }
    # Keys come first, since of two tables with the same keys, other columns refer to the one that is extended.
    columns.sort(key=lambda pair: (pair[1].name,) != tables.keys[pair[0].name])
    for profile, column in columns:
        if foreign_key := detector.infer_foreign_key(profile, column, extended_tables):
            is_key = foreign_key.source_keys == tables.keys[profile.name]
            if is_key and not foreign_key.rejection_reason:
                extended_tables[profile.name] = foreign_key.target
            foreign_keys[profile.name].append(foreign_key)


def _filter_valid_keys(foreign_keys: Mapping[str, list[ForeignKeyCandidate]]) -> dict[str, list[ForeignKeyCandidate]]:
    return {
        table_name: [foreign_key for foreign_key in candidates if not foreign_key.rejection_reason]
        for table_name, candidates in foreign_keys.items()
    }
