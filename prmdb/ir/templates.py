"""Factor templates, the compiler's intermediate representation.

A template stands for one random variable on each row of a relation. It holds the conditional probability distribution
(CPD) that those variables share, as SQL expressions over columns and parent templates.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import count
from typing import Any, Literal, NamedTuple

from prmdb.arrays import FloatArray, IntArray
from prmdb.errors import ModelError, PrmdbError
from prmdb.ir.constant_tables import SUM_TOLERANCE as SUM_TOLERANCE
from prmdb.ir.constant_tables import ConstantTable
from prmdb.model.spec import State
from prmdb.skeleton.checks import IntegrityCheck, ReferenceUse
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import (
    ColumnRef,
    JoinPath,
    LazyPredicate,
    ManyToOneJoin,
    Relation,
    find_symbols,
    get_symbol,
    make_symbol,
)
from prmdb_sql.build import SqlExpr, literal, rewrite_tree

# Returns the replacement of a node of an expression, or None to keep the node.
ReplaceNode = Callable[[SqlExpr], SqlExpr | None]

# Normalization modes: how the weights of a distribution become probabilities.
MUST_SUM_TO_ONE, NORMALIZE, UNNORMALIZED = range(3)
# 1 - p may come out just below zero when p is a rounded 1.
NEGATIVE_WEIGHT_TOLERANCE = 1e-12


class ParentRef(NamedTuple):
    """A symbol for the variable of `template` on the row at the end of the join path `chain`; NULL if there is none."""

    chain: JoinPath
    template: FactorTemplate

    def format_path(self) -> str:
        """Return the slot chain and the template's name, as in `home.strong`."""
        return ".".join([*map(str, self.chain), self.template.name])


class ChildState(NamedTuple):
    """A symbol for the state of the child variable, whose weight a stochastic CPD computes."""


CHILD_STATE = make_symbol(ChildState())


class ParameterAnnotation(NamedTuple):
    """The annotation of a literal that is the value of the model's parameter `name`, which learning can vary."""

    name: str


class DeterministicCpd(NamedTuple):
    """A CPD that computes the variable's value from its parents.

    Attributes:
        components: The SQL expressions of the value. With more than one, each state is a tuple.
        state_orders: For each component, the order by which its text states are sorted, or None.
    """

    components: tuple[SqlExpr, ...]
    state_orders: tuple[tuple[State, ...] | None, ...] = (None,)

    @property
    def is_random(self) -> bool:
        return False

    def get_expressions(self) -> tuple[SqlExpr, ...]:
        return self.components

    def rewrite_expressions(self, replace: ReplaceNode) -> DeterministicCpd:
        return self._replace(components=tuple(rewrite_tree(component, replace) for component in self.components))


class ParametricCase(NamedTuple):
    """A distribution of `family` with `arguments`, which applies if `condition` is true. None is always true."""

    condition: SqlExpr | None
    family: str
    arguments: tuple[SqlExpr, ...]

    def rewrite_expressions(self, replace: ReplaceNode) -> ParametricCase:
        arguments = tuple(rewrite_tree(argument, replace) for argument in self.arguments)
        return ParametricCase(self.condition and rewrite_tree(self.condition, replace), self.family, arguments)


class ParametricCpd(NamedTuple):
    """The CPD of a real or of a count with no top state. The first of `cases` whose condition is true applies.

    The families are `normal(mean, sd)`, `lognormal(mean_of_log, sd)`, `gamma(mean, shape)`,
    `student_t(mean, scale, df)`, `poisson(mean)`, `negative_binomial(mean, dispersion)` and
    `binomial(probability, trials)`, whose arguments are DOUBLE. `constant(value)` is a point mass, whose value may read
    parents or be NULL. `flat()` is an input: the variable must be observed, and has no factor.
    """

    cases: tuple[ParametricCase, ...]

    @property
    def is_random(self) -> bool:
        return True

    def get_expressions(self) -> tuple[SqlExpr, ...]:
        return tuple(part for case in self.cases for part in (case.condition, *case.arguments) if part is not None)

    def rewrite_expressions(self, replace: ReplaceNode) -> ParametricCpd:
        return ParametricCpd(tuple(case.rewrite_expressions(replace) for case in self.cases))


