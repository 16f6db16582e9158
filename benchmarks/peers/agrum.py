"""Helpers shared by the pyAgrum peers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyagrum as gum  # type: ignore[import-untyped]


def make_boolean_cpt(probability: Any) -> np.ndarray:
    """Add a last axis of (false, true) to an array of probabilities of true."""
    true = np.asarray(probability, float)
    return np.stack([1 - true, true], axis=-1)


class AgrumNetwork:
    """A pyAgrum network whose variables are integer ids. A CPT has an axis for each parent, then one for the child."""

    def __init__(self) -> None:
        # A second thread made no workload here faster.
        gum.setNumberOfThreads(1)
        self.net = gum.BayesNet()
        self._cardinalities: list[int] = []

    def add_cpt_node(self, parents: Sequence[int], table: np.ndarray) -> int:
        node = self._add_arcs(parents, self.net.add(self._make_variable(table.shape[-1])))
        self.net.cpt(node).fillWith(table.ravel().tolist())
        return node

    def add_exists_node(self, parents: Sequence[int]) -> int:
        return self._add_arcs(parents, self.net.addEXISTS(self._make_variable(2), 1))

    def add_sum_node(self, parents: Sequence[int]) -> int:
        cardinality = 1 + sum(self._cardinalities[parent] - 1 for parent in parents)
        return self._add_arcs(parents, self.net.addSUM(self._make_variable(cardinality)))

    def _make_variable(self, cardinality: int) -> Any:
        self._cardinalities.append(cardinality)
        return gum.RangeVariable(f"v{len(self._cardinalities)}", "", 0, cardinality - 1)

    def _add_arcs(self, parents: Sequence[int], node: int) -> int:
        for parent in reversed(parents):
            self.net.addArc(parent, node)
        return node


def get_true_probabilities(engine: Any, nodes: Sequence[int]) -> np.ndarray:
    """Return the posterior probability that each Boolean node is true."""
    return np.array([engine.posterior(node)[1] for node in nodes])
