"""The Typer application: the table of commands, and the options of `prmdb` itself."""

from collections.abc import Callable, Sequence
from typing import Annotated, cast
lazy from importlib.metadata import version

import typer
from typer.core import TyperGroup

from prmdb_cli.coercion import enable_direct_coercion
from prmdb_cli.commands import demo, exchange, inference, learning, models, prediction, publishing, report, simulation
from prmdb_cli.option_groups import expand_option_groups
from prmdb_cli.terminal import print_stdout
from prmdb_cli.verbose import Verbose
from prmdb_sql.option_names import use_flag_names

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.handle_demo,
    "init": models.handle_init,
    "check": models.handle_check,
    "query": inference.handle_query,
    "predict": prediction.handle_predict,
    "anomalies": prediction.handle_anomalies,
    "map": inference.handle_map,
    "explain": inference.handle_explain,
    "infer": publishing.handle_infer,
    "status": publishing.handle_status,
    "whatif": simulation.handle_whatif,
    "simulate": simulation.handle_simulate,
    "sample": simulation.handle_sample,
    "learn": learning.handle_learn,
    "backtest": learning.handle_backtest,
    "report": report.handle_report,
    "iconize": models.handle_iconize,
    "import": exchange.handle_import,
    "export": exchange.handle_export,
    "schema": models.handle_schema,
}


def _print_version(context: typer.Context, is_requested: bool) -> None:
    if is_requested and not context.resilient_parsing:
        print_stdout(f"prmdb {version('prmdb')}")
        raise typer.Exit


def _handle_root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, description="Show the version and exit."),
    ] = False,
) -> None:
    """Probabilistic relational models over the tables that you already have.

    For an example, run: prmdb demo university
    """


def build_command_group(arguments: Sequence[str] = ()) -> TyperGroup:
    """Return the root command. If `arguments` begin with a command's name, only that command is built, to save time."""
    app = typer.Typer(
        callback=_handle_root,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in COMMANDS.keys() & arguments[:1] or COMMANDS:
        app.command(name)(expand_option_groups(COMMANDS[name], verbose=Verbose))
    return enable_direct_coercion(cast(TyperGroup, typer.main.get_command(app)))


def invoke_command(arguments: Sequence[str]) -> None:
    """Parse and run one command line. All exceptions propagate, including Typer's usage errors and `Exit`."""
    group = build_command_group(arguments)
    # `demo` runs other commands through `context.obj`, because importing this module would be a cycle.
    with use_flag_names(), group.make_context("prmdb", list(arguments), obj=invoke_command) as context:
        group.invoke(context)
