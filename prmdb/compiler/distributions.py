"""Compiles each distribution of the model language to SQL for the weight of a state."""

import math
from collections.abc import Callable
from functools import partial

from sqlglot import exp

from prmdb.compiler.inline_tables import build_inline_table, build_level_key, format_level_key
from prmdb.errors import format_list
from prmdb.ir.cpd_builders import build_case_cpd, cast_to_double
from prmdb.ir.domains import INVALID_STATE, build_state_index, build_state_list, make_domain
from prmdb.ir.templates import CHILD_STATE, MUST_SUM_TO_ONE, NORMALIZE, FactorTemplate, ParametricCase, StochasticCpd
from prmdb.model import spec
from prmdb.skeleton.checks import IntegrityCheck
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.relations import find_column, find_table
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# Compiles an expression. The flag says whether the name `state` in it refers to the child state.
BindExpression = Callable[[spec.ParsedExpression, bool], SqlExpr]

# The difference of two logistic CDFs, written as a product to avoid cancellation in the tails.
_LOGISTIC_INTERVAL = "(1 - exp($low - $high)) / (1 + exp($score - $high)) / (1 + exp($low - $score))"
# The logarithm of the logistic function, in a form that neither overflows nor underflows.
_LOG_LOGISTIC = "least($x, 0) - ln(1 + exp(-abs($x)))"
_LOG_POISSON = "$count * ln($rate) - $rate - lgamma($count + 1)"
_POISSON_SUM = """
    list_sum(list_transform(range($first, $last), lambda k: exp(k * ln($rate) - $rate - lgamma(k + 1) - $unit)))"""


def build_bernoulli_cpd(probability: SqlExpr) -> StochasticCpd:
    """Return the CPD of a boolean variable that is true with `probability`."""
    complement = build.binary(exp.Sub, build.literal(1), probability)
    return _build_probability_cpd(build.case([(CHILD_STATE, cast_to_double(probability))], cast_to_double(complement)))


def _build_probability_cpd(weight: SqlExpr) -> StochasticCpd:
    """Return a CPD whose `weight` must sum to 1 over the states."""
    return StochasticCpd(weight, build.literal(MUST_SUM_TO_ONE))


def _split_exponent(weight: SqlExpr) -> tuple[SqlExpr, SqlExpr]:
    """Return `weight` as a coefficient and an exponent, so that a weight of the form `exp(x)` stays in log space."""
    inner = weight.unnest()
    is_exponential = isinstance(inner, exp.Anonymous) and inner.name == "exp" and len(inner.expressions) == 1
    return (
        (build.literal(1.0), cast_to_double(inner.expressions[0]))
        if is_exponential
        else (cast_to_double(weight), build.literal(0))
    )


def compile_distribution(
    distribution: spec.DistributionSpec, template: FactorTemplate, bind: BindExpression, skeleton: Skeleton
) -> StochasticCpd:
    """Return the CPD for `distribution` over the declared states of `template`, compiling its expressions with
    `bind`.
    """
    states = template.declared_states or ()

    def bind_number(expression: spec.ParsedExpression) -> SqlExpr:
        return cast_to_double(bind(expression, False))

    match distribution:
        case spec.BernoulliSpec(probability):
            return build_bernoulli_cpd(bind(probability, False))
        case spec.CategoricalSpec(values, is_weights):
            parts = {state: _split_exponent(bind(value, False)) for state, value in values.items()}
            weight, exponent = (
                build.case(
                    [(build.literal(state), part[index]) for state, part in parts.items()],
                    build.literal(0),
                    CHILD_STATE,
                )
                for index in range(2)
            )
            exponent = (
                build.literal(0) if all(state_exponent.is_number for _, state_exponent in parts.values()) else exponent
            )
            return StochasticCpd(weight, build.literal(NORMALIZE if is_weights else MUST_SUM_TO_ONE), exponent)
        case spec.WeightFunctionSpec(weight_of_state):
            weight, exponent = _split_exponent(bind(weight_of_state, True))
            return StochasticCpd(weight, build.literal(NORMALIZE), exponent)
        case spec.OrderedLogitSpec(score, cuts):
            arguments = tuple(map(bind_number, (score, *cuts)))
            cpd = _build_probability_cpd(_build_ordered_logit(arguments[0], list(arguments[1:]), states))
            return cpd._replace(cases=(ParametricCase(None, "ordered_logit", arguments),))
        case spec.LogitSpec(log_odds):
            return build_logit_cpd(bind_number(log_odds))
        case spec.FittedCptSpec(parents):
            keys = [bind(parent, False) for parent in parents]
            return StochasticCpd(_build_fitted_probability(distribution, keys, states), build.literal(NORMALIZE))
        case spec.ParametricSpec(family):
            raise TypeError(f"{family} is not a distribution over the states of {template}")
        case spec.PoissonSpec(rate):
            case = ParametricCase(None, "censored_poisson", (bind_number(rate),))
            return _build_poisson_cpd(case.arguments[0], len(states) - 1)._replace(cases=(case,))
    return _build_probability_cpd(_build_stored_probability(distribution, template, bind, skeleton))


