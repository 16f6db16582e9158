"""The families of distributions over declared states: the log probability of each state, and valid arguments."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from prmdb.density.expressions import ZERO, Expression, apply_operator, make_constant
from prmdb.density.families import FINITE, NON_NEGATIVE, NUMERIC_FAMILIES, Constraint
from prmdb.density.logarithms import build_log
from prmdb.ir.templates import MUST_SUM_TO_ONE, NEGATIVE_WEIGHT_TOLERANCE, NORMALIZE, SUM_TOLERANCE

# With more states, the mass of 0 could underflow at a mean that leaves mass below the last state.
_MAX_RECURRENCE_STATES = 100
_NOT_NULL = Constraint("a number", lambda value: value == value)
_ASCENDING = Constraint("zero or more (cuts must ascend)", lambda value: value >= 0)
_WEIGHT = NON_NEGATIVE._replace(is_satisfied=lambda value: NON_NEGATIVE.is_satisfied(value + NEGATIVE_WEIGHT_TOLERANCE))
_UNIT_TOTAL = Constraint("1, or write the probabilities as `weights`", lambda total: abs(total - 1) <= SUM_TOLERANCE)


class Requirement(NamedTuple):
    """The `constraint` on the quantity `value`, which error messages call `name`."""

    name: str
    value: Expression
    constraint: Constraint


class FiniteFamily(NamedTuple):
    """A family of distributions over a finite domain. Both functions take the arguments and the states' labels."""

    build_log_probabilities: Callable[[Sequence[Expression], Sequence[str]], list[Expression]]
    list_requirements: Callable[[Sequence[Expression], Sequence[str]], list[Requirement]]


def _build_log_sigmoid(value: Expression) -> Expression:
    return -apply_operator("softplus", -value)


def _build_ordered_logit(arguments: Sequence[Expression], _: Sequence[str]) -> list[Expression]:
    score, *cuts = arguments
    # The difference of two logistic CDFs, written as a product to avoid cancellation in the tails.
    inner_states = [
        _build_log_sigmoid(high - score)
        + _build_log_sigmoid(score - low)
        + apply_operator("log", -apply_operator("expm1", low - high))
        for low, high in pairwise(cuts)
    ]
    return (
        [_build_log_sigmoid(cuts[0] - score), *inner_states, _build_log_sigmoid(score - cuts[-1])] if cuts else [ZERO]
    )


def _list_ordered_logit_requirements(arguments: Sequence[Expression], _: Sequence[str]) -> list[Requirement]:
    score, *cuts = arguments
    return [
        Requirement("score", score, FINITE),
        *(Requirement(f"cut {index + 1}", cut, FINITE) for index, cut in enumerate(cuts)),
        *(
            Requirement(f"step from cut {index + 1} to cut {index + 2}", high - low, _ASCENDING)
            for index, (low, high) in enumerate(pairwise(cuts))
        ),
    ]


def _build_censored_poisson(arguments: Sequence[Expression], labels: Sequence[str]) -> list[Expression]:
    (mean,), last_count = arguments, len(labels) - 1
    tail = apply_operator("log", apply_operator("gammainc", last_count, mean)) if last_count else ZERO
    build_log_density = NUMERIC_FAMILIES["poisson"].build_log_density
    return [*(build_log_density(make_constant(count), mean) for count in range(last_count)), tail]


def build_probabilities(family: str, arguments: Sequence[Expression], labels: Sequence[str]) -> list[Expression]:
    """Return the probability of each state of the finite `family`, by a fast formula with a small absolute error."""
    if family != "censored_poisson" or not 1 < len(labels) <= _MAX_RECURRENCE_STATES:
        logarithms = FINITE_FAMILIES[family].build_log_probabilities(arguments, labels)
        return [apply_operator("exp", logarithm) for logarithm in logarithms]
    (mean,), masses = arguments, [apply_operator("exp", -arguments[0])]
    for count in range(1, len(labels)):
        masses.append(masses[-1] * mean * (1 / count))
    # The mass of the last count bounds the tail from below, where the subtraction has lost its digits.
    last_mass, tail = masses.pop(), 1 - sum(masses, ZERO)
    return [*masses, last_mass + apply_operator("abs", tail - last_mass)]


def _build_log_weights(arguments: Sequence[Expression]) -> tuple[list[Expression], Expression]:
    """Return the log weight of each state, and the logarithm of their total."""
    log_weights = [
        build_log(weight) + exponent for weight, exponent in zip(arguments[1::2], arguments[2::2], strict=True)
    ]
    return log_weights, reduce(lambda left, right: apply_operator("logaddexp", left, right), log_weights)


def _build_weights(arguments: Sequence[Expression], _: Sequence[str]) -> list[Expression]:
    log_weights, log_total = _build_log_weights(arguments)
    log_normalizer = apply_operator("where", apply_operator("equal", arguments[0], NORMALIZE), log_total, 0)
    return [log_weight - log_normalizer for log_weight in log_weights]


def _list_weight_requirements(arguments: Sequence[Expression], labels: Sequence[str]) -> list[Requirement]:
    log_total, must_sum_to_one = (
        _build_log_weights(arguments)[1],
        apply_operator("equal", arguments[0], MUST_SUM_TO_ONE),
    )
    noun = "probability" if must_sum_to_one.value == 1 else "weight"
    total = apply_operator("where", must_sum_to_one, apply_operator("exp", log_total), 1)
    return [
        *(
            Requirement(f"{noun} of {label}", weight, _WEIGHT)
            for label, weight in zip(labels, arguments[1::2], strict=True)
        ),
        Requirement("sum of the probabilities", total, _UNIT_TOTAL),
        Requirement("logarithm of the sum of the weights", log_total, FINITE),
    ]


FINITE_FAMILIES = {
    "logit": FiniteFamily(
        lambda arguments, _: [_build_log_sigmoid(-arguments[0]), _build_log_sigmoid(arguments[0])],
        lambda arguments, _: [Requirement("logit", arguments[0], _NOT_NULL)],
    ),
    "probit": FiniteFamily(
        lambda arguments, _: [apply_operator("log_ndtr", -arguments[0]), apply_operator("log_ndtr", arguments[0])],
        lambda arguments, _: [Requirement("compared value", arguments[0], _NOT_NULL)],
    ),
    "ordered_logit": FiniteFamily(_build_ordered_logit, _list_ordered_logit_requirements),
    # The last state takes the mass of all larger counts.
    "censored_poisson": FiniteFamily(
        _build_censored_poisson, lambda arguments, _: [Requirement("mean", arguments[0], NON_NEGATIVE)]
    ),
    # The arguments are those of a `StochasticCpd`: its normalization, and then each state's weight and exponent.
    "weights": FiniteFamily(_build_weights, _list_weight_requirements),
}


def list_requirements(family: str, arguments: Sequence[Expression], labels: Sequence[str]) -> list[Requirement]:
    """Return what the `arguments` of the finite or numeric `family` must satisfy."""
    if family in FINITE_FAMILIES:
        return FINITE_FAMILIES[family].list_requirements(arguments, labels)
    constraints = NUMERIC_FAMILIES[family].arguments.items()
    return [
        Requirement(name, value, constraint) for (name, constraint), value in zip(constraints, arguments, strict=True)
    ]
