"""The Numba kernel of the Gibbs sampler. It runs the sweeps of one chain from `SweepArrays`.

All that its entry points call stays in this file, because Numba's cache does not detect a change in another file. Each
named tuple arrives as a `Struct`, so each array is a span, which takes no negative index.
"""

import math

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.gibbs.program import (
    CpdArrays,
    DerivedUpdates,
    FactorIndexer,
    GibbsBlocks,
    MarkovChainBlocks,
    ModeJumps,
    ShiftProposals,
    SweepArrays,
)
from prmdb.engines.gibbs.workspace import ChainWorkspace, SweepOutputs
from prmdb.engines.jit.decorators import jit_entry_point, jit_inline, jit_subroutine, jit_vectorized
from prmdb.engines.jit.random_numbers import RandomSource, draw_uniform
from prmdb.ground.network import FUNCTION, MAX, MEDIAN, MODE, SUM, TABLE

_LOG_ZERO = -math.inf


@jit_inline
def _compute_table_index(factors: FactorIndexer, index: int, state: IntArray) -> int:
    table_index = factors.offsets[index]
    for edge in range(factors.edges[index], factors.edges[index + 1]):
        table_index += factors.strides[edge] * state[factors.variables[edge]]
    return table_index


@jit_inline
def _draw_categorical(
    weights: FloatArray, first: int, stride: int, count: int, slot: int, totals: FloatArray, uniform: float
) -> int:
    """Draw a state from normalized `weights`, by inverting their CDF at `uniform`.

    If `slot` is not negative, also add the weights to `totals` there (Rao-Blackwellization).
    """
    chosen = 0
    for candidate in range(count):
        weight = weights[first + candidate * stride]
        if slot >= 0:
            totals[slot + candidate] += weight
        elif uniform < 0:
            break
        if uniform >= 0 and weight > 0:
            chosen, uniform = candidate, uniform - weight
    return chosen


@jit_inline
def _find_state(code: int, rules: CpdArrays, index: int, tables: FloatArray) -> int:
    """Return the state of aggregate `index` that has the value `code`, by binary search."""
    low, high, offset = 0, rules.cardinalities[index] - 1, rules.parents.offsets[index]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if tables[offset + middle] < code else (low, middle)
    return low


@jit_subroutine
def _update_counts(
    rules: CpdArrays, index: int, edge: int, sign: int, tables: FloatArray, state: IntArray, counts: IntArray
) -> None:
    """Add the term on `edge` to the counters of aggregate `index` if `sign` is 1, or remove it if `sign` is -1."""
    kind, first = rules.kinds[index], rules.first_counts[index]
    term = int(tables[rules.parents.strides[edge] + state[rules.parents.variables[edge]]])
    if kind == SUM:
        counts[first] += sign * term
    elif term >= 0:
        counts[first + (_find_state(term, rules, index, tables) if kind == MAX else term)] += sign


@jit_subroutine
def _evaluate_aggregate(rules: CpdArrays, index: int, tables: FloatArray, counts: IntArray) -> int:
    """Return the state of aggregate `index` from its counters."""
    kind, term_counts = rules.kinds[index], counts[rules.first_counts[index] : rules.first_counts[index + 1]]
    constants_offset, rank_count = rules.parents.offsets[index] + rules.cardinalities[index], len(term_counts)
    if kind == SUM:
        return _find_state(min(term_counts[0], int(tables[constants_offset])), rules, index, tables)
    if kind == MAX:
        while rank_count > 1 and not term_counts[rank_count - 1]:
            rank_count -= 1
        return max(rank_count - 1, _find_state(0, rules, index, tables))
    known_counts, total, cumulative, low, high, mode_rank = tables[constants_offset + 1 :], 0, 0, 0, 0, 0
    for rank in range(rank_count):
        total += term_counts[rank] + int(known_counts[rank])
    for rank in range(rank_count):
        cumulative += term_counts[rank] + int(known_counts[rank])
        low += cumulative < (total + 1) // 2
        high += cumulative < total // 2 + 1
        mode_rank = (
            rank
            if term_counts[rank] + known_counts[rank] > term_counts[mode_rank] + known_counts[mode_rank]
            else mode_rank
        )
    low = mode_rank if kind == MODE else low
    return _find_state(low * rank_count + (high if kind == MEDIAN else low) if total else -1, rules, index, tables)


