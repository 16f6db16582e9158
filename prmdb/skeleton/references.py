"""Resolves foreign keys and declared references into reference slots, joins, and forward and inverse steps."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from prmdb.errors import ErrorCollector, ModelError
from prmdb.model.spec import AmongFill, ChainFill, ReferenceSpec
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, Skeleton, SlotDefinition, SlotStep, cast_for_comparison
from prmdb.skeleton.column_types import get_collated_type
from prmdb.skeleton.relations import find_column
from prmdb.skeleton.rows import ColumnRef, ManyToOneJoin, Relation, make_symbol
from prmdb.source.tables import ForeignKey
from prmdb_sql import build
from prmdb_sql.collations import BINARY, apply_collation, get_collation
from prmdb_sql.types import are_compatible


@dataclass(frozen=True, eq=False)
class _ReferenceDeclaration:
    """One class's reference, from a foreign key of its table (`is_foreign_key`), from the model (`spec`), or both."""

    name: str
    model_class: ModelClass
    target: ModelClass
    source_columns: tuple[ColumnRef, ...]
    target_columns: tuple[str, ...]
    is_foreign_key: bool
    spec: ReferenceSpec | None = None

    @property
    def is_optional(self) -> bool:
        return bool(self.spec and self.spec.fills)

    @property
    def is_open(self) -> bool:
        fills = self.spec.fills if self.spec else ()
        return not self.source_columns or any(case.condition or case.fill is not None for case in fills)


def resolve_references(skeleton: Skeleton) -> None:
    """Add every class's reference slots, their joins and their inverses to `skeleton`."""
    errors = ErrorCollector()
    declarations_by_slot: dict[tuple[Relation, str, Relation], list[_ReferenceDeclaration]] = defaultdict(list)
    for model_class in skeleton.classes.values():
        with errors.collect_errors():
            for declaration in _collect_declarations(skeleton, model_class):
                declarations_by_slot[
                    model_class.relation, declaration.name.lower(), declaration.target.relation
                ].append(declaration)
    errors.raise_if_any()

    _mark_possibly_uncertain(skeleton)
    definitions: dict[_ReferenceDeclaration, SlotDefinition] = {}
    for declarations in declarations_by_slot.values():
        with errors.collect_errors():
            definitions |= _add_slot(skeleton, declarations)
    for declaration, definition in definitions.items():
        with errors.collect_errors():
            _check_override(declaration, definition.slot)
            _add_inverse(
                declaration,
                definition,
                [
                    other
                    for other in definitions
                    if other.model_class is declaration.model_class and other.source_columns
                ],
            )
    errors.raise_if_any()


def _mark_possibly_uncertain(skeleton: Skeleton) -> None:
    """Set `may_be_uncertain` on each class whose `where`, or an inherited one, names an attribute or a filled
    reference.

    The test uses names only, because binding `where` would need the references.
    """
    specs = [model_class.spec for model_class in skeleton.classes.values()]
    uncertain_names = {name for spec in specs for name, reference in spec.references.items() if reference.fills}
    uncertain_names |= {name for spec in specs for name in spec.attributes}
    for model_class in skeleton.classes.values():
        chains = [
            chain
            for ancestor in model_class.get_ancestors()
            if ancestor.spec.where
            for chain in ancestor.spec.where.chains.values()
        ]
        model_class.may_be_uncertain = any(
            segment.name.lower() in uncertain_names for chain in chains for segment in chain
        )


