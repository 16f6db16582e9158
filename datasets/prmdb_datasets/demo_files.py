"""Writing a demo's files without overwriting the user's, and querying its tables and results."""

import os
from pathlib import Path
from typing import NamedTuple

from prmdb.errors import DatabaseError, DataError, QuestionError, suggest_name
from prmdb.output.formats import format_csv
from prmdb.output.result import Result
from prmdb_datasets.demos import Demo
from prmdb_datasets.storing import is_generated_by
from prmdb_sql import build, connect
from prmdb_sql.atomic_write import write_atomically
from prmdb_sql.option_names import format_option


class DemoFiles(NamedTuple):
    """The paths of a demo. `auxiliary_files` are its SQL and scenario files, and `is_new` is whether the database was
    just generated.
    """

    model: Path
    database: Path
    auxiliary_files: list[Path]
    is_new: bool


def write_demo(demo: Demo, directory: Path, size: int | None = None, overwrite: bool = False) -> DemoFiles:
    """Write the missing files of `demo` to `directory`. An existing file of the same name must match the demo's.

    `overwrite` restores the model, SQL and scenario files. The database holds source tables, and is never replaced.
    """
    model, database = directory / demo.model.name, directory / demo.model.with_suffix(".duckdb").name
    if os.path.lexists(directory) and not directory.is_dir():
        raise DataError(str(directory), "this is not a directory", "specify a directory for the demo's files")
    contents = {
        model: demo.read_model(),
        **{directory / query_file.name: query_file.read_bytes() for query_file in demo.list_query_files()},
    }
    for path, content in contents.items():
        _check_file_unmodified(path, content, "this file differs from the demo's", overwrite)
    if has_database := os.path.lexists(database):
        _check_database_origin(demo, database, size)
    else:
        demo.generate(database, size or demo.default_size)
    if demo.scenario_query:
        query_path = directory / demo.scenario_query
        scenarios_path = query_path.with_suffix(".csv")
        contents[scenarios_path] = "".join(format_csv(run_demo_query(database, contents[query_path].decode()))).encode()
        _check_file_unmodified(
            scenarios_path,
            contents[scenarios_path],
            f"this file differs from what {query_path.name} now gives",
            overwrite,
        )
    for path, content in contents.items():
        if not path.exists() or path.read_bytes() != content:
            with write_atomically(path) as draft:
                draft.write_bytes(content)
    return DemoFiles(model, database, sorted(contents.keys() - {model}), is_new=not has_database)


def run_demo_query(path: Path, query: str, team: str | None = None) -> Result:
    """Run a demo's trusted `query` on the DuckDB file `path`, with the SQL variable `team` set."""
    with connect.open_memory_database() as database:
        connect.attach_database(database, path, "demo", write=False)
        connect.use_catalog(database, "demo")
        database.execute(build.template("SET VARIABLE team = $team", team=build.literal(team)))
        names, rows = database.get_column_types(statement := build.template(query)), database.fetch_rows(statement)
    return Result({name: [row[index] for row in rows] for index, name in enumerate(names)})


def check_team(database: Path, team: str) -> None:
    teams = list(run_demo_query(database, "SELECT name FROM team ORDER BY name").columns["name"])
    if team not in teams:
        raise QuestionError(format_option("team"), f"the league has no team {team}", suggest_name(team, teams))


def _check_file_unmodified(path: Path, content: bytes, problem: str, overwrite: bool) -> None:
    if os.path.lexists(path) and not (path.is_file() and (overwrite or path.read_bytes() == content)):
        raise DataError(
            str(path),
            problem,
            f"it was not modified; choose another directory, or add {format_option('overwrite', True)}",
        )


def _check_database_origin(demo: Demo, database: Path, size: int | None) -> None:
    """Raise `DataError` unless the generator of `demo` wrote `database`, with this `size` if one is given."""
    try:
        if not is_generated_by(database, demo.model.stem):
            raise _make_conflict_error(database, "this database is not the demo's")
        if size and not is_generated_by(database, demo.model.stem, **{demo.size_parameter: size}):
            raise _make_conflict_error(database, f"this database was made with another number of {demo.size_parameter}")
    except DatabaseError as error:
        raise _make_conflict_error(database, error.problem) from None


def _make_conflict_error(path: Path, problem: str) -> DataError:
    return DataError(str(path), problem, "it was not modified; choose another directory, or move the file")
