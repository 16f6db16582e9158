"""`distinct`: counts, for each candidate, the rows and generic instances that refer to it."""

from collections.abc import Iterator

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import AggregateReduction, BindingContext, GenericInstance
from prmdb.compiler.open_world.aggregates import aggregate_path_terms
from prmdb.compiler.open_world.paths import GuardedPath, PathEnumerator
from prmdb.compiler.resolver import ResolutionContext
from prmdb.compiler.scope import ExpressionScope
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ModelClass, ReferenceSlot
from prmdb.skeleton.derived_rows import collapse_join_path
from prmdb.skeleton.rows import Relation
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def count_referrers(compiler: CompilerContext, slot: ReferenceSlot) -> Iterator[tuple[ExpressionScope, SqlExpr]]:
    """Yield, for each kind of instance that `slot` may refer to, its scope and its number of referrers, up to 2."""
    reference_uses: list[ReferenceUse] = []
    enumerator, definition = PathEnumerator(compiler, reference_uses), slot.definitions[-1]
    terms: dict[tuple[Relation, GenericInstance | None], list[tuple[GuardedPath, SqlExpr]]] = {}
    for owner in _OwnerEnumerator(compiler, slot, enumerator).list_owners():
        for path in enumerator.follow_step(owner, slot.get_step()):
            generic = path.target.generic
            if generic and generic.definition in slot.definitions:
                # `fill: generic` gives each owner an instance of its own.
                continue
            compiler.skeleton.inverted_joins.add(join := collapse_join_path(path.relation, path.target.chain))
            terms.setdefault((join.target, generic), []).append((path._replace(origin_path=(join,)), build.literal(1)))
    name = f"the {definition.model_class.name} rows with this {slot.name}"
    for (relation, _), path_terms in terms.items():
        scope = compiler.binder.create_scope(ResolutionContext(None, definition.location), relation, reference_uses)
        yield scope, aggregate_path_terms(compiler, scope, AggregateReduction("sum", 0, 2), name, path_terms)


class _OwnerEnumerator:
    """Enumerates the rows, the `--new` instances and their generic fillers, at any depth, that may have `slot`."""

    def __init__(self, compiler: CompilerContext, slot: ReferenceSlot, enumerator: PathEnumerator) -> None:
        self.compiler, self.slot, self.enumerator = compiler, slot, enumerator
        self.reaching = compiler.analyzer.find_definitions_reaching(list(slot.definitions))

    def list_owners(self) -> list[GuardedPath]:
        starts = [
            (model_class, BindingContext(model_class.relation, None, []))
            for model_class in self.compiler.skeleton.classes.values()
            if model_class.has_rows and not model_class.superclass
        ]
        starts += [
            (instance.model_class, instance.get_binding_context([]))
            for instance in self.compiler.instances.named_instances.values()
            if instance.model_class
        ]
        return [
            path
            for model_class, binding in starts
            for path in self._iter_owners(model_class, self.enumerator.start_path(binding))
        ]

    def _iter_owners(self, model_class: ModelClass, path: GuardedPath) -> Iterator[GuardedPath]:
        """Yield the owners among the instance of `model_class` at the end of `path` and its generic fillers."""
        relation = model_class.relation
        if relation is self.slot.definitions[-1].model_class.relation:
            yield path
        slots = (definition.slot for definition in self.reaching if definition.model_class.relation is relation)
        for slot in dict.fromkeys(slots):
            for filler in self.enumerator.follow_step(path, slot.get_step()):
                generic = filler.target.generic
                if generic and generic.model_class and _is_filler_of(filler, slot):
                    yield from self._iter_owners(generic.model_class, filler)


def _is_filler_of(path: GuardedPath, slot: ReferenceSlot) -> bool:
    """Return whether the last step of `path` ends at a generic instance that `slot` creates for the previous one."""
    generic = path.target.generic
    return bool(
        generic
        and generic.definition in slot.definitions
        and generic.owner.prepend_path(path.target.chain) == path.instances[-2]
    )
