"""The context of `explain`: a query about one variable, and its groundings with more targets or less evidence."""

from collections.abc import Sequence
from typing import NamedTuple

from prmdb.arrays import IntArray, concat_ints
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.problem import GroundProblem
from prmdb.engines.settings import EngineSettings
from prmdb.errors import (
    DataError,
    ImpossibleEvidenceError,
    ModelError,
    PrmdbError,
    QuestionError,
    RefusedError,
    SeveralErrors,
)
from prmdb.explain.active_trails import ActiveTrails
from prmdb.ground.grounder import Grounding
from prmdb.ground.row_tables import RowTable
from prmdb.ir.graph import QueryTarget, TemplateGraph, reject_reals
from prmdb.ir.templates import FactorTemplate
from prmdb.planner.problem import check_data, count_variables, ground_within_limits
from prmdb.planner.row_selection.neighborhood import build_neighborhood_filters
from prmdb.scenarios.evidence import make_empty_target
from prmdb.tuning import get_tuning
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_ID_COLUMN, join_on_row_id

# Errors that a wider grounding may raise, although the query itself has an answer.
RECOVERABLE_ERRORS = (DataError, ImpossibleEvidenceError, ModelError, QuestionError, RefusedError, SeveralErrors)


class GroundedQuery(NamedTuple):
    """A grounding in which the target is `row` of its template. `variable` is its variable, or -1 if it is constant."""

    graph: TemplateGraph
    grounding: Grounding
    row: int
    variable: int

    def build_problem(self, settings: EngineSettings, extra_variables: IntArray | None = None) -> GroundProblem:
        variables = concat_ints(self.variable, () if extra_variables is None else extra_variables)
        return build_ground_problem(self.grounding, variables[variables >= 0], False, settings)

    def find_active_trails(self) -> ActiveTrails:
        return ActiveTrails(self.graph, self.grounding, self.graph.targets[0].template, self.row)


class ExplanationContext:
    """Grounds variants of one query. All its groundings have the same rows, so row ids are valid across them."""

    def __init__(self, query: CompiledQuery, target: QueryTarget, settings: EngineSettings) -> None:
        self.query, self.target, self.settings = query, target, settings
        self.graph = build_template_graph(query, [target], use_all_evidence=False)
        check_data(self.graph)
        self._rows = {}
        if not self.graph.has_reals and count_variables(self.graph) >= get_tuning().min_variables_for_subgraph:
            attributes = [make_empty_target(template) for template in query.get_attributes().values()]
            full_graph = build_template_graph(query, [target, *attributes], use_all_evidence=True)
            self._rows = build_neighborhood_filters(full_graph, full_graph.get_joins()) or {}

    def needs_reals(self, candidate: QueryTarget) -> bool:
        """Return whether the query has a real-valued variable once `candidate` is a target too."""
        if not self.query.skeleton.model.find_real_attribute():
            return False
        return build_template_graph(self.query, [self.target, candidate], use_all_evidence=False).has_reals

    def ground_baseline(self) -> GroundedQuery:
        """Ground the unchanged query."""
        return self._ground_graph(self.graph._replace(targets=(self.target, *list_input_targets(self.graph))))

    def ground_with_targets(self, extra_targets: Sequence[QueryTarget]) -> GroundedQuery:
        return self._ground_query(self.query, extra_targets)

    def ground_with_revisions(self, revisions: Sequence[FactorTemplate]) -> GroundedQuery:
        """Ground the query with `revisions` in place of their templates, none of which is pruned."""
        return self._ground_query(self.query.replace_templates(revisions), list(map(make_empty_target, revisions)))

    def _ground_query(self, query: CompiledQuery, extra_targets: Sequence[QueryTarget]) -> GroundedQuery:
        graph = build_template_graph(query, [self.target, *extra_targets], use_all_evidence=False)
        reject_reals(graph, "the explanation of a discrete model", "")
        check_data(graph)
        return self._ground_graph(graph)

    def _ground_graph(self, graph: TemplateGraph) -> GroundedQuery:
        graph, template = graph._replace(row_filters=self._rows), self.target.template
        grounding = ground_within_limits(graph, self.settings)
        row = int(grounding.row_tables[template.relation].evaluate_predicate(self.target.row_filter).argmax())
        return GroundedQuery(graph, grounding, row, int(grounding.variable_blocks[template].variables[row]))


def list_input_targets(graph: TemplateGraph) -> list[QueryTarget]:
    """Return targets that make the row tables of `graph` record which rows are inputs, which have no CPD."""
    templates = (*graph.templates, *graph.inputs)
    return [QueryTarget("", template, template.must_be_observed) for template in templates if template.must_be_observed]


def select_rows(row_table: RowTable, rows: IntArray, columns: dict[str, SqlExpr]) -> SqlExpr:
    """Build a SELECT of `columns` over the `rows` of `row_table`."""
    return row_table.build_select(
        columns, joins=[join_on_row_id(row_table.database.register_arrays({ROW_ID_COLUMN: rows}), "chosen")]
    )


def format_error_reason(error: PrmdbError) -> str:
    first_error = error.errors[0] if isinstance(error, SeveralErrors) else error
    return f"{first_error.place}: {first_error.problem}"
