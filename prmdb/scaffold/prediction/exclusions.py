"""The candidates that the search must not use: those that the user bans, and those that read a leak."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from prmdb.arrays import FloatArray
from prmdb.errors import ModelError, QuestionError, suggest_name
from prmdb.model.expressions import parse_expression
from prmdb.scaffold.prediction.candidates import Candidate, Form
from prmdb.scaffold.prediction.leakage import LeakageDetector
from prmdb.scaffold.prediction.operands import Expression, TableColumn, format_path
from prmdb.scaffold.prediction.paths import SchemaGraph, Step
from prmdb.scaffold.prediction.target import find_columns
from prmdb_sql.option_names import format_option


class Leak(NamedTuple):
    """The column or the slot chain `name`, which is left out because it `reason`. `sources` identify it."""

    name: str
    reason: str
    sources: frozenset[Hashable]


def normalize_text(text: str) -> str:
    return "".join(text.lower().split())


def list_sources(expression: Expression) -> set[Hashable]:
    """Return everything by which `expression` can be excluded: its text, columns, steps, paths and tables."""
    paths = [path[:length] for path in expression.paths for length in range(1, len(path) + 1)]
    return {
        normalize_text(expression.text),
        *expression.columns,
        *paths,
        *(path[-1] for path in paths),
        *(TableColumn(path[-1].table, None) for path in paths),
    }


def resolve_ban(text: str, graph: SchemaGraph) -> set[Hashable]:
    """Return the tables, columns or steps that `text` names. The set is empty if it is not such a name."""
    name = text.strip().strip('"').lower()
    columns = [TableColumn(outline.profile.name, column.name) for outline, column in find_columns(text, graph.outlines)]
    columns += (
        TableColumn(graph.root, column.name) for _, column in find_columns(f"{graph.root}.{text}", graph.outlines)
    )
    sources: set[Hashable] = {
        TableColumn(table, None)
        for table, outline in graph.outlines.items()
        if name in (table.lower(), outline.name.lower()) and not columns
    }
    try:
        parsed = parse_expression(text, text)
    except ModelError:
        parsed = None
    if parsed and parsed.tree.name in parsed.chains and not columns:
        path, column_name = graph.follow_chain([segment.name for segment in parsed.chains[parsed.tree.name]])
        if column_name:
            columns.append(TableColumn(graph.get_outline(path).profile.name, column_name))
        elif len(path) == len(parsed.chains[parsed.tree.name]):
            sources.add(path[-1])
    return {*sources, *columns, *_list_steps_via(graph, columns)}


def _list_steps_via(graph: SchemaGraph, columns: Sequence[TableColumn]) -> list[Step]:
    """Return the forward steps whose whole foreign key is one of `columns`. Following them reads that column."""
    return [
        step
        for table, column_name in columns
        for step in graph.steps_by_table[table]
        if not step.is_inverse
        and (column_name,) in (graph.get_foreign_key(step).source_keys, graph.get_foreign_key(step).stored_keys)
    ]


def resolve_banned_candidate(text: str, graph: SchemaGraph, candidates: Sequence[Candidate]) -> str:
    """Return the source that stands for the one of `candidates` that is written `text`."""
    texts = [candidate.text for candidate in candidates]
    if normalize_text(text) not in map(normalize_text, texts):
        names = [f"{table}.{name}" for table, outline in graph.outlines.items() for name in outline.profile.columns]
        raise QuestionError(
            format_option("ban", text),
            "it is not a table, a column, a reference or a candidate parent",
            suggest_name(text, [*graph.outlines, *names, *texts]),
        )
    return normalize_text(text)


def iter_leaks(
    graph: SchemaGraph, detector: LeakageDetector, candidates: Sequence[Candidate], values: Sequence[FloatArray]
) -> Iterator[Leak]:
    """Yield the leaks among `candidates`, which have `values`. A candidate that reads an earlier leak is skipped."""
    excluded: set[Hashable] = set()
    leaking_extrema: Counter[Hashable] = Counter()
    for candidate, column in sorted(
        zip(candidates, values, strict=True), key=lambda pair: pair[0].form is Form.DERIVED
    ):
        expression = candidate.expression
        if excluded & list_sources(expression) or not (reason := detector.find_leak(candidate, column)):
            continue
        if candidate.form is Form.EXTREMUM:
            # The target may well be the maximum of a column. If it is the minimum too, each row holds a copy.
            leaking_extrema[expression.paths, expression.columns] += 1
            if leaking_extrema[expression.paths, expression.columns] < 2:
                continue
        leak = _attribute_leak(graph, candidate, reason)
        excluded |= leak.sources
        yield leak


def _attribute_leak(graph: SchemaGraph, candidate: Candidate, reason: str) -> Leak:
    """Return the leak of `candidate` as that of what it reads, so that no other path reaches the same values."""
    expression = candidate.expression
    if candidate.form in (Form.REFERENCE, Form.ROW_COUNT):
        path = expression.paths[0]
        return Leak(format_path(path), reason, frozenset([path if path[1:] else path[0]]))
    # A column of the target's table may leak on other rows, and be sound on the row itself.
    reads_other_rows = any(path and path[-1].table == graph.root for path in expression.paths)
    if candidate.form is Form.DERIVED or reads_other_rows:
        return Leak(expression.text, reason, frozenset([normalize_text(expression.text)]))
    name = " - ".join(f"{table}.{column}" for table, column in expression.columns)
    return Leak(name, reason, frozenset([*expression.columns, *_list_steps_via(graph, expression.columns)]))
