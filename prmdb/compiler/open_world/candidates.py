"""The candidates of an `among`: a relation of owner-candidate pairs, and the weight of each pair."""

from typing import NamedTuple

from prmdb.compiler.aggregate_templates import build_aggregate
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    AggregateReduction,
    BindingContext,
    GenericInstance,
    InstanceRef,
    build_row_filter,
    is_uncertain,
)
from prmdb.compiler.open_world.paths import GuardedPath, PathEnumerator
from prmdb.compiler.resolver import ResolutionContext, SlotChain
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import ModelError, RefusedError
from prmdb.ir.cpd_builders import cast_to_double
from prmdb.model import spec
from prmdb.skeleton.aggregate_rows import build_column_aggregate
from prmdb.skeleton.classes import SlotDefinition, SlotStep
from prmdb.skeleton.derived_rows import (
    POSITION_COLUMN,
    CandidateSource,
    create_candidate_rows,
    create_numbered_rows,
)
from prmdb.skeleton.rows import ManyToOneJoin, build_target_exists, rebase_expression, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option


class CandidatePairs(NamedTuple):
    """A relation of owner-candidate pairs. Expressions and instances are relative to its rows.

    Attributes:
        targets: The candidate, for each kind of candidate: rows, and each generic instance. Each has one join, and on
            each pair exactly one of those joins reaches a row.
        scope: The scope of expressions on the pairs.
        candidate_weight: The `weight` expression, as a DOUBLE.
        is_candidate: The uncertain condition that the candidate is on the owner's candidate chain, if there is one.
    """

    definition: SlotDefinition
    to_owner: ManyToOneJoin
    targets: tuple[InstanceRef, ...]
    scope: ExpressionScope
    candidate_weight: SqlExpr
    is_candidate: SqlExpr | None

    @property
    def weight(self) -> SqlExpr:
        """The weight of a pair, which is 0 in the worlds in which `is_candidate` is false."""
        if self.is_candidate is None:
            return self.candidate_weight
        return build.case([(self.is_candidate, self.candidate_weight)], build.literal(0.0))

    def get_row_join(self) -> ManyToOneJoin | None:
        """Return the join from a pair to its candidate's row, or None if every candidate is generic."""
        return next((target.chain[0] for target in self.targets if target.generic is None), None)

    def build_count(self, compiler: CompilerContext) -> SqlExpr:
        """Return the number of pairs of each owner, on the owners' rows. It is NULL if there are none."""
        return build_column_aggregate(
            compiler.skeleton, "max", self.to_owner, POSITION_COLUMN, self.definition.location
        )

    def fetch_max_count(self, compiler: CompilerContext) -> int:
        """Return the largest number of pairs of any owner, and at least 1."""
        query = select_from(self.to_owner.source, {"n": build.call("max", POSITION_COLUMN)})
        return compiler.skeleton.database.fetch_rows(query)[0][0] or 1


def bind_candidates(
    compiler: CompilerContext, binding: BindingContext, definition: SlotDefinition, among: spec.AmongFill
) -> CandidatePairs:
    """Return the candidate pairs of the rows that satisfy `binding.row_filter`."""
    binder, name = compiler.binder, f"candidates for {definition.slot.name}"
    slot_chain = compiler.analyzer.resolve_chain(
        definition.model_class, among.candidates, definition.target, is_many=True
    )
    if compiler.skeleton.live:
        problem = f"{definition.slot.name} is chosen among rows, and live views cannot track changes in their number"
        raise RefusedError(
            format_option("live"),
            problem,
            f"leave out {format_option('live', True)}, and run infer again when the data changes",
        )
    paths = _enumerate_candidate_paths(compiler, binding, definition, slot_chain, name)
    kinds: list[GenericInstance | None] = list(dict.fromkeys(path.target.generic for path in paths))
    sources = [
        CandidateSource(
            path.relation,
            path.origin_path,
            path.target.chain,
            build_row_filter(path.conditions),
            kinds.index(path.target.generic),
        )
        for path in paths
    ]
    to_owner, to_candidates, to_pairs = create_candidate_rows(compiler.skeleton, name, binding.relation, sources)
    targets = tuple(InstanceRef((join,), kind) for join, kind in zip(to_candidates, kinds, strict=True))

    candidate = SlotStep(to_candidates[0], next(step.model_class for step in reversed(slot_chain) if step))
    context = ResolutionContext(definition.model_class, definition.location, candidate=candidate)
    scope = binder.create_scope(context, to_owner.source, binding.reference_uses)
    bound_instances = {**scope.bound_instances, (): InstanceRef((to_owner,), binding.instance)}
    weights = []
    for target in targets:
        is_kind = build_target_exists(target.chain)
        kind_scope = scope._replace(
            bound_instances={**bound_instances, (candidate,): target}, row_filter=is_kind if targets[1:] else None
        )
        weight = binder.bind_expression(among.weight, kind_scope) if among.weight else build.literal(1)
        weights.append((is_kind, cast_to_double(weight)))
    return CandidatePairs(
        definition,
        to_owner,
        targets,
        scope,
        build.case(weights[:-1], weights[-1][1]),
        _compile_candidate_condition(compiler, scope, paths, to_pairs, name),
    )


def _enumerate_candidate_paths(
    compiler: CompilerContext, binding: BindingContext, definition: SlotDefinition, slot_chain: SlotChain, name: str
) -> list[GuardedPath]:
    """Return the paths along `slot_chain` from the owner to the instances that may be of the reference's class."""
    enumerator = PathEnumerator(compiler, binding.reference_uses)
    start = enumerator.start_path(binding)
    if binding.row_filter:
        # A path is stored for every starting row, so the rows that fail the row filter are dropped first.
        to_row = (
            create_numbered_rows(compiler.skeleton, name, binding.relation, build.literal(1), binding.row_filter),
        )
        start = GuardedPath(to_row[0].source, to_row, (), (start.target.prepend_path(to_row),))
    paths = []
    for path in enumerator.follow_chain(start, slot_chain):
        candidate = BindingContext(path.target.get_relation(path.relation), path.target.generic, binding.reference_uses)
        is_target = compiler.subtypes.get_membership_conditions(definition.target, candidate)
        conditions = (rebase_expression(path.target.chain, condition) for condition in is_target)
        paths.append(path._replace(conditions=(*path.conditions, *conditions)))
    if not paths:
        fix = "choose among a class that has rows or a reference that has a `count`, or write `fill: generic`"
        raise ModelError(definition.location, f"there are no {name}", fix)
    return paths


def _compile_candidate_condition(
    compiler: CompilerContext,
    scope: ExpressionScope,
    paths: list[GuardedPath],
    to_pairs: list[ManyToOneJoin],
    name: str,
) -> SqlExpr | None:
    """Return the condition that some of `paths` leads to a pair, or None if that is certain."""
    if not any(is_uncertain(condition) for path in paths for condition in path.conditions):
        return None
    binder, context = compiler.binder, ResolutionContext(None, scope.context.location)
    return build.any_of(
        build_aggregate(
            binder,
            AggregateReduction("max", False),
            join,
            build.is_true(build.all_of(path.conditions)),
            binder.create_instance_scope(context, path.get_binding_context(scope.reference_uses)),
            name,
        )
        for path, join in zip(paths, to_pairs, strict=True)
    )
