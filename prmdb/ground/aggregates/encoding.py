"""Grounding of an aggregate as one variable over integer-coded terms, with the known terms folded into a constant."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    IntArray,
    compute_offsets,
    compute_unique,
    concat_ints,
    concat_ranges,
    factorize_keys,
    factorize_rows,
    mark_run_starts,
    sum_by_index,
)
from prmdb.budget import check_deadline, require_memory
from prmdb.errors import RefusedError
from prmdb.ground.aggregates.monoids import NO_CAP, ValueSets, compute_order_statistic
from prmdb.ground.aggregates.numbers import compute_integer_scale, convert_to_fractions, factorize_numbers
from prmdb.ground.network import (
    LOWER_MEDIAN,
    MAX,
    MEDIAN,
    MODE,
    SUM,
    GroundNetworkBuilder,
    VariableBlock,
    make_variable_block,
)
from prmdb.ground.tables import MAX_TABLE_CELLS, add_function_variables, compute_cpt_layout
from prmdb.ir.state_fetching import DOUBLE_DIGITS, RankedText
from prmdb.ir.templates import AggregateCpd, DiscreteDomain, FactorTemplate
from prmdb_sql.types import get_decimal_scale, is_numeric

# Codes are stored as float64, and the totals of known terms as int64.
_MAX_CODE, _MAX_TOTAL = 2**52, 2**62
_MIN_DIVISOR_DIGITS = 9
# Memory for each code in an intermediate array, and for each possible result, which becomes a Python object.
_BYTES_PER_CODE, _BYTES_PER_VALUE = 40, 200


class _EncodedAggregate(NamedTuple):
    """An aggregate over integer codes, before its results are decoded to values.

    Attributes:
        cpd_type: SUM, MAX, MEDIAN, LOWER_MEDIAN or MODE.
        term_codes: The concatenated codes of the distinct term domains.
        term_starts: The offset of each term's domain in `term_codes`.
        domain_ids: For each owner, an index into `domains`.
        domains: The distinct sets of possible result codes.
        parameters: For each domain, the numbers that the CPD stores after its codes.
        known_parts: For each owner, an integer that identifies the contribution of its known terms.
        decode: Maps result codes, and the known part of each code's owner, to the domain of values and the state index
            of each code.
    """

    cpd_type: int
    term_codes: IntArray
    term_starts: IntArray
    domain_ids: IntArray
    domains: list[IntArray]
    parameters: list[Any]
    known_parts: IntArray
    decode: Callable[[IntArray, IntArray], tuple[DiscreteDomain, IntArray]]


def add_aggregate(
    builder: GroundNetworkBuilder, template: FactorTemplate, terms: VariableBlock, owners: IntArray, row_count: int
) -> VariableBlock:
    """Add the variables of an aggregate `template` with `row_count` rows, and return their block.

    `terms` must be restricted to the evidence. `owners` gives the row that each term belongs to, or -1.
    """
    assert isinstance(template.cpd, AggregateCpd)
    order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    terms, owners = terms.select_rows(order), owners[order]
    encode = {"sum": _encode_sum, "avg": _encode_sum, "min": _encode_min_max, "max": _encode_min_max}.get(
        template.cpd.function, _encode_median_or_mode
    )
    encoded = encode(template, template.cpd, terms, owners, row_count)

    sizes = np.array([len(codes) for codes in encoded.domains], np.int64)
    is_uncertain = sizes[encoded.domain_ids] > 1
    variables = np.full(row_count, -1)
    variables[is_uncertain] = builder.add_variables(
        template, np.flatnonzero(is_uncertain), sizes[encoded.domain_ids[is_uncertain]]
    )
    blocks = [
        concat_ints(codes, parameters) for codes, parameters in zip(encoded.domains, encoded.parameters, strict=True)
    ]
    offsets = builder.tables.append_table(concat_ints(*blocks)) + compute_offsets(
        np.array([len(block) for block in blocks], np.int64)
    )
    builder.set_cpds(variables[is_uncertain], encoded.cpd_type, offsets[encoded.domain_ids[is_uncertain]])
    is_uncertain_term = (terms.sizes > 1) & is_uncertain[owners]
    strides = builder.tables.append_table(encoded.term_codes) + encoded.term_starts[is_uncertain_term]
    builder.add_edges(variables[owners[is_uncertain_term]], terms.variables[is_uncertain_term], strides)

    all_codes = concat_ints(*encoded.domains)
    code_indices = DiscreteDomain(tuple(range(len(all_codes))), "BIGINT")
    starts = compute_offsets(sizes)[encoded.domain_ids]
    code_block = VariableBlock(
        code_indices, np.arange(len(all_codes)), starts, sizes[encoded.domain_ids], variables, np.full(row_count, -1)
    )
    layout = compute_cpt_layout(template, [code_block], [encoded.known_parts], row_count)
    value_count = int(layout.sizes.sum())
    require_memory(
        _BYTES_PER_VALUE * value_count,
        template.location,
        f"the {value_count:,} values of {template}",
        "round its terms",
    )
    rows, (configuration_codes,) = layout.enumerate_configurations([code_block])
    states, results = encoded.decode(all_codes[configuration_codes], encoded.known_parts[rows])
    result_block = add_function_variables(
        builder, template, np.arange(row_count), row_count, [code_block], layout, states, results
    )
    if encoded.cpd_type != MEDIAN:
        return result_block
    starts = compute_offsets(layout.sizes)[layout.table_ids]
    return result_block._replace(
        refinement=make_variable_block(
            states, results, row_count, np.arange(row_count), starts, code_block.sizes, variables
        )
    )


def build_domain_size_error(template: FactorTemplate) -> RefusedError:
    problem = f"{template} can take too many different values"
    return RefusedError(
        template.location, problem, "round its terms, give them fewer states, or compute it in SQL with prmdb simulate"
    )


def _encode_term_domains(terms: VariableBlock, codes_by_state: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """Return the concatenated codes of the distinct term domains, the domains' sizes, and each term's domain id."""
    representatives, domain_ids = factorize_keys(terms.get_domain_keys())
    sizes = terms.sizes[representatives]
    return codes_by_state[terms.domains[concat_ranges(terms.starts[representatives], sizes)]], sizes, domain_ids


def find_reachable_codes(
    template: FactorTemplate,
    codes: IntArray,
    sizes: IntArray,
    domain_ids: IntArray,
    owners: IntArray,
    row_count: int,
    is_max: bool,
    cap: int,
) -> tuple[IntArray, list[IntArray]]:
    """Find the codes that each owner's uncertain terms can combine to.

    Returns each owner's index into a list of distinct code sets, and that list.
    """
    value_sets, starts = ValueSets(lambda: build_domain_size_error(template)), compute_offsets(sizes)
    set_id_by_domain = np.zeros(len(sizes), np.int64)
    for domain_id in np.flatnonzero(sizes > 1):
        set_id_by_domain[domain_id] = value_sets.intern_set(
            compute_unique(codes[starts[domain_id] : starts[domain_id + 1]])
        )
    is_uncertain = sizes[domain_ids] > 1
    owners, leaf_set_ids = owners[is_uncertain], set_id_by_domain[domain_ids[is_uncertain]]
    # With terms in canonical order, owners that have the same terms share every partial result.
    order = np.lexsort((leaf_set_ids, owners))
    set_id_by_owner = np.full(row_count, value_sets.intern_set(np.zeros(1, np.int64)))
    set_id_by_owner[owners[mark_run_starts(owners)]] = value_sets.reduce_terms(owners, leaf_set_ids[order], is_max, cap)
    representatives, owner_domain_ids = factorize_keys(set_id_by_owner)
    return owner_domain_ids, [value_sets.sets[set_id] for set_id in set_id_by_owner[representatives]]


def _encode_sum(
    template: FactorTemplate, cpd: AggregateCpd, terms: VariableBlock, owners: IntArray, row_count: int
) -> _EncodedAggregate:
    """Encode a `sum` or `avg`. Terms are scaled to integers, so that sums are exact.

    An average packs the count of its uncertain non-NULL terms into the lowest digit of the code.
    """
    numbers = convert_to_fractions(template, terms.states)
    is_uncertain = terms.sizes > 1
    max_term_count, max_uncertain_count = (
        int(np.bincount(owner_rows).max(initial=1)) for owner_rows in (owners, owners[is_uncertain])
    )
    radix = max_uncertain_count + 1 if cpd.function == "avg" else 1
    max_magnitude = min(Fraction(_MAX_CODE, 2 * max_uncertain_count * radix), Fraction(_MAX_TOTAL, max_term_count))
    non_null_values = [value for value in numbers if value is not None]
    scale = compute_integer_scale(
        template,
        non_null_values,
        max_magnitude,
        allow_rounding=terms.states.sql_type in ("FLOAT", "DOUBLE"),
        min_digits=_MIN_DIVISOR_DIGITS if cpd.is_divisor else 1,
    )
    codes_by_state = concat_ints(
        [0 if value is None else round(value * scale) * radix + (radix > 1) for value in numbers], 0
    )

    codes, sizes, domain_ids = _encode_term_domains(terms, codes_by_state)
    min_codes = np.minimum.reduceat(codes, compute_offsets(sizes)[:-1])
    codes = codes - np.repeat(min_codes, sizes)
    unit, cap = int(np.gcd.reduce(codes)) or 1, cpd.cap or NO_CAP
    owner_domain_ids, reachable_codes = find_reachable_codes(
        template, codes // unit, sizes, domain_ids, owners, row_count, False, cap
    )
    is_integer = (
        cpd.function == "sum" and scale.denominator == 1 and all(value.denominator == 1 for value in non_null_values)
    )
    sum_scale = get_decimal_scale(terms.states.sql_type) if cpd.function == "sum" else None

    known_terms = np.divmod(min_codes[domain_ids[~is_uncertain]], radix)
    constant_parts = [sum_by_index(owners[is_uncertain], min_codes[domain_ids[is_uncertain]], row_count)]
    constant_parts += [sum_by_index(owners[~is_uncertain], component, row_count) for component in known_terms]
    representatives, known_parts = factorize_rows(constant_parts, row_count)

    def decode_codes(result_codes: IntArray, known_ids: IntArray) -> tuple[DiscreteDomain, IntArray]:
        min_totals, known_totals, known_counts = (part[representatives[known_ids]] for part in constant_parts)
        totals, counts = np.divmod(result_codes * unit + min_totals, radix)
        totals, counts = totals + known_totals, counts + known_counts
        totals = np.minimum(totals, cpd.cap) if cpd.cap else totals
        if is_integer:
            return factorize_numbers(totals // int(scale), "BIGINT")
        if sum_scale is not None:
            return _decode_exact_sums(totals, scale, sum_scale)
        with np.errstate(invalid="ignore"):
            return factorize_numbers(totals / (float(scale) * (counts if radix > 1 else 1)), "DOUBLE")

    return _EncodedAggregate(
        SUM,
        codes // unit,
        compute_offsets(sizes)[domain_ids],
        owner_domain_ids,
        reachable_codes,
        [cap] * len(reachable_codes),
        known_parts,
        decode_codes,
    )


def _decode_exact_sums(totals: IntArray, scale: Fraction, decimals: int) -> tuple[DiscreteDomain, IntArray]:
    """Return the states `totals` / `scale`, which have at most `decimals` decimal places, and each total's index."""
    unit = 10**decimals / scale
    if decimals <= DOUBLE_DIGITS and int(abs(totals).max(initial=0)) * unit < 10**DOUBLE_DIGITS:
        return factorize_numbers(totals / float(scale), f"DECIMAL(18,{decimals})")
    representatives, results = factorize_keys(totals)
    unscaled = [int(total * unit) for total in totals[representatives].tolist()]
    if not decimals:
        return DiscreteDomain(tuple(unscaled), "HUGEINT"), results
    return DiscreteDomain(
        tuple(Decimal(f"{digits}e-{decimals}") for digits in unscaled), f"DECIMAL(38,{decimals})"
    ), results


