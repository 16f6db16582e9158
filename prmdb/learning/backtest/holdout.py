"""The compiled model of a backtest, with its leakage checks, and the query in which a fold's outcomes are hidden."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.settings import EngineSettings
from prmdb.errors import QuestionError, suggest_name
from prmdb.ground.row_tables import RowTable, RowTables
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.learning.backtest.folds import Fold, FoldAssignment
from prmdb.learning.backtest.holdout_mask import HoldoutMask, LeakageAnalyzer
from prmdb.learning.backtest.kept_attributes import check_copies_kept, resolve_kept_templates
from prmdb.learning.backtest.leakage import check_no_leakage, find_outcome_columns
from prmdb.learning.backtest.scores import RowScores
from prmdb.learning.backtest.source_masking import SourceMask
from prmdb.learning.model_fit import fit_query
from prmdb.learning.parameters.compilation import compile_fitted_model, compile_for_learning
from prmdb.learning.parameters.marking import get_regression_attributes
from prmdb.learning.parameters.rewriting import FittedModelWriter
from prmdb.model.expressions import parse_expression
from prmdb.model.loader import parse_model
from prmdb.model.spec import ModelSpec
from prmdb.source.open_source import Source
from prmdb_sql.option_names import format_option
lazy from prmdb.learning.regression.fitting import RegressionFits, fit_regressions, insert_fits


class FoldForecast(NamedTuple):
    """The scores of one fold, the columns of its predictions, and whether its fit converged."""

    scores: RowScores
    predictions: dict[str, Any]
    has_converged: bool


class Forecaster(Protocol):
    """Forecasts the folds of a backtest, in order.

    Attributes:
        is_known: The rows of the target's class on which the data shows the outcome.
        has_parameters: Whether the model has anything to fit.
    """

    is_known: BoolArray
    has_parameters: bool

    def schedule_refits(self, folds: FoldAssignment, refit_every: int | None) -> BoolArray:
        """Return which of `folds` are to be fitted: every `refit_every`-th, or by default the forecaster's choice."""

    def forecast_fold(self, fold: Fold, should_refit: bool, settings: EngineSettings) -> FoldForecast:
        """Forecast the scored rows of `fold`. Unless `should_refit`, the parameters are those of the last fit."""


