"""Fits all the learnable parts of a model: its regressions, and then its parameters and tables."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from prmdb.arrays import FloatArray
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.settings import EngineSettings
from prmdb.ir.graph import TemplateGraph
from prmdb.learning.marginal.partition import find_graph_parameters, partition_for_learning
from prmdb.learning.parameters.compilation import build_learning_problem
from prmdb.learning.parameters.fitting import fit_parameters
from prmdb.learning.parameters.identifiability import assess_identifiability
from prmdb.learning.parameters.marking import get_regression_attributes, get_table_attributes
from prmdb.learning.parameters.problem import NamedValues
from prmdb.learning.parameters.rewriting import FittedModel, FittedModelWriter
from prmdb.learning.parameters.summary import (
    ParameterRow,
    describe_convergence,
    generate_identifiability_notes,
    generate_parameter_rows,
)
from prmdb.learning.parameters.timeout import FitTimeout
from prmdb.model.spec import AttributeName, Coefficients, ModelSpec
from prmdb.planner.planner import get_discrete_settings, reject_sampling_method
from prmdb.planner.problem import TemplateProblem
lazy from prmdb.learning.marginal.fitting import find_fixed_parameters, fit_network
lazy from prmdb.learning.marginal.summary import generate_marginal_notes, generate_marginal_rows
lazy from prmdb.learning.marginal.uncertainty import assess_uncertainty
lazy from prmdb.learning.regression.fitting import fit_regressions, insert_fits
lazy from prmdb.learning.regression.summary import generate_regression_notes, generate_regression_rows


class _Estimates(NamedTuple):
    """The fit of one part of a model. `pooled_rows` has each table's distribution for parent values without a row."""

    named_values: NamedValues
    pooled_rows: Sequence[FloatArray]
    rows: list[ParameterRow]
    notes: list[str]
    has_converged: bool


_NO_ESTIMATES = _Estimates(NamedValues({}, {}), (), [], [], True)


class ModelFit(NamedTuple):
    """The fitted values of a model, and the result rows and notes that describe them."""

    named_values: NamedValues
    pooled_rows: Sequence[FloatArray]
    coefficients: Mapping[AttributeName, Coefficients]
    rows: list[ParameterRow]
    notes: tuple[str, ...]
    has_converged: bool

    def render_model(self, writer: FittedModelWriter, path: Path, database_location: str | None) -> FittedModel:
        return writer.render_fitted(self.named_values, self.pooled_rows, self.coefficients, path, database_location)


def fit_query(model: ModelSpec, query: CompiledQuery, settings: EngineSettings) -> ModelFit:
    """Fit `model` to the evidence of `query`, which is compiled from it by `compile_for_learning`."""
    fits = fit_regressions(query, settings) if get_regression_attributes(model) else {}
    continuous = discrete = _NO_ESTIMATES
    if model.parameters or get_table_attributes(model):
        continuous, discrete = _fit_parameters(model, insert_fits(query, fits) if fits else query, settings)
    parameters = {**continuous.named_values.parameters, **discrete.named_values.parameters}
    ranks = {name: rank for rank, name in enumerate(model.parameters)}
    rows = sorted([*continuous.rows, *discrete.rows], key=lambda row: ranks.get(row.parameter, len(ranks)))
    rows += [row for fit in fits.values() for row in generate_regression_rows(fit)]
    regression_notes = (note for fit in fits.values() for note in generate_regression_notes(fit))
    return ModelFit(
        discrete.named_values._replace(parameters=parameters),
        discrete.pooled_rows,
        {name: fit.coefficients for name, fit in fits.items()},
        rows,
        (*continuous.notes, *discrete.notes, *regression_notes),
        continuous.has_converged and discrete.has_converged,
    )


def _fit_parameters(model: ModelSpec, query: CompiledQuery, settings: EngineSettings) -> tuple[_Estimates, _Estimates]:
    """Return the fits of the parameters and tables in the continuous part of `query`, and in its discrete part."""
    graph = build_template_graph(query, (), use_all_evidence=True)
    discrete_graph, continuous_graph = partition_for_learning(graph)
    discrete_names = set(model.parameters)
    discrete = continuous = _NO_ESTIMATES
    if continuous_graph:
        discrete_names = find_graph_parameters(discrete_graph) if discrete_graph else set()
        if not discrete_graph:
            problem = "parameters beside real-valued attributes are fitted by their likelihood, without sampling"
            reject_sampling_method(settings, problem)
        continuous_model = _select_parameters(model, lambda name: name not in discrete_names)
        continuous = _fit_continuous_part(continuous_model, continuous_graph, settings)
        settings = get_discrete_settings(settings)
    if discrete_names or get_table_attributes(model):
        discrete = _fit_discrete_part(
            _select_parameters(model, lambda name: name in discrete_names),
            query,
            discrete_graph or graph._replace(templates=(), inputs=()),
            settings,
        )
    return continuous, discrete


def _select_parameters(model: ModelSpec, is_selected: Callable[[str], bool]) -> ModelSpec:
    return model._replace(parameters={name: value for name, value in model.parameters.items() if is_selected(name)})


def _fit_continuous_part(model: ModelSpec, graph: TemplateGraph, settings: EngineSettings) -> _Estimates:
    if not model.parameters:
        return _NO_ESTIMATES
    network = TemplateProblem(graph, settings).ground_continuous()
    fit = fit_network(model, network, settings)
    settings.progress("computing the standard errors", 0.0)
    uncertainty = assess_uncertainty(fit.optimizer, fit.optimum)
    notes = generate_marginal_notes(model, fit, uncertainty, find_fixed_parameters(model, network))
    rows = list(generate_marginal_rows(model, fit, uncertainty))
    return _Estimates(NamedValues(fit.values, {}), (), rows, [*notes], fit.optimum.has_converged)


def _fit_discrete_part(
    model: ModelSpec,
    query: CompiledQuery,
    graph: TemplateGraph,
    settings: EngineSettings,
) -> _Estimates:
    problem = build_learning_problem(model, query, graph, settings)
    fit_result = fit_parameters(problem, settings)
    settings.progress("checking identifiability", 0.0)
    identifiability = assess_identifiability(
        problem, fit_result.point, fit_result.counts, fit_result.e_step, FitTimeout(settings.max_seconds)
    )
    return _Estimates(
        problem.get_named_values(fit_result.point),
        problem.tables.pool_rows(fit_result.counts),
        list(generate_parameter_rows(model, problem, fit_result, identifiability)),
        [describe_convergence(fit_result), *generate_identifiability_notes(model, problem, identifiability)],
        fit_result.has_converged,
    )