@jit_subroutine
def _sample_from_parents(
    rules: CpdArrays,
    rule_indices: IntArray,
    arrays: SweepArrays,
    state: IntArray,
    counts: IntArray,
    totals: FloatArray,
    rng: RandomSource,
) -> None:
    """Compute or sample the variable of each of `rule_indices` from its parents, in order."""
    tables, probabilities, slots, parents = arrays.tables, arrays.probabilities, arrays.slots, rules.parents
    for index in rule_indices:
        variable, kind = rules.variables[index], rules.kinds[index]
        if kind == TABLE:
            first = _compute_table_index(parents, index, state)
            state[variable] = _draw_categorical(
                probabilities, first, 1, rules.cardinalities[index], slots[variable], totals, draw_uniform(rng)
            )
        elif kind == FUNCTION:
            state[variable] = int(tables[_compute_table_index(parents, index, state)])
        else:
            for counter in range(rules.first_counts[index], rules.first_counts[index + 1]):
                counts[counter] = 0
            for edge in range(parents.edges[index], parents.edges[index + 1]):
                _update_counts(rules, index, edge, 1, tables, state, counts)
            state[variable] = _evaluate_aggregate(rules, index, tables, counts)


@jit_subroutine
def _compute_log_weight(factors: FactorIndexer, factor_indices: IntArray, tables: FloatArray, state: IntArray) -> float:
    total = 0.0
    for index in factor_indices:
        total += tables[_compute_table_index(factors, index, state)]
    return total


@jit_subroutine
def _is_input_impossible(blocks: GibbsBlocks, bucket: int, index: int, table_index: int, tables: FloatArray) -> bool:
    """Return whether input `index` has zero potential in every cell of `bucket`."""
    for cell in range(blocks.cardinalities[bucket] * blocks.message_sizes[bucket]):
        solved = 0
        if blocks.lookups[bucket] >= 0:
            solved = max(int(tables[blocks.patterns[blocks.lookups[bucket] + cell]]), 0)
        offset = blocks.patterns[blocks.input_patterns[index] + cell] + solved * blocks.variable_strides[index]
        if tables[table_index + offset] > _LOG_ZERO:
            return False
    return True


@jit_inline
def _add_singleton_inputs(
    inputs: FactorIndexer,
    strides: IntArray,
    first: int,
    end: int,
    tables: FloatArray,
    state: IntArray,
    logs: FloatArray,
) -> int:
    """Add the `inputs` of a single-variable block to its `logs`, four at a time. Return the first input that remains.

    This loop is unrolled because it dominates the sampling time.
    """
    index = first
    while index + 4 <= end:
        a, b = _compute_table_index(inputs, index, state), _compute_table_index(inputs, index + 1, state)
        c, d = _compute_table_index(inputs, index + 2, state), _compute_table_index(inputs, index + 3, state)
        step_a, step_b, step_c, step_d = strides[index], strides[index + 1], strides[index + 2], strides[index + 3]
        for cell in range(len(logs)):
            logs[cell] += (tables[a] + tables[b]) + (tables[c] + tables[d])
            a, b, c, d = a + step_a, b + step_b, c + step_c, d + step_d
        index += 4
    return index


@jit_inline
def _add_inputs(
    blocks: GibbsBlocks,
    bucket: int,
    first: int,
    is_start: bool,
    tables: FloatArray,
    state: IntArray,
    scratch: FloatArray,
) -> None:
    """Add the log potentials of the inputs from `first` on to the table of `bucket` in `scratch`."""
    patterns, lookup, table_offset = blocks.patterns, blocks.lookups[bucket], blocks.table_offsets[bucket]
    cells = blocks.cardinalities[bucket] * blocks.message_sizes[bucket]
    for index in range(first, blocks.first_inputs[bucket + 1]):
        table_index, pattern = (
            _compute_table_index(blocks.inputs, index, state),
            blocks.input_patterns[index],
        )
        # At the start another block may not yet be in a possible state, so its factor is skipped.
        if (
            is_start
            and not blocks.is_message[index]
            and _is_input_impossible(blocks, bucket, index, table_index, tables)
        ):
            continue
        if lookup >= 0:
            for cell in range(cells):
                solved = int(tables[patterns[lookup + cell]])
                cell_index = table_index + patterns[pattern + cell] + max(solved, 0) * blocks.variable_strides[index]
                value = scratch[cell_index] if blocks.is_message[index] else tables[cell_index]
                scratch[table_offset + cell] += value if solved >= 0 else _LOG_ZERO
        elif blocks.is_message[index]:
            for cell in range(cells):
                scratch[table_offset + cell] += scratch[table_index + patterns[pattern + cell]]
        else:
            for cell in range(cells):
                scratch[table_offset + cell] += tables[table_index + patterns[pattern + cell]]


