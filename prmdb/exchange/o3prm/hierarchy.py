"""Mapping of O3PRM classes and interfaces onto the single-inheritance hierarchies that a model file supports."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from prmdb.exchange.o3prm.schema import O3Attribute, O3Class, O3Slot
from prmdb_sql.views import deduplicate_names


class UniqueNameAllocator:
    """Allocates names that are unique regardless of case. The names passed to the constructor have priority."""

    def __init__(self, names: Iterable[str]) -> None:
        preferred_names = list(dict.fromkeys(names))
        self.allocated: dict[Hashable, str] = dict(
            zip(preferred_names, deduplicate_names(preferred_names), strict=True)
        )
        self._used_lowercase = set(map(str.lower, self.allocated.values()))

    def __getitem__(self, name: str) -> str:
        return self.allocated[name]

    def allocate_name(self, preferred_name: str, key: Hashable = None) -> str:
        """Return a unique name based on `preferred_name`. Equal arguments give the same name, never one of the initial
        names.
        """
        if (preferred_name, key) not in self.allocated:
            name = (
                deduplicate_names([*self._used_lowercase, preferred_name])[-1]
                if preferred_name.lower() in self._used_lowercase
                else preferred_name
            )
            self._used_lowercase.add(name.lower())
            self.allocated[preferred_name, key] = name
        return self.allocated[preferred_name, key]


class OutputClass:
    """A class of the generated model. Its rows are the instances of `instance_classes`; its hierarchy shares `names`.

    If `o3_class` has instances in several hierarchies, this is a standalone class that reads them from `sources`.
    """

    def __init__(
        self,
        name: str,
        o3_class: O3Class,
        parent: OutputClass | None,
        instance_classes: list[O3Class],
        names: UniqueNameAllocator,
    ) -> None:
        self.name, self.o3_class, self.parent, self.instance_classes, self.names = (
            name,
            o3_class,
            parent,
            instance_classes,
            names,
        )
        self.children: list[OutputClass] = []
        self.sources: list[OutputClass] | None = None
        self.table_name = ""
        self.attribute_lines: dict[str, list[str]] = {}

    def find_declaring_class(self, member_name: str) -> OutputClass:
        """Return the topmost class, among this one and its ancestors, that has `member_name`."""
        return (
            self.parent.find_declaring_class(member_name)
            if self.parent and member_name in self.parent.o3_class.members
            else self
        )


def _can_extend(o3_class: O3Class, parent: O3Class) -> bool:
    """Return whether `o3_class` can be a subclass of `parent` in a model file.

    An overriding attribute must keep its states, and an overriding slot its target class. An interface does not fix the
    states of its attributes.
    """
    for name, inherited in parent.members.items():
        override = o3_class.members[name]
        if isinstance(override, O3Slot) and isinstance(inherited, O3Slot) and override.target is not inherited.target:
            return False
        if (
            isinstance(override, O3Attribute)
            and isinstance(inherited, O3Attribute)
            and inherited.definition
            and override.type is not inherited.type
        ):
            return False
    return True


def _iter_ancestors(o3_class: O3Class | None, parents: dict[O3Class, O3Class | None]) -> Iterator[O3Class]:
    while o3_class:
        yield o3_class
        o3_class = parents[o3_class]


def _choose_superclasses(classes: Sequence[O3Class]) -> dict[O3Class, O3Class | None]:
    """Choose at most one superclass per class, omitting any interface that cannot be an ancestor of all its
    implementers.
    """
    kept = dict.fromkeys(classes)
    while True:
        parents: dict[O3Class, O3Class | None] = {}
        for o3_class in kept:
            candidates = [
                o3_class.extends,
                *sorted(o3_class.implements, key=lambda interface: -len(interface.supertypes)),
            ]
            parents[o3_class] = next(
                (
                    candidate
                    for candidate in candidates
                    if candidate and candidate in kept and _can_extend(o3_class, candidate)
                ),
                None,
            )
        excluded_interfaces = {
            supertype
            for o3_class in classes
            for supertype in o3_class.supertypes.keys()
            - set(_iter_ancestors(o3_class, parents) if o3_class in kept else ())
            if supertype.is_interface and supertype in kept
        }
        if not excluded_interfaces:
            return parents
        kept = {o3_class: None for o3_class in kept if o3_class not in excluded_interfaces}


class OutputHierarchy:
    """The classes of the generated model.

    `classes` lists each class after its parent. `targets` maps an O3PRM class to the output class that holds all of its
    instances.
    """

    def __init__(self, classes: Sequence[O3Class]) -> None:
        self.names = UniqueNameAllocator(o3_class.name for o3_class in classes)
        parents = _choose_superclasses(classes)
        descendants: dict[O3Class, list[O3Class]] = {o3_class: [] for o3_class in classes}
        for o3_class in parents:
            for ancestor in _iter_ancestors(o3_class, parents):
                descendants[ancestor].append(o3_class)
        output_classes: dict[O3Class, OutputClass] = {}
        first_by_name = {o3_class.name: o3_class for o3_class in reversed(classes)}

        def get_class_name(o3_class: O3Class) -> str:
            return (
                self.names[o3_class.name]
                if first_by_name[o3_class.name] is o3_class
                else self.names.allocate_name(o3_class.name, o3_class)
            )

        for o3_class, superclass in parents.items():
            parent = output_classes[superclass] if superclass else None
            names = (
                parent.names
                if parent
                else UniqueNameAllocator(name for descendant in descendants[o3_class] for name in descendant.members)
            )
            output_classes[o3_class] = OutputClass(
                get_class_name(o3_class), o3_class, parent, descendants[o3_class], names
            )
            (parent.children if parent else []).append(output_classes[o3_class])
        self.classes, self.targets = list(output_classes.values()), dict(output_classes)
        slot_targets = {
            member.target for o3_class in classes for member in o3_class.members.values() if isinstance(member, O3Slot)
        }
        for o3_class in classes:
            instance_classes = [candidate for candidate in parents if o3_class in candidate.supertypes]
            if o3_class not in output_classes or (
                o3_class in slot_targets and len(instance_classes) > len(descendants[o3_class])
            ):
                name = (
                    self.names.allocate_name(f"Any_{o3_class.name}", o3_class)
                    if o3_class in output_classes
                    else get_class_name(o3_class)
                )
                union_class = self.targets[o3_class] = OutputClass(
                    name, o3_class, None, instance_classes, UniqueNameAllocator(o3_class.members)
                )
                union_class.sources = [
                    output_classes[instance_class]
                    for instance_class in instance_classes
                    if parents[instance_class] not in instance_classes
                ]
                self.classes.append(union_class)
