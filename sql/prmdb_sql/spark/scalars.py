"""Translating DuckDB scalar expressions to Spark SQL. Subexpressions that read no row are constant-folded by DuckDB."""

from collections.abc import Callable, Sequence
from inspect import signature

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr, call
from prmdb_sql.database import Database
from prmdb_sql.errors import StatementError
from prmdb_sql.spark import values
from prmdb_sql.spark.functions import FUNCTIONS, UNIFYING_FUNCTIONS, round_to_fifteen_digits, translate_split_length
from prmdb_sql.spark.values import NULL_TYPE, SparkValue, UnsupportedOnSparkError, get_expressions

_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ)
_AGGREGATES = ("count", "count_if", "sum", "avg", "min", "max", "median", "bool_or", "bool_and")
_ROW_DEPENDENT_NODES = (exp.Column, exp.Star, exp.Query, exp.Window, exp.AggFunc, exp.Explode, exp.Unnest)
_NODE_CLASS_NAMES = (
    "Add Sub Mul Div IntDiv Mod Neg Like Abs Exp Ln Sqrt Pow Round Floor Ceil Coalesce Greatest Least Nullif"
)
_NODE_CLASS_NAMES += " Lower Length Concat Replace Year Month Day Count Sum Avg Min Max Median"
# The calls and operators for which sqlglot has a dedicated node class.
_FUNCTION_NAMES = {getattr(exp, name): name.lower() for name in _NODE_CLASS_NAMES.split()} | {
    exp.DPipe: "||",
    exp.IsInf: "isinf",
    exp.IsNan: "isnan",
    exp.SplitPart: "split_part",
    exp.Trim: "trim",
    exp.CountIf: "count_if",
    exp.LogicalOr: "bool_or",
    exp.LogicalAnd: "bool_and",
    exp.RegexpFullMatch: "regexp_full_match",
    exp.Array: "list_value",
    exp.Explode: "unnest",
    exp.Transform: "list_transform",
}


def get_function_name(node: SqlExpr) -> str:
    """Return the lower-case DuckDB name of a function or operator `node`, or an empty string if it is not
    recognized.
    """
    if isinstance(node, exp.Trim) and node.args.get("position"):
        return ""
    return node.name.lower() if isinstance(node, exp.Anonymous) else _FUNCTION_NAMES.get(type(node), "")


def get_arguments(node: SqlExpr) -> list[SqlExpr]:
    if isinstance(node, exp.Anonymous):
        return node.expressions
    arg_values = (node.args.get(key) for key in node.arg_types)
    return [
        argument
        for arg_value in arg_values
        for argument in (arg_value if isinstance(arg_value, list) else [arg_value])
        if isinstance(argument, SqlExpr)
    ]


