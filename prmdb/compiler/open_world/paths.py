"""Enumerates the possible resolutions of a slot chain, each with the conditions under which it applies."""

from collections.abc import Sequence
from typing import NamedTuple

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import BindingContext, GuardedStep, InstanceRef, build_row_filter
from prmdb.compiler.open_world.long_chains import MAX_SHORT_CHAIN_LENGTH, follow_long_chain
from prmdb.compiler.resolver import SlotChain
from prmdb.errors import ModelError
from prmdb.model.limits import MAX_GENERIC_DEPTH
from prmdb.skeleton.aggregate_rows import get_path_relation
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import SlotStep
from prmdb.skeleton.rows import JoinPath, ManyToOneJoin, Relation, build_target_exists, rebase_expression
from prmdb_sql.build import SqlExpr


def build_join_step(binding: BindingContext, join: ManyToOneJoin, conditions: Sequence[SqlExpr]) -> GuardedStep:
    """Return the guarded step that follows `join` if `conditions` hold and the target row exists."""
    binding.restrict_rows(conditions).record_reference_uses((join,))
    return GuardedStep((*conditions, *([] if join.is_total else [build_target_exists((join,))])), InstanceRef((join,)))


class GuardedPath(NamedTuple):
    """One possible resolution of a slot chain, which applies to the rows of `relation` that satisfy `conditions`.

    Attributes:
        origin_path: The join path from those rows back to the row at which the slot chain starts.
        instances: The starting instance, and the instance after each step.
    """

    relation: Relation
    origin_path: JoinPath
    conditions: tuple[SqlExpr, ...]
    instances: tuple[InstanceRef, ...]

    @property
    def target(self) -> InstanceRef:
        return self.instances[-1]

    def get_binding_context(self, reference_uses: list[ReferenceUse]) -> BindingContext:
        return BindingContext(self.relation, None, reference_uses, build_row_filter(self.conditions))


class PathEnumerator:
    """Expands slot chains to guarded paths, and appends the references that they follow to `reference_uses`."""

    def __init__(self, compiler: CompilerContext, reference_uses: list[ReferenceUse]) -> None:
        self.compiler, self.reference_uses = compiler, reference_uses
        self._depth = 0

    def start_path(
        self, binding: BindingContext, instance: InstanceRef | None = None, conditions: Sequence[SqlExpr] = ()
    ) -> GuardedPath:
        """Return the path of no steps at `instance`, which defaults to the instance of `binding`."""
        return GuardedPath(binding.relation, (), tuple(conditions), (instance or InstanceRef((), binding.instance),))

    def follow_chain(self, path: GuardedPath, steps: SlotChain) -> list[GuardedPath]:
        """Return every extension of `path` along `steps`."""
        paths = [path]
        if len(steps) > MAX_SHORT_CHAIN_LENGTH:
            # This unrolls the links, which then do not count as levels of a recursion.
            follow_long_chain(self.compiler, path.get_binding_context(self.reference_uses), path.target, steps)
        for step in steps:
            paths = [extended for prefix in paths for extended in self.follow_step(prefix, step)]
        return paths

    def expand_guarded_steps(self, binding: BindingContext, guarded_steps: Sequence[GuardedStep]) -> list[GuardedPath]:
        """Return the paths that result from taking each of `guarded_steps` from the instance of `binding`."""
        return [
            path for guarded_step in guarded_steps for path in self.extend_path(self.start_path(binding), guarded_step)
        ]

    def follow_step(self, path: GuardedPath, step: SlotStep | None, keep_counted: bool = False) -> list[GuardedPath]:
        """Return every extension of `path` by `step`, where None is the step to the root relation.

        With `keep_counted`, a path may end at an instance that stands for many exchangeable fillers.
        """
        references, relation = self.compiler.references, path.target.get_relation(path.relation)
        if step is None:
            root = self.compiler.instances.get_root_instance(relation).prepend_path(path.target.chain)
            return [path._replace(instances=(*path.instances, root))]
        if path.target.generic is None and not step.is_inverse and references.is_closed(step):
            path.get_binding_context(self.reference_uses).record_reference_uses(
                chain := (*path.target.chain, step.join)
            )
            existence = () if step.join.is_total else (build_target_exists(chain),)
            return [
                GuardedPath(
                    path.relation, path.origin_path, path.conditions + existence, (*path.instances, InstanceRef(chain))
                )
            ]
        paths = []
        for guarded_step in references.resolve_step(
            BindingContext(relation, path.target.generic, self.reference_uses), step
        ):
            instance = None if keep_counted else guarded_step.target.generic
            for alternative in (
                self.compiler.counts.get_individual_fillers(instance)
                if instance and instance.filler_count
                else [guarded_step]
            ):
                paths += self.extend_path(path, alternative, step)
        return paths

    def extend_path(
        self, path: GuardedPath, guarded_step: GuardedStep, step: SlotStep | None = None
    ) -> list[GuardedPath]:
        """Return the extensions of `path` by `guarded_step`, including its remaining steps. `step` is used in
        errors.
        """
        prefix = path.target.chain
        conditions = (
            *path.conditions,
            *(rebase_expression(prefix, condition) for condition in guarded_step.conditions),
        )
        if guarded_step.join is None:
            extended = GuardedPath(
                path.relation, path.origin_path, conditions, (*path.instances, guarded_step.target.prepend_path(prefix))
            )
        else:
            relation, to_origin, to_source = self._expand_rows(path.relation, prefix, guarded_step.join)
            conditions = (
                *([] if to_origin.is_total else [build_target_exists((to_origin,))]),
                *(rebase_expression((to_origin,), condition) for condition in conditions),
                *(rebase_expression(to_source, condition) for condition in guarded_step.source_conditions),
            )
            stops = (
                *(instance.prepend_path((to_origin,)) for instance in path.instances),
                guarded_step.target.prepend_path(to_source),
            )
            extended = GuardedPath(relation, (to_origin, *path.origin_path), conditions, stops)
        if not guarded_step.remaining_steps:
            return [extended]
        self._depth += 1
        if self._depth > MAX_GENERIC_DEPTH:
            assert step and step.slot
            problem = f"{step.slot.name} is the same as a chain through itself, so its targets cannot be enumerated"
            fix = "read its attributes outside aggregates, or store its key on every row"
            raise ModelError(step.slot.definitions[0].location, problem, fix)
        paths = [
            completed._replace(instances=(*completed.instances[: len(path.instances)], completed.target))
            for completed in self.follow_chain(extended, guarded_step.remaining_steps)
        ]
        self._depth -= 1
        return paths

    def _expand_rows(
        self, relation: Relation, prefix: JoinPath, join: ManyToOneJoin
    ) -> tuple[Relation, ManyToOneJoin, JoinPath]:
        """Return a relation that pairs each row of `relation` with each source row that `join` maps to the end of
        `prefix`.

        The other results are its join back to `relation` and its join path to the source row.
        """
        if not prefix:
            return join.source, join, ()
        # The membership predicate of any root class accepts every row.
        root_class = next(
            model_class for model_class in self.compiler.skeleton.classes.values() if not model_class.superclass
        )
        aggregate_rows = get_path_relation(
            self.compiler.skeleton, relation, prefix, (SlotStep(join, root_class, is_inverse=True),)
        )
        return aggregate_rows.relation, aggregate_rows.owner_join, aggregate_rows.paths_by_step[0]
