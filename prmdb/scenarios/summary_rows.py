"""The rows of a what-if result that have a mean, a standard deviation and an interval in place of states."""

from typing import Any

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.engines.results import NumericSummary
from prmdb.engines.totals.linear import TotalEstimates
from prmdb.ground.evidence_changes import BASELINE_SCENARIO_ID

METHODS = ("exact", "bounded", "sampled", "approximate", "impossible")
SUMMARY_COLUMNS = ("mean", "sd", "lower", "upper")
# Two exact methods agree within this fraction of the mean or the spread, so a smaller delta is reported as zero.
_ROUNDING_TOLERANCE = 1e-12


class SummaryRows:
    """The summaries of the baseline and of each scenario, by the codes of the variables' names.

    Attributes:
        interval_error: The largest error of the probability below a sampled limit.
    """

    def __init__(self) -> None:
        self.interval_error = 0.0
        self._chunks: list[list[Any]] = []
        self._unchanged_pairs: list[tuple[IntArray, IntArray]] = []

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add_rows(
        self,
        scenario_ids: IntArray | int,
        variable_codes: IntArray,
        summary: NumericSummary,
        estimates: TotalEstimates | str,
        deltas: FloatArray | float = np.nan,
    ) -> None:
        """Record `summary`, which is part of `estimates`, or of a result with that method.

        Args:
            deltas: The differences from the baseline, if they come from the same worlds. The errors are then theirs.
                Where they are NaN, the errors are those of the means, and independent of the baseline's.
        """
        method, interval_error = (
            (estimates, 0.0) if isinstance(estimates, str) else (estimates.result_label, estimates.interval_error)
        )
        method_code = METHODS.index(method)
        self._chunks.append(list(np.broadcast_arrays(scenario_ids, variable_codes, method_code, deltas, *summary[:5])))
        self.interval_error = max(self.interval_error, interval_error)

    def add_unchanged(self, scenario_ids: IntArray, variable_codes: IntArray) -> None:
        """Record the (scenario, variable) pairs whose summaries equal the baseline's."""
        self._unchanged_pairs.append((scenario_ids, variable_codes))

    def build_columns(self, variable_count: int) -> dict[str, Any]:
        """Return the scenarios' rows, with the ids, the codes of the methods, and the numeric result columns."""
        scenario_ids, codes, methods, deltas, *summary = map(np.concatenate, zip(*self._chunks, strict=True))
        is_baseline = scenario_ids == BASELINE_SCENARIO_ID
        baseline_rows = np.full(variable_count, -1)
        baseline_rows[codes[is_baseline]] = np.flatnonzero(is_baseline)
        unchanged_ids, unchanged_codes = (
            concat_ints(*(pair[index] for pair in self._unchanged_pairs)) for index in (0, 1)
        )
        rows = concat_ints(np.flatnonzero(~is_baseline), baseline_rows[unchanged_codes])
        bases, is_unchanged = baseline_rows[codes[rows]], is_baseline[rows]
        means, sds, lowers, uppers, errors = (column[rows] for column in summary)
        baselines, baseline_errors = np.append(summary[0], np.nan)[bases], np.append(summary[4], 0)[bases]
        is_paired = ~np.isnan(deltas[rows])
        deltas = np.where(is_paired, deltas[rows], means - baselines)
        deltas[abs(deltas) <= _ROUNDING_TOLERANCE * np.maximum(abs(baselines), np.nan_to_num(sds, posinf=0))] = 0
        # Error bounds add up, and independent sampling errors add in quadrature.
        is_bounded = methods[rows] == METHODS.index("bounded")
        combined = np.where(is_bounded, errors + baseline_errors, np.hypot(errors, baseline_errors))
        # A later twin network estimates the baseline again, so its means are aligned with the first estimate.
        means = np.where((is_paired & (errors > 0)) | (deltas == 0), baselines + deltas, means)
        return {
            "scenario": concat_ints(scenario_ids[~is_baseline], unchanged_ids),
            "variable": codes[rows],
            "baseline": baselines,
            "delta": deltas,
            **dict(zip(SUMMARY_COLUMNS, (means, sds, lowers, uppers), strict=True)),
            "error": np.where(is_unchanged, 0, np.where(is_paired, errors, combined)),
            "method": np.maximum(methods[rows], np.append(methods, 0)[bases]),
        }
