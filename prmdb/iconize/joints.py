"""The exact joint distribution of a class's outputs for each configuration of its inputs."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.batching import BatchStack, bisect_batch
from prmdb.errors import DataError, ModelError, PrmdbError, SeveralErrors, format_list
from prmdb.iconize.boundary import BoundaryInput, ClassBoundary, IsolatedClassNetwork
from prmdb.ir.templates import DeterministicCpd, DiscreteDomain, JointDistribution, StoppingCriteria, find_ancestors
from prmdb_sql.types import infer_value_type

CPT_SIZE_FIX = "reduce the inputs' state counts, or remove `private` from a part that many inputs feed, to keep it"
_MAX_CONFIGURATIONS, _MAX_CELLS = 2**14, 2**20
_MAX_INVALID_CONFIGURATIONS = 100
# A recursion that has not terminated within this time is rejected as if it were infinite.
_RECURSION_TIMEOUT_SECONDS = 30


class OutputJoint(NamedTuple):
    """A conditional joint distribution. `probabilities` has an axis for each of `inputs`, and then one for each output.

    It is NaN for the input configurations in which a CPD of the class is invalid.
    """

    inputs: tuple[BoundaryInput, ...]
    domains: tuple[DiscreteDomain, ...]
    probabilities: FloatArray

    def broadcast_to_inputs(self, inputs: Sequence[BoundaryInput]) -> FloatArray:
        """Return `probabilities` with a leading axis for each of `inputs`, which must include all of `self.inputs`."""
        axis_order = [self.inputs.index(boundary_input) for boundary_input in inputs if boundary_input in self.inputs]
        probabilities = self.probabilities.transpose([*axis_order, *range(len(axis_order), self.probabilities.ndim)])
        probabilities = np.expand_dims(
            probabilities,
            tuple(index for index, boundary_input in enumerate(inputs) if boundary_input not in self.inputs),
        )
        return np.broadcast_to(
            probabilities,
            (*(len(boundary_input.values) for boundary_input in inputs), *probabilities.shape[len(inputs) :]),
        )


def group_dependent_outputs(boundary: ClassBoundary) -> list[list[str]]:
    """Partition the outputs into groups such that no two groups share a stochastic ancestor."""
    output_names = boundary.partition.output_names
    class_network = IsolatedClassNetwork(boundary, output_names)
    parents = {template: class_network.get_dependencies(template) for template in class_network.templates}
    stochastic_ancestors = {
        name: {
            ancestor
            for ancestor in find_ancestors(parents, [template])
            if not isinstance(ancestor.cpd, DeterministicCpd)
        }
        for name, template in zip(output_names, class_network.outputs, strict=True)
    }
    neighbors = {
        name: [other for other in output_names if stochastic_ancestors[name] & stochastic_ancestors[other]]
        for name in output_names
    }
    groups = dict.fromkeys(frozenset(find_ancestors(neighbors, [name])) for name in output_names)
    return [[name for name in output_names if name in group] for group in groups]


def compute_output_joint(boundary: ClassBoundary, output_names: Sequence[str]) -> OutputJoint:
    """Compute the joint distribution of `output_names` for every configuration of the inputs that they read.

    Raises:
        RefusedError: If the table would be too large, or if recursion makes it inexact.
    """
    probe_network = IsolatedClassNetwork(boundary, output_names)
    inputs = tuple(dict.fromkeys(probe_network.inputs.values()))
    shape = [len(boundary_input.values) for boundary_input in inputs]
    configuration_count = math.prod(shape)
    cell_count = configuration_count * math.prod(
        len(template.state_order or (False, True)) for template in probe_network.outputs
    )
    if configuration_count > _MAX_CONFIGURATIONS or cell_count > _MAX_CELLS:
        problem = (
            f"the table of {format_list(output_names)} given "
            f"{format_list(parent.text for parent in inputs) or 'nothing'} would have "
            f"{configuration_count:,} rows and {cell_count:,} cells, and may have {_MAX_CONFIGURATIONS:,} "
            f"and {_MAX_CELLS:,}"
        )
        raise boundary.build_error(problem, CPT_SIZE_FIX)
    input_indices = dict(zip(inputs, np.indices(shape).reshape(len(inputs), configuration_count), strict=True))
    batches = list(
        _solve_valid_rows(boundary, IsolatedClassNetwork(boundary, output_names, configuration_count), input_indices)
    )
    if any(joint.error_bound.log_ratio or joint.error_bound.residual_mass for _, joint in batches):
        fix = "remove `private` from the recursive reference, to keep it"
        raise boundary.build_error("its parts are recursive, so a table would only be approximate", fix)
    domains = tuple(_merge_domains([joint.domains[axis] for _, joint in batches]) for axis in range(len(output_names)))
    probabilities = np.full((configuration_count, *(len(domain.values) for domain in domains)), np.nan)
    for rows, joint in batches:
        state_indices = (
            [domain.values.index(value) for value in batch_domain.values]
            for domain, batch_domain in zip(domains, joint.domains, strict=True)
        )
        probabilities[rows] = 0
        probabilities[np.ix_(rows, *map(np.array, state_indices))] = np.exp(joint.log_probabilities[: len(rows)])
    return OutputJoint(inputs, domains, probabilities.reshape(*shape, *probabilities.shape[1:]))


def _solve_valid_rows(
    boundary: ClassBoundary, class_network: IsolatedClassNetwork, input_indices: dict[BoundaryInput, IntArray]
) -> Iterator[tuple[IntArray, JointDistribution]]:
    """Yield batches of valid input configurations, as row indices, each with its joint distribution.

    A CPD may be invalid for inputs that never occur in the model, such as NULL. A failing batch is bisected to isolate
    and skip those rows.
    """
    errors: list[PrmdbError] = []
    pending_batches = BatchStack([np.arange(class_network.row_count)])
    stopping_criteria = StoppingCriteria(deadline=time.monotonic() + _RECURSION_TIMEOUT_SECONDS)
    for rows in pending_batches:
        padded_rows = np.resize(rows, class_network.row_count)
        input_columns = {}
        for template, boundary_input in class_network.inputs.items():
            # Restrict the domain to the values in this batch, since every state of a domain is evaluated.
            used_indices, codes = np.unique(input_indices[boundary_input][padded_rows], return_inverse=True)
            input_columns[template] = (
                DiscreteDomain(
                    tuple(boundary_input.values[value_index] for value_index in used_indices),
                    infer_value_type(boundary_input.values),
                ),
                codes,
            )
        try:
            yield rows, class_network.compute_joint(class_network.outputs, input_columns, stopping_criteria)
        except (ModelError, DataError, SeveralErrors) as error:
            pending_batches.push_batches(reversed(bisect_batch(rows)))
            errors += [error.errors[0] if isinstance(error, SeveralErrors) else error] * (len(rows) == 1)
        if len(errors) == class_network.row_count:
            raise errors[-1]
        if len(errors) > _MAX_INVALID_CONFIGURATIONS:
            problem = (
                f"over {_MAX_INVALID_CONFIGURATIONS} combinations of its inputs cause errors, as in {errors[-1].place}"
            )
            fix = "add an `else` case to its rules, and handle NULL inputs"
            raise boundary.build_error(f"{problem}: {errors[-1].problem}", fix)


def _merge_domains(domains: Sequence[DiscreteDomain]) -> DiscreteDomain:
    values = dict.fromkeys(value for domain in domains for value in domain.values)
    return DiscreteDomain(tuple(values), next((domain.sql_type for domain in domains if domain.sql_type), ""))
