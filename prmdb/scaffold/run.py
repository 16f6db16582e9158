"""Entry point of `init`: profiles the tables and writes a model file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from prmdb.errors import DataError, QuestionError, SeveralErrors
from prmdb.model.yaml_writer import format_scalar
from prmdb.options import InferenceOptions
from prmdb.output.model_files import ModelFile
from prmdb.output.overwrite import check_not_source_file
from prmdb.output.result import Result
from prmdb.scaffold.name_heuristics import is_key_name
from prmdb.scaffold.profiles import TableProfile, profile_table
from prmdb.scaffold.starter_model import generate_starter_model
from prmdb.scaffold.template_binding import bind_template
from prmdb.scaffold.templates import load_template
from prmdb.skeleton.relations import find_table
from prmdb.source.open_source import DbArgument, Source, open_source
from prmdb.source.transactions import get_catalog_database
from prmdb_sql import catalog, publish, results
from prmdb_sql.option_names import format_option, quote_option
lazy from prmdb.scaffold.prediction.search import SearchRequest
lazy from prmdb.scaffold.prediction.writer import generate_prediction_model


class _KeyNameMatcher:
    """A container that holds every key-like column name."""

    def __contains__(self, name: object) -> bool:
        return is_key_name(str(name))


def init_model(
    db: DbArgument,
    output_path: Path,
    template_name: str | None,
    tables: Sequence[str],
    columns: Mapping[str, str],
    options: InferenceOptions,
    overwrite: bool = False,
    encoding: str | None = None,
    target: str | None = None,
    required: Sequence[str] = (),
    banned: Sequence[str] = (),
) -> Result:
    """Write a starter model of `db`, a model that predicts `target`, or the template `template_name`, to `output_path`.

    Args:
        tables: The tables to read; all of them if empty.
        columns: A column name or SQL expression for some of the template's roles.
        target: The column to predict, as `TABLE.COLUMN`.
        required: Expressions that must be parents of `target`.
        banned: Tables, columns, references and expressions that no parent of `target` may read.
    """
    if target is not None and template_name is not None:
        raise QuestionError(
            format_option("target"),
            "a template has outcomes of its own",
            f"leave out {quote_option('target')} or {quote_option('template')}",
        )
    if target is None and (required or banned):
        option = "require" if required else "ban"
        raise QuestionError(
            format_option(option),
            "it applies only to the parents of a target",
            f"add {quote_option('target')}, or leave out {quote_option(option)}",
        )
    if columns and template_name is None:
        raise QuestionError(
            format_option("column"),
            "only a template has roles",
            f"add {quote_option('template')}, or leave out {quote_option('column')}",
        )
    template = None if template_name is None else load_template(template_name)
    if not isinstance(columns, Mapping) or not all(isinstance(item, str) for pair in columns.items() for item in pair):
        raise QuestionError(
            "column", "expected a mapping from role names to strings", 'write it as in {"home": "HomeTeam"}'
        )
    check_not_source_file(output_path, db)
    model_file = ModelFile("init", output_path, f"choose some of the tables with {quote_option('table')}", overwrite)
    notes: list[str] = []
    with open_source(
        db,
        memory_limit=options.memory_limit,
        threads=options.threads,
        identifier_columns=_KeyNameMatcher(),
        encoding=encoding,
    ) as source:
        profiles = _profile_tables(source, tables, notes, options)
        source.release_snapshot()
        options.progress("drafting the model", 0.0)
        if template:
            overrides = {role.lower(): text for role, text in columns.items()}
            generated = bind_template(source.database, template, profiles, overrides, output_path)
        elif target is not None:
            request = SearchRequest(target, required, banned)
            generated = generate_prediction_model(source, profiles, request, output_path, options)
        else:
            generated = generate_starter_model(source.database, profiles, output_path)
        model_file.write_model(
            "\n".join(
                [
                    *generated.header_lines,
                    "",
                    *_format_database_lines(source, db, output_path),
                    *([f"encoding: {format_scalar(encoding)}", ""] if encoding else []),
                    *generated.body_lines,
                    "",
                    "",
                ]
            )
        )
    next_steps = "\n  ".join([f"Wrote {output_path}. Next:", *generated.commands])
    return generated.summary._replace(notes=(*notes, *generated.summary.notes, next_steps))


def _profile_tables(
    source: Source, requested_names: Sequence[str], notes: list[str], options: InferenceOptions
) -> dict[str, TableProfile]:
    """Profile `requested_names`, or all user tables if it is empty. An unreadable table that was not requested is
    skipped, with a note.
    """
    names, profiles, errors_by_table = requested_names or _list_user_tables(source), {}, {}
    for index, name in enumerate(names):
        options.progress("reading the tables", index / len(names))
        try:
            table = find_table(source, name, format_option("table"))
            profiles[table.name] = profile_table(source.database, table)
        except DataError as error:
            errors_by_table[name] = error
    if errors := list(errors_by_table.values()) if requested_names or not profiles else []:
        raise SeveralErrors(errors) if errors[1:] else errors[0]
    if not profiles:
        raise DataError(
            source.description,
            "there are no tables to read",
            f"set {quote_option('db')} to a database, file or directory that has tables",
        )
    notes += (f"{name} is left out, as it cannot be read: {error}" for name, error in errors_by_table.items())
    return profiles


def _list_user_tables(source: Source) -> list[str]:
    """Return the names of all tables in `source`, except the results that prmdb wrote."""
    entries = catalog.list_entries(get_catalog_database(source)) if source.catalog else []
    result_relations = {
        entry.relation
        for entry in entries
        if (entry.comment or "").startswith((publish.MARKER_PREFIX, results.RESULT_MARKER))
    }

    def is_result_table(name: str) -> bool:
        try:
            return (
                bool(result_relations)
                and find_table(source, name, format_option("db")).stored_relation in result_relations
            )
        except DataError:
            return False

    return [name for name in source.list_table_names() if not is_result_table(name)]


def _format_database_lines(source: Source, db: DbArgument, output_path: Path) -> list[str]:
    if source.address:
        return ["# A password goes in PGPASSWORD or ~/.pgpass.", f"database: {format_scalar(source.description)}", ""]
    if source.path is None:
        return ["# The tables were given in Python: pass them to prmdb.open as db.", ""]
    # Resolve only the directory: the table of a symlinked file is named after the symlink, not its target.
    path, output_directory = source.path.parent.resolve() / source.path.name, output_path.parent.resolve()
    is_relative = path.is_relative_to(output_directory) or not Path(str(db)).expanduser().is_absolute()
    path_text = Path(os.path.relpath(path, output_directory) if is_relative else path).as_posix()
    return [f"database: {format_scalar(f'./{path_text}' if path_text.startswith('~') else path_text)}", ""]
