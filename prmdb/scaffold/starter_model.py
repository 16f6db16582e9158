"""Generation of a starter model for arbitrary tables, as commented YAML."""

import math
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from prmdb.errors import DataError, format_list
from prmdb.model.quoting import format_chain
from prmdb.model.tokens import escape_unprintable
from prmdb.model.yaml_writer import format_flow_list, format_scalar, format_sql_scalar
from prmdb.output.result import Result
from prmdb.scaffold.class_headers import append_comment, iter_class_header_lines, iter_reference_notes
from prmdb.scaffold.outline import ClassOutline, infer_outlines
from prmdb.scaffold.parents import ParentChoice, choose_parents
from prmdb.scaffold.profiles import MAX_CATEGORIES, ColumnProfile, TableProfile
from prmdb.scaffold.stored_copies import add_stored_copies
from prmdb.source.csv.formats import is_number_or_date
from prmdb_sql import build
from prmdb_sql.database import Database

_HEADER_COMMENT = """\
# A first model of your tables, to edit as you like. Each table is a class. Each column of a few values, and each
# numeric one with gaps, is an attribute, which is unknown wherever the column is NULL. Its `parents` are what predicts
# it best in the data, and need not be its causes. Its `p` starts with no regard to them, and `learn` makes that a table
# over the parents. Where numbers are involved, a `regression` has the parents instead, and `learn` fits their effects.
#"""
_HIDDEN_ATTRIBUTE_COMMENT = """
# An attribute that no column holds is hidden. Declare one as `skill: {states: [low, high], parents: []}`, name it among
# the parents of others, and `learn` fits it too."""

_BACKTEST_COMMENT = "# What `backtest` takes as known before its target. If some of it is not, list only the rest."


class GeneratedModel(NamedTuple):
    """A generated model: its lines before and after the `database` entry, a summary, and the commands to run next."""

    header_lines: list[str]
    body_lines: list[str]
    summary: Result
    commands: list[str]


def get_fitted_path(output_path: Path) -> Path:
    """Return the path to suggest for the output of `learn` on the model at `output_path`."""
    return output_path.with_name("fitted.yaml" if output_path.stem == "model" else f"{output_path.stem}_fitted.yaml")


def format_command(*arguments: object) -> str:
    return escape_unprintable(shlex.join(["prmdb", *map(str, arguments)]))


def generate_starter_model(
    database: Database, profiles: Mapping[str, TableProfile], output_path: Path
) -> GeneratedModel:
    """Generate a model with a class for each of `profiles`. `output_path` is used only in the suggested commands."""
    outlines_by_table = infer_outlines(database, profiles)
    parents = {
        name: choose_parents(database, outline, outlines_by_table) for name, outline in outlines_by_table.items()
    }
    body = ["classes:"]
    for name, outline in outlines_by_table.items():
        used_chains = {chain for choice in parents[name].values() for chain in choice.chains}
        written_outline = add_stored_copies(outline, outlines_by_table, used_chains)
        body += [*_format_class_lines(written_outline, outlines_by_table, parents[name]), ""]
    commands = [format_command("learn", output_path, "--out", get_fitted_path(output_path))]
    notes = [note for outline in outlines_by_table.values() for note in _iter_notes(outline)]
    if query_arguments := _suggest_query_arguments(outlines_by_table, parents):
        commands.append(format_command("query", get_fitted_path(output_path), *query_arguments))
    else:
        commands = [format_command("check", output_path)]
        notes.append(f"No column has from 2 to {MAX_CATEGORIES} recurring values, so add the attributes by hand.")
    columns: dict[str, list] = {
        "class": [outline.name for outline in outlines_by_table.values()],
        "rows": [outline.profile.row_count for outline in outlines_by_table.values()],
        "key": [format_list(outline.key) or "(position)" for outline in outlines_by_table.values()],
        "references": [format_list(outline.references) for outline in outlines_by_table.values()],
        "attributes": [
            format_list((column.name for column in _list_attributes(outline)), 6)
            for outline in outlines_by_table.values()
        ],
    }
    body = [*body[:-1], _HIDDEN_ATTRIBUTE_COMMENT]
    if kept := [
        f"{format_chain([outline.name])}.*" for outline in outlines_by_table.values() if _list_attributes(outline)
    ]:
        body = [_BACKTEST_COMMENT, f"backtest: {{keep: {format_flow_list(kept)}}}", "", *body]
    heading = [_HEADER_COMMENT, *(f"#   {command}" for command in commands)]
    return GeneratedModel(heading, body, Result(columns, tuple(notes)), commands)


