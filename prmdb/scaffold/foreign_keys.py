"""A candidate foreign key, and its validation against all rows."""

from collections.abc import Mapping
from typing import NamedTuple

from prmdb.scaffold.key_names import TableNames
from prmdb.scaffold.profiles import TableProfile
from prmdb.skeleton.classes import cast_for_comparison
from prmdb.source.csv.formats import MISSING_VALUE_MARKERS
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

# Values that stand for "no row" in a foreign key, unless they are keys of its target.
SENTINEL_TEXTS = frozenset({*MISSING_VALUE_MARKERS, "", "0", "-1", "0.0", "-1.0"})
_VALIDATION_SQL = """
    SELECT sum(n), sum(n) FILTER (is_lost), sum(n) FILTER (is_lost AND is_sentinel),
        coalesce(min(text) FILTER (is_lost AND NOT is_sentinel), min(text) FILTER (is_lost)),
        count(*) FILTER (NOT is_lost), max(n) FILTER (NOT is_lost)
    FROM $groups
"""


class ForeignKeyCandidate(NamedTuple):
    """A possible foreign key from `source_keys` to the `target_keys` of the table `target`.

    Attributes:
        bridge: For an implied foreign key, the foreign key to the table that has the `borrowed_keys`.
        borrowed_keys: Those of `source_keys` that are columns of the target of `bridge`.
        stored_keys: If the class's query computes `source_keys`, the columns of the table that it reads for that.
        non_null_count: The number of rows that have a value in all of `source_keys`.
        dangling_count: The number of rows whose stored value matches no target row.
        sentinel_count: The number of those whose value is one of `SENTINEL_TEXTS`.
        distinct_count: The number of target rows that are referred to.
        is_one_to_one: Whether no two rows refer to the same target row.
        rejection_reason: Why the candidate cannot become a reference, or None if it can.
    """

    source_keys: tuple[str, ...]
    target: str
    target_keys: tuple[str, ...]
    is_declared: bool = False
    bridge: ForeignKeyCandidate | None = None
    borrowed_keys: tuple[str, ...] = ()
    stored_keys: tuple[str, ...] = ()
    non_null_count: int = 0
    dangling_count: int = 0
    sentinel_count: int = 0
    dangling_example: str = ""
    distinct_count: int = 0
    is_one_to_one: bool = False
    rejection_reason: str | None = None

    def build_join_condition(
        self, source: TableProfile, target: TableProfile, alias: str, bridge: tuple[TableProfile, str] | None = None
    ) -> SqlExpr:
        """Return the condition that joins `source`, aliased as `t`, to `target`, aliased as `alias`.

        Args:
            bridge: The profile and the alias of the table that has the `borrowed_keys`, if there are any.
        """
        conditions = []
        for source_key, target_key in zip(self.source_keys, self.target_keys, strict=True):
            owner, owner_alias = bridge if bridge and source_key in self.borrowed_keys else (source, "t")
            types = owner.table.columns[source_key], target.table.columns[target_key]
            source_column, target_column = build.column(source_key, owner_alias), build.column(target_key, alias)
            conditions.append(
                build.equal(
                    cast_for_comparison(source_column, *types), cast_for_comparison(target_column, *types[::-1])
                )
            )
        return build.all_of(conditions)


class KeyedTables(NamedTuple):
    """The tables among which foreign keys are sought. Each mapping is by table name."""

    database: Database
    profiles: Mapping[str, TableProfile]
    names: Mapping[str, TableNames]
    keys: Mapping[str, tuple[str, ...]]

    def get_precedence(self, table_name: str) -> tuple[int, ...]:
        """Order tables that have the same keys. A one-to-one reference leads to the table with the greater value."""
        profile, names = self.profiles[table_name], self.names[table_name]
        key_names = [names.columns[name] for name in self.keys[table_name]]
        ownership = 0
        if len(key_names) == 1:
            is_exact = key_names[0].is_generic or key_names[0].stem in names.exact_entities
            ownership = 2 if is_exact else int(names.is_entity_name(key_names[0]))
        return ownership, profile.row_count, len(profile.columns), -list(self.profiles).index(table_name)

    def validate_foreign_key(
        self, profile: TableProfile, foreign_key: ForeignKeyCandidate, max_dangling_fraction: float
    ) -> ForeignKeyCandidate:
        """Return `foreign_key` of `profile` with its row counts.

        It is rejected if, sentinels apart, over `max_dangling_fraction` of its values match no target row.
        """
        query = build.template(_VALIDATION_SQL, groups=self._build_value_groups(profile, foreign_key))
        *counts, example, distinct_count, max_group_size = self.database.fetch_rows(query)[0]
        non_null_count, dangling_count, sentinel_count = (int(count or 0) for count in counts)
        is_valid = not dangling_count or (
            distinct_count > 0
            and dangling_count - sentinel_count <= max_dangling_fraction * (non_null_count - sentinel_count)
        )
        problem = (
            f"{dangling_count:,} of its {non_null_count:,} values are not keys of {foreign_key.target}, "
            f"such as {example}"
        )
        return foreign_key._replace(
            non_null_count=non_null_count,
            dangling_count=dangling_count,
            sentinel_count=sentinel_count,
            dangling_example=example or "",
            distinct_count=distinct_count,
            is_one_to_one=max_group_size == 1,
            rejection_reason=None if is_valid else problem,
        )

    def _build_value_groups(self, profile: TableProfile, foreign_key: ForeignKeyCandidate) -> SqlExpr:
        """Return a query with a row for each value of `foreign_key`: its row count `n`, and whether it dangles."""
        target, joins, bridge = self.profiles[foreign_key.target], [], None
        if foreign_key.bridge:
            bridge = self.profiles[foreign_key.bridge.target], "b"
            condition = foreign_key.bridge.build_join_condition(profile, *bridge)
            joins.append(build.join(bridge[0].table.relation, "b", condition))
        target_rows = build.select(
            {name: build.column(name) for name in foreign_key.target_keys}, target.table.relation, distinct=True
        )
        condition = foreign_key.build_join_condition(profile, target, "k", bridge)
        joins.append(build.join(target_rows, "k", condition, "LEFT"))
        source_keys = [
            build.column(name, "b" if name in foreign_key.borrowed_keys else "t") for name in foreign_key.source_keys
        ]
        texts = [build.cast(key, "VARCHAR") for key in source_keys]
        sentinels = build.array(map(build.literal, sorted(SENTINEL_TEXTS)))
        columns = {
            "n": build.call("count"),
            "is_lost": build.template("count($key) = 0", key=build.column(foreign_key.target_keys[0], "k")),
            "is_sentinel": build.any_of(build.call("list_contains", sentinels, text) for text in texts),
            "text": build.call("concat_ws", build.literal(", "), *texts),
        }
        is_set = build.not_(build.any_of(map(build.is_null, source_keys)))
        return build.select(columns, profile.table.relation, joins=joins, where=is_set, group_by=source_keys)
