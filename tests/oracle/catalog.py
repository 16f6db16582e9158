"""The slot chains that start at a given instance, and the attributes and columns that expressions can read through
them.
"""

from collections import defaultdict
from typing import NamedTuple

from oracle.expressions import AttributeRead, Path
from oracle.random_schema import PLAIN_COLUMNS
from oracle.values import to_cell


class Term(NamedTuple):
    """An expression with the type information needed to use it in a larger one.

    `samples` are values to compare it with; if `closed`, they are its declared states. A `rounded` term, such as a
    mean, may be compared or ranked but not used in arithmetic, where floating-point error would decide ties.
    """

    expression: object
    samples: tuple
    nullable: bool = False
    closed: bool = False
    rounded: bool = False

    @property
    def kind(self):
        sample = to_cell(self.samples[0])
        return "boolean" if isinstance(sample, bool) else "text" if isinstance(sample, str) else "number"


class TypedPath(NamedTuple):
    """A slot chain with its target class and its number of multi-valued steps."""

    path: Path
    target_class: str
    optional: bool = False
    multivalued_steps: int = 0


class TermCatalog:
    """The attributes that have been defined so far, keyed by the root of their class hierarchy."""

    def __init__(self, case, features):
        self.case, self.features = case, features
        self.attributes = defaultdict(dict)
        self.aggregated = set()

    def list_single_valued_paths(self, route, max_length):
        """Return `route` and its single-valued extensions by up to `max_length` links."""
        references = self.case.classes[self.case.root(route.target_class)].references.items() if max_length > 0 else ()
        steps = [
            TypedPath(
                route.path.append_links(name),
                reference.to,
                route.optional or reference.optional,
                route.multivalued_steps,
            )
            for name, reference in references
        ]
        return [
            route,
            *(extension for step in steps for extension in self.list_single_valued_paths(step, max_length - 1)),
        ]

    def multivalued_paths(self, route):
        """Return the extensions of `route` that end in an inverse slot."""
        paths = []
        for prefix in self.list_single_valued_paths(route, self.features.longest_chain - len(route.path.links) - 1):
            for source in self.case.list_root_classes():
                for reference in self.case.classes[source].references.values():
                    if reference.inverse and reference.to == self.case.root(prefix.target_class):
                        paths.append(
                            TypedPath(
                                prefix.path.append_links(reference.inverse), source, False, prefix.multivalued_steps + 1
                            )
                        )
        if self.features.tree_shaped or route.multivalued_steps:
            return paths
        short = [
            multivalued_path
            for multivalued_path in paths
            if len(multivalued_path.path.links) < self.features.longest_chain
        ]
        return paths + [
            extension for multivalued_path in short for extension in self.multivalued_paths(multivalued_path)
        ]

    def has_key(self, route):
        """Return whether the target class of `route` has a single-column key."""
        return len(self.case.classes[route.target_class].key) == 1

    def list_class_paths(self):
        return [TypedPath(Path(start=name), name, multivalued_steps=1) for name in self.case.classes]

    def get_attribute_terms(self, route):
        return [
            term._replace(expression=AttributeRead(name, route.path), nullable=term.nullable or route.optional)
            for name, term in self.attributes[self.case.root(route.target_class)].items()
        ]

    def get_column_terms(self, route):
        names = self.case.get_ancestors(route.target_class) if self.features.plain_columns else []
        return [
            Term(
                AttributeRead(column, route.path),
                column_spec.values,
                column_spec.nullable or route.optional,
                rounded=column == "share",
            )
            for name in names
            if self.case.classes[name].table
            for column, column_spec in PLAIN_COLUMNS.items()
            if column in self.case.get_table(name).columns
        ]
