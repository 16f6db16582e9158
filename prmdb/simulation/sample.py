"""The `sample` command: one world drawn from the posterior, written as a new DuckDB file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from prmdb.arrays import concat_ints
from prmdb.engines.settings import resolve_settings
from prmdb.errors import DatabaseError, DataError, QuestionError
from prmdb.ir.graph import QueryTarget
from prmdb.model.spec import GenericFill
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.overwrite import OutputFile, check_not_project_input
from prmdb.output.result import Result
from prmdb.planner.planner import reject_sql_executor
from prmdb.session import Project, compile_query
from prmdb.simulation.cells import list_uncertain_variables
from prmdb.simulation.extended_tables import find_extended_table
from prmdb.simulation.imputation import ImputedTable, WorldImputer
from prmdb.simulation.worlds import WorldSampler, ground_targets
from prmdb.skeleton.classes import ModelClass
from prmdb.source.file_listing import TABLE_FILE_SUFFIXES
from prmdb.source.open_source import Source
from prmdb.source.tables import SourceTable
from prmdb.source.transactions import get_catalog_database
from prmdb_sql import catalog, connect, results
from prmdb_sql.atomic_write import attach_new_file, remove_wal
from prmdb_sql.database import Database
from prmdb_sql.errors import LockedFileError
from prmdb_sql.external_tables import is_unique_key
from prmdb_sql.key_comments import TableKey
from prmdb_sql.option_names import format_option
from prmdb_sql.table_loader import TableName, TableSpec, create_tables
from prmdb_sql.views import deduplicate_names

SAMPLE_TABLE_COMMENT = "Made by prmdb sample"


def run_sample(
    project: Project, modifiers: QueryModifiers, options: InferenceOptions, out: Path, overwrite: bool = False
) -> Result:
    """Draw one world, write the source's tables with its values imputed to `out`, and summarize each table."""
    reject_sql_executor(options, "sample")
    out, settings = Path(out).expanduser(), resolve_settings(options)
    check_not_project_input(project, out)
    file = OutputFile(out, overwrite, _may_be_sample, _compute_checksum)
    _check_destination(file)
    with project.connect_source(options, hold_snapshot=True) as source:
        if source.database.has_caller_transaction():
            problem = "another file cannot be written while the connection is in a transaction"
            raise DatabaseError(format_option("out", out), problem, "commit or roll back first")
        query, notes = compile_query(source, project.model, modifiers), list[str]()
        tables = _list_source_tables(source, notes)
        source.release_snapshot()
        templates = [*query.compiled_model.attributes.values(), *query.compiled_model.foreign_key_templates.values()]
        model = ground_targets(
            query, [QueryTarget(template.name, template, None) for template in templates], True, settings
        )
        uncertain_variables = (
            list_uncertain_variables(model.get_cells(template, np.arange(model.get_row_table(template).row_count)))
            for template in templates
        )
        sampler = WorldSampler(model, concat_ints(*uncertain_variables), True)
        imputer = WorldImputer(query, model, sampler.variables, sampler.draw_worlds(1))
        options.progress("writing the tables", 0.0)
        output_tables = list(_impute_tables(source, tables, list(query.skeleton.classes.values()), imputer, notes))
        _write_database(source.database, [table for table, _ in output_tables], file)
    columns: dict[str, list] = {
        "table": [".".join(table.name).removeprefix("main.") for table, _ in output_tables],
        "rows": [imputed.row_count for _, imputed in output_tables],
        "filled": [imputed.imputed_cell_count for _, imputed in output_tables],
    }
    if any(isinstance(fill, GenericFill) for slot in query.skeleton.slots for fill in slot.get_fills()):
        is_recursive = model.grounding and model.grounding.error_bounds
        recursion_remark = ", and a recursive model has infinitely many" if is_recursive else ""
        notes.append(f"Generic instances are summed out and not written: they have no rows{recursion_remark}.")
    method_description = "drawn exactly" if sampler.is_exact else "from the sampler"
    method_description = "from the Gaussian at the mode" if sampler.is_approximate else method_description
    return Result(
        columns,
        (
            *(note for _, imputed in output_tables for note in imputed.notes),
            *notes,
            f"Wrote one world, {method_description}, to {out}.",
        ),
    )


def _check_destination(file: OutputFile) -> None:
    location = format_option("out", file.path)
    if file.path.suffix.lower() in (*TABLE_FILE_SUFFIXES, ".json", ".txt"):
        raise QuestionError(location, "a sample is a DuckDB file", "use a file name such as world.duckdb")
    _check_unlocked(file.path)
    file.check_replaceable()


@contextmanager
def _open_sample(path: Path) -> Iterator[Database | None]:
    """Yield a database with `path` attached as `sample`, or None if it is not a DuckDB file. Raise if it is locked."""
    with connect.open_memory_database() as database:
        try:
            connect.attach_database(database, path, "sample", write=False)
        except LockedFileError:
            raise
        except DatabaseError:
            yield None
        else:
            yield database


