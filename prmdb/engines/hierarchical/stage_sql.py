"""SQL generation for the forward pass of one stage of a hierarchical plan.

Rows with identical buckets form an equivalence class, which is computed once.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from sqlglot import exp

from prmdb.engines.base import Unsupported
from prmdb.engines.hierarchical.factors import MAX_CELLS, HierarchicalFactors
from prmdb.engines.hierarchical.plan import FactorScope, Message, RelationStage, TemplateElimination
from prmdb.engines.hierarchical.wide_buckets import WideBucket
from prmdb.ir.templates import AggregateCpd, FactorTemplate, ParentRef
from prmdb.skeleton.rows import PARTITION_COLUMN, get_structural_key, select_from
from prmdb_sql import build, logspace
from prmdb_sql.build import SqlExpr
from prmdb_sql.logspace import LOG_ZERO, CellValue, ProjectionBuilder, to_expression

SIZE_COLUMN = "size"
_MAX_LIST_CELLS = 2**17
# DuckDB's planning time grows faster than a statement's columns, and cannot be interrupted.
_MAX_STAGE_COLUMNS = 4000
# Live views and Spark have no ground elimination to fall back on.
_MAX_REQUIRED_STAGE_COLUMNS = 12_000
_MAX_CELL_TABLE_ROWS = 4096
_LEAF_CONDITIONAL_SQL = "CASE WHEN $seen < 0 THEN exp($x) WHEN $seen = $state THEN 1 ELSE 0 END"
_INVALID_CPD_MESSAGE = (
    "gives no distribution on some row, as when a probability is NULL or outside 0 to 1; or a value not seen before"
)


class StageSqlBuilder:
    """Generates the forward SQL of one relation's stage. The constructor builds the expressions of its cells.

    A minimum or maximum is computed from hazards. Its states are ordered into levels, starting from the result over no
    terms, and a term's hazard at a level is -ln P(below the level | not above it). The aggregate's hazard is the sum of
    its terms' hazards, which avoids cancellation.
    """

    def __init__(self, stage: RelationStage, factors: HierarchicalFactors, row_filter: SqlExpr | None) -> None:
        self.stage, self.factors, self.row_filter = stage, factors, row_filter
        self.input_expressions: dict[str, SqlExpr] = {}
        self._input_names: dict[Hashable, str] = {}
        # Incoming messages make almost every row distinct, so such rows are not grouped into equivalence classes.
        self.is_per_row = any(
            incoming.join.source is not factors.graph.skeleton.root_relation for incoming in stage.incoming_messages
        )
        self.partition = tuple(map(self.register_input, stage.relation.build_partition_columns()))
        self.keys = (
            (*map(self.register_input, stage.relation.build_key_columns()), *self.partition) if self.is_per_row else ()
        )
        self.source_keys = {
            outgoing: tuple(map(self.register_input, outgoing.join.source_keys)) for outgoing in stage.outgoing_messages
        }
        self.target_keys = {
            incoming: tuple(map(self.register_input, self._build_target_keys(incoming)))
            for incoming in stage.incoming_messages
        }
        self.projection = ProjectionBuilder("f")
        self.tables: dict[FactorScope, list[CellValue]] = {}
        self.error_flags: dict[FactorTemplate, SqlExpr] = {}
        self.conditionals: dict[FactorTemplate, list[list[CellValue]]] = {}
        self.hazards: dict[FactorTemplate, list[list[CellValue]]] = {}
        self.reach_probabilities: dict[FactorTemplate, list[list[CellValue]]] = {}
        self.wide_buckets: dict[FactorTemplate, WideBucket] = {}

        wide_templates = {candidate.template for candidate in stage.eliminations if self._is_wide(candidate)}
        self._leaf_templates = {candidate.template for candidate in stage.eliminations if self._is_leaf(candidate)}
        for template, factor in stage.factors.items():
            self.tables[factor], is_invalid = factors.build_factor(
                template, self.projection, self.register_input, template not in wide_templates | self._leaf_templates
            )
            self.error_flags |= {template: self.projection.add_column(is_invalid)} if is_invalid else {}
        for index, message in enumerate(stage.incoming_messages):
            self.tables[message.received] = self._build_received_cells(message, f"a{index}_")
        for elimination in stage.eliminations:
            self._eliminate_template(elimination)
            self._check_column_count()
        self.forward_cells = self._collect_forward_cells(include_conditionals=True)
        self._finite_inputs = self._find_finite_inputs()

    @property
    def has_cell_table(self) -> bool:
        """Whether the cells depend only on a few finite inputs, and so are computed once for each combination."""
        return self._finite_inputs is not None

    def _check_column_count(self) -> None:
        is_required = self.factors.graph.skeleton.live or self.factors.database.is_distributed
        if self.projection.column_count > (limit := _MAX_REQUIRED_STAGE_COLUMNS if is_required else _MAX_STAGE_COLUMNS):
            raise Unsupported(f"the rows of {self.stage.relation.name} need over {limit:,} SQL columns")

    def _find_finite_inputs(self) -> dict[str, Sequence[bool | int]] | None:
        if self.stage.incoming_messages or not self.forward_cells or self.factors.database.is_distributed:
            return None
        values_by_name: dict[str, Sequence[bool | int]] = {}
        for template in self.stage.factors:
            if (inputs := self.factors.list_finite_inputs(template)) is None:
                return None
            values_by_name |= {self.register_input(expression).name: values for expression, values in inputs}
        row_count = math.prod(map(len, values_by_name.values()))
        return values_by_name if row_count <= _MAX_CELL_TABLE_ROWS else None

    def register_input(self, expression: SqlExpr) -> SqlExpr:
        """Register `expression` as an input column of the stage, and return a reference to that column."""
        name = self._input_names.setdefault(get_structural_key(expression), f"c{len(self._input_names)}")
        self.input_expressions[name] = expression
        return build.column(name)

    def _build_target_keys(self, message: Message) -> Sequence[SqlExpr]:
        """Return the keys on which the incoming `message` is joined.

        For a message to one named row, the keys are NULL on all other rows, so that only that row leaves its
        equivalence class.
        """
        join = message.join
        is_target_row = build.all_of(map(build.equal, join.source_keys, join.target_keys, strict=False))
        return join.target_keys if self.is_per_row else [build.case([(is_target_row, key)]) for key in join.target_keys]

    def _get_shape(self, scope: Sequence[ParentRef]) -> list[int]:
        return [len(self.factors.domains[variable.template].values) for variable in scope]

    def count_cells(self, factor: FactorScope) -> int:
        return math.prod(self._get_shape(factor.variables))

    def map_cell_indices(self, scope: Sequence[ParentRef], factor: FactorScope) -> list[int]:
        """Return, for each cell of a table over `scope`, the index of the consistent cell of `factor`."""
        states = np.indices(self._get_shape(scope)).reshape(len(scope), -1)
        factor_states = [states[scope.index(variable)] for variable in factor.variables]
        return np.ravel_multi_index(factor_states, self._get_shape(factor.variables)).tolist()

    def get_levels(self, aggregate: FactorTemplate) -> list[object]:
        """Return the states of `aggregate` from lowest to highest precedence. The first is its result over no terms."""
        assert isinstance(aggregate.cpd, AggregateCpd)
        values = self.factors.domains[aggregate].values
        non_null_values = [value for value in values if value is not None]
        return [
            *values[len(non_null_values) :],
            *(non_null_values if aggregate.cpd.function == "max" else reversed(non_null_values)),
        ]

    def find_aggregate(self, elimination: TemplateElimination) -> FactorTemplate | None:
        """Return the aggregate whose term `elimination` eliminates, if any."""
        return next(
            (message.aggregate for message in self.stage.outgoing_messages if message.sent is elimination.message), None
        )

    def _build_received_cells(self, message: Message, prefix: str) -> list[CellValue]:
        """Return the log table of an incoming `message`. For an aggregate, it is reconstructed from the summed
        hazards.
        """
        context_count = self.count_cells(message.sent)
        incoming_cells: list[CellValue] = [
            build.column(f"{prefix}{index}") for index in range(self.count_cells(message.received))
        ]
        if message.aggregate is None:
            return incoming_cells
        levels, projection = self.get_levels(message.aggregate), self.projection
        cells: dict[object, list[CellValue]] = {}
        reach_probabilities: list[list[CellValue]] = [[] for _ in levels]
        log_remainders, self.reach_probabilities[message.aggregate] = (
            incoming_cells[:context_count],
            reach_probabilities,
        )
        for level in reversed(range(1, len(levels))):
            hazards = incoming_cells[level * context_count : (level + 1) * context_count]
            reach_probabilities[level] = [projection.compute_one_minus_exp(hazard) for hazard in hazards]
            pairs = zip(log_remainders, reach_probabilities[level], hazards, strict=True)
            cells[levels[level]], log_remainders = [], []
            for weight, reach_probability, hazard in pairs:
                cells[levels[level]].append(
                    projection.add_cells([weight, logspace.build_log(to_expression(reach_probability))])
                )
                log_remainders.append(projection.add_formula("$weight - $hazard", weight=weight, hazard=hazard))
        cells[levels[0]] = log_remainders
        return [cell for value in self.factors.domains[message.aggregate].values for cell in cells[value]]

    def _is_wide(self, elimination: TemplateElimination) -> bool:
        """Return whether the bucket must be stored in lists, and raise `Unsupported` if it is too wide and cannot be.

        Only live views use lists, since they have no fallback. Stored results are better served by ground variable
        elimination.
        """
        context_count, is_live = self.count_cells(elimination.message), self.factors.graph.skeleton.live
        cell_count = context_count * len(self.factors.domains[elimination.template].values)
        if cell_count <= MAX_CELLS:
            return False
        is_leaf = {*elimination.inputs} <= {*self.stage.factors.values()} and not self.find_aggregate(elimination)
        if not (is_live and is_leaf and context_count <= MAX_CELLS and cell_count <= _MAX_LIST_CELLS):
            raise _build_width_error(elimination.template)
        return True

    def _eliminate_template(self, elimination: TemplateElimination) -> None:
        template, message = elimination.template, elimination.message
        scope, context_count = (ParentRef((), template), *message.variables), self.count_cells(message)
        inputs = [
            [self.tables[factor][index] for index in self.map_cell_indices(scope, factor)]
            for factor in elimination.inputs
        ]
        if self._is_wide(elimination):
            if not all(isinstance(cell, float) for cells in inputs for cell in cells):
                raise _build_width_error(template)
            observed_state = self.factors.build_evidence_index(template)
            self.wide_buckets[template] = WideBucket(
                np.sum(np.array(inputs), 0).reshape(-1, context_count),
                observed_state and self.register_input(observed_state),
                f"w{len(self.wide_buckets)}_",
            )
            self.tables[message] = self.wide_buckets[template].build_message(self.projection)
            return
        bucket = [self.projection.add_cells(cells) for cells in zip(*inputs, strict=True)]
        columns = [bucket[context::context_count] for context in range(context_count)]
        if aggregate := self.find_aggregate(elimination):
            summed = [self._compute_hazards(template, aggregate, column) for column in columns]
            self.hazards[template] = [hazards for _, hazards in summed]
            self.reach_probabilities[template] = [
                [self.projection.compute_one_minus_exp(hazard) for hazard in hazards] for _, hazards in summed
            ]
        else:
            sum_out = (
                partial(self._sum_out_leaf, template)
                if template in self._leaf_templates
                else self.projection.compute_logsumexp
            )
            summed = [sum_out(column) for column in columns]
            self.conditionals[template] = [conditional for _, conditional in summed]
        self.tables[message] = [total for total, _ in summed]

    def _is_leaf(self, elimination: TemplateElimination) -> bool:
        """Return whether the bucket has only its variable's own CPD, which sums to 1."""
        template = elimination.template
        is_alone = elimination.inputs == (self.stage.factors.get(template),) and not self.find_aggregate(elimination)
        return is_alone and self.factors.is_normalized_by_row(template)

    def _sum_out_leaf(self, template: FactorTemplate, log_cells: list[CellValue]) -> tuple[CellValue, list[CellValue]]:
        """Like `compute_logsumexp` after applying the evidence, for a distribution `log_cells`. It needs no sum."""
        if not (evidence_index := self.factors.build_evidence_index(template)):
            return 0.0, [self.projection.add_formula("exp($x)", x=cell) for cell in log_cells]
        observed_state = self.register_input(evidence_index)
        branches = [(build.literal(index), to_expression(cell)) for index, cell in enumerate(log_cells)]
        log_total = self.projection.add_column(build.case(branches, to_expression(0.0), observed_state))
        return log_total, [
            self.projection.add_formula(_LEAF_CONDITIONAL_SQL, seen=observed_state, state=float(index), x=cell)
            for index, cell in enumerate(log_cells)
        ]

    def _compute_hazards(
        self, term: FactorTemplate, aggregate: FactorTemplate, log_weights: list[CellValue]
    ) -> tuple[CellValue, list[CellValue]]:
        """Return the log total of `log_weights`, which are indexed by state of `term`, and the hazard of each higher
        level.
        """
        by_value = dict(zip(self.factors.domains[term].values, log_weights, strict=True))
        log_total, *higher_cells = (by_value.get(value, LOG_ZERO) for value in self.get_levels(aggregate))
        hazards = []
        for cell in higher_cells:
            hazards.append(self.projection.compute_log1p_ratio(cell, log_total))
            log_total = self.projection.compute_logsumexp([log_total, cell])[0]
        return log_total, hazards

    def _get_sent_cells(self, message: Message) -> list[CellValue]:
        """Return the cells of an outgoing `message`: its log table, followed by the hazards for an aggregate."""
        cells = list(self.tables[message.sent])
        if message.aggregate:
            assert isinstance(message.aggregate.cpd, AggregateCpd)
            by_level = zip(*self.hazards[message.aggregate.cpd.term], strict=True)
            cells += [hazard for level in by_level for hazard in level]
        return cells

    def _collect_forward_cells(self, include_conditionals: bool) -> dict[str, SqlExpr]:
        """Return the columns that the messages and the log evidence read, and those for the backward pass, by name."""
        cells: list[CellValue] = [
            cell for outgoing in self.stage.outgoing_messages for cell in self._get_sent_cells(outgoing)
        ]
        cells += [*(self.tables[factor][0] for factor in self.stage.constants), *self.error_flags.values()]
        cells += [
            cell
            for table in (*self.conditionals.values(), *self.reach_probabilities.values())
            if include_conditionals
            for row in table
            for cell in row
        ]
        return {cell.name: cell for cell in cells if not isinstance(cell, float)}

    def build_class_query(self) -> SqlExpr:
        """Build the query with one row per equivalence class: the inputs that identify it, and its size."""
        if self.is_per_row:
            columns = {**self.input_expressions, SIZE_COLUMN: build.literal(1)}
            return select_from(self.stage.relation, columns, self.row_filter)
        rows = select_from(self.stage.relation, self.input_expressions or {"one": build.literal(1)}, self.row_filter)
        names = build_columns(self.input_expressions)
        return build.select({**names, SIZE_COLUMN: build.template("count(*)")}, rows, group_by=list(names.values()))

    def build_cell_table_query(self) -> SqlExpr:
        """Build the query of the cells for each combination of the finite inputs. It reads none of the data."""
        assert self._finite_inputs is not None
        combinations = build.select({"one": build.literal(1)})
        for name, values in self._finite_inputs.items():
            value = build.call("unnest", build.array(map(build.literal, values)))
            combinations = build.select({name: value}, combinations, star=True)
        columns = build_columns(self._finite_inputs) | self.forward_cells
        return self.projection.build_select(columns, combinations, self._finite_inputs)

    def join_cell_table(self, rows: SqlExpr, cell_table: SqlExpr) -> SqlExpr:
        """Add the cells of `cell_table` to `rows`, which have the stage's input columns."""
        assert self._finite_inputs is not None
        conditions = (build.equal(build.column(name, "t"), build.column(name, "cells")) for name in self._finite_inputs)
        join = build.join(cell_table, "cells", build.all_of(conditions) if self._finite_inputs else None)
        return build.select(self.forward_cells, rows, star=True, joins=[join])

    def compute_cells(self, rows: SqlExpr, key_names: Sequence[str]) -> SqlExpr:
        """Add the cells of a stage without incoming messages to `rows`, which have its inputs and `key_names`."""
        columns = build_columns([*key_names, *self.input_expressions])
        return self.projection.build_select(columns | self.forward_cells, rows, columns)

    def build_forward_query(self, message_queries: Mapping[Message, SqlExpr], include_conditionals: bool) -> SqlExpr:
        """Build the forward query, which adds the cells to the rows of `build_class_query`."""
        joins, incoming_columns = [], {}
        for index, message in enumerate(self.stage.incoming_messages):
            joins.append(build_message_join(message_queries[message], f"a{index}", self.target_keys[message]))
            for cell in range(self.count_cells(message.received)):
                incoming_columns[f"a{index}_{cell}"] = build.call(
                    "coalesce", build.column(f"m{cell}", f"a{index}"), to_expression(0.0)
                )
        source, columns = self.build_class_query(), build_columns([*self.input_expressions, SIZE_COLUMN])
        if joins:
            source = build.select(incoming_columns, source, star=True, joins=joins)
        cells = self._collect_forward_cells(include_conditionals)
        return self.projection.build_select(columns | cells, source, [*columns, *incoming_columns])

    def build_message_query(self, message: Message, forward_table: SqlExpr) -> SqlExpr:
        """Build the query that sums the cells of an outgoing `message` by foreign key."""
        keys = {f"k{index}": key for index, key in enumerate(self.source_keys[message])}
        totals = {f"m{index}": _build_weighted_sum(cell) for index, cell in enumerate(self._get_sent_cells(message))}
        return build.select(keys | totals, forward_table, group_by=list(self.source_keys[message]))

    def build_log_likelihood(self) -> SqlExpr:
        """Build a forward row's term of the log evidence: its constants, and messages whose foreign key is NULL."""
        cells = [to_expression(self.tables[factor][0]) for factor in self.stage.constants]
        for message in self.stage.outgoing_messages:
            is_key_null = build.any_of(map(build.is_null, self.source_keys[message]))
            cells.append(build.case([(is_key_null, to_expression(self.tables[message.sent][0]))], to_expression(0.0)))
        return build.sum_of(cells)

    def list_cpd_errors(self) -> list[tuple[SqlExpr, SqlExpr]]:
        """Return, for each CPD that may be invalid, the predicate of the forward rows where it is, and a message."""
        return [
            (is_invalid, build.literal(f"{template} {_INVALID_CPD_MESSAGE}"))
            for template, is_invalid in self.error_flags.items()
        ]

    def build_log_evidence_query(self, forward_table: SqlExpr, by_partition: bool = False) -> SqlExpr:
        """Build the query for this stage's contribution to the log evidence, and for any CPD error."""
        contribution = build.call("coalesce", _build_weighted_sum(self.build_log_likelihood()), to_expression(0.0))
        error_cases = ((build.call("bool_or", is_invalid), text) for is_invalid, text in self.list_cpd_errors())
        partition_columns = dict(zip([PARTITION_COLUMN], self.partition, strict=True)) if by_partition else {}
        columns = {"share": contribution, "fault": build.cast(build.case(error_cases), "VARCHAR"), **partition_columns}
        return build.select(columns, forward_table, group_by=list(partition_columns.values()))


def build_columns(names: Iterable[str]) -> dict[str, SqlExpr]:
    return {name: build.column(name) for name in names}


def _build_width_error(template: FactorTemplate) -> Unsupported:
    return Unsupported(f"eliminating {template} needs too many cells to store one per SQL column")


def _build_weighted_sum(cell: CellValue) -> SqlExpr:
    """Build the SQL sum of `cell` over equivalence classes, weighted by their sizes."""
    return build.call("sum", build.binary(exp.Mul, build.column(SIZE_COLUMN), to_expression(cell)))


def build_message_join(table: SqlExpr, alias: str, keys: Sequence[SqlExpr]) -> exp.Join:
    key_conditions = (
        build.equal(build.column(key.name, "t"), build.column(f"k{index}", alias)) for index, key in enumerate(keys)
    )
    return build.join(table, alias, build.all_of(key_conditions), "LEFT")
