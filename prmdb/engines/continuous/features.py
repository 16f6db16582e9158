"""The numbers that are averaged over draws to estimate the marginals of the sampled targets."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.sparse import csr_array, diags_array

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints
from prmdb.density.expressions import find_leaves
from prmdb.engines.continuous.mixed_posterior import MixedPosterior
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.result import DiscretePart, MarginalPart, NumericPart
from prmdb.engines.mixed.sampler import MixedSampler
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Conditional, Rule
from prmdb.ground.continuous.forward import Draws
from prmdb.ground.continuous.network import is_number_type
from prmdb.ground.continuous.sampling import ForwardSampler
from prmdb.ground.continuous.validation import build_invalid_state_error, build_undefined_value_error
from prmdb.ir.graph import QueryTarget

# The rows that `top` may return are this many times as many as it asks for, since their ranks are estimates.
_TOP_MARGIN = 2
_MAX_REPEAT_COUNT = 64


class FeatureGroup:
    """The features of the variables of `rule`: the value of a real, and otherwise a probability for each state.

    Features are ordered by state and then by variable. A random variable with no evidence below it contributes its
    conditional probabilities in place of a draw (Rao-Blackwellization).

    Attributes:
        state_values: The states so far. If the domain is not known, each new value in a draw is appended.
        is_regular: Whether the number of features is fixed, and none can be NULL.
    """

    def __init__(self, posterior: ContinuousPosterior, rule: Rule) -> None:
        relevant, block = posterior.relevant, rule.block
        self.rule, self.variables, self.is_real = rule, rule.variables, block.template.is_real
        self.network, self.state_values = posterior.network, block.state_values
        self._sampler: CaseSampler | None = None
        may_be_null = relevant.conditioned.may_be_null[rule.variables].any()
        self.is_regular = not may_be_null if self.is_real else block.states is not None
        if isinstance(rule, Conditional) and rule.is_random and not self.is_real:
            is_barren = not relevant.has_evidence_below[rule.variables].any()
            self._sampler = CaseSampler(posterior.network, rule) if is_barren else None
        elif may_be_null and block.states:
            self.state_values = np.append(self.state_values, np.nan)

    @property
    def feature_count(self) -> int:
        return len(self.variables) * (1 if self.is_real else len(self.state_values))

    def get_tolerance_mask(self) -> BoolArray:
        """Return whether the tolerance applies to each feature."""
        return np.ones(self.feature_count, bool)

    def get_read_variables(self) -> IntArray:
        return self.rule.get_edges()[0] if self._sampler else self.variables

    def compute_features(self, draws: Draws) -> FloatArray:
        """Return a matrix with a row for each feature, and a column for each of `draws`."""
        if self._sampler and isinstance(self.rule, Conditional):
            shape = (len(self.variables), draws.matrix.shape[1])
            probabilities = self._sampler.compute_probabilities(self.rule, draws.get_values)
            return np.concatenate([np.broadcast_to(matrix, shape) for matrix in probabilities])
        return self.encode_values(draws.get_values(self.variables))

    def encode_values(self, values: FloatArray) -> FloatArray:
        """Return the features of drawn `values` of the variables: the values, or an indicator for each state."""
        if self.is_real:
            return values
        keys, state_keys = (np.where(np.isnan(array), np.inf, array.round(9)) for array in (values, self.state_values))
        if len(new_keys := np.unique(keys[~np.isin(keys, state_keys)])):
            if self.is_regular:
                index = np.unravel_index((keys == new_keys[0]).argmax(), keys.shape)
                variable, value = int(self.variables[index[0]]), float(values[index])
                if np.isnan(value):
                    raise build_undefined_value_error(self.network, variable)
                raise build_invalid_state_error(self.network, variable, value)
            state_keys = np.append(state_keys, new_keys)
            self.state_values = np.where(state_keys == np.inf, np.nan, state_keys)
        return (keys == state_keys[:, None, None]).reshape(-1, keys.shape[1]).astype(float)

    def check_defined(self, features: FloatArray) -> None:
        """Raise if a real that cannot be NULL has NaN in its row of `features`, which are draws or their means."""
        if self.is_real and self.is_regular and (is_undefined := np.isnan(features).any(axis=1)).any():
            variable = self.variables[is_undefined.argmax() % len(self.variables)]
            raise build_undefined_value_error(self.network, int(variable))

    def compute_scores(self, means: FloatArray) -> FloatArray:
        """Return the posterior mean of each variable, from those of the features. A text counts as its index."""
        if self.is_real:
            return means
        is_number = is_number_type(self.rule.block.sql_type)
        scores = (
            self.state_values
            if is_number
            else np.where(np.isnan(self.state_values), np.nan, np.arange(len(self.state_values)))
        )
        probabilities = means.reshape(len(scores), -1)[~np.isnan(scores)]
        return scores[~np.isnan(scores)] @ probabilities / np.maximum(probabilities.sum(axis=0), 1e-300)

    def build_part(self, statistics: FloatArray) -> MarginalPart:
        """Return the marginals for `statistics`, which has the rows of a `NumericSummary` for the features."""
        if self.is_real:
            self.check_defined(statistics[0][:, None])
            return NumericPart(self.variables, statistics)
        probabilities, errors = statistics[[0, -1]].reshape(2, len(self.state_values), -1)
        return DiscretePart(self.variables, self.state_values[:, None], probabilities.clip(0, 1), errors)


class HeavyTailedGroup(FeatureGroup):
    """The features of a barren Student's t with no variance: its location for the mean, and a draw for quantiles."""

    def __init__(self, posterior: ContinuousPosterior, rule: Conditional) -> None:
        super().__init__(posterior, rule)
        self._conditional, (self._location, _, df) = rule, rule.cases[0].arguments
        (self._dfs,) = rule.evaluate_row_values([df], {})

    @property
    def feature_count(self) -> int:
        return 2 * len(self.variables)

    def get_tolerance_mask(self) -> BoolArray:
        return np.arange(self.feature_count) < len(self.variables)

    def compute_features(self, draws: Draws) -> FloatArray:
        values = draws.get_values(self.variables)
        (locations,) = self._conditional.evaluate_expressions([self._location], {}, draws.get_values)
        return np.concatenate(np.broadcast_arrays(locations, values))

    def compute_scores(self, means: FloatArray) -> FloatArray:
        return means[: len(self.variables)]

    def build_part(self, statistics: FloatArray) -> MarginalPart:
        locations, draws = np.split(statistics, 2, axis=1)
        means, errors = np.where(self._dfs > 1, locations[[0, -1]], np.nan)
        sds = np.where(self._dfs > 2, draws[1], np.where(self._dfs > 1, np.inf, np.nan))
        return NumericPart(self.variables, np.array([means, sds, draws[2], draws[3], errors]))


