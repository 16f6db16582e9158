"""Plain-value descriptions of a model, its data and a query's modifiers. Nothing is cached, so a case may be mutated
between queries.
"""

from copy import deepcopy
from dataclasses import dataclass, field

from oracle.values import BOOLEAN, format_label, format_token


@dataclass
class Table:
    """A table. `columns` maps each column to its SQL type. A cell that a row omits is NULL."""

    columns: dict
    rows: list


@dataclass
class Reference:
    """A reference slot of a class.

    A reference that is not `declared` is omitted from the model file, so it must be a `foreign_key` with the default
    names. `fill` is a class of `oracle.open_world.fills`. `count` and the values of `bind` are expressions on the
    owner.
    """

    to: str
    via: tuple = ()
    inverse: str | None = None
    optional: bool = False
    declared: bool = True
    foreign_key: bool = False
    fill: object = None
    count: object = None
    bind: dict = field(default_factory=dict)
    unused_inverse: str | None = None


@dataclass
class Attribute:
    """An attribute, defined by a `value` or by `cases`: (condition, distribution) pairs, with None for `else`. An input
    has neither.
    """

    states: tuple | None = BOOLEAN
    cases: tuple = ()
    value: object = None
    observed: object = None
    ignores_column: bool = False


@dataclass
class Class:
    """A model class. Without a `key`, rows are numbered from 1. A subclass follows its parent and has a `table` or a
    `where`.
    """

    table: str | None = None
    key: tuple = ("id",)
    references: dict = field(default_factory=dict)
    attributes: dict = field(default_factory=dict)
    extends: str | None = None
    where: object = None


@dataclass
class Case:
    """A model with its data. `storage` is "rows" (inline in the model file), "csv" or "duckdb"."""

    classes: dict = field(default_factory=dict)
    tables: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)
    storage: str = "rows"

    def copy(self):
        return deepcopy(self)

    def get_ancestors(self, name):
        """Return the class `name` and its ancestors, ending with the root of its hierarchy."""
        parent = self.classes[name].extends
        return [name, *self.get_ancestors(parent)] if parent else [name]

    def root(self, name):
        """Return the root class of the hierarchy that contains the class `name`."""
        return self.get_ancestors(name)[-1]

    def list_root_classes(self):
        return [name for name, definition in self.classes.items() if not definition.extends]

    def list_hierarchy(self, root):
        return [name for name in self.classes if self.root(name) == root]

    def get_table(self, name):
        return self.tables[self.classes[name].table]

    def resolve_target_class(self, start, links):
        """Return the declared class at the end of the slot chain `links` from the class `start`."""
        for link in links:
            reference_maps = [
                self.classes[class_name].references
                for class_name in self.get_ancestors(start) + self.list_hierarchy(self.root(start))
            ]
            sources = [
                source
                for source, definition in self.classes.items()
                for reference in definition.references.values()
                if reference.inverse == link and self.root(reference.to) == self.root(start)
            ]
            start = ([references[link].to for references in reference_maps if link in references] + sources)[0]
        return start

    def is_shadowed_by_column(self, class_name, name):
        """Return whether `class_name` has a column `name`, which its CPDs read instead of a sibling class's
        attribute.
        """
        definers = [
            member for member in self.list_hierarchy(self.root(class_name)) if name in self.classes[member].attributes
        ]
        if not definers or any(
            definer in self.get_ancestors(class_name) or class_name in self.get_ancestors(definer)
            for definer in definers
        ):
            return False
        return any(
            self.classes[ancestor].table and name in self.get_table(ancestor).columns
            for ancestor in self.get_ancestors(class_name)
        )


@dataclass
class Edits:
    """The evidence, interventions and new instances of a query.

    `do` maps an `AttributeRead` of one instance to a state, and `likelihood` maps one to weights by state. `new` maps
    an instance name to its class. On a new instance, `do` may also set a plain column, or set a reference to a key.
    """

    given: list = field(default_factory=list)
    do: dict = field(default_factory=dict)
    likelihood: dict = field(default_factory=dict)
    forget: list = field(default_factory=list)
    new: dict = field(default_factory=dict)

    def to_keywords(self):
        """Return the non-empty modifiers as keyword arguments of `query` and `infer`."""
        texts = {
            "new": [f"{name}={class_name}" for name, class_name in self.new.items()],
            "given": [str(condition) for condition in self.given],
            "do": [f"{target} = {format_token(state)}" for target, state in self.do.items()],
            "likelihood": [
                f"{target} = "
                + ", ".join(f"{format_token(state)}: {format_label(weight)}" for state, weight in weights.items())
                for target, weights in self.likelihood.items()
            ],
            "forget": [str(target) for target in self.forget],
        }
        return {keyword: values for keyword, values in texts.items() if values}
