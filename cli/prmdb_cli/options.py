"""The arguments and options that more than one command takes, each declared once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Context, Option

from prmdb.errors import QuestionError
from prmdb.options import Executor, InferenceOptions, Method, QueryModifiers
from prmdb_cli.completion import complete_model_path
from prmdb_cli.option_groups import OptionGroup
from prmdb_cli.output import Output
from prmdb_cli.terminal import print_stderr
lazy from prmdb.budget import limit_run
lazy from prmdb.output.files import FORMAT_BY_SUFFIX, resolve_output_target
lazy from prmdb.session import Project, open_project
lazy from prmdb.source.notes import collect_source_notes


def declare_path_option(metavar: str, description: str) -> Any:
    """Return an `Option` for a path. Typer does not check permissions, because the library's error includes a fix."""
    return Option(metavar=metavar, description=description, readable=False)


def declare_repeatable_option(flag: str, metavar: str, description: str) -> Any:
    return Option(flag, metavar=metavar, description=description, show_default=False)


@contextmanager
def _convert_to_usage_error() -> Iterator[None]:
    """Report the library's rejection of an option value as a usage error, which has exit code 2."""
    try:
        yield
    except QuestionError as error:
        message = f"{error.problem}; {error.fix}" if error.fix else error.problem
        raise BadParameter(message, param_hint=f"'{error.place}'") from None


Where = Annotated[
    str | None, Option(metavar="EXPR", description="For a Class.attribute: keep rows that match this column filter.")
]
Top = Annotated[
    int | None, Option(metavar="N", ge=1, description="For a Class.attribute: keep the N rows of highest mean.")
]
Summary = Annotated[
    bool, Option("--summary", description="Give a mean, sd and interval for every numeric or boolean variable.")
]
GroupBy = Annotated[
    tuple[str, ...],
    declare_repeatable_option("--group-by", "EXPR", "Evaluate an aggregate over a class for each value of this."),
]
WithColumns = Annotated[
    tuple[str, ...],
    declare_repeatable_option("--with", "COLUMN", "A plain column of each row to add, such as date or home.name."),
]
Targets = Annotated[
    tuple[str, ...], declare_repeatable_option("--target", "EXPR", "An expression to evaluate in every scenario.")
]
Scenarios = Annotated[
    str | None, Option(metavar="S", description="Scenarios, as for whatif, under which to repeat the simulation.")
]
By = Annotated[
    str | None,
    Option(metavar="EXPR", description="Walk-forward backtest: predict each value's rows from those of lower values."),
]
From = Annotated[str | None, Option("--from", metavar="V", description="The first value of --by to predict.")]
Keep = Annotated[
    tuple[str, ...],
    declare_repeatable_option(
        "--keep", "Class.attribute", "An attribute, or Class.*, to keep observed on held-out rows."
    ),
]
SchemaName = Annotated[str, Option("--schema", metavar="NAME", description="The schema of the posterior views.")]
ModelOutputPath = Annotated[Path, declare_path_option("FILE", "The model file to write.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", description="Replace an edited or foreign output. Source tables are never replaced."),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", description="The encoding of text files, if the detected one is wrong.")
]
_MemoryLimit = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        description="The memory limit, such as 2GB. Work that exceeds it spills to disk or is refused.",
    ),
]
_Threads = Annotated[int | None, Option(metavar="N", description="The maximum number of threads.")]
_Method = Annotated[
    Method,
    Option(
        description="auto uses exact inference where it fits, error bounds for recursive models, and otherwise "
        "sampling. bp is loopy belief propagation, with no error bound, for query, infer and report. laplace is the "
        "Gaussian at the mode of the real-valued attributes, with no error bound."
    ),
]
_Executor = Annotated[
    Executor,
    Option(description="Where exact inference runs. auto goes by estimated time and memory; duckdb spills to disk."),
]
_Tolerance = Annotated[
    float | None,
    Option(
        metavar="T",
        description="The maximum error: by default 0.01 for sampling and 1e-6 for a recursive model's bounds. "
        "For bp, the maximum change in the last sweep: 1e-6.",
    ),
]
_Interval = Annotated[float, Option(metavar="P", description="The central posterior mass between lower and upper.")]
_MaxSeconds = Annotated[
    float | None,
    Option(
        metavar="S",
        description="The timeout of the whole command. By default exact inference has none, "
        "and each run of the sampler, of bp or of a fit has 600.",
    ),
]
_Seed = Annotated[int, Option(metavar="N", description="The random seed. Equal seeds give equal results.")]
_Format = Annotated[
    Literal["table", "csv", "json"] | None,
    Option(description="The output format; table by default. csv and json have full precision."),
]


