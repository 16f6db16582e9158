"""Posterior error bounds for recursive models.

Iterative structured variable elimination approximates each recursive factor to a known relative error. This module sums
those errors over the relevant factors and converts the total to an absolute bound on any posterior probability.
"""

import math

from prmdb.arrays import BoolArray
from prmdb.errors import ToleranceError
from prmdb.ground.grounder import Grounding
from prmdb.ir.templates import FactorErrorBound
from prmdb_sql.option_names import format_option


def sum_error_bounds(grounding: Grounding, is_relevant: BoolArray) -> FactorErrorBound:
    """Return the combined error bound of the recursive factors of the variables in `is_relevant`."""
    total = FactorErrorBound()
    for template_id, template in enumerate(grounding.network.templates):
        if template in grounding.error_bounds:
            total = total.add_bound(
                grounding.error_bounds[template],
                int((is_relevant & (grounding.network.template_ids == template_id)).sum()),
            )
    return total


def compute_posterior_error_bound(factor_bound: FactorErrorBound, log_evidence: float | None) -> float:
    """Return the absolute error bound that `factor_bound` implies for any posterior probability.

    Each world's weight is accurate within a factor of exp(log_ratio), so any odds are accurate within its square. The
    residual mass may be entirely consistent with the evidence, so it counts relative to the probability of the
    evidence. If there is residual mass and `log_evidence` is None, the bound is 1.
    """
    ratio_error = math.tanh(factor_bound.log_ratio / 2)
    if not factor_bound.residual_mass:
        return ratio_error
    if log_evidence is None:
        return 1.0
    mass_fraction = math.exp(
        min(math.log(math.expm1(min(factor_bound.residual_mass, 1))) + 2 * factor_bound.log_ratio - log_evidence, 0)
    )
    return min(ratio_error + mass_fraction / (1 - mass_fraction), 1.0) if mass_fraction < 1 else 1.0


def check_posterior_error_bound(factor_bound: FactorErrorBound, log_evidence: float | None, tolerance: float) -> float:
    """Return the posterior error bound, or raise `ToleranceError` if it exceeds `tolerance`."""
    if (error_bound := compute_posterior_error_bound(factor_bound, log_evidence)) > tolerance:
        problem = (
            f"the tolerance {tolerance:g} was not met: the answers are only known to "
            f"±{error_bound:.2g}, as {factor_bound.description}"
        )
        fix = (
            "let each instance forget its far ancestors, by giving every state a positive probability for "
            "all of theirs; "
            f"end the recursion with `fill: none`; or raise {format_option('tolerance')}"
        )
        raise ToleranceError("the recursive model", problem, fix)
    return error_bound