def _add_slot(
    skeleton: Skeleton, declarations: list[_ReferenceDeclaration]
) -> dict[_ReferenceDeclaration, SlotDefinition]:
    """Add one slot for `declarations`. An open slot has a join for each foreign key; any other has a single join."""
    slot, first = ReferenceSlot(declarations[0].name), declarations[0]
    slot.is_open = any(declaration.is_open or declaration.model_class.may_be_uncertain for declaration in declarations)
    definitions = {
        declaration: SlotDefinition(slot, declaration.model_class, declaration.target, declaration.spec)
        for declaration in declarations
    }
    slot.definitions = sorted(definitions.values(), key=lambda definition: -len(definition.model_class.get_ancestors()))
    if len({definition.filler_count is None for definition in slot.definitions}) > 1:
        problem = f"some versions of reference {slot.name} have a `count`, and some have none"
        raise ModelError(slot.definitions[0].location, problem, "give each a `count`, or give one of them another name")
    skeleton.slots.append(slot)
    for group in (
        [[declaration] for declaration in declarations if declaration.source_columns]
        if slot.is_open
        else [declarations]
    ):
        skeleton.joins.append(join := _build_join(skeleton, group))
        join.is_total &= not slot.is_open
        if skeleton.overlay:
            # The database's constraints do not apply to edited rows.
            join.may_dangle, join.may_be_null = True, join.required_condition is not None
        for declaration in group:
            definitions[declaration].join = join
            if declaration.target.superclass:
                skeleton.subclass_constraints.append((join, declaration.model_class, declaration.target))
    if slot.is_open:
        join = ManyToOneJoin(slot.name, first.model_class.relation, first.target.relation, (), ())
    for declaration in declarations:
        private_to = declaration.model_class if declaration.spec and declaration.spec.is_private else None
        declaration.model_class.references[declaration.name.lower()] = SlotStep(
            join, declaration.target, False, private_to, slot
        )
    return definitions


def _collect_declarations(skeleton: Skeleton, model_class: ModelClass) -> list[_ReferenceDeclaration]:
    """Return the class's declared references, and its uniquely named foreign keys that the model does not redeclare."""
    foreign_keys = [
        declaration
        for key in (model_class.table.foreign_keys if model_class.table else ())
        for declaration in _convert_foreign_key(skeleton, model_class, key)
    ]
    model_declarations = [
        _resolve_declared_reference(skeleton, model_class, reference, foreign_keys)
        for reference in model_class.spec.references.values()
    ]
    redeclared = {
        (frozenset(declaration.source_columns), declaration.target.relation) for declaration in model_declarations
    }
    names = [declaration.name.lower() for declaration in foreign_keys]
    return model_declarations + [
        declaration
        for declaration in foreign_keys
        if (frozenset(declaration.source_columns), declaration.target.relation) not in redeclared
        and declaration.name.lower() not in model_class.spec.references
        and names.count(declaration.name.lower()) == 1
    ]


def _convert_foreign_key(
    skeleton: Skeleton, model_class: ModelClass, foreign_key: ForeignKey
) -> list[_ReferenceDeclaration]:
    """Return a reference for `foreign_key` to each class that is bound to its target table."""
    source_columns = tuple(model_class.columns[column.lower()] for column in foreign_key.columns)
    is_composite = len(foreign_key.columns) > 1
    name = (
        foreign_key.target.split(".")[-1]
        if is_composite
        else re.sub(r"(?<=.)(_[iI][dD]|Id)$", "", foreign_key.columns[0])
    )
    if model_class.subclass_join and set(foreign_key.columns) == set(model_class.subclass_join.target.key):
        return []
    declarations = []
    for target in skeleton.classes.values():
        if target.table and target.table.name == foreign_key.target:
            target_columns = foreign_key.target_columns
            if target.subclass_join:
                base_key_columns = dict(zip(target.subclass_join.target.key, target.relation.key, strict=True))
                target_columns = tuple(base_key_columns.get(column, "") for column in target_columns)
            if all(target_columns):
                declarations.append(
                    _ReferenceDeclaration(
                        name, model_class, target, source_columns, target_columns, is_foreign_key=True
                    )
                )
    return declarations


