"""Solves a recursive class as a system of equations, which define each factor by those of its nested instances."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import Accessor
from prmdb.compiler.open_world.generic_instances import ExpansionLimitError
from prmdb.errors import ModelError, format_list
from prmdb.ir.domain_types import infer_expression_type
from prmdb.ir.domains import format_state, infer_values_type, make_domain
from prmdb.ir.templates import (
    DiscreteDomain,
    FactorErrorBound,
    FactorTemplate,
    JointDistribution,
    ParentRef,
    StoppingCriteria,
    get_declared_states,
)
from prmdb.model.limits import MAX_RECURSIVE_STATES
from prmdb.skeleton.rows import get_symbol
from prmdb.sve.bounds import FactorEquation, compute_bounds, cover_error_bounds, summarize_bounds
from prmdb.sve.class_network import (
    ClassNetwork,
    EncodedColumn,
    InterfaceInput,
    InterfaceSignature,
    check_interface_size,
    get_state_indices,
)
from prmdb.sve.underflow import MIN_RELIABLE_PROBABILITY, LogTerms, bound_small_entries
from prmdb_sql.types import is_numeric

# An entry that is bounded in log space counts as residual mass if its bounds differ by more than this.
_MAX_SMALL_ENTRY_LOG_RATIO = 1e-6


class RecursiveCall(NamedTuple):
    """A nested generic instance whose factor is still unknown. If `is_gated`, its first input says whether it
    exists.
    """

    signature: InterfaceSignature
    inputs: list[FactorTemplate]
    is_gated: bool
    outputs: list[FactorTemplate]


class _UnknownFactor:
    """The factor of one signature, with the input configurations and output states that have been discovered so far."""

    def __init__(self, compiler: CompilerContext, signature: InterfaceSignature) -> None:
        self.signature = signature
        self.inputs: dict[tuple[Any, ...], int] = {}
        self.input_types: dict[int, str] = {}
        self.output_domains = [_get_initial_domain(compiler, accessor) for accessor in signature.outputs]

    def get_shape(self) -> tuple[int, int]:
        """Return the number of input configurations and the number of output configurations."""
        return len(self.inputs), math.prod(len(domain.values) for domain in self.output_domains)

    def intern_inputs(self, values: tuple[Any, ...], domains: Sequence[DiscreteDomain]) -> int:
        """Return the index of the input configuration `values`, adding it if it is new."""
        for index, (value, domain) in enumerate(zip(values, domains, strict=True)):
            if value is not None:
                self.input_types.setdefault(index, domain.sql_type)
        return self.inputs.setdefault(values, len(self.inputs))

    def get_input_column(self, index: int) -> EncodedColumn:
        values = [configuration[index] for configuration in self.inputs]
        domain = _merge_domain(values, self.input_types.get(index, ""))
        return domain, get_state_indices(domain, values)


def _get_initial_domain(compiler: CompilerContext, accessor: Accessor) -> DiscreteDomain:
    """Return the domain of the output `accessor` for an instance whose nested instances are unknown."""
    if known_states := get_declared_states(accessor.type_prototype) or compiler.binder.get_state_order(
        accessor.type_prototype
    ):
        return make_domain(known_states)
    sql_type = infer_expression_type(compiler.skeleton, accessor.type_prototype)
    if sql_type == "BOOLEAN":
        return make_domain((False, True))
    if isinstance(parent := get_symbol(accessor.type_prototype), ParentRef):
        problem = f"{parent.template} is read along an endless chain, so its values cannot be found from the rows"
        raise ModelError(parent.template.location, problem, "declare its `states`, and keep its value within them")
    return (
        DiscreteDomain((0,), "BIGINT")
        if is_numeric(sql_type) and "(" in accessor.name
        else DiscreteDomain((None,), sql_type)
    )


def _merge_domain(values: Sequence[Any], sql_type: str, order: Sequence[Any] = ()) -> DiscreteDomain:
    """Return the domain of `values` and the states in `order`. It keeps that order unless `values` adds a state."""
    non_null = list({format_state(value): value for value in (*values, *order) if value is not None}.values())
    is_ordered = order and len(non_null) == len([state for state in order if state is not None])
    non_null = [state for state in order if state is not None] if is_ordered else sorted(non_null)
    is_number = non_null and not isinstance(non_null[0], str | bool)
    common_type = (
        "DOUBLE"
        if any(isinstance(state, float) for state in non_null)
        else infer_values_type(non_null)
        if is_number
        else sql_type
    )
    return DiscreteDomain((*non_null, *([None] if None in (*values, *order) else [])), common_type)


class _EquationSystem:
    """The unknown factors of mutually recursive signatures, and the error bound of their equations' coefficients."""

    def __init__(
        self,
        expand_class: Callable[[InterfaceSignature, int], tuple[ClassNetwork, list[RecursiveCall]]],
        get_inputs: Callable[[InterfaceSignature], tuple[InterfaceInput, ...]],
        stopping_criteria: StoppingCriteria,
    ) -> None:
        self.expand_class, self.get_inputs, self.stopping_criteria = expand_class, get_inputs, stopping_criteria
        self.unknowns: dict[InterfaceSignature, _UnknownFactor] = {}
        self.callees: dict[InterfaceSignature, list[InterfaceSignature]] = {}
        self.error_bound = FactorErrorBound()

    def add_signature(self, signature: InterfaceSignature) -> _UnknownFactor:
        """Return the unknown factor of `signature`, adding it and those of its recursive calls if they are new."""
        if signature not in self.unknowns:
            class_network, calls = self.expand_class(signature, 1)
            self.unknowns[signature], self.callees[signature] = (
                _UnknownFactor(class_network.compiler, signature),
                [nested_call.signature for nested_call in calls],
            )
            for call in calls:
                self.add_signature(call.signature)
        return self.unknowns[signature]

    def build_equations(self) -> list[tuple[FactorEquation, LogTerms]]:
        """Return the equation of each unknown. All are rebuilt until none discovers a new input configuration
        or state.
        """
        while True:
            sizes = [unknown.get_shape() for unknown in self.unknowns.values()]
            equations = [self._build_equation(unknown) for unknown in self.unknowns.values()]
            if sizes == [unknown.get_shape() for unknown in self.unknowns.values()]:
                return [equation for equation in equations if equation]
            for unknown in self.unknowns.values():
                if (
                    max(len(unknown.inputs), *(len(domain.values) for domain in unknown.output_domains))
                    > MAX_RECURSIVE_STATES
                ):
                    problem = (
                        f"the domain of an input or output of a generic "
                        f"{unknown.signature.model_class.name} grows with depth"
                    )
                    fix = "bound the value, as with least(depth + 1, 5)"
                    raise ExpansionLimitError(unknown.signature.definition.location, problem, fix)

    def _build_equation(self, unknown: _UnknownFactor) -> tuple[FactorEquation, LogTerms] | None:
        """Return the equation of `unknown`, or None if building it discovered a new input configuration or state."""
        callees = [self.unknowns[signature] for signature in self.callees[unknown.signature]]
        if not unknown.inputs:
            terms = LogTerms([concat_ints(0)] * 2, np.zeros(1), ())
            return FactorEquation(np.eye(1, unknown.get_shape()[1]), ()), terms
        initial_shapes = [factor.get_shape() for factor in (unknown, *callees)]
        sizes = [len(unknown.inputs), *(len(domain.values) for callee in callees for domain in callee.output_domains)]
        call_input_count = math.prod(max(count, 1) for count, _ in initial_shapes[1:])
        check_interface_size(unknown.signature, math.prod(sizes) * initial_shapes[0][1] * call_input_count)
        rows, *state_indices = np.indices(sizes).reshape(len(sizes), -1)
        class_network, calls = self.expand_class(unknown.signature, len(rows))
        columns = {
            interface_input: unknown.get_input_column(index)
            for index, interface_input in enumerate(self.get_inputs(unknown.signature))
        }
        known_values = {
            template: (columns[interface_input][0], columns[interface_input][1][rows])
            for interface_input, template in class_network.get_inputs().items()
        }
        call_outputs = (
            pair
            for call, callee in zip(calls, callees, strict=True)
            for pair in zip(call.outputs, callee.output_domains, strict=True)
        )
        known_values |= {
            template: (domain, indices) for (template, domain), indices in zip(call_outputs, state_indices, strict=True)
        }
        joint = class_network.compute_joint(
            [*class_network.outputs, *(template for call in calls for template in call.inputs)],
            known_values,
            self.stopping_criteria,
        )
        self.error_bound = cover_error_bounds(self.error_bound, joint.error_bound)

        cells = np.nonzero(joint.log_probabilities > -np.inf)
        columns_by_axis = iter(zip(joint.domains, cells[1:], strict=True))
        outputs = [next(columns_by_axis) for _ in unknown.output_domains]
        inputs = [
            _intern_call_inputs(callee, call, [next(columns_by_axis) for _ in call.inputs], len(cells[0]))
            for call, callee in zip(calls, callees, strict=True)
        ]
        for index, (domain, indices) in enumerate(outputs):
            old_domain, reached_states = (
                unknown.output_domains[index],
                [domain.values[state_index] for state_index in np.unique(indices)],
            )
            unknown.output_domains[index] = _merge_domain(
                reached_states, old_domain.sql_type or domain.sql_type, old_domain.values
            )
        if initial_shapes != [factor.get_shape() for factor in (unknown, *callees)]:
            return None

        output_indices = [
            get_state_indices(new_domain, [old_domain.values[index] for index in np.unique(indices)])[
                np.unique(indices, return_inverse=True)[1]
            ]
            for new_domain, (old_domain, indices) in zip(unknown.output_domains, outputs, strict=True)
        ]
        coordinates = [
            rows[cells[0]],
            np.ravel_multi_index(output_indices, [len(domain.values) for domain in unknown.output_domains]),
        ]
        call_outcomes = np.unravel_index(cells[0], [len(unknown.inputs), *(size for _, size in initial_shapes[1:])])[1:]
        for input_indices, outcomes in zip(inputs, call_outcomes, strict=True):
            # An instance that does not exist is not read, so any inputs will do. Reusing the same row's is cheapest.
            default_inputs = np.zeros(len(unknown.inputs), np.int64)
            np.maximum.at(default_inputs, coordinates[0], input_indices)
            coordinates += [np.where(input_indices < 0, default_inputs[coordinates[0]], input_indices), outcomes]
        table = np.zeros([length for count, size in initial_shapes for length in (max(count, 1), size)])
        callee_indices = tuple(map(list(self.unknowns.values()).index, callees))
        terms = LogTerms(coordinates, joint.log_probabilities[cells], callee_indices)
        np.add.at(table, tuple(coordinates), np.exp(terms.log_coefficients))
        return FactorEquation(table, callee_indices), terms


