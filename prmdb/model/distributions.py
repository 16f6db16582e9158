"""Parses an attribute's `p` into cases and their distributions."""

from collections.abc import Mapping, Sequence

from prmdb.errors import ErrorCollector, format_list, suggest_name
from prmdb.model.cases import parse_cases
from prmdb.model.spec import (
    BernoulliSpec,
    CategoricalSpec,
    DistributionCase,
    DistributionSpec,
    LogitSpec,
    OrderedLogitSpec,
    ParametricSpec,
    ParsedExpression,
    PoissonSpec,
    State,
    StoredCptSpec,
    WeightFunctionSpec,
    format_state,
)
from prmdb.model.states import DeclaredStates, are_states_equal, format_states, is_boolean, parse_state_key
from prmdb.model.tokens import format_excerpt
from prmdb.model.yaml_nodes import YamlEntry, YamlFields

_CASES_FIX = "write each case on a line of its own, as `- CONDITION: distribution`, or give probabilities by state"
_DISTRIBUTION_FORMS = {
    "weights": (("weights",), "{weights: {low: 1, high: 3}}"),
    "ordered_logit": (("ordered_logit", "cuts"), "{ordered_logit: skill, cuts: [-1, 1]}"),
    "logit": (("logit",), "{logit: skill - difficulty}"),
    "poisson": (("poisson",), "{poisson: rate}"),
    "table": (("table", "on"), "{table: grade_by_level, on: {level: course.level}}"),
}
# The keys of each distribution of an attribute that has no states, in the order of its arguments, and an example.
_PARAMETRIC_FORMS = {
    "normal": (("normal", "sd"), "{normal: 0, sd: 1}"),
    "lognormal": (("lognormal", "sd"), "{lognormal: 0, sd: 1}"),
    "gamma": (("gamma", "shape"), "{gamma: 10, shape: 2}"),
    "student_t": (("student_t", "scale", "df"), "{student_t: 0, scale: 1, df: 4}"),
    "poisson": (("poisson",), "{poisson: rate}"),
    "negative_binomial": (("negative_binomial", "dispersion"), "{negative_binomial: rate, dispersion: 2}"),
    "binomial": (("binomial", "trials"), "{binomial: 0.5, trials: 10}"),
}
_PARAMETRIC_KEYS = {key for keys, _ in _PARAMETRIC_FORMS.values() for key in keys}


def has_parametric_form(entry: YamlEntry) -> bool:
    """Return whether `p`, or any of its cases, has a key of the distribution of a real or of an unbounded count."""
    bodies = [entry]
    if entry.is_list:
        items = entry.get_items("cases", _CASES_FIX)
        bodies = [body for item in items if item.is_mapping for body in item.get_members()]
    return any(member.name in _PARAMETRIC_KEYS for body in bodies if body.is_mapping for member in body.get_members())


def parse_distribution_cases(
    entry: YamlEntry, states: DeclaredStates | None, errors: ErrorCollector
) -> tuple[DistributionCase, ...]:
    """Parse `p`, which is one distribution or a list of cases. Invalid cases are omitted and recorded in `errors`.

    `states` is None for a real attribute.
    """
    if not entry.is_list:
        return (DistributionCase(None, _parse_distribution(entry, states, errors)),)
    return parse_cases(
        entry,
        _CASES_FIX,
        errors,
        lambda condition, body: DistributionCase(condition, _parse_distribution(body, states, errors)),
    )


def _parse_parametric(entry: YamlEntry) -> ParametricSpec:
    members = entry.get_members() if entry.is_mapping else []
    family = next((member.name for member in members if member.name in _PARAMETRIC_FORMS), None)
    if family is None:
        unknown_keys = [member.name for member in members if member.name not in _PARAMETRIC_KEYS]
        raise entry.make_error(
            f"the attribute is real-valued, so its distribution needs one of {format_list(_PARAMETRIC_FORMS)}",
            suggest_name(unknown_keys[0], _PARAMETRIC_FORMS) if unknown_keys else "write it as in {normal: 0, sd: 1}",
        )
    keys, example = _PARAMETRIC_FORMS[family]
    fields = _get_form_fields(entry, keys, example)
    if missing_keys := [f"`{key}`" for key in keys if key not in fields]:
        raise entry.make_error(f"{family} needs {' and '.join(missing_keys)}", f"write it as in {example}")
    return ParametricSpec(family, tuple(fields[key].parse_expression() for key in keys))


def _get_form_fields(entry: YamlEntry, keys: tuple[str, ...], example: str) -> YamlFields:
    errors = ErrorCollector()
    fields = entry.get_fields(keys, example, errors)
    errors.raise_if_any()
    return fields


