"""Inference of foreign keys to composite keys: direct ones, and those implied through another table."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product

from prmdb.scaffold.foreign_keys import ForeignKeyCandidate, KeyedTables
from prmdb.scaffold.inclusion import can_be_foreign_key
from prmdb.scaffold.key_names import is_qualified_name, is_same_name
from prmdb.scaffold.profiles import TableProfile

# Two tables of the same pairs, such as ratings and tags, often overlap widely although neither refers to the other.
_MAX_DANGLING_FRACTION = 0.02
_MAX_COLUMN_ASSIGNMENTS = 4
_MAX_VALIDATIONS = 3


class CompositeForeignKeyDetector:
    """Finds foreign keys to composite keys. `simple_keys` has each table's valid single-column foreign keys."""

    def __init__(self, tables: KeyedTables, simple_keys: Mapping[str, Sequence[ForeignKeyCandidate]]) -> None:
        self.tables = tables
        self.targets = [name for name, key in tables.keys.items() if len(key) > 1 and tables.profiles[name].row_count]
        self.targets.sort(key=tables.get_precedence, reverse=True)
        # The table whose keys a column holds, by table name and column name.
        self.domains = {(name, key[0]): name for name, key in tables.keys.items() if len(key) == 1} | {
            (name, foreign_key.source_keys[0]): foreign_key.target
            for name, foreign_keys in simple_keys.items()
            for foreign_key in foreign_keys
        }

    def find_direct_keys(
        self, profile: TableProfile, known_keys: Sequence[ForeignKeyCandidate]
    ) -> list[ForeignKeyCandidate]:
        """Return the valid foreign keys of `profile` over other columns than those of each of `known_keys`."""
        candidates = (
            ForeignKeyCandidate(source_keys, target, self.tables.keys[target])
            for target in self._list_targets(profile)
            for source_keys in _iter_assignments(
                [self._match_columns(profile, target, part) for part in self.tables.keys[target]]
            )
            if set(source_keys) != set(self.tables.keys[profile.name])
            or self.tables.get_precedence(target) > self.tables.get_precedence(profile.name)
        )
        return self._select_valid_keys(profile, candidates, known_keys)

    def find_implied_keys(
        self, profile: TableProfile, direct_keys: Mapping[str, Sequence[ForeignKeyCandidate]]
    ) -> list[ForeignKeyCandidate]:
        """Return the valid foreign keys whose columns are partly in `profile` and partly in a table that it refers to.

        Args:
            direct_keys: The valid foreign keys of every table. What they reach from `profile` needs no implied key.
        """
        reachable = [profile.name]
        for name in reachable:
            reachable += {foreign_key.target for foreign_key in direct_keys[name]}.difference(reachable)
        candidates = (
            candidate
            for target in self._list_targets(profile)
            if target not in reachable and not any(key.target == profile.name for key in direct_keys[target])
            for bridge in direct_keys[profile.name]
            if bridge.target != profile.name
            for candidate in self._iter_implied_candidates(profile, bridge, target)
        )
        return self._select_valid_keys(profile, candidates, ())

    def _list_targets(self, profile: TableProfile) -> list[str]:
        names = self.tables.names
        return [
            target
            for target in self.targets
            if target == profile.name or not names[profile.name].is_partition_of(names[target])
        ]

    def _iter_implied_candidates(
        self, profile: TableProfile, bridge: ForeignKeyCandidate, target: str
    ) -> Iterator[ForeignKeyCandidate]:
        key, bridge_profile = self.tables.keys[target], self.tables.profiles[bridge.target]
        own_choices = [self._match_columns(profile, target, part) for part in key]
        if all(own_choices) or not any(own_choices):
            return
        choices = [
            names or self._match_columns(bridge_profile, target, part)
            for part, names in zip(key, own_choices, strict=True)
        ]
        for source_keys in _iter_assignments(choices):
            borrowed_keys = tuple(name for name, names in zip(source_keys, own_choices, strict=True) if not names)
            # Otherwise the bridge alone determines the target row, and so the foreign key would be its own.
            if not {*bridge.source_keys, *borrowed_keys}.issuperset(source_keys):
                yield ForeignKeyCandidate(source_keys, target, key, bridge=bridge, borrowed_keys=borrowed_keys)

    def _match_columns(self, profile: TableProfile, target: str, part: str) -> list[str]:
        """Return the columns of `profile` that best correspond to the column `part` of the key of `target`."""
        target_names, domain = self.tables.names[target], self.domains.get((target, part))
        part_name, own_key = target_names.columns[part], self.tables.keys[profile.name]
        names = {
            column_name: name
            for column_name, name in self.tables.names[profile.name].columns.items()
            if can_be_foreign_key(profile.columns[column_name])
        }
        prefixed_texts = {entity + part_name.text for entity in target_names.entities}
        return (
            [column_name for column_name, name in names.items() if name.text in prefixed_texts]
            or [
                column_name
                for column_name, name in names.items()
                if is_same_name(name, part_name) and not (name.is_generic and (column_name,) == own_key)
            ]
            or [
                column_name
                for column_name in names
                if domain and self.domains.get((profile.name, column_name)) == domain
            ]
            or [
                column_name
                for column_name, name in names.items()
                if part_name.is_key_like and not name.is_measurement and is_qualified_name(name, part_name)
            ]
        )

    def _select_valid_keys(
        self,
        profile: TableProfile,
        candidates: Iterable[ForeignKeyCandidate],
        known_keys: Sequence[ForeignKeyCandidate],
    ) -> list[ForeignKeyCandidate]:
        """Return the first valid one of `candidates` for each set of columns that none of `known_keys` has."""
        used_columns = {frozenset(foreign_key.source_keys) for foreign_key in known_keys}
        validation_counts: Counter[frozenset[str]] = Counter()
        foreign_keys = []
        for candidate in candidates:
            columns = frozenset(candidate.source_keys)
            if columns not in used_columns and validation_counts[columns] < _MAX_VALIDATIONS:
                validation_counts[columns] += 1
                foreign_key = self.tables.validate_foreign_key(profile, candidate, _MAX_DANGLING_FRACTION)
                if foreign_key.distinct_count and not foreign_key.rejection_reason:
                    used_columns.add(columns)
                    foreign_keys.append(foreign_key)
        return foreign_keys


def _iter_assignments(choices: Sequence[Sequence[str]]) -> Iterator[tuple[str, ...]]:
    """Yield the first few ways to take a different column from each of `choices`."""
    return islice((names for names in product(*choices) if len(set(names)) == len(names)), _MAX_COLUMN_ASSIGNMENTS)