def build_logit_cpd(log_odds: SqlExpr) -> StochasticCpd:
    signed_log_odds = build.case([(CHILD_STATE, log_odds)], exp.Neg(this=log_odds))
    return _build_probability_cpd(build.literal(1.0))._replace(
        exponent=build.template(_LOG_LOGISTIC, x=signed_log_odds), cases=(ParametricCase(None, "logit", (log_odds,)),)
    )


def _build_ordered_logit(score: SqlExpr, cuts: list[SqlExpr], states: tuple[spec.State, ...]) -> SqlExpr:
    boundaries = [build.literal(float("-inf")), *cuts, build.literal(float("inf"))]
    state_rank = build.call("list_position", build_state_list(make_domain(states)), CHILD_STATE)
    low, high = (
        build.call("list_extract", build.array(endpoints), state_rank)
        for endpoints in (boundaries[:-1], boundaries[1:])
    )
    return build.template(_LOGISTIC_INTERVAL, low=low, high=high, score=score)


def _build_poisson_cpd(rate: SqlExpr, last_state: int) -> StochasticCpd:
    """Return a Poisson CPD that is right-censored at `last_state`, which takes the mass of all larger counts."""
    zero, one, log_pmf = (
        build.literal(0),
        build.literal(1.0),
        build.template(_LOG_POISSON, count=CHILD_STATE, rate=rate),
    )

    def build_mass(start: int, stop: int, log_scale: SqlExpr) -> SqlExpr:
        return build.template(
            _POISSON_SUM, first=build.literal(start), last=build.literal(stop), rate=rate, unit=log_scale
        )

    def build_comparison(operator: type[SqlExpr], expression: SqlExpr, value: int) -> SqlExpr:
        return build.binary(operator, expression, build.literal(value))

    # A small tail is summed directly, since 1 minus the other probabilities would round to 0.
    tail = build_mass(last_state, last_state + 40 + round(10 * last_state**0.5), log_pmf)
    cases: list[tuple[SqlExpr | None, SqlExpr, SqlExpr]] = [
        (build_comparison(exp.LT, rate, 0), rate, zero),
        (build_comparison(exp.EQ, rate, 0), cast_to_double(build_comparison(exp.EQ, CHILD_STATE, 0)), zero),
        (build_comparison(exp.LT, CHILD_STATE, last_state), one, log_pmf),
        (build_comparison(exp.LT, rate, last_state), tail, log_pmf),
        (None, build.binary(exp.Sub, one, build_mass(0, last_state, zero)) if last_state else one, zero),
    ]
    return build_case_cpd(
        [
            (condition, _build_probability_cpd(weight)._replace(exponent=exponent))
            for condition, weight, exponent in cases
        ]
    )


