"""Compiles the class key `frequency`: the number of alike rows that each row stands for."""

from collections.abc import Iterable

from sqlglot import exp

from prmdb.compiler.context import Binder
from prmdb.compiler.cpds import list_subclasses_deepest_first
from prmdb.compiler.resolver import ResolutionContext
from prmdb.errors import ModelError, translate_sql_errors
from prmdb.ir.reals import convert_to_real
from prmdb.ir.templates import FactorTemplate
from prmdb.skeleton.checks import IntegrityCheck, ReferenceUse, build_row_check
from prmdb.skeleton.classes import ModelClass
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def assign_frequency(binder: Binder, root_class: ModelClass, templates: Iterable[FactorTemplate]) -> None:
    """Set `frequency` on those of `templates` that are on the rows of `root_class`, if its hierarchy declares one.

    A row follows its most specific class that has the key. A row of frequency 0 becomes unobserved.
    """
    reference_uses: list[ReferenceUse] = []
    compiled = {
        model_class: _compile_class_frequency(binder, model_class, reference_uses)
        for model_class in list_subclasses_deepest_first(root_class)
        if model_class.spec.frequency
    }
    if not compiled:
        return
    frequency = build.case(
        [(model_class.build_membership(), value) for model_class, (value, _) in compiled.items()], build.literal(1.0)
    )
    checks = [check for _, check in compiled.values()]
    is_absent = build.equal(frequency, build.literal(0))
    for template in templates:
        if template.relation is root_class.relation:
            template.frequency = frequency
            template.checks = [*template.checks, *checks]
            template.reference_uses = [*template.reference_uses, *reference_uses]
            if template.is_attribute and template.observed_value and not template.must_be_observed:
                template.observed_value = build.case([(is_absent, exp.Null())], template.observed_value)


def _compile_class_frequency(
    binder: Binder, model_class: ModelClass, reference_uses: list[ReferenceUse]
) -> tuple[SqlExpr, IntegrityCheck]:
    """Return the `frequency` that `model_class` declares, as a DOUBLE, and the check of its values."""
    expression, relation = model_class.spec.frequency, model_class.relation
    assert expression
    if not model_class.has_rows:
        raise ModelError(expression.location, f"{model_class.name} has no rows to weight", "remove `frequency`")
    if any(ancestor.is_uncertain for ancestor in model_class.get_ancestors()):
        problem = f"which rows belong to {model_class.name} is uncertain, and a row's frequency must be known"
        raise ModelError(expression.location, problem, "move `frequency` to the parent class")
    membership = model_class.build_membership()
    context = ResolutionContext(model_class, expression.location, columns_only=True)
    scope = binder.create_scope(context, relation, reference_uses, membership if model_class.superclass else None)
    stored = binder.bind_plain(expression, scope, "write `frequency` over the row's columns")
    with translate_sql_errors(expression.location, "correct `frequency`"):
        value = convert_to_real(stored, binder.skeleton.infer_type(relation, stored))
    is_invalid = build.template("NOT coalesce(isfinite($x) AND $x >= 0, false)", x=value)
    text = build.call("coalesce", build.cast(stored, "VARCHAR"), build.literal("NULL"))
    return value, build_row_check(
        relation,
        build.all_of([membership, is_invalid]),
        [f"the frequency of {model_class.name} is ", text, ", but must be a finite number, 0 or more"],
        "correct the value, or give a default with coalesce()",
        expression.location,
    )
