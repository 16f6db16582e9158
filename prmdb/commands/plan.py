"""`explain --plan`: the plan that `query` or `infer` would run with the same arguments."""

from collections.abc import Sequence
from functools import partial

from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.targets import compile_targets
from prmdb.engines.base import Operation
from prmdb.engines.settings import EngineSettings, resolve_settings
from prmdb.errors import format_list
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.planner.format import format_plan
from prmdb.planner.generic_queries import choose_templates_or_tabling
from prmdb.planner.planner import choose_plan
from prmdb.planner.problem import TemplateProblem
from prmdb.session import Project, compile_query


def explain_plan(
    project: Project,
    expressions: Sequence[str],
    modifiers: QueryModifiers,
    options: InferenceOptions,
    live: bool = False,
) -> str:
    """Return the plan for `expressions` as text, or the plan for all posteriors if there are none."""
    with project.connect_source(options) as source:
        settings = resolve_settings(options, allow_belief_propagation=not live)._replace(prefers_sql=not expressions)
        query = compile_query(source, project.model, modifiers, live)
        format_template_plan = partial(_format_template_plan, query, expressions, settings)
        plan = choose_templates_or_tabling(
            query.compiled_model, () if live else expressions, modifiers, settings, format_template_plan
        )
        text = plan if isinstance(plan, str) else "\n".join(["", *plan.format_lines()])
        return f"Question: {format_list(expressions) if expressions else 'every posterior'}\n{text}"


def _format_template_plan(query: CompiledQuery, expressions: Sequence[str], settings: EngineSettings) -> str:
    all_targets = (
        [] if expressions else [target for targets in query.compile_all_targets().values() for target in targets]
    )
    graph = build_template_graph(
        query, all_targets or compile_targets(query, expressions), use_all_evidence=not expressions
    )
    return format_plan(choose_plan(TemplateProblem(graph, settings), Operation.MARGINALS))
