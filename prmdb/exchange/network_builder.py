"""Validates the named variables and CPTs of a Bayesian network file, whatever its format."""

import re
from collections.abc import Sequence

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.errors import ModelError, format_list, suggest_name
from prmdb.exchange import limits
from prmdb.exchange.network import (
    CellBudget,
    FactorBatch,
    FlatFactor,
    FlatNetwork,
    FlatVariable,
    find_cycle,
    normalize_cpt,
)
from prmdb.model.limits import MAX_STATES
from prmdb.source.text_files import format_encoding_fix


def parse_probabilities(numbers_text: str, expected_count: int, location: str) -> FloatArray:
    """Parse exactly `expected_count` numbers that are separated by whitespace or commas."""
    try:
        values = np.array(numbers_text.replace(",", " ").split(), float)
    except ValueError:
        raise ModelError(
            location, "a probability is not a number", "write each probability as a decimal number"
        ) from None
    if len(values) != expected_count:
        problem = f"expected {expected_count:,} probabilities, got {len(values):,}"
        raise ModelError(location, problem, f"list exactly {expected_count:,}")
    return values


class NetworkBuilder:
    """Collects the variables of `file_name`, then their CPTs. `cpt_keyword` is the format's word for a CPT."""

    def __init__(self, file_name: str, cpt_keyword: str) -> None:
        self.file_name = file_name
        self.variables: list[FlatVariable] = []
        self.variable_indices: dict[str, int] = {}
        self.factors: dict[int, FlatFactor] = {}
        self.evidence: dict[int, int] = {}
        self.notes: list[str] = []
        self._cpt_keyword = cpt_keyword
        self._locations: list[str] = []
        self._budget = CellBudget()

    def add_variable(self, name: str, states: Sequence[str], location: str) -> None:
        limits.check_limit(limits.MAX_VARIABLES, len(self.variables) + 1, "variables", location)
        limits.check_limit(MAX_STATES, len(states), "states", location)
        if name in self.variable_indices or not name.strip():
            raise ModelError(location, f"the name `{name}` is blank, or is declared twice", "rename the variable")
        if not states or not all(states) or len(set(states)) < len(states):
            raise ModelError(location, f"{name} has no states, or a blank or repeated one", "list each state once")
        if re.search(r"[\x00-\x1f\x7f-\x9f\ufffd]", "".join([name, *states])):
            problem = f"the name or a state of {name!r} has a control character, or one that cannot be decoded"
            raise ModelError(location, problem, f"remove it; or {format_encoding_fix()}")
        self.variable_indices[name] = len(self.variables)
        self.variables.append(FlatVariable(name, tuple(states)))
        self._locations.append(location)

    def reserve_cpt(self, name: str, parent_names: Sequence[str], location: str) -> tuple[tuple[int, ...], list[int]]:
        """Return the scope and the shape of the CPT of `name`, whose last axis is that variable."""
        for variable_name in (*parent_names, name):
            if variable_name not in self.variable_indices:
                fix = suggest_name(variable_name, self.variable_indices)
                raise ModelError(location, f"there is no variable {variable_name}", fix)
        scope = tuple(map(self.variable_indices.__getitem__, (*parent_names, name)))
        if scope[-1] in self.factors:
            raise ModelError(location, f"{name} has a second `{self._cpt_keyword}`", "remove one")
        if len(set(scope)) < len(scope):
            raise ModelError(location, f"this `{self._cpt_keyword}` names a variable twice", "list each variable once")
        shape = [len(self.variables[variable_index].states) for variable_index in scope]
        self._budget.reserve_cells(shape, location)
        return scope, shape

    def set_cpt(self, scope: tuple[int, ...], table: FloatArray, location: str) -> None:
        self.factors[scope[-1]] = FlatFactor(scope, normalize_cpt(table, lambda _: location), location)

    def get_state_indices(
        self, labels: Sequence[str], variable_indices: Sequence[int], location: str
    ) -> tuple[int, ...]:
        """Return the index of each of `labels` among the states of the corresponding variable."""
        if len(labels) != len(variable_indices):
            problem = f"expected {len(variable_indices)} parent states, got {len(labels)}"
            raise ModelError(location, problem, "list one state per parent")
        state_indices = []
        for label, variable_index in zip(labels, variable_indices, strict=True):
            name, states = self.variables[variable_index]
            if label not in states:
                raise ModelError(location, f"{label} is not a state of {name}", suggest_name(label, states))
            state_indices.append(states.index(label))
        return tuple(state_indices)

    def add_observation(self, name: str, label: str, location: str) -> None:
        variable_index = self.variable_indices[name]
        (state_index,) = self.get_state_indices([label], [variable_index], location)
        if self.evidence.setdefault(variable_index, state_index) != state_index:
            raise ModelError(location, f"{name} is observed in two states", "keep one `observed` property")

    def build_network(self) -> FlatNetwork:
        if not self.variables:
            raise ModelError(f"{self.file_name}:1", "the file has no variables", "import a file that declares one")
        for variable_index, variable in enumerate(self.variables):
            if variable_index not in self.factors:
                raise ModelError(
                    self._locations[variable_index], f"{variable.name} has no `{self._cpt_keyword}`", "add one"
                )
        factors = [self.factors[variable_index] for variable_index in range(len(self.variables))]
        if cycle := find_cycle({factor.scope[-1]: factor.scope[:-1] for factor in factors}):
            names = format_list(self.variables[cycle_member].name for cycle_member in cycle[1:])
            raise ModelError(factors[cycle[0]].location, f"there is a cycle through {names}", "remove a parent")
        notes = [f"Read {len(self.evidence):,} observations from `observed` properties."] if self.evidence else []
        batches = [FactorBatch.from_cpt(factor.scope, factor.table) for factor in factors]
        states = [variable.states for variable in self.variables]
        return FlatNetwork(
            list(self.variable_indices), states, batches, evidence=self.evidence, notes=(*self.notes, *notes)
        )
