"""Name resolution: maps a dotted name in an expression to a slot chain and an attribute, column or parameter."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from prmdb.errors import ModelError, PrmdbError, format_list, suggest_name
from prmdb.ir.domains import StateOrder, annotate_state_order
from prmdb.ir.row_evaluation import has_matching_row
from prmdb.ir.templates import CHILD_STATE, FactorTemplate, ParameterAnnotation
from prmdb.model import spec
from prmdb.skeleton.classes import ModelClass, Skeleton, SlotStep
from prmdb.skeleton.rows import ColumnRef, ManyToOneJoin, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option
from prmdb_sql.types import get_decimal_scale

# The steps of a dotted name. A chain that starts at a class begins with None, which stands for the root relation.
SlotChain = tuple[SlotStep | None, ...]
ROOT_CHAIN: SlotChain = (None,)


class ResolvedName(NamedTuple):
    """The instance at the end of `slot_chain`, and the member that is read from it.

    Attributes:
        member: A column; the templates of same-named attributes, of which the instance may have one; or None for the
            instance's key.
        subscript: The text of the index expression, if a list column is subscripted.
    """

    slot_chain: SlotChain
    model_class: ModelClass | None
    member: tuple[FactorTemplate, ...] | ColumnRef | None
    subscript: str | None = None


class ResolutionContext(NamedTuple):
    """Where an expression occurs, which determines the names that it can use.

    Attributes:
        model_class: The enclosing class, or None in a query.
        columns_only: Whether columns take precedence over attributes, as in `observed` and `--where`.
        child_states: The states that the name `state` ranges over, if that name is defined.
        is_membership: Whether the expression is the `where` of a subclass.
        candidate: The step that the name `candidate` refers to, in the `weight` of an `among`.
    """

    model_class: ModelClass | None
    location: str
    error_type: type[PrmdbError] = ModelError
    columns_only: bool = False
    child_states: StateOrder | None = None
    is_membership: bool = False
    candidate: SlotStep | None = None


class NameResolver:
    """Resolves dotted names against the classes, rows and parameters of a model."""

    def __init__(self, skeleton: Skeleton, get_attribute: Callable[[ModelClass, str], FactorTemplate]) -> None:
        self.skeleton = skeleton
        self._get_attribute = get_attribute
        self._instance_steps: dict[tuple[ModelClass, tuple[str, ...]], SlotStep] = {}
        self.named_instances: dict[str, SlotStep] = {}

    def resolve_name(self, chain: spec.NameChain, context: ResolutionContext) -> ResolvedName | SqlExpr:
        """Resolve `chain` in `context`. The name `state` and a constant parameter resolve directly to SQL
        expressions.
        """
        first, rest = chain[0], chain[1:]
        name, model_class = first.name.lower(), context.model_class
        named_class = self.skeleton.classes.get(name)
        if context.child_states and name == "state" and not rest:
            return annotate_state_order(CHILD_STATE, context.child_states)
        if context.candidate and name == "candidate":
            return self._resolve_segments(
                ResolvedName((context.candidate,), context.candidate.model_class, None), chain, context
            )
        if not model_class and name in self.named_instances and first.key is None:
            return self._resolve_segments(
                ResolvedName((*ROOT_CHAIN, self.named_instances[name]), self.named_instances[name].model_class, None),
                chain,
                context,
            )
        if (
            model_class
            and not (named_class and first.key)
            and (resolved := self._resolve_member((), model_class, first, context))
        ):
            is_unresolvable = rest and resolved.member is not None
            if not (is_unresolvable and named_class):
                return self._resolve_segments(resolved, chain, context)
        if name in self.skeleton.model.parameters and not rest:
            if (overlay := self.skeleton.overlay) and name in overlay.parameters:
                return ResolvedName(ROOT_CHAIN, None, ColumnRef((), overlay.get_parameter_column(name)))
            literal = build.literal(self.skeleton.model.parameters[name])
            build.annotate(literal.unnest(), ParameterAnnotation(name))
            return literal
        if named_class and not named_class.has_rows:
            example = (
                f"{format_option('new', f'x={named_class.name}')}, and "
                f"x{''.join(f'.{segment.name}' for segment in rest)}"
            )
            fix = (
                "access an instance through a reference"
                if model_class
                else f"create a generic instance, as in {example}"
            )
            raise context.error_type(context.location, f"{named_class.name} has no rows", fix)
        if named_class:
            step = (
                self.get_class_step(named_class)
                if first.key is None
                else self.resolve_instance(named_class, first.key, context)
            )
            return self._resolve_segments(ResolvedName((*ROOT_CHAIN, step), named_class, None), chain, context)
        known_names = [
            *(self._list_member_names(model_class) if model_class else self.named_instances),
            *self.skeleton.model.parameters,
        ]
        fix = suggest_name(
            first.name, [*known_names, *(other_class.name for other_class in self.skeleton.classes.values())]
        )
        state_names = (
            state
            for other_class in self.skeleton.classes.values()
            for attribute in other_class.spec.attributes.values()
            for state in attribute.states or ()
        )
        fix = f"if it is a state, quote it: '{first.name}'" if first.name in state_names else fix
        description = (
            f"an attribute, reference or column of {model_class.name}, nor a parameter or"
            if model_class
            else "a parameter or"
        )
        raise context.error_type(context.location, f"{first.name} is not {description} a class", fix)

    def get_class_step(self, model_class: ModelClass) -> SlotStep:
        """Return the multi-valued step from the root relation to all rows of `model_class`."""
        return SlotStep(self.skeleton.get_path_to_root(model_class.relation)[0], model_class, is_inverse=True)

    def _resolve_segments(
        self, resolved: ResolvedName, chain: spec.NameChain, context: ResolutionContext
    ) -> ResolvedName:
        """Resolve the remaining segments of `chain`, given that its first segment is `resolved`."""
        for previous, segment in pairwise(chain):
            if resolved.member is not None or resolved.model_class is None:
                problem = f"{previous.name} is not a reference, so it has no {segment.name}"
                raise context.error_type(
                    context.location, problem, "declare it under `references`, with `to` and `via`"
                )
            next_member = self._resolve_member(resolved.slot_chain, resolved.model_class, segment, context)
            if next_member is None:
                problem = f"{resolved.model_class.name} has no attribute, reference or column {segment.name}"
                raise context.error_type(
                    context.location, problem, suggest_name(segment.name, self._list_member_names(resolved.model_class))
                )
            resolved = next_member
        return resolved

    def _resolve_member(
        self, slot_chain: SlotChain, model_class: ModelClass, segment: spec.NameSegment, context: ResolutionContext
    ) -> ResolvedName | None:
        resolved = self._look_up_member(slot_chain, model_class, segment.name.lower(), context)
        if resolved and isinstance(resolved.member, ColumnRef):
            self.skeleton.check_column_unambiguous(model_class.relation, resolved.member)
        if resolved is None or segment.key is None:
            return resolved
        if not isinstance(resolved.member, ColumnRef) or len(segment.key) > 1:
            problem = f"{segment.name} cannot take a key in brackets"
            raise context.error_type(context.location, problem, "start from a class, as in Class[key].attribute")
        return resolved._replace(subscript=segment.key[0])

    def _look_up_member(
        self, slot_chain: SlotChain, model_class: ModelClass, name: str, context: ResolutionContext
    ) -> ResolvedName | None:
        if context.columns_only and name in model_class.columns:
            return ResolvedName(slot_chain, model_class, model_class.columns[name])
        # A member that a subclass adds is visible in the whole class hierarchy, and is NULL for other instances.
        ancestors, hierarchy = model_class.get_ancestors(), model_class.get_hierarchy()
        # In a model, though, a class's own column comes before a sibling's attribute of that name.
        subclasses = (
            [] if context.is_membership else list(model_class.iter_descendants()) if context.model_class else hierarchy
        )
        for owners, column_owners in ((ancestors, []), (subclasses, ancestors), (hierarchy, hierarchy)):
            if defining_classes := [owner for owner in owners if name in owner.spec.attributes]:
                _check_privacy(
                    defining_classes[0] if defining_classes[0].spec.attributes[name].is_private else None, name, context
                )
                if owners is ancestors:
                    # A model's expression knows the states of its own class's attribute, and a query any subclass's.
                    replacing_classes = [] if context.model_class else model_class.find_replacing_classes(name)
                    defining_classes = [defining_classes[0], *replacing_classes]
                return ResolvedName(
                    slot_chain,
                    model_class,
                    tuple(
                        dict.fromkeys(self._get_attribute(defining_class, name) for defining_class in defining_classes)
                    ),
                )
            if step := next((owner.references[name] for owner in owners if name in owner.references), None):
                _check_privacy(step.private_to, name, context)
                return ResolvedName((*slot_chain, step), step.model_class, None)
            if column := next((owner.columns[name] for owner in column_owners if name in owner.columns), None):
                return ResolvedName(slot_chain, model_class, column)
        return None

    def _list_member_names(self, model_class: ModelClass) -> list[str]:
        return [
            name
            for related_class in model_class.get_hierarchy()
            for name in (*related_class.spec.attributes, *related_class.references, *related_class.columns)
        ]

    def resolve_key_text(self, model_class: ModelClass, text: str, context: ResolutionContext) -> SlotStep:
        """Return the step from the root relation to the row whose key is `text`, in the format of query results."""
        parts = tuple(map(str.strip, text.split(","))) if model_class.relation.key[1:] else (text,)
        return self.resolve_instance(model_class, parts, context)

    def resolve_instance(self, model_class: ModelClass, key: tuple[str, ...], context: ResolutionContext) -> SlotStep:
        """Return the step from the root relation to the row of `model_class` with the given `key`, which must exist."""
        if (model_class, key) in self._instance_steps:
            return self._instance_steps[model_class, key]
        relation = model_class.relation
        if len(key) != len(relation.key):
            problem = f"the key of {model_class.name} has {len(relation.key)} parts, not {len(key)}"
            raise context.error_type(
                context.location, problem, f"write {model_class.name}[{format_list(relation.key)}]"
            )
        key_values = tuple(
            cast_key_text(text, relation.columns[column]) for text, column in zip(key, relation.key, strict=True)
        )
        is_match = build.all_of(
            [*map(build.equal, relation.build_key_columns(), key_values, strict=False), model_class.build_membership()]
        )
        # A scenario may remove the row, which makes chains through it NULL.
        if not self.skeleton.overlay and not has_matching_row(self.skeleton, relation, is_match):
            key_text = ", ".join(key)
            raise context.error_type(
                context.location, f"{model_class.name} has no row {key_text}", self.suggest_key(model_class, key_text)
            )
        join = ManyToOneJoin(
            f"{model_class.name}[{', '.join(key)}]",
            self.skeleton.root_relation,
            relation,
            key_values,
            relation.build_key_columns(),
        )
        join.may_dangle, join.is_total = self.skeleton.live, not self.skeleton.overlay
        return self._instance_steps.setdefault((model_class, key), SlotStep(join, model_class))

    def suggest_key(self, model_class: ModelClass, key_text: str) -> str:
        """Return a fix that suggests the key of `model_class` with the smallest edit distance from `key_text`."""
        keys: SqlExpr = select_from(
            model_class.relation, {"text": model_class.relation.build_key_text()}, model_class.build_membership()
        )
        if not self.skeleton.source.is_remote:
            # The edit distance is quadratic in the length of a key, so compute it only for the most similar keys.
            similar_sql = (
                "SELECT text FROM $keys ORDER BY jaro_similarity(lower(text), lower($typed)) DESC, text LIMIT 200"
            )
            keys = build.template(similar_sql, keys=keys, typed=build.literal(key_text))
        closest_sql = "SELECT text FROM $keys ORDER BY damerau_levenshtein(lower(text), lower($typed)), text LIMIT 1"
        rows = self.skeleton.database.fetch_rows(build.template(closest_sql, keys=keys, typed=build.literal(key_text)))
        return f"did you mean {rows[0][0]}?" if rows else f"add rows to {model_class.relation.location}, which is empty"


def cast_key_text(text: str, sql_type: str) -> SqlExpr:
    """Return the SQL for `text` as a key of `sql_type`, or NULL. A plain DuckDB cast would round 1.6 to the key 2."""
    decimals = get_decimal_scale(sql_type)
    if decimals is not None and not re.fullmatch(rf"[+-]?\d+(\.\d{{0,{decimals}}}0*)?", text):
        return build.cast(build.literal(None), sql_type)
    return build.try_cast(build.literal(text), sql_type)


def _check_privacy(owner: ModelClass | None, name: str, context: ResolutionContext) -> None:
    """Raise if a model expression outside `owner` and its subclasses reads the private member `name`."""
    accessing_class = context.model_class
    if owner and accessing_class and context.error_type is ModelError and owner not in accessing_class.get_ancestors():
        fix = f"read a public attribute of {owner.name}, or remove `private`"
        raise ModelError(context.location, f"{name} is private to {owner.name}", fix)
