"""Chain-rule factorization of the outputs' joint distribution into one CPT per output, without irrelevant parents."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.errors import format_list
from prmdb.iconize.boundary import BoundaryInput, ClassBoundary
from prmdb.iconize.dependencies import ClassMember, get_chain_members
from prmdb.iconize.joints import OutputJoint, compute_output_joint, group_dependent_outputs
from prmdb.ir.templates import DiscreteDomain, find_ancestors
from prmdb.model.expressions import parse_expression

# Fills the CPT rows in which a CPD of the class is invalid. NaN fills the rows of zero-probability configurations.
INVALID_ROW = -1.0
_RELATIVE_TOLERANCE = 1e-12


class OutputParent(NamedTuple):
    """An output on which a later output's CPT is conditioned."""

    name: str
    values: tuple[Any, ...]


class OutputCpt(NamedTuple):
    """The CPT of the output `name`. `probabilities` has an axis for each of `parents`, and a last axis for `domain`."""

    name: str
    domain: DiscreteDomain
    parents: tuple[BoundaryInput | OutputParent, ...]
    probabilities: FloatArray


def compute_output_cpts(boundary: ClassBoundary) -> Iterator[OutputCpt]:
    """Yield the CPT of each output, in topological order."""
    for group in group_dependent_outputs(boundary):
        yield from _factorize_group(boundary, group)


def _factorize_group(boundary: ClassBoundary, output_names: list[str]) -> list[OutputCpt]:
    """Factorize the joint distribution of `output_names`, from the last output to the first.

    An output that is conditioned on the others also depends on their inputs. It can be last only if none of those
    inputs is its own descendant, which would create a cycle.
    """
    get_joint, analyzer = cache(partial(compute_output_joint, boundary)), boundary.partition.analyzer
    cpts: list[OutputCpt] = []
    while output_names:
        for name in reversed(output_names):
            others = [other for other in output_names if other != name]
            marginal, template = get_joint((name,)), analyzer.compiled_model.get_attribute(boundary.model_class, name)
            cpt = _compute_conditional(name, output_names, get_joint(tuple(output_names)), marginal)
            inputs = {parent for parent in cpt.parents if isinstance(parent, BoundaryInput)}
            if any(isinstance(parent, OutputParent) for parent in cpt.parents):
                inputs |= _find_relevant_inputs(get_joint(tuple(others)))
            new_parents = {
                member
                for boundary_input in inputs - _find_relevant_inputs(marginal)
                for member in _iter_input_members(boundary, boundary_input)
            }
            if template not in find_ancestors(analyzer.parents, new_parents):
                break
        else:
            problem = (
                f"{format_list(output_names)} share a private cause, and each may feed back into what the others read"
            )
            raise boundary.build_error(problem, "remove `private` from the part that they share, to keep it")
        analyzer.parents[template] |= new_parents
        cpts, output_names = [cpt, *cpts], others
    return cpts


def _iter_input_members(boundary: ClassBoundary, boundary_input: BoundaryInput) -> Iterator[ClassMember]:
    for _, resolved in boundary.partition.analyzer.resolve_chains(
        boundary.model_class, parse_expression(boundary_input.text, boundary.model_class.spec.location)
    ):
        yield from get_chain_members(resolved)


def _find_relevant_inputs(joint: OutputJoint) -> set[BoundaryInput]:
    probabilities = joint.probabilities.reshape(*joint.probabilities.shape[: len(joint.inputs)], -1)
    return {joint.inputs[axis] for axis in _drop_irrelevant_axes(np.nan_to_num(probabilities, nan=INVALID_ROW))[0]}


def _compute_conditional(
    name: str, output_names: Sequence[str], joint: OutputJoint, marginal: OutputJoint
) -> OutputCpt:
    """Return the CPT of the output `name` given the inputs and the other `output_names`, from their `joint` and its own
    `marginal`.
    """
    inputs, output_index = tuple(dict.fromkeys([*joint.inputs, *marginal.inputs])), output_names.index(name)
    output_parents = [
        OutputParent(other, domain.values)
        for other, domain in zip(output_names, joint.domains, strict=True)
        if other != name
    ]
    (domain,) = marginal.domains
    probabilities = _reindex_states(
        np.moveaxis(joint.broadcast_to_inputs(inputs), len(inputs) + output_index, -1),
        joint.domains[output_index],
        domain,
    )
    totals = probabilities.sum(-1, keepdims=True)
    # Where only another output's CPD is invalid, fall back to the marginal of this output.
    marginal_probabilities = np.expand_dims(
        np.nan_to_num(marginal.broadcast_to_inputs(inputs), nan=INVALID_ROW),
        tuple(range(len(inputs), probabilities.ndim - 1)),
    )
    with np.errstate(invalid="ignore"):
        axes, probabilities = _drop_irrelevant_axes(
            np.where(np.isnan(totals), marginal_probabilities, probabilities / totals)
        )
    parents: list[BoundaryInput | OutputParent] = [*inputs, *output_parents]
    return OutputCpt(name, domain, tuple(parents[axis] for axis in axes), probabilities)


def _reindex_states(
    probabilities: FloatArray, source_domain: DiscreteDomain, target_domain: DiscreteDomain
) -> FloatArray:
    """Reindex the last axis from `source_domain` to `target_domain`. A new state gets probability 0, as a dropped one
    must have.
    """
    with_zero = np.concatenate([probabilities, probabilities[..., :1] * 0], axis=-1)
    return with_zero[
        ...,
        [source_domain.values.index(value) if value in source_domain.values else -1 for value in target_domain.values],
    ]


def _drop_irrelevant_axes(probabilities: FloatArray) -> tuple[list[int], FloatArray]:
    """Return the parent axes along which `probabilities` varies, and the table over only those axes."""
    axes = list(range(probabilities.ndim - 1))
    for axis in reversed(range(probabilities.ndim - 1)):
        if (collapsed := collapse_constant_axis(probabilities, axis)) is not None:
            probabilities = collapsed
            axes.remove(axis)
    return axes, probabilities


def collapse_constant_axis(probabilities: FloatArray, axis: int) -> FloatArray | None:
    """Return `probabilities` without `axis` if it is constant along that axis, ignoring NaN; otherwise return None."""
    low, high = np.fmin.reduce(probabilities, axis), np.fmax.reduce(probabilities, axis)
    return high if np.allclose(low, high, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True) else None