class Holdout:
    """The model, compiled once over all the data. Construction raises if the outcomes of the target cannot be hidden.

    Attributes:
        is_fitted_whole: Whether `build_fold_query` fits the tables and parameters too, and not only the regressions.
        has_converged: Whether the last such fit converged.
        retracted_attributes: The attributes whose observations outside the held-out rows were also removed so far.
        leaking_constraints: The constraints that have read a held-out value so far.
    """

    def __init__(
        self, source: Source, model: ModelSpec, target_text: str, keep: Sequence[str], is_walk_forward: bool
    ) -> None:
        self.model, self.is_walk_forward = model, is_walk_forward
        self.has_regressions = bool(get_regression_attributes(model))
        self._regression_fits: RegressionFits = {}
        self.query = compile_for_learning(source, model)
        self.target = _resolve_target(self.query, target_text)
        self.outcome_columns = find_outcome_columns(self.target)
        check_no_leakage(self.query, self.target, self.outcome_columns)
        self.kept = resolve_kept_templates(self.query, self.target, keep, self.outcome_columns)
        check_copies_kept(self.query, self.target, self.kept)
        self.source_mask = SourceMask(self.query, self.target, self.outcome_columns, self.kept, is_walk_forward)
        self.is_fitted_whole, self.has_converged = False, True
        self._fitted_model: ModelSpec | None = None
        self.frequencies = _fetch_frequencies(self.query, self.target)
        self.retracted_attributes, self.leaking_constraints = dict[str, None](), dict[str, None]()

    def get_frequencies(self, is_selected: BoolArray) -> IntArray | FloatArray:
        """Return the frequency of each selected row of the target's class, which is 1 unless the class has one."""
        return np.ones(is_selected.sum(), np.int64) if self.frequencies is None else self.frequencies[is_selected]

    def build_graph(self) -> TemplateGraph:
        """Return the graph with all the evidence, in which no attribute of the held-out rows is fully observed."""
        graph = build_template_graph(self.query, [self.target], use_all_evidence=True)
        relation = self.target.template.relation
        hidden = {template for template in graph.templates if template.relation is relation} - self.kept
        return graph._replace(fully_observed=graph.fully_observed - hidden)

    def analyze_dependencies(self, graph: TemplateGraph, row_tables: RowTables | None) -> None:
        """Build the row-level dependency graph that the masks need, with the `row_tables` of `graph` if they exist."""
        row_tables = row_tables or RowTables.from_graph(graph)
        self._analyzer = LeakageAnalyzer(self.query, self.target, row_tables, list(graph.templates), self.kept)

    def build_mask(self, fold: Fold) -> HoldoutMask:
        """Return the evidence to change for `fold`, and record what the notes report about it."""
        mask, relation = self._analyzer.build_mask(fold.is_hidden), self.target.template.relation
        retracted = [
            template
            for template, rows in mask.hidden.items()
            if template.relation is not relation or (rows > fold.is_hidden).any()
        ]
        self.retracted_attributes |= dict.fromkeys(map(str, (*retracted, *mask.intervened)))
        self.leaking_constraints |= dict.fromkeys(map(str, mask.leaking_constraints))
        return mask

    def build_fold_query(
        self, fold: Fold, should_refit: bool, settings: EngineSettings
    ) -> tuple[CompiledQuery, QueryTarget]:
        """Return the query without the evidence that `fold` hides, and its target on the scored rows.

        Its regressions are fitted to the evidence that remains; or, unless `should_refit`, keep their last fit.
        """
        query = self._compile_masked_query(fold, self.model) if self.source_mask.is_needed else self.query
        mask = self.build_mask(fold)
        if self.is_fitted_whole:
            if should_refit or not self._fitted_model:
                self._fitted_model = self._fit_training_rows(query, mask, fold, settings)
            query = self._compile_masked_query(fold, self._fitted_model)
        query = self._analyzer.apply_mask(mask, query)
        if self.has_regressions and not self.is_fitted_whole:
            if should_refit or not self._regression_fits:
                self._regression_fits = fit_regressions(query, settings)
            query = insert_fits(query, self._regression_fits)
        target = _resolve_target(query, self.target.text)
        row_filter = self._analyzer.build_row_condition(self.target.template, fold.is_scored, target.template.relation)
        return query, target._replace(row_filter=row_filter)

    def _fit_training_rows(
        self, query: CompiledQuery, mask: HoldoutMask, fold: Fold, settings: EngineSettings
    ) -> ModelSpec:
        """Return the model as `learn` would fit it with no observation on the held-out rows, not even a kept one."""
        relation = self.target.template.relation
        kept = [template for template in self.kept if template.relation is relation and template.observed_value]
        mask = mask._replace(hidden={**mask.hidden, **dict.fromkeys(kept, fold.is_hidden)})
        fit = fit_query(self.model, self._analyzer.apply_mask(mask, query), settings)
        self.has_converged = fit.has_converged
        fitted = fit.render_model(FittedModelWriter(self.model), self.model.path, None)
        return parse_model(fitted.text, self.model.path, fitted.table_content or None)

    def _compile_masked_query(self, fold: Fold, model: ModelSpec) -> CompiledQuery:
        """Compile `model` over the source with the outcomes of `fold` set to NULL, which can change its rows."""
        compile_model = compile_for_learning if model is self.model else compile_fitted_model
        if not self.source_mask.is_needed:
            return compile_model(self.query.skeleton.source, model)
        template, condition = self.target.template, self._analyzer.build_row_condition
        source, marked_tables = self.source_mask.mask_source(condition(template, fold.is_hidden, template.relation))
        query = compile_model(source, model)
        relation = _resolve_target(query, self.target.text).template.relation
        self.source_mask.check_rows_remain(relation, condition(template, np.ones_like(fold.is_hidden), relation))
        return self.source_mask.retract_masked_observations(query, marked_tables)


def _fetch_frequencies(query: CompiledQuery, target: QueryTarget) -> FloatArray | None:
    if not (frequency := target.template.frequency):
        return None
    row_table = RowTable(query.skeleton.database, target.template.relation, [frequency], None)
    return row_table.fetch_values(row_table.get_column(frequency))


def _resolve_target(query: CompiledQuery, text: str) -> QueryTarget:
    location = format_option("target", text)
    expression = parse_expression(text, location, QuestionError)
    chain = expression.chains.get(expression.tree.name, ())
    if len(chain) != 2 or any(segment.key for segment in chain):
        raise QuestionError(location, "it is not an attribute of a class", "write it as in Game.result")
    model_classes, (class_name, name) = query.skeleton.classes, (segment.name for segment in chain)
    if class_name.lower() not in model_classes:
        raise QuestionError(
            location,
            f"there is no class {class_name}",
            suggest_name(class_name, [candidate.name for candidate in model_classes.values()]),
        )
    model_class = model_classes[class_name.lower()]
    attribute_names = {
        key: attribute.name
        for ancestor in model_class.get_ancestors()
        for key, attribute in ancestor.spec.attributes.items()
    }
    if name.lower() not in attribute_names:
        raise QuestionError(
            location, f"{model_class.name} has no attribute {name}", suggest_name(name, attribute_names.values())
        )
    return QueryTarget(
        text,
        query.get_template(query.compiled_model.get_attribute(model_class, name.lower())),
        model_class.build_membership() if model_class.superclass else None,
        model_class,
    )
