"""The `export` command: the ground network written as a BIF or UAI file."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from prmdb.budget import require_memory
from prmdb.compiler.pruning import build_template_graph
from prmdb.errors import QuestionError, RefusedError
from prmdb.exchange import bif, limits, uai
from prmdb.exchange.evidence import format_evidence, get_evidence_path
from prmdb.exchange.flattening import EXPORT_SIZE_FIX, flatten_graph
from prmdb.exchange.network import FlatNetwork
from prmdb.ir.graph import reject_reals
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.checksum_footer import ChecksumFooter
from prmdb.output.overwrite import check_footer_files_replaceable, check_not_project_input, translate_write_errors
from prmdb.output.result import Result
from prmdb.planner.problem import check_data, count_variables
from prmdb.session import Project, compile_query
from prmdb_sql.atomic_write import write_atomically
from prmdb_sql.option_names import format_option

# The name, scope and evidence of each variable, in addition to the ground network's arrays.
_BYTES_PER_VARIABLE = 1100


def run_export(
    project: Project,
    modifiers: QueryModifiers,
    options: InferenceOptions,
    out: Path,
    standard: bool = False,
    overwrite: bool = False,
) -> Result:
    """Write the ground network to `out`, in the format of its suffix, and return its size.

    Observations go to a separate evidence file, and a UAI file's variable names to `<out>.names`.

    Args:
        standard: For UAI, omit the copied parents that make each table independent of the order in which its parents
            are read.
    """
    location, is_bif = format_option("out", out), out.suffix.lower() == ".bif"
    if not is_bif and out.suffix.lower() != ".uai":
        raise QuestionError(
            location, f"cannot infer the format from the suffix {out.suffix!r}", "use the suffix .bif or .uai"
        )
    if standard and is_bif:
        raise QuestionError(
            format_option("standard"),
            "this option applies only to UAI files",
            f"omit {format_option('standard', True)}",
        )
    check_not_project_input(project, out)
    evidence_path, names_path = get_evidence_path(out), out.with_name(f"{out.name}.names")
    # The UAI format has no comments, so the checksum footer goes in the names file.
    footer = (
        ChecksumFooter("export", out, [evidence_path], "//")
        if is_bif
        else ChecksumFooter("export", names_path, [out, evidence_path])
    )
    check_footer_files_replaceable(footer, location, overwrite)

    network = _build_flat_network(project, modifiers, options)
    if is_bif:
        chunks_by_path = {out: bif.format_bif(bif.sanitize_names(network))}
    else:
        network = network if standard else uai.symmetrize_parent_order(network, location)
        chunks_by_path = {out: uai.format_uai(network), names_path: uai.format_variable_names(network)}
    chunks_by_path |= (
        {evidence_path: iter([format_evidence(network.evidence)])} if network.evidence or not is_bif else {}
    )
    with translate_write_errors(location):
        check_footer_files_replaceable(footer, location, overwrite)
        _write_files(chunks_by_path, footer)

    cell_count = sum(batch.cell_count for batch in network.batches)
    notes = [f"Wrote {', '.join(map(str, chunks_by_path))}."]
    notes += [f"The tables leave out the observations, which are in {evidence_path}."] if network.evidence else []
    counts = {"variables": len(network.names), "observed": len(network.evidence), "cells": cell_count}
    return Result({name: [count] for name, count in counts.items()}, tuple(notes))


def _build_flat_network(project: Project, modifiers: QueryModifiers, options: InferenceOptions) -> FlatNetwork:
    """Ground every attribute of the model, with generic instances unrolled, as a flat Bayesian network."""
    with project.connect_source(options) as source:
        query = compile_query(source, project.model, modifiers, unroll=True)
        targets = [
            target
            for class_targets in query.compile_all_targets().values()
            for target in class_targets
            if target.template.is_attribute
        ]
        graph = build_template_graph(query, targets, use_all_evidence=True)
        reject_reals(graph, "a BIF or UAI file")
        if weighted := next((template for template in graph.templates if template.frequency), None):
            problem = f"{weighted.relation.name} has a `frequency`, which a BIF or UAI file cannot express"
            raise RefusedError("export", problem, "remove `frequency`, and repeat the rows")
        check_data(graph)
        limits.check_limit(
            limits.MAX_GROUND_VARIABLES,
            total_variables := count_variables(graph),
            "variables",
            "export",
            EXPORT_SIZE_FIX,
        )
        if not total_variables:
            raise QuestionError("export", "the network has no variables", "add rows to a class that has attributes")
        require_memory(
            _BYTES_PER_VARIABLE * total_variables, "export", f"its {total_variables:,} variables", "export fewer rows"
        )
        return flatten_graph(graph)


def _write_files(chunks_by_path: Mapping[Path, Iterable[str]], footer: ChecksumFooter) -> None:
    """Write the files and their footer, replacing none until all are written, and delete unused companions."""
    with ExitStack() as stack:
        temp_paths = {path: stack.enter_context(write_atomically(path)) for path in chunks_by_path}
        for path, chunks in chunks_by_path.items():
            with temp_paths[path].open("w", encoding="utf-8", newline="") as file:
                file.writelines(chunks)
        temp_footer = footer._replace(
            companion_paths=[temp_paths[companion] for companion in footer.companion_paths if companion in temp_paths]
        )
        temp_footer.append_to_file(temp_paths[footer.path])
    for stale_path in set(footer.companion_paths) - chunks_by_path.keys():
        stale_path.unlink(missing_ok=True)
