"""Text edits that replace or remove members of one class in a model file, preserving the rest of the file."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ruamel.yaml.nodes import Node

from prmdb.errors import RefusedError
from prmdb.iconize.declarations import AttributeDeclaration
from prmdb.model.spec import ModelSpec
from prmdb.model.text_edits import ModelTextEditor, TextEdit, get_members_by_name, is_flow_mapping, walk_nodes
from prmdb.model.yaml_nodes import YamlEntry
from prmdb.model.yaml_writer import format_block_cases, format_flow_case, format_flow_mapping, format_scalar

_MEMBER_SECTIONS = ("references", "attributes")


class ClassRewriter(ModelTextEditor):
    """Rewrites the members `changed_names` of one class.

    The constructor raises RefusedError if a YAML alias or merge key shares one of them with another part of the file.
    """

    def __init__(self, model: ModelSpec, class_name: str, changed_names: Sequence[str]) -> None:
        super().__init__(model)
        self._class_entry = get_members_by_name(get_members_by_name(self.root)["classes"])[class_name.lower()]
        sections = [entry for name, entry in get_members_by_name(self._class_entry).items() if name in _MEMBER_SECTIONS]
        self._sections = [
            entry for entry in sections if not get_members_by_name(entry).keys().isdisjoint(changed_names)
        ]
        use_counts = Counter(map(id, walk_nodes(self.root.node)))
        for section in self._sections:
            members = [entry for name, entry in get_members_by_name(section).items() if name in changed_names]
            is_merged = any(
                key.value == "<<" for mapping in (self._class_entry, section) for key, _ in mapping.node.value
            )
            for member in members:
                key = _get_key_node(member)
                inline_nodes = (
                    node for node in walk_nodes(member.node) if node.start_mark.index > key.start_mark.index
                )
                if is_merged or any(use_counts[id(node)] > 1 for node in (key, *inline_nodes)):
                    problem = f"{member.name} would change, and a YAML alias ties it to another part of the file"
                    raise RefusedError(member.key_location, problem, "replace the alias with a copy of its value")

    def rewrite_members(
        self, members: Mapping[str, Sequence[AttributeDeclaration]], database_location: str | None
    ) -> str:
        """Return the model text with each of `members` replaced by its declarations, or removed if it has none."""
        return self.apply_edits(self._iter_edits(members), database_location)

    def _iter_edits(self, members: Mapping[str, Sequence[AttributeDeclaration]]) -> Iterator[TextEdit]:
        for section in self._sections:
            entries = get_members_by_name(section)
            if all(name in members and not members[name] for name in entries):
                yield self._build_replacement(self._class_entry, section, ())
            else:
                yield from (
                    self._build_replacement(section, entries[name], members[name])
                    for name in entries
                    if name in members
                )

    def _build_replacement(
        self, mapping: YamlEntry, member: YamlEntry, declarations: Sequence[AttributeDeclaration]
    ) -> TextEdit:
        mark = _get_key_node(member).start_mark
        indent = "\n" + " " * mark.column
        if is_flow_mapping(mapping):
            later_key_offsets = [
                key.start_mark.index for key, _ in mapping.node.value if key.start_mark.index > mark.index
            ]
            text = f",{indent}".join(_format_flow_style(declaration, indent) for declaration in declarations)
            separator = f",{indent}" if later_key_offsets and declarations else ""
            return TextEdit(mark.index, min([*later_key_offsets, mapping.node.end_mark.index - 1]), text + separator)
        end = self._find_last_line_end(member, mark.index, mark.column)
        if declarations:
            return TextEdit(
                mark.index,
                end,
                indent.join(line for declaration in declarations for line in _format_block_style(declaration)),
            )
        return TextEdit(len(self.text[: mark.index].rstrip(" ").removesuffix("\n").removesuffix("\r")), end, "")

    def _find_last_line_end(self, member: YamlEntry, start: int, column: int) -> int:
        """Return the offset at which the last line of `member` ends. An alias has no source position, so indentation
        decides.
        """
        end = max(start, *(self.get_end_offset(node) for node in walk_nodes(member.node)))
        match = re.compile(rf"[^\r\n]*(?:(?:\r?\n *)*\r?\n {{{column + 1},}}[^\s#][^\r\n]*)*").match(self.text, end)
        return match.end() if match else end


def _get_key_node(member: YamlEntry) -> Node:
    assert member.key
    return member.key.node


def _format_flow_style(declaration: AttributeDeclaration, indent: str) -> str:
    fields, cases = dict(declaration.fields), declaration.cases
    if _is_constant(declaration):
        fields["p"] = cases[0][1]
    elif cases:
        items = (f"{indent}  {format_flow_case(*case)}" for case in cases)
        fields["p"] = f"[{','.join(items)}]"
    return f"{format_scalar(declaration.name)}: {format_flow_mapping(fields.items())}"


def _format_block_style(declaration: AttributeDeclaration) -> Iterator[str]:
    if not declaration.cases or _is_constant(declaration):
        yield _format_flow_style(declaration, "")
        return
    yield f"{format_scalar(declaration.name)}:"
    yield from (f"  {key}: {value}" for key, value in declaration.fields.items())
    yield "  p:"
    yield from (f"    {line}" for line in format_block_cases(declaration.cases))


def _is_constant(declaration: AttributeDeclaration) -> bool:
    return [key for key, _ in declaration.cases] == ["else"]
