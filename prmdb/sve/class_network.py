"""The network inside a class of generic instances, solved exactly with one row for each input configuration."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from prmdb.arrays import IntArray, concat_ints
from prmdb.budget import require_memory
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import Accessor, BindingContext, InstanceRef
from prmdb.compiler.noisy_products import decompose_products
from prmdb.compiler.open_world.count_constraints import make_constraint_error
from prmdb.engines.elimination.cpd_reachability import raise_reachable_cpd_errors
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.problem import GroundProblem
from prmdb.engines.results import GroundResult
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError
from prmdb.ground.grounder import ground_templates
from prmdb.ground.network import make_variable_block
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget, TemplateGraph, generate_template_checks
from prmdb.ir.templates import (
    DeterministicCpd,
    DiscreteDomain,
    FactorErrorBound,
    FactorTemplate,
    InterfaceCpd,
    JointDistribution,
    ParentRef,
    StoppingCriteria,
    find_ancestors,
    get_declared_states,
    link_templates,
)
from prmdb.planner.planner import solve_ground_marginals
from prmdb.skeleton.checks import run_checks
from prmdb.skeleton.classes import ModelClass, SlotDefinition
from prmdb.skeleton.rows import get_symbol, make_symbol
from prmdb.sve.log_marginals import collect_log_marginals

MAX_INTERFACE_CELLS = 2**25
# Covers the table and the temporary arrays for summing or bounding it.
_BYTES_PER_CELL = 40
_MAX_LOG_ODDS = 700
_EXACT_OPTIONS = EngineSettings("exact", 0, math.inf, 0, None, lambda stage, share: None, bound_tolerance=math.inf)


class InterfaceSignature(NamedTuple):
    """Everything that the solution of a generic instance depends on, except the values of its inputs."""

    definition: SlotDefinition
    model_class: ModelClass
    outputs: tuple[Accessor, ...]


class InterfaceInput(NamedTuple):
    """A value that a generic instance reads from its owner or, if `is_global`, from the root relation."""

    is_global: bool
    accessor: Accessor


# A dictionary-encoded value for each row: the domain, and each row's index in it.
EncodedColumn = tuple[DiscreteDomain, IntArray]


class ClassNetwork:
    """The templates of one generic instance, compiled in isolation on a relation of `row_count` rows."""

    def __init__(
        self, compiler: CompilerContext, signature: InterfaceSignature, row_count: int = 1, is_conditioned: bool = True
    ) -> None:
        """Unless `is_conditioned`, the instance's count of fillers is not constrained to include its owner."""
        self.compiler, self.signature, self.row_count = compiler, signature, row_count
        self._instance = compiler.instances.create_isolated(signature.definition, signature.model_class, row_count)
        self.relation = self._instance.relation
        assert self._instance.owner.generic
        self._owner, self._root_placeholder = (
            self._instance.owner.generic,
            compiler.instances.root_placeholders[self.relation],
        )
        if not is_conditioned:
            compiler.count_constraints.templates[self._instance] = None
        self.outputs = [self._compile_output(accessor) for accessor in signature.outputs]
        self.templates = compiler.instances.compile_ancestors(self.outputs)

    def _compile_output(self, accessor: Accessor) -> FactorTemplate:
        accessor_compiler = self.compiler.accessors
        expression = accessor_compiler.compile_access(
            BindingContext(self.relation, None, []), InstanceRef((), self._instance), (), accessor
        )
        declared, referenced = (
            None if accessor.reduction else get_declared_states(accessor.type_prototype),
            get_symbol(expression),
        )
        if isinstance(referenced, ParentRef) and referenced.template in self._instance.templates.values():
            return referenced.template
        template = FactorTemplate(
            f"{self._instance.name}.{accessor.name}", self.relation, self.signature.definition.location, declared
        )
        template.state_order, template.is_generic = self.compiler.binder.get_state_order(accessor.type_prototype), True
        template.set_cpd(DeterministicCpd((expression,), (template.state_order,)))
        return template

    def get_inputs(self) -> dict[InterfaceInput, FactorTemplate]:
        """Return the template of each input that the outputs depend on."""
        used_templates = set(self.templates)
        placeholders = (self._owner, self._root_placeholder)
        return {
            InterfaceInput(placeholder is self._root_placeholder, accessor): template
            for placeholder in placeholders
            for accessor, template in placeholder.templates.items()
            if template in used_templates
        }

    def compute_joint(
        self,
        templates: Sequence[FactorTemplate],
        known_values: Mapping[FactorTemplate, EncodedColumn],
        stopping_criteria: StoppingCriteria,
    ) -> JointDistribution:
        """Return the joint distribution of `templates` on each row, given the `known_values` of the inputs."""
        targets = list(dict.fromkeys(templates))
        joint_template = targets[0]
        if targets[1:]:
            joint_template = FactorTemplate(
                f"the interface of {self._instance.name}", self.relation, self.signature.definition.location
            )
            parts = tuple(make_symbol(ParentRef((), template)) for template in targets)
            joint_template.set_cpd(DeterministicCpd(parts, tuple(template.state_order for template in targets)))
        problem, result = self._run_inference(joint_template, targets, known_values, stopping_criteria)
        marginals = collect_log_marginals(problem, result, joint_template, self.row_count)
        domains = tuple(result.grounding.variable_blocks[template].states for template in templates)
        sizes = [len(domain.values) for domain in domains]
        check_interface_size(self.signature, self.row_count * math.prod(sizes))
        state_indices = [marginals.state_indices] * len(templates)
        if targets[1:]:
            values = dict(zip(targets, zip(*marginals.states.values, strict=True), strict=True))
            state_indices = [
                get_state_indices(domain, values[template])[marginals.state_indices]
                for template, domain in zip(templates, domains, strict=True)
            ]
        log_probabilities = np.full((self.row_count, *sizes), -np.inf)
        log_probabilities[(marginals.instance_indices, *state_indices)] = marginals.probabilities
        error_bound = reduce(FactorErrorBound.add_bound, result.grounding.error_bounds.values(), FactorErrorBound())
        if error_bound.description and any(template.observed_value for template in result.grounding.variable_blocks):
            # Conditioning divides by the probability of the evidence, which has the same error bound.
            residual_mass = (
                2 * error_bound.residual_mass * math.exp(min(-(result.marginals.log_evidence or 0), _MAX_LOG_ODDS))
            )
            error_bound = error_bound._replace(log_ratio=2 * error_bound.log_ratio, residual_mass=min(residual_mass, 1))
        return JointDistribution(domains, log_probabilities, error_bound)

    def get_dependencies(self, template: FactorTemplate) -> list[FactorTemplate]:
        """Return the parents of `template`, and the constraints that its distribution is conditioned on."""
        return [*template.get_parent_templates(), *self.compiler.instances.get_auxiliary_evidence(template)]

    def _check_constraints(
        self,
        parents: Mapping[FactorTemplate, Sequence[FactorTemplate]],
        known_values: Mapping[FactorTemplate, EncodedColumn],
    ) -> None:
        """Raise if a constraint descends from a recursive call's outputs. Rows are normalized separately, so it would
        be lost.
        """
        direct_parents = {template: template.get_parent_templates() for template in parents}
        recursive_outputs = {template for template in known_values if isinstance(template.cpd, InterfaceCpd)}
        for instance, constraint in self.compiler.count_constraints.templates.items():
            if constraint in direct_parents and not recursive_outputs.isdisjoint(
                find_ancestors(direct_parents, [constraint])
            ):
                raise make_constraint_error(instance, "that count depends on an endless chain of such instances")

    def _run_inference(
        self,
        target: FactorTemplate,
        components: Sequence[FactorTemplate],
        known_values: Mapping[FactorTemplate, EncodedColumn],
        stopping_criteria: StoppingCriteria,
    ) -> tuple[GroundProblem, GroundResult]:
        """Ground the ancestors of `target` down to the `known_values`, and run variable elimination."""
        skeleton, rows = self.compiler.skeleton, np.arange(self.row_count)
        revisions = {revision: revision for revision in decompose_products(skeleton, self.templates)}

        def get_revision(template: FactorTemplate) -> FactorTemplate:
            return revisions.get(template, template)

        members = self.compiler.instances.compile_ancestors(self.outputs, get_revision) if revisions else self.templates
        parents = {
            template: self.get_dependencies(get_revision(template))
            for template in (*members, *components, target)
            if template not in known_values
        }
        self._check_constraints(parents, known_values)
        templates = tuple(template for template in find_ancestors(parents, [target]) if template not in known_values)
        run_checks(
            skeleton.database,
            (check for template in templates for check in generate_template_checks(skeleton, template)),
        )
        linked = tuple(link_templates(templates, get_revision).values())
        graph = TemplateGraph(skeleton, linked, (), frozenset(), (QueryTarget("", target, None),), (), False, (), ())
        input_variables = {
            template: make_variable_block(
                domain, np.arange(-1, len(domain.values)), self.row_count, rows, state_indices + 1, 1, -1
            )
            for template, (domain, state_indices) in known_values.items()
        }
        grounding = ground_templates(
            graph,
            input_variables=input_variables,
            stopping_criteria=stopping_criteria.split_tolerance(len(templates)),
            check_cpd_errors=raise_reachable_cpd_errors,
        )
        variables = grounding.variable_blocks[target].variables
        try:
            ground_problem = build_ground_problem(grounding, variables[variables >= 0], False, _EXACT_OPTIONS)
            return ground_problem, solve_ground_marginals(ground_problem)
        except RefusedError as error:
            fix = "reduce the dependencies between its attributes, or list its instances as rows, which can be sampled"
            problem = f"a generic {self.signature.model_class.name} cannot be solved: {error.problem}"
            raise RefusedError(self.signature.definition.location, problem, fix) from None


def get_state_indices(domain: DiscreteDomain, values: Sequence[object]) -> IntArray:
    """Return the index of each of `values` in `domain`, matching them by their formatted text."""
    index_by_label = {format_state(value): index for index, value in enumerate(domain.values)}
    return concat_ints([index_by_label[format_state(value)] for value in values])


def check_interface_size(signature: InterfaceSignature, cell_count: int) -> None:
    """Raise unless a table of `cell_count` cells is within `MAX_INTERFACE_CELLS` and fits in the run's memory."""
    error = make_interface_size_error(signature, cell_count)
    if cell_count > MAX_INTERFACE_CELLS:
        raise error
    require_memory(_BYTES_PER_CELL * cell_count, error.place, f"{error.problem}, which", error.fix)


def make_interface_size_error(signature: InterfaceSignature, cell_count: float) -> RefusedError:
    problem = (
        f"the inputs and outputs of a generic {signature.model_class.name} make a table of {cell_count:,.0f} cells"
    )
    fix = "read fewer of its attributes together, or give them, its inputs or its count fewer states"
    return RefusedError(signature.definition.location, problem, fix)
