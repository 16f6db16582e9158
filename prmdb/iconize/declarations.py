"""Conversion of the output CPTs to attribute declarations, with equal rows merged into shared cases."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.errors import format_list
from prmdb.iconize.boundary import BoundaryInput, ClassBoundary
from prmdb.iconize.joints import CPT_SIZE_FIX
from prmdb.iconize.tables import INVALID_ROW, OutputCpt, OutputParent, collapse_constant_axis
from prmdb.ir.domains import build_state_literal
from prmdb.ir.templates import ParentRef
from prmdb.model import spec
from prmdb.model.quoting import format_constant, format_equality, quote_name
from prmdb.model.states import is_boolean
from prmdb.model.yaml_writer import format_flow_list, format_flow_mapping, format_scalar, format_sql_scalar
from prmdb.skeleton.rows import make_symbol
from prmdb_sql import build
from prmdb_sql.types import is_integer

_MAX_CASES = 4096
# A smaller P(false) would lose precision if it were written as 1 - P(true).
_MIN_COMPLEMENT_PROBABILITY = 1e-4


class AttributeDeclaration(NamedTuple):
    """A generated attribute. `fields` and `cases` are already formatted as YAML; `parents` are the expressions that it
    reads.
    """

    name: str
    fields: dict[str, str]
    cases: tuple[tuple[str, str], ...] = ()
    parents: tuple[str, ...] = ()


class _CptAttribute(NamedTuple):
    """The attribute that holds an output's CPT: the output itself, or a private auxiliary attribute.

    `state_by_value` maps each possible value of the output to a state. If `is_encoded`, the states are integer codes.
    """

    name: str
    states: tuple[spec.State, ...]
    state_by_value: dict[Any, spec.State]
    is_encoded: bool


def build_declarations(boundary: ClassBoundary, cpts: Sequence[OutputCpt]) -> dict[str, list[AttributeDeclaration]]:
    """Return the declarations that replace each output, by output name.

    If a later CPT is conditioned on an output, both read a private auxiliary attribute, so that an intervention on the
    output gives no information about their common causes. An auxiliary attribute is also used for an output that a `p`
    cannot express, such as a nullable one.
    """
    parent_outputs = {parent.name for cpt in cpts for parent in cpt.parents if isinstance(parent, OutputParent)}
    cpt_attributes: dict[str, _CptAttribute] = {}
    declarations_by_output = {}
    for cpt in (_invalidate_null_rows(boundary, cpt) for cpt in cpts):
        attribute = boundary.model_class.spec.attributes[cpt.name]
        states = boundary.get_declared_states(
            make_symbol(
                ParentRef((), boundary.partition.analyzer.compiled_model.get_attribute(boundary.model_class, cpt.name))
            )
        )
        cpt_attribute = cpt_attributes[cpt.name] = _create_cpt_attribute(
            boundary, cpt, states, cpt.name in parent_outputs, [other.name for other in cpt_attributes.values()]
        )
        cpt_declaration = _declare_cpt(boundary, cpt, cpt_attribute, cpt_attributes)
        if cpt_attribute.name == attribute.name:
            declarations_by_output[cpt.name] = [
                cpt_declaration._replace(fields=cpt_declaration.fields | _get_preserved_fields(attribute))
            ]
            continue
        value = format_sql_scalar(
            _format_decoding_sql(cpt, cpt_attribute, boundary.model_class.is_uncertain), in_flow=True
        )
        fields = {**_format_states_field(states or ()), **_get_preserved_fields(attribute), "value": value}
        declarations_by_output[cpt.name] = [
            cpt_declaration._replace(fields={"private": "true", **cpt_declaration.fields}),
            AttributeDeclaration(attribute.name, fields),
        ]
    return declarations_by_output


def _invalidate_null_rows(boundary: ClassBoundary, cpt: OutputCpt) -> OutputCpt:
    """Mark the rows of `cpt` that can give NULL as invalid, if a class in the hierarchy gives the output a `p`.

    The original model fails on those inputs too. A NULL state in the icon would make it fail on all inputs.
    """
    overrides = (model_class.spec.attributes.get(cpt.name) for model_class in boundary.model_class.get_hierarchy())
    has_distribution = any(
        override and (override.cases or override.regression or override.parents is not None) for override in overrides
    )
    if not (has_distribution and boundary.model_class.spec.attributes[cpt.name].value and None in cpt.domain.values):
        return cpt
    is_nullable = cpt.probabilities[..., [cpt.domain.values.index(None)]] > 0
    return cpt._replace(probabilities=np.where(is_nullable, INVALID_ROW, cpt.probabilities))


def _create_cpt_attribute(
    boundary: ClassBoundary, cpt: OutputCpt, states: tuple[Any, ...] | None, is_parent: bool, reserved_names: list[str]
) -> _CptAttribute:
    name, values = boundary.model_class.spec.attributes[cpt.name].name, cpt.domain.values
    possible_values = [
        value for value, column in zip(values, np.moveaxis(cpt.probabilities, -1, 0), strict=True) if (column > 0).any()
    ]
    state_by_label = {spec.format_state(state): state for state in states or ()}
    is_encoded = None in possible_values or not states
    if is_encoded or is_parent:
        model = boundary.compiler.skeleton.model
        members = (
            member
            for model_class in boundary.model_class.get_hierarchy()
            for member in (*model_class.variable_names, *model_class.references, *model_class.columns)
        )
        used_names = {*members, *model.parameters, *model.classes, *map(str.lower, reserved_names)} - {
            *boundary.partition.eliminated
        }
        candidates = (f"{name}_drawn{f'_{number}' * (number > 1)}" for number in count(1))
        name = next(candidate for candidate in candidates if candidate.lower() not in used_names)
    if is_encoded:
        return _CptAttribute(
            name,
            tuple(range(len(possible_values))),
            {value: index for index, value in enumerate(possible_values)},
            True,
        )
    return _CptAttribute(
        name,
        tuple(state_by_label.values()),
        {value: state_by_label[spec.format_state(value)] for value in possible_values},
        False,
    )


def _format_decoding_sql(cpt: OutputCpt, cpt_attribute: _CptAttribute, is_uncertain: bool) -> str:
    """Return the SQL that computes the output's value from `cpt_attribute`.

    Under type uncertainty (`is_uncertain`) that attribute may be NULL, but the overridden CPD still needs a state.
    """
    name, sql_type = quote_name(cpt_attribute.name), cpt.domain.sql_type
    name = f"coalesce({name}, {format_constant(cpt_attribute.states[0])})" if is_uncertain else name
    if not cpt_attribute.is_encoded:
        return name
    is_simple_type = sql_type in ("BOOLEAN", "VARCHAR") or is_integer(sql_type)
    branches = (
        f"WHEN {state} THEN "
        f"{format_constant(value) if is_simple_type else build.render(build_state_literal(value, sql_type))}"
        for value, state in cpt_attribute.state_by_value.items()
    )
    return f"CASE {name} {' '.join(branches)} END"


def _get_preserved_fields(attribute: spec.AttributeSpec) -> dict[str, str]:
    fields = {"private": "true"} if attribute.is_private else {}
    if not attribute.reads_own_column:
        fields["observed"] = format_sql_scalar(attribute.observed.text, in_flow=True) if attribute.observed else "null"
    return fields


def _format_states_field(states: tuple[spec.State, ...]) -> dict[str, str]:
    return {"states": format_flow_list(states)} if states and not is_boolean(states) else {}


def _declare_cpt(
    boundary: ClassBoundary, cpt: OutputCpt, cpt_attribute: _CptAttribute, cpt_attributes: dict[str, _CptAttribute]
) -> AttributeDeclaration:
    probabilities, parent_texts, axis_conditions = cpt.probabilities, [], []
    for axis, parent in enumerate(cpt.parents):
        if isinstance(parent, BoundaryInput):
            text, condition_by_value = parent.text, dict(zip(parent.values, parent.conditions, strict=True))
        else:
            parent_attribute = cpt_attributes[parent.name]
            text = quote_name(parent_attribute.name)
            condition_by_value = {
                value: format_equality(text, state) for value, state in parent_attribute.state_by_value.items()
            }
        # Put True first, so that False and NULL can share the final case.
        values = sorted(
            (value for value in parent.values if value in condition_by_value), key=lambda value: value is not True
        )
        probabilities = probabilities.take([parent.values.index(value) for value in values], axis)
        parent_texts.append(text)
        axis_conditions.append([condition_by_value[value] for value in values])
    probabilities = probabilities[..., [cpt.domain.values.index(value) for value in cpt_attribute.state_by_value]]
    # Branch first on the parent that leaves the fewest distinct rows, such as an on/off switch.
    axes = sorted(range(len(axis_conditions)), key=lambda axis: _count_distinct_rows(probabilities, axis))
    probabilities, parent_texts, axis_conditions = (
        probabilities.transpose([*axes, -1]),
        [parent_texts[index] for index in axes],
        [axis_conditions[index] for index in axes],
    )
    cases = []
    for conditions, row in _iter_cases(probabilities, axis_conditions, ()):
        cases.append(
            (
                format_sql_scalar(" AND ".join(conditions) or "else", in_flow=True),
                _format_distribution(cpt_attribute, row),
            )
        )
        if len(cases) > _MAX_CASES:
            raise boundary.build_error(
                f"{cpt.name} given {format_list(parent_texts)} needs more than {_MAX_CASES:,} cases", CPT_SIZE_FIX
            )
    return AttributeDeclaration(
        cpt_attribute.name, _format_states_field(cpt_attribute.states), tuple(cases), tuple(parent_texts)
    )


def _count_distinct_rows(probabilities: FloatArray, axis: int) -> float:
    """Return the number of distinct rows of `probabilities` for a fixed index on `axis`, averaged over that axis."""
    branches = np.moveaxis(np.nan_to_num(probabilities).round(12), axis, 0)
    return float(np.mean([len(np.unique(branch.reshape(-1, probabilities.shape[-1]), axis=0)) for branch in branches]))


def _iter_cases(
    probabilities: FloatArray, axis_conditions: Sequence[list[str]], path_conditions: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], FloatArray]]:
    """Yield the (conditions, distribution) leaves of a decision tree over `probabilities`, merging equal branches.

    The first matching case applies, so the last branch needs no condition, unless an invalid row must match no case.
    """
    if not axis_conditions:
        if probabilities[0] != INVALID_ROW:
            yield path_conditions, np.nan_to_num(probabilities, nan=1 / len(probabilities))
    elif (merged := collapse_constant_axis(probabilities, 0)) is not None:
        yield from _iter_cases(merged, axis_conditions[1:], path_conditions)
    elif (probabilities == INVALID_ROW).any():
        for branch, predicate in zip(probabilities, axis_conditions[0], strict=True):
            yield from _iter_cases(branch, axis_conditions[1:], (*path_conditions, predicate))
    else:
        default_branch = probabilities[-1]
        for branch, predicate in zip(probabilities[:-1], axis_conditions[0], strict=False):
            if (merged := collapse_constant_axis(np.stack([branch, default_branch]), 0)) is None:
                yield from _iter_cases(branch, axis_conditions[1:], (*path_conditions, predicate))
            else:
                default_branch = merged
        yield from _iter_cases(default_branch, axis_conditions[1:], path_conditions)


def _format_distribution(cpt_attribute: _CptAttribute, row: FloatArray) -> str:
    probabilities = {
        state: probability
        for state, probability in zip(cpt_attribute.state_by_value.values(), row.tolist(), strict=True)
        if probability
    }
    if is_boolean(cpt_attribute.states) and not 0 < probabilities.get(False, 0) < _MIN_COMPLEMENT_PROBABILITY:
        return f"{probabilities.get(True, 0):.14g}"
    return format_flow_mapping(
        (format_scalar(state), f"{probability:.14g}") for state, probability in probabilities.items()
    )
