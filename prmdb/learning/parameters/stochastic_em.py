"""Stochastic EM with persistent Gibbs chains, momentum, and Polyak-Ruppert averaging of the later half of the steps."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.budget import check_deadline
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.gibbs.chains import GibbsChains
from prmdb.engines.gibbs.preparation import prepare_sampler
from prmdb.engines.gibbs.program import select_factors
from prmdb.engines.gibbs.sampler import build_sampling_tolerance_error
from prmdb.engines.gibbs.sweeps import SweepRunner
from prmdb.engines.settings import EngineSettings
from prmdb.ground.network import TABLE
from prmdb.learning.parameters.likelihood import estimate_log_likelihoods
from prmdb.learning.parameters.parameters import NamedParameters, ParameterState, solve_newton_step
from prmdb.learning.parameters.problem import LearningProblem, ParameterValues
from prmdb.learning.parameters.remapping import Remapping
from prmdb.learning.parameters.search import EmRun
from prmdb.learning.parameters.timeout import FitTimeout
from prmdb.learning.parameters.warm_start import SavedChainStates, restore_chain_states, save_chain_states
from prmdb_sql.option_names import format_option

_CHAIN_COUNT, _WARMUP_SWEEPS = 4, 20
# The likelihood is estimated from this many batches of samples, whose means give its standard error.
_LIKELIHOOD_BATCHES, _BATCH_SAMPLES = 6, 3
_WORK_PER_STEP, _MIN_SWEEPS, _MAX_SWEEPS, _MAX_ATTEMPTS = 4_000_000, 2, 100, 1000
# As distances, in the standard errors that one observation would leave.
_LINEARIZATION_RADIUS, _MAX_STEP_LENGTH = 0.1, 0.3
# A parameter with fewer observations is too uncertain to need an accurate linearization, so its radius is larger.
_PRECISE_OBSERVATION_COUNT = 400
# The squared distance of a change by the parameter's own size.
_RELATIVE_WEIGHT = 0.4


class _StepPolicy(NamedTuple):
    """The step limits and momentum of a run, which starts with `plain_steps` steps of ordinary EM.

    The run has converged when the mean of the later half of its steps is below `max_drift`, in squared standard errors.
    """

    plain_steps: int
    min_steps: int
    momentum: float
    max_drift: float
    max_steps: int = 5000


# Where most of the information is hidden, as about how fast a hidden value drifts, plain steps are tiny.
_FULL_POLICY = _StepPolicy(2, 60, 0.8, 0.004)
# A run of one chain that never counts as converged, for comparing starts and remappings.
_TRIAL_POLICY = _StepPolicy(6, 0, 0.6, -np.inf, 20)
# For a warm start on slightly more data.
_INCREMENTAL_POLICY, _MAX_INCREMENTAL_GROWTH = _StepPolicy(0, 6, 0.0, 0.2), 1.25


class ChainStates(NamedTuple):
    """Saved chain states for a warm start. `observation_count` is that of the last full fit."""

    states: SavedChainStates
    observation_count: int


class _MonteCarloEStep:
    def __init__(self, learning_problem: LearningProblem, start: ParameterValues, settings: EngineSettings) -> None:
        self.learning_problem, grounding = learning_problem, learning_problem.build_grounding(start)
        network = grounding.network
        is_fitted = np.zeros(len(network.tables), bool)
        is_fitted[learning_problem.get_fitted_cells()] = True
        # Remappings need the counts of a hidden attribute's states, even where its distribution is fixed.
        is_hidden = np.isin(
            network.template_ids, list(map(network.templates.index, learning_problem.find_hidden_templates()))
        ) & (network.cpd_types == TABLE)
        is_counted = (is_fitted[np.maximum(network.offsets, 0)] | is_hidden) & (network.offsets >= 0)
        counted = np.flatnonzero(is_counted & network.find_ancestors(network.observed >= 0))
        edges = (
            concat_ints(network.children, counted),
            concat_ints(network.parents, counted),
            concat_ints(network.strides, np.ones(len(counted))),
        )
        order = np.argsort(edges[0], kind="stable")
        self.families = select_factors(counted, network.offsets, *(column[order] for column in edges))

        problem = build_ground_problem(grounding, concat_ints(self.families.variables), True, settings)
        schedule, self._options = prepare_sampler(problem, f"raise {format_option('memory_limit')}")
        self._schedule = schedule.limit_to_single_draw()._replace(
            sweep_arrays=schedule.limit_to_single_draw().sweep_arrays.disable_totals()
        )
        self.sweeps = int(np.clip(_WORK_PER_STEP // self._schedule.work, _MIN_SWEEPS, _MAX_SWEEPS))
        self.generator = np.random.default_rng(settings.seed)

    def start_chains(self, point: ParameterValues, states: IntArray | None, chain_count: int) -> None:
        """Replace the chains. They start from the rows of `states` in turn, or else at random."""
        schedule = self._schedule.replace_tables(self.learning_problem.build_ground_tables(point))
        starts = None if states is None else states[np.arange(chain_count) % len(states)]
        options = self._options._replace(seed=int(self.generator.integers(2**63)))
        self.chains = chains = GibbsChains(schedule, options, starts, chain_count)
        chains.run_in_parallel(
            lambda chain: chains.advance_chain(chain, _WARMUP_SWEEPS // (1 if states is None else 4), np.zeros(0), True)
        )
        chains.check_states_possible()

    def estimate_objective(self, point: ParameterValues) -> tuple[float, float]:
        """Return the log likelihood plus the log prior at `point`, and its standard error."""
        chains, states, accepted_count = self.chains, [], 0
        chains.schedule = chains.schedule.replace_tables(self.learning_problem.build_ground_tables(point))
        for _ in range(_LIKELIHOOD_BATCHES * _BATCH_SAMPLES):
            check_deadline("fitting")
            accepted_count += chains.advance_chain(0, self.sweeps, np.zeros(0))
            states.append(chains.states[0].copy())
        # Evidence that is enforced by rejection is not among the factors. Its probability is the acceptance rate.
        log_acceptance = np.log((accepted_count + 1) / (len(states) * self.sweeps + 1))
        means = (
            estimate_log_likelihoods(chains.schedule, np.array(states)).reshape(_LIKELIHOOD_BATCHES, -1).mean(axis=1)
        )
        variance = means.var(ddof=1) / len(means) + (1 - np.exp(log_acceptance)) / (accepted_count + 1)
        return float(means.mean() + log_acceptance) + self.learning_problem.compute_log_prior(point), float(
            np.sqrt(variance)
        )

    def estimate_counts(self, point: ParameterValues) -> FloatArray:
        """Advance the chains under `point`, and return the mean count of each cell of the ground tables."""
        chains, cells = self.chains, self.learning_problem.build_ground_tables(point)
        runner = SweepRunner(chains.schedule.replace_tables(cells).sweep_arrays)
        counts, world_counts = np.zeros((chains.count, len(cells))), np.zeros(chains.count)

        def count_chain_cells(chain: int) -> None:
            state, generator = chains.states[chain], chains.generators[chain]
            accepted_count = runner.count_cells(state, self.sweeps, self.families, counts[chain], generator)
            if accepted_count < 0:
                raise ZeroProbabilityError
            world_counts[chain] += accepted_count

        for _ in range(_MAX_ATTEMPTS):
            check_deadline("fitting")
            chains.run_in_parallel(count_chain_cells)
            if world_counts.sum() >= self.sweeps:
                return self.learning_problem.weight_counts(counts.sum(axis=0) / world_counts.sum())
        raise build_sampling_tolerance_error(
            "almost no sampled world satisfies the evidence", "start from parameters that make it likelier"
        )


class _Linearization:
    """A linear approximation of the log probabilities around `anchor`, which avoids a database query in most steps."""

    def __init__(self, parameters: NamedParameters, anchor: ParameterState, cell_counts: FloatArray) -> None:
        self.parameters, self.anchor, self.derivatives = parameters, anchor, parameters.compute_derivatives(anchor)
        counts = parameters.compute_counts(anchor, cell_counts)
        observation_counts = parameters.count_observations(counts)
        scales = np.sqrt(np.clip(_PRECISE_OBSERVATION_COUNT, observation_counts, 10 * observation_counts))
        self._metric = parameters.compute_score(anchor, self.derivatives, counts)[1] / np.outer(scales, scales)
        # Where a distribution nears a limit its information vanishes, though its logs are far from linear.
        self._metric += np.diag(_RELATIVE_WEIGHT / np.maximum(parameters.typical_sizes, abs(anchor.values)) ** 2)

    def compute_length(self, step: FloatArray) -> float:
        return float(np.sqrt(abs(step @ self._metric @ step)))

    def evaluate_values(self, values: FloatArray) -> ParameterState:
        change, logs = values - self.anchor.values, []
        for cpd, anchor_logs, derivatives in zip(self.parameters.cpds, self.anchor.logs, self.derivatives, strict=True):
            shifted_logs = anchor_logs + np.einsum("p,prs->rs", change[cpd.parameter_indices], derivatives)
            logs.append(shifted_logs - np.log(np.exp(shifted_logs).sum(axis=1, keepdims=True)))
        return ParameterState(values, logs)

    def move_to(self, values: FloatArray, cell_counts: FloatArray) -> tuple[_Linearization, ParameterState]:
        """Return the linearization to use at `values`, and its state there. Invalid `values` return to the anchor."""
        if self.compute_length(values - self.anchor.values) <= _LINEARIZATION_RADIUS:
            return self, self.evaluate_values(values)
        parameter_state = self.parameters.evaluate_values(values)
        return (
            (_Linearization(self.parameters, parameter_state, cell_counts), parameter_state)
            if parameter_state
            else (self, self.anchor)
        )


class StochasticOptimizer:
    """Trials use one chain, since chains that label the states differently would average to a fit with no clusters.

    `is_incremental` says that the data has grown so little since `previous` that its fit needs only a few steps.
    """

    def __init__(
        self,
        learning_problem: LearningProblem,
        start: ParameterValues,
        settings: EngineSettings,
        timeout: FitTimeout,
        previous: ChainStates | None,
    ) -> None:
        self._grounding, self._settings, self._timeout = learning_problem.grounding, settings, timeout
        self._sampler, self._previous = _MonteCarloEStep(learning_problem, start, settings), previous
        self._observation_count = int((learning_problem.grounding.network.observed >= 0).sum())
        self.is_incremental = False
        if previous and self._observation_count <= _MAX_INCREMENTAL_GROWTH * previous.observation_count:
            self.is_incremental, self._observation_count = True, previous.observation_count

    def run_first(self, point: ParameterValues) -> EmRun:
        states = restore_chain_states(self._grounding, self._previous.states if self._previous else None)
        return self._run_em(point, states, _INCREMENTAL_POLICY if self.is_incremental else _TRIAL_POLICY)

    def run_start(self, point: ParameterValues) -> EmRun:
        return self._run_em(point, None, _TRIAL_POLICY)

    def run_remapping(self, run: EmRun, remapping: Remapping) -> EmRun:
        assert run.states is not None
        states, variables = run.states[0].copy(), self._grounding.variable_blocks[remapping.template].variables
        variables = variables[(variables >= 0) & (states[variables] >= 0)]
        draws = self._sampler.generator.random((len(variables), 1))
        states[variables] = (draws >= remapping.matrix.cumsum(axis=1)[states[variables], :-1]).sum(axis=1)
        return self._run_em(remapping.point, states[None], _TRIAL_POLICY)

    def run_to_convergence(self, run: EmRun) -> EmRun:
        continued = self._run_em(run.point, run.states, _FULL_POLICY)
        return continued._replace(step_count=run.step_count + continued.step_count)

    def export_chains(self, run: EmRun) -> ChainStates:
        assert run.states is not None
        return ChainStates(save_chain_states(self._grounding, run.states), self._observation_count)

    def _run_em(self, point: ParameterValues, states: IntArray | None, step_policy: _StepPolicy) -> EmRun:
        self._sampler.start_chains(point, states, 1 if step_policy is _TRIAL_POLICY else _CHAIN_COUNT)
        run = _run_steps(self._sampler, point, step_policy, self._settings, self._timeout)
        if self.is_incremental or self._timeout.has_expired:
            return run
        objective, objective_error = self._sampler.estimate_objective(run.point)
        return run._replace(objective=objective, objective_error=objective_error)


def _run_steps(
    sampler: _MonteCarloEStep,
    point: ParameterValues,
    step_policy: _StepPolicy,
    settings: EngineSettings,
    timeout: FitTimeout,
) -> EmRun:
    """Return a run whose objective has not been estimated."""
    learning_problem = sampler.learning_problem
    parameters, tables = learning_problem.parameters, learning_problem.tables
    for step_index in range(step_policy.plain_steps):
        settings.progress(f"fitting, step {step_index + 1}", 0.0)
        point = learning_problem.run_m_step(point, counts := sampler.estimate_counts(point))
        if timeout.finish_iteration():
            return EmRun(point, counts, -np.inf, step_index + 1, False, states=sampler.chains.get_final_states())

    counts = sampler.estimate_counts(point)
    linearization, velocity = _Linearization(parameters, point.parameter_state, counts), np.zeros(len(parameters.names))
    # Running totals of the values and the tables' probabilities, and of the steps that plain EM would have taken.
    value_sums, step_sums = [np.zeros(len(point.to_vector()))], [np.zeros(len(point.to_vector()))]
    mean_counts, has_converged = np.zeros(len(learning_problem.grounding.network.tables)), False
    for step_index in range(1, step_policy.max_steps):
        settings.progress(f"fitting, step {step_policy.plain_steps + step_index}", 0.0)
        counts = sampler.estimate_counts(point)
        mean_counts += (counts - mean_counts) * 2 / (step_index + 1)
        gradient, information = parameters.compute_score(
            point.parameter_state, linearization.derivatives, parameters.compute_counts(point.parameter_state, counts)
        )
        step, entries = solve_newton_step(information, gradient), learning_problem.maximize_entries(counts)
        step_sums.append(step_sums[-1] + np.concatenate([step, np.exp(entries) - np.exp(point.entries)]))
        velocity = step_policy.momentum * velocity + step
        velocity *= _MAX_STEP_LENGTH / max(linearization.compute_length(velocity), _MAX_STEP_LENGTH)
        proposed_values = point.parameter_state.values + velocity
        linearization, parameter_state = linearization.move_to(proposed_values, counts)
        velocity *= np.array_equal(parameter_state.values, proposed_values)
        point = ParameterValues(parameter_state, entries)
        value_sums.append(value_sums[-1] + np.concatenate([parameter_state.values, np.exp(entries)]))

        parameter_step, probabilities = np.split(_average_later_half(step_sums), [len(velocity)])
        entry_counts = tables.sum_cells(mean_counts) + tables.prior
        drift = parameter_step @ information @ parameter_step + probabilities**2 @ (
            tables.sum_rows(entry_counts) ** 2 / entry_counts
        )
        has_converged = step_index >= step_policy.min_steps and float(drift) < step_policy.max_drift * (
            1 + len(step_sums[0]) / 10
        )
        if has_converged or timeout.finish_iteration():
            break
    values, probabilities = np.split(_average_later_half(value_sums), [len(velocity)])
    point = ParameterValues(
        parameters.evaluate_values(values) or linearization.anchor, tables.compute_log_probabilities(probabilities)
    )
    step_count = step_policy.plain_steps + len(step_sums) - 1
    return EmRun(point, mean_counts, -np.inf, step_count, has_converged, states=sampler.chains.get_final_states())


def _average_later_half(totals: list[FloatArray]) -> FloatArray:
    """Return the mean of the later half of a sequence, from its running `totals`."""
    half = (len(totals) - 1) // 2
    return (totals[-1] - totals[half]) / (len(totals) - 1 - half)
