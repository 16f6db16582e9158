"""Resolves inverse references: which instances refer to a given one, and under which conditions."""

from collections.abc import Iterator

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import BindingContext, GuardedStep, InstanceRef
from prmdb.compiler.open_world.paths import PathEnumerator, build_join_step
from prmdb.skeleton.aggregate_rows import build_column_aggregate
from prmdb.skeleton.checks import build_row_check
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, SlotDefinition, SlotStep
from prmdb.skeleton.derived_rows import collapse_join_path
from prmdb.skeleton.rows import ManyToOneJoin, Relation
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def resolve_inverse_step(compiler: CompilerContext, binding: BindingContext, step: SlotStep) -> Iterator[GuardedStep]:
    """Yield the possible resolutions of the inverse `step` from the instance of `binding`."""
    if step.slot is None:
        membership = compiler.subtypes.get_membership_conditions(
            step.model_class, BindingContext(step.join.source, None, binding.reference_uses)
        )
        yield GuardedStep((), InstanceRef(), join=step.join, source_conditions=tuple(membership))
        return
    compiler.analyzer.check_inverse(step, binding.instance)
    if binding.instance is None:
        yield from find_referrers(compiler, binding, step.slot.get_step(), step.model_class)
    elif (
        (definition := binding.instance.definition)
        and definition.slot is step.slot
        and step.model_class in definition.model_class.get_ancestors()
    ):
        yield GuardedStep((), binding.instance.owner)


def find_referrers(
    compiler: CompilerContext, binding: BindingContext, forward_step: SlotStep, model_class: ModelClass
) -> Iterator[GuardedStep]:
    """Yield a guarded step to the rows and `--new` instances of `model_class` whose `forward_step` ends at this row."""
    slot = forward_step.slot
    assert slot
    enumerator = PathEnumerator(compiler, binding.reference_uses)
    starts = (
        [BindingContext(model_class.relation, None, binding.reference_uses)]
        if model_class.has_rows and slot.may_target_rows()
        else []
    )
    named_instances = (
        instance
        for instance in compiler.instances.named_instances.values()
        if instance.model_class and instance.model_class.relation is model_class.relation
    )
    starts += [
        instance.get_binding_context(binding.reference_uses)
        for instance in named_instances
        if slot in instance.reference_overrides or slot.may_target_rows()
    ]
    for start in starts:
        membership = compiler.subtypes.get_membership_conditions(model_class, start)
        for path in enumerator.follow_step(
            enumerator.start_path(start.restrict_rows(membership), conditions=membership), forward_step
        ):
            if path.target.generic is None:
                compiler.skeleton.inverted_joins.add(join := collapse_join_path(path.relation, path.target.chain))
                yield GuardedStep((), path.instances[0], join=join, source_conditions=path.conditions)


def find_unique_referrers(
    compiler: CompilerContext, binding: BindingContext, definition: SlotDefinition
) -> Iterator[GuardedStep]:
    """Yield the guarded steps to the instance whose reference is the inverse of the single-valued `definition`."""
    assert definition.inverse_slot
    for inverse_definition in definition.inverse_slot.definitions:
        if inverse_definition.join:
            join = _build_unique_inverse_join(compiler, definition, inverse_definition.join)
            yield build_join_step(binding, join, ())
    yield from find_named_referrers(compiler, binding.relation, definition.inverse_slot)


def find_named_referrers(compiler: CompilerContext, relation: Relation, slot: ReferenceSlot) -> list[GuardedStep]:
    """Return a guarded step to each `--new` instance whose `slot` is set by `--do` to a row of `relation`."""
    instances = compiler.instances
    return [
        GuardedStep(
            (
                build.is_true(
                    build.all_of(
                        map(
                            build.equal,
                            relation.build_key_columns(),
                            instance.reference_overrides[slot].join.source_keys,
                            strict=False,
                        )
                    )
                ),
            ),
            InstanceRef(instances.get_root_instance(relation).chain, instance),
        )
        for instance in instances.named_instances.values()
        if slot in instance.reference_overrides
    ]


def _build_unique_inverse_join(
    compiler: CompilerContext, definition: SlotDefinition, join: ManyToOneJoin
) -> ManyToOneJoin:
    """Return the inverse of `join`, and register an integrity check that no two rows refer to the same target."""
    skeleton, source = compiler.skeleton, join.source
    keys = tuple(
        build_column_aggregate(skeleton, "min", join, part, definition.location) for part in source.build_key_columns()
    )
    count = build_column_aggregate(skeleton, "sum", join, build.literal(1), definition.location)
    problem: list[str | SqlExpr] = [
        count,
        f" rows have it as their {join.name}, and it has only one {definition.slot.name}",
    ]
    fix = f"correct those keys, or give {definition.slot.name} a `count`"
    is_shared = build.binary(exp.GT, count, build.literal(1))
    inverse_join = ManyToOneJoin(
        definition.slot.name, join.target, source, keys, source.build_key_columns(), is_partial=True
    )
    skeleton.inverted_joins.add(join)
    skeleton.join_checks[inverse_join] = build_row_check(join.target, is_shared, problem, fix, definition.location)
    return inverse_join
