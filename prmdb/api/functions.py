"""The module-level API: functions that open, generate or import a model."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from prmdb.api.budgeting import enforce_limits
from prmdb.api.gc_threshold import raise_gc_threshold
from prmdb.api.keywords import (
    Limits,
    Strings,
    parse_keywords,
    parse_optional_string,
    parse_path,
    parse_string,
    parse_strings,
)
from prmdb.api.model import OpenModel
from prmdb.errors import QuestionError, suggest_name
from prmdb.model.json_schema import read_json_schema
from prmdb.model.loader import load_model
from prmdb.options import check_integer
from prmdb.output.result import convert_to_frame
from prmdb.session import Project
from prmdb.source.open_source import DbArgument
lazy from prmdb.commands.import_model import MODEL_FILE_NAME, run_import
lazy from prmdb.commands.memory_models import parse_project
lazy from prmdb.scaffold.run import init_model
lazy from prmdb_datasets.demo_files import write_demo
lazy from prmdb_datasets.demos import DEMOS


@raise_gc_threshold()
def open(model: str | Path, db: DbArgument = None, *, encoding: str | None = None) -> OpenModel:
    """Load the model file `model`.

    `db` overrides the model's `database`. It is a DuckDB, SQLite, CSV, Parquet or Excel file, a directory or glob of
    files, a PostgreSQL or sc:// address, a DuckDB connection, a SparkSession, or a mapping from table names to pandas
    frames, Polars frames or Arrow tables. `encoding` overrides the detected encoding of CSV tables and scenarios.
    """
    return OpenModel(Project(load_model(parse_path("model", model), prefer_libyaml=True), db, encoding))


@raise_gc_threshold()
def from_yaml(text: str, db: DbArgument = None, *, encoding: str | None = None) -> OpenModel:
    """Load a model from its YAML `text`, whose relative paths start at the working directory.

    `db` and `encoding` are as for `open`.
    """
    return OpenModel(parse_project(parse_string("text", text), db, encoding))


@enforce_limits
def init(
    db: DbArgument,
    template: str | None = None,
    *,
    out: str | Path = "model.yaml",
    table: Strings = (),
    column: Mapping[str, str] | None = None,
    target: str | None = None,
    require: Strings = (),
    ban: Strings = (),
    overwrite: bool = False,
    encoding: str | None = None,
    **limits: Unpack[Limits],
) -> pd.DataFrame:
    """Generate a model of the tables in `db`, write it to `out`, and return a summary of its classes.

    `template` is the name of a built-in model. `table` restricts the tables to read, and `column` maps a template's
    roles to columns, as in {"home": "HomeTeam"}. `overwrite` replaces a file that was edited.

    With `target`, a column as "TABLE.COLUMN", the model predicts that column, and the summary lists its parents.
    `require` has expressions that must be among them, and `ban` tables, columns or references that they must not read.
    """
    _, options = parse_keywords(limits, Limits)
    return convert_to_frame(
        init_model(
            db,
            parse_path("out", out),
            template,
            parse_strings("table", table),
            column or {},
            options,
            overwrite,
            encoding,
            parse_optional_string("target", target),
            parse_strings("require", require),
            parse_strings("ban", ban),
        )
    )


@raise_gc_threshold()
def import_model(
    file: str | Path,
    out: str | Path,
    *,
    system: str | None = None,
    classpath: str | Path | Iterable[str | Path] = (),
    as_rows: bool = False,
    overwrite: bool = False,
    encoding: str | None = None,
) -> OpenModel:
    """Convert an O3PRM or network file to `model.yaml` and its tables in the directory `out`, and open the model.

    For O3PRM, `system` selects the system that defines the rows, and `classpath` lists the directories of imports.
    For UAI, `as_rows` makes each variable a row instead of an attribute.
    """
    entries = classpath if isinstance(classpath, Iterable) and not isinstance(classpath, str) else [classpath]
    directories = [parse_path("classpath", entry) for entry in entries]
    run_import(
        parse_path("file", file),
        parse_path("out", out),
        parse_optional_string("system", system),
        directories,
        as_rows,
        overwrite,
        encoding,
    )
    return open(parse_path("out", out) / MODEL_FILE_NAME)


def demo(name: str, folder: str | Path | None = None, *, size: int | None = None, overwrite: bool = False) -> OpenModel:
    """Write a demo's model and generated tables to the directory `folder`, by default `name`, and open the model.

    `name` is one that `prmdb demo` accepts, such as "university". `size` is the number of students, teams and so on.
    """
    if parse_string("name", name) not in DEMOS:
        raise QuestionError("name", f"there is no demo {name}", suggest_name(name, DEMOS))
    if size is not None:
        check_integer("size", size, minimum=2)
    return open(write_demo(DEMOS[name], parse_path("folder", folder or name), size and int(size), overwrite).model)


def schema() -> dict[str, Any]:
    """Return the JSON Schema of model files."""
    return json.loads(read_json_schema())
