"""The meaning of a slot chain on a generic instance, in one partial world."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from prmdb.engines.base import Unsupported
from prmdb.engines.tabling.rule_compiler import RuleCompiler
from prmdb.engines.tabling.rules import Chain, Member, Outcomes, Rule
from prmdb.errors import ModelError
from prmdb.ir.domains import describe_invalid_state, format_state, parse_state
from prmdb.model import spec
from prmdb.skeleton.classes import ModelClass, SlotDefinition, SlotStep

# The value of a chain or of an expression on an instance. The value of a reference is None or a goal too: an instance
# with the empty chain, or a tabled instance with the chain that leads from it to the target.
type Goal = tuple[Instance, Chain | Rule]
# Returns the value of a goal in the current partial world, or interrupts the evaluation to compute it.
type ReadGoal = Callable[[Goal], Any]


class Instance:
    """A generic instance, which is the same object in every partial world.

    Attributes:
        model_class: Its class, or None for the query itself, whose fillers are the instances from `--new`.
        definition: The reference of `owner` that it fills.
        is_tabled: Whether its owner's world holds only the answers that it has given, and not its variables.
        depth: The number of its direct and indirect owners that are in the same world.
        assigned_values: The attributes and columns that have a given value, by lower-case name.
        fillers: Its generic fillers, by their step and class.
    """

    def __init__(
        self, model_class: ModelClass | None, definition: SlotDefinition | None = None, owner: Instance | None = None
    ) -> None:
        self.model_class, self.definition, self.owner = model_class, definition, owner
        self.is_tabled = False
        self.depth: int = owner.depth + 1 if owner else 0
        self.assigned_values: dict[str, Any] = {}
        self.fillers: dict[tuple[object, ModelClass], Instance] = {}


class Inputs(NamedTuple):
    """All that the distribution of a tabled instance depends on. `definition` is set if it reads its owner."""

    model_class: ModelClass | None
    bound_values: Mapping[str, Any] = frozendict()
    definition: SlotDefinition | None = None
    owner_values: Mapping[str, Any] = frozendict()

    def create_instance(self) -> Instance:
        """Return an instance that stands for every tabled instance with these inputs."""
        owner = Instance(self.definition.model_class) if self.definition else None
        instance = Instance(self.model_class, self.definition, owner)
        instance.assigned_values |= self.bound_values
        if owner:
            owner.assigned_values |= self.owner_values
        return instance


class MemberEvaluator:
    """Computes one goal from the values of others. `query_expressions` are all the expressions of the query."""

    def __init__(self, rules: RuleCompiler, query_expressions: Iterable[spec.ParsedExpression]) -> None:
        self.rules, self.analyzer, self.empty_chain = rules, rules.compiler.analyzer, rules.empty_chain
        expressions = (*spec.iter_expressions(rules.skeleton.model.classes), *query_expressions)
        self._name_chains = {
            tuple(segment.name.lower() for segment in chain)
            for expression in expressions
            for chain in expression.chains.values()
        }
        self._resolve_chain = cache(self._intern_reference_chain)
        self._get_states = cache(self._index_states)
        self._find_declaration = cache(self._search_declaration)
        self._find_owner_inputs = cache(self._search_owner_inputs)

    def compute_outcomes(self, goal: Goal, read_goal: ReadGoal) -> Outcomes:
        """Return the distribution of `goal`, whose instance is not tabled, given the values from `read_goal`."""
        instance, chain = goal
        if isinstance(chain, Rule):
            return chain.compute_outcomes(lambda parent: read_goal((instance, parent)))
        member = chain.member
        if chain.prefix is not self.empty_chain:
            assert chain.prefix
            if (target := read_goal((instance, chain.prefix))) is None:
                return [(None, 1.0)]
            extended = (target[0], target[1].append_member(member))
            is_deferred = target[0].is_tabled and isinstance(member, SlotStep)
            return [(extended if is_deferred else read_goal(extended), 1.0)]
        if isinstance(member, SlotStep):
            return [(self._follow_reference(instance, member, read_goal), 1.0)]
        return [(True, 1.0)] if member is None else self._compute_attribute(instance, member, read_goal)

    def read_inputs(self, instance: Instance, read_goal: ReadGoal) -> Inputs:
        """Return all that the tabled `instance` may read from outside."""
        if not (definition := instance.definition) or not (owner := instance.owner):
            return Inputs(instance.model_class)
        bound_values = frozendict({name: self._read_binding(instance, name, read_goal) for name in definition.bind})
        if not (names := self._find_owner_inputs(definition)):
            return Inputs(instance.model_class, bound_values)
        owner_values = frozendict({name: read_goal((owner, self.empty_chain.append_member(name))) for name in names})
        return Inputs(instance.model_class, bound_values, definition, owner_values)

    def _read_binding(self, instance: Instance, name: str, read_goal: ReadGoal) -> Any:
        assert instance.definition and instance.owner
        rule = self.rules.compile_expression(instance.definition.bind[name], instance.definition.model_class)
        return read_goal((instance.owner, rule))

    def _search_declaration(self, model_class: ModelClass, member: Member) -> Any:
        """Return the class that declares the attribute `member`, or the definition of the reference, or None."""
        ancestors = model_class.get_ancestors()
        if model_class.is_uncertain or any(subclass.spec.where for subclass in model_class.iter_descendants()):
            raise Unsupported(f"the subclass of a generic {model_class.name} depends on a `where`")
        if not isinstance(member, SlotStep):
            return next((ancestor for ancestor in ancestors if member in ancestor.spec.attributes), None)
        assert member.slot
        return next((definition for definition in member.slot.definitions if definition.model_class in ancestors), None)

    def _compute_attribute(self, instance: Instance, name: str, read_goal: ReadGoal) -> Outcomes:
        assert instance.model_class
        declaring_class = self._find_declaration(instance.model_class, name)
        if name in instance.assigned_values:
            value = instance.assigned_values[name]
        elif instance.definition and name in instance.definition.bind:
            value = self._read_binding(instance, name, read_goal)
        elif declaring_class:
            rule = self.rules.compile_attribute(declaring_class, name)
            outcomes = self.compute_outcomes((instance, rule), read_goal)
            if rule.template.cpd.is_random or not rule.template.declared_states:
                return outcomes
            ((value, _),) = outcomes
        else:
            value = None
        return [(self._convert_to_state(declaring_class, name, value) if declaring_class else value, 1.0)]

    def _index_states(self, model_class: ModelClass, name: str) -> dict[Any, spec.State]:
        return {state: state for state in model_class.spec.attributes[name].states or ()}

    def _convert_to_state(self, model_class: ModelClass, name: str, value: Any) -> Any:
        attribute = model_class.spec.attributes[name]
        if value is None or not attribute.states:
            return value
        if (state := self._get_states(model_class, name).get(value)) is not None:
            return state
        if (state := parse_state(text := format_state(value), attribute.states)) is None:
            raise ModelError(attribute.location, *describe_invalid_state(text, attribute.name, attribute.states))
        return state

    def _intern_reference_chain(self, definition: SlotDefinition, index: int | str, target: ModelClass) -> Chain:
        """Return the chain that `definition` binds to the name `index`, or that is its fill with that `index`."""
        fill = spec.ChainFill(definition.bind[index]) if isinstance(index, str) else definition.fills[index].fill
        assert isinstance(fill, spec.ChainFill)
        steps = self.analyzer.resolve_chain(definition.model_class, fill.chain, target)
        if steps[0] is None:
            raise Unsupported(f"{fill.chain.text} is a row")
        return self.rules.intern_chain(steps)

    def _follow_reference(self, instance: Instance, step: SlotStep, read_goal: ReadGoal) -> Goal | None:
        if instance.model_class is None:
            return self.get_filler(instance, step, step.model_class), self.empty_chain
        if step.slot is None or step.is_many:
            raise Unsupported(f"{step.join.name} has many values")
        if (filled := instance.definition) and instance.owner:
            if step.slot is (filled.slot if step.is_inverse else filled.inverse_slot):
                return instance.owner, self.empty_chain
            if not step.is_inverse and (name := step.slot.name.lower()) in filled.bind:
                return read_goal((instance.owner, self._resolve_chain(filled, name, step.model_class)))
        if step.is_inverse or not (definition := self._find_declaration(instance.model_class, step)):
            return None
        read_rule = partial(self.rules.compile_expression, owner=definition.model_class)
        for index, (condition, fill) in enumerate(definition.fills or [(None, spec.GenericFill())]):
            if condition and not read_goal((instance, read_rule(condition))):
                continue
            if isinstance(fill, spec.AmongFill):
                raise Unsupported(f"{step.slot.name} chooses `among` rows")
            if isinstance(fill, spec.ChainFill):
                return read_goal((instance, self._resolve_chain(definition, index, definition.target)))
            if fill is None:
                return None
            filler_class = self.analyzer.get_filler_class(definition, fill)
            return self.get_filler(instance, definition, filler_class), self.empty_chain
        problem = f"no case of the `fill` of {step.slot.name} applies"
        raise ModelError(definition.location, problem, "end the list with `- else:`")

    def get_filler(self, owner: Instance, link: SlotDefinition | SlotStep, model_class: ModelClass) -> Instance:
        """Return the filler of `owner` for `link`, which is a reference or the step to an instance from `--new`."""
        if (link, model_class) not in owner.fillers:
            definition = link if isinstance(link, SlotDefinition) else None
            filler = owner.fillers[link, model_class] = Instance(model_class, definition, owner)
            filler.is_tabled = not definition or self._find_owner_inputs(definition) is not None
        return owner.fillers[link, model_class]

    def _search_owner_inputs(self, definition: SlotDefinition) -> list[str] | None:
        """Return the attributes of its owner that a filler of `definition` may read.

        Returns None if it may read more: a bound reference, or a longer chain through the owner.
        """
        if definition.inverse_slot and definition.inverse_slot.get_step().is_many:
            raise Unsupported(f"the inverse of {definition.slot.name} has a `count`")
        steps = [item for model_class in definition.target.get_hierarchy() for item in model_class.references.items()]
        inverse_names = {
            name
            for name, step in steps
            if step.slot is (definition.slot if step.is_inverse else definition.inverse_slot)
        }
        chains = [chain for chain in self._name_chains if not inverse_names.isdisjoint(chain)]
        attribute_names = {
            name for ancestor in definition.model_class.get_ancestors() for name in ancestor.spec.attributes
        }
        if any(name in definition.bind for name, _ in steps) or any(
            len(chain) != 2 or chain[1] not in attribute_names for chain in chains
        ):
            return None
        return sorted({name for _, name in chains})
