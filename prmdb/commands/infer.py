"""The `infer` command: the posterior of every attribute, published as SQL views."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from prmdb.commands.posteriors import compute_model_posteriors
from prmdb.errors import QuestionError, RefusedError, format_list
from prmdb.options import InferenceOptions, QueryModifiers, check_integer
from prmdb.output.destinations.base import FORMAT_VERSION, Destination, Run
from prmdb.output.destinations.selection import open_destination
from prmdb.output.fingerprints import compute_digest, compute_fingerprints
from prmdb.output.model_dependencies import find_model_dependencies
from prmdb.output.result import Result
from prmdb.session import Project
from prmdb.source.base import Source
from prmdb.source.file_listing import is_same_file
from prmdb.source.tables import SourceTable
from prmdb.source.transactions import IsolatedSource
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.publish import PublishedView


def run_infer(
    project: Project,
    modifiers: QueryModifiers,
    options: InferenceOptions,
    out: str | Path | None = None,
    schema: str = "posterior",
    live: bool = False,
    overwrite: bool = False,
    factors: bool = False,
    draw_count: int | None = None,
) -> Result:
    """Compute every posterior, publish the views in `schema`, and return a summary of each view.

    Args:
        out: The DuckDB file or the directory to publish in. If None, the project chooses the destination.
        live: Publish views that recompute from the source's tables, instead of stored results.
        overwrite: Replace existing objects that prmdb cannot verify as its own unedited output.
        factors: Also publish the factor of each attribute.
        draw_count: Also publish this many joint worlds.
    """
    if draw_count is not None:
        check_integer("draws", draw_count, example=1000)
    if live and (factors or draw_count):
        option = format_option("factors", True) if factors else format_option("draws", draw_count)
        problem = f"{option} stores rows, which would not follow the tables as live views do"
        fix = f"publish them in a second run, with another {quote_option('schema')}"
        raise QuestionError(format_option("live"), problem, fix)
    model, writes_to_source = project.model, out is None or is_same_file(out, project.table_source)
    with (
        project.connect_source(options, write=writes_to_source, hold_snapshot=True, allow_spark=True) as source,
        open_destination(project.model, source, out, schema, write=True) as destination,
    ):
        if live and source.catalog is None:
            problem = "live views are DuckDB's SQL, and read the tables in place, so those must be in DuckDB"
            fix = f"load the tables into a DuckDB file, or leave out {format_option('live', True)}"
            raise RefusedError(format_option("live"), f"{problem}, and the source is {source.description}", fix)
        if overwrite:
            destination.enable_overwrite()
        destination.check_replaceable()
        tables = project.release_snapshot(source)
        if live:
            _check_live_views_supported(source, destination, tables)
        # Fingerprints are computed first, so that a concurrent write during the run marks the results as stale.
        dependencies = find_model_dependencies(source, model.text)
        table_fingerprints = {} if live else compute_fingerprints(source.database, [*tables, *dependencies.tables])
        posteriors = compute_model_posteriors(source, model, modifiers, options, live, factors, draw_count)
        run = Run(
            created_at=datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S"),
            model=str(model.identity_path.resolve()),
            method=posteriors.method,
            variables=int(posteriors.variable_count),
            live=live,
            format_version=FORMAT_VERSION,
            duckdb_version=destination.fetch_duckdb_version(),
            model_from_here=destination.get_portable_model_path(),
            model_fingerprint=compute_digest(model.text) if live else dependencies.fingerprint,
            options=json.dumps(options.to_dict(), default=str),
            edits=json.dumps(modifiers._asdict(), ensure_ascii=False),
            table_fingerprints=json.dumps(
                {name: fingerprint._asdict() for name, fingerprint in table_fingerprints.items()}, ensure_ascii=False
            ),
            views=json.dumps(destination.get_view_names([*posteriors.classes, *posteriors.tables]), ensure_ascii=False),
        )
        views = destination.publish_results(
            posteriors.classes, posteriors.log_evidence, run, posteriors.tables, posteriors.live_plan
        )
        is_uncommitted = isinstance(source, IsolatedSource) and destination.is_source
    columns: dict[str, list] = {
        "view": [destination.format_view_name(view.name) for view in views],
        "rows": [view.row_count for view in views],
        "method": [view.method for view in views],
    }
    class_names = [result.name for result in posteriors.classes] + [table.name for table in posteriors.tables]
    notes = [*posteriors.notes, *_generate_rename_notes(destination, class_names, views[1:-1]), *destination.notes]
    notes += _generate_usage_notes(destination, live, is_uncommitted)
    return Result(columns, tuple(notes))


def _check_live_views_supported(source: Source, destination: Destination, tables: Sequence[SourceTable]) -> None:
    """Raise `RefusedError` unless a view stored in `destination` can refer to each of `tables`."""
    if not destination.is_source:
        raise RefusedError(
            format_option("live"),
            "live views must be in the same database as the tables",
            f"leave out {quote_option('out')} or {format_option('live', True)}",
        )
    for table in tables:
        relation = table.stored_relation
        if relation.catalog != source.catalog:
            problem = f"{table.name} is temporary or in another database, so a stored view cannot refer to it"
            raise RefusedError(
                format_option("live"),
                problem,
                f"copy it into {source.catalog}, or leave out {format_option('live', True)}",
            )
        if relation.db.lower() == str(source.catalog).lower():
            problem = f"a stored view cannot distinguish the schema of {table.name} from the database of the same name"
            raise RefusedError(
                format_option("live"), problem, f"rename the file, or leave out {format_option('live', True)}"
            )


def _generate_rename_notes(
    destination: Destination, class_names: Sequence[str], views: Sequence[PublishedView]
) -> Iterator[str]:
    """Yield a note for each view or column that had to be renamed, and for obsolete columns kept as NULL."""
    for name, view in zip(class_names, views, strict=True):
        view_name = destination.format_view_name(view.name)
        if view.name.lower() != name.lower():
            yield f"The class {name} is in {view_name}, as its own name was taken or too long."
        for column, description in view.renamed_columns.items():
            yield (f"In {view_name}, {description} is the column {column}, as its usual name was taken or too long.")
        if view.nulled_columns:
            columns = format_list(view.nulled_columns)
            yield f"In {view_name}, {columns} stay as NULL: a view with dependents cannot drop a column."


def _generate_usage_notes(destination: Destination, live: bool, is_uncommitted: bool) -> Iterator[str]:
    yield f"Wrote {'live views' if live else 'the results'} to {destination.describe_results()}."
    if is_uncommitted:
        yield "They are part of the connection's open transaction: commit it to keep them."
    yield f"Read them with: {destination.format_read_command()}"
