"""`report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from prmdb_cli.option_groups import OptionGroup
from prmdb_cli.options import (
    By,
    From,
    Keep,
    ModifierGroup,
    PosteriorGroup,
    ProjectGroup,
    Scenarios,
    SummaryOutputGroup,
    Targets,
    Top,
    Where,
    declare_path_option,
    declare_repeatable_option,
)
from prmdb_cli.progress import show_progress
lazy from prmdb.report.contents import ReportContents
lazy from prmdb.report.run import write_report

# Evaluated on use, so that `--help` and completion do not import the library.
type _ReportContents = ReportContents


def _build_contents(
    title: Annotated[
        str | None, Option(metavar="TEXT", description="The page's heading; by default, the model's name.")
    ] = None,
    query: Annotated[
        tuple[str, ...],
        declare_repeatable_option("--query", "EXPR", "Show this posterior instead of every attribute's."),
    ] = (),
    where: Where = None,
    top: Top = None,
    whatif: Annotated[
        str | None, Option(metavar="SCENARIOS", description="Chart the effect of each of these scenarios.")
    ] = None,
    target: Targets = (),
    simulate: Annotated[
        tuple[str, ...],
        declare_repeatable_option("--simulate", "SQL", "Chart the rows of this SELECT in sampled worlds."),
    ] = (),
    worlds: Annotated[
        int | None, Option(metavar="N", ge=1, description="The number of worlds for --simulate; by default, 10,000.")
    ] = None,
    scenarios: Scenarios = None,
    backtest: Annotated[
        str | None, Option(metavar="Class.attribute", description="Chart the backtest of this attribute.")
    ] = None,
    by: By = None,
    from_: From = None,
    keep: Keep = (),
) -> _ReportContents:
    return ReportContents(**locals())


def handle_report(
    *,
    project: ProjectGroup,
    out: Annotated[Path, declare_path_option("FILE", "An .html file, or .svg for the class graph alone.")],
    contents: Annotated[_ReportContents, OptionGroup(_build_contents)],
    modifiers: ModifierGroup,
    options: PosteriorGroup,
    output: SummaryOutputGroup,
) -> None:
    """Write the class graph, the posteriors and charts as one self-contained web page.

    --where and --top apply to --query, --target to --whatif, --worlds and --scenarios to --simulate, and --by, --from
    and --keep to --backtest.
    """
    with show_progress(options) as options:
        result = write_report(project, out, contents, modifiers, options, output.overwrite)
    output.write(result)
