"""Preparation of an inference problem: check the data, count the variables, select the rows, and ground them."""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import filterfalse

from prmdb.arrays import concat_ints
from prmdb.budget import rebalance_database_memory, require_memory
from prmdb.engines.base import Unsupported
from prmdb.engines.elimination.cpd_reachability import raise_reachable_cpd_errors
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.hierarchical.plan import RelationStage
from prmdb.engines.problem import GroundProblem
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError
from prmdb.ground.grounder import Grounding, ground_templates
from prmdb.ir.cpd_evaluation import ParentConfigurations
from prmdb.ir.graph import TemplateGraph, generate_structure_checks, generate_value_checks, reject_reals
from prmdb.ir.row_evaluation import is_check_satisfied
from prmdb.ir.templates import FactorTemplate, StoppingCriteria
from prmdb.planner.row_selection.components import build_component_filters
from prmdb.planner.row_selection.subgraph import restrict_to_query_subgraph
from prmdb.skeleton.checks import run_checks
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.rows import Relation, count_rows
from prmdb.tuning import get_tuning
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import quote_option
lazy from prmdb.ground.continuous.grounder import ground_continuous
lazy from prmdb.ground.continuous.network import ContinuousNetwork
lazy from prmdb.planner.spark import check_spark_data

# For each row of an auxiliary template, such as an aggregate's term, and again for each parent of that row.
_BYTES_PER_AUXILIARY_ROW = 150


class TemplateProblem:
    """An inference problem over a pruned template graph. Each step of its preparation runs once, on first use.

    Args:
        is_checked: The caller has run the data checks.
        select_rows: Ground only the rows of a large graph that can affect its targets.
        may_fetch_rows: Ground tables in Spark, if they have no hierarchical plan.
        continuous_network: The ground network of a graph with reals, if the caller has it. It is then not divided.

    Attributes:
        grounding_reason: Why an engine that needs no grounding does not apply, for the message of a memory error.
        is_part: Whether `restrict` created the problem.
    """

    def __init__(
        self,
        graph: TemplateGraph,
        settings: EngineSettings,
        *,
        is_checked: bool = False,
        select_rows: bool = True,
        may_fetch_rows: bool = True,
        continuous_network: ContinuousNetwork | None = None,
    ) -> None:
        self.graph, self.settings, self.grounding_reason = graph, settings, ""
        self.is_live, self.is_remote = graph.skeleton.live, graph.skeleton.source.is_remote
        self.may_fetch_rows = may_fetch_rows
        self._is_checked, self._select_rows = is_checked, select_rows
        self._ground_problem: GroundProblem | None = None
        self._continuous_network = continuous_network
        self.is_part = self.has_given_network = continuous_network is not None

    def check_data(self) -> None:
        """Run the data checks, unless they have run."""
        if not self._is_checked:
            (check_spark_data if self.is_remote else check_data)(self.graph)
            self._is_checked = True

    @cached_property
    def variable_count(self) -> int:
        self.check_data()
        return count_variables(self.graph)

    def _is_smaller_than(self, max_variables: int) -> bool:
        byte_count = self.variable_count * get_tuning().bytes_per_variable
        return self.variable_count < max_variables and byte_count <= self.settings.available_bytes

    def is_small(self) -> bool:
        """Return whether grounding the problem is faster than compiling SQL for it, and fits in memory."""
        return not self.is_remote and self._is_smaller_than(get_tuning().min_variables_for_sql)

    def build_row_filters(self, stages: Sequence[RelationStage]) -> Mapping[Relation, SqlExpr]:
        """Return the predicates that restrict the `stages` of a hierarchical plan to the targets' components."""
        return build_component_filters(self.graph, stages)

    @cached_property
    def subgraph(self) -> TemplateGraph:
        """The graph to ground. Selecting its rows takes a few dozen statements, so a small graph keeps all of them."""
        if not self._select_rows or self._is_smaller_than(get_tuning().min_variables_for_subgraph):
            return self.graph
        return restrict_to_query_subgraph(self.graph, partial(self.settings.progress, "eliminating"))

    @cached_property
    def subgraph_variable_count(self) -> int:
        return count_variables(self.subgraph) if self.subgraph.row_filters else self.variable_count

    @cached_property
    def grounding(self) -> Grounding:
        return ground_within_limits(
            self.subgraph, self.settings, variable_count=self.subgraph_variable_count, reason=self.grounding_reason
        )

    def ground(self) -> GroundProblem:
        """Return the part of `grounding` that is relevant to the targets. Raise `Unsupported` if it has reals."""
        if self._ground_problem is None:
            try:
                options = [name for name in ("method", "executor") if getattr(self.settings, name) != "auto"]
                fix = f"leave out {' and '.join(map(quote_option, options))}" if options else "bin it into `states`"
                reject_reals(self.graph, "this method", fix)
            except RefusedError as refusal:
                raise Unsupported(f"{self.graph.find_real_template()} is real-valued", refusal) from None
            self._ground_problem = build_target_problem(self.subgraph, self.grounding, self.settings)
        return self._ground_problem

    def ground_continuous(self) -> ContinuousNetwork:
        """Return the ground network of a graph with reals."""
        if self._continuous_network is None:
            byte_count = _require_grounding_memory(self.graph, self.variable_count, "some are real-valued")
            rebalance_database_memory(self.graph.skeleton.database, byte_count)
            self.settings.progress("reading the rows", 0.0)
            self._continuous_network = ground_continuous(self.graph)
        return self._continuous_network

    def restrict(self, graph: TemplateGraph) -> TemplateProblem:
        """Return the problem for `graph`, a part of this one's graph."""
        self.check_data()
        part = TemplateProblem(graph, self.settings, is_checked=True, select_rows=self._select_rows)
        part.is_part = True
        return part

    def release_grounding(self) -> None:
        """Drop the ground network, and return its share of the memory limit to the database."""
        vars(self).pop("grounding", None)
        self._ground_problem = None
        self._continuous_network = self._continuous_network if self.has_given_network else None
        rebalance_database_memory(self.graph.skeleton.database)


