"""Formats an explanation as text: the posterior, the effect of each observation, and what to observe next."""

from itertools import groupby
from typing import Any

from prmdb.output.result import Result, slice_columns
from prmdb_cli.table import format_table
from prmdb_cli.terminal import escape_control_characters

Row = dict[str, Any]


def format_explanation(result: Result) -> str:
    columns = slice_columns(result, slice(None))
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    answer, without, candidates = (
        [row for row in rows if row["kind"] == kind] for kind in ("answer", "without", "next")
    )
    names = list(columns)
    added_names = names[names.index("variable") + 1 : names.index("value")]
    summary_names = names[names.index("delta") + 1 : names.index("bits")]
    answer_names = ("variable", *added_names, "state", "probability", *summary_names, "error", "method")
    parts = [format_table(_select_columns(answer, *answer_names))]
    if terms := [row for row in rows if row["kind"] == "term"]:
        parts.append(_format_terms(terms))
    if effects := [_find_largest_delta(list(group)) for _, group in groupby(without, lambda row: row["variable"])]:
        names = [row["variable"] + ("" if row["value"] is None else f" = {row['value']}") for row in effects]
        table = {
            "without": names,
            **_select_columns(
                effects, *added_names, "state", "baseline", "probability", "delta", *summary_names, "error"
            ),
        }
        parts.append(_format_table_with_paths(table, effects))
    elif not terms:
        parts.append("No one observation changes this answer.")
    if candidates:
        table = {
            "observe next": [row["variable"] for row in candidates],
            **_select_columns(candidates, *added_names),
            "bits": [_format_bits(row["bits"]) for row in candidates],
        }
        if any(row["error"] for row in candidates):
            table["error"] = [f"± {_format_bits(row['error'])}" if row["error"] else "" for row in candidates]
        parts.append(_format_table_with_paths(table, candidates))
    return "\n\n".join(parts)


def _format_terms(terms: list[Row]) -> str:
    title = "effect on the mean" if terms[0]["state"] is None else f"effect on the log odds of {terms[0]['state']}"
    table = {"term": [row["variable"] for row in terms], title: [f"{row['effect']:+.4g}" for row in terms]}
    if any(row["error"] for row in terms):
        table["error"] = [f"± {row['error']:.2g}" if row["error"] else "" for row in terms]
    return format_table(table)


def _select_columns(rows: list[Row], *names: str) -> dict[str, list[Any]]:
    return {name: [row[name] for row in rows] for name in names}


def _find_largest_delta(rows: list[Row]) -> Row:
    """Return the row with the largest absolute delta. Ties go to the later state, which for a boolean is `true`."""
    return max(reversed(rows), key=lambda row: float(f"{abs(row['delta'] or 0):.3g}"))


def _format_bits(bits: float) -> str:
    return f"{bits:.1e}" if bits < 0.0001 else f"{bits:.4f}"


def _format_table_with_paths(columns: dict[str, list[Any]], rows: list[Row]) -> str:
    title, rule, *lines = format_table(columns).split("\n")
    paths = ("" if row["path"] is None else f"\n    {escape_control_characters(row['path'])}" for row in rows)
    return "\n".join([title, rule, *(line + path for line, path in zip(lines, paths, strict=True))])
