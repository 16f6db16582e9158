"""Reference uncertainty (`among`): a selector variable for each owner, whose state is the position of a candidate.

Position 0 stands for no candidate, in a world in which every weight is 0.
"""

from collections.abc import Sequence

from sqlglot import exp

from prmdb.compiler.aggregate_templates import build_aggregate
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    Accessor,
    AggregateReduction,
    BindingContext,
    GuardedStep,
    UnrollingRequired,
    guard_expression,
    is_uncertain,
)
from prmdb.compiler.open_world import weights
from prmdb.compiler.open_world.candidate_blocks import compile_chosen_test
from prmdb.compiler.open_world.candidates import CandidatePairs, bind_candidates
from prmdb.compiler.open_world.exponential_race import ExponentialRace, TimeGrid
from prmdb.compiler.open_world.weight_analysis import WEIGHT_FIX, find_exponent
from prmdb.compiler.resolver import ResolutionContext, SlotChain
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import RefusedError
from prmdb.ir.cpd_builders import cast_to_double
from prmdb.ir.templates import (
    CHILD_STATE,
    NORMALIZE,
    UNNORMALIZED,
    FactorTemplate,
    ParametricCase,
    ParentRef,
    StochasticCpd,
    TemplateLabel,
    TemplateName,
)
from prmdb.model import limits, spec
from prmdb.skeleton.aggregate_rows import build_column_aggregate
from prmdb.skeleton.checks import build_row_check
from prmdb.skeleton.classes import SlotDefinition
from prmdb.skeleton.derived_rows import build_position_join
from prmdb.skeleton.rows import JoinPath, ManyToOneJoin, build_target_exists, make_symbol, rebase_expression
from prmdb.tuning import get_tuning
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_IS_CANDIDATE = "CASE WHEN $total > 0 THEN $place BETWEEN 1 AND $count ELSE $place = 0 END"
_WEIGHT_RATIO = "coalesce($count * $picked / nullif($total, 0), ($total = 0)::INT)"
# A real weight is one argument of the selector's distribution for each position.
_MAX_REAL_CANDIDATES = 256
# The tables beside a selector grow with the cube of the number of totals, so a race is soon cheaper.
_MAX_TOTALED_CANDIDATES = 8


def compile_choice(
    compiler: CompilerContext,
    binding: BindingContext,
    definition: SlotDefinition,
    among: spec.AmongFill,
    conditions: Sequence[SqlExpr],
) -> list[GuardedStep]:
    """Create the selector variable for `among`, and return a guarded step for each kind of candidate."""
    if binding.relation in compiler.instances.root_placeholders:
        raise UnrollingRequired
    binding = binding.restrict_rows(conditions)
    candidates = bind_candidates(compiler, binding, definition, among)
    max_count, is_real = candidates.fetch_max_count(compiler), weights.is_real_weight(compiler, candidates)
    if max_count > (limit := _MAX_REAL_CANDIDATES if is_real else limits.MAX_STATES):
        problem = f"{definition.slot.name} has {max_count:,} candidates, and the limit is {limit:,}"
        problem += " where `weight` is real-valued" * is_real
        raise RefusedError(
            definition.location, problem, "choose among a chain that has fewer, or write `fill: generic`"
        )
    selector = _create_selector(compiler, binding, candidates, among, max_count)
    is_chosen, block_path = compile_chosen_test(compiler, selector, candidates, max_count)
    if is_uncertain(candidates.weight) or weights.is_learned(compiler, candidates):
        compiler.stored_keys.informative_choices.add(id(among))
    max_total_count = get_tuning().max_weight_totals if max_count <= _MAX_TOTALED_CANDIDATES else 0
    if not is_uncertain(candidates.weight):
        _set_plain_weights(compiler, selector, candidates)
    elif is_real:
        _set_real_weights(compiler, selector, candidates, max_count)
    elif grid := weights.choose_time_grid(compiler, candidates, max_total_count):
        _add_race_evidence(compiler, selector, candidates, is_chosen, grid)
    else:
        _add_total_evidence(compiler, selector, candidates, is_chosen, block_path)

    guarded_steps = []
    for target in candidates.targets:
        is_kind = [build_target_exists(target.chain)] if candidates.targets[1:] else []
        is_kind_chosen = (
            build.is_true(_look_up_chosen(compiler, selector, candidates.to_owner, test)) for test in is_kind
        )
        guarded_steps.append(
            GuardedStep(
                (*conditions, *is_kind_chosen),
                target,
                join=candidates.to_owner,
                source_conditions=(*is_kind, is_chosen),
                choice=selector,
                block_path=block_path,
            )
        )
    return guarded_steps


