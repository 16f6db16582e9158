"""Parses the attribute declarations of a class."""

from collections.abc import Mapping

from prmdb.errors import ErrorCollector
from prmdb.model.distributions import has_parametric_form, parse_distribution_cases
from prmdb.model.fitted_tables import TableFileReader, is_table_reference
from prmdb.model.regression import parse_regression
from prmdb.model.spec import AttributeSpec, DistributionCase, ParsedExpression
from prmdb.model.states import BOOLEAN_STATES, DeclaredStates, are_states_equal, format_states, parse_states
from prmdb.model.yaml_nodes import YamlEntry, YamlFields

_ATTRIBUTE_KEYS = ("states", "type", "observed", "value", "p", "parents", "regression", "coefficients", "private")


def parse_attribute_fields(entry: YamlEntry, errors: ErrorCollector) -> YamlFields:
    return entry.get_fields(_ATTRIBUTE_KEYS, "{p: 0.5}", errors)


def is_real_attribute(fields: Mapping[str, YamlEntry], overridden: AttributeSpec | None) -> bool:
    """Return whether an attribute is a real or an unbounded count: by its `type`, by inheritance, or by its `p`."""
    inherited_states = overridden and overridden.states
    if "type" in fields:
        if (type_name := fields["type"].parse_text()) != "real":
            raise fields["type"].make_error(f"there is no type {type_name}", "write `type: real`, or use `states`")
        if "states" in fields or inherited_states:
            owner = "it" if "states" in fields else "the attribute that it overrides"
            raise fields["type"].make_key_error(f"a real has no states, but {owner} has", "remove `type` or `states`")
        return True
    if overridden and overridden.is_real:
        if "states" in fields:
            raise fields["states"].make_key_error("the attribute that this overrides is real-valued", "remove `states`")
        return True
    return "states" not in fields and not inherited_states and "p" in fields and has_parametric_form(fields["p"])


def changes_domain(fields: Mapping[str, YamlEntry], overridden: AttributeSpec) -> bool:
    """Return whether the `states` or the `type` in `fields` differ from those of `overridden`."""
    if "states" not in fields:
        return "type" in fields and bool(overridden.states)
    return overridden.is_real or bool(
        overridden.states and not are_states_equal(parse_states(fields["states"]), overridden.states)
    )


def resolve_attribute_states(
    fields: Mapping[str, YamlEntry], inherited_states: DeclaredStates | None
) -> DeclaredStates | None:
    """Return the attribute's declared states, or else `inherited_states`, or else the boolean default.

    An attribute with a `value` has no default, and gives None. Declared states must equal `inherited_states`.
    """
    if "states" not in fields:
        return inherited_states or (None if "value" in fields else BOOLEAN_STATES)
    states = parse_states(fields["states"])
    if inherited_states and not are_states_equal(states, inherited_states):
        raise fields["states"].make_error(
            f"the states {format_states(states)} differ from those of the attribute that this overrides, "
            f"{format_states(inherited_states)}",
            "leave `states` out to inherit them, or make the overridden attribute `private`",
        )
    return inherited_states or states


def parse_attribute(
    entry: YamlEntry,
    fields: Mapping[str, YamlEntry],
    states: DeclaredStates | None,
    errors: ErrorCollector,
    reader: TableFileReader,
    is_real: bool = False,
) -> AttributeSpec:
    """Parse an attribute, recording invalid fields in `errors`. `p` needs `states` or `is_real`, or is skipped."""
    observed = value = parents = regression = None
    cases: tuple[DistributionCase, ...] = ()
    if "value" in fields and (
        conflicting_key := next((key for key in ("p", "parents", "regression") if key in fields), None)
    ):
        problem = f"an attribute cannot have both `value` and `{conflicting_key}`"
        errors.add_error(
            entry.make_key_error(
                problem, f"keep `{conflicting_key}` if the attribute is random, or `value` if it is deterministic"
            )
        )
    for first_key, second_key in (("regression", "parents"), ("coefficients", "p")):
        if first_key in fields and second_key in fields:
            problem = f"an attribute cannot have both `{first_key}` and `{second_key}`"
            errors.add_error(entry.make_key_error(problem, "remove one of the two keys"))
    if "coefficients" in fields and "regression" not in fields:
        errors.add_error(fields["coefficients"].make_key_error("`coefficients` needs `regression`", "remove it"))
    if is_real and "parents" in fields:
        problem = "`parents` learns a table over states, and the attribute is real-valued"
        errors.add_error(
            fields["parents"].make_key_error(problem, "write `regression` in its place, or `parameters` in a `p`")
        )
    with errors.collect_errors():
        parents = _parse_parents(fields["parents"]) if "parents" in fields else None
    with errors.collect_errors():
        observed = (
            fields["observed"].parse_expression() if "observed" in fields and not fields["observed"].is_null else None
        )
    with errors.collect_errors():
        value = fields["value"].parse_expression() if "value" in fields else None
    with errors.collect_errors():
        if (
            "p" in fields
            and states
            and "parents" in fields
            and "checksum" not in states
            and is_table_reference(fields["p"])
        ):
            cases = (DistributionCase(None, reader.read_cpt(fields["p"], parents or (), states)),)
        elif "p" in fields and (states or is_real):
            cases = parse_distribution_cases(fields["p"], states, errors)
    with errors.collect_errors():
        regression = parse_regression(fields, states, reader) if "regression" in fields else None
    is_private = "private" in fields and fields["private"].parse_bool()
    reads_own_column = "observed" not in fields
    return AttributeSpec(
        entry.name,
        entry.key_location,
        states,
        observed,
        reads_own_column,
        value,
        cases,
        is_private,
        parents,
        is_real,
        regression,
    )


def _parse_parents(entry: YamlEntry) -> tuple[ParsedExpression, ...]:
    if entry.is_list and not entry.node.value:
        return ()
    items = entry.get_items("a list of expressions", "write it as in [smart, course.hard], or [] for none")
    return tuple(item.parse_expression() for item in items)