def _resolve_declared_reference(
    skeleton: Skeleton, model_class: ModelClass, reference: ReferenceSpec, foreign_keys: list[_ReferenceDeclaration]
) -> _ReferenceDeclaration:
    """Resolve `reference`, reusing the one of `foreign_keys` that has its columns or, without `via`, its name."""
    target = skeleton.classes[reference.to.lower()]
    if not reference.via:
        # A reference without `via` that has the name of a foreign key declares the fill of that key.
        for declaration in () if reference.filler_count else foreign_keys:
            if declaration.name.lower() == reference.name.lower() and declaration.target.relation is target.relation:
                return replace(declaration, name=reference.name, target=target, spec=reference)
        return _ReferenceDeclaration(reference.name, model_class, target, (), (), False, reference)
    if not target.has_rows:
        problem = f"`via` holds keys of {target.name}, which has no rows"
        raise ModelError(reference.location, problem, f"give {target.name} a `table`, `sql` or `rows`, or remove `via`")
    column_names = {column_ref.column: "" for column_ref in model_class.columns.values()}
    source_columns = tuple(
        model_class.columns[find_column(column_names, column, reference.location).lower()] for column in reference.via
    )
    for declaration in foreign_keys:
        if set(declaration.source_columns) == set(source_columns) and declaration.target.relation is target.relation:
            return replace(declaration, name=reference.name, target=target, spec=reference)
    if len(source_columns) != len(target.relation.key):
        problem = (
            f"`via` has {len(source_columns)} columns, but the key of {target.name} is {', '.join(target.relation.key)}"
        )
        raise ModelError(reference.location, problem, "list a column for each part of the key, in its order")
    return _ReferenceDeclaration(
        reference.name, model_class, target, source_columns, target.relation.key, False, reference
    )


def _build_join(skeleton: Skeleton, declarations: list[_ReferenceDeclaration]) -> ManyToOneJoin:
    """Build one join for a reference and its overrides. Each row uses the declaration of its most specific class."""
    declarations = sorted(declarations, key=lambda declaration: -len(declaration.model_class.get_ancestors()))
    source, target, target_columns = (
        declarations[0].model_class.relation,
        declarations[0].target.relation,
        declarations[0].target_columns,
    )
    if mismatched := next(
        (declaration for declaration in declarations if set(declaration.target_columns) != set(target_columns)), None
    ):
        problem = f"the versions of reference {mismatched.name} point at different columns of {target.name}"
        raise ModelError(mismatched.model_class.spec.location, problem, "give one of them another name")

    def select_by_class(values: list[build.SqlExpr]) -> build.SqlExpr:
        branches = [
            (declaration.model_class.build_membership(), value)
            for declaration, value in zip(declarations, values, strict=True)
        ]
        return (
            build.case(branches) if declarations[-1].model_class.superclass else build.case(branches[:-1], values[-1])
        )

    source_keys, target_keys = [], []
    for column in target_columns:
        column_refs = [
            declaration.source_columns[declaration.target_columns.index(column)] for declaration in declarations
        ]
        target_type = get_collated_type(skeleton, target, ColumnRef((), column))
        source_types = [get_collated_type(skeleton, source, column_ref) for column_ref in column_refs]
        other_type = next(
            (source_type for source_type in source_types if not are_compatible(source_type, target_type)), target_type
        )
        foreign_key = select_by_class(
            [cast_for_comparison(make_symbol(column_ref), other_type, target_type) for column_ref in column_refs]
        )
        if any(get_collation(source_type) != get_collation(target_type) for source_type in source_types):
            # A foreign key is compared and grouped by the collation of the key that it points at.
            foreign_key = apply_collation(foreign_key, get_collation(target_type) or BINARY)
        source_keys.append(foreign_key)
        target_keys.append(cast_for_comparison(make_symbol(ColumnRef((), column)), target_type, other_type))

    is_required = [not declaration.is_optional for declaration in declarations]
    required_condition = select_by_class([build.literal(flag) for flag in is_required]) if any(is_required) else None
    is_total = all(is_required) and declarations[-1].model_class.superclass is None
    join = ManyToOneJoin(
        declarations[0].name,
        source,
        target,
        tuple(source_keys),
        tuple(target_keys),
        required_condition=required_condition,
        is_total=is_total,
    )
    join.may_dangle = not all(
        declaration.is_foreign_key
        and declaration.model_class.table
        and declaration.model_class.table.are_foreign_keys_valid
        for declaration in declarations
    )
    join.may_be_null &= not all(
        declaration.model_class.table
        and all(
            column_ref.column in declaration.model_class.table.not_null for column_ref in declaration.source_columns
        )
        for declaration in declarations
    )
    return join


