"""The posterior of reals together with the hidden discrete variables that are linked to them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import FloatArray, IntArray, find_reachable
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.gaussian.sampler import ChainDraws
from prmdb.engines.mixed.density import MixedDensity
from prmdb.engines.mixed.exact import (
    EnumeratedPosterior,
    ExactPosterior,
    ExactSolver,
    ImpossibleRowError,
    plan_exact_posterior,
)
from prmdb.engines.mixed.sampler import MixedSampler, choose_chain_count
from prmdb.engines.settings import EngineSettings
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Conditional, Rule, collect_edges, select_rules
from prmdb.ground.continuous.coordinates import Coordinates
from prmdb.ground.continuous.density import build_density
from prmdb.ground.continuous.forward import Draws, ForwardProgram
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ground.continuous.relevance import RelevantNetwork
from prmdb.ground.continuous.sampling import ForwardSampler
from prmdb.ground.continuous.validation import build_impossible_evidence_error

# The draws in which the arguments are checked. One from the prior takes a step for each level of a recursion.
_CHECKED_VALUES, _MAX_CHECKED_DRAWS, _MAX_PRIOR_CHECK_ROWS = 2**15, 256, 500


class MixedModel:
    """The `density` of the coordinates of `relevant`, some of which are discrete."""

    def __init__(self, relevant: RelevantNetwork, coordinates: Coordinates) -> None:
        self.relevant, self.coordinates, self._network = relevant, coordinates, relevant.conditioned.network
        joint, group_variables = build_density(relevant, coordinates)
        self._row_variables, blocks = np.concatenate(group_variables), list(self._network.blocks.values())
        block_indices = np.searchsorted([block.offset for block in blocks], coordinates.latents, side="right") - 1
        domain_ids = np.where(relevant.is_discrete[coordinates.latents], block_indices, -1)
        self.density = MixedDensity(joint, domain_ids, [block.state_values for block in blocks])

    def solve_exactly(self, solver: ExactSolver, density: MixedDensity) -> ExactPosterior:
        try:
            return solver(density)
        except ImpossibleRowError as error:
            raise build_impossible_evidence_error(self._network, int(self._row_variables[error.row])) from None

    def solve_and_check(self, solver: ExactSolver, rng: np.random.Generator) -> ExactPosterior:
        """Return the exact posterior. Raise if a distribution is invalid in some draws from it, or from the prior."""
        relevant, row_count = self.relevant, self.density.objective.row_count
        count = max(_CHECKED_VALUES // row_count, 1)
        if row_count <= _MAX_PRIOR_CHECK_ROWS:
            self.draw_prior(min(count, _MAX_CHECKED_DRAWS), rng)
            return self.solve_exactly(solver, self.density)
        exact = self.solve_exactly(solver, self.density)
        rules = relevant.get_rules(relevant.is_latent | relevant.is_likelihood)
        sampler = ForwardSampler(relevant, self.coordinates, collect_edges(rules)[0])
        self._check_arguments(rules, sampler.draw(self.density.join_coordinates(exact.draw(count, rng)), rng))
        return exact

    def _check_arguments(self, rules: Sequence[Rule], draws: Draws) -> None:
        for rule in rules:
            assert isinstance(rule, Conditional)
            list(CaseSampler(self._network, rule).iter_cases(rule, draws.get_values))

    def draw_prior(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return draws of the coordinates that ignore the evidence below them. Raise if a distribution is invalid."""
        relevant, conditioned, latents = self.relevant, self.relevant.conditioned, self.coordinates.latents
        parents, children = collect_edges(relevant.get_rules(conditioned.is_unknown | relevant.is_likelihood))
        is_read = find_reachable(children, parents, relevant.is_latent | relevant.is_likelihood)
        components = [select_rules(component, is_read & conditioned.is_unknown) for component in relevant.components]
        likelihoods = relevant.get_rules(relevant.is_likelihood)
        program = ForwardProgram(
            self._network, conditioned.values, conditioned.may_be_null, components, collect_edges(likelihoods)[0]
        )
        with np.errstate(all="ignore"):
            draws = program.run(program.allocate_draws(count), rng)
            # A vague prior may overflow a likelihood's argument, so only those that read no real are checked.
            self._check_arguments(
                [rule for rule in likelihoods if relevant.is_discrete[rule.get_edges()[0]].all()], draws
            )
            values = draws.get_values(latents)
            return np.where(relevant.is_log_scaled[latents, None], np.log(values).clip(-20, 20), values)

    def build_children_matrix(self) -> csr_array:
        """Return an entry for each real, and each discrete latent that is its parent or that of a real parent."""
        density, indices = self.density, np.full(len(self._network.observed), -1)
        indices[self.coordinates.latents[density.real_latents]] = np.arange(len(density.real_latents))
        rows = np.flatnonzero(indices[self._row_variables] >= 0)
        rows = rows[np.argsort(indices[self._row_variables[rows]])]
        return density.real_scopes[rows] @ density.discrete_scopes[rows] + density.discrete_scopes[rows]


