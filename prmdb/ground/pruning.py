"""Bayes-ball pruning of a ground network to the variables that can affect a query."""

from prmdb.arrays import BoolArray, IntArray, concat_ints, find_reachable
from prmdb.ground.network import GroundNetwork


def find_relevant_variables(
    network: GroundNetwork, targets: IntArray, query_evidence: IntArray, use_all_evidence: bool
) -> BoolArray:
    """Return a mask of the variables whose factors are needed for the posteriors of `targets`.

    The variables in `query_evidence` stay connected although they are observed, so that their evidence is checked. With
    `use_all_evidence`, only barren variables are dropped.
    """
    is_queried = network.make_mask(concat_ints(targets[network.observed[targets] < 0], query_evidence))
    is_evidence_ancestor = network.find_ancestors(is_queried | (network.observed >= 0))
    if use_all_evidence:
        return is_evidence_ancestor
    is_relevant = find_connected_factors(network, is_queried, is_evidence_ancestor, (network.observed < 0) | is_queried)
    # Keep the contradictions on any observation that the result conditions on.
    is_read = find_read_variables(network, targets, is_relevant)
    is_read_or_child = is_read | network.make_mask(network.children[is_read[network.parents]])
    is_relevant[network.contradictions[is_read_or_child[network.contradictions]]] = True
    return is_relevant


def find_connected_factors(
    network: GroundNetwork, is_start: BoolArray, is_evidence_ancestor: BoolArray, is_traversable: BoolArray
) -> BoolArray:
    """Return a mask of the variables whose factors are connected to those in `is_start`.

    Only edges with a child in `is_evidence_ancestor` and a parent in `is_traversable` are followed.
    """
    is_active_edge = is_evidence_ancestor[network.children] & is_traversable[network.parents]
    children, parents = network.children[is_active_edge], network.parents[is_active_edge]
    # Each variable represents its own factor, so an observed variable connects to its parents but not to its children.
    return find_reachable(concat_ints(children, parents), concat_ints(parents, children), is_start)


def find_read_variables(network: GroundNetwork, targets: IntArray, is_relevant: BoolArray) -> BoolArray:
    """Return a mask of the `targets` and of the parents of the variables in `is_relevant`."""
    return network.make_mask(concat_ints(targets, network.parents[is_relevant[network.children]]))
