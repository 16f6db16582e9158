"""`learn` and `backtest`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from prmdb_cli.options import (
    By,
    From,
    Keep,
    MethodGroup,
    ModelOutputPath,
    PosteriorGroup,
    ProjectGroup,
    ResultOutputGroup,
    SummaryOutputGroup,
    WithColumns,
    declare_path_option,
)
from prmdb_cli.progress import show_progress
lazy from prmdb.commands.learn import run_learn
lazy from prmdb.learning.backtest import backtest


def handle_learn(
    *, project: ProjectGroup, out: ModelOutputPath, options: MethodGroup, output: SummaryOutputGroup
) -> None:
    """Fit a model's parameters and tables to its data.

    Hidden attributes and missing values are supported. The output is the model file with the fitted values.
    """
    with show_progress(options) as options:
        result = run_learn(project, options, out, output.overwrite)
    output.write(result)


def handle_backtest(
    *,
    context: Context,
    project: ProjectGroup,
    target: Annotated[str, Option(metavar="Class.attribute", description="The attribute to predict.")],
    by: By = None,
    start: From = None,
    keep: Keep = (),
    refit_every: Annotated[
        int | None, Option(metavar="N", description="With --by, fit the parameters only on every Nth fold.")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="EXPR", description="A rival's probability of a boolean target, from plain columns.")
    ] = None,
    predictions: Annotated[Path | None, declare_path_option("FILE", "Write each held-out row's probabilities.")] = None,
    with_: WithColumns = (),
    options: PosteriorGroup,
    output: ResultOutputGroup,
) -> None:
    """Score predictions of held-out rows against a baseline.

    The model is refitted for each fold. Without --by there are five random folds.
    """
    if start is not None and by is None:
        context.fail("--from sets the start of a walk-forward backtest; give --by as well.")
    file = output.target
    if predictions and file and file.format != "duckdb" and predictions.resolve() == file.path.resolve():
        context.fail("--out and --predictions name the same file.")
    output.check_writable(project)
    with show_progress(options) as options:
        result = backtest(
            project,
            target,
            options,
            by,
            start,
            predictions,
            keep,
            output.overwrite,
            refit_every=refit_every,
            against=against,
            with_=with_,
        )
    output.write(result)
