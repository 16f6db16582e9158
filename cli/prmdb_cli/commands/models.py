"""`init`, `check`, `iconize` and `schema`: the commands that write or validate a model file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from prmdb_cli.options import (
    Encoding,
    ModelOutputPath,
    ProjectGroup,
    ResourceGroup,
    ResultOutputGroup,
    SummaryOutputGroup,
    declare_repeatable_option,
)
from prmdb_cli.progress import show_progress
from prmdb_cli.terminal import print_stdout
lazy from prmdb.commands.check import run_check
lazy from prmdb.iconize import iconize_class
lazy from prmdb.model.json_schema import read_json_schema
lazy from prmdb.scaffold.run import init_model


def _parse_role_columns(assignments: tuple[str, ...]) -> dict[str, str]:
    """Return the column of each role from the `ROLE=NAME` values of `--column`."""
    columns: dict[str, str] = {}
    for assignment in assignments:
        role, _, name = (part.strip() for part in assignment.partition("="))
        if not role or not name or role.lower() in columns:
            raise BadParameter("give each role once, as in --column home=HomeTeam.", param_hint="'--column'")
        columns[role.lower()] = name
    return columns


def handle_init(
    *,
    db: Annotated[
        str,
        Option("--db", metavar="DB", description="A database, a CSV, Parquet or Excel file, or a directory or glob."),
    ],
    template: Annotated[
        str | None, Option(metavar="NAME", description="A built-in model: league, ratings or items.")
    ] = None,
    tables: Annotated[
        tuple[str, ...], declare_repeatable_option("--table", "NAME", "Read only this table. May be repeated.")
    ] = (),
    columns: Annotated[
        tuple[str, ...],
        declare_repeatable_option("--column", "ROLE=NAME", "The column or SQL expression for a role of the template."),
    ] = (),
    target: Annotated[
        str | None, Option(metavar="TABLE.COLUMN", description="Search all the tables for what predicts this column.")
    ] = None,
    required: Annotated[
        tuple[str, ...], declare_repeatable_option("--require", "EXPR", "A parent that the target must have.")
    ] = (),
    banned: Annotated[
        tuple[str, ...],
        declare_repeatable_option(
            "--ban", "NAME", "A table, column, reference or parent that the search must not use."
        ),
    ] = (),
    out: ModelOutputPath = Path("model.yaml"),
    encoding: Encoding = None,
    options: ResourceGroup,
    output: SummaryOutputGroup,
) -> None:
    """Generate an initial model from your tables.

    With --target, the model predicts that column from the columns and aggregates that score best on held-out rows.
    With neither that nor a template, each table becomes a class, with the references that its rows support and an
    attribute for each column that has few distinct values. A template is matched to the columns of one table, in these
    roles:

    \b
    league    date, home, away, home_goals, away_goals, neutral
    margins   date, home, away, home_points, away_points, neutral
    matches   date, winner, loser; or date, player, opponent, result
    ratings   rater, item, rating
    items     student, question, correct, max_points

    Each also takes the role covariates: columns or SQL expressions, separated by commas.
    """
    role_columns = _parse_role_columns(columns)
    with show_progress(options) as options:
        result = init_model(
            db, out, template, tables, role_columns, options, output.overwrite, encoding, target, required, banned
        )
    output.write(result)


def handle_check(*, project: ProjectGroup, options: ResourceGroup, output: ResultOutputGroup) -> None:
    """Validate a model against its data.

    All errors are reported at once.
    """
    output.check_writable(project)
    with show_progress(options) as options:
        result = run_check(project, options)
    output.write(result)


def handle_iconize(
    *,
    project: ProjectGroup,
    class_name: Annotated[str, Argument(metavar="CLASS", description="The class to reduce.")],
    out: ModelOutputPath,
    options: ResourceGroup,
    output: SummaryOutputGroup,
) -> None:
    """Write the model with a class reduced to a table.

    The class's private attributes are summed out, which leaves the distribution of its public attributes given its
    inputs. A query that names no private attribute keeps its result.
    """
    with show_progress(options) as options:
        result = iconize_class(project, class_name, options, out, output.overwrite)
    output.write(result)


def handle_schema() -> None:
    """Print the JSON Schema of model files, for editors.

    \b
    prmdb schema > prmdb.schema.json
    Then begin a model with this line:
    # yaml-language-server: $schema=prmdb.schema.json
    """
    print_stdout(read_json_schema().rstrip())
