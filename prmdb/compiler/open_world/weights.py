"""The validation and the normalization of the weights of an `among`."""

import math

from sqlglot import exp

from prmdb.compiler.aggregate_templates import build_aggregate
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import AggregateReduction, SelectionMode, build_error_call, is_uncertain
from prmdb.compiler.open_world.candidates import CandidatePairs
from prmdb.compiler.open_world.exponential_race import TimeGrid, build_time_grid
from prmdb.compiler.open_world.weight_analysis import (
    WEIGHT_FIX,
    expand_values,
    fetch_weight_domain,
    find_exponent,
    has_parameters,
)
from prmdb.ir.cpd_evaluation import substitute_symbols
from prmdb.ir.reals import is_real_expression
from prmdb.ir.templates import CHILD_STATE, ParentRef, TemplateLabel
from prmdb.skeleton.aggregate_rows import build_column_aggregate
from prmdb.skeleton.rows import ColumnRef, LazyPredicate, find_symbols, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

IS_VALID_WEIGHT = "coalesce($x >= 0 AND isfinite($x), false)"
_IS_IN_RANGE = "$x = 0 OR $x BETWEEN $low AND $high"
# Beyond this logarithm of a total, the rates of a race could overflow.
_MAX_LOG_TOTAL = 300
# With more possible totals, even `SelectionMode.TOTAL` uses a race.
_MAX_PREFERRED_TOTALS = 1_000


def is_learned(compiler: CompilerContext, candidates: CandidatePairs) -> bool:
    """Return whether learning varies a parameter that the weights of `candidates` read."""
    return compiler.selection_mode is SelectionMode.LEARNING and has_parameters(
        expand_values(compiler, candidates.candidate_weight)
    )


def is_real_weight(compiler: CompilerContext, candidates: CandidatePairs) -> bool:
    return is_real_expression(expand_values(compiler, candidates.candidate_weight))


def allows_race(compiler: CompilerContext, candidates: CandidatePairs) -> bool:
    """Return whether an exponential race may normalize the weights. A `frequency` cannot weight its factors."""
    owner_classes = candidates.definition.model_class.get_hierarchy()
    return (
        not (compiler.selection_mode is SelectionMode.TOTAL and compiler.skeleton.model.find_real_attribute())
        and is_uncertain(candidates.weight)
        and not any(owner_class.spec.frequency for owner_class in owner_classes)
    )


def choose_time_grid(compiler: CompilerContext, candidates: CandidatePairs, max_total_count: int) -> TimeGrid | None:
    """Return the grid of an exponential race, or None if the total of the weights is to be a variable.

    It is one if it has at most `max_total_count` states, which are accurate and depend on no learned parameter.
    """
    if not allows_race(compiler, candidates) or not (domain := fetch_weight_domain(compiler, candidates)):
        return None
    max_count, has_learned_weights = candidates.fetch_max_count(compiler), is_learned(compiler, candidates)
    if compiler.selection_mode is SelectionMode.TOTAL:
        max_total_count = max(max_total_count, _MAX_PREFERRED_TOTALS)
    has_few_totals = domain.estimate_total_count(max_count) <= max_total_count
    if has_few_totals and domain.has_accurate_totals() and not has_learned_weights:
        return None
    grid = build_time_grid(domain, max_count, has_learned_weights)
    return grid if max(grid.log_max_total, -grid.log_min_total) <= _MAX_LOG_TOTAL else None


def compile_weight(
    compiler: CompilerContext, candidates: CandidatePairs, name: TemplateLabel, grid: TimeGrid | None = None
) -> SqlExpr:
    """Return each pair's validated weight, on the pairs' rows.

    A learned weight raises no error, which would end the fit, but gives an invalid probability, for which the optimizer
    rejects a step. It is NULL outside the range of `grid`.
    """
    weight = candidates.weight
    error_call = build_error_call(f"a weight in {name} is NULL, negative or infinite", WEIGHT_FIX)
    if is_real_weight(compiler, candidates):
        is_valid = build.binary(exp.GTE, weight, build.literal(0))
        weight = weight if find_exponent(candidates.weight) else build.case([(is_valid, weight)], error_call)
    elif not is_learned(compiler, candidates):
        is_valid = build.template(IS_VALID_WEIGHT, x=weight)
        if grid and grid.is_settable:
            problem = f"a weight in {name} is set over a thousand times beyond the range of its formula"
            weight = _restrict_to_grid(weight, grid, build_error_call(problem, "set a less extreme value, or 0"))
        weight = build.case([(is_valid, weight)], error_call)
    elif grid:
        weight = _restrict_to_grid(weight, grid, None)
    if not is_uncertain(weight):
        return weight
    template = compiler.binder.get_value_template(weight, candidates.scope, name.prepend_text("a weight in"))
    return make_symbol(ParentRef((), template))


def _restrict_to_grid(weight: SqlExpr, grid: TimeGrid, default: SqlExpr | None) -> SqlExpr:
    """Return `weight` where the quadrature of `grid` is accurate for it, and otherwise `default`."""
    low, high = (build.literal(math.exp(bound)) for bound in (grid.log_min_total, grid.log_max_total))
    return build.case([(build.template(_IS_IN_RANGE, x=weight, low=low, high=high), weight)], default)


def compile_total(
    compiler: CompilerContext, candidates: CandidatePairs, weight: SqlExpr, name: TemplateLabel
) -> SqlExpr:
    """Return the sum of each owner's `weight`, on the owners' rows."""
    reduction, label = AggregateReduction("sum", 0, is_divisor=True), name.prepend_text("the total weight in")
    return build_aggregate(compiler.binder, reduction, candidates.to_owner, weight, candidates.scope, label)


def build_position_weight(compiler: CompilerContext, candidates: CandidatePairs) -> SqlExpr:
    """Return, on the owners' rows, the plain weight of the pair at the position `CHILD_STATE`, or 0 if there is none.

    Learned parameters stay in the result, which then reads one list for each column of the weight.
    """

    def look_up_value(value: SqlExpr) -> SqlExpr:
        location = candidates.definition.location
        values = build_column_aggregate(compiler.skeleton, "list", candidates.to_owner, value, location)
        return build.call("list_extract", values, CHILD_STATE)

    if is_learned(compiler, candidates):
        inputs = find_symbols(candidates.weight, ColumnRef, LazyPredicate)
        weight = substitute_symbols(
            candidates.weight, {symbol: look_up_value(make_symbol(symbol)) for symbol in inputs}
        )
    else:
        weight = look_up_value(candidates.weight)
    is_position = build.binary(exp.LTE, CHILD_STATE, candidates.build_count(compiler))
    return build.case([(is_position, weight)], build.literal(0.0))