class DiscreteLatentGroup(FeatureGroup):
    """The probabilities of discrete latents given the rest of each of the sampler's chains (Rao-Blackwellization)."""

    def __init__(self, posterior: MixedPosterior, rule: Rule, chains: MixedSampler) -> None:
        super().__init__(posterior, rule)
        self._chains, self._cells = chains, posterior.get_state_cells(rule.variables, len(self.state_values)).ravel()

    def compute_features(self, draws: Draws) -> FloatArray:
        repeat_count = draws.matrix.shape[1] // self._chains.chain_count
        return np.repeat(self._chains.state_probabilities[self._cells], repeat_count, axis=1)


def create_feature_group(posterior: ContinuousPosterior, rule: Rule) -> FeatureGroup:
    is_latent_state = posterior.relevant.is_discrete[rule.variables].all() and not rule.block.template.is_real
    if is_latent_state and isinstance(posterior, MixedPosterior) and not (posterior.solver or posterior.has_events):
        return DiscreteLatentGroup(posterior, rule, posterior.chains)
    if isinstance(rule, Conditional) and rule.family == "student_t":
        df, is_barren = rule.cases[0].arguments[-1], not posterior.relevant.has_evidence_below[rule.variables].any()
        if is_barren and not find_leaves([df], "predictor") and (rule.evaluate_row_values([df], {})[0] <= 2).any():
            return HeavyTailedGroup(posterior, rule)
    return FeatureGroup(posterior, rule)


