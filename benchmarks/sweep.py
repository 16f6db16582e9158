"""Time every command at two sizes, and print a Markdown table with a row for each command.

A column is a shape from `shapes.py`, a database and an interface. By default a few columns cover each database and each
interface. With --shapes, --databases or --interfaces, the columns are all their combinations. Each figure is the
seconds of one run in a separate process. The CLI time covers the whole process, and the Python time excludes importing
prmdb and pandas. The views are read by a plain client in every column.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas  # noqa: F401  (imported before the clock starts)
import yaml

from benchmarks import memory, report, shapes
from benchmarks.child import ChildFailedError, run_with_limits
from benchmarks.clock import Clock
from benchmarks.private_postgres import PostgresServer
from benchmarks.sweep_commands import MODEL_FILE, CommandCall, ViewQuery, build_commands, is_supported
from benchmarks.sweep_sources import DATABASES, SourceFactory, get_server_cpu_seconds

ROW_COUNTS = (20_000, 200_000)
INTERFACES = ("python", "cli")


class Variant(NamedTuple):
    """One column of the table."""

    shape: str
    database: str
    interface: str


DEFAULT_VARIANTS = (
    Variant("plain", "duckdb", "python"),
    Variant("plain", "sqlite", "cli"),
    Variant("plain", "postgres", "python"),
    Variant("reals", "duckdb", "python"),
)


class Measurement(NamedTuple):
    """The cost of one run. `cpu_seconds` includes the PostgreSQL server, and `peak_bytes` does not."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int


def _prepare_command(directory: Path, command: CommandCall | ViewQuery) -> None:
    os.chdir(directory)
    if command.prerequisite:
        command.prerequisite.run()


def _get_cpu_seconds(server: PostgresServer | None) -> float:
    return sum(os.times()[:4]) + (get_server_cpu_seconds(server) if server else 0)


def _time_command(command: CommandCall | ViewQuery, interface: str, server: PostgresServer | None) -> Measurement:
    clock, start_cpu_seconds = Clock(), _get_cpu_seconds(server)
    if isinstance(command, CommandCall) and interface == "cli":
        clock.time_python_process("-m", "prmdb_cli", *command.iter_cli_arguments())
        peak_bytes = memory.get_child_peak_memory()
    else:
        memory.reset_peak_memory()
        with clock.measure_run():
            command.run()
        peak_bytes = memory.get_peak_memory()
    return Measurement(clock.seconds, _get_cpu_seconds(server) - start_cpu_seconds, peak_bytes)


def measure_command(
    sources: SourceFactory, name: str, variant: Variant, row_count: int, max_seconds: float
) -> Measurement | str:
    """Run the command `name` on a new copy of its source. If it does not finish, return the text of its cell."""
    shape = shapes.SHAPES[variant.shape]
    with tempfile.TemporaryDirectory(prefix="prmdb-benchmark-") as directory:
        address = sources.copy_source(variant.shape, row_count, variant.database, Path(directory))
        Path(directory, MODEL_FILE).write_text(yaml.safe_dump(shapes.build_model(shape, address), sort_keys=False))
        command = build_commands(shape, row_count, address)[name]
        server = sources.server if variant.database == "postgres" else None
        try:
            return run_with_limits(
                partial(_prepare_command, Path(directory), command),
                partial(_time_command, command, variant.interface, server),
                max_seconds,
            )
        except TimeoutError:
            return f"over {max_seconds:g}"
        except ChildFailedError as error:
            print(f"{name}, {', '.join(variant)}, {row_count:,} rows: {error}", file=sys.stderr)
            return "failed"


def _format_cell(results: Sequence[Measurement | str], use_cpu_time: bool) -> str:
    def format_result(result: Measurement | str) -> str:
        if isinstance(result, str):
            return result
        seconds = result.cpu_seconds if use_cpu_time else result.seconds
        return f"{seconds:.{2 if seconds < 0.995 else 1 if seconds < 9.95 else 0}f}"

    return " → ".join(map(format_result, results)) or "–"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    commands = list(build_commands(shapes.DatabaseShape(), 0, ""))
    parser.add_argument("--commands", nargs="+", choices=commands, default=commands, help="default: all")
    parser.add_argument("--shapes", nargs="+", choices=list(shapes.SHAPES))
    parser.add_argument("--databases", nargs="+", choices=DATABASES)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES)
    parser.add_argument("--rows", nargs="+", type=int, default=ROW_COUNTS, help="the sizes; default 20000 200000")
    parser.add_argument("--cpu", action="store_true", help="print CPU seconds, including the server's")
    parser.add_argument("--max-seconds", type=float, default=60, help="for each run; default 60")
    return parser.parse_args()


def _select_variants(arguments: argparse.Namespace) -> Sequence[Variant]:
    selections = (arguments.shapes, arguments.databases, arguments.interfaces)
    if not any(selections):
        return DEFAULT_VARIANTS
    axes = (selection or [default] for selection, default in zip(selections, DEFAULT_VARIANTS[0], strict=True))
    return list(map(Variant._make, product(*axes)))


def main() -> None:
    arguments = _parse_arguments()
    variants, peak_bytes = _select_variants(arguments), 0
    print(report.format_header(["command", *map(", ".join, variants)]))
    with tempfile.TemporaryDirectory(prefix="prmdb-benchmark-") as directory, ExitStack() as exit_stack:
        sources = SourceFactory(Path(directory), exit_stack)
        for name in arguments.commands:
            cells = []
            for variant in variants:
                row_counts = arguments.rows if is_supported(name, variant.shape, variant.database) else ()
                results = [measure_command(sources, name, variant, size, arguments.max_seconds) for size in row_counts]
                peak_bytes = max([peak_bytes, *(run.peak_bytes for run in results if isinstance(run, Measurement))])
                cells.append(_format_cell(results, arguments.cpu))
            print(report.format_row([name, *cells]), flush=True)
    print(f"\nNo run that finished held over {peak_bytes / 1e9:.1f} GB.")


if __name__ == "__main__":
    main()
