"""The built-in model templates, and text edits that adapt one to the user's columns and values."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from prmdb.errors import QuestionError, format_list
from prmdb.model.spec import State
from prmdb.model.yaml_writer import format_flow_list, format_sql_scalar
from prmdb.scaffold.roles import ColumnRole
from prmdb_sql.option_names import format_option

_COMMENT_COLUMN = 38
_OUTCOME_CLASSES = ("Game", "Rating", "Answer")


class Layout(NamedTuple):
    """One set of roles that a table may have. The fields are the keys that template_roles.yaml documents."""

    roles: list[ColumnRole]
    columns: Mapping[str, str] = {}
    covariate_sign: str | None = None
    variant: str | None = None


class ModelTemplate(NamedTuple):
    """A built-in model file with its specification, whose keys template_roles.yaml documents.

    Each editing method returns a new template. A `path` is a sequence of keys of nested block mappings, joined by dots.
    The edits keep comments, and rely on the templates' indentation by two spaces.
    """

    name: str
    text: str
    roles: Mapping[str, ColumnRole]
    layouts: list[Layout]
    columns: Sequence[str]
    outcome: str
    predictor: str
    starts: Mapping[str, str] = {}
    wide: Sequence[str] = ()
    variants: Mapping[str, Mapping[str, Any]] = {}

    @property
    def is_game(self) -> bool:
        return "date" in self.roles

    def get_class_names(self) -> list[str]:
        return re.findall(r"^  (\w+):", self.text[slice(*self._find_span("classes"))], re.MULTILINE)

    def get_outcome_class(self) -> str:
        """Return the name of the class that has a row for each input row."""
        return next(name for name in self.get_class_names() if name in _OUTCOME_CLASSES)

    def get_identifiers(self) -> set[str]:
        """Return the lowercase names in the model, which an added column or parameter must not have."""
        words = re.findall(r"\w+", re.sub("#.*", "", self.text))
        return {word.lower() for word in words if not word.isupper()}

    def apply_variant(self, name: str) -> ModelTemplate:
        fields, template = dict(self.variants[name]), self
        for path, text in fields.pop("entries", {}).items():
            template = template._replace_entry(path, text)
        for old_text, new_text in fields.pop("text", {}).items():
            template = template.replace_text(old_text, new_text)
        return template._replace(**fields)

    def replace_text(self, old_text: str, new_text: str) -> ModelTemplate:
        assert old_text in self.text, f"{self.name} has no {old_text!r}"
        return self._replace(text=self.text.replace(old_text, new_text))

    def replace_source_query(self, query: str) -> ModelTemplate:
        """Set the `sql` of the first class to `query`, in a block scalar unless it needs escapes."""
        is_printable = all(line.isprintable() and line.strip() for line in query.split("\n"))
        scalar = f"|\n{textwrap.indent(query, '  ')}" if is_printable else format_sql_scalar(query)
        return self._replace_entry(f"classes.{self.get_class_names()[0]}.sql", f"sql: {scalar}")

    def replace_parameter_value(self, parameter: str, value: float) -> ModelTemplate:
        start, end = self._find_span(f"parameters.{parameter}")
        comment = self.text[start:end].partition("# ")[2].rstrip()
        return self._replace_entry(f"parameters.{parameter}", format_parameter(parameter, value, comment))

    def replace_ordinal_scale(self, attribute: str, counts: Mapping[State, int]) -> ModelTemplate:
        """Give `attribute` the states of `counts`, with cut points at the empirical cumulative log odds."""
        path = f"classes.{self.get_outcome_class()}.attributes.{attribute}"
        *cumulative_counts, total = accumulate(max(count, 1) for count in counts.values())
        values = {f"cut{index}": math.log(count / (total - count)) for index, count in enumerate(cumulative_counts, 1)}
        template = self._replace(text=re.sub(r"^  cut(?!1:)\d+:.*\n", "", self.text, flags=re.MULTILINE))
        other_cuts = "\n".join(format_parameter(name, value) for name, value in list(values.items())[1:])
        return (
            template.replace_parameter_value("cut1", values["cut1"])
            ._insert_after("parameters.cut1", _indent(other_cuts, 1))
            ._replace_entry(f"{path}.states", f"states: {format_flow_list(counts)}")
            ._replace_entry(f"{path}.p.cuts", f"cuts: {format_flow_list(values)}")
        )

    def append_member(self, path: str, text: str) -> ModelTemplate:
        """Append the YAML `text` to the block mapping at `path`."""
        return self._insert_after(path, _indent(text, path.count(".") + 1))

    def _insert_after(self, path: str, lines: str) -> ModelTemplate:
        _, end = self._find_span(path)
        return self._replace(text=self.text[:end] + lines + self.text[end:])

    def _replace_entry(self, path: str, text: str) -> ModelTemplate:
        """Replace the key and value at `path` with the YAML `text`, which may be empty."""
        start, end = self._find_span(path)
        return self._replace(text=self.text[:start] + _indent(text, path.count(".")) + self.text[end:])

    def _find_span(self, path: str) -> tuple[int, int]:
        """Return the start and end offsets of the line with the last key of `path` and the deeper lines after it."""
        span = 0, len(self.text)
        for depth, key in enumerate(path.split(".")):
            indentation = "  " * depth
            match = re.compile(rf"^{indentation}{key}:.*\n(\n*{indentation} .*\n)*", re.MULTILINE).search(
                self.text, *span
            )
            assert match, f"{self.name} has no {path}"
            span = match.span()
        return span


def format_parameter(name: str, value: float, comment: str = "") -> str:
    """Return the entry of a parameter, unindented, with `comment` in the column of the template's comments."""
    entry = f"{name}: {value:.4g}"
    return f"{entry:<{_COMMENT_COLUMN - 3}} # {comment}" if comment else entry


def _indent(text: str, depth: int) -> str:
    return textwrap.indent(text.rstrip("\n") + "\n", "  " * depth) if text else ""


@cache
def _load_specs() -> dict[str, Any]:
    return YAML(typ="safe").load((files("prmdb_datasets") / "template_roles.yaml").read_text(encoding="utf-8"))


def load_template(name: str) -> ModelTemplate:
    specs = _load_specs()
    if name not in specs:
        raise QuestionError(
            format_option("template"), f"there is no template {name}", f"use one of {format_list(specs)}"
        )
    spec = dict(specs[name])
    roles = {role_name: ColumnRole(role_name, **fields) for role_name, fields in spec.pop("roles").items()}
    layouts = [
        Layout(**fields | {"roles": [roles[role_name] for role_name in fields["roles"]]})
        for fields in spec.pop("layouts", [{"roles": roles}])
    ]
    text = (files("prmdb_datasets") / "templates" / f"{name}.yaml").read_text(encoding="utf-8")
    return ModelTemplate(name, text, roles, layouts, **spec)