def _create_selector(
    compiler: CompilerContext,
    binding: BindingContext,
    candidates: CandidatePairs,
    among: spec.AmongFill,
    max_count: int,
) -> FactorTemplate:
    """Return a selector with no CPD yet, on the owners that have candidates. Any other owner is a data error."""
    definition, owner_filter = candidates.definition, binding.row_filter or build.literal(True)
    name = TemplateLabel(
        "choice", "the choice of", (*(binding.instance.path if binding.instance else ()), definition.slot.name)
    )
    selector = FactorTemplate(name, binding.relation, definition.location, tuple(range(1, max_count + 1)))
    has_no_pair = build.is_null(candidates.build_count(compiler))
    selector.row_filter = build.all_of([owner_filter, build.not_(has_no_pair)])
    selector.reference_uses, selector.is_selector = binding.reference_uses, True
    problem = f"reference {definition.slot.name} has no candidate among {among.candidates.text}"
    fix = f"add one, or put a case before it, as in `- count({among.candidates.text}) = 0: none`"
    is_empty = build.all_of([owner_filter, has_no_pair])
    selector.checks.append(build_row_check(binding.relation, is_empty, [problem], fix, definition.location))
    return selector


def _add_empty_state(selector: FactorTemplate) -> None:
    selector.declared_states = selector.state_order = (0, *(selector.declared_states or ()))


def _set_plain_weights(compiler: CompilerContext, selector: FactorTemplate, candidates: CandidatePairs) -> None:
    """Give `selector` the weights of `candidates`, which read no random variable, and check them on the data."""
    definition, to_owner, weight = candidates.definition, candidates.to_owner, candidates.weight
    keys = [to_row.target.build_key_text((to_row,))] if (to_row := candidates.get_row_join()) else []
    problem: list[str | SqlExpr] = [
        f"the weight of {definition.target.name} ",
        build.call("coalesce", *keys, build.literal("(generic)")),
        f" for {definition.slot.name} is ",
        build.call("coalesce", build.cast(weight, "VARCHAR"), build.literal("NULL")),
    ]
    is_invalid = build.not_(build.template(weights.IS_VALID_WEIGHT, x=weight))
    selector.checks.append(
        build_row_check(to_owner.source, is_invalid, problem, WEIGHT_FIX, definition.location, (to_owner,))
    )
    selector.cpd = StochasticCpd(weights.build_position_weight(compiler, candidates), build.literal(NORMALIZE))
    selector.is_plain_selector = True


def _set_real_weights(
    compiler: CompilerContext, selector: FactorTemplate, candidates: CandidatePairs, max_count: int
) -> None:
    """Make the real weight of each pair a parent of `selector`. The engines for reals build no table over parents."""
    assert selector.label
    weight, zero = weights.compile_weight(compiler, candidates, selector.label), build.literal(0.0)
    state_weights = []
    if not find_exponent(candidates.weight):
        _add_empty_state(selector)
        total = weights.compile_total(compiler, candidates, weight, selector.label)
        state_weights.append(build.case([(build.binary(exp.GT, total, zero), zero)], build.literal(1.0)))
    for position in range(1, max_count + 1):
        has_position = build.binary(exp.GTE, candidates.build_count(compiler), build.literal(position))
        to_pair = build_position_join(candidates.to_owner, position)
        state_weights.append(build.case([(has_position, rebase_expression((to_pair,), weight))], zero))
    branches = zip(map(build.literal, selector.declared_states or ()), state_weights, strict=True)
    normalization = build.literal(NORMALIZE)
    arguments = (normalization, *(part for state_weight in state_weights for part in (state_weight, zero)))
    cases = (ParametricCase(None, "state_weights", arguments),)
    selector.set_cpd(StochasticCpd(build.case(branches, operand=CHILD_STATE), normalization, cases=cases))