def _parse_distribution(entry: YamlEntry, states: DeclaredStates | None, errors: ErrorCollector) -> DistributionSpec:
    if states is None:
        return _parse_parametric(entry)
    if entry.is_list or entry.is_null:
        raise entry.make_type_error("a distribution", "write a probability, or one for each state; cases do not nest")
    if entry.is_scalar:
        if not is_boolean(states):
            raise entry.make_error(
                f"one number is the probability of true, but the states are {format_states(states)}",
                f"give each state its probability, as in {{{format_state(states[0])}: 0.3, …}}",
            )
        return BernoulliSpec(entry.parse_expression())
    members = entry.get_members()
    form = _detect_form(members, states)
    if form is None:
        names = [member.name for member in members if member.name not in states]
        if family := next((name for name in names if name in _PARAMETRIC_FORMS and names[1:]), None):
            raise entry.make_error(
                f"{family} is for a number with no states, but the states are {format_states(states)}",
                "leave `states` out; if this overrides an input, give that one `type: real`",
            )
        return _parse_categorical(entry, states, errors, is_weights=False)
    keys, example = _DISTRIBUTION_FORMS[form]
    fields = _get_form_fields(entry, keys, example)
    if form == "logit":
        if not is_boolean(states):
            raise entry.make_error(
                f"logit gives the log odds of true, but the states are {format_states(states)}",
                "leave `states` out, or use ordered_logit",
            )
        return LogitSpec(fields[form].parse_expression())
    if form == "weights":
        weights = fields[form]
        if weights.is_mapping:
            return _parse_categorical(weights, states, errors, is_weights=True)
        return WeightFunctionSpec(weights.parse_expression())
    if form == "poisson":
        if not are_states_equal(states, tuple(range(len(states)))):
            raise entry.make_error(
                f"poisson needs the states 0…n, not {format_states(states)}", "write states: {from: 0, to: 9}"
            )
        return PoissonSpec(fields[form].parse_expression())
    if form == "table":
        columns = fields["on"].get_named_members("column", errors) if "on" in fields else {}
        return StoredCptSpec(
            fields[form].parse_text(),
            {name: column_entry.parse_expression() for name, column_entry in columns.items()},
            entry.location,
        )
    return _parse_ordered_logit(fields, states, example)


def _detect_form(members: Sequence[YamlEntry], states: DeclaredStates) -> str | None:
    """Return the key that identifies the distribution's form, or None for probabilities by state.

    A key that is also the name of a state is read as that state if all the values are scalars.
    """
    are_all_scalar = all(member.is_scalar for member in members)
    forms = (member.name for member in members if member.name in _DISTRIBUTION_FORMS)
    return next((form for form in forms if not (are_all_scalar and form in states)), None)


def _parse_ordered_logit(fields: Mapping[str, YamlEntry], states: DeclaredStates, example: str) -> OrderedLogitSpec:
    score, expected_cut_count = fields["ordered_logit"], len(states) - 1
    cuts = fields["cuts"].get_items("a list of cuts", f"write it as in {example}") if "cuts" in fields else []
    if len(cuts) != expected_cut_count:
        raise fields.get("cuts", score).make_error(
            f"the {len(states)} states {format_states(states)} need {expected_cut_count} in `cuts`, not {len(cuts)}",
            f"give one cut between each state and the next, as in {example}",
        )
    return OrderedLogitSpec(score.parse_expression(), tuple(cut.parse_expression() for cut in cuts))


def _parse_categorical(
    entry: YamlEntry, states: DeclaredStates, errors: ErrorCollector, *, is_weights: bool
) -> CategoricalSpec:
    members = entry.get_members()
    if not members:
        raise entry.make_error("the distribution names no state", f"give values to some of {format_states(states)}")
    declared_states: dict[State | None, State] = {state: state for state in states}
    if "else" not in declared_states and any(member.name == "else" for member in members):
        raise entry.make_error(
            f"`else` belongs in a list of cases, and is not one of the states {format_states(states)}", _CASES_FIX
        )
    parsed_states = [parse_state_key(member.key or member, states) for member in members]
    if unknown_members := [
        member for member, state in zip(members, parsed_states, strict=True) if state not in declared_states
    ]:
        raise unknown_members[0].make_key_error(
            f"no state is called {format_list(format_excerpt(member.name) for member in unknown_members)}: "
            f"the states are {format_states(states)}",
            suggest_name(
                unknown_members[0].name, [*map(format_state, states), *([] if is_weights else _DISTRIBUTION_FORMS)]
            ),
        )
    values: dict[State, ParsedExpression] = {}
    for member, state in zip(members, parsed_states, strict=True):
        with errors.collect_errors():
            if state in values:
                raise member.make_key_error(f"the state {format_state(state)} is given twice", "remove the duplicate")
            values[declared_states[state]] = member.parse_expression()
    return CategoricalSpec(values, is_weights, entry.location)
