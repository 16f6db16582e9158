"""Typed access to YAML nodes, with errors that give the file, line and model member."""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import NamedTuple

from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, ScalarNode, SequenceNode

from prmdb.errors import ErrorCollector, ModelError, suggest_name
from prmdb.model import limits
from prmdb.model.expressions import parse_expression
from prmdb.model.spec import CellValue, ParsedExpression
from prmdb.model.tokens import format_excerpt, is_valid_sql_text

_TEXT_TAG, _NULL_TAG, _MERGE_TAG = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
_MERGE_FIX = "write `<<: *name` to merge the mapping with the anchor `&name`"
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
# A leading zero is not allowed: 007 is a string.
_NUMBER_PATTERN = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?([0-9]+))?")


class YamlFields(dict[str, "YamlEntry"]):
    """The recognized keys of a mapping. If `has_unknown_key`, a missing key may only be misspelled."""

    has_unknown_key = False


class YamlEntry(NamedTuple):
    """A YAML node with its context.

    `owner` names the class or member that contains the node. `key` is the node's key, if it is a value of a mapping.
    """

    node: Node
    file_name: str
    owner: str = ""
    key: YamlEntry | None = None

    def get_line_location(self, line_offset: int) -> str:
        """Return the location of line `line_offset` of a scalar. Only a `|` block preserves line breaks."""
        style = self.style
        return self.format_location(
            self.node.start_mark.line + (1 + line_offset if style == "|" else 1 if style == ">" else 0)
        )

    def format_location(self, line: int) -> str:
        """Return the location of the zero-based `line` within this entry's owner."""
        return f"{self.file_name}:{line + 1}, {self.owner}" if self.owner else f"{self.file_name}:{line + 1}"

    @property
    def location(self) -> str:
        # An omitted value has no line number, so its key's is used.
        return self.key_location if self.is_null else self.format_location(self.node.start_mark.line)

    @property
    def key_location(self) -> str:
        """The location of the key, which precedes the first line of a block value."""
        return self.format_location((self.key or self).node.start_mark.line)

    @property
    def name(self) -> str:
        """The text of the key, or "" if there is none."""
        return self.key.node.value if self.key else ""

    @property
    def style(self) -> str | None:
        """The quote character or block indicator of a scalar."""
        return self.node.style if isinstance(self.node, ScalarNode) else None

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.node, ScalarNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, MappingNode)

    @property
    def is_null(self) -> bool:
        return isinstance(self.node, ScalarNode) and self.node.ctag.trval == _NULL_TAG

    @property
    def may_have_tags(self) -> bool:
        """Whether the node's file may have tags or aliases. libyaml reads none that does, and keeps no buffer."""
        return bool(self.node.start_mark.buffer)

    @property
    def _is_tagged(self) -> bool:
        # A lone `!` leaves no trace in the node, and `! smart` would quietly become `smart`.
        mark = self.node.start_mark
        return self.may_have_tags and mark.buffer[mark.pointer] == "!" and mark.pointer < self.node.end_mark.pointer

    def make_error(self, problem: str, fix: str) -> ModelError:
        return ModelError(self.location, problem, fix)

    def make_key_error(self, problem: str, fix: str) -> ModelError:
        return ModelError(self.key_location, problem, fix)

    def make_type_error(self, expected: str, fix: str) -> ModelError:
        """Return an error which says that the node is not of the form `expected`."""
        if self.is_scalar:
            actual = "nothing" if self.is_null else format_excerpt(self.node.value)
        else:
            actual = "a list" if self.is_list else "a mapping"
        key_clause = f" for {format_excerpt(self.name)}" if self.key else ""
        return self.make_error(f"expected {expected}{key_clause}, found {actual}", fix)

    def get_raw_text(self, expected: str = "one value", fix: str = "write a text, a number, true or false") -> str:
        """Return the text of a scalar, regardless of its YAML type."""
        if not self.is_scalar:
            raise self.make_type_error(expected, fix)
        if self._is_tagged and not (self.node.ctag.handle and self.node.tag == _TEXT_TAG):
            raise self.make_error("YAML reads the `!` here as a tag", "write NOT for `!`, or quote the text")
        if not is_valid_sql_text(self.node.value):
            raise self.make_error(
                f"{format_excerpt(self.node.value)} contains a NUL or lone surrogate character", "remove it"
            )
        return self.node.value

    def parse_text(self, expected: str = "a name", fix: str = "write one name") -> str:
        """Return the text of a scalar that must be neither blank nor null."""
        if not (text := self.get_raw_text(expected, fix)).strip() or self.is_null:
            raise self.make_type_error(expected, fix)
        return text

    def parse_column_names(self) -> tuple[str, ...]:
        """Parse one column name, or a list of distinct column names."""
        expected, fix = "a column or a list of columns", "write it as in `id` or `[season, round]`"
        column_names = tuple(
            item.parse_text(expected, fix) for item in (self.get_items(expected, fix) if self.is_list else [self])
        )
        if len({text.lower() for text in column_names}) < len(column_names):
            raise self.make_error(f"`{self.name}` names a column twice", "name each column once")
        return column_names

    def parse_scalar(self) -> CellValue:
        """Parse a scalar as None, a boolean, a number or a string. A quoted scalar is always a string."""
        text = self.get_raw_text()
        if self.is_null:
            return None
        if self.style or self._is_tagged:
            return text
        if text.lower().lstrip("+-") in (".nan", ".inf"):
            raise self.make_error(f"{text} is not a finite number", "write a number, or null for a missing value")
        if text in _BOOLEANS:
            return _BOOLEANS[text]
        return text if (number := self.parse_number()) is None else number

    def parse_number(self) -> int | Decimal | None:
        """Parse a scalar, quoted or not, as a number. Return None if it is not numeric."""
        text = self.get_raw_text()
        if not (match := _NUMBER_PATTERN.fullmatch(text)):
            return None
        if len(text) > limits.MAX_NUMBER_DIGITS or int(match[1] or 0) > limits.MAX_NUMBER_DIGITS:
            raise self.make_error(
                f"the number {format_excerpt(text)} has more than {limits.MAX_NUMBER_DIGITS} digits",
                "quote it, if it is a text",
            )
        return int(text) if text.lstrip("+-").isdigit() else Decimal(text)

    def parse_bool(self) -> bool:
        if not self.is_scalar or not isinstance(value := self.parse_scalar(), bool):
            raise self.make_type_error("true or false", f"write `{self.name}: true`, or leave it out")
        return value

    def parse_expression(self) -> ParsedExpression:
        text = self.parse_text(
            "an expression", "write a number or a formula, in double quotes if it starts with a bracket"
        )
        return parse_expression(text, self.location)

    def get_items(self, expected: str, fix: str) -> list[YamlEntry]:
        """Return the items of a list that must not be empty."""
        if not self.is_list:
            raise self.make_type_error(expected, fix)
        if not self.node.value:
            raise self.make_error(f"the list `{self.name}` is empty", fix)
        self._check_split_expression(self.node.value)
        return [YamlEntry(node, self.file_name, self.owner) for node in self.node.value]

    def get_members(
        self, expected: str = "a mapping", fix: str = "write each entry as `key: value`"
    ) -> list[YamlEntry]:
        """Return the values of a mapping, each with its key; those merged by `<<` come first. Null is an empty
        mapping.
        """
        if self.is_null:
            return []
        if not self.is_mapping:
            raise self.make_type_error(expected, fix)
        self._check_split_expression([node for pair in self.node.value for node in pair])
        explicit: list[YamlEntry] = []
        merged: dict[str, YamlEntry] = {}
        for key_node, node in self.node.value:
            key = YamlEntry(key_node, self.file_name, self.owner)
            key.get_raw_text("a key", "put it in double quotes")
            member = YamlEntry(node, self.file_name, self.owner, key)
            if key_node.ctag.trval != _MERGE_TAG:
                explicit.append(member)
                continue
            for merge_source in member.get_items("mappings", _MERGE_FIX) if member.is_list else [member]:
                for inherited in merge_source.get_members("a mapping", _MERGE_FIX):
                    merged.setdefault(inherited.name, inherited)
        overridden = {member.name for member in explicit} if merged else ()
        return [member for name, member in merged.items() if name not in overridden] + explicit

    def get_named_members(self, member_type: str, errors: ErrorCollector) -> dict[str, YamlEntry]:
        """Return the members of a mapping by lower-case name. Blank and duplicate names are recorded in `errors`."""
        members: dict[str, YamlEntry] = {}
        for member in self.get_members(
            f"a mapping of each {member_type}'s name", f"write each {member_type} as `name: …`"
        ):
            if not member.name.strip():
                errors.add_error(member.make_key_error(f"a {member_type} has no name", "write a non-empty name"))
            elif (first := members.setdefault(member.name.lower(), member)) is not member:
                errors.add_error(_make_duplicate_error(member_type, member, first))
        return members

    def get_fields(self, valid_keys: Collection[str], example: str, errors: ErrorCollector) -> YamlFields:
        """Return the members of a mapping that are in `valid_keys`. Unknown and duplicate keys are recorded in
        `errors`.
        """
        fields = YamlFields()
        for member in self.get_members("a mapping", f"write it as in {example}"):
            if (name := member.name) not in valid_keys:
                fields.has_unknown_key = True
                errors.add_error(
                    member.make_key_error(f"unknown key {format_excerpt(name)}", suggest_name(name, valid_keys))
                )
            elif (first := fields.setdefault(name, member)) is not member:
                errors.add_error(_make_duplicate_error("key", member, first))
        return fields

    def _check_split_expression(self, nodes: list[Node]) -> None:
        """Raise if YAML split an unquoted expression in a flow collection at a comma inside parentheses."""
        if not (isinstance(self.node, CollectionNode) and self.node.flow_style):
            return
        unclosed = None
        for node in nodes:
            if isinstance(node, ScalarNode) and not node.style and (unclosed or "(" in node.value):
                unclosed_count = node.value.count("(") - node.value.count(")")
                if unclosed and unclosed_count < 0:
                    raise unclosed.make_error(
                        f"YAML splits the expression at the comma after {format_excerpt(unclosed.node.value)}, "
                        "which leaves unbalanced parentheses",
                        'quote the expression, as in {p: "least(a, b)"}',
                    )
                if not unclosed and unclosed_count > 0:
                    unclosed = YamlEntry(node, self.file_name, self.owner)


def _make_duplicate_error(member_type: str, duplicate: YamlEntry, first: YamlEntry) -> ModelError:
    line = (first.key or first).node.start_mark.line + 1
    spelling = "" if duplicate.name == first.name else f" as {format_excerpt(first.name)}, and names ignore case"
    return duplicate.make_key_error(
        f"the {member_type} {format_excerpt(duplicate.name)} is given twice: line {line} has it{spelling}",
        "remove or rename one",
    )
