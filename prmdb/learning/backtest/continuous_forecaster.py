"""Forecasts of a model with reals. It is grounded once, and a fold hides its rows in the array of observations."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.targets import format_variable_names
from prmdb.engines.continuous.mixed_posterior import MixedPosterior
from prmdb.engines.continuous.plan import compute_marginals
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.strategies import create_posterior, plan_posterior
from prmdb.engines.gaussian.blas_threads import limit_blas_threads
from prmdb.engines.results import NumericSummary, build_key_text
from prmdb.engines.settings import EngineSettings
from prmdb.errors import QuestionError
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.conditioning import ConditionedNetwork, condition_network
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ir.graph import TemplateGraph
from prmdb.learning.backtest.conditioning import SequentialPosterior, find_observable_variables
from prmdb.learning.backtest.discrete_forecaster import build_state_predictions
from prmdb.learning.backtest.folds import Fold, FoldAssignment
from prmdb.learning.backtest.holdout import FoldForecast, Holdout
from prmdb.learning.backtest.holdout_mask import HoldoutMask
from prmdb.learning.backtest.numeric_scores import score_numeric_forecasts
from prmdb.learning.backtest.reweighting import NotReweightableError, ReweightedPosterior
from prmdb.learning.backtest.scores import TrainingRows, score_state_forecasts
from prmdb.learning.marginal.fitting import find_fixed_parameters, fit_network
from prmdb.learning.marginal.partition import partition_for_learning
from prmdb.planner.planner import choose_real_strategy, is_exact_required
from prmdb.planner.problem import TemplateProblem
from prmdb_sql.option_names import format_option

# With more walk-forward folds or more rows than this, the parameters are by default refitted only when the training
# rows have grown so much.
_MAX_REFITTED_FOLDS, _MAX_REFITTED_ROWS, _REFIT_GROWTH = 10, 10_000, 0.1
# The most held-out observations, and the most coordinates, of one dense joint Gaussian.
_MAX_SEQUENTIAL_OBSERVATIONS, _MAX_SEQUENTIAL_COORDINATES = 600, 2000
# The most folds that share a density. Each of them also pays for the latents that only the later ones read.
_MAX_REWEIGHTED_FOLDS = 32


class ContinuousForecaster:
    """Forecasts the target of `holdout` from `graph`, the part of `whole_graph` that has the reals."""

    def __init__(
        self, holdout: Holdout, whole_graph: TemplateGraph, graph: TemplateGraph, settings: EngineSettings
    ) -> None:
        self._holdout, self._strategy = holdout, choose_real_strategy(settings)
        self._network = network = TemplateProblem(graph, settings).ground_continuous()
        holdout.analyze_dependencies(whole_graph, network.row_tables if graph is whole_graph else None)
        self._block = block = network.blocks[holdout.target.template]
        conditioned, row_table = condition_network(network), network.row_tables[block.template.relation]
        self._values = conditioned.values[block.variable_slice]
        self.is_known = ~np.isnan(self._values) & row_table.evaluate_predicate(holdout.target.row_filter)
        self._names = format_variable_names(holdout.target, row_table.fetch_values(build_key_text(row_table.keys)))
        if not block.template.is_real:
            self._labels = network.format_values(block, self._values)
        free_names = network.parameters.keys() - find_fixed_parameters(holdout.model, network)
        self._has_named_parameters = bool(free_names) and not holdout.is_fitted_whole
        self._has_fold_cpds = holdout.has_regressions or holdout.is_fitted_whole
        self.has_parameters = self._has_named_parameters or self._has_fold_cpds
        self._is_evidence = _find_evidence(conditioned) & ~np.isnan(network.observed)
        self._parameters: Mapping[str, float] = {}
        self._modes: FloatArray | None = None
        self._sequential: SequentialPosterior | None = None
        # For each fold that `_sequential` has yet to forecast, the observations that the previous fold still hid.
        self._revealed_variables: dict[str, IntArray] = {}
        self._reweighted: ReweightedPosterior | None = None
        # For each fold that `_reweighted` has yet to forecast, the variables that it hides.
        self._hidden_variables: dict[str, IntArray] = {}
        self._can_condition = self._can_reweight = holdout.is_walk_forward and not holdout.source_mask.is_needed

    def schedule_refits(self, folds: FoldAssignment, refit_every: int | None) -> BoolArray:
        """By default each fold of a small split is fitted, and of a large one those whose training rows have grown."""
        self._folds, self._should_refit = folds, folds.select_every(refit_every or 1)
        is_large = len(folds.names) > _MAX_REFITTED_FOLDS or folds.is_known.sum() > _MAX_REFITTED_ROWS
        if refit_every is None and folds.is_walk_forward and is_large:
            training_counts = np.searchsorted(np.sort(folds.fold_indices[folds.is_known]), list(folds.names))
            stages = np.floor(np.log(training_counts / training_counts[0]) / np.log1p(_REFIT_GROWTH))
            self._should_refit = np.diff(stages, prepend=-1) > 0
        return self._should_refit

    @limit_blas_threads()
    def forecast_fold(self, fold: Fold, should_refit: bool, settings: EngineSettings) -> FoldForecast:
        has_converged, targets = True, self._block.offset + np.flatnonzero(fold.is_scored)
        if self._sequential and fold.name in self._revealed_variables:
            variables = self._revealed_variables.pop(fold.name)
            self._sequential.observe_variables(variables, self._network.observed[variables])
            return self._score_posterior(fold, self._sequential.get_posterior(targets), settings, has_converged)
        if posterior := self._reweight_fold(fold, targets):
            return self._score_posterior(fold, posterior, settings, has_converged)
        mask = self._holdout.build_mask(fold)
        self._check_inputs_remain(mask)
        is_grounded_again = self._needs_grounding(mask)
        if is_grounded_again:
            network, targets = self._ground_fold(fold, should_refit, settings)
            has_converged = self._holdout.has_converged
        else:
            network = self._network.replace_observations(np.flatnonzero(self._find_hidden(mask)), np.nan)
        if should_refit and self._has_named_parameters:
            has_converged = self._fit_parameters(network, settings, is_grounded_again)
        network = network.replace_parameters(self._parameters)
        if self._can_condition and not is_grounded_again and self._start_sequence(fold, network, settings):
            assert self._sequential
            return self._score_posterior(fold, self._sequential.get_posterior(targets), settings, has_converged)
        if self._can_reweight and not is_grounded_again:
            self._start_reweighting(fold, network, settings)
            if posterior := self._reweight_fold(fold, targets):
                return self._score_posterior(fold, posterior, settings, has_converged)
        modes = None if is_grounded_again else self._modes
        posterior = create_posterior(network, targets, settings, self._strategy, modes=modes)
        if posterior.use_laplace and self._holdout.is_walk_forward and not is_grounded_again:
            self._modes = np.full(len(network.observed), np.nan)
            self._modes[posterior.coordinates.latents] = posterior.fit.mode
        return self._score_posterior(fold, posterior, settings, has_converged)

    def _check_inputs_remain(self, mask: HoldoutMask) -> None:
        for template in (template for template in mask.hidden if template.must_be_observed):
            if template in self._network.blocks and any(
                template in other.get_parent_templates() for other in self._network.blocks
            ):
                problem = f"{template} is hidden on held-out rows, and has no distribution"
                fix = f"add {format_option('keep', str(template))} if it is known beforehand, or else give it a `p`"
                raise QuestionError(format_option("target", self._holdout.target.text), problem, fix)

    def _needs_grounding(self, mask: HoldoutMask) -> bool:
        """Return whether the fold changes more than the observations: the source's rows, or some distributions."""
        blocks = self._network.blocks
        has_hidden_input = any(template in blocks and blocks[template].is_input for template in mask.hidden)
        has_new_cpds = bool(mask.intervened) or self._has_fold_cpds
        return self._holdout.source_mask.is_needed or has_new_cpds or has_hidden_input

    def _ground_fold(
        self, fold: Fold, should_refit: bool, settings: EngineSettings
    ) -> tuple[ContinuousNetwork, IntArray]:
        query, target = self._holdout.build_fold_query(fold, should_refit, settings)
        graph = build_template_graph(query, [target], use_all_evidence=True)
        continuous_graph = partition_for_learning(graph).continuous
        graph = continuous_graph if continuous_graph and continuous_graph.targets else graph
        network = TemplateProblem(graph, settings).ground_continuous()
        return network, network.get_target_variables(target)

    def _find_hidden(self, mask: HoldoutMask) -> BoolArray:
        is_hidden = np.zeros(len(self._network.observed), bool)
        for template, block in self._network.blocks.items():
            is_hidden[block.variable_slice] = mask.hidden.get(template, False)
        return is_hidden

    def _fit_parameters(self, network: ContinuousNetwork, settings: EngineSettings, is_renumbered: bool) -> bool:
        # Only walk-forward folds are warm-started: another random fold was trained on this one's outcomes.
        modes = None
        if self._holdout.is_walk_forward and self._parameters:
            network = network.replace_parameters(self._parameters)
            modes = np.full(len(network.observed), np.nan) if is_renumbered or self._modes is None else self._modes
        fit = fit_network(self._holdout.model, network, settings, modes, is_for_forecasts=True)
        self._parameters, self._modes = fit.values, None if is_renumbered else fit.modes
        return fit.optimum.has_converged

    def _iter_later_folds(self, first: Fold) -> Iterator[tuple[Fold, BoolArray]]:
        """Yield each fold after `first` that has its network and parameters, with the mask of its hidden variables."""
        position = list(self._folds.names.values()).index(first.name)
        for later_position, fold in enumerate(self._folds.iter_folds(position + 1), position + 1):
            if self._should_refit[later_position] and self.has_parameters:
                return
            if self._needs_grounding(mask := self._holdout.build_mask(fold)):
                return
            yield fold, self._find_hidden(mask)

    def _start_reweighting(self, first: Fold, network: ContinuousNetwork, settings: EngineSettings) -> None:
        """Build one density for the folds from `first` to the next refit, if they can share it."""
        hidden = np.flatnonzero(np.isnan(network.observed) & ~np.isnan(self._network.observed))
        hidden_variables, targets = {first.name: hidden}, [np.flatnonzero(first.is_scored)]
        for fold, is_hidden in islice(self._iter_later_folds(first), _MAX_REWEIGHTED_FOLDS - 1):
            hidden_variables[fold.name] = hidden = hidden[is_hidden[hidden]]
            targets.append(np.flatnonzero(fold.is_scored))
        if len(targets) == 1:
            return
        last_network = self._network.replace_observations(hidden, np.nan).replace_parameters(self._parameters)
        try:
            self._reweighted = ReweightedPosterior(
                network,
                last_network,
                self._block.offset + concat_ints(*targets),
                settings,
                use_laplace=self._strategy == "laplace",
                modes=self._modes,
            )
            self._hidden_variables = hidden_variables
        except NotReweightableError:
            self._can_reweight = False

    def _reweight_fold(self, fold: Fold, targets: IntArray) -> ContinuousPosterior | None:
        """Return the posterior of `fold` from the shared density, or None if it needs its own."""
        if not self._reweighted or fold.name not in self._hidden_variables:
            return None
        posterior = self._reweighted.get_posterior(targets, self._hidden_variables.pop(fold.name))
        if not posterior:
            self._can_reweight, self._reweighted = False, None
        return posterior

    def _start_sequence(self, first: Fold, network: ContinuousNetwork, settings: EngineSettings) -> bool:
        """Build the joint Gaussian of the folds from `first` to the next refit, or return False if it has none."""
        was_hidden = np.isnan(network.observed) & self._is_evidence
        revealed_variables, targets, observation_count = dict[str, IntArray](), [np.flatnonzero(first.is_scored)], 0
        for fold, is_hidden in self._iter_later_folds(first):
            is_hidden &= self._is_evidence
            variables = np.flatnonzero(was_hidden & ~is_hidden)
            observation_count += len(variables)
            if observation_count > _MAX_SEQUENTIAL_OBSERVATIONS:
                break
            revealed_variables[fold.name], was_hidden = variables, is_hidden
            targets.append(np.flatnonzero(fold.is_scored))
        if not revealed_variables:
            return False
        observed_variables = concat_ints(*revealed_variables.values())
        variables = np.union1d(self._block.offset + concat_ints(*targets), observed_variables)
        posterior = create_posterior(network, variables, settings, self._strategy)
        self._can_condition = not isinstance(posterior, MixedPosterior) and (
            bool(find_observable_variables(posterior)[observed_variables].all()) and posterior.objective.is_quadratic
        )
        if not self._can_condition or len(variables) > _MAX_SEQUENTIAL_COORDINATES:
            return False
        self._sequential, self._revealed_variables = SequentialPosterior(posterior), revealed_variables
        return True

    def _score_posterior(
        self, fold: Fold, posterior: ContinuousPosterior, settings: EngineSettings, has_converged: bool
    ) -> FoldForecast:
        posterior.settings, block = settings, posterior.network.get_block(posterior.targets[0])
        plan = plan_posterior(posterior, self._strategy, require_exact=is_exact_required(settings))
        result = compute_marginals(plan)
        marginals = result.get_row_marginals(block.template, posterior.targets - block.offset)
        names, is_training = self._names[fold.is_scored], self.is_known & ~fold.is_hidden
        frequencies = self._holdout.get_frequencies(is_training)
        if isinstance(marginals, NumericSummary):
            outcomes, is_count = self._values[fold.is_scored], block.sql_type != "DOUBLE"
            scores = score_numeric_forecasts(
                posterior, marginals, outcomes, TrainingRows(self._values[is_training], frequencies), is_count
            )
            predictions = _build_numeric_predictions(names, marginals, result.method, outcomes)
        else:
            labels = self._labels[fold.is_scored]
            scores = score_state_forecasts(
                marginals, labels, TrainingRows(self._labels[is_training], frequencies), settings.interval
            )
            predictions = build_state_predictions(names, marginals, result.method, labels)
        return FoldForecast(scores, predictions, has_converged)


def _find_evidence(conditioned: ConditionedNetwork) -> BoolArray:
    """Return the mask of the observations, less the stored values that follow from other observations."""
    is_evidence = ~np.isnan(conditioned.network.observed)
    for rule in conditioned.get_rules():
        if isinstance(rule, Conditional) and not (rule.is_random or rule.parents):
            is_evidence[rule.variables] = False
    return is_evidence


def _build_numeric_predictions(
    names: Any, summary: NumericSummary, method: str, outcomes: FloatArray
) -> dict[str, Any]:
    return {
        "variable": names,
        "state": np.full(len(names), None, object),
        "probability": np.full(len(names), np.nan),
        "mean": summary.means,
        "sd": summary.sds,
        "lower": summary.lowers,
        "upper": summary.uppers,
        "error": summary.errors,
        "method": np.full(len(names), method, object),
        "outcome": outcomes,
    }