def check_data(graph: TemplateGraph) -> None:
    """Run the structure checks and then the value checks on the data that `graph` reads."""
    for generate_checks in (generate_structure_checks, generate_value_checks):
        run_checks(graph.skeleton.database, filterfalse(is_check_satisfied, generate_checks(graph)))


class _RowCountCache(dict[Relation, int]):
    """The number of rows of each relation, without a row filter."""


def _count_all_rows(skeleton: Skeleton, relations: Sequence[Relation]) -> dict[Relation, int]:
    cache = skeleton.get_cache(_RowCountCache)
    cache |= {relation: arrays.row_count for relation in relations if (arrays := relation.load_arrays())}
    cache |= count_rows(skeleton.database, {relation: None for relation in relations if relation not in cache})
    return {relation: cache[relation] for relation in relations}


def count_graph_rows(graph: TemplateGraph) -> dict[Relation, int]:
    """Return the number of selected rows in each relation that has a template or an input of `graph`."""
    relations = [template.relation for template in (*graph.templates, *graph.inputs)]
    if not graph.row_filters:
        return _count_all_rows(graph.skeleton, relations)
    return count_rows(graph.skeleton.database, {relation: graph.row_filters.get(relation) for relation in relations})


def count_variables(graph: TemplateGraph) -> int:
    """Count the ground variables of the attributes and generic instances in `graph`, excluding auxiliary ones."""
    row_counts = count_graph_rows(graph)
    return sum(
        row_counts[template.relation]
        for template in (*graph.templates, *graph.inputs)
        if template.is_attribute or template.is_generic
    )


def _require_grounding_memory(graph: TemplateGraph, variable_count: int, reason: str) -> int:
    """Return the estimated bytes of the ground network, from row counts alone. Raise if they exceed the memory limit.

    `reason` says why the hierarchical plan, which can spill to disk, does not apply.
    """
    auxiliary_templates = [
        template for template in graph.templates if not (template.is_attribute or template.is_generic)
    ]
    row_counts = count_graph_rows(graph) if auxiliary_templates else {}
    auxiliary_bytes = _BYTES_PER_AUXILIARY_ROW * sum(
        row_counts[template.relation] * (1 + len(template.parent_filters)) for template in auxiliary_templates
    )
    purpose, fix = f"its {variable_count:,} variables", "ask about fewer rows"
    if auxiliary_bytes > variable_count * get_tuning().bytes_per_variable:
        largest_relation = max((template.relation for template in auxiliary_templates), key=row_counts.__getitem__)
        purpose, fix = (
            f"the {row_counts[largest_relation]:,} rows of {largest_relation.name}",
            "narrow the aggregate or the `among` over them",
        )
    purpose += " must be grounded in memory" + (reason and f", because {reason}") + "; that"
    require_memory(
        byte_count := auxiliary_bytes + variable_count * get_tuning().bytes_per_variable, "the plan", purpose, fix
    )
    return byte_count


def ground_within_limits(
    graph: TemplateGraph,
    settings: EngineSettings,
    *,
    variable_count: int | None = None,
    reason: str = "",
    cpt_layouts: dict[FactorTemplate, tuple[int, ParentConfigurations]] | None = None,
) -> Grounding:
    """Ground `graph` within the memory limit and the deadline of `settings`.

    Args:
        variable_count: The result of `count_variables`, if it is known.
        reason: Why the hierarchical plan does not apply, for the message of a memory error.
        cpt_layouts: If given, it is filled with the layout of each template's CPTs.
    """
    variable_count = count_variables(graph) if variable_count is None else variable_count
    rebalance_database_memory(graph.skeleton.database, _require_grounding_memory(graph, variable_count, reason))
    settings.progress("reading the rows", 0.0)
    stopping_criteria = StoppingCriteria(settings.bound_tolerance / 10, time.monotonic() + settings.get_stage_seconds())
    return ground_templates(
        graph, cpt_layouts, stopping_criteria=stopping_criteria, check_cpd_errors=raise_reachable_cpd_errors
    )


def build_target_problem(graph: TemplateGraph, grounding: Grounding, settings: EngineSettings) -> GroundProblem:
    """Return the inference problem for the variables of `grounding` that the targets of `graph` select."""
    target_variables = concat_ints(
        *(
            grounding.variable_blocks[target.template].variables[:-1][
                grounding.row_tables[target.template.relation].evaluate_predicate(target.row_filter)
            ]
            for target in graph.targets
        )
    )
    return build_ground_problem(grounding, target_variables[target_variables >= 0], graph.use_all_evidence, settings)


def check_and_ground(
    graph: TemplateGraph,
    settings: EngineSettings,
    cpt_layouts: dict[FactorTemplate, tuple[int, ParentConfigurations]] | None = None,
) -> Grounding:
    """Check the data that `graph` reads, and ground it as `ground_within_limits` does."""
    check_data(graph)
    return ground_within_limits(graph, settings, cpt_layouts=cpt_layouts)
