"""The `simulate` command: the probability of each result row of a SELECT, estimated from posterior samples."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import IntArray, concat_ints
from prmdb.budget import require_memory
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.intervals import REPLICATE_COUNT
from prmdb.engines.settings import EngineSettings, resolve_settings
from prmdb.errors import ImpossibleEvidenceError, ToleranceError
from prmdb.options import InferenceOptions, QueryModifiers, check_integer
from prmdb.output.result import Result
from prmdb.planner.planner import reject_sql_executor
from prmdb.scenarios.evidence import compute_evidence_changes, list_evidence_targets
from prmdb.scenarios.parser import read_scenarios
from prmdb.scenarios.table import ASKED, ScenarioTable
from prmdb.session import Project, compile_query
from prmdb.simulation import scenarios as scenario_worlds
from prmdb.simulation.frequencies import ReplicateRowCounts, RowFrequencies, estimate_frequencies
from prmdb.simulation.query import SimulationQuery
from prmdb.simulation.row_counts import WorldFilters, WorldSimulation
from prmdb.simulation.world_tables import WorldQueryInputs
from prmdb.simulation.worlds import ground_targets
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.types import is_integer, is_numeric
from prmdb_sql.views import deduplicate_names

_PORTABLE_TYPES = ("BOOLEAN", "VARCHAR", "DATE", "TIMESTAMP")
_BYTES_PER_FREQUENCY = 100


class SimulationResults(NamedTuple):
    """The results of one run.

    Attributes:
        deltas: Each scenario's difference from `baseline`, or None without scenarios.
        absent_row_error: The error of the probability 0 of a row that `baseline` does not list.
    """

    baseline: Result
    deltas: Result | None
    absent_row_error: float


def run_simulate(
    project: Project,
    sql: str | Path,
    modifiers: QueryModifiers,
    options: InferenceOptions,
    worlds: int = 10_000,
    scenarios: Any = None,
) -> Result:
    """Run `sql` on `worlds` sampled worlds, and return the fraction of them that produce each distinct row.

    Args:
        sql: A SELECT, or the path of a file that contains one.
        scenarios: A frame, a path, a table name or a SELECT of scenario lines, each scenario to be compared with the
            baseline.
    """
    results = simulate_cases(project, sql, modifiers, options, worlds, scenarios)
    return results.deltas or results.baseline


def simulate_cases(
    project: Project, sql: str | Path, modifiers: QueryModifiers, options: InferenceOptions, worlds: int, scenarios: Any
) -> SimulationResults:
    """Like `run_simulate`, but also return the baseline with which the scenarios are compared."""
    check_integer("worlds", worlds, example=10_000)
    reject_sql_executor(options, "simulate")
    query, settings = SimulationQuery(sql), resolve_settings(options)
    with project.connect_source(options, hold_snapshot=True) as source:
        runner = _SimulationRunner(
            compile_query(source, project.model, modifiers), query, modifiers, settings, int(worlds)
        )
        scenario_table = None if scenarios is None else read_scenarios(runner.compiled_query, scenarios)
        project.release_snapshot(source)
        return runner.run_baseline() if scenario_table is None else runner.run_scenarios(scenario_table)


class _SimulationRunner:
    """Collects the row counts of each case: the baseline (case 0) and each scenario.

    A case with no worlds is impossible.
    """

    def __init__(
        self,
        compiled_query: CompiledQuery,
        query: SimulationQuery,
        modifiers: QueryModifiers,
        settings: EngineSettings,
        world_count: int,
    ) -> None:
        self.compiled_query, self.query, self.modifiers, self.settings, self.world_count = (
            compiled_query,
            query,
            modifiers,
            settings,
            world_count,
        )
        self.database, self.query_inputs = compiled_query.skeleton.database, WorldQueryInputs(compiled_query, query)
        self.count_selects: list[SqlExpr] = []
        self.world_counts_by_case: dict[int, IntArray] = {}
        self.certain_case_ids: list[int] = []
        self.posterior_error_bound, self.repeat_count, self.is_approximate = 0.0, 1, False

    def run_baseline(self) -> SimulationResults:
        model = ground_targets(self.compiled_query, self.query_inputs.list_targets(), False, self.settings)
        baseline = WorldSimulation(
            self.database, self.query_inputs, model, WorldFilters.accept_all_worlds(0), self.world_count
        )
        baseline.run_until(self.world_count, "simulating")
        self._collect_counts(baseline, concat_ints(0))
        row_values, estimates = self._estimate_row_frequencies(baseline.column_aliases, 1)
        return SimulationResults(
            _build_baseline_result(baseline, row_values, estimates), None, estimates.absent_row_error
        )

    def run_scenarios(self, scenarios: ScenarioTable) -> SimulationResults:
        """Simulate the baseline and every scenario, reusing the baseline's worlds where possible."""
        targets = [*self.query_inputs.list_targets(), *list_evidence_targets(self.compiled_query, scenarios)]
        model = ground_targets(self.compiled_query, targets, False, self.settings)
        filters, is_impossible = WorldFilters.accept_all_worlds(0), scenarios.is_impossible
        if model.grounding and not model.continuous_sampler:
            changes = compute_evidence_changes(self.compiled_query, scenarios, model.grounding)
            filters, is_impossible = scenario_worlds.build_world_filters(changes), changes.is_impossible
        baseline = WorldSimulation(self.database, self.query_inputs, model, filters, self.world_count)
        baseline.run_until(self.world_count, "simulating")
        self._collect_counts(
            baseline, np.flatnonzero(scenario_worlds.run_until_enough_accepted(baseline, self.world_count))
        )
        notes = [_describe_method(baseline)]
        if accepted_counts := [
            int(world_counts.sum()) for case_id, world_counts in self.world_counts_by_case.items() if case_id
        ]:
            notes.append(
                f"Scenarios answered from those worlds: {len(accepted_counts):,}, each from "
                f"{min(accepted_counts):,} or more."
            )
        remaining_ids = [
            candidate_id
            for candidate_id in np.flatnonzero(~is_impossible).tolist()
            if candidate_id + 1 not in self.world_counts_by_case
        ]
        for index, scenario_id in enumerate(remaining_ids):
            self.settings.progress("simulating scenarios separately", index / len(remaining_ids))
            with suppress(ImpossibleEvidenceError):
                self._simulate_separately(scenarios, scenario_id)
        if separate_count := len(self.world_counts_by_case) - 1 - len(accepted_counts):
            notes.append(f"Scenarios simulated separately: {separate_count:,}, each with {self.world_count:,} worlds.")
        if scenarios.list_subjects(ASKED):
            notes.append("The `ask` lines are ignored: the query defines the result of every scenario.")
        row_values, estimates = self._estimate_row_frequencies(baseline.column_aliases, len(scenarios.names) + 1)
        deltas = self._build_delta_result(baseline, scenarios.names, row_values, estimates)
        return SimulationResults(
            _build_baseline_result(baseline, row_values, estimates),
            deltas._replace(notes=(*notes, *scenarios.notes, *deltas.notes)),
            estimates.absent_row_error,
        )

    def _simulate_separately(self, scenarios: ScenarioTable, scenario_id: int) -> None:
        """Compile, ground and simulate the scenario `scenario_id` on worlds of its own."""
        skeleton, silent_settings = (
            self.compiled_query.skeleton,
            self.settings._replace(progress=lambda stage, fraction: None),
        )
        with scenario_worlds.open_scenario_scope(skeleton.source, scenarios.names[scenario_id]) as source:
            compiled_query = scenario_worlds.compile_scenario_query(
                source, skeleton, self.modifiers, scenarios, scenario_id
            )
            query_inputs, evidence_targets = (
                WorldQueryInputs(compiled_query, self.query),
                list_evidence_targets(compiled_query, scenarios),
            )
            model = ground_targets(
                compiled_query,
                [*query_inputs.list_targets(), *evidence_targets],
                bool(evidence_targets),
                silent_settings,
            )
            if model.grounding:
                model.grounding = scenario_worlds.require_scenario_evidence(
                    model.grounding, compiled_query, scenarios, scenario_id
                )
            simulation = WorldSimulation(
                self.database, query_inputs, model, WorldFilters.accept_all_worlds(scenario_id + 1), self.world_count
            )
            simulation.run_until(self.world_count, "simulating")
        self._collect_counts(simulation, concat_ints(0))

    def _collect_counts(self, simulation: WorldSimulation, case_indices: IntArray) -> None:
        """Record the counts of the cases at `case_indices` in the filters of `simulation`."""
        case_ids = simulation.filters.case_ids[case_indices].tolist()
        is_kept = exp.In(this=build.column("case"), expressions=list(map(build.literal, case_ids)))
        self.count_selects.append(build.select({}, simulation.count_table, star=True, where=is_kept))
        self.world_counts_by_case |= zip(case_ids, simulation.world_counts[case_indices], strict=True)
        self.posterior_error_bound = max(self.posterior_error_bound, simulation.sampler.check_posterior_error_bound())
        self.repeat_count = max(self.repeat_count, simulation.sampler.repeat_count)
        self.is_approximate |= simulation.sampler.is_approximate
        self.certain_case_ids += case_ids if simulation.is_certain else []

    def _estimate_row_frequencies(self, column_aliases: list[str], case_count: int) -> tuple[list[Any], RowFrequencies]:
        """Return the columns of the distinct result rows, in ascending row order, and the rows' frequencies.

        Raises:
            ToleranceError: If the replicates disagree about a row.
        """
        row_values, count_arrays = _fetch_row_counts(
            self.database, build.union_all(self.count_selects), column_aliases, case_count, self.query.location
        )
        row_count = len(row_values[0])
        world_counts = np.zeros((case_count, REPLICATE_COUNT), np.int64)
        world_counts[list(self.world_counts_by_case)] = list(self.world_counts_by_case.values())
        estimates = estimate_frequencies(
            ReplicateRowCounts(*count_arrays, total_world_counts=world_counts, row_count=row_count),
            np.isin(np.arange(case_count), self.certain_case_ids),
            self.repeat_count,
        )
        if estimates.has_poor_mixing:
            problem = "the answer is not within tolerance: the chains disagree about the query's rows"
            raise ToleranceError("sampling", problem, "soften the probabilities nearest to 0 and 1")
        bias_bound = np.nan if self.is_approximate else self.posterior_error_bound * min(case_count, 2)
        return row_values, estimates._replace(
            errors=estimates.errors + bias_bound, absent_row_error=estimates.absent_row_error + bias_bound
        )

    def _build_delta_result(
        self, baseline: WorldSimulation, scenario_names: np.ndarray, row_values: list[Any], estimates: RowFrequencies
    ) -> Result:
        """Return each scenario's row probabilities with their deltas from the baseline's."""
        probabilities, errors = estimates.frequencies, estimates.errors
        is_possible = np.isin(np.arange(len(probabilities)), list(self.world_counts_by_case))
        # One more row, all NULL, stands for an impossible scenario.
        probabilities, errors = (
            np.pad(matrix, ((0, 0), (0, 1)), constant_values=np.nan) for matrix in (probabilities, errors)
        )
        is_listed = np.where(is_possible[:, None], probabilities + probabilities[0] > 0, np.isnan(probabilities))
        is_listed[0] = False
        case_ids, row_ids = np.nonzero(is_listed)
        order = np.lexsort((-probabilities[0, row_ids], -probabilities[case_ids, row_ids], case_ids))
        case_ids, row_ids = case_ids[order], row_ids[order]
        estimate_columns = {"baseline": probabilities[0, row_ids], "probability": probabilities[case_ids, row_ids]}
        estimate_columns |= {
            "delta": estimate_columns["probability"] - estimate_columns["baseline"],
            "error": errors[case_ids, row_ids],
        }
        methods = np.where(estimate_columns["error"] == 0, "exact", "approximate" if self.is_approximate else "sampled")
        estimate_columns["method"] = np.where(is_possible[case_ids], methods, "impossible").astype(object)
        return Result(
            *_assemble_columns(
                {"scenario": scenario_names[case_ids - 1]}, baseline.column_names, row_values, row_ids, estimate_columns
            )
        )