class StochasticCpd(NamedTuple):
    """A CPD that gives `CHILD_STATE` the weight `weight * exp(exponent)`, so that a tiny weight cannot underflow to 0.

    `normalization` evaluates to `MUST_SUM_TO_ONE`, `NORMALIZE` or `UNNORMALIZED`, or to NULL if no case applies.

    `cases` states the same distribution in a form that can be differentiated, with the families `logit(log_odds)`,
    `ordered_logit(score, *cuts)`, `censored_poisson(mean)` and `weights(weight, normalization, exponent)`. It is empty
    if there would be only `weights`. `state_weights(normalization, weight, exponent, ...)` has one weight and one
    exponent for each state.
    """

    weight: SqlExpr
    normalization: SqlExpr
    exponent: SqlExpr = literal(0)
    cases: tuple[ParametricCase, ...] = ()

    @property
    def is_random(self) -> bool:
        return True

    def get_expressions(self) -> tuple[SqlExpr, ...]:
        return self.weight, self.normalization, self.exponent

    def get_cases(self) -> tuple[ParametricCase, ...]:
        """Return `cases`, or the single `weights` case that stands for them if there are none."""
        return self.cases or (ParametricCase(None, "weights", self.get_expressions()),)

    def rewrite_expressions(self, replace: ReplaceNode) -> StochasticCpd:
        weight, normalization, exponent = (rewrite_tree(expression, replace) for expression in self.get_expressions())
        cases = tuple(case.rewrite_expressions(replace) for case in self.cases)
        return StochasticCpd(weight, normalization, exponent, cases)


class AggregateCpd(NamedTuple):
    """A CPD that aggregates the variables of `term` over the rows that `join` maps to the variable's row.

    Attributes:
        function: sum, avg, min, max, median or mode.
        empty_value: The result over zero rows.
        cap: The value at which a sum saturates, if any.
        is_divisor: Whether a sum normalizes its terms, so that the least of them must keep its own digits.
    """

    function: str
    join: ManyToOneJoin
    term: FactorTemplate
    empty_value: State | None
    cap: int | None = None
    is_divisor: bool = False

    @property
    def is_random(self) -> bool:
        return False

    def get_expressions(self) -> tuple[SqlExpr, ...]:
        return ()

    def rewrite_expressions(self, replace: ReplaceNode) -> AggregateCpd:
        return self


class DiscreteDomain(NamedTuple):
    """All the values that a template takes on any row, in ascending order. None, for NULL, comes last."""

    values: tuple[Any, ...]
    sql_type: str


# The domain of a template that has no rows, or whose rows have not been evaluated yet.
UNKNOWN_DOMAIN = DiscreteDomain((None,), "")


class FactorErrorBound(NamedTuple):
    """A bound on the error of a recursively approximated factor.

    Attributes:
        log_ratio: Each entry is correct within a factor of `exp(log_ratio)`, apart from `residual_mass`.
        residual_mass: The additive error of the entries that no such factor bounds.
        description: The widest probability interval, for error messages. Empty if the factor is exact.
    """

    log_ratio: float = 0.0
    residual_mass: float = 0.0
    description: str = ""

    def add_bound(self, other: FactorErrorBound, multiplicity: float = 1) -> FactorErrorBound:
        """Return this bound plus `multiplicity` times `other`, with the description of the larger contribution."""
        is_wider = multiplicity * (other.log_ratio + other.residual_mass) > self.log_ratio + self.residual_mass
        return FactorErrorBound(
            self.log_ratio + multiplicity * other.log_ratio,
            self.residual_mass + multiplicity * other.residual_mass,
            (other if is_wider else self)[2],
        )


class StoppingCriteria(NamedTuple):
    """When iterative structured variable elimination stops, if its bounds converge slowly.

    Attributes:
        tolerance: The error bound that is acceptable for one instance.
        deadline: The `time.monotonic` value at which to stop.
    """

    tolerance: float = 1e-9
    deadline: float = math.inf

    def split_tolerance(self, instance_count: int) -> StoppingCriteria:
        """Return the criteria for each of `instance_count` instances that share the tolerance equally."""
        return self._replace(tolerance=self.tolerance / max(instance_count, 1))


class JointDistribution(NamedTuple):
    """The joint distribution of a generic instance's outputs, given its inputs.

    `log_probabilities` has one axis for the input configurations, followed by one axis for each of `domains`.
    """

    domains: tuple[DiscreteDomain, ...]
    log_probabilities: FloatArray
    error_bound: FactorErrorBound = FactorErrorBound()


