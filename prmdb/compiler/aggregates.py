"""Compiles aggregate calls: finds the slot chain that each ranges over and the instance that owns it."""

import math
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.aggregate_templates import build_aggregate, coalesce_empty_value
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import AggregateReduction, InstanceRef, guard_expression, is_uncertain
from prmdb.compiler.open_world.aggregates import OpenAggregate, compile_open_aggregate
from prmdb.compiler.resolver import ROOT_CHAIN, ResolvedName, SlotChain
from prmdb.compiler.scope import ExpressionScope, iter_outermost_terms
from prmdb.ir.reals import is_real_expression
from prmdb.ir.templates import FactorTemplate, TemplateLabel
from prmdb.model import spec
from prmdb.model.expressions import is_aggregate
from prmdb.model.quoting import quote_name
from prmdb.skeleton.aggregate_rows import ROUNDING_SQL, GroupRelation, get_path_relation
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import SlotStep
from prmdb.skeleton.rows import JoinPath, ManyToOneJoin, get_structural_key, make_symbol, rebase_expression
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# For k below this limit, a count that is only compared with k is cheaper if it saturates at k + 1.
_MAX_CAP = 40
_REDUCTIONS = {
    **dict.fromkeys(["count", "count_if", "sum"], AggregateReduction("sum", 0)),
    "bool_or": AggregateReduction("max", False),
    "bool_and": AggregateReduction("min", True),
}


def compile_aggregate(
    compiler: CompilerContext,
    call: SqlExpr,
    expression: spec.ParsedExpression,
    scope: ExpressionScope,
    threshold: SqlExpr | None,
) -> SqlExpr:
    """Compile the aggregate `call`, which is a subtree of `expression`.

    `threshold` is the literal that the aggregate is compared with, if that comparison is its only use.
    """
    function_name, argument, _ = _unpack_aggregate(call)
    path, scope = _find_range_chain(compiler, call, expression, scope)
    slot_chains, name = (
        _collect_slot_chains(compiler, call, expression, scope),
        TemplateLabel("aggregate", _format_aggregate(call, expression)),
    )
    cap = _compute_count_cap(threshold) if function_name in ("count", "count_if") else None

    bind_term = partial(_bind_term, compiler, call, expression)

    def compile_open_world(function: str) -> SqlExpr:
        reduction = _REDUCTIONS.get(function, AggregateReduction(function, None))._replace(cap=cap)
        type_prototype = compiler.accessors.build_type_prototype(call, expression, scope.context)
        is_nested = bool(_get_direct_operands(compiler, call, expression, scope)[1])
        key = (_get_aggregate_key(compiler, call, expression, scope), function, cap)
        aggregate = OpenAggregate(
            key,
            name if function == function_name else f"the {function} in {name}",
            type_prototype,
            reduction,
            path,
            slot_chains,
            is_nested,
            partial(bind_term, function),
        )
        return compile_open_aggregate(compiler, aggregate, scope)

    if _is_open_range(compiler, path, scope):
        if isinstance(scope.relation, GroupRelation):
            problem = f"{name} cannot be grouped, because the instances that it ranges over are uncertain or generic"
            raise scope.context.error_type(scope.context.location, problem, "ask for each group with FILTER (WHERE …)")
        steps = [step for step in path[scope.get_bound_prefix_length(path) :] if step]
        if function_name == "avg" and any(step.is_many and not step.is_inverse for step in steps):
            mean = "CAST($total AS DOUBLE) / nullif($count, 0)"
            total, count = compile_open_world("sum"), compile_open_world("count")
            is_real = compiler.skeleton.model.find_real_attribute() and is_real_expression(
                compiler.accessors.build_type_prototype(argument, expression, scope.context)
            )
            return build.template(f"({mean})" if is_real else ROUNDING_SQL.format(mean), total=total, count=count)
        return compile_open_world(function_name)

    owner_chain, join, term_scope = _build_term_rows(compiler, path, slot_chains, scope)
    reduction = _REDUCTIONS.get(function_name, AggregateReduction(function_name, None))._replace(cap=cap)
    result = build_aggregate(
        compiler.binder,
        reduction,
        join,
        bind_term(function_name, term_scope, include_row_filter=True),
        term_scope,
        name,
    )
    if not (is_variable := is_uncertain(result)):
        scope.reference_uses.extend(term_scope.reference_uses)
    result, is_always_defined = (
        rebase_expression(owner_chain, result),
        is_variable and all(owner_join.is_total for owner_join in owner_chain),
    )
    return result if is_always_defined else coalesce_empty_value(result, reduction)


