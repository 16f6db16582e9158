"""Summing local discrete latents out of a mixed density, which leaves a smooth density over the reals."""

from functools import partial, reduce

import numpy as np

from prmdb.arrays import IntArray, factorize_rows, iter_group_indices
from prmdb.density.expressions import (
    ZERO,
    Expression,
    apply_operator,
    make_column,
    make_constant,
    make_parameter,
    make_predictor,
    substitute_expressions,
)
from prmdb.density.model import FactorGroup, LogDensity
from prmdb.engines.mixed.density import MixedDensity

# A latent's states times its factors, each of which is a copy of a formula.
_MAX_TERMS = 64


def sum_out_local_latents(density: MixedDensity) -> LogDensity | None:
    """Return the density over the reals, or None unless each discrete latent has few factors that read no other."""
    scopes = density.discrete_scopes.tocsc()
    scopes.sort_indices()
    factor_counts, is_read = np.diff(scopes.indptr), np.diff(density.discrete_scopes.indptr)
    if is_read.max() > 1 or (factor_counts * density.cardinalities).max() > _MAX_TERMS:
        return None
    groups, offsets = [], density.row_offsets
    for index in range(len(density.selectors)):
        if len(rows := np.flatnonzero(is_read[offsets[index] : offsets[index + 1]] == 0)):
            groups.append(_select_rows(density, index, rows))
    # The row of each latent's first, second… factor, or -1.
    positions = np.arange(factor_counts.max())[:, None]
    factor_rows = np.where(
        positions < factor_counts, scopes.indices.take(scopes.indptr[:-1] + positions, mode="clip"), -1
    )
    group_indices = np.searchsorted(offsets, factor_rows, side="right") - 1
    for latents in iter_group_indices(factorize_rows([density.domain_ids, *group_indices + 1], len(factor_counts))[1]):
        count = factor_counts[latents[0]]
        members = [
            (int(index), rows - offsets[index])
            for index, rows in zip(group_indices[:count, latents[0]], factor_rows[:count, latents], strict=True)
        ]
        if members:
            groups.append(_sum_states(density, latents[0], members))
    return density.objective.density._replace(groups=tuple(groups))


def _select_rows(density: MixedDensity, index: int, rows: IntArray) -> FactorGroup:
    group = density.objective.density.groups[index]
    return FactorGroup(
        len(rows),
        group.log_density,
        tuple(matrix[rows] for matrix in group.predictors),
        tuple(column[rows] for column in group.columns),
        lambda row: group.format_row(int(rows[row])),
        None if group.weights is None else group.weights[rows],
    )


def _sum_states(density: MixedDensity, latent: int, members: list[tuple[int, IntArray]]) -> FactorGroup:
    """Return the sum, over the states of a latent like `latent`, of the product of the rows of `members`."""
    result, total = FactorGroup(len(members[0][1]), ZERO, (), ()), ZERO
    for index, rows in members:
        group = _select_rows(density, index, rows)
        leaves = {make_column(i): make_column(i + len(result.columns)) for i in range(len(group.columns))}
        leaves |= {make_predictor(i): make_predictor(i + len(result.predictors)) for i in range(len(group.predictors))}
        columns, term = result.columns + group.columns, substitute_expressions(group.log_density, leaves)
        if group.weights is not None:
            columns, term = (*columns, group.weights), make_column(len(columns)) * term
        result = result._replace(
            predictors=result.predictors + group.predictors, columns=columns, format_row=group.format_row
        )
        total += term
    selectors = [make_parameter(name) for index, _ in members for name in density.selectors[index]]
    terms: list[Expression] = [
        substitute_expressions(total, dict.fromkeys(selectors, make_constant(value)))
        for value in density.get_state_values(np.array(latent), np.arange(density.cardinalities[latent]))
    ]
    return result._replace(log_density=reduce(partial(apply_operator, "logaddexp"), terms))