@jit_inline
def _sum_out(scratch: FloatArray, first: int, stride: int, count: int) -> float:
    """Return the logsumexp of `count` strided cells of `scratch`, and replace them by their normalized
    probabilities.
    """
    peak, mass = _LOG_ZERO, 0.0
    for candidate in range(count):
        peak = max(peak, scratch[first + candidate * stride])
    if peak > _LOG_ZERO:
        for candidate in range(count):
            weight = math.exp(scratch[first + candidate * stride] - peak)
            scratch[first + candidate * stride] = weight
            mass += weight
        for candidate in range(count):
            scratch[first + candidate * stride] /= mass
        peak += math.log(mass)
    return peak


@jit_subroutine
def _resample_blocks(
    first: int,
    last: int,
    is_start: bool,
    arrays: SweepArrays,
    state: IntArray,
    scratch: FloatArray,
    totals: FloatArray,
    rng: RandomSource,
) -> bool:
    """Sample each block from `first` to `last` from its full conditional, by elimination and backward sampling.

    Returns:
        False if a block has no possible state.
    """
    blocks, tables = arrays.blocks, arrays.tables
    for block in range(first, last):
        is_singleton = blocks.buckets[block + 1] - blocks.buckets[block] == 1 and not is_start
        for bucket in range(blocks.buckets[block], blocks.buckets[block + 1]):
            cardinality, message_size, table_offset = (
                blocks.cardinalities[bucket],
                blocks.message_sizes[bucket],
                blocks.table_offsets[bucket],
            )
            for cell in range(cardinality * message_size):
                scratch[table_offset + cell] = 0.0
            index = blocks.first_inputs[bucket]
            if is_singleton and blocks.lookups[bucket] < 0:
                end, logs = blocks.first_inputs[bucket + 1], scratch[table_offset : table_offset + cardinality]
                index = _add_singleton_inputs(blocks.inputs, blocks.variable_strides, index, end, tables, state, logs)
            _add_inputs(blocks, bucket, index, is_start, tables, state, scratch)
            for column in range(message_size):
                total = _sum_out(scratch, table_offset + column, message_size, cardinality)
                if total == _LOG_ZERO and message_size == 1:
                    return False
                scratch[blocks.message_offsets[bucket] + column * blocks.message_strides[bucket]] = total
        for bucket in range(blocks.buckets[block + 1] - 1, blocks.buckets[block] - 1, -1):
            variable, column = blocks.variables[bucket], _compute_table_index(blocks.neighbors, bucket, state)
            if blocks.lookups[bucket] >= 0:
                state[variable] = int(tables[blocks.patterns[blocks.lookups[bucket] + column]])
            else:
                table_offset, message_size, cardinality = (
                    blocks.table_offsets[bucket],
                    blocks.message_sizes[bucket],
                    blocks.cardinalities[bucket],
                )
                slot = arrays.slots[variable] if len(totals) else -1
                state[variable] = _draw_categorical(
                    scratch, table_offset + column, message_size, cardinality, slot, totals, draw_uniform(rng)
                )
    return True


@jit_vectorized
def _multiply_vector_by_matrix(vector: FloatArray, matrix: FloatArray, row_stride: int, product: FloatArray) -> None:
    for column in range(len(product)):
        product[column] = 0.0
    for row in range(len(vector)):
        weight = vector[row]
        for column in range(len(product)):
            product[column] += weight * matrix[row * row_stride + column]


