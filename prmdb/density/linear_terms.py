"""Rewrites of a log density that move its linear parts from the expression into the sparse predictors."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import FloatArray, IntArray
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import (
    ONE,
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    make_column,
    make_parameter,
    make_predictor,
    sort_subexpressions,
    substitute_expressions,
)
from prmdb.density.model import FactorGroup, LogDensity


class _LinearForm(NamedTuple):
    """`remainder` plus the sum of each predictor leaf in `terms` times its coefficient, which reads only columns."""

    terms: dict[Expression, Expression]
    remainder: Expression

    def to_expression(self) -> Expression:
        return sum((coefficient * leaf for leaf, coefficient in self.terms.items()), self.remainder)


def merge_linear_terms(group: FactorGroup) -> FactorGroup:
    """Return an equal group in which each sum of predictors with known coefficients is one predictor.

    Parameters stay symbolic, so the result holds for all their values. Unused predictors are dropped.
    """
    predictors, columns = list(group.predictors), list(group.columns)
    merged_forms: dict[frozenset[tuple[Expression, Expression]], _LinearForm] = {}

    def merge_terms(form: _LinearForm) -> _LinearForm:
        if len(form.terms) < 2:
            return form
        if (key := frozenset(form.terms.items())) not in merged_forms:
            coefficients = Evaluator(list(form.terms.values()))(lambda leaf: columns[leaf.value])
            matrix, offsets = _sum_scaled_rows([predictors[leaf.value] for leaf in form.terms], coefficients)
            merged_forms[key] = _LinearForm(
                {make_predictor(len(predictors)): ONE}, make_column(len(columns)) if offsets.any() else ZERO
            )
            predictors.append(matrix)
            columns.extend([offsets] if offsets.any() else [])
        return _LinearForm(merged_forms[key].terms, merged_forms[key].remainder + form.remainder)

    nodes = sort_subexpressions([group.log_density])
    reader_counts = Counter(operand for node in nodes for operand in node.operands)
    known: set[Expression] = set()
    forms: dict[Expression, _LinearForm] = {}
    for node in nodes:
        if node.operator not in ("predictor", "parameter") and known.issuperset(node.operands):
            known.add(node)
        if node.operator == "predictor":
            form = _LinearForm({node: ONE}, ZERO)
        elif node in known or not node.operands:
            form = _LinearForm({}, node)
        elif linear_indices := find_linear_operands(node, known):
            form = _apply_linear_operator(node, {index: forms[node.operands[index]] for index in linear_indices})
        else:
            operands = [merge_terms(forms[operand]).to_expression() for operand in node.operands]
            form = _LinearForm({}, apply_operator(node.operator, *operands))
        # A shared sum is merged once, and not again with the coefficients of each reader.
        forms[node] = merge_terms(form) if reader_counts[node] > 1 else form
    root = forms[group.log_density].to_expression()
    leaves = find_leaves([root], "predictor")
    return group._replace(
        log_density=substitute_expressions(root, {leaf: make_predictor(index) for index, leaf in enumerate(leaves)}),
        predictors=tuple(predictors[leaf.value] for leaf in leaves),
        columns=tuple(columns),
    )


def find_linear_operands(node: Expression, known: set[Expression]) -> tuple[int, ...]:
    """Return the indices of the operands in which `node` is jointly linear, if the others are in `known`."""
    match node.operator:
        case "add" | "subtract" | "negate":
            return tuple(range(len(node.operands)))
        case "multiply" | "divide" if node.operands[1] in known:
            return (0,)
        case "multiply" if node.operands[0] in known:
            return (1,)
        case "where" if node.operands[0] in known:
            return (1, 2)
    return ()


def _apply_linear_operator(node: Expression, forms: dict[int, _LinearForm]) -> _LinearForm:
    def apply_to_parts(parts: dict[int, Expression]) -> Expression:
        return apply_operator(node.operator, *(parts.get(i, operand) for i, operand in enumerate(node.operands)))

    leaves = dict.fromkeys(leaf for form in forms.values() for leaf in form.terms)
    return _LinearForm(
        {leaf: apply_to_parts({i: form.terms.get(leaf, ZERO) for i, form in forms.items()}) for leaf in leaves},
        apply_to_parts({i: form.remainder for i, form in forms.items()}),
    )


def _sum_scaled_rows(matrices: Sequence[csr_array], coefficients: Sequence[FloatArray]) -> tuple[csr_array, FloatArray]:
    """Return the sum of `matrices` with scaled rows, and an offset that is NaN where a coefficient is not finite.

    Such a coefficient must stay out of the matrix, because the row may be in a branch that is not selected.
    """
    offsets = np.zeros(matrices[0].shape[0])
    terms = []
    for matrix, coefficient in zip(matrices, coefficients, strict=True):
        is_finite = np.broadcast_to(np.isfinite(coefficient), offsets.shape)
        offsets[~is_finite] = np.nan
        scales = np.repeat(np.where(is_finite, coefficient, 0), np.diff(matrix.indptr))
        terms.append(csr_array((matrix.data * scales, matrix.indices, matrix.indptr), shape=matrix.shape))
    while len(terms) > 1:
        terms = [*terms[2:], terms[0] + terms[1]]
    return terms[0], offsets


def promote_parameters(density: LogDensity, names: Sequence[str]) -> LogDensity:
    """Return `density` with the parameters `names` as further latents, after the others and with a flat prior."""
    latent_count = density.latent_count + len(names)
    indices = {make_parameter(name): density.latent_count + index for index, name in enumerate(names)}
    groups = []
    for group in density.groups:
        shape = group.row_count, latent_count
        predictors = [csr_array((matrix.data, matrix.indices, matrix.indptr), shape) for matrix in group.predictors]
        replacements = {}
        for leaf in find_leaves([group.log_density], "parameter"):
            if leaf in indices:
                replacements[leaf] = make_predictor(len(predictors))
                entries = np.ones(group.row_count), np.full(group.row_count, indices[leaf])
                predictors.append(csr_array((*entries, np.arange(group.row_count + 1)), shape))
        log_density = substitute_expressions(group.log_density, replacements)
        groups.append(group._replace(log_density=log_density, predictors=tuple(predictors)))

    def format_latent(index: int) -> str:
        return density.format_latent(index) if index < density.latent_count else names[index - density.latent_count]

    return density._replace(latent_count=latent_count, groups=tuple(groups), format_latent=format_latent)


def restrict_latents(density: LogDensity, latents: IntArray, point: FloatArray) -> LogDensity:
    """Return `density`, up to a constant, as a function of `latents` alone. The others have their values in `point`."""
    fixed_point, groups = point.copy(), []
    fixed_point[latents] = 0
    for group in density.groups:
        predictors = tuple(matrix[:, latents] for matrix in group.predictors)
        replacements = {
            make_predictor(index): make_column(len(group.columns) + index)
            + (make_predictor(index) if matrix.nnz else 0)
            for index, matrix in enumerate(predictors)
        }
        if any(matrix.nnz for matrix in predictors):
            columns = (*group.columns, *(matrix @ fixed_point for matrix in group.predictors))
            log_density = substitute_expressions(group.log_density, replacements)
            groups.append(group._replace(log_density=log_density, predictors=predictors, columns=columns))
    return LogDensity(
        len(latents), tuple(groups), density.parameters, lambda index: density.format_latent(int(latents[index]))
    )
