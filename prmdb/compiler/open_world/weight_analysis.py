"""Compile-time analysis of the `weight` of an `among`: the parameters that it reads, and its possible values."""

import math
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.open_world.candidates import CandidatePairs
from prmdb.errors import translate_sql_errors
from prmdb.ir.cpd_evaluation import substitute_symbols
from prmdb.ir.domains import StateOrder, build_state_list, make_domain
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, ParameterAnnotation, ParentRef
from prmdb.skeleton.rows import (
    ColumnRef,
    LazyPredicate,
    build_target_exists,
    find_symbols,
    get_structural_key,
    get_symbol,
    make_symbol,
    rebase_expression,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

WEIGHT_FIX = "make `weight` a finite number, zero or more"
_MAX_CONFIGURATIONS = 2**16
# Weights with at most this many decimals are tested for a common divisor.
_LATTICE_SCALE = 10**6
# A sum keeps about 15 digits of its largest term, and so about 12 of a term that is smaller by this factor.
_MAX_SUMMED_RATIO = 1e3


class WeightDomain(NamedTuple):
    """A superset of the valid weights of all pairs.

    Attributes:
        values: The distinct weights, in ascending order.
        configuration_count: An upper bound on the number of weights of one pair.
        is_settable: Whether the weight reads a `value` that an intervention can set to something outside its formula.
    """

    values: FloatArray
    configuration_count: int
    is_settable: bool

    def has_accurate_totals(self) -> bool:
        """Return whether a sum keeps the digits of the least positive weight, which may be all that there is."""
        positive = self.values[self.values > 0]
        scaled = positive * _LATTICE_SCALE
        is_decimal = scaled[-1] < 2**50 and np.allclose(scaled, scaled.round(), rtol=1e-15, atol=0)
        return bool(is_decimal or positive[-1] <= _MAX_SUMMED_RATIO * positive[0])

    def estimate_total_count(self, term_count: int) -> float:
        """Return an upper bound on the number of distinct sums of the weights of `term_count` pairs."""
        values = self.values
        log_multisets = math.lgamma(term_count + len(values)) - math.lgamma(len(values)) - math.lgamma(term_count + 1)
        bound = math.exp(min(log_multisets, term_count * math.log(self.configuration_count), 100))
        steps = (values - values[0]) * _LATTICE_SCALE
        if 0 < steps[-1] < 2**40 and np.allclose(steps, steps.round(), rtol=0, atol=1e-4) and steps.round().any():
            return min(bound, term_count * steps[-1] / np.gcd.reduce(steps.round().astype(np.int64)) + 1)
        return bound


def expand_values(
    compiler: CompilerContext, expression: SqlExpr, enclosing: tuple[FactorTemplate, ...] = ()
) -> SqlExpr:
    """Return `expression` with each `value` attribute that has no known states replaced by its formula.

    The attributes in `enclosing` are being expanded, and are not replaced.
    """

    def expand_parent(node: SqlExpr) -> SqlExpr | None:
        if not isinstance(parent := get_symbol(node), ParentRef) or compiler.binder.get_state_order(node):
            return None
        template, cpd = parent.template, getattr(parent.template, "cpd", None)
        if not isinstance(cpd, DeterministicCpd) or template in enclosing or template in compiler.instances.origins:
            return None
        formula = expand_values(compiler, cpd.components[0], (*enclosing, template))
        return build.case([(build_target_exists(parent.chain), rebase_expression(parent.chain, formula))])

    return build.rewrite_tree(expression, expand_parent)


def find_exponent(weight: SqlExpr) -> SqlExpr | None:
    """Return x if `weight` is exp(x), and so is never 0. Otherwise return None."""
    while isinstance(weight, exp.Cast | exp.Paren):
        weight = weight.this
    return weight.expressions[0] if isinstance(weight, exp.Anonymous) and weight.name == "exp" else None


def has_parameters(expression: SqlExpr) -> bool:
    """Return whether `expression` reads one of the model's `parameters`."""
    return bool(build.get_annotation(expression, ParameterAnnotation)) or any(
        map(has_parameters, expression.iter_expressions())
    )


def fetch_weight_domain(compiler: CompilerContext, candidates: CandidatePairs) -> WeightDomain | None:
    """Evaluate the weights of `candidates` on all states of their parents.

    Returns None if those states are unknown before grounding or too many, or if no weight is positive.
    """
    weight = expand_values(compiler, candidates.candidate_weight)
    is_settable = get_structural_key(weight) != get_structural_key(candidates.candidate_weight)
    orders: dict[ParentRef, StateOrder] = {}
    for parent in find_symbols(weight, ParentRef):
        if not (order := compiler.binder.get_state_order(make_symbol(parent))):
            return None
        orders[parent] = order
    # TRY accepts neither a subquery nor a call of `error`.
    is_supported = not weight.find(exp.Select) and all(call.name != "error" for call in weight.find_all(exp.Anonymous))
    configuration_count = math.prod(map(len, orders.values()))
    if not is_supported or configuration_count > _MAX_CONFIGURATIONS or compiler.skeleton.source.is_remote:
        return None

    inputs = find_symbols(weight, ColumnRef, LazyPredicate)
    names = {symbol: f"input{index}" for index, symbol in enumerate([*inputs, *orders])}
    columns = {"constant": build.literal(1)} | {names[symbol]: make_symbol(symbol) for symbol in inputs}
    query = select_from(candidates.to_owner.source, columns, distinct=True)
    for parent, order in orders.items():
        states = build.template("unnest(list_append($states, NULL))", states=build_state_list(make_domain(order)))
        query = build.select({names[parent]: states}, query, star=True)
    weight = substitute_symbols(weight, {symbol: build.column(name) for symbol, name in names.items()})
    query = build.select({"weight": build.call("try", weight)}, query, distinct=True)
    with translate_sql_errors(candidates.definition.location, WEIGHT_FIX):
        values = np.ma.filled(compiler.skeleton.database.fetch_arrays(query)["weight"], np.nan)
    may_be_absent = candidates.is_candidate is not None
    values = np.unique(np.append(values[np.isfinite(values) & (values >= 0)], [0.0] * may_be_absent))
    return WeightDomain(values, configuration_count + may_be_absent, is_settable) if values.any() else None
