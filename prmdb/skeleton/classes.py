"""Binds a model's classes to a source's tables, and defines the class hierarchy and its reference slots."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from prmdb.errors import ErrorCollector, ModelError
from prmdb.model.spec import AmongFill, ChainFill, ClassSpec, ModelSpec, ReferenceSpec
from prmdb.skeleton.case_table import bind_case_table
from prmdb.skeleton.relations import build_class_relation
from prmdb.skeleton.rows import (
    PARTITION_COLUMN,
    ColumnRef,
    JoinPath,
    LazyPredicate,
    ManyToOneJoin,
    Relation,
    find_symbols,
    make_symbol,
    select_from,
)
from prmdb.skeleton.small_tables import ColumnArrays, fetch_small_table, make_range_arrays
from prmdb.source.csv.ambiguity import check_unambiguous
from prmdb.source.open_source import Source
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import are_compatible


class SlotDefinition:
    """The declaration of a reference slot by one class, `model_class`. `join` is set if it has a foreign key."""

    def __init__(
        self, slot: ReferenceSlot, model_class: ModelClass, target: ModelClass, spec: ReferenceSpec | None
    ) -> None:
        self.slot = slot
        self.model_class = model_class
        self.target = target
        self.join: ManyToOneJoin | None = None
        self.location = spec.location if spec else model_class.spec.location
        self.fills = spec.fills if spec else ()
        self.filler_count = spec.filler_count if spec else None
        self.bind = spec.bind if spec else {}
        # The target class's reference in the opposite direction, if both describe the same relationship.
        self.inverse_slot: ReferenceSlot | None = None


class ReferenceSlot:
    """A reference with all its overrides. `definitions` has that of the most specific class first.

    The slot `is_open` (it needs open-world compilation) unless foreign keys alone determine its targets.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.definitions: list[SlotDefinition] = []
        self.is_open = False

    def get_fills(self) -> list[object]:
        """Return the fill of every case of every definition."""
        return [case.fill for definition in self.definitions for case in definition.fills]

    def get_step(self) -> SlotStep:
        """Return the forward step of the most general definition."""
        return self.definitions[-1].model_class.references[self.name.lower()]

    def may_target_rows(self) -> bool:
        """Return whether a target may be an existing instance: by a foreign key on either side, a chain or `among`."""
        is_shared = any(isinstance(fill, ChainFill | AmongFill) for fill in self.get_fills())
        inverse_definitions = [
            inverse_definition
            for definition in self.definitions
            if definition.inverse_slot
            for inverse_definition in definition.inverse_slot.definitions
        ]
        return is_shared or any(definition.join for definition in (*self.definitions, *inverse_definitions))


class SlotStep(NamedTuple):
    """One step of a slot chain, which leads to instances of `model_class`.

    It follows `join` forwards or, if `is_inverse`, backwards to all the rows that refer to a row. For an open `slot`,
    `join` has no keys, and only identifies the two relations. `private_to` is the class that declares it as private.
    """

    join: ManyToOneJoin
    model_class: ModelClass
    is_inverse: bool = False
    private_to: ModelClass | None = None
    slot: ReferenceSlot | None = None

    @property
    def is_many(self) -> bool:
        """Whether the step is multi-valued. The fillers of a slot that is only ever generic have one owner each."""
        if self.slot is None:
            return self.is_inverse
        return self.slot.may_target_rows() if self.is_inverse else self.slot.definitions[0].filler_count is not None


# Compiles the `where` of a class. It is called lazily: `where` needs the references, which need membership predicates.
CompileMembership = Callable[["ModelClass"], SqlExpr]


def _include_all_rows(_: ModelClass) -> SqlExpr:
    return build.literal(True)


