"""Tabled evaluation, as in Earley's parser: each sequence of answers of a class is derived once, for all its owners.

An instance that reads only a few values from outside is independent of the rest of the world, given those values. Its
owner therefore needs only the probability of its *history*: the chains that have been read from it, with their values.
Each history is a variable, which is a polynomial in the histories of the instances inside. For a stochastic grammar the
histories are substrings, and the polynomials are those of the inside algorithm.
"""

import time
from collections import deque
from typing import Any, NamedTuple

from prmdb.budget import check_deadline, require_memory
from prmdb.engines.base import Unsupported
from prmdb.engines.tabling.members import Goal, Inputs, Instance, MemberEvaluator
from prmdb.engines.tabling.polynomials import Monomial
from prmdb.engines.tabling.rules import Chain, Rule

_STEPS_PER_CHECK = 256
# An allowance for the partial worlds that are created between two checks.
_BYTES_PER_CHECK = 2**24
# The value of a goal that is on the stack.
_IN_PROGRESS = object()

# The goals that remain to be computed, as a linked list whose head is the next one.
type _GoalStack = tuple[Goal, _GoalStack] | None


class Truncation(NamedTuple):
    """Where evaluation stops, and leaves the probability of a partial world undecided.

    Attributes:
        max_depth: The limit on nested instances, on nested requests and on the distinct answers to one request.
        min_weight: The least probability of a world's own variables.
        deadline: The `time.monotonic` value at which to raise `EvaluationTimeout`.
    """

    max_depth: int
    min_weight: float
    deadline: float


class EvaluationTimeout(Exception):
    """The chart was not complete at the deadline."""


class _UnknownGoal(Exception):
    """The evaluation needs `args[0]`, a goal that has no value yet."""


class _World(NamedTuple):
    """The `values` of the goals computed so far, their `weight`, and the history of each tabled instance."""

    values: dict[Goal, Any]
    weight: float
    histories: dict[Instance, History]


class History:
    """A sequence of answers of `root`, with the partial `worlds` that give them. `variable` is its probability."""

    def __init__(self, root: Instance, variable: int) -> None:
        self.root, self.variable = root, variable
        self.worlds: list[_World] = []
        self.requests: dict[Chain | Rule, Request] = {}


class Request:
    """The reading of `goal` after a history.

    Attributes:
        variable: The probability that the history occurs and that `goal` then has no value, because its evaluation is
            infinite or was truncated.
        depth: The number of requests that it was first made inside.
        answers: The longer history for each value of `goal`.
        consumers: The suspended tasks that resume with each answer.
    """

    def __init__(self, goal: Goal, variable: int, depth: int) -> None:
        self.goal, self.variable, self.depth = goal, variable, depth
        self.answers: dict[Any, History] = {}
        self.consumers: list[_Task] = []


class _Task(NamedTuple):
    """The evaluation of the goals on `stack` in `world`, which leads to an answer to `request`."""

    request: Request
    world: _World
    stack: _GoalStack


