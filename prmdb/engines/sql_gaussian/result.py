"""The marginals of the targets, as SQL over the stored moments of their forms."""

import math
import sys
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.engines.results import (
    NumericSummary,
    SparseMarginals,
    build_key_text,
    make_dense_columns,
    require_result_memory,
    select_top_entries,
    sparsify_marginals,
)
from prmdb.engines.sql_gaussian.latents import build_key_columns, join_by_key
from prmdb.engines.sql_gaussian.targets import PlannedTarget
from prmdb.engines.sql_gaussian.variances import SamplingSummary
from prmdb.ir.domains import build_state_literal
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DiscreteDomain
from prmdb.skeleton.rows import ColumnRef, count_rows, make_symbol, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.posterior import SUMMARY_STATISTICS, DenseColumns, SummaryColumns

_QUADRATURE_NODE_COUNT = 20

type Formats = dict[int, tuple[DiscreteDomain, DenseColumns | SummaryColumns]]


class SqlGaussianResult:
    """The posteriors of `targets`. `moment_tables` has the table of each, or None if it is known on every row."""

    log_evidence = None

    def __init__(
        self,
        database: Database,
        targets: list[PlannedTarget],
        moment_tables: list[SqlExpr | None],
        summary: SamplingSummary,
        is_approximate: bool,
        interval: float,
    ) -> None:
        self._database, self._summary = database, summary
        self._quantile = NormalDist().inv_cdf((1 + interval) / 2)
        self._targets = list(zip(targets, moment_tables, strict=True))
        self.method = "approximate" if is_approximate else "sampled" if summary.draw_count else "exact"
        self.notes: tuple[str, ...] = ()
        if self.method == "sampled":
            self.notes = (
                f"The means are exact. The sds are from {summary.draw_count:,} draws, and each error is half the "
                "width of a 95% interval for the sd.",
            )

    def _find_target(self, target: QueryTarget) -> tuple[PlannedTarget, SqlExpr | None]:
        return next(
            (planned, table)
            for planned, table in self._targets
            if planned.target.template == target.template and planned.target.row_filter is target.row_filter
        )

    def _build_statistics(self, target: QueryTarget) -> list[SqlExpr]:
        """Return the symbolic SQL of the columns of a `NumericSummary`, or of each state's probability."""
        planned, table = self._find_target(target)
        if table is None:
            mean, sd, error = build.cast(build.literal(None), "DOUBLE"), build.literal(0.0), build.literal(0.0)
        else:
            mean, sd, error = self._build_moments(planned, table)
        if planned.states:
            return [self._build_probability(planned, index, mean, sd) for index in range(len(planned.states.values))]
        mean = build.call("coalesce", mean, build.cast(planned.known_value, "DOUBLE"))
        sd, error = (
            build.template("CASE WHEN $mean IS NOT NULL THEN coalesce($x, 0e0) END", mean=mean, x=x)
            for x in (sd, error)
        )
        margin = build.binary(exp.Mul, build.literal(self._quantile), sd)
        return [mean, sd, build.binary(exp.Sub, mean, margin), build.binary(exp.Add, mean, margin), error]

    def _build_moments(self, planned: PlannedTarget, table: SqlExpr) -> tuple[SqlExpr, SqlExpr, SqlExpr]:
        join = join_by_key(planned.target.template.relation, table)
        mean, exact, sampled = (make_symbol(ColumnRef((join,), name)) for name in ("mean", "exact", "sampled"))
        draw_count, *ratios = self._summary
        sd, low, high = (
            build.template(
                "sqrt($exact + $scale * $sampled)",
                exact=exact,
                scale=build.literal(ratio / max(draw_count, 1)),
                sampled=sampled,
            )
            for ratio in (1.0, *ratios)
        )
        return mean, sd, build.template("greatest($high - $sd, $sd - $low)", sd=sd, low=low, high=high)

    def _build_probability(self, planned: PlannedTarget, state_index: int, mean: SqlExpr, sd: SqlExpr) -> SqlExpr:
        """Return the indicator of a known state, or else the state's probability by Gauss-Hermite quadrature."""
        assert planned.states
        state = build_state_literal(planned.states.values[state_index], planned.states.sql_type)
        indicator = build.cast(build.equal(planned.known_value, state), "DOUBLE")
        if not planned.form:
            return indicator
        terms = []
        for node, weight in zip(*np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODE_COUNT), strict=True):
            predictor = build.template("$mean + $node * $sd", mean=mean, node=build.literal(float(node)), sd=sd)
            log_probability = planned.form.build_source_sql(planned.log_probabilities[state_index], predictor)
            mass = build.literal(float(weight) / math.sqrt(math.tau))
            terms.append(build.binary(exp.Mul, mass, build.call("exp", log_probability)))
        return build.case([(build.is_null(mean), indicator)], build.sum_of(terms))

    def build_posterior_query(self, targets: Mapping[int, QueryTarget]) -> tuple[SqlExpr, Formats]:
        """Build a SELECT of the keys and the posteriors of `targets`, which are of one class, by their index."""
        first = next(iter(targets.values()))
        columns = build_key_columns(first.template.relation)
        formats: Formats = {}
        for index, target in targets.items():
            if states := self._find_target(target)[0].states:
                formats[index] = states, (dense := make_dense_columns(index, states, has_errors=False))
                names = dense.probabilities
            else:
                mean, sd, lower, upper, error = (f"{name}{index}" for name in (*SUMMARY_STATISTICS, "e"))
                summary = SummaryColumns(mean, sd, lower, upper, error if self.method == "sampled" else None)
                formats[index], names = (DiscreteDomain((), "DOUBLE"), summary), tuple(filter(None, summary))
            columns |= zip(names, self._build_statistics(target), strict=False)
        return select_from(first.template.relation, columns, first.row_filter), formats

    def get_marginals(self, target: QueryTarget, top: int | None) -> tuple[Any, SparseMarginals | NumericSummary]:
        template, states = target.template, self._find_target(target)[0].states
        values = {f"v{index}": value for index, value in enumerate(self._build_statistics(target))}
        keys = build_key_columns(template.relation)
        rows = select_from(template.relation, keys | values, target.row_filter)
        order_by: list[SqlExpr] = list(map(build.column, keys))
        columns = {"key": build_key_text(order_by), **{name: build.column(name) for name in values}}
        limit = int(top) if top and not states else None
        row_count = min(
            count_rows(self._database, {template.relation: target.row_filter})[template.relation], limit or sys.maxsize
        )
        require_result_memory(template, row_count, row_count * len(states.values) if states else row_count)
        ranking = [build.template("-round(v0, 12)")] if limit else []
        arrays = self._database.fetch_arrays(build.select(columns, rows, order_by=[*ranking, *order_by], limit=limit))
        matrix = np.array([np.ma.filled(arrays[name], np.nan) for name in values], float)
        error_scale = np.nan if self.method == "approximate" else 1.0
        if not states:
            means, sds, lowers, uppers, errors = matrix
            return arrays["key"], NumericSummary(means, sds, lowers, uppers, errors * error_scale)
        entries = sparsify_marginals(template, states, matrix.T, np.zeros(matrix.T.shape) * error_scale)
        return arrays["key"], entries.select_entries(select_top_entries(entries, row_count, top)) if top else entries
