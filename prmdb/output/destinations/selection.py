"""Selection of the database or directory in which posteriors are stored."""

import os
from pathlib import Path

from prmdb.model.spec import ModelSpec
from prmdb.output.destinations.base import Destination
from prmdb.output.destinations.duckdb import DuckdbDestination
from prmdb.source.open_source import Source
lazy from prmdb.output.destinations.parquet import ParquetDestination
lazy from prmdb.output.destinations.postgres import PostgresDestination
lazy from prmdb.output.destinations.spark import SparkDestination


def open_destination(model: ModelSpec, source: Source, out: str | Path | None, schema: str, write: bool) -> Destination:
    """Return the destination of the posteriors of `model`.

    It is the source itself if that is Spark, or if it is DuckDB or PostgreSQL and `out` is None. Otherwise it is a
    directory of Parquet files if `out` names a directory, or else a DuckDB file.
    """
    path = None if out is None else Path(out).expanduser()
    if source.is_remote:
        return SparkDestination(source, model.identity_path, model.text, path, schema)
    if source.address and out is None:
        return PostgresDestination(source, source.address, model.identity_path, model.text, schema)
    if out and path and _names_directory(os.fspath(out), path):
        return ParquetDestination(source, model, path, schema)
    return DuckdbDestination(source, model.identity_path, path, schema, write)


def _names_directory(text: str, path: Path) -> bool:
    """Return whether `path` is a directory, or does not exist and its `text` ends in a separator."""
    return path.is_dir() if path.exists() else text.endswith(("/", os.sep))
