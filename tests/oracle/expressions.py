"""Expression trees that can be formatted in the model language and evaluated in plain Python.

`str(expression)` returns the source text. `expression.ground(scope)` resolves every slot chain from one instance and
returns a function from a world (a dict from variables to values) to the expression's value.
"""

import math
import operator
import statistics
from dataclasses import dataclass
from fractions import Fraction

from oracle.values import format_literal, format_token, to_cell


@dataclass(frozen=True)
class Path:
    """A slot chain that starts at the owner, at one instance (`start` and `key`), or at a whole class (`start`
    alone).
    """

    links: tuple = ()
    start: str | None = None
    key: tuple | None = None

    def append_links(self, *links):
        return Path((*self.links, *links), self.start, self.key)

    def extends(self, other):
        return (self.start, self.key, self.links[: len(other.links)]) == (other.start, other.key, other.links)

    def format_parts(self):
        key = "" if self.key is None else f"[{', '.join(map(format_token, self.key))}]"
        return [self.start + key, *self.links] if self.start else list(self.links)


@dataclass(frozen=True)
class Constant:
    value: object
    bare: bool = False

    def __str__(self):
        return format_token(self.value) if self.bare else format_literal(self.value)

    def ground(self, scope):
        return lambda world: self.value


@dataclass(frozen=True)
class Parameter:
    """A parameter of the model, or `state` inside `weights`."""

    name: str

    def __str__(self):
        return self.name

    def ground(self, scope):
        return Constant(scope.parameters[self.name]).ground(scope)


@dataclass(frozen=True)
class AttributeRead:
    """The attribute or plain column `name` at the end of `path`. If `name` is None, the key of the instance there."""

    name: str | None
    path: Path = Path()

    @classmethod
    def of(cls, start, key, name):
        """Build `Student[jane].smart`, or `Student.smart` if `key` is None."""
        return cls(name, Path((), start, key))

    def __str__(self):
        return ".".join(self.path.format_parts() + ([self.name] if self.name else []))

    def ground(self, scope):
        return scope.make_reader(self.path, self.name)


def _propagate_nulls(function):
    return lambda *values: None if any(value is None for value in values) else function(*values)


def _skip_nulls(function):
    return lambda *values: function((value for value in values if value is not None), default=None)


def _make_connective(dominant_value):
    """Return three-valued AND if `dominant_value` is False, or OR if it is True."""

    def combine_operands(left, right):
        if left is dominant_value or right is dominant_value:
            return dominant_value
        return None if left is None or right is None else not dominant_value

    return combine_operands


def _divide_exactly(numerator, denominator):
    return numerator / denominator if isinstance(numerator, float) else Fraction(numerator) / denominator


_OPERATORS = {
    "=": ("{} = {}", _propagate_nulls(operator.eq)),
    "<>": ("{} <> {}", _propagate_nulls(operator.ne)),
    "<": ("{} < {}", _propagate_nulls(operator.lt)),
    "<=": ("{} <= {}", _propagate_nulls(operator.le)),
    ">": ("{} > {}", _propagate_nulls(operator.gt)),
    ">=": ("{} >= {}", _propagate_nulls(operator.ge)),
    "+": ("{} + {}", _propagate_nulls(operator.add)),
    "-": ("{} - {}", _propagate_nulls(operator.sub)),
    "*": ("{} * {}", _propagate_nulls(operator.mul)),
    "/": ("{} / {}", _propagate_nulls(_divide_exactly)),
    "and": ("{} AND {}", _make_connective(False)),
    "or": ("{} OR {}", _make_connective(True)),
    "not": ("NOT {}", _propagate_nulls(operator.not_)),
    "is null": ("{} IS NULL", lambda value: value is None),
    "is not null": ("{} IS NOT NULL", lambda value: value is not None),
    # These two take constants after their first operand, so only that one can be NULL.
    "in": ("{} IN ({}, {})", _propagate_nulls(lambda value, *choices: value in choices)),
    "between": ("{} BETWEEN {} AND {}", _propagate_nulls(lambda value, low, high: low <= value <= high)),
    "int": ("{}::INT", _propagate_nulls(int)),
}
_FUNCTIONS = {
    "abs": _propagate_nulls(abs),
    "exp": _propagate_nulls(math.exp),
    "pow": _propagate_nulls(pow),
    "least": _skip_nulls(min),
    "greatest": _skip_nulls(max),
    "coalesce": lambda first, second: second if first is None else first,
    # A joint query is formatted as a call with an empty function name.
    "": lambda *values: values,
}


