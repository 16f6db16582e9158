"""The instances that an expression is compiled for: database rows, and generic instances attached to rows."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.resolver import SlotChain
from prmdb.errors import SQL_ERROR_SEPARATOR
from prmdb.ir.templates import FactorTemplate, ParentRef, TemplateLabel, TemplateName
from prmdb.model.spec import State
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, SlotDefinition, SlotStep
from prmdb.skeleton.rows import JoinPath, ManyToOneJoin, Relation, find_symbols
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class InstanceRef(NamedTuple):
    """The row at the end of the join path `chain`, or the `generic` instance that is attached to that row."""

    chain: JoinPath = ()
    generic: GenericInstance | None = None

    def prepend_path(self, chain: JoinPath) -> InstanceRef:
        """Return the same instance as seen from the rows that reach this reference's start by `chain`."""
        return InstanceRef(chain + self.chain, self.generic)

    def get_relation(self, start: Relation) -> Relation:
        """Return the relation at the end of `chain`, which begins at the relation `start`."""
        return self.chain[-1].target if self.chain else start


class BindingContext(NamedTuple):
    """The relation, instance and row filter for which an expression is compiled.

    Attributes:
        instance: The generic instance on each row of `relation`, or None for the row itself.
        reference_uses: Collects the references that the expression follows.
        row_filter: The predicate of the rows on which the expression's value is used. None means all rows.
    """

    relation: Relation
    instance: GenericInstance | None
    reference_uses: list[ReferenceUse]
    row_filter: SqlExpr | None = None

    def restrict_rows(self, conditions: Iterable[SqlExpr]) -> BindingContext:
        """Return a copy whose row filter also requires those `conditions` that read no random variable."""
        return self._replace(
            row_filter=build_row_filter([*([self.row_filter] if self.row_filter else []), *conditions])
        )

    def record_reference_uses(self, chain: JoinPath) -> None:
        """Record that the rows that satisfy `row_filter` follow every join of `chain`."""
        self.reference_uses.extend(
            ReferenceUse(self.relation, chain[:length], self.row_filter) for length in range(1, len(chain) + 1)
        )


class AggregateReduction(NamedTuple):
    """An aggregate's function and its result over zero rows. `cap` and `is_divisor` are as in `AggregateCpd`."""

    function: str
    empty_value: State | None
    cap: int | None = None
    is_divisor: bool = False


class Accessor:
    """A value that can be read from an instance. It compares by identity.

    Attributes:
        type_prototype: An expression with the same type and states as the value.
        build_expression: Compiles the value for the instance of a binding context.
        attribute: The class and name of the attribute, if the value is just that attribute.
        is_shallow: Whether the value needs none of the instance's own variables.
        reduction: How the values of a counted reference's fillers are combined.
    """

    def __init__(
        self,
        serial_number: int,
        name: TemplateName,
        type_prototype: SqlExpr,
        build_expression: Callable[[BindingContext], SqlExpr],
    ) -> None:
        self.serial_number = serial_number
        self.name = str(name)
        self.label = name if isinstance(name, TemplateLabel) else TemplateLabel("member", name)
        self.type_prototype = type_prototype
        self.build_expression = build_expression
        self.attribute: tuple[ModelClass, str] | None = None
        self.is_shallow = False
        self.reduction: AggregateReduction | None = None