def _open_project(
    model: Annotated[
        Path,
        Argument(metavar="MODEL", description="The model file.", readable=False, autocompletion=complete_model_path),
    ],
    db: Annotated[
        str | None,
        Option(
            "--db",
            metavar="DB",
            description="A DuckDB, SQLite, CSV, Parquet or Excel file, a directory or glob, or a PostgreSQL or sc:// "
            "address. Overrides the model's database.",
        ),
    ] = None,
    encoding: Encoding = None,
) -> _Project:
    return open_project(model, db, encoding)


def _build_modifiers(
    given: Annotated[
        tuple[str, ...], declare_repeatable_option("--given", "EXPR", "Evidence, in addition to that in the tables.")
    ] = (),
    do: Annotated[
        tuple[str, ...],
        declare_repeatable_option("--do", '"X = v"', "Intervention: cut X from its parents and set it."),
    ] = (),
    likelihood: Annotated[
        tuple[str, ...],
        declare_repeatable_option(
            "--likelihood", '"X = a: 0.8, b: 0.2"', "Soft evidence: a likelihood for each state."
        ),
    ] = (),
    forget: Annotated[
        tuple[str, ...], declare_repeatable_option("--forget", "X", "Treat an observed attribute as unobserved.")
    ] = (),
    new: Annotated[
        tuple[str, ...], declare_repeatable_option("--new", "NAME=Class", "Name a generic instance for expressions.")
    ] = (),
) -> QueryModifiers:
    return QueryModifiers(given, do, likelihood, forget, new)


def _build_resource_options(memory_limit: _MemoryLimit = None, threads: _Threads = None) -> InferenceOptions:
    return _build_posterior_options(memory_limit=memory_limit, threads=threads)


def _build_method_options(
    method: _Method = "auto",
    max_seconds: _MaxSeconds = None,
    seed: _Seed = InferenceOptions.seed,
    memory_limit: _MemoryLimit = None,
    threads: _Threads = None,
    executor: _Executor = "auto",
) -> InferenceOptions:
    return _build_posterior_options(method, None, max_seconds, seed, memory_limit, threads, executor)


def _build_posterior_options(
    method: _Method = "auto",
    tolerance: _Tolerance = None,
    max_seconds: _MaxSeconds = None,
    seed: _Seed = InferenceOptions.seed,
    memory_limit: _MemoryLimit = None,
    threads: _Threads = None,
    executor: _Executor = "auto",
    interval: _Interval = InferenceOptions.interval,
) -> InferenceOptions:
    with _convert_to_usage_error():
        return InferenceOptions(
            method=method,
            tolerance=tolerance,
            interval=interval,
            max_seconds=max_seconds,
            seed=seed,
            memory_limit=memory_limit,
            threads=threads,
            executor=executor,
        )


@contextmanager
def _apply_limits(options: InferenceOptions) -> Iterator[None]:
    """Apply the timeout and the memory limit of `options` to the whole command, including its output.

    Then print the notes on how its files were read, which may also explain an error.
    """
    with limit_run(options.max_seconds, options.memory_limit), collect_source_notes() as notes:
        try:
            yield
        finally:
            for note in notes:
                print_stderr(note)


def _build_printed_output(format: _Format = None) -> Output:
    return Output(format or "table")


def _build_summary_output(format: _Format = None, overwrite: Overwrite = False) -> Output:
    return Output(format or "table", overwrite=overwrite)


def _build_result_output(
    context: Context,
    format: _Format = None,
    out: Annotated[
        Path | None,
        declare_path_option("FILE", "Write the result to a .csv, .json, .parquet, .xlsx, .txt or .duckdb file."),
    ] = None,
    table: Annotated[
        str | None, Option(metavar="NAME", description="The table in a .duckdb file; by default, the command's name.")
    ] = None,
    overwrite: Overwrite = False,
) -> Output:
    if out is None and table is None:
        return _build_summary_output(format, overwrite)
    with _convert_to_usage_error():
        formats = {**FORMAT_BY_SUFFIX, ".txt": "table"}
        target = resolve_output_target(str(context.info_name), out, table, overwrite, format, formats)
    return Output(target.format if target else "table", target, overwrite)


# A `type` alias is evaluated on use, so `--help` and completion do not import the library.
type _Project = Project

ProjectGroup = Annotated[_Project, OptionGroup(_open_project)]
ModifierGroup = Annotated[QueryModifiers, OptionGroup(_build_modifiers)]
ResourceGroup = Annotated[InferenceOptions, OptionGroup(_build_resource_options, _apply_limits)]
MethodGroup = Annotated[InferenceOptions, OptionGroup(_build_method_options, _apply_limits)]
PosteriorGroup = Annotated[InferenceOptions, OptionGroup(_build_posterior_options, _apply_limits)]
PrintedOutputGroup = Annotated[Output, OptionGroup(_build_printed_output)]
SummaryOutputGroup = Annotated[Output, OptionGroup(_build_summary_output)]
ResultOutputGroup = Annotated[Output, OptionGroup(_build_result_output)]
