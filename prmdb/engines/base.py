"""The interface between the planner and the inference engines."""

from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from prmdb.engines.problem import InferenceProblem
from prmdb.errors import RefusedError


class Operation(Enum):
    """What is computed from an inference problem. The comments give the result of `Engine.run_plan`."""

    MARGINALS = auto()  # An `InferenceResult`.
    SAMPLES = auto()  # A `PosteriorSampler`.
    MAP = auto()  # A `MapAssignment`.
    EVIDENCE_CHECK = auto()  # Nothing of use. It raises if a CPD is invalid or the evidence is impossible.
    EXPECTED_COUNTS = auto()  # EM executes the plan itself, once for each value of the parameters.


class PlanRequest(NamedTuple):
    """The planner's request to one engine.

    Attributes:
        is_required: No other engine can take the problem, so this one must not reject it as merely slow.
        require_exact: The engine must reject a problem whose result it could only bound or approximate.
        can_spill: The arithmetic may run in the database, which spills its tables to disk.
        has_alternative: An earlier engine raised `NotPreferred`. If this one does too, the earlier one is tried again.
    """

    operation: Operation
    is_required: bool = False
    require_exact: bool = False
    can_spill: bool = False
    has_alternative: bool = False


class Unsupported(Exception):
    """An engine cannot solve a problem. The message says why.

    Args:
        refusal: The error to raise if no other engine accepts the problem.
    """

    def __init__(self, reason: str, refusal: RefusedError | None = None) -> None:
        super().__init__(reason)
        self.refusal = refusal


class NotPreferred(Unsupported):
    """An engine expects another engine to be faster. It may accept the same problem with `is_required`."""


class Engine[Plan](Protocol):
    """An inference algorithm. To add one, implement this protocol and list it in `planner.ENGINES`."""

    name: str
    operations: frozenset[Operation]

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> Plan:
        """Plan `request.operation` without computing any posterior, or raise `Unsupported`."""

    def run_plan(self, plan: Plan) -> Any:
        """Execute `plan`, and return the result that `Operation` lists."""
