"""Cross-validation splits: random k-fold, and walk-forward in time."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, compute_unique
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.resolver import ResolutionContext
from prmdb.errors import DataError, QuestionError, translate_sql_errors
from prmdb.ground.row_tables import RowTable
from prmdb.ir.graph import QueryTarget
from prmdb.model.expressions import parse_expression
from prmdb.skeleton.rows import select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.types import is_numeric

_RANDOM_FOLD_COUNT = 5


class Fold(NamedTuple):
    """One split, as masks over the rows of the target's class. Every scored row is also hidden."""

    name: str
    is_scored: BoolArray
    is_hidden: BoolArray


class FoldAssignment(NamedTuple):
    """`fold_indices` has each row's fold or, in a walk-forward split, its rank in time."""

    names: dict[int, str]
    fold_indices: np.ndarray
    is_known: BoolArray
    is_walk_forward: bool

    def select_every(self, step: int) -> BoolArray:
        return np.arange(len(self.names)) % step == 0

    def iter_folds(self, start: int = 0) -> Iterator[Fold]:
        for fold_index, name in islice(self.names.items(), start, None):
            is_in_fold = self.fold_indices == fold_index
            yield Fold(
                name,
                is_in_fold & self.is_known,
                self.fold_indices >= fold_index if self.is_walk_forward else is_in_fold,
            )


def build_random_folds(is_known: BoolArray, seed: int) -> FoldAssignment:
    fold_indices, count = np.full(len(is_known), -1), int(is_known.sum())
    fold_indices[is_known] = np.random.default_rng(seed).permutation(count) % _RANDOM_FOLD_COUNT
    return FoldAssignment(
        {fold_index: str(fold_index + 1) for fold_index in range(min(count, _RANDOM_FOLD_COUNT))},
        fold_indices,
        is_known,
        False,
    )


def build_walk_forward_folds(
    query: CompiledQuery, target: QueryTarget, is_known: BoolArray, by: str, start: str | None
) -> FoldAssignment:
    """Build one fold for each value of the expression `by` after the first, from `start` on if given.

    A row where `by` is NULL could be later than any other, so it is always hidden.
    """
    location, relation, database = format_option("by", by), target.template.relation, query.skeleton.database
    expression, sql_type = bind_row_expression(
        query, target, by, location, "order the rows by a date, a season or a round"
    )
    row_table = RowTable(database, relation, [expression], None)
    time = row_table.get_column(expression)
    fold_indices = row_table.fetch_values(
        build.template("dense_rank() OVER (ORDER BY $time NULLS LAST)", time=time)
    ).astype(np.int64)
    is_known = is_known & ~row_table.fetch_values(build.is_null(time))
    is_scored = is_known & (fold_indices > fold_indices[is_known].min(initial=len(fold_indices)))
    if not is_scored.any():
        raise DataError(
            location,
            f"it has fewer than two values where {target.text} is known",
            "use an expression that varies by row",
        )
    if start is not None:
        start_time = _parse_start_time(query, start, sql_type)
        is_scored &= row_table.fetch_values(
            build.is_true(build.template("$time >= $first", time=time, first=start_time))
        )
    texts = row_table.fetch_values(build.cast(time, "VARCHAR"))
    if not is_scored.any():
        last_time = texts[is_known][fold_indices[is_known].argmax()]
        raise QuestionError(
            format_option("from_", start),
            f"the last value with a known {target.text} is {last_time}",
            f"use an earlier {quote_option('from_')}",
        )
    representatives = np.zeros(fold_indices.max() + 1, np.int64)
    representatives[fold_indices] = np.arange(len(fold_indices))
    names = {
        fold_index: str(texts[representatives[fold_index]]).removesuffix(" 00:00:00")
        for fold_index in compute_unique(fold_indices[is_scored]).tolist()
    }
    return FoldAssignment(names, fold_indices, is_known, True)


def bind_row_expression(
    query: CompiledQuery, target: QueryTarget, text: str, location: str, fix: str
) -> tuple[SqlExpr, str]:
    """Compile `text` over the plain columns of the target's class, check that it runs, and return it with its type."""
    assert target.model_class
    scope = query.create_row_scope(
        target.model_class, ResolutionContext(target.model_class, location, QuestionError, columns_only=True)
    )
    expression = query.binder.bind_plain(parse_expression(text, location, QuestionError), scope, fix)
    relation = target.template.relation
    with translate_sql_errors(location, "correct the expression", QuestionError):
        sql_type = query.skeleton.infer_type(relation, expression)
        query.skeleton.database.fetch_rows(
            build.select({"n": build.template("count(t)")}, select_from(relation, {"t": expression}), "times")
        )
    return expression, sql_type


def _parse_start_time(query: CompiledQuery, start: str, sql_type: str) -> SqlExpr:
    """Cast `start` to `sql_type`. A year or a month is parsed as its first day."""
    suffixes = ("", "-01", "-01-01") if sql_type.startswith(("DATE", "TIMESTAMP")) else ("",)
    target_type = "DOUBLE" if is_numeric(sql_type) else sql_type
    start_time = build.call(
        "coalesce", *(build.try_cast(build.literal(start + suffix), target_type) for suffix in suffixes)
    )
    if query.skeleton.database.fetch_rows(build.select({"is_null": build.is_null(start_time)}))[0][0]:
        raise QuestionError(
            format_option("from_", start),
            f"expected a {sql_type}, the type of {quote_option('by')}",
            f"use a value of {quote_option('by')}",
        )
    return start_time