class _PlainChains:
    """Presents chains that have no control variates to the estimators, which expect a `HamiltonianSampler`."""

    has_controls = is_tracking = False
    unmixed_latent = None

    def __init__(
        self,
        chain_count: int,
        get_points: Callable[[], FloatArray],
        advance: Callable[[], FloatArray],
        rng: np.random.Generator,
        visit_sweeps: int = 0,
    ) -> None:
        self.visit_sweeps = visit_sweeps
        self.chain_count, self.get_points, self._advance, self.rng = chain_count, get_points, advance, rng

    def advance_chains(self) -> ChainDraws:
        return ChainDraws(self._advance())

    def refine_if_divergent(self) -> bool:
        return False


class MixedPosterior(ContinuousPosterior):
    """A posterior that is a mixture. Its `objective` is the density of the reals given the discrete latents.

    Args:
        use_chains: Sample by Markov chains, even if there is an exact solution.

    Attributes:
        solver: The exact solution, or None if the posterior is sampled by `chains`.
    """

    _allow_discrete = True

    def __init__(
        self,
        network: ContinuousNetwork,
        targets: IntArray,
        settings: EngineSettings,
        *,
        use_all_evidence: bool = False,
        use_chains: bool = False,
    ) -> None:
        super().__init__(network, targets, settings, use_all_evidence=use_all_evidence)
        self.solver = None if use_chains else plan_exact_posterior(self.density)

    def _build_objective(self) -> Objective:
        self.model = MixedModel(self.relevant, self.coordinates)
        self.density = self.model.density
        return self.density.objective

    @property
    def is_gaussian(self) -> bool:
        return False

    def format_algorithm(self) -> str:
        if not self.solver:
            return "Gibbs sampling of the discrete unknowns, alternating with the reals, with jumps between modes"
        if self.objective.latent_count:
            return "enumeration of the discrete unknowns, with a sparse Gaussian for each joint state"
        return "variable elimination, with the densities of the observed reals as factors"

    @cached_property
    def exact(self) -> ExactPosterior:
        assert self.solver
        exact = self.model.solve_and_check(self.solver, self.rng)
        if isinstance(exact, EnumeratedPosterior):
            exact.refine_gaussians()
        return exact

    @cached_property
    def chains(self) -> MixedSampler:
        self.settings.progress("sampling", 0.0)
        return MixedSampler(
            self.density,
            lambda count: self.model.draw_prior(count, self.rng),
            self.model.build_children_matrix(),
            self.settings.get_stage_seconds(),
            self.rng,
        )

    @cached_property
    def sampler(self) -> Any:
        count = choose_chain_count(self.density)
        if self.solver:
            draw_points = partial(self.draw_coordinates, count)
            return _PlainChains(count, draw_points, draw_points, self.rng)
        return _PlainChains(
            count, self.chains.get_points, self.chains.advance_chains, self.rng, self.chains.visit_sweeps
        )

    def draw_coordinates(self, count: int) -> FloatArray:
        if self.solver:
            return self.density.join_coordinates(self.exact.draw(count, self.rng))
        return self.chains.draw(count)

    def get_state_cells(self, variables: IntArray, state_count: int) -> IntArray:
        """Return the index of each state of each of the discrete latents `variables`, with a row for each state."""
        indices = np.searchsorted(self.coordinates.latents[self.density.discrete_latents], variables)
        return self.density.state_offsets[indices] + np.arange(state_count)[:, None]

    def compute_log_evidence(self) -> float | None:
        if self.has_events or not self.solver:
            return None
        return self.exact.log_evidence + self.coordinates.log_jacobian
