"""The model file of `init --target`, and its summary."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from prmdb.errors import format_list
from prmdb.learning.structure.selection import MAX_TERMS
from prmdb.model.tokens import escape_unprintable
from prmdb.model.yaml_writer import format_flow_list, format_scalar, format_sql_scalar
from prmdb.options import InferenceOptions
from prmdb.output.result import Result
from prmdb.scaffold.class_headers import append_comment, iter_class_header_lines, iter_reference_notes
from prmdb.scaffold.outline import ClassOutline, infer_outlines
from prmdb.scaffold.prediction.candidates import Candidate, Form
from prmdb.scaffold.prediction.operands import format_path
from prmdb.scaffold.prediction.paths import SchemaGraph
from prmdb.scaffold.prediction.search import SearchRequest, SearchResult, search_parents
from prmdb.scaffold.prediction.target import Target, remove_target_references, resolve_target
from prmdb.scaffold.profiles import TableProfile
from prmdb.scaffold.starter_model import GeneratedModel, format_command, format_observed_sql, get_fitted_path
from prmdb.source.open_source import Source
from prmdb_sql.option_names import quote_option

# A model that leaves less than this fraction of the baseline's loss, or of a real's variance, gets a warning.
_NEARLY_PERFECT_FRACTION, _NEARLY_PERFECT_REAL_FRACTION = 0.15, 0.01
_DIGITS = 4
_HEADER_COMMENT = (
    "A model that predicts {target}, to edit as you like. Its `regression` lists the parents that predicted held-out "
    "rows best, which need not be causes. `learn` fits a curve for each number, and an effect for each text or "
    "reference. A pair in brackets is an interaction."
)


def generate_prediction_model(
    source: Source,
    profiles: Mapping[str, TableProfile],
    request: SearchRequest,
    output_path: Path,
    options: InferenceOptions,
) -> GeneratedModel:
    """Generate a model that predicts `request.target`. `output_path` is used only in the suggested commands."""
    all_outlines = infer_outlines(source.database, profiles)
    target = resolve_target(request.target, all_outlines)
    graph = SchemaGraph(remove_target_references(all_outlines, target), target.table)
    result = search_parents(source, graph, target, request, options)
    terms = [[result.candidates[index] for index in term.columns] for term in result.selection.terms]

    steps = {step for term in terms for candidate in term for path in candidate.expression.paths for step in path}
    tables = {target.table, *(step.table for step in steps)}
    used_references = {(step.referrer, step.reference) for step in steps}
    outlines = {
        table: outline._replace(
            references={name: key for name, key in outline.references.items() if (table, name) in used_references},
            rejected_references={},
        )
        for table, outline in sorted(graph.outlines.items(), key=lambda item: item[0] != target.table)
        if table in tables
    }
    body = ["classes:"]
    for table, outline in outlines.items():
        inverses = {step.reference for step in steps if step.is_inverse and step.referrer == table}
        body += iter_class_header_lines(outline, graph.outlines, inverses)
        body += [*(_iter_attribute_lines(target, terms, result) if table == target.table else ()), ""]

    fitted_path = get_fitted_path(output_path)
    commands = [
        format_command("backtest", output_path, "--target", target.attribute_chain),
        format_command("learn", output_path, "--out", fitted_path),
    ]
    if target.column.non_null_count < target.outline.profile.row_count:
        commands.append(format_command("predict", fitted_path, target.attribute_chain, "--top", "10"))
    header = [*_wrap_comment(_HEADER_COMMENT.format(target=target.attribute_chain), ""), "#"]
    header += (f"#   {command}" for command in commands)
    notes = (
        *_iter_search_notes(target, result),
        *_iter_schema_notes(all_outlines | {target.table: target.outline}, target),
    )
    return GeneratedModel(header, body[:-1], Result(_build_summary(terms, result), notes), commands)


def _wrap_comment(text: str, indent: str) -> list[str]:
    prefix = f"{indent}# "
    return textwrap.wrap(escape_unprintable(text), 120, initial_indent=prefix, subsequent_indent=prefix)


def _iter_attribute_lines(target: Target, terms: Sequence[Sequence[Candidate]], result: SearchResult) -> Iterator[str]:
    column, selection = target.column, result.selection
    unknown_count = target.outline.profile.row_count - column.non_null_count
    yield "    attributes:"
    yield append_comment(
        f"      {format_scalar(column.name)}:",
        f"unknown in {unknown_count:,} row{'s' * (unknown_count != 1)}" if unknown_count else "known in every row",
    )
    if not target.states:
        yield "        type: real"
    elif column.sql_type != "BOOLEAN":
        yield f"        states: {format_flow_list(target.states)}"
    if column.null_markers:
        yield f"        observed: {format_sql_scalar(format_observed_sql(column))}"
    if terms:
        yield append_comment("        regression:", f"held-out log loss {selection.baseline_loss:.4f} with no parent")
    else:
        yield append_comment("        regression: []", "no candidate predicts it better than chance")
    for index, (term, selected) in enumerate(zip(terms, selection.terms, strict=True)):
        texts = [format_sql_scalar(candidate.text, in_flow=len(term) > 1) for candidate in term]
        entry = f"[{', '.join(texts)}]" if term[1:] else texts[0]
        origin = "required; " * (index < result.required_count)
        yield append_comment(f"          - {entry}", f"{origin}gains {selected.gain:.4f}")
    for leak in result.leaks:
        yield from _wrap_comment(f"Left out: {leak.name} {leak.reason}.", " " * 8)


def _build_summary(terms: Sequence[Sequence[Candidate]], result: SearchResult) -> dict[str, list]:
    def describe_effect(term: Sequence[Candidate]) -> str:
        if term[1:]:
            return "interaction"
        return "per row" if term[0].form is Form.REFERENCE else "per value" if term[0].is_categorical else "curve"

    gains = [selected.gain for selected in result.selection.terms]
    texts = [", ".join(candidate.text for candidate in term) for term in terms]
    return {
        "parent": [f"[{text}]" if term[1:] else text for term, text in zip(terms, texts, strict=True)],
        "effect": list(map(describe_effect, terms)),
        "gain": [round(gain, _DIGITS) for gain in gains],
        "log_loss": [round(result.selection.baseline_loss - total, _DIGITS) for total in accumulate(gains)],
    }


def _iter_search_notes(target: Target, result: SearchResult) -> Iterator[str]:
    selection, candidate_count = result.selection, len(result.candidates)
    rows = f"{'a sample of ' * result.sample.is_partial}{result.row_count:,} rows"
    rows += ", with rare states oversampled" * result.sample.is_enriched
    candidates = f"{candidate_count:,} candidate{'s' * (candidate_count != 1)}"
    if selection.terms:
        yield (
            f"Searched {candidates} on {rows}. The held-out log loss is {selection.loss:.4f}, against "
            f"{selection.baseline_loss:.4f} with no parent."
        )
    else:
        yield f"Searched {candidates} on {rows}. None predicts the target better than chance, so it has no parent."
    for leak in result.leaks:
        yield f"Left out: {leak.name} {leak.reason}."
    for table, column in result.row_counters:
        yield f"Left out: {table}.{column} numbers the rows."
    if result.leaks:
        yield f"If such a value is known before the target, keep it with {quote_option('require')}."
    if selection.unexplained_fraction < (_NEARLY_PERFECT_FRACTION if target.states else _NEARLY_PERFECT_REAL_FRACTION):
        ban = quote_option("ban")
        yield f"The prediction is nearly perfect. If a parent is known only after the target, leave it out with {ban}."
    if len(selection.terms) - result.required_count >= MAX_TERMS:
        yield f"The search stopped at its limit of {MAX_TERMS} terms. Required parents do not count towards that."
    if result.skipped_paths:
        yield f"Not searched, to bound the cost: {format_list(map(format_path, result.skipped_paths), 3)}."


def _iter_schema_notes(outlines: Mapping[str, ClassOutline], target: Target) -> Iterator[str]:
    steps_by_table, linked_tables = SchemaGraph(outlines, target.table).steps_by_table, [target.table]
    for table in linked_tables:
        linked_tables += sorted({step.table for step in steps_by_table[table]}.difference(linked_tables))
    if other_tables := [table for table in outlines if table not in linked_tables]:
        yield f"No reference was found that links {format_list(other_tables)} to {target.table}."
    for table in linked_tables:
        yield from iter_reference_notes(outlines[table])
