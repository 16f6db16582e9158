"""The rows of an explanation that list the terms of its target's `regression`."""

from typing import Any

import numpy as np

from prmdb.compiler.query import CompiledQuery
from prmdb.engines.results import NumericSummary, SparseMarginals
from prmdb.engines.settings import EngineSettings
from prmdb.explain.contributions import compute_contributions, list_regressions, rank_terms
from prmdb.ground.row_tables import RowTable
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.model.states import is_boolean


def build_term_columns(
    query: CompiledQuery,
    target: QueryTarget,
    answer: SparseMarginals | NumericSummary,
    top: int,
    settings: EngineSettings,
) -> list[dict[str, Any]]:
    """Return the columns of the `top` largest terms on the row of `target`, or nothing if it has no regression.

    The effects are on the mean of a real, and otherwise on the log odds of true or of the most probable state.
    """
    template, states = target.template, target.template.declared_states or ()
    if not (target.row_filter and list_regressions(query, template)):
        return []
    row_table = RowTable(query.skeleton.database, template.relation, [target.row_filter], None)
    rows, label = np.flatnonzero(row_table.evaluate_predicate(target.row_filter)), None
    if isinstance(answer, SparseMarginals):
        mode = answer.states.values[answer.state_indices[answer.probabilities.argmax()]]
        label = format_state(is_boolean(states) or mode)
    is_chosen = np.array([[format_state(state) == label for state in states]], bool)
    contributions = compute_contributions(query, template, rows, is_chosen, settings)
    terms = rank_terms(contributions)[0, :top]
    terms = terms[~np.isnan(contributions.effects[0, terms])]
    columns = {
        "kind": "term",
        "variable": contributions.labels[0, terms],
        "state": label,
        "effect": contributions.effects[0, terms],
        "error": contributions.errors[0, terms],
        "method": np.array(contributions.methods, object)[terms],
    }
    return [columns] if len(terms) else []