def _intern_call_inputs(
    unknown: _UnknownFactor, call: RecursiveCall, columns: list[EncodedColumn], cell_count: int
) -> IntArray:
    """Return, for each cell, the index of the input configuration of `call`, or -1 if the instance does not exist."""
    state_indices = np.array([indices for _, indices in columns], np.int64).reshape(len(columns), cell_count).T
    distinct, codes = np.unique(state_indices, axis=0, return_inverse=True)
    domains, gate_count = [domain for domain, _ in columns], int(call.is_gated)
    configurations = [
        tuple(domain.values[index] for domain, index in zip(domains, row, strict=True)) for row in distinct
    ]
    input_indices = [
        unknown.intern_inputs(configuration[gate_count:], domains[gate_count:])
        if not gate_count or configuration[0]
        else -1
        for configuration in configurations
    ]
    return concat_ints(input_indices)[codes]


def solve_recursive(
    signature: InterfaceSignature,
    domains: tuple[DiscreteDomain, ...],
    inputs: IntArray,
    stopping_criteria: StoppingCriteria,
    expand_class: Callable[[InterfaceSignature, int], tuple[ClassNetwork, list[RecursiveCall]]],
    get_inputs: Callable[[InterfaceSignature], tuple[InterfaceInput, ...]],
) -> JointDistribution:
    """Return the approximate joint distribution of a recursive `signature`'s outputs, with its error bound.

    Args:
        domains: The domain of each input.
        inputs: The state index of each input, with one row per configuration.
        expand_class: Returns the class network of a signature on a given number of rows, and its recursive calls.
        get_inputs: Returns the interface inputs of a signature.
    """
    system = _EquationSystem(expand_class, get_inputs, stopping_criteria)
    unknown = system.add_signature(signature)
    values = (
        tuple((*domain.values, None)[index] for domain, index in zip(domains, row, strict=True)) for row in inputs
    )
    rows = [unknown.intern_inputs(configuration, domains) for configuration in values]
    equations, log_terms = zip(*system.build_equations(), strict=True)
    bounds = compute_bounds(equations, system.error_bound, stopping_criteria)
    lower, upper = bounds.lower[0][rows], bounds.upper[0][rows]
    estimate, log_ratio, residual_mass = summarize_bounds(lower, upper)
    if log_ratio > stopping_criteria.tolerance:
        # A small entry may have a large relative error and a negligible absolute one.
        _, tight_ratio, tight_mass = summarize_bounds(lower, upper, 1 + stopping_criteria.tolerance)
        if tight_ratio + tight_mass < log_ratio + residual_mass:
            log_ratio, residual_mass = tight_ratio, tight_mass
    row, cell = np.unravel_index((upper - lower).argmax(), lower.shape)
    combination = list(product(*(domain.values for domain in unknown.output_domains)))[cell]
    event = format_list(
        f"{accessor.name} = {format_state(value)}"
        for accessor, value in zip(signature.outputs, combination, strict=True)
    )
    description = (
        f"at depth {bounds.depth:.3g}, P({event}) for the generic {signature.model_class.name} "
        f"that fills {signature.definition.slot.name} is only known to lie "
        f"between {lower[row, cell]:.9g} and {upper[row, cell]:.9g}"
    )
    log_lower, log_upper = bound_small_entries(log_terms, bounds, system.error_bound.log_ratio)
    log_probabilities, error_bound = _merge_small_entries(
        estimate,
        FactorErrorBound(log_ratio, residual_mass, description),
        log_lower[rows],
        log_upper[rows],
        stopping_criteria.tolerance,
    )
    shape = len(rows), *(len(domain.values) for domain in unknown.output_domains)
    return JointDistribution(tuple(unknown.output_domains), log_probabilities.reshape(shape), error_bound)


def _merge_small_entries(
    estimate: FloatArray, error_bound: FactorErrorBound, log_lower: FloatArray, log_upper: FloatArray, tolerance: float
) -> tuple[FloatArray, FactorErrorBound]:
    """Return the log of `estimate` with the entries from `bound_small_entries`, and `error_bound` widened for them."""
    with np.errstate(divide="ignore"):
        log_probabilities = np.log(estimate)
    is_small = log_upper > -np.inf
    log_lower, log_upper = log_lower[is_small], log_upper[is_small]
    log_probabilities[is_small] = np.logaddexp(log_lower, log_upper) - math.log(2)
    log_ratios = log_upper - log_lower
    is_close = log_ratios <= min(tolerance, _MAX_SMALL_ENTRY_LOG_RATIO)
    return log_probabilities, error_bound._replace(
        log_ratio=float(log_ratios[is_close].max(initial=error_bound.log_ratio)),
        residual_mass=error_bound.residual_mass + int((~is_close).sum()) * MIN_RELIABLE_PROBABILITY,
    )
