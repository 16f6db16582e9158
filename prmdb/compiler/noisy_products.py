"""Decomposes a noisy-OR, or any other long product in a probability, into a chain of random booleans.

The product of n factors can have 2^n values, so no deterministic variable can hold it. If each factor is between 0 and
1, it is the probability that n independent events all occur. The probability of the child is affine in the product, so
the indicator of that conjunction can replace the product without changing the joint distribution of the attributes.

The probabilities of named states may share products. Those of a noisy-MAX are differences of products, so its
indicators are nested: each implies the next.

This runs for each query, since a product over observed attributes needs no hidden variable.
"""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.decomposition import list_case_conditions, split_into_steps
from prmdb.compiler.distributions import build_bernoulli_cpd
from prmdb.compiler.open_world.weight_analysis import has_parameters
from prmdb.errors import translate_sql_errors
from prmdb.ir.cpd_builders import cast_to_double
from prmdb.ir.cpd_evaluation import SUM_TOLERANCE, substitute_symbols
from prmdb.ir.domain_types import infer_state_type
from prmdb.ir.domains import build_state_literal
from prmdb.ir.reals import is_real_expression
from prmdb.ir.templates import (
    CHILD_STATE,
    MUST_SUM_TO_ONE,
    NORMALIZE,
    ChildState,
    DeterministicCpd,
    FactorTemplate,
    GetRevision,
    ParentRef,
    StochasticCpd,
)
from prmdb.model.operator_chains import flatten_chain
from prmdb.model.spec import State
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.rows import find_symbols, get_structural_key, get_symbol, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import is_numeric

# A product with more parents that are not fully observed is decomposed.
_MAX_UNKNOWN_PARENTS = 12
# A factor with more combinations of its parents' states is validated only when its table is computed.
_MAX_CHECKED_CONFIGURATIONS = 256
# A clamp or a total of weights is checked for all values of its products, if it has at most this many.
_MAX_CHECKED_PRODUCTS = 4
# A product whose parents have at most this many configurations can be tabulated instead. Its factors
# are then also tested at `_PROBE_VALUES` of each number whose states are not known before grounding.
_MAX_TABULATED_CONFIGURATIONS = 2**18
_PROBE_VALUES = (0, 1, 2)
_IS_OTHER_TOTAL = "NOT coalesce($scale > 0 AND abs($total - $scale) <= 1e-14 * $scale, false)"
_OUT_OF_RANGE = "abs($x - 5e-1) > 5.00000000001e-1"
# Equal factors give exactly 1, also if both are 0.
_RATIO = "CASE WHEN abs($a - $b) <= 1e-15 * $b THEN 1 ELSE $a / $b END"
# The third state of a link stands for a NULL product.
_NULLABLE_STATES: tuple[State, ...] = (0, 1, 2)
_NULLABLE_WEIGHT = "coalesce(CASE $state WHEN 0 THEN 1 - $p WHEN 1 THEN $p ELSE 0 * $p END, ($state = 2)::DOUBLE)"


class _AuxiliaryTemplates(dict[Hashable, FactorTemplate]):
    """The links of the chains, by child and position, so that all the graphs of a query have the same ones."""


class _Product(NamedTuple):
    """Factors between 0 and 1, which are evaluated under `guards`. With `is_nullable`, their product may be NULL."""

    factors: list[SqlExpr]
    guards: tuple[SqlExpr, ...]
    is_nullable: bool


def decompose_products(
    skeleton: Skeleton,
    templates: Iterable[FactorTemplate],
    get_revision: GetRevision = lambda template: template,
    fully_observed: Container[FactorTemplate] = (),
) -> list[FactorTemplate]:
    """Return a revision of each of `templates` whose probability has a product that can be decomposed."""
    analyzer = _ParentAnalyzer(get_revision, fully_observed)
    candidates = (
        template
        for template in templates
        if isinstance(template.cpd, StochasticCpd) and analyzer.is_wide(template.parent_filters)
    )
    revisions = (_ProductRewriter(skeleton, analyzer, template).rewrite_template() for template in candidates)
    return [revision for revision in revisions if revision]


