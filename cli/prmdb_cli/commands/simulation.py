"""`whatif`, `simulate` and `sample`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from prmdb_cli.options import (
    GroupBy,
    MethodGroup,
    ModifierGroup,
    PosteriorGroup,
    ProjectGroup,
    ResultOutputGroup,
    Scenarios,
    Summary,
    SummaryOutputGroup,
    Targets,
    WithColumns,
    declare_path_option,
)
from prmdb_cli.progress import show_progress
lazy from prmdb.scenarios.run import run_whatif
lazy from prmdb.simulation.sample import run_sample
lazy from prmdb.simulation.simulate import run_simulate


def handle_whatif(
    *,
    project: ProjectGroup,
    scenarios: Annotated[
        str, Argument(metavar="SCENARIOS", description="A table, a SELECT, or a CSV or Parquet file.")
    ],
    targets: Targets = (),
    summary: Summary = False,
    group_by: GroupBy = (),
    with_: WithColumns = (),
    modifiers: ModifierGroup,
    options: PosteriorGroup,
    output: ResultOutputGroup,
) -> None:
    """Evaluate many scenarios in one run, and compare each with the baseline.

    SCENARIOS has the columns scenario, action, class, key (or where), attribute and value. The actions are observe,
    do, forget, set, add, remove and ask.
    """
    output.check_writable(project, scenarios)
    with show_progress(options) as options:
        result = run_whatif(
            project, scenarios, targets, modifiers, options, summary=summary, group_by=group_by, with_=with_
        )
    output.write(result)


def handle_simulate(
    *,
    project: ProjectGroup,
    sql: Annotated[str, Argument(metavar="SQL", description="One SELECT, or a file that contains it.")],
    worlds: Annotated[int, Option(metavar="N", ge=1, description="The number of worlds to sample.")] = 10_000,
    scenarios: Scenarios = None,
    modifiers: ModifierGroup,
    options: MethodGroup,
    output: ResultOutputGroup,
) -> None:
    """Run a SELECT on worlds sampled from the posterior.

    In each world, each class is a table with its attributes filled in. The result is each distinct row, with the
    fraction of the worlds that returned it.
    """
    output.check_writable(project, sql, scenarios)
    with show_progress(options) as options:
        result = run_simulate(project, sql, modifiers, options, worlds, scenarios)
    output.write(result)


def handle_sample(
    *,
    project: ProjectGroup,
    out: Annotated[Path, declare_path_option("FILE", "The DuckDB file to create.")],
    modifiers: ModifierGroup,
    options: MethodGroup,
    output: SummaryOutputGroup,
) -> None:
    """Write one sampled world as a new database, with the NULLs filled in."""
    with show_progress(options) as options:
        result = run_sample(project, modifiers, options, out, output.overwrite)
    output.write(result)
