"""The `import` command: conversion of an O3PRM model or a Bayesian network to a model file and its tables."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from prmdb.errors import ModelError, QuestionError, format_list
from prmdb.exchange.imported_model import ImportedModel
from prmdb.exchange.limits import MAX_NETWORK_BYTES, check_limit
from prmdb.exchange.network import FlatNetwork
from prmdb.exchange.text import read_text
from prmdb.model.limits import MAX_FILE_BYTES
from prmdb.model.yaml_writer import indent_lines, quote_string
from prmdb.output.checksum_footer import ChecksumFooter
from prmdb.output.overwrite import check_footer_files_replaceable, translate_write_errors
from prmdb.output.result import Result
from prmdb.source.file_listing import get_format_suffix
from prmdb_sql.array_tables import create_table_from_arrays
from prmdb_sql.atomic_write import create_database_atomically, write_atomically
from prmdb_sql.option_names import format_option
lazy from prmdb.exchange import attribute_import, bif, evidence, hugin, row_import, uai, xdsl, xml_documents, xmlbif
lazy from prmdb.exchange.o3prm.translation import translate_o3prm

MODEL_FILE_NAME, DATABASE_FILE_NAME = "model.yaml", "tables.duckdb"
_SUFFIXES = (".o3prm", ".bif", ".uai", ".net", ".xdsl", ".xml", ".xmlbif", ".bifxml")


def run_import(
    file: Path,
    out: Path,
    system: str | None = None,
    classpath: Sequence[Path] = (),
    as_rows: bool = False,
    overwrite: bool = False,
    encoding: str | None = None,
) -> Result:
    """Convert `file`, write the model and any tables to the directory `out`, and return a summary of each class.

    Args:
        system: For O3PRM, the system to instantiate.
        classpath: For O3PRM, the paths in which imports are looked up.
        as_rows: For UAI, store the network as table rows instead of declaring an attribute for each variable.
        encoding: The encoding of the files. If None, it is detected.
    """
    footer = ChecksumFooter("import", out / MODEL_FILE_NAME, [out / DATABASE_FILE_NAME])
    check_footer_files_replaceable(footer, location := format_option("out", out), overwrite)
    generated_model = _read_model(file, system, classpath, as_rows, encoding)
    lines = [f"# Imported by prmdb from {quote_string(file.name)}."]
    lines += [f"database: {DATABASE_FILE_NAME}"] if generated_model.tables else []
    text = "\n".join([*lines, "classes:", *indent_lines(generated_model.class_lines), ""]).encode()
    fix = f"split the model; or, if it is a UAI file, import it with {format_option('as_rows', True)}"
    check_limit(MAX_FILE_BYTES, len(footer.add_footer(text)), "bytes in the model file that it gives", str(file), fix)
    with translate_write_errors(location):
        check_footer_files_replaceable(footer, location, overwrite)
        _write_model(generated_model, text, out, footer)
    notes = [
        *generated_model.notes,
        f"Wrote {out / MODEL_FILE_NAME}" + (f" and {out / DATABASE_FILE_NAME}." if generated_model.tables else "."),
    ]
    notes += (
        [f"Try: {shlex.join(['prmdb', 'query', str(out / MODEL_FILE_NAME), generated_model.example_query])}"]
        if generated_model.example_query
        else []
    )
    class_names, row_counts, attribute_counts = map(list, zip(*generated_model.summary, strict=True))
    return Result({"class": class_names, "rows": row_counts, "attributes": attribute_counts}, tuple(notes))


def _read_model(
    file: Path, system: str | None, classpath: Sequence[Path], as_rows: bool, encoding: str | None
) -> ImportedModel:
    """Parse `file` in the format of its suffix. Raise if an option does not apply to that format."""
    suffix = get_format_suffix(file)
    if as_rows and suffix != ".uai":
        raise QuestionError(
            format_option("as_rows"), "this option applies only to UAI files", f"omit {format_option('as_rows', True)}"
        )
    if suffix == ".o3prm":
        return translate_o3prm(file, system, classpath, encoding)
    if suffix not in _SUFFIXES:
        fix = f"give a file that ends in one of {format_list(_SUFFIXES)}, and then .gz if it is gzipped"
        raise QuestionError(str(file), f"cannot infer the format from the suffix {suffix!r}", fix)
    if system is not None or classpath:
        raise QuestionError(
            format_option("classpath") if classpath else format_option("system"),
            "this option applies only to O3PRM files",
            "omit it",
        )

    network = uai.read_uai(file, as_rows, encoding) if suffix == ".uai" else _read_named_network(file, suffix, encoding)
    return (row_import.convert_to_rows if as_rows else attribute_import.convert_to_attributes)(
        evidence.load_evidence(network, file)
    )


def _read_named_network(file: Path, suffix: str, encoding: str | None) -> FlatNetwork:
    if suffix == ".net":
        return hugin.read_hugin(file, encoding)
    # Weka saves XMLBIF as .bif.
    if suffix == ".bif" and not read_text(file, MAX_NETWORK_BYTES, encoding=encoding).lstrip().startswith("<"):
        return bif.read_bif(file, encoding)
    document = xml_documents.read_xml(file, encoding)
    if document.root.tag not in ("bif", "smile"):
        problem = f"its root element is <{document.root.tag}>, so it is neither XMLBIF nor XDSL"
        raise ModelError(document.get_location(document.root), problem, "save the network in one of those formats")
    return xmlbif.read_xmlbif(document) if document.root.tag == "bif" else xdsl.read_xdsl(document)


def _write_model(
    generated_model: ImportedModel, model_bytes: bytes, output_directory: Path, footer: ChecksumFooter
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    with write_atomically(output_directory / MODEL_FILE_NAME) as temp_path:
        if generated_model.tables:
            with (
                create_database_atomically(output_directory / DATABASE_FILE_NAME) as database,
                database.transaction_scope(),
            ):
                for table_name, columns in generated_model.tables.items():
                    create_table_from_arrays(database, table_name, columns)
        elif footer.matches_files():
            (output_directory / DATABASE_FILE_NAME).unlink(missing_ok=True)
        # A database that this import did not write must stay outside its checksum.
        temp_path.write_bytes(
            (footer if generated_model.tables else footer._replace(companion_paths=())).add_footer(model_bytes)
        )
