"""The contribution of each term of a fitted `regression` to a row's prediction, relative to the average row.

The average row has each term's mean effect over the rows of the class. For a real, a contribution is the difference
from that mean. Otherwise it is a share of the difference in the log odds of some states. With two states that is linear
too. With more, the shares are the integrated gradients along the line between the two rows, so they still add up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from prmdb.arrays import BoolArray, FloatArray, IntArray
from prmdb.compiler.instances import is_uncertain
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.regression import BoundRegression, bind_regression
from prmdb.compiler.resolver import ResolutionContext
from prmdb.engines.results import NumericSummary, SparseMarginals
from prmdb.engines.settings import EngineSettings
from prmdb.engines.summaries import summarize_marginals
from prmdb.ground.row_tables import RowTable
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DeterministicCpd, FactorTemplate
from prmdb.planner.planner import solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import is_integer, is_numeric
lazy from prmdb.compiler.regression_sql import build_predictors

_QUADRATURE_POINTS = 32
_NUMBER_SQL = "printf(CASE WHEN abs($x) >= 1000 THEN '%.0f' ELSE '%.4g' END, CAST($x AS DOUBLE))"


class Contributions(NamedTuple):
    """Matrices with a row for each requested row and a column for each term. `effects` is NaN where it does not apply.

    Attributes:
        labels: The term with its values on the row, as in `age = 31`.
        errors: A bound on the error of each of `effects`, which is not 0 if its term reads a sampled variable.
        methods: The method of each term.
    """

    labels: Any
    effects: FloatArray
    errors: FloatArray
    methods: list[str]


def list_regressions(query: CompiledQuery, template: FactorTemplate) -> list[BoundRegression]:
    """Return the fitted regressions that define `template`, each on the rows of its class that no subclass overrides.

    There is none after an intervention on `template`, or if it is uncertain which class defines it on a row.
    """
    if not (template.is_attribute and template.attribute and template.cpd is template.original.cpd):
        return []
    root, name = template.attribute[0], template.name.lower()
    owners = [owner for owner in dict.fromkeys([root, *root.iter_descendants()]) if name in owner.spec.attributes]
    if any(owner.is_uncertain for owner in owners):
        return []
    regressions = []
    for owner in owners:
        if (attribute := owner.spec.attributes[name]).regression and attribute.regression.coefficients:
            overriders = (other for other in owners if other is not owner and owner in other.get_ancestors())
            conditions = [build.not_(build.is_true(other.build_membership())) for other in overriders]
            row_filter = build.is_true(build.all_of(filter(None, [owner.build_membership(), *conditions])))
            context = ResolutionContext(owner, attribute.location)
            scope = query.binder.create_scope(context, owner.relation, [], row_filter)
            regressions.append(bind_regression(query.binder, attribute, scope))
    return regressions


def compute_contributions(
    query: CompiledQuery, template: FactorTemplate, rows: IntArray, is_chosen: BoolArray, settings: EngineSettings
) -> Contributions:
    """Return the contributions to `template` on `rows`, which are ranks in key order.

    Args:
        is_chosen: For each of `rows`, the mask of the declared states whose log odds are explained.
    """
    parts = [
        _compute_regression_contributions(query, template, regression, rows, is_chosen, settings)
        for regression in list_regressions(query, template)
    ]
    labels, effects, errors = (np.hstack([part[index] for part in parts]) for index in range(3))
    return Contributions(labels, effects, errors, [method for part in parts for method in part.methods])


def format_contribution_notes(contributions: Contributions) -> list[str]:
    """Return a note on the error of the effects, unless all are exact."""
    if "approximate" in contributions.methods:
        return ["The effect of a term that reads an unknown is approximate, with an unknown error."]
    if not (error := contributions.errors.max(initial=0)):
        return []
    return [f"The effect of a term that reads an unknown has an error of at most {error:.2g}."]


def rank_terms(contributions: Contributions) -> IntArray:
    """Return the terms of each row by descending absolute effect. Those that do not apply are last."""
    return np.argsort(-abs(contributions.effects).round(12), axis=1, kind="stable")


def _compute_regression_contributions(
    query: CompiledQuery,
    template: FactorTemplate,
    regression: BoundRegression,
    rows: IntArray,
    is_chosen: BoolArray,
    settings: EngineSettings,
) -> Contributions:
    assert regression.attribute.regression and regression.attribute.regression.coefficients
    coefficients = regression.attribute.regression.coefficients
    terms, output_count = coefficients.terms, len(coefficients.intercepts)
    expressions = [
        build_predictors(
            coefficients._replace(intercepts=[0.0] * output_count, terms=[term]), regression.values, regression.relation
        )
        for term in terms
    ]
    reader = _RowReader(query, template, regression, [output for term in expressions for output in term], settings)
    differences, errors = np.zeros((2, len(rows), len(terms), output_count))
    average = np.array(coefficients.intercepts)
    for term_index, output_index in np.ndindex(differences.shape[1:]):
        effects, effect_errors = reader.read_means(expressions[term_index][output_index])
        mean, mean_error = effects @ reader.weights, effect_errors @ reader.weights
        differences[:, term_index, output_index] = effects[rows] - mean
        errors[:, term_index, output_index] = effect_errors[rows] + mean_error
        average[output_index] += mean
    slopes = _compute_mean_slopes(average, differences.sum(axis=1), is_chosen)[:, None]
    effects = np.where(reader.applies[rows, None], (differences * slopes).sum(axis=2), np.nan)

    value_labels = {text: reader.read_labels(text)[rows] for text in regression.values}
    labels = np.empty(effects.shape, object)
    for index, term in enumerate(terms):
        labels[:, index] = list(map(", ".join, zip(*map(value_labels.__getitem__, term.texts), strict=True)))
    methods = [reader.result_label if is_uncertain(outputs[0]) else "exact" for outputs in expressions]
    return Contributions(labels, effects, (errors * abs(slopes)).sum(axis=2), methods)


def _compute_mean_slopes(average: FloatArray, differences: FloatArray, is_chosen: BoolArray) -> FloatArray:
    """Return the mean gradient of each row's explained quantity, from the predictors `average` to the row's own."""
    if not is_chosen.shape[1]:
        return np.ones_like(differences)
    if len(average) == 1:
        return is_chosen[:, 1:] * 1.0 - is_chosen[:, :1]
    slopes = np.zeros_like(differences)
    for point, weight in zip(*np.polynomial.legendre.leggauss(_QUADRATURE_POINTS), strict=True):
        scores = average + (point + 1) / 2 * differences
        chosen, others = (special.softmax(np.where(mask, scores, -np.inf), axis=1) for mask in (is_chosen, ~is_chosen))
        slopes += weight / 2 * (chosen - others)
    return slopes


class _RowReader:
    """Evaluates `expressions` and the variables of `regression` on every row: in SQL, or by inference if uncertain.

    Attributes:
        applies: Whether `regression` defines `template` on each row.
        weights: The share of each row in the average row.
    """

    def __init__(
        self,
        query: CompiledQuery,
        template: FactorTemplate,
        regression: BoundRegression,
        expressions: Sequence[SqlExpr],
        settings: EngineSettings,
    ) -> None:
        self._query, self._regression, self._interval = query, regression, settings.interval
        assert regression.row_filter
        row_filter, frequency = regression.row_filter, template.frequency or build.literal(1.0)
        expressions = [*expressions, *regression.values.values()]
        plain_expressions = [row_filter, frequency, *(item for item in expressions if not is_uncertain(item))]
        self._row_table = RowTable(query.skeleton.database, template.relation, plain_expressions, None)
        self.applies = self._row_table.evaluate_predicate(row_filter)
        weights = self._fetch_numbers(frequency) * self.applies
        self.weights = weights / (weights.sum() or 1)

        self._marginals: dict[int, SparseMarginals | NumericSummary] = {}
        self.result_label = "exact"
        if uncertain := list(filter(is_uncertain, expressions)):
            targets = [self._build_target(template, expression, row_filter) for expression in uncertain]
            graph = build_template_graph(query, targets, use_all_evidence=False)
            result = solve_marginals(TemplateProblem(graph, settings))
            self.result_label = result.method
            for expression, target in zip(uncertain, graph.targets, strict=True):
                self._marginals[id(expression)] = result.get_marginals(target, None)[1]

    def _build_target(self, template: FactorTemplate, expression: SqlExpr, row_filter: SqlExpr) -> QueryTarget:
        term = FactorTemplate(f"a term of {template}", template.relation, self._regression.attribute.location)
        term.row_filter = row_filter
        term.set_cpd(DeterministicCpd((expression,)), row_filter)
        return QueryTarget(term.name, term.freeze(), row_filter)

    def _fetch_numbers(self, expression: SqlExpr) -> FloatArray:
        column = build.cast(self._row_table.get_column(expression), "DOUBLE")
        return self._row_table.fetch_values(build.call("coalesce", column, build.literal(0.0)))

    def read_means(self, expression: SqlExpr) -> FloatArray:
        """Return the posterior mean of `expression` on each row, and its error."""
        statistics = np.zeros((2, self._row_table.row_count))
        if (marginals := self._marginals.get(id(expression))) is None:
            statistics[0] = self._fetch_numbers(expression)
        else:
            summary = (
                summarize_marginals(marginals, self._interval) if isinstance(marginals, SparseMarginals) else marginals
            )
            statistics[:, self.applies] = summary.means, summary.errors
        return statistics

    def read_labels(self, text: str) -> Any:
        """Return `text = value` for the variable `text` on each row, or only `text` where its value is uncertain."""
        value = self._regression.values[text]
        if (marginals := self._marginals.get(id(value))) is None:
            sql_type = self._query.skeleton.infer_type(self._regression.relation, value)
            is_rounded = is_numeric(sql_type) and not is_integer(sql_type) and text not in self._regression.key_texts
            column = self._row_table.get_column(value)
            label = build.template(_NUMBER_SQL, x=column) if is_rounded else build.cast(column, "VARCHAR")
            return f"{text} = " + self._row_table.fetch_values(build.call("coalesce", label, build.literal("NULL")))
        labels, rows = np.full(self._row_table.row_count, text, object), np.flatnonzero(self.applies)
        if isinstance(marginals, NumericSummary):
            is_certain = marginals.sds == 0
            labels[rows[is_certain]] += np.strings.mod(" = %.4g", marginals.means[is_certain]).astype(object)
        else:
            certain = marginals.select_entries(np.flatnonzero((marginals.probabilities == 1) & ~(marginals.errors > 0)))
            states = [
                f"{state:.4g}" if isinstance(state, float) else format_state(state) for state in certain.states.values
            ]
            labels[rows[certain.instance_indices]] += " = " + np.array(states, object)[certain.state_indices]
        return labels
