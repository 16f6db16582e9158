"""The joint distribution of aggregates over n exchangeable fillers, by n-fold convolution of one filler's terms."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_unique, concat_ints, mark_run_starts
from prmdb.budget import check_deadline
from prmdb.compiler.instances import Accessor
from prmdb.ground.aggregates.encoding import get_ranked_values
from prmdb.ground.aggregates.monoids import NO_CAP, ValueSets, combine_codes
from prmdb.ground.aggregates.numbers import compute_integer_scale, convert_to_fractions, factorize_numbers
from prmdb.ir.templates import DiscreteDomain, FactorTemplate, JointDistribution
from prmdb.skeleton.rows import Relation
from prmdb.sve.class_network import InterfaceSignature, check_interface_size, make_interface_size_error
from prmdb_sql import build

# The limit on the total number of cell additions, which takes about a minute.
_MAX_CELL_OPERATIONS = 2**32


class _AggregateEncoding(NamedTuple):
    """An aggregate encoded as a sum or a maximum of integer codes, where 0 is the result over zero fillers."""

    codes: IntArray
    is_max: bool
    cap: int
    decode: Callable[[IntArray], tuple[DiscreteDomain, IntArray]]


class _CodeDistribution(NamedTuple):
    """Log probabilities, with one axis for the inputs and one for each aggregate's ascending `codes`."""

    codes: list[IntArray]
    log_probabilities: FloatArray


def convolve_fillers(
    signature: InterfaceSignature, filler_joint: JointDistribution, rows: IntArray, counts: IntArray
) -> JointDistribution:
    """Return the joint distribution of the aggregates in `signature`, with one row for each of `counts`.

    Row i aggregates `counts[i]` independent fillers, whose terms are distributed as row `rows[i]` of `filler_joint`.
    """
    max_count = int(counts.max())
    encodings = [
        _encode_aggregate(signature, accessor, domain, max_count)
        for accessor, domain in zip(signature.outputs, filler_joint.domains, strict=True)
    ]
    convolver = _Convolver(signature, encodings, max_count, len(filler_joint.log_probabilities))
    single = _CodeDistribution([encoding.codes for encoding in encodings], filler_joint.log_probabilities)
    distribution, previous_count, distributions = (
        _CodeDistribution(
            [concat_ints(0)] * len(encodings), np.zeros((len(filler_joint.log_probabilities), *[1] * len(encodings)))
        ),
        0,
        {},
    )
    for count in compute_unique(counts).tolist():
        distribution = distributions[count] = convolver.add_fillers(distribution, single, count - previous_count)
        previous_count = count
    codes = [
        compute_unique(concat_ints(*(partial.codes[index] for partial in distributions.values())))
        for index in range(len(encodings))
    ]
    domains, state_indices = zip(
        *(encoding.decode(axis_codes) for encoding, axis_codes in zip(encodings, codes, strict=True)), strict=True
    )
    sizes = [len(domain.values) for domain in domains]
    check_interface_size(signature, len(rows) * math.prod(sizes))
    log_probabilities = np.full((len(rows), *sizes), -np.inf)
    for count, distribution in distributions.items():
        matching_rows = np.flatnonzero(counts == count)
        destinations = [
            axis_indices[np.searchsorted(all_codes, partial_codes)]
            for axis_indices, all_codes, partial_codes in zip(state_indices, codes, distribution.codes, strict=True)
        ]
        _scatter_logaddexp(
            log_probabilities, matching_rows, destinations, distribution.log_probabilities[rows[matching_rows]]
        )
    return JointDistribution(
        domains,
        log_probabilities,
        filler_joint.error_bound._replace(
            log_ratio=filler_joint.error_bound.log_ratio * max_count,
            residual_mass=filler_joint.error_bound.residual_mass * max_count,
        ),
    )


def _encode_aggregate(
    signature: InterfaceSignature, accessor: Accessor, domain: DiscreteDomain, max_count: int
) -> _AggregateEncoding:
    """Return the encoding of the aggregate of `accessor`, for up to `max_count` terms with values in `domain`."""
    assert accessor.reduction
    function, empty_value, cap = accessor.reduction.function, accessor.reduction.empty_value, accessor.reduction.cap
    if function != "sum":
        ranked = get_ranked_values(domain, empty_value)[:: 1 if function == "max" else -1]
        values = [*([None] if empty_value is None else []), *ranked]
        ascending = [*get_ranked_values(domain, empty_value), *([None] if empty_value is None else [])]
        result_domain = DiscreteDomain(tuple(ascending), domain.sql_type if empty_value is None else "BOOLEAN")
        codes = concat_ints([0 if value is None else values.index(value) for value in domain.values])
        return _AggregateEncoding(
            codes,
            True,
            NO_CAP,
            lambda result_codes: (result_domain, concat_ints([ascending.index(values[code]) for code in result_codes])),
        )
    template = FactorTemplate(accessor.name, Relation("", build.literal(0), {}, ()), signature.definition.location)
    numbers = [number or Fraction(0) for number in convert_to_fractions(template, domain)]
    scale = compute_integer_scale(
        template, numbers, Fraction(2**52, max(max_count, 1)), allow_rounding=domain.sql_type in ("FLOAT", "DOUBLE")
    )

    def decode_sums(result_codes: IntArray) -> tuple[DiscreteDomain, IntArray]:
        if scale == 1:
            return factorize_numbers(result_codes, "BIGINT")
        return factorize_numbers(
            result_codes / float(scale), domain.sql_type if domain.sql_type[:3] == "DEC" else "DOUBLE"
        )

    return _AggregateEncoding(
        concat_ints([round(number * scale) for number in numbers]), False, cap or NO_CAP, decode_sums
    )


