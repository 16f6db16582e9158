"""Constructors of random CPDs that both the compiler and interventions use."""

from collections.abc import Iterable, Sequence

from sqlglot import exp

from prmdb.ir.templates import CHILD_STATE, MUST_SUM_TO_ONE, ParametricCase, ParametricCpd, StochasticCpd
from prmdb.skeleton.rows import get_structural_key
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def cast_to_double(expression: SqlExpr) -> SqlExpr:
    return build.cast(expression, "DOUBLE")


def build_case_cpd(cases: list[tuple[SqlExpr | None, StochasticCpd]]) -> StochasticCpd:
    """Return the CPD that equals that of the first of `cases` whose condition holds. A condition of None is the
    default.
    """
    conditional = [(condition, cpd.get_expressions()) for condition, cpd in cases if condition is not None]
    default = next((cpd.get_expressions() for condition, cpd in cases if condition is None), None)

    def build_field(field_index: int) -> SqlExpr:
        if (
            default
            and default[field_index].is_number
            and all(
                get_structural_key(weights[field_index]) == get_structural_key(default[field_index])
                for _, weights in conditional
            )
        ):
            return default[field_index]
        branches = [(condition, weights[field_index]) for condition, weights in conditional]
        return build.case(branches, default[field_index] if default else None)

    is_structured = any(cpd.cases for _, cpd in cases)
    flat_cases = _flatten_cases((condition, cpd.get_cases()) for condition, cpd in cases) if is_structured else ()
    return StochasticCpd(build_field(0), build_field(1), build_field(2), flat_cases)


def build_parametric_case_cpd(cases: Iterable[tuple[SqlExpr | None, ParametricCpd]]) -> ParametricCpd:
    """Return the CPD that equals that of the first of `cases` whose condition holds. None is always true."""
    return ParametricCpd(_flatten_cases((condition, cpd.cases) for condition, cpd in cases))


def build_parametric_cpd(family: str, *arguments: SqlExpr) -> ParametricCpd:
    return ParametricCpd((ParametricCase(None, family, tuple(map(cast_to_double, arguments))),))


def _flatten_cases(groups: Iterable[tuple[SqlExpr | None, Sequence[ParametricCase]]]) -> tuple[ParametricCase, ...]:
    """Return one list of cases for `groups`, each of which has a condition and a list of cases of its own.

    If a group applies and none of its cases does, no later group applies either.
    """
    flat_cases: list[ParametricCase] = []
    exclusions: list[SqlExpr] = []
    for group_condition, cases in groups:
        for case in cases:
            conditions = [*exclusions, *filter(None, (group_condition, case.condition))]
            flat_cases.append(case._replace(condition=build.all_of(conditions) if conditions else None))
        if group_condition is None:
            break
        if cases[-1].condition is not None:
            exclusions.append(build.not_(build.is_true(group_condition)))
    return tuple(flat_cases)


def build_point_mass_cpd(value: SqlExpr) -> StochasticCpd:
    """Return a stochastic CPD that assigns probability 1 to `value`."""
    weight = cast_to_double(build.binary(exp.NullSafeEQ, value, CHILD_STATE))
    return StochasticCpd(weight, build.literal(MUST_SUM_TO_ONE))