def _check_override(declaration: _ReferenceDeclaration, slot: ReferenceSlot) -> None:
    """Raise if `declaration` overrides an inherited reference with one to a different class hierarchy."""
    for ancestor in declaration.model_class.get_ancestors()[1:]:
        inherited = ancestor.references.get(declaration.name.lower())
        if inherited and not inherited.is_inverse and inherited.slot is not slot:
            problem = (
                f"reference {declaration.name} overrides one to {inherited.model_class.name} with one "
                f"to {declaration.target.name}"
            )
            raise ModelError(
                declaration.model_class.spec.location,
                problem,
                f"point it at {inherited.model_class.name} or a subclass of it",
            )


def _add_inverse(
    declaration: _ReferenceDeclaration, definition: SlotDefinition, siblings: list[_ReferenceDeclaration]
) -> None:
    """Add the inverse step to the target class, or pair the slot with the target's reference of the inverse's name."""
    model_class, target = declaration.model_class, declaration.target
    declared_name = declaration.spec.inverse if declaration.spec else None
    if not (
        declared_name
        or declaration.source_columns
        or any(isinstance(case.fill, AmongFill | ChainFill) for case in definition.fills)
    ):
        return
    table_name = model_class.table.name.split(".")[-1] if model_class.table else model_class.name
    is_ambiguous = model_class.relation is target.relation or any(
        sibling.target is target for sibling in siblings if sibling is not declaration
    )
    name = (declared_name or (f"{table_name}_as_{declaration.name}" if is_ambiguous else table_name)).lower()
    existing_step = target.references.get(name)
    opposite_step = next(
        (ancestor.references[name] for ancestor in target.get_ancestors() if name in ancestor.references), None
    )
    if (
        opposite_step
        and opposite_step.slot
        and not opposite_step.is_inverse
        and _is_same_relationship(declaration, definition, opposite_step, bool(declared_name))
    ):
        definition.inverse_slot = opposite_step.slot
        for opposite_definition in opposite_step.slot.definitions:
            opposite_definition.inverse_slot = opposite_definition.inverse_slot or definition.slot
    elif existing_step is None and (declared_name or declaration.is_foreign_key or name not in target.columns):
        target.references[name] = SlotStep(
            model_class.references[declaration.name.lower()].join, model_class, True, None, definition.slot
        )
    elif declared_name and existing_step and existing_step.is_inverse and existing_step.slot is not definition.slot:
        problem = f"{target.name} already has an inverse named {declared_name}"
        raise ModelError(definition.location, problem, "give this inverse another name")


def _is_same_relationship(
    declaration: _ReferenceDeclaration, definition: SlotDefinition, opposite_step: SlotStep, is_inverse_declared: bool
) -> bool:
    """Return whether `opposite_step` is the inverse of `declaration`.

    The default name of an inverse may coincide with an unrelated foreign key, such as a department's head `professor`.
    """
    assert opposite_step.slot
    if opposite_step.model_class.relation is declaration.model_class.relation:
        return is_inverse_declared or (
            bool(declaration.source_columns)
            and not any(opposite_definition.join for opposite_definition in opposite_step.slot.definitions)
        )
    if is_inverse_declared and definition.slot.is_open:
        problem = (
            f"its inverse is {declaration.target.name}.{opposite_step.slot.name}, which leads to "
            f"{opposite_step.model_class.name}"
        )
        raise ModelError(
            definition.location, problem, f"name a reference to {declaration.model_class.name}, or a new name"
        )
    return False
