"""O3PRM probability formulas: constant-folded to numbers, or translated to SQL if they read a parameter."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from lark import Token

from prmdb.errors import ModelError, suggest_name
from prmdb.exchange import limits
from prmdb.exchange.o3prm.syntax import O3Module
from prmdb.exchange.o3prm.types import parse_finite_number
from prmdb.exchange.text import parse_with_grammar

# As in aGrUM, a sign binds more tightly than `^`.
_GRAMMAR = r"""
?start: sum
?sum: product | sum (PLUS | MINUS) product -> operation
?product: power | product (TIMES | OVER) power -> operation
?power: signed | signed POWER power -> operation
?signed: atom | (PLUS | MINUS) signed -> sign
?atom: NUMBER | NAME | "(" sum ")" | NAME "(" sum ("," sum)* ")" -> call
PLUS: "+"
MINUS: "-"
TIMES: "*"
OVER: "/"
POWER: "^"
NAME: /[A-Za-z_][A-Za-z0-9_]*/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
%ignore /\s+/
"""
_OPERATORS: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"exp": math.exp, "ln": math.log, "sqrt": math.sqrt, "pow": math.pow}
_FUNCTION_ALIASES = {"log": "ln", "^": "pow"}

FormulaValue = float | str


def read_formula(token: Token, parameter_sql: Mapping[str, str], module: O3Module) -> FormulaValue:
    """Return the value of the formula `token`, or SQL if it reads a parameter. `parameter_sql` maps parameter names to
    SQL.
    """
    if token.type == "NUMBER":
        return parse_finite_number(token, module)
    location = module.get_location(token)

    def evaluate_tree(tree: Any, depth: int) -> FormulaValue:
        limits.check_limit(limits.MAX_DEPTH, depth, "levels of operators in a formula", location)
        if isinstance(tree, Token):
            if tree.type == "NAME" and tree not in parameter_sql:
                raise ModelError(location, f"there is no parameter {tree}", suggest_name(tree, parameter_sql))
            return parameter_sql[tree] if tree.type == "NAME" else _evaluate_finite(float, [tree], location)
        children = list(tree.children)
        name = children.pop(tree.data == "operation")
        operands = [evaluate_tree(child, depth + 1) for child in children]
        return _apply_function(
            _FUNCTION_ALIASES.get(name, name), [0.0, *operands] if tree.data == "sign" else operands, location
        )

    return evaluate_tree(parse_with_grammar(_GRAMMAR, token[1:-1], module.file_name, token.line or 1), 0)


def _apply_function(name: str, operands: list[FormulaValue], location: str) -> FormulaValue:
    if not (function := _OPERATORS.get(name) or _FUNCTIONS.get(name)):
        raise ModelError(location, f"there is no function {name}", suggest_name(name, [*_FUNCTIONS, "log"]))
    if len(operands) != (arity := 2 if name in (*_OPERATORS, "pow") else 1):
        raise ModelError(location, f"{name} takes {arity} arguments, got {len(operands)}", f"pass exactly {arity}")
    if all(isinstance(operand, float) for operand in operands):
        return _evaluate_finite(function, operands, location)
    return f"({operands[0]} {name} {operands[1]})" if name in _OPERATORS else f"{name}({', '.join(map(str, operands))})"


def _evaluate_finite(function: Callable[..., float], operands: list[Any], location: str) -> float:
    try:
        if math.isfinite(result := function(*operands)):
            return result
    except ArithmeticError, ValueError:
        pass
    raise ModelError(location, "the formula has no finite value", "correct it")
