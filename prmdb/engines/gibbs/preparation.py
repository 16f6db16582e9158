"""The Gibbs schedule of a ground problem, and the error for a failure of its chains."""

from prmdb.arrays import (
    expand_segments,
)
from prmdb.budget import format_shortage
from prmdb.engines.gibbs.failures import SamplingFailure, build_tolerance_error
from prmdb.engines.problem import GroundProblem
from prmdb.errors import RefusedError, ToleranceError
from prmdb.ir.domains import format_state
lazy from prmdb.engines.gibbs.chains import SamplingOptions
lazy from prmdb.engines.gibbs.schedule import GibbsSchedule, build_schedule


def prepare_sampler(problem: GroundProblem, fix: str) -> tuple[GibbsSchedule, SamplingOptions]:
    """Return the Gibbs schedule and the sampling budget. `fix` is the advice to report if the chains exceed the
    memory.
    """
    settings = problem.settings
    schedule = build_schedule(problem.network, problem.is_relevant, problem.targets, problem.grounding.query_evidence)
    if (required_bytes := schedule.estimate_memory()) > (available_bytes := settings.available_bytes):
        reason = (
            f"the chains for {len(problem.targets):,} variables need {format_shortage(required_bytes, available_bytes)}"
        )
        raise RefusedError("sampling", reason, fix)
    budget = SamplingOptions(
        settings.tolerance,
        settings.get_stage_seconds(),
        settings.seed,
        settings.threads,
        settings.progress,
        settings.aligns_streams,
    )
    return schedule, budget


def build_sampling_error(problem: GroundProblem, failure: SamplingFailure) -> ToleranceError:
    """Build the error for a failure of the chains of `problem`, naming its variable and state."""
    subject = problem.grounding.format_variable_name(failure.variable) if failure.variable >= 0 else ""
    if failure.slot >= 0:
        target_indices, state_indices = expand_segments(problem.network.cardinalities[problem.targets])
        variable = int(problem.targets[target_indices[failure.slot]])
        block, row = (
            problem.grounding.variable_blocks[problem.network.templates[problem.network.template_ids[variable]]],
            problem.network.rows[variable],
        )
        subject = problem.grounding.format_variable_name(variable)
        if block.variables[row] == variable:
            state = block.domains[block.starts[row] + state_indices[failure.slot]]
            subject += f" = {format_state(block.states.values[state])}"
    return build_tolerance_error(failure, subject, problem.settings.tolerance, problem.settings.max_seconds)
