"""The probability of a choice as a product of one small factor for each candidate, with no total of the weights.

If each candidate arrives at an exponentially distributed time whose rate is its weight, candidate j is first with
probability w[j] / sum(w), which is the integral of w[j] * product(exp(-u * w[i])) over the time u of the first arrival.
That time is a variable, whose states are the nodes of a quadrature rule: the trapezoidal rule in t, where
u is proportional to exp(t - exp(-t)). Its error falls exponentially with the number of nodes.

With real weights, log(u) is a real with a flat prior, and each candidate's number of arrivals is an observed Poisson
count. The density is then sparse, where that of the total couples all candidates.
"""

import math
from typing import NamedTuple

from prmdb.compiler.open_world.candidates import CandidatePairs
from prmdb.compiler.open_world.weight_analysis import WeightDomain, find_exponent
from prmdb.ir.cpd_builders import build_case_cpd, build_parametric_cpd, build_point_mass_cpd, cast_to_double
from prmdb.ir.templates import (
    CHILD_STATE,
    MUST_SUM_TO_ONE,
    NORMALIZE,
    UNNORMALIZED,
    FactorTemplate,
    ParentRef,
    StochasticCpd,
    TemplateLabel,
)
from prmdb.skeleton.rows import make_symbol, rebase_expression
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# The relative error of the quadrature is about 1e-15 at the first step size, and 1e-9 at the second.
_STEP_SIZE, _LEARNING_STEP_SIZE = 0.25, 0.4
# The integrand is negligible below the first t, and beyond the second plus the logarithm of the range of the totals.
_FIRST_NODE, _LAST_NODE = -3.5, 3.7
# The logarithm of the factor by which learning may move a weight beyond the range of the initial weights.
_LOG_LEARNING_MARGIN = 14
# The same for an intervention on a `value` that the weights read.
_LOG_INTERVENTION_MARGIN = 7

_NODE = "$first + $step * $time"
_MEAN_ARRIVALS = "exp($node - exp(-$node)) * ($weight / $max_total)"
# The Poisson probability of one arrival for the chosen candidate, and of none for another, without the factor
# exp(-mean); and one minus that probability, without the cancellation of 1 - exp(-mean).
_COEFFICIENT = "CASE WHEN $is_chosen THEN $mean ELSE 1 END"
_COMPLEMENT = "CASE WHEN $is_chosen THEN 1 - $mean * exp(-$mean) ELSE tanh($mean / 2) * (1 + exp(-$mean)) END"
_NODE_WEIGHT = "CASE WHEN $time < $node_count THEN $step * (1 + exp(-$node)) ELSE 1 END"

# The sd of the logarithm of a real time. Its prior is flat to within (log(total) / sd)^2 / 2.
_LOG_TIME_SD = 1e6


class TimeGrid(NamedTuple):
    """A quadrature rule that is accurate for the totals from `exp(log_min_total)` to `exp(log_max_total)`.

    Attributes:
        has_infinity: Whether the time has a last state for infinity, at which every weight must be 0.
        is_settable: Whether an intervention can move a weight out of that range.
    """

    log_min_total: float
    log_max_total: float
    step_size: float
    has_infinity: bool
    is_settable: bool = False

    @property
    def node_count(self) -> int:
        return math.ceil((self.log_max_total - self.log_min_total + _LAST_NODE - _FIRST_NODE) / self.step_size) + 1


def build_time_grid(domain: WeightDomain, max_count: int, is_learned: bool) -> TimeGrid:
    """Return the grid for up to `max_count` weights from `domain`, or for weights near those if `is_learned`."""
    positive, is_settable = domain.values[domain.values > 0], domain.is_settable and not is_learned
    margin = _LOG_LEARNING_MARGIN * is_learned + _LOG_INTERVENTION_MARGIN * is_settable
    return TimeGrid(
        math.log(positive[0]) - margin,
        math.log(positive[-1]) + math.log(max_count) + margin,
        _LEARNING_STEP_SIZE if is_learned else _STEP_SIZE,
        is_settable or bool(domain.values[0] == 0),
        is_settable,
    )


def build_relative_time_grid(max_count: int) -> TimeGrid:
    """Return the grid for up to `max_count` weights that are divided by the chosen one."""
    return TimeGrid(0, math.log(max_count) + _LOG_LEARNING_MARGIN, _LEARNING_STEP_SIZE, False)


