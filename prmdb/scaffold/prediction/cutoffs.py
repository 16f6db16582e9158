"""Cutoffs that keep an aggregate from reading rows that are later than the target's row.

An order that is to be predicted has no later orders of its customer yet, but an order in the training rows has. So an
aggregate that reads those would score better in a backtest than it can on new rows.
"""

from typing import NamedTuple

from prmdb.scaffold.name_heuristics import get_stem_words, is_year_name, make_word_set, split_words
from prmdb.scaffold.prediction.operands import Expression, Operand, OperandFinder, apply_pattern
from prmdb.scaffold.prediction.paths import Path, SchemaGraph, get_owner_path
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.types import is_datetime, is_integer

_SAMPLE_ROWS = 500
# An aggregate with a cutoff is computed for each row of the target, over at most this many rows: on average, or in all.
_MAX_PAIRS_PER_ROW, _MAX_PAIRS = 100, 200_000
# If hardly any row is earlier, the target's time is when its history starts, and not when it is predicted.
_MIN_EARLIER_FRACTION = 0.05
_BIRTH_WORDS = make_word_set("birth birthdate birthday born dob")
_COUNTS_SQL = "SELECT count(*), count(*) FILTER (time < own_time), count(*) FILTER (time > own_time) FROM $pairs"


class Cutoff(NamedTuple):
    """An aggregate reads only the rows whose `time` is before `own_time`, which is that of the target's row."""

    time: Operand
    own_time: Operand
    is_affordable: bool

    @property
    def condition(self) -> Expression:
        """The condition. It lists no `columns`, so that a leak in an aggregate is not attributed to the times."""
        return apply_pattern("{0} < {1}", self.time.expression, self.own_time.expression)._replace(columns=())


def find_cutoff(database: Database, graph: SchemaGraph, finder: OperandFinder, path: Path) -> Cutoff | None:
    """Return the cutoff of the range `path`, if its rows are both earlier and later than the target's rows.

    The rows that refer to the target's own row are parts of it, and have no cutoff.
    """
    if not get_owner_path(path) or not any(step.is_many for step in path):
        return None
    if not (times := _match_times(graph, finder, path)):
        return None
    time, own_time = times
    profile = graph.get_outline(()).profile
    sample_size = min(profile.row_count, _SAMPLE_ROWS)
    max_pair_count = int(sample_size * max(_MAX_PAIRS_PER_ROW, _MAX_PAIRS / profile.row_count))
    order = build.template("hash(row_number() OVER ())")
    pairs = build.select(
        {"time": time.expression.sql, "own_time": own_time.expression.sql},
        build.select({}, profile.table.relation, star=True, order_by=[order], limit=sample_size),
        graph.get_alias(()),
        joins=graph.build_joins([path, time.path, own_time.path]),
        limit=max_pair_count + 1,
    )
    pair_count, earlier_count, later_count = database.fetch_rows(build.template(_COUNTS_SQL, pairs=pairs))[0]
    if pair_count > max_pair_count:
        # The first pairs need not be typical, so they only show whether the times differ.
        return Cutoff(time, own_time, False) if earlier_count or later_count else None
    has_overlap = later_count and earlier_count >= _MIN_EARLIER_FRACTION * (earlier_count + later_count)
    return Cutoff(time, own_time, True) if has_overlap else None


def _match_times(graph: SchemaGraph, finder: OperandFinder, path: Path) -> tuple[Operand, Operand] | None:
    """Return the time of the rows of `path`, and that of the target's row. Columns of one name are preferred."""
    own_times = _list_times(graph, finder, [()])
    range_paths = [path[:length] for length in range(len(path), len(get_owner_path(path)), -1)]
    times = _list_times(graph, finder, range_paths)
    pairs = [(time, own_time) for own_time in own_times for time in times]
    # A row with no time of its own, such as an order's line, has that of a row which it refers to.
    if not own_times:
        parent_times = _list_times(graph, finder, [other for other in graph.list_forward_paths(()) if len(other) == 1])
        times += _list_times(graph, finder, graph.list_forward_paths(path)[1:])
        pairs = [
            (time, own) for own in parent_times for time in times if time.expression.columns == own.expression.columns
        ]
    pairs = [pair for pair in pairs if pair[0].column.is_date == pair[1].column.is_date]
    named_pairs = [pair for pair in pairs if get_stem_words(pair[0].column.name) == get_stem_words(pair[1].column.name)]
    date_pairs = [pair for pair in pairs if pair[0].column.is_date]
    return next(iter([pair for pair in named_pairs if pair[0].column.is_date] or date_pairs or named_pairs), None)


def _list_times(graph: SchemaGraph, finder: OperandFinder, paths: list[Path]) -> list[Operand]:
    """Return the dates and years at the ends of `paths` that are never NULL."""
    return [
        operand
        for path in paths
        for operand in finder.iter_operands(path)
        if (column := operand.column).non_null_count == graph.get_outline(path).profile.row_count
        and (is_datetime(column.sql_type) or (is_integer(column.sql_type) and is_year_name(column.name)))
        and _BIRTH_WORDS.isdisjoint(split_words(column.name))
    ]