def get_ranked_values(states: DiscreteDomain, empty_value: Any) -> list[Any]:
    """Return the values, in rank order, among which a minimum, maximum, median or mode selects."""
    return [False, True] if isinstance(empty_value, bool) else [value for value in states.values if value is not None]


def _compute_ranks(states: DiscreteDomain, ranked_values: Sequence[Any]) -> IntArray:
    """Return each state's rank from 0, or -1 for NULL, followed by a -1 for a missing term."""
    rank_by_value = {value: rank for rank, value in enumerate(ranked_values)}
    return concat_ints([rank_by_value.get(value, -1) for value in states.values], -1)


def _decode_ranks(ranks: IntArray, ranked_values: list[Any], sql_type: str) -> tuple[DiscreteDomain, IntArray]:
    """Return the domain of the values at `ranks` (-1 is NULL), and each rank's state index."""
    representatives, state_indices = factorize_keys(np.where(ranks < 0, len(ranked_values), ranks))
    return DiscreteDomain(
        tuple(ranked_values[rank] if rank >= 0 else None for rank in ranks[representatives]), sql_type
    ), state_indices


def _encode_min_max(
    template: FactorTemplate, cpd: AggregateCpd, terms: VariableBlock, owners: IntArray, row_count: int
) -> _EncodedAggregate:
    """Encode a `min` or `max` as a maximum of codes, in which code 0 is the result over no terms."""
    ranked_values = get_ranked_values(terms.states, cpd.empty_value)
    ranks = _compute_ranks(terms.states, ranked_values)
    code_offset = int(cpd.empty_value is None)
    orient_rank = (lambda rank: rank) if cpd.function == "max" else (lambda rank: len(ranked_values) - 1 - rank)
    codes, sizes, domain_ids = _encode_term_domains(terms, np.where(ranks < 0, 0, orient_rank(ranks) + code_offset))
    starts = compute_offsets(sizes)[domain_ids]
    known_maxima = np.zeros(row_count, np.int64)
    np.maximum.at(known_maxima, owners[terms.sizes == 1], codes[starts[terms.sizes == 1]])
    owner_domain_ids, reachable_codes = find_reachable_codes(
        template, codes, sizes, domain_ids, owners, row_count, True, NO_CAP
    )

    def decode_codes(result_codes: IntArray, known_codes: IntArray) -> tuple[DiscreteDomain, IntArray]:
        max_codes = np.maximum(result_codes, known_codes) - code_offset
        return _decode_ranks(
            np.where(max_codes < 0, -1, orient_rank(max_codes)),
            ranked_values,
            terms.states.sql_type if code_offset else "BOOLEAN",
        )

    return _EncodedAggregate(
        MAX, codes, starts, owner_domain_ids, reachable_codes, [[]] * len(reachable_codes), known_maxima, decode_codes
    )


