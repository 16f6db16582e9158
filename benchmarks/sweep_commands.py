"""The commands that the sweep times: calls of the API or the CLI, and queries on the published views."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

import prmdb
from benchmarks import shapes
from benchmarks.sweep_sources import open_postgres_cursor

MODEL_FILE = "school.yaml"
WORLDS = 100
# The API function of each command that takes no model.
_FUNCTIONS = {"demo": "demo", "import": "import_model", "init": "init", "schema": "schema"}


class CommandCall(NamedTuple):
    """A call of an API method or of its CLI command. `prerequisite` creates its input."""

    name: str
    arguments: tuple[str, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012
    prerequisite: CommandCall | None = None
    model_file: str = MODEL_FILE

    def iter_cli_arguments(self) -> Iterator[str]:
        yield self.name
        yield from [] if self.name in _FUNCTIONS else [self.model_file]
        yield from self.arguments
        for name, value in self.options.items():
            flag = "--" + name.replace("_", "-")
            if isinstance(value, dict):
                yield from (f"{flag}={key}={item}" for key, item in value.items())
            else:
                yield flag if value is True else f"{flag}={value}"

    def run(self) -> None:
        if self.name in _FUNCTIONS:
            function = getattr(prmdb, _FUNCTIONS[self.name])
        else:
            function = getattr(prmdb.open(self.model_file), self.name)
        function(*self.arguments, **self.options)


class ViewQuery(NamedTuple):
    """A SELECT on the views that `prerequisite` publishes for the source at `address`, from a plain client."""

    sql: str
    prerequisite: CommandCall
    address: str

    def run(self) -> None:
        if self.address.startswith("postgresql:"):
            with open_postgres_cursor(self.address) as cursor:
                cursor.execute(self.sql).fetch_arrow_table()
        else:
            with duckdb.connect(Path(MODEL_FILE).with_suffix(".duckdb"), read_only=True) as connection:
                connection.sql(self.sql).to_arrow_table()


def build_commands(shape: shapes.DatabaseShape, row_count: int, address: str) -> dict[str, CommandCall | ViewQuery]:
    """Return each command by its name in the table, for the source at `address`."""
    single_target = f"Student[{shape.format_key(1)}].level"
    class_query = "SELECT * FROM posterior.registration"
    row_query = f"SELECT * FROM posterior.student WHERE id = '{shape.format_key(1)}'"
    marginals_query = "SELECT state, avg(probability) FROM posterior.marginals GROUP BY state"
    infer, live = CommandCall("infer"), CommandCall("infer", options={"live": True})
    export = CommandCall("export", options={"out": "n.uai"})
    init_options, learn_options = {"db": address, "out": "first.yaml"}, {"out": "fitted.yaml"}
    init_target = CommandCall("init", options=init_options | {"target": "registration.grade"})
    roles = {"rater": "student_id", "item": "course", "rating": "grade"}
    template_options = {"template": "ratings", "table": "registration", "column": roles}
    return {
        "demo": CommandCall("demo", ("retention",), {"size": row_count // 100 + 2}),
        "schema": CommandCall("schema"),
        "init": CommandCall("init", options=init_options),
        "init-target": init_target,
        "init-template": CommandCall("init", options=init_options | template_options),
        "check": CommandCall("check"),
        "query-one": CommandCall("query", (single_target,)),
        "query-class": CommandCall("query", ("Student.level",)),
        "query-sample": CommandCall("query", ("Student.level",), {"method": "sample", "tolerance": 0.05}),
        "query-bp": CommandCall("query", ("Student.level",), {"method": "bp"}),
        "predict": CommandCall("predict", ("Registration.grade",)),
        "anomalies": CommandCall("anomalies", ("Registration.grade",)),
        "infer": infer,
        "infer-live": live,
        "status": CommandCall("status", prerequisite=infer),
        "view-class": ViewQuery(class_query, infer, address),
        "view-row": ViewQuery(row_query, infer, address),
        "view-marginals": ViewQuery(marginals_query, infer, address),
        "live-class": ViewQuery(class_query, live, address),
        "live-row": ViewQuery(row_query, live, address),
        "whatif": CommandCall("whatif", ("scenario",), {"target": single_target}),
        "simulate": CommandCall("simulate", ("SELECT count(*) AS n FROM student WHERE any_top",), {"worlds": WORLDS}),
        "sample": CommandCall("sample", options={"out": "world.duckdb"}),
        "explain": CommandCall("explain", (single_target,)),
        "map": CommandCall("map"),
        "report": CommandCall("report", options={"out": "report.html"}),
        "learn": CommandCall("learn", options=learn_options),
        "learn-regression": CommandCall("learn", (), learn_options, init_target, "first.yaml"),
        "backtest": CommandCall("backtest", options={"target": "Registration.grade"}),
        "iconize": CommandCall("iconize", ("Registration",), {"out": "icon.yaml"}),
        "export": export,
        "import": CommandCall("import", ("n.uai",), {"out": "imported", "as_rows": True}, prerequisite=export),
    }


def is_supported(command: str, shape: str, database: str) -> bool:
    """Return whether the manual offers `command` for a model of `shape` on `database`."""
    has_reals = shapes.SHAPES[shape].has_reals
    if command in ("infer-live", "live-class", "live-row"):
        return database == "duckdb" and not has_reals
    return not (has_reals and command in ("query-bp", "iconize", "export", "import"))
