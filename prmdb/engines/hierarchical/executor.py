"""Execution of a hierarchical plan as SELECT statements over the source tables' keys, without fetching rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from copy import copy

from sqlglot import exp

from prmdb.engines.base import Unsupported
from prmdb.engines.hierarchical.backward_sql import BackwardPass, build_backward_pass
from prmdb.engines.hierarchical.factors import HierarchicalFactors
from prmdb.engines.hierarchical.plan import Message, RelationStage
from prmdb.engines.hierarchical.stage_sql import SIZE_COLUMN, StageSqlBuilder
from prmdb.errors import StatementError
from prmdb.ir.templates import FactorTemplate
from prmdb.skeleton.rows import PARTITION_COLUMN, ManyToOneJoin, Relation, select_from
from prmdb.tuning import get_tuning
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.logspace import to_expression
from prmdb_sql.posterior import SharedRows
from prmdb_sql.types import is_integer

IMPOSSIBLE_EVIDENCE_MESSAGE = "the evidence is impossible"


class ZeroEvidence(Unsupported):
    """The forward pass found that the evidence has probability zero."""


class HierarchicalExecutor:
    """Runs the stages of a hierarchical plan in the database.

    If `materialize` is true, each step is stored in a temporary table. Otherwise it is added to `ctes`, for a WITH
    clause.

    Attributes:
        constant_cte_names: The `ctes` that read none of the data.
    """

    def __init__(
        self,
        stages: Sequence[RelationStage],
        factors: HierarchicalFactors,
        row_filters: Mapping[Relation, SqlExpr],
        materialize: bool,
    ) -> None:
        self.database, self.states, self.materialize = factors.database, factors.domains, materialize
        self.stage_builders = {
            stage.relation: StageSqlBuilder(stage, factors, row_filters.get(stage.relation)) for stage in stages
        }
        self.ctes: dict[str, SqlExpr] = {}
        self.constant_cte_names: list[str] = []
        self.messages: dict[Message, SqlExpr] = {}
        self._forward_tables: dict[Relation, SqlExpr] = {}
        self._backward_results: dict[Relation, BackwardPass] = {}
        self._cell_tables: dict[Relation, SqlExpr] = {}
        self._class_tables: dict[Relation, SqlExpr] = {}

    def copy_as_ctes(self) -> HierarchicalExecutor:
        """Return an executor of the same stages that only builds their SQL. The forward pass must not have run."""
        result = copy(self)
        result.materialize, result.ctes, result.messages = False, {}, {}
        result._forward_tables, result._backward_results, result._cell_tables = {}, {}, {}
        result.constant_cte_names, result._class_tables = [], {}
        return result

    def _register_step(self, query: SqlExpr) -> SqlExpr:
        """Store `query` as a temporary table or a CTE, and return a reference to it."""
        if self.materialize:
            return self.database.materialize_query(query)
        self.ctes[name := f"prmdb_step{len(self.ctes) + 1}"] = query
        return build.table(name)

    def _register_constant(self, query: SqlExpr) -> SqlExpr:
        """Like `_register_step`, for a `query` that reads none of the data."""
        table = self._register_step(query)
        self.constant_cte_names += [] if self.materialize else [table.name]
        return table

    def run_forward(self, progress: Callable[[float], None]) -> SqlExpr:
        """Run the forward pass. Return a one-row query with the columns `log_evidence` and `fault` (an error text or
        NULL).
        """
        contributions: list[SqlExpr] = [
            build.select({"share": to_expression(0.0), "fault": build.cast(exp.Null(), "VARCHAR")})
        ]
        for index, (relation, builder) in enumerate(self.stage_builders.items()):
            progress(index / len(self.stage_builders))
            self._forward_tables[relation] = forward_table = self._run_forward_stage(builder)
            self.messages |= {
                message: builder.build_message_query(message, forward_table)
                for message in builder.stage.outgoing_messages
            }
            contributions.append(builder.build_log_evidence_query(forward_table))
        contributions += [self._build_underflow_check(message) for message in self.messages if message.aggregate]
        return build.template(
            "SELECT sum(share) AS log_evidence, min(fault) AS fault FROM $all", all=build.union_all(contributions)
        )

    def _run_forward_stage(self, builder: StageSqlBuilder) -> SqlExpr:
        if not builder.has_cell_table:
            return self._register_step(builder.build_forward_query(self.messages, self._reads_forward_rows(builder)))
        self._cell_tables[builder.stage.relation] = cell_table = self._register_constant(
            builder.build_cell_table_query()
        )
        self._class_tables[builder.stage.relation] = class_table = self._register_step(builder.build_class_query())
        return builder.join_cell_table(class_table, cell_table)

    def _reads_forward_rows(self, builder: StageSqlBuilder) -> bool:
        """Return whether the backward pass reads the forward rows. In CTEs, that of a leaf stage starts anew."""
        return self.materialize or bool(builder.stage.incoming_messages)

    def _find_underflow(self, message: Message) -> tuple[SqlExpr, SqlExpr, SqlExpr]:
        """Return a backward table, the predicate of its rows where underflow affects the result, and an error text.

        Hazards near 1e-300 underflow, which matters only if other evidence is strong enough to offset such a hazard.
        """
        table, results = self._run_backward(message.join.target)
        ratios = results[message][len(results[message]) // 2 :]
        has_underflow = build.template(
            "$x BETWEEN 1e270 AND 1e308", x=build.call("greatest", *map(to_expression, ratios))
        )
        error_text = build.literal(f"the evidence about {message.aggregate} has odds past 1e270 on both sides")
        return table, has_underflow, error_text

    def _build_underflow_check(self, message: Message) -> SqlExpr:
        table, has_underflow, error_text = self._find_underflow(message)
        return build.select({"share": to_expression(0.0), "fault": error_text}, table, where=has_underflow, limit=1)

    def iter_failed_rows(self, required_joins: Set[ManyToOneJoin]) -> Iterator[tuple[Relation, SqlExpr]]:
        """Yield queries of the rows on which inference fails: their keys k0, k1, …, and the text `problem`.

        The forward pass must have run. A NULL key of one of `required_joins` is an error that the caller reports.
        """
        failures = [
            (message.join.target, *self._find_underflow(message)) for message in self.messages if message.aggregate
        ]
        for relation, builder in self.stage_builders.items():
            sends_all = {message.join for message in builder.stage.outgoing_messages} <= required_joins
            if sends_all and not builder.stage.constants and not builder.error_flags:
                continue
            is_impossible = build.not_(build.call("isfinite", builder.build_log_likelihood()))
            cases = [*builder.list_cpd_errors(), (is_impossible, build.literal(IMPOSSIBLE_EVIDENCE_MESSAGE))]
            is_failed = build.any_of(condition for condition, _ in cases)
            failures.append((relation, self._forward_tables[relation], is_failed, build.case(cases)))
        for relation, table, is_failed, problem in failures:
            inputs = {name: build.column(name) for name in self.stage_builders[relation].input_expressions}
            classes = build.select({**inputs, "problem": problem}, table, where=is_failed)
            yield relation, self._select_instances(relation, classes, {"problem": build.column("problem")}, None)

    def compute_log_evidence(self, progress: Callable[[float], None]) -> float:
        """Run the forward pass and return the log evidence.

        Raises:
            Unsupported: On any error or impossible evidence, because only ground inference can name the responsible
                rows.
        """
        try:
            ((value, error_text),) = self.database.fetch_rows(self.run_forward(progress))
        except StatementError as error:
            raise Unsupported(error.problem) from None
        if error_text or not math.isfinite(value):
            raise Unsupported(error_text) if error_text else ZeroEvidence(IMPOSSIBLE_EVIDENCE_MESSAGE)
        return value

    def find_impossible_partitions(self) -> list[int]:
        """Return the partitions, one per scenario, whose evidence has probability zero. The forward pass must
        have run.
        """
        contributions = [
            self.stage_builders[relation].build_log_evidence_query(table, by_partition=True)
            for relation, table in self._forward_tables.items()
        ]
        is_zero = build.template("NOT isfinite(share)")
        query = build.select(
            {"number": build.column(PARTITION_COLUMN)}, build.union_all(contributions), where=is_zero, distinct=True
        )
        return [partition for (partition,) in self.database.fetch_rows(query)]

    def _run_backward(self, relation: Relation) -> BackwardPass:
        """Return the cached backward pass of `relation`, after running those of its receivers."""
        if relation not in self._backward_results:
            backward = self._build_backward_pass(relation, self._forward_tables[relation])
            if self.stage_builders[relation].stage.incoming_messages:
                backward = backward._replace(rows=self._register_step(backward.rows))
            self._backward_results[relation] = backward
        return self._backward_results[relation]

    def _build_backward_pass(self, relation: Relation, rows: SqlExpr, key_names: Sequence[str] = ()) -> BackwardPass:
        builder = self.stage_builders[relation]
        queries = {message: self._build_backward_message(message) for message in builder.stage.outgoing_messages}
        for index, bucket in enumerate(builder.wide_buckets.values()):
            join = build.join(self._register_constant(bucket.build_conditionals_query()), f"w{index}")
            rows = build.select(
                {name: build.column(name) for name in bucket.column_names}, rows, star=True, joins=[join]
            )
        return build_backward_pass(builder, rows, queries, key_names)

    def _build_backward_message(self, message: Message) -> SqlExpr:
        receiver = message.join.target
        table, results = self._run_backward(receiver)
        keys = {f"k{index}": key for index, key in enumerate(self.stage_builders[receiver].target_keys[message])}
        return build.select(
            keys | {f"m{index}": to_expression(cell) for index, cell in enumerate(results[message])}, table
        )

    def build_marginals_query(
        self, relation: Relation, templates: Sequence[FactorTemplate], row_filter: SqlExpr | None
    ) -> SqlExpr:
        """Build a query with one row per instance of `relation` that passes `row_filter`.

        The key columns are k0, k1, …, and column pN_S is the probability of state S of `templates[N]`.
        """
        builder = self.stage_builders[relation]
        if self._reads_forward_rows(builder):
            backward = self._run_backward(relation)
            return self._select_instances(
                relation, backward.rows, _build_probabilities(backward, templates), row_filter
            )
        # The backward pass runs on instances, so that a reader's filter on the key restricts it.
        keys = _build_keys(relation)
        instances = select_from(relation, keys | builder.input_expressions, row_filter)
        if builder.has_cell_table:
            rows = builder.join_cell_table(instances, self._cell_tables[relation])
        else:
            rows = builder.compute_cells(instances, list(keys))
        backward = self._build_backward_pass(relation, rows, list(keys))
        columns = {name: build.column(name) for name in keys} | _build_probabilities(backward, templates)
        return build.select(columns, backward.rows)

    def _select_instances(
        self, relation: Relation, classes: SqlExpr, columns: Mapping[str, SqlExpr], row_filter: SqlExpr | None
    ) -> SqlExpr:
        """Select the keys of each instance that passes `row_filter`, and `columns` of its row of `classes`."""
        keys, builder = _build_keys(relation), self.stage_builders[relation]
        if builder.is_per_row and row_filter is None:
            return build.select({**dict(zip(keys, builder.keys, strict=True)), **columns}, classes)
        names = [key.name for key in builder.keys] or list(builder.input_expressions)
        instances = select_from(relation, keys | {name: builder.input_expressions[name] for name in names}, row_filter)
        return SharedRows(instances, classes, tuple(names)).build_join(
            {name: build.column(name) for name in keys} | {**columns}
        )

    def find_shared_rows(
        self, relation: Relation, templates: Sequence[FactorTemplate], row_filter: SqlExpr | None
    ) -> SharedRows | None:
        """Return the rows of `build_marginals_query` by equivalence class, or None unless that is smaller to store."""
        builder = self.stage_builders[relation]
        if not (self.materialize and builder.has_cell_table and builder.input_expressions):
            return None
        if (arrays := relation.load_arrays()) and arrays.row_count < get_tuning().min_rows_for_shared_posteriors:
            return None
        class_table = self._class_tables[relation]
        inputs: dict[str, SqlExpr] = {name: build.column(name) for name in builder.input_expressions}
        # A stored text may lose its collation.
        input_types = self.database.get_column_types(build.select(inputs, class_table)).values()
        is_smaller = build.template("sum($size) >= 2 * count(*)", size=build.column(SIZE_COLUMN))
        if not (
            all(sql_type in ("BOOLEAN", "UUID") or is_integer(sql_type) for sql_type in input_types)
            and self.database.fetch_rows(build.select({"is_smaller": is_smaller}, class_table))[0][0]
        ):
            return None
        backward = self._run_backward(relation)
        return SharedRows(
            select_from(relation, _build_keys(relation) | builder.input_expressions, row_filter),
            build.select(inputs | _build_probabilities(backward, templates), backward.rows),
            tuple(inputs),
        )


def _build_keys(relation: Relation) -> dict[str, SqlExpr]:
    keys = {f"k{index}": key for index, key in enumerate(relation.build_key_columns())}
    return keys | dict(zip([PARTITION_COLUMN], relation.build_partition_columns(), strict=False))


def _build_probabilities(backward: BackwardPass, templates: Sequence[FactorTemplate]) -> dict[str, SqlExpr]:
    return {
        f"p{template_index}_{state}": build.call("least", to_expression(cell), to_expression(1.0))
        for template_index, template in enumerate(templates)
        for state, cell in enumerate(backward.results[template])
    }