class Chart:
    """The histories that have a positive probability, and in `polynomials` the equation of each variable."""

    def __init__(self, evaluator: MemberEvaluator, truncation: Truncation) -> None:
        self.evaluator, self.truncation = evaluator, truncation
        self.polynomials: list[list[Monomial]] = []
        self.is_truncated = False
        self._empty_histories: dict[Inputs, History] = {}
        self._agenda: deque[_Task] = deque()
        self._step_count = 0

    def start_history(self, root: Instance) -> History:
        """Return a new history of `root` that has no answers."""
        history = History(root, self._add_variable())
        self._add_world(history, _World({}, 1.0, {}))
        return history

    def solve_request(self, history: History, rule: Rule) -> Request:
        """Return the request for `rule` after `history`, with all its answers."""
        request = self._get_request(history, rule, 0)
        while self._agenda:
            self._run_task(*self._agenda.popleft())
        return request

    def _add_variable(self) -> int:
        self.polynomials.append([])
        return len(self.polynomials) - 1

    def _add_monomial(self, variable: int, world: _World) -> None:
        self.polynomials[variable].append(
            (world.weight, tuple([history.variable for history in world.histories.values()]))
        )

    def _add_world(self, history: History, world: _World) -> None:
        history.worlds.append(world)
        self._add_monomial(history.variable, world)
        for request in history.requests.values():
            self._start_task(request, world)

    def _start_task(self, request: Request, world: _World) -> None:
        stack = None if request.goal in world.values else (request.goal, None)
        self._agenda.append(_Task(request, _World(world.values.copy(), world.weight, world.histories), stack))

    def _get_request(self, history: History, chain: Chain | Rule, depth: int) -> Request:
        if (request := history.requests.get(chain)) is None:
            request = history.requests[chain] = Request((history.root, chain), self._add_variable(), depth)
            for world in history.worlds:
                self._start_task(request, world)
        return request

    def _truncate_world(self, request: Request, world: _World) -> None:
        self.is_truncated = True
        self._add_monomial(request.variable, world)

    def _check_limits(self) -> None:
        check_deadline("evaluating generic instances")
        require_memory(_BYTES_PER_CHECK, "the recursive model", "its partial worlds", "ask about fewer attributes")
        if time.monotonic() > self.truncation.deadline:
            raise EvaluationTimeout

    def _run_task(self, request: Request, world: _World, stack: _GoalStack) -> None:
        """Compute the goals on `stack` until `request` has an answer, or until the task forks or is suspended."""
        values = world.values

        def read_goal(goal: Goal) -> Any:
            if goal not in values:
                raise _UnknownGoal(goal)
            if (value := values[goal]) is _IN_PROGRESS:
                raise Unsupported("an attribute or an input of a generic instance depends on itself")
            return value

        while stack:
            self._step_count += 1
            if not self._step_count % _STEPS_PER_CHECK:
                self._check_limits()
            goal, remaining = stack
            values[goal] = _IN_PROGRESS
            if goal[0].depth > self.truncation.max_depth or world.weight < self.truncation.min_weight:
                self._truncate_world(request, world)
                return
            try:
                if goal[0].is_tabled:
                    history = world.histories.get(goal[0]) or self._get_empty_history(
                        self.evaluator.read_inputs(goal[0], read_goal)
                    )
                    self._suspend_task(_Task(request, world, stack), history)
                    return
                outcomes = self.evaluator.compute_outcomes(goal, read_goal)
            except _UnknownGoal as unknown:
                stack = (unknown.args[0], stack)
                continue
            if len(outcomes) > 1:
                for value, probability in outcomes:
                    fork = _World(values | {goal: value}, world.weight * probability, world.histories)
                    self._agenda.append(_Task(request, fork, remaining))
                return
            values[goal], stack = outcomes[0][0], remaining
        self._add_answer(request, world)

    def _get_empty_history(self, inputs: Inputs) -> History:
        """Return the history with no answers that all tabled instances with `inputs` share."""
        if inputs not in self._empty_histories:
            self._empty_histories[inputs] = self.start_history(inputs.create_instance())
        return self._empty_histories[inputs]

    def _suspend_task(self, task: _Task, history: History) -> None:
        """Make `task` resume with each answer to its next goal, which reads a tabled instance with `history`."""
        assert task.stack
        (instance, chain), _ = task.stack
        if chain not in history.requests and task.request.depth >= self.truncation.max_depth:
            self._truncate_world(task.request, task.world)
            return
        request = self._get_request(history, chain, task.request.depth + 1)
        others = [other.variable for filler, other in task.world.histories.items() if filler is not instance]
        self.polynomials[task.request.variable].append((task.world.weight, (request.variable, *others)))
        request.consumers.append(task)
        for value, answered in request.answers.items():
            self._resume_task(task, value, answered)

    def _resume_task(self, task: _Task, value: Any, history: History) -> None:
        assert task.stack
        (goal, remaining), (values, weight, histories) = task.stack, task.world
        world = _World(values | {goal: value}, weight, histories | {goal[0]: history})
        self._agenda.append(_Task(task.request, world, remaining))

    def _add_answer(self, request: Request, world: _World) -> None:
        if (history := request.answers.get(value := world.values[request.goal])) is None:
            if len(request.answers) >= self.truncation.max_depth:
                self._truncate_world(request, world)
                return
            history = request.answers[value] = History(request.goal[0], self._add_variable())
            for consumer in request.consumers:
                self._resume_task(consumer, value, history)
        self._add_world(history, world)
