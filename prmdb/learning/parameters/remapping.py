"""Moves between local optima of EM: map one hidden attribute's states on all its rows at once, and refit.

EM cannot shift a mean against the sharply determined effects below it, nor move a state from a cluster that has two
to a cluster that has none. After a remapping of the expected counts, an M-step compensates for the change.
"""

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.ir.templates import FactorTemplate
from prmdb.learning.parameters.problem import LearningProblem, ParameterValues
from prmdb.learning.parameters.starts import StartGenerator

_SCALE_FACTORS = (1.5, 1.2, 0.8)
_MAX_SPLITS, _MAX_CLUSTER_STATES, _MAX_UNORDERED_NUMBERS = 4, 20, 5
_M_STEPS = 3
# An attribute is discrete in effect if a shift by one state costs each row this much log probability.
_SHARP_LOSS = 2.0
# The change in the log probability of the attribute's fixed prior that justifies a move, and that rules one out.
_MIN_PRIOR_GAIN, _MAX_PRIOR_LOSS = 0.5, 30.0
_MIN_LOG_PROBABILITY = -50.0


class Remapping(NamedTuple):
    """`matrix[i, j]` is the fraction of the rows in state i of `template` that go to state j. EM resumes at `point`."""

    template: FactorTemplate
    matrix: FloatArray
    point: ParameterValues


class _AttributeCells:
    """The cells of the ground tables that depend on one hidden attribute.

    Each of `axes` has a row of cell indices for each state, and its columns differ only in that state.
    """

    def __init__(self, learning_problem: LearningProblem, template: FactorTemplate) -> None:
        self.state_count, self.axes = len(template.declared_states or ()), list[IntArray]()
        start, cells = learning_problem.cpt_layouts[template]
        self.own_cells = start + np.arange(cells.size * self.state_count).reshape(-1, self.state_count).T
        for reader, (start, cells) in learning_problem.cpt_layouts.items():
            width = len(reader.declared_states or ())
            for parent, (_, state_indices) in cells.parents.items():
                if parent.template != template:
                    continue
                rows = [np.flatnonzero(state_indices == state) for state in range(self.state_count)]
                if len(set(map(len, rows))) == 1:
                    indices = start + width * np.array(rows)[:, :, None] + np.arange(width)
                    self.axes.append(indices.reshape(self.state_count, -1))

    def remap_counts(self, counts: FloatArray, matrix: FloatArray) -> FloatArray:
        counts = counts.copy()
        for axis in (self.own_cells, *self.axes):
            counts[axis] = matrix.T @ counts[axis]
        return counts

    def score_substitutions(self, counts: FloatArray, logs: FloatArray) -> FloatArray:
        """Return, at [i, j], the change in the readers' log probability if the rows in state i had state j."""
        scores = sum((counts[axis] @ logs[axis].T for axis in self.axes), np.zeros((self.state_count,) * 2))
        return scores - np.diag(scores)[:, None]


def propose_remappings(starts: StartGenerator, point: ParameterValues, counts: FloatArray) -> Iterator[Remapping]:
    """Yield the moves worth trying from `point`, where the expected counts are `counts`."""
    learning_problem = starts.learning_problem
    table_parents = {
        template for parents in starts.hidden_parents for templates in parents.values() for template in templates
    }
    for template in learning_problem.find_hidden_templates():
        cells, states = _AttributeCells(learning_problem, template), template.declared_states or ()
        if not cells.axes or len(states) < 2:
            continue
        logs = np.maximum(learning_problem.build_ground_tables(point), _MIN_LOG_PROBABILITY)
        scores, occupancies = cells.score_substitutions(counts, logs), counts[cells.own_cells].sum(axis=1)
        is_ordered = len(states) > 2 and template not in table_parents and not isinstance(states[0], str)
        is_sharp = -(np.diag(scores, 1).sum() + np.diag(scores, -1).sum()) > 2 * _SHARP_LOSS * occupancies.sum()
        logs[learning_problem.get_fitted_cells()] = 0
        for targets, is_affine in _list_state_maps(occupancies, is_ordered, bool(is_sharp)):
            matrix = np.eye(len(states))[targets]
            remapped = cells.remap_counts(counts, matrix)
            prior_gain = ((remapped - counts) * logs)[cells.own_cells].sum()
            # A map that merges states gains prior probability at the cost of entropy.
            entropy_change = _compute_entropy(occupancies @ matrix) - _compute_entropy(occupancies)
            is_promising = prior_gain + entropy_change > _MIN_PRIOR_GAIN
            if is_promising or (is_affine and is_sharp and prior_gain > -_MAX_PRIOR_LOSS):
                yield Remapping(template, matrix, _run_m_steps(learning_problem, point, remapped))
        if 2 < len(states) <= (_MAX_UNORDERED_NUMBERS if is_ordered else _MAX_CLUSTER_STATES):
            for matrix in _list_splits(scores, occupancies):
                refitted = _run_m_steps(learning_problem, point, cells.remap_counts(counts, matrix))
                yield Remapping(template, matrix, next(starts.perturb_point(refitted, 0.5)))


def _list_state_maps(occupancies: FloatArray, is_ordered: bool, is_sharp: bool) -> Iterator[tuple[IntArray, bool]]:
    """Yield each state's target under a reversal, shifts and rescalings, and whether the map keeps their order."""
    indices = np.arange(len(occupancies))
    yield indices[::-1], False
    if not is_ordered:
        return
    mean, middle = occupancies @ indices / occupancies.sum(), indices.mean()
    # The shift that centres the rows among the states goes first.
    shifts = dict.fromkeys([round(float(middle - mean)), 1, -1])
    # Sharply determined rows keep the rounding that a rescaling gives them, and may occupy only every second state.
    centres, factors = ((middle, middle + 0.5), (*_SCALE_FACTORS, 0.5)) if is_sharp else ((middle,), _SCALE_FACTORS)
    rescalings = [centre + (indices - mean) * factor for centre in centres for factor in factors]
    maps = [indices + shift for shift in shifts] + rescalings
    for targets in dict.fromkeys(tuple(np.clip(np.round(targets), 0, indices[-1])) for targets in maps):
        if not np.array_equal(targets, indices):
            yield concat_ints(targets), True


def _list_splits(scores: FloatArray, occupancies: FloatArray) -> Iterator[FloatArray]:
    """Yield matrices that free the most redundant state, and give it half of the rows of a large state."""
    freed, absorbing = max(permutations(range(len(scores)), 2), key=scores.__getitem__)
    merge = np.eye(len(scores))
    merge[freed] = merge[absorbing]
    largest_states = [state for state in np.argsort(-occupancies @ merge) if state != freed]
    for state in largest_states[:_MAX_SPLITS]:
        split = np.eye(len(scores))
        split[state, [state, freed]] = 0.5
        yield merge @ split


def _compute_entropy(occupancies: FloatArray) -> float:
    occupied = occupancies[occupancies > 0]
    return -float(occupied @ np.log(occupied / occupied.sum()))


def _run_m_steps(learning_problem: LearningProblem, point: ParameterValues, counts: FloatArray) -> ParameterValues:
    counts = np.where(learning_problem.build_ground_tables(point) > -np.inf, counts, 0)
    for _ in range(_M_STEPS):
        point = learning_problem.run_m_step(point, counts)
    return point