@jit_inline
def _filter_forward(
    markov_chains: MarkovChainBlocks, chain_index: int, arrays: SweepArrays, state: IntArray, scratch: FloatArray
) -> bool:
    """Compute each member's distribution given the inputs up to it. Return False if that underflows in linear space."""
    tables, probabilities, first = arrays.tables, arrays.probabilities, markov_chains.first_members[chain_index]
    for member in range(first, markov_chains.first_members[chain_index + 1]):
        table_offset, size = markov_chains.table_offsets[member], markov_chains.cardinalities[member]
        filtered, predicted = (
            scratch[table_offset : table_offset + size],
            scratch[table_offset + size : table_offset + 2 * size],
        )
        for cell in range(size):
            filtered[cell] = 0.0
        inputs, strides = markov_chains.inputs, markov_chains.variable_strides
        start, end = markov_chains.first_inputs[member], markov_chains.first_inputs[member + 1]
        for index in range(_add_singleton_inputs(inputs, strides, start, end, tables, state, filtered), end):
            table_index = _compute_table_index(inputs, index, state)
            for cell in range(size):
                filtered[cell] += tables[table_index + cell * strides[index]]
        if _sum_out(scratch, table_offset, 1, size) == _LOG_ZERO:
            return False
        if member == first:
            continue
        previous_offset, table_index = (
            markov_chains.table_offsets[member - 1],
            _compute_table_index(markov_chains.transitions, member, state),
        )
        previous, stride = scratch[previous_offset:table_offset], markov_chains.transition_strides[member]
        _multiply_vector_by_matrix(previous, probabilities[table_index:], stride, predicted)
        mass = 0.0
        for cell in range(size):
            filtered[cell] *= predicted[cell]
            mass += filtered[cell]
        if mass < 1e-100:
            return False
        for cell in range(size):
            filtered[cell] /= mass
    return True


@jit_subroutine
def _resample_markov_chains(
    arrays: SweepArrays, state: IntArray, scratch: FloatArray, totals: FloatArray, rng: RandomSource
) -> bool:
    """Sample each Markov chain block by forward filtering, backward sampling, or member by member on underflow."""
    markov_chains, probabilities = arrays.markov_chains, arrays.probabilities
    for chain_index in range(len(markov_chains.first_members) - 1):
        first, end = markov_chains.first_members[chain_index], markov_chains.first_members[chain_index + 1]
        if not _filter_forward(markov_chains, chain_index, arrays, state, scratch):
            if not _resample_blocks(
                markov_chains.first_block + first,
                markov_chains.first_block + end,
                False,
                arrays,
                state,
                scratch,
                totals,
                rng,
            ):
                return False
            continue
        for member in range(end - 1, first - 1, -1):
            table_offset, size, variable = (
                markov_chains.table_offsets[member],
                markov_chains.cardinalities[member],
                markov_chains.variables[member],
            )
            if member + 1 < end:
                table_index, mass = (
                    _compute_table_index(markov_chains.transitions, member + 1, state)
                    + state[markov_chains.variables[member + 1]],
                    0.0,
                )
                for cell in range(size):
                    scratch[table_offset + cell] *= probabilities[
                        table_index + cell * markov_chains.transition_strides[member + 1]
                    ]
                    mass += scratch[table_offset + cell]
                for cell in range(size):
                    scratch[table_offset + cell] /= mass
            state[variable] = _draw_categorical(
                scratch, table_offset, 1, size, arrays.slots[variable], totals, draw_uniform(rng)
            )
    return True


@jit_subroutine
def _attempt_shifts(shifts: ShiftProposals, arrays: SweepArrays, state: IntArray, rng: RandomSource) -> None:
    """Propose shifting whole attributes by one state, a direction in which single-site updates mix slowly."""
    for move in range(len(shifts.rates)):
        uniform = draw_uniform(rng)
        if uniform >= shifts.rates[move]:
            continue
        sign, is_in_range = 1 if 2 * uniform < shifts.rates[move] else -1, True
        members = range(shifts.first_members[move], shifts.first_members[move + 1])
        for index in members:
            if not 0 <= state[shifts.variables[index]] + sign * shifts.directions[index] < shifts.cardinalities[index]:
                is_in_range = False
                break
        if is_in_range:
            affected_factors = shifts.factors[shifts.first_factors[move] : shifts.last_factors[move]]
            old_log_weight = _compute_log_weight(arrays.factors, affected_factors, arrays.tables, state)
            for index in members:
                state[shifts.variables[index]] += sign * shifts.directions[index]
            if (
                not math.log(draw_uniform(rng))
                < _compute_log_weight(arrays.factors, affected_factors, arrays.tables, state) - old_log_weight
            ):
                for index in members:
                    state[shifts.variables[index]] -= sign * shifts.directions[index]


