"""The file of large fitted tables beside a model file. Each line is one table as JSON, identified by its checksum."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from prmdb.errors import ErrorCollector
from prmdb.model.limits import MAX_FILE_BYTES
from prmdb.model.spec import FittedCptSpec, ModelSpec, ParsedExpression, State, format_state
from prmdb.model.text_edits import ModelTextEditor, get_members_by_name
from prmdb.model.yaml_nodes import YamlEntry
from prmdb.model.yaml_writer import format_flow_mapping, format_scalar, quote_string

# A fitted table with more rows or more cells than this is stored outside the model file.
MAX_INLINE_ROWS, MAX_INLINE_CELLS = 1000, 20_000
# So is each further table, once those in the model file take this many bytes. The model file is limited too.
MAX_INLINE_BYTES = MAX_FILE_BYTES // 2
# An allowance for the indentation and the punctuation of one row.
_ROW_OVERHEAD_BYTES = 24
_REFERENCE_KEYS = ("file", "checksum")
_REFIT_FIX = "or remove the attribute's fitted `p` or `coefficients` and run `prmdb learn` again"


def get_table_file_path(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.stem}.tables.jsonl")


def is_table_reference(entry: YamlEntry) -> bool:
    """Return whether `entry` has the form `{file: …, checksum: …}`."""
    return entry.is_mapping and sorted(member.name for member in entry.get_members()) == sorted(_REFERENCE_KEYS)


def is_large_table(row_count: int, column_count: int) -> bool:
    return row_count > MAX_INLINE_ROWS or row_count * column_count > MAX_INLINE_CELLS


def _compute_checksum(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()[:16]


class TableFileWriter:
    """Collects the `content` of the table file of the model file `model_path`."""

    def __init__(self, model_path: Path) -> None:
        self._file_name, self.content = get_table_file_path(model_path).name, b""
        self._inline_bytes = 0

    def reserve_inline_rows(self, lines: Iterable[str]) -> bool:
        """Return whether the model file has room for a table with `lines`. If so, count them against that room."""
        total_bytes = self._inline_bytes + sum(len(line.encode()) + _ROW_OVERHEAD_BYTES for line in lines)
        if has_room := total_bytes <= MAX_INLINE_BYTES:
            self._inline_bytes = total_bytes
        return has_room

    def add_table(self, table: dict[str, Any]) -> str:
        """Append `table`, and return the YAML text that refers to it."""
        line = json.dumps(table, separators=(",", ":")).encode()
        self.content += line + b"\n"
        values = format_scalar(self._file_name), quote_string(_compute_checksum(line))
        return format_flow_mapping(zip(_REFERENCE_KEYS, values, strict=True))


class TableFileReader:
    """Reads the tables that a model in `directory` refers to: from `content` if given, or else from their files."""

    def __init__(self, directory: Path, content: bytes | None = None) -> None:
        self._directory, self._content = directory, content
        self._lines_by_file: dict[str, dict[str, bytes]] = {}

    def read_table(self, entry: YamlEntry, required_keys: tuple[str, ...]) -> dict[str, Any]:
        """Return the table that `entry` refers to, which must have a list under each of `required_keys`."""
        fields = entry.get_fields(_REFERENCE_KEYS, "{file: fitted.tables.jsonl, checksum: …}", ErrorCollector())
        file_name, checksum = (fields[key].parse_text() for key in _REFERENCE_KEYS)
        path = self._directory / file_name
        fix = f"keep the file that `prmdb learn` wrote with this model beside it, {_REFIT_FIX}"
        if file_name not in self._lines_by_file:
            if self._content is None and not path.is_file():
                raise entry.make_error(f"its fitted table is in {path}, and there is no such file", fix)
            try:
                content = path.read_bytes() if self._content is None else self._content
            except OSError as error:
                raise entry.make_error(f"cannot read {path}: {error.strerror}", fix) from None
            self._lines_by_file[file_name] = {_compute_checksum(line): line for line in content.splitlines()}
        try:
            table = json.loads(self._lines_by_file[file_name][checksum])
        except KeyError, ValueError:
            table = None
        if not isinstance(table, dict) or not all(isinstance(table.get(key), list) for key in required_keys):
            problem = f"{path} does not match the model: it has no such table with the checksum {checksum}"
            raise entry.make_error(problem, fix)
        return table

    def read_cpt(
        self, entry: YamlEntry, parents: tuple[ParsedExpression, ...], states: tuple[State, ...]
    ) -> FittedCptSpec:
        """Return the CPT that `entry` refers to, which must have been fitted for these parents and states."""
        table = self.read_table(entry, ("parents", "states", "rows", "default"))
        if (table["parents"], table["states"]) != (
            [parent.text for parent in parents],
            list(map(format_state, states)),
        ):
            problem = "the fitted table has other `parents` or `states` than the attribute"
            raise entry.make_error(problem, f"restore them, {_REFIT_FIX}")
        return FittedCptSpec(parents, table["rows"], table["default"])


def relocate_tables(model: ModelSpec, content: bytes | None, path: Path) -> tuple[str, bytes]:
    """Return the text of `model` with its tables moved to the table file of `path`, and that file's bytes.

    `content`, if given, stands for the current table file of `model`.
    """
    editor = ModelTextEditor(model)
    reader, writer = TableFileReader(model.path.parent, content), TableFileWriter(path)
    edits = [
        editor.make_replacement(entry.node, writer.add_table(reader.read_table(entry, ())))
        for entry in _list_table_references(editor)
    ]
    return editor.apply_edits(edits, None), writer.content


def list_table_files(model: ModelSpec) -> set[Path]:
    """Return the paths of the table files that `model` refers to."""
    return {
        model.path.parent / get_members_by_name(entry)["file"].parse_text()
        for entry in _list_table_references(ModelTextEditor(model))
    }


def _list_table_references(editor: ModelTextEditor) -> list[YamlEntry]:
    """Return each reference to a table once, even if it has YAML aliases."""
    entries = _iter_table_references(get_members_by_name(editor.root)["classes"])
    return list({id(entry.node): entry for entry in entries}.values())


def _iter_table_references(entry: YamlEntry) -> Iterator[YamlEntry]:
    if entry.name in ("p", "effects") and is_table_reference(entry):
        yield entry
    elif entry.is_mapping or (entry.is_list and entry.name == "terms"):
        for child in entry.get_members() if entry.is_mapping else entry.get_items("a list of terms", _REFIT_FIX):
            yield from _iter_table_references(child)
