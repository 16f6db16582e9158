"""The conditional distributions of the model language.

`to_document()` returns the YAML form. `ground(scope, states)` returns a function from a world to the weight of each
state.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from oracle.expressions import Constant
from oracle.values import to_cell, to_native


def to_yaml_value(expression):
    return to_native(expression.value) if isinstance(expression, Constant) else str(expression)


def _combine_functions(functions):
    return lambda world: [function(world) for function in functions]


@dataclass
class Bernoulli:
    probability: object

    def to_document(self):
        return to_yaml_value(self.probability)

    def ground(self, scope, states):
        probability = self.probability.ground(scope)
        return lambda world: [1 - probability(world), probability(world)]


@dataclass
class Categorical:
    """An expression for each state: its probability, or its unnormalized weight if `is_weights`."""

    values: dict
    is_weights: bool = False

    def to_document(self):
        values = {to_native(state): to_yaml_value(value) for state, value in self.values.items()}
        return {"weights": values} if self.is_weights else values

    def ground(self, scope, states):
        return _combine_functions([self.values.get(state, Constant(0)).ground(scope) for state in states])


@dataclass
class WeightFunction:
    """Unnormalized weights, given by one expression of the parameter `state`."""

    weight: object

    def to_document(self):
        return {"weights": to_yaml_value(self.weight)}

    def ground(self, scope, states):
        return _combine_functions([self.weight.ground(scope.with_state(state)) for state in states])


@dataclass
class OrderedLogit:
    score: object
    cuts: tuple

    def to_document(self):
        return {"ordered_logit": to_yaml_value(self.score), "cuts": [to_yaml_value(cut) for cut in self.cuts]}

    def ground(self, scope, states):
        score, cuts = self.score.ground(scope), [cut.ground(scope) for cut in self.cuts]

        def compute_weights(world):
            cumulative = [1 / (1 + math.exp(score(world) - cut(world))) for cut in cuts]
            return [high - low for low, high in pairwise([0, *cumulative, 1])]

        return compute_weights


@dataclass
class Poisson:
    """A Poisson distribution whose last state holds the remaining tail mass."""

    rate: object

    def to_document(self):
        return {"poisson": to_yaml_value(self.rate)}

    def ground(self, scope, states):
        rate = self.rate.ground(scope)

        def compute_weights(world):
            head = [math.exp(-rate(world)) * rate(world) ** count / math.factorial(count) for count in states[:-1]]
            return [*head, 1 - sum(head)]

        return compute_weights


@dataclass
class StoredCpt:
    """A CPT stored in `table`. `on` maps each parent column to its expression."""

    table: str
    on: dict

    def to_document(self):
        return {"table": self.table, "on": {column: str(value) for column, value in self.on.items()}}

    def ground(self, scope, states):
        parents = _combine_functions([value.ground(scope) for value in self.on.values()])
        stored = {
            (*(row[column] for column in self.on), row["state"]): row["probability"]
            for row in scope.instances.case.tables[self.table].rows
        }
        return lambda world: [stored[*map(to_cell, parents(world)), to_cell(state)] for state in states]