@dataclass(frozen=True)
class Operation:
    """An operator or scalar function applied to operands."""

    name: str
    operands: tuple

    def __str__(self):
        if self.name in _FUNCTIONS:
            return f"{self.name}({', '.join(map(str, self.operands))})"
        return _OPERATORS[self.name][0].format(*map(_parenthesize_operand, self.operands))

    def ground(self, scope):
        function = _FUNCTIONS.get(self.name) or _OPERATORS[self.name][1]
        operands = [operand.ground(scope) for operand in self.operands]
        return lambda world: function(*[operand(world) for operand in operands])


def _parenthesize_operand(operand):
    return f"({operand})" if isinstance(operand, Operation) and operand.name in _OPERATORS else str(operand)


@dataclass(frozen=True)
class CaseExpression:
    """A SQL CASE. The first item of each branch is a value to match if there is a `subject`, and a condition
    otherwise.
    """

    branches: tuple
    otherwise: object = None
    subject: object = None

    def __str__(self):
        subject = f" {_parenthesize_operand(self.subject)}" if self.subject else ""
        branches = "".join(f" WHEN {test} THEN {result}" for test, result in self.branches)
        return f"CASE{subject}{branches}{f' ELSE {self.otherwise}' if self.otherwise else ''} END"

    def ground(self, scope):
        branches = [
            ((apply_operator("=", self.subject, test) if self.subject else test).ground(scope), result.ground(scope))
            for test, result in self.branches
        ]
        otherwise = (self.otherwise or Constant(None)).ground(scope)
        return lambda world: next((result for test, result in branches if test(world)), otherwise)(world)


def _compute_median(values):
    if isinstance(to_cell(values[0]), str):
        return statistics.median_low(values)
    return Fraction(statistics.median_low(values) + statistics.median_high(values), 2)


def _return_null_if_empty(function):
    return lambda values: function(values) if values else None


AGGREGATES = {
    "count": len,
    "count_if": lambda values: values.count(True),
    "sum": sum,
    "avg": _return_null_if_empty(lambda values: Fraction(sum(values), len(values))),
    "min": _return_null_if_empty(min),
    "max": _return_null_if_empty(max),
    "median": _return_null_if_empty(_compute_median),
    "mode": _return_null_if_empty(lambda values: min(statistics.multimode(values))),
    "bool_or": any,
    "bool_and": all,
}


@dataclass(frozen=True)
class Aggregate:
    """An aggregate with one term per path along the multi-valued slot chain `over`. NULL terms are skipped."""

    function: str
    over: Path
    argument: object
    where: object = None

    def __str__(self):
        return f"{self.function}({self.argument})" + (f" FILTER (WHERE {self.where})" if self.where else "")

    def ground(self, scope):
        function = AGGREGATES[self.function]
        terms = [
            (self.argument.ground(inner), (self.where or Constant(True)).ground(inner))
            for inner in scope.make_term_scopes(self.over)
        ]

        def evaluate_aggregate(world):
            values = [argument(world) for argument, where in terms if where(world)]
            return function([value for value in values if value is not None])

        return evaluate_aggregate


def to_expression(operand):
    return operand if hasattr(operand, "ground") else Constant(operand)


def apply_operator(name, *operands):
    return Operation(name, tuple(map(to_expression, operands)))


def make_joint(*operands):
    return apply_operator("", *operands)


def if_else(condition, then, otherwise):
    return CaseExpression(((condition, to_expression(then)),), to_expression(otherwise))


def make_lookup(subject, results):
    return CaseExpression(
        tuple((Constant(value), to_expression(result)) for value, result in results.items()), subject=subject
    )


def parse_chain(chain):
    *links, name = chain.split(".")
    return AttributeRead(name, Path(tuple(links)))
