"""Parses an attribute's `regression`, and the `coefficients` that `learn` writes beside it."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

lazy import numpy as np

from prmdb.errors import ErrorCollector
from prmdb.model.fitted_tables import TableFileReader, is_table_reference
from prmdb.model.spec import Coefficients, ParsedExpression, RegressionSpec, SmoothAxis, TermEffects, format_state
from prmdb.model.states import DeclaredStates, is_boolean
from prmdb.model.yaml_nodes import YamlEntry, YamlFields

MAX_INTERACTION_SIZE = 3
_TERMS_FIX = "write it as in [age, course, [course, age]], or [] for none"
_REFIT_FIX = "remove `coefficients`, and run `prmdb learn` again"
_COEFFICIENT_KEYS = ("states", "intercept", "sd", "terms", "variance")
_VARIANCE_KEYS = ("intercept", "terms")
_TERM_KEYS = ("levels", "smooth", "effects")


def parse_regression(
    fields: Mapping[str, YamlEntry], states: DeclaredStates | None, reader: TableFileReader
) -> RegressionSpec:
    """Parse the `regression` among the attribute's `fields`. `states` is None for a real."""
    entry = fields["regression"]
    if states and len(states) < 2:
        raise entry.make_key_error("a regression needs at least two states", "add a state, or use `value`")
    is_empty = entry.is_list and not entry.node.value
    variables: dict[str, ParsedExpression] = {}
    terms: dict[frozenset[str], tuple[str, ...]] = {}
    for item in () if is_empty else entry.get_items("a list of expressions", _TERMS_FIX):
        parts = item.get_items("a list of expressions", _TERMS_FIX) if item.is_list else [item]
        expressions = {expression.text: expression for expression in map(YamlEntry.parse_expression, parts)}
        if len(expressions) > MAX_INTERACTION_SIZE:
            problem = f"an interaction has at most {MAX_INTERACTION_SIZE} expressions, and this has {len(expressions)}"
            raise item.make_error(problem, "split it into smaller interactions")
        variables = variables | {text: variables.get(text, expression) for text, expression in expressions.items()}
        for size in range(1, len(expressions) + 1):
            for texts in combinations(expressions, size):
                terms.setdefault(frozenset(texts), texts)
    coefficients = _parse_coefficients(fields["coefficients"], reader) if "coefficients" in fields else None
    return RegressionSpec(variables, tuple(terms.values()), coefficients)


def list_state_labels(states: DeclaredStates | None) -> tuple[str, ...]:
    """Return the labels that `Coefficients.states` has for an attribute with `states`."""
    return () if not states or is_boolean(states) else tuple(map(format_state, states))


def _get_fields(entry: YamlEntry, keys: tuple[str, ...], required_keys: tuple[str, ...]) -> YamlFields:
    errors = ErrorCollector()
    fields = entry.get_fields(keys, "the file that `prmdb learn` writes", errors)
    errors.raise_if_any()
    if missing_key := next((key for key in required_keys if key not in fields), None):
        raise entry.make_error(f"`{missing_key}` is missing", _REFIT_FIX)
    return fields


def _get_cells(entry: YamlEntry | None) -> list[str | None]:
    """Return the text of each item of a list, or of one scalar."""
    if entry is None:
        return []
    items = entry.get_items("a list", _REFIT_FIX) if entry.is_list else [entry]
    return [None if item.is_null else item.get_raw_text() for item in items]


def _parse_numbers(entry: YamlEntry, cells: Sequence[Any]) -> list[float]:
    try:
        numbers = list(map(float, cells))
    except TypeError, ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise entry.make_error(f"`{entry.name}` has a value that is not a finite number", _REFIT_FIX)
    return numbers


