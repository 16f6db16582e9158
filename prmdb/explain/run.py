"""The `explain` command: a posterior, its most influential observations, and the most informative variables to
observe.
"""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from prmdb.arrays import concat_ints
from prmdb.compiler.generic_parts import GenericParts
from prmdb.compiler.instances import SelectionMode
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.results import NumericSummary, SparseMarginals
from prmdb.engines.settings import EngineSettings, resolve_settings
from prmdb.errors import QuestionError, format_list
from prmdb.explain.context import ExplanationContext
from prmdb.explain.effect_table import EffectTable
from prmdb.explain.leave_one_out import LeaveOneOutEffects
from prmdb.explain.observations import RelevantObservations
from prmdb.explain.paths import format_trails
from prmdb.explain.terms import build_term_columns
from prmdb.explain.value_of_information import (
    InformationGain,
    InformationGainRanking,
    find_candidate_attributes,
    get_method_labels,
)
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.options import InferenceOptions, QueryModifiers, check_integer
from prmdb.output.result import Result
from prmdb.output.row_columns import RowColumns
from prmdb.planner.generic_queries import choose_templates_or_tabling
from prmdb.planner.planner import (
    get_discrete_settings,
    get_follow_up_settings,
    reject_sql_executor,
    solve_ground_marginals,
)
from prmdb.session import Project, compile_query
from prmdb_sql.option_names import format_option
lazy from prmdb.engines.tabling.query import TabledPosterior
lazy from prmdb.explain.continuous.context import ContinuousContext
lazy from prmdb.explain.continuous.effects import ContinuousEffects
lazy from prmdb.explain.continuous.information import ContinuousRanking
lazy from prmdb.explain.tabled import TabledExplanation

type _Explanation = tuple[
    SparseMarginals | NumericSummary, str, EffectTable, InformationGainRanking | ContinuousRanking
]

# Only the explanation of a real has these columns, and only that of a regression has `effect`.
_SUMMARY_COLUMNS = ("mean", "sd", "lower", "upper")
_NUMERIC_COLUMNS = ("baseline", "probability", "delta", *_SUMMARY_COLUMNS, "bits", "effect", "error")
_COLUMNS = ("kind", "variable", "value", "state", *_NUMERIC_COLUMNS, "method", "path")
_DEFAULT_TOP = 10


def explain(
    project: Project,
    expressions: Sequence[str],
    modifiers: QueryModifiers,
    options: InferenceOptions,
    top: int | None = None,
    candidates: Sequence[str] = (),
    *,
    with_: Sequence[str] = (),
) -> Result:
    """Explain the posterior of the single expression in `expressions`.

    The result has that posterior, the `top` observations whose removal changes it most, and the `top` unobserved
    variables with the highest information gain, among `candidates` if any are given. `with_` are plain columns to add.
    """
    settings, top = resolve_settings(options), _DEFAULT_TOP if top is None else top
    check_integer("top", top)
    reject_sql_executor(options, "explain")
    with project.connect_source(options) as source:
        query = compile_query(source, project.model, modifiers, selection_mode=SelectionMode.TOTAL)
        explain_templates = partial(_explain_templates, query, expressions, modifiers, settings, top, candidates, with_)
        if with_ or len(expressions) != 1:
            return explain_templates()
        outcome = choose_templates_or_tabling(query.compiled_model, expressions, modifiers, settings, explain_templates)
        if isinstance(outcome, Result):
            return outcome
        return _explain_tabled(query, outcome.posteriors[0], modifiers, settings, top, candidates)


def _explain_tabled(
    query: CompiledQuery,
    baseline: TabledPosterior,
    modifiers: QueryModifiers,
    settings: EngineSettings,
    top: int,
    candidates: Sequence[str],
) -> Result:
    """Explain the `baseline` posterior from tabled evaluation. See `explain`."""
    explanation = TabledExplanation(query.compiled_model, baseline, modifiers, settings)
    parts = None if candidates else GenericParts(query)
    targets = parts.compile_targets() if parts else map(query.compile_target, candidates)
    names = [target.text for target in targets if candidates or not target.model_class]
    columns = _concatenate_columns(
        [
            _build_answer_columns(*baseline),
            *explanation.build_leave_one_out_columns(top),
            _build_information_gain_columns(explanation.rank_candidates(names, top)),
        ]
    )
    count_note = _format_observation_count(len(modifiers.given) + len(modifiers.likelihood))
    return Result(columns, (count_note, *explanation.notes, *(parts.notes if parts else ())))


