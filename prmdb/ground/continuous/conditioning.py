"""Conditioning of a network on its observations: which variables are known, and the CPDs of the others given those."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    concat_ints,
    factorize_rows,
    find_reachable,
    iter_group_indices,
)
from prmdb.budget import check_deadline
from prmdb.density.expressions import (
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    make_column,
    make_parameter,
    make_predictor,
)
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.density.folding import expand_null_tests, guard_absorbed_operands
from prmdb.ground.continuous.aggregation import reduce_terms
from prmdb.ground.continuous.conditionals import (
    Aggregation,
    Conditional,
    Rule,
    collect_edges,
    fold_conditional,
    select_rules,
)
from prmdb.ground.continuous.forward import ForwardProgram
from prmdb.ground.continuous.network import CONSTANT, Block, ContinuousNetwork
from prmdb.ground.continuous.thresholds import reverse_thresholds
from prmdb.ground.continuous.validation import build_impossible_evidence_error
from prmdb.ir.templates import AggregateCpd, sort_topologically

# The family of an input, which is observed and has no factor.
_FLAT = "flat"


class ConditionedNetwork(NamedTuple):
    """A network whose known values have been propagated.

    Attributes:
        values: The value of each variable that is observed, or computed from such variables alone. Otherwise NaN.
        is_unknown: Whether each variable is random, or depends on one that is or on a free parameter.
        may_be_null: Whether each unknown variable can be NULL.
        components: The rules of the unknown and the observed variables, by strongly connected component of their
            templates, parents first.
    """

    network: ContinuousNetwork
    values: FloatArray
    is_unknown: BoolArray
    may_be_null: BoolArray
    components: tuple[Sequence[Rule], ...]

    def get_rules(self) -> list[Rule]:
        return [rule for component in self.components for rule in component]


def condition_network(network: ContinuousNetwork, free_parameters: Collection[str] = ()) -> ConditionedNetwork:
    """Propagate the observations of `network`. Every parameter but `free_parameters` is replaced by its value.

    Evidence that determines a parent, such as the condition `X = 'a'`, becomes an observation of that parent.
    """
    while True:
        conditioned = _Conditioner(network, free_parameters).run()
        implied = [
            observations
            for rule in select_rules(conditioned.get_rules(), ~np.isnan(network.observed))
            if isinstance(rule, Conditional) and (observations := _find_implied_observations(conditioned, rule))
        ]
        variables = concat_ints(*(variables for variables, _ in implied))
        if not conditioned.is_unknown[variables].any():
            components = reverse_thresholds(network, conditioned.components, conditioned.may_be_null)
            return conditioned._replace(components=components)
        values, is_new = np.concatenate([values for _, values in implied]), conditioned.is_unknown[variables]
        network = network.replace_observations(variables[is_new], values[is_new])


def _find_implied_observations(
    conditioned: ConditionedNetwork, rule: Conditional
) -> tuple[IntArray, FloatArray] | None:
    """Return the parents whose value follows from the observed variables of `rule`, and those values."""
    if rule.is_random or len(rule.parents) != 1 or find_leaves(rule.get_expressions(), "parameter"):
        return None
    (parents,), (value,), leaf = rule.parents, rule.cases[0].arguments, make_predictor(0)
    network, observed = conditioned.network, conditioned.values[rule.variables]
    parent_block = network.get_block(parents[0])
    # An observed aggregate has no rule, so the evidence has to stay on the variable that reads it.
    if isinstance(parent_block.template.cpd, AggregateCpd):
        return None
    if len(states := parent_block.state_values):
        candidates = np.append(states, np.nan) if conditioned.may_be_null[parents].any() else states
        (results,) = rule.evaluate_expressions([value], network.parameters, lambda _: candidates[None, :])
        is_match = results == observed[:, None]
        values = candidates[is_match.argmax(axis=1)]
        is_implied = (is_match.sum(axis=1) == 1) & ~np.isnan(values)
        return parents[is_implied], values[is_implied]
    if value is leaf:
        _check_support(network, parent_block, rule.variables, observed)
        return parents, observed
    if value.operator == "equal" and leaf in value.operands:
        other = value.operands[value.operands[0] is leaf]
        if not find_leaves([other], "predictor"):
            (values,) = rule.evaluate_row_values([other], network.parameters)
            is_implied = (observed == 1) & ~np.isnan(values)
            _check_support(network, parent_block, rule.variables[is_implied], values[is_implied])
            return parents[is_implied], values[is_implied]
    return None


def _check_support(network: ContinuousNetwork, block: Block, evidence: IntArray, values: FloatArray) -> None:
    """Raise if no case of `block` can give one of `values`, each of which a variable of `evidence` implies."""
    is_in_support = {"positive": values > 0, "count": (values >= 0) & (values == np.floor(values))}
    is_possible = np.full(len(values), block.is_input)
    for case in block.cases:
        family = NUMERIC_FAMILIES.get(case.family)
        is_possible |= is_in_support.get(family.support, True) if family else True
    if not is_possible.all():
        raise build_impossible_evidence_error(network, evidence[is_possible.argmin()])


class _Conditioner:
    """Specializes each block to the values that are known when its turn comes, and records those that follow."""

    def __init__(self, network: ContinuousNetwork, free_parameters: Collection[str]) -> None:
        self.network, self.values = network, network.observed.copy()
        self.is_observed = ~np.isnan(network.observed)
        self.is_unknown, self.may_be_null = network.is_present & ~self.is_observed, np.zeros_like(self.is_observed)
        self.free_leaves = set(map(make_parameter, free_parameters))
        self.parameter_values = {
            make_parameter(name): np.float64(value)
            for name, value in network.parameters.items()
            if name not in free_parameters
        }

    def run(self) -> ConditionedNetwork:
        blocks, components = self.network.blocks, []
        for templates, is_cycle in sort_topologically(
            [template for template in blocks if not blocks[template].is_input]
        ):
            check_deadline("applying the evidence")
            members = [blocks[template] for template in templates]
            components.append(self._specialize_cycle(members) if is_cycle else self._specialize_blocks(members))
        return ConditionedNetwork(self.network, self.values, self.is_unknown, self.may_be_null, tuple(components))

    def _specialize_cycle(self, blocks: list[Block]) -> list[Rule]:
        """Specialize `blocks` that read each other, so that no order of blocks has every parent first."""
        computed_blocks = [
            block for block in blocks if not block.cases or any(case.family == CONSTANT for case in block.cases)
        ]
        for block in computed_blocks:
            self.may_be_null[block.variable_slice] = True
        rules = self._specialize_blocks(blocks)
        if not computed_blocks:
            return rules
        self._compute_determined_values(rules)
        # `coalesce(previous.total, 0) + x` is linear only if no unknown total is NULL, which holds by induction.
        checkpoint = self.values.copy(), self.is_unknown.copy(), self.may_be_null.copy()
        for block in computed_blocks:
            self.may_be_null[block.variable_slice] = False
        rules = self._specialize_blocks(blocks)
        is_nullable = checkpoint[1] & self._find_nullable(slice(None))
        if any(is_nullable[block.variable_slice].any() for block in blocks):
            self.values, self.is_unknown, self.may_be_null = checkpoint
            rules = self._specialize_blocks(blocks)
        return rules

    def _compute_determined_values(self, rules: list[Rule]) -> None:
        """Evaluate the variables of the cyclic `rules` that have no random ancestor and read no free parameter."""
        rules, is_random = select_rules(rules, self.is_unknown), self.is_unknown.copy()
        for rule in rules:
            reads_parameter = isinstance(rule, Conditional) and find_leaves(rule.get_expressions(), "parameter")
            is_random[rule.variables] = rule.is_random or bool(reads_parameter)
        is_determined = self.is_unknown & ~find_reachable(*collect_edges(rules), is_random)
        if determined_rules := select_rules(rules, is_determined):
            program = ForwardProgram(self.network, self.values, self.may_be_null, [determined_rules])
            draws = program.run(program.allocate_draws(1), np.random.default_rng(0))
            variables = np.flatnonzero(is_determined)
            self._record_values(variables, draws.get_values(variables)[:, 0])

    def _find_nullable(self, variables: IntArray | slice) -> BoolArray:
        """Return whether each of `variables` is NULL or can be."""
        return np.where(self.is_unknown[variables], self.may_be_null[variables], np.isnan(self.values[variables]))

    def _record_values(self, variables: IntArray, values: FloatArray | float) -> None:
        self.values[variables], self.is_unknown[variables], self.may_be_null[variables] = values, False, False

    def _specialize_blocks(self, blocks: list[Block]) -> list[Rule]:
        rules: list[Rule] = []
        for block in blocks:
            rows = np.flatnonzero(self.is_unknown[block.variable_slice] | self.is_observed[block.variable_slice])
            if isinstance(cpd := block.template.cpd, AggregateCpd):
                rules += self._specialize_aggregate(block, self.network.blocks[cpd.term], rows)
            else:
                rules += [rule for part in self._specialize_cases(block, rows) for rule in self._record_rule(part)]
        return rules

    def _specialize_aggregate(self, block: Block, term_block: Block, rows: IntArray) -> list[Rule]:
        assert block.owner_rows is not None
        terms = term_block.offset + np.argsort(block.owner_rows, kind="stable")[(block.owner_rows < 0).sum() :]
        owners, terms = block.owner_rows[terms - term_block.offset], self.network.replace_variables(terms)
        is_counted = self.is_unknown[terms] | ~np.isnan(self.values[terms])
        owners, terms = owners[is_counted], terms[is_counted]
        term_counts, unknown_counts, non_null_counts = (
            np.bincount(owners[mask], minlength=block.row_count)
            for mask in (slice(None), self.is_unknown[terms], ~self.may_be_null[terms])
        )
        rule = Aggregation(block, block.offset + np.arange(block.row_count), term_counts, terms)
        known = rule.select_rows(rows[unknown_counts[rows] == 0])
        self.may_be_null[rule.variables] = (non_null_counts == 0) & (rule.cpd.empty_value is None)
        self._record_values(known.variables, reduce_terms(known, self.values[known.terms, None])[:, 0])
        return select_rules([rule], self.is_unknown)

    def _specialize_cases(self, block: Block, rows: IntArray) -> Iterator[Conditional]:
        """Yield the CPD of `rows`, split by which parents are unknown and by the conditions that are known."""
        whole = Conditional(block, block.offset + np.arange(block.row_count), block.cases, block.parents, block.columns)
        whole = whole if len(rows) == block.row_count else whole.select_rows(rows)
        are_unknown = [self.is_unknown[parents] for parents in whole.parents]
        mixed = [is_unknown.astype(np.int64) for is_unknown in are_unknown if is_unknown.any() and not is_unknown.all()]
        groups = iter_group_indices(factorize_rows(mixed, len(rows))[1]) if mixed else [slice(None)] * bool(len(rows))
        for indices in groups:
            group, non_null_leaves = whole.select_rows(indices), set(self.free_leaves)
            known_values: dict[Expression, FloatArray | np.float64] = {}
            for index, parents in enumerate(group.parents):
                if not self.is_unknown[parents].any():
                    known_values[make_predictor(index)] = self.values[parents]
                elif not self._find_nullable(parents).any():
                    non_null_leaves.add(make_predictor(index))
            known_values |= self.parameter_values
            leaf_values = known_values | {make_column(index): column for index, column in enumerate(group.columns)}
            expressions = [
                expand_null_tests(guard_absorbed_operands(expression, leaf_values), non_null_leaves)
                for expression in group.get_expressions()
            ]
            yield from fold_conditional(group.replace_expressions(expressions), known_values)

    def _record_rule(self, rule: Conditional) -> list[Rule]:
        """Record the values that `rule` determines, and return its other rows, and those that are observed."""
        if rule.family == _FLAT:
            return []
        is_unobserved, parameters = ~self.is_observed[rule.variables], self.network.parameters
        if rule.is_random:
            self.may_be_null[rule.variables[is_unobserved]] = any(case.family == CONSTANT for case in rule.cases)
            return [rule]
        (value,) = rule.cases[0].arguments
        if value.operator in ("constant", "column"):
            self._record_values(
                rule.variables[is_unobserved], rule.evaluate_row_values([value], parameters)[0][is_unobserved]
            )
        else:
            non_null_leaves = {
                make_predictor(index)
                for index, parents in enumerate(rule.parents)
                if not self._find_nullable(parents).any()
            }
            is_null = expand_null_tests(apply_operator("is_null", value), non_null_leaves | self.free_leaves)
            self._record_null_values(rule.select_rows(np.flatnonzero(is_unobserved)), is_null)
        return select_rules([rule], self.is_unknown | self.is_observed)

    def _record_null_values(self, rule: Conditional, is_null: Expression) -> None:
        """Record which variables of `rule` are NULL, or else may be, according to the test `is_null`."""
        case = rule.cases[0]._replace(arguments=(is_null,))
        for part in fold_conditional(rule._replace(cases=(case,)), {}) if len(rule.variables) else ():
            (test,) = part.cases[0].arguments
            self.may_be_null[part.variables] = is_uncertain = test.operator not in ("constant", "column")
            if not is_uncertain and test is not ZERO:
                self._record_values(part.variables[part.evaluate_row_values([test], {})[0] == 1], np.nan)
