"""CPDs specialized to the evidence: rows that share a formula, in which only the unknown parents remain as leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints, concat_ranges
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import ONE, Expression, make_column, sort_subexpressions
from prmdb.density.folding import fold_known_values, renumber_leaves
from prmdb.ground.continuous.network import CONSTANT, Block, Case
from prmdb.ir.templates import AggregateCpd

# Rows are split by the conditions of their cases, and by this many levels of other known conditions.
_MAX_SPLIT_DEPTH = 4


class Conditional(NamedTuple):
    """The CPD of `variables`, some of those of `block`. `parents` and `columns` are aligned with `variables`."""

    block: Block
    variables: IntArray
    cases: tuple[Case, ...]
    parents: tuple[IntArray, ...]
    columns: tuple[FloatArray, ...]

    @property
    def family(self) -> str | None:
        """The family of every row, or None if it depends on an unknown or no case applies."""
        return self.cases[0].family if self.cases and self.cases[0].condition is ONE else None

    @property
    def is_random(self) -> bool:
        return self.family != CONSTANT

    def get_expressions(self) -> list[Expression]:
        return [expression for case in self.cases for expression in (case.condition, *case.arguments)]

    def replace_expressions(self, expressions: Sequence[Expression]) -> Conditional:
        """Return the CPD with `expressions`, in the order of `get_expressions`, less the cases that cannot apply."""
        remaining, cases = iter(expressions), []
        for case in self.cases:
            condition, *arguments = islice(remaining, 1 + len(case.arguments))
            if condition is ONE or not condition.is_constant:
                cases.append(Case(condition, case.family, tuple(arguments)))
            if condition is ONE:
                break
        return self._replace(cases=tuple(cases))

    def select_rows(self, indices: IntArray | slice) -> Conditional:
        return self._replace(
            variables=self.variables[indices],
            parents=tuple(parent[indices] for parent in self.parents),
            columns=tuple(column[indices] for column in self.columns),
        )

    def get_edges(self) -> tuple[IntArray, IntArray]:
        """Return the parent and the child of each dependency."""
        return concat_ints(*self.parents), np.tile(self.variables, len(self.parents))

    def evaluate_expressions(
        self,
        expressions: Sequence[Expression] | Evaluator,
        parameters: Mapping[str, float],
        get_parent_values: Callable[[IntArray], Any] = lambda _: np.float64(0),
    ) -> list[Any]:
        """Return the values of `expressions`, which broadcast to a matrix with a row for each variable."""

        def get_leaf_value(leaf: Expression) -> Any:
            if leaf.operator == "predictor":
                return get_parent_values(self.parents[leaf.value])
            return (
                self.columns[leaf.value][:, None] if leaf.operator == "column" else np.float64(parameters[leaf.value])
            )

        return (expressions if isinstance(expressions, Evaluator) else Evaluator(expressions))(get_leaf_value)

    def evaluate_row_values(
        self, expressions: Sequence[Expression], parameters: Mapping[str, float]
    ) -> list[FloatArray]:
        """Return the value of each of `expressions` for each variable, with 0 for every parent."""
        shape = (len(self.variables), 1)
        return [np.broadcast_to(values, shape)[:, 0] for values in self.evaluate_expressions(expressions, parameters)]


class Aggregation(NamedTuple):
    """The aggregate CPD of `variables`. Each has a segment of `terms`, those that are not known to be NULL."""

    block: Block
    variables: IntArray
    term_counts: IntArray
    terms: IntArray

    @property
    def cpd(self) -> AggregateCpd:
        cpd = self.block.template.cpd
        assert isinstance(cpd, AggregateCpd)
        return cpd

    @property
    def is_random(self) -> bool:
        return False

    def select_rows(self, indices: IntArray | slice) -> Aggregation:
        term_counts = self.term_counts[indices]
        terms = self.terms[concat_ranges(compute_offsets(self.term_counts)[:-1][indices], term_counts)]
        return Aggregation(self.block, self.variables[indices], term_counts, terms)

    def get_edges(self) -> tuple[IntArray, IntArray]:
        """Return the term and the aggregate of each dependency."""
        return self.terms, np.repeat(self.variables, self.term_counts)


type Rule = Conditional | Aggregation


def select_rules(rules: Sequence[Rule], is_selected: BoolArray) -> list[Rule]:
    """Return `rules` restricted to the variables of the mask `is_selected`, without those that become empty."""
    masks = ((rule, is_selected[rule.variables]) for rule in rules)
    return [rule if mask.all() else rule.select_rows(np.flatnonzero(mask)) for rule, mask in masks if mask.any()]


def collect_edges(rules: Sequence[Rule]) -> tuple[IntArray, IntArray]:
    """Return the parent and the child of each dependency in `rules`."""
    edges = [rule.get_edges() for rule in rules]
    return concat_ints(*(parents for parents, _ in edges)), concat_ints(*(children for _, children in edges))


def fold_conditional(
    conditional: Conditional, known_values: Mapping[Expression, Any], split_depth: int = 0
) -> Iterator[Conditional]:
    """Yield `conditional` with `known_values` substituted, split into groups on which its known conditions agree."""
    column_values = {make_column(index): column for index, column in enumerate(conditional.columns)}
    expressions, columns = fold_known_values(conditional.get_expressions(), column_values | dict(known_values))
    folded = conditional.replace_expressions(expressions)._replace(columns=columns)
    conditions = [case.condition for case in folded.cases if case.condition.operator == "column"]
    if not conditions and split_depth < _MAX_SPLIT_DEPTH:
        choices = (node for node in reversed(sort_subexpressions(folded.get_expressions())) if node.operator == "where")
        conditions = [node.operands[0] for node in choices if node.operands[0].operator == "column"]
        split_depth += 1
    if not conditions:
        expressions, parents = renumber_leaves(folded.get_expressions(), "predictor", folded.parents)
        yield folded.replace_expressions(expressions)._replace(parents=parents)
        return
    is_true = columns[conditions[0].value] == 1
    for value in (True, False):
        if len(indices := np.flatnonzero(is_true == value)):
            yield from fold_conditional(folded.select_rows(indices), {conditions[0]: np.float64(value)}, split_depth)