class ExponentialRace(NamedTuple):
    """The arrival time of each owner of `candidates` that satisfies `row_filter`, and the factors that read it.

    Attributes:
        applies: The condition, on the owners, under which the factors apply. Otherwise they are 1.
    """

    candidates: CandidatePairs
    grid: TimeGrid
    label: TemplateLabel
    row_filter: SqlExpr
    applies: SqlExpr

    def build_factors(
        self, weight: SqlExpr, is_chosen: SqlExpr, multiplier: SqlExpr, has_choice: SqlExpr
    ) -> tuple[FactorTemplate, FactorTemplate]:
        """Return an observed template on the owners and one on the pairs.

        With the time summed out, their product is `multiplier` times the probability of the pair that satisfies
        `is_chosen`, given each pair's `weight`. Where `has_choice` is false, it is `multiplier` if every weight is 0.
        """
        grid, to_owner = self.grid, self.candidates.to_owner
        state_count, location = grid.node_count + grid.has_infinity, self.candidates.definition.location
        time_template = FactorTemplate(
            self.label.prepend_text("the time of"), to_owner.target, location, tuple(range(state_count))
        )
        time_template.set_cpd(StochasticCpd(build.literal(1.0), build.literal(NORMALIZE)))
        time_template.row_filter = self.row_filter
        time, step = make_symbol(ParentRef((), time_template)), cast_to_double(build.literal(grid.step_size))
        node, node_count = (
            build.template(_NODE, first=build.literal(_FIRST_NODE), step=step, time=time),
            build.literal(grid.node_count),
        )

        node_weight = build.template(_NODE_WEIGHT, time=time, node_count=node_count, step=step, node=node)
        scale = build.template("$a * $b * $c", a=node_weight, b=multiplier, c=build.literal(state_count))
        if grid.has_infinity:
            is_consistent = build.template("($time < $count) = $chosen", time=time, count=node_count, chosen=has_choice)
            scale = build.case([(is_consistent, scale)], build.literal(0.0))
        scale = build.case([(build.all_of([CHILD_STATE, self.applies]), scale)], build.literal(1.0))
        owner_factor = FactorTemplate(self.label.prepend_text("the scale of"), to_owner.target, location, (False, True))
        owner_factor.set_cpd(StochasticCpd(scale, build.literal(UNNORMALIZED)))

        time, node, applies = (rebase_expression((to_owner,), part) for part in (time, node, self.applies))
        max_total = cast_to_double(build.literal(math.exp(grid.log_max_total)))
        mean = build.template(_MEAN_ARRIVALS, node=node, weight=weight, max_total=max_total)
        coefficient, complement = (
            build.template(sql, is_chosen=is_chosen, mean=mean) for sql in (_COEFFICIENT, _COMPLEMENT)
        )
        cases = [(build.not_(applies), build_point_mass_cpd(build.literal(True)))]
        if grid.has_infinity:
            has_no_rate = build.equal(weight, build.literal(0))
            cases.append((build.equal(time, node_count), build_point_mass_cpd(has_no_rate)))
        arrivals = StochasticCpd(
            build.case([(CHILD_STATE, coefficient)], complement),
            build.literal(MUST_SUM_TO_ONE),
            build.case([(CHILD_STATE, build.template("-$mean", mean=mean))], build.literal(0.0)),
        )
        pair_factor = FactorTemplate(self.label.prepend_text("a rate in"), to_owner.source, location, (False, True))
        pair_factor.set_cpd(build_case_cpd([*cases, (None, arrivals)]))
        owner_factor.row_filter, pair_factor.row_filter = (
            self.row_filter,
            rebase_expression((to_owner,), self.row_filter),
        )
        for factor in (owner_factor, pair_factor):
            factor.observed_value, factor.reference_uses = build.literal(True), self.candidates.scope.reference_uses
        return owner_factor, pair_factor


def build_poisson_factors(
    candidates: CandidatePairs, label: TemplateLabel, row_filter: SqlExpr, weight: SqlExpr, is_chosen: SqlExpr
) -> tuple[FactorTemplate, FactorTemplate]:
    """Return an observed template on the owners that satisfy `row_filter`, and one on their pairs.

    Their product, integrated over a real time, is proportional to the probability of the pair that satisfies the plain
    condition `is_chosen`. Its Laplace approximation over the time equals that probability.
    """
    to_owner, location = candidates.to_owner, candidates.definition.location
    log_time = FactorTemplate(label.prepend_text("the time of"), to_owner.target, location)
    log_time.cpd = build_parametric_cpd("normal", build.literal(0), build.literal(_LOG_TIME_SD))
    log_time.is_real, log_time.row_filter = True, row_filter

    owner_factor = FactorTemplate(label.prepend_text("the scale of"), to_owner.target, location, (False, True))
    scale = build.case([(CHILD_STATE, build.literal(math.e * _LOG_TIME_SD))], build.literal(1.0))
    owner_factor.set_cpd(StochasticCpd(scale, build.literal(UNNORMALIZED)))
    owner_factor.row_filter, owner_factor.observed_value = row_filter, build.literal(True)

    arrivals = FactorTemplate(label.prepend_text("a rate in"), to_owner.source, location)
    time, log_weight = make_symbol(ParentRef((to_owner,), log_time)), find_exponent(weight)
    # One exponential keeps the log density a function of one linear predictor.
    mean_sql = "exp($time + $weight)" if log_weight else "exp($time) * $weight"
    mean = build.template(mean_sql, time=time, weight=log_weight or weight)
    arrivals.set_cpd(build_parametric_cpd("poisson", mean))
    arrivals.is_real, arrivals.row_filter = True, rebase_expression((to_owner,), row_filter)
    arrivals.observed_value = arrivals.stored_observation = cast_to_double(is_chosen)
    arrivals.reference_uses = candidates.scope.reference_uses
    return owner_factor, arrivals