def _explain_templates(
    query: CompiledQuery,
    expressions: Sequence[str],
    modifiers: QueryModifiers,
    settings: EngineSettings,
    top: int,
    candidates: Sequence[str],
    with_: Sequence[str],
) -> Result:
    """Compile the single one of `expressions` to factor templates, and explain it on their grounding."""
    target = _resolve_single_target(query, expressions)
    named_candidates = [query.compile_target(text) for text in dict.fromkeys(candidates)]
    row_columns = RowColumns(query, with_, expressions=(*expressions, *candidates))
    parts = GenericParts(query)
    context = ExplanationContext(query, target, settings)
    explain_target = _explain_continuous if context.graph.has_reals else _explain_discrete
    answer, method, effects, ranking = explain_target(
        context, named_candidates or [*find_candidate_attributes(context), *parts.compile_targets()], top
    )
    columns = _concatenate_columns(
        [
            _build_answer_columns(target, answer, method),
            *build_term_columns(query, context.target, answer, top, settings),
            _build_leave_one_out_columns(effects, target, top, modifiers),
            _build_information_gain_columns(ranking.best),
        ]
    )
    result = row_columns.add_to(Result(columns))
    has_only_terms = "effect" in columns and not effects.observations.count
    notes = [*([] if has_only_terms else _format_notes(effects)), *ranking.notes, *(() if candidates else parts.notes)]
    if "sampled" in columns["method"]:
        notes.append("Where sampled, each error is half the width of a 95% interval: of the delta, or of the bits.")
    if "approximate" in columns["method"]:
        notes.append("Where approximate, the Gaussian at the mode stands for the posterior, with an unknown error.")
    return result._replace(notes=tuple(notes))


def _get_baseline_settings(settings: EngineSettings) -> EngineSettings:
    """Leave half of the squared tolerance for the other side of a delta that is sampled independently."""
    return settings._replace(tolerance=settings.tolerance / math.sqrt(2))


def _explain_discrete(context: ExplanationContext, candidates: list[QueryTarget], top: int) -> _Explanation:
    if context.query.skeleton.model.find_real_attribute():
        context.settings = get_discrete_settings(context.settings)
    settings = context.settings
    baseline = context.ground_baseline()
    problem = baseline.build_problem(_get_baseline_settings(settings))
    answers = solve_ground_marginals(problem)
    answer = answers.get_row_marginals(context.target.template, concat_ints(baseline.row))
    trails = baseline.find_active_trails()
    observations = RelevantObservations(trails, context.query)
    effects = LeaveOneOutEffects(context, observations, answer, answers.is_sampled)
    candidates = candidates if len(problem.targets) else []
    real_candidates = list(filter(context.needs_reals, candidates))
    candidates = [
        candidate for candidate in candidates if candidate.text not in {real.text for real in real_candidates}
    ]
    ranking = InformationGainRanking(context, candidates, get_follow_up_settings(settings, answers), top)
    if real_candidates:
        real_ranking = ContinuousRanking(ContinuousContext(context, real_candidates), top)
        ranking.best = sorted([*ranking.best, *real_ranking.best], key=lambda gain: -gain.bits)[:top]
        ranking.notes += real_ranking.notes
    trails.weight_by_information(ranking.bits)
    return answer, answers.method, effects, ranking


def _explain_continuous(context: ExplanationContext, candidates: list[QueryTarget], top: int) -> _Explanation:
    grounded = ContinuousContext(context, candidates)
    answer = grounded.compute_answer(grounded.network, _get_baseline_settings(context.settings))
    ranking = ContinuousRanking(grounded, top)
    return answer.marginals, answer.result_label, ContinuousEffects(grounded, answer, top), ranking


def _resolve_single_target(query: CompiledQuery, expressions: Sequence[str]) -> QueryTarget:
    if len(expressions) != 1:
        problem = f"it explains one answer, and there are {len(expressions)} expressions"
        raise QuestionError(
            "explain", problem, "pass one expression, such as Class[key].attribute or a pair in brackets"
        )
    target = query.compile_target(expressions[0])
    if target.model_class:
        problem = f"it has an answer for each row of {target.model_class.name}, and only one can be explained"
        raise QuestionError(f"explain {target.text}", problem, f"name a row, as in {target.model_class.name}[key]")
    return target


def _build_answer_columns(target: QueryTarget, answer: SparseMarginals | NumericSummary, method: str) -> dict[str, Any]:
    columns = {"kind": "answer", "variable": target.text, "error": answer.errors, "method": method}
    if isinstance(answer, NumericSummary):
        return columns | dict(zip(_SUMMARY_COLUMNS, answer, strict=False))
    states = [format_state(answer.states.values[state_index]) for state_index in answer.state_indices]
    return columns | {"state": states, "probability": answer.probabilities}


