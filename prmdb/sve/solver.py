"""Structured variable elimination: finds the interface of a generic instance's class, and solves the class.

Solutions are cached by signature and input configurations, so instances with equal interfaces share one.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from prmdb.arrays import IntArray, factorize_rows
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import Accessor, GenericInstance, UnrollingRequired, is_uncertain
from prmdb.compiler.open_world.generic_instances import ExpansionLimitError, make_unroll_limit_error
from prmdb.compiler.resolver import ResolutionContext
from prmdb.compiler.scope import ExpressionScope
from prmdb.ir.domains import make_domain
from prmdb.ir.live_definitions import reads_live_definition
from prmdb.ir.reals import find_real_templates, is_real_expression
from prmdb.ir.templates import (
    UNKNOWN_DOMAIN,
    DeterministicCpd,
    DiscreteDomain,
    InterfaceCpd,
    JointDistribution,
    ParentRef,
    StoppingCriteria,
    find_ancestors,
    get_declared_states,
)
from prmdb.model.limits import MAX_GENERIC_DEPTH
from prmdb.skeleton.classes import ModelClass, SlotDefinition
from prmdb.skeleton.rows import ColumnRef, LazyPredicate, Relation, find_symbols, get_symbol, make_symbol
from prmdb.sve.class_network import ClassNetwork, InterfaceInput, InterfaceSignature
from prmdb.sve.counting import convolve_fillers
from prmdb.sve.recursion import RecursiveCall, solve_recursive
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import quote_option

# Above this many interface cells, unrolling is cheaper, since the planner can then exploit the inner structure.
_MAX_MARGINALIZED_CELLS = 2**14
_ASSUMED_DOMAIN_SIZE = 4
_MAX_GROWING_INPUTS = 12

# The meaning of the first input, if it is not an interface input.
_Gate = Literal["count", "existence"] | None


class _MarginalizedInstance(NamedTuple):
    """An instance that is reduced to one factor.

    `inputs` holds the values of its interface inputs. If `is_gated`, they are preceded by the number of instances.
    """

    signature: InterfaceSignature
    inputs: DeterministicCpd
    scope: ExpressionScope
    is_gated: bool


class SveSolver:
    """Marginalizes generic instances to their interfaces, and solves their classes on demand."""

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler = compiler
        self._has_reals = compiler.skeleton.model.find_real_attribute() is not None
        # None for a signature that must be unrolled. The inputs of a recursive one are provisional during analysis.
        self._inputs: dict[InterfaceSignature, tuple[InterfaceInput, ...] | None] = {}
        self._nested_signatures: dict[InterfaceSignature, list[InterfaceSignature]] = {}
        self._marginalized: dict[Relation, dict[GenericInstance, _MarginalizedInstance]] = {}
        self._analysis_stack: list[InterfaceSignature] = []
        self._counted_in_cycles: set[InterfaceSignature] = set()
        self._solutions: dict[Hashable, dict[StoppingCriteria, JointDistribution]] = {}
        self._prior_probabilities: dict[InterfaceSignature, float | None] = {}

    def solve_prior_probability(
        self, definition: SlotDefinition, model_class: ModelClass, accessor: Accessor
    ) -> float | None:
        """Return P(`accessor`) for a filler of `definition`, without its count constraint; None if it is only
        bounded.
        """
        signature = InterfaceSignature(definition, model_class, (accessor,))
        if signature not in self._prior_probabilities:
            self._prior_probabilities[signature] = self._compute_prior_probability(signature)
        return self._prior_probabilities[signature]

    def _compute_prior_probability(self, signature: InterfaceSignature) -> float | None:
        class_network = ClassNetwork(self.compiler, signature, is_conditioned=False)
        joint = class_network.compute_joint(class_network.outputs, {}, StoppingCriteria())
        is_true = np.array([value is True for value in joint.domains[0].values])
        return None if joint.error_bound.description else float(np.exp(joint.log_probabilities[0, is_true]).sum())

    def marginalize_to_interface(self, instance: GenericInstance, accessors: Sequence[Accessor]) -> bool:
        """Give the template of each of `accessors` of `instance` an interface CPD. Return False if it must be
        unrolled.
        """
        assert instance.definition and instance.model_class
        signature = InterfaceSignature(
            instance.definition,
            instance.model_class,
            tuple(sorted(accessors, key=lambda accessor: accessor.serial_number)),
        )
        if len(self._analysis_stack) > MAX_GENERIC_DEPTH:
            raise make_unroll_limit_error(instance)
        is_isolated = instance.relation in self.compiler.instances.root_placeholders
        if (interface_inputs := self._find_inputs(signature)) is None or (
            instance.filler_count and is_isolated and signature in self._counted_in_cycles
        ):
            return False
        compiler, binding = self.compiler, instance.get_binding_context([])
        root = compiler.instances.get_root_instance(instance.relation)
        input_values = [
            compiler.accessors.compile_access(
                binding, root if interface_input.is_global else instance.owner, (), interface_input.accessor
            )
            for interface_input in interface_inputs
        ]
        if not self._should_marginalize(instance, signature, input_values):
            return False
        scope = compiler.binder.create_instance_scope(ResolutionContext(None, instance.definition.location), binding)
        gate = instance.filler_count or (
            instance.existence_condition and build.cast(build.is_true(instance.existence_condition), "INTEGER")
        )
        components = [
            self._localize_input(expression, scope) for expression in (*([gate] if gate else []), *input_values)
        ]
        inputs = DeterministicCpd(tuple(components), tuple(map(compiler.binder.get_state_order, components)))
        self._marginalized.setdefault(instance.relation, {})[instance] = _MarginalizedInstance(
            signature, inputs, scope, gate is not None
        )
        parents = [parent for component in components for parent in find_symbols(component, ParentRef)]
        solve = partial(
            self._get_solution, signature, "count" if instance.filler_count else "existence" if gate else None
        )
        previous_outputs: dict[int, ParentRef] = {}
        for accessor in accessors:
            template, axis = instance.templates[accessor], signature.outputs.index(accessor)
            template.cpd = InterfaceCpd(solve, inputs, dict(previous_outputs), axis)
            template.parent_filters, template.reference_uses = (
                dict.fromkeys([*parents, *previous_outputs.values()]),
                binding.reference_uses,
            )
            previous_outputs[axis] = ParentRef((), template)
        return True

    def _localize_input(self, expression: SqlExpr, scope: ExpressionScope) -> SqlExpr:
        """Rewrite `expression` to read only variables on the instance's own rows, so that one table serves
        every row.
        """
        binder = self.compiler.binder

        def extract_variable(part: SqlExpr) -> SqlExpr | None:
            if get_symbol(part) is None and not (part is expression and _reads_only_columns(expression)):
                return None
            return make_symbol(ParentRef((), binder.get_value_template(part, scope, "an input of a generic instance")))

        return build.rewrite_tree(expression := binder.decompose_expression(expression, scope), extract_variable)

    def _should_marginalize(
        self, instance: GenericInstance, signature: InterfaceSignature, inputs: Sequence[SqlExpr]
    ) -> bool:
        """Return whether to marginalize `instance`: always if it involves recursion, and otherwise if that is
        cheaper.
        """
        if self._has_reals and any(map(is_real_expression, inputs)):
            return False
        if signature in self._analysis_stack:
            return True
        if any(map(self._is_recursive, find_ancestors(self._nested_signatures, [signature]))):
            return True
        if self._has_reals and not instance.filler_count:
            # The engines for reals take ordinary templates.
            return False
        get_state_order = self.compiler.binder.get_state_order
        expressions = [
            *inputs,
            *(() if instance.filler_count else (accessor.type_prototype for accessor in signature.outputs)),
        ]
        # A column may have a different value on every row, and then no solution is shared.
        reads_columns = any(map(_reads_only_columns, inputs))
        size = math.prod(len(get_state_order(expression) or range(_ASSUMED_DOMAIN_SIZE)) for expression in expressions)
        return size <= _MAX_MARGINALIZED_CELLS and (instance.filler_count is not None or not reads_columns)

    def _is_recursive(self, signature: InterfaceSignature) -> bool:
        return signature in find_ancestors(self._nested_signatures, self._nested_signatures.get(signature, ()))

    def _find_inputs(self, signature: InterfaceSignature) -> tuple[InterfaceInput, ...] | None:
        """Return the interface inputs of `signature`, or None if it must be unrolled."""
        if signature not in self._inputs:
            initial_count = len(self._inputs)
            self._inputs[signature] = ()
            self._analyze_signature(signature)
            # The inputs of a recursive class depend on those of its nested instances, so iterate to a fixed point.
            while not self._analysis_stack and any(
                map(self._is_recursive, new_signatures := list(self._inputs)[initial_count:])
            ):
                if not [
                    new_signature for new_signature in new_signatures if self._analyze_signature(new_signature)
                ] and len(self._inputs) == initial_count + len(new_signatures):
                    break
        return self._inputs[signature]

    def _analyze_signature(self, signature: InterfaceSignature) -> bool:
        """Compile the class network of `signature` to find its inputs and nested instances. Return whether they
        changed.
        """
        previous = (
            self._inputs[signature],
            set(self._nested_signatures.get(signature, ())),
            len(self._counted_in_cycles),
        )
        if (known_inputs := previous[0]) is None:
            return False
        self._analysis_stack.append(signature)
        try:
            class_network = ClassNetwork(self.compiler, signature)
            if self._has_reals and find_real_templates(class_network.templates):
                raise UnrollingRequired
            # An interface is solved once, so a live view could not follow the source through it.
            if any(reads_live_definition(self.compiler.skeleton, template) for template in class_network.templates):
                raise UnrollingRequired
            nested = self._get_marginalized_instances(class_network)
            self._inputs[signature] = tuple(dict.fromkeys([*known_inputs, *class_network.get_inputs()]))
        except UnrollingRequired:
            self._inputs[signature], nested = None, {}
        finally:
            self._analysis_stack.pop()
        self._check_input_count(signature)
        self._nested_signatures[signature] = [marginalized.signature for marginalized in nested.values()]
        counted_signatures = (
            marginalized.signature for instance, marginalized in nested.items() if instance.filler_count
        )
        self._counted_in_cycles |= {
            counted_signature
            for counted_signature in counted_signatures
            if signature in find_ancestors(self._nested_signatures, [counted_signature])
        }
        return previous != (
            self._inputs[signature],
            set(self._nested_signatures[signature]),
            len(self._counted_in_cycles),
        )

    def _check_input_count(self, signature: InterfaceSignature) -> None:
        """Raise if `signature` has many inputs because its class has a growing binding, and so may have any number."""
        if len(self._get_inputs(signature)) <= _MAX_GROWING_INPUTS:
            return
        for definition in self.compiler.analyzer.get_growing_definitions():
            if definition.model_class in signature.model_class.get_ancestors():
                problem = (
                    f"the `bind` of {definition.slot.name} passes a longer chain at each level, so a generic "
                    f"{signature.model_class.name} has more than {_MAX_GROWING_INPUTS} inputs"
                )
                fix = (
                    f"use query or explain, on instances from {quote_option('new')} that read no rows and no aggregates"
                )
                raise ExpansionLimitError(definition.location, problem, fix)

    def _get_marginalized_instances(self, class_network: ClassNetwork) -> dict[GenericInstance, _MarginalizedInstance]:
        return {
            instance: marginalized
            for instance, marginalized in self._marginalized.get(class_network.relation, {}).items()
            if not instance.is_unrolled
        }

    def _get_solution(
        self,
        signature: InterfaceSignature,
        gate: _Gate,
        domains: tuple[DiscreteDomain, ...],
        inputs: IntArray,
        stopping_criteria: StoppingCriteria,
    ) -> JointDistribution:
        """Return a cached solution for the same `stopping_criteria` or within their tolerance, or else a new one."""
        solutions = self._solutions.setdefault((signature, gate, repr(domains), inputs.shape, inputs.tobytes()), {})
        for criteria, solution in solutions.items():
            bound = solution.error_bound
            if criteria == stopping_criteria or bound.log_ratio + bound.residual_mass <= stopping_criteria.tolerance:
                return solution
        solve = partial(self._solve_gated, gate) if gate else self._solve_class
        solutions[stopping_criteria] = solve(signature, domains, inputs, stopping_criteria)
        return solutions[stopping_criteria]

    def _solve_class(
        self,
        signature: InterfaceSignature,
        domains: tuple[DiscreteDomain, ...],
        inputs: IntArray,
        stopping_criteria: StoppingCriteria,
    ) -> JointDistribution:
        if self._is_recursive(signature):
            return solve_recursive(signature, domains, inputs, stopping_criteria, self._expand_class, self._get_inputs)
        class_network = ClassNetwork(self.compiler, signature, len(inputs))
        columns = dict(zip(self._get_inputs(signature), zip(domains, inputs.T, strict=True), strict=True))
        known_values = {
            template: columns[interface_input] for interface_input, template in class_network.get_inputs().items()
        }
        return class_network.compute_joint(class_network.outputs, known_values, stopping_criteria)

    def _get_inputs(self, signature: InterfaceSignature) -> tuple[InterfaceInput, ...]:
        return self._inputs[signature] or ()

    def _expand_class(self, signature: InterfaceSignature, row_count: int) -> tuple[ClassNetwork, list[RecursiveCall]]:
        """Return the class network of `signature` on `row_count` rows, and its nested instances that recurse to it."""
        class_network = ClassNetwork(self.compiler, signature, row_count)
        calls = [
            RecursiveCall(
                marginalized.signature,
                [
                    self.compiler.binder.get_value_template(component, marginalized.scope, "an input")
                    for component in marginalized.inputs.components
                ],
                marginalized.is_gated,
                [instance.templates[accessor] for accessor in marginalized.signature.outputs],
            )
            for instance, marginalized in self._get_marginalized_instances(class_network).items()
            if signature in find_ancestors(self._nested_signatures, [marginalized.signature])
        ]
        return class_network, calls

    def _solve_gated(
        self,
        gate: _Gate,
        signature: InterfaceSignature,
        domains: tuple[DiscreteDomain, ...],
        inputs: IntArray,
        stopping_criteria: StoppingCriteria,
    ) -> JointDistribution:
        """Solve a class whose first input is the number of instances.

        Configurations with no instance are not solved: their other inputs may be invalid, and nothing reads their
        outputs.
        """
        counts = np.array([value or 0 for value in (*domains[0].values, None)], np.int64)[inputs[:, 0]]
        active_rows = np.flatnonzero(counts)
        representatives, codes = factorize_rows(list(inputs[active_rows, 1:].T + 1), len(active_rows))
        filler_joint = _make_placeholder_joint(signature)
        if len(active_rows):
            filler_criteria = stopping_criteria.split_tolerance(int(counts.max()))
            filler_joint = self._get_solution(
                signature, None, domains[1:], inputs[active_rows[representatives], 1:], filler_criteria
            )
        rows = np.zeros(len(inputs), np.int64)
        rows[active_rows] = codes
        return (
            convolve_fillers(signature, filler_joint, rows, counts)
            if gate == "count"
            else filler_joint._replace(log_probabilities=filler_joint.log_probabilities[rows])
        )


def _reads_only_columns(expression: SqlExpr) -> bool:
    return not is_uncertain(expression) and bool(
        find_symbols(expression, ColumnRef) or find_symbols(expression, LazyPredicate)
    )


def _make_placeholder_joint(signature: InterfaceSignature) -> JointDistribution:
    """Return a point mass on the first state of each output, for use when no instance exists."""
    state_lists = (
        None if accessor.reduction else get_declared_states(accessor.type_prototype) for accessor in signature.outputs
    )
    domains = tuple(make_domain(states) if states else UNKNOWN_DOMAIN for states in state_lists)
    log_probabilities = np.full((1, *(len(domain.values) for domain in domains)), -np.inf)
    log_probabilities.flat[0] = 0
    return JointDistribution(domains, log_probabilities)
