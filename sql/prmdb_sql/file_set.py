"""A set of files in a directory that is replaced as a whole, by one rename.

Each file is a symbolic link through `.prmdb/current`, which is itself a link to the directory of one version.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

lazy from filelock import FileLock

from prmdb_sql.atomic_write import copy_permissions

_STORE_NAME = ".prmdb"
_CURRENT_NAME = "current"
_MANIFEST_NAME = "checksums.json"
_VERSION_PREFIX, _VERSION_ID_BYTES = "version-", 6
_VERSION_GLOB = _VERSION_PREFIX + "[0-9a-f]" * 2 * _VERSION_ID_BYTES
# A stored file has a suffix of its own, so that a recursive glob finds each file once.
_STORED_SUFFIX = ".data"


class FileSet:
    """The files that were last published in `directory`. Other files there are not part of it."""

    def __init__(self, directory: Path, compute_checksum: Callable[[Path], str]) -> None:
        self.directory, self._compute_checksum = directory, compute_checksum
        self._store = directory / _STORE_NAME
        self._current = self._store / _CURRENT_NAME

    def read_checksums(self) -> dict[str, str]:
        """Return the checksum that each file had when it was published, by name."""
        try:
            checksums = json.loads((self._current / _MANIFEST_NAME).read_bytes())
        except FileNotFoundError, ValueError:
            return {}
        # A listed file may be deleted, so a name must not lead out of the directory.
        is_valid = isinstance(checksums, dict) and all(Path(name).name == name for name in checksums)
        return checksums if is_valid else {}

    def list_unedited_names(self) -> list[str]:
        """Return the names of the files that still match their checksums."""
        return [
            name
            for name, checksum in self.read_checksums().items()
            if (path := self.directory / name).is_file() and self._compute_checksum(path) == checksum
        ]

    def list_linked_names(self) -> list[str]:
        """Return the names of the links into the store, whose content any new version replaces or removes."""
        paths = self.directory.iterdir() if self.directory.is_dir() else ()
        return [path.name for path in paths if path.is_symlink() and path.readlink() == _get_link_target(path.name)]

    @contextmanager
    def open_version(self) -> Iterator[Path]:
        """Yield an empty directory, whose files replace the set if the block succeeds. Other writers wait."""
        self.directory.mkdir(exist_ok=True)
        self._store.mkdir(exist_ok=True)
        with FileLock(self._store / "lock"):
            # The previous version outlasts the switch, for a reader that has just resolved a link to it.
            previous_version = self._current.resolve()
            (version := self._store / f"{_VERSION_PREFIX}{os.urandom(_VERSION_ID_BYTES).hex()}").mkdir()
            try:
                yield version
                self._switch_version(version)
            finally:
                kept_names = {previous_version.name, self._current.resolve().name}
                for path in self._store.glob(_VERSION_GLOB):
                    if path.name not in kept_names:
                        shutil.rmtree(path)

    def _switch_version(self, version: Path) -> None:
        checksums = {path.name: self._compute_checksum(path) for path in version.iterdir()}
        for name in checksums:
            if (self.directory / name).exists():
                copy_permissions(self.directory / name, version / name)
            (version / name).rename(version / f"{name}{_STORED_SUFFIX}")
        (version / _MANIFEST_NAME).write_text(json.dumps(checksums))
        linked_names = set(self.list_linked_names())
        stale_names = (linked_names | set(self.list_unedited_names())) - set(checksums)
        # Stale links go before the switch and new ones come after it, so that no link ever dangles.
        for name in stale_names:
            (self.directory / name).unlink()
        if self._current.is_dir() and not self._current.is_symlink():
            # A copy of the directory that followed its links has a real directory here.
            shutil.rmtree(self._current)
        _replace_with_link(self._current, Path(version.name), version)
        for name in set(checksums) - linked_names:
            _replace_with_link(self.directory / name, _get_link_target(name), version)


def _get_link_target(name: str) -> Path:
    return Path(_STORE_NAME, _CURRENT_NAME, f"{name}{_STORED_SUFFIX}")


def _replace_with_link(path: Path, target: Path, draft_directory: Path) -> None:
    (draft := draft_directory / "link").symlink_to(target)
    draft.replace(path)
