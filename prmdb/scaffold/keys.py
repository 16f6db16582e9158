"""Primary key detection."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from prmdb.scaffold.key_names import ROW_LABEL_NAMES, TableNames
from prmdb.scaffold.name_heuristics import make_word_set
from prmdb.scaffold.profiles import ColumnProfile, TableProfile
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.external_tables import is_unique_key

_MAX_KEY_PART_CANDIDATES = 7
_MAX_KEY_PARTS = 5
_MAX_DUPLICATE_GROUPS = 1_000
# A combination of columns that would have fewer duplicate pairs than this if they were independent is unique by chance.
_MIN_EXPECTED_DUPLICATES = 5
_LEADING_COLUMN_COUNT = 4
_MIN_COUNTER_ROWS = 20
_SEQUENCE_WORDS = make_word_set(
    "year season quarter month week day date hour time timestamp period term semester round stage wave visit session "
    "attempt trial step seq sequence line linenumber index version revision"
)
_IS_CONSTANT_SQL = "min(hash($x)) = max(hash($x))"


def infer_keys(
    database: Database, profiles: Mapping[str, TableProfile], names: Mapping[str, TableNames]
) -> dict[str, tuple[str, ...]]:
    """Return the key columns of each of `profiles`: its declared key if the rows satisfy it, or else the most plausible
    unique column or combination of columns. A table with no key has an empty tuple.
    """
    return {table_name: _KeyDetector(database, profile, names).find_key() for table_name, profile in profiles.items()}


class _KeyDetector:
    """Finds the key of one table. `all_names` has the names of every table, whose columns may mention this one's."""

    def __init__(self, database: Database, profile: TableProfile, all_names: Mapping[str, TableNames]) -> None:
        self.database = database
        self.profile = profile
        self.names = all_names[profile.name]
        foreign_names = [
            name
            for other in all_names.values()
            if other is not self.names and not other.is_partition_of(self.names)
            for name in other.columns.values()
        ]
        self.shared_names = {name.text for name in foreign_names if not name.is_generic}
        self.is_mentioned = any(name.is_key_like and self.names.is_entity_name(name) for name in foreign_names)
        self.columns = [
            column
            for column in profile.columns.values()
            if (column.has_key_type or column.is_date) and column.non_null_count == profile.row_count
        ]

    def find_key(self) -> tuple[str, ...]:
        table = self.profile.table
        if table.primary_key and (
            table.is_primary_key_valid or is_unique_key(self.database, table.relation, table.primary_key)
        ):
            return table.primary_key
        scores = {
            column.name: self._score_key_column(column)
            for column in self.columns
            if 2 * column.distinct_count >= self.profile.row_count
        }
        ranked_names = sorted(filter(scores.get, scores), key=scores.__getitem__, reverse=True)
        return (
            self._find_unique_column([name for name in ranked_names if scores[name] > 1])
            or self._find_composite_key()
            or self._find_unique_column([name for name in ranked_names if scores[name] == 1])
        )

    def _find_unique_column(self, column_names: Sequence[str]) -> tuple[str, ...]:
        return next(((name,) for name in column_names if not self._fetch_agree_sets([name], [name])), ())

    def _score_key_column(self, column: ColumnProfile) -> int:
        """Score from 0 to 6 how much `column` looks like the key. A measurement that is unique by chance scores 0."""
        name, is_first = self.names.columns[column.name], column.name == next(iter(self.profile.columns))
        is_shared = name.text in self.shared_names
        if column.is_date:
            return int(is_first and (is_shared or self.is_mentioned))
        if self.names.is_entity_name(name) and name.text not in self.names.entities:
            return 5 if name.is_number_like else 6
        if name.text == "id":
            return 6
        if self.names.is_entity_name(name) and (column.is_text or is_first):
            return 4
        if name.is_key_like and (is_first or not name.stem_words):
            return 3
        if name.text in ROW_LABEL_NAMES or (is_first and not column.is_number):
            return 2
        if is_first and (is_shared or self.is_mentioned):
            return 1 if name.is_measurement and name.text not in _SEQUENCE_WORDS else 2
        if is_first and self._is_counter(column):
            return 1
        return int(name.text == "name" or (is_shared and (column.is_text or name.is_key_like)))

    def _is_counter(self, column: ColumnProfile) -> bool:
        """Return whether `column`, if it is unique, numbers the rows from 0 or 1 and is not named like a quantity."""
        row_count = self.profile.row_count
        return (
            row_count >= _MIN_COUNTER_ROWS
            and (column.minimum, column.maximum) in ((0, row_count - 1), (1, row_count))
            and not (self.names.columns[column.name].is_measurement or self._is_sequence(column))
        )

    def _find_composite_key(self) -> tuple[str, ...]:
        """Return the first plausible combination of columns that is unique.

        Each combination that has duplicates also refutes all others on which those rows agree, so few are queried.
        """
        columns = self._select_key_parts()
        column_names = [column.name for column in columns]
        candidates = list(self._iter_composite_candidates(columns))
        if not candidates or self._fetch_agree_sets(column_names, column_names):
            return ()
        agree_sets: set[frozenset[str]] = set()
        for candidate in candidates:
            if not any(agree_set.issuperset(candidate) for agree_set in agree_sets):
                if not (new_sets := self._fetch_agree_sets(candidate, column_names)):
                    return candidate
                agree_sets |= new_sets
        return ()

    def _select_key_parts(self) -> list[ColumnProfile]:
        """Return the columns that are most likely to be parts of a key, in the table's order."""
        leading_names = list(self.profile.columns)[:_LEADING_COLUMN_COUNT]
        columns = [
            column
            for column in self.columns
            if column.distinct_count > 1
            and (self._is_identifier(column) or self._is_sequence(column) or column.name in leading_names)
        ]
        ranked = sorted(
            columns,
            key=lambda column: (
                column.name not in leading_names,
                not self.names.columns[column.name].is_key_like,
                not column.is_date,
            ),
        )
        return [column for column in columns if column in ranked[:_MAX_KEY_PART_CANDIDATES]]

    def _iter_composite_candidates(self, columns: Sequence[ColumnProfile]) -> Iterator[tuple[str, ...]]:
        """Yield the plausible keys among `columns`: those of key-like names alone first, and then by size."""
        row_count = self.profile.row_count
        subsets = [subset for size in range(2, _MAX_KEY_PARTS + 1) for subset in combinations(columns, size)]
        subsets.sort(key=lambda subset: not self._are_key_like(subset))
        for subset in subsets:
            # `distinct_count` is approximate, hence the factor.
            if math.prod(1.5 * column.distinct_count for column in subset) < row_count:
                continue
            expected_duplicates = row_count**2 / 2 / math.prod(column.distinct_count for column in subset)
            others = [column for column in subset if not self._is_identifier(column) and not self._is_sequence(column)]
            if expected_duplicates >= _MIN_EXPECTED_DUPLICATES:
                is_plausible = not others[1:] and not any(
                    self.names.columns[other.name].is_measurement for other in others
                )
            else:
                is_leading = subset[-1].name in list(self.profile.columns)[: len(subset)]
                is_plausible = not others and (is_leading or self._are_key_like(subset))
            if is_plausible and any(map(self._is_identifier, subset)):
                yield tuple(column.name for column in subset)

    def _are_key_like(self, columns: Sequence[ColumnProfile]) -> bool:
        return all(self.names.columns[column.name].is_key_like for column in columns)

    def _is_identifier(self, column: ColumnProfile) -> bool:
        name = self.names.columns[column.name]
        is_shared = name.text in self.shared_names and not name.is_measurement and not column.is_date
        return name.is_key_like or is_shared

    def _is_sequence(self, column: ColumnProfile) -> bool:
        return column.is_date or "".join(self.names.columns[column.name].stem_words[-1:]) in _SEQUENCE_WORDS

    def _fetch_agree_sets(self, key: Sequence[str], column_names: Sequence[str]) -> set[frozenset[str]]:
        """For some groups of rows with equal `key`, return those of `column_names` that are constant in the group.

        The result is empty if `key` is unique.
        """
        is_constant = {
            str(index): build.template(_IS_CONSTANT_SQL, x=build.column(name, "t"))
            for index, name in enumerate(column_names)
        }
        query = build.select(
            is_constant,
            self.profile.table.relation,
            group_by=[build.column(name, "t") for name in key],
            having=build.template("count(*) > 1"),
            limit=_MAX_DUPLICATE_GROUPS,
        )
        return {
            frozenset(name for name, flag in zip(column_names, row, strict=True) if flag)
            for row in set(self.database.fetch_rows(query))
        }
