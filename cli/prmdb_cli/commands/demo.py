"""`demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from prmdb_cli.completion import complete_demo_name
from prmdb_cli.options import (
    Overwrite,
)
lazy from prmdb_cli.demo_runner import run_demo
lazy from prmdb_datasets.demos import DEMOS


def handle_demo(
    *,
    context: Context,
    name: Annotated[str, Argument(metavar="NAME", description="The demo to run.", autocompletion=complete_demo_name)],
    directory: Annotated[
        Path | None, Argument(metavar="DIR", description="The output directory; by default, NAME.", readable=False)
    ] = None,
    size: Annotated[
        int | None, Option(metavar="N", ge=2, description="The number of students, teams and so on to generate.")
    ] = None,
    team: Annotated[
        str | None,
        Option(metavar="NAME", description="For league: the team to analyze; by default, a title contender."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write an example model and database, and run commands on them.

    NAME is one of:

    \b
    university   students at risk, and which help changes most; exact
    retention    a college's raw tables, and who will drop out; the tutorial's data
    league       title and relegation odds, and the games that matter; sampled
    printers     faults in a network of any size; exact, and all in SQL
    battalion    units that nobody has listed or counted; exact
    diagnosis    faults in computers made of nested parts; exact
    seasons      a league's changing form, learned from its results
    ratings      raters and what they rate, learned from the ratings
    items        students and questions, learned from the answers
    """
    if name not in DEMOS:
        context.fail(f"there is no demo {name!r}; choose from {', '.join(DEMOS)}.")
    if team is not None and not any(step.reads_team for step in DEMOS[name].executed_steps):
        context.fail("this demo has no teams; leave out --team.")
    run_demo(context.obj, DEMOS[name], directory or Path(name), size, team, overwrite)
