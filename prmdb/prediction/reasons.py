"""`predict --reasons`: the terms of a `regression` that move each row's prediction most."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prmdb.arrays import BoolArray, IntArray
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.settings import EngineSettings
from prmdb.errors import QuestionError
from prmdb.explain.contributions import compute_contributions, format_contribution_notes, list_regressions, rank_terms
from prmdb.ir.domains import format_state
from prmdb.ir.templates import FactorTemplate
from prmdb.model.states import is_boolean
from prmdb.options import check_integer
from prmdb_sql.option_names import format_option, quote_option


def check_reasons(query: CompiledQuery, template: FactorTemplate, count: int, states: Sequence[str]) -> None:
    """Raise `QuestionError` unless `template` can have `count` reasons for `states`."""
    check_integer("reasons", count, example=3)
    if template.cpd is not template.original.cpd:
        problem, fix = f"{quote_option('do')} sets {template}", "leave out one of the two"
    elif not list_regressions(query, template):
        problem = f"reasons are the terms of a `regression`, and no known class of a row gives {template} a fitted one"
        fix = "use explain on one row, which ranks the observations"
    elif states and len(set(states)) == len(template.declared_states or ()):
        problem, fix = "the states are certain, since they are all that there are", "leave out a state"
    else:
        return
    raise QuestionError(format_option("reasons"), problem, fix)


def build_reason_columns(
    query: CompiledQuery,
    template: FactorTemplate,
    rows: IntArray,
    count: int,
    states: Sequence[str],
    predicted_states: Sequence[Any],
    settings: EngineSettings,
) -> tuple[dict[str, Any], list[str]]:
    """Return the columns of the `count` largest contributions on `rows`, and notes.

    They are to the log odds of `states`: by default of true, or else of each row's entry in `predicted_states`.
    """
    is_chosen = _choose_states(template, states, predicted_states)
    contributions = compute_contributions(query, template, rows, is_chosen, settings)
    columns, indices = {}, np.arange(len(rows))
    for rank, terms in enumerate(rank_terms(contributions).T[:count], 1):
        effects = contributions.effects[indices, terms]
        columns[f"reason_{rank}"] = np.where(np.isnan(effects), np.array(None), contributions.labels[indices, terms])
        columns[f"effect_{rank}"] = effects
    return columns, format_contribution_notes(contributions)


def _choose_states(template: FactorTemplate, states: Sequence[str], predicted_states: Sequence[Any]) -> BoolArray:
    declared_states = template.declared_states or ()
    labels = np.array(list(map(format_state, declared_states)), object)
    if states or not declared_states or is_boolean(declared_states):
        return np.tile(np.isin(labels, list(states or ["true"])), (len(predicted_states), 1))
    return np.array(list(map(format_state, np.asarray(predicted_states).tolist())), object)[:, None] == labels
