"""Logarithms of expressions, rewritten so that they neither overflow nor cancel in the tails."""

from prmdb.density.expressions import ONE, ZERO, Expression, apply_operator


def build_log(value: Expression) -> Expression:
    """Return log(`value`), with its factors of the form exp(x) and sigmoid(x) kept in log space."""
    if (log_odds := find_log_odds(value)) is not None:
        return -apply_operator("softplus", -log_odds)
    if value.operator in ("multiply", "divide") and any(map(_is_positive, value.operands)):
        left, right = map(build_log, value.operands)
        return left + right if value.operator == "multiply" else left - right
    if value.operator == "where":
        return apply_operator("where", value.operands[0], *map(build_log, value.operands[1:]))
    return apply_operator("log", value)


def find_log_odds(value: Expression) -> Expression | None:
    """Return x if `value` is one of the usual spellings of sigmoid(x), and otherwise None."""
    if value.operator == "sigmoid":
        return value.operands[0]
    if value.operator == "subtract" and value.operands[0] is ONE:
        complement_log_odds = find_log_odds(value.operands[1])
        return complement_log_odds and -complement_log_odds
    if value.operator == "divide" and value.operands[1].operator == "add":
        numerator, terms = value.operands[0], value.operands[1].operands
        exponents = [
            ZERO if term is ONE else term.operands[0] for term in terms if term is ONE or term.operator == "exp"
        ]
        if numerator in terms and len(exponents) == 2:
            return exponents[terms.index(numerator)] - exponents[1 - terms.index(numerator)]
    return None


def multiply_by_log(count: Expression, log_value: Expression) -> Expression:
    """Return `count * log_value`, which is 0 for a `count` of 0 even if `log_value` is minus infinity."""
    if not _may_be_infinite(log_value):
        return count * log_value
    return apply_operator("where", apply_operator("equal", count, 0), 0, count * log_value)


def _is_positive(value: Expression) -> bool:
    if value.operator in ("multiply", "divide"):
        return all(map(_is_positive, value.operands))
    return value.operator == "exp" or (value.is_constant and value.value > 0) or find_log_odds(value) is not None


def _may_be_infinite(log_value: Expression) -> bool:
    if log_value.operator in ("add", "subtract", "negate", "where"):
        return any(map(_may_be_infinite, log_value.operands))
    return log_value.operator == "log" or (log_value.is_constant and abs(log_value.value) == float("inf"))
