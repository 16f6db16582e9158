"""Value of information: unobserved attributes, ranked by their mutual information with the target."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, IntColumnsBuilder
from prmdb.batching import BatchStack
from prmdb.engines.elimination.conflicts import ZeroProbabilityError, explain_conflict
from prmdb.engines.settings import EngineSettings
from prmdb.errors import format_list
from prmdb.explain.active_trails import ActiveTrails
from prmdb.explain.context import RECOVERABLE_ERRORS, ExplanationContext, GroundedQuery, format_error_reason
from prmdb.explain.mutual_information import compute_mutual_information
from prmdb.explain.paths import format_trails
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import FactorTemplate, find_ancestors

# Less mutual information than this is rounding error.
MIN_BITS = 1e-12


class InformationGain(NamedTuple):
    """A candidate variable, its mutual information with the target, and the active trail between them, if known."""

    name: str
    bits: float
    error: float
    result_label: str
    path: str | None


def find_candidate_attributes(context: ExplanationContext) -> list[QueryTarget]:
    """Return the attributes that the query depends on and their descendants, except fully observed ones."""
    graph, attributes = context.graph, list(context.query.get_attributes().values())
    templates = [*attributes, *context.query.binder.shared_templates.values()]
    parents = {
        template: [parent for parent in template.get_parent_templates() if parent not in graph.fully_observed]
        for template in templates
    }
    unknown = set(graph.templates) - graph.fully_observed
    # What is read of a generic instance has no parents until a network needs it, so it may depend on anything.
    ancestors_by_template = {
        template: find_ancestors(parents, [template]) for template in attributes if template not in graph.fully_observed
    }
    linked = (
        template
        for template, template_ancestors in ancestors_by_template.items()
        if any(ancestor in unknown or ancestor not in parents for ancestor in template_ancestors)
    )
    return [QueryTarget(str(template), template, None) for template in linked if template.is_attribute]


class InformationGainRanking:
    """Ranks candidate attributes by information gain.

    Attributes:
        best: The `top` variables with the highest gain.
        notes: Messages about the candidates that could not be ranked.
        bits: The gain by template and row.
    """

    def __init__(
        self, context: ExplanationContext, candidates: Sequence[QueryTarget], settings: EngineSettings, top: int
    ) -> None:
        self.settings, self.top = settings, top
        self.bits: dict[FactorTemplate, FloatArray] = {}
        gains: list[InformationGain] = []
        failures: dict[str, list[str]] = {}
        pending = BatchStack([list(candidates)])
        # Bisect a failing batch, so that one candidate that is too wide or invalid does not affect the others.
        for batch in pending:
            try:
                with context.query.skeleton.database.temp_table_scope():
                    gains += self._rank_candidates(context.ground_with_targets(batch))
            except RECOVERABLE_ERRORS as error:
                if batch[1:]:
                    pending.push_batches([batch[: len(batch) // 2], batch[len(batch) // 2 :]])
                else:
                    failures.setdefault(format_error_reason(error), []).append(batch[0].text)
        other_gains = (gain for gain in gains if gain.name != context.target.text)
        self.best = select_top_gains(other_gains, top)
        self.notes = format_unranked_notes(failures)

    def _rank_candidates(self, grounded_query: GroundedQuery) -> list[InformationGain]:
        grounding, trails = grounded_query.grounding, grounded_query.find_active_trails()
        vertices, variables = _find_unobserved_candidates(grounded_query, trails)
        if not len(vertices):
            return []
        problem = grounded_query.build_problem(self.settings, variables)
        try:
            result = compute_mutual_information(problem, grounded_query.variable)
        except ZeroProbabilityError:
            raise explain_conflict(grounding, problem.is_relevant) from None
        by_variable = np.full(len(grounding.network.cardinalities) + 1, np.nan)
        by_variable[problem.targets] = np.maximum(result.bits, result.errors)
        templates = (candidate.template for candidate in grounded_query.graph.targets[1:])
        self.bits |= {
            template: by_variable[grounding.variable_blocks[template].variables[:-1]] for template in templates
        }
        trails.weight_by_information(self.bits)

        bits, errors = (values[np.searchsorted(problem.targets, variables)] for values in (result.bits, result.errors))
        methods = get_method_labels(result.is_sampled, errors > 0)
        return build_information_gains(trails, vertices, bits, errors, methods, self.top)


def select_top_gains(gains: Iterable[InformationGain], top: int) -> list[InformationGain]:
    """Return the `top` of `gains` by their bits. Gains that differ only by rounding keep their order."""
    return sorted(gains, key=lambda gain: -round(gain.bits, 12))[:top]


def format_unranked_notes(failures: dict[str, list[str]]) -> list[str]:
    """Return a note for each reason in `failures`, with the names of the candidates that failed for it."""
    return [f"What {format_list(names)} would tell is not known. {reason}." for reason, names in failures.items()]


def get_method_labels(is_sampled: Any, has_error: Any) -> np.ndarray:
    return np.where(is_sampled, "sampled", np.where(has_error, "bounded", "exact"))


def build_information_gains(
    trails: ActiveTrails, vertices: IntArray, bits: FloatArray, errors: FloatArray, methods: np.ndarray, top: int
) -> list[InformationGain]:
    """Return the gains of the `top` of `vertices`, with which the other arrays are aligned."""
    best = np.argsort(-np.round(bits, 12), kind="stable")[:top]
    best = best[bits[best] > MIN_BITS]
    names, paths = format_trails(trails, vertices[best])
    return [
        InformationGain(name, float(bits[index]), float(errors[index]), str(methods[index]), path)
        for index, name, path in zip(best, names, paths, strict=True)
    ]


def _find_unobserved_candidates(grounded_query: GroundedQuery, trails: ActiveTrails) -> tuple[IntArray, IntArray]:
    """Return the vertices and variables of the unobserved candidates that are d-connected to the target,
    nearest first.
    """
    grounding, columns = grounded_query.grounding, IntColumnsBuilder()
    for candidate in grounded_query.graph.targets[1:]:
        template = candidate.template
        rows = trails.find_connected_rows(template, observed=False)
        rows = rows[grounding.row_tables[template.relation].evaluate_predicate(candidate.row_filter)[rows]]
        columns.append_batch(
            vertex=trails.get_vertices(template, rows), variable=grounding.variable_blocks[template].variables[rows]
        )
    is_unobserved = (np.append(grounding.network.observed, 0)[columns["variable"]] < 0) & (
        columns["vertex"] != trails.target
    )
    vertices, variables = columns["vertex"][is_unobserved], columns["variable"][is_unobserved]
    # Of the attributes that are one variable under several names, the nearest stands for all.
    order = np.argsort(trails.distances[:, vertices].min(axis=0), kind="stable")
    order = order[np.sort(np.unique(variables[order], return_index=True)[1])]
    return vertices[order], variables[order]
