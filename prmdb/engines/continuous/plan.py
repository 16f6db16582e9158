"""The plan of a problem with reals: which targets have a closed form and which are sampled; and its execution."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from prmdb.arrays import concat_ints
from prmdb.engines.base import Operation
from prmdb.engines.continuous.closed_forms import ClosedForm, plan_closed_forms
from prmdb.engines.continuous.counting import create_counting_groups
from prmdb.engines.continuous.enumeration import create_enumerated_group
from prmdb.engines.continuous.estimation import estimate_from_draws, estimate_with_control_variates
from prmdb.engines.continuous.features import FeatureGroup, FeatureSet, create_feature_group
from prmdb.engines.continuous.mixed_posterior import MixedPosterior
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.result import ContinuousResult, MarginalPart
from prmdb.engines.continuous.worlds import ContinuousSampler
from prmdb.engines.gaussian.blas_threads import limit_blas_threads
from prmdb.errors import format_list
from prmdb.ground.continuous.conditionals import Rule
from prmdb.ir.graph import QueryTarget

# Without a Cholesky factor each variance takes an iterative solve, so more than this many are sampled.
_MAX_ITERATIVE_VARIANCES = 256
# Such a factorization and its selected inverse take about ten seconds.
MAX_CHEAP_CHOLESKY_FLOPS = 1e11


class ContinuousPlan(NamedTuple):
    """The `closed_forms` of some targets of `posterior`, and the `sampled_rules` of the others."""

    operation: Operation
    posterior: ContinuousPosterior
    targets: tuple[QueryTarget, ...]
    closed_forms: list[ClosedForm]
    sampled_rules: list[Rule]
    use_all_evidence: bool

    @property
    def result_label(self) -> str:
        if self.posterior.use_laplace and not self.posterior.objective.is_quadratic:
            return "approximate"
        return "sampled" if self.sampled_rules else "exact"

    def format_lines(self) -> Iterator[str]:
        """Yield the description for `explain --plan`."""
        posterior, relevant = self.posterior, self.posterior.relevant
        algorithm = "Hamiltonian Monte Carlo, preconditioned by the Gaussian at the mode"
        if posterior.is_gaussian:
            algorithm = "a sparse Gaussian" if posterior.objective.is_quadratic else "the Gaussian at the mode"
        if not posterior.objective.latent_count:
            algorithm = "forward computation"
        if isinstance(posterior, MixedPosterior):
            algorithm = posterior.format_algorithm()
        yield f"Plan: {self.result_label}, by {algorithm}, in NumPy"
        is_sampled = np.zeros_like(relevant.is_latent)
        is_sampled[concat_ints(*(rule.variables for rule in self.sampled_rules))] = True
        is_closed = np.zeros_like(is_sampled)
        is_closed[concat_ints(*(form.variables for form in self.closed_forms))] = True
        for label, mask in (
            ("Unknown reals", relevant.is_latent & ~relevant.is_discrete),
            ("Discrete unknowns above evidence", relevant.is_discrete),
            ("Observations in their density", relevant.is_likelihood),
            ("Equations, solved by substitution", relevant.is_constraint),
            ("Conditions, imposed by rejection", relevant.is_event),
            ("Answers in closed form", is_closed),
            ("Answers from draws", is_sampled),
        ):
            counts = {
                template: mask[block.variable_slice].sum() for template, block in posterior.network.blocks.items()
            }
            if mask.any():
                names = (f"{template} ({count:,})" for template, count in counts.items() if count)
                yield f"  {label}: {format_list(names)}"


def plan_targets(
    posterior: ContinuousPosterior,
    targets: tuple[QueryTarget, ...],
    operation: Operation = Operation.MARGINALS,
    use_all_evidence: bool = False,
    *,
    use_fit: bool = True,
) -> ContinuousPlan:
    """Divide the targets of `posterior` between closed forms and draws. Unless `use_fit`, none reads the Gaussian."""
    use_fit &= posterior.is_gaussian and not posterior.has_events
    closed_forms = list(plan_closed_forms(posterior, use_fit)) if operation is Operation.MARGINALS else []
    variance_count = sum(len(form.variables) for form in closed_forms if form.needs_fit)
    if variance_count > _MAX_ITERATIVE_VARIANCES and not posterior.fit.is_direct:
        closed_forms = list(plan_closed_forms(posterior, use_fit=False))
    is_sampled = np.zeros_like(posterior.relevant.is_latent)
    is_sampled[posterior.targets] = posterior.relevant.conditioned.is_unknown[posterior.targets]
    is_sampled[concat_ints(*(form.variables for form in closed_forms))] = False
    return ContinuousPlan(
        operation, posterior, targets, closed_forms, posterior.relevant.get_rules(is_sampled), use_all_evidence
    )


def has_costly_variances(posterior: ContinuousPosterior) -> bool:
    """Return whether `posterior` is a Gaussian with many linear targets, and has no cheap Cholesky factor."""
    if isinstance(posterior, MixedPosterior) or posterior.has_events or not posterior.is_gaussian:
        return False
    relevant, objective = posterior.relevant, posterior.objective
    variance_count = (relevant.is_affine & relevant.conditioned.is_unknown)[posterior.targets].sum()
    if variance_count <= _MAX_ITERATIVE_VARIANCES or not objective.latent_count:
        return False
    return not objective.analysis.has_factor_within(MAX_CHEAP_CHOLESKY_FLOPS)


def find_inexact_reason(plan: ContinuousPlan) -> str | None:
    """Return why the result of `plan` is not exact, or None if it is."""
    posterior = plan.posterior
    if plan.operation is Operation.EVIDENCE_CHECK or not plan.sampled_rules:
        return None
    if isinstance(posterior, MixedPosterior) and not posterior.solver:
        return "the discrete unknowns have too many joint states, or the reals are not Gaussian given them"
    if not posterior.objective.is_quadratic:
        return "the posterior of the reals is not Gaussian, so it has no closed form"
    if plan.operation is Operation.SAMPLES:
        return None
    if posterior.relevant.is_affine[plan.sampled_rules[0].variables].all() and not (
        posterior.has_events or not posterior.is_gaussian or posterior.fit.is_direct
    ):
        return f"the Cholesky factor is too large, so at most {_MAX_ITERATIVE_VARIANCES} variances can be exact"
    name = posterior.network.format_variable_name(plan.sampled_rules[0].variables[0])
    cause = "given a condition on reals" if posterior.has_events else "as it is not linear in normal variables"
    return f"{name} has no closed form, {cause}"


@limit_blas_threads()
def compute_marginals(plan: ContinuousPlan) -> ContinuousResult:
    """Run `plan`, which is for `Operation.MARGINALS`."""
    posterior, draw_count = plan.posterior, 0
    parts: list[MarginalPart] = [form.compute_marginals() for form in plan.closed_forms if len(form.variables)]
    counting_groups, rules = create_counting_groups(posterior, plan.sampled_rules)
    groups = [create_enumerated_group(posterior, rule) or create_feature_group(posterior, rule) for rule in rules]
    # Each of these reads few latents, so stratified draws meet the tolerance long before those of the others do.
    stratified: list[FeatureGroup] = [*counting_groups] if posterior.is_gaussian else []
    groups += [group for group in counting_groups if group not in stratified]
    # Independent draws suffice for the probabilities of a Gaussian. A real also needs the checks for heavy tails.
    can_use_sampler = not posterior.has_events and plan.result_label != "approximate"
    controlled = [
        group
        for group in groups
        if can_use_sampler and group.is_regular and (group.is_real or not posterior.is_gaussian)
    ]
    for estimate, members in (
        (estimate_with_control_variates, controlled),
        (estimate_from_draws, [group for group in groups if group not in controlled]),
        (partial(estimate_from_draws, is_stratified=True), stratified),
    ):
        if members:
            estimated_parts, count = estimate(posterior, FeatureSet(posterior, members, plan.targets))
            parts, draw_count = parts + estimated_parts, draw_count + count
    if posterior.has_events and not plan.sampled_rules:
        ContinuousSampler(posterior, ()).draw_codes(1)
    notes = {
        "exact": (),
        "sampled": (f"Sampled {draw_count:,} worlds; each error is half the width of a 95% interval.",),
        "approximate": ("The Gaussian at the mode stands for the posterior. Its error is unknown, and can be large.",),
    }[plan.result_label]
    log_evidence = posterior.compute_log_evidence() if plan.use_all_evidence else None
    return ContinuousResult(posterior.network, parts, plan.result_label, notes, log_evidence)
