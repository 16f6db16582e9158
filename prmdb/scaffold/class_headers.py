"""The YAML lines that start a generated class: its name, its rows, its key and its references."""

from collections.abc import Container, Iterator, Mapping, Sequence

from prmdb.errors import format_list
from prmdb.model.quoting import format_chain
from prmdb.model.tokens import escape_unprintable
from prmdb.model.yaml_writer import format_flow_list, format_scalar, format_sql_scalar
from prmdb.scaffold.foreign_keys import ForeignKeyCandidate
from prmdb.scaffold.outline import ClassOutline


def iter_class_header_lines(
    outline: ClassOutline, outlines_by_table: Mapping[str, ClassOutline], used_inverses: Container[str] = ()
) -> Iterator[str]:
    """Yield the lines of the class up to, and without, its `attributes`.

    Args:
        used_inverses: The names of the references of `outline` whose inverse the model reads. Each gets an `inverse`
            entry, from `outline.inverse_names`.
    """
    row_count = outline.profile.row_count
    yield append_comment(f"  {format_scalar(outline.name)}:", f"{row_count:,} row{'s' * (row_count != 1)}")
    yield from _iter_source_lines(outline)
    if outline.frequency:
        yield append_comment(
            f"    frequency: {format_sql_scalar(format_chain([outline.frequency]))}",
            "proposed; each row stands for this many alike rows",
        )
    if outline.references or outline.rejected_references:
        yield f"    {'' if outline.references else '# '}references:"
    for name, foreign_key in outline.references.items():
        inverse_name = outline.inverse_names[name] if name in used_inverses else None
        entry = _format_reference(name, foreign_key, outline, outlines_by_table, inverse_name)
        yield append_comment(f"      {entry}", _describe_evidence(foreign_key))
    for name, foreign_key in outline.rejected_references.items():
        entry = _format_reference(name, foreign_key, outline, outlines_by_table)
        yield append_comment(f"      # {entry}", f"left out: {foreign_key.rejection_reason}")


def iter_reference_notes(outline: ClassOutline) -> Iterator[str]:
    """Yield the notes that `init` prints about the frequency and the references of `outline`."""
    table = outline.profile.name
    if outline.frequency:
        yield (
            f"{table}.{outline.frequency} is read as the number of alike rows that each row stands for. If it is a "
            "measurement, remove `frequency`."
        )
    for name, foreign_key in outline.references.items():
        if foreign_key.bridge:
            yield f"{table} refers to {foreign_key.target} through {foreign_key.bridge.target}."
        if foreign_key.dangling_count:
            yield f"The reference {outline.name}.{name} is NULL where {_describe_dangling_values(foreign_key)}."
    for foreign_key in outline.rejected_references.values():
        yield f"{table}.{format_list(foreign_key.source_keys)} is not made a reference: {foreign_key.rejection_reason}."


def append_comment(line: str, comment: str) -> str:
    return f"{line:<36}  # {escape_unprintable(comment)}"


def _iter_source_lines(outline: ClassOutline) -> Iterator[str]:
    """Yield the `table` or `sql` entry of the class, and its `key`."""
    if outline.query is None:
        yield f"    table: {format_scalar(outline.profile.name)}"
    else:
        yield from (f"    # {escape_unprintable(reason)}" for reason in _list_query_reasons(outline))
        yield f"    sql: {format_sql_scalar(outline.query)}"
    if not outline.key:
        yield "    # No `key` was found, so each row goes by its position, from 1."
    elif outline.is_key_generated:
        yield append_comment(f"    key: {_format_names(outline.key)}", "the row's position, as no key was found")
    elif outline.key == outline.profile.table.primary_key:
        yield f"    key: {_format_names(outline.key)}"
    else:
        yield append_comment(f"    key: {_format_names(outline.key)}", "proposed; never repeated or NULL")


def _list_query_reasons(outline: ClassOutline) -> list[str]:
    reasons = []
    if names := [name for name, foreign_key in outline.references.items() if foreign_key.stored_keys]:
        reasons.append(f"The query adds the `via` columns of {format_list(names)}.")
    if outline.copied_columns:
        reasons.append(f"The query copies {format_list(outline.copied_columns)}, for a regression to read NULLs too.")
    if outline.is_key_generated:
        reasons.append("No column was found that tells the rows apart, so the query numbers them.")
    return reasons or ["A query, since the rows break a key that the table declares."]


def _describe_evidence(foreign_key: ForeignKeyCandidate) -> str:
    parts = ["a foreign key" if foreign_key.is_declared else "proposed"]
    if foreign_key.bridge:
        parts.append(f"through {foreign_key.bridge.target}")
    if foreign_key.dangling_count:
        parts.append(f"NULL where {_describe_dangling_values(foreign_key)}")
    elif not foreign_key.is_declared:
        parts.append(f"holds for all {foreign_key.non_null_count:,} values")
    return "; ".join(parts)


def _describe_dangling_values(foreign_key: ForeignKeyCandidate) -> str:
    value_count = foreign_key.non_null_count + foreign_key.dangling_count
    return (
        f"{foreign_key.dangling_count:,} of its {value_count:,} values are not keys of {foreign_key.target}, "
        f"such as {foreign_key.dangling_example or "''"}"
    )


def _format_reference(
    name: str,
    foreign_key: ForeignKeyCandidate,
    outline: ClassOutline,
    outlines_by_table: Mapping[str, ClassOutline],
    inverse_name: str | None = None,
) -> str:
    entries = [
        f"to: {format_scalar(outlines_by_table[foreign_key.target].name)}",
        f"via: {_format_names(foreign_key.source_keys)}",
    ]
    if inverse_name:
        entries.append(f"inverse: {format_scalar(inverse_name)}")
    if foreign_key.non_null_count < outline.profile.row_count:
        entries.append("fill: none")
    return f"{format_scalar(name)}: {{{', '.join(entries)}}}"


def _format_names(names: Sequence[str]) -> str:
    return format_flow_list(names) if names[1:] else format_scalar(names[0])
