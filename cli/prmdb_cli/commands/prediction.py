"""`predict` and `anomalies`."""

from typing import Annotated

from typer import Argument, Option

from prmdb_cli.options import (
    ModifierGroup,
    PosteriorGroup,
    ProjectGroup,
    ResultOutputGroup,
    Where,
    WithColumns,
    declare_repeatable_option,
)
from prmdb_cli.progress import show_progress
lazy from prmdb.prediction.anomalies import run_anomalies
lazy from prmdb.prediction.predict import run_predict


def handle_predict(
    *,
    project: ProjectGroup,
    attribute: Annotated[str, Argument(metavar="Class.attribute", description="The attribute to predict.")],
    where: Where = None,
    top: Annotated[
        int | None, Option(metavar="N", ge=1, description="Keep the N rows of highest mean, or of highest --state.")
    ] = None,
    states: Annotated[
        tuple[str, ...],
        declare_repeatable_option("--state", "STATE", "Rank the rows by the total probability of these states."),
    ] = (),
    reasons: Annotated[
        int | None, Option(metavar="N", ge=1, description="For a regression: list each row's N largest terms.")
    ] = None,
    with_: WithColumns = (),
    modifiers: ModifierGroup,
    options: PosteriorGroup,
    output: ResultOutputGroup,
) -> None:
    """Predict an attribute on each row where it is unknown.

    The result has one row for each instance, under the table's own key columns.
    """
    output.check_writable(project)
    with show_progress(options) as options:
        result = run_predict(
            project, attribute, modifiers, options, where=where, top=top, states=states, reasons=reasons, with_=with_
        )
    output.write(result)


def handle_anomalies(
    *,
    project: ProjectGroup,
    attribute: Annotated[str, Argument(metavar="Class.attribute", description="The observed attribute to assess.")],
    where: Where = None,
    top: Annotated[int | None, Option(metavar="N", ge=1, description="Keep the N most surprising rows.")] = None,
    with_: WithColumns = (),
    modifiers: ModifierGroup,
    options: PosteriorGroup,
    output: ResultOutputGroup,
) -> None:
    """Rank an attribute's observations, most surprising first.

    Each is compared with its prediction from all the other evidence.
    """
    output.check_writable(project)
    with show_progress(options) as options:
        result = run_anomalies(project, attribute, modifiers, options, where=where, top=top, with_=with_)
    output.write(result)