class SumTerms(NamedTuple):
    """The variables of `template` that `join` maps to the row at the end of `owner_chain`. They are to be added up."""

    template: FactorTemplate
    join: ManyToOneJoin
    owner_chain: JoinPath


def compile_sum_terms(
    compiler: CompilerContext, call: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope, function: str
) -> SumTerms | None:
    """Compile the terms of `function` (count, count_if or sum) over the argument and the range of the aggregate `call`.

    Returns None if the range is open, or if several rows of `scope` can share the terms.
    """
    path, scope = _find_range_chain(compiler, call, expression, scope)
    if _is_open_range(compiler, path, scope):
        return None
    slot_chains = _collect_slot_chains(compiler, call, expression, scope)
    owner_chain, join, term_scope = _build_term_rows(compiler, path, slot_chains, scope, is_aggregated=False)
    if owner_chain and (owner_chain[1:] or scope.relation is not compiler.skeleton.root_relation):
        return None
    term = _bind_term(compiler, call, expression, function, term_scope, include_row_filter=True)
    name = f"a term of {_format_aggregate(call, expression)}"
    return SumTerms(compiler.binder.get_value_template(term, term_scope, name), join, owner_chain)


def get_aggregate_name(call: SqlExpr) -> str:
    return _unpack_aggregate(call)[0]


def _is_open_range(compiler: CompilerContext, path: SlotChain, scope: ExpressionScope) -> bool:
    """Return whether the instances at the end of `path` are not simply the rows that its joins reach."""
    length = scope.get_bound_prefix_length(path)
    is_closed = all(compiler.references.is_closed(step) for step in path[length:] if step)
    return bool(scope.bound_instances[path[:length]].generic) or not is_closed


def _bind_term(
    compiler: CompilerContext,
    call: SqlExpr,
    expression: spec.ParsedExpression,
    function: str,
    term_scope: ExpressionScope,
    include_row_filter: bool = False,
) -> SqlExpr:
    """Compile what one row contributes to `function` over the argument of the aggregate `call`."""
    _, argument, condition = _unpack_aggregate(call)
    conditions = [term_scope.row_filter] if include_row_filter and term_scope.row_filter else []
    conditions += (
        [build.is_true(compiler.binder.bind_subexpression(condition, expression, term_scope))] if condition else []
    )
    return _build_term(function, compiler.binder.bind_subexpression(argument, expression, term_scope), conditions)


def _get_aggregate_key(
    compiler: CompilerContext, call: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
) -> Hashable:
    """Return a key that is equal for aggregates with the same structure and resolved names, wherever they occur."""

    def resolve_placeholder(part: SqlExpr) -> SqlExpr | None:
        if not isinstance(part, exp.Placeholder):
            return None
        chain = expression.chains[part.name]
        if _is_bare_word(compiler, chain, scope):
            return make_symbol(chain)
        resolved = compiler.binder.resolver.resolve_name(chain, scope.context)
        return make_symbol(resolved) if isinstance(resolved, ResolvedName) else resolved

    return get_structural_key(build.rewrite_tree(call, resolve_placeholder))


def _is_bare_word(compiler: CompilerContext, chain: spec.NameChain, scope: ExpressionScope) -> bool:
    """Return whether `chain` is a single word in a query that names no class or instance, so is a state or
    parameter.
    """
    name = chain[0].name.lower()
    return not (
        scope.context.model_class
        or chain[1:]
        or name in compiler.skeleton.classes
        or name in compiler.binder.resolver.named_instances
    )


def _format_aggregate(call: SqlExpr, expression: spec.ParsedExpression) -> str:
    """Return the source text of `call`, truncated to 60 characters."""

    def format_name(part: SqlExpr) -> SqlExpr | None:
        chain = expression.chains[part.name] if isinstance(part, exp.Placeholder) else ()
        texts = (quote_name(segment.name) + (f"[{', '.join(segment.key)}]" if segment.key else "") for segment in chain)
        return exp.Var(this=".".join(texts)) if chain else None

    text = build.rewrite_tree(call, format_name).sql(dialect="duckdb", normalize_functions="lower")
    return text if len(text) <= 60 else f"{text[:58]}…)"


