"""The reasons why Gibbs sampling can fail, and the error message for each."""

from enum import Enum, auto
from typing import NamedTuple

from prmdb.errors import ToleranceError
from prmdb_sql.option_names import format_option


class FailureCause(Enum):
    WARM_UP = auto()
    RARE_EVIDENCE = auto()
    DISAGREEMENT = auto()
    DRIFT = auto()
    UNFINISHED_RUN = auto()
    TOLERANCE = auto()


class SamplingFailure(NamedTuple):
    """A failure that concerns `slot` of the targets' totals, or else `variable` of the network. Either may be -1.

    Only a missed tolerance has a `probability` and its `error`, and possibly the `predicted_seconds` to meet it.
    `sweeps` is the number of sweeps per chain.
    """

    cause: FailureCause
    slot: int = -1
    variable: int = -1
    probability: float = 0.0
    error: float = 0.0
    predicted_seconds: float = 0.0
    is_timeout: bool = False
    sweeps: int = 0


class SamplingFailed(Exception):
    def __init__(self, failure: SamplingFailure) -> None:
        super().__init__(failure)
        self.failure = failure


def build_tolerance_error(
    failure: SamplingFailure, subject: str, tolerance: float, max_seconds: float
) -> ToleranceError:
    """Build the error for `failure`. `subject` names its slot or variable, and `max_seconds` is the stated limit."""
    timeout, sweeps = f"{format_option('max_seconds')} {max_seconds:g}", f"{failure.sweeps:,} sweeps of each chain"
    match failure.cause:
        case FailureCause.WARM_UP:
            return _build_error(
                f"warm-up did not finish within {timeout}, after {sweeps}", f"raise {format_option('max_seconds')}"
            )
        case FailureCause.UNFINISHED_RUN:
            problem = f"the planned number of sweeps does not fit in {timeout}; it stopped after {sweeps}"
            return _build_error(problem, f"raise {format_option('max_seconds')}")
        case FailureCause.TOLERANCE:
            reason = f"it would take about {failure.predicted_seconds:,.0f} seconds"
            problem = (
                f"the tolerance {tolerance:g} was not met: {f'{timeout} expired' if failure.is_timeout else reason}. "
                f"The estimate with the largest error is P({subject}) = {failure.probability:.4f} ± {failure.error:.2g}"
            )
            return _build_error(problem, f"raise {format_option('tolerance')} or {format_option('max_seconds')}")
        case FailureCause.RARE_EVIDENCE:
            problem = f"almost no sampled world satisfies the evidence, after {sweeps}"
            fix = "ask with less evidence, or likelier evidence"
        case FailureCause.DISAGREEMENT:
            problem = f"the chains disagree about {subject}, after {sweeps}"
            fix = "soften the probabilities nearest to 0 and 1, or observe that variable or a cause of it"
        case FailureCause.DRIFT:
            problem = f"the chains have not converged: P({subject}) still drifts, after {sweeps}"
            fix = "soften the probabilities nearest to 0 and 1"
    if failure.is_timeout:
        return _build_error(f"{problem}, when {timeout} expired", f"{fix}, or raise {format_option('max_seconds')}")
    return _build_error(problem, fix)


def _build_error(problem: str, fix: str) -> ToleranceError:
    return ToleranceError("sampling", problem, fix)
