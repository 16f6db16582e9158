"""Forward (ancestral) sampling of rules, vectorized over rows and draws."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, eye_array
lazy from scipy.sparse.linalg import spsolve_triangular

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    compute_topological_levels,
    concat_ints,
    concat_ranges,
    expand_segments,
    iter_group_indices,
)
from prmdb.budget import check_deadline
from prmdb.ground.continuous.aggregation import reduce_terms
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Aggregation, Rule, collect_edges
from prmdb.ground.continuous.linear_rules import concat_forms, linearize_rule
from prmdb.ground.continuous.network import CONSTANT, ContinuousNetwork

# In these families, the first argument only shifts the distribution.
_LOCATION_FAMILIES = (CONSTANT, "normal", "student_t")


class Draws(NamedTuple):
    """Joint draws of some variables. `matrix` has a column for each draw, and `slots` maps a variable to its row."""

    slots: IntArray
    matrix: FloatArray

    def get_values(self, variables: IntArray) -> FloatArray:
        return self.matrix[self.slots[variables]]

    def set_values(self, variables: IntArray, values: Any) -> None:
        self.matrix[self.slots[variables]] = values


class ForwardProgram:
    """Draws the variables of `components` given their parents, whose values are known or are set by the caller.

    A recursive component that is linear is solved as one triangular system. Any other is drawn a level at a time.

    Args:
        known_values: The value of each variable that is known.
        other_variables: Variables besides those of the rules and their parents, for which draws have a row.
    """

    def __init__(
        self,
        network: ContinuousNetwork,
        known_values: FloatArray,
        may_be_null: BoolArray,
        components: Sequence[Sequence[Rule]],
        other_variables: IntArray | None = None,
    ) -> None:
        self.network, self._may_be_null = network, may_be_null
        rules = [rule for component in components for rule in component]
        has_slot, self._must_be_defined = np.zeros((2, len(known_values)), bool)
        for rule in rules:
            self._must_be_defined[rule.variables] = ~may_be_null[rule.variables]
        for variables in (*collect_edges(rules), *(rule.variables for rule in rules), other_variables):
            has_slot[variables if variables is not None else []] = True
        self.variables = np.flatnonzero(has_slot)
        self._slots, self._initial_values = np.cumsum(has_slot) - 1, known_values[self.variables]
        self._steps = [step for component in components if component for step in self._plan_component(component)]

    def allocate_draws(self, draw_count: int) -> Draws:
        return Draws(self._slots, np.repeat(self._initial_values[:, None], draw_count, axis=1))

    def run(self, draws: Draws, rng: np.random.Generator) -> Draws:
        """Fill in the rows of `draws` for the variables of the rules, and return it."""
        for step in self._steps:
            check_deadline("drawing samples")
            step(draws, rng)
        return draws

    def _plan_component(self, rules: Sequence[Rule]) -> Iterator[Any]:
        """Yield the steps that draw `rules`. Each is a function of the draws and the random generator."""
        samplers = [None if isinstance(rule, Aggregation) else CaseSampler(self.network, rule) for rule in rules]
        variables, (parents, children) = concat_ints(*(rule.variables for rule in rules)), collect_edges(rules)
        indices = np.full(len(self._slots), -1)
        indices[variables] = np.arange(len(variables))
        is_inner = indices[parents] >= 0
        sources, targets = indices[parents[is_inner]], indices[children[is_inner]]
        steps = [partial(self._draw_rule, rule, sampler) for rule, sampler in zip(rules, samplers, strict=True)]
        if not len(sources):
            yield from steps
            return
        is_recursive = np.zeros(len(self._slots), bool)
        is_recursive[children[is_inner]] = True
        recursive_rules = [rule for rule in rules if is_recursive[rule.variables].any()]
        forms = concat_forms(
            [form for rule in recursive_rules if (form := linearize_rule(rule, self._may_be_null, _LOCATION_FAMILIES))]
        )
        if len(forms.variables) == sum(len(rule.variables) for rule in recursive_rules):
            order = variables[np.argsort(compute_topological_levels(sources, targets, len(variables)))]
            indices[order] = np.arange(len(order))
            is_inner = indices[forms.parents] >= 0
            entries = (
                forms.coefficients[is_inner],
                (indices[forms.children[is_inner]], indices[forms.parents[is_inner]]),
            )
            system = eye_array(len(order), format="csr") - csr_array(entries, shape=(len(order), len(order)))
            yield partial(_solve_recurrence, list(zip(rules, samplers, strict=True)), order, system)
            return
        levels = _compute_longest_path_levels(sources, targets, len(variables))
        level_steps = [
            (levels[indices[rule.variables[group[0]]]], partial(self._draw_rule, rule.select_rows(group), sampler))
            for rule, sampler in zip(rules, samplers, strict=True)
            for group in iter_group_indices(levels[indices[rule.variables]])
        ]
        yield from (step for _, step in sorted(level_steps, key=lambda item: item[0]))

    def _draw_rule(self, rule: Rule, sampler: CaseSampler | None, draws: Draws, rng: np.random.Generator) -> None:
        values = _compute_rule_values(rule, sampler, draws, rng)
        if isinstance(rule, Aggregation):
            # An aggregate skips NULLs. NaN in a term that cannot be NULL is an undefined value, which must spread.
            is_undefined = np.isnan(draws.get_values(rule.terms)) & self._must_be_defined[rule.terms, None]
            terms, draw_indices = np.nonzero(is_undefined)
            values[expand_segments(rule.term_counts)[0][terms], draw_indices] = np.nan
        draws.set_values(rule.variables, values)


def _compute_rule_values(rule: Rule, sampler: CaseSampler | None, draws: Draws, rng: np.random.Generator) -> FloatArray:
    if isinstance(rule, Aggregation):
        return reduce_terms(rule, draws.get_values(rule.terms))
    assert sampler
    return sampler.draw_values(rule, draws.get_values, draws.matrix.shape[1], rng)


def _solve_recurrence(
    rules: list[tuple[Rule, CaseSampler | None]], order: IntArray, system: Any, draws: Draws, rng: np.random.Generator
) -> None:
    """Draw each variable as if its parents in the component were 0, and then add their part by forward substitution."""
    draws.set_values(order, 0)
    innovations = [_compute_rule_values(rule, sampler, draws, rng) for rule, sampler in rules]
    for (rule, _), values in zip(rules, innovations, strict=True):
        draws.set_values(rule.variables, values)
    draws.set_values(order, spsolve_triangular(system, draws.get_values(order), unit_diagonal=True))


def _compute_longest_path_levels(sources: IntArray, targets: IntArray, vertex_count: int) -> IntArray:
    """Return the length of the longest path to each vertex of an acyclic graph, by Kahn's algorithm."""
    targets, out_degrees = targets[np.argsort(sources)], np.bincount(sources, minlength=vertex_count)
    starts, in_degrees = compute_offsets(out_degrees), np.bincount(targets, minlength=vertex_count)
    levels, frontier, level = np.zeros(vertex_count, np.int64), np.flatnonzero(in_degrees == 0), 0
    while len(frontier):
        levels[frontier], level = level, level + 1
        children, counts = np.unique(
            targets[concat_ranges(starts[frontier], out_degrees[frontier])], return_counts=True
        )
        in_degrees[children] -= counts
        frontier = children[in_degrees[children] == 0]
    return levels
