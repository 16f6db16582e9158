"""Seeded open-world models, each with observations, a query and its expected result."""

from contextlib import suppress
from random import Random
from typing import NamedTuple

from oracle.case import Case, Edits
from oracle.catalog import TypedPath
from oracle.expressions import Aggregate, AttributeRead, Path, apply_operator, make_joint
from oracle.open_world.builder import OpenWorldBuilder
from oracle.open_world.families import FAMILIES
from oracle.open_world.search import BudgetExceededError, World
from oracle.open_world.selection_families import SELECTION_FAMILIES
from oracle.open_world.unrolling import UnrollingOracle
from oracle.random_expressions import ExpressionGenerator
from oracle.values import choose_sql_type, to_cell

# The maximum number of values that a search may try: for the evidence, for one target, and for all the rows' marginals.
_EVIDENCE_BUDGET, _TARGET_BUDGET, _MARGINALS_BUDGET = 600, 2500, 8000


class OracleProblem(NamedTuple):
    """A query and its oracle. `expected` is keyed by `variable`, or by (class, key, attribute) if there are no
    targets.
    """

    case: Case
    edits: Edits
    targets: list
    expected: dict
    truth: UnrollingOracle


def generate_problem(family, seed, for_infer=False):
    """Draw models from `family` until one has possible evidence and is small enough to enumerate."""
    rng = Random(f"{family} {seed} {for_infer}")
    while True:
        builder = OpenWorldBuilder(rng)
        (FAMILIES | SELECTION_FAMILIES)[family](builder)
        with suppress(BudgetExceededError):
            if problem := _ProblemGenerator(builder, for_infer).generate_problem():
                return problem