class _ParentAnalyzer:
    """Sees through the deterministic templates on a row, to the unknown variables from which they are computed."""

    def __init__(self, get_revision: GetRevision, fully_observed: Container[FactorTemplate]) -> None:
        self._get_revision, self._fully_observed = get_revision, fully_observed
        self._unknowns: dict[ParentRef, frozenset[ParentRef]] = {}

    def get_formula(self, parent: ParentRef) -> FactorTemplate | None:
        """Return the template of `parent` if its expression can replace it, and otherwise None."""
        template = self._get_revision(parent.template)
        is_formula = isinstance(template.cpd, DeterministicCpd) and not template.cpd.components[1:]
        return (
            template
            if is_formula and not (parent.chain or template.observed_value or template.declared_states)
            else None
        )

    def is_wide(self, parents: Iterable[ParentRef]) -> bool:
        return self.count_unknowns(parents) > _MAX_UNKNOWN_PARENTS

    def count_unknowns(self, parents: Iterable[ParentRef]) -> int:
        return len(self.collect_unknowns(parents))

    def collect_unknowns(self, parents: Iterable[ParentRef]) -> frozenset[ParentRef]:
        return frozenset().union(*map(self._find_unknowns, parents))

    def _find_unknowns(self, parent: ParentRef) -> frozenset[ParentRef]:
        pending = [parent]
        while pending:
            current = pending[-1]
            formula = self.get_formula(current)
            sources = list(formula.parent_filters) if formula else []
            # The first entry also ends a cycle, which grounding reports.
            self._unknowns.setdefault(
                current, frozenset(() if formula or current.template in self._fully_observed else [current])
            )
            if unvisited := [source for source in sources if source not in self._unknowns]:
                pending.append(unvisited[0])
            else:
                self._unknowns[current] = self._unknowns[current].union(*(self._unknowns[source] for source in sources))
                pending.pop()
        return self._unknowns[parent]


