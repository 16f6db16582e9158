"""The class graph of a model: its classes, their attributes, the dependencies among those, and the references."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from prmdb.compiler.resolver import NameResolver, ResolutionContext, ResolvedName
from prmdb.ir.templates import FactorTemplate
from prmdb.model import spec
from prmdb.model.spec import iter_expressions
from prmdb.options import InferenceOptions
from prmdb.session import Project
from prmdb.skeleton.classes import ModelClass, Skeleton
from prmdb.skeleton.references import resolve_references
from prmdb.skeleton.rows import ColumnRef, count_rows


class GraphAttribute(NamedTuple):
    """An attribute or an uncertain reference. `is_recorded` means that the tables have a column for it, even if all
    NULL.
    """

    owner: str
    name: str
    states: tuple[str, ...]
    is_computed: bool
    is_recorded: bool


class GraphClass(NamedTuple):
    """A class. `row_count` is None for a subclass, whose rows are counted in its parent."""

    name: str
    row_count: int | None
    attributes: tuple[GraphAttribute, ...]


class GraphDependency(NamedTuple):
    """An edge between attributes. `chains` are the slot chains by which the child's expressions name the parent."""

    parent: GraphAttribute
    child: GraphAttribute
    chains: tuple[str, ...]
    is_aggregate: bool


class ClassRelationship(NamedTuple):
    """The references from `source` to `target`. If `names` is empty, `source` extends `target`."""

    source: str
    target: str
    names: tuple[str, ...]


class ClassGraph(NamedTuple):
    """The nodes and edges of a model's class diagram."""

    classes: tuple[GraphClass, ...]
    dependencies: tuple[GraphDependency, ...]
    relations: tuple[ClassRelationship, ...]


# An attribute, the slot chain that names it, and whether that chain is multi-valued.
_ParentUse = tuple[GraphAttribute, str, bool]


def build_class_graph(project: Project, options: InferenceOptions) -> ClassGraph:
    """Build the class graph of `project`.

    This reads the tables for foreign keys and row counts, but runs no inference, so it works before the model is
    learned.
    """
    with project.connect_source(options) as source:
        skeleton = Skeleton(project.model, source, live=False)
        resolve_references(skeleton)
        model_classes = [skeleton.classes[name] for name in project.model.classes]
        row_counts = count_rows(source.database, dict.fromkeys(model_class.relation for model_class in model_classes))
        collector = _DependencyCollector(skeleton)
        classes = (
            GraphClass(
                model_class.name,
                None if model_class.superclass else row_counts[model_class.relation],
                collector.get_attributes(model_class),
            )
            for model_class in model_classes
        )
        relations = (relation for model_class in model_classes for relation in _iter_relationships(model_class))
        return ClassGraph(tuple(classes), tuple(collector.collect_dependencies()), tuple(relations))


