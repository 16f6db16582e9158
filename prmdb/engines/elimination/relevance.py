"""Construction of a ground inference problem: the factors that are relevant to the targets or contradict evidence."""

from prmdb.arrays import (
    IntArray,
    compute_unique,
)
from prmdb.engines.elimination.conflicts import find_conflicting_factors
from prmdb.engines.problem import GroundProblem
from prmdb.engines.settings import EngineSettings
from prmdb.ground.grounder import Grounding
from prmdb.ground.pruning import find_relevant_variables


def build_ground_problem(
    grounding: Grounding, targets: IntArray, use_all_evidence: bool, settings: EngineSettings
) -> GroundProblem:
    """Return the problem of inferring the variables `targets` of `grounding`."""
    network = grounding.network
    is_relevant = find_relevant_variables(network, targets, grounding.query_evidence, use_all_evidence)
    is_relevant |= find_conflicting_factors(network, targets, is_relevant)
    return GroundProblem(grounding, compute_unique(targets[network.observed[targets] < 0]), is_relevant, settings)
