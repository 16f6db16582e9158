"""The posterior and the plan of a network with reals, under the strategy that the planner has chosen."""

from typing import Literal

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.base import Operation
from prmdb.engines.continuous.mixed_plan import plan_mixed_targets
from prmdb.engines.continuous.mixed_posterior import MixedPosterior
from prmdb.engines.continuous.plan import ContinuousPlan, find_inexact_reason, plan_targets
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ground.continuous.relevance import HiddenDiscreteError
from prmdb.ir.graph import QueryTarget
from prmdb_sql.option_names import format_option, quote_option

# `closed_forms` samples only the targets that have none, `sample` uses none that needs the Gaussian, and `laplace`
# takes the Gaussian at the mode for the posterior.
type Strategy = Literal["closed_forms", "sample", "laplace"]


def create_posterior(
    network: ContinuousNetwork,
    targets: IntArray,
    settings: EngineSettings,
    strategy: Strategy,
    *,
    use_all_evidence: bool = False,
    modes: FloatArray | None = None,
) -> ContinuousPosterior:
    """Return the posterior of `targets`, which is mixed if it has a discrete latent."""
    use_laplace = strategy == "laplace"
    try:
        return ContinuousPosterior(
            network, targets, settings, use_all_evidence=use_all_evidence, use_laplace=use_laplace, modes=modes
        )
    except HiddenDiscreteError as error:
        if use_laplace:
            problem = f"{error.problem}, so the posterior is a mixture, which no single Gaussian stands for"
            raise HiddenDiscreteError(error.place, problem, f"leave out {quote_option('method')}") from None
    return MixedPosterior(
        network, targets, settings, use_all_evidence=use_all_evidence, use_chains=strategy == "sample"
    )


def plan_posterior(
    posterior: ContinuousPosterior,
    strategy: Strategy,
    targets: tuple[QueryTarget, ...] = (),
    operation: Operation = Operation.MARGINALS,
    *,
    use_all_evidence: bool = False,
    require_exact: bool = False,
) -> ContinuousPlan:
    """Return the plan for `posterior`. If `require_exact`, raise `RefusedError` unless its result is exact."""
    plan = plan_targets(posterior, targets, operation, use_all_evidence, use_fit=strategy != "sample")
    if isinstance(posterior, MixedPosterior):
        plan = plan_mixed_targets(posterior, plan)
    if require_exact and (reason := find_inexact_reason(plan)):
        raise RefusedError(format_option("method", "exact"), reason, f"leave out {quote_option('method')}, to sample")
    return plan
