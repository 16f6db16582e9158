"""Batched evaluation of a SELECT on sampled worlds, counting the worlds that produce each result row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import IntArray, compute_offsets, concat_ints
from prmdb.budget import rebalance_database_memory
from prmdb.engines.intervals import REPLICATE_COUNT
from prmdb.errors import QuestionError, StatementError, suggest_name
from prmdb.simulation.world_tables import WorldQueryInputs, WorldTables
from prmdb.simulation.worlds import WorldModel, WorldSampler
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

# The maximum cells in one batch of worlds, and the memory reserved per cell: half for arrays and half for DuckDB.
MAX_BATCH_CELLS, _BYTES_PER_CELL = 20_000_000, 40


class WorldFilters(NamedTuple):
    """Rejection sampling conditions for several cases, where case 0 is the baseline and case n + 1 is scenario n.

    Each case owns the next `condition_counts` elements of `variables` and `states`, and accepts the worlds in which all
    of those variables have those states.
    """

    case_ids: IntArray
    condition_counts: IntArray
    variables: IntArray
    states: IntArray

    @classmethod
    def accept_all_worlds(cls, case_id: int) -> WorldFilters:
        return cls(concat_ints(case_id), concat_ints(0), concat_ints(), concat_ints())

    def match_worlds(self, variables: IntArray, world_states: Any) -> tuple[IntArray, IntArray]:
        """Return the world index and the index into `case_ids` of each pair of a world and a case that accepts it.

        `world_states` has a row for each world and a column for each of the sorted `variables`.
        """
        mismatch_counts = np.zeros((len(world_states), len(self.states) + 1), np.int32)
        np.cumsum(
            world_states[:, np.searchsorted(variables, self.variables)] != self.states,
            axis=1,
            out=mismatch_counts[:, 1:],
        )
        world_indices, case_indices = np.nonzero(
            np.diff(mismatch_counts[:, compute_offsets(self.condition_counts)], axis=1) == 0
        )
        return world_indices, case_indices


class WorldSimulation:
    """Draws worlds from `model`, runs the query on each, and counts the result rows.

    Attributes:
        count_table: A table with the query's columns under `column_aliases`, then `case`, `stream` (the replicate) and
            `worlds`, the number of worlds that produced the row. It is stored in `database`, so it can outlive the
            compiled query's temporary tables.
        world_counts: The number of accepted worlds, by case index and replicate.
        is_certain: Whether the query reads no unobserved variable.
    """

    def __init__(
        self,
        database: Database,
        query_inputs: WorldQueryInputs,
        model: WorldModel,
        filters: WorldFilters,
        world_count: int,
    ) -> None:
        self._database, self._query_inputs, self.filters, self._settings = (
            database,
            query_inputs,
            filters,
            model.settings,
        )
        self._world_tables = WorldTables(query_inputs, model)
        with self._translate_query_errors():
            self.column_names = list(database.get_column_types(self._world_tables.build_schema_query()))
        self.column_aliases = [f"c{index}" for index in range(len(self.column_names))]
        self.sampler = WorldSampler(
            model, concat_ints(self._world_tables.variables, filters.variables), False, world_count
        )
        self.is_certain = not len(self._world_tables.variables)
        self.world_counts = np.zeros((len(filters.case_ids), REPLICATE_COUNT), np.int64)
        self.count_table: exp.Table | None = None

    def run_until(self, world_count: int, stage: str) -> None:
        """Draw and count worlds until there are `world_count`, reporting progress as `stage`.

        If no variable is sampled, all worlds are equal and only one is drawn.
        """
        sampler, filters = self.sampler, self.filters
        world_count = world_count if len(sampler.variables) else 1
        cells_per_world = self._world_tables.cells_per_world + len(filters.states) + len(filters.case_ids)
        batch_size = max(
            1, min(MAX_BATCH_CELLS, self._settings.available_bytes // _BYTES_PER_CELL) // max(cells_per_world, 20)
        )
        rebalance_database_memory(self._database, batch_size * cells_per_world * _BYTES_PER_CELL // 2)
        while (first_world := sampler.count) < world_count:
            self._settings.progress(stage, first_world / world_count)
            world_states = sampler.draw_worlds(min(batch_size, world_count - first_world))
            with Database(self._database.connection, owned=False) as batch_database, self._translate_query_errors():
                counts = self._count_batch(batch_database, world_states, first_world)
                if self.count_table is None:
                    self.count_table = self._database.create_temp_table(counts)[0]
                else:
                    batch_database.execute(exp.Insert(this=self.count_table, expression=counts))

    def _count_batch(self, batch_database: Database, world_states: Any, first_world: int) -> SqlExpr:
        """Add the batch `world_states` to `world_counts`, and return a SELECT of its rows for `count_table`."""
        world_indices, case_indices = self.filters.match_worlds(self.sampler.variables, world_states)
        replicates = (first_world + world_indices) % REPLICATE_COUNT
        self.world_counts += np.bincount(
            case_indices * REPLICATE_COUNT + replicates, minlength=self.world_counts.size
        ).reshape(-1, REPLICATE_COUNT)
        accepted = batch_database.register_arrays(
            {"world": world_indices, "case": self.filters.case_ids[case_indices], "stream": replicates}
        )
        group_columns = {name: build.column(name) for name in (*self.column_aliases, "case", "stream")}
        return build.select(
            {**group_columns, "worlds": build.template("count(*)")},
            self._world_tables.build_batch_query(
                batch_database, self.sampler.variables, world_states, self.column_aliases
            ),
            joins=[
                build.join(accepted, "taken", build.equal(build.column("world", "t"), build.column("world", "taken")))
            ],
            group_by=list(group_columns.values()),
        )

    @contextmanager
    def _translate_query_errors(self) -> Iterator[None]:
        """Re-raise a `StatementError` as a `QuestionError` at the query's location, with a suggested fix."""
        try:
            yield
        except StatementError as error:
            problem, fix = error.problem, "correct the query"
            if error.unknown_column:
                known_columns = list(self._query_inputs.iter_column_names())
                is_misspelt = known_columns and error.unknown_column.lower() not in map(str.lower, known_columns)
                fix = suggest_name(error.unknown_column, known_columns) if is_misspelt else fix
            elif error.is_correlation_unsupported:
                problem += " (the query runs as a correlated subquery, once for each world)"
                fix = "rewrite that part, for example with row_number() and QUALIFY"
            raise QuestionError(self._query_inputs.query.location, problem, fix) from None
