"""The candidate parents of a target: columns along forward references, and aggregates along inverse ones."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain, combinations, islice, product
from typing import NamedTuple

from prmdb.scaffold.name_heuristics import split_words
from prmdb.scaffold.prediction.cutoffs import Cutoff
from prmdb.scaffold.prediction.operands import (
    Expression,
    Operand,
    OperandFinder,
    apply_pattern,
    build_constant,
    format_path,
)
from prmdb.scaffold.prediction.paths import Path, SchemaGraph, get_owner_path
from prmdb.skeleton.rows import build_composite_key_text
from prmdb_sql import build
from prmdb_sql.types import is_datetime, is_integer

_MAX_ROW_DIFFERENCES, _MAX_PATH_DIFFERENCES = 40, 8
_MAX_COUNTED_LEVELS, _MAX_FILTER_LEVELS, _MAX_FILTERED_AVERAGES = 12, 4, 24
# An integer column is also tried as a code, if each value has this many rows on average.
_MIN_ROWS_PER_CODE = 5
# A difference of two such columns cannot overflow.
_SIGNED_TYPES = ("BIGINT", "INTEGER", "DOUBLE", "FLOAT")


class Form(Enum):
    """How a candidate is derived from stored values. It determines which leakage tests apply."""

    COLUMN = auto()
    REFERENCE = auto()
    DIFFERENCE = auto()
    ROW_COUNT = auto()
    VALUE_COUNT = auto()
    EXTREMUM = auto()
    SHARE = auto()
    DERIVED = auto()


class Candidate(NamedTuple):
    """A possible parent.

    Attributes:
        range_path: The path over which `expression` aggregates. It is empty for a scalar expression.
        is_zero_if_empty: Whether the aggregate of no rows is 0, and not NULL.
        has_cutoff: Whether the aggregate reads the target's own row, and so differs among rows with one owner.
    """

    expression: Expression
    form: Form
    is_categorical: bool = False
    range_path: Path = ()
    is_zero_if_empty: bool = False
    has_cutoff: bool = False

    @property
    def text(self) -> str:
        return self.expression.text

    @property
    def complexity(self) -> int:
        """The number of steps, columns and operations. Of two equally good candidates, the simpler is chosen."""
        depth = max(map(len, self.expression.paths), default=0)
        return depth + len(self.expression.columns) + (self.form is Form.DERIVED)


def iter_scalar_candidates(graph: SchemaGraph, finder: OperandFinder) -> Iterator[Candidate]:
    """Yield the candidates of the target's own row, and of each row that it reaches by forward references."""
    operands: list[Operand] = []
    for path in graph.list_forward_paths(()):
        if path:
            keys = [build.column(name, graph.get_alias(path)) for name in graph.get_foreign_key(path[-1]).target_keys]
            sql = build_composite_key_text(tuple(keys))
            yield Candidate(Expression(format_path(path), sql, (path,)), Form.REFERENCE, is_categorical=True)
        # A reference stands for the columns of its foreign key, except those that are one part of several.
        outline = graph.get_outline(path)
        represented = {
            name
            for key in outline.references.values()
            if len(key.source_keys) == 1
            for name in (*key.source_keys, *key.stored_keys)
        }
        represented |= set(graph.get_foreign_key(path[-1]).target_keys) if path else set()
        for operand in finder.iter_operands(path):
            if operand.column.name not in represented:
                operands.append(operand)
                yield from _iter_column_candidates(operand, graph.get_outline(()).profile.row_count)
    for difference in islice(_iter_differences(combinations(operands, 2)), _MAX_ROW_DIFFERENCES):
        yield Candidate(difference, Form.DIFFERENCE)


def _iter_column_candidates(operand: Operand, target_row_count: int) -> Iterator[Candidate]:
    column, expression = operand.column, operand.expression
    if column.is_number and not operand.is_identifier:
        yield Candidate(expression, Form.COLUMN)
        is_recurring = _MIN_ROWS_PER_CODE * column.distinct_count <= min(column.non_null_count, target_row_count)
        if is_integer(column.sql_type) and column.distinct_count > 2 and is_recurring:
            yield Candidate(apply_pattern("CAST({0} AS VARCHAR)", expression), Form.DERIVED, is_categorical=True)
    elif is_datetime(column.sql_type):
        yield Candidate(apply_pattern("epoch({0})", expression), Form.COLUMN)
        yield Candidate(apply_pattern("monthname({0})", expression), Form.DERIVED, is_categorical=True)
        yield Candidate(apply_pattern("dayname({0})", expression), Form.DERIVED, is_categorical=True)
        if column.sql_type != "DATE":
            yield Candidate(apply_pattern("hour({0})", expression), Form.DERIVED)
    elif column.is_text or column.sql_type == "BOOLEAN":
        yield Candidate(expression, Form.COLUMN, is_categorical=True)
    elif column.has_key_type:
        yield Candidate(apply_pattern("CAST({0} AS VARCHAR)", expression), Form.COLUMN, is_categorical=True)


