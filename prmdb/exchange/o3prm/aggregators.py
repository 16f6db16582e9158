"""Translation of O3PRM aggregators and casts to SQL expressions.

As in aGrUM, an aggregator operates on zero-based label indices. Its result is the label at the computed index in the
attribute's own type, clamped to the last label.
"""

from collections.abc import Sequence
from typing import NamedTuple

from prmdb.errors import ModelError, suggest_name
from prmdb.exchange.o3prm.schema import O3Attribute
from prmdb.exchange.o3prm.types import BOOLEAN_TYPE, O3Type
from prmdb.model.quoting import format_constant, format_equality

_LABEL_AGGREGATORS = ("exists", "forall", "count")
_AGGREGATORS = (*_LABEL_AGGREGATORS, "or", "and", "sum", "min", "max", "amplitude", "median")


class AggregatorOperand(NamedTuple):
    """A slot chain as SQL, with its type and whether it is multi-valued."""

    sql: str
    type: O3Type
    is_multiple: bool

    def format_aggregate(self, aggregate: str, sql: str) -> str:
        return f"{aggregate}({sql})" if self.is_multiple else sql

    def format_count(self, condition: str) -> str:
        return f"count_if({condition})" if self.is_multiple else f"({condition})::INT"

    @property
    def index_sql(self) -> str:
        """The SQL expression for the zero-based index of the operand's label."""
        states = self.type.states
        if states == BOOLEAN_TYPE.states and isinstance(states[0], bool):
            return f"{self.sql}::INT"
        if (range_start := _get_range_start(self.type)) is not None:
            return f"({self.sql} - {range_start})" if range_start else self.sql
        return f"(list_position({_format_sql_list(states)}, {self.sql}) - 1)"


def _get_range_start(o3_type: O3Type) -> int | None:
    """Return the first state of `o3_type` if its states are consecutive integers, or else None."""
    first, last = o3_type.states[0], o3_type.states[-1]
    is_integer = isinstance(first, int) and isinstance(last, int) and not isinstance(first, bool)
    return (
        int(first)
        if is_integer and o3_type.states == tuple(range(int(first), int(last) + 1)[: len(o3_type.states) + 1])
        else None
    )


def _format_sql_list(states: Sequence[object]) -> str:
    return f"[{', '.join(map(format_constant, states))}]"


def format_cast(sql: str, source: O3Type, target: O3Type) -> str:
    """Return SQL that converts `sql` from the type `source` to its supertype `target`."""
    if source is target:
        return sql
    pairs = zip(source.states, source.map_to_supertype(target), strict=True)
    cases = (f"WHEN {format_constant(state)} THEN {format_constant(target.states[index])}" for state, index in pairs)
    return f"CASE {sql} {' '.join(cases)} END"


def format_aggregator(attribute: O3Attribute, terms: Sequence[AggregatorOperand]) -> str:
    """Return the SQL value of the aggregate `attribute` over the operands `terms`."""
    module, result_type = attribute.owner.module, attribute.type
    name, _, *labels = attribute.definition.children[2:]
    label = labels[0] if labels else None
    location, function = module.get_location(name), name.lower()
    if function not in _AGGREGATORS:
        raise ModelError(location, f"there is no aggregator {name}", suggest_name(name, _AGGREGATORS))
    if (label is None) == (function in _LABEL_AGGREGATORS):
        fix = "remove it" if label else f"write it as in {name}(printers.state, OK)"
        raise ModelError(location, f"{name} {'takes no' if label else 'needs a'} label", fix)
    if function in ("or", "and") and any(len(term.type.labels) != 2 for term in terms):
        raise ModelError(location, f"{name} needs parents with two labels", "use exists or forall")

    if function in (*_LABEL_AGGREGATORS, "or", "and"):
        label_indices = [term.type.get_label_index(label, module) if label else 1 for term in terms]
        conditions = [
            (term, format_equality(term.sql, term.type.states[label_index]))
            for term, label_index in zip(terms, label_indices, strict=True)
        ]
        if function == "count":
            return _format_label_lookup(
                " + ".join(term.format_count(predicate) for term, predicate in conditions), result_type
            )
        operator = "or" if function in ("exists", "or") else "and"
        combined = f" {operator.upper()} ".join(
            term.format_aggregate(f"bool_{operator}", predicate) for term, predicate in conditions
        )
        return combined if result_type is BOOLEAN_TYPE else _format_label_lookup(f"({combined})::INT", result_type)
    if function == "sum":
        return _format_label_lookup(
            " + ".join(term.format_aggregate("sum", term.index_sql) for term in terms), result_type
        )
    if function == "median":
        return _format_label_lookup(_format_median(terms), result_type)
    lowest, highest = _format_extremum("min", "least", terms), _format_extremum("max", "greatest", terms)
    result = {"min": lowest, "max": highest, "amplitude": f"{highest} - {lowest}"}[function]
    return _format_label_lookup(
        f"coalesce({result}, {len(result_type.labels) - 1 if function == 'min' else 0})", result_type
    )


def _format_extremum(aggregate: str, scalar_function: str, terms: Sequence[AggregatorOperand]) -> str:
    parts = [term.format_aggregate(aggregate, term.index_sql) for term in terms]
    return f"{scalar_function}({', '.join(parts)})" if parts[1:] else parts[0]


def _format_median(terms: Sequence[AggregatorOperand]) -> str:
    """Return SQL for the mean of the two middle label indices of `terms`, rounded down."""
    if len(terms) == 1:
        return f"coalesce(floor({terms[0].format_aggregate('median', terms[0].index_sql)})::INT, 0)"
    # The two middle indices count the thresholds reached by more than half, and by at least half, of the terms.
    term_count = " + ".join(f"count({term.sql})" if term.is_multiple else "1" for term in terms)
    parts = []
    for label_index in range(1, max(len(term.type.labels) for term in terms)):
        count_at_least = " + ".join(term.format_count(f"{term.index_sql} >= {label_index}") for term in terms)
        parts.append(f"(sign(2 * ({count_at_least}) - greatest({term_count}, 1)) + 1)")
    return f"({' + '.join(parts) or 0}) // 2"


def _format_label_lookup(index_sql: str, o3_type: O3Type) -> str:
    clamped = f"least({index_sql}, {len(o3_type.labels) - 1})"
    if (range_start := _get_range_start(o3_type)) is not None:
        return f"{clamped} + {range_start}" if range_start else clamped
    return f"list_extract({_format_sql_list(o3_type.states)}, {clamped} + 1)"
