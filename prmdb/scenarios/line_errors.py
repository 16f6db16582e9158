"""Collection of errors in the lines of a scenario table, each located by its row number and scenario name."""

import numpy as np

from prmdb.errors import ErrorCollector, QuestionError
from prmdb.skeleton.checks import MessageParts, build_message
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, template
from prmdb_sql.database import Database


class LineErrorCollector(ErrorCollector):
    """An error collector for the scenario table at `location`. `scenario_names` is indexed by scenario id."""

    def __init__(self, database: Database, location: str, scenario_names: np.ndarray) -> None:
        super().__init__()
        self.database, self.location, self.scenario_names = database, location, scenario_names

    def format_location(self, line_number: int, scenario_id: int | None) -> str:
        return f"{self.location}, row {line_number}" + (
            "" if scenario_id is None else f" (scenario {self.scenario_names[scenario_id]})"
        )

    def report_invalid_lines(self, lines: SqlExpr, is_invalid: SqlExpr, problem: MessageParts, fix: str) -> None:
        """Record one error for the first of `lines` that satisfies `is_invalid`, with a count of the others."""
        columns = {"line": column("line"), "scenario": column("scenario"), "problem": build_message(problem)}
        columns["count"] = template("count(*) OVER ()")
        first_invalid = build.select(columns, lines, where=is_invalid, order_by=[column("line")], limit=1)
        for line_number, scenario_id, problem_text, count in self.database.fetch_rows(first_invalid):
            suffix = f" (and {count - 1:,} more like it)" if count > 1 else ""
            self.add_error(QuestionError(self.format_location(line_number, scenario_id), problem_text + suffix, fix))