def iter_aggregate_candidates(
    graph: SchemaGraph, finder: OperandFinder, path: Path, cutoff: Cutoff | None
) -> Iterator[Candidate]:
    """Yield the aggregates over the rows of the range `path` that pass `cutoff`, the most elementary first."""

    def build_candidate(
        pattern: str, argument: Expression, *conditions: Expression, form: Form = Form.DERIVED
    ) -> Candidate:
        conditions += (cutoff.condition,) if cutoff else ()
        fields = " AND ".join(f"{{{index + 1}}}" for index in range(len(conditions)))
        expression = apply_pattern(f"{pattern} FILTER (WHERE {fields})" if fields else pattern, argument, *conditions)
        is_total = pattern.startswith(("count", "sum"))
        return Candidate(expression, form, range_path=path, is_zero_if_empty=is_total, has_cutoff=bool(cutoff))

    yield build_candidate("count({0})", Expression(format_path(path), build.literal(1), (path,)), form=Form.ROW_COUNT)
    owner = get_owner_path(path)
    joined_key = graph.get_foreign_key(path[-1])
    operands = [
        operand
        for term_path in graph.list_forward_paths(path)
        for operand in finder.iter_operands(term_path)
        # The columns that join to the previous row, or are part of a composite foreign key, describe another row.
        if not any(
            operand.column.name in (*key.source_keys, *key.stored_keys)
            for key in graph.get_outline(term_path).references.values()
            if key.source_keys[1:] or key is joined_key
        )
        and (term_path == path or operand.column.name not in graph.get_outline(term_path).key)
    ]
    owner_operands = list(finder.iter_operands(owner))
    pairs = chain(combinations(operands, 2), product(operands, owner_operands))
    pairs = chain([(cutoff.time, cutoff.own_time)] if cutoff else (), pairs)
    differences = list(islice(_iter_differences(pairs), _MAX_PATH_DIFFERENCES))
    if not any(step.is_many for step in path):
        # There is at most one row, and `max` is the language's way to read it.
        for operand in operands:
            for candidate in _iter_column_candidates(operand, graph.get_outline(()).profile.row_count):
                maximum = build_candidate("max({0})", candidate.expression, form=candidate.form)
                yield maximum._replace(is_categorical=candidate.is_categorical)
        yield from (build_candidate("max({0})", difference, form=Form.DIFFERENCE) for difference in differences)
        return

    numbers = [operand.expression for operand in operands if operand.column.is_number and not operand.is_identifier]
    for operand in operands:
        expression, column = operand.expression, operand.column
        if column.non_null_count < graph.get_outline(operand.path).profile.row_count:
            yield build_candidate("count({0})", expression, form=Form.VALUE_COUNT)
        if column.is_number and not operand.is_identifier:
            yield from (build_candidate(pattern, expression) for pattern in ("avg({0})", "sum({0})"))
            yield from (
                build_candidate(pattern, expression, form=Form.EXTREMUM) for pattern in ("min({0})", "max({0})")
            )
        elif is_datetime(column.sql_type):
            for pattern in ("min(epoch({0}))", "max(epoch({0}))"):
                yield build_candidate(pattern, expression, form=Form.EXTREMUM)
        for condition in _list_conditions(operand, _MAX_COUNTED_LEVELS):
            yield build_candidate("count_if({0})", condition)
            yield build_candidate("avg(CAST({0} AS INTEGER))", condition, form=Form.SHARE)
    for difference, pattern in product(differences, ("avg({0})", "min({0})", "max({0})")):
        yield build_candidate(pattern, difference)
    filters = [
        condition
        for operand in operands
        if len(operand.column.state_counts) <= _MAX_FILTER_LEVELS
        for condition in _list_conditions(operand, _MAX_FILTER_LEVELS)
    ]
    for number, condition in islice(product(numbers, filters), _MAX_FILTERED_AVERAGES):
        yield build_candidate("avg({0})", number, condition)


def _list_conditions(operand: Operand, max_count: int) -> list[Expression]:
    """Return a test for each of the `max_count` most frequent levels of a text, a boolean or a code."""
    column = operand.column
    if column.sql_type == "BOOLEAN":
        return [operand.expression, apply_pattern("NOT {0}", operand.expression)]
    if len(column.state_counts) < 2 or (column.is_number and not operand.is_identifier):
        return []
    states = sorted(column.state_counts, key=column.state_counts.__getitem__, reverse=True)[:max_count]
    return [apply_pattern("{0} = {1}", operand.expression, build_constant(state)) for state in states]


def _iter_differences(
    pairs: Iterable[tuple[Operand, Operand]],
) -> Iterator[Expression]:
    """Yield the difference of each of `pairs` that are two dates, or two numbers whose names share a word."""
    for first, second in pairs:
        types = first.column.sql_type, second.column.sql_type
        if types == ("DATE", "DATE"):
            pattern = "{0} - {1}"
        elif all(map(is_datetime, types)):
            pattern = "epoch({0}) - epoch({1})"
        elif _are_like_numbers(first, second):
            is_signed = all(sql_type in _SIGNED_TYPES for sql_type in types)
            pattern = "{0} - {1}" if is_signed else "CAST({0} AS DOUBLE) - CAST({1} AS DOUBLE)"
        else:
            continue
        yield apply_pattern(pattern, first.expression, second.expression)


def _are_like_numbers(first: Operand, second: Operand) -> bool:
    if not all(
        operand.column.is_number and not operand.is_identifier and operand.column.distinct_count > 2
        for operand in (first, second)
    ):
        return False
    shared_words = set(split_words(first.column.name)) & set(split_words(second.column.name))
    return any(len(word) > 2 and word.isalpha() for word in shared_words)
