"""Exact open-world posteriors, by unrolling the ancestors of the query and the evidence. This module shares no code
with prmdb.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple

from oracle.case import Edits
from oracle.enumeration import normalize_weights
from oracle.expressions import AttributeRead
from oracle.open_world.fills import AmongFill, ConditionalFill
from oracle.open_world.population import UNNAMED, Population
from oracle.open_world.search import BudgetExceededError, LazyDecisionTree, LazyEnumerator, World
from oracle.values import format_label, to_cell

# A pseudo-attribute: the joint value of all ancestors of a generic instance's filler count.
_COUNT_CAUSES = object()


class EmptyCountError(BudgetExceededError):
    """Raised if a generic instance's count cannot include its owner. The generator then draws another model."""


class _StoredKey(NamedTuple):
    """A pseudo-attribute: whether the `fill` of `link` produces the key that the row stores."""

    link: str


class UnrollingOracle:
    """Exact posteriors of an open-world case. Each distribution maps state labels to probabilities and omits impossible
    states.
    """

    def __init__(self, case, edits=None, budget=math.inf):
        self.case, self.edits = case, edits or Edits()
        self.population = Population(case, self.edits)
        self.search = LazyEnumerator(self.get_outcomes, budget)
        self.observed = dict(self._iter_observations())
        self.constraints = [LazyDecisionTree(constraint) for constraint in self._iter_constraints()]
        observations = [
            LazyDecisionTree(lambda world, variable=variable: (world[variable],)) for variable in self.observed
        ]
        observations += [LazyDecisionTree(itemgetter(variable)) for variable in self.get_informative_keys()]
        self._conditions = [*observations, *self.constraints, *map(self._make_decision_tree, self.edits.given)]

    def _iter_observations(self):
        population = self.population
        for row in population.list_all_rows():
            for class_name in population.hierarchies[row.kind]:
                for name, attribute in self.case.classes[class_name].attributes.items():
                    source = attribute.observed
                    cell = population.make_scope(World(), row).value(source) if source else row.cells.get(name)
                    if cell is not None and not attribute.ignores_column and (row, name) not in population.forced:
                        yield (row, name), to_cell(cell)

    def get_informative_keys(self):
        """Yield a variable for each stored key that `among` may choose, with a probability that varies by world."""
        population = self.population
        for class_name, definition in self.case.classes.items():
            for link, reference in definition.references.items():
                for row in population.rows(class_name).values():
                    if (row, link) in population.forced or not population.get_stored_key(row, reference):
                        continue
                    is_uncertain = (
                        LazyDecisionTree(partial(self._get_key_probability, row, link)).required_variable is not None
                    )
                    if is_uncertain and self._may_choose(row, reference.fill):
                        yield row, _StoredKey(link)

    def _may_choose(self, row, fill):
        """Test whether `fill` has an `among` that the row's plain columns do not rule out."""
        for condition, case_fill in fill.cases if isinstance(fill, ConditionalFill) else [(None, fill)]:
            test = LazyDecisionTree(
                lambda world, condition=condition: (
                    not condition or self.population.make_scope(world, row).value(condition)
                )
            )
            if isinstance(case_fill, AmongFill) and (test.required_variable or test.result):
                return True
            if not test.required_variable and test.result:
                break
        return False

    def _get_key_probability(self, row, link, world):
        reference = self.population.get_definition(row, "references", link, world)
        if not isinstance(reference.fill, AmongFill | ConditionalFill):
            return 1.0
        (stored,) = self.population.follow_link(row, link, world)
        return reference.fill.get_probability(self.population.make_scope(world, row), stored)

    def _iter_constraints(self):
        for class_name, definition in self.case.classes.items():
            rows = self.population.rows(class_name).values()
            for link, reference in definition.references.items():
                if isinstance(reference.fill, AmongFill) and reference.fill.distinct:
                    yield partial(self._are_distinct, class_name, link)
                if reference.count:
                    yield from (partial(self._count_covers_stored_rows, row, link, reference) for row in rows)

    def _are_distinct(self, class_name, link, world):
        population = self.population
        owners = [
            owner
            for start in (*population.list_all_rows(), *population.new.values())
            for owner in self._iter_nested_instances(start, class_name, world)
        ]
        targets = [target for owner in owners for target in population.follow_link(owner, link, world)]
        return len(set(targets)) == len(targets)

    def _iter_nested_instances(self, individual, class_name, world):
        """Yield the instances of `class_name` among `individual` and its generic fillers, which must not recurse."""
        if self.population.is_instance(individual, class_name, world):
            yield individual
        for link, reference in self.case.classes[individual.kind].references.items():
            if not isinstance(reference.fill, AmongFill):
                for filler in self.population.follow_link(individual, link, world):
                    if filler.owner is individual:
                        yield from self._iter_nested_instances(filler, class_name, world)

    def _count_covers_stored_rows(self, row, link, reference, world):
        listed = self.population.find_referrers(row, link, world, only_stored=True)
        return not listed or len(listed) <= self.population.make_scope(world, row).value(reference.count)

    def get_outcomes(self, variable, world):
        """Return each value of `variable` that agrees with its observation, with its probability given the parents in
        `world`.
        """
        cell = self.observed.get(variable)
        return [
            outcome
            for outcome in self._get_conditioned((), variable, world)
            if cell is None or to_cell(outcome[0]) == cell
        ]

    def _get_conditioned(self, unconditioned, variable, world):
        """Return the distribution of `variable`, given that each generic instance's count includes its owner.

        The instances in `unconditioned` are exempt, while the causes of their counts are being enumerated.
        """
        owners = [variable[0]]
        while owners[-1].owner:
            owners.append(owners[-1].owner)
        for individual in reversed(owners):
            if individual in unconditioned or not self._has_counted_owner(individual):
                continue
            if variable == (individual, _COUNT_CAUSES):
                return self._enumerate_count_causes(individual, owners)
            if variable in (causes := dict(world[individual, _COUNT_CAUSES])):
                return [(causes[variable], 1.0)]
        return self._compute_prior(*variable, world)

    def _has_counted_owner(self, individual):
        references = self.case.classes[individual.kind].references
        inverse = individual.fills and references.get(individual.fills.inverse)
        return bool(inverse and inverse.count)

    def _enumerate_count_causes(self, individual, owners):
        """Return the posterior of a count's ancestors given that it is positive. It may read only `individual` and its
        generic fillers.
        """
        count = self.case.classes[individual.kind].references[individual.fills.inverse].count
        is_positive = LazyDecisionTree(lambda world: self.population.make_scope(world, individual).value(count) >= 1)
        worlds = list(LazyEnumerator(partial(self._get_conditioned, owners), math.inf).enumerate_worlds([is_positive]))
        if not worlds:
            raise EmptyCountError
        assert all(variable[0].owner for world, _ in worlds for variable in world), "the count reads a row"
        return normalize_weights([frozenset(world.items()) for world, _ in worlds], [weight for _, weight in worlds])

    def _compute_prior(self, individual, name, world):
        population = self.population
        scope = population.make_scope(world, individual)
        if (individual, name) in population.forced:
            return [(population.forced[individual, name], 1.0)]
        if isinstance(name, _StoredKey):
            return [(True, self._get_key_probability(individual, name.link, world))]
        if not isinstance(name, str):
            weights = name[1].compute_weights(scope)
            return normalize_weights(list(weights), list(weights.values())) if any(weights.values()) else [(None, 1.0)]
        if expression := individual.get_binding(name):
            return [(population.make_scope(world, individual.owner).value(expression), 1.0)]
        attribute = population.get_definition(individual, "attributes", name, world)
        if attribute is None or attribute.value:
            return [(attribute and scope.value(attribute.value), 1.0)]
        distribution = next(
            candidate for condition, candidate in attribute.cases if not condition or scope.value(condition)
        )
        weights = distribution.ground(scope, attribute.states)(world)
        return normalize_weights(attribute.states, weights)

    def _make_decision_tree(self, expression):
        return LazyDecisionTree(lambda world: self.population.make_scope(world).value(expression))

    @cached_property
    def worlds(self):
        """Every assignment to the ancestors of the evidence that is consistent with it, with its weight."""
        return list(self.search.enumerate_worlds(self._conditions))

    @property
    def evidence(self):
        return math.fsum(weight for _, weight in self.worlds)

    def sample_values(self, rng, expressions):
        """Return the values of `expressions` in one random world consistent with the evidence, or None if there is
        none.
        """
        search = LazyEnumerator(
            self.get_outcomes,
            self.search.budget,
            lambda outcomes: sorted(outcomes, key=lambda outcome: rng.expovariate(outcome[1])),
        )
        world, _ = next(search.enumerate_worlds(self._conditions), (None, 0))
        if world is None:
            return None
        values = []
        for expression in expressions:
            value, world, _ = next(search.enumerate_results(self._make_decision_tree(expression), world, 1.0))
            values.append(value)
        return values

    def compute_probabilities(self, expression):
        """Return the posterior of `expression`, keyed by value rather than by label."""
        assert self.worlds, "the evidence is impossible"
        tree, totals, evidence = self._make_decision_tree(expression), defaultdict(float), self.evidence
        for world, weight in self.worlds:
            for value, _, probability in self.search.enumerate_results(tree, world, weight / evidence):
                totals[None if value is UNNAMED else value] += probability
        return dict(totals)

    def compute_distribution(self, expression):
        return {
            format_label(value): probability for value, probability in self.compute_probabilities(expression).items()
        }

    def query(self, targets):
        """Return the expected distribution of each `variable` in the result of prmdb's `query`."""
        return {
            str(variable): self.compute_distribution(variable)
            for target in targets
            for variable in self._expand_target(target)
        }

    def _expand_target(self, target):
        if not isinstance(target, AttributeRead) or target.path.key or target.path.start in self.edits.new:
            return [target]
        rows = self.population.rows(target.path.start)
        return [replace(target, path=replace(target.path, key=key)) for key in rows]

    def compute_marginals(self):
        """Return the distribution of each (class, key, attribute) of the rows."""
        return {
            (row.kind, format_label(*row.key), name): self.compute_distribution(
                AttributeRead.of(row.kind, row.key, name)
            )
            for row in self.population.list_all_rows()
            for name in self.population.attribute_names[row.kind]
        }
