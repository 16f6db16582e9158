"""Posteriors in a recursive model by fixed-point iteration.

Instances that the query does not reach follow the fixed-point distribution of their class.
"""

from itertools import product
from typing import NamedTuple

from oracle.case import Edits
from oracle.expressions import AttributeRead, Path, make_joint
from oracle.open_world.search import World
from oracle.open_world.unrolling import UnrollingOracle

_OUTPUTS = "*"
_TOLERANCE = 2e-15
_MAX_ITERATIONS = 500


class Interface(NamedTuple):
    """The interface of a class. `outputs` maps each expression that others read to its states, and `inputs` each bound
    attribute.
    """

    outputs: dict
    inputs: dict


class TruncatedOracle(UnrollingOracle):
    """An oracle that unrolls only along the paths `reached`. `tables[class_name][inputs]` is the joint distribution of
    the outputs.
    """

    def __init__(self, case, edits, interfaces, tables, reached=()):
        self._interfaces, self._tables, self._unrolled = interfaces, tables, set()
        super().__init__(case, edits)
        for path in reached:
            individual = self.population.make_scope(World()).resolve_single_target(path)
            while individual:
                self._unrolled.add(individual)
                individual = individual.owner

    def get_outcomes(self, variable, world):
        (boundary, name), links = variable, ()
        if not self._is_truncated(boundary):
            return super().get_outcomes(variable, world)
        while self._is_truncated(boundary.owner):
            boundary, links = boundary.owner, (boundary.link, *links)
        outputs, inputs = self._interfaces[boundary.kind]
        if name == _OUTPUTS:
            return self._tables[boundary.kind][tuple(world[boundary, input_name] for input_name in inputs)].items()
        if name in inputs and not links:
            return super().get_outcomes(variable, world)
        return [(world[boundary, _OUTPUTS][list(outputs).index(AttributeRead(name, Path(links)))], 1.0)]

    def _is_truncated(self, individual):
        return individual.owner is not None and individual not in self._unrolled


def compute_fixed_point(case, interfaces):
    """Return the `tables` for `TruncatedOracle` that are invariant under unrolling one more level."""
    tables = {
        class_name: {
            input_values: {next(product(*outputs.values())): 1.0} for input_values in product(*inputs.values())
        }
        for class_name, (outputs, inputs) in interfaces.items()
    }
    for _ in range(_MAX_ITERATIONS):
        change = 0
        for class_name, table in tables.items():
            for input_values, previous in table.items():
                table[input_values] = updated = _unroll_one_level(case, interfaces, tables, class_name, input_values)
                change = max(
                    change, *(abs(updated.get(values, 0) - previous.get(values, 0)) for values in updated | previous)
                )
        if change < _TOLERANCE:
            return tables
    raise ValueError("the fixed-point iteration did not converge: the model never forgets its initial state")


def _unroll_one_level(case, interfaces, tables, class_name, input_values):
    outputs, inputs = interfaces[class_name]
    do = {AttributeRead.of("top", None, name): value for name, value in zip(inputs, input_values, strict=True)}
    level = TruncatedOracle(case, Edits(new={"top": class_name}, do=do), interfaces, tables)
    table = level.compute_probabilities(
        make_joint(*(AttributeRead(output.name, Path(output.path.links, "top")) for output in outputs))
    )
    # With two parents, a rounding error in the total would double at each iteration.
    total = sum(table.values())
    return {values: probability / total for values, probability in table.items()}
