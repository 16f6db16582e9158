"""Incremental builder of random open-world models. A CPD reads only earlier definitions, so dependencies are
acyclic.
"""

from fractions import Fraction

from oracle.case import Attribute, Case, Class, Reference, Table
from oracle.catalog import Term, TypedPath
from oracle.expressions import AGGREGATES, AttributeRead, Path, apply_operator, if_else
from oracle.features import Features
from oracle.open_world.catalog import COLUMNS, Link, OpenWorldCatalog
from oracle.open_world.fills import AmongFill, ConditionalFill
from oracle.random_attributes import generate_attribute
from oracle.random_distributions import CpdGenerator
from oracle.random_expressions import ExpressionGenerator, coalesce_term
from oracle.values import BOOLEAN, make_decimals, make_levels

_NAMES = ("smart", "busy", "grade", "mood", "risk", "skill", "wear", "luck", "pace", "heat", "fuel", "tone", "zeal")
_STATES = [
    *[BOOLEAN] * 7,
    (0, 1, 2),
    (1, 3),
    make_decimals("0.5", "2.4"),
    make_levels("wet", "dry"),
    make_levels("C", "B", "A"),
]
_KEYS = [(1, 2, 3, 4), (7, 3, 20, 5), ("ada", "ben", "cy", "Red Oak")]


