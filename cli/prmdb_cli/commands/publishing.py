"""`infer` and `status`."""

from typing import Annotated

from typer import Option

from prmdb_cli.options import (
    ModifierGroup,
    PosteriorGroup,
    PrintedOutputGroup,
    ProjectGroup,
    ResourceGroup,
    SchemaName,
    SummaryOutputGroup,
    declare_path_option,
)
from prmdb_cli.progress import show_progress
lazy from prmdb.commands.infer import run_infer
lazy from prmdb.commands.status import run_status

_ResultsPath = Annotated[
    str | None,
    declare_path_option(
        "PATH", "The DuckDB file of the views, or a DIR/ of Parquet files; by default, the source database."
    ),
]


def handle_infer(
    *,
    project: ProjectGroup,
    out: _ResultsPath = None,
    schema: SchemaName = "posterior",
    live: Annotated[
        bool, Option("--live", description="Create views that recompute in SQL whenever they are read.")
    ] = False,
    factors: Annotated[
        bool, Option("--factors", description="Also publish each attribute's factor: its weight by row and states.")
    ] = False,
    draws: Annotated[
        int | None, Option(metavar="N", ge=1, description="Also publish N joint worlds drawn from the posterior.")
    ] = None,
    modifiers: ModifierGroup,
    options: PosteriorGroup,
    output: SummaryOutputGroup,
) -> None:
    """Publish every posterior as SQL views."""
    with show_progress(options) as options:
        result = run_infer(project, modifiers, options, out, schema, live, output.overwrite, factors, draws)
    output.write(result)


def handle_status(
    *,
    project: ProjectGroup,
    out: _ResultsPath = None,
    schema: SchemaName = "posterior",
    options: ResourceGroup,
    output: PrintedOutputGroup,
) -> None:
    """Report whether the stored posteriors are up to date. Exit 1 if they are stale."""
    with show_progress(options) as options:
        result = run_status(project, options, out, schema)
    output.write(result)
