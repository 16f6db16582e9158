"""The terms that an expression can read in an open-world model. A link is listed once its dependencies are defined."""

from collections import defaultdict
from typing import NamedTuple

from oracle.catalog import Term, TermCatalog, TypedPath
from oracle.expressions import AttributeRead, Path
from oracle.values import BOOLEAN

COLUMNS = {"floors": ("INTEGER", (0, 1, 2, 3)), "urgent": ("BOOLEAN", BOOLEAN)}


class Link(NamedTuple):
    target_class: str
    is_many: bool = False
    optional: bool = False


class OpenWorldCatalog(TermCatalog):
    """A catalog in which `rows_only` holds the classes without generic instances, and `uncertain` the links that may
    vary by world.
    """

    def __init__(self, case, features):
        super().__init__(case, features)
        self.links = defaultdict(dict)
        self.rows_only, self.uncertain = set(), set()

    def _list_steps(self, route, is_many):
        return [
            TypedPath(
                route.path.append_links(name),
                link.target_class,
                not is_many and (route.optional or link.optional),
                multivalued_steps,
            )
            for name, link in self.links[self.case.root(route.target_class)].items()
            for multivalued_steps in [route.multivalued_steps + is_many]
            if link.is_many == is_many
        ]

    def list_single_valued_paths(self, route, max_length):
        steps = self._list_steps(route, False) if max_length > 0 else []
        return [
            route,
            *(extension for step in steps for extension in self.list_single_valued_paths(step, max_length - 1)),
        ]

    def multivalued_paths(self, route):
        paths = [
            multivalued_path
            for prefix in self.list_single_valued_paths(route, 1)
            for multivalued_path in self._list_steps(prefix, True)
        ]
        return paths + [
            extension
            for multivalued_path in paths
            if len(multivalued_path.path.links) == 1
            for extension in self._list_steps(multivalued_path, True)
        ]

    def has_key(self, route):
        return route.target_class in self.rows_only

    def table(self, class_name):
        return self.case.tables.get(self.case.classes[self.case.root(class_name)].table)

    def list_class_paths(self):
        return [
            TypedPath(Path(start=class_name), class_name, multivalued_steps=1)
            for class_name, definition in self.case.classes.items()
            if definition.table or (definition.where and self.table(class_name))
        ]

    def get_column_terms(self, route):
        table = self.table(route.target_class)
        return [
            Term(AttributeRead(column, route.path), values, nullable=True)
            for column, (_, values) in COLUMNS.items()
            if table and column in table.columns
        ]
