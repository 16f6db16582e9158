"""Inference problems, as the engines see them. A problem holds no plan and runs no inference."""

from typing import NamedTuple, Protocol

from prmdb.arrays import (
    BoolArray,
    IntArray,
)
from prmdb.engines.error_bounds import check_posterior_error_bound, sum_error_bounds
from prmdb.engines.settings import EngineSettings
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.grounder import Grounding
from prmdb.ground.network import GroundNetwork


class InferenceProblem(Protocol):
    """The targets and evidence of one inference run, with the constraints on where it can execute."""

    @property
    def settings(self) -> EngineSettings: ...

    @property
    def grounding(self) -> Grounding:
        """The ground network, which may be built on first use."""

    def ground(self) -> GroundProblem:
        """Return the part of `grounding` that is relevant to the targets."""


class GroundProblem(NamedTuple):
    """An inference problem on a ground network. `build_ground_problem` creates one.

    Attributes:
        targets: The sorted ids of the unobserved target variables.
        is_relevant: For each variable, whether its factor can affect the targets.
    """

    grounding: Grounding
    targets: IntArray
    is_relevant: BoolArray
    settings: EngineSettings

    @property
    def network(self) -> GroundNetwork:
        return self.grounding.network

    def ground(self) -> GroundProblem:
        return self

    def build_factor_graph(self) -> FactorGraph:
        """Build the relevant factors, reduced by the evidence."""
        return build_factor_graph(self.network, self.is_relevant).reduce_by_evidence(self.network.observed)

    def check_posterior_error_bound(self, log_evidence: float | None = None) -> float:
        """Return the absolute error that recursive factors can cause in a posterior. Raise if it exceeds tolerance."""
        factor_bound = sum_error_bounds(self.grounding, self.is_relevant)
        return check_posterior_error_bound(factor_bound, log_evidence, self.settings.bound_tolerance)