class GenericInstance:
    """An instance without a database row, attached to each row of `relation` that satisfies `row_filter`.

    Until it is unrolled, it is marginalized to its interface: `templates` then holds only the values that are read from
    it, and their distribution comes from solving its class.

    Attributes:
        model_class: Its class. None if it stands for the owner or the root of a class that is solved in isolation.
        definition: The slot definition that it fills.
        existence_condition: The uncertain condition under which it exists.
        filler_count: If set, the instance stands for that many exchangeable fillers.
    """

    def __init__(
        self,
        name: str,
        relation: Relation,
        model_class: ModelClass | None = None,
        definition: SlotDefinition | None = None,
        owner: InstanceRef | None = None,
    ) -> None:
        self.name = name
        self.relation = relation
        self.model_class = model_class
        self.definition = definition
        self.owner = owner or InstanceRef()
        # The names of the references that lead to the instance from its row, or the name that `--new` gives it.
        self.path = tuple(name.split(".")) if name else ()
        self.link_count: int = self.owner.generic.link_count + 1 if self.owner.generic else 0
        # Like `link_count`, except that the links of one long slot chain count as one.
        self.depth: int = self.owner.generic.depth + 1 if self.owner.generic else 0
        self.row_filter: SqlExpr | None = None
        self.existence_condition: SqlExpr | None = None
        self.filler_count: SqlExpr | None = None
        self.max_filler_count: SqlExpr | None = None
        self.is_unrolled = False
        self.templates: dict[Accessor, FactorTemplate] = {}
        # The columns and references that `--do` has set, for an instance from `--new`.
        self.column_overrides: dict[str, SqlExpr] = {}
        self.reference_overrides: dict[ReferenceSlot, SlotStep] = {}

    def get_binding_context(self, reference_uses: list[ReferenceUse]) -> BindingContext:
        return BindingContext(self.relation, self, reference_uses, self.row_filter)


class SelectionMode(Enum):
    """How the uncertain weights of an `among` are normalized."""

    # By a variable for their total if it has few states, and otherwise by an exponential race.
    AUTO = auto()
    # By their total, so that the model has no auxiliary random variable; unless a discrete model has too many totals.
    TOTAL = auto()
    # As AUTO, but no domain depends on a parameter, and a stored key is evidence about the parameters.
    LEARNING = auto()


class UnrollingRequired(Exception):
    """The class cannot be solved separately from the instances around it."""


def is_uncertain(expression: SqlExpr) -> bool:
    """Return whether `expression` reads a random variable."""
    return bool(find_symbols(expression, ParentRef))


def is_constant(expression: SqlExpr, value: bool) -> bool:
    return isinstance(expression, exp.Boolean) and expression.this is value


def build_conjunction(conditions: Iterable[SqlExpr]) -> SqlExpr | None:
    """Return the AND of `conditions`, or None if it is trivially true."""
    nontrivial = [condition for condition in conditions if not is_constant(condition, True)]
    return build.all_of(nontrivial) if nontrivial else None


def build_row_filter(conditions: Iterable[SqlExpr]) -> SqlExpr | None:
    """Return the AND of those `conditions` that read no random variable, or None if it is trivially true."""
    return build_conjunction(condition for condition in conditions if not is_uncertain(condition))


def guard_expression(conditions: Iterable[SqlExpr], expression: SqlExpr) -> SqlExpr:
    """Return an expression that equals `expression` if all `conditions` hold, and is NULL otherwise."""
    guard = build_conjunction(conditions)
    return build.case([(guard, expression)]) if guard else expression


def build_error_call(problem: str, fix: str) -> SqlExpr:
    """Return an expression that raises when it is evaluated, and thus only for the parent states that reach it."""
    return build.call("error", build.literal(SQL_ERROR_SEPARATOR.join(["", problem, fix])))


class GuardedStep(NamedTuple):
    """One possible resolution of a step: if `conditions` hold, it leads to `target` and then along `remaining_steps`.

    Attributes:
        join: If set, the step has one result for each source row that `join` maps to the current row and that satisfies
            `source_conditions`. `target` is then relative to that source row.
        choice: If those rows are the candidates of an `among`, the template for the index of the chosen one.
        block_path: With `choice`, the path from a candidate through its blocks to the current row.
    """

    conditions: tuple[SqlExpr, ...]
    target: InstanceRef
    remaining_steps: SlotChain = ()
    join: ManyToOneJoin | None = None
    source_conditions: tuple[SqlExpr, ...] = ()
    choice: FactorTemplate | None = None
    block_path: JoinPath = ()

    def is_possible(self) -> bool:
        return not any(is_constant(condition, False) for condition in (*self.conditions, *self.source_conditions))
