"""Generation of random well-typed expressions over the terms that are readable from one instance."""

import operator
from fractions import Fraction
from itertools import combinations, product

from oracle.catalog import Term
from oracle.expressions import Aggregate, AttributeRead, Constant, apply_operator, if_else, make_lookup
from oracle.values import BOOLEAN, Level, make_decimals

_INEQUALITIES = ("<", "<=", ">", ">=")
_COMPARISONS = ("=", "<>", *_INEQUALITIES)
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_COUNTS = (1, 2, 3)


class ExpressionGenerator:
    """Generates expressions that read along the single-valued `paths` and aggregate over `multivalued_paths`."""

    def __init__(self, rng, catalogue, paths, multivalued_paths=(), extra_terms=(), in_query=False):
        self.rng, self.catalogue, self.features = rng, catalogue, catalogue.features
        self.paths, self.extra_terms, self.in_query = paths, extra_terms, in_query
        self.attributes = [term for route in paths for term in catalogue.get_attribute_terms(route)] + list(extra_terms)
        columns = [term for route in paths for term in catalogue.get_column_terms(route)]
        self.columns = [term for term in columns if not term.rounded]
        self.shares = [term for term in columns if term.rounded]
        self._multivalued_paths = [
            multivalued_path
            for multivalued_path in multivalued_paths
            if self.features.aggregates and catalogue.get_attribute_terms(multivalued_path)
        ]

    @property
    def is_empty(self):
        return not (self.attributes or self.columns)

    @property
    def multivalued_paths(self):
        return [
            multivalued_path
            for multivalued_path in self._multivalued_paths
            if multivalued_path.target_class not in self.catalogue.aggregated
        ]

    def draw_bool(self, probability):
        return self.rng.random() < probability

    def generate_term(self):
        if self.multivalued_paths and self.draw_bool(0.35):
            return self.generate_aggregate()
        is_plain = self.columns and (not self.attributes or self.draw_bool(0.15))
        return self.rng.choice(self.columns if is_plain else self.attributes)

    def generate_condition(self, depth=1):
        if depth and self.draw_bool(0.45):
            left, right = self.generate_condition(depth - 1), self.generate_condition(0)
            return _make_boolean_term(
                apply_operator(self.rng.choice(["and", "or"]), left.expression, right.expression), left, right
            )
        if (key_comparison := self._generate_key_comparison()) and self.draw_bool(0.08):
            return key_comparison
        term = self.generate_number() if depth and self.draw_bool(0.15) else self.generate_term()
        if self.draw_bool(0.25) and (comparison := self._generate_comparison(term, self.attributes)):
            return comparison
        return self.generate_predicate(term)

    def generate_predicate(self, term):
        """Generate a condition that reads only `term`."""
        rng, subject = self.rng, term.expression
        if term.nullable and self.draw_bool(0.15):
            return _make_boolean_term(apply_operator(rng.choice(["is null", "is not null"]), subject))
        if term.kind == "boolean":
            return _make_boolean_term(apply_operator("not", subject), term) if self.draw_bool(0.3) else term
        if term.closed and self.draw_bool(0.15):
            return _make_boolean_term(
                apply_operator(rng.choice(["in", "between"]), subject, *sorted(rng.sample(term.samples, 2))), term
            )
        # Equality with what is not a state is an error, and a computed attribute's states are not known here.
        is_open = isinstance(subject, AttributeRead) and term.kind == "number" and not term.closed
        value = rng.choice(term.samples)
        bare = self.in_query and isinstance(subject, AttributeRead) and isinstance(value, Level) and self.draw_bool(0.5)
        return _make_boolean_term(
            apply_operator(rng.choice(_INEQUALITIES if is_open else _COMPARISONS), subject, Constant(value, bare)), term
        )

    def _generate_comparison(self, term, others):
        others = [other for other in others if other.expression != term.expression and _are_comparable(term, other)]
        if not others:
            return None
        other = self.rng.choice(others)
        comparison = self.rng.choice(_COMPARISONS[:2] if term.kind == "boolean" else _COMPARISONS)
        return _make_boolean_term(apply_operator(comparison, term.expression, other.expression), term, other)

    def _generate_key_comparison(self):
        """Generate an equality between the keys of two references, or None if no two have the same target class."""
        paths = [route for route in self.paths if route.path.links and self.catalogue.has_key(route)]
        pairs = [
            (first, second) for first, second in combinations(paths, 2) if first.target_class == second.target_class
        ]
        if not pairs:
            return None
        first, second = self.rng.choice(pairs)
        return Term(
            apply_operator("=", AttributeRead(None, first.path), AttributeRead(None, second.path)),
            BOOLEAN,
            first.optional or second.optional,
        )

    def generate_number(self, depth=1):
        """Generate a numeric term that has no floating-point rounding."""
        if depth and self.draw_bool(0.4):
            return self._generate_arithmetic(self.generate_number(0), self.generate_number(0))
        return self.convert_to_number(self.generate_term())

    def _generate_arithmetic(self, left, right):
        name = self.rng.choice("++-*")
        samples = {_ARITHMETIC[name](*pair) for pair in product(left.samples, right.samples)}
        expression = apply_operator(name, left.expression, right.expression)
        return Term(expression, tuple(sorted(samples)), left.nullable or right.nullable)

    def convert_to_number(self, term):
        if term.kind == "number" and not term.rounded:
            return term
        points = make_decimals("0.1", "0.2", "2.3", "3.3") if "decimal" in self.features.states else (0, 1, 3, 4)
        points = self.rng.choice([points, (0, 1, 3, 4)])
        if term.kind == "text":
            results = {state: self.rng.choice(points) for state in term.samples}
            return Term(make_lookup(term.expression, results), tuple(sorted(set(results.values()))), term.nullable)
        test = self.generate_predicate(term)
        if self.draw_bool(0.5):
            return Term(apply_operator("int", test.expression), (0, 1), test.nullable)
        pair = self.rng.sample(points, 2)
        return Term(if_else(test.expression, *pair), tuple(sorted(pair)))

    def generate_aggregate(self):
        rng, is_tree = self.rng, self.features.tree_shaped
        length = rng.choice(sorted({len(multivalued_path.path.links) for multivalued_path in self.multivalued_paths}))
        multivalued_path = rng.choice(
            [
                multivalued_path
                for multivalued_path in self.multivalued_paths
                if len(multivalued_path.path.links) == length
            ]
        )
        paths = self.catalogue.list_single_valued_paths(multivalued_path, 0 if is_tree or self.draw_bool(0.5) else 1)
        term_generator = ExpressionGenerator(rng, self.catalogue, paths, in_query=self.in_query)
        function = rng.choice(self.features.aggregates)
        outer_generator = None
        if is_tree:
            self.catalogue.aggregated.add(multivalued_path.target_class)
        elif self.draw_bool(0.35) and not self.is_empty:
            nested = (
                [other for other in self.multivalued_paths if _is_independent(other, multivalued_path)]
                if self.draw_bool(0.5)
                else []
            )
            outer_generator = _OuterExpressionGenerator(
                rng, self.catalogue, self.paths, nested, self.extra_terms, self.in_query
            )
        where = (
            term_generator._generate_term_condition(outer_generator if self.draw_bool(0.3) else None).expression
            if self.draw_bool(0.3)
            else None
        )
        argument = term_generator._generate_argument(function, multivalued_path, outer_generator)
        if argument.kind == "boolean" and function in ("min", "max"):
            function = "bool_and" if function == "min" else "bool_or"
        return _make_aggregate_term(Aggregate(function, multivalued_path.path, argument.expression, where), argument)

    def _generate_argument(self, function, multivalued_path, outer_generator):
        if function == "count":
            return (
                Term(AttributeRead(None, multivalued_path.path), _COUNTS)
                if self.draw_bool(0.4)
                else self.generate_term()
            )
        if function in ("count_if", "bool_or", "bool_and"):
            return self._generate_term_condition(outer_generator)
        if self.features.tree_shaped:
            term = self.rng.choice(self.attributes)
            needs_number = (term.kind, function) in (("text", "sum"), ("text", "avg"), ("boolean", "median"))
            return self.convert_to_number(term) if needs_number else term
        term = self.generate_term()
        is_ranked = function in ("min", "max", "mode") or (function == "median" and term.kind == "text")
        if is_ranked and term.kind != "boolean" and not outer_generator:
            return term
        return (
            self._generate_arithmetic(self.convert_to_number(term), outer_generator.generate_number(0))
            if outer_generator
            else self.convert_to_number(term)
        )

    def _generate_term_condition(self, outer_generator):
        """Generate a condition on an aggregate's term, which may also read the owner through `outer_generator`."""
        if not outer_generator:
            return self.generate_condition(depth=int(self.draw_bool(0.4)))
        if comparison := self._generate_comparison(
            self.generate_term(), [outer_generator.generate_term(), outer_generator.generate_term()]
        ):
            return comparison
        left, right = self.generate_condition(0), outer_generator.generate_condition(0)
        return _make_boolean_term(
            apply_operator(self.rng.choice(["and", "or"]), left.expression, right.expression), left, right
        )

    def generate_score(self):
        """Generate a non-NULL numeric expression in [-2, 2] for use in a CPD."""
        term = self.generate_term()
        number = (
            self.generate_number()
            if self.draw_bool(0.3)
            else term
            if term.kind == "number"
            else self.convert_to_number(term)
        )
        expression = coalesce_term(number, self.rng.choice([0, 1]))
        if not number.closed:
            expression = apply_operator("greatest", -4, apply_operator("least", 4, expression))
        return apply_operator("*", Fraction(self.rng.choice([-5, -3, 2, 4, 5]), 10), expression)