class ConstantEvaluator:
    """Evaluates constant expressions and type names in DuckDB, and caches the results."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._values: dict[str, SparkValue] = {}
        self._types: dict[str, str] = {}

    def resolve_type_name(self, type_expression: SqlExpr) -> str:
        if (key := build.render(type_expression)) not in self._types:
            query = build.select({"x": exp.Cast(this=exp.Null(), to=type_expression)})
            self._types[key] = self._database.get_column_types(query)["x"]
        return self._types[key]

    def evaluate_constant(self, expression: SqlExpr) -> SparkValue:
        if isinstance(expression, exp.Literal) and (expression.is_string or "e" in expression.name.lower()):
            return values.parse_constant(expression.name, "VARCHAR" if expression.is_string else "DOUBLE")._replace(
                constant=expression
            )
        if (key := build.render(expression)) not in self._values:
            self._values[key] = self._evaluate_in_duckdb(expression)
        return self._values[key]

    def _evaluate_in_duckdb(self, expression: SqlExpr) -> SparkValue:
        try:
            ((sql_type,),) = self._database.fetch_rows(build.select({"type": call("typeof", expression)}))
            as_text = build.cast(expression, "VARCHAR[]" if sql_type.endswith("[]") else "VARCHAR")
            ((value_text,),) = self._database.fetch_rows(build.select({"text": as_text}))
        except StatementError as error:
            # Defer the error, since the expression may be in a branch that no row reaches.
            return SparkValue(call("raise_error", values.build_string_literal(error.problem)), NULL_TYPE)
        if isinstance(value_text, list):
            return SparkValue(
                exp.Null(), sql_type, tuple(values.parse_constant(item_text, sql_type[:-2]) for item_text in value_text)
            )
        return values.parse_constant(value_text, sql_type)._replace(constant=expression)


class ScalarTranslator:
    """Translates the scalar expressions of one SELECT.

    `translate_in_scope` translates the nodes that need the enclosing query: columns, subqueries and windows. If
    `is_message`, the expressions build error messages, so they may use Spark's formatting and its closest edit-distance
    function.
    """

    def __init__(
        self,
        constants: ConstantEvaluator,
        translate_in_scope: Callable[[SqlExpr], SparkValue],
        is_message: bool = False,
    ) -> None:
        self._constants, self._translate_in_scope, self._is_message = constants, translate_in_scope, is_message
        # The cache keeps each node alive, so that its `id` is not reused.
        self._reads_rows_cache: dict[int, tuple[SqlExpr, bool]] = {}
        # The columns that the conditions of the enclosing CASE branches prove positive.
        self._positive_columns: list[SqlExpr] = []

    def _reads_rows(self, node: SqlExpr) -> bool:
        if id(node) not in self._reads_rows_cache:
            reads_rows = isinstance(node, _ROW_DEPENDENT_NODES) or get_function_name(node) in (*_AGGREGATES, "unnest")
            self._reads_rows_cache[id(node)] = node, reads_rows or any(map(self._reads_rows, node.iter_expressions()))
        return self._reads_rows_cache[id(node)][1]

    def translate_condition(self, node: SqlExpr) -> SqlExpr:
        return self.cast_value(self.translate_expression(node), "BOOLEAN").expression

    def translate_scalar(self, node: SqlExpr) -> SparkValue:
        """Translate `node`, which must not be a list."""
        value = self.translate_expression(node)
        return values.convert_value(value, value.sql_type)

    def cast_value(self, value: SparkValue, target_type: str) -> SparkValue:
        if value.sql_type == target_type:
            return value
        if value.items is not None and target_type.endswith("[]"):
            return SparkValue(
                exp.Null(), target_type, tuple(self.cast_value(item, target_type[:-2]) for item in value.items)
            )
        if value.constant is not None:
            return self._constants.evaluate_constant(build.cast(value.constant, target_type))
        is_message_text = self._is_message and target_type == "VARCHAR"
        return (
            values.build_cast(value.expression, target_type)
            if is_message_text
            else values.convert_value(value, target_type)
        )

    def unify_types(self, operands: Sequence[SparkValue]) -> list[SparkValue]:
        """Cast `operands` to their common type."""
        target_type = values.find_common_type(operands)
        cast_operands = (self.cast_value(operand, target_type) for operand in operands)
        return [
            values.convert_value(operand, operand.sql_type)._replace(sql_type=target_type, constant=None)
            for operand in cast_operands
        ]

    def _translate_operands(self, *nodes: SqlExpr) -> list[SqlExpr]:
        """Translate `nodes` and cast them to their common type."""
        return get_expressions(self.unify_types(list(map(self.translate_expression, nodes))))

    def translate_expression(self, node: SqlExpr) -> SparkValue:
        if not self._reads_rows(node):
            return self._constants.evaluate_constant(node)
        if isinstance(node, exp.Paren):
            return self.translate_expression(node.this)
        if build.get_annotation(node, build.ArbitraryHash):
            arguments = map(self.translate_scalar, node.this.this.expressions[0].expressions)
            bits = call("xxhash64", *get_expressions(arguments))
            return SparkValue(call("shiftrightunsigned", bits, build.literal(1)), "BIGINT")
        if isinstance(node, exp.Cast):
            return self._translate_cast(node)
        if isinstance(node, exp.Case):
            return self._translate_case(node)
        if (predicate := self._translate_predicate(node)) is not None:
            return SparkValue(predicate, "BOOLEAN")
        if isinstance(node, exp.Column) and node in self._positive_columns:
            value = self._translate_in_scope(node)
            return value._replace(is_positive=value.sql_type == "DOUBLE")
        if isinstance(node, exp.Column | exp.Subquery | exp.Window | exp.In):
            return self._translate_in_scope(node)
        return self._translate_call(node)

    def _translate_predicate(self, node: SqlExpr) -> SqlExpr | None:
        """Translate a comparison or a logical operator, or return None if `node` is neither."""
        if type(node) in _COMPARISONS:
            return build.binary(type(node), *self._translate_operands(node.this, node.expression))
        if isinstance(node, exp.NullSafeNEQ):
            return build.not_(build.binary(exp.NullSafeEQ, *self._translate_operands(node.this, node.expression)))
        if isinstance(node, exp.And | exp.Or):
            return build.binary(
                type(node), self.translate_condition(node.this), self.translate_condition(node.expression)
            )
        if isinstance(node, exp.Not):
            return build.not_(self.translate_condition(node.this))
        if node.args.get("negate") and isinstance(node, exp.Is | exp.Like):
            return build.not_(self.translate_condition(type(node)(this=node.this, expression=node.expression)))
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null):
            return build.is_null(self.translate_scalar(node.this).expression)
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Boolean):
            return build.binary(
                exp.NullSafeEQ, self.translate_condition(node.this), build.literal(node.expression.this)
            )
        if isinstance(node, exp.Between) and not node.args.get("symmetric"):
            x, low, high = self._translate_operands(node.this, node.args["low"], node.args["high"])
            return build.all_of([build.binary(exp.GTE, x, low), build.binary(exp.LTE, x, high)])
        if isinstance(node, exp.In) and node.expressions:
            x, *choices = self._translate_operands(node.this, *node.expressions)
            return exp.In(this=build.parenthesize(x), expressions=choices)
        return None

    def _translate_cast(self, node: exp.Cast) -> SparkValue:
        target_type, operand = self._constants.resolve_type_name(node.args["to"]), node.this
        if target_type == "DOUBLE" and _is_fifteen_digit_format(operand):
            return round_to_fifteen_digits(self.translate_expression(get_arguments(operand)[1]))
        value = self.translate_expression(operand)
        result = (
            values.convert_value(value, target_type, True)
            if isinstance(node, exp.TryCast)
            else self.cast_value(value, target_type)
        )
        return result._replace(constant=None)

    def _translate_case(self, node: exp.Case) -> SparkValue:
        """Translate a CASE, omitting branches with constant conditions. In a CPD, a cell's states decide most
        of them.
        """
        ifs = node.args["ifs"]
        # An omitted branch still contributes to the result type.
        branch_values = [self._translate_branch_result(branch, node.this is None) for branch in ifs]
        *results, default = self.unify_types(
            [*branch_values, self.translate_expression(node.args.get("default") or exp.Null())]
        )
        has_literal_results = all(isinstance(result.expression, exp.Literal) for result in results)
        if has_literal_results and node.this and not isinstance(node.this, exp.Column) and self._reads_rows(node.this):
            operand, *choices = self._translate_operands(node.this, *(branch.this for branch in ifs))
            # Spark's own CASE would evaluate the operand again for each branch.
            index = build.binary(exp.Sub, call("array_position", call("array", *choices), operand), build.literal(1))
            selected = call("get", call("array", *get_expressions(results)), build.cast(index, "INT"))
            return SparkValue(call("coalesce", selected, default.expression), default.sql_type)
        branches = []
        for branch, result in zip(ifs, results, strict=True):
            condition = self.translate_condition(
                branch.this if node.this is None else build.equal(node.this, branch.this)
            )
            if not isinstance(condition, exp.Boolean):
                branches.append((condition, result.expression))
            elif condition.this:
                default = result
                break
        return SparkValue(build.case(branches, default.expression), default.sql_type)

    def _translate_branch_result(self, branch: exp.If, has_condition: bool) -> SparkValue:
        """Translate the THEN value of `branch`. Under a condition `x > 0`, `x` is known to be positive."""
        condition, outer_positive_columns = branch.this, self._positive_columns
        if has_condition and isinstance(condition, exp.GT) and condition.expression == build.literal(0):
            self._positive_columns = [*outer_positive_columns, condition.this]
        value = self.translate_expression(branch.args["true"])
        self._positive_columns = outer_positive_columns
        return value

    def _translate_call(self, node: SqlExpr) -> SparkValue:
        name, arguments = get_function_name(node), get_arguments(node)
        if name == "count" and arguments and isinstance(arguments[0], exp.Star):
            arguments = []
        if name == "length" and isinstance(arguments[0], exp.Split):
            return translate_split_length(*map(self.translate_expression, get_arguments(arguments[0])))
        if name == "list_value":
            items = self.unify_types(list(map(self.translate_expression, arguments)))
            return SparkValue(exp.Null(), f"{items[0].sql_type}[]", tuple(items))
        if name == "list_sum" and (terms := _unroll_list_transform(arguments[0])):
            return self.translate_expression(build.sum_of(terms))
        if name == "damerau_levenshtein" and self._is_message:
            return SparkValue(call("levenshtein", *self._translate_operands(*arguments)), "INTEGER")
        function = FUNCTIONS.get(name) or UNIFYING_FUNCTIONS.get(name)
        if function is None:
            display_name = name or (node.sql_name().lower() if isinstance(node, exp.Func) else "")
            raise UnsupportedOnSparkError(f"{display_name}()" if display_name else node.key.upper())
        call_arguments = [
            *([self.unify_types] if name in UNIFYING_FUNCTIONS else []),
            *map(self.translate_expression, arguments),
        ]
        try:
            signature(function).bind(*call_arguments)
        except TypeError:
            raise UnsupportedOnSparkError(f"{name}() of {len(arguments)} arguments") from None
        return function(*call_arguments)


def _is_fifteen_digit_format(node: SqlExpr) -> bool:
    return (
        get_function_name(node) == "printf"
        and len(arguments := get_arguments(node)) == 2
        and arguments[0].name == "%.15g"
    )


def _unroll_list_transform(node: SqlExpr) -> list[SqlExpr]:
    """Return the elements of `list_transform(range(start, end), lambda k: …)`, or [] if `node` has another form.

    The tail of a Poisson distribution is compiled to this form.
    """
    if get_function_name(node) != "list_transform":
        return []
    series, function = get_arguments(node)
    bounds = [series.args.get(key) for key in ("start", "end")]
    if not isinstance(series, exp.GenerateSeries) or not all(bound and bound.is_int for bound in bounds):
        return []
    start, end = (bound.to_py() for bound in bounds if bound)
    if series.args.get("step") or not series.args.get("is_end_exclusive") or function.expressions[1:]:
        return []

    def build_term(k: int) -> SqlExpr:
        def substitute_variable(child: SqlExpr) -> SqlExpr | None:
            is_variable = isinstance(child, exp.Identifier) and not child.quoted and child == function.expressions[0]
            return build.literal(k) if is_variable else None

        return build.rewrite_tree(function.this, substitute_variable)

    return list(map(build_term, range(start, end)))
