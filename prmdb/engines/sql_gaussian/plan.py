"""The plan of a Gaussian posterior in the database: what stays there, what is in memory; and its execution."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prmdb.budget import get_available_memory, rebalance_database_memory, release_database_memory, require_memory
from prmdb.engines.base import Operation, PlanRequest, Unsupported
from prmdb.engines.gaussian.errors import NotPositiveDefiniteError, build_singular_error
from prmdb.engines.settings import EngineSettings
from prmdb.engines.sql_gaussian import statements
from prmdb.engines.sql_gaussian.factors import build_factors
from prmdb.engines.sql_gaussian.forms import build_side_joins
from prmdb.engines.sql_gaussian.latents import LatentLayout
from prmdb.engines.sql_gaussian.mode import find_mode, store_factors
from prmdb.engines.sql_gaussian.moments import ArrayMoments, Moments, TableMoments
from prmdb.engines.sql_gaussian.precision import PlannedFactor, WeightedRows, plan_factor
from prmdb.engines.sql_gaussian.result import SqlGaussianResult
from prmdb.engines.sql_gaussian.targets import PlannedTarget, plan_target
from prmdb.engines.sql_gaussian.variances import SamplingSummary, choose_deflated_latents, estimate_variances
from prmdb.errors import format_list
from prmdb.ground.continuous.network import UnsupportedModelError
from prmdb.ground.continuous.value_types import ValueTypes
from prmdb.ir.graph import TemplateGraph
from prmdb.skeleton.rows import count_rows
from prmdb.tuning import get_tuning
from prmdb_sql import build
from prmdb_sql.option_names import format_option

# For each latent: its matrices, factors and moments; and the solver's arrays for each vector of a pass.
_BYTES_PER_LATENT, _BYTES_PER_VECTOR_ENTRY = 300, 64
# The share of the available memory for arrays. The database has the rest, for its joins with the vectors.
_ARRAY_MEMORY_SHARE = 0.6


class SqlGaussianPlan(NamedTuple):
    """The `factors` and `targets` over the latents of `layout`.

    Attributes:
        max_fetched_rows: The most rows of a block of the precision matrix, or of a target, that are held in memory.
        vector_count: The number of systems that share a pass.
    """

    layout: LatentLayout
    factors: list[PlannedFactor]
    targets: list[PlannedTarget]
    max_fetched_rows: int
    vector_count: int
    request: PlanRequest
    settings: EngineSettings

    @property
    def is_gaussian(self) -> bool:
        return all(planned.factor.is_gaussian for planned in self.factors)

    @property
    def memory_bytes(self) -> int:
        return self.layout.size * (_BYTES_PER_LATENT + _BYTES_PER_VECTOR_ENTRY * self.vector_count)

    def format_lines(self) -> Iterator[str]:
        """Yield the description for `explain --plan`."""
        layout, crossed = self.layout, [planned for planned in self.factors if planned.crossed_sides]
        large_targets = [
            planned.target.template for planned in self.targets if planned.row_count > self.max_fetched_rows
        ]
        is_sampled = large_targets or (
            crossed and sum(planned.row_count for planned in self.targets) > self.vector_count
        )
        label = "exact means and sampled sds" if is_sampled and not self.request.require_exact else "exact"
        algorithm = "conjugate gradients" if crossed else "a sparse Gaussian of grouped rows"
        yield (
            f"Plan: {label}, by {algorithm}, in DuckDB"
            if self.is_gaussian
            else f"Plan: approximate, by Newton's method and {algorithm}, in DuckDB"
        )
        latents = format_list((f"{template} ({space.size:,})" for template, space in layout.spaces.items()), 40)
        yield f"  Unknown reals, with their priors, in NumPy: {latents or 'none'}"
        observed = dict.fromkeys(planned.factor.form.template for planned in self.factors if planned.has_noise)
        yield f"  Observations, whose rows stay in the database: {format_list(observed, 40) or 'none'}"
        if large_targets:
            yield f"  Targets whose rows stay in the database: {format_list(large_targets, 40)}"
        memory = f"about {math.ceil(self.memory_bytes / 1e6):,} MB for {self.vector_count} vectors a pass"
        yield f"  Memory: {memory}, and the tables can spill to disk."
        if crossed:
            yield from ("", "SQL of a product with the precision matrix, for one vector:")
        for factor, crossed_sides in crossed:
            rows, weight = build.table(f"rows of {factor.form.template}"), factor.curvature
            for side, others in crossed_sides.items():
                joins = build_side_joins({other: build.table(f"vector at {other.format_path()}") for other in others})
                query = statements.build_product(side, others, rows, weight, joins, 1)
                yield f"-- {factor.form.template}, grouped by {side.format_path()}\n{build.render(query)};"


def build_plan(
    graph: TemplateGraph, settings: EngineSettings, request: PlanRequest, use_laplace: bool
) -> SqlGaussianPlan:
    """Plan `request` on `graph`, whose data checks have passed. Raise `Unsupported` if it has no such plan."""
    database, types, layout = graph.skeleton.database, ValueTypes(graph), LatentLayout(graph)
    is_check = request.operation is Operation.EVIDENCE_CHECK
    try:
        factors = list(build_factors(layout, types))
        if not (use_laplace or is_check) and (factor := next((item for item in factors if not item.is_gaussian), None)):
            raise Unsupported(
                f"{factor.form.template} is not normal, and the database has only the Laplace approximation for it "
                f"({format_option('method', 'laplace')})"
            )
        targets = [] if is_check else [plan_target(layout, types, target, use_laplace) for target in graph.targets]
    except UnsupportedModelError as error:
        raise Unsupported(error.problem) from None
    row_counts = count_rows(database, dict.fromkeys(factor.form.template.relation for factor in factors))
    max_rows = max(get_tuning().max_fetched_rows, 2 * layout.size)
    if request.require_exact and (target := next((item for item in targets if item.row_count > max_rows), None)):
        raise Unsupported(f"the sds of the {target.row_count:,} rows of {target.target.template} would be sampled")
    planned_factors = [plan_factor(factor, row_counts[factor.form.template.relation], max_rows) for factor in factors]
    # The database gives up its cache, so that the available memory is what the plan can divide.
    release_database_memory(database)
    spare_bytes = _ARRAY_MEMORY_SHARE * get_available_memory() / max(layout.size, 1) - _BYTES_PER_LATENT
    vector_count = int(np.clip(spare_bytes // _BYTES_PER_VECTOR_ENTRY, 1, statements.MAX_DRAWS_PER_PASS))
    plan = SqlGaussianPlan(layout, planned_factors, targets, max_rows, vector_count, request, settings)
    require_memory(plan.memory_bytes, "the plan", f"the vectors of its {layout.size:,} unknown reals")
    rebalance_database_memory(database, plan.memory_bytes)
    return plan


def run_plan(plan: SqlGaussianPlan) -> SqlGaussianResult | None:
    layout = plan.layout
    plan.settings.progress("reading the rows", 0.0)
    parts = store_factors(layout, plan.factors)
    if plan.request.operation is Operation.EVIDENCE_CHECK:
        return None
    try:
        return _solve_factors(plan, parts)
    except NotPositiveDefiniteError as error:
        template = next(template for template, part in layout.slices.items() if error.latent_index < part.stop)
        raise build_singular_error(template.location, error.latent_index) from None


def _solve_factors(plan: SqlGaussianPlan, parts: list[WeightedRows]) -> SqlGaussianResult:
    layout, database = plan.layout, plan.layout.graph.skeleton.database
    mode, precision = find_mode(layout, parts, plan.settings) if layout.size else (np.zeros((0, 1)), None)
    deflated_latents = choose_deflated_latents(layout, plan.vector_count)
    moments: dict[int, Moments] = {
        index: ArrayMoments(planned, mode, precision, database, deflated_latents)
        if planned.row_count <= plan.max_fetched_rows
        else TableMoments(planned, mode, database)
        for index, planned in enumerate(plan.targets)
        if planned.form
    }
    summary = SamplingSummary()
    if precision:
        summary = estimate_variances(
            precision,
            list(moments.values()),
            deflated_latents,
            plan.vector_count,
            plan.settings,
            plan.request.require_exact,
        )
    del precision
    tables = [moments.pop(index).store_moments() if index in moments else None for index in range(len(plan.targets))]
    for part in parts:
        database.drop_temp_table(part.rows)
    return SqlGaussianResult(database, plan.targets, tables, summary, not plan.is_gaussian, plan.settings.interval)