class _OuterExpressionGenerator(ExpressionGenerator):
    """Generates the owner's terms inside an aggregate. Its aggregates contain no further aggregates."""

    def generate_term(self):
        if not self.multivalued_paths or self.draw_bool(0.3):
            return ExpressionGenerator(self.rng, self.catalogue, self.paths, (), self.extra_terms).generate_term()
        return ExpressionGenerator(
            self.rng, self.catalogue, [], self.multivalued_paths, in_query=self.in_query
        ).generate_aggregate()


def _is_independent(inner, outer):
    """Return whether the nested aggregate `inner` unambiguously ranges over all its paths, not only those through the
    term of `outer`.
    """
    if inner.path == outer.path:
        return True
    return inner.multivalued_steps == outer.multivalued_steps == 1


def _make_boolean_term(expression, *operands):
    return Term(expression, BOOLEAN, any(operand.nullable for operand in operands))


def _are_comparable(first, second):
    return first.kind == second.kind and (first.kind != "text" or first.samples == second.samples)


def _make_aggregate_term(aggregate, argument):
    function, samples = aggregate.function, argument.samples
    if function in ("count", "count_if"):
        return Term(aggregate, _COUNTS)
    if function in ("bool_or", "bool_and"):
        return Term(aggregate, BOOLEAN)
    if function == "sum":
        return Term(aggregate, tuple(sorted({*samples, *map(sum, product(samples, samples))})))
    if function in ("avg", "median") and argument.kind == "number":
        midpoints = {Fraction(first + second, 2) for first, second in product(samples, samples)}
        return Term(aggregate, tuple(sorted(midpoints)), nullable=True, rounded=True)
    return Term(aggregate, samples, nullable=True, rounded=argument.rounded)


def coalesce_term(term, default):
    return apply_operator("coalesce", term.expression, default) if term.nullable else term.expression
