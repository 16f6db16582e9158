"""The ground network of a model with real-valued variables: one block of arrays for each template.

Every value is a float, as in `prmdb.density`, and a text is its index in `ContinuousNetwork.texts`. Variables are
numbered across blocks. An array over variables has one more element, which the id -1 of an absent parent selects.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints
from prmdb.density.expressions import Expression
from prmdb.errors import RefusedError
from prmdb.ground.row_tables import RowTables, format_variable_name
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import AggregateCpd, DiscreteDomain, FactorTemplate
from prmdb_sql.types import is_integer, is_numeric

# The family of a case whose only argument is the variable's value.
CONSTANT = "constant"
NULL_TYPE = '"NULL"'


def is_number_type(sql_type: str) -> bool:
    """Return whether a value of `sql_type` is encoded as itself, and not as the code of a text."""
    return is_numeric(sql_type) or sql_type in ("BOOLEAN", NULL_TYPE, "")


class UnsupportedModelError(RefusedError):
    """A valid model has a construct that cannot be computed with real-valued variables."""


class Case(NamedTuple):
    """A distribution that applies where `condition` is true and that of no earlier case is.

    `family` is `CONSTANT`, or a key of `NUMERIC_FAMILIES` or of `FINITE_FAMILIES`.
    """

    condition: Expression
    family: str
    arguments: tuple[Expression, ...]


class Failure(NamedTuple):
    """An error that a CPD raises where `condition`, which reads its parents, is true. Its value there is NULL."""

    condition: Expression
    problem: str
    fix: str


class Block(NamedTuple):
    """The variables of `template`, whose ids are `offset` plus their row ids.

    Attributes:
        sql_type: The SQL type of the values.
        states: The domain, if it is finite and known. NULL is not listed.
        state_values: The float that encodes each of `states`.
        is_input: Whether the variables are only read. They are all observed, and have no CPD.
        cases: The CPD, unless it is an aggregate.
        parents: For each predictor leaf of `cases`, the id of that parent on each row.
        columns: For each column leaf of `cases`, its value on each row.
        owner_rows: For an aggregate, the row to which each row of its term contributes, or -1.
        weights: The frequency of each row, or None for 1.
    """

    template: FactorTemplate
    offset: int
    row_count: int
    sql_type: str
    states: DiscreteDomain | None
    state_values: FloatArray
    is_input: bool = True
    cases: tuple[Case, ...] = ()
    parents: tuple[IntArray, ...] = ()
    columns: tuple[FloatArray, ...] = ()
    owner_rows: IntArray | None = None
    weights: FloatArray | None = None
    failures: tuple[Failure, ...] = ()

    @property
    def variable_slice(self) -> slice:
        return slice(self.offset, self.offset + self.row_count)

    @property
    def state_labels(self) -> list[str]:
        return list(map(format_state, self.states.values)) if self.states else []

    def find_state_indices(self, values: FloatArray) -> IntArray:
        """Return the index in `states` of each of `values`, or -1 for NULL and for any other value."""
        # Arithmetic on doubles misses a state by a last digit: 0.1 + 0.2.
        state_values, values = self.state_values.round(9), values.round(9)
        order = np.argsort(state_values)
        indices = order[np.searchsorted(state_values[order], values).clip(max=len(order) - 1)]
        return np.where(state_values[indices] == values, indices, -1)


class ContinuousNetwork(NamedTuple):
    """A ground network. To change its evidence or parameters, replace `observed` or `parameters`: no SQL is needed.

    Attributes:
        blocks: The block of each template, in the order of their offsets.
        is_present: Whether each variable's row passes the row filter of its template. Otherwise its value is NULL.
        observed: The observed value of each variable, or NaN.
        parameters: The value of each parameter leaf.
        fixed_parameters: The parameters that DuckDB has read too, so that replacing them would have no effect there.
        replacements: In a twin network, the variable that stands for each one as a target or as an aggregate's term.
    """

    row_tables: RowTables
    blocks: Mapping[FactorTemplate, Block]
    is_present: BoolArray
    observed: FloatArray
    parameters: Mapping[str, float]
    fixed_parameters: frozenset[str]
    texts: tuple[str, ...]
    replacements: IntArray | None = None

    def replace_variables(self, variables: IntArray) -> IntArray:
        return variables if self.replacements is None else self.replacements[variables]

    def collect_edges(self) -> tuple[IntArray, IntArray]:
        """Return the parent and the child of each dependency, whatever is observed."""
        parents, children = list[IntArray](), list[IntArray]()
        for block in self.blocks.values():
            parents += block.parents
            children += [block.offset + np.arange(block.row_count)] * len(block.parents)
            if isinstance(cpd := block.template.cpd, AggregateCpd) and block.owner_rows is not None:
                rows = np.flatnonzero(block.owner_rows >= 0)
                parents.append(self.replace_variables(self.blocks[cpd.term].offset + rows))
                children.append(block.offset + block.owner_rows[rows])
        is_present = (parent_ids := concat_ints(*parents)) >= 0
        return parent_ids[is_present], concat_ints(*children)[is_present]

    def get_block(self, variable: int) -> Block:
        return next(block for block in self.blocks.values() if variable < block.offset + block.row_count)

    def get_target_variables(self, target: QueryTarget) -> IntArray:
        is_selected = self.row_tables[target.template.relation].evaluate_predicate(target.row_filter)
        return self.replace_variables(self.blocks[target.template].offset + np.flatnonzero(is_selected))

    def format_variable_name(self, variable: int) -> str:
        block = self.get_block(variable)
        return format_variable_name(self.row_tables, block.template, variable - block.offset)

    def decode_value(self, block: Block, code: float) -> Any:
        """Return the number or the text for which `code`, a value in `block` that is not NULL, stands."""
        if not is_number_type(block.sql_type):
            return self.texts[int(code)]
        return int(code) if is_integer(block.sql_type) and float(code).is_integer() else float(code)

    def format_values(self, block: Block, values: FloatArray) -> Any:
        """Return the label of each of the encoded `values` of `block`."""
        if block.states:
            return np.array([*block.state_labels, "NULL"], object)[block.find_state_indices(values)]
        codes, indices = np.unique(values if block.template.is_real else values.round(9), return_inverse=True)
        labels = [format_state(None if np.isnan(code) else self.decode_value(block, code)) for code in codes]
        return np.array(labels, object)[indices]

    def replace_observations(self, variables: IntArray, values: FloatArray | float) -> ContinuousNetwork:
        """Return a network in which `variables` are observed as `values`. NaN retracts an observation."""
        observed = self.observed.copy()
        observed[variables] = values
        return self._replace(observed=observed)

    def replace_parameters(self, values: Mapping[str, float]) -> ContinuousNetwork:
        return self._replace(parameters={**self.parameters, **values})
