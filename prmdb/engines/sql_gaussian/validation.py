"""Checks of the arguments of distributions, by their extreme values over a table's rows."""

from collections.abc import Sequence

import numpy as np

from prmdb.density.expressions import Expression
from prmdb.density.families import FINITE
from prmdb.density.finite_families import Requirement
from prmdb.engines.sql_gaussian.forms import LinearForm, build_stored_sql
from prmdb.skeleton.rows import select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database


def list_form_requirements(form: LinearForm, name: str) -> list[Requirement]:
    return [Requirement(name, expression, FINITE) for expression in form.get_expressions()]


def find_violation(
    database: Database, form: LinearForm, condition: SqlExpr | None, rows: SqlExpr, requirements: Sequence[Requirement]
) -> tuple[Requirement, str, float] | None:
    """Return a requirement that one of `rows` violates, the name of that row's variable, and the value.

    `rows` has the stored columns of `form` on the rows that satisfy `condition`. The valid values of a requirement
    are an interval, and NaN is the greatest DOUBLE, so the extremes and the count of NULLs decide.
    """
    columns: dict[str, SqlExpr] = {"row_count": build.template("count(*)")}
    for index, requirement in enumerate(requirements):
        value = build_stored_sql(requirement.value)
        columns |= {f"{function}{index}": build.call(function, value) for function in ("count", "min", "max")}
    ((row_count, *statistics),) = database.fetch_rows(build.select(columns, rows))
    for index, requirement in enumerate(requirements if row_count else ()):
        value_count, *extremes = statistics[3 * index : 3 * index + 3]
        for extreme in extremes if value_count == row_count else [None]:
            if not requirement.constraint.is_satisfied(number := np.float64(np.nan if extreme is None else extreme)):
                return requirement, _fetch_variable_name(database, form, condition, requirement.value, extreme), number
    return None


def check_arguments(
    database: Database, form: LinearForm, condition: SqlExpr | None, rows: SqlExpr, requirements: Sequence[Requirement]
) -> None:
    """Raise the template's error if `find_violation` finds one."""
    if not (violation := find_violation(database, form, condition, rows, requirements)):
        return
    (requirement, name, value), template = violation, form.template
    problem, fix = f"the {requirement.name} of {name} is {value:.10g}", f"make it {requirement.constraint.description}"
    if np.isnan(value):
        problem = f"the {requirement.name} of {name} is NULL or undefined"
        fix = "handle a NULL with coalesce() or a separate case, and keep ln() and sqrt() to positive numbers"
    raise template.error_type(template.location, problem, fix)


def _fetch_variable_name(
    database: Database, form: LinearForm, condition: SqlExpr | None, expression: Expression, value: float | None
) -> str:
    template, sql = form.template, form.build_source_sql(expression)
    has_value = build.is_null(sql) if value is None else build.equal(sql, build.literal(float(value)))
    keys = select_from(
        template.relation,
        {"key": template.relation.build_key_text()},
        build.all_of(filter(None, [condition, has_value])),
    )
    ((key,),) = database.fetch_rows(build.select({"key": build.call("min", build.column("key"))}, keys))
    return f"{template.relation.name}[{key}].{template.name}" if template.is_attribute else template.name