class _DependencyCollector:
    """Resolves slot chains as the compiler does, but with placeholder factor templates for the attributes."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._model_classes = [skeleton.classes[name] for name in skeleton.model.classes]
        self._attribute_by_template: dict[FactorTemplate, GraphAttribute] = {}
        self._resolver = NameResolver(skeleton, self._create_placeholder)
        self._uncertain_references: dict[tuple[ModelClass, str], GraphAttribute] = {}
        for model_class in self._model_classes:
            for name, reference in model_class.spec.references.items():
                has_among = any(isinstance(case.fill, spec.AmongFill) for case in reference.fills)
                if has_among or any(
                    self._iter_parent_uses(
                        model_class, _get_filler_expressions(reference), candidate=model_class.references[name]
                    )
                ):
                    self._uncertain_references[model_class, name] = GraphAttribute(
                        model_class.name, reference.name, (), False, bool(reference.via)
                    )

    def get_attributes(self, model_class: ModelClass) -> tuple[GraphAttribute, ...]:
        references = (reference for (owner, _), reference in self._uncertain_references.items() if owner is model_class)
        return *(_build_attribute(model_class, name) for name in model_class.spec.attributes), *references

    def collect_dependencies(self) -> Iterator[GraphDependency]:
        chains_by_edge: dict[tuple[GraphAttribute, GraphAttribute], dict[str, bool]] = {}
        for model_class in self._model_classes:
            for child, uses in self._iter_uses_by_child(model_class):
                for parent, chain, is_many in uses:
                    chains_by_edge.setdefault((parent, child), {})[chain] = is_many
        return (GraphDependency(*pair, tuple(chains), any(chains.values())) for pair, chains in chains_by_edge.items())

    def _iter_uses_by_child(self, model_class: ModelClass) -> Iterator[tuple[GraphAttribute, Iterator[_ParentUse]]]:
        for name, attribute in model_class.spec.attributes.items():
            weights = tuple(
                case.distribution for case in attribute.cases if isinstance(case.distribution, spec.WeightFunctionSpec)
            )
            others = tuple(
                case.distribution
                for case in attribute.cases
                if not isinstance(case.distribution, spec.WeightFunctionSpec)
            )
            conditions = tuple(case.condition for case in attribute.cases)
            yield (
                _build_attribute(model_class, name),
                self._iter_parent_uses(
                    model_class, (attribute.value, attribute.parents, attribute.regression, conditions, others)
                ),
            )
            yield (
                _build_attribute(model_class, name),
                self._iter_parent_uses(model_class, weights, child_states=attribute.states),
            )
        for name, reference in model_class.spec.references.items():
            step = model_class.references[name]
            if uncertain_reference := self._uncertain_references.get((model_class, name)):
                yield (
                    uncertain_reference,
                    self._iter_parent_uses(model_class, _get_filler_expressions(reference), candidate=step),
                )
            for bound_name, expression in reference.bind.items():
                if owner := next(
                    (
                        ancestor
                        for ancestor in step.model_class.get_ancestors()
                        if bound_name in ancestor.spec.attributes
                    ),
                    None,
                ):
                    yield _build_attribute(owner, bound_name), self._iter_parent_uses(model_class, expression)

    def _iter_parent_uses(self, model_class: ModelClass, declaration: object, **context: Any) -> Iterator[_ParentUse]:
        """Yield each attribute and uncertain reference that the expressions in `declaration` read."""
        for expression in iter_expressions(declaration):
            for chain in expression.chains.values():
                resolved = self._resolver.resolve_name(
                    chain, ResolutionContext(model_class, expression.location, **context)
                )
                if not isinstance(resolved, ResolvedName):
                    continue
                text, steps = (
                    ".".join(segment.name for segment in chain),
                    [step for step in resolved.slot_chain if step],
                )
                if not isinstance(resolved.member, ColumnRef):
                    is_many = any(step.is_many for step in steps)
                    yield from (
                        (self._attribute_by_template[template], text, is_many) for template in resolved.member or ()
                    )
                slots = (step.slot for step in steps if step.slot and step is not context.get("candidate"))
                followed = (
                    (definition.model_class, slot.name.lower()) for slot in slots for definition in slot.definitions
                )
                yield from (
                    (self._uncertain_references[key], text, False)
                    for key in followed
                    if key in self._uncertain_references
                )

    def _create_placeholder(self, model_class: ModelClass, name: str) -> FactorTemplate:
        self._attribute_by_template[
            template := FactorTemplate(name, model_class.relation, model_class.spec.location)
        ] = _build_attribute(model_class, name)
        return template


def _get_filler_expressions(reference: spec.ReferenceSpec) -> tuple[spec.ParsedExpression | None, ...]:
    """Return the expressions that determine the number or the identity of the fillers of `reference`."""
    weights = (case.fill.weight for case in reference.fills if isinstance(case.fill, spec.AmongFill))
    return reference.filler_count, *(case.condition for case in reference.fills), *weights


def _build_attribute(model_class: ModelClass, name: str) -> GraphAttribute:
    attribute = model_class.spec.attributes[name]
    is_recorded = name in model_class.columns if attribute.reads_own_column else attribute.observed is not None
    return GraphAttribute(
        model_class.name,
        attribute.name,
        tuple(map(spec.format_state, attribute.states or ())),
        bool(attribute.value),
        is_recorded,
    )


def _iter_relationships(model_class: ModelClass) -> Iterator[ClassRelationship]:
    if model_class.superclass:
        yield ClassRelationship(model_class.name, model_class.superclass.name, ())
    names_by_target: dict[str, list[str]] = {}
    for step in model_class.references.values():
        if not step.is_inverse:
            names_by_target.setdefault(step.model_class.name, []).append(step.join.name)
    for target, reference_names in names_by_target.items():
        yield ClassRelationship(model_class.name, target, tuple(reference_names))
