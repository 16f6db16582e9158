"""Number uncertainty: a reference with a `count` has its listed rows, and one generic instance for all other
fillers.
"""

from collections.abc import Iterator

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    AggregateReduction,
    BindingContext,
    GenericInstance,
    GuardedStep,
    InstanceRef,
    UnrollingRequired,
    build_error_call,
    is_uncertain,
)
from prmdb.compiler.open_world.aggregates import aggregate_path_terms
from prmdb.compiler.open_world.constraints import add_constraint
from prmdb.compiler.open_world.generic_instances import get_existence_conditions
from prmdb.compiler.open_world.inverse_references import find_referrers
from prmdb.compiler.open_world.paths import PathEnumerator
from prmdb.compiler.resolver import ResolutionContext
from prmdb.errors import ModelError
from prmdb.ir.templates import ParentRef
from prmdb.model import spec
from prmdb.skeleton.classes import SlotDefinition
from prmdb.skeleton.derived_rows import POSITION_COLUMN, create_numbered_rows
from prmdb.skeleton.rows import make_symbol, rebase_expression
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_UNLISTED_COUNT = (
    "CASE WHEN $count >= 0 AND $count = floor($count) THEN greatest($count - $listed, 0) ELSE $failure END"
)
_COUNT_FIX = "give every instance a count, as with coalesce(n, 0); a generic instance's columns are NULL"
# The limit on fillers that each get their own generic instance, inside a class that is solved in isolation.
_MAX_INDIVIDUAL_FILLERS = 64


class CountedReferenceCompiler:
    """Resolves the references that have a `count`."""

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler = compiler
        self._fillers: dict[GenericInstance, list[GuardedStep]] = {}

    def resolve_fillers(
        self, binding: BindingContext, definition: SlotDefinition, conditions: list[SqlExpr]
    ) -> Iterator[GuardedStep]:
        """Yield the guarded steps to the listed fillers of `definition`, and then one to an instance for all the
        others.
        """
        compiler, binder, name = self.compiler, self.compiler.binder, definition.slot.name
        fill = definition.fills[0].fill
        assert definition.filler_count and isinstance(fill, spec.GenericFill)
        listed = []
        if (
            binding.instance
            and binding.instance.definition
            and binding.instance.definition.inverse_slot is definition.slot
        ):
            listed = [GuardedStep((), binding.instance.owner)]
        elif definition.inverse_slot and not binding.instance:
            listed = list(
                find_referrers(
                    compiler,
                    binding,
                    definition.inverse_slot.get_step(),
                    definition.inverse_slot.definitions[-1].model_class,
                )
            )
        scope = binder.create_instance_scope(
            ResolutionContext(definition.model_class, definition.location), binding.restrict_rows(conditions)
        )
        count = build.parenthesize(binder.bind_expression(definition.filler_count, scope))
        unit_terms = [
            (path, build.literal(1))
            for path in PathEnumerator(compiler, binding.reference_uses).expand_guarded_steps(binding, listed)
        ]
        listed_count = aggregate_path_terms(
            compiler, scope, AggregateReduction("sum", 0), f"the rows of {name}", unit_terms
        )
        if listed and not binding.instance:
            is_enough = build.template("$rows = 0 OR $count >= $rows", rows=listed_count, count=count)
            constraint = build.case([(build.all_of(conditions), is_enough)], build.literal(True))
            add_constraint(compiler, scope, f"the count of {name} is at least that of its rows", constraint)
        yield from (listed_step._replace(conditions=(*conditions, *listed_step.conditions)) for listed_step in listed)

        instance = compiler.instances.create_filler(binding, definition, fill, conditions)
        error_call = build_error_call(f"the count of {name} is NULL, negative or not a whole number", _COUNT_FIX)
        unlisted_count = build.cast(
            build.template(_UNLISTED_COUNT, count=count, listed=listed_count, failure=error_call), "BIGINT"
        )
        instance.filler_count = build.case(
            [(build.all_of([*get_existence_conditions(binding), *conditions]), unlisted_count)], build.literal(0)
        )
        count_states = binder.get_state_order(count)
        instance.max_filler_count = (
            build.literal(max(count_states)) if count_states else None if is_uncertain(count) else count
        )
        instance.existence_condition = None
        yield GuardedStep(tuple(conditions), InstanceRef((), instance))

    def get_individual_fillers(self, instance: GenericInstance) -> list[GuardedStep]:
        """Unroll the counted `instance`, and return the guarded steps to the individual fillers that it stands for."""
        if instance not in self._fillers:
            self.compiler.instances.unroll_instance(instance)
            self._fillers[instance] = self._create_individual_fillers(instance)
        return self._fillers[instance]

    def _create_individual_fillers(self, instance: GenericInstance) -> list[GuardedStep]:
        compiler, definition = self.compiler, instance.definition
        assert definition and instance.filler_count
        is_isolated = instance.relation in compiler.instances.root_placeholders
        if instance.max_filler_count is None and not is_isolated:
            problem = (
                f"the fillers of {definition.slot.name} must be enumerated individually, and their "
                f"count has no `states`"
            )
            raise ModelError(definition.location, problem, "make the count an attribute that declares its `states`")
        filler_count = instance.filler_count
        if is_uncertain(filler_count):
            scope = compiler.binder.create_instance_scope(
                ResolutionContext(definition.model_class, definition.location), instance.get_binding_context([])
            )
            filler_count = make_symbol(
                ParentRef((), compiler.binder.get_value_template(filler_count, scope, f"the count of {instance.name}"))
            )
        if is_isolated:
            ((max_count,),) = compiler.skeleton.database.fetch_rows(
                build.select({"n": instance.max_filler_count or exp.Null()})
            )
            if max_count is None or max_count > _MAX_INDIVIDUAL_FILLERS:
                raise UnrollingRequired
            return [
                GuardedStep(
                    (build.binary(exp.LTE, build.literal(filler_number), filler_count),),
                    InstanceRef(
                        (),
                        GenericInstance(
                            instance.name, instance.relation, instance.model_class, definition, instance.owner
                        ),
                    ),
                )
                for filler_number in range(1, int(max_count) + 1)
            ]
        assert instance.max_filler_count
        join = create_numbered_rows(
            compiler.skeleton, instance.name, instance.relation, instance.max_filler_count, instance.row_filter
        )
        filler = GenericInstance(
            instance.name, join.source, instance.model_class, definition, instance.owner.prepend_path((join,))
        )
        is_present = build.binary(exp.LTE, POSITION_COLUMN, rebase_expression((join,), filler_count))
        return [GuardedStep((), InstanceRef((), filler), join=join, source_conditions=(is_present,))]
