"""Policies: scenario lines that have a `where` condition in place of a key, and apply to every row that passes it."""

from collections.abc import Sequence
from itertools import batched

from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.resolver import ResolutionContext
from prmdb.errors import QuestionError, translate_sql_errors
from prmdb.model.expressions import parse_expression
from prmdb.scenarios.line_errors import LineErrorCollector
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal, template

# One scan of the rows evaluates this many conditions.
_CONDITIONS_PER_SCAN = 256

_CONDITIONS_SQL = """
    SELECT policy, min("where"), min(line), arg_min(scenario, line) FROM $lines
    WHERE policy IS NOT NULL GROUP BY 1 ORDER BY 3"""

_MATCHES_SQL = "SELECT * FROM (SELECT key, unnest($policies) AS policy FROM $rows) WHERE policy IS NOT NULL"

_EXPANDED_LINES_SQL = """
    SELECT line, scenario, key, value, policy FROM $lines WHERE policy IS NULL
    UNION ALL
    SELECT line, scenario, matches.key, value, policy FROM $lines JOIN $matches USING (policy)"""


class PolicyMatches:
    """The keys of the rows that pass each policy. A policy is a distinct pair of a class and a condition.

    Conditions are evaluated on the stored rows, before any line of the scenario is applied.
    """

    def __init__(self, query: CompiledQuery, errors: LineErrorCollector, lines: SqlExpr) -> None:
        self.query, self.errors, self.lines = query, errors, lines
        self._matches_by_class: dict[str, SqlExpr | None] = {}

    def expand_lines(self, lines: SqlExpr, model_class: ModelClass) -> SqlExpr:
        """Return `lines`, which name `model_class`, with each policy line replaced by a line for each matching row."""
        if (name := model_class.name.lower()) not in self._matches_by_class:
            self._matches_by_class[name] = None
            self._matches_by_class[name] = self._match_policies(model_class)
        matches = self._matches_by_class[name]
        return template(_EXPANDED_LINES_SQL, lines=lines, matches=matches) if matches else lines

    def _match_policies(self, model_class: ModelClass) -> SqlExpr | None:
        """Return a table of the policy id and key of each match in `model_class`, or None if it has no policy."""
        class_lines = template(
            "SELECT * FROM $lines WHERE lower(class) = $name", lines=self.lines, name=literal(model_class.name.lower())
        )
        policies = [
            (policy_id, text, self.errors.format_location(line_number, scenario_id))
            for policy_id, text, line_number, scenario_id in self.errors.database.fetch_rows(
                template(_CONDITIONS_SQL, lines=class_lines)
            )
        ]
        selects = []
        for batch in batched(policies, _CONDITIONS_PER_SCAN, strict=False):
            try:
                table = self._evaluate_conditions(model_class, batch)
            except QuestionError:
                # A failed scan does not say which of its conditions is invalid.
                for policy in batch:
                    self._evaluate_conditions(model_class, [policy])
                raise
            selects.append(build.select({}, table, star=True))
        return build.union_all(selects) if selects else None

    def _evaluate_conditions(self, model_class: ModelClass, policies: Sequence[tuple[int, str, str]]) -> SqlExpr:
        """Store the matches of `policies`, each an id, a condition and the location of its first line."""
        database, relation = self.errors.database, model_class.relation
        conditions = {
            policy_id: self._compile_condition(model_class, text, location) for policy_id, text, location in policies
        }
        columns = {
            f"p{policy_id}": build.case([(condition, literal(policy_id))])
            for policy_id, condition in conditions.items()
        }
        # Testing a condition is much cheaper than listing its result, so rows without a match are dropped first.
        has_match = build.all_of([model_class.build_membership(), build.any_of(conditions.values())])
        with translate_sql_errors(policies[0][2], "correct the condition in `where`", QuestionError):
            rows = database.materialize_locally(
                select_from(relation, {"key": relation.build_key_text(), **columns}, has_match)
            )
            return database.materialize_query(
                template(_MATCHES_SQL, rows=rows, policies=build.array(map(column, columns)))
            )

    def _compile_condition(self, model_class: ModelClass, text: str, location: str) -> SqlExpr:
        context = ResolutionContext(model_class, location, QuestionError, columns_only=True)
        return self.query.binder.bind_plain(
            parse_expression(text, location, QuestionError),
            self.query.create_row_scope(model_class, context),
            "write `where` over the columns of the row and of the rows that it refers to",
        )