class FeatureSet:
    """The features of several `groups`, and the sampler that draws what they read."""

    def __init__(
        self, posterior: ContinuousPosterior, groups: list[FeatureGroup], targets: Sequence[QueryTarget]
    ) -> None:
        self.groups, self._network, self._targets = groups, posterior.network, targets
        read_variables = concat_ints(*(group.get_read_variables() for group in groups))
        self.sampler = ForwardSampler(posterior.relevant, posterior.coordinates, read_variables)
        # Few forward draws cost little beside a trajectory, so a probability averages several for each point.
        is_repeated = self.sampler.is_random and not all(group.is_real for group in groups)
        affordable_count = posterior.objective.row_count // self.sampler.slot_count if is_repeated else 1
        self._repeat_count = min(max(affordable_count, 1), _MAX_REPEAT_COUNT)

    def compute_features(self, points: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return the features for each column of `points`, a draw of the coordinates. There must be no event."""
        draws, shape = self.sampler.draw(points, rng, self._repeat_count), (-1, points.shape[1], self._repeat_count)
        matrices = ((group, group.compute_features(draws).reshape(shape)) for group in self.groups)
        # A real keeps one draw, because its spread is estimated too.
        return np.concatenate([matrix[..., 0] if group.is_real else matrix.mean(axis=2) for group, matrix in matrices])

    def get_probability_mask(self) -> BoolArray:
        return np.repeat([not group.is_real for group in self.groups], [group.feature_count for group in self.groups])

    def build_linear_forms(self, posterior: ContinuousPosterior) -> csr_array:
        """Return the coefficients of each feature that is affine in the coordinates, and an empty row for any other."""
        variables = concat_ints(*(np.resize(group.variables, group.feature_count) for group in self.groups))
        is_linear = posterior.relevant.is_affine[variables] & ~self.get_probability_mask()
        return diags_array(is_linear * 1.0, format="csr") @ posterior.coordinates.select_forms(variables)[0]

    def split_features(self, array: FloatArray) -> list[FloatArray]:
        """Split the last axis of `array` by group."""
        return np.split(array, compute_offsets(np.array([group.feature_count for group in self.groups]))[1:-1], axis=-1)

    def select_returned(self, means: FloatArray) -> BoolArray:
        """Return the mask of the features of the rows that a result may list, given the estimated `means`."""
        has_tolerance = np.concatenate([group.get_tolerance_mask() for group in self.groups])
        if not any(target.top for target in self._targets):
            return has_tolerance
        scores, is_returned = np.full(len(self._network.observed), -np.inf), np.zeros(len(self._network.observed), bool)
        for group, group_means in zip(self.groups, self.split_features(means), strict=True):
            scores[group.variables] = group.compute_scores(group_means)
        for target in self._targets:
            variables = self._network.get_target_variables(target)
            is_returned[variables[np.argsort(-scores[variables])[: target.top and _TOP_MARGIN * target.top]]] = True
        return has_tolerance & np.concatenate(
            [np.resize(is_returned[group.variables], group.feature_count) for group in self.groups]
        )

    def format_feature(self, index: int) -> str:
        variables = concat_ints(*(np.resize(group.variables, group.feature_count) for group in self.groups))
        return self._network.format_variable_name(variables[index])

    def build_parts(self, statistics: FloatArray) -> list[MarginalPart]:
        return [
            group.build_part(part) for group, part in zip(self.groups, self.split_features(statistics), strict=True)
        ]