class InterfaceCpd(NamedTuple):
    """The CPD of one output of a generic instance, given the instance's inputs and its previous outputs (chain rule).

    Attributes:
        solve: Computes the joint distribution of all outputs. It takes the domain of each component of `inputs`, a
            matrix of state indices with one row per input configuration, and the stopping criteria.
        inputs: The values that the instance reads from outside.
        previous_outputs: The outputs that this one is conditioned on, by their axis in the joint distribution.
        axis: The axis of this output.
    """

    solve: Callable[[tuple[DiscreteDomain, ...], IntArray, StoppingCriteria], JointDistribution]
    inputs: DeterministicCpd
    previous_outputs: Mapping[int, ParentRef]
    axis: int

    @property
    def is_random(self) -> bool:
        return True

    def get_expressions(self) -> tuple[SqlExpr, ...]:
        return self.inputs.components

    def rewrite_expressions(self, replace: ReplaceNode) -> InterfaceCpd:
        return self._replace(inputs=self.inputs.rewrite_expressions(replace))


# Every kind of CPD. Each has `is_random` (whether its parents leave the value uncertain), `get_expressions` and
# `rewrite_expressions`. Other code that treats the kinds differently ends its `match` with `assert_never`, so mypy
# lists every statement that a new kind must extend.
type Cpd = DeterministicCpd | StochasticCpd | ParametricCpd | AggregateCpd | InterfaceCpd


class TemplateLabel(NamedTuple):
    """What an internal template represents, at the end of the slot chain `references`. It prints as the template's
    name.

    `kind` is "member" or "aggregate" for the member or aggregate written as `text`, "instance" for the instance itself,
    and "choice" for its choice among candidates.
    """

    kind: Literal["member", "aggregate", "instance", "choice"]
    text: str
    references: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.kind == "choice":
            return f"{self.text} {'.'.join(self.references)}"
        return ".".join([*self.references, self.text])

    def prepend_text(self, prefix: str) -> TemplateLabel:
        return self._replace(text=f"{prefix} {self.text}")

    def prepend_references(self, references: Iterable[str]) -> TemplateLabel:
        return self._replace(references=(*references, *self.references))


# A plain string names a template that corresponds to no expression that a query could contain.
TemplateName = str | TemplateLabel


_template_ids = count()
# The fields that a revision may change and still keep its `constant_table`.
_EVIDENCE_FIELDS = frozenset({"observed_value", "is_query_evidence"})


