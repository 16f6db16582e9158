"""Follows a long slot chain through generic instances in a loop, which unrolls one instance for each link.

Structured variable elimination would nest one solution in another for each link, and solve each only once.
"""

from collections import deque

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import BindingContext, GuardedStep, InstanceRef
from prmdb.compiler.open_world.generic_instances import collapse_conditions
from prmdb.compiler.resolver import SlotChain
from prmdb.model import spec
from prmdb.model.limits import MAX_GENERIC_DEPTH
from prmdb.skeleton.classes import SlotStep
from prmdb.skeleton.rows import rebase_expression
from prmdb_sql.build import SqlExpr

MAX_SHORT_CHAIN_LENGTH = 12


def follow_long_chain(
    compiler: CompilerContext, binding: BindingContext, instance: InstanceRef, steps: SlotChain
) -> GuardedStep | None:
    """Follow `steps` from `instance` as far as each has one possible target. Return None if the first has several.

    Both `instance` and the result are relative to the rows of `binding`.
    """
    remaining, conditions, start = deque(steps), list[SqlExpr](), instance
    depth = instance.generic.depth + 1 if instance.generic else 1
    # A same-as fill adds steps, and one that passes through itself would do so without end.
    for _ in range(MAX_GENERIC_DEPTH * len(steps)):
        if not remaining or (step := remaining[0]) is None:
            break
        if not (guarded_step := compiler.references.find_exit_step(instance.generic, step)):
            if not _has_one_fill(step, instance):
                break
            if instance.generic:
                compiler.instances.unroll_chain_link(instance.generic, depth)
            link_binding = BindingContext(
                instance.get_relation(binding.relation), instance.generic, binding.reference_uses
            )
            guarded_steps = compiler.references.resolve_step(link_binding, step)
            if len(guarded_steps) != 1 or (guarded_step := guarded_steps[0]).join:
                break
        conditions += [rebase_expression(instance.chain, condition) for condition in guarded_step.conditions]
        conditions = collapse_conditions(compiler, binding, conditions)
        instance = guarded_step.target.prepend_path(instance.chain)
        remaining.popleft()
        remaining.extendleft(reversed(guarded_step.remaining_steps))
    return None if instance is start else GuardedStep(tuple(conditions), instance, tuple(remaining))


def _has_one_fill(step: SlotStep, instance: InstanceRef) -> bool:
    """Return whether no definition of `step` gives `instance` a choice between two targets."""
    if step.slot is None or step.is_inverse or step.is_many:
        return False
    if instance.generic and (instance.generic.model_class is None or instance.generic.filler_count):
        return False
    return all(
        (instance.generic or not definition.join)
        and sum(case.fill is not None for case in definition.fills) <= 1
        and not any(isinstance(case.fill, spec.AmongFill) for case in definition.fills)
        for definition in step.slot.definitions
    )
