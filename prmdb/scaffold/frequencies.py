"""Detection of a contingency table: one row for each combination of some categories, with a column that counts it."""

import math
from collections.abc import Sequence

from prmdb.scaffold.name_heuristics import is_key_name, make_word_set, split_words
from prmdb.scaffold.profiles import ColumnProfile, TableProfile, build_state_code
from prmdb_sql import build
from prmdb_sql.database import Database

_FREQUENCY_NAMES = make_word_set("freq frequency nobs nrows numrows rowcount occurrences")
# A measurement may have these names too, so the table must also have `_MIN_FILLED_FRACTION` of the combinations.
_COUNT_NAMES = make_word_set("count counts cnt n tally")
_MIN_FILLED_FRACTION = 0.5


def find_frequency_column(
    database: Database, profile: TableProfile, key: Sequence[str], attributes: Sequence[ColumnProfile]
) -> str | None:
    """Return the column that holds how many alike rows each row of `profile` stands for, if there is one.

    It is named as such and has counts. Every other column is constant, is the single column of `key`, or is among the
    categorical `attributes`, whose combination is never repeated.
    """
    candidates = [column for column in profile.columns.values() if _is_count_column(column, profile.row_count)]
    if len(candidates) != 1 or key[1:]:
        return None
    (count_column,) = candidates
    categories = [column for column in attributes if column is not count_column and not is_key_name(column.name)]
    explained_names = {count_column.name, *key, *(column.name for column in categories)}
    if len(categories) < 2 or any(
        column.distinct_count > 1 and column.name not in explained_names for column in profile.columns.values()
    ):
        return None
    combination_count = math.prod(len(column.state_counts) for column in categories)
    is_sparse = profile.row_count < _MIN_FILLED_FRACTION * combination_count
    if is_sparse and "".join(split_words(count_column.name)) in _COUNT_NAMES:
        return None
    has_duplicates = build.template("count(*) > 1")
    group_by = [build.column(column.name, "t") for column in categories]
    duplicates = build.select({"n": has_duplicates}, profile.table.relation, group_by=group_by, having=has_duplicates)
    return None if database.has_rows(duplicates) else count_column.name


def weight_state_counts(
    database: Database, profile: TableProfile, column: ColumnProfile, frequency: str
) -> ColumnProfile:
    """Return `column` with `state_counts` that are sums of the column `frequency`."""
    code = build_state_code(column, "t")
    total = build.cast(build.call("sum", build.column(frequency, "t")), "HUGEINT")
    query = build.select({"code": code, "total": total}, profile.table.relation, group_by=[code])
    totals = dict(database.fetch_rows(query))
    return column._replace(
        state_counts={state: totals.get(index, 0) for index, state in enumerate(column.state_counts, start=1)}
    )


def _is_count_column(column: ColumnProfile, row_count: int) -> bool:
    return (
        "".join(split_words(column.name)) in _FREQUENCY_NAMES | _COUNT_NAMES
        and column.is_whole
        and column.non_null_count == row_count
        and column.minimum is not None
        and column.maximum is not None
        and 0 <= column.minimum < column.maximum > 1
    )
