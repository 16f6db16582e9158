"""Storing and checking the rows of the factors, and Newton's method on them."""

import math
from collections.abc import Sequence

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray
from prmdb.density.expressions import make_column, substitute_expressions
from prmdb.density.families import FINITE
from prmdb.density.finite_families import Requirement
from prmdb.engines.settings import EngineSettings
from prmdb.engines.sql_gaussian import statements
from prmdb.engines.sql_gaussian.block_solver import solve_systems
from prmdb.engines.sql_gaussian.factors import PREDICTOR, LinearFactor
from prmdb.engines.sql_gaussian.forms import build_stored_sql, load_vectors
from prmdb.engines.sql_gaussian.latents import LatentLayout
from prmdb.engines.sql_gaussian.precision import PlannedFactor, Precision, WeightedRows
from prmdb.engines.sql_gaussian.validation import check_arguments, find_violation, list_form_requirements
from prmdb.errors import ImpossibleEvidenceError, RefusedError, translate_sql_errors
from prmdb.ground.continuous.value_types import EVALUATION_FIX
from prmdb.ground.dependency_graph import check_acyclic
from prmdb.ground.row_tables import RowTables
from prmdb.ir.templates import sort_topologically
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.option_names import format_option

# The error of every mean, in its posterior sds.
MODE_ERROR = 1e-6
_MAX_NEWTON_STEPS, _MAX_HALVINGS = 100, 60
# The relative error of a Newton step; and the squared length, in sds, below which it needs no line search.
_STEP_ERROR, _MAX_UNCHECKED_DECREMENT = 1e-2, 1e-2
_MIN_WEIGHT = -1e-9


def store_factors(layout: LatentLayout, factors: Sequence[PlannedFactor]) -> list[WeightedRows]:
    """Store the indices of the latents and the rows of `factors`, and check them. Return those that read latents."""
    graph, database = layout.graph, layout.graph.skeleton.database
    for component, is_cycle in sort_topologically(list(graph.templates)):
        if is_cycle:
            check_acyclic(
                RowTables.from_graph(graph._replace(templates=tuple(component), inputs=(), targets=())), component
            )
    for space in dict.fromkeys(layout.spaces.values()):
        space.join.target.table_expression = database.materialize_query(space.join.target.table_expression)
    parts = []
    for planned in factors:
        factor, template = planned.factor, planned.factor.form.template
        rows = statements.build_factor_rows(factor, planned.has_noise)
        with translate_sql_errors(template.location, EVALUATION_FIX, template.error_type):
            if factor.form.sides:
                rows = table = database.materialize_query(rows)
                parts.append(WeightedRows(planned, table, *statements.get_newton_terms(factor)))
            _check_factor(database, factor, rows)
    return parts


def _check_factor(database: Database, factor: LinearFactor, rows: SqlExpr) -> None:
    form, location = factor.form, factor.form.template.location
    requirements = [*factor.requirements, *list_form_requirements(form, "mean" if factor.is_gaussian else "predictor")]
    check_arguments(database, form, factor.condition, rows, requirements)
    if form.sides and factor.is_gaussian:
        return
    at_origin = Requirement("log density", substitute_expressions(factor.log_density, {PREDICTOR: form.offset}), FINITE)
    if not (violation := find_violation(database, form, factor.condition, rows, [at_origin])):
        return
    if form.sides:
        raise _build_newton_error(location, f"the density of {violation[1]} is not finite where the latents are 0")
    problem = f"the value of {violation[1]} is impossible, given the model and the other observations"
    raise ImpossibleEvidenceError(location, problem, "correct the observation, or the model")


def _build_newton_error(location: str, reason: str) -> RefusedError:
    fix = f"run it in memory, with {format_option('executor', 'numpy')} and a higher {format_option('memory_limit')}"
    return RefusedError(location, f"Newton's method in the database fails: {reason}", fix)


def find_mode(
    layout: LatentLayout, parts: Sequence[WeightedRows], settings: EngineSettings
) -> tuple[FloatArray, Precision]:
    """Return the mode, as a column, and the precision matrix there."""
    if all(part.planned.factor.is_gaussian for part in parts):
        precision = Precision(layout, parts)
        mode = solve_systems(precision, precision.compute_right_hand_side(), MODE_ERROR)[0]
        if precision.is_ill_conditioned:
            # One step of iterative refinement removes the rounding errors of the right-hand side.
            mode -= solve_systems(precision, precision.multiply_rows(mode, subtract_responses=True), MODE_ERROR)[0]
        return mode, precision
    database, point = layout.graph.skeleton.database, np.zeros((layout.size, 1))
    for step_index in range(_MAX_NEWTON_STEPS):
        settings.progress("finding the mode", step_index / _MAX_NEWTON_STEPS)
        with database.temp_table_scope():
            precision = Precision(layout, [_linearize_rows(database, part, point) for part in parts])
            gradient = precision.compute_right_hand_side() - precision.multiply(point)
            step = solve_systems(precision, gradient, MODE_ERROR, _STEP_ERROR)[0]
        del precision
        decrement = float(np.vdot(step, gradient))
        point += step if decrement < _MAX_UNCHECKED_DECREMENT else _search_line(database, parts, point, step)
        if decrement < MODE_ERROR:
            return point, Precision(layout, [_linearize_rows(database, part, point) for part in parts])
    raise _build_newton_error("the plan", f"it has not converged in {_MAX_NEWTON_STEPS} steps")


def _linearize_rows(database: Database, part: WeightedRows, point: FloatArray) -> WeightedRows:
    """Return `part` with its predictor and its weight at `point` stored, unless it is Gaussian."""
    if (factor := part.planned.factor).is_gaussian:
        return part
    weight = make_column(len(factor.form.columns))
    with load_vectors(database, factor.form.sides, point) as joins:
        predictors = statements.build_predictors(factor, part.rows, joins)
        columns = {f"c{weight.value}": build_stored_sql(part.weight)}
        rows = database.materialize_query(build.select(columns, predictors, star=True))
    if database.has_rows(
        build.select(
            {}, rows, star=True, where=build.binary(exp.LT, build_stored_sql(weight), build.literal(_MIN_WEIGHT))
        )
    ):
        template = factor.form.template
        raise _build_newton_error(template.location, f"the log density of {template} is not concave")
    return part._replace(
        rows=rows, weight=weight, response=substitute_expressions(part.response, {part.weight: weight})
    )


def _search_line(database: Database, parts: Sequence[WeightedRows], point: FloatArray, step: FloatArray) -> FloatArray:
    """Return `step`, halved until it increases the log density."""
    start_value = _compute_log_density(database, parts, point)
    for _ in range(_MAX_HALVINGS):
        if start_value < _compute_log_density(database, parts, point + step) < math.inf:
            return step
        step = step / 2
    raise _build_newton_error("the plan", "no step increases the density")


def _compute_log_density(database: Database, parts: Sequence[WeightedRows], point: FloatArray) -> float:
    total = 0.0
    for (factor, _), rows, _, _ in parts:
        with database.temp_table_scope(), load_vectors(database, factor.form.sides, point) as joins:
            columns = {"total": build.call("sum", build_stored_sql(factor.log_density))}
            query = build.select(columns, statements.build_predictors(factor, rows, joins))
            total += database.fetch_rows(query)[0][0] or 0.0
    return total