def _parse_coefficients(
    entry: YamlEntry, reader: TableFileReader, keys: tuple[str, ...] = _COEFFICIENT_KEYS
) -> Coefficients:
    fields = _get_fields(entry, keys, ("intercept",))
    labels = tuple(label or "" for label in _get_cells(fields.get("states")))
    intercepts = _parse_numbers(fields["intercept"], _get_cells(fields["intercept"]))
    if len(intercepts) != (expected_count := len(labels) if len(labels) > 2 else 1):
        raise fields["intercept"].make_error(f"expected {expected_count} intercepts, not {len(intercepts)}", _REFIT_FIX)
    sd = None
    if "sd" in fields and (sd := _parse_numbers(fields["sd"], [fields["sd"].get_raw_text()])[0]) <= 0:
        raise fields["sd"].make_error(f"`sd` must be above 0, not {sd:g}", _REFIT_FIX)
    items = fields["terms"].get_items("a list of terms", _REFIT_FIX) if "terms" in fields else []
    terms, variance = [_parse_term(item, len(intercepts), reader) for item in items], None
    if "variance" in fields:
        variance = _parse_coefficients(fields["variance"], reader, _VARIANCE_KEYS)
        if sd is None or not {term.texts for term in variance.terms} <= {term.texts for term in terms}:
            raise fields["variance"].make_error(
                "`variance` needs an `sd`, and only terms that have effects", _REFIT_FIX
            )
    return Coefficients(labels, intercepts, sd, terms, variance)


def _parse_term(entry: YamlEntry, output_count: int, reader: TableFileReader) -> TermEffects:
    fields = _get_fields(entry, _TERM_KEYS, ("effects",))
    level_texts, smooth_texts = ([text or "" for text in _get_cells(fields.get(key))] for key in _TERM_KEYS[:2])
    effects_entry, level_count = fields["effects"], len(level_texts)
    if is_table_reference(effects_entry):
        rows = reader.read_table(effects_entry, ("rows",))["rows"]
    else:
        rows = list(map(_get_cells, effects_entry.get_items("a list of rows", _REFIT_FIX)))
    key_count = level_count + len(smooth_texts)
    if not rows or any(not isinstance(row, list) or len(row) != key_count + output_count for row in rows):
        raise effects_entry.make_error(f"each row of `effects` needs {key_count + output_count} values", _REFIT_FIX)
    columns = list(zip(*rows, strict=True))
    level_indices: dict[tuple[str | None, ...], int] = {}
    indices = [[level_indices.setdefault(tuple(row[:level_count]), len(level_indices)) for row in rows]]
    axes = []
    for text, cells in zip(smooth_texts, columns[level_count:], strict=False):
        axis, axis_indices = _parse_axis(effects_entry, text, cells)
        axes.append(axis)
        indices.append(axis_indices)
    shape = (len(level_indices), *(len(axis.knots) + axis.has_null for axis in axes))
    if not len(rows) == math.prod(shape) == len(set(zip(*indices, strict=True))):
        raise effects_entry.make_error("`effects` needs one row for each combination of level and knots", _REFIT_FIX)
    effects = np.empty((*shape, output_count))
    effects[tuple(indices)] = np.transpose([_parse_numbers(effects_entry, cells) for cells in columns[key_count:]])
    return TermEffects(tuple(level_texts), list(level_indices), tuple(axes), effects)


def _parse_axis(entry: YamlEntry, text: str, cells: Sequence[Any]) -> tuple[SmoothAxis, list[int]]:
    """Return the axis with the knots in `cells`, and the index on it of each cell. None is the last index."""
    distinct_cells = [cell for cell in dict.fromkeys(cells) if cell is not None]
    is_date = any(isinstance(cell, str) and cell.partition("T")[0].count("-", 1) == 2 for cell in distinct_cells)
    if is_date:
        try:
            values = (np.array(distinct_cells, "datetime64[us]").astype(np.int64) / 1e6).tolist()
        except ValueError:
            raise entry.make_error(f"a knot of {text} is not a date or a timestamp", _REFIT_FIX) from None
    else:
        values = _parse_numbers(entry, distinct_cells)
    knots = sorted(set(values))
    indices = {None: len(knots), **dict(zip(distinct_cells, map(knots.index, values), strict=True))}
    return SmoothAxis(text, tuple(knots), None in cells, is_date), [indices[cell] for cell in cells]
