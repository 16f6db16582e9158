"""Expressions and CPDs as rules that read one slot chain at a time, and only the chains that decide their result."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import concat_ints
from prmdb.engines.base import Unsupported
from prmdb.errors import PrmdbError
from prmdb.ir import cpd_evaluation
from prmdb.ir.domains import infer_values_type, make_domain
from prmdb.ir.templates import UNKNOWN_DOMAIN, ChildState, DeterministicCpd, DiscreteDomain, FactorTemplate, ParentRef
from prmdb.skeleton.classes import SlotStep
from prmdb.skeleton.rows import find_symbols, get_structural_key, get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

# A reference, the lower-case name of an attribute or a column, or None for the test that the instance exists.
type Member = SlotStep | str | None
# Each possible value, with its probability.
type Outcomes = list[tuple[Any, float]]


class Chain:
    """An interned slot chain: `prefix` followed by `member`. The empty chain has no prefix."""

    __slots__ = ("_extensions", "member", "prefix")

    def __init__(self, prefix: Chain | None = None, member: Member = None) -> None:
        self.prefix, self.member = prefix, member
        self._extensions: dict[Member, Chain] = {}

    def append_member(self, member: Member) -> Chain:
        """Return the only chain that consists of this one and `member`."""
        if (chain := self._extensions.get(member)) is None:
            chain = self._extensions[member] = Chain(self, member)
        return chain


class _UnreadParent(Exception):
    """The result depends on `parent`, whose value is not known yet."""

    def __init__(self, parent: ParentRef) -> None:
        self.parent = parent


class Rule:
    """The CPD of `template`, whose parents stand for `chains`, as a decision tree that grows on demand.

    AND, OR, CASE and coalesce skip the operands that cannot matter. DuckDB computes each leaf from the whole
    expression, with NULL for the skipped parents.
    """

    def __init__(self, database: Database, template: FactorTemplate, chains: dict[ParentRef, Chain]) -> None:
        self.database, self.template, self.chains = database, template, chains
        # By the values that have been read, in order: the parent to read next, or the result.
        self._nodes: dict[tuple[Any, ...], ParentRef | Outcomes] = {}
        self._conditions: dict[Hashable, FactorTemplate] = {}
        # The value of each deterministic template, by the values of its parents.
        self._values: dict[FactorTemplate, dict[tuple[Any, ...], Any]] = {}

    def compute_outcomes(self, read_chain: Callable[[Chain], Any]) -> Outcomes:
        """Return the distribution of the result, given the values that `read_chain` returns."""
        values: dict[ParentRef, Any] = {}
        while True:
            if (node := self._nodes.get(key := tuple(values.values()))) is None:
                try:
                    node = self._nodes[key] = self._evaluate_cpd(values)
                except _UnreadParent as unread:
                    node = self._nodes[key] = unread.parent
            if isinstance(node, list):
                return node
            values[node] = read_chain(self.chains[node])

    def _evaluate_cpd(self, values: dict[ParentRef, Any]) -> Outcomes:
        template, (first, *others) = self.template, self.template.get_expressions()
        try:
            if not others and get_symbol(first.unnest()) in values:
                return [(values[get_symbol(first.unnest())], 1.0)]
            if not others and isinstance(first.unnest(), exp.And | exp.Or | exp.Not):
                return [(self._test_condition(first, values), 1.0)]
            for expression in (first, *others):
                self._require_parents(expression, values)
            if not template.cpd.is_random:
                return [(self._evaluate_value(template, values), 1.0)]
            (log_probabilities,) = cpd_evaluation.compute_log_probabilities(
                self.database, template, _build_configuration(template, values)
            )
        except cpd_evaluation.InvalidCpdError as error:
            raise template.error_type(template.location, f"{template}: {error.problem}", error.fix) from None
        outcomes = zip(template.declared_states or (), log_probabilities, strict=True)
        return [
            (state, float(np.exp(log_probability))) for state, log_probability in outcomes if log_probability > -np.inf
        ]

    def _evaluate_value(self, template: FactorTemplate, values: dict[ParentRef, Any]) -> Any:
        """Return the value of the deterministic `template`. A function of one parent is computed for all its states."""
        parents = list(template.parent_filters)
        if template not in self._values:
            self._values[template] = {}
            if len(parents) == 1 and (states := parents[0].template.declared_states):
                all_states = {parents[0]: (make_domain(states), np.arange(len(states)))}
                # A state on which the expression fails may never occur.
                with suppress(PrmdbError, cpd_evaluation.InvalidCpdError):
                    results = self._fetch_values(
                        template, cpd_evaluation.ParentConfigurations(len(states), all_states, {})
                    )
                    self._values[template] = {(state,): result for state, result in zip(states, results, strict=True)}
        if (key := tuple(map(values.get, parents))) not in self._values[template]:
            (self._values[template][key],) = self._fetch_values(template, _build_configuration(template, values))
        return self._values[template][key]

    def _fetch_values(self, template: FactorTemplate, configurations: cpd_evaluation.ParentConfigurations) -> list[Any]:
        domain, indices = cpd_evaluation.evaluate_deterministic_cpd(self.database, template, configurations)
        return [domain.values[index] if index >= 0 else None for index in indices]

    def _require_parents(self, node: SqlExpr, values: dict[ParentRef, Any]) -> None:
        """Raise `_UnreadParent` for the first parent that the value of `node` depends on and `values` lacks."""
        unread = [parent for parent in find_symbols(node, ParentRef) if parent not in values]
        if not unread:
            return
        if get_symbol(node) is not None or isinstance(node, exp.Subquery):
            raise _UnreadParent(unread[0])
        if isinstance(node, exp.And | exp.Or) and not find_symbols(node, ChildState):
            self._test_condition(node, values)
        elif isinstance(node, exp.Case):
            for branch in node.args["ifs"]:
                condition = (
                    build.equal(*map(build.parenthesize, (node.this, branch.this))) if node.this else branch.this
                )
                if find_symbols(condition, ChildState):
                    self._require_parents(condition, values)
                    self._require_parents(branch.args["true"], values)
                elif self._test_condition(condition, values):
                    self._require_parents(branch.args["true"], values)
                    return
            if default := node.args.get("default"):
                self._require_parents(default, values)
        elif isinstance(node, exp.Anonymous) and node.name == "coalesce" and not find_symbols(node, ChildState):
            for argument in node.expressions:
                if not self._test_condition(build.is_null(build.parenthesize(argument)), values):
                    return
        else:
            for child in node.iter_expressions():
                self._require_parents(child, values)

    def _test_condition(self, condition: SqlExpr, values: dict[ParentRef, Any]) -> bool | None:
        """Return the value of `condition` in SQL's three-valued logic, or raise `_UnreadParent`."""
        condition = condition.unnest()
        if isinstance(condition, exp.And | exp.Or):
            deciding_value = isinstance(condition, exp.Or)
            if (left := self._test_condition(condition.this, values)) is deciding_value:
                return left
            right = self._test_condition(condition.expression, values)
            return None if left is None and right is not deciding_value else right
        if isinstance(condition, exp.Not):
            return None if (operand := self._test_condition(condition.this, values)) is None else not operand
        if isinstance(value := values.get(get_symbol(condition)), bool):
            return value
        self._require_parents(condition, values)
        if (key := get_structural_key(condition)) not in self._conditions:
            template = FactorTemplate(self.template.name, self.template.relation, self.template.location)
            template.error_type, self._conditions[key] = self.template.error_type, template
            template.set_cpd(DeterministicCpd((build.cast(condition, "BOOLEAN"),)))
        return self._evaluate_value(self._conditions[key], values)


def _build_configuration(template: FactorTemplate, values: dict[ParentRef, Any]) -> cpd_evaluation.ParentConfigurations:
    """Return the configuration in which the parents of `template` have `values`, or else are NULL."""
    parents = {}
    for parent in template.parent_filters:
        value, states = values.get(parent), parent.template.declared_states
        if value is None:
            parents[parent] = make_domain(states[:1]) if states else UNKNOWN_DOMAIN, concat_ints([-1])
        elif isinstance(value, int | float | Decimal | str):
            sql_type = make_domain(states).sql_type if states else infer_values_type([value])
            parents[parent] = DiscreteDomain((value,), sql_type), concat_ints([0])
        else:
            raise Unsupported(f"{parent.template} is neither a boolean, a number nor a text")
    return cpd_evaluation.ParentConfigurations(1, parents, {})
