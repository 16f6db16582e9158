"""Aggregates over a slot chain that may reach generic instances, or different rows in different worlds."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.aggregate_templates import build_aggregate, coalesce_empty_value
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    Accessor,
    AggregateReduction,
    BindingContext,
    InstanceRef,
    build_row_filter,
    guard_expression,
    is_uncertain,
)
from prmdb.compiler.open_world.paths import GuardedPath, PathEnumerator
from prmdb.compiler.resolver import ROOT_CHAIN, ResolutionContext, SlotChain
from prmdb.compiler.scope import ExpressionScope
from prmdb.ir.templates import ParentRef, TemplateName
from prmdb.skeleton.derived_rows import collapse_join_path, create_union_rows
from prmdb.skeleton.rows import make_symbol, rebase_expression
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# The aggregates that can be computed from the partial results of disjoint subsets.
_DECOMPOSABLE_FUNCTIONS = ("sum", "min", "max")


class OpenAggregate(NamedTuple):
    """An aggregate call over an open slot chain.

    Attributes:
        key: Equal for aggregates that can share their templates.
        range_chain: The multi-valued slot chain that it ranges over.
        slot_chains: All the slot chains that its term reads.
        is_nested: Whether its term contains another aggregate.
        bind_term: Compiles the term, in a scope in which `range_chain` is bound.
    """

    key: Hashable
    name: TemplateName
    type_prototype: SqlExpr
    reduction: AggregateReduction
    range_chain: SlotChain
    slot_chains: Sequence[SlotChain]
    is_nested: bool
    bind_term: Callable[[ExpressionScope], SqlExpr]


def compile_open_aggregate(compiler: CompilerContext, aggregate: OpenAggregate, scope: ExpressionScope) -> SqlExpr:
    """Compile `aggregate`. Its owner is the last single instance on its range chain, unless a term reads before
    that.
    """
    range_chain, length = aggregate.range_chain, scope.get_bound_prefix_length(aggregate.range_chain)
    first = next(
        (index for index in range(length, len(range_chain)) if (step := range_chain[index]) and step.is_many),
        len(range_chain) - 1,
    )
    start = range_chain[:first]
    aggregate_prefixes = {
        **scope.aggregate_prefixes,
        **{range_chain[: index + 1]: range_chain[: first + 1] for index in range(first, len(range_chain))},
    }
    scope = scope._replace(context=scope.context._replace(child_states=None), aggregate_prefixes=aggregate_prefixes)
    if not scope.reads_only_from(start, aggregate.slot_chains):
        return compiler.accessors.compile_once(
            aggregate.key, scope, partial(_aggregate_over_paths, compiler, aggregate)
        )

    def build_expression(binding: BindingContext) -> SqlExpr:
        return _aggregate_over_paths(
            compiler, aggregate, _rebase_scope(compiler, scope, binding, {start: InstanceRef((), binding.instance)})
        )

    accessor = compiler.accessors.intern_accessor(
        (aggregate.key, start), aggregate.name, aggregate.type_prototype, build_expression
    )
    result = compiler.accessors.compile_access(
        scope.get_binding_context(), scope.bound_instances[range_chain[:length]], start[length:], accessor
    )
    return coalesce_empty_value(result, aggregate.reduction)


def _rebase_scope(
    compiler: CompilerContext,
    scope: ExpressionScope,
    binding: BindingContext,
    bound_instances: dict[SlotChain, InstanceRef],
) -> ExpressionScope:
    """Return `scope` moved to the rows of `binding`, with only the root and `bound_instances` bound."""
    root_instances = {ROOT_CHAIN: compiler.instances.get_root_instance(binding.relation)}
    return scope._replace(
        relation=binding.relation,
        bound_instances=root_instances | bound_instances,
        reference_uses=binding.reference_uses,
        row_filter=binding.row_filter,
    )


def _aggregate_over_paths(compiler: CompilerContext, aggregate: OpenAggregate, scope: ExpressionScope) -> SqlExpr:
    """Compile `aggregate` by enumerating the guarded paths of its range chain and combining their terms."""
    range_chain, length, enumerator = (
        aggregate.range_chain,
        scope.get_bound_prefix_length(aggregate.range_chain),
        PathEnumerator(compiler, scope.reference_uses),
    )
    paths = [
        enumerator.start_path(
            scope.get_binding_context(),
            scope.bound_instances[range_chain[:length]],
            [scope.row_filter] if scope.row_filter else [],
        )
    ]
    path_terms: list[tuple[GuardedPath, SqlExpr]] = []
    for index in range(length, len(range_chain)):
        keep_counted = aggregate.reduction.function in _DECOMPOSABLE_FUNCTIONS and scope.reads_only_from(
            range_chain[:index], aggregate.slot_chains
        )
        keep_counted &= not (aggregate.is_nested and any(step and step.is_many for step in range_chain[:index]))
        paths = [
            extended for path in paths for extended in enumerator.follow_step(path, range_chain[index], keep_counted)
        ]
        for path in (
            candidate for candidate in paths if candidate.target.generic and candidate.target.generic.filler_count
        ):
            accessor = _get_filler_accessor(compiler, aggregate, scope, index)
            path_terms.append(
                (
                    path,
                    compiler.accessors.compile_access(
                        path.get_binding_context(scope.reference_uses), path.target, (), accessor
                    ),
                )
            )
        paths = [path for path in paths if not (path.target.generic and path.target.generic.filler_count)]
    for path in paths:
        bound_instances = {
            slot_chain: instance.prepend_path(path.origin_path)
            for slot_chain, instance in scope.bound_instances.items()
            if slot_chain != ROOT_CHAIN
        }
        bound_instances |= {
            range_chain[: length + index]: instance for index, instance in enumerate(path.instances) if index
        }
        path_terms.append(
            (
                path,
                aggregate.bind_term(
                    _rebase_scope(compiler, scope, path.get_binding_context(scope.reference_uses), bound_instances)
                ),
            )
        )
    return aggregate_path_terms(compiler, scope, aggregate.reduction, aggregate.name, path_terms)


def _get_filler_accessor(
    compiler: CompilerContext, aggregate: OpenAggregate, scope: ExpressionScope, step_index: int
) -> Accessor:
    """Return the accessor for `aggregate` over the rest of its range chain, for one filler of the step at
    `step_index`.
    """
    range_chain = aggregate.range_chain

    def build_expression(filler: BindingContext) -> SqlExpr:
        assert filler.instance
        bound_instances = {
            range_chain[:step_index]: filler.instance.owner,
            range_chain[: step_index + 1]: InstanceRef((), filler.instance),
        }
        return _aggregate_over_paths(compiler, aggregate, _rebase_scope(compiler, scope, filler, bound_instances))

    accessor = compiler.accessors.intern_accessor(
        (aggregate.key, "each", step_index), aggregate.name, aggregate.type_prototype, build_expression
    )
    accessor.reduction = aggregate.reduction
    return accessor


def aggregate_over_fillers(compiler: CompilerContext, binding: BindingContext, accessor: Accessor) -> SqlExpr:
    """Apply `accessor` to each filler that the counted instance of `binding` stands for, and combine the results."""
    assert binding.instance and binding.instance.definition and accessor.reduction
    paths = PathEnumerator(compiler, binding.reference_uses).expand_guarded_steps(
        binding, compiler.counts.get_individual_fillers(binding.instance)
    )
    path_terms = [
        (
            path,
            compiler.accessors.compile_access(
                path.get_binding_context(binding.reference_uses), path.target, (), accessor
            ),
        )
        for path in paths
    ]
    scope = compiler.binder.create_instance_scope(
        ResolutionContext(None, binding.instance.definition.location), binding
    )
    return aggregate_path_terms(compiler, scope, accessor.reduction, accessor.label, path_terms)


def aggregate_path_terms(
    compiler: CompilerContext,
    scope: ExpressionScope,
    reduction: AggregateReduction,
    name: TemplateName,
    path_terms: Sequence[tuple[GuardedPath, SqlExpr]],
) -> SqlExpr:
    """Return the aggregate of the terms in `path_terms`, over the rows of each path that satisfy its conditions."""
    binder = compiler.binder
    terms = [(path, guard_expression(path.conditions, term)) for path, term in path_terms]
    if not terms:
        return coalesce_empty_value(exp.Null(), reduction)
    if len(terms) == 1 and not terms[0][0].origin_path:
        return coalesce_empty_value(terms[0][1], reduction)

    def create_scope(binding: BindingContext) -> ExpressionScope:
        return binder.create_instance_scope(scope.context._replace(model_class=None), binding)

    if len(terms) == 1:
        ((path, term),) = terms
        join, term_scope = (
            collapse_join_path(path.relation, path.origin_path),
            create_scope(path.get_binding_context(scope.reference_uses)),
        )
    else:
        sources = [(path.relation, path.origin_path, build_row_filter(path.conditions)) for path, _ in terms]
        join, joins = create_union_rows(compiler.skeleton, scope.relation, sources)
        term_values = [
            make_symbol(
                ParentRef(
                    (),
                    binder.get_value_template(
                        term, create_scope(path.get_binding_context(scope.reference_uses)), f"a term of {name}"
                    ),
                )
            )
            if is_uncertain(term)
            else term
            for path, term in terms
        ]
        tag = join.source.build_key_columns()[0]
        term = build.case(
            (build.equal(tag, build.literal(index)), rebase_expression((joins[index],), term_value))
            for index, term_value in enumerate(term_values)
        )
        term_scope = create_scope(BindingContext(join.source, None, scope.reference_uses))
    return coalesce_empty_value(build_aggregate(binder, reduction, join, term, term_scope, name), reduction)
