"""The rules that are linear in their unknown parents, as the coefficients of sparse linear maps."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints
from prmdb.density.derivatives import differentiate_expression
from prmdb.density.expressions import Expression, find_leaves, make_predictor
from prmdb.density.folding import is_affine
from prmdb.ground.continuous.aggregation import compute_term_coefficients
from prmdb.ground.continuous.conditionals import Aggregation, Conditional, Rule


class LinearForms(NamedTuple):
    """For each of `variables`, its element of `offsets` plus the sum of `coefficients * parents` over its edges."""

    variables: IntArray
    offsets: FloatArray
    parents: IntArray
    children: IntArray
    coefficients: FloatArray


def has_linear_location(rule: Conditional, family: str) -> bool:
    """Return whether `rule` is of `family`, with a first argument that is linear in its parents and others known."""
    if rule.family != family:
        return False
    location, *other_arguments = rule.cases[0].arguments
    return is_affine(location) and not find_leaves(other_arguments, "predictor")


def linearize_expression(rule: Conditional, expression: Expression) -> LinearForms:
    """Return the linear forms of `expression`, which must be affine in the parents of `rule`, with no parameter."""
    slopes = [differentiate_expression(expression, make_predictor(index)) for index in range(len(rule.parents))]
    offsets, *coefficients = rule.evaluate_row_values([expression, *slopes], {})
    return LinearForms(rule.variables, offsets, *rule.get_edges(), np.concatenate([np.zeros(0), *coefficients]))


def linearize_rule(rule: Rule, may_be_null: BoolArray, families: tuple[str, ...]) -> LinearForms | None:
    """Return the forms of the rows of `rule` that are a linear aggregate or have a linear location in `families`."""
    if isinstance(rule, Aggregation):
        rule = rule.select_rows(np.flatnonzero(compute_term_coefficients(rule, may_be_null)[1]))
        coefficients = compute_term_coefficients(rule, may_be_null)[0]
        return LinearForms(rule.variables, np.zeros(len(rule.variables)), *rule.get_edges(), coefficients)
    if not any(has_linear_location(rule, family) for family in families):
        return None
    location = rule.cases[0].arguments[0]
    return None if find_leaves([location], "parameter") else linearize_expression(rule, location)


def concat_forms(forms: list[LinearForms]) -> LinearForms:
    empty = LinearForms(concat_ints(), np.zeros(0), concat_ints(), concat_ints(), np.zeros(0))
    return LinearForms(*map(np.concatenate, zip(empty, *forms, strict=True)))