@jit_subroutine
def _swap_states(
    members: IntArray,
    edges: IntArray,
    derived: CpdArrays,
    edge_rules: IntArray,
    tables: FloatArray,
    state: IntArray,
    workspace: ChainWorkspace,
) -> None:
    """Exchange the states of `members` with `workspace.saved`, and update only the derived terms on `edges`."""
    for edge in edges:
        if derived.kinds[edge_rules[edge]] != FUNCTION:
            _update_counts(derived, edge_rules[edge], edge, -1, tables, state, workspace.rule_counts)
    for variable in members:
        workspace.saved[variable], state[variable] = state[variable], workspace.saved[variable]
    for position in range(len(edges)):
        rule = edge_rules[edges[position]]
        if derived.kinds[rule] == FUNCTION:
            state[derived.variables[rule]] = int(tables[_compute_table_index(derived.parents, rule, state)])
            continue
        _update_counts(derived, rule, edges[position], 1, tables, state, workspace.rule_counts)
        if position + 1 == len(edges) or edge_rules[edges[position + 1]] != rule:
            state[derived.variables[rule]] = _evaluate_aggregate(derived, rule, tables, workspace.rule_counts)


@jit_subroutine
def _compute_log_conditional(
    blocks: GibbsBlocks, block: int, tables: FloatArray, state: IntArray, scratch: FloatArray
) -> float:
    """Return the log probability of the block's states, by the conditionals left in `scratch`."""
    log_probability = 0.0
    for bucket in range(blocks.buckets[block + 1] - 1, blocks.buckets[block] - 1, -1):
        value, column = state[blocks.variables[bucket]], _compute_table_index(blocks.neighbors, bucket, state)
        if blocks.lookups[bucket] >= 0:
            probability = 1.0 if value == tables[blocks.patterns[blocks.lookups[bucket] + column]] else 0.0
        else:
            probability = scratch[blocks.table_offsets[bucket] + column + blocks.message_sizes[bucket] * value]
        if probability <= 0:
            return _LOG_ZERO
        log_probability += math.log(probability)
    return log_probability


@jit_inline
def _attempt_block_move(
    block: int,
    is_start: bool,
    arrays: SweepArrays,
    state: IntArray,
    workspace: ChainWorkspace,
    totals: FloatArray,
    rng: RandomSource,
) -> bool:
    """Sample `block` as a Metropolis proposal, accepted by the factors that read the derived variables it changes.

    Returns:
        False if the block has no possible state.
    """
    blocks, effects, saved = arrays.blocks, arrays.effects, workspace.saved
    members = blocks.variables[blocks.buckets[block] : blocks.buckets[block + 1]]
    edges = effects.edges[effects.first_edges[block] : effects.first_edges[block + 1]]
    affected_factors = effects.factors[effects.first_factors[block] : effects.first_factors[block + 1]]
    for variable in members:
        saved[variable] = state[variable]
    if not _resample_blocks(block, block + 1, is_start, arrays, state, workspace.scratch, totals, rng):
        return False
    is_same = True
    for variable in members:
        is_same &= saved[variable] == state[variable]
        saved[variable], state[variable] = state[variable], saved[variable]
    if is_same:
        return True
    old_log_weight = _compute_log_weight(arrays.factors, affected_factors, arrays.tables, state)
    # Only an impossible start is left unconditionally. A possible one may be in a mode that no proposal returns to.
    if is_start and _compute_log_conditional(blocks, block, arrays.tables, state, workspace.scratch) == _LOG_ZERO:
        old_log_weight = _LOG_ZERO
    for is_revert in range(2):
        _swap_states(members, edges, arrays.derived, effects.edge_rules, arrays.tables, state, workspace)
        if is_revert or old_log_weight == _LOG_ZERO:
            break
        if (
            math.log(draw_uniform(rng))
            < _compute_log_weight(arrays.factors, affected_factors, arrays.tables, state) - old_log_weight
        ):
            break
    return True


@jit_subroutine
def _scan_blocks(
    block_indices: IntArray,
    is_reversed: bool,
    is_replay: bool,
    arrays: SweepArrays,
    state: IntArray,
    workspace: ChainWorkspace,
    totals: FloatArray,
    rng: RandomSource,
) -> float:
    """Resample `block_indices` in sequence, and return the log probability of the result, or -inf if none exists.

    With `is_replay`, each block takes its states from `workspace.saved`.
    """
    blocks, log_probability = arrays.blocks, 0.0
    for step in range(len(block_indices)):
        block = block_indices[len(block_indices) - 1 - step if is_reversed else step]
        if not _resample_blocks(block, block + 1, False, arrays, state, workspace.scratch, totals, rng):
            return _LOG_ZERO
        if is_replay:
            for variable in blocks.variables[blocks.buckets[block] : blocks.buckets[block + 1]]:
                state[variable] = workspace.saved[variable]
        log_probability += _compute_log_conditional(blocks, block, arrays.tables, state, workspace.scratch)
    return log_probability