def _encode_median_or_mode(
    template: FactorTemplate, cpd: AggregateCpd, terms: VariableBlock, owners: IntArray, row_count: int
) -> _EncodedAggregate:
    """Encode a `median` or `mode`.

    The domain may include impossible values, because enumerating the counts by rank could take too long.
    """
    ranked_values = get_ranked_values(terms.states, None)
    rank_count = max(len(ranked_values), 1)
    if rank_count * row_count > MAX_TABLE_CELLS:
        raise build_domain_size_error(template)
    term_state_count = int(terms.sizes.sum())
    fix = "give its terms fewer states, or compute it in SQL with prmdb simulate"
    require_memory(
        _BYTES_PER_CODE * (rank_count * row_count + term_state_count),
        template.location,
        f"the counts of {template}",
        fix,
    )
    is_midpoint = cpd.function == "median" and is_numeric(terms.states.sql_type)
    cpd_type = MODE if cpd.function == "mode" else MEDIAN if is_midpoint else LOWER_MEDIAN
    codes_by_state = _compute_ranks(terms.states, ranked_values)
    if cpd_type == MODE and ranked_values and all(isinstance(value, RankedText) for value in ranked_values):
        # States that the database considers equal count as the first of them.
        database_ranks = [value.rank for value in ranked_values]
        codes_by_state = concat_ints(np.searchsorted(database_ranks, database_ranks), -1)[codes_by_state]
    codes, sizes, domain_ids = _encode_term_domains(terms, codes_by_state)
    starts, is_known = compute_offsets(sizes)[domain_ids], terms.sizes == 1

    # The last column is for NULL.
    known_counts = np.zeros((row_count, rank_count + 1), np.int64)
    np.add.at(known_counts, (owners[is_known], codes[starts[is_known]]), 1)
    possible_counts = np.zeros_like(known_counts)
    uncertain_sizes = terms.sizes[~is_known]
    np.add.at(
        possible_counts,
        (np.repeat(owners[~is_known], uncertain_sizes), codes[concat_ranges(starts[~is_known], uncertain_sizes)]),
        1,
    )
    uncertain_counts = np.bincount(owners[~is_known], minlength=row_count)
    representatives, owner_domain_ids = factorize_rows(
        [uncertain_counts, possible_counts[:, -1], *known_counts[:, :-1].T, *(possible_counts > 0).T.astype(int)],
        row_count,
    )

    def get_candidate_codes(owner: int) -> IntArray:
        check_deadline("grounding the model")
        counts, may_be_null = known_counts[owner, :-1], possible_counts[owner, -1]
        if not uncertain_counts[owner]:
            return compute_order_statistic(counts[None], cpd_type == MODE, cpd_type == LOWER_MEDIAN)
        ranks = np.flatnonzero(counts + possible_counts[owner, :-1])
        low, high = ranks, ranks
        if cpd_type == MEDIAN and (may_be_null or (counts.sum() + uncertain_counts[owner]) % 2 == 0):
            require_memory(
                _BYTES_PER_CODE * len(ranks) ** 2, template.location, f"the possible values of {template}", fix
            )
            low, high = (ranks[indices] for indices in np.triu_indices(len(ranks)))
        return concat_ints(
            [-1] * int(may_be_null == uncertain_counts[owner] and not counts.any()), low * rank_count + high
        )

    def decode_codes(result_codes: IntArray, _: IntArray) -> tuple[DiscreteDomain, IntArray]:
        if cpd_type != MEDIAN:
            return _decode_ranks(
                np.where(result_codes < 0, -1, result_codes % rank_count), ranked_values, terms.states.sql_type
            )
        representatives, code_ids = factorize_keys(result_codes)
        numbers = [value for value in convert_to_fractions(template, terms.states) if value is not None]
        midpoints = [
            np.nan if code < 0 else (numbers[code // rank_count] + numbers[code % rank_count]) / 2
            for code in result_codes[representatives]
        ]
        return factorize_numbers(np.array(midpoints, float)[code_ids], "DOUBLE")

    parameters = [concat_ints(rank_count, known_counts[owner, :-1]) for owner in representatives]
    return _EncodedAggregate(
        cpd_type,
        codes,
        starts,
        owner_domain_ids,
        list(map(get_candidate_codes, representatives)),
        parameters,
        np.zeros(row_count, int),
        decode_codes,
    )
