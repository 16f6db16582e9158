"""Atomic file writes: a file is written in a locked draft directory beside its target, and then renamed."""

import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlglot import exp
lazy from filelock import FileLock

from prmdb_sql import build, connect
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.errors import DatabaseError
from prmdb_sql.option_names import quote_option

_DRAFT_PREFIX = ".prmdb-"
_LOCK_NAME = ".prmdb-draft.lock"
# A lock file exists for an instant before its process acquires the lock.
_LOCK_GRACE_SECONDS = 60


@contextmanager
def _create_draft(target: Path) -> Iterator[Path]:
    """Yield a path in a private directory beside `target`. The directory is locked until it is removed."""

    _remove_abandoned_drafts(target)
    with (
        tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=target.parent) as directory,
        FileLock(Path(directory, _LOCK_NAME)),
    ):
        yield Path(directory, target.name)


def _remove_abandoned_drafts(target: Path) -> None:
    """Remove the draft directories beside `target` whose process has died, which releases its lock."""

    for directory in target.parent.glob(f"{_DRAFT_PREFIX}*/"):
        # filelock.Timeout is an OSError, and means that the draft is still being written.
        with suppress(OSError):
            names = {entry.name for entry in directory.iterdir()}
            if _LOCK_NAME not in names:
                is_draft = target.name in names and names <= {target.name, f"{target.name}.wal"}
            else:
                is_draft = len(names) > 1 or time.time() - directory.stat().st_mtime > _LOCK_GRACE_SECONDS
            if is_draft and not directory.is_symlink():
                with FileLock(directory / _LOCK_NAME, blocking=False):
                    pass
                shutil.rmtree(directory)


def copy_permissions(target: Path, draft: Path) -> None:
    """Copy the mode, ACL, group and owner of `target` to `draft`, as far as this process is allowed to."""
    status = target.stat()
    shutil.copystat(target, draft)
    os.utime(draft)
    with suppress(PermissionError):
        if draft.stat().st_gid != status.st_gid:
            os.chown(draft, -1, status.st_gid)
    if draft.stat().st_gid != status.st_gid:
        # The group's permissions must not pass to a different group.
        draft.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
    with suppress(PermissionError):
        if draft.stat().st_uid != status.st_uid:
            os.chown(draft, status.st_uid, -1)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a draft path that atomically replaces `path`, and keeps its permissions, if the block succeeds."""
    target = path.resolve()
    with _create_draft(target) as draft:
        yield draft
        if target.exists():
            copy_permissions(target, draft)
        draft.replace(target)


def remove_wal(path: Path) -> None:
    """Remove the write-ahead log of a replaced or deleted database, which DuckDB would replay into the new one."""
    Path(f"{path.resolve()}.wal").unlink(missing_ok=True)


def attach_new_file(database: Database, path: Path, catalog: str) -> None:
    """Create the DuckDB file `path` in the storage format of DuckDB 1.0, and attach it as `catalog`."""
    connect.attach_database(database, path, catalog, write=True, storage_version=connect.STORAGE_VERSION)


def create_file(database: Database, path: Path) -> None:
    """Create an empty database unless `path` exists. It is drafted first, as DuckDB cannot open a truncated file."""
    catalog = database.generate_name()
    try:
        with _create_draft(path) as draft:
            attach_new_file(database, draft, catalog)
            connect.detach_database(database, catalog)
            if not path.exists():
                remove_wal(path)
                draft.rename(path)
    except DatabaseError as error:
        raise DatabaseError(str(path), error.problem, error.fix) from None
    except OSError as error:
        raise DatabaseError(
            str(path), str(error.strerror), f"choose a writable path with {quote_option('out')}"
        ) from None


@contextmanager
def create_database_atomically(path: Path) -> Iterator[Database]:
    """Yield a connection whose default catalog is an empty DuckDB file, which replaces `path` if the block succeeds."""
    with write_atomically(path) as draft:
        with connect.open_memory_database() as database:
            attach_new_file(database, draft, "draft")
            connect.use_catalog(database, "draft")
            yield database
        remove_wal(path)


def write_parquet(database: Database, query: SqlExpr, path: Path) -> None:
    format_option = exp.CopyParameter(this=exp.Var(this="FORMAT"), expression=exp.Var(this="parquet"))
    database.execute(exp.Copy(this=exp.Subquery(this=query), files=[build.literal(str(path))], params=[format_option]))
