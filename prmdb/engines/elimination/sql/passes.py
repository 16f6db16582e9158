"""The two passes of an elimination plan in SQL. Each step is stored in a temporary table, which can spill to disk."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ints, factorize_rows
from prmdb.engines.elimination.plan import EliminationPlan
from prmdb.engines.elimination.sql import long_statements, wide_statements
from prmdb.engines.elimination.sql.layout import StepLayout, lay_out_steps
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

# A FROM item, or the columns of a table to load.
type Input = str | Mapping[str, np.ndarray]

# The address of a cell whose log value is 0. It is the input of a substitution that has no other.
_UNIT_ADDRESS = -1
# Each branch of a union pins several megabytes when it feeds a hash join, and those cannot spill.
_MAX_JOINED_BRANCHES = 4


def _name_arrays(prefix: str, arrays: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}{index}": array for index, array in enumerate(arrays)}


def _format_union(selects: list[str]) -> str:
    """Format `selects` as one FROM item, whose tree is shallow because DuckDB limits its depth."""
    if len(selects) > 16:
        halves = selects[: len(selects) // 2], selects[len(selects) // 2 :]
        selects = [f"SELECT * FROM {_format_union(half)} AS half" for half in halves]
    return f"({' UNION ALL '.join(selects)})"


def _concatenate_tables(columns: str, tables: Iterable[str]) -> str:
    return _format_union([f"SELECT {columns} FROM {table}" for table in tables])


def _build_list_routes(buckets: list[IntArray], sources: list[IntArray], cells: list[IntArray]) -> dict[str, Any]:
    """Return the columns of `routes` for a step with columns. Positions in a SQL list start at 1."""
    positions = np.concatenate(cells, axis=1) + 1
    return {"bucket": concat_ints(*buckets), "source": concat_ints(*sources), **_name_arrays("i", positions)}


def _build_strided_routes(layout: StepLayout, inputs: IntArray | slice) -> dict[str, IntArray]:
    """Return the columns of `routes` for the `inputs` of a step without columns."""
    strides = _name_arrays("s", layout.step.strides[:, inputs])
    return {"bucket": layout.get_bucket_ids(inputs), "start": layout.step.offsets[inputs], **strides}


class SqlPasses:
    """One forward and one backward pass of `plan` on the factor `tables`, with all their arithmetic in `database`.

    Use it inside `database.temp_table_scope()`.
    """

    def __init__(self, database: Database, plan: EliminationPlan, tables: FloatArray) -> None:
        self._database, self._tables, self._layouts = database, tables, lay_out_steps(plan)
        self._constant_offsets = plan.residual.offsets[plan.residual.offsets < len(tables)]
        # Table names by step index: its messages; its products, if it has no columns; what its senders read backward.
        self._messages: dict[int, str] = {}
        self._products: dict[int, str] = {}
        self._joints: dict[int, str] = {}
        # For a step whose equal buckets are computed once, the index of the bucket that stands for each.
        self._representatives: dict[int, IntArray] = {}

    @contextmanager
    def _prepare_query(self, format_statement: Callable[..., str], inputs: Mapping[str, Input]) -> Iterator[SqlExpr]:
        """Yield the statement over `inputs`, whose arrays stay loaded for the duration of the block."""
        with ExitStack() as stack:
            from_items = {
                name: value if isinstance(value, str) else stack.enter_context(self._database.load_arrays(value)).name
                for name, value in inputs.items()
            }
            yield self._database.wrap_generated_query(format_statement(**from_items))

    def _store_rows(self, format_statement: Callable[..., str], /, **inputs: Input) -> str:
        with self._prepare_query(format_statement, inputs) as query:
            return self._database.materialize_query(query).name

    def _fetch_arrays(self, format_statement: Callable[..., str], /, **inputs: Input) -> dict[str, Any]:
        with self._prepare_query(format_statement, inputs) as query:
            return self._database.fetch_arrays(query)

    def _limit_branches(self, union: str, branch_count: int) -> str:
        """Return the FROM item `union`, or a table of its rows if it has too many branches to be joined."""
        if branch_count <= _MAX_JOINED_BRANCHES:
            return union
        return self._store_rows("SELECT * FROM {union} AS branches".format, union=union)

    def _combine_lists(self, list_name: str, tables: list[str]) -> str:
        """Return a FROM item with the columns `bucket` and `list_name` of all `tables`, for a join."""
        return self._limit_branches(_concatenate_tables(f"bucket, {list_name}", tables), len(tables))

    def run_forward_pass(self, progress: Callable[[float], None]) -> tuple[float, IntArray]:
        """Compute the messages. Return the log evidence, and the variables whose messages are zero everywhere."""
        log_evidence, zero_mass_variables = float(self._tables[self._constant_offsets].sum()), []
        for index, layout in enumerate(self._layouts):
            progress(index / len(self._layouts))
            self._messages[index] = self._send_wide(index) if layout.is_wide else self._send_long(index)
            scales = self._fetch_scales(index)
            log_evidence += float(scales.sum())
            zero_mass_variables.append(layout.step.variables[0, scales == -np.inf])
        return log_evidence, concat_ints(*zero_mass_variables)

    def _fetch_scales(self, index: int) -> FloatArray:
        """Return the log of the constant that was divided out of each message of a step. It is -inf for all zeros."""
        layout, select = self._layouts[index], "SELECT bucket, scale FROM {table} WHERE total = scale"
        if layout.is_wide:
            # A message that no step receives is a constant.
            select = f"SELECT bucket, scale{'' if layout.receivers else ' + ln(mass0) AS scale'} FROM {{table}}"
        rows = self._fetch_arrays(select.format, table=self._messages[index])
        scales = np.full(layout.bucket_count, -np.inf)
        scales[rows["bucket"] - layout.step.message_offset] = rows["scale"]
        scales[scales <= wide_statements.MIN_LOG] = -np.inf
        return scales[self._representatives.get(index, slice(None))]

    def _send_wide(self, index: int) -> str:
        layout = self._layouts[index]
        step, offsets = layout.step, layout.step.offsets.copy()
        for sender in layout.message_inputs.keys() & self._representatives.keys():
            indices, start = layout.message_inputs[sender], self._layouts[sender].step.message_offset
            offsets[indices] = start + self._representatives[sender][offsets[indices] - start]
        is_read = np.ones(len(offsets), bool)
        # A step without columns reads each message at its own address.
        is_shareable = all(self._layouts[receiver].is_wide for receiver in layout.receivers)
        if is_shareable and (representatives := layout.find_equal_buckets(offsets)) is not None:
            self._representatives[index], is_read = representatives, representatives[step.buckets] == step.buckets
        inputs: dict[str, Input] = {}
        if len(factors := layout.factor_inputs[is_read[layout.factor_inputs]]):
            cells = self._tables.take(layout.compute_addresses(factors))
            inputs["factors"] = {"bucket": layout.get_bucket_ids(factors), **_name_arrays("c", cells)}
        if senders := {sender: indices[is_read[indices]] for sender, indices in layout.message_inputs.items()}:
            inputs["messages"] = self._combine_lists("message", [self._messages[sender] for sender in senders])
            inputs["routes"] = _build_list_routes(
                list(map(layout.get_bucket_ids, senders.values())),
                [offsets[indices] for indices in senders.values()],
                [layout.compute_message_cells(indices, self._layouts[sender]) for sender, indices in senders.items()],
            )
        statement = partial(wide_statements.format_forward_statement, step.shape[0], layout.message_size)
        return self._store_rows(statement, **inputs)

    def _send_long(self, index: int) -> str:
        step = (layout := self._layouts[index]).step
        input_counts = np.bincount(step.buckets, minlength=layout.bucket_count)
        buckets = {
            "bucket": step.message_offset + np.arange(layout.bucket_count),
            "input_count": np.maximum(input_counts, 1),
        }
        if step.substitution:
            buckets |= {"start": step.substitution[0], **_name_arrays("s", step.substitution[1])}
        routes, empty_buckets = _build_strided_routes(layout, slice(None)), buckets["bucket"][input_counts == 0]
        padding = {"bucket": empty_buckets, "start": np.full(len(empty_buckets), _UNIT_ADDRESS)}
        routes = {name: concat_ints(array, padding.get(name, 0 * empty_buckets)) for name, array in routes.items()}
        cells = list(map(self._format_message_cells, layout.message_inputs))
        if len(layout.factor_inputs) or step.substitution:
            cells.append(f"SELECT address, value FROM {self._factor_cells}")
        self._products[index] = products = self._store_rows(
            partial(long_statements.format_product_statement, step.shape, bool(step.substitution)),
            buckets=buckets,
            routes=routes,
            cells=self._limit_branches(_format_union(cells), len(cells)),
        )
        return self._store_rows(partial(long_statements.format_total_statement, bool(step.substitution), products))

    @cached_property
    def _factor_cells(self) -> str:
        """The table of the nonzero cells of the factor tables, by address."""
        addresses = np.flatnonzero(self._tables > -np.inf)
        cells = {"address": np.append(addresses, _UNIT_ADDRESS), "value": np.append(self._tables[addresses], 0.0)}
        return self._store_rows("SELECT address, value FROM {cells}".format, cells=cells)

    def _format_message_cells(self, index: int) -> str:
        layout, table = self._layouts[index], self._messages[index]
        if layout.is_wide:
            return long_statements.format_list_cells(layout.bucket_count, layout.message_size, table)
        return long_statements.format_message_cells(layout.bucket_count, table)

    def compute_marginals(self, cardinalities: IntArray, progress: Callable[[float], None]) -> FloatArray:
        """Run the backward pass, and return the marginals concatenated by variable id."""
        starts = compute_offsets(cardinalities)
        marginals = np.zeros(starts[-1])
        for layout, joints in self._iter_joints(progress, keeps_joints=False):
            step = layout.step
            if layout.is_wide:
                names = [f"p{state}" for state in range(step.shape[0])]
                rows = self._fetch_arrays(f"SELECT bucket, {', '.join(names)} FROM {{joints}}".format, joints=joints)
                states, probabilities = np.arange(len(names))[:, None], np.array([rows[name] for name in names])
            else:
                select = "SELECT bucket, state, sum(probability) AS probability FROM {joints} GROUP BY bucket, state"
                rows = self._fetch_arrays(select.format, joints=joints)
                states, probabilities = rows["state"], rows["probability"]
            marginals[starts[step.variables[0, rows["bucket"] - step.message_offset]] + states] = probabilities
        return marginals

    def compute_expected_counts(self, progress: Callable[[float], None]) -> FloatArray:
        """Run the backward pass, and return the expected number of factors that take each cell of the tables."""
        counts = np.bincount(self._constant_offsets, minlength=len(self._tables)).astype(float)
        for layout, joints in self._iter_joints(progress, keeps_joints=True):
            step, inputs, cell_count = layout.step, layout.factor_inputs, math.prod(layout.step.shape)
            if len(inputs) and layout.is_wide:
                keys = [step.offsets[inputs], *step.strides[:, inputs]]
                representatives, patterns = factorize_rows(keys, len(inputs))
                rows = self._fetch_arrays(
                    partial(wide_statements.format_count_statement, cell_count),
                    patterns={"pattern": patterns, "source": layout.get_bucket_ids(inputs)},
                    joints=joints,
                )
                addresses = layout.compute_addresses(inputs[representatives[rows["pattern"]]])
                np.add.at(counts, addresses, np.array([rows[f"c{cell}"] for cell in range(cell_count)]))
            elif len(inputs):
                statement = partial(long_statements.format_distribution_statement, step.shape, joints)
                rows = self._fetch_arrays(statement, routes=_build_strided_routes(layout, inputs))
                counts[rows["address"]] += rows["probability"]
        return counts

    def _iter_joints(self, progress: Callable[[float], None], keeps_joints: bool) -> Iterator[tuple[StepLayout, str]]:
        """Yield the steps in reverse order, each with the table of the posterior of its buckets.

        Without `keeps_joints`, a step that receives no message may have only the marginals of its variables.
        """
        for index, layout in reversed(list(enumerate(self._layouts))):
            progress(1 - (index + 1) / len(self._layouts))
            keeps_joint = keeps_joints or bool(layout.message_inputs)
            yield layout, self._receive_wide(index, keeps_joint) if layout.is_wide else self._receive_long(index)
            self._database.drop_temp_table(build.table(self._messages.pop(index)))

    def _receive_wide(self, index: int, keeps_joint: bool) -> str:
        layout = self._layouts[index]
        inputs: dict[str, Input] = {"buckets": self._messages[index]}
        if (representatives := self._representatives.get(index)) is not None:
            start = layout.step.message_offset
            bucket_ids = start + np.arange(layout.bucket_count)
            inputs["representatives"] = {"bucket": bucket_ids, "representative": start + representatives}
        if receivers := [receiver for receiver in layout.receivers if self._layouts[receiver].is_wide]:
            inputs["joints"] = self._combine_lists("joint", [self._joints[receiver] for receiver in receivers])
            inputs["routes"] = self._invert_routes(index, receivers)
        if len(receivers) < len(layout.receivers):
            inputs["message_joints"] = self._format_message_joints(index)
        statement = partial(
            wide_statements.format_backward_statement, layout.step.shape[0], layout.message_size, keeps_joint
        )
        self._joints[index] = self._store_rows(statement, **inputs)
        return self._joints[index]

    def _invert_routes(self, index: int, receivers: list[int]) -> dict[str, Any]:
        """Return the `routes` whose rows sum, for each cell of a message of step `index`, the cells that read it."""
        layout, buckets, sources, cells = self._layouts[index], [], [], []
        for receiver in map(self._layouts.__getitem__, receivers):
            inputs = receiver.message_inputs[index]
            cells.append(receiver.compute_reading_cells(inputs, layout))
            row_count = cells[-1].shape[1] // len(inputs)
            buckets.append(np.tile(receiver.step.offsets[inputs], row_count))
            sources.append(np.tile(receiver.get_bucket_ids(inputs), row_count))
        return _build_list_routes(buckets, sources, cells)

    def _receive_long(self, index: int) -> str:
        layout = self._layouts[index]
        joints = self._store_rows(
            partial(long_statements.format_joint_statement, bool(layout.step.substitution)),
            products=self._products[index],
            totals=self._messages[index],
            message_joints=self._format_message_joints(index) if layout.receivers else "",
        )
        self._database.drop_temp_table(build.table(self._products.pop(index)))
        if layout.message_inputs:
            self._joints[index] = self._store_rows(
                partial(long_statements.format_distribution_statement, layout.step.shape, joints),
                routes=_build_strided_routes(layout, concat_ints(*layout.message_inputs.values())),
            )
        return joints

    def _format_message_joints(self, index: int) -> str:
        """Format the posterior of the cells of those messages of step `index` that went to steps without columns."""
        layout = self._layouts[index]
        tables = (self._joints[receiver] for receiver in layout.receivers if not self._layouts[receiver].is_wide)
        input_joints = _concatenate_tables("address, probability", tables)
        message_joints = long_statements.format_message_joints(
            layout.step.message_offset, layout.bucket_count, layout.message_size, input_joints
        )
        return self._limit_branches(message_joints, len(layout.receivers))
