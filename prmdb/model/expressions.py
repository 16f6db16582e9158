"""Parses a scalar SQL expression over dotted names into a `ParsedExpression`.

Where sqlglot's grammar may differ from DuckDB's, the result is verified with DuckDB's parser.
"""

from collections.abc import Sequence

from sqlglot import exp
from sqlglot.errors import ParseError
from sqlglot.tokens import Token, TokenType

from prmdb.errors import ModelError, PrmdbError
from prmdb.model.fast_expressions import try_parse_fast
from prmdb.model.functions import AGGREGATES, CLASS_SQL_FIX
from prmdb.model.names import NameMasker
from prmdb.model.operator_chains import CHAIN_OPERATORS
from prmdb.model.spec import ParsedExpression
from prmdb.model.tokens import PARSER_INTERNAL_ERRORS, TokenizedSql, format_excerpt
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.parser import NormalizedParser, StrictDuckdbParser
from prmdb_sql.syntax import SqlSyntaxError, is_equivalent, normalize_query

_SYNTAX_FIX = "write DuckDB's SQL, with texts in 'single quotes' and unusual names in \"double quotes\""
_NON_SCALAR_TYPES = (exp.Column, exp.Placeholder, exp.Star, exp.Alias, exp.Query, exp.Lambda, exp.Window, exp.AggFunc)
_MODIFIERS = (exp.Order, exp.Limit, exp.Distinct, exp.IgnoreNulls, exp.RespectNulls, exp.WithinGroup, exp.Comprehension)
_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE)
_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Neg)
_OPERATORS = (*_COMPARISONS, *_ARITHMETIC, exp.Is, exp.In, exp.Cast)
_UNAMBIGUOUS_TYPES = {
    *_ARITHMETIC,
    *(exp.And, exp.Or, exp.Case, exp.If, exp.Paren, exp.Anonymous, exp.Cast, exp.Filter, exp.Where),
    *(exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null),
}


def parse_expression(text: str, location: str, error_type: type[PrmdbError] = ModelError) -> ParsedExpression:
    """Parse `text`, raising `error_type` at `location` if it is invalid.

    Each distinct dotted name becomes one placeholder, and each ordinary function call an `exp.Anonymous`.
    """
    return try_parse_fast(text, location) or parse_general_expression(text, location, error_type)


def parse_general_expression(text: str, location: str, error_type: type[PrmdbError] = ModelError) -> ParsedExpression:
    """Parse `text` with sqlglot, without the fast path of `parse_expression`."""
    source = TokenizedSql(text, location, error_type)
    if not source.tokens:
        raise error_type(location, "the expression is empty", "write a number, a name or a formula")
    masker = NameMasker(source)
    parsed = _parse_tokens(source, masker.tokens)
    grouped = source.limit_depth(parsed)
    chains = {word: chain for chain, word in masker.chains.items()}
    tree = _unmask_names(grouped, masker)
    if not all(map(_is_unambiguous, parsed.walk())) and (corrected := _correct_parse(parsed, masker)):
        tree = _unmask_names(corrected, masker, is_normalized=True)
    if {placeholder.name for placeholder in tree.find_all(exp.Placeholder)} != chains.keys():
        raise source.make_error("a name is in a position where SQL does not accept a value", _SYNTAX_FIX)
    return ParsedExpression(tree, chains, text.strip(), location)


def is_aggregate(node: SqlExpr) -> bool:
    return isinstance(node, exp.Filter) or (isinstance(node, exp.Anonymous) and node.name in AGGREGATES)


def _is_unambiguous(node: SqlExpr) -> bool:
    """Return whether sqlglot is known to parse `node` as DuckDB does, so that verification can be skipped."""
    if isinstance(node, exp.DataType):
        return node.is_type("int", "bigint", "double", "boolean", "date") and not node.expressions
    if isinstance(node, exp.Is | exp.In):
        is_basic = isinstance(node.expression, exp.Null) or bool(node.expressions)
        return is_basic and not isinstance(node.parent, _OPERATORS)
    if isinstance(node, (*_COMPARISONS, exp.Not)):
        return not isinstance(node.parent, _OPERATORS)
    return type(node) in _UNAMBIGUOUS_TYPES


def _correct_parse(parsed: SqlExpr, masker: NameMasker) -> SqlExpr | None:
    """Return the tree that DuckDB's parser gives, or None if `parsed` already agrees with it."""
    source = masker.source
    original_tokens = set(map(id, source.tokens))
    text = source.replace_tokens((token, token.text) for token in masker.tokens if id(token) not in original_tokens)
    query = f"SELECT ({text}\n)"
    try:
        if all(
            is_equivalent(query, f"SELECT {build.render(tree)}") for tree in (parsed, _parenthesize_operands(parsed))
        ):
            return None
    except RecursionError:
        raise source.make_error("the nesting is too deep", "group the terms in parentheses") from None
    except SqlSyntaxError:
        raise source.make_error("a syntax error", _SYNTAX_FIX) from None
    normalized = TokenizedSql(normalize_query(query).removeprefix("SELECT "), source.location, source.error_type)
    for index in normalized.closing_indices:
        if normalized.get_token_type(index) == TokenType.L_PAREN and normalized.is_name(index - 1):
            normalized.get_token(normalized.closing_indices[index]).comments.append(exp.SQLGLOT_ANONYMOUS)
    corrected = _parse_tokens(normalized, normalized.tokens, NormalizedParser)
    if not is_equivalent(f"SELECT {normalized.text}", f"SELECT {build.render(corrected)}"):
        raise source.make_error(
            "syntax whose meaning cannot be preserved", "write it with function calls and parentheses"
        )
    return corrected