class _ProblemGenerator:
    def __init__(self, builder, for_infer):
        self.builder, self.for_infer = builder, for_infer
        self.rng, self.case, self.catalogue = builder.rng, builder.case, builder.catalogue
        self.rows = [
            TypedPath(Path((), root, (key,)), root)
            for root in self.case.list_root_classes()
            for key in builder.keys(root)
        ]
        self.new, self.edits = [], Edits()

    def generate_problem(self):
        if (self.for_infer and not self.rows) or not self._add_observations():
            return None
        if (
            not self.for_infer
            and self.builder.newable
            and (not self.rows or self.builder.draw_bool(self.builder.new_instance_probability))
        ):
            self._add_new_instances()
        if self.builder.draw_bool(0.35):
            self._add_intervention()
        if self.builder.draw_bool(0.6):
            self._add_given()
        oracle = self._make_oracle()
        if not oracle.worlds:
            return None
        if self.for_infer:
            oracle.search.budget = _MARGINALS_BUDGET
            return OracleProblem(self.case, self.edits, [], oracle.compute_marginals(), oracle)
        targets, expected = self._generate_targets(oracle)
        return OracleProblem(self.case, self.edits, targets, expected, oracle) if len(targets) > 1 else None

    def _make_oracle(self):
        return UnrollingOracle(self.case, self.edits, _EVIDENCE_BUDGET)

    def _add_observations(self):
        """Store a few values from one sampled world. Return False if no world is possible."""
        terms = [term for row in self.rows for term in self.catalogue.get_attribute_terms(row) if term.closed]
        terms = self.rng.sample(terms, min(len(terms), self.rng.choice([0, 1, 2, 3, 4])))
        values = self._make_oracle().sample_values(self.rng, [term.expression for term in terms])
        for term, value in zip(terms, values or (), strict=False):
            if value is not None:
                self._store_observation(term, value)
        return values is not None

    def _store_observation(self, term, value):
        name, path = term.expression.name, term.expression.path
        hierarchy, column = [self.case.classes[member] for member in self.case.list_hierarchy(path.start)], name
        # Under its own name, the column would shadow the attribute in a sibling class's CPDs.
        if name not in hierarchy[0].attributes and sum(member.extends == path.start for member in hierarchy) > 1:
            column = f"{name}_seen"
            for definition in hierarchy:
                if name in definition.attributes:
                    definition.attributes[name].observed = AttributeRead(column)
        table = self.case.get_table(path.start)
        table.columns.setdefault(column, choose_sql_type(self.rng, term.samples))
        next(row for row in table.rows if (row["id"],) == path.key)[column] = to_cell(value)

    def _add_new_instances(self):
        builder = self.builder
        for name in ["x", "y"][: self.rng.choice([1, 1, 2])]:
            self.edits.new[name] = class_name = self.rng.choice(builder.newable)
            self.new.append(start := TypedPath(Path(start=name), class_name))
            for term in self.catalogue.get_column_terms(start):
                if builder.draw_bool(0.6):
                    self.edits.do[term.expression] = self.rng.choice(term.samples)
            for link, (target_class, *_) in self.catalogue.links[self.case.root(class_name)].items():
                if link in builder.settable and builder.keys(target_class) and builder.draw_bool(0.5):
                    self.edits.do[AttributeRead(link, start.path)] = self.rng.choice(builder.keys(target_class))

    def _choose_start(self):
        return self.rng.choice(self.new if self.new and (not self.rows or self.builder.draw_bool(0.6)) else self.rows)

    def _add_intervention(self):
        """Intervene on an attribute of an instance that is the same in every world."""
        scope = self._make_oracle().population.make_scope(World())
        terms = [
            term
            for route in self.catalogue.list_single_valued_paths(self._choose_start(), 2)
            if self.catalogue.uncertain.isdisjoint(route.path.links) and scope.resolve_single_target(route.path)
            for term in self.catalogue.get_attribute_terms(route)
            if term.closed and not term.nullable
        ]
        if terms:
            term = self.rng.choice(terms)
            self.edits.do[term.expression] = self.rng.choice(term.samples)

    def _add_given(self):
        conditions = [self._generate_condition() for _ in range(self.rng.choice([1, 1, 2]))]
        for condition, value in zip(
            conditions, self._make_oracle().sample_values(self.rng, conditions) or (), strict=False
        ):
            self.edits.given.append(
                condition if value else apply_operator("is null" if value is None else "not", condition)
            )

    def _make_expression_generator(self):
        while True:
            start = self._choose_start()
            multivalued_paths = self.catalogue.multivalued_paths(
                start
            ) + self.catalogue.list_class_paths() * self.builder.draw_bool(0.25)
            paths = self.catalogue.list_single_valued_paths(start, self.rng.choice([1, 2, 2, 3]))
            if (
                expressions := ExpressionGenerator(self.rng, self.catalogue, paths, multivalued_paths, in_query=True)
            ).attributes:
                return expressions

    def _generate_condition(self):
        expressions = self._make_expression_generator()
        keyed = [route for route in expressions.paths if route.path.links and self.catalogue.has_key(route)]
        if keyed and expressions.draw_bool(0.3):
            route = self.rng.choice(keyed)
            return apply_operator(
                "=", AttributeRead(None, route.path), self.rng.choice(self.builder.keys(route.target_class))
            )
        return expressions.generate_condition(depth=int(expressions.draw_bool(0.4))).expression

    def _generate_class_target(self):
        root = self._choose_start().target_class if not self.rows else self.rng.choice(self.rows).target_class
        names = list(self.catalogue.attributes[root])
        return (
            AttributeRead.of(root, None, self.rng.choice(names))
            if self.rows and names
            else self._generate_attribute_target()
        )

    def _generate_attribute_target(self):
        return self.rng.choice(self._make_expression_generator().attributes).expression

    def _generate_aggregate_target(self):
        expressions = self._make_expression_generator()
        return (
            expressions.generate_aggregate().expression if expressions.multivalued_paths else self._generate_condition()
        )

    def _generate_joint_target(self):
        return make_joint(
            self._generate_attribute_target(), self._make_expression_generator().generate_term().expression
        )

    def _generate_reference_target(self):
        """Generate a query for a slot chain's target, for whether it is NULL, or for its number of targets."""
        expressions = self._make_expression_generator()
        paths = [route for route in expressions.paths + expressions.multivalued_paths if route.path.links]
        if not paths:
            return self._generate_attribute_target()
        route = self.rng.choice(paths)
        reference = AttributeRead(None, route.path)
        if route.multivalued_steps:
            return Aggregate("count", route.path, reference)
        is_chosen = route.path.links[-1] in self.catalogue.uncertain and self.builder.keys(route.target_class)
        return reference if is_chosen and expressions.draw_bool(0.7) else apply_operator("is null", reference)

    def _generate_targets(self, oracle):
        """Return up to five targets with distinct variables, and their expected results. Most deterministic targets are
        dropped.
        """
        factories = [
            self._generate_class_target,
            self._generate_attribute_target,
            self._generate_attribute_target,
            self._generate_aggregate_target,
            self._generate_aggregate_target,
        ]
        factories += [self._generate_joint_target, self._generate_reference_target, self._generate_condition]
        targets, expected = [], {}
        for factory in self.rng.sample(factories, len(factories)):
            target, oracle.search.budget = factory(), _TARGET_BUDGET
            with suppress(BudgetExceededError):
                answers = oracle.query([target])
                is_informative = any(
                    len(distribution) > 1 for distribution in answers.values()
                ) or self.builder.draw_bool(0.3)
                if is_informative and not answers.keys() & expected.keys():
                    targets.append(target)
                    expected |= answers
            if len(targets) == 5:
                break
        return targets, expected
