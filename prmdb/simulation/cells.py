"""The cells of an attribute in sampled worlds, as numeric codes, and the SQL that decodes them."""

from typing import Any, Protocol

import numpy as np

from prmdb.arrays import IntArray
from prmdb.ground.grounder import Grounding
from prmdb.ir.domains import build_state_lookup
from prmdb.ir.templates import DiscreteDomain, FactorTemplate
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
lazy from prmdb.ground.continuous.conditioning import ConditionedNetwork
lazy from prmdb.ground.continuous.network import NULL_TYPE, is_number_type


class AttributeCells(Protocol):
    """The cells of one attribute on some rows.

    Attributes:
        variables: Each cell's variable, or -1 if its value is certain.
        states: The domain into which a code is an index, or None if a code is the number itself.
    """

    variables: IntArray
    states: DiscreteDomain | None
    sql_type: str

    def get_certain_codes(self) -> Any:
        """Return each cell's code, which is meaningful only for a cell whose value is certain."""

    def get_codes(self, variables: IntArray, world_states: Any, cell_indices: Any = slice(None)) -> Any:
        """Return a matrix of codes, with a row for each world and a column for each of `cell_indices`.

        `world_states` has a row for each world and a column for each of the sorted `variables`.
        """


def list_uncertain_variables(cells: AttributeCells) -> IntArray:
    return cells.variables[cells.variables >= 0]


def decode_cells(cells: AttributeCells, code: SqlExpr) -> SqlExpr:
    """Return the SQL for the value of which `code` is the code in `cells`."""
    if cells.states:
        return build_state_lookup(cells.states, code)
    return build.cast(build.template("CASE WHEN NOT isnan($code) THEN $code END", code=code), cells.sql_type)


class DiscreteCells:
    """The `AttributeCells` of `template` on `rows` of a network with no reals."""

    def __init__(self, grounding: Grounding, template: FactorTemplate, rows: IntArray) -> None:
        variable_block = grounding.variable_blocks[template].select_rows(rows)
        observed_states = np.append(grounding.network.observed, 0)[variable_block.variables]
        self.states: DiscreteDomain | None = variable_block.states
        self.sql_type, self._domains = variable_block.states.sql_type, variable_block.domains.astype(np.int32)
        self._domain_offsets = variable_block.starts + np.maximum(observed_states, 0)
        self.variables = np.where((observed_states < 0) & (variable_block.sizes > 1), variable_block.variables, -1)

    def get_certain_codes(self) -> Any:
        return self._domains[self._domain_offsets]

    def get_codes(self, variables: IntArray, world_states: Any, cell_indices: Any = slice(None)) -> Any:
        cell_variables, offsets = self.variables[cell_indices], self._domain_offsets[cell_indices]
        state_indices = np.tile(self._domains[offsets], (len(world_states), 1))
        is_uncertain = cell_variables >= 0
        states = world_states[:, np.searchsorted(variables, cell_variables[is_uncertain])].astype(np.int32, copy=False)
        state_indices[:, is_uncertain] = self._domains[offsets[is_uncertain] + states]
        return state_indices


class ContinuousCells:
    """The `AttributeCells` of `template` on `rows` of a network with reals, whose variable 0 has `first_id`."""

    def __init__(
        self, conditioned: ConditionedNetwork, template: FactorTemplate, rows: IntArray, first_id: int
    ) -> None:
        network = conditioned.network
        self._block = block = network.blocks[template]
        self._values = conditioned.values[ids := block.offset + rows]
        self.variables = np.where(conditioned.is_unknown[ids], first_id + ids, -1)
        self.states: DiscreteDomain | None = block.states
        if not self.states and not is_number_type(block.sql_type):
            self.states = DiscreteDomain(network.texts, block.sql_type)
        # A computed DECIMAL type has the scale of its literals, which would round the draws.
        is_double = block.sql_type in ("", NULL_TYPE) or block.sql_type.startswith("DECIMAL")
        self.sql_type = self.states.sql_type if self.states else "DOUBLE" if is_double else block.sql_type

    def _encode_values(self, values: Any) -> Any:
        if self._block.states:
            return self._block.find_state_indices(values).astype(np.int32)
        return np.nan_to_num(values, nan=-1).astype(np.int32) if self.states else values

    def get_certain_codes(self) -> Any:
        return self._encode_values(self._values)

    def get_codes(self, variables: IntArray, world_states: Any, cell_indices: Any = slice(None)) -> Any:
        cell_variables = self.variables[cell_indices]
        values, is_uncertain = np.tile(self._values[cell_indices], (len(world_states), 1)), cell_variables >= 0
        values[:, is_uncertain] = world_states[:, np.searchsorted(variables, cell_variables[is_uncertain])]
        return self._encode_values(values)
