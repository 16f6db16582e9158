"""The rows of an open-world case and the generic instances that they reference. Classes and references may vary by
world.

A variable is a pair: an instance and an attribute name, or an instance and the (link, `AmongFill`) that chooses a
target.
"""

from dataclasses import dataclass, field, replace

from oracle.instances import get_rows_by_key
from oracle.open_world.fills import GenericFill, NoneFill
from oracle.open_world.search import World

# The value of a reference to a generic instance, which is not NULL but has no key.
UNNAMED = object()


@dataclass(eq=False)
class Individual:
    """A row, which has a `key`, or a generic instance, which `fills` the reference named `link` of its `owner`."""

    kind: str
    key: tuple | None = None
    cells: dict = field(default_factory=dict)
    owner: Individual | None = None
    link: str | None = None
    fills: object = None

    def get_binding(self, name):
        return self.fills and self.fills.bind.get(name)


class Population:
    """All instances of a case, whose subclasses must not have their own tables."""

    def __init__(self, case, edits):
        self.case = case
        self.ancestors = {class_name: case.get_ancestors(class_name) for class_name in case.classes}
        self.hierarchies = {class_name: case.list_hierarchy(case.root(class_name)) for class_name in case.classes}
        self.attribute_names = {
            class_name: list(dict.fromkeys(name for member in hierarchy for name in case.classes[member].attributes))
            for class_name, hierarchy in self.hierarchies.items()
        }
        self._rows = {
            root: {key: Individual(root, key, row) for key, row in get_rows_by_key(case, root).items()}
            for root in case.list_root_classes()
            if case.classes[root].table
        }
        self.new = {name: Individual(class_name) for name, class_name in edits.new.items()}
        self._generic, self.forced = {}, {}
        for target, value in edits.do.items():
            self.forced[self.make_scope(World()).resolve_single_target(target.path), target.name] = value

    def make_scope(self, world, owner=None):
        return WorldScope(self, world, owner, self.case.parameters, self.new)

    def rows(self, class_name):
        """Return all rows of the class's hierarchy, by key."""
        return self._rows.get(self.ancestors[class_name][-1], {})

    def list_all_rows(self):
        return [row for rows in self._rows.values() for row in rows.values()]

    def get_generic_instance(self, owner, link, reference, class_name=None, position=0):
        individual = Individual(class_name or reference.to, owner=owner, link=link, fills=reference)
        return self._generic.setdefault((owner, link, id(reference), individual.kind, position), individual)

    def is_instance(self, individual, class_name, world):
        if class_name in self.ancestors[individual.kind]:
            return True
        definition = self.case.classes[class_name]
        if not definition.where or not self.is_instance(individual, definition.extends, world):
            return False
        return bool(self.make_scope(world, individual).value(definition.where))

    def get_definition(self, individual, section, name, world):
        """Return the most specific definition of `name` in `section` ("attributes" or "references"), or None."""
        for class_name in reversed(self.hierarchies[individual.kind]):
            definitions = getattr(self.case.classes[class_name], section)
            if name in definitions and self.is_instance(individual, class_name, world):
                return definitions[name]
        return None

    def follow_link(self, individual, link, world):
        reference = self.get_definition(individual, "references", link, world)
        if (individual, link) in self.forced:
            return [self.rows(reference.to)[(self.forced[individual, link],)]]
        if reference is None:
            return self.find_referrers(individual, link, world)
        if key := self.get_stored_key(individual, reference):
            return [self.rows(reference.to)[key]]
        scope, stored_fillers = (
            self.make_scope(world, individual),
            self.find_referrers(individual, link, world, only_stored=True),
        )
        if reference.count:
            positions = range(len(stored_fillers), scope.value(reference.count))
            return stored_fillers + [
                self.get_generic_instance(individual, link, reference, position=position) for position in positions
            ]
        if stored_fillers:
            return stored_fillers
        if chain := individual.get_binding(link):
            return self.make_scope(world, individual.owner).resolve_targets(chain.path)
        return (reference.fill or (NoneFill() if reference.optional else GenericFill())).resolve_targets(
            scope, link, reference
        )

    @staticmethod
    def get_stored_key(individual, reference):
        key = tuple(individual.cells.get(column) for column in reference.via)
        return None if None in key else key

    def find_referrers(self, individual, inverse, world, only_stored=False):
        """Return the instances that refer to `individual` by the reference whose inverse is `inverse`."""
        if individual.key is None:
            return [individual.owner] if individual.fills and individual.fills.inverse == inverse else []
        return [
            referrer
            for source, definition in self.case.classes.items()
            for link, reference in definition.references.items()
            if reference.inverse == inverse and reference.to in self.hierarchies[individual.kind]
            for referrer in [
                *self.rows(source).values(),
                *(new for new in self.new.values() if (new, link) in self.forced),
            ]
            if not only_stored or self.get_stored_key(referrer, reference) or (referrer, link) in self.forced
            if self.is_instance(referrer, source, world) and individual in self.follow_link(referrer, link, world)
        ]

    def read_value(self, individual, name, world):
        if name is None:
            return individual.key[0] if individual.key else UNNAMED
        if name in self.attribute_names[individual.kind]:
            return world[individual, name]
        return self.forced.get((individual, name), individual.cells.get(name))


@dataclass
class WorldScope:
    """The context in which an expression is evaluated in one world. Inside an aggregate, `term` is the current instance
    of `over`.
    """

    instances: Population
    world: World
    owner: Individual | None
    parameters: dict
    named: dict
    over: object = None
    term: Individual | None = None

    def value(self, expression):
        return expression.ground(self)(self.world)

    def _resolve_starts(self, path):
        if not path.start:
            return [self.owner]
        if path.start in self.named:
            return [self.named[path.start]]
        rows = self.instances.rows(path.start)
        if path.key:
            return [rows[path.key]]
        return [row for row in rows.values() if self.instances.is_instance(row, path.start, self.world)]

    def _follow_links(self, starts, links):
        for link in links:
            starts = [target for start in starts for target in self.instances.follow_link(start, link, self.world)]
        return starts

    def resolve_targets(self, path):
        return self._follow_links(self._resolve_starts(path), path.links)

    def resolve_single_target(self, path):
        if self.over and path.extends(self.over):
            targets = self._follow_links([self.term], path.links[len(self.over.links) :])
        else:
            targets = self.resolve_targets(path)
        (target,) = targets or [None]
        return target

    def make_term_scopes(self, path):
        return [
            WorldScope(self.instances, self.world, self.owner, self.parameters, self.named, path, term)
            for term in self.resolve_targets(path)
        ]

    def with_state(self, state):
        return replace(self, parameters=self.parameters | {"state": state})

    def with_candidate(self, candidate):
        return replace(self, named=self.named | {"candidate": candidate})

    def make_reader(self, path, name):
        return lambda world: (
            (target := self.resolve_single_target(path)) and self.instances.read_value(target, name, world)
        )
