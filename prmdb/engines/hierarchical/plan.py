"""The hierarchical plan: lifted variable elimination of each attribute for all rows, with messages along
foreign keys.
"""

import math
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from prmdb.engines.base import Unsupported
from prmdb.engines.hierarchical.factors import get_uncertain_parents
from prmdb.errors import format_list
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import AggregateCpd, FactorTemplate, ParentRef, sort_topologically
from prmdb.skeleton.rows import ManyToOneJoin, Relation


class FactorScope:
    """The variables of a lifted factor, which has one instance per row. It is compared by identity."""

    def __init__(self, variables: tuple[ParentRef, ...]) -> None:
        self.variables = variables


class TemplateElimination(NamedTuple):
    """The elimination of `template` from the product of `inputs`.

    The bucket's axes are `template`, followed by the variables of `message`.
    """

    template: FactorTemplate
    inputs: tuple[FactorScope, ...]
    message: FactorScope


class Message(NamedTuple):
    """A message along a foreign key: `received` is the product of `sent` over the rows that `join` maps to one target
    row.

    If `aggregate` is set, `sent` is the result of eliminating its term, and `received` also ranges over the aggregate.
    """

    join: ManyToOneJoin
    sent: FactorScope
    received: FactorScope
    aggregate: FactorTemplate | None = None


class RelationStage(NamedTuple):
    """The eliminations and messages of one relation. `constants` are the factors that have no variables left."""

    relation: Relation
    factors: dict[FactorTemplate, FactorScope]
    incoming_messages: tuple[Message, ...]
    eliminations: tuple[TemplateElimination, ...]
    outgoing_messages: tuple[Message, ...]
    constants: tuple[FactorScope, ...]


def build_hierarchical_plan(graph: TemplateGraph) -> list[RelationStage]:
    """Return the stages for `graph`, with each relation before the relations that it references.

    Raises:
        Unsupported: If `graph` has no hierarchical plan.
    """
    for templates, is_cycle in sort_topologically(list(graph.templates)):
        if is_cycle:
            raise Unsupported(
                f"{templates[0]} depends on itself through other rows, so the elimination order depends on the data"
            )
    if weighted := next((template for template in graph.templates if template.frequency), None):
        raise Unsupported(f"{weighted.relation.name} has a `frequency`, which applies only to a ground network")
    targets = {target.template for target in graph.targets}
    factors: dict[Relation, dict[FactorTemplate, FactorScope]] = defaultdict(dict)
    aggregate_by_term: dict[FactorTemplate, FactorTemplate] = {}
    predecessors: dict[Relation, list[Relation]] = defaultdict(list)
    for template in (
        *graph.templates,
        *(input_template for input_template in graph.inputs if input_template in targets),
    ):
        parents = get_uncertain_parents(graph, template)
        joins = [join for parent in parents for join in parent.chain]
        if isinstance(template.cpd, AggregateCpd):
            if template.cpd.function not in ("min", "max") or template.cpd.term in aggregate_by_term:
                raise Unsupported(
                    f"{template} has no closed form: only a single bool_or, bool_and, min or max per term has one"
                )
            aggregate_by_term[template.cpd.term] = template
            joins = [template.cpd.join]
        else:
            factors[template.relation][template] = FactorScope((ParentRef((), template), *parents))
        predecessors[template.relation] += []
        for join in joins:
            predecessors[join.target].append(join.source)
    try:
        relations = list(TopologicalSorter(predecessors).static_order())
    except CycleError as error:
        raise Unsupported(f"the references among {format_list(dict.fromkeys(error.args[1]))} form a loop") from None

    stages: list[RelationStage] = []
    for relation in relations:
        incoming_messages = tuple(
            message for stage in stages for message in stage.outgoing_messages if message.join.target is relation
        )
        stages.append(_plan_stage(relation, factors[relation], incoming_messages, aggregate_by_term))
    return stages


def _plan_stage(
    relation: Relation,
    factors: dict[FactorTemplate, FactorScope],
    incoming_messages: tuple[Message, ...],
    aggregate_by_term: dict[FactorTemplate, FactorTemplate],
) -> RelationStage:
    """Eliminate the local variables of `relation` greedily, and turn the remaining factors into outgoing messages."""
    active_factors = [*factors.values(), *(incoming.received for incoming in incoming_messages)]
    local_variables = list(
        dict.fromkeys(member for factor in active_factors for member in factor.variables if not member.chain)
    )

    def get_neighbors(variable: ParentRef) -> tuple[ParentRef, ...]:
        scopes = (factor.variables for factor in active_factors if variable in factor.variables)
        return tuple(dict.fromkeys(other for scope in scopes for other in scope if other != variable))

    def estimate_cost(variable: ParentRef) -> tuple[bool, int]:
        """Return a sort key: whether `variable` is an aggregate's term, then the approximate size of its message.

        A term is eliminated last, when its only remaining neighbors are variables of its owner.
        """
        return variable.template in aggregate_by_term, math.prod(
            len(neighbor.template.declared_states or (0, 1)) for neighbor in get_neighbors(variable)
        )

    eliminations, outgoing_messages = [], []
    while local_variables:
        local_variables.remove(variable := min(reversed(local_variables), key=estimate_cost))
        message, inputs = (
            FactorScope(get_neighbors(variable)),
            tuple(factor for factor in active_factors if variable in factor.variables),
        )
        active_factors = [*(factor for factor in active_factors if factor not in inputs), message]
        eliminations.append(TemplateElimination(variable.template, inputs, message))
        if aggregate := aggregate_by_term.get(variable.template):
            assert isinstance(aggregate.cpd, AggregateCpd)
            # If the terms' rows also read the aggregate, it occurs twice in the scope, which selects the diagonal.
            scope = (ParentRef((), aggregate), *_rebase_scope(aggregate.cpd.join, message, relation))
            outgoing_messages.append(Message(aggregate.cpd.join, active_factors.pop(), FactorScope(scope), aggregate))
    for factor in (remaining_factor for remaining_factor in active_factors if remaining_factor.variables):
        join = factor.variables[0].chain[0]
        outgoing_messages.append(Message(join, factor, FactorScope(_rebase_scope(join, factor, relation))))
    constants = tuple(factor for factor in active_factors if not factor.variables)
    return RelationStage(relation, factors, incoming_messages, tuple(eliminations), tuple(outgoing_messages), constants)


def _rebase_scope(join: ManyToOneJoin, factor: FactorScope, relation: Relation) -> tuple[ParentRef, ...]:
    """Return the variables of `factor` relative to the target of `join`. Raise if one is not reached through `join`."""
    if any(variable.chain[:1] != (join,) for variable in factor.variables):
        names = format_list(
            dict.fromkeys(
                ".".join([*map(str, variable.chain), variable.template.name]) for variable in factor.variables
            )
        )
        raise Unsupported(
            f"each row of {relation.name} ties together {names}, which are not reachable through a single reference"
        )
    return tuple(ParentRef(variable.chain[1:], variable.template) for variable in factor.variables)
