"""Live-view buckets with too many cells for one SQL column each. Their tables are constant, and are stored as lists."""

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.engines.elimination.numpy_executor import sum_out
from prmdb.ir.domains import UNOBSERVED, build_state_list, build_state_lookup
from prmdb.ir.templates import DiscreteDomain
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.logspace import LOG_ZERO, CellValue, ProjectionBuilder, to_expression

_MARGINAL_SQL = "CASE WHEN $seen < 0 THEN list_inner_product($shares, $around) WHEN $seen = $state THEN 1 ELSE 0 END"


class WideBucket:
    """A bucket with a constant table, in which only `observed_state` varies between database rows.

    `log_table` has one row per state of the eliminated variable and one column per cell of the message.
    The `column_names` of `build_conditionals_query` start with `prefix`.
    """

    def __init__(self, log_table: FloatArray, observed_state: SqlExpr | None, prefix: str) -> None:
        self.column_names = [f"{prefix}{state_index}" for state_index in range(len(log_table))]
        self._log_table, self._conditionals = log_table, log_table.copy()
        self._log_totals = sum_out(self._conditionals)
        self._is_possible = self._log_totals > LOG_ZERO
        self._observed_state = observed_state or build.literal(UNOBSERVED)

    def build_message(self, projection: ProjectionBuilder) -> list[CellValue]:
        """Return the log message: the table row of the observed state, or the sum over all states if unobserved."""
        # A value outside the domain is reported by the integrity checks.
        list_index = projection.add_formula("greatest($seen + 1, 0)", seen=self._observed_state)
        columns = zip(np.vstack([self._log_totals, self._log_table]).T, self._is_possible, strict=True)
        return [
            projection.add_column(build_state_lookup(_make_double_domain(log_values), list_index))
            if is_possible
            else LOG_ZERO
            for log_values, is_possible in columns
        ]

    def build_conditionals_query(self) -> SqlExpr:
        """Build the one-row query of each state's probabilities given the message's cells, which the marginal reads."""
        lists = (build_state_list(_make_double_domain(row)) for row in self._conditionals[:, self._is_possible])
        return build.select(dict(zip(self.column_names, lists, strict=True)))

    def build_marginal(self, projection: ProjectionBuilder, joint: list[CellValue]) -> list[CellValue]:
        """Return the marginal of the eliminated variable, given the `joint` distribution of the message's variables."""
        cells = (to_expression(joint[cell_index]) for cell_index in np.flatnonzero(self._is_possible))
        arguments = {
            "seen": self._observed_state,
            "around": projection.add_column(build.cast(build.array(cells), "DOUBLE[]")),
        }
        return [
            projection.add_column(
                build.template(
                    _MARGINAL_SQL,
                    shares=build.column(name),
                    state=build.literal(state_index),
                    **arguments,
                )
            )
            for state_index, name in enumerate(self.column_names)
        ]


def _make_double_domain(numbers: FloatArray) -> DiscreteDomain:
    return DiscreteDomain(tuple(numbers.tolist()), "DOUBLE")
