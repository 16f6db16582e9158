"""Lazy enumeration: a variable is assigned only when it is read, and only to values of positive probability."""


class UnassignedVariableError(Exception):
    """Raised on reading a variable that has no value yet. Its argument is the variable."""


class BudgetExceededError(Exception):
    pass


class World(dict):
    def __missing__(self, variable):
        raise UnassignedVariableError(variable)


class LazyDecisionTree:
    """A function of a world, as a decision tree that is expanded on demand. Each node has a `required_variable` or a
    `result`.
    """

    def __init__(self, function, known=()):
        self._function, self._known, self._branches = function, World(known), {}
        try:
            self.required_variable, self.result = None, function(self._known)
        except UnassignedVariableError as unknown:
            (self.required_variable,) = unknown.args

    def get_branch(self, value):
        if value not in self._branches:
            self._branches[value] = LazyDecisionTree(self._function, self._known | {self.required_variable: value})
        return self._branches[value]


class LazyEnumerator:
    """A depth-first enumerator of partial worlds.

    `outcomes(variable, world)` lists a variable's values with their probabilities, and `order_outcomes` orders them.
    Assigning more than `budget` values in total raises `BudgetExceededError`.
    """

    def __init__(self, outcomes, budget, order_outcomes=iter):
        self._outcomes, self.budget, self._order_outcomes = outcomes, budget, order_outcomes
        self._trees = {}

    def enumerate_results(self, tree, world, weight):
        """Yield (result, extended world, weight) for each extension of `world` that determines the result of `tree`."""
        while tree.required_variable in world:
            tree = tree.get_branch(world[tree.required_variable])
        if tree.required_variable is None:
            yield tree.result, world, weight
            return
        for outcomes, parents, parents_weight in self.enumerate_results(
            self._get_outcome_tree(tree.required_variable), world, weight
        ):
            for value, probability in self._order_outcomes(outcomes):
                self.budget -= 1
                if self.budget < 0:
                    raise BudgetExceededError
                yield from self.enumerate_results(
                    tree.get_branch(value), parents | {tree.required_variable: value}, parents_weight * probability
                )

    def enumerate_worlds(self, conditions, world=None, weight=1.0):
        """Yield each extension of `world` in which all `conditions` are true, with its weight."""
        if not conditions:
            yield world or {}, weight
            return
        for holds, extended, extended_weight in self.enumerate_results(conditions[0], world or {}, weight):
            if holds:
                yield from self.enumerate_worlds(conditions[1:], extended, extended_weight)

    def _get_outcome_tree(self, variable):
        if variable not in self._trees:
            self._trees[variable] = LazyDecisionTree(
                lambda world: [outcome for outcome in self._outcomes(variable, world) if outcome[1]]
            )
        return self._trees[variable]
