"""Writing of generated model files, and the path by which such a file refers to its tables."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from prmdb.errors import RefusedError
from prmdb.model import limits
from prmdb.model.fitted_tables import get_table_file_path, list_table_files
from prmdb.output.checksum_footer import ChecksumFooter, strip_footer
from prmdb.output.overwrite import (
    check_footer_files_replaceable,
    check_not_input_path,
    check_not_project_input,
    check_parent_directory,
    translate_write_errors,
)
from prmdb.session import Project
from prmdb_sql.address import is_postgres_address
from prmdb_sql.atomic_write import write_atomically
from prmdb_sql.option_names import format_option


class ModelFile:
    """The output model file of `command`, with the file of large tables beside it if it has any.

    The constructor raises if `path` holds anything but that command's unedited output, unless `overwrite` is set.
    `oversize_fix` is the fix to suggest if the model exceeds the size limit of a model file.
    """

    def __init__(self, command: str, path: Path, oversize_fix: str, overwrite: bool) -> None:
        self._path, self._location, self._footer, self._oversize_fix = (
            path,
            format_option("out", path),
            ChecksumFooter(command, path, [get_table_file_path(path)]),
            oversize_fix,
        )
        self._overwrite = overwrite
        check_parent_directory(path)
        check_footer_files_replaceable(self._footer, self._location, self._overwrite)

    def _encode_text(self, text: str, table_paths: list[Path]) -> bytes:
        """Return `text` as bytes with a new checksum footer. Raise `RefusedError` if that exceeds the size limit."""
        footer = self._footer._replace(companion_paths=table_paths)
        if len(content := footer.add_footer(strip_footer(text).encode())) > limits.MAX_FILE_BYTES:
            problem = (
                f"the model would take {len(content):,} bytes, and a model file may hold {limits.MAX_FILE_BYTES:,}"
            )
            raise RefusedError(self._location, problem, self._oversize_fix)
        return content

    def write_model(
        self, text: str, validate: Callable[[Path], None] = lambda draft: None, table_content: bytes = b""
    ) -> None:
        """Write `text` and any `table_content`, each atomically. Neither is replaced before both are drafted.

        `validate` is called with the draft of the model file.
        """
        table_path, table_drafts = get_table_file_path(self._path), []
        with translate_write_errors(self._location):
            with write_atomically(self._path) as temp_path, ExitStack() as stack:
                if table_content:
                    table_drafts.append(stack.enter_context(write_atomically(table_path)))
                    table_drafts[0].write_bytes(table_content)
                temp_path.write_bytes(self._encode_text(text, table_drafts))
                validate(temp_path)
                # The earlier file may have been edited during the work.
                check_footer_files_replaceable(self._footer, self._location, self._overwrite)
                has_stale_tables = not table_content and table_path.exists() and self._footer.matches_files()
            if has_stale_tables:
                table_path.unlink()


def open_derived_model_file(
    command: str, project: Project, path: Path, oversize_fix: str, overwrite: bool
) -> ModelFile:
    """Return the `ModelFile` for a model derived from `project`. Raise if writing it would replace an input."""
    check_not_project_input(project, path)
    check_not_input_path(get_table_file_path(path), *list_table_files(project.model))
    return ModelFile(command, path, oversize_fix, overwrite)


def rebase_database_location(project: Project, declared_location: str | None, out: Path) -> str | None:
    """Return the location of the tables, relative to the new model file `out` if it is a relative path.

    The path `project.db` takes precedence over the model's `declared_location`. An address in `project.db` is never
    used, since it can contain a password.
    """
    is_path = (
        isinstance(project.db, str | Path) and "://" not in str(project.db) and not is_postgres_address(project.db)
    )
    override = str(project.db) if is_path else None
    location, base_directory = (override, Path()) if override else (declared_location, project.model.path.parent)
    if (
        location is None
        or "://" in location
        or is_postgres_address(location, base_directory)
        or location.startswith("~")
        or Path(location).is_absolute()
    ):
        return location
    if not override and base_directory.resolve() == out.parent.resolve():
        return location
    return Path(os.path.relpath((base_directory / location).resolve(), out.parent.resolve())).as_posix()
