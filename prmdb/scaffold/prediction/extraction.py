"""Evaluation of candidates on a sample of the target's rows, with one statement for each range path."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray
from prmdb.scaffold.prediction.candidates import Candidate
from prmdb.scaffold.prediction.paths import SchemaGraph, get_owner_path
from prmdb.scaffold.prediction.target import Target
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.views import deduplicate_names

_MAX_UNLABELLED_ROWS = 2_000
# The sample keeps enough rows of each state to make up this fraction of an even share, if there are that many.
_MIN_STATE_SHARE = 0.1
_UNIFORM_SQL = "(hash(hash($position)) >> 11) / 9007199254740992.0"
_LEVEL_CODE_SQL = "CASE WHEN $value IS NOT NULL THEN dense_rank() OVER (ORDER BY $value NULLS LAST) - 1 END"


class RowSample:
    """About `max_labelled_rows` rows on which the target is known, or all, and some where it is NULL, in random order.

    Attributes:
        table: The rows, with their one-based position in the target's table as the column `position_column`.
        outcomes: The value or the state index of the target on each row, and NaN where it is unknown.
        weights: The frequency of each row, if the class has one.
        is_partial: Whether some labelled rows are omitted.
        is_enriched: Whether a rare state is sampled at a higher rate than the others.
    """

    def __init__(self, database: Database, graph: SchemaGraph, target: Target, max_labelled_rows: int) -> None:
        self._database, self._graph = database, graph
        profile, frequency, column = target.outline.profile, target.outline.frequency, target.column
        self.position_column = deduplicate_names([*profile.columns, "position"])[-1]
        row_number = {self.position_column: build.template("row_number() OVER ()")}
        outcome, rate = target.build_outcome("t"), max_labelled_rows / column.non_null_count
        min_state_rows = _MIN_STATE_SHARE * max_labelled_rows / max(len(target.states), 1)
        rates_by_state = {
            index: state_rate
            for index, state in enumerate(target.states)
            if (state_rate := min_state_rows / max(column.state_counts[state], 1)) > rate
        }
        self.is_partial, self.is_enriched = rate < 1, rate < 1 and bool(rates_by_state)
        unlabelled_rate = _MAX_UNLABELLED_ROWS / max(profile.row_count - column.non_null_count, 1)
        rates = [(build.equal(outcome, build.literal(index)), value) for index, value in rates_by_state.items()]
        row_rate = build.case(
            [
                (condition, build.literal(value))
                for condition, value in [(build.is_null(outcome), unlabelled_rate), *rates]
            ],
            build.literal(rate),
        )
        uniform = build.template(_UNIFORM_SQL, position=build.column(self.position_column, "t"))
        conditions = [build.binary(exp.LT, uniform, row_rate)]
        conditions += [build.binary(exp.GT, build.column(frequency, "t"), build.literal(0))] if frequency else []
        rows = build.select(row_number, profile.table.relation, star=True)
        self.table = database.materialize_query(build.select({}, rows, star=True, where=build.all_of(conditions)))
        alias = graph.get_alias(())
        self.outcomes = self.fetch_values([(target.build_outcome(alias), False)])[0]
        self.weights = self.fetch_values([(build.column(frequency, alias), False)])[0] if frequency else None

    def fetch_values(self, columns: Sequence[tuple[SqlExpr, bool]], joins: Sequence[exp.Join] = ()) -> list[FloatArray]:
        """Evaluate the (expression, is categorical) pairs `columns` on each row, after the many-to-one `joins`.

        A categorical value becomes a code from 0, and NULL becomes NaN. A stored NaN becomes infinity.
        """
        alias = self._graph.get_alias(())
        selected = {
            str(index): build.cast(build.template(_LEVEL_CODE_SQL, value=sql) if is_categorical else sql, "DOUBLE")
            for index, (sql, is_categorical) in enumerate(columns)
        }
        # The second argument makes the order independent of the sampling.
        order = build.template("hash(hash($position, 1))", position=build.column(self.position_column, alias))
        arrays = self._database.fetch_arrays(build.select(selected, self.table, alias, joins=joins, order_by=[order]))
        return [
            np.where(np.ma.getmaskarray(array), np.nan, np.where(np.isnan(array.data), np.inf, array.data))
            for array in map(np.ma.asarray, arrays.values())
        ]

    def evaluate_candidates(self, candidates: Sequence[Candidate]) -> list[FloatArray]:
        """Return the values of `candidates`, in which those of one range path are adjacent."""
        return [
            values
            for _, group in groupby(candidates, key=lambda candidate: candidate.range_path)
            for values in self._evaluate_group(list(group))
        ]

    def _evaluate_group(self, candidates: Sequence[Candidate]) -> list[FloatArray]:
        graph, range_path = self._graph, candidates[0].range_path
        paths = [path for candidate in candidates for path in candidate.expression.paths]
        if not range_path:
            columns = [(candidate.expression.sql, candidate.is_categorical) for candidate in candidates]
            return self.fetch_values(columns, graph.build_joins(paths))
        owner = get_owner_path(range_path)
        key_names = graph.get_foreign_key(range_path[len(owner)]).target_keys
        if candidates[0].has_cutoff:
            owner, key_names = (), (self.position_column,)
        keys = {f"k{index}": build.column(name, graph.get_alias(owner)) for index, name in enumerate(key_names)}
        aggregates = build.select(
            keys | {str(index): candidate.expression.sql for index, candidate in enumerate(candidates)},
            graph.get_outline(owner).profile.table.relation if owner else self.table,
            graph.get_alias(owner),
            joins=graph.build_joins(paths, owner),
            group_by=list(keys.values()),
        )
        condition = build.all_of(build.equal(key, build.column(name, "aggregates")) for name, key in keys.items())
        values = [build.column(str(index), "aggregates") for index in range(len(candidates))]
        return self.fetch_values(
            [
                (
                    build.call("coalesce", value, build.literal(0)) if candidate.is_zero_if_empty else value,
                    candidate.is_categorical,
                )
                for value, candidate in zip(values, candidates, strict=True)
            ],
            [*graph.build_joins([owner]), build.join(aggregates, "aggregates", condition, "LEFT")],
        )
