"""Formats a result as an aligned text table. Importing rich's tables instead would slow every query."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Real
from operator import eq
from typing import Any, NamedTuple

lazy from rich.cells import cell_len

from prmdb_cli.terminal import escape_control_characters

_BAR_WIDTH = 20
_EIGHTHS = ["", *"▏▎▍▌▋▊▉"]
# A cell of value key column is blank while the listed columns equal those of the previous row.
_GROUPING_COLUMNS = {
    "scenario": ("scenario",),
    "variable": ("scenario", "variable"),
    "method": ("scenario", "variable"),
}
_CUSTOM_FORMAT_COLUMNS = ("probability", "error")
_SUMMARY_COLUMNS = ("mean", "sd", "lower", "upper")
_SD_DIGITS, _MAX_DECIMALS = 3, 8


class _Column(NamedTuple):
    title: str
    cells: list[str]
    is_numeric: bool = False

    def format_lines(self) -> list[str]:
        """Return the padded title, rule and cells. Each distinct cell is formatted once."""
        escaped = {
            text: text if text.isprintable() else escape_control_characters(text) for text in {self.title, *self.cells}
        }
        lengths = {text: len(value) if value.isascii() else cell_len(value) for text, value in escaped.items()}
        width, pad = max(lengths.values()), str.rjust if self.is_numeric else str.ljust
        padded = {text: pad(value, len(value) + width - lengths[text]) for text, value in escaped.items()}
        return [padded[self.title], ("─" if self.title else " ") * width, *map(padded.__getitem__, self.cells)]


def format_table(values: Mapping[str, Sequence[Any]]) -> str:
    if "probability" in values:
        columns = _build_posterior_columns(values)
    elif values.keys() >= {"error", "method"}:
        # The whole numbers of a prediction are keys, years or states.
        names = (name for name in values if name != "error" or any(values["error"]))
        columns = {name: _build_column(name, values[name], "") for name in names}
    else:
        columns = {name: _build_column(name, values[name]) for name in values}
    rows = zip(*(column.format_lines() for column in columns.values()), strict=True)
    return "\n".join(map(str.rstrip, map("  ".join, rows)))


def _build_column(name: str, cells: Sequence[Any], separator: str = ",") -> _Column:
    cell_types = set(map(type, cells)) - {type(None)}
    is_numeric = all(issubclass(cell_type, Real) and cell_type is not bool for cell_type in cell_types)
    return _Column(name, [cell if type(cell) is str else _format_cell(cell, separator) for cell in cells], is_numeric)


def _build_posterior_columns(values: Mapping[str, Sequence[Any]]) -> dict[str, _Column]:
    """Return the columns of a posterior: repeated names blanked, errors only if nonzero, and probability bars."""
    # The columns of a simulated query come first, and may have any names. Their numbers may be keys or years.
    result_names = list(values)[list(values).index("probability") :]
    columns = {name: _build_column(name, () if name in _CUSTOM_FORMAT_COLUMNS else values[name], "") for name in values}
    columns["probability"] = _Column("probability", list(map(_format_probability, values["probability"])), True)
    if any(values.get("error", ())):
        columns["error"] = _Column("error", list(map(_format_error, values["error"])))
    else:
        columns.pop("error", None)
    if "delta" in result_names:
        columns["baseline"] = _Column("baseline", list(map(_format_probability, values["baseline"])), True)
        columns["delta"] = _Column("delta", list(map(_format_delta, values["delta"])), True)
    if "mean" in result_names:
        columns |= _build_summary_columns(values, columns)
    for name, group_names in (_GROUPING_COLUMNS | _get_row_column_groups(list(values))).items():
        groups = list(zip(*(values[value] for value in group_names if value in values), strict=True))
        if name in columns and groups and "method" in result_names:
            repeats = [False, *map(eq, groups, groups[1:], strict=False)]
            cells = ["" if repeat else cell for cell, repeat in zip(columns[name].cells, repeats, strict=True)]
            columns[name] = columns[name]._replace(cells=cells)
    method = {"method": columns.pop("method")} if "method" in result_names else {}
    if "mean" in result_names and all(probability is None for probability in values["probability"]):
        return {name: column for name, column in columns.items() if name not in ("state", "probability")} | method
    return {**columns, "": _Column("", list(map(_format_bar, values["probability"]))), **method}


def _get_row_column_groups(names: list[str]) -> dict[str, tuple[str, ...]]:
    """Return the grouping of the columns that `--with` and `--group-by` add after `variable`."""
    if "variable" not in names or "state" not in names:
        return {}
    row_names = names[names.index("variable") + 1 : names.index("state")]
    return dict.fromkeys(row_names, (*_GROUPING_COLUMNS["variable"], *row_names))


def _build_summary_columns(values: Mapping[str, Sequence[Any]], columns: Mapping[str, _Column]) -> dict[str, _Column]:
    """Return the `columns` that differ on a row with a mean, whose numbers are rounded to suit its `sd`."""
    decimals = _choose_decimals(values["sd"])
    formatted = {}
    for name in (name for name in (*_SUMMARY_COLUMNS, "baseline", "delta", "error") if name in columns):
        cells = [
            cell if mean is None else _format_summary_cell(name, value, decimal_count)
            for cell, value, mean, decimal_count in zip(
                columns[name].cells, values[name], values["mean"], decimals, strict=True
            )
        ]
        formatted[name] = _Column(name, cells) if name == "error" else _Column(name, _align_points(cells), True)
    return formatted


def _choose_decimals(sds: Sequence[float | None]) -> list[int | None]:
    """Return the decimals that show each of `sds` to about `_SD_DIGITS` digits, alike for similar ones.

    They are None where there is no spread.
    """
    counts = [max(_SD_DIGITS - 1 - math.floor(math.log10(sd)), 0) if sd and math.isfinite(sd) else None for sd in sds]
    usual = statistics.median_low([count for count in counts if count is not None] or [0])
    return [usual if count is not None and abs(count - usual) <= 1 else count for count in counts]


def _format_summary_cell(name: str, value: float | None, decimal_count: int | None) -> str:
    if value is None or (name == "error" and not value):
        return ""
    if name == "error":
        return f"± {value:.2g}" if value < 10 else f"± {value:.0f}"
    sign = "+" if name == "delta" and value else ""
    is_fixed_point = decimal_count is not None and decimal_count <= _MAX_DECIMALS and abs(value) < 1e15
    return f"{value:{sign}z.{decimal_count}f}" if is_fixed_point else f"{value:{sign}z.10g}"


def _align_points(cells: list[str]) -> list[str]:
    """Pad `cells` on the right, so that their decimal points line up when they are right-aligned."""
    fraction_widths = [len(cell) - len(cell.partition(".")[0]) for cell in cells]
    max_width = max(fraction_widths, default=0)
    return [cell + " " * (max_width - width) for cell, width in zip(cells, fraction_widths, strict=True)]


def _format_cell(cell: object, separator: str) -> str:
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return f"{cell:.6g}"
    return f"{cell:{separator}}" if isinstance(cell, int) else str(cell)


def _format_probability(probability: float | None) -> str:
    """Format with four decimals, unless that would round `probability` to 0 or 1."""
    if probability is None:
        return ""
    if probability == 0 or probability >= 1:
        return f"{probability:.0f}"
    if probability < 0.0001:
        return f"{probability:.1e}"
    return ">0.9999" if probability > 0.9999 else f"{probability:.4f}"


def _format_delta(delta: float | None) -> str:
    if delta is None:
        return ""
    # A difference below 1e-12 is rounding error.
    return "0" if abs(delta) < 1e-12 else f"{delta:+.1e}" if abs(delta) < 0.0001 else f"{delta:+.4f}"


def _format_error(error: float | None) -> str:
    return f"± {_format_probability(error)}" if error else ""


def _format_bar(probability: float | None) -> str:
    return _build_bar(math.floor((probability or 0) * _BAR_WIDTH * 8 + 0.5))


@cache
def _build_bar(eighths: int) -> str:
    whole, part = divmod(eighths, 8)
    return "█" * whole + _EIGHTHS[part]
