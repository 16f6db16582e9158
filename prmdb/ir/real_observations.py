"""The observed values of real attributes: the checks that they are in the support."""

from collections.abc import Iterator
from typing import NamedTuple

from prmdb.ir.reals import COUNT_FAMILIES
from prmdb.ir.templates import FactorTemplate, ParametricCase, ParametricCpd, ParentRef
from prmdb.skeleton.checks import IntegrityCheck, build_row_check
from prmdb.skeleton.rows import find_symbols
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class SupportViolation(NamedTuple):
    """The predicate of the rows whose observation a distribution cannot produce, and what it must be instead."""

    condition: SqlExpr
    expected: str


# For each restriction: the families that have it, the SQL that is true if the value `x` violates it, and its text.
_RESTRICTIONS = (
    (("lognormal", "gamma"), "$x <= 0", "above 0"),
    (COUNT_FAMILIES, "$x < 0 OR $x <> floor($x)", "a whole number, 0 or more"),
    (("binomial",), "$x > $last_argument", "at most `trials`"),
    (("constant",), "abs($x - $last_argument) > 1e-9 * greatest(abs($x), 1)", "the value to which it is set"),
)


def generate_support_violations(template: FactorTemplate, value: SqlExpr) -> Iterator[SupportViolation]:
    """Yield the ways in which the DOUBLE `value` can be an invalid observation of the real `template`."""
    yield SupportViolation(build.not_(build.call("isfinite", value)), "a finite number")
    cases = template.cpd.cases if isinstance(template.cpd, ParametricCpd) else ()
    for families, violation_sql, expected in _RESTRICTIONS:
        if not any(case.family in families for case in cases):
            continue
        # Where a case's condition is uncertain, a value is invalid only if the later cases reject it too.
        condition: SqlExpr | None = None
        for case in reversed(cases):
            is_violation = _build_violation(case, families, violation_sql, value)
            if case.condition is None:
                condition = is_violation
            elif _is_uncertain(case.condition):
                condition = build.all_of([is_violation, condition or build.literal(True)])
            else:
                condition = build.case([(case.condition, is_violation)], condition)
        assert condition
        yield SupportViolation(condition, expected)


def generate_observation_checks(template: FactorTemplate) -> Iterator[IntegrityCheck]:
    """Yield the checks that each observation of the real `template` is in the support of its distribution."""
    value = template.observed_value
    assert value
    text = build.cast(template.stored_observation or value, "VARCHAR")
    for condition, expected in generate_support_violations(template, value):
        yield build_row_check(
            template.relation,
            condition,
            [f"{template} is observed as ", text, f", but must be {expected}"],
            "correct the value, make it NULL with `observed:`, or choose a distribution that allows it",
            template.location,
        )


def _build_violation(case: ParametricCase, families: tuple[str, ...], violation_sql: str, value: SqlExpr) -> SqlExpr:
    if case.family not in families:
        return build.literal(False)
    last_argument = build.literal(None) if _is_uncertain(case.arguments[-1]) else case.arguments[-1]
    return build.parenthesize(build.template(violation_sql, x=value, last_argument=last_argument))


def _is_uncertain(expression: SqlExpr) -> bool:
    return bool(find_symbols(expression, ParentRef))
