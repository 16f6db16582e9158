"""Joint worlds of a query, for `simulate`, `sample` and `infer --draws`, whether or not it has reals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prmdb.arrays import IntArray, compute_unique, concat_ints
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.base import Operation
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.settings import EngineSettings
from prmdb.ground.grounder import Grounding
from prmdb.ground.row_tables import RowTable
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.ir.partition import split_independent_parts
from prmdb.ir.templates import FactorTemplate
from prmdb.planner.planner import choose_plan, get_discrete_settings, run_plan, solve_problem
from prmdb.planner.problem import TemplateProblem
from prmdb.simulation.cells import AttributeCells, ContinuousCells, DiscreteCells
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_TABLE_ALIAS, join_on_row_id
lazy from prmdb.engines.continuous.worlds import ContinuousSampler
lazy from prmdb.engines.gibbs.sampler import PosteriorSampler
lazy from prmdb.ground.continuous.conditioning import condition_network


class WorldModel:
    """The ground networks of `problem`: a discrete one, one with reals, or one of each if they are independent.

    The variables of the second are numbered after those of the first. Both number a relation's rows alike.
    """

    def __init__(self, problem: TemplateProblem, settings: EngineSettings) -> None:
        self.settings = settings
        self.grounding: Grounding | None = None
        self.continuous_sampler: ContinuousSampler | None = None
        self._continuous_templates: set[FactorTemplate] = set()
        if not problem.graph.has_reals:
            self.grounding = problem.grounding
            self.has_reals = bool(problem.graph.skeleton.model.find_real_attribute())
            return
        problem.check_data()
        discrete_graph, graph = split_independent_parts(problem.graph)
        self.has_reals, self._continuous_templates = True, {target.template for target in graph.targets}
        if discrete_graph:
            self.grounding = _create_problem(discrete_graph, settings, is_checked=True).grounding
        # A separate seed keeps the random numbers of the two parts independent.
        part = _create_problem(graph, settings._replace(seed=settings.seed + bool(discrete_graph)), is_checked=True)
        self.continuous_sampler = solve_problem(part, Operation.SAMPLES)
        self._conditioned = condition_network(part.ground_continuous())

    @property
    def discrete_variable_count(self) -> int:
        return len(self.grounding.network.observed) if self.grounding else 0

    def get_row_table(self, template: FactorTemplate) -> RowTable:
        """Return the table of the rows of the target `template`, which has the expressions of that target."""
        network = self._conditioned.network if template in self._continuous_templates else self.grounding
        assert network
        return network.row_tables[template.relation]

    def find_rows(self, target: QueryTarget) -> IntArray:
        return np.flatnonzero(self.get_row_table(target.template).evaluate_predicate(target.row_filter))

    def get_cells(self, template: FactorTemplate, rows: IntArray) -> AttributeCells:
        if template in self._continuous_templates:
            return ContinuousCells(self._conditioned, template, rows, self.discrete_variable_count)
        assert self.grounding
        return DiscreteCells(self.grounding, template, rows)


def _create_problem(graph: TemplateGraph, settings: EngineSettings, is_checked: bool = False) -> TemplateProblem:
    return TemplateProblem(graph, settings, is_checked=is_checked, select_rows=False)


def ground_targets(
    query: CompiledQuery, targets: Sequence[QueryTarget], use_all_evidence: bool, settings: EngineSettings
) -> WorldModel:
    """Prune `query` to `targets`, check the data that the remaining templates read, and ground them."""
    return WorldModel(_create_problem(build_template_graph(query, targets, use_all_evidence), settings), settings)


class WorldSampler:
    """Draws `variables` of `model` from their joint posterior. Worlds are assigned to replicates round-robin.

    Args:
        world_count: If given, that many worlds are wanted for averages, so they may share their costly draws.

    Attributes:
        count: The number of worlds drawn so far.
        is_exact: Whether the worlds are independent draws from the posterior.
        is_approximate: Whether the reals are drawn from the Laplace approximation.
        repeat_count: The number of worlds of one replicate that share a draw of the reals that have evidence.
    """

    def __init__(
        self, model: WorldModel, variables: IntArray, use_all_evidence: bool, world_count: int | None = None
    ) -> None:
        self.variables, self.count, self.repeat_count = compute_unique(variables), 0, 1
        self._continuous, self.is_exact, self.is_approximate = model.continuous_sampler, True, False
        self._discrete: PosteriorSampler | None = None
        is_discrete = self.variables < model.discrete_variable_count
        self._continuous_ids = self.variables[~is_discrete] - model.discrete_variable_count
        if model.grounding:
            settings = get_discrete_settings(model.settings) if model.has_reals else model.settings
            problem = build_ground_problem(model.grounding, self.variables[is_discrete], use_all_evidence, settings)
            chosen = choose_plan(problem, Operation.SAMPLES)
            problem.check_posterior_error_bound()
            self._discrete = sampler = run_plan(chosen)
            self.variables = concat_ints(sampler.variables, self.variables[~is_discrete])
            self.is_exact = sampler.is_exact
        if self._continuous:
            self.is_exact &= self._continuous.posterior.is_gaussian
            self.is_approximate = self._continuous.is_approximate
            self.repeat_count = self._continuous.share_coordinates(world_count) if world_count else 1

    def check_posterior_error_bound(self) -> float:
        """Return the error bound of a recursive model, or raise if it is not acceptable."""
        return self._discrete.problem.check_posterior_error_bound() if self._discrete else 0.0

    def draw_worlds(self, count: int) -> Any:
        """Return the next `count` worlds, with a row per world and a column for each of `variables`."""
        self.count += count
        parts: list[Any] = [self._discrete.draw_worlds(count)] if self._discrete else []
        parts += [self._continuous.draw_variables(self._continuous_ids, count).T] if self._continuous else []
        return np.hstack(parts) if parts[1:] else parts[0]


def build_row_index_joins(row_table: RowTable, keys: Sequence[SqlExpr], cell_table: SqlExpr) -> list[Any]:
    """Return the joins from `keys` to `row_table`, and from there by row index to `cell_table`.

    The two joined tables have the aliases `ROW_TABLE_ALIAS` and `cells`.
    """
    return [
        build.join(
            row_table.table, ROW_TABLE_ALIAS, build.all_of(map(build.equal, keys, row_table.keys, strict=False))
        ),
        join_on_row_id(cell_table, "cells"),
    ]
