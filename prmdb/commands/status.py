"""The `status` command: whether the stored results of `infer` still match the model and the data."""

import json
from collections.abc import Iterator
from pathlib import Path

from prmdb.errors import DatabaseError, StaleError, format_list
from prmdb.model.loader import load_model
from prmdb.model.spec import ModelSpec
from prmdb.options import InferenceOptions
from prmdb.output.destinations.base import Run
from prmdb.output.destinations.selection import open_destination
from prmdb.output.fingerprints import compute_digest, compute_fingerprints
from prmdb.output.model_dependencies import find_model_dependencies
from prmdb.output.result import Result
from prmdb.session import Project
from prmdb.source.base import Source
from prmdb_sql.option_names import format_option, quote_option


def run_status(
    project: Project, options: InferenceOptions, out: str | Path | None = None, schema: str = "posterior"
) -> Result:
    """Return the status of the results in `schema`.

    Raises:
        DatabaseError: If there are no stored results.
        StaleError: If the model, the tables or the published objects have changed since `infer` ran.
    """
    model = project.model
    with (
        project.connect_source(options, hold_snapshot=True, allow_spark=True) as source,
        open_destination(project.model, source, out, schema, write=False) as destination,
    ):
        run, missing_objects = destination.fetch_last_run()
        if run is None:
            fix = f"run `prmdb infer`, or give the {quote_option('out')} and {quote_option('schema')} that it had"
            raise DatabaseError(destination.description, f"there are no stored results in the schema {schema}", fix)
        changes = list(_find_model_changes(model, source, run))
        changes += _find_table_changes(source, run, destination.fetch_duckdb_version())
        changes += [f"{format_list(missing_objects)} dropped or replaced"] if missing_objects else []
    if changes:
        problem = f"the results in {schema}, from {run.created_at} UTC, are stale: {'; '.join(changes)}"
        raise StaleError(
            destination.description,
            problem,
            f"run `prmdb infer` again, with {format_option('live', True)}" if run.live else "run `prmdb infer` again",
        )
    row = {"schema": schema, "status": "live" if run.live else "current", "created_at": run.created_at}
    match_description = "the model, and follow the tables" if run.live else "the model and the data"
    notes = [f"The results in {destination.description} match {match_description}."]
    notes += [
        f"They assume {format_option(option_name, text)}"
        for option_name, texts in json.loads(run.edits).items()
        for text in texts
    ]
    return Result({name: [value] for name, value in {**row, "method": run.method}.items()}, tuple(notes))


def _find_model_changes(model: ModelSpec, source: Source, run: Run) -> Iterator[str]:
    """Compare `run` with the loaded `model` and with its file, which a Python caller may have edited since."""

    def compute_fingerprint(text: str) -> str:
        # Live views call the macros themselves, so they follow every change to those.
        return compute_digest(text) if run.live else find_model_dependencies(source, text).fingerprint

    file_text = load_model(model.path).text if model.path.is_file() else model.text
    if file_text != model.text:
        yield f"the model {model.path.name} has changed since it was opened, so open it again"
    elif (fingerprint := compute_fingerprint(model.text)) != run.model_fingerprint:
        definitions = "" if fingerprint == compute_digest(model.text) else ", or a macro or type that it uses,"
        yield f"the model {model.path.name}{definitions} has changed"


def _find_table_changes(source: Source, run: Run, duckdb_version: str) -> Iterator[str]:
    """Yield a description of each table of `run` whose fingerprint has changed or that no longer exists."""
    for name, stored_fingerprint in run.tables.items():
        if (table := source.get_table(name)) is None:
            yield f"the table {name} is gone"
            continue
        current_fingerprint = compute_fingerprints(source.database, [table])[table.name]
        if current_fingerprint.columns != stored_fingerprint.columns:
            yield f"the columns or keys of {name} have changed"
        elif current_fingerprint.rows != stored_fingerprint.rows:
            yield f"the rows of {name} went from {stored_fingerprint.rows:,} to {current_fingerprint.rows:,}"
        elif current_fingerprint.values != stored_fingerprint.values:
            order_remark = "" if table.primary_key else ", or their order,"
            version_remark = (
                "" if duckdb_version == run.duckdb_version else " (or this version of DuckDB hashes them differently)"
            )
            yield f"values in {name}{order_remark} have changed{version_remark}"
