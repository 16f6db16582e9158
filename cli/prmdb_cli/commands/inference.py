"""`query`, `map` and `explain`."""

from typing import Annotated

from typer import Argument, Context, Option

from prmdb_cli.options import (
    GroupBy,
    MethodGroup,
    ModifierGroup,
    PosteriorGroup,
    ProjectGroup,
    ResultOutputGroup,
    Summary,
    Top,
    Where,
    WithColumns,
    declare_repeatable_option,
)
from prmdb_cli.progress import show_progress
from prmdb_cli.terminal import print_stderr, print_stdout
lazy from prmdb.commands.map import run_map
lazy from prmdb.commands.plan import explain_plan
lazy from prmdb.commands.query import run_query
lazy from prmdb.explain.run import explain
lazy from prmdb_cli.explanation import format_explanation


def handle_query(
    *,
    project: ProjectGroup,
    expressions: Annotated[tuple[str, ...], Argument(metavar="EXPR", description="The expressions to evaluate.")],
    where: Where = None,
    top: Top = None,
    summary: Summary = False,
    group_by: GroupBy = (),
    with_: WithColumns = (),
    modifiers: ModifierGroup,
    options: PosteriorGroup,
    output: ResultOutputGroup,
) -> None:
    """Compute the posterior of each expression.

    \b
    'Student[jane].smart'             one instance
    Student.smart                     each row of a class
    'count_if(Student.smart) >= 10'   any expression over those
    """
    output.check_writable(project)
    with show_progress(options) as options:
        result = run_query(
            project, expressions, modifiers, options, where, top, summary=summary, group_by=group_by, with_=with_
        )
    output.write(result)


def handle_map(
    *,
    project: ProjectGroup,
    expressions: Annotated[
        tuple[str, ...],
        Argument(metavar="Class.attribute", description="The attributes to assign.", show_default=False),
    ] = (),
    where: Where = None,
    with_: WithColumns = (),
    modifiers: ModifierGroup,
    options: MethodGroup,
    output: ResultOutputGroup,
) -> None:
    """Compute the most probable joint assignment.

    It covers every attribute, or the named attributes with the others summed out. If exact inference does not fit, the
    method is "approximate", and --method exact is refused.
    """
    output.check_writable(project)
    with show_progress(options) as options:
        result = run_map(project, expressions, modifiers, options, where, with_=with_)
    output.write(result)


def handle_explain(
    *,
    context: Context,
    project: ProjectGroup,
    expressions: Annotated[
        tuple[str, ...], Argument(metavar="EXPR", description="The expression to explain.", show_default=False)
    ] = (),
    top: Annotated[
        int | None, Option(metavar="N", ge=1, description="List N observations and N candidates; 10 by default.")
    ] = None,
    candidates: Annotated[
        tuple[str, ...],
        declare_repeatable_option("--candidate", "EXPR", "A candidate for the next observation; by default, all."),
    ] = (),
    with_: WithColumns = (),
    plan: Annotated[bool, Option("--plan", description="Print the query plan and its SQL instead.")] = False,
    live: Annotated[bool, Option("--live", description="With --plan: print the plan of infer --live.")] = False,
    modifiers: ModifierGroup,
    options: PosteriorGroup,
    output: ResultOutputGroup,
) -> None:
    """Show each observation's effect on a posterior, and what to observe next.

    EXPR is one expression with one posterior, as in 'Student[jane].smart'.

    With --plan, print the plan for a query of any expressions, or with no expression the plan for infer.
    """
    prints_text = output.target is None and output.format == "table"
    if plan:
        if top or candidates or with_ or not prints_text:
            context.fail("--plan prints text; leave out --top, --candidate, --with, --format and --out.")
        with show_progress(options) as options:
            plan_text = explain_plan(project, expressions, modifiers, options, live)
        print_stdout(plan_text)
        return
    if live or len(expressions) != 1:
        context.fail("--live needs --plan." if live else "give one EXPR to explain, or add --plan.")
    output.check_writable(project)
    with show_progress(options) as options:
        result = explain(project, expressions, modifiers, options, top, candidates, with_=with_)
    if prints_text:
        print_stdout(format_explanation(result))
        for note in result.notes:
            print_stderr(note)
    else:
        output.write(result)