class _ProductRewriter:
    """Replaces the long products in the CPD of one template. A guard is a condition under which a part is evaluated."""

    def __init__(self, skeleton: Skeleton, analyzer: _ParentAnalyzer, template: FactorTemplate) -> None:
        self._skeleton, self._analyzer, self._template = skeleton, analyzer, template
        self._parent_filters = dict(template.parent_filters)
        self._reference_uses = list(template.reference_uses)
        self._inlined: set[ParentRef] = set()
        self._link_count = 0
        self._is_nullable = False
        # The products of the distribution that is being rewritten. A placeholder holds the index of each.
        self._products: list[_Product] = []
        self._multiplies_products = self._allows_named_states = self._has_weights = False

    def rewrite_template(self) -> FactorTemplate | None:
        """Return the revised template, or None if it has no product to decompose."""
        cpd = self._template.cpd
        assert isinstance(cpd, StochasticCpd)
        cpd = _merge_exponents(cpd)
        self._has_weights = _is_constant(cpd.normalization, NORMALIZE)
        is_uniformly_normalized = self._has_weights or _is_constant(cpd.normalization, MUST_SUM_TO_ONE)
        self._allows_named_states = is_uniformly_normalized and _is_constant(cpd.exponent, 0)
        if not (weight := self._rewrite_weight(cpd.weight, ())):
            return None
        # The cases are a second form of the same distribution, and would still hold the product.
        cpd = cpd._replace(weight=weight, cases=())
        return self._template.replace(
            cpd=cpd, parent_filters=self._get_filters(cpd.get_expressions()), reference_uses=self._reference_uses
        )

    @cached_property
    def _can_tabulate(self) -> bool:
        unknowns = self._analyzer.collect_unknowns(self._template.parent_filters)
        return math.prod(len(self._list_states(parent, True)) for parent in unknowns) <= _MAX_TABULATED_CONFIGURATIONS

    def _get_filters(self, expressions: Iterable[SqlExpr]) -> dict[ParentRef, SqlExpr | None]:
        parents = (parent for expression in expressions for parent in find_symbols(expression, ParentRef))
        return {parent: self._parent_filters.get(parent) for parent in parents}

    def _is_wide(self, *expressions: SqlExpr) -> bool:
        return self._analyzer.is_wide(self._get_filters(expressions))

    def _rewrite_weight(self, weight: SqlExpr, guards: tuple[SqlExpr, ...]) -> SqlExpr | None:
        """Rewrite each distribution among the cases of `weight`. Return None if nothing changes."""
        if not isinstance(weight, exp.Case):
            return None
        self._products, self._multiplies_products = [], False
        if weight.this:
            return self._rewrite_states(weight, guards) if self._allows_named_states and _lists_states(weight) else None
        first_branch = weight.args["ifs"][0]
        if not isinstance(get_symbol(first_branch.this), ChildState):
            return _rewrite_branches(weight, guards, self._rewrite_weight)
        if not (probability := self._rewrite_affine(first_branch.args["true"], guards)):
            return None
        probability = _fill_placeholders(probability, list(map(self._build_chain, self._products)))
        return build_bernoulli_cpd(probability).weight if self._are_probabilities([probability], guards) else None

    def _rewrite_states(self, weight: SqlExpr, guards: tuple[SqlExpr, ...]) -> SqlExpr | None:
        """Rewrite the probabilities of named states. Equal products get one indicator, so the total stays 1."""
        states = self._template.declared_states or ()
        ranks = {get_structural_key(build.literal(state)): rank for rank, state in enumerate(states)}
        branches = sorted(weight.args["ifs"], key=lambda branch: ranks.get(get_structural_key(branch.this), 0))
        values = [self._rewrite_affine(branch.args["true"], guards) or branch.args["true"] for branch in branches]
        # Only a sum of indicators has the same mean however they depend on each other.
        if not self._products or self._multiplies_products:
            return None
        keys = [(get_structural_key([*factors, *conditions]), flag) for factors, conditions, flag in self._products]
        distinct = dict(zip(keys, self._products, strict=True))
        if self._has_weights:
            # Normalization is affine only if the total is constant.
            total = build.fold_balanced(exp.Add, list(map(cast_to_double, values)), 0)
            total = _fill_placeholders(total, [exp.Placeholder(this=list(distinct).index(key)) for key in keys])
            scale = _fill_placeholders(total, [build.literal(1.0)] * len(distinct))
            is_other_total = build.template(_IS_OTHER_TOTAL, total=total, scale=scale)
            if not self._is_never_true(is_other_total, guards, dict(enumerate(distinct.values()))):
                return None
            values = [build.binary(exp.Div, value, scale) for value in values]
        for indicators in self._iter_couplings(list(distinct.values())):
            by_key = dict(zip(distinct, indicators, strict=True))
            probabilities = [_fill_placeholders(value, [by_key[key] for key in keys]) for value in values]
            total = build.fold_balanced(exp.Add, probabilities, 0)
            excess = build.template("abs($total - 1) / $limit", total=total, limit=build.literal(SUM_TOLERANCE))
            if self._are_probabilities([*probabilities, excess], guards):
                labels = (branch.this for branch in branches)
                return build.case(zip(labels, probabilities, strict=True), build.literal(0), CHILD_STATE)
        return None

    def _iter_couplings(self, products: list[_Product]) -> Iterator[list[SqlExpr]]:
        """Yield lists of an indicator for each of `products`: nested ones if they are ordered, and independent ones."""
        for step in (1, -1) if products[1:] else ():
            ordered = products[::step]
            ratios = [_divide_products(smaller, larger) for larger, smaller in pairwise(ordered)]
            if all(ratio and self._are_probabilities(ratio.factors, ratio.guards) for ratio in ratios):
                chains = [self._build_chain(part) for part in filter(None, (ordered[0], *ratios))]
                yield [_multiply(chains[: index + 1]) for index in range(len(chains))][::step]
        yield list(map(self._build_chain, products))

    def _expand(self, node: SqlExpr) -> SqlExpr:
        """Return `node` without parentheses and casts to DOUBLE. A formula over unknowns becomes its expression."""
        while True:
            node = node.unnest()
            if isinstance(node, exp.Cast) and node.to.sql(dialect="duckdb") == "DOUBLE":
                node = node.this
            elif (
                isinstance(parent := get_symbol(node), ParentRef)
                and (formula := self._analyzer.get_formula(parent))
                and self._analyzer.count_unknowns([parent]) > 1
                and parent not in self._inlined
                and self._covers_rows(formula)
            ):
                node = self._inline_formula(parent, formula)
            else:
                return node

    def _covers_rows(self, formula: FactorTemplate) -> bool:
        """Return whether `formula` is known to be defined on every row of the template."""
        return get_structural_key(formula.row_filter) in (None, get_structural_key(self._template.row_filter))

    def _inline_formula(self, parent: ParentRef, formula: FactorTemplate) -> SqlExpr:
        self._inlined.add(parent)
        self._reference_uses += formula.reference_uses
        for source, inner_filter in formula.parent_filters.items():
            filters = list(filter(None, (self._parent_filters.get(parent), inner_filter)))
            row_filter = build.all_of(filters) if filters else None
            previous = self._parent_filters.get(source, row_filter)
            is_same = get_structural_key(previous) == get_structural_key(row_filter)
            self._parent_filters[source] = (
                row_filter if is_same else previous and row_filter and build.any_of([previous, row_filter])
            )
        return formula.get_expressions()[0]

    def _rewrite_affine(self, node: SqlExpr, guards: tuple[SqlExpr, ...]) -> SqlExpr | None:
        """Return an expression whose mean is `node`, or None if `node` has no product to decompose."""
        if not self._is_wide(node):
            return None
        inlined = set(self._inlined)
        try:
            return self._rewrite_expanded(self._expand(node), guards)
        finally:
            self._inlined = inlined

    def _rewrite_expanded(self, node: SqlExpr, guards: tuple[SqlExpr, ...]) -> SqlExpr | None:
        match node:
            case exp.Case():
                return _rewrite_branches(node, guards, self._rewrite_affine)
            case exp.Add() | exp.Sub():
                left, right = (self._rewrite_affine(side, guards) for side in (node.this, node.expression))
                return (left or right) and build.binary(type(node), left or node.this, right or node.expression)
            case exp.Div():
                numerator = self._rewrite_affine(node.this, guards)
                return numerator and build.binary(exp.Div, numerator, node.expression)
            case exp.Anonymous() if node.name in ("coalesce", "ifnull") and len(node.expressions) == 2:
                return self._rewrite_coalesce(node, guards)
            case exp.Anonymous() if node.name in ("least", "greatest") and len(node.expressions) == 2:
                return self._rewrite_clamp(node, guards)
            case exp.Mul() | exp.Anonymous():
                return self._rewrite_product(list(self._iter_factors(node)), guards)
        return None

    def _rewrite_coalesce(self, node: SqlExpr, guards: tuple[SqlExpr, ...]) -> SqlExpr | None:
        """Rewrite `coalesce(value, default)`. A product is NULL if a factor is, so the chain passes NULL on."""
        value, default = node.expressions
        rewritten = self._rewrite_nullable(value, guards)
        return rewritten and build.call("coalesce", rewritten, default)

    def _rewrite_nullable(self, node: SqlExpr, guards: tuple[SqlExpr, ...]) -> SqlExpr | None:
        was_nullable, self._is_nullable = self._is_nullable, True
        rewritten = self._rewrite_affine(node, guards)
        self._is_nullable = was_nullable
        return rewritten

    def _rewrite_clamp(self, node: SqlExpr, guards: tuple[SqlExpr, ...]) -> SqlExpr | None:
        """Rewrite `least` or `greatest` of a value and a bound. It is affine if the value never passes the bound.

        Both functions ignore NULL, so the chain passes NULL on.
        """
        bound, value = sorted(node.expressions, key=self._is_wide)
        first_index = len(self._products)
        if rewritten := self._rewrite_nullable(value, guards):
            is_clamped = build.binary(exp.GT if node.name == "least" else exp.LT, rewritten, bound)
            if self._is_never_true(is_clamped, guards, dict(enumerate(self._products[first_index:], first_index))):
                return build.call(node.name, rewritten, bound)
        del self._products[first_index:]
        return None

    def _is_never_true(self, condition: SqlExpr, guards: tuple[SqlExpr, ...], products: dict[int, _Product]) -> bool:
        """Return whether `condition` is proven never to be true, for any indicators of `products`, by placeholder.

        A guard that reads an attribute is assumed to hold, since its states may not be known before grounding.
        """
        if len(products) > _MAX_CHECKED_PRODUCTS or not _reads_only_products(condition):
            return False
        if plain_guards := list(filter(_reads_only_products, guards)):
            condition = build.case([(build.all_of(plain_guards), condition)])
        extremes = (build.literal(0.0), build.literal(1.0), cast_to_double(exp.Null()))
        return not self._has_violation(
            _fill_placeholders(condition, dict(zip(products, values, strict=True)))
            for values in product(*(extremes[: 2 + part.is_nullable] for part in products.values()))
        )

    def _iter_factors(self, node: SqlExpr) -> Iterator[SqlExpr]:
        """Yield the factors of `node`. Those of `exp(a + b)` are `exp(a)` and `exp(b)`."""
        inner = self._expand(node)
        if isinstance(inner, exp.Mul):
            for link in flatten_chain(inner):
                yield from self._iter_factors(link.operand)
        elif (items := _get_product_items(inner)) and self._is_wide(inner) and any(map(self._is_never_null, items)):
            # The function ignores NULL items, unless all are NULL.
            yield from (build.call("coalesce", cast_to_double(item), build.literal(1.0)) for item in items)
        elif isinstance(inner, exp.Anonymous) and inner.name == "exp" and self._is_wide(inner):
            yield from (build.call("exp", term) for term in self._iter_terms(inner.expressions[0], build.literal(1.0)))
        else:
            yield inner

    def _is_never_null(self, node: SqlExpr) -> bool:
        """Return whether `node` reads only a few random attributes of its own row, and no states make it NULL."""
        states = {parent: self._list_states(parent) for parent in find_symbols(node, ParentRef)}
        return (
            all(not (parent.chain or parent.template.row_filter) for parent in states)
            and all(isinstance(parent.template.cpd, StochasticCpd) for parent in states)
            and math.prod(map(len, states.values())) <= _MAX_CHECKED_CONFIGURATIONS
            and not self._has_violation(
                build.is_null(substitute_symbols(build.parenthesize(node), dict(zip(states, values, strict=True))))
                for values in product(*states.values())
            )
        )

    def _iter_terms(self, node: SqlExpr, scale: SqlExpr) -> Iterator[SqlExpr]:
        """Yield terms whose sum is `scale * node`."""
        inner, negated = self._expand(node), exp.Neg(this=build.parenthesize(scale))
        if isinstance(inner, exp.Add | exp.Sub):
            for operator, operand in flatten_chain(inner):
                yield from self._iter_terms(operand, negated if operator is exp.Sub else scale)
        elif isinstance(inner, exp.Neg):
            yield from self._iter_terms(inner.this, negated)
        elif isinstance(inner, exp.Mul) and self._is_wide(inner.expression):
            yield from self._iter_terms(inner.expression, build.binary(exp.Mul, scale, inner.this))
        elif isinstance(inner, exp.Mul) and self._is_wide(inner.this):
            yield from self._iter_terms(inner.this, build.binary(exp.Mul, scale, inner.expression))
        else:
            yield build.binary(exp.Mul, scale, cast_to_double(inner))

    def _rewrite_product(self, factors: list[SqlExpr], guards: tuple[SqlExpr, ...]) -> SqlExpr | None:
        if not factors[1:]:
            return None
        chained = [
            factor
            for factor in factors
            if 0 < self._analyzer.count_unknowns(find_symbols(factor, ParentRef)) <= _MAX_UNKNOWN_PARENTS
            and not is_real_expression(factor)
        ]
        if self._is_wide(*chained) and not self._are_probabilities(chained, guards):
            chained = [factor for factor in chained if self._are_probabilities([factor], guards)]
        is_chained = self._is_wide(*chained)
        chained_ids = set(map(id, chained)) if is_chained else set()
        others = [factor for factor in factors if id(factor) not in chained_ids]
        rewritten = [self._rewrite_affine(factor, guards) for factor in others]
        if not is_chained and not any(rewritten):
            return None
        remaining = [new or old for new, old in zip(rewritten, others, strict=True)]
        self._multiplies_products |= is_chained + sum(map(bool, rewritten)) > 1
        if is_chained:
            remaining.append(exp.Placeholder(this=len(self._products)))
            self._products.append(_Product(chained, guards, self._is_nullable))
        return _multiply(remaining)

    def _build_chain(self, chained: _Product) -> SqlExpr:
        """Return a random boolean that is true with the product `chained` as its probability."""
        factors, guards, is_nullable = chained
        previous: list[SqlExpr] = []
        for step in split_into_steps(factors, lambda factor: factor):
            probability = _multiply([*previous, *step])
            if guards:
                probability = build.case([(build.all_of(guards), probability)], build.literal(1.0))
            link = make_symbol(ParentRef((), self._get_link(probability, is_nullable)))
            previous = [build.call("nullif", link, build.literal(2)) if is_nullable else link]
        return previous[0]

    def _get_link(self, probability: SqlExpr, is_nullable: bool) -> FactorTemplate:
        child, cache = self._template, self._skeleton.get_cache(_AuxiliaryTemplates)
        filters = self._get_filters([probability])
        self._link_count += 1
        key = (child, self._link_count, get_structural_key([probability, *filters.values()]))
        if key not in cache:
            states: tuple[State, ...] = (False, True)
            cpd = build_bernoulli_cpd(probability)
            if is_nullable:
                weight = build.template(_NULLABLE_WEIGHT, state=CHILD_STATE, p=probability)
                states, cpd = _NULLABLE_STATES, StochasticCpd(weight, build.literal(MUST_SUM_TO_ONE))
            link = FactorTemplate(f"a factor of {child}", child.relation, child.location, states)
            link.cpd, link.parent_filters = cpd, filters
            link.row_filter, link.frequency, link.is_shared = child.row_filter, child.frequency, True
            link.reference_uses = self._reference_uses
            cache[key] = link.freeze()
        return cache[key]

    def _are_probabilities(self, expressions: list[SqlExpr], guards: tuple[SqlExpr, ...]) -> bool:
        """Return whether `expressions` are between 0 and 1, on every row and for all the known states of parents."""
        violations = []
        for expression in expressions:
            is_invalid = build.template(_OUT_OF_RANGE, x=cast_to_double(self._inline_parts(expression)))
            is_invalid = build.case([(build.all_of(guards), is_invalid)]) if guards else is_invalid
            states = {
                parent: self._list_states(parent, self._can_tabulate) for parent in find_symbols(is_invalid, ParentRef)
            }
            configurations: Iterable[Iterable[SqlExpr]] = ()
            if math.prod(map(len, states.values())) <= _MAX_CHECKED_CONFIGURATIONS:
                configurations = product(*states.values())
            elif self._can_tabulate:
                configurations = [[values[index] for values in states.values()] for index in (0, -1)]
            violations += [
                substitute_symbols(is_invalid, dict(zip(states, values, strict=True))) for values in configurations
            ]
        return not self._has_violation(violations)

    def _has_violation(self, violations: Iterable[SqlExpr]) -> bool:
        """Return whether any of the conditions `violations` holds on some row of the template."""
        condition = build.all_of(filter(None, (self._template.row_filter, build.any_of(violations))))
        with translate_sql_errors(self._template.location, "correct the expression"):
            return self._skeleton.has_row(self._template.relation, condition)

    def _inline_parts(self, expression: SqlExpr, should_inline_values: bool = True) -> SqlExpr:
        """Return `expression` without the narrow templates of its subexpressions, whose states are not declared.

        With `should_inline_values`, `value` attributes are inlined too. Those that they read are not, as they may be
        cyclic.
        """

        def inline_part(node: SqlExpr) -> SqlExpr | None:
            if not isinstance(parent := get_symbol(node), ParentRef) or self._analyzer.is_wide([parent]):
                return None
            formula, is_shared = self._analyzer.get_formula(parent), parent.template.is_shared
            if not formula or not (is_shared or (should_inline_values and self._covers_rows(formula))):
                return None
            inlined = self._inline_parts(formula.get_expressions()[0], should_inline_values and is_shared)
            return build.parenthesize(inlined)

        return build.rewrite_tree(expression, inline_part)

    def _list_states(self, parent: ParentRef, should_probe: bool = False) -> list[SqlExpr]:
        """Return the states of `parent` as literals, or one NULL if they are not known before grounding.

        With `should_probe`, `_PROBE_VALUES` stand for the unknown states of a discrete number.
        """
        sql_type = infer_state_type(self._skeleton, parent.template)
        is_probed = should_probe and is_numeric(sql_type) and not parent.template.is_real
        unknown_states = _PROBE_VALUES if is_probed else (None,)
        states = parent.template.declared_states or ((False, True) if sql_type == "BOOLEAN" else unknown_states)
        return [build_state_literal(state, sql_type) for state in states]