class OpenWorldBuilder:
    """Builds one random model. A query may create `--new` instances of the `newable` classes and set their `settable`
    references.
    """

    def __init__(self, rng):
        self.rng, self.case = rng, Case(storage=rng.choice(["rows", "rows", "rows", "duckdb"]))
        features = Features(
            aggregates=tuple(AGGREGATES),
            distributions=("chance", "by_state", "weights", "ordered_logit"),
            hard_zeros=self.draw_bool(0.3),
        )
        self.catalogue = OpenWorldCatalog(self.case, features)
        self.newable, self.settable, self.new_instance_probability = [], set(), 0.35
        # The enumerator conditions only on counts that read no row, so this is False while their parents are defined.
        self.reads_whole_classes = True
        self._names = rng.sample(_NAMES, len(_NAMES))

    def draw_bool(self, probability):
        return self.rng.random() < probability

    def draw_optional(self, value, probability=0.5):
        return value if self.draw_bool(probability) else None

    def add_class(self, name, min_rows=0, max_rows=0, newable=True, rows_only=False):
        keys = self.rng.choice(_KEYS)[: self.rng.randint(min_rows, max_rows)]
        self.case.classes[name] = Class(name.lower() if keys else None)
        if keys:
            self.case.tables[name.lower()] = Table({"id": _get_key_type(keys)}, [{"id": key} for key in keys])
            if self.draw_bool(0.5):
                self.add_column(name)
        if rows_only:
            self.catalogue.rows_only.add(name)
        elif newable:
            self.newable.append(name)

    def add_column(self, class_name, name=None):
        """Add a plain column unless the class already has it, and return the expression that reads it."""
        table, name = self.catalogue.table(class_name), name or self.rng.choice(list(COLUMNS))
        if name not in table.columns:
            table.columns[name], values = COLUMNS[name]
            for position, row in enumerate(table.rows):
                row[name] = self.rng.choice([*values, None] if position else values)
        return AttributeRead(name)

    def add_subclass(self, name, parent, where=None, newable=True):
        self.case.classes[name] = Class(extends=parent, where=where)
        if newable and not where and parent in self.newable:
            self.newable.append(name)

    def keys(self, class_name):
        table = self.catalogue.table(class_name)
        return [row["id"] for row in table.rows] if table else []

    def add_reference(self, source, name, to, stored=0, optional=False, with_inverse=True, **options):
        """Add a reference. `stored` is the probability that a row stores a key for it, or the list of the rows'
        keys.
        """
        reference = self.case.classes[source].references[name] = Reference(to, **options)
        root, choices = self.case.root(source), self.keys(to)
        if stored and choices and (table := self.catalogue.table(source)):
            reference.via = (f"{name}_id",)
            table.columns[f"{name}_id"] = _get_key_type(choices)
            for position, row in enumerate(table.rows):
                is_listed = isinstance(stored, list)
                row[f"{name}_id"] = (
                    stored[position] if is_listed else self.draw_optional(self.rng.choice(choices), stored)
                )
        links = self.catalogue.links
        links[root].setdefault(name, Link(to, bool(reference.count), optional or source != root))
        if source != root or isinstance(reference.fill, AmongFill | ConditionalFill):
            self.catalogue.uncertain.add(name)
        if reference.inverse and with_inverse:
            links[self.case.root(to)][reference.inverse] = Link(source, is_many=True)
        return reference

    def make_expression_generator(self, class_name, through=None):
        """Return a generator over everything that the class can read, or only over the slot chain `through`, such as
        "battery.launchers".
        """
        start, catalogue = TypedPath(Path(), class_name), self.catalogue
        if not through:
            multivalued_paths = catalogue.multivalued_paths(start) + catalogue.list_class_paths() * (
                self.draw_bool(0.2) and self.reads_whole_classes
            )
            paths = catalogue.list_single_valued_paths(start, self.rng.choice([0, 1, 2]))
            return ExpressionGenerator(self.rng, catalogue, paths, multivalued_paths * self.draw_bool(0.3))
        chain = Path(tuple(through.split(".")))
        paths = [
            route
            for route in catalogue.list_single_valued_paths(start, len(chain.links) + 1)
            if route.path.extends(chain)
        ]
        multivalued_paths = [route for route in catalogue.multivalued_paths(start) if route.path.extends(chain)]
        return ExpressionGenerator(self.rng, catalogue, paths or [start], multivalued_paths * (not paths))

    def add_attribute(self, class_name, through=None, states=None):
        """Add an attribute whose CPD reads along the slot chain `through`, if possible. Subclasses may override it."""
        overriders = [
            subclass
            for subclass in self.case.classes
            if class_name in self.case.get_ancestors(subclass)[1:] and self.draw_bool(0.6)
        ]
        if (
            through
            and not states
            and not overriders
            and (expressions := self.make_expression_generator(class_name, through)).multivalued_paths
            and self.draw_bool(0.5)
        ):
            term = expressions.generate_aggregate()._replace(closed=False)
            return self._register_attribute({class_name: Attribute(None, value=term.expression)}, term)
        return self.add_attribute_versions([class_name, *overriders], through, states)

    def add_attribute_versions(self, definers, through=None, states=None):
        """Add one attribute with a separate CPD in each class of `definers`."""
        states = states or self.rng.choice(_STATES)
        definitions = {definer: self._generate_definition(definer, through, states) for definer in definers}
        return self._register_attribute(definitions, Term(None, states, closed=True))

    def _generate_definition(self, class_name, through, states):
        expressions, focus = (
            self.make_expression_generator(class_name),
            self.make_expression_generator(class_name, through),
        )
        if not through or not (focus.multivalued_paths or focus.attributes):
            return generate_attribute(expressions, states)
        test = (
            focus.generate_predicate(focus.generate_aggregate())
            if focus.multivalued_paths
            else focus.generate_condition()
        )
        (*_, (_, first)), rest = (
            CpdGenerator(expressions, states).generate_cases(),
            CpdGenerator(expressions, states).generate_cases(),
        )
        return Attribute(states, ((test.expression, first), *rest[-self.rng.choice([1, 1, 2]) :]))

    def _register_attribute(self, definitions, term):
        name, root = self._names.pop(), self.case.root(next(iter(definitions)))
        for definer, definition in definitions.items():
            self.case.classes[definer].attributes[name] = definition
        self.catalogue.attributes[root][name] = term._replace(nullable=term.nullable or root not in definitions)
        return AttributeRead(name)

    def add_input(self, class_name, binders, has_default=False):
        """Add an input attribute. Each (class, reference) pair in `binders` binds it to an expression on that class."""
        domains = [term.samples for term in self.catalogue.attributes[binders[0][0]].values() if term.closed]
        states = self.rng.choice([BOOLEAN, *domains])
        values = [self._generate_bound_value(source, states) for source, _ in binders]
        definition = self._generate_definition(class_name, None, states) if has_default else Attribute(states)
        name = self._register_attribute({class_name: definition}, Term(None, states, closed=True)).name
        for (_, reference), value in zip(binders, values, strict=True):
            reference.bind[name] = value

    def _generate_bound_value(self, class_name, states):
        terms = self.catalogue.get_attribute_terms(TypedPath(Path(), class_name))
        matching_terms = [term for term in terms if term.closed and term.samples is states and not term.nullable]
        if matching_terms and self.draw_bool(0.6):
            return self.rng.choice(matching_terms).expression
        condition = self.make_expression_generator(class_name).generate_condition()
        if states is BOOLEAN:
            return coalesce_term(condition, False)
        return if_else(condition.expression, *self.rng.sample(states, 2))

    def generate_local_condition(self, class_name, plain=False):
        """Generate a condition on an attribute of the class, or on a plain column if `plain`."""
        start = TypedPath(Path(), class_name)
        if plain:
            self.add_column(class_name)
        terms = self.catalogue.get_column_terms(start) if plain else self.catalogue.get_attribute_terms(start)
        return self.make_expression_generator(class_name).generate_predicate(self.rng.choice(terms)).expression

    def generate_weight(self, source, to, styles=("equal", "plain", "uncertain", "both sides")):
        """Generate a positive weight expression for `among`, or None for the default."""
        style, candidate = self.rng.choice(styles), Path(start="candidate")
        if style == "equal":
            return None
        if style == "plain":
            return apply_operator(
                "+", 1, apply_operator("coalesce", AttributeRead(self.add_column(to, "floors").name, candidate), 1)
            )
        test = (
            ExpressionGenerator(self.rng, self.catalogue, [TypedPath(candidate, to)]).generate_condition(0).expression
        )
        if style == "both sides":
            test = apply_operator("=", test, self.generate_local_condition(source))
        return if_else(test, *self.rng.sample([Fraction(1, 2), 1, 3], 2))


def _get_key_type(keys):
    return "VARCHAR" if isinstance(keys[0], str) else "INTEGER"
