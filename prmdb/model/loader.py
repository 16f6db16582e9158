"""Loads a model file as a `ModelSpec`."""

import json
import math
import os
from pathlib import Path

from prmdb.errors import DatabaseError, ErrorCollector
from prmdb.model.classes import parse_classes
from prmdb.model.fitted_tables import TableFileReader
from prmdb.model.spec import ClassSpec, KeptAttribute, ModelSpec
from prmdb.model.yaml_loader import compose_yaml, read_model_text
from prmdb.model.yaml_nodes import YamlEntry
from prmdb_sql import address
from prmdb_sql.option_names import quote_option

_MODEL_KEYS = ("database", "encoding", "parameters", "classes", "backtest")
_MODEL_EXAMPLE = "`classes: {Student: {table: student}}`"


def load_model(path: Path, prefer_libyaml: bool = False) -> ModelSpec:
    """Parse the model file at `path`, run the checks that need no data, and report all independent errors together."""
    return parse_model(read_model_text(path), path, prefer_libyaml=prefer_libyaml)


def parse_model(text: str, path: Path, table_content: bytes | None = None, prefer_libyaml: bool = False) -> ModelSpec:
    """Parse `text` as the model file `path`. `table_content`, if given, stands for the file of its fitted tables."""
    root = YamlEntry(compose_yaml(text, path.name, prefer_libyaml), path.name)
    errors, reader = ErrorCollector(), TableFileReader(path.parent, table_content)
    fields = root.get_fields(_MODEL_KEYS, _MODEL_EXAMPLE, errors)
    database = encoding = None
    parameters: dict[str, int | float] = {}
    classes: dict[str, ClassSpec] = {}
    with errors.collect_errors():
        if "database" in fields:
            database, text = _parse_database(fields["database"], path.parent, text)
    with errors.collect_errors():
        if "encoding" in fields:
            encoding = _parse_encoding(fields["encoding"])
    with errors.collect_errors():
        for name, entry in (
            fields["parameters"].get_named_members("parameter", errors) if "parameters" in fields else {}
        ).items():
            with errors.collect_errors():
                parameters[name] = _parse_parameter(entry)
    with errors.collect_errors():
        classes = parse_classes(fields["classes"], errors, reader) if "classes" in fields else {}
    backtest_keep: tuple[KeptAttribute, ...] = ()
    with errors.collect_errors():
        if "backtest" in fields:
            backtest_keep = _parse_backtest_keep(fields["backtest"], errors)
    errors.raise_if_any()
    if not classes:
        raise root.make_error("the model has no classes", f"declare one, as in {_MODEL_EXAMPLE}")
    return ModelSpec(path, text, database, parameters, classes, encoding, backtest_keep)


def _parse_database(entry: YamlEntry, model_directory: Path, text: str) -> tuple[Path | str, str]:
    """Return the database's path or URL, and `text` with any password removed, as other files are generated from it."""
    location = entry.parse_text(
        "a path", "name a DuckDB, SQLite, CSV, Parquet or Excel file, a directory, or a postgresql:// address"
    )
    if location.lower().startswith("sc://"):
        if ";" in location:
            raise entry.make_error(
                "the options of a Spark address may hold a token", f"give such an address with {quote_option('db')}"
            )
        return location, text
    if not address.is_postgres_address(location, model_directory):
        return model_directory / os.path.expanduser(location), text  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        redacted = address.strip_password(location)
    except DatabaseError as error:
        raise entry.make_error(error.problem, error.fix) from None
    if redacted == location:
        return location, text
    start, end = entry.node.start_mark.index, entry.node.end_mark.index
    newlines = "\n" * text.count("\n", start, end)
    return location, text[:start] + json.dumps(redacted, ensure_ascii=False) + newlines + text[end:]


def _parse_encoding(entry: YamlEntry) -> str:
    fix = "use a name such as utf-8, windows-1252, utf-16-le or shift_jis"
    encoding = entry.parse_text("the name of an encoding", fix)
    try:
        "".encode(encoding)
    except LookupError, ValueError:
        raise entry.make_error(f"{encoding!r} is not a text encoding", fix) from None
    return encoding


def _parse_backtest_keep(entry: YamlEntry, errors: ErrorCollector) -> tuple[KeptAttribute, ...]:
    example = "`backtest: {keep: [Game.weather, Team.*]}`"
    if "keep" not in (fields := entry.get_fields(("keep",), example, errors)):
        return ()
    fix = f"write it as in {example}"
    items = fields["keep"].get_items("a list", fix) if fields["keep"].is_list else [fields["keep"]]
    return tuple(KeptAttribute(item.parse_text("Class.attribute or Class.*", fix), item.location) for item in items)


def _parse_parameter(entry: YamlEntry) -> int | float:
    number = entry.parse_number() if entry.is_scalar else None
    if number is None or not math.isfinite(value := float(str(number))):
        raise entry.make_type_error("a finite number", f"write it as in `{entry.name}: 0.5`")
    return number if isinstance(number, int) else value