def _build_baseline_result(baseline: WorldSimulation, row_values: list[Any], estimates: RowFrequencies) -> Result:
    """Return the rows that the worlds of `baseline` produced, the most probable first."""
    frequencies = estimates.frequencies[0]
    row_order = np.argsort(-frequencies, kind="stable")[: np.count_nonzero(frequencies)]
    estimate_columns = {"probability": frequencies[row_order], "error": estimates.errors[0, row_order]}
    columns, rename_notes = _assemble_columns({}, baseline.column_names, row_values, row_order, estimate_columns)
    return Result(columns, (_describe_method(baseline), *rename_notes))


def _fetch_row_counts(
    database: Database, count_table: SqlExpr, column_aliases: list[str], case_count: int, location: str
) -> tuple[list[Any], tuple[IntArray, IntArray, IntArray, IntArray]]:
    """Number the distinct result rows of `count_table` in ascending order.

    Returns:
        The columns of those rows, and the case id, row id, replicate and world count of each entry of `count_table`.
    """
    columns = {alias: build.column(alias, "t") for alias in column_aliases}
    row_number = build.template("row_number() OVER (ORDER BY 0) - 1")
    row_number.this.args["order"].set("expressions", list(columns.values()))
    rows, row_count = database.create_temp_table(
        build.select({"row": row_number}, build.select(columns, count_table, distinct=True), star=True)
    )
    ((entry_count,),) = database.fetch_rows(build.select({"n": build.template("count(*)")}, count_table))
    byte_count = _BYTES_PER_FREQUENCY * (row_count * (case_count + len(column_aliases)) + entry_count)
    require_memory(byte_count, location, f"{row_count * case_count:,} rows of results", "select fewer distinct rows")
    types = database.get_column_types(build.select(columns, rows))
    portable_columns = {alias: _cast_to_portable_type(columns[alias], types[alias]) for alias in column_aliases}
    records = database.fetch_rows(build.select(portable_columns, rows, order_by=[build.column("row")]))
    column_matches = (
        build.binary(exp.NullSafeEQ, column, build.column(alias, "rows")) for alias, column in columns.items()
    )
    count_columns = {name: build.column(name) for name in ("case", "row", "stream", "worlds")}
    arrays = database.fetch_arrays(
        build.select(count_columns, count_table, joins=[build.join(rows, "rows", build.all_of(column_matches))])
    )
    row_values = list(np.array(records, object).reshape(-1, len(column_aliases)).T)
    return row_values, (arrays["case"], arrays["row"], arrays["stream"], arrays["worlds"])