def _parenthesize_operands(tree: SqlExpr) -> SqlExpr:
    """Make the structure of `tree` explicit, since equal text does not imply equal operator precedence."""
    tree = tree.copy()
    for node in list(tree.find_all(exp.Binary, exp.Not, exp.Neg, exp.In, exp.Between)):
        is_operand = isinstance(node.parent, exp.Binary | exp.Unary | exp.In | exp.Between | exp.AtTimeZone)
        # A chain of one operator is left-associative in both grammars, and parentheses would make it too deep.
        is_chain = isinstance(node, CHAIN_OPERATORS) and type(node.parent) is type(node) and node.arg_key == "this"
        if is_operand and not is_chain and not isinstance(node.parent, exp.Escape | exp.Paren):
            node.replace(parentheses := exp.Paren())
            parentheses.set("this", node)
    return tree


def _parse_tokens(
    source: TokenizedSql, tokens: Sequence[Token], parser_type: type[StrictDuckdbParser] = StrictDuckdbParser
) -> SqlExpr:
    try:
        (tree,) = parser_type().parse_into(exp.Condition, list(tokens), source.text)
    except ParseError as error:
        if isinstance(error.__cause__, RecursionError):
            raise source.make_error("the nesting is too deep", "split it into smaller expressions") from None
        error_text = error.errors[0]["highlight"] if error.errors else ""
        raise source.make_error(
            f"a syntax error near {format_excerpt(error_text)}" if error_text else "a syntax error", _SYNTAX_FIX
        ) from None
    except PARSER_INTERNAL_ERRORS:
        tree = None
    if tree is None:
        raise source.make_error("a syntax error", _SYNTAX_FIX)
    return tree


def _unmask_names(tree: SqlExpr, masker: NameMasker, is_normalized: bool = False) -> SqlExpr:
    """Return `tree` with placeholders for masked chains and the original function names. Reject unsupported syntax."""
    source, chain_words = masker.source, set(masker.chains.values())

    def unmask_node(node: SqlExpr) -> SqlExpr | None:
        if isinstance(node, exp.Column) and len(node.parts) == 1 and node.name in chain_words:
            return exp.Placeholder(this=node.name)
        if isinstance(node, exp.Anonymous) and node.name in masker.functions:
            arguments = [build.rewrite_tree(argument, unmask_node) for argument in node.expressions]
            return _build_call(source, masker.functions[node.name], arguments)
        if isinstance(node, exp.Anonymous) and is_normalized:
            arguments = [build.rewrite_tree(argument, unmask_node) for argument in node.expressions]
            return exp.Anonymous(this=node.this, expressions=arguments)
        if isinstance(node, exp.Filter) and masker.functions.get(node.this.name) not in AGGREGATES:
            raise source.make_error(
                "FILTER follows no aggregate", "write it as in count(marks) FILTER (WHERE marks.late)"
            )
        if isinstance(node, exp.Concat):
            raise source.make_error("two string literals are adjacent", "put a comma or `||` between them")
        if isinstance(node, exp.Tuple) and not node.expressions:
            raise source.make_error("empty parentheses", "put an expression between `(` and `)`, or remove them")
        if isinstance(node, exp.In) and not (node.expressions or node.args.get("field")):
            raise source.make_error("IN has no values", "list them, as in grade IN ('A', 'B')")
        if isinstance(node, exp.Literal) and node.is_number and node.name[-1] not in "0123456789.":
            raise source.make_error(f"{node.name} is not a number", _SYNTAX_FIX)
        if isinstance(node, exp.Not) and isinstance(node.parent, exp.Predicate):
            # `a NOT IN (…) = b` is rendered with a leading NOT, which would then also apply to `= b`.
            return exp.Paren(this=exp.Not(this=build.rewrite_tree(node.this, unmask_node)))
        if isinstance(node, _MODIFIERS):
            raise source.make_error("a clause that an expression cannot hold", f"remove it, or {CLASS_SQL_FIX}")
        if isinstance(node, (*_NON_SCALAR_TYPES, exp.Anonymous)):
            raise source.make_error("a syntax error", _SYNTAX_FIX)
        return None

    return build.rewrite_tree(tree, unmask_node)


def _build_call(source: TokenizedSql, name: str, arguments: Sequence[SqlExpr]) -> SqlExpr:
    if name in AGGREGATES and len(arguments) != 1:
        variadic_function = {"min": "least", "max": "greatest"}.get(name) if arguments else None
        fix = (
            f"to compare values, use {variadic_function}(…)"
            if variadic_function
            else f"write it as in {name}(registration.x)"
        )
        raise source.make_error(f"the aggregate {name}() takes one argument, not {len(arguments)}", fix)
    if name != "if":
        return build.call(name, *arguments)
    if len(arguments) != 3:
        raise source.make_error(
            f"if() takes three arguments, not {len(arguments)}", "write if(condition, then, otherwise)"
        )
    return build.case([(arguments[0], arguments[1])], arguments[2])
