"""The choice between exact and sampled summaries of linear totals."""

import numpy as np

from prmdb.arrays import IntArray
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.problem import GroundProblem
from prmdb.engines.results import NumericSummary
from prmdb.engines.settings import EngineSettings
from prmdb.engines.totals.exact import compute_exact_limits, compute_moments
from prmdb.engines.totals.linear import LinearTotals, TotalEstimates, simplify_totals
from prmdb.engines.totals.propagation import CalibratedPlan
from prmdb.ground.grounder import Grounding
from prmdb.planner.planner import choose_numpy_elimination, create_sampler
lazy from prmdb.engines.totals.sampling import TotalSampler


class TotalsPlan:
    """The plan for summaries of totals over `variables`. It is exact if ground elimination is allowed and fits.

    Raises:
        RefusedError: If the method must be exact, and cannot be.
    """

    def __init__(
        self, grounding: Grounding, variables: IntArray, use_all_evidence: bool, settings: EngineSettings
    ) -> None:
        self.problem: GroundProblem = build_ground_problem(grounding, variables, use_all_evidence, settings)
        self._use_all_evidence, self._elimination = use_all_evidence, choose_numpy_elimination(self.problem)
        self.is_exact = self._elimination is not None

    def summarize_totals(self, totals: LinearTotals) -> TotalEstimates:
        """Run the plan for `totals`. Raise `ZeroProbabilityError` if elimination finds the evidence impossible."""
        problem, totals = self.problem, simplify_totals(self.problem.network, totals)
        if self._elimination is None:
            estimates = TotalSampler(problem, totals, self._use_all_evidence, create_sampler).estimate_totals()
        else:
            calibrated = CalibratedPlan(*self._elimination.run_forward_pass())
            means, sds = compute_moments(calibrated, totals)
            interval_error, world_count = 0.0, 0
            if limits := compute_exact_limits(calibrated, problem.network, totals, problem.settings.interval):
                lowers, uppers = limits
            else:
                sampler = TotalSampler(problem, totals, False, create_sampler)
                lowers, uppers, interval_error = sampler.estimate_limits()
                world_count = sampler.sampler.count
            summary = NumericSummary(means, sds, lowers, uppers, np.zeros(len(means)))
            estimates = TotalEstimates(summary, "exact", interval_error, world_count)
        if not (bound := problem.check_posterior_error_bound()):
            return estimates
        # The bound applies to the probability of each slot, in a total and again in its base.
        magnitudes = totals.add_bases(abs(totals.weights).sum(axis=0)) * abs(totals.scales)
        errors = estimates.summary.errors + bound * (magnitudes + magnitudes[totals.bases] * (totals.bases >= 0))
        label = "bounded" if self.is_exact else estimates.result_label
        return estimates._replace(summary=estimates.summary._replace(errors=errors), result_label=label)
