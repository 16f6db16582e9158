"""Generation of random CPDs that are valid for every parent configuration, reachable or not."""

from fractions import Fraction
from itertools import pairwise, product

from oracle.case import Table
from oracle.catalog import Term
from oracle.distributions import Bernoulli, Categorical, OrderedLogit, Poisson, StoredCpt, WeightFunction
from oracle.expressions import Constant, Parameter, apply_operator, if_else
from oracle.random_expressions import coalesce_term
from oracle.values import BOOLEAN, choose_sql_type, to_cell


def generate_probabilities(rng, count, hard_zeros):
    """Return `count` random multiples of 1/20 that sum to 1. Some may be zero if `hard_zeros`."""
    if hard_zeros and rng.random() < 0.25:
        rest = generate_probabilities(rng, count - 1, hard_zeros) if count > 2 else [Fraction(1)]
        return rng.sample([Fraction(0), *rest], count)
    cuts = sorted(rng.sample(range(1, 20), count - 1))
    return [Fraction(high - low, 20) for low, high in pairwise([0, *cuts, 20])]


class CpdGenerator:
    """Generates CPDs over `states`, whose parents are drawn from `expressions`."""

    def __init__(self, expressions, states):
        self.expressions, self.states = expressions, states
        self.rng, self.features, self.case = expressions.rng, expressions.features, expressions.catalogue.case
        self.value_type = Term(None, states).kind

    def generate_cases(self):
        condition_count = 0 if self.expressions.is_empty else self.rng.choice([0, 1, 1, 2])
        tests = [self.expressions.generate_condition().expression for _ in range(condition_count)]
        return tuple((test, self._generate_distribution(is_only=not tests)) for test in [*tests, None])

    def _generate_distribution(self, is_only):
        if self.expressions.is_empty or (not is_only and self.expressions.draw_bool(0.65)):
            return self._generate_constant_distribution()
        factories = {
            "by_state": self._generate_categorical,
            "weights": self._generate_weights,
            "stored": self._generate_stored_cpt,
        }
        if self.value_type == "boolean":
            factories["chance"] = lambda: Bernoulli(self._generate_probability())
        else:
            factories["ordered_logit"] = self._generate_ordered_logit
        names = [name for name in factories if name in self.features.distributions]
        is_count = self.value_type == "number" and self.states == tuple(range(len(self.states)))
        if is_count and is_only and "poisson" in self.features.distributions and self.expressions.draw_bool(0.5):
            return Poisson(apply_operator("exp", apply_operator("/", self._generate_score(), 2)))
        return factories[self.rng.choice(names)]() if names else self._generate_constant_distribution()

    def _generate_probabilities(self, parts):
        return generate_probabilities(self.rng, parts, self.features.hard_zeros)

    def _make_number(self, value):
        if not self.features.parameters or not self.expressions.draw_bool(0.3):
            return Constant(value)
        name = f"theta{len(self.case.parameters)}"
        self.case.parameters[name] = value
        return Parameter(name)

    def _map_states(self, values):
        """Map the states to `values` in random order, omitting some of the zeros."""
        pairs = self.rng.sample(list(zip(self.states, values, strict=True)), len(values))
        return {state: value for state, value in pairs if value != Constant(0) or self.expressions.draw_bool(0.5)}

    def _generate_constant_distribution(self):
        if self.value_type == "boolean" and self.expressions.draw_bool(0.8):
            return Bernoulli(self._make_number(self._generate_probabilities(2)[0]))
        return Categorical(
            self._map_states([Constant(probability) for probability in self._generate_probabilities(len(self.states))])
        )

    def _generate_score(self):
        return apply_operator(
            "+", self.expressions.generate_score(), self._make_number(Fraction(self.rng.randint(-5, 5), 10))
        )

    def _generate_probability(self):
        if self.expressions.shares and self.expressions.draw_bool(0.3):
            return coalesce_term(self.rng.choice(self.expressions.shares), Fraction(1, 2))
        if self.expressions.draw_bool(0.5):
            return apply_operator("/", 1, apply_operator("+", 1, apply_operator("exp", self._generate_score())))
        return if_else(
            self.expressions.generate_condition().expression,
            *(self._make_number(self._generate_probabilities(2)[0]) for _ in range(2)),
        )

    def _generate_categorical(self):
        first = self._generate_probability()
        probabilities = self._generate_probabilities(len(self.states) - 1) if len(self.states) > 2 else [1]
        return Categorical(
            self._map_states(
                [
                    first,
                    *(apply_operator("*", probability, apply_operator("-", 1, first)) for probability in probabilities),
                ]
            )
        )

    def _generate_weights(self):
        state = Parameter("state")
        if self.value_type == "number" and self.expressions.draw_bool(0.6):
            return WeightFunction(
                apply_operator(
                    "exp",
                    apply_operator(
                        "/", apply_operator("pow", apply_operator("-", state, self._generate_score()), 2), -6
                    ),
                )
            )
        matching_terms = [
            term for term in self.expressions.attributes if term.kind == self.value_type and term.samples == self.states
        ]
        if matching_terms and self.expressions.draw_bool(0.6):
            comparison = "=" if self.value_type == "boolean" else self.rng.choice(["=", ">="])
            return WeightFunction(
                if_else(apply_operator(comparison, state, self.rng.choice(matching_terms).expression), 4, 1)
            )
        weights = [
            self._make_number(20 * probability) for probability in self._generate_probabilities(len(self.states))
        ]
        weights[self.rng.randrange(len(weights))] = apply_operator("exp", self._generate_score())
        return Categorical(self._map_states(weights), is_weights=True)

    def _generate_ordered_logit(self):
        cuts = sorted(self.rng.sample(range(-3, 4), len(self.states) - 1))
        return OrderedLogit(self._generate_score(), tuple(self._make_number(Fraction(cut, 2)) for cut in cuts))

    def _generate_stored_cpt(self):
        parents = {
            column: self._generate_cpt_parent() for column in ("first_cause", "other_cause")[: self.rng.randint(1, 2)]
        }
        rows = [
            dict(
                zip(
                    [*parents, "state", "probability"],
                    [*map(to_cell, parent_values), to_cell(state), probability],
                    strict=True,
                )
            )
            for parent_values in product(*(parent.samples for parent in parents.values()))
            for state, probability in zip(self.states, self._generate_probabilities(len(self.states)), strict=True)
        ]
        self.rng.shuffle(rows)
        columns = {column: choose_sql_type(self.rng, parent.samples) for column, parent in parents.items()}
        name = f"chances{len(self.case.tables)}"
        self.case.tables[name] = Table(
            columns | {"state": choose_sql_type(self.rng, self.states), "probability": "DOUBLE"}, rows
        )
        return StoredCpt(name, {column: parent.expression for column, parent in parents.items()})

    def _generate_cpt_parent(self):
        term = self.expressions.generate_term()
        return (
            term
            if term.closed and not term.nullable
            else Term(coalesce_term(self.expressions.generate_predicate(term), False), BOOLEAN)
        )