@jit_subroutine
def _compute_log_mixture(jumps: ModeJumps, move: int, state: IntArray) -> float:
    """Return the log probability of the members' states under the move's mixture, up to a constant."""
    total, offset = _LOG_ZERO, jumps.first_proposals[move]
    for _ in range(jumps.option_counts[move]):
        log_probability = 0.0
        for index in range(jumps.first_members[move], jumps.first_members[move + 1]):
            log_probability += jumps.log_proposals[offset + state[jumps.members[index]]]
            offset += jumps.member_cardinalities[index]
        total = np.logaddexp(total, log_probability)
    return total


@jit_subroutine
def _draw_from_mixture(jumps: ModeJumps, move: int, state: IntArray, rng: RandomSource) -> None:
    component_size = (jumps.first_proposals[move + 1] - jumps.first_proposals[move]) // jumps.option_counts[move]
    offset = jumps.first_proposals[move] + component_size * int(draw_uniform(rng) * jumps.option_counts[move])
    for index in range(jumps.first_members[move], jumps.first_members[move + 1]):
        uniform = draw_uniform(rng)
        for candidate in range(jumps.member_cardinalities[index]):
            state[jumps.members[index]] = candidate
            uniform -= math.exp(jumps.log_proposals[offset + candidate])
            if uniform < 0:
                break
        offset += jumps.member_cardinalities[index]


@jit_subroutine
def _attempt_jump(
    jumps: ModeJumps,
    move: int,
    arrays: SweepArrays,
    state: IntArray,
    workspace: ChainWorkspace,
    totals: FloatArray,
    rng: RandomSource,
) -> None:
    """Propose one of the `jumps`, and accept or reject it. `totals` must be empty, so that no proposal is counted.

    The reverse of a hub's proposal scans the blocks in the opposite order. If they are independent given the hub, the
    acceptance ratio is then the ratio of the hub's posterior probabilities with the blocks summed out.
    """
    members = jumps.members[jumps.first_members[move] : jumps.first_members[move + 1]]
    blocks = jumps.blocks[jumps.first_blocks[move] : jumps.first_blocks[move + 1]]
    rules = jumps.rules[jumps.first_rules[move] : jumps.first_rules[move + 1]]
    factors = jumps.factors[jumps.first_factors[move] : jumps.first_factors[move + 1]]
    hub, option_count, is_reversed = jumps.hubs[move], jumps.option_counts[move], draw_uniform(rng) < 0.5
    log_ratio = -_compute_log_weight(arrays.factors, factors, arrays.tables, state)
    for variable in members:
        workspace.saved[variable] = state[variable]
    if hub >= 0:
        state[hub] = (state[hub] + 1 + int(draw_uniform(rng) * (option_count - 1))) % option_count
        _sample_from_parents(arrays.derived, rules, arrays, state, workspace.rule_counts, totals, rng)
        log_forward = _scan_blocks(blocks, is_reversed, False, arrays, state, workspace, totals, rng)
    else:
        log_ratio += _compute_log_mixture(jumps, move, state)
        _draw_from_mixture(jumps, move, state, rng)
        log_forward = _compute_log_mixture(jumps, move, state)
    _sample_from_parents(arrays.derived, rules, arrays, state, workspace.rule_counts, totals, rng)
    log_ratio += _compute_log_weight(arrays.factors, factors, arrays.tables, state) - log_forward
    for variable in members:
        workspace.proposed[variable] = state[variable]
    if hub >= 0:
        state[hub] = workspace.saved[hub]
        _sample_from_parents(arrays.derived, rules, arrays, state, workspace.rule_counts, totals, rng)
        log_ratio += _scan_blocks(blocks, not is_reversed, True, arrays, state, workspace, totals, rng)
    is_accepted = log_forward > _LOG_ZERO and math.log(draw_uniform(rng)) < log_ratio
    for variable in members:
        state[variable] = workspace.proposed[variable] if is_accepted else workspace.saved[variable]
    _sample_from_parents(arrays.derived, rules, arrays, state, workspace.rule_counts, totals, rng)