class FactorTemplate:
    """One random variable for each row of `relation`, and the CPD that those variables share.

    The compiler assigns the fields of the templates that it creates, since recursive ones refer to each other before
    they are complete. Those that it hands over are frozen, and `replace` returns an edited revision. All revisions of a
    template have the same `id` and compare equal, so a `ParentRef` or a dictionary key stays valid across edits.

    Attributes:
        location: The source location to report in errors, which are raised as `error_type`.
        row_filter: The predicate of the rows that have the variable. None means all rows.
        observed_value: The expression of a row's observation, which is NULL if the row is unobserved.
        is_right_censored: Whether the last state also stands for every larger count.
        is_real: Whether the variable has no finite domain: it is a real, or a count with no top state. For a
            deterministic or aggregate template, only its copy in a `TemplateGraph` says so.
        reads_reals: Whether any ancestor is real. It is set only in a `TemplateGraph`.
        stored_observation: For a real attribute, `observed_value` before its conversion to DOUBLE, for messages.
        frequency: The number of alike rows that a row stands for, as a DOUBLE over plain columns. None means 1.
        must_be_observed: The predicate of the rows that have no CPD and therefore need an observation.
        reference_uses: The references that the CPD follows, whose foreign keys must be checked.
        checks: Further integrity checks to run if the template is relevant.
        constant_table: The CPD as an array over `parent_filters`, if it is known in that form. `cpd` is then compiled
            only when it is read, by `compile_cpd`.
    """

    id: int
    name: str
    label: TemplateLabel | None
    relation: Relation
    location: str
    declared_states: tuple[State, ...] | None
    # The states that the variable may be compared with, in ascending order, if they are known.
    state_order: tuple[State, ...] | None
    # Each parent, with the predicate of the rows on which it is a parent. None means all rows.
    parent_filters: dict[ParentRef, SqlExpr | None]
    reference_uses: list[ReferenceUse]
    checks: list[IntegrityCheck]
    constant_table: ConstantTable | None = None
    compile_cpd: Callable[[], Cpd] | None = None
    row_filter: SqlExpr | None = None
    observed_value: SqlExpr | None = None
    is_right_censored = False
    is_real = False
    reads_reals = False
    stored_observation: SqlExpr | None = None
    frequency: SqlExpr | None = None
    must_be_observed: SqlExpr | None = None
    is_attribute = False
    # The most general class that has the attribute, and the attribute's name. Also set for generic instances.
    attribute: tuple[ModelClass, str] | None = None
    # Whether it is read from a generic instance or through an open reference. If so, `type_prototype` is an
    # expression with the same type and states.
    is_generic = False
    type_prototype: SqlExpr | None = None
    # Whether it is a common subexpression, shared by all equal subexpressions.
    is_shared = False
    # Whether it is the selector of an `among`; and whether its CPD also has the weights, and reads no variable.
    is_selector = is_plain_selector = False
    # Evidence from the query is checked for consistency even if it cannot affect the result.
    is_query_evidence = False
    # If the template is the evidence that a reference's stored key provides, that key as text.
    stored_key: SqlExpr | None = None
    error_type: type[PrmdbError] = ModelError
    _is_frozen = False
    # The last result of `get_column_inputs`, with the CPD that it is for.
    _column_inputs: tuple[object, Iterable[ColumnRef | LazyPredicate]] | None = None
    _original: FactorTemplate | None = None

    def __init__(
        self, name: TemplateName, relation: Relation, location: str, declared_states: tuple[State, ...] | None = None
    ) -> None:
        # This bypasses `__setattr__`, since a wide model has thousands of templates.
        vars(self).update(
            id=next(_template_ids),
            name=str(name),
            label=name if isinstance(name, TemplateLabel) else None,
            relation=relation,
            location=location,
            declared_states=declared_states,
            state_order=declared_states,
            parent_filters={},
            reference_uses=[],
            checks=[],
        )

    @cached_property
    def cpd(self) -> Cpd:
        """The CPD, which the compiler assigns unless it sets `compile_cpd`."""
        if self.compile_cpd is None:
            raise AttributeError(f"the template {self} has no CPD yet")
        return self._original.cpd if self._original else self.compile_cpd()

    @property
    def is_stochastic(self) -> bool:
        """Whether `cpd` is a `StochasticCpd`. This does not compile it."""
        return self.constant_table is not None or isinstance(self.cpd, StochasticCpd)

    def get_aggregate_cpd(self) -> AggregateCpd | None:
        """Return `cpd` if it is an `AggregateCpd`, without compiling it."""
        return self.cpd if self.constant_table is None and isinstance(self.cpd, AggregateCpd) else None

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FactorTemplate) and self.id == other.id

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_frozen:
            raise AttributeError(f"cannot assign {name!r}: the template {self} is frozen; use replace()")
        object.__setattr__(self, name, value)

    @property
    def original(self) -> FactorTemplate:
        """The template that the compiler created, of which this one is a revision."""
        return self._original or self

    def freeze(self) -> FactorTemplate:
        """Make assignment to any field raise `AttributeError`, and return the template."""
        vars(self)["_is_frozen"] = True
        return self

    def replace(self, **changes: Any) -> FactorTemplate:
        """Return a frozen revision with the field values in `changes`. Its collections are immutable copies."""
        revision = object.__new__(FactorTemplate)
        fields = vars(revision)
        fields.update(vars(self), **changes, _is_frozen=True, _original=self.original)
        fields.update(
            parent_filters=frozendict(revision.parent_filters),
            reference_uses=tuple(revision.reference_uses),
            checks=tuple(revision.checks),
        )
        if changes and not _EVIDENCE_FIELDS.issuperset(changes):
            fields["constant_table"] = None
        return revision

    def __repr__(self) -> str:
        return f"{self.relation.name}.{self.name}" if self.is_attribute else self.name

    @property
    def is_internal(self) -> bool:
        """Whether only other templates read this one."""
        return self.is_generic or self.is_shared

    def set_cpd(self, cpd: DeterministicCpd | StochasticCpd | ParametricCpd, row_filter: SqlExpr | None = None) -> None:
        """Set the CPD, and make every template that it references a parent on the rows that satisfy `row_filter`."""
        self.cpd = cpd
        self.parent_filters = {
            parent: row_filter
            for expression in self.get_expressions()
            for parent in find_symbols(expression, ParentRef)
        }

    def get_parent_templates(self) -> list[FactorTemplate]:
        return [cpd.term] if (cpd := self.get_aggregate_cpd()) else [parent.template for parent in self.parent_filters]

    def get_expressions(self) -> tuple[SqlExpr, ...]:
        """Return the SQL expressions of the CPD. An aggregate has none, and an interface CPD has those of its
        inputs.
        """
        return self.cpd.get_expressions()

    def get_column_inputs(self) -> list[ColumnRef | LazyPredicate]:
        """Return the distinct columns and lazy predicates that the CPD reads."""
        if self.constant_table:
            return []
        if self._column_inputs is None or self._column_inputs[0] is not self.cpd:
            inputs = dict.fromkeys(
                column_input
                for expression in self.get_expressions()
                for column_input in find_symbols(expression, ColumnRef, LazyPredicate)
            )
            vars(self)["_column_inputs"] = self.cpd, inputs
            return list(inputs)
        return list(self._column_inputs[1])


