"""The distribution of a regression's discrete variables on the training rows where they are unknown."""

from collections.abc import Collection

import numpy as np

from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.regression import BoundRegression
from prmdb.engines.results import SparseMarginals
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, find_ancestors
from prmdb.learning.parameters.compilation import build_discrete_graph, build_learning_problem
from prmdb.learning.parameters.fitting import fit_parameters
from prmdb.learning.regression.training import TrainingRows, encode_variable
from prmdb.planner.planner import get_discrete_settings, solve_ground_marginals
from prmdb.planner.problem import build_target_problem
from prmdb.skeleton.rows import get_symbol

_PLAIN_COLUMN_FIX = "read a plain column with no attribute of its name, whose NULL gets an effect of its own"


def expand_unknown_terms(
    query: CompiledQuery,
    regression: BoundRegression,
    training: TrainingRows,
    unfitted: Collection[FactorTemplate],
    settings: EngineSettings,
) -> TrainingRows:
    """Return `training` with a row for each joint value that its unknown variables can have, and its probability.

    In `query`, the regressions of the templates `unfitted` must read no parent. The probabilities are then given all
    the evidence but those regressions' outcomes, under the tables and parameters that fit that evidence.

    Raises:
        RefusedError: If that distribution is not discrete, or cannot identify the regression.
    """
    for text, is_unknown in training.is_unknown.items():
        if is_unknown.all():
            fix = "use a reference as a term, which has an effect for each row; or write `parents`, or `parameters`"
            raise _build_refusal(regression, training, text, "so nothing shows what its values mean", fix)
    values = tuple(regression.values[text] for text in training.is_unknown)
    joint = FactorTemplate(
        f"the unknown terms of {regression.label}", regression.relation, regression.attribute.location
    )
    joint.set_cpd(DeterministicCpd(values, tuple(get_symbol(value).template.state_order for value in values)))
    target = QueryTarget(joint.name, joint.freeze(), None, query.skeleton.classes[regression.name[0]])
    graph = build_discrete_graph(query, [target])
    _check_distribution(graph, regression, training, unfitted)
    marginals = _compute_marginals(query, graph, get_discrete_settings(settings))
    marginals = marginals.select_entries(
        np.flatnonzero((marginals.probabilities > 0) & np.isin(marginals.instance_indices, training.rows))
    )
    indices = np.searchsorted(training.rows, marginals.instance_indices)
    variables = {
        text: variable._replace(values=variable.values[indices]) for text, variable in training.variables.items()
    }
    states = np.array(marginals.states.values, object).reshape(-1, len(values))
    for text, column in zip(training.is_unknown, states.T, strict=True):
        variables[text] = encode_variable(column, marginals.state_indices, is_smooth=not variables[text].levels)
    return training._replace(
        rows=training.rows[indices],
        outcomes=training.outcomes[indices],
        weights=training.weights[indices],
        variables=variables,
        probabilities=marginals.probabilities,
    )


def _check_distribution(
    graph: TemplateGraph, regression: BoundRegression, training: TrainingRows, unfitted: Collection[FactorTemplate]
) -> None:
    parents = {
        template: [parent for parent in template.get_parent_templates() if parent not in graph.fully_observed]
        for template in graph.templates
    }
    for text in training.is_unknown:
        template = get_symbol(regression.values[text]).template
        if graph.has_reals or template not in parents:
            raise _build_refusal(
                regression, training, text, "and is real-valued or depends on a real", _PLAIN_COLUMN_FIX
            )
        if any(ancestor in unfitted for ancestor in find_ancestors(parents, [template])):
            raise _build_refusal(regression, training, text, "and depends on that regression", _PLAIN_COLUMN_FIX)


def _compute_marginals(query: CompiledQuery, graph: TemplateGraph, settings: EngineSettings) -> SparseMarginals:
    problem = build_learning_problem(query.skeleton.model, query, graph, settings)
    grounding = problem.grounding
    if problem.parameters.cpds or problem.tables.size:
        grounding = problem.build_grounding(fit_parameters(problem, settings).point)
    result = solve_ground_marginals(build_target_problem(problem.graph, grounding, settings))
    return result.get_marginals(problem.graph.targets[0], None)[1]


def _build_refusal(
    regression: BoundRegression, training: TrainingRows, text: str, reason: str, fix: str
) -> RefusedError:
    problem = (
        f"the regression of {regression.label} cannot be fitted: it reads {text}, which is unknown on "
        f"{training.is_unknown[text].sum():,} of the {len(training.rows):,} rows with an outcome, {reason}"
    )
    return RefusedError(regression.attribute.location, problem, fix)