def _get_step_name(step: SlotStep) -> str:
    return step.model_class.name if step.is_inverse else step.join.name


def _unpack_aggregate(aggregate: SqlExpr) -> tuple[str, SqlExpr, SqlExpr | None]:
    """Return the function name, the argument and the FILTER condition of `aggregate`."""
    call, condition = (
        (aggregate.this, aggregate.expression.this) if isinstance(aggregate, exp.Filter) else (aggregate, None)
    )
    return call.name, call.expressions[0], condition


def _compute_count_cap(threshold: SqlExpr | None) -> int | None:
    is_small = threshold is not None and threshold.is_number and 0 <= float(threshold.this) < _MAX_CAP
    return math.floor(float(threshold.this)) + 1 if threshold and is_small else None


def _build_term(function_name: str, argument: SqlExpr, conditions: list[SqlExpr]) -> SqlExpr:
    """Return the term that one row contributes to the aggregate, which is neutral unless all `conditions` hold."""
    if function_name in ("count", "count_if"):
        is_counted = build.not_(build.is_null(argument)) if function_name == "count" else argument
        return build.cast(build.is_true(build.all_of([*conditions, is_counted])), "INTEGER")
    if function_name == "bool_or":
        return build.is_true(build.all_of([*conditions, argument]))
    if function_name == "bool_and":
        return build.not_(build.is_true(build.all_of([*conditions, build.not_(argument)])))
    return guard_expression(conditions, argument)


def _get_direct_operands(
    compiler: CompilerContext, call: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
) -> tuple[list[SlotChain], list[SqlExpr]]:
    """Return the slot chains that `call` reads directly, and the aggregates nested in it."""
    items = [
        item
        for part in _unpack_aggregate(call)[1:]
        if isinstance(part, exp.Expr)
        for item in iter_outermost_terms(part)
    ]
    chains = [expression.chains[item.name] for item in items if not is_aggregate(item)]
    resolved_names = [
        compiler.binder.resolver.resolve_name(chain, scope.context)
        for chain in chains
        if not _is_bare_word(compiler, chain, scope)
    ]
    return [resolved.slot_chain for resolved in resolved_names if isinstance(resolved, ResolvedName)], list(
        filter(is_aggregate, items)
    )


def _collect_slot_chains(
    compiler: CompilerContext, call: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
) -> list[SlotChain]:
    slot_chains, nested = _get_direct_operands(compiler, call, expression, scope)
    return slot_chains + [
        slot_chain
        for nested_call in nested
        for slot_chain in _collect_slot_chains(compiler, nested_call, expression, scope)
    ]


def _get_multivalued_prefix(slot_chain: SlotChain) -> SlotChain:
    """Return `slot_chain` up to and including its last multi-valued step."""
    return slot_chain[: max((index + 1 for index, step in enumerate(slot_chain) if step and step.is_many), default=0)]


def _find_range_chain(
    compiler: CompilerContext, call: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
) -> tuple[SlotChain, ExpressionScope]:
    """Return the multi-valued slot chain that `call` ranges over, and `scope` with that chain unbound."""
    slot_chains, nested = _get_direct_operands(compiler, call, expression, scope)
    direct_paths = [path for slot_chain in slot_chains if (path := _get_multivalued_prefix(slot_chain))]
    paths = [path for path in direct_paths if path not in scope.bound_instances]
    if not paths:
        # `count_if(bool_or(room.printer.ok))` ranges over rooms, and leaves their printers to the inner aggregate.
        nested_paths = (
            _get_multivalued_prefix(_find_range_chain(compiler, nested_call, expression, scope)[0][:-1])
            for nested_call in nested
        )
        paths = [path for path in nested_paths if path and path not in scope.bound_instances]
    context, function = scope.context, _unpack_aggregate(call)[0]
    # The inverse reference to a generic instance's owner is single-valued, but serves if there is no other range.
    owner_paths = [
        slot_chain[: index + 1]
        for slot_chain in slot_chains
        for index, step in enumerate(slot_chain)
        if step and step.is_inverse
    ]
    if not (paths := paths or direct_paths or owner_paths):
        fix = "pass a chain through an inverse reference, or a whole class; greatest() and least() compare values"
        raise context.error_type(context.location, f"{function}() has no multi-valued chain to range over", fix)
    longest = max(paths, key=len)
    if other := next((path for path in paths if longest[: len(path)] != path), None):
        first, second = (".".join(_get_step_name(step) for step in path if step) for path in (longest, other))
        problem = f"one {function}() ranges over two different multi-valued chains, {first} and {second}"
        raise context.error_type(context.location, problem, "use an aggregate for each")
    # `avg(Student.gpa)` inside `count_if(Student.gpa > …)` ranges over all students independently.
    start = scope.aggregate_prefixes.get(longest, longest) if longest in scope.bound_instances else longest
    bound_instances = {
        slot_chain: instance
        for slot_chain, instance in scope.bound_instances.items()
        if slot_chain[: len(start)] != start
    }
    return longest, scope._replace(bound_instances=bound_instances)


