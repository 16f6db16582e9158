"""Runs a demo: prints each of its command lines, quoted for a shell, and then executes it."""

import shlex
from collections.abc import Callable
from pathlib import Path

from prmdb.options import InferenceOptions
from prmdb.output.result import count_result_rows
from prmdb_cli.output import Output
from prmdb_cli.progress import show_progress
from prmdb_cli.terminal import print_stdout
from prmdb_datasets.demo_files import check_team, run_demo_query, write_demo
from prmdb_datasets.demos import FITTED_MODEL_FILE, RESULTS_FILE, Demo, DemoStep
from prmdb_sql import build


def run_demo(
    invoke_command: Callable[[list[str]], None],
    demo: Demo,
    directory: Path,
    size: int | None,
    team: str | None,
    overwrite: bool,
) -> None:
    # A relative path that begins with `-` would be parsed as an option.
    directory = directory.absolute() if str(directory).startswith("-") else directory
    with show_progress(InferenceOptions()) as options:
        options.progress("generating the tables", 0)
        files = write_demo(demo, directory, size, overwrite)
    if team is not None:
        check_team(files.database, team)
    print_stdout(
        f"The model is {files.model}. {'Generated' if files.is_new else 'Kept'} its tables in {files.database}."
    )
    if files.auxiliary_files:
        print_stdout(f"Beside them are {', '.join(path.name for path in files.auxiliary_files)}.")
    for step in demo.executed_steps:
        arguments = _build_arguments(step, files.model)
        arguments += ["--overwrite"] if overwrite and ("--out" in arguments or step.command == "infer") else []
        print_stdout(f"\n{step.caption}\n$ {_format_command_line('prmdb', *arguments)}" + ("" if step.report else "\n"))
        invoke_command(arguments)
        if step.report:
            _print_report(directory / RESULTS_FILE, directory / step.report, team if step.reads_team else None)
    print_stdout("\nWhat to try next:")
    for step in demo.suggested_steps:
        print_stdout(f"\n  # {step.caption}\n  {_format_command_line('prmdb', *_build_arguments(step, files.model))}")


def _print_report(results: Path, query: Path, team: str | None) -> None:
    """The command shown is for DuckDB's own client, which need not be installed."""
    choice = [] if team is None else ["-cmd", f"SET VARIABLE team = {build.render(build.literal(team))}"]
    print_stdout(f"$ {_format_command_line('duckdb', str(results), *choice)} < {_quote_argument(str(query))}\n")
    report = run_demo_query(results, query.read_text(encoding="utf-8"), team)
    if count_result_rows(report):
        Output().write(report)
    else:
        print_stdout("Nothing is at stake.")


def _build_arguments(step: DemoStep, model: Path) -> list[str]:
    step_arguments = (str(model.parent / value) if isinstance(value, Path) else value for value in step.arguments)
    return [step.command, str(model.parent / FITTED_MODEL_FILE if step.uses_fitted_model else model), *step_arguments]


def _format_command_line(*words: str) -> str:
    return " ".join(map(_quote_argument, words))


def _quote_argument(argument: str) -> str:
    """Like `shlex.quote`, but use double quotes where that is safe, so that SQL string literals stay readable."""
    fits_double_quotes = "'" in argument and not set(argument) & set('"$`\\!')
    return f'"{argument}"' if fits_double_quotes else shlex.quote(argument)
