"""An estimate of the log likelihood from the states of one Gibbs chain, for comparing local optima.

log p(x) = E[log p(x, z)] + H(z | x). The entropy is replaced by the sum of each variable's entropy given the others.
The result is exact where the variables of the core are independent given the data, and otherwise somewhat low. Its
Monte Carlo error is small, because the two terms cancel in each sample.
"""

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, factorize_rows, sum_by_index
from prmdb.engines.elimination.numpy_executor import run_forward_pass
from prmdb.engines.gibbs.schedule import GibbsSchedule


def estimate_log_likelihoods(schedule: GibbsSchedule, states: IntArray) -> FloatArray:
    """Return one estimate for each row of `states`, which are samples from a chain that runs `schedule`."""
    core, variable_count = schedule.core, len(schedule.core.cardinalities)
    is_constraint = core.solved_variables >= 0
    is_sampled = np.isin(np.arange(variable_count), np.setdiff1d(schedule.moved, core.solved_variables))
    # The conditional of a variable that a deterministic rule reads is not in the factors: its marginal is used instead.
    rule_inputs = concat_ints(
        core.variables[is_constraint[core.factors]], schedule.sweep_arrays.derived.parents.variables
    )
    is_rule_input = np.isin(np.arange(variable_count), rule_inputs)
    input_states = states[:, is_sampled & is_rule_input]
    marginal_terms = [np.log((input_states == state).mean(axis=0)).sum() for state in input_states]

    schedule = schedule._replace(core=core.select_factors(~is_constraint))
    log_scale = run_forward_pass(schedule.plan, core.tables[: schedule.plan.first_message_offset]).log_scale
    return log_scale + _compute_log_ratios(schedule, states, is_sampled & ~is_rule_input) - marginal_terms


def _compute_log_ratios(schedule: GibbsSchedule, states: IntArray, is_included: BoolArray) -> FloatArray:
    """Return each state's log weight, less the log conditional probability of each included variable."""
    core, variable_count = schedule.core, len(is_included)
    edges = np.flatnonzero(is_included[core.variables])
    # Two edges from one factor to one variable act as a single edge with the sum of their strides.
    representatives, codes = factorize_rows([core.factors[edges], core.variables[edges]], len(edges))
    strides, edges = sum_by_index(codes, core.strides[edges], len(representatives)), edges[representatives]
    factors, variables = core.factors[edges], core.variables[edges]
    cardinalities, log_ratios = core.cardinalities[variables], []
    for state in states:
        indices = core.offsets + sum_by_index(core.factors, core.strides * state[core.variables], len(core.offsets))
        current_logs, first_indices = core.tables[indices], indices[factors] - strides * state[variables]
        edge_logs, log_totals = current_logs[factors], np.full(variable_count, -np.inf)
        for candidate in range(cardinalities.max(initial=0)):
            logs = core.tables[first_indices + strides * np.minimum(candidate, cardinalities - 1)]
            changes = np.bincount(variables, logs - edge_logs, variable_count)
            log_totals = np.logaddexp(log_totals, np.where(candidate < core.cardinalities, changes, -np.inf))
        log_ratios.append(current_logs.sum() + (log_totals[is_included].sum() if len(edges) else 0))
    return np.array(log_ratios)
