"""A log density over discrete and real latents, as a density over the reals given any states of the others.

An array of `states`, of `reals` or of values by row has a column for each chain or configuration.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, hstack, vstack

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints, label_components
from prmdb.density.expressions import (
    Expression,
    apply_operator,
    find_leaves,
    make_constant,
    make_parameter,
    make_predictor,
    sort_subexpressions,
    substitute_expressions,
)
from prmdb.density.model import FactorGroup, LogDensity
from prmdb.engines.gaussian.objective import Objective
from prmdb.errors import RefusedError


class MixedState(NamedTuple):
    """The index of the state of each discrete latent, and the value of each real one."""

    states: IntArray
    reals: FloatArray


class MixedDensity:
    """`density`, whose latent i is discrete, with the values `domains[domain_ids[i]]`, unless that index is -1.

    A predictor that reads a discrete latent must be that latent's value, or empty, on each row.

    Attributes:
        objective: The density over the reals. The discrete latents are parameters, which `condition` binds.
        selectors: For each group, and each of those parameters in it, the discrete latent of each row, or -1.
        discrete_scopes: A matrix with an entry for each row, over all groups, and each discrete latent that it reads.
        real_scopes: The same for the reals.
        state_offsets: The index of each discrete latent's first state, in an array over the states of all of them.
    """

    def __init__(self, density: LogDensity, domain_ids: IntArray, domains: Sequence[FloatArray]) -> None:
        self.joint = density
        self.discrete_latents, self.real_latents = np.flatnonzero(domain_ids >= 0), np.flatnonzero(domain_ids < 0)
        self.domain_ids, sizes = domain_ids[self.discrete_latents], concat_ints(*map(len, domains))
        self.cardinalities = sizes[self.domain_ids]
        self.state_offsets = compute_offsets(self.cardinalities)
        self._domain_values, self._domain_offsets = np.concatenate(domains), compute_offsets(sizes)[self.domain_ids]
        self.selectors: list[dict[str, IntArray]] = []
        groups = tuple(map(self._split_group, density.groups))
        placeholders = {name: 0.0 for selectors in self.selectors for name in selectors}
        self.objective = Objective(
            LogDensity(
                len(self.real_latents),
                groups,
                {**density.parameters, **placeholders},
                lambda index: density.format_latent(int(self.real_latents[index])),
            )
        )
        self.row_offsets = compute_offsets(concat_ints([group.row_count for group in groups]))
        self.discrete_scopes, self.real_scopes = (
            self._build_scopes(latents) for latents in (self.discrete_latents, self.real_latents)
        )

    def _split_group(self, group: FactorGroup) -> FactorGroup:
        """Return `group` over the reals, and record its selectors. Predictors that never differ share a selector."""
        selectors: dict[str, IntArray] = {}
        replacements = {}
        for index, matrix in enumerate(group.predictors):
            if (entries := matrix[:, self.discrete_latents].tocoo()).nnz:
                matches = (name for name, latents in selectors.items() if (latents[entries.row] == entries.col).all())
                name = next(matches, f"state {len(self.selectors)} {index}")
                selectors.setdefault(name, np.full(group.row_count, -1))[entries.row] = entries.col
                replacements[make_predictor(index)] = make_parameter(name)
        self.selectors.append(selectors)
        return group._replace(
            log_density=self._expand_comparisons(substitute_expressions(group.log_density, replacements), selectors),
            predictors=tuple(matrix[:, self.real_latents] for matrix in group.predictors),
        )

    def _expand_comparisons(self, root: Expression, selectors: Mapping[str, IntArray]) -> Expression:
        """Return `root` with a branch for each state of a selector, if that removes its comparisons of reals.

        An uncertain reference reads the maximum of its candidates' terms, all but one of which are NULL in each state.
        """
        for name, latents in selectors.items() if _compares_reals(root) else ():
            leaf, latent = make_parameter(name), latents[[latents.argmax()]]
            values = self.get_state_values(latent, np.arange(self.cardinalities[latents[latents >= 0]].max()))
            branches = [substitute_expressions(root, {leaf: make_constant(value)}) for value in values]
            if not any(map(_compares_reals, branches)):
                root = branches[-1]
                for value, branch in zip(values, branches[:-1], strict=False):
                    root = apply_operator("where", apply_operator("equal", leaf, value), branch, root)
                break
        return root

    def _build_scopes(self, latents: IntArray) -> csr_array:
        blocks = [
            sum((abs(matrix[:, latents]) for matrix in group.predictors), csr_array((group.row_count, len(latents))))
            for group in self.joint.groups
        ]
        return (vstack(blocks, format="csr") > 0).astype(float).sorted_indices()

    def with_parameters(self, parameters: Mapping[str, float]) -> MixedDensity:
        result = copy.copy(self)
        result.objective = self.objective.with_parameters(parameters)
        return result

    def get_state_values(self, latents: IntArray, states: IntArray) -> FloatArray:
        """Return the values of `states`, which broadcast against the indices of their discrete `latents`."""
        return self._domain_values.take(self._domain_offsets[latents] + states, mode="clip")

    def condition(self, states: IntArray) -> Objective:
        """Return the density over the reals, in which each column of points has that column of `states`."""
        values = self.get_state_values(np.arange(len(states)), states.T)
        parameters: dict[str, Any] = {
            name: values[:, latents] for selectors in self.selectors for name, latents in selectors.items()
        }
        return self.objective.with_parameters(parameters)

    def join_coordinates(self, state: MixedState) -> FloatArray:
        """Return the points of the joint density for `state`."""
        points = np.empty((self.joint.latent_count, state.states.shape[1]))
        points[self.real_latents] = state.reals
        points[self.discrete_latents] = self.get_state_values(np.arange(len(state.states))[:, None], state.states)
        return points

    def split_coordinates(self, points: FloatArray) -> MixedState:
        """Return the state that is nearest to `points` of the joint density."""
        states, values = np.zeros(points[self.discrete_latents].shape, np.int64), points[self.discrete_latents]
        for index in range(1, self.cardinalities.max()):
            latents = np.flatnonzero(self.cardinalities > index)
            is_match = abs(values[latents] - self.get_state_values(latents, np.array(index))[:, None]) < 1e-9
            states[latents] += index * is_match
        return MixedState(states, points[self.real_latents])

    def format_row(self, row: int) -> str:
        index = int(np.searchsorted(self.row_offsets, row, side="right")) - 1
        return self.joint.groups[index].format_row(row - int(self.row_offsets[index]))

    def build_undefined_error(self, row: int) -> RefusedError:
        return RefusedError(
            self.format_row(row),
            "its distribution is undefined for some possible states of the discrete unknowns that it reads",
            "make its arguments valid, and not NULL, in each of those states",
        )


def _compares_reals(root: Expression) -> bool:
    return bool(find_leaves([node for node in sort_subexpressions([root]) if node.operator == "less"], "predictor"))


def compute_row_values(objective: Objective, reals: FloatArray) -> FloatArray:
    """Return the log density of each row, over all groups."""
    return np.concatenate([values for _, (values,) in objective.iter_rows("value", reals)])


def build_sum_matrix(labels: IntArray, count: int) -> csr_array:
    """Return the matrix that sums the rows of an array by their `labels`."""
    return csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))), (count, len(labels)))


class Blocks:
    """The sets of the latents `is_variable` and `is_free` that are independent given all the other latents.

    Attributes:
        count: The number of blocks. The last has the other latents, and the rows that read only those.
        discrete_labels: The block of each discrete latent.
    """

    def __init__(self, density: MixedDensity, is_variable: BoolArray, is_free: BoolArray) -> None:
        self.is_variable, self.is_free, is_active = is_variable, is_free, np.append(is_variable, is_free)
        entries = hstack([density.discrete_scopes, density.real_scopes], format="csr")[:, is_active].tocoo()
        row_latents = np.full(entries.shape[0], -1)
        row_latents[entries.row] = entries.col
        active_labels = label_components(row_latents[entries.row], entries.col, entries.shape[1])
        self.count = int(active_labels.max(initial=-1)) + 2
        labels = np.full(len(is_active), self.count - 1)
        labels[is_active] = active_labels
        self.discrete_labels, self.real_labels = np.split(labels, [len(is_variable)])
        self.row_labels = np.append(active_labels, self.count - 1)[row_latents]
        self.row_sums, self.real_sums, self.discrete_sums = (
            build_sum_matrix(labels, self.count) for labels in (self.row_labels, self.real_labels, self.discrete_labels)
        )
        self.free_row_sums = self.row_sums.multiply(density.real_scopes @ is_free > 0).tocsr()
        self.free_row_sums.eliminate_zeros()

    def find_form_blocks(self, matrix: csr_array) -> IntArray:
        """Return the block that each row of `matrix`, a linear form in the reals, reads; -1 if it reads several."""
        entries, result = matrix.tocoo(), np.full(matrix.shape[0], self.count - 1)
        result[entries.row] = labels = self.real_labels[entries.col]
        result[entries.row[result[entries.row] != labels]] = -1
        return result


def find_components(density: MixedDensity) -> Blocks:
    return Blocks(density, np.ones(len(density.discrete_latents), bool), np.ones(len(density.real_latents), bool))


def compute_segment_strides(cardinalities: IntArray, offsets: IntArray) -> tuple[IntArray, FloatArray]:
    """Return each element's stride in a table over its segment, and log2 of the size of each segment's table."""
    totals = np.append(0, np.cumsum(np.log2(cardinalities)))
    log_strides = totals[:-1] - np.repeat(totals[offsets[:-1]], np.diff(offsets))
    return np.rint(np.exp2(np.minimum(log_strides, 60))).astype(np.int64), np.diff(totals[offsets])
