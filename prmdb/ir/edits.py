"""Evidence retraction and interventions (the do-operator) on selected rows of a factor template.

Each function returns a new revision of the template, which `CompiledQuery.replace_templates` puts into a new query.
"""

from typing import assert_never

from sqlglot import exp

from prmdb.ir.cpd_builders import (
    build_case_cpd,
    build_parametric_case_cpd,
    build_parametric_cpd,
    build_point_mass_cpd,
    cast_to_double,
)
from prmdb.ir.templates import (
    AggregateCpd,
    DeterministicCpd,
    FactorTemplate,
    InterfaceCpd,
    ParametricCpd,
    StochasticCpd,
)
from prmdb.skeleton.rows import LazyPredicate, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def retract_evidence(template: FactorTemplate, row_filter: SqlExpr) -> FactorTemplate:
    """Return `template` without its observations on the rows that satisfy `row_filter`."""
    observed_value = template.observed_value and build.case([(row_filter, exp.Null())], template.observed_value)
    return template.replace(observed_value=observed_value)


def retract_all_evidence(template: FactorTemplate) -> FactorTemplate:
    """Return `template` without any observation, whether it comes from the data or from the query."""
    return template.replace(observed_value=None, is_query_evidence=False)


def observe_real(template: FactorTemplate, row_filter: SqlExpr, value: SqlExpr) -> FactorTemplate:
    """Return the real `template` observed as `value` on the rows that satisfy `row_filter`."""
    return template.replace(observed_value=build.case([(row_filter, cast_to_double(value))], template.observed_value))


def apply_intervention(template: FactorTemplate, row_filter: SqlExpr, value: SqlExpr) -> FactorTemplate:
    """Return `template` set to `value`, and disconnected from its parents, on the rows that satisfy `row_filter`.

    The filter enters the CPD as a single boolean input, so the other rows still share their tables.
    """
    is_intervened = make_symbol(LazyPredicate((), lambda: build.is_true(row_filter)))
    is_unaffected = build.not_(is_intervened)
    cpd = template.cpd
    match cpd:
        case StochasticCpd():
            cpd = build_case_cpd([(is_intervened, build_point_mass_cpd(value)), (None, cpd)])
        case ParametricCpd():
            cpd = build_parametric_case_cpd([(is_intervened, build_parametric_cpd("constant", value)), (None, cpd)])
        case DeterministicCpd():
            cpd = cpd._replace(components=(build.case([(is_intervened, value)], cpd.components[0]),))
        case AggregateCpd() | InterfaceCpd():
            raise TypeError(f"{template} is not an attribute of a row or of an unrolled instance")
        case _:
            assert_never(cpd)
    return retract_evidence(template, is_intervened).replace(
        cpd=cpd,
        parent_filters={
            parent: build.all_of([parent_filter, is_unaffected]) if parent_filter else is_unaffected
            for parent, parent_filter in template.parent_filters.items()
        },
        must_be_observed=template.must_be_observed and build.all_of([template.must_be_observed, is_unaffected]),
    )