@jit_subroutine
def _run_sweep(
    arrays: SweepArrays,
    markov_chains: MarkovChainBlocks | None,
    effects: DerivedUpdates | None,
    is_start: bool,
    with_ancestral: bool,
    workspace: ChainWorkspace,
    totals: FloatArray,
) -> int:
    """Run one sweep. Return 1 if it is accepted, 0 if it violates the required evidence, or -1 if no world is
    possible.
    """
    state, rng = workspace.state, workspace.rng
    gibbs_block_count = arrays.effects.first_block if is_start else arrays.markov_chains.first_block
    if not _resample_blocks(0, gibbs_block_count, is_start, arrays, state, workspace.scratch, totals, rng):
        return -1
    if (
        markov_chains is not None
        and not is_start
        and not _resample_markov_chains(arrays, state, workspace.scratch, totals, rng)
    ):
        return -1
    if effects is not None:
        for block in range(effects.first_block, len(arrays.blocks.buckets) - 1):
            if not _attempt_block_move(block, is_start, arrays, state, workspace, totals, rng):
                return -1
    _attempt_shifts(arrays.shifts, arrays, state, rng)
    for move in range(len(arrays.jumps.rates)):
        if draw_uniform(rng) < arrays.jumps.rates[move]:
            _attempt_jump(arrays.jumps, move, arrays, state, workspace, totals[:0], rng)
    is_accepted = with_ancestral
    for _ in range(arrays.ancestral_draw_count if with_ancestral else 0):
        _sample_from_parents(
            arrays.ancestral_variables, arrays.all_ancestral, arrays, state, workspace.ancestral_counts, totals, rng
        )
        for index in range(len(arrays.required)):
            is_accepted &= state[arrays.required[index]] == arrays.required_states[index]
        for index in range(len(arrays.counted) if is_accepted else 0):
            totals[arrays.counted_slots[index] + state[arrays.counted[index]]] += 1
    return int(is_accepted)


@jit_subroutine
def _record_world(state: IntArray, world_index: int, outputs: SweepOutputs) -> None:
    families, variables = outputs.families, outputs.variables
    for index in range(len(families.offsets)):
        outputs.cell_counts[_compute_table_index(families, index, state)] += 1
    for index in range(len(variables)):
        outputs.samples[outputs.rows[world_index] * len(variables) + index] = state[variables[index]]


@jit_entry_point
def run_chain(
    arrays: SweepArrays,
    markov_chains: MarkovChainBlocks | None,
    effects: DerivedUpdates | None,
    rules: CpdArrays,
    workspace: ChainWorkspace,
    outputs: SweepOutputs,
    sweeps: int,
    is_start: bool,
    thinning_interval: int,
    max_world_count: int,
) -> int:
    """Sample the workspace's `rules`, then run up to `sweeps` sweeps. Record every `thinning_interval`th, if accepted.

    `markov_chains` and `effects` are those of `arrays`, or None if they are empty. Numba removes a branch that needs an
    argument which is None, so their moves are compiled only for a model that has them.

    Returns:
        The number of recorded worlds, at most `max_world_count`, or -1 if no world is possible.
    """
    state, rng, totals, world_count = workspace.state, workspace.rng, outputs.totals, 0
    _sample_from_parents(rules, workspace.rule_indices, arrays, state, workspace.rule_counts, totals, rng)
    for sweep in range(sweeps):
        if world_count == max_world_count:
            break
        # Ancestral sampling is skipped between recorded worlds, because no move reads its results.
        is_due = (sweep + 1) % thinning_interval == 0
        accepted = _run_sweep(arrays, markov_chains, effects, is_start and sweep == 0, is_due, workspace, totals)
        if accepted < 0:
            return -1
        if accepted:
            _record_world(state, world_count, outputs)
            world_count += 1
    return world_count


@jit_entry_point
def run_ancestral_passes(arrays: SweepArrays, workspace: ChainWorkspace, outputs: SweepOutputs) -> None:
    """Record a world in each output row by ancestral sampling alone. This compiles much faster than `run_chain`."""
    rules, state, counts = arrays.ancestral_variables, workspace.state, workspace.ancestral_counts
    for world_index in range(len(outputs.rows)):
        _sample_from_parents(rules, arrays.all_ancestral, arrays, state, counts, outputs.totals, workspace.rng)
        _record_world(state, world_index, outputs)
