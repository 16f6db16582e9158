"""The discrete unknowns that get a coordinate in the log density, and the evidence on them that becomes a factor."""

from collections.abc import Sequence

import numpy as np

from prmdb.arrays import BoolArray, IntArray, concat_ints, find_reachable
from prmdb.density.expressions import NULL
from prmdb.density.finite_families import FINITE_FAMILIES
from prmdb.ground.continuous.conditionals import Aggregation, Conditional, Rule, collect_edges, select_rules
from prmdb.ground.continuous.conditioning import ConditionedNetwork
from prmdb.ground.continuous.network import CONSTANT

# A condition on an aggregate of more terms is imposed by rejection, because its factor would be too wide.
_MAX_FACTOR_TERMS = 12


def _has_finite_distribution(rule: Conditional) -> bool:
    """Return whether every case of `rule` gives one of its states."""
    return rule.block.states is not None and all(
        case.family in FINITE_FAMILIES or (case.family == CONSTANT and case.arguments[0] is not NULL)
        for case in rule.cases
    )


def find_discrete_events(
    conditioned: ConditionedNetwork, rules: Sequence[Rule], parents: IntArray, children: IntArray
) -> BoolArray:
    """Return the mask of the variables that depend on no random real and no wide aggregate, along the given edges."""
    is_excluded = np.zeros_like(conditioned.is_unknown)
    for rule in select_rules(rules, conditioned.is_unknown):
        if isinstance(rule, Aggregation):
            is_excluded[rule.variables] = (rule.term_counts > _MAX_FACTOR_TERMS) | (
                rule.cpd.function in ("median", "mode")
            )
        else:
            is_excluded[rule.variables] = rule.is_random and not _has_finite_distribution(rule)
    return ~find_reachable(parents, children, is_excluded)


def find_discrete_latents(
    conditioned: ConditionedNetwork, components: Sequence[Sequence[Rule]], is_above_evidence: BoolArray
) -> BoolArray:
    """Return the mask of the random discrete variables in `is_above_evidence`, and of the recursive computed ones.

    Other computed variables are inlined in the factors that read them. A recursive one would make those factors as
    wide as its ancestry.
    """
    is_discrete, is_computed, is_real = np.zeros((3, len(is_above_evidence)), bool)
    for component in components:
        rules = select_rules(component, is_above_evidence)
        is_recursive = np.isin(collect_edges(rules)[0], concat_ints(*(rule.variables for rule in rules))).any()
        for rule in (rule for rule in rules if isinstance(rule, Conditional)):
            if not _has_finite_distribution(rule):
                is_real[rule.variables] = rule.is_random
            elif rule.is_random:
                is_discrete[rule.variables] = True
            elif is_recursive:
                is_computed[rule.variables] = ~conditioned.may_be_null[rule.variables]
    if is_computed.any():
        # A function of a real stays inlined: as a factor, it would allow the real no move across a threshold.
        parents, children = collect_edges(select_rules(conditioned.get_rules(), is_above_evidence & ~is_discrete))
        is_computed &= ~find_reachable(parents[parents >= 0], children[parents >= 0], is_real)
    return is_discrete | is_computed