# Maps any revision of a template to the one that a query or a graph uses.
GetRevision = Callable[[FactorTemplate], FactorTemplate]


def link_templates(
    templates: Iterable[FactorTemplate], get_revision: GetRevision
) -> dict[FactorTemplate, FactorTemplate]:
    """Map each of `templates` to a frozen copy of `get_revision(template)` whose parents are those copies.

    SQL expressions are shared and not rewritten, so a `ParentRef` inside one only identifies its parent. To read a
    parent's CPD or evidence, reach it through `parent_filters` or `get_parent_templates`.
    """
    copies = {template: get_revision(template).replace() for template in templates}

    def link_parent(parent: FactorTemplate) -> FactorTemplate:
        return copies.get(parent) or get_revision(parent)

    # The graph may have cycles, so the copies are linked after all of them exist.
    for template in copies.values():
        vars(template)["parent_filters"] = frozendict(
            (ParentRef(parent.chain, link_parent(parent.template)), row_filter)
            for parent, row_filter in template.parent_filters.items()
        )
        if cpd := template.get_aggregate_cpd():
            vars(template)["cpd"] = cpd._replace(term=link_parent(cpd.term))
    return copies


def get_declared_states(expression: SqlExpr) -> tuple[State, ...] | None:
    """Return the declared states of the parent that `expression` consists of, or None for any other expression."""
    parent = get_symbol(expression.unnest())
    return parent.template.declared_states if isinstance(parent, ParentRef) else None


def find_ancestors[T](parents: Mapping[T, Iterable[T]], starts: Iterable[T]) -> dict[T, None]:
    """Return `starts` and all their ancestors in the graph `parents`, as an ordered set."""
    visited = dict.fromkeys(starts)
    pending = list(visited)
    while pending:
        unvisited = [parent for parent in parents.get(pending.pop(), ()) if parent not in visited]
        visited |= dict.fromkeys(unvisited)
        pending += unvisited
    return visited


def find_cycles(templates: list[FactorTemplate]) -> list[list[FactorTemplate]]:
    """Return the cyclic components of `sort_topologically`. It takes linear time if there is none."""
    _, parents = _index_parents(templates)
    ranks = {index: rank for rank, index in enumerate(_list_postorder(parents))}
    if all(ranks[parent] < rank for index, rank in ranks.items() for parent in parents[index]):
        return []
    return [component for component, is_cycle in sort_topologically(templates) if is_cycle]


def _index_parents(templates: list[FactorTemplate]) -> tuple[dict[FactorTemplate, int], dict[int, list[int]]]:
    """Return the index of each of `templates`, and for each index those of its parents among them."""
    indices = {template: index for index, template in enumerate(templates)}
    return indices, {
        index: [parent for parent in map(indices.get, template.get_parent_templates()) if parent is not None]
        for template, index in indices.items()
    }


def sort_topologically(templates: list[FactorTemplate]) -> list[tuple[list[FactorTemplate], bool]]:
    """Return the strongly connected components of `templates`, parents first, and whether each is cyclic.

    Parents that are not in `templates` are ignored.
    """
    indices, parents = _index_parents(templates)
    # Each set of ancestors is a bit mask. Without a cycle, one pass in postorder completes them.
    ancestors, previous = dict.fromkeys(_list_postorder(parents), 0), None
    while ancestors != previous:
        previous = ancestors.copy()
        for index in previous:
            for parent in parents[index]:
                ancestors[index] |= ancestors[parent] | 1 << parent
    components: dict[bytes, tuple[int, list[FactorTemplate], bool]] = {}
    for template, index in indices.items():
        mask = ancestors[index] | 1 << index
        # Integers are hashed modulo 2**61 - 1, so the masks of a chain would collide.
        key = mask.to_bytes(mask.bit_length() // 8 + 1)
        components.setdefault(key, (mask.bit_count(), [], mask == ancestors[index]))[1].append(template)
    return [component[1:] for component in sorted(components.values(), key=lambda component: component[0])]


def _list_postorder(parents: Mapping[int, list[int]]) -> list[int]:
    """Return the vertices of the graph `parents` in the order in which a depth-first search finishes them."""
    order, visited, stack = [], set(), [(vertex, False) for vertex in parents]
    while stack:
        vertex, is_finished = stack.pop()
        if is_finished:
            order.append(vertex)
        elif vertex not in visited:
            visited.add(vertex)
            stack += [(vertex, True), *((parent, False) for parent in parents[vertex])]
    return order