class _Convolver:
    """Convolves code distributions in log space, and refuses work beyond `_MAX_CELL_OPERATIONS`."""

    def __init__(
        self, signature: InterfaceSignature, encodings: list[_AggregateEncoding], max_count: int, row_count: int
    ) -> None:
        self.signature, self.encodings = signature, encodings
        support_sizes = [
            max_count * (len(compute_unique(encoding.codes)) - 1) + 1
            for encoding in encodings
            if not encoding.is_max and encoding.cap == NO_CAP
        ]
        self.uses_squaring, cell_count = len(support_sizes) < 2, math.prod(support_sizes)
        if row_count * cell_count * (cell_count if self.uses_squaring else max_count) > _MAX_CELL_OPERATIONS:
            raise make_interface_size_error(signature, row_count * cell_count)
        self.value_sets = ValueSets(lambda: make_interface_size_error(signature, row_count * cell_count))

    def add_fillers(self, distribution: _CodeDistribution, single: _CodeDistribution, count: int) -> _CodeDistribution:
        """Return `distribution` convolved `count` times with `single`.

        This uses repeated squaring, unless there are two or more uncapped sums, for which the squares cost more than
        they save.
        """
        if not self.uses_squaring:
            for _ in range(count):
                distribution = self._convolve_pair(distribution, single)
            return distribution
        while count:
            distribution = self._convolve_pair(distribution, single) if count % 2 else distribution
            count //= 2
            single = self._convolve_pair(single, single) if count else single
        return distribution

    def _convolve_pair(self, first: _CodeDistribution, second: _CodeDistribution) -> _CodeDistribution:
        """Return the distribution for the union of two independent sets of fillers, looping over the smaller table."""
        large, small = (
            (first, second) if first.log_probabilities.size >= second.log_probabilities.size else (second, first)
        )
        pairs = zip(
            self.encodings,
            map(self.value_sets.intern_set, small.codes),
            map(self.value_sets.intern_set, large.codes),
            strict=True,
        )
        codes = [
            self.value_sets.sets[self.value_sets.merge_sets(left, right, encoding.is_max, encoding.cap)]
            for encoding, left, right in pairs
        ]
        check_interface_size(self.signature, len(large.log_probabilities) * math.prod(map(len, codes)))
        log_probabilities = np.full((len(large.log_probabilities), *map(len, codes)), -np.inf)
        for cell in zip(*np.nonzero(small.log_probabilities.max(axis=0) > -np.inf), strict=True):
            check_deadline("counting generic instances")
            destinations = [
                np.searchsorted(
                    all_codes, combine_codes(small_codes[index], large_codes, encoding.is_max, encoding.cap)
                )
                for encoding, all_codes, small_codes, index, large_codes in zip(
                    self.encodings, codes, small.codes, cell, large.codes, strict=True
                )
            ]
            shift = small.log_probabilities[(slice(None), *cell)].reshape(-1, *[1] * len(destinations))
            _scatter_logaddexp(
                log_probabilities, np.arange(len(log_probabilities)), destinations, large.log_probabilities + shift
            )
        return _CodeDistribution(codes, log_probabilities)


def _scatter_logaddexp(
    log_probabilities: FloatArray, rows: IntArray, destinations: list[IntArray], addend: FloatArray
) -> None:
    """Add the log probabilities `addend` into the given `rows` of `log_probabilities`, in place.

    `destinations` gives the target indices along each further axis. Working in log space keeps far tails from
    underflowing.
    """
    indices: list[Any] = [rows]
    for axis, axis_indices in enumerate(destinations, 1):
        if (np.diff(axis_indices) <= 0).any():
            permutation = np.argsort(axis_indices, kind="stable")
            group_starts = np.flatnonzero(mark_run_starts(axis_indices[permutation]))
            addend, axis_indices = (
                np.logaddexp.reduceat(addend.take(permutation, axis), group_starts, axis),
                axis_indices[permutation[group_starts]],
            )
        indices.append(axis_indices)
    is_block = all(axis_indices[-1] - axis_indices[0] + 1 == len(axis_indices) for axis_indices in indices)
    selection = (
        tuple(slice(axis_indices[0], axis_indices[-1] + 1) for axis_indices in indices)
        if is_block
        else np.ix_(*indices)
    )
    log_probabilities[selection] = np.logaddexp(log_probabilities[selection], addend)
