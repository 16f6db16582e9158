"""Hard constraints that references impose on possible worlds, compiled to templates that are observed to be true."""

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import BindingContext
from prmdb.compiler.open_world.distinct_choices import count_referrers
from prmdb.compiler.scope import ExpressionScope
from prmdb.ir.templates import DeterministicCpd, FactorTemplate
from prmdb.model import spec
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ReferenceSlot
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def add_constraint(compiler: CompilerContext, scope: ExpressionScope, name: str, condition: SqlExpr) -> None:
    """Condition the model on `condition` for the rows of `scope`. `name` describes the constraint in errors."""
    template = FactorTemplate(name, scope.relation, scope.context.location, (False, True))
    template.set_cpd(DeterministicCpd((condition,)))
    template.row_filter, template.observed_value, template.reference_uses = (
        scope.row_filter,
        build.literal(True),
        scope.reference_uses,
    )
    compiler.constraints.append(template)


def add_reference_constraints(compiler: CompilerContext, slot: ReferenceSlot) -> None:
    """Add the constraints of `slot` that hold whether or not a query follows it: stored keys, `count` and
    `distinct`.
    """
    base_definition, step = slot.definitions[-1], slot.get_step()
    reference_uses: list[ReferenceUse] = []
    compiler.stored_keys.add_evidence(slot)
    if (
        base_definition.filler_count
        and base_definition.model_class.has_rows
        and any(definition.inverse_slot for definition in slot.definitions)
    ):
        compiler.references.resolve_step(
            BindingContext(base_definition.model_class.relation, None, reference_uses), step
        )
    if any(isinstance(fill, spec.AmongFill) and fill.is_distinct for fill in slot.get_fills()):
        name = f"no two {base_definition.model_class.name} rows have the same {slot.name}"
        for scope, count in count_referrers(compiler, slot):
            add_constraint(compiler, scope, name, build.binary(exp.LTE, count, build.literal(1)))
