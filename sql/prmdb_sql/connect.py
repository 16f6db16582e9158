"""Opening a DuckDB connection that prmdb owns, and attaching database files to it."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.errors import DatabaseError, LockedFileError, OutOfMemoryError, SqliteFileError, UnknownFormatError
from prmdb_sql.instances import open_instance
from prmdb_sql.memory_limits import parse_memory_limit, subtract_headroom
from prmdb_sql.option_names import format_option, quote_option

# New files use the oldest storage format that holds views and comments, so that any client since then reads them.
STORAGE_VERSION = "v1.0.0"
_RESERVED_CATALOGS = ("main", "memory", "system", "temp")
# The part of a memory limit that DuckDB's allocator may retain once freed. The default is 128 MiB for each thread.
_RETAINED_FRACTION = 1 / 64


@contextmanager
def open_memory_database(memory_limit: str | None = None, threads: int | None = None) -> Iterator[Database]:
    """Yield an empty in-memory database, which spills to a temporary directory that is removed on exit."""
    limits = _build_limit_settings(memory_limit, threads)
    with tempfile.TemporaryDirectory(prefix="prmdb-") as spill_directory, open_instance(limits) as database:
        database.set_option("temp_directory", spill_directory)
        database.set_option("SESSION enable_progress_bar", False)
        if memory_limit is not None:
            limit_bytes = parse_memory_limit(memory_limit)
            database.limit_memory(subtract_headroom(limit_bytes, limit_bytes), limit_bytes)
        yield database


def _build_limit_settings(memory_limit: str | None, threads: int | None) -> dict[str, str | int]:
    limits: dict[str, str | int] = {}
    if memory_limit is not None:
        limit_bytes = parse_memory_limit(memory_limit)
        limits["memory_limit"] = f"{limit_bytes}B"
        for name in ("allocator_flush_threshold", "allocator_bulk_deallocation_flush_threshold"):
            limits[name] = f"{int(_RETAINED_FRACTION * limit_bytes)}B"
    if threads is not None:
        if not isinstance(threads, int) or not 1 <= threads <= 4096:
            raise DatabaseError(
                format_option("threads"), f"cannot run {threads!r} threads", "use an integer from 1 to 4096"
            )
        limits["threads"] = int(threads)
    return limits


def get_catalog_name(path: Path) -> str:
    """Return the catalog name that a DuckDB client gives the file `path`, which SQL written for that file may use."""
    stem = path.name.lstrip(".").split(".")[0]
    return f"{stem}_db" if stem.lower() in _RESERVED_CATALOGS else stem


def attach_database(database: Database, path: Path, catalog: str, write: bool, **options: build.Scalar) -> None:
    """Attach the DuckDB file `path` as `catalog`, read-only unless `write`. `options` are further ATTACH options."""
    attach_options = [
        _build_attach_option(name, value)
        for name, value in {"type": "duckdb", "read_only": not write, **options}.items()
    ]
    file = exp.Alias(this=build.literal(str(path.resolve())), alias=build.identifier(catalog))
    try:
        database.execute(exp.Attach(this=file, expressions=attach_options))
    except OutOfMemoryError:
        raise
    except DatabaseError as error:
        raise _translate_attach_error(path, error.problem) from None


def detach_database(database: Database, catalog: str) -> None:
    database.execute(exp.Detach(this=build.identifier(catalog)))


def use_catalog(database: Database, catalog: str) -> None:
    database.execute(exp.Use(this=build.table("main", catalog)))


def _build_attach_option(name: str, value: build.Scalar) -> build.SqlExpr:
    return exp.AttachOption(this=exp.Var(this=name), expression=build.literal(value))


def _translate_attach_error(path: Path, message: str) -> DatabaseError:
    location = str(path)
    if "file handle conflict" in message:
        fix = "close that connection, or pass it to prmdb: prmdb.open(model, db=connection)"
        return LockedFileError(location, "the file is locked by another connection in this process", fix)
    # Read only now: closing a file drops every lock that this process holds on it.
    with suppress(OSError), path.open("rb") as file:
        if file.read(15) == b"SQLite format 3":
            problem = "this is not a DuckDB database but a SQLite one, which prmdb only reads"
            return SqliteFileError(location, problem, "name a file such as results.duckdb")
    if "Could not set lock" in message or "used by another process" in message:
        holder = re.search(r"lock is held in (.+?\(PID \d+\))", message)
        problem = f"the file is locked by {holder[1] if holder else 'another program'}"
        return LockedFileError(location, problem, "close that program's connection, then try again")
    if "Permission denied" in message or "Read-only file system" in message:
        return DatabaseError(
            location,
            "permission denied",
            f"change its permissions, or write results elsewhere with {quote_option('out')}",
        )
    if "not a valid DuckDB database" not in message:
        return DatabaseError(location, f"cannot be opened: {message}", "check that it is an intact DuckDB file")
    return UnknownFormatError(location, "this is not a DuckDB database", "name an intact DuckDB file")