def _cast_to_portable_type(value: SqlExpr, sql_type: str) -> SqlExpr:
    """Cast `value` to a type that every output format supports."""
    if is_integer(sql_type) or sql_type in _PORTABLE_TYPES:
        return value
    return build.cast(value, "DOUBLE" if is_numeric(sql_type) else "VARCHAR")


def _assemble_columns(
    leading_columns: dict[str, Any],
    column_names: Sequence[str],
    row_values: Sequence[Any],
    row_ids: IntArray,
    trailing_columns: dict[str, Any],
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the query's columns at `row_ids` between the leading and trailing columns, and notes on renamed ones."""
    output_names = deduplicate_names([*leading_columns, *trailing_columns, *column_names])[
        len(leading_columns) + len(trailing_columns) :
    ]
    columns = {
        name: np.append(column, [None])[row_ids].tolist() for name, column in zip(output_names, row_values, strict=True)
    }
    return leading_columns | columns | trailing_columns, tuple(_generate_rename_notes(column_names, output_names))


def _generate_rename_notes(column_names: Sequence[str], output_names: Sequence[str]) -> Iterator[str]:
    for name, output_name in zip(column_names, output_names, strict=True):
        if name != output_name:
            yield (
                f"The query's column {name} is named {output_name}, as the result already has a column {name.lower()}."
            )


def _describe_method(baseline: WorldSimulation) -> str:
    if baseline.is_certain:
        return "The query reads nothing uncertain, so every world gives the same rows."
    if baseline.sampler.is_approximate:
        return f"Drew {baseline.sampler.count:,} worlds from the Gaussian at the mode, whose error is unknown."
    method_description = "exactly and independently" if baseline.sampler.is_exact else "from independent chains"
    return (
        f"Drew {baseline.sampler.count:,} worlds {method_description}; each error is half the width of a 95% interval."
    )
