"""Forecasts of a discrete model. A fold's network has its rows unobserved, so no engine receives their outcomes."""

from typing import Any

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray
from prmdb.compiler.targets import format_variable_names
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.results import SparseMarginals
from prmdb.engines.settings import EngineSettings
from prmdb.ground.grounder import Grounding
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.learning.backtest.folds import Fold, FoldAssignment
from prmdb.learning.backtest.holdout import FoldForecast, Holdout
from prmdb.learning.backtest.scores import TrainingRows, get_state_labels, score_state_forecasts
from prmdb.learning.backtest.shared_grounding import SharedGrounding
from prmdb.learning.parameters.compilation import build_discrete_graph, build_learning_problem
from prmdb.learning.parameters.fitting import PreviousFit, fit_parameters
from prmdb.learning.parameters.problem import LearningProblem
from prmdb.planner.planner import solve_ground_marginals
from prmdb.planner.problem import check_and_ground


class DiscreteForecaster:
    """Forecasts the target of `holdout` from `graph`, the part of `whole_graph` that has no real."""

    def __init__(
        self, holdout: Holdout, whole_graph: TemplateGraph, graph: TemplateGraph, settings: EngineSettings
    ) -> None:
        cpt_layouts = dict[Any, Any]()
        grounding = check_and_ground(graph, settings, cpt_layouts)
        holdout.analyze_dependencies(whole_graph, grounding.row_tables if graph is whole_graph else None)
        self._holdout, self._outcomes = holdout, _get_outcome_labels(grounding, holdout.target)
        self.is_known, self.has_parameters = self._outcomes != "NULL", holdout.has_regressions
        can_share = graph is whole_graph and not (holdout.has_regressions or holdout.source_mask.is_needed)
        self._shared_grounding = SharedGrounding(graph, grounding, cpt_layouts) if can_share else None
        self._previous_fit: PreviousFit | None = None
        self._pooled_rows: list[FloatArray] = []

    def schedule_refits(self, folds: FoldAssignment, refit_every: int | None) -> BoolArray:
        return folds.select_every(refit_every or 1)

    def forecast_fold(self, fold: Fold, should_refit: bool, settings: EngineSettings) -> FoldForecast:
        learning_problem, target, rows = self._ground_fold(fold, should_refit, settings)
        grounding, has_converged = learning_problem.grounding, True
        if self._previous_fit and not should_refit:
            point = learning_problem.restore_point(self._previous_fit.named_values, self._pooled_rows)
            grounding = learning_problem.build_grounding(point)
        elif learning_problem.parameters.cpds or learning_problem.tables.size:
            fit_result = fit_parameters(learning_problem, settings, self._previous_fit)
            grounding, has_converged = learning_problem.build_grounding(fit_result.point), fit_result.has_converged
            self.has_parameters = True
            # Only walk-forward folds are warm-started: another random fold was trained on this one's outcomes.
            if self._holdout.is_walk_forward:
                self._previous_fit = PreviousFit(learning_problem.get_named_values(fit_result.point), fit_result.chains)
                self._pooled_rows = learning_problem.tables.pool_rows(fit_result.counts)
        variables = grounding.variable_blocks[target.template].variables[rows]
        answers = solve_ground_marginals(build_ground_problem(grounding, variables[variables >= 0], False, settings))
        keys, entries = answers.get_marginals(target, None, rows)
        outcomes, is_training = self._outcomes[fold.is_scored], self.is_known & ~fold.is_hidden
        training = TrainingRows(self._outcomes[is_training], self._holdout.get_frequencies(is_training))
        return FoldForecast(
            score_state_forecasts(entries, outcomes, training, settings.interval),
            build_state_predictions(format_variable_names(target, keys), entries, answers.method, outcomes),
            has_converged,
        )

    def _ground_fold(
        self, fold: Fold, should_refit: bool, settings: EngineSettings
    ) -> tuple[LearningProblem, QueryTarget, IntArray]:
        """Return the learning problem of `fold`, the target in it, and the ids of the scored rows."""
        holdout, shared = self._holdout, self._shared_grounding
        if shared and (problem := shared.build_learning_problem(holdout.model, holdout.build_mask(fold))):
            return problem, holdout.target, np.flatnonzero(fold.is_scored)
        # Its memory is freed for this fold's own network.
        self._shared_grounding = shared = None
        query, target = holdout.build_fold_query(fold, should_refit, settings)
        problem = build_learning_problem(holdout.model, query, build_discrete_graph(query, [target]), settings)
        row_table = problem.grounding.row_tables[target.template.relation]
        return problem, target, np.flatnonzero(row_table.evaluate_predicate(target.row_filter))


def build_state_predictions(names: Any, entries: SparseMarginals, method: str, outcomes: Any) -> dict[str, Any]:
    """Return the columns of the predictions `entries`, for the variables `names` whose true labels are `outcomes`."""
    return {
        "variable": names[entries.instance_indices],
        "state": get_state_labels(entries),
        "probability": entries.probabilities,
        "error": entries.errors,
        "method": np.full(len(entries.errors), method, object),
        "outcome": outcomes[entries.instance_indices],
    }


def _get_outcome_labels(grounding: Grounding, target: QueryTarget) -> Any:
    """Return the label of each row's state where the data observes or determines it, and "NULL" elsewhere."""
    row_table = grounding.row_tables[target.template.relation]
    block = (
        grounding.variable_blocks[target.template].restrict_to_evidence().select_rows(np.arange(row_table.row_count))
    )
    state_indices = np.where(
        (block.sizes == 1) & row_table.evaluate_predicate(target.row_filter), block.domains[block.starts], -1
    )
    return np.array([*map(format_state, block.states.values), "NULL"], object)[state_indices]