def _build_term_rows(
    compiler: CompilerContext,
    path: SlotChain,
    slot_chains: list[SlotChain],
    scope: ExpressionScope,
    is_aggregated: bool = True,
) -> tuple[JoinPath, ManyToOneJoin, ExpressionScope]:
    """Return the join path to the aggregate's owner, the join from its terms' rows to the owner, and the terms' scope.

    The owner is the last single instance on `path`, unless a term reads something before that instance. Thus
    `bool_or(room.printer.ok)` is one variable per room, not one per computer. In the scope of a `GroupRelation`, the
    owner of an aggregate over the grouped class is the group.

    Args:
        is_aggregated: Whether the owner gets a value that depends on the terms.
    """
    first = next(
        index
        for index in range(scope.get_bound_prefix_length(path), len(path))
        if (step := path[index]) and step.is_inverse
    )
    start = path[:first]
    instance, single_steps = compiler.binder.split_slot_chain(start, scope, "")
    prefix = instance.chain + tuple(step.join for step in single_steps if step)
    scope.get_binding_context().record_reference_uses(prefix)

    owner_chain: JoinPath = ()
    owner, outer_instances = scope.relation, scope.bound_instances
    if prefix and scope.reads_only_from(start, slot_chains):
        owner, outer_instances, owner_chain, prefix = prefix[-1].target, {start: InstanceRef()}, prefix, ()

    steps = tuple(step for step in path[first:] if step)
    if is_aggregated or prefix or steps[1:]:
        compiler.skeleton.inverted_joins |= {step.join for step in steps if step.is_inverse}
    if (
        isinstance(groups := scope.relation, GroupRelation)
        and start == ROOT_CHAIN
        and steps[0].join.source is groups.join.source
    ):
        owner, outer_instances, owner_chain, prefix = groups, {}, (), ()
        steps = (steps[0]._replace(join=groups.join), *steps[1:])
    row_filter = None
    if len(steps) == 1 and not prefix:
        relation, join = steps[0].join.source, steps[0].join
        step_paths: dict[int, JoinPath] = {0: ()}
        row_filter = steps[0].model_class.build_membership() if steps[0].model_class.superclass else None
        reference_uses = [ReferenceUse(relation, (join,), row_filter)]
    else:
        aggregate_rows = get_path_relation(compiler.skeleton, owner, prefix, steps)
        relation, join, step_paths, reference_uses = (
            aggregate_rows.relation,
            aggregate_rows.owner_join,
            aggregate_rows.paths_by_step,
            list(aggregate_rows.reference_uses),
        )
    bound_instances = {
        slot_chain: outer_instance.prepend_path((join,)) for slot_chain, outer_instance in outer_instances.items()
    }
    bound_instances |= {path[: first + index + 1]: InstanceRef(chain) for index, chain in step_paths.items()}
    aggregate_prefixes = {
        **scope.aggregate_prefixes,
        **{path[: first + index + 1]: path[: first + 1] for index in step_paths},
    }
    bound_instances[ROOT_CHAIN] = compiler.instances.get_root_instance(relation)
    return (
        owner_chain,
        join,
        ExpressionScope(
            scope.context._replace(child_states=None),
            relation,
            bound_instances,
            reference_uses,
            row_filter,
            aggregate_prefixes,
        ),
    )
