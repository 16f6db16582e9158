"""Edits spans of a model file's text, preserving the formatting and comments around them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, ScalarNode

from prmdb.model.spec import ModelSpec
from prmdb.model.yaml_loader import compose_yaml
from prmdb.model.yaml_nodes import YamlEntry
from prmdb.model.yaml_writer import format_scalar


class TextEdit(NamedTuple):
    """Replaces the characters from `start` to `end`, exclusive, with `text`."""

    start: int
    end: int
    text: str


class ModelTextEditor:
    """Builds and applies `TextEdit`s against the YAML nodes of a model's text."""

    def __init__(self, model: ModelSpec) -> None:
        self.model, self.text = model, model.text
        self.root = YamlEntry(compose_yaml(model.text, model.path.name, prefer_libyaml=True), model.path.name)
        self._database_entry = get_members_by_name(self.root).get("database")

    @property
    def database_text(self) -> str | None:
        """The value of the `database` key as written, or None."""
        return self._database_entry.node.value if self._database_entry else None

    def apply_edits(self, edits: Iterable[TextEdit], database_text: str | None) -> str:
        """Return the text with the non-overlapping `edits` applied, and `database` set to `database_text`
        unless None.
        """
        edits = list(edits)
        if database_text is not None and database_text != self.database_text:
            if self._database_entry:
                edits.append(self.make_replacement(self._database_entry.node, format_scalar(database_text)))
            else:
                edits.append(self.make_insertion(self.root, f"database: {format_scalar(database_text)}"))
        newline, text = "\r\n" if "\r\n" in self.text else "\n", self.text
        for start, end, replacement in sorted(edits, reverse=True):
            text = text[:start] + replacement.replace("\n", newline) + text[end:]
        return text

    def get_end_offset(self, node: Node) -> int:
        """Return the offset at which `node` ends. A block ends at its last value, before any trailing comments."""
        if not isinstance(node, CollectionNode) or node.flow_style:
            return len(self.text[: node.end_mark.index].rstrip())
        return self.get_end_offset(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])

    def make_replacement(self, node: Node, text: str) -> TextEdit:
        return TextEdit(node.start_mark.index, self.get_end_offset(node), text)

    def make_insertion(self, mapping: YamlEntry, text: str) -> TextEdit:
        """Return an edit that inserts `text` as the first member of `mapping`."""
        mark = mapping.node.value[0][0].start_mark
        return TextEdit(mark.index, mark.index, text + (", " if is_flow_mapping(mapping) else "\n" + " " * mark.column))


def get_members_by_name(entry: YamlEntry) -> dict[str, YamlEntry]:
    """Return the members of the mapping `entry` by lower-case name."""
    return {member.name.lower(): member for member in entry.get_members()}


def is_flow_mapping(entry: YamlEntry) -> bool:
    return isinstance(entry.node, MappingNode) and bool(entry.node.flow_style)


def walk_nodes(node: Node) -> Iterator[Node]:
    """Yield `node` and all its descendants, including mapping keys, in document order."""
    yield node
    if not isinstance(node, ScalarNode):
        for child in (
            (element for pair in node.value for element in pair) if isinstance(node, MappingNode) else node.value
        ):
            yield from walk_nodes(child)
