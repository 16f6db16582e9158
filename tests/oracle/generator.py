"""Seeded generation of random cases, query targets and query modifiers."""

from graphlib import CycleError
from random import Random

from oracle.case import Edits
from oracle.catalog import Term, TypedPath
from oracle.enumeration import EnumerationOracle, OracleNetwork, expand_target
from oracle.expressions import AttributeRead, Constant, Path, apply_operator, make_joint
from oracle.instances import InstanceIndex
from oracle.random_attributes import add_attributes
from oracle.random_distributions import generate_probabilities
from oracle.random_evidence import add_observations
from oracle.random_expressions import ExpressionGenerator
from oracle.random_schema import generate_schema


class CaseGenerator:
    """Generates a random `case` and queries on it. If its rows or parameters are mutated, later queries use the new
    values.
    """

    def __init__(self, seed, features):
        self.rng, self.features = Random(f"{seed} {features}"), features
        while True:
            self.case = generate_schema(self.rng, features)
            self.catalogue = add_attributes(self.rng, features, self.case)
            try:
                add_observations(self.rng, self.catalogue)
            except CycleError:
                continue
            if self._is_case_valid():
                return

    def _is_case_valid(self):
        """Return False if an observation column shadows a sibling class's attribute and so invalidates a CPD that reads
        it.
        """
        network = OracleNetwork(self.case)
        for class_name, name in network.instances.shadowing_columns:
            term, members = (
                self.catalogue.attributes[self.case.root(class_name)][name],
                network.instances.members[class_name],
            )
            cells = [instance.cells[name] for instance in members.values() if instance.cells.get(name) is not None]
            if term.kind == "text" or any(Term(None, (cell,)).kind != term.kind for cell in cells):
                return False
        return not network.instances.shadowing_columns or network.sample_world(self.rng) is not None

    def targets(self, count=5):
        """Generate up to `count` query targets of all forms, no two of which produce the same `variable`."""
        network, used_variables = OracleNetwork(self.case), set()
        instances, worlds = network.instances, [network.sample_world(self.rng) for _ in range(8)]

        def is_uncertain(target):
            return any(
                len(set(map(network.ground(variable), worlds))) > 1 for variable in expand_target(instances, target)
            )

        factories = [
            self._generate_class_target,
            self._generate_attribute_target,
            self._generate_computed_target,
            self._generate_computed_target,
            self._generate_joint_target,
        ]
        targets = []
        for factory in [self._generate_class_target, *self.rng.choices(factories, k=count - 1)]:
            # A deterministic target tests little, so each factory gets three attempts.
            target = max((factory() for _ in range(3)), key=is_uncertain)
            variables = set(map(str, expand_target(instances, target)))
            if variables and not variables & used_variables:
                used_variables |= variables
                targets.append(target)
        return self.rng.sample(targets, len(targets)) or self.targets(count)

    def totals(self, count):
        """Generate `count` counts, sums and averages."""
        self.catalogue.features = self.features._replace(aggregates=("count", "count_if", "count_if", "sum", "avg"))
        return [self._make_expression_generator().generate_aggregate().expression for _ in range(count)]

    def _make_expression_generator(self):
        members, paths, multivalued_paths = InstanceIndex(self.case).members, [], []
        for _ in range(1 if self.features.tree_shaped else 2):
            name = self.rng.choice([name for name in members if members[name]])
            start = TypedPath(Path((), name, self.rng.choice(list(members[name]))), name)
            paths += self.catalogue.list_single_valued_paths(start, self.features.longest_chain)
            multivalued_paths += self.catalogue.multivalued_paths(start)
        multivalued_paths = [] if self.features.tree_shaped else multivalued_paths + self.catalogue.list_class_paths()
        return ExpressionGenerator(
            self.rng, self.catalogue, list(dict.fromkeys(paths)), multivalued_paths, in_query=True
        )

    def _generate_class_target(self):
        name = self.rng.choice(list(self.case.classes))
        return AttributeRead.of(name, None, self.rng.choice(list(self.catalogue.attributes[self.case.root(name)])))

    def _generate_attribute_target(self):
        return self.rng.choice(self._make_expression_generator().attributes).expression

    def _generate_computed_target(self):
        expressions = self._make_expression_generator()
        if expressions.multivalued_paths and expressions.draw_bool(0.6):
            return expressions.generate_aggregate().expression
        return (
            expressions.generate_condition()
            if self.features.tree_shaped or expressions.draw_bool(0.6)
            else expressions.generate_number()
        ).expression

    def _generate_joint_target(self):
        expressions = self._make_expression_generator()
        terms = self.rng.choices(expressions.attributes, k=self.rng.choice([1, 1, 2]))
        last = self.rng.choice(expressions.attributes) if self.features.tree_shaped else expressions.generate_term()
        return make_joint(*(term.expression for term in [*terms, last]))

    def edits(self):
        """Generate query modifiers under which the evidence has positive probability."""
        rng, edits = self.rng, Edits()
        edit_types = [edit_type for edit_type in self.features.edits if rng.random() < 0.4]
        nodes = {AttributeRead.of(*variable): node for variable, node in OracleNetwork(self.case).nodes.items()}
        declared = [target for target, node in nodes.items() if node.attribute.states]
        observed = [target for target, node in nodes.items() if node.observed is not None]
        if "forget" in edit_types and observed:
            edits.forget.append(rng.choice(observed))
        if "do" in edit_types and declared and (target := rng.choice(declared)) not in edits.forget:
            edits.do[target] = rng.choice(nodes[target].attribute.states)
            if OracleNetwork(self.case, edits).sample_world(rng) is None:
                edits.do.clear()
        network = OracleNetwork(self.case, edits)
        world = network.sample_world(rng)
        if "likelihood" in edit_types and declared:
            target = rng.choice(declared)
            edits.likelihood[target] = self._generate_likelihood(
                nodes[target].attribute.states, network.ground(target)(world)
            )
        if "given" in edit_types:
            for _ in range(rng.randint(1, 2)):
                condition = self._generate_condition(list(nodes))
                value = network.ground(condition)(world)
                edits.given.append(
                    condition if value else apply_operator("is null" if value is None else "not", condition)
                )
        return edits

    def _generate_likelihood(self, states, actual):
        """Generate likelihood weights that sum to 1, so that normalizing them does not change the log evidence."""
        while True:
            weights = dict(
                zip(states, generate_probabilities(self.rng, len(states), self.features.hard_zeros), strict=True)
            )
            if weights[actual]:
                return {state: weight for state, weight in weights.items() if weight}

    def _generate_condition(self, attributes):
        if attributes and (self.features.tree_shaped or self.rng.random() < 0.4):
            target = self.rng.choice(attributes)
            term = self.catalogue.attributes[target.path.start][target.name]._replace(expression=target)
            if term.closed:
                return apply_operator("=", target, Constant(self.rng.choice(term.samples), bare=True))
            return self._make_expression_generator().generate_predicate(term).expression
        return self._make_expression_generator().generate_condition().expression

    def generate_impossible_edits(self):
        """Generate one or two `given` conditions whose conjunction has probability zero."""
        oracle = EnumerationOracle(self.case)
        attributes = [AttributeRead.of(*variable) for variable in oracle.network.nodes]
        conditions = [self._generate_condition(attributes) for _ in range(8)]
        truth_values = {
            condition: list(map(oracle.network.ground(condition), (world for world, _ in oracle.worlds)))
            for condition in conditions
        }
        # Prefer two conditions that are individually satisfiable.
        for first, second in sorted(
            ((first, second) for first in truth_values for second in truth_values),
            key=lambda pair: not (any(truth_values[pair[0]]) and any(truth_values[pair[1]])),
        ):
            if not any(map(all, zip(truth_values[first], truth_values[second], strict=True))):
                return Edits(given=list(dict.fromkeys([first, second])))
        return Edits(given=[conditions[0], apply_operator("not", conditions[0])])
