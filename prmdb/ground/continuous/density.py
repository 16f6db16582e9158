"""The log density of the latents and the likelihoods of a relevant network."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import diags_array

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, iter_group_indices
from prmdb.density.expressions import (
    NULL,
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    make_column,
    make_constant,
    make_predictor,
    substitute_expressions,
)
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.density.finite_families import FINITE_FAMILIES
from prmdb.density.folding import expand_null_tests, fold_known_values, renumber_leaves
from prmdb.density.logarithms import build_log
from prmdb.density.model import FactorGroup, LogDensity
from prmdb.ground.continuous.conditionals import Aggregation, Conditional, Rule
from prmdb.ground.continuous.coordinates import Coordinates
from prmdb.ground.continuous.network import CONSTANT, UnsupportedModelError
from prmdb.ground.continuous.relevance import RelevantNetwork
from prmdb.ground.continuous.sql_functions import build_coalesce, build_greatest, build_least
from prmdb.ground.continuous.validation import build_impossible_evidence_error

# A nonlinear computed variable is inlined in each factor that reads it, up to these sizes of the factor's formula.
_MAX_INLINED_LEAVES, _MAX_INLINED_DEPTH = 256, 40
_IMPOSSIBLE = make_constant(-np.inf)


class NetworkDensity(NamedTuple):
    """A log density, with the variable whose factor each row of each of its groups is."""

    density: LogDensity
    group_variables: tuple[IntArray, ...]


def build_density(relevant: RelevantNetwork, coordinates: Coordinates) -> NetworkDensity:
    """Return the normalized joint log density of the coordinates and the likelihoods, less `log_jacobian`."""
    network, inliner = relevant.conditioned.network, _RuleIndex(relevant, coordinates)
    rules = [
        part
        for is_selected in (relevant.is_latent, relevant.is_likelihood)
        for rule in relevant.get_rules(is_selected)
        if isinstance(rule, Conditional)
        for part in _split_by_state(rule, network.observed)
    ]
    density = LogDensity(
        len(coordinates.latents),
        tuple(_GroupBuilder(inliner, rule).build_group() for rule in rules),
        network.parameters,
        lambda index: network.format_variable_name(coordinates.latents[index]),
    )
    return NetworkDensity(density, tuple(rule.variables for rule in rules))


def _split_by_state(rule: Conditional, observed: FloatArray) -> Iterator[Conditional]:
    """Yield the rows of `rule` with a frequency above 0, in a group for each observed state if it has states."""
    block = rule.block
    if block.weights is not None and not np.isnan(observed[rule.variables[0]]):
        rule = rule.select_rows(np.flatnonzero(block.weights[rule.variables - block.offset] > 0))
    if block.states:
        codes = block.find_state_indices(observed[rule.variables])
        if rule.family == "censored_poisson":
            # The counts below the top state share one formula.
            codes = np.where(codes == len(block.state_values) - 1, codes, np.minimum(codes, 0))
        yield from map(rule.select_rows, iter_group_indices(codes))
    elif len(rule.variables):
        yield rule


class _RuleIndex:
    """The rule, and the row in it, of each computed variable that is not affine."""

    def __init__(self, relevant: RelevantNetwork, coordinates: Coordinates) -> None:
        self.relevant, self.coordinates = relevant, coordinates
        self.rules = relevant.get_rules(relevant.conditioned.is_unknown & ~relevant.is_latent & ~relevant.is_affine)
        # -1 for a known or affine variable, and -2 for a positive latent.
        self.rule_indices, self.row_indices = -1 - relevant.is_log_scaled, np.zeros(len(relevant.is_latent), np.int64)
        for index, rule in enumerate(self.rules):
            self.rule_indices[rule.variables], self.row_indices[rule.variables] = index, np.arange(len(rule.variables))


class _GroupBuilder:
    """Builds the factor group of the variables of `rule`, and collects the predictors and columns that it reads."""

    def __init__(self, index: _RuleIndex, rule: Conditional) -> None:
        self.index, self.rule, self.network = index, rule, index.relevant.conditioned.network
        self.predictors: list[Any] = []
        self.columns: list[FloatArray] = []
        # The rows on which the variables that are being resolved are read, and are no placeholders.
        self._is_read = np.ones(len(rule.variables), bool)

    def build_group(self) -> FactorGroup:
        rule, block = self.rule, self.rule.block
        is_latent = self.index.relevant.is_latent[rule.variables[0]]
        value, log_density = self._resolve_variables(rule.variables, 0), _IMPOSSIBLE
        for condition, family, arguments in reversed(self._inline_parents(rule, 0).cases):
            case_density = self._build_case_density(family, value, arguments)
            log_density = apply_operator("where", condition, case_density, log_density)
        if is_latent and value.operator == "exp":
            log_density += build_log(value)
        log_density = expand_null_tests(log_density, set(find_leaves([log_density], "predictor")))
        column_values = {make_column(index): column for index, column in enumerate(self.columns)}
        roots, columns = fold_known_values([log_density], column_values)
        (log_density,), predictors = renumber_leaves(roots, "predictor", self.predictors)
        if log_density.operator in ("constant", "column"):
            is_possible = np.isfinite(columns[0] if columns else np.array([log_density.value]))
            if not is_possible.all():
                raise build_impossible_evidence_error(self.network, rule.variables[is_possible.argmin()])
        return FactorGroup(
            len(rule.variables),
            log_density,
            predictors,
            columns,
            lambda row: self.network.format_variable_name(rule.variables[row]),
            None if block.weights is None or is_latent else block.weights[rule.variables - block.offset],
        )

    def _build_case_density(self, family: str, value: Expression, arguments: tuple[Expression, ...]) -> Expression:
        block = self.rule.block
        if (
            self.rule.family == "censored_poisson"
            and self.network.observed[self.rule.variables[0]] < block.state_values[-1]
        ):
            return NUMERIC_FAMILIES["poisson"].build_log_density(value, *arguments)
        if family in FINITE_FAMILIES:
            log_probabilities = FINITE_FAMILIES[family].build_log_probabilities(arguments, block.state_labels)
            if not self.index.relevant.is_discrete[self.rule.variables[0]]:
                return log_probabilities[block.find_state_indices(self.network.observed[self.rule.variables[:1]])[0]]
            result = log_probabilities[-1]
            for state, log_probability in zip(block.state_values, log_probabilities[:-1], strict=False):
                result = apply_operator("where", apply_operator("equal", value, state), log_probability, result)
            return result
        if family == CONSTANT:
            if arguments[0] is NULL:
                return _IMPOSSIBLE
            if self.index.relevant.is_discrete.any() and not (block.template.is_real and self.rule.is_random):
                is_match = apply_operator("less", apply_operator("abs", value - arguments[0]), 1e-9)
                return apply_operator("where", is_match, 0, _IMPOSSIBLE)
            problem = f"an unknown decides whether {block.template} has a distribution or a fixed value"
            raise UnsupportedModelError(block.template.location, problem, "give every case a distribution")
        log_density = NUMERIC_FAMILIES[family].build_log_density(value, *arguments)
        if NUMERIC_FAMILIES[family].support == "positive" and value.operator != "exp":
            return apply_operator("where", apply_operator("less", 0, value), log_density, _IMPOSSIBLE)
        return log_density

    def _add_column(self, values: FloatArray | BoolArray) -> Expression:
        self.columns.append(np.asarray(values, float))
        return make_column(len(self.columns) - 1)

    def _inline_parents(self, rule: Conditional, depth: int) -> Conditional:
        """Return `rule` with its expressions over the leaves of this group."""
        leaves = {make_column(index): self._add_column(column) for index, column in enumerate(rule.columns)}
        for index, parents in enumerate(rule.parents):
            leaves[make_predictor(index)] = self._resolve_variables(parents, depth + 1)
        return rule.replace_expressions([substitute_expressions(root, leaves) for root in rule.get_expressions()])

    def _resolve_variables(self, variables: IntArray, depth: int) -> Expression:
        """Return the expression whose value on each row of the group is that of the row's element of `variables`."""
        if depth > _MAX_INLINED_DEPTH or len(self.predictors) > _MAX_INLINED_LEAVES:
            raise self._build_size_error(self.network.get_block(variables[0]).template)
        kinds, result, is_read = self.index.rule_indices[variables], None, self._is_read
        for kind in np.flatnonzero(np.bincount(kinds + 2)) - 2:
            is_kind = kinds == kind
            self._is_read = is_read & is_kind
            # The other rows repeat a variable of this kind, so that the formula is valid on every row.
            members = np.where(is_kind, variables, variables[is_kind.argmax()])
            if kind < 0:
                value = self._resolve_affine(members)
                value = apply_operator("exp", value) if kind == -2 else value
            else:
                value = self._resolve_rule(self.index.rules[kind].select_rows(self.index.row_indices[members]), depth)
            result = value if result is None else apply_operator("where", self._add_column(is_kind), value, result)
        self._is_read = is_read
        assert result
        return result

    def _resolve_affine(self, variables: IntArray) -> Expression:
        if not self.index.relevant.conditioned.is_unknown[variables].any():
            return self._add_column(self.index.coordinates.offsets[variables])
        matrix, offsets = self.index.coordinates.select_forms(variables)
        if self.index.relevant.is_discrete.any() and not self._is_read.all():
            # A placeholder would connect independent components, and widen the discrete factors.
            matrix = diags_array(self._is_read * 1.0, format="csr") @ matrix
        self.predictors += [matrix] * bool(matrix.nnz)
        linear_part = make_predictor(len(self.predictors) - 1) if matrix.nnz else ZERO
        return linear_part + self._add_column(offsets) if offsets.any() else linear_part

    def _resolve_rule(self, rule: Rule, depth: int) -> Expression:
        if isinstance(rule, Conditional):
            return self._inline_parents(rule, depth).cases[0].arguments[0]
        if rule.cpd.function in ("median", "mode") or rule.term_counts.max() > _MAX_INLINED_LEAVES:
            raise self._build_size_error(rule.block.template)
        starts, terms = compute_offsets(rule.term_counts)[:-1], []
        for position in range(rule.term_counts.max()):
            has_term = position < rule.term_counts
            term = self._resolve_variables(rule.terms[starts + position * has_term], depth + 1)
            terms.append(apply_operator("where", self._add_column(has_term), term, NULL))
        return _build_aggregate(rule, terms)

    def _build_size_error(self, template: object) -> UnsupportedModelError:
        problem = (
            f"{self.rule.block.template} has evidence and reads {template}, which is a median, a mode, or a nonlinear "
            f"function of over {_MAX_INLINED_LEAVES} unknown reals or {_MAX_INLINED_DEPTH} steps"
        )
        fix = "use a sum or an average that is linear in the reals, or give each step a distribution"
        return UnsupportedModelError(self.rule.block.template.location, problem, fix)


def _build_aggregate(rule: Aggregation, terms: list[Expression]) -> Expression:
    """Return the sum, average, minimum or maximum of `terms`, whose NULLs it ignores."""
    function, empty_value = rule.cpd.function, rule.cpd.empty_value
    if function in ("min", "max"):
        result = (build_least if function == "min" else build_greatest)(*terms)
    else:
        add = partial(apply_operator, "add")
        total = reduce(add, (build_coalesce(term, ZERO) for term in terms))
        count = reduce(add, (1 - apply_operator("is_null", term) for term in terms))
        result = apply_operator(
            "where", apply_operator("less", 0, count), total / count if function == "avg" else total, NULL
        )
    return result if empty_value is None else build_coalesce(result, make_constant(float(empty_value)))
