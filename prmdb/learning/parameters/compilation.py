"""Compiles and grounds a model with its learnable values marked, to obtain a `LearningProblem`."""

from collections.abc import Sequence
from typing import Any

from prmdb.compiler.instances import SelectionMode
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.settings import EngineSettings
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.ir.partition import split_discrete_part
from prmdb.learning.parameters.inlining import inline_values
from prmdb.learning.parameters.marking import is_learnable, mark_tables
from prmdb.learning.parameters.problem import LearningProblem
from prmdb.model.spec import ModelSpec
from prmdb.options import QueryModifiers
from prmdb.planner.problem import check_and_ground
from prmdb.session import compile_query
from prmdb.source.open_source import Source


def compile_for_learning(source: Source, model: ModelSpec) -> CompiledQuery:
    """Compile `model` with its learnable values marked.

    Generic instances are unrolled, since marginalizing one to its interface would hide the parameters that it uses.
    """
    return compile_fitted_model(source, mark_tables(model))


def compile_fitted_model(source: Source, model: ModelSpec) -> CompiledQuery:
    """Compile `model` with its values as written, to the same attributes as `compile_for_learning` gives."""
    return compile_query(
        source,
        model,
        QueryModifiers(),
        unroll=is_learnable(model),
        selection_mode=SelectionMode.LEARNING,
    )


def build_discrete_graph(query: CompiledQuery, targets: Sequence[QueryTarget]) -> TemplateGraph:
    """Prune `query` with all the evidence and with `targets`, and return the part that is independent of any reals."""
    graph = build_template_graph(query, targets, use_all_evidence=True)
    return parts[0] if graph.has_reals and (parts := split_discrete_part(graph)) else graph


def build_learning_problem(
    model: ModelSpec, query: CompiledQuery, graph: TemplateGraph, settings: EngineSettings
) -> LearningProblem:
    """Ground `graph`, the discrete graph of `query`, which is compiled by `compile_for_learning`."""
    cpt_layouts = dict[Any, Any]()
    if revisions := inline_values(graph.templates):
        graph = build_discrete_graph(query.replace_templates(revisions), graph.targets)
    return LearningProblem(
        model,
        graph,
        check_and_ground(graph, settings, cpt_layouts),
        cpt_layouts,
    )
