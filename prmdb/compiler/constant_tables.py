"""Recognizes the attributes whose `p` is a plain table over other attributes of the same row.

Such a `p` has only number literals under conditions like `a = 'low' AND NOT b`, or is one stored table that is joined
on attributes and integers. A wide model has thousands of them, so they are read straight into arrays. Anything else,
which includes every invalid definition, is left to the general compiler.
"""

import math
from collections.abc import Hashable, Sequence
from decimal import Decimal
from functools import partial
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray
from prmdb.compiler.context import Binder
from prmdb.compiler.distributions import compile_distribution, get_stored_cpt_parts
from prmdb.compiler.resolver import ResolutionContext
from prmdb.compiler.stored_tables import StoredTableReader
from prmdb.ir.constant_tables import ConstantTable
from prmdb.ir.cpd_builders import build_case_cpd
from prmdb.ir.domains import parse_state
from prmdb.ir.templates import FactorTemplate, StochasticCpd
from prmdb.model import spec
from prmdb.skeleton.checks import IntegrityCheck
from prmdb.skeleton.classes import ModelClass, Skeleton
from prmdb.skeleton.relations import find_table
from prmdb.tuning import get_tuning
from prmdb_sql.build import SqlExpr

_MAX_CELLS = 2**16
# Cases over more parents may have a decomposition that is smaller than their table.
_MAX_CASE_PARENTS = 8

# The parent's position and its state's index, for each test of a condition; and the probability of each state.
type _Case = tuple[tuple[tuple[int, int], ...], tuple[float, ...]]


class TableDefinition(NamedTuple):
    """An attribute's `table`, the lower-case names of its parents in order, and the checks of its stored table."""

    table: ConstantTable
    parent_names: Sequence[str]
    checks: Sequence[IntegrityCheck] = ()


class _NotConstantError(Exception):
    """A definition needs the general compiler."""


class _Domain:
    """The declared `states` of some attributes. It compares by identity, whereas in a tuple True equals 1."""

    def __init__(self, states: tuple[spec.State, ...]) -> None:
        self.states = states
        self._indices: dict[str, int] = {}

    def find_state_index(self, text: str) -> int:
        if text not in self._indices:
            if (state := parse_state(text, self.states)) is None:
                raise _NotConstantError
            self._indices[text] = self.states.index(state)
        return self._indices[text]


def supports_constant_tables(skeleton: Skeleton, model_class: ModelClass) -> bool:
    """Return whether `model_class` is wide, has local rows, and has exactly one definition of each attribute."""
    return (
        len(model_class.spec.attributes) >= get_tuning().min_constant_table_attributes
        and model_class.has_rows
        and not (model_class.superclass or model_class.subclasses)
        and not (skeleton.live or skeleton.overlay or skeleton.source.is_remote)
    )


def compile_table_cpd(binder: Binder, model_class: ModelClass, template: FactorTemplate) -> StochasticCpd:
    """Return the SQL form of the constant table of `template`, an attribute of `model_class`, over the same parents."""
    scope = binder.create_scope(ResolutionContext(model_class, template.location), template.relation, [])
    # `template` is frozen, and has its checks already.
    draft = FactorTemplate(template.name, template.relation, template.location, template.declared_states)

    def bind_expression(expression: spec.ParsedExpression, _: bool = False) -> SqlExpr:
        return binder.bind_expression(expression, scope)

    return build_case_cpd(
        [
            (
                condition and bind_expression(condition),
                compile_distribution(distribution, draft, bind_expression, binder.skeleton),
            )
            for condition, distribution in model_class.spec.attributes[template.name.lower()].cases
        ]
    )


