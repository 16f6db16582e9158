"""Scenarios in `simulate`.

A scenario that only observes is estimated by rejection sampling from the baseline's worlds, if enough of them match.
Any other is compiled and simulated separately.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

import numpy as np

from prmdb.arrays import BoolArray, IntArray, concat_ints
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.estimators import choose_sample_size
from prmdb.errors import PrmdbError
from prmdb.ground.evidence_changes import EvidenceChanges
from prmdb.ground.grounder import Grounding
from prmdb.options import QueryModifiers
from prmdb.scenarios import overlays
from prmdb.scenarios.evidence import fetch_line_rows
from prmdb.scenarios.table import EVIDENCE, ScenarioTable, get_subject_template
from prmdb.session import compile_query
from prmdb.simulation.row_counts import WorldFilters, WorldSimulation
from prmdb.skeleton.classes import Skeleton
from prmdb.source.open_source import Source
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.row_ids import ROW_ID_COLUMN

# A scenario needs at least this fraction of the requested worlds, and at least this many.
_MIN_ACCEPTED_FRACTION, _MIN_ACCEPTED_WORLDS = 0.1, 200
# Planning and warming up a separate simulation costs about as much as drawing this many worlds.
_RESTART_COST_IN_WORLDS = 2_000


def compile_scenario_query(
    source: Source, baseline_skeleton: Skeleton, modifiers: QueryModifiers, scenarios: ScenarioTable, scenario_id: int
) -> CompiledQuery:
    """Compile the query with the scenario `scenario_id` applied, over edited copies of the whole tables."""
    # The copies are temporary tables of the database of `source`.
    skeleton = copy(baseline_skeleton)
    skeleton.database = source.database
    scenario = scenarios.select_scenarios(source.database, np.array([scenario_id]))
    overlay = overlays.build_full_overlay(skeleton, scenario, scenario_id)
    query = compile_query(source, skeleton.model, modifiers, overlay=overlay)
    return overlays.apply_scenario_evidence(query, scenario)


def build_world_filters(changes: EvidenceChanges) -> WorldFilters:
    """Return the filters for the baseline (case 0) and for each possible scenario n that only observes (case n + 1)."""
    is_filterable = changes.only_observes & ~changes.is_impossible
    line_indices = np.flatnonzero(is_filterable[changes.scenarios])
    line_indices = line_indices[np.argsort(changes.scenarios[line_indices], kind="stable")]
    condition_counts = np.bincount(changes.scenarios[line_indices], minlength=len(is_filterable))[is_filterable]
    case_ids = concat_ints(0, np.flatnonzero(is_filterable) + 1)
    return WorldFilters(
        case_ids, concat_ints(0, condition_counts), changes.variables[line_indices], changes.states[line_indices]
    )


def run_until_enough_accepted(baseline: WorldSimulation, requested_worlds: int) -> BoolArray:
    """Draw more worlds for `baseline` while that is cheaper than simulating the rare scenarios separately.

    Returns:
        A mask of the cases that have enough accepted worlds. It always includes the baseline.
    """
    min_accepted = (
        max(_MIN_ACCEPTED_WORLDS, int(requested_worlds * _MIN_ACCEPTED_FRACTION))
        if len(baseline.sampler.variables)
        else 1
    )
    while True:
        drawn_count, accepted_counts = baseline.sampler.count, baseline.world_counts.sum(axis=1)
        insufficient_counts = accepted_counts[(accepted_counts < min_accepted) & (accepted_counts > 0)]
        sample_size = choose_sample_size(
            drawn_count,
            np.ceil(1.1 * drawn_count * min_accepted / insufficient_counts),
            requested_worlds + _RESTART_COST_IN_WORLDS,
        )
        if sample_size == drawn_count or len(accepted_counts) == 1:
            return (accepted_counts >= min_accepted) | (baseline.filters.case_ids == 0)
        baseline.run_until(int(sample_size), "drawing more worlds for the rarer scenarios")


@contextmanager
def open_scenario_scope(source: Source, scenario_name: object) -> Iterator[Source]:
    """Yield a copy of `source` whose temporary tables are dropped on exit.

    Errors get `scenario_name` as location prefix.
    """
    scoped_source = copy(source)
    with Database(source.database.connection, owned=False) as scoped_source.database:
        try:
            yield scoped_source
        except PrmdbError as error:
            error.place = f"scenario {scenario_name}" + (error.place and f", {error.place}")
            raise


def require_scenario_evidence(
    grounding: Grounding, query: CompiledQuery, scenarios: ScenarioTable, scenario_id: int
) -> Grounding:
    """Return `grounding` with the variables that the scenario observes or sets marked as query evidence.

    They are then checked for zero probability even if they cannot affect the query.
    """
    network, required_variables = grounding.network, [grounding.query_evidence]
    for subject, lines in scenarios.list_subjects(EVIDENCE):
        template, is_in_scenario = (
            get_subject_template(query, subject),
            build.equal(build.column("scenario"), build.literal(scenario_id)),
        )
        if template not in grounding.variable_blocks:
            continue
        rows = fetch_line_rows(
            grounding.row_tables[template.relation], build.select({}, lines, star=True, where=is_in_scenario)
        )[ROW_ID_COLUMN]
        required_variables.append(grounding.variable_blocks[template].variables[rows])
        if template in network.templates:
            # An observed value outside the attribute's domain is grounded as a separate variable.
            required_variables.append(
                np.flatnonzero(
                    (network.template_ids == network.templates.index(template)) & np.isin(network.rows, rows)
                )
            )
    variables: IntArray = concat_ints(*required_variables)
    return grounding._replace(query_evidence=variables[variables >= 0])
