"""Reader for GeNIe's XDSL format: `cpt`, `deterministic` and `noisymax` nodes."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.errors import ModelError, RefusedError
from prmdb.exchange.network import FlatNetwork, normalize_cpt
from prmdb.exchange.network_builder import NetworkBuilder, parse_probabilities
from prmdb.exchange.xml_documents import XmlDocument, get_text

_NODE_TYPES = ("cpt", "deterministic", "noisymax")


def read_xdsl(document: XmlDocument) -> FlatNetwork:
    """Convert `document`, whose root is `smile`. In a table, the child varies fastest, and then the last parent."""
    builder, nodes = NetworkBuilder(document.file_name, "cpt"), document.root.findall("nodes/*")
    for node in nodes:
        name, location = node.get("id", ""), document.get_location(node)
        if node.tag not in _NODE_TYPES or node.get("dynamic"):
            problem = (
                f"{name} is a node of the type {'dynamic' if node.get('dynamic') else node.tag}, which is not supported"
            )
            raise RefusedError(
                location, problem, "in GeNIe, unroll the network or change the node to a general chance node"
            )
        builder.add_variable(name, [state.get("id", "") for state in node.findall("state")], location)
    is_from_agrum = any(genie.get("app", "").startswith("aGrUM") for genie in document.root.iter("genie"))
    has_reversed_table = False
    for node in nodes:
        location, parent_names = document.get_location(node), get_text(node, "parents").split()
        if is_from_agrum and parent_names[1:]:
            parent_names.reverse()
            has_reversed_table = True
        scope, shape = builder.reserve_cpt(node.get("id", ""), parent_names, location)
        if node.tag == "cpt":
            table = parse_probabilities(get_text(node, "probabilities"), math.prod(shape), location)
        elif node.tag == "noisymax":
            table = _expand_noisy_max(node, shape, location)
        else:
            labels, row_count = get_text(node, "resultingstates").split(), math.prod(shape[:-1])
            if len(labels) != row_count:
                problem = f"expected {row_count:,} resulting states, got {len(labels):,}"
                raise ModelError(location, problem, "list one for each combination of the parents' states")
            table = np.zeros((row_count, shape[-1]))
            table[np.arange(row_count), builder.get_state_indices(labels, scope[-1:] * row_count, location)] = 1
        builder.set_cpt(scope, table.reshape(shape), location)
    if has_reversed_table:
        builder.notes.append("pyAgrum wrote this file, so its tables were read with the first parent varying fastest.")
    return builder.build_network()


def _expand_noisy_max(node: Element, shape: Sequence[int], location: str) -> FloatArray:
    """Return the CPT of a noisy-MAX node, whose states are listed from the highest to the lowest.

    `strengths` lists each parent's state indices from the strongest to the one with no effect. `parameters` has the
    distribution that each of those causes alone, in that order, and then the leak's. The node is the maximum
    of all causes.
    """
    *parent_sizes, state_count = shape
    parameters = parse_probabilities(get_text(node, "parameters"), (sum(parent_sizes) + 1) * state_count, location)
    distributions = normalize_cpt(parameters.reshape(-1, state_count), lambda _: location)
    # P(cause <= state), which multiplies over independent causes.
    cumulative = distributions[:, ::-1].cumsum(axis=1)[:, ::-1]
    table, strengths, start = cumulative[-1], get_text(node, "strengths").split(), 0
    for size in parent_sizes:
        order = strengths[start : start + size]
        if sorted(order) != sorted(map(str, range(size))) or distributions[start + size - 1, :-1].any():
            problem = "`strengths` must list each state index of a parent once, ending with one that has no effect"
            raise ModelError(location, problem, "save the file again in GeNIe")
        table = table[..., None, :] * cumulative[start : start + size][np.argsort(list(map(int, order)))]
        start += size
    return -np.diff(table, append=0) + 0.0