def _list_attributes(outline: ClassOutline) -> list[ColumnProfile]:
    return [*outline.attributes, *outline.real_attributes]


def _suggest_query_arguments(
    outlines_by_table: Mapping[str, ClassOutline], parents: Mapping[str, Mapping[str, ParentChoice]]
) -> list[str]:
    """Return the arguments of an example `query`, or an empty list if there is no attribute.

    It targets the missing values of the incomplete column with the most parents, a categorical one if possible. If
    every column is complete, it uses `--forget`.
    """
    candidates = [
        (name, outline, column) for name, outline in outlines_by_table.items() for column in _list_attributes(outline)
    ]
    if not candidates:
        return []
    _, outline, column = max(
        candidates,
        key=lambda candidate: (
            candidate[2].non_null_count < candidate[1].profile.row_count,
            candidate[2] in candidate[1].attributes,
            len(parents[candidate[0]][candidate[2].name].chains),
        ),
    )
    target = format_chain([outline.name, column.name])
    if column.non_null_count == outline.profile.row_count:
        return [target, "--forget", target, "--top", "3"]
    return [target, "--where", f"{format_observed_sql(column)} IS NULL"]


def format_observed_sql(column: ColumnProfile) -> str:
    return (
        build.render(column.nullify_markers(build.column(column.name)))
        if column.null_markers
        else format_chain([column.name])
    )


def _format_class_lines(
    outline: ClassOutline, outlines_by_table: Mapping[str, ClassOutline], parents: Mapping[str, ParentChoice]
) -> Iterator[str]:
    profile = outline.profile
    yield from iter_class_header_lines(outline, outlines_by_table)
    if attributes := _list_attributes(outline):
        yield "    attributes:"
    for column in attributes:
        yield from _format_attribute_lines(column, profile.row_count, parents[column.name])
    used = {*outline.key, outline.frequency, *(column.name for column in attributes)}
    used |= {name for foreign_key in outline.references.values() for name in foreign_key.source_keys}
    if plain_columns := [name for name in profile.columns if name not in used]:
        text = escape_unprintable(f"Plain columns, which expressions may read: {format_list(plain_columns, 40)}")
        yield from textwrap.wrap(text, 120, initial_indent="    # ", subsequent_indent="    # ")


def _format_attribute_lines(column: ColumnProfile, row_count: int, parents: ParentChoice) -> Iterator[str]:
    comment = (
        f"unknown in {row_count - column.non_null_count:,} of {row_count:,} rows"
        if column.non_null_count < row_count
        else "known in every row"
    )
    yield append_comment(f"      {format_scalar(column.name)}:", comment)
    if parents.moments:
        yield "        type: real"
    elif column.sql_type != "BOOLEAN":
        yield f"        states: {format_flow_list(column.state_counts)}"
    if column.null_markers:
        yield f"        observed: {format_sql_scalar(format_observed_sql(column))}"
    parents_key = "regression" if parents.is_regression else "parents"
    yield f"        {parents_key}: {format_flow_list(map(format_chain, parents.chains))}"
    if parents.moments:
        mean, sd = parents.moments
        # The mean keeps as many decimals as three digits of the sd have.
        decimals = 2 - math.floor(math.log10(sd))
        yield f"        p: {{normal: {round(mean, decimals)}, sd: {round(sd, decimals)}}}"
    else:
        counts = ", ".join(f"{format_scalar(state)}: {max(count, 1)}" for state, count in column.state_counts.items())
        yield f"        p: {{weights: {{{counts}}}}}"


def _iter_notes(outline: ClassOutline) -> Iterator[str]:
    table = outline.profile.name
    if literals := [name for name in outline.profile.columns if is_number_or_date(name)]:
        yield (
            f"{table} has a column named {literals[0]}. If its file has no header, add one, or that first row is lost."
        )
    yield from iter_reference_notes(outline)
    for column in outline.attributes:
        text_states = [
            state for state in column.state_counts if isinstance(state, str) and not is_number_or_date(state)
        ]
        if text_states and 2 * sum(column.state_counts[state] for state in text_states) < column.non_null_count:
            yield f"The states of {table}.{column.name} are texts, as it has {text_states[0]!r} among its numbers."
        if column.null_markers:
            yield (
                f"In {table}.{column.name}, {format_list(map(repr, column.null_markers))} is taken as "
                f"unknown; see `observed`."
            )
    for column in outline.profile.columns.values():
        if isinstance(error := column.ambiguity_error, DataError):
            yield f"{table}.{column.name} is not used. {error.place}: {error.problem}."
