"""Opens the `Source` that a `--db` value or a `db` argument identifies."""

import os
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from prmdb.errors import DatabaseError, DataError, RefusedError
from prmdb.source.base import Source as Source
from prmdb.source.duckdb_tables import create_duckdb_source
from prmdb.source.file_listing import is_glob, is_table_file, list_parts
from prmdb.source.file_tables import FileReader
from prmdb.source.files import create_file_source
from prmdb.source.frames import create_frame_source
from prmdb.source.text_files import normalize_encoding
from prmdb.source.transactions import isolate_source
from prmdb_sql import address, connect
from prmdb_sql.database import Connection, Database
from prmdb_sql.errors import SqliteFileError, UnknownFormatError
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.session_settings import use_default_settings
lazy from prmdb.source.postgres_tables import open_postgres_source
lazy from prmdb.source.spark_tables import open_spark_source
lazy from prmdb.source.sqlite_tables import open_sqlite_source

DbArgument = str | Path | Connection | Mapping[str, Any] | None

_SUPPORTED_SOURCES = (
    "a DuckDB, SQLite, CSV, Parquet or Excel file, a directory or glob of files, or a postgresql:// or sc:// address"
)
_DUCKDB_SUFFIXES = (".duckdb", ".ddb")
_SQLITE_SUFFIXES = (".sqlite", ".sqlite3", ".db3", ".s3db")
# Path() turns `://` into `:/`, and a model's `database` is joined to its directory.
_URL_PATTERN = re.compile(r"(?:^|[/\\])([a-z][a-z0-9+:]+):/", re.IGNORECASE)


@contextmanager
def open_source(
    db: DbArgument,
    *,
    memory_limit: str | None = None,
    threads: int | None = None,
    write: bool = False,
    allow_spark: bool = False,
    identifier_columns: Container[str] = (),
    encoding: str | None = None,
) -> Iterator[Source]:
    """Open `db` as a source for the duration of the block.

    Args:
        db: A path, a URL, a DuckDB connection, a Spark session, a mapping of frames, or None for no tables. A caller's
            connection keeps its settings, and stays open.
        memory_limit: DuckDB's memory limit, for a connection that prmdb opens.
        threads: DuckDB's thread count, for a connection that prmdb opens.
        write: Whether to attach a DuckDB file for writing.
        allow_spark: Whether a Spark source is accepted. Only a command that never fetches rows may set it.
        identifier_columns: The lower-case names of the CSV columns whose text must not be changed by type inference.
        encoding: The encoding of text files. If None, it is detected for each file.
    """
    encoding = None if encoding is None else normalize_encoding(encoding)
    if is_spark(db) and not allow_spark:
        fix = f"write the tables, or a part of them, as Parquet files and pass their directory to {quote_option('db')}"
        raise RefusedError(
            format_option("db"),
            "this command needs local access to the rows: on Spark, only check, query, infer, whatif and status run",
            fix,
        )
    with ExitStack() as stack:
        source: Source
        if isinstance(db, Connection):
            database = stack.enter_context(Database(db, owned=False))
            stack.enter_context(use_default_settings(database))
            source = original = create_duckdb_source(database, "the connection given", None)
            if database.has_caller_transaction():
                source = stack.enter_context(isolate_source(original))
        else:
            database = stack.enter_context(connect.open_memory_database(memory_limit, threads))
            if db is None:
                source = Source(database, "no database", {})
            elif isinstance(db, Mapping):
                source = create_frame_source(database, db)
            else:
                reader = FileReader(database, encoding, identifier_columns)
                source = stack.enter_context(_open_external_source(reader, db, write))
        source.encoding = encoding
        yield source


def is_spark(db: object) -> bool:
    if isinstance(db, str):
        return db.strip().lower().startswith("sc://")
    return any(base_type.__name__ == "SparkSession" for base_type in type(db).__mro__)


def _open_external_source(reader: FileReader, db: str | Path, write: bool) -> AbstractContextManager[Source]:
    """Open a source that is a path, a glob pattern, an address or a Spark session."""
    database = reader.database
    # The readers of other databases are slow to import.
    if is_spark(db):
        return open_spark_source(database, db)
    if address.is_postgres_address(db):
        return open_postgres_source(database, address.parse_address(str(db)))
    path = _resolve_existing_path(db)
    if path.is_dir() or is_table_file(path) or is_glob(path):
        return nullcontext(create_file_source(reader, path))
    if _has_sqlite_indicators(path):
        return open_sqlite_source(database, path)
    try:
        connect.attach_database(database, path, catalog := connect.get_catalog_name(path), write)
    except SqliteFileError:
        return open_sqlite_source(database, path)
    except UnknownFormatError:
        if path.suffix.lower() in _DUCKDB_SUFFIXES:
            raise
        fix = f"give {_SUPPORTED_SOURCES}. Rename a text table to end in .csv; convert a network with `prmdb import`"
        raise DatabaseError(str(path), "this file's format is not one that prmdb reads tables from", fix) from None
    connect.use_catalog(database, catalog)
    return nullcontext(create_duckdb_source(database, str(path), path))


def _has_sqlite_indicators(path: Path) -> bool:
    """Return whether the suffix of `path`, or a journal file next to it, indicates SQLite.

    The file is not opened, because closing it would release the locks of the caller's own connection to it.
    """
    journals = (f"{path.resolve()}-{suffix}" for suffix in ("wal", "journal"))
    return path.suffix.lower() in _SQLITE_SUFFIXES or any(map(os.path.exists, journals))


def _resolve_existing_path(db: object) -> Path:
    if not isinstance(db, str | os.PathLike):
        fix = f"give {_SUPPORTED_SOURCES}; a DuckDB connection; or frames by name, as in db={{'student': frame}}"
        raise DataError("db", f"a {type(db).__name__} is not a source of tables", fix)
    text = os.fspath(db)
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111  (these never raise)
        return Path(text).expanduser()
    # A URL may contain a password, so error messages include only its scheme.
    if url := _URL_PATTERN.search(text):
        scheme = re.split("[+:]", url[1].lower())[0]
        if scheme.startswith("postgres"):
            raise DatabaseError(
                format_option("db"), "the address is a path, or lacks a /", f"give it as text: {address.EXAMPLE_URL}"
            )
        if scheme in ("sqlite", "duckdb", "file"):
            raise DatabaseError(
                format_option("db"), f"a {scheme}:// address is not understood", "give the file's path alone"
            )
        if scheme == "sc":
            raise DatabaseError(
                format_option("db"), "Spark's address is a path, or lacks a /", "give it as text: sc://HOST:15002"
            )
        raise DatabaseError(
            format_option("db"), f"{scheme}:// addresses are not supported yet", f"give {_SUPPORTED_SOURCES}"
        )
    if re.search(r"\b(password|pwd|dbname)\s*=", text, re.IGNORECASE):
        fix = f"write it as {address.EXAMPLE_URL}, or as text such as 'host=HOST dbname=DATABASE'"
        raise DatabaseError(format_option("db"), "this is not a connection string in PostgreSQL's format", fix)
    if is_glob(pattern := Path(os.path.expanduser(text))):  # noqa: PTH111
        if not list_parts(pattern):
            raise DataError(text, "this pattern matches no CSV, Parquet or Excel file", "check the path")
        return pattern
    raise DataError(
        text or format_option("db"),
        "no such file or directory",
        f"point {quote_option('db')}, or `database` in the model, at {_SUPPORTED_SOURCES}",
    )
