"""The scope in which an expression is bound: its rows, and the instances at the ends of its slot chains."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.instances import BindingContext, InstanceRef
from prmdb.compiler.resolver import ROOT_CHAIN, ResolutionContext, SlotChain
from prmdb.model.expressions import is_aggregate
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.rows import Relation
from prmdb_sql.build import SqlExpr


class ExpressionScope(NamedTuple):
    """The rows on which an expression is evaluated, and the slot chains that are bound to instances there.

    Attributes:
        bound_instances: The instance at the end of each bound slot chain.
        reference_uses: Collects the references that the expression follows.
        row_filter: The predicate of the rows on which the expression's value is used. None means all rows.
    """

    context: ResolutionContext
    relation: Relation
    bound_instances: Mapping[SlotChain, InstanceRef]
    reference_uses: list[ReferenceUse]
    row_filter: SqlExpr | None = None
    # For each slot chain that an enclosing aggregate binds, its prefix up to that aggregate's first step.
    aggregate_prefixes: Mapping[SlotChain, SlotChain] = {}

    def get_bound_prefix_length(self, slot_chain: SlotChain) -> int:
        """Return the length of the longest prefix of `slot_chain` that is bound to an instance."""
        return max((len(bound) for bound in self.bound_instances if slot_chain[: len(bound)] == bound), default=0)

    def reads_only_from(self, start: SlotChain, slot_chains: Iterable[SlotChain]) -> bool:
        """Return whether `slot_chains` read only from the root, or from the instance at the end of `start` and
        beyond.
        """
        prefix_lengths = ((slot_chain, self.get_bound_prefix_length(slot_chain)) for slot_chain in slot_chains)
        return all(
            slot_chain[:length] == ROOT_CHAIN or (slot_chain[: len(start)] == start and length <= len(start))
            for slot_chain, length in prefix_lengths
        )

    def get_binding_context(self) -> BindingContext:
        return BindingContext(self.relation, None, self.reference_uses, self.row_filter)


def iter_outermost_terms(sql_expr: SqlExpr) -> Iterator[SqlExpr]:
    """Yield the names and aggregates in `sql_expr` that are not inside an aggregate."""
    if isinstance(sql_expr, exp.Placeholder) or is_aggregate(sql_expr):
        yield sql_expr
    else:
        for child in sql_expr.iter_expressions():
            yield from iter_outermost_terms(child)
