"""Translation of the SQL of a CPD to expressions over its parents, parameters and columns.

Each maximal subexpression that reads only plain columns becomes one column, which DuckDB evaluates. SQL that has no
counterpart over floats, such as a text function or a subquery, is expanded over the states of its discrete parents.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager

from sqlglot import exp

from prmdb.density.expressions import (
    NULL,
    ONE,
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    make_column,
    make_constant,
    make_parameter,
    make_predictor,
)
from prmdb.errors import SQL_ERROR_SEPARATOR, translate_sql_errors
from prmdb.ground.continuous import sql_functions
from prmdb.ground.continuous.network import Failure, UnsupportedModelError, is_number_type
from prmdb.ground.continuous.value_types import EVALUATION_FIX, ValueTypes
from prmdb.ir.cpd_evaluation import substitute_symbols
from prmdb.ir.domains import build_state_literal
from prmdb.ir.templates import FactorTemplate, ParameterAnnotation, ParentRef
from prmdb.skeleton.rows import ColumnRef, LazyPredicate, find_symbols, get_structural_key, get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import get_decimal_scale, is_integer

# The plain conditions under which SQL evaluates a subexpression. Elsewhere, evaluating it might raise an error.
type Guards = tuple[SqlExpr, ...]

# A comparison of discrete parents with at most this many configurations is left to DuckDB, for exact decimals and
# collations. Other SQL is expanded only if it has no translation, up to the second limit.
_MAX_COMPARED_CONFIGURATIONS, _MAX_EXPANDED_CONFIGURATIONS = 16, 1024
_TEXT_SELECTORS = ("coalesce", "ifnull", "nullif")


def _find_parameters(node: SqlExpr) -> dict[str, float]:
    """Return the value of each numeric parameter in `node`, by name."""
    return {
        annotation.name: float(literal.this)
        for literal in node.find_all(exp.Literal)
        if not literal.is_string and (annotation := build.get_annotation(literal, ParameterAnnotation))
    }


def _list_operands(node: SqlExpr) -> list[SqlExpr]:
    """Return the child expressions of `node`, in the order of its signature."""
    arguments = (node.args.get(name) for name in node.arg_types)
    children = (child for argument in arguments for child in (argument if isinstance(argument, list) else [argument]))
    return [child for child in children if isinstance(child, exp.Expr)]


def _get_function_name(node: SqlExpr) -> str:
    return node.name.lower() if isinstance(node, exp.Anonymous) else node.key


def _cast_to_boolean(node: SqlExpr) -> SqlExpr:
    is_boolean = isinstance(node.unnest(), exp.Predicate | exp.Connector | exp.Not | exp.Boolean)
    return node if is_boolean else build.cast(node, "BOOLEAN")


class ExpressionTranslator:
    """Translates the expressions of one template, and collects the leaves that they read.

    Attributes:
        parents: The parent of each predictor leaf.
        columns: The plain SQL of each column leaf.
        parameters: The value of each parameter leaf.
        fixed_parameters: The parameters in the SQL of `columns` and of constants.
        failures: The `error` calls that parents select.
    """

    def __init__(self, template: FactorTemplate, types: ValueTypes) -> None:
        self.template, self.types = template, types
        self.parents = list(template.parent_filters)
        self.columns: list[SqlExpr] = []
        self.parameters: dict[str, float] = {}
        self.fixed_parameters: set[str] = set()
        self.failures: list[Failure] = []
        self._path_condition = ONE
        self._plain_leaves: dict[Hashable, Expression] = {}

    def translate(self, node: SqlExpr, guards: Guards = ()) -> Expression:
        """Return `node` as an expression.

        Raises:
            UnsupportedModelError: It applies a function with no translation to a variable with no finite domain.
        """
        while isinstance(node, exp.Paren):
            node = node.this
        if isinstance(parent := get_symbol(node), ParentRef):
            return make_predictor(self.parents.index(parent))
        parents, parameters = find_symbols(node, ParentRef), _find_parameters(node)
        if parameters and isinstance(node, exp.Literal):
            self.parameters |= parameters
            return make_parameter(*parameters)
        if not (parents or parameters):
            return self._translate_plain(node, guards)
        if (expression := self._translate_operation(node, guards)) is not None:
            return expression
        if not parents:
            self.fixed_parameters.update(parameters)
            return self._translate_plain(node, guards)
        return self._expand_parent(node, parents, guards)

    def translate_condition(self, condition: SqlExpr, guards: Guards) -> tuple[Expression, Guards, Guards]:
        """Return the expression for `condition`, the guards where it is true, and the guards where it is not."""
        expression = self.translate(_cast_to_boolean(condition), guards)
        if expression.operator != "column":
            return expression, guards, guards
        is_true = build.is_true(condition)
        return expression, (*guards, is_true), (*guards, build.not_(is_true))

    @contextmanager
    def enter_branch(self, condition: Expression, is_taken: bool = True) -> Iterator[None]:
        """Translate SQL that is evaluated only where `condition` is true; or, unless `is_taken`, where it is not."""
        outer = self._path_condition
        self._path_condition = apply_operator("where", condition, *((outer, ZERO) if is_taken else (ZERO, outer)))
        try:
            yield
        finally:
            self._path_condition = outer

    def translate_branch(self, condition: Expression, value: SqlExpr, guards: Guards) -> Expression:
        """Translate the `value` that applies under `condition`."""
        with self.enter_branch(condition):
            return self.translate(value, guards)

    def _record_failure(self, node: SqlExpr) -> bool:
        """If the plain `node` always raises an error and a parent selects it, record that failure and return True."""
        call = next((call for call in node.find_all(exp.Anonymous) if call.name == "error"), None)
        if not call or call.find_ancestor(exp.Case) in list(node.find_all(exp.Case)):
            return False
        if not find_leaves([self._path_condition], "predictor"):
            return False
        *_, problem, fix = (
            parts if (parts := call.expressions[0].name.split(SQL_ERROR_SEPARATOR))[1:] else (*parts, EVALUATION_FIX)
        )
        self.failures.append(Failure(self._path_condition, problem, fix))
        return True

    def _translate_plain(self, node: SqlExpr, guards: Guards) -> Expression:
        if isinstance(node, exp.Null) or self._record_failure(node):
            return NULL
        if isinstance(node, exp.Boolean | exp.Literal):
            return make_constant(self.types.encode_values([node.this], "VARCHAR" if node.is_string else "DOUBLE")[0])
        is_column = bool(find_symbols(node, ColumnRef, LazyPredicate))
        # `error` must raise only on the rows that reach it.
        is_column |= any(call.name == "error" for call in node.find_all(exp.Anonymous))
        if is_column and guards and not isinstance(get_symbol(node), ColumnRef):
            node = build.case([(build.all_of(guards), node)])
        if (key := get_structural_key(node)) not in self._plain_leaves:
            self._plain_leaves[key] = make_column(len(self.columns)) if is_column else self._evaluate_constant(node)
            self.columns += [node] * is_column
        return self._plain_leaves[key]

    def _evaluate_constant(self, node: SqlExpr) -> Expression:
        columns = {"type": build.call("typeof", node), "text": build.cast(node, "VARCHAR"), "value": node}
        with translate_sql_errors(self.template.location, EVALUATION_FIX, self.template.error_type):
            ((sql_type, text, value),) = self.types.database.fetch_rows(build.select(columns))
        return make_constant(self.types.encode_values([value if is_number_type(sql_type) else text], sql_type)[0])

    def _translate_operation(self, node: SqlExpr, guards: Guards) -> Expression | None:
        """Return the translation of the operator at the root of `node`, or None if it has none."""
        operands, name = _list_operands(node), _get_function_name(node)
        if isinstance(node, exp.Case):
            return self._translate_case(node, guards)
        if isinstance(node, exp.Cast):
            return self._translate_cast(node, guards)
        if isinstance(node, exp.Is):
            value, other = (self.translate(operand, guards) for operand in operands)
            is_same = (
                apply_operator("is_null", value) if other is NULL else sql_functions.build_not_distinct(value, other)
            )
            return apply_operator("not", is_same) if node.args.get("negate") else is_same
        if name == "list_extract" and _get_function_name(operands[0]) == "list_value":
            branches = [(build.literal(index + 1), item) for index, item in enumerate(operands[0].expressions)]
            return self.translate(build.case(branches, operand=operands[1]), guards)
        if isinstance(node, exp.IntDiv):
            quotient = self.translate(node.this, guards) / self.translate(node.expression, guards)
            return sql_functions.build_truncation(quotient) if is_integer(self._infer_type(node)) else quotient
        build_expression = sql_functions.OPERATORS_BY_NODE_TYPE.get(type(node)) or self._find_function(node, operands)
        if build_expression is None:
            return None
        if isinstance(node, exp.And | exp.Or | exp.Not):
            operands = list(map(_cast_to_boolean, operands))
        return build_expression(*(self.translate(operand, guards) for operand in operands))

    def _find_function(self, node: SqlExpr, operands: list[SqlExpr]) -> sql_functions.BuildExpression | None:
        """Return the translation of the comparison or function call `node`, if it has one for the operands' types."""
        name, equality = _get_function_name(node), sql_functions.EQUALITIES.get(type(node))
        comparison = equality or sql_functions.INEQUALITIES.get(type(node))
        if comparison and 1 < self._count_configurations(find_symbols(node, ParentRef)) <= _MAX_COMPARED_CONFIGURATIONS:
            return None
        if not (function := comparison or sql_functions.FUNCTIONS.get(name)):
            return None
        are_numbers = {self._is_number(operand) for operand in operands if not isinstance(operand, exp.Null)}
        accepts_texts = bool(equality) or name in _TEXT_SELECTORS
        return function if False not in are_numbers or (accepts_texts and len(are_numbers) == 1) else None

    def _translate_case(self, node: exp.Case, guards: Guards) -> Expression:
        branches, default = [], node.args.get("default") or exp.Null()
        with ExitStack() as stack:
            for branch in node.args["ifs"]:
                sql_condition = build.equal(node.this, branch.this) if node.this else branch.this
                condition, true_guards, guards = self.translate_condition(sql_condition, guards)
                if condition is ONE:
                    default = branch.args["true"]
                    break
                if not condition.is_constant:
                    branches.append((condition, self.translate_branch(condition, branch.args["true"], true_guards)))
                    stack.enter_context(self.enter_branch(condition, is_taken=False))
            result = self.translate(default, guards)
        for condition, value in reversed(branches):
            result = apply_operator("where", condition, value, result)
        return result

    def _translate_cast(self, node: exp.Cast, guards: Guards) -> Expression | None:
        source_type = self._infer_type(node.this)
        target_type = node.to.name if isinstance(node.to, exp.Var) else self._infer_type(node)
        if source_type == target_type:
            return self.translate(node.this, guards)
        if not (is_number_type(source_type) and is_number_type(target_type)):
            return None
        value, scale = self.translate(node.this, guards), get_decimal_scale(target_type)
        if target_type == "BOOLEAN":
            return apply_operator("not", apply_operator("equal", value, ZERO))
        if scale is None or is_integer(source_type) or source_type == "BOOLEAN":
            return value
        return sql_functions.build_rounding(value, make_constant(scale))

    def _expand_parent(self, node: SqlExpr, parents: list[ParentRef], guards: Guards) -> Expression:
        """Return `node` as a choice among its values for each state of one of `parents` (Shannon expansion)."""
        finite_parents = [parent for parent in parents if self.types.get_states(parent.template)]
        if not finite_parents or self._count_configurations(finite_parents) > _MAX_EXPANDED_CONFIGURATIONS:
            raise self._build_unsupported_error(node, parents[0])
        parent = finite_parents[0]
        states, leaf = self.types.get_states(parent.template), make_predictor(self.parents.index(parent))
        assert states
        result = self.translate(substitute_symbols(node, {parent: self.types.build_null(parent.template)}), guards)
        for state, code in zip(states.values, self.types.encode_values(states.values, states.sql_type), strict=True):
            value = self.translate(
                substitute_symbols(node, {parent: build_state_literal(state, states.sql_type)}), guards
            )
            result = apply_operator("where", apply_operator("equal", leaf, code), value, result)
        return result

    def _count_configurations(self, parents: list[ParentRef]) -> float:
        domains = (self.types.get_states(parent.template) for parent in parents)
        return math.prod(len(domain.values) + 1 if domain else math.inf for domain in domains)

    def _infer_type(self, node: SqlExpr) -> str:
        return self.types.infer_type(self.template, node)

    def _is_number(self, node: SqlExpr) -> bool:
        node = node.unnest()
        return node.is_number or isinstance(node, exp.Mul | exp.Div) or is_number_type(self._infer_type(node))

    def _build_unsupported_error(self, node: SqlExpr, parent: ParentRef) -> UnsupportedModelError:
        is_call = isinstance(node, exp.Anonymous)
        operation = f"{node.name}()" if is_call else f"the SQL operation {node.key.upper()}"
        problem = f"{operation} cannot be applied to {parent.template}, in a model or query that reads a real"
        functions = ", ".join(sorted(sql_functions.FUNCTIONS))
        return UnsupportedModelError(
            self.template.location, problem, f"use arithmetic, comparisons and CASE on numbers, or one of {functions}"
        )
