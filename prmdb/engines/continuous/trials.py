"""The terms of aggregates that are independent Bernoulli trials given a draw of the other variables.

Such a term compares a real with thresholds. If that real is barren and the term's own, it is the *source*: it is
integrated out, and its CDF gives the term's probability.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, find_reachable, iter_group_indices
from prmdb.density.derivatives import differentiate_expression
from prmdb.density.expressions import (
    ZERO,
    Expression,
    apply_operator,
    make_column,
    make_predictor,
    substitute_expressions,
)
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.density.folding import is_affine
from prmdb.engines.continuous.closed_forms import isolate_comparisons
from prmdb.ground.continuous.case_sampling import CaseSampler, GetValues
from prmdb.ground.continuous.conditionals import Conditional, collect_edges, fold_conditional
from prmdb.ground.continuous.relevance import RelevantNetwork
from prmdb.ground.continuous.thresholds import ValueInliner, index_rules

_CONTINUOUS_FAMILIES = ("normal", "lognormal", "gamma", "student_t")


class Trials(NamedTuple):
    """Terms that are step functions of a parent. The `variables` of `rule` are indices into a list of terms.

    Attributes:
        sources: The distributions of that parent, or None if it is drawn.
        thresholds: The formulas of the steps over the leaves of `rule`. Only a single one may read other parents.
        steps: For each threshold (first axis) and term, the value below the threshold less the value above it.
        last_values: The value of each term above all its thresholds.
    """

    rule: Conditional
    parent_index: int
    sources: Conditional | None
    sampler: CaseSampler
    thresholds: list[Expression]
    steps: FloatArray
    last_values: FloatArray

    def select_rows(self, is_selected: BoolArray) -> Trials:
        rows = np.flatnonzero(is_selected)
        return self._replace(
            rule=self.rule.select_rows(rows),
            sources=self.sources and self.sources.select_rows(rows),
            steps=self.steps[:, rows],
            last_values=self.last_values[rows],
        )

    def negate_outcomes(self) -> Trials:
        return self._replace(steps=-self.steps, last_values=1 - self.last_values)

    def get_read_parents(self) -> list[IntArray]:
        parents = list(self.rule.parents)
        if self.sources:
            parents[self.parent_index : self.parent_index + 1] = self.sources.parents
        return parents

    def compute_probabilities(self, get_values: GetValues) -> FloatArray:
        """Return the probability that each term is 1, for each draw."""
        compute_cdfs, result = self._build_cdf(get_values), self.last_values[:, None]
        for step, threshold in zip(
            self.steps, self.rule.evaluate_expressions(self.thresholds, {}, get_values), strict=True
        ):
            result = result + step[:, None] * compute_cdfs(threshold)
        return result

    def _build_cdf(self, get_values: GetValues) -> Callable[[FloatArray], FloatArray]:
        if not self.sources:
            values = get_values(self.rule.parents[self.parent_index])
            return lambda thresholds: np.heaviside(thresholds - values, 1)
        ((family, _, arguments),) = self.sampler.iter_cases(self.sources, get_values)
        if family == "normal":
            return lambda thresholds: special.ndtr((thresholds - arguments[0]) / arguments[1])
        return NUMERIC_FAMILIES[family].make_distribution(*arguments).cdf


def find_thresholds(rule: Conditional, parent_index: int) -> tuple[list[Expression], FloatArray] | None:
    """Return the values of a parent at which `rule` changes, or None unless it has only linear comparisons.

    Returns:
        Their formulas; and a matrix of their values on each row if the other parents are 0, which may not be finite.
    """
    if not (isolated := isolate_comparisons(rule)):
        return None
    leaf, differences = make_predictor(parent_index), (node.operands[1] - node.operands[0] for node in isolated[0])
    thresholds = [
        -substitute_expressions(difference, {leaf: ZERO}) / differentiate_expression(difference, leaf)
        for difference in differences
    ]
    return thresholds, np.array(rule.evaluate_row_values(thresholds, {}))


def choose_interval_points(thresholds: FloatArray) -> FloatArray:
    """Return a point below, between each two, and above the sorted `thresholds`, along the first axis."""
    margins = 1 + abs(thresholds).max(axis=0)
    return np.vstack([thresholds[0] - margins, (thresholds[:-1] + thresholds[1:]) / 2, thresholds[-1] + margins])


class TrialPlanner:
    """Finds the trials among the terms of the aggregates of `relevant`."""

    def __init__(self, relevant: RelevantNetwork) -> None:
        self.relevant, variable_count = relevant, len(relevant.is_latent)
        rules = relevant.get_rules(relevant.conditioned.is_unknown)
        self._edges, self._rules = collect_edges(rules), [rule for rule in rules if isinstance(rule, Conditional)]
        self._rule_indices, self._row_indices = index_rules(self._rules, variable_count)
        self._inliner = ValueInliner([rule for rule in self._rules if not rule.is_random], variable_count)
        self._is_continuous = np.zeros(variable_count, bool)
        for rule in self._rules:
            self._is_continuous[rule.variables] = rule.family in _CONTINUOUS_FAMILIES

    def inline_values(self, rule: Conditional) -> Iterator[Conditional]:
        """Yield `rule` in groups of rows, whose parents are random variables and aggregates."""
        for group in self._inliner.inline_parents(rule):
            yield from fold_conditional(group, {})

    def plan_trials(
        self, terms: IntArray, owners: IntArray, limits: FloatArray | None
    ) -> tuple[list[Trials], BoolArray]:
        """Return trials for the unknown `terms`, and whether each term has one that is independent of the others'.

        Args:
            owners: The aggregate of each term. Terms of different aggregates may share a source.
            limits: If the terms are reals, the trial of each is whether it exceeds its limit. That omits a tie, so a
                term has one only if it is linear in a continuous parent, with a slope other than 0.
        """
        candidates = [item for rule in self._iter_term_rules(terms, limits) for item in self._find_steps(rule)]
        if limits is not None:
            candidates = [item.select_rows(item.steps.any(axis=0)) for item in candidates]
        indices = concat_ints(*(item.rule.variables for item in candidates))
        parents = concat_ints(*(item.rule.parents[item.parent_index] for item in candidates))
        is_source, (is_trial, has_source) = np.zeros_like(self._is_continuous), np.zeros((2, len(terms)), bool)
        keys = owners[indices] * len(is_source) + parents
        _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        has_source[indices] = (counts[codes] == 1) & ~self.relevant.has_evidence_below[parents]
        is_source[parents[has_source[indices]]] = True
        is_excluded = find_reachable(*self._edges, is_source) | self.relevant.conditioned.may_be_null
        trials = [item.select_rows(has_source[item.rule.variables]) for item in candidates]
        trials += [item.select_rows(~has_source[item.rule.variables])._replace(sources=None) for item in candidates]
        for item in trials:
            is_trial[item.rule.variables] = ~np.any([is_excluded[ids] for ids in item.get_read_parents()], axis=0)
        return trials, is_trial

    def _iter_term_rules(self, terms: IntArray, limits: FloatArray | None) -> Iterator[Conditional]:
        for indices, rule in self._iter_rules(terms):
            if rule.is_random:
                continue
            for part in self.inline_values(rule._replace(variables=indices)):
                if limits is None:
                    yield part
                elif is_affine(value := part.cases[0].arguments[0]):
                    comparison = apply_operator("less", make_column(len(part.columns)), value)
                    cases = (part.cases[0]._replace(arguments=(comparison,)),)
                    yield part._replace(cases=cases, columns=(*part.columns, limits[part.variables]))

    def _iter_rules(self, variables: IntArray) -> Iterator[tuple[IntArray, Conditional]]:
        """Yield the indices of the `variables` that share a conditional, and its rows for them."""
        for indices in iter_group_indices(self._rule_indices[variables] + 1):
            if (rule_index := self._rule_indices[variables[indices[0]]]) >= 0:
                yield indices, self._rules[rule_index].select_rows(self._row_indices[variables[indices]])

    def _find_steps(self, rule: Conditional) -> Iterator[Trials]:
        """Yield the rows of `rule` that are 0 or 1 on each interval of a continuous parent."""
        # The parent with the most distinct variables is the likeliest to be the term's own.
        counts = [len(np.unique(parents[self._is_continuous[parents]])) for parents in rule.parents]
        if not any(counts):
            return
        parent_index = max(range(len(counts)), key=lambda index: (counts[index], rule.parents[index][0]))
        sources, found = rule.parents[parent_index], find_thresholds(rule, parent_index)
        if not found or (len(found[0]) > 1 and len(rule.parents) > 1):
            return
        formulas, thresholds = found
        is_valid = np.isfinite(thresholds).all(axis=0) & self._is_continuous[sources]
        is_valid &= sum(parents == sources for parents in rule.parents) == 1
        rule, thresholds = rule.select_rows(rows := np.flatnonzero(is_valid)), thresholds[:, rows]
        points, sources = choose_interval_points(np.sort(thresholds, axis=0)), rule.parents[parent_index]
        (values,) = rule.evaluate_expressions(
            rule.cases[0].arguments, {}, lambda parents: points.T if parents is sources else np.float64(0)
        )
        values = np.broadcast_to(values, points.T.shape).T
        steps = np.take_along_axis(-np.diff(values, axis=0), thresholds.argsort(axis=0).argsort(axis=0), axis=0)
        rows = np.flatnonzero(np.isin(values, (0, 1)).all(axis=0))
        for indices, source_rule in self._iter_rules(sources[rows]):
            sampler, selected = CaseSampler(self.relevant.conditioned.network, source_rule), rows[indices]
            part = rule.select_rows(selected)
            yield Trials(part, parent_index, source_rule, sampler, formulas, steps[:, selected], values[-1, selected])