class ModelClass:
    """A class of the model, bound to its rows.

    All the classes of a hierarchy share one `relation`, and `build_membership` selects the rows of each. Under type
    uncertainty, it selects the rows that may belong to the class.

    Attributes:
        table: The source table that the class's `table` names, if any.
        subclass_join: For a subclass with its own row source, the join from `relation` to those rows.
        columns: Its own and its inherited columns, by lower-case name.
        references: Its own forward and inverse steps, by lower-case name.
    """

    def __init__(
        self,
        spec: ClassSpec,
        superclass: ModelClass | None,
        relation: Relation,
        compile_membership: CompileMembership = _include_all_rows,
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.superclass = superclass
        self.relation = relation
        self.has_rows: bool = superclass.has_rows if superclass else spec.has_row_source
        # The first is estimated from the names in `where`; the second is set once `where` is bound.
        self.may_be_uncertain = self.is_uncertain = False
        self.subclasses: list[ModelClass] = []
        self.table: SourceTable | None = None
        self.subclass_join: ManyToOneJoin | None = None
        self.columns: dict[str, ColumnRef] = dict(superclass.columns) if superclass else {}
        self.references: dict[str, SlotStep] = {}
        # The declared names of its own attributes, and of references found to be uncertain, by lower-case name.
        self.variable_names = {name: attribute.name for name, attribute in spec.attributes.items()}
        self._compile_membership = compile_membership
        self._condition: SqlExpr | None = None

    def __repr__(self) -> str:
        return self.name

    def get_ancestors(self) -> list[ModelClass]:
        """Return this class followed by its superclasses, nearest first."""
        return [self, *(self.superclass.get_ancestors() if self.superclass else [])]

    def iter_descendants(self) -> Iterator[ModelClass]:
        """Yield the direct and indirect subclasses, depth first, excluding this class."""
        for subclass in self.subclasses:
            yield subclass
            yield from subclass.iter_descendants()

    def get_hierarchy(self) -> list[ModelClass]:
        """Return the root ancestor of this class and all of that root's descendants."""
        root = self.get_ancestors()[-1]
        return [root, *root.iter_descendants()]

    def find_variable_classes(self, name: str) -> list[ModelClass]:
        """Return this class and the superclasses that declare the variable that it calls `name`, nearest first."""
        model_classes = []
        for ancestor in self.get_ancestors():
            if name in ancestor.variable_names:
                model_classes.append(ancestor)
                if ancestor.replaces_attribute(name):
                    break
        return model_classes

    def replaces_attribute(self, name: str) -> bool:
        """Return whether this class changes the states of the inherited private attribute `name`."""
        return name in self.spec.attributes and self.spec.attributes[name].is_replacement

    def find_replacing_classes(self, name: str) -> list[ModelClass]:
        """Return the subclasses that have another variable in place of this class's attribute `name`."""
        return [subclass for subclass in self.iter_descendants() if subclass.replaces_attribute(name)]

    def get_declared_relation(self) -> Relation | None:
        """Return the relation of this class's own `table`, `sql` or `rows`. A subclass by `where` has none."""
        return (
            self.subclass_join.target
            if self.subclass_join
            else self.relation
            if self.has_rows and not self.superclass
            else None
        )

    def get_reference(self, reference_name: str) -> SlotStep | None:
        """Return the step of this class's own or inherited reference with the lower-case `reference_name`."""
        steps = (ancestor.references.get(reference_name) for ancestor in self.get_ancestors())
        return next(filter(None, steps), None)

    def get_foreign_key_columns(self, reference_name: str) -> list[ColumnRef]:
        """Return the columns of this class that store the foreign key of `reference_name`."""
        step = self.get_reference(reference_name)
        definitions = step.slot.definitions if step and step.slot and not step.is_inverse else ()
        join = next(
            (definition.join for definition in definitions if definition.model_class in self.get_ancestors()), None
        )
        column_refs = (
            column_ref for key in (join.source_keys if join else ()) for column_ref in find_symbols(key, ColumnRef)
        )
        return [column_ref for column_ref in column_refs if column_ref in self.columns.values()]

    def build_membership(self, chain: JoinPath = ()) -> SqlExpr:
        """Build a predicate that is true where the row at the end of the join path `chain` belongs to this class."""
        return make_symbol(LazyPredicate(chain, self.build_condition)) if self.superclass else build.literal(True)

    def build_condition(self) -> SqlExpr:
        """Return the part of the membership predicate that reads only columns, compiling it on first use."""
        if self._condition is None:
            self._condition = self._compile_membership(self)
        return self._condition


def get_column_type(relation: Relation, column_ref: ColumnRef) -> str:
    return (column_ref.chain[-1].target if column_ref.chain else relation).columns[column_ref.column]


def cast_for_comparison(key: SqlExpr, key_type: str, other_type: str) -> SqlExpr:
    """Cast `key` to text unless `key_type` is compatible with `other_type`.

    Casting the text side to a number instead would make 007 equal 7, or fail.
    """
    return key if are_compatible(key_type, other_type) else build.cast(key, "VARCHAR")


class ReferenceIntervention(NamedTuple):
    """Sets the reference `reference_name` to the row with `key_text`, on the rows that satisfy `row_filter`."""

    class_name: str
    reference_name: str
    row_filter: SqlExpr
    key_text: str


class ScenarioOverlay(NamedTuple):
    """Edited rows, by class, that replace those of the source. `root_relation` has the values of `parameters`."""

    root_relation: Relation
    classes: Mapping[str, tuple[Relation, SourceTable | None]]
    parameters: frozenset[str]
    reference_interventions: tuple[ReferenceIntervention, ...] = ()

    @staticmethod
    def get_parameter_column(parameter: str) -> str:
        return f"parameter {parameter}"


class Skeleton:
    """The relational skeleton of a model over a source.

    Attributes:
        classes: The model's classes, by lower-case name.
        root_relation: The one-row relation on which query expressions are evaluated. An overlay supplies its own.
        live: Whether the SQL is for live views, and so must not read temporary tables.
        table_expressions: The SQL for each class's own rows, by lower-case name, which a later class's `sql` may read.
    """

    def __init__(
        self,
        model: ModelSpec,
        source: Source,
        live: bool,
        overlay: ScenarioOverlay | None = None,
        compile_membership: CompileMembership = _include_all_rows,
    ) -> None:
        self._compile_membership = compile_membership
        self.model = bind_case_table(model, source)
        self.source = source
        self.database = source.database
        self.live = live
        self.overlay = overlay
        self.classes: dict[str, ModelClass] = {}
        self.joins: list[ManyToOneJoin] = []
        self.slots: list[ReferenceSlot] = []
        # An additional integrity check that must pass if the join is used.
        self.join_checks: dict[ManyToOneJoin, Any] = {}
        # Each join that must end in a subclass, with the source class to which that applies, and the subclass.
        self.subclass_constraints: list[tuple[ManyToOneJoin, ModelClass, ModelClass]] = []
        self.root_relation = Relation(
            "the question", build.select({"one": build.literal(1)}), {"one": "INTEGER"}, ("one",)
        )
        self.root_relation.load_arrays = partial(make_range_arrays, self.root_relation.columns, 1, 2)
        self.root_relation = overlay.root_relation if overlay else self.root_relation
        self.root_relation.has_visible_keys = False
        # The joins that some aggregate follows backwards.
        self.inverted_joins: set[ManyToOneJoin] = set()
        self._root_joins: dict[Relation, ManyToOneJoin] = {}
        self.table_expressions: dict[str, SqlExpr] = {}
        self._blank_columns: dict[tuple[Relation, ColumnRef], bool] = {}
        self._caches: dict[type, object] = {}
        errors = ErrorCollector()
        for name in model.classes:
            with errors.collect_errors():
                self._bind_class(name)
        errors.raise_if_any()

    def _bind_class(self, name: str) -> ModelClass:
        """Return the class `name`, binding it and its superclasses to their rows on first use."""
        if name in self.classes:
            return self.classes[name]
        spec = self.model.classes[name]
        superclass = self._bind_class(spec.extends.lower()) if spec.extends else None
        if superclass is None and not spec.has_row_source:
            model_class = ModelClass(spec, None, self._build_empty_relation(spec), self._compile_membership)
        elif superclass is None:
            relation, table = self._load_relation(spec)
            model_class = ModelClass(spec, None, relation, self._compile_membership)
            model_class.table, self.table_expressions[name] = table, relation.table_expression
            model_class.columns = {column.lower(): ColumnRef((), column) for column in relation.columns}
        else:
            model_class = ModelClass(spec, superclass, superclass.relation, self._compile_membership)
            if spec.has_row_source:
                self._join_subclass_rows(model_class, name)
            superclass.subclasses.append(model_class)
        self.classes[name] = model_class
        return model_class

    def _load_relation(
        self, spec: ClassSpec, inherited_key: tuple[str, ...] = ()
    ) -> tuple[Relation, SourceTable | None]:
        if self.overlay:
            return self.overlay.classes[spec.name.lower()]
        relation, table = build_class_relation(spec, self.source, self.table_expressions, self.live, inherited_key)
        relation.load_arrays = cache(partial(self._fetch_arrays, relation, table))
        return relation, table

    def _fetch_arrays(self, relation: Relation, table: SourceTable | None) -> ColumnArrays | None:
        """Fetch `relation` if it is small. Texts may be long, so only keys and those that the model names are read."""
        # A row table needs its arrays and its temporary table to have the same rows, and they are separate reads.
        if self.live or (table and table.is_view):
            return None
        key_names = {*relation.key, *(name for key in (table.foreign_keys if table else ()) for name in key.columns)}
        types = {
            name: sql_type
            for name, sql_type in relation.columns.items()
            if sql_type != "VARCHAR" or name in key_names or name.lower() in self._model_words
        }
        return fetch_small_table(self.database, relation.table_expression, types, relation.estimated_row_count)

    @cached_property
    def _model_words(self) -> set[str]:
        return set(re.findall(r"\w+", self.model.text.lower()))

    def _build_empty_relation(self, spec: ClassSpec) -> Relation:
        """Build the relation of a class with only generic instances, so that its expressions are validated as usual."""
        zero = build.literal(0)
        query = build.select({"id": zero, PARTITION_COLUMN: zero}, where=build.literal(False))
        return Relation(
            spec.name, query, {"id": "INTEGER"}, ("id",), f"class {spec.name}", self.root_relation.is_partitioned
        )

    def _join_subclass_rows(self, model_class: ModelClass, name: str) -> None:
        base_relation = model_class.relation
        if not model_class.has_rows:
            problem = f"its rows must be rows of {base_relation.name}, which has none"
            raise ModelError(
                model_class.spec.location,
                problem,
                f"give {base_relation.name} a `table` or `sql` that lists their keys",
            )
        subclass_relation, model_class.table = self._load_relation(model_class.spec, base_relation.key)
        if len(subclass_relation.key) != len(base_relation.key):
            problem = (
                f"its key has {len(subclass_relation.key)} columns, and that of {base_relation.name} "
                f"has {len(base_relation.key)}"
            )
            raise ModelError(
                model_class.spec.location, problem, "name the columns that hold the parent's key with `key:`"
            )
        key_types = [
            (base_relation.columns[base_column], subclass_relation.columns[subclass_column])
            for base_column, subclass_column in zip(base_relation.key, subclass_relation.key, strict=True)
        ]
        source_keys = tuple(
            cast_for_comparison(key, *types)
            for key, types in zip(base_relation.build_key_columns(), key_types, strict=True)
        )
        target_keys = tuple(
            cast_for_comparison(key, *types[::-1])
            for key, types in zip(subclass_relation.build_key_columns(), key_types, strict=True)
        )
        model_class.subclass_join = ManyToOneJoin(
            model_class.name, base_relation, subclass_relation, source_keys, target_keys, is_partial=True
        )
        model_class.columns |= {
            column.lower(): ColumnRef((model_class.subclass_join,), column) for column in subclass_relation.columns
        }
        self.table_expressions[name] = subclass_relation.table_expression

    def is_open_world(self) -> bool:
        """Return whether any reference slot is open, or any class has uncertain membership."""
        return any(slot.is_open for slot in self.slots) or any(
            model_class.is_uncertain for model_class in self.classes.values()
        )

    def get_path_to_root(self, relation: Relation) -> JoinPath:
        """Return the join path from every row of `relation` to `root_relation`."""
        if relation is self.root_relation:
            return ()
        if relation not in self._root_joins:
            source_keys, target_keys = (build.literal(1),), self.root_relation.build_key_columns()
            self._root_joins[relation] = ManyToOneJoin(
                "all", relation, self.root_relation, source_keys, target_keys, is_total=True
            )
        return (self._root_joins[relation],)

    def has_row(self, relation: Relation, condition: SqlExpr) -> bool:
        return self.database.has_rows(select_from(relation, {"found": build.literal(1)}, condition))

    def check_column_unambiguous(self, relation: Relation, column_ref: ColumnRef) -> None:
        """Raise if the column has an ambiguous type in the source. It is matched by name, as a query may forward it."""
        if get_column_type(relation, column_ref) == "VARCHAR":
            check_unambiguous(self.source.loaded_tables, [column_ref.column])

    def get_cache[T](self, cache_type: type[T]) -> T:
        """Return this skeleton's only instance of `cache_type`, which the module that fills the cache declares."""
        if not isinstance(instance := self._caches.get(cache_type), cache_type):
            instance = self._caches[cache_type] = cache_type()
        return instance

    def is_blank_column(self, relation: Relation, column_ref: ColumnRef) -> bool:
        """Return whether the column is VARCHAR and entirely NULL, which is how an empty column of a file is loaded."""
        if self.live or get_column_type(relation, column_ref) != "VARCHAR":
            return False
        if (relation, column_ref) not in self._blank_columns:
            if not column_ref.chain and (arrays := relation.load_arrays()) and column_ref.column in arrays.values:
                return bool(np.ma.getmaskarray(arrays.values[column_ref.column]).all())
            is_not_null = build.not_(build.is_null(make_symbol(column_ref)))
            self._blank_columns[relation, column_ref] = not self.has_row(relation, is_not_null)
        return self._blank_columns[relation, column_ref]

    def infer_type(self, relation: Relation, expression: SqlExpr) -> str:
        """Return the SQL type of `expression`, which reads only columns, over `relation`."""
        if isinstance(column_ref := expression.args.get("this"), ColumnRef):
            return get_column_type(relation, column_ref)
        return self.database.get_column_types(select_from(relation, {"value": expression}))["value"]
