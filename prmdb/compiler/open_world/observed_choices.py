"""The likelihood that an `among` chooses the key that its owner stores."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import BindingContext, build_row_filter, is_uncertain
from prmdb.compiler.open_world import weights
from prmdb.compiler.open_world.candidates import CandidatePairs, bind_candidates
from prmdb.compiler.open_world.exponential_race import (
    ExponentialRace,
    TimeGrid,
    build_poisson_factors,
    build_relative_time_grid,
)
from prmdb.compiler.open_world.weight_analysis import find_exponent
from prmdb.ir.cpd_builders import cast_to_double
from prmdb.ir.templates import CHILD_STATE, NORMALIZE, FactorTemplate, StochasticCpd, TemplateLabel
from prmdb.model import spec
from prmdb.skeleton.aggregate_rows import build_column_aggregate
from prmdb.skeleton.classes import SlotDefinition
from prmdb.skeleton.derived_rows import POSITION_COLUMN, build_pair_join
from prmdb.skeleton.rows import (
    JoinPath,
    LazyPredicate,
    ManyToOneJoin,
    build_target_exists,
    make_symbol,
    rebase_expression,
)
from prmdb.tuning import get_tuning
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# The table also has cells in which `weight` exceeds `total`. No world reaches them.
_CHOICE_PROBABILITY = "CASE WHEN $weight > 0 AND $total > 0 THEN least($weight / $total, 1) ELSE 0 END"
_RELATIVE_WEIGHT = "CASE WHEN $chosen <= 0 THEN 0 ELSE $weight / $chosen END"


class StoredKeyCase(NamedTuple):
    """A case of the `fill` of `definition`, with the conditions under which a stored key is an observation of it.

    `join` follows that key, which is stored in the owner's row or in the row that refers back to the owner.
    """

    definition: SlotDefinition
    join: ManyToOneJoin
    fill: object
    conditions: tuple[SqlExpr, ...]


class ObservedChoice(NamedTuple):
    """The evidence that an `among` chose the stored key, on the owners that satisfy `row_filter`.

    Its likelihood is `probability` times the observed `factors`, each of which has its path to the owner.
    """

    probability: SqlExpr
    row_filter: SqlExpr
    factors: Mapping[FactorTemplate, JoinPath] = {}


class ObservedChoiceCompiler:
    """Compiles the likelihood of the stored keys of one `case` whose fill is `among`.

    With `is_shared`, neither candidates nor weights depend on the owner, so one set of pairs can serve all owners.
    """

    def __init__(
        self,
        compiler: CompilerContext,
        binding: BindingContext,
        case: StoredKeyCase,
        among: spec.AmongFill,
        name: TemplateLabel,
        is_shared: bool,
    ) -> None:
        self.compiler, self.case, self.among, self.name = compiler, case, among, name
        self.owners = host = binding.restrict_rows(case.conditions)
        self.row_filter = build_row_filter(case.conditions) or build.literal(True)
        self.applies = build.is_true(build.all_of(filter(is_uncertain, case.conditions)))
        # The path from an owner to the row that has its pairs.
        self.to_host: JoinPath = ()
        if is_shared:
            skeleton = compiler.skeleton
            self.to_host = skeleton.get_path_to_root(binding.relation)
            has_owner = build_column_aggregate(
                skeleton, "max", self.to_host[0], build.is_true(self.row_filter), case.definition.location
            )
            host = BindingContext(skeleton.root_relation, None, binding.reference_uses, build.is_true(has_owner))
        self.candidates = bind_candidates(compiler, host, case.definition, among)

    def compile_likelihood(self) -> ObservedChoice:
        compiler, candidates, tuning = self.compiler, self.candidates, get_tuning()
        if not candidates.get_row_join():
            return ObservedChoice(build.literal(0.0), build.literal(False))
        is_learned, allows_race = weights.is_learned(compiler, candidates), weights.allows_race(compiler, candidates)
        if is_learned and not is_uncertain(candidates.weight):
            return self._compile_selector()
        if weights.is_real_weight(compiler, candidates):
            is_certain = candidates.is_candidate is None and not is_uncertain(self.applies)
            if allows_race and is_certain and candidates.fetch_max_count(compiler) > tuning.max_summed_real_weights:
                return self._compile_real_race()
            return self._compile_ratio("$weight / $total" if find_exponent(candidates.weight) else None)
        if is_learned and allows_race:
            return self._compile_race(build_relative_time_grid(candidates.fetch_max_count(compiler)), is_relative=True)
        max_total_count = tuning.max_shared_weight_totals if self.to_host else tuning.max_weight_totals
        grid = weights.choose_time_grid(compiler, candidates, max_total_count)
        return self._compile_race(grid, is_relative=False) if grid else self._compile_ratio()

    def _join_stored_pair(self, candidates: CandidatePairs, to_host: JoinPath) -> tuple[JoinPath, SqlExpr]:
        """Return the path from an owner to the pair of its stored key, and the predicate of the owners with one."""
        to_owner, to_row, join = candidates.to_owner, candidates.get_row_join(), self.case.join
        assert to_row
        keys = (*to_owner.target.build_key_columns(to_host), *to_row.target.build_key_columns((join,)))
        to_pair = (build_pair_join(self.case.definition.slot.name, join.source, keys, to_owner, to_row),)
        return to_pair, build.all_of([self.row_filter, build_target_exists(to_pair)])

    def _compile_ratio(self, ratio_sql: str | None = None) -> ObservedChoice:
        """Divide the stored key's weight by the total, with the formula `ratio_sql` if every weight is positive."""
        to_pair, row_filter = self._join_stored_pair(self.candidates, self.to_host)
        weight = weights.compile_weight(self.compiler, self.candidates, self.name)
        total = weights.compile_total(self.compiler, self.candidates, weight, self.name)
        probability = build.template(
            ratio_sql or _CHOICE_PROBABILITY,
            weight=rebase_expression(to_pair, weight),
            total=rebase_expression(self.to_host, total),
        )
        return ObservedChoice(probability, row_filter)

    def _compile_selector(self) -> ObservedChoice:
        """Observe a selector with plain weights, whose distribution over all candidates gives learning its curvature.

        A stored key of weight 0 is no evidence.
        """
        candidates = self.candidates
        to_pair, row_filter = self._join_stored_pair(candidates, self.to_host)
        is_possible = build.is_true(build.binary(exp.GT, candidates.weight, build.literal(0)))
        position = rebase_expression(to_pair, POSITION_COLUMN)
        states = tuple(range(1, candidates.fetch_max_count(self.compiler) + 1))
        weight = rebase_expression(self.to_host, weights.build_position_weight(self.compiler, candidates))
        if is_uncertain(self.applies):
            weight = build.case([(self.applies, weight)], cast_to_double(build.equal(CHILD_STATE, position)))
        selector = FactorTemplate(self.name, self.owners.relation, self.case.definition.location, states)
        selector.set_cpd(StochasticCpd(weight, build.literal(NORMALIZE)))
        selector.row_filter = build.all_of([row_filter, rebase_expression(to_pair, is_possible)])
        selector.observed_value = position
        return ObservedChoice(build.literal(1.0), selector.row_filter, {selector: ()})

    def _bind_own_pairs(self) -> tuple[CandidatePairs, JoinPath, SqlExpr, SqlExpr]:
        """Return each owner's own pairs, their path to the chosen one, the test for it, and the owners' filter."""
        candidates = self.candidates
        if self.to_host:
            candidates = bind_candidates(self.compiler, self.owners, self.case.definition, self.among)
        to_pair, row_filter = self._join_stored_pair(candidates, ())
        to_chosen = (candidates.to_owner, *to_pair)
        is_chosen = build.equal(POSITION_COLUMN, rebase_expression(to_chosen, POSITION_COLUMN))
        return candidates, to_chosen, is_chosen, row_filter

    def _compile_race(self, grid: TimeGrid, is_relative: bool) -> ObservedChoice:
        """With `is_relative`, divide the weights by the chosen one, so that `grid` suits any parameter values."""
        candidates, to_chosen, is_chosen, row_filter = self._bind_own_pairs()
        weight = weights.compile_weight(self.compiler, candidates, self.name, None if is_relative else grid)
        if is_relative:
            weight = build.template(_RELATIVE_WEIGHT, weight=weight, chosen=rebase_expression(to_chosen, weight))
        race = ExponentialRace(candidates, grid._replace(has_infinity=False), self.name, row_filter, self.applies)
        factors = race.build_factors(weight, wrap_as_single_input(is_chosen), build.literal(1), build.literal(True))
        return _build_race_evidence(candidates, row_filter, *factors)

    def _compile_real_race(self) -> ObservedChoice:
        candidates, _, is_chosen, row_filter = self._bind_own_pairs()
        is_exponential = find_exponent(candidates.weight)
        weight = candidates.weight if is_exponential else weights.compile_weight(self.compiler, candidates, self.name)
        factors = build_poisson_factors(candidates, self.name, row_filter, weight, is_chosen)
        return _build_race_evidence(candidates, row_filter, *factors)


def _build_race_evidence(
    candidates: CandidatePairs, row_filter: SqlExpr, owner_factor: FactorTemplate, pair_factor: FactorTemplate
) -> ObservedChoice:
    return ObservedChoice(build.literal(1.0), row_filter, {owner_factor: (), pair_factor: (candidates.to_owner,)})


def wrap_as_single_input(condition: SqlExpr) -> SqlExpr:
    """Make a plain `condition` a single boolean input, so that rows with different keys still share a table."""
    return condition if is_uncertain(condition) else make_symbol(LazyPredicate((), lambda: build.is_true(condition)))
