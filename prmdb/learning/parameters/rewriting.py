"""Writing fitted values into a model file's text, while preserving all other formatting and comments."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml.nodes import Node, ScalarNode

from prmdb.arrays import FloatArray
from prmdb.errors import ErrorCollector
from prmdb.learning.parameters.conditions import format_row_condition
from prmdb.learning.parameters.marking import get_regression_attributes, get_table_attributes
from prmdb.learning.parameters.problem import NamedValues
from prmdb.learning.parameters.tables import RowKey
from prmdb.model import spec
from prmdb.model.coefficient_writer import format_coefficients
from prmdb.model.fitted_tables import TableFileWriter, is_large_table
from prmdb.model.states import is_boolean
from prmdb.model.text_edits import ModelTextEditor, TextEdit, get_members_by_name, is_flow_mapping, walk_nodes
from prmdb.model.yaml_nodes import YamlEntry
from prmdb.model.yaml_writer import (
    format_block_cases,
    format_flow_case,
    format_flow_mapping,
    format_scalar,
    format_sql_scalar,
)

_MAX_LINE_LENGTH = 80


class FittedModel(NamedTuple):
    """The text of a fitted model, and the content of its file of large tables, which is empty if it has none."""

    text: str
    table_content: bytes


class FittedModelWriter(ModelTextEditor):
    """Edits the text of `model`. Rejects values that YAML aliases share, since each use is fitted separately."""

    def __init__(self, model: spec.ModelSpec) -> None:
        super().__init__(model)
        fields = get_members_by_name(self.root)
        self._parameters = get_members_by_name(fields["parameters"]) if "parameters" in fields else {}
        classes = get_members_by_name(fields["classes"])
        self._attributes = {
            (class_name, name): get_members_by_name(get_members_by_name(classes[class_name])["attributes"])[name]
            for class_name, name in (*get_table_attributes(model), *get_regression_attributes(model))
        }
        use_counts, errors = Counter(map(id, walk_nodes(self.root.node))), ErrorCollector()
        initial_cpds = (
            _get_explicit_member(entry, key) for entry in self._attributes.values() for key in ("p", "coefficients")
        )
        for entry in (*self._parameters.values(), *self._attributes.values(), *filter(None, initial_cpds)):
            if use_counts[id(entry.node)] > 1:
                problem = f"{entry.name} is shared through a YAML alias, but each use is fitted separately"
                errors.add_error(entry.make_key_error(problem, "replace each alias with a copy of the value"))
        errors.raise_if_any()

    def render_fitted(
        self,
        named_values: NamedValues,
        pooled: Sequence[FloatArray],
        regressions: Mapping[spec.AttributeName, spec.Coefficients],
        path: Path,
        location: str | None,
    ) -> FittedModel:
        """Return the model with `named_values` and `regressions`, for the file `path` and the database `location`.

        `pooled` has each table's distribution for parent values without a row.
        """
        table_file = TableFileWriter(path)
        edits = [
            self.make_replacement(self._parameters[name].node, repr(float(f"{value:.8g}")))
            for name, value in named_values.parameters.items()
            if f"{value:.8g}" != f"{self.model.parameters[name]:.8g}"
        ]
        for (name, attribute), fallback in zip(get_table_attributes(self.model).items(), pooled, strict=True):
            if (rows := named_values.tables[name]) or not attribute.cases or _has_table_file(attribute):
                cases = _store_table(attribute, rows, fallback, table_file)
                edits.append(self._build_table_edit(self._attributes[name], cases))
        for name, coefficients in regressions.items():
            entry = self._attributes[name]
            lines = format_coefficients(coefficients, is_flow_mapping(entry), table_file)
            old_key = "p" if _get_explicit_member(entry, "p") else "coefficients"
            edits.append(self._build_member_edit(entry, old_key, "regression", _get_line_break(entry).join(lines)))
        return FittedModel(self.apply_edits(edits, location), table_file.content)

    def _build_table_edit(self, entry: YamlEntry, cases: list[tuple[str, str]]) -> TextEdit:
        indent = _get_line_break(entry)
        if is_flow_mapping(entry):
            items = [format_flow_case(*case) for case in cases]
            separator = " " if len("".join(items)) <= _MAX_LINE_LENGTH else f"{indent}  "
            text = f"p: [{separator.strip(' ') and separator}{f',{separator}'.join(items)}]"
        else:
            text = "p:" + "".join(f"{indent}  {line}" for line in format_block_cases(cases))
        return self._build_member_edit(entry, "p", "parents", text if cases[1:] else f"p: {cases[0][1]}")

    def _build_member_edit(self, entry: YamlEntry, key: str, previous_key: str, text: str) -> TextEdit:
        """Return the edit that writes `text` in place of the member `key` of `entry`, or else after `previous_key`."""
        is_flow_style, indent = is_flow_mapping(entry), _get_line_break(entry)
        old_entry, previous = _get_explicit_member(entry, key), _get_explicit_member(entry, previous_key)
        if old_entry and old_entry.key:
            start, end = old_entry.key.node.start_mark.index, self.get_end_offset(old_entry.node)
            return TextEdit(
                start,
                end,
                "".join(comment + indent for comment in self._extract_comments(start, end, old_entry.node)) + text,
            )
        if previous is None or previous.node.start_mark.index < entry.node.start_mark.index:
            return self.make_insertion(entry, text)
        end = self.get_end_offset(previous.node)
        end += 0 if is_flow_style else len(re.split("[\r\n]", self.text[end:], maxsplit=1)[0])
        return TextEdit(end, end, (", " if is_flow_style else indent) + text)

    def _extract_comments(self, start: int, end: int, node: Node) -> list[str]:
        gaps = []
        for leaf in (descendant for descendant in walk_nodes(node) if isinstance(descendant, ScalarNode)):
            if leaf.start_mark.index >= start:
                gaps.append(self.text[start : leaf.start_mark.index])
                start = leaf.end_mark.index
        return re.findall("#[^\r\n]*", "\n".join([*gaps, self.text[start:end]]))


def _get_line_break(entry: YamlEntry) -> str:
    """Return a line feed with the indentation of the keys of the mapping `entry`."""
    return "\n" + " " * entry.node.value[0][0].start_mark.column


def _has_table_file(attribute: spec.AttributeSpec) -> bool:
    return any(isinstance(case.distribution, spec.FittedCptSpec) for case in attribute.cases)


def _store_table(
    attribute: spec.AttributeSpec, rows: Mapping[RowKey, FloatArray], fallback: FloatArray, table_file: TableFileWriter
) -> list[tuple[str, str]]:
    """Return the cases of a fitted table. If they do not fit the model file, one case refers to `table_file`."""
    if not (attribute.parents and is_large_table(len(rows), len(attribute.parents) + len(fallback))):
        cases = _format_cases(attribute, rows, fallback)
        if not attribute.parents or table_file.reserve_inline_rows(map("".join, cases)):
            return cases
    return [("else", table_file.add_table(_build_table_record(attribute, rows, fallback)))]


def _build_table_record(
    attribute: spec.AttributeSpec, rows: Mapping[RowKey, FloatArray], fallback: FloatArray
) -> dict[str, Any]:
    def round_probabilities(probabilities: FloatArray) -> list[float]:
        return [float(f"{probability:.6g}") for probability in probabilities.tolist()]

    def convert_value(value: Any) -> Any:
        return round(float(value), spec.KEY_DECIMALS) if isinstance(value, Decimal) else value

    return {
        "parents": [parent.text for parent in attribute.parents or ()],
        "states": list(map(spec.format_state, attribute.states or ())),
        "default": round_probabilities(fallback),
        "rows": [[*map(convert_value, key), *round_probabilities(row)] for key, row in rows.items()],
    }


def _get_explicit_member(entry: YamlEntry, name: str) -> YamlEntry | None:
    """Return the member `name` of `entry`, or None if it is absent or merged in from another mapping."""
    return get_members_by_name(entry)[name] if any(key.value == name for key, _ in entry.node.value) else None


def _format_cases(
    attribute: spec.AttributeSpec, rows: Mapping[RowKey, FloatArray], fallback: FloatArray
) -> list[tuple[str, str]]:
    """Return a (condition, distribution) pair for each of `rows`, and an `else` case with `fallback`."""
    states = attribute.states or ()
    if rows and not attribute.parents:
        return [("else", _format_distribution(states, *rows.values()))]
    cases = [
        (format_sql_scalar(format_row_condition(attribute, key), in_flow=True), _format_distribution(states, row))
        for key, row in rows.items()
    ]
    return [*cases, ("else", _format_distribution(states, fallback))]


def _format_distribution(states: tuple[spec.State, ...], probabilities: FloatArray) -> str:
    if is_boolean(states):
        # The rarer side keeps its digits, so that it never rounds to impossible.
        return f"{probabilities[1]:.6g}" if probabilities[1] <= 0.5 else str(1 - Decimal(f"{probabilities[0]:.6g}"))
    return format_flow_mapping(
        (format_scalar(state), f"{probability:.6g}") for state, probability in zip(states, probabilities, strict=True)
    )
