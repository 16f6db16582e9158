"""`import` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from prmdb_cli.options import (
    Encoding,
    ModifierGroup,
    ProjectGroup,
    ResourceGroup,
    SummaryOutputGroup,
    declare_path_option,
)
from prmdb_cli.progress import show_progress
lazy from prmdb.commands.export import run_export
lazy from prmdb.commands.import_model import run_import


def handle_import(
    *,
    file: Annotated[Path, Argument(metavar="FILE", description="The file to convert.", readable=False)],
    out: Annotated[Path, declare_path_option("DIR", "The output directory for the model and its tables.")],
    system: Annotated[
        str | None, Option(metavar="NAME", description="For O3PRM: the system to import, if the file has several.")
    ] = None,
    classpath: Annotated[
        tuple[Path, ...],
        Option(
            metavar="DIR",
            description="For O3PRM: a directory to search for imports, before that of FILE.",
            readable=False,
            show_default=False,
        ),
    ] = (),
    as_rows: Annotated[
        bool, Option("--as-rows", description="For a large UAI network: a row, not an attribute, for each variable.")
    ] = False,
    encoding: Encoding = None,
    output: SummaryOutputGroup,
) -> None:
    """Convert an O3PRM model or a Bayesian network to a model and its tables.

    FILE ends in .o3prm, .bif, .uai, .xml (XMLBIF), .net (Hugin) or .xdsl (GeNIe), followed by .gz if it is gzipped.
    The model is DIR/model.yaml.
    """
    output.write(run_import(file, out, system, classpath, as_rows, output.overwrite, encoding))


def handle_export(
    *,
    project: ProjectGroup,
    out: Annotated[Path, declare_path_option("FILE", "The .bif or .uai file to write.")],
    standard: Annotated[
        bool, Option("--standard", description="For UAI: omit the copies of parents that pyAgrum needs.")
    ] = False,
    modifiers: ModifierGroup,
    options: ResourceGroup,
    output: SummaryOutputGroup,
) -> None:
    """Write the ground network as BIF or UAI.

    The evidence is written to FILE.evid, and for UAI the variable names to FILE.names.
    """
    with show_progress(options) as options:
        result = run_export(project, modifiers, options, out, standard, output.overwrite)
    output.write(result)
