"""Parent divorcing: splits an expression over many parents into deterministic templates that each read a few.

A table is exponential in the number of its parents. Operands are combined in their written order, so the types, the
rounding and the NULLs are those of the whole expression.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from sqlglot import exp

from prmdb.ir import domains
from prmdb.ir.reals import is_real_expression
from prmdb.ir.templates import ChildState, ParentRef
from prmdb.model.operator_chains import ChainLink, build_chain, flatten_chain
from prmdb.skeleton.rows import find_symbols
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# A sum, conjunction or disjunction with more parents is decomposed.
_MAX_PARENTS = 8
# So is any supported expression with more combinations of its parents' states.
_MAX_CONFIGURATIONS = 2**16
# Cases with no default may be exhaustive, which their parts would not show, so they stay whole up to this size.
_MAX_CONFIGURATIONS_WITHOUT_DEFAULT = 2**22
# The combinations of the parents that one template adds to the partial result.
_MAX_STEP_CONFIGURATIONS = 16
_ASSOCIATIVE_FUNCTIONS = ("greatest", "least", "coalesce")
_LIST_REDUCTIONS = ("list_sum", "list_max", "list_min", "list_bool_or", "list_bool_and")


def _find_parents(expressions: Iterable[SqlExpr]) -> set[ParentRef]:
    return {parent for expression in expressions for parent in find_symbols(expression, ParentRef)}


def _count_states(parents: Iterable[ParentRef]) -> int:
    """Return the number of joint states of `parents`. A parent with no declared states counts as boolean."""
    return math.prod(len(parent.template.declared_states or (False, True)) for parent in parents)


def _count_configurations(expressions: Iterable[SqlExpr]) -> int:
    return _count_states(_find_parents(expressions))


def list_case_conditions(case: SqlExpr) -> list[SqlExpr]:
    """Return the condition of each branch of `case`, which may be a simple CASE with an operand."""
    return [build.equal(case.this, branch.this) if case.this else branch.this for branch in case.args["ifs"]]


def split_into_steps[T](items: Iterable[T], get_expression: Callable[[T], SqlExpr]) -> Iterator[list[T]]:
    """Yield runs of consecutive `items` whose expressions together have few parents. A run has at least one item."""
    step: list[T] = []
    parents: set[ParentRef] = set()
    for item in items:
        item_parents = _find_parents([get_expression(item)])
        if parents and item_parents - parents and _count_states(parents | item_parents) > _MAX_STEP_CONFIGURATIONS:
            yield step
            step, parents = [], set()
        step.append(item)
        parents |= item_parents
    yield step


class ExpressionDecomposer:
    """Decomposes the expressions of one scope.

    Args:
        create_variable: Returns the symbol of a deterministic template that equals an expression.
        get_state_order: Returns the ordered states that an expression can evaluate to, if they are known.
        has_reals: Whether the model has a real attribute. A real-valued part has no table, and stays whole.
    """

    def __init__(
        self,
        create_variable: Callable[[SqlExpr], SqlExpr],
        get_state_order: Callable[[SqlExpr], domains.StateOrder | None],
        has_reals: bool,
    ) -> None:
        self._create_variable, self._get_state_order, self._has_reals = create_variable, get_state_order, has_reals

    def decompose_expression(self, expression: SqlExpr) -> SqlExpr:
        """Return an expression that equals `expression`, and reads templates in place of its wide parts."""
        return build.rewrite_tree(expression, self._split_node)

    def _split_node(self, node: SqlExpr) -> SqlExpr | None:
        parent_count = len(find_symbols(node, ParentRef))
        is_large = parent_count > 2 and _count_configurations([node]) > _MAX_CONFIGURATIONS
        if not (is_large or parent_count > _MAX_PARENTS) or (self._has_reals and is_real_expression(node)):
            return node
        match node:
            case exp.And() | exp.Or() | exp.Add() | exp.Sub():
                links = flatten_chain(node)
                # Parts that read the same few parents again and again would stay linked through all of them.
                read_count = sum(len(_find_parents([link.operand])) for link in links)
                return self._fold_chain(links) if is_large or read_count <= 2 * parent_count else node
            case exp.Mul() if is_large:
                return self._fold_chain(_widen_decimals(flatten_chain(node)))
            case exp.Anonymous() if is_large and node.name in _ASSOCIATIVE_FUNCTIONS and node.expressions[2:]:
                return self._fold_call(node, node.expressions, partial(build.call, node.name))
            case exp.Anonymous(expressions=[exp.Array() as items]) if is_large and node.name in _LIST_REDUCTIONS:
                return self._fold_call(node, items.expressions, lambda *step: build.call(node.name, build.array(step)))
            case exp.BitwiseOr() | exp.BitwiseAnd() if is_large:
                return self._fold_chain(flatten_chain(node))
            case exp.In() if is_large and node.expressions[1:]:
                tests = (build.parenthesize(build.equal(node.this, item)) for item in node.expressions)
                return build.parenthesize(self._fold_chain([ChainLink(exp.Or, test) for test in tests]))
            case exp.Case() if is_large:
                return self._split_case(node)
            case exp.Case() if _is_table(list_case_conditions(node), _MAX_CONFIGURATIONS):
                return node
        return None

    def _extract_variable(self, part: SqlExpr) -> SqlExpr:
        """Return a variable that equals `part`, which is decomposed already, unless a variable would save nothing."""
        stays_inline = len(find_symbols(part, ParentRef)) < 2 or find_symbols(part, ChildState)
        return part if stays_inline else self._create_variable(part)

    def _reduce_operand(self, operand: SqlExpr) -> SqlExpr:
        return self._extract_variable(self.decompose_expression(operand))

    def _fold_chain(self, links: list[ChainLink]) -> SqlExpr:
        reduced = (link._replace(operand=self._reduce_operand(link.operand)) for link in links)
        first, *others = split_into_steps(reduced, lambda link: link.operand)
        result = build_chain(first)
        for step in others:
            result = build_chain([ChainLink(first[0].operator, self._extract_variable(result)), *step])
        return result

    def _fold_call(self, call: SqlExpr, operands: list[SqlExpr], build_call: Callable[..., SqlExpr]) -> SqlExpr:
        first, *others = split_into_steps(map(self._reduce_operand, operands), lambda operand: operand)
        result = build_call(*first)
        for step in others:
            result = build_call(self._extract_variable(result), *step)
        return self._copy_state_order(call, result)

    def _copy_state_order(self, original: SqlExpr, result: SqlExpr) -> SqlExpr:
        order = self._get_state_order(original)
        is_lost = order and order != self._get_state_order(result)
        return domains.annotate_state_order(result, order) if order and is_lost else result

    def _split_case(self, node: SqlExpr) -> SqlExpr:
        values = [self.decompose_expression(branch.args["true"]) for branch in node.args["ifs"]]
        result = (default := node.args.get("default")) and self.decompose_expression(default)
        conditions = self.decompose_conditions(
            list_case_conditions(node), [*values, *filter(None, [result])], default is not None
        )
        steps = [list(zip(conditions, values, strict=True))]
        if _count_configurations(values) > _MAX_CONFIGURATIONS:
            steps = list(split_into_steps(steps[0], lambda branch: branch[1]))
        result = build.case(steps[-1], result)
        # Each step falls back on the result of the later ones.
        for step in reversed(steps[:-1]):
            result = build.case(step, self._extract_variable(result))
        return self._copy_state_order(node, result)

    def decompose_conditions(
        self, conditions: Sequence[SqlExpr], values: Sequence[SqlExpr], has_default: bool
    ) -> list[SqlExpr]:
        """Return conditions over few parents, of which the first true one has the same index as among `conditions`.

        If those have many parents, a variable holds that index. `values` are the expressions that they select among.
        """
        limit = _MAX_CONFIGURATIONS if has_default else _MAX_CONFIGURATIONS_WITHOUT_DEFAULT
        if _is_table(conditions, limit):
            return list(conditions)
        conditions = list(map(self.decompose_expression, conditions))
        if len(_find_parents(conditions)) <= 2 or _count_configurations(conditions) <= limit:
            return conditions
        # A condition that shares a parent with a value may be what keeps that value valid, so it stays beside it.
        value_parents = _find_parents(values)
        kept = {
            index: condition
            for index, condition in enumerate(conditions)
            if not (parents := _find_parents([condition])) or parents & value_parents
        }
        if _count_configurations(kept.values()) > _MAX_CONFIGURATIONS:
            kept = {}
        kept |= {index: condition for index, condition in enumerate(conditions) if find_symbols(condition, ChildState)}
        branches = [
            (condition, build.literal(index)) for index, condition in enumerate(conditions) if index not in kept
        ]
        selector = build.literal(-1)
        for step in reversed(list(split_into_steps(branches, lambda branch: branch[0]))):
            selector = self._create_variable(build.case(step, selector))
        return [kept.get(index) or build.equal(selector, build.literal(index)) for index in range(len(conditions))]


def _is_table(conditions: Sequence[SqlExpr], max_configurations: int) -> bool:
    """Return whether `conditions` are many tests of the same few parents. A variable for each would be more."""
    return len(conditions) > _MAX_PARENTS and _count_configurations(conditions) <= max_configurations


def _widen_decimals(links: list[ChainLink]) -> list[ChainLink]:
    """Make a product with decimal literals a DOUBLE, since the scales of its DECIMAL factors would exceed 38."""
    literals = (node for link in links for node in link.operand.walk() if isinstance(node, exp.Literal))
    if sum(not node.is_string and "." in node.name for node in literals) < 2:
        return links
    return [link._replace(operand=build.cast(link.operand, "DOUBLE")) for link in links]
