"""Exact leave-one-out predictives of a discrete attribute, from one run of any exact engine.

Each observation becomes virtual evidence with the likelihood 1 for its state and ε for every other. A variable's
marginal is then its cavity distribution, the product of all other messages, times that likelihood, so a division
recovers the cavity. The other observations change it by a relative O(ε), far below the precision of a double. No
factor of the model is divided by, so this holds with hard zeros, children and aggregates.
"""

import numpy as np

from prmdb.arrays import BoolArray, IntArray
from prmdb.batching import BatchStack, bisect_batch
from prmdb.compiler.pruning import build_template_graph
from prmdb.engines.results import SparseMarginals, take_instances
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError
from prmdb.planner.planner import require_exact_method, solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb.prediction.observed_rows import ObservedRows
from prmdb.prediction.surprises import SurpriseTable

_EPSILON = 1e-100
# An observation whose other states keep more posterior mass than this is not firm enough for the rest of its component.
_MAX_LEAKED_MASS = 1e-25


def record_cavities(rows: ObservedRows, table: SurpriseTable, settings: EngineSettings) -> None:
    """Record in `table` the observations for which exact inference fits. The others stay pending.

    Retracting observations that have children can make the plan too wide, and the batch is then split.
    """
    settings, batches = require_exact_method(settings), BatchStack([table.get_pending()])
    for batch in batches:
        try:
            is_extreme = _record_batch(rows, table, batch, settings)
        except RefusedError:
            if len(batch) == rows.count and not _is_exact_alone(rows, table, batch, settings):
                return
            # Neighbors widen a plan most, so the halves are random.
            halves = bisect_batch(np.random.default_rng(len(batch)).permutation(batch))
            batches.push_batches(map(np.sort, halves))
            if not halves:
                return
        else:
            batches.push_batches([np.intersect1d(batch[~is_extreme], table.get_pending())])


def _is_exact_alone(rows: ObservedRows, table: SurpriseTable, batch: IntArray, settings: EngineSettings) -> bool:
    """Return whether exact inference fits for one observation of the largest component."""
    labels = rows.component_labels[batch]
    try:
        _record_batch(rows, table, batch[labels == np.bincount(labels).argmax()][:1], settings)
    except RefusedError:
        return False
    return True


def _record_batch(rows: ObservedRows, table: SurpriseTable, batch: IntArray, settings: EngineSettings) -> BoolArray:
    """Record `batch`, except each component that has an observation as improbable as ε. Return the mask of those."""
    with rows.row_table.database.temp_table_scope():
        target = rows.select_target(batch)
        assert target.row_filter
        query = rows.query.soften_observations(rows.template, target.row_filter, _EPSILON)
        graph = build_template_graph(query, [target], use_all_evidence=False)
        _, marginals = solve_marginals(TemplateProblem(graph, settings)).get_marginals(graph.targets[0], None)
    assert isinstance(marginals, SparseMarginals)
    instances = marginals.instance_indices
    is_observed = marginals.state_indices == rows.get_state_indices(marginals.states)[batch][instances]
    is_extreme = np.bincount(instances, marginals.probabilities * ~is_observed, len(batch)) > _MAX_LEAKED_MASS
    weights = marginals.probabilities / np.where(is_observed, 1, _EPSILON)
    marginals = marginals._replace(probabilities=weights / np.bincount(instances, weights)[instances])
    valid = np.arange(len(batch))
    if is_extreme.any():
        labels = rows.component_labels[batch]
        valid = valid[~np.isin(labels, labels[is_extreme])]
    cavities = take_instances(marginals, valid)
    assert isinstance(cavities, SparseMarginals)
    table.record_marginals(batch[valid], cavities, "exact")
    return is_extreme