def _add_race_evidence(
    compiler: CompilerContext, selector: FactorTemplate, candidates: CandidatePairs, is_chosen: SqlExpr, grid: TimeGrid
) -> None:
    """Make `selector` uniform, and apply its weights as the auxiliary evidence of an exponential race."""
    assert selector.label and selector.row_filter
    count = candidates.build_count(compiler)
    if grid.has_infinity:
        _add_empty_state(selector)
    selector.set_cpd(StochasticCpd(cast_to_double(build.binary(exp.LTE, CHILD_STATE, count)), build.literal(NORMALIZE)))
    race = ExponentialRace(candidates, grid, selector.label, selector.row_filter, build.literal(True))
    compiler.auxiliary_evidence[selector] = race.build_factors(
        weights.compile_weight(compiler, candidates, selector.label, grid),
        is_chosen,
        build.binary(exp.Add, count, build.literal(int(grid.has_infinity))),
        build.binary(exp.GT, make_symbol(ParentRef((), selector)), build.literal(0)),
    )


def _add_total_evidence(
    compiler: CompilerContext,
    selector: FactorTemplate,
    candidates: CandidatePairs,
    is_chosen: SqlExpr,
    block_path: JoinPath,
) -> None:
    """Make `selector` uniform, and apply the chosen weight divided by the total as auxiliary evidence."""
    assert selector.label
    count, weight = candidates.build_count(compiler), weights.compile_weight(compiler, candidates, selector.label)
    total = weights.compile_total(compiler, candidates, weight, selector.label)
    chosen_weight = _aggregate_chosen(
        compiler, block_path, guard_expression([is_chosen], weight), candidates.scope, "the chosen weight"
    )
    _add_empty_state(selector)
    is_candidate = build.template(_IS_CANDIDATE, place=CHILD_STATE, count=count, total=total)
    selector.set_cpd(StochasticCpd(cast_to_double(is_candidate), build.literal(NORMALIZE)))
    evidence = FactorTemplate(
        selector.label.prepend_text("the weight of"), selector.relation, selector.location, (False, True)
    )
    likelihood = build.template(_WEIGHT_RATIO, count=count, picked=chosen_weight, total=total)
    evidence.set_cpd(
        StochasticCpd(build.case([(CHILD_STATE, likelihood)], build.literal(1.0)), build.literal(UNNORMALIZED))
    )
    evidence.row_filter, evidence.observed_value = selector.row_filter, build.literal(True)
    compiler.auxiliary_evidence[selector] = (evidence,)


def compile_chosen_access(
    compiler: CompilerContext,
    binding: BindingContext,
    guarded_step: GuardedStep,
    steps: SlotChain,
    accessor: Accessor,
    name: TemplateLabel,
) -> SqlExpr:
    """Compile `accessor` for the instance that `steps` reach from the chosen candidate of `guarded_step`."""
    assert guarded_step.join and guarded_step.choice
    pairs = BindingContext(guarded_step.join.source, None, binding.reference_uses)
    value = compiler.accessors.compile_access(pairs, guarded_step.target, steps, accessor)
    if not is_uncertain(value):
        return _look_up_chosen(compiler, guarded_step.choice, guarded_step.join, value)
    term = guard_expression(guarded_step.source_conditions, value)
    scope = compiler.binder.create_instance_scope(ResolutionContext(None, guarded_step.choice.location), pairs)
    return _aggregate_chosen(compiler, guarded_step.block_path, term, scope, name)


def _look_up_chosen(
    compiler: CompilerContext, selector: FactorTemplate, to_owner: ManyToOneJoin, value: SqlExpr
) -> SqlExpr:
    """Return, on the owners' rows, the plain `value` of the pair that `selector` chooses."""
    values = build_column_aggregate(compiler.skeleton, "list", to_owner, value, selector.location)
    return exp.Paren(this=build.call("list_extract", values, make_symbol(ParentRef((), selector))))


def _aggregate_chosen(
    compiler: CompilerContext,
    block_path: JoinPath,
    term: SqlExpr,
    scope: ExpressionScope,
    name: TemplateName,
) -> SqlExpr:
    """Return, on the owners' rows, the `term` of the chosen pair. `term` must be NULL on every other pair."""
    binder, context = compiler.binder, ResolutionContext(None, scope.context.location)
    for join in block_path:
        block_scope = binder.create_scope(context, join.source, scope.reference_uses)
        term = build_aggregate(binder, AggregateReduction("max", None), join, term, block_scope, name)
    return term
