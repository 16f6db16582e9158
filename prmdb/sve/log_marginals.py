"""The log marginals of a class network, including those that are below the range of a double."""

import math
from contextlib import suppress

import numpy as np

from prmdb.arrays import concat_ranges, factorize_keys
from prmdb.engines.base import Unsupported
from prmdb.engines.elimination.engine import plan_ground_elimination
from prmdb.engines.elimination.numpy_executor import compute_log_marginals
from prmdb.engines.problem import GroundProblem
from prmdb.engines.results import GroundResult, SparseMarginals, collect_domain_entries
from prmdb.ground.network import TABLE
from prmdb.ir.templates import FactorTemplate
from prmdb.sve.underflow import MIN_RELIABLE_PROBABILITY


def collect_log_marginals(
    problem: GroundProblem, result: GroundResult, template: FactorTemplate, row_count: int
) -> SparseMarginals:
    """Return the marginals of `template` in the `result` of `problem`, with logs as their `probabilities`."""
    rows = np.arange(row_count)
    entries = collect_domain_entries(problem.grounding, template, rows, result.read_marginals)
    with np.errstate(divide="ignore"):
        log_probabilities = np.log(entries.probabilities)
    block = problem.grounding.variable_blocks[template].select_rows(rows)
    variables = block.variables[entries.instance_indices]
    is_small = (entries.probabilities < MIN_RELIABLE_PROBABILITY) & np.isin(variables, problem.targets)
    if is_small.any() and _bound_log_probability(problem, row_count) < math.log(MIN_RELIABLE_PROBABILITY):
        # A class that only another engine can solve keeps that engine's precision.
        with suppress(Unsupported):
            log_marginals = compute_log_marginals(*plan_ground_elimination(problem).run_forward_pass())
            cells = concat_ranges(result.marginals.starts[block.variables], block.sizes)
            log_probabilities[is_small] = log_marginals[cells[is_small]]
    return entries._replace(probabilities=log_probabilities).select_entries(np.flatnonzero(log_probabilities > -np.inf))


def _bound_log_probability(problem: GroundProblem, row_count: int) -> float:
    """Return a lower bound on the log probability of any possible world of one of the `row_count` rows."""
    network = problem.network
    variables = np.flatnonzero(problem.is_relevant & (network.cpd_types == TABLE))
    offsets, template_ids = network.offsets[variables].clip(0), network.template_ids[variables]
    representatives, table_ids = factorize_keys(offsets)
    minima = np.minimum.reduceat(np.where(network.tables > -np.inf, network.tables, 0), offsets[representatives])
    template_minima = np.zeros(len(network.templates))
    np.minimum.at(template_minima, template_ids, minima[table_ids])
    return float(template_minima @ np.ceil(np.bincount(template_ids, minlength=len(template_minima)) / row_count))