def _build_leave_one_out_columns(
    effects: EffectTable, target: QueryTarget, top: int, modifiers: QueryModifiers
) -> dict[str, Any]:
    """Build the rows of the `top` observations, ranked by the total variation distance that their removal causes, or
    for a real by the change of its mean.
    """
    observations, states = effects.observations, effects.states
    distances = abs(effects.deltas).sum(axis=1)
    # A sampled delta is exactly 0 if no world in which the observation matters was drawn, so its error is reported.
    may_matter = (distances > 0) | (effects.is_sampled & effects.errors.any(axis=1))
    may_matter |= ~np.isclose(effects.spreads, effects.baseline_spread, 1e-9, 0, equal_nan=True).all(axis=1)
    distances = np.nan_to_num(distances)
    observation_ids = np.argsort(-np.round(distances / (distances.max(initial=0) or 1), 9), kind="stable")
    observation_ids = observation_ids[may_matter[observation_ids]][:top]
    names, paths = format_trails(observations.trails, observations.find_nearest_vertices(observation_ids))
    # A result is the same in both front ends, so query evidence is always labelled by its flag.
    labels_by_location = {
        format_option(keyword, text): f"--{keyword} {text}"
        for keyword, texts in modifiers._asdict().items()
        for text in texts
    }
    for template, _, row_observation_ids in observations.group_by_template(
        observation_ids[observation_ids >= observations.stored_count]
    ):
        names[int((observation_ids == row_observation_ids[0]).argmax())] = labels_by_location.get(
            template.location, template.location
        )
    methods = get_method_labels(effects.is_sampled[observation_ids], effects.errors[observation_ids].any(axis=1))
    errors = effects.errors[observation_ids] * (np.nan if effects.is_approximate else 1)
    by_observation = {
        "variable": names,
        "value": observations.get_value_labels(observation_ids),
        "path": paths,
        "method": ["approximate"] * len(names) if effects.is_approximate else methods.tolist(),
    }
    if len(effects.baseline_spread):
        deltas = effects.deltas[observation_ids, 0]
        summary = dict(
            zip(_SUMMARY_COLUMNS, (effects.baseline + deltas, *effects.spreads[observation_ids].T), strict=True)
        )
        return (
            {"kind": "without", "baseline": effects.baseline, "delta": deltas, "error": errors[:, 0]}
            | summary
            | by_observation
        )
    order = list(range(len(states)))
    if all(isinstance(state, Number) for state in states if state is not None):
        order.sort(key=lambda index: math.inf if states[index] is None else states[index])
    baseline, cells = effects.baseline[order], np.ix_(observation_ids, concat_ints(order))
    deltas, is_declared = effects.deltas[cells], target.template.declared_states is not None
    rows, columns = np.nonzero((baseline > 0) | (deltas > 0) | is_declared)
    probabilities = np.clip(baseline + deltas, 0, 1)
    return {
        "kind": "without",
        **{name: np.array(texts, object)[rows] for name, texts in by_observation.items()},
        "state": np.array([format_state(states[index]) for index in order], object)[columns],
        "baseline": baseline[columns],
        "probability": probabilities[rows, columns],
        "delta": deltas[rows, columns],
        "error": errors[:, order][rows, columns],
    }


def _build_information_gain_columns(gains: list[InformationGain]) -> dict[str, Any]:
    return {
        "kind": "next",
        "variable": [gain.name for gain in gains],
        "bits": [gain.bits for gain in gains],
        "error": [gain.error for gain in gains],
        "method": [gain.result_label for gain in gains],
        "path": [gain.path for gain in gains],
    }


def _concatenate_columns(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate `parts` by column. A column that a part lacks is NULL in its rows."""
    columns = {}
    absent_names = {*_SUMMARY_COLUMNS, "effect"}.difference(*parts)
    for name in (name for name in _COLUMNS if name not in absent_names):
        dtype = float if name in _NUMERIC_COLUMNS else object
        cells = (np.broadcast_to(np.array(part.get(name), dtype), len(part["error"])) for part in parts)
        columns[name] = np.concatenate(list(cells))
    return columns


def _format_observation_count(count: int) -> str:
    return f"{count:,} observation{'s' * (count != 1)} can bear on this answer."


def _format_notes(effects: EffectTable) -> list[str]:
    notes, unranked_count = [_format_observation_count(effects.observations.count)], int(effects.is_unranked.sum())
    if unranked_count:
        reasons = " ".join(f"{reasons[0]}." for reasons in effects.failure_reasons.values())
        notes.append(
            f"Not ranked: {unranked_count:,} of {format_list(effects.failure_reasons)}, since forgetting "
            f"fails. {reasons}"
        )
    return notes