def _multiply(factors: Iterable[SqlExpr]) -> SqlExpr:
    return build.fold_balanced(exp.Mul, list(map(cast_to_double, factors)), 1.0)


def _get_product_items(node: SqlExpr) -> list[SqlExpr]:
    """Return the items of `node` if it is `list_product` of a list literal, and otherwise none."""
    match node:
        case exp.Anonymous(expressions=[exp.Array() as items]) if node.name == "list_product":
            return items.expressions
    return []


def _reads_only_products(expression: SqlExpr) -> bool:
    """Return whether, on a given row, `expression` varies only with its placeholders, even during learning."""
    return not (find_symbols(expression, ParentRef) or has_parameters(expression))


def _fill_placeholders(expression: SqlExpr, indicators: list[SqlExpr] | dict[int, SqlExpr]) -> SqlExpr:
    """Return `expression` with `indicators` in place of the placeholders that hold their indices."""
    return build.rewrite_tree(expression, lambda node: indicators[node.this] if type(node.this) is int else None)


def _divide_products(numerator: _Product, denominator: _Product) -> _Product | None:
    """Return the quotient, with a factor for each set of parents; or None if the two may be defined on other rows."""
    guards = numerator.guards
    has_same_guards = get_structural_key(list(guards)) == get_structural_key(list(denominator.guards))
    if numerator.is_nullable or denominator.is_nullable or not has_same_guards:
        return None
    groups: dict[frozenset[ParentRef], tuple[list[SqlExpr], list[SqlExpr]]] = {}
    for side, factors in enumerate((numerator.factors, denominator.factors)):
        for factor in factors:
            groups.setdefault(frozenset(find_symbols(factor, ParentRef)), ([], []))[side].append(factor)
    ratios = [build.template(_RATIO, a=_multiply(above), b=_multiply(below)) for above, below in groups.values()]
    return _Product(ratios, guards, False)