def _build_fitted_probability(
    cpt: spec.FittedCptSpec, values: list[SqlExpr], states: tuple[spec.State, ...]
) -> SqlExpr:
    """Return the child state's probability in the row of `cpt` for the parents' `values`, or else in its default."""
    cells, texts, numbers, matches = list(zip(*cpt.rows, strict=True)), {}, {}, []
    for index, (value, column) in enumerate(zip(values, cells, strict=False)):
        if any(isinstance(cell, float) for cell in column):
            # NaN stands for NULL, and equals itself in DuckDB.
            numbers[name := f"parent{index}"] = [math.nan if cell is None else cell for cell in column]
            rounded = build.call("round", cast_to_double(value), build.literal(spec.KEY_DECIMALS))
            key = build.call("coalesce", rounded, build.literal(math.nan))
        else:
            labels = (None if cell is None else spec.format_state(cell) for cell in column)
            texts[name := f"parent{index}"], key = list(map(format_level_key, labels)), build_level_key(value)
        matches.append(build.equal(build.column(name, "fitted"), key))
    probabilities = {f"state{index}": column for index, column in enumerate(cells[len(values) :])}
    choices = [
        (
            build.literal(state),
            build.call("coalesce", build.call("max", build.column(name, "fitted")), build.literal(float(default))),
        )
        for state, name, default in zip(states, probabilities, cpt.default, strict=True)
    ]
    table = build_inline_table(texts, numbers | probabilities)
    probability = {"probability": build.case(choices, operand=CHILD_STATE)}
    return build.scalar_subquery(build.select(probability, table, "fitted", where=build.all_of(matches)))


class _StoredCptCache(dict[tuple[str, str], tuple[IntegrityCheck, SqlExpr]]):
    """A stored CPT's check of its states and its predicate for the child state's rows, by table name and domain."""


def _get_stored_column(table: SourceTable, name: str, location: str) -> SqlExpr:
    return build.column(find_column(table.columns, name, location), "stored")


def get_stored_cpt_parts(
    stored_table: spec.StoredCptSpec, table: SourceTable, template: FactorTemplate, skeleton: Skeleton
) -> tuple[IntegrityCheck, SqlExpr]:
    """Return the check that `table` has only states of `template`, and the predicate of the child state's rows."""
    domain, cache = make_domain(template.declared_states or ()), skeleton.get_cache(_StoredCptCache)
    if (key := (table.name, repr(domain))) not in cache:
        state = _get_stored_column(table, "state", stored_table.location)
        state_index = build_state_index(state, table.columns[state.name], domain)
        labels = format_list(map(spec.format_state, domain.values), 30)
        problem = build.call("concat", state, build.literal(f" is not a state of {template}: {labels}"))
        columns = {"place": build.literal(f"table {table.name}"), "problem": problem}
        violations = build.select(
            columns, table.relation, "stored", where=build.equal(state_index, build.literal(INVALID_STATE))
        )
        check = IntegrityCheck(violations, "correct the value, or add it to `states`", stored_table.location)
        cache[key] = (
            check,
            build.equal(state_index, build_state_index(CHILD_STATE, domain.sql_type, domain)),
        )
    return cache[key]


def _build_stored_probability(
    stored_table: spec.StoredCptSpec, template: FactorTemplate, bind: BindExpression, skeleton: Skeleton
) -> SqlExpr:
    """Return a subquery for the child state's probability in `stored_table`, and add that table's check to
    `template`.
    """
    table = find_table(skeleton.source, stored_table.table, stored_table.location)
    get_column = partial(_get_stored_column, table, location=stored_table.location)
    check, is_child_state = get_stored_cpt_parts(stored_table, table, template, skeleton)
    template.checks.append(check)

    matches = [
        build.binary(exp.NullSafeEQ, get_column(name), bind(value, False)) for name, value in stored_table.on.items()
    ]
    matches.append(is_child_state)
    probability = build.call("coalesce", cast_to_double(get_column("probability")), build.literal(float("nan")))
    mass = build.call("coalesce", build.call("sum", probability), build.literal(0.0))
    return exp.Subquery(this=build.select({"mass": mass}, table.relation, "stored", where=build.all_of(matches)))
