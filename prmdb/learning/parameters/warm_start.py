"""Warm starts: the states of Gibbs chains, keyed by attribute so that another grounding of the same rows can
use them.
"""

import numpy as np

from prmdb.arrays import IntArray
from prmdb.ground.grounder import Grounding
from prmdb.ir.templates import StochasticCpd

# For each random attribute: a row for each chain, and a column for each instance.
SavedChainStates = dict[tuple[str, str], IntArray]


def _get_random_variables(grounding: Grounding) -> dict[tuple[str, str], IntArray]:
    return {
        (str(template), template.location): block.variables[block.variables >= 0]
        for template, block in grounding.variable_blocks.items()
        if isinstance(template.cpd, StochasticCpd)
    }


def save_chain_states(grounding: Grounding, final_states: IntArray) -> SavedChainStates:
    return {name: final_states[:, variables] for name, variables in _get_random_variables(grounding).items()}


def restore_chain_states(grounding: Grounding, states: SavedChainStates | None) -> IntArray | None:
    """Convert saved `states` to the initial states of `GibbsChains`, with -1 where a variable has none."""
    if not states:
        return None
    initial_states = np.full((len(next(iter(states.values()))), len(grounding.network.cardinalities)), -1)
    for name, variables in _get_random_variables(grounding).items():
        if name in states and states[name].shape[1] == len(variables):
            initial_states[:, variables] = states[name]
    return initial_states