def _lists_states(node: SqlExpr) -> bool:
    """Return whether `node` is a CASE with a branch for each named state."""
    return isinstance(node, exp.Case) and bool(node.this) and isinstance(get_symbol(node.this), ChildState)


def _is_constant(node: SqlExpr, value: int) -> bool:
    """Return whether `node` is the literal `value`, or a CASE of which every result is."""
    if not isinstance(node, exp.Case):
        return node.is_number and node.to_py() == value
    results = (*(branch.args["true"] for branch in node.args["ifs"]), node.args.get("default"))
    return all(_is_constant(result, value) for result in filter(None, results))


def _merge_exponents(cpd: StochasticCpd) -> StochasticCpd:
    """Return `cpd` with the exponent of each named state inside its weight, where it may be a product of hazards."""
    if not (_lists_states(cpd.weight) and _lists_states(cpd.exponent)):
        return cpd
    branches = [
        (weight.this, weight.args["true"] if exponent.is_number else build.call("exp", exponent))
        for weight, exponent in zip(
            cpd.weight.args["ifs"], (branch.args["true"] for branch in cpd.exponent.args["ifs"]), strict=True
        )
    ]
    return cpd._replace(weight=build.case(branches, build.literal(0), CHILD_STATE), exponent=build.literal(0))


def _rewrite_branches(
    node: SqlExpr, guards: tuple[SqlExpr, ...], rewrite: Callable[[SqlExpr, tuple[SqlExpr, ...]], SqlExpr | None]
) -> SqlExpr | None:
    """Apply `rewrite` to each result of the CASE `node`, under its guards. Return None if nothing changes."""
    conditions = list_case_conditions(node)
    values = [*(branch.args["true"] for branch in node.args["ifs"]), node.args.get("default") or exp.Null()]
    tests = list(map(build.is_true, conditions))
    exclusions = list(map(build.not_, tests))
    rewritten = [
        rewrite(value, (*guards, *exclusions[:index], *tests[index : index + 1])) for index, value in enumerate(values)
    ]
    if not any(rewritten):
        return None
    *results, default = (new or old for new, old in zip(rewritten, values, strict=True))
    return build.case(zip(conditions, results, strict=True), default)
