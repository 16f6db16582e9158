"""The rows of a closed-world case as instances, with their class membership and reference targets."""

from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import NamedTuple


class Variable(NamedTuple):
    root: str
    key: tuple
    attribute: str


@dataclass
class Instance:
    """One row. `references` and `attributes` hold the definitions that apply to it after overriding.

    `definers` maps each attribute to the class that defines it.
    """

    root: str
    key: tuple
    cells: dict
    references: dict = field(default_factory=dict)
    attributes: dict = field(default_factory=dict)
    definers: dict = field(default_factory=dict)

    def get_variable(self, attribute):
        return Variable(self.root, self.key, attribute)


def get_rows_by_key(case, name):
    key = case.classes[name].key
    rows = enumerate(case.get_table(name).rows, 1)
    return {tuple(row[column] for column in key) or (position,): row for position, row in rows}


class InstanceIndex:
    """The instances of a case. `members` maps each class to its instances by key."""

    def __init__(self, case):
        self.case = case
        self.members = {}
        # The (class, column) pairs that CPDs have read instead of a sibling class's attribute.
        self.shadowing_columns = set()
        for name, definition in case.classes.items():
            self.members[name] = self._find_members(name, definition)
            # Parents come first, so the most specific definition is applied last.
            for instance in self.members[name].values():
                instance.references |= definition.references
                instance.attributes |= definition.attributes
                instance.definers |= dict.fromkeys(definition.attributes, name)

    def _find_members(self, name, definition):
        if not definition.extends:
            return {key: Instance(name, key, dict(row)) for key, row in get_rows_by_key(self.case, name).items()}
        parents = self.members[definition.extends]
        if definition.where:
            return {
                key: instance
                for key, instance in parents.items()
                if self.evaluate_plain_expression(definition.where, instance)
            }
        rows = get_rows_by_key(self.case, name)
        for key, row in rows.items():
            parents[key].cells |= row
        return {key: parents[key] for key in rows}

    def list_instances(self):
        return [instance for root in self.case.list_root_classes() for instance in self.members[root].values()]

    def lacks_attribute(self, instance, name):
        """Return whether the attribute `name` is defined only for other classes of the hierarchy, and so is NULL for
        `instance`.
        """
        hierarchy = self.case.list_hierarchy(instance.root)
        return name not in instance.attributes and any(
            name in self.case.classes[class_name].attributes for class_name in hierarchy
        )

    def make_scope(self, owner=None, definer=None):
        return Scope(self, owner, self.case.parameters, definer)

    def evaluate_plain_expression(self, expression, owner):
        return expression.ground(self.make_scope(owner))({})

    def follow_link(self, instance, link):
        if link in instance.references:
            reference = instance.references[link]
            key = tuple(instance.cells.get(column) for column in reference.via)
            return [] if reference.optional and None in key else [self.members[reference.to][key]]
        ((source, forward),) = [
            (source, forward)
            for source, definition in self.case.classes.items()
            for forward, reference in definition.references.items()
            if reference.inverse == link and self.case.root(reference.to) == instance.root
        ]
        return [
            referrer
            for referrer in self.members[source].values()
            for target in self.follow_link(referrer, forward)
            if target is instance
        ]

    def follow_links(self, starts, links):
        """Return the instances reached from `starts` along `links`, once per path."""
        for link in links:
            starts = [target for start in starts for target in self.follow_link(start, link)]
        return starts


@dataclass
class Scope:
    """The context in which an expression is grounded.

    Inside an aggregate, `term` is the current instance of the slot chain `over`. `reads` collects the parent variables.
    `definer` is the class that defines the CPD, or None in a query.
    """

    instances: InstanceIndex
    owner: Instance | None
    parameters: dict
    definer: str | None = None
    over: object = None
    term: Instance | None = None
    reads: dict = field(default_factory=dict)

    def resolve_targets(self, path):
        if not path.start:
            return self.instances.follow_links([self.owner], path.links)
        members = self.instances.members[path.start]
        return self.instances.follow_links(
            list(members.values()) if path.key is None else [members[path.key]], path.links
        )

    def resolve_single_target(self, path):
        if self.over and path.extends(self.over):
            targets = self.instances.follow_links([self.term], path.links[len(self.over.links) :])
        else:
            targets = self.resolve_targets(path)
        (target,) = targets or [None]
        return target

    def make_term_scopes(self, path):
        return [replace(self, over=path, term=term) for term in self.resolve_targets(path)]

    def with_state(self, state):
        return replace(self, parameters=self.parameters | {"state": state})

    def make_reader(self, path, name):
        instance, case = self.resolve_single_target(path), self.instances.case
        if instance is None:
            return lambda world: None
        if self.definer and case.is_shadowed_by_column(
            class_name := case.resolve_target_class(path.start or self.definer, path.links), name
        ):
            self.instances.shadowing_columns.add((class_name, name))
        elif self.instances.lacks_attribute(instance, name):
            return lambda world: None
        elif name in instance.attributes:
            self.reads[instance.get_variable(name)] = None
            return itemgetter(instance.get_variable(name))
        value = instance.cells.get(name) if name else instance.key
        return lambda world: value
