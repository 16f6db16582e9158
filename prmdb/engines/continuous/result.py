"""The marginals of the targets of a model with reals."""

from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.engines.results import (
    NumericSummary,
    SparseMarginals,
    fetch_target_keys,
    require_result_memory,
    select_top_entries,
)
from prmdb.ground.continuous.network import NULL_TYPE, Block, ContinuousNetwork
from prmdb.ground.continuous.validation import build_invalid_state_error
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DiscreteDomain, FactorTemplate


class NumericPart(NamedTuple):
    """The summaries of some real-valued `variables` of one block. `statistics` has the rows of a `NumericSummary`."""

    variables: IntArray
    statistics: FloatArray


class DiscretePart(NamedTuple):
    """The distributions of some `variables` of one block, which are the columns of the three arrays that broadcast.

    A variable has each of its `values` with that row's probability. A value may be NaN, and may occur in several rows.
    """

    variables: IntArray
    values: FloatArray
    probabilities: FloatArray
    errors: FloatArray


type MarginalPart = NumericPart | DiscretePart


class ContinuousResult:
    """The posterior marginals of the target variables of `network`, which `parts` list."""

    def __init__(
        self,
        network: ContinuousNetwork,
        parts: list[MarginalPart],
        method: str,
        notes: tuple[str, ...],
        log_evidence: float | None,
    ) -> None:
        self.network, self.row_tables = network, network.row_tables
        self.method, self.notes, self.log_evidence = method, notes, log_evidence
        self._parts: dict[FactorTemplate, list[Any]] = {}
        for part in (part for part in parts if len(part.variables)):
            self._parts.setdefault(network.get_block(part.variables[0]).template, []).append(part)

    def get_marginals(self, target: QueryTarget, top: int | None) -> tuple[Any, SparseMarginals | NumericSummary]:
        rows, keys = fetch_target_keys(self.network, target)
        marginals = self.get_row_marginals(target.template, rows)
        if isinstance(marginals, NumericSummary):
            return keys, marginals.select_top(top)
        return keys, marginals.select_entries(select_top_entries(marginals, len(rows), top)) if top else marginals

    def get_row_marginals(self, template: FactorTemplate, rows: IntArray) -> SparseMarginals | NumericSummary:
        """Return the marginals of `template` on `rows`, which a target must select."""
        block, parts = self.network.blocks[template], self._parts.get(template, [])
        if block.template.is_real:
            statistics = np.full((5, block.row_count), np.nan)
            for part in parts:
                statistics[:, part.variables - block.offset] = part.statistics
            means, sds, lowers, uppers, errors = statistics[:, rows]
            marginals: Any = NumericSummary(means, sds, lowers, uppers, errors)
        else:
            marginals = self._collect_entries(block, parts, rows)
        return marginals._replace(errors=marginals.errors * np.nan) if self.method == "approximate" else marginals

    def _collect_entries(self, block: Block, parts: list[DiscretePart], rows: IntArray) -> SparseMarginals:
        if block.template.declared_states:
            parts = [*parts, DiscretePart(block.offset + rows, block.state_values[:, None], np.zeros(1), np.zeros(1))]
        columns = [[array.ravel() for array in np.broadcast_arrays(*part)] for part in parts]
        require_result_memory(block.template, len(rows), sum(len(column[0]) for column in columns))
        variables = concat_ints(*(column[0] for column in columns))
        values, probabilities, errors = (
            np.concatenate([np.zeros(0), *(column[index] for column in columns)]) for index in (1, 2, 3)
        )
        instance_indices = np.full(block.row_count, -1)
        instance_indices[rows] = np.arange(len(rows))
        instances, is_listed = instance_indices[variables - block.offset], probabilities > 0
        if block.template.declared_states:
            is_listed |= block.find_state_indices(values) >= 0
        is_listed &= instances >= 0
        states, state_indices = self._decode_states(block, variables[is_listed], values[is_listed])
        state_count = max(len(states.values), 1)
        keys, entry_indices = np.unique(instances[is_listed] * state_count + state_indices, return_inverse=True)
        probabilities, errors = (np.bincount(entry_indices, array[is_listed]) for array in (probabilities, errors))
        return SparseMarginals(states, *np.divmod(keys, state_count), np.minimum(probabilities, 1), errors)

    def _decode_states(self, block: Block, variables: IntArray, values: FloatArray) -> tuple[DiscreteDomain, IntArray]:
        """Return the domain of `block`, followed by NULL if it is among `values`, and the index of each value in it."""
        is_null = np.isnan(values)
        if block.states:
            states, indices = list(block.states.values), block.find_state_indices(values)
            if (is_invalid := (indices < 0) & ~is_null).any():
                raise build_invalid_state_error(
                    self.network, variables[is_invalid.argmax()], values[is_invalid.argmax()]
                )
        else:
            codes = np.unique(values[~is_null].round(9))
            decoded = [self.network.decode_value(block, code) for code in codes]
            states = sorted(decoded)
            indices = np.append(np.argsort(np.argsort(decoded)), -1)[np.searchsorted(codes, values.round(9))]
        domain = DiscreteDomain((*states, *[None] * bool(is_null.any())), block.sql_type.replace(NULL_TYPE, "INTEGER"))
        return domain, np.where(is_null, len(states), indices)
