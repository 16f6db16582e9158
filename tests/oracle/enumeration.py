"""Exact posteriors by brute-force enumeration of all worlds. This module shares no code with prmdb."""

import math
from collections import defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter

from oracle.case import Edits
from oracle.distributions import Poisson
from oracle.expressions import AttributeRead
from oracle.instances import InstanceIndex
from oracle.values import format_label, to_cell


def normalize_weights(states, weights):
    """Return (state, probability) pairs for the non-negative `weights` of `states`."""
    assert min(weights) >= 0, f"invalid test case: expected non-negative weights for {states}, got {weights}"
    return [(state, float(weight / sum(weights))) for state, weight in zip(states, weights, strict=True)]


class OracleNode:
    """A ground variable: one attribute of one instance."""

    def __init__(self, instances, instance, name):
        self.attribute = attribute = instance.attributes[name]
        scope = instances.make_scope(instance, instance.definers[name])
        self._value = attribute.value and attribute.value.ground(scope)
        self._cases = [
            (condition and condition.ground(scope), distribution.ground(scope, attribute.states))
            for condition, distribution in attribute.cases
        ]
        self.parents = list(scope.reads)
        self.forced = None
        self.observed = None if attribute.ignores_column else instance.cells.get(name)
        if attribute.observed:
            self.observed = to_cell(instances.evaluate_plain_expression(attribute.observed, instance))
        if self.observed is not None and any(isinstance(distribution, Poisson) for _, distribution in attribute.cases):
            self.observed = min(self.observed, attribute.states[-1])
        self._outcome_cache = {}

    @property
    def is_free(self):
        return bool(self._cases) and self.observed is None and self.forced is None

    def get_outcomes(self, world):
        """Return each possible value that agrees with the observation, with its probability given the parents in
        `world`.
        """
        parents = tuple(world[parent] for parent in self.parents)
        if parents not in self._outcome_cache:
            self._outcome_cache[parents] = [
                (value, probability)
                for value, probability in self._compute_distribution(world)
                if probability > 0 and (self.observed is None or self.observed == to_cell(value))
            ]
        return self._outcome_cache[parents]

    def _compute_distribution(self, world):
        if self.forced is not None:
            return [(self.forced, 1.0)]
        if self._value:
            return [(self._value(world), 1.0)]
        weights = next(weights for condition, weights in self._cases if not condition or condition(world))(world)
        return normalize_weights(self.attribute.states, weights)


class OracleNetwork:
    """The ground network of a case, with `edits` applied. A cycle among rows raises `graphlib.CycleError`."""

    def __init__(self, case, edits=None):
        edits = edits or Edits()
        self.instances = InstanceIndex(case)
        self.nodes = {
            instance.get_variable(name): OracleNode(self.instances, instance, name)
            for instance in self.instances.list_instances()
            for name in instance.attributes
        }
        for target in [*edits.forget, *edits.do]:
            self.get_node(target).observed = None
        for target, state in edits.do.items():
            self.get_node(target).forced = state
        self._given = [self.ground(condition) for condition in edits.given]
        self._likelihoods = [(self.ground(target), weights) for target, weights in edits.likelihood.items()]
        self._order = list(TopologicalSorter({name: node.parents for name, node in self.nodes.items()}).static_order())

    def ground(self, expression):
        return expression.ground(self.instances.make_scope())

    def get_node(self, target):
        """Return the node that the `AttributeRead` `target` names, or None."""
        instance = self.instances.make_scope().resolve_single_target(target.path)
        return instance and self.nodes.get(instance.get_variable(target.name))

    def count_worlds(self):
        """Return the number of joint states of the free variables, including impossible ones."""
        return math.prod(len(node.attribute.states) for node in self.nodes.values() if node.is_free)

    def worlds(self, order_outcomes=iter):
        """Yield every possible world with its weight. `order_outcomes` sets the order in which each variable's values
        are tried.
        """
        world = {}

        def extend_world(depth, weight):
            if depth < len(self._order):
                variable = self._order[depth]
                for value, probability in order_outcomes(self.nodes[variable].get_outcomes(world)):
                    world[variable] = value
                    yield from extend_world(depth + 1, weight * probability)
            elif all(condition(world) for condition in self._given):
                weight *= math.prod(weights.get(target(world), 0) for target, weights in self._likelihoods)
                if weight > 0:
                    yield dict(world), weight

        return extend_world(0, 1.0)

    def sample_world(self, rng):
        """Return a random possible world, or None if there is none. Without evidence it is a sample from the prior."""

        def shuffle_by_probability(outcomes):
            return sorted(outcomes, key=lambda outcome: rng.expovariate(outcome[1]))

        return next((world for world, _ in self.worlds(shuffle_by_probability)), None)


class EnumerationOracle:
    """Exact posteriors of a case. Each distribution maps state labels to probabilities and lists every declared
    state.
    """

    def __init__(self, case, edits=None, network=None):
        self.network = network or OracleNetwork(case, edits)
        self.worlds = list(self.network.worlds())
        self.evidence = math.fsum(weight for _, weight in self.worlds)

    @property
    def has_hard_zeros(self):
        return len(self.worlds) < self.network.count_worlds()

    def compute_distribution(self, expression):
        assert self.worlds, "the evidence is impossible"
        node = isinstance(expression, AttributeRead) and not expression.path.links and self.network.get_node(expression)
        totals = defaultdict(float, dict.fromkeys((node and node.attribute.states) or (), 0.0))
        value = self.network.ground(expression)
        for world, weight in self.worlds:
            totals[value(world)] += weight
        return {format_label(state): total / self.evidence for state, total in totals.items()}

    def query(self, targets):
        """Return the expected distribution of each `variable` in the result of prmdb's `query`."""
        instances = self.network.instances
        return {
            str(variable): self.compute_distribution(variable)
            for target in targets
            for variable in expand_target(instances, target)
        }

    def compute_marginals(self):
        """Return the distribution of each (class, key, attribute). An attribute that the instance does not have is
        NULL.
        """
        case, members = self.network.instances.case, self.network.instances.members
        return {
            (root, ", ".join(map(format_label, key)), attribute): self.compute_distribution(
                AttributeRead.of(root, key, attribute)
            )
            for root in case.list_root_classes()
            for attribute in dict.fromkeys(
                attribute_name for name in case.list_hierarchy(root) for attribute_name in case.classes[name].attributes
            )
            for key in members[root]
        }


def expand_target(instances, target):
    """Expand a whole-class `target` into one target per row. Any other target is returned alone in a list."""
    if not isinstance(target, AttributeRead) or target.path.key is not None:
        return [target]
    return [replace(target, path=replace(target.path, key=key)) for key in instances.members[target.path.start]]