def _check_unlocked(path: Path) -> None:
    if path.exists():
        with _open_sample(path):
            pass


def _may_be_sample(path: Path) -> bool:
    with _open_sample(path) as database:
        entries = catalog.list_entries(database) if database else []
        return {entry.comment for entry in entries} == {SAMPLE_TABLE_COMMENT}


def _compute_checksum(path: Path) -> str:
    """Hash the database's content, as its bytes can change when a client only opens it."""
    with _open_sample(path) as database:
        return results.compute_database_checksum(database, "sample") if database else "not a database"


def _list_source_tables(source: Source, notes: list[str]) -> list[SourceTable]:
    """Return the source's tables, except the output of `infer` and the unused tables of other databases.

    Appends to `notes` for each table that cannot be read and each unused view that is copied as a table.
    """
    used_names = {table.name for table in source.loaded_tables}
    entries = (
        {entry[:3]: entry for entry in catalog.list_entries(get_catalog_database(source))} if source.catalog else {}
    )
    tables = []
    for name in source.list_table_names():
        try:
            table = source.get_table(name)
        except DataError as error:
            notes.append(f"{name} is left out, as it cannot be read: {error.problem}")
            continue
        assert table
        relation = table.stored_relation
        entry = entries.get((relation.catalog, relation.db, relation.name))
        is_infer_output = entry and (entry.comment or "").startswith("Made by prmdb infer")
        if name in used_names or not entry or (entry.catalog == source.catalog and not is_infer_output):
            tables.append(table)
            if entry and entry.kind == "VIEW" and name not in used_names:
                notes.append(f"The view {name} is a table of the rows that it has in the source.")
    return tables


def _get_output_name(source: Source, table: SourceTable) -> TableName:
    """Return the (schema, table) name of `table` in the output file."""
    if table.schema:
        return (table.schema, table.name.split(f"{table.schema}.", 1)[-1])
    base_name = table.stored_relation.name if source.catalog else table.name
    return ("main" if table.name == base_name else table.name.removesuffix(f".{base_name}"), base_name)


def _find_table_name(source: Source, model_class: ModelClass, imputer: WorldImputer) -> str | None:
    """Return the name of the source table that stores the rows and the observations of `model_class`, if one does."""
    if model_class.table:
        return model_class.table.name
    table = find_extended_table(source, model_class)
    return table.name if table and imputer.get_filled_columns(model_class) <= table.columns.keys() else None


def _impute_tables(
    source: Source,
    tables: Sequence[SourceTable],
    model_classes: Sequence[ModelClass],
    imputer: WorldImputer,
    notes: list[str],
) -> Iterator[tuple[TableSpec, ImputedTable]]:
    """Yield the definition and the imputed rows of each of `tables`, and of each class with no source table."""
    names = {table.name: _get_output_name(source, table) for table in tables}
    table_names = {model_class: _find_table_name(source, model_class, imputer) for model_class in model_classes}
    for table in tables:
        table_classes = [model_class for model_class in model_classes if table_names[model_class] == table.name]
        imputed = imputer.impute_table(table.name, table.relation, table.columns, table_classes)
        keys = tuple(
            TableKey(key.columns, names[key.target], key.target_columns)
            for key in table.foreign_keys
            if key.target in names
        )
        has_key = table.is_primary_key_valid or is_unique_key(source.database, table.relation, table.primary_key)
        primary_key = table.primary_key if has_key else ()
        yield (
            TableSpec(names[table.name], imputed.temp_table, imputed.column_types, primary_key, keys, table.not_null),
            imputed,
        )
    used_names = [name for schema, name in names.values() if schema == "main"]
    for model_class in model_classes:
        if table_names[model_class] not in names and (relation := model_class.get_declared_relation()):
            used_names.append(name := deduplicate_names([*used_names, model_class.name])[-1])
            notes += (
                [f"The class {model_class.name} is the table {name}, as its name was taken."]
                if name != model_class.name
                else []
            )
            imputed = imputer.impute_table(name, relation.table_expression, relation.columns, [model_class])
            yield TableSpec(("main", name), imputed.temp_table, imputed.column_types, relation.key), imputed


def _write_database(database: Database, tables: Sequence[TableSpec], file: OutputFile) -> None:
    """Write `tables` to a new DuckDB file, which atomically replaces `file`."""
    with file.open_temp_path() as temp_path:
        attach_new_file(database, temp_path, catalog_name := database.generate_name())
        try:
            create_tables(database, catalog_name, tables, SAMPLE_TABLE_COMMENT)
        except BaseException:
            with suppress(DatabaseError):
                connect.detach_database(database, catalog_name)
            raise
        connect.detach_database(database, catalog_name)
        _check_unlocked(file.path)
    remove_wal(file.path)