class ConstantTableMatcher:
    """Matches the attributes of a class for which `supports_constant_tables` is true."""

    def __init__(self, skeleton: Skeleton, model_class: ModelClass) -> None:
        self._skeleton, self._attributes = skeleton, model_class.spec.attributes
        self._tables: dict[Hashable, ConstantTable] = {}
        self._stored_readers: dict[Hashable, tuple[StoredTableReader, IntegrityCheck]] = {}
        # The domains of the attributes that are never NULL, and whose states SQL and Python compare alike.
        self.domains: dict[str, _Domain] = {}
        distinct_domains: dict[Hashable, _Domain | None] = {}
        for name, attribute in self._attributes.items():
            if (states := attribute.states) and not attribute.value:
                if (key := (states, *map(type, states))) not in distinct_domains:
                    distinct_domains[key] = None if Decimal in key else _Domain(states)
                if domain := distinct_domains[key]:
                    self.domains[name] = domain

    def match_attribute(self, name: str, template: FactorTemplate) -> TableDefinition | None:
        """Return the table of the attribute `name`, whose template is `template`, or None if it is not constant."""
        attribute = self._attributes[name]
        if name not in self.domains or not attribute.cases or attribute.parents is not None or attribute.regression:
            return None
        condition, distribution = attribute.cases[0]
        try:
            if condition is None and type(distribution) is spec.StoredCptSpec:
                return self._match_stored_table(distribution, self.domains[name], template)
            return self._match_cases(attribute.cases, self.domains[name])
        except _NotConstantError:
            return None

    def _get_parent_name(self, node: SqlExpr, expression: spec.ParsedExpression) -> str:
        if type(node) is exp.Placeholder and len(chain := expression.chains[node.args["this"]]) == 1:
            name, key = chain[0]
            if key is None and (name := name.lower()) in self.domains:
                return name
        raise _NotConstantError

    def _match_cases(self, cases: Sequence[spec.DistributionCase], domain: _Domain) -> TableDefinition:
        positions: dict[str, int] = {}
        matched = tuple(
            [
                (self._match_condition(condition, positions) if condition else (), _match_row(distribution, domain))
                for condition, distribution in cases
            ]
        )
        shape = self._get_shape(list(positions), domain)
        if len(positions) > _MAX_CASE_PARENTS:
            raise _NotConstantError
        if (table := self._tables.get(key := (shape, matched))) is None:
            table = self._tables[key] = ConstantTable(shape, partial(_fill_table, shape, matched))
        return TableDefinition(table, list(positions))

    def _get_shape(self, parent_names: Sequence[str], domain: _Domain) -> tuple[int, ...]:
        shape = (*[len(self.domains[name].states) for name in reversed(parent_names)], len(domain.states))
        if math.prod(shape) > _MAX_CELLS or len(shape) > _MAX_CELLS.bit_length():
            raise _NotConstantError
        return shape

    def _match_condition(
        self, condition: spec.ParsedExpression, positions: dict[str, int]
    ) -> tuple[tuple[int, int], ...]:
        """Return the tests of the conjunction `condition`, and add the parents that are new to `positions`."""
        tests: dict[int, int] = {}
        pending = [condition.tree]
        while pending:
            node = pending.pop()
            node_type, arguments = type(node), node.args
            if node_type is exp.And:
                pending += arguments["expression"], arguments["this"]
                continue
            if node_type is exp.EQ and type(arguments["expression"]) is exp.Literal:
                name, text = self._get_parent_name(arguments["this"], condition), arguments["expression"].args["this"]
            else:
                name = self._get_parent_name(arguments["this"] if node_type is exp.Not else node, condition)
                text = "false" if node_type is exp.Not else "true"
                if type(self.domains[name].states[0]) is not bool:
                    raise _NotConstantError
            if (position := positions.setdefault(name, len(positions))) in tests:
                raise _NotConstantError
            tests[position] = self.domains[name].find_state_index(text)
        return tuple(tests.items())

    def _match_stored_table(
        self, stored_table: spec.StoredCptSpec, domain: _Domain, template: FactorTemplate
    ) -> TableDefinition:
        parent_names, constants, column_domains = [], [], list[_Domain | None]()
        for expression in stored_table.on.values():
            if type(tree := expression.tree) is not exp.Literal:
                parent_names.append(name := self._get_parent_name(tree, expression))
                column_domains.append(self.domains[name])
            elif not tree.args["is_string"] and (text := tree.args["this"]).isdecimal() and len(text) < 19:
                constants.append(int(text))
                column_domains.append(None)
            else:
                raise _NotConstantError
        if len(set(parent_names)) < len(parent_names):
            raise _NotConstantError
        reader_key = (stored_table.table, domain, *stored_table.on, *column_domains)
        if reader_key not in self._stored_readers:
            shape = self._get_shape(parent_names, domain)
            source_table = find_table(self._skeleton.source, stored_table.table, stored_table.location)
            check, _ = get_stored_cpt_parts(stored_table, source_table, template, self._skeleton)
            axes = {
                column: column_domain.states if column_domain else None
                for column, column_domain in zip(stored_table.on, column_domains, strict=True)
            }
            database, location = self._skeleton.database, stored_table.location
            reader = StoredTableReader(database, source_table, axes, domain.states, shape, location)
            self._stored_readers[reader_key] = reader, check
        reader, check = self._stored_readers[reader_key]
        if (table := self._tables.get(key := (reader, *constants))) is None:
            load_probabilities = partial(reader.load_probabilities, tuple(constants))
            table = self._tables[key] = ConstantTable(reader.shape, load_probabilities, check)
        return TableDefinition(table, parent_names, (check,))


def _get_number_text(expression: spec.ParsedExpression) -> str:
    if type(tree := expression.tree) is not exp.Literal or tree.args["is_string"] or "_" in tree.args["this"]:
        raise _NotConstantError
    return tree.args["this"]


def _match_row(distribution: spec.DistributionSpec, domain: _Domain) -> tuple[float, ...]:
    """Return the probability of each state of `domain`, if `distribution` lists them as number literals."""
    if type(distribution) is spec.BernoulliSpec:
        text = _get_number_text(distribution.probability)
        if not 0 <= (probability := float(text)) <= 1:
            raise _NotConstantError
        # As in SQL, the complement of a DECIMAL is exact.
        return float(1 - Decimal(text)), probability
    if type(distribution) is not spec.CategoricalSpec or distribution.is_weights:
        raise _NotConstantError
    values = distribution.values
    return tuple([float(_get_number_text(values[state])) if state in values else 0.0 for state in domain.states])


def _fill_table(shape: tuple[int, ...], cases: Sequence[_Case]) -> FloatArray:
    """Return the probabilities of the first of `cases` that applies in each configuration, or NaN if none does."""
    table = np.full(shape, np.nan)
    for tests, probabilities in reversed(cases):
        selection: list[int | slice] = [slice(None)] * (len(shape) - 1)
        for position, state_index in tests:
            selection[-1 - position] = state_index
        table[tuple(selection)] = probabilities
    return table
