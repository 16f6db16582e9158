"""Formats a regression's coefficients as the YAML value of `coefficients`."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np

from prmdb.model import spec
from prmdb.model.fitted_tables import TableFileWriter, is_large_table
from prmdb.model.yaml_writer import format_flow_list, format_scalar, format_sql_scalar, indent_lines

# The key of a mapping with its value: one line of text, a mapping, or the items of a list, which are lines or mappings.
type _Member = tuple[str, _Value]
type _Value = str | dict[str, _Value] | Sequence[str | Sequence[_Member]]


def format_coefficients(coefficients: spec.Coefficients, is_flow_style: bool, table_file: TableFileWriter) -> list[str]:
    """Return the lines of the member `coefficients`. The effects of a large term are added to `table_file`."""
    members = _list_members(coefficients, table_file)
    if is_flow_style:
        first_line, *lines = _format_flow_mapping(members)
        return [f"coefficients: {first_line}", *lines]
    return ["coefficients:", *indent_lines(_format_block_mapping(members))]


def _list_members(coefficients: spec.Coefficients, table_file: TableFileWriter) -> list[_Member]:
    intercepts = coefficients.intercepts
    members: list[_Member] = [("states", format_flow_list(coefficients.states))] if coefficients.states else []
    members.append(("intercept", _format_row(intercepts) if intercepts[1:] else _format_cell(intercepts[0])))
    members += [] if coefficients.sd is None else [("sd", _format_cell(coefficients.sd))]
    members += [("terms", [_format_term(term, table_file) for term in coefficients.terms])] * bool(coefficients.terms)
    if coefficients.variance:
        members.append(("variance", dict(_list_members(coefficients.variance, table_file))))
    return members


def _format_term(term: spec.TermEffects, table_file: TableFileWriter) -> list[_Member]:
    keys = product(term.levels, *map(_list_knot_cells, term.smooths))
    effects = term.effects.reshape(-1, term.effects.shape[-1]).tolist()
    rows = [[*level, *knots, *values] for (level, *knots), values in zip(keys, effects, strict=True)]
    members: list[_Member] = [
        (key, f"[{', '.join(format_sql_scalar(text, in_flow=True) for text in texts)}]")
        for key, texts in (("levels", term.level_texts), ("smooth", [axis.text for axis in term.smooths]))
        if texts
    ]
    lines = None if is_large_table(len(rows), len(rows[0])) else list(map(_format_row, rows))
    if lines and table_file.reserve_inline_rows(lines):
        return [*members, ("effects", lines)]
    return [*members, ("effects", table_file.add_table({"term": list(term.texts), "rows": rows}))]


def _list_knot_cells(axis: spec.SmoothAxis) -> list[Any]:
    cells: list[Any] = list(axis.knots)
    if axis.is_date:
        microseconds = np.round(np.array(cells) * 1e6).astype(np.int64)
        cells = np.datetime_as_string(microseconds.astype("datetime64[us]"), unit="auto").tolist()
    return cells + [None] * axis.has_null


def _format_cell(cell: str | float | None) -> str:
    if isinstance(cell, float):
        return np.format_float_positional(cell, trim="-")
    return "null" if cell is None else format_scalar(cell)


def _format_row(cells: Iterable[str | float | None]) -> str:
    return f"[{', '.join(map(_format_cell, cells))}]"


def _format_block_mapping(members: Sequence[_Member]) -> list[str]:
    lines = []
    for key, value in members:
        lines.append(f"{key}: {value}" if isinstance(value, str) else f"{key}:")
        if isinstance(value, dict):
            lines += indent_lines(_format_block_mapping(list(value.items())))
            continue
        for item in () if isinstance(value, str) else value:
            first_line, *other_lines = [item] if isinstance(item, str) else _format_block_mapping(item)
            lines += indent_lines([f"- {first_line}", *indent_lines(other_lines)])
    return lines


def _format_flow_mapping(members: Sequence[_Member]) -> list[str]:
    lines = ["{"]
    for index, (key, value) in enumerate(members):
        lines[-1] += f"{', ' * (index > 0)}{key}: "
        if isinstance(value, str):
            lines[-1] += value
        elif isinstance(value, dict):
            first_line, *other_lines = _format_flow_mapping(list(value.items()))
            lines[-1:] = [lines[-1] + first_line, *other_lines]
        else:
            lines[-1] += "["
            for item in value:
                lines += indent_lines([item] if isinstance(item, str) else _format_flow_mapping(item))
                lines[-1] += ","
            lines[-1] = lines[-1].removesuffix(",") + "]"
    lines[-1] += "}"
    return lines
