"""Reader and writer for the model format of the UAI inference competitions."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from json.encoder import encode_basestring
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prmdb.arrays import (
    IntArray,
    compute_offsets,
    concat_ints,
    concat_ranges,
    factorize_rows,
    find_shortest_cycle,
    iter_group_indices,
)
from prmdb.errors import ModelError
from prmdb.exchange import limits
from prmdb.exchange.network import (
    CellBudget,
    FactorBatch,
    FlatNetwork,
    factorize_tables,
    format_factors,
    format_table_rows,
    join_lines,
    take_texts,
)
from prmdb.exchange.text import read_text
from prmdb.exchange.tokenizer import NumericTokenStream, count_leading_true
from prmdb.exchange.uai_pyagrum import find_pyagrum_axis_orders
from prmdb.model.limits import MAX_STATES
from prmdb.model.tokens import format_excerpt
from prmdb_sql.option_names import format_option

_SUM_TOLERANCE = 1e-6


@cache
def _make_state_labels(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def read_uai(path: Path, as_rows: bool = False, encoding: str | None = None) -> FlatNetwork:
    """Parse the UAI file at `path`. `as_rows` selects the higher size limits of `--as-rows`.

    The result is directed only if the file type is BAYES and its tables form a Bayesian network.
    """
    fix = limits.SIZE_LIMIT_FIX if as_rows else f"import it with {format_option('as_rows', True)}, or split the model"
    text = read_text(path, limits.MAX_GROUND_BYTES if as_rows else limits.MAX_NETWORK_BYTES, fix, encoding)
    max_variables = limits.MAX_GROUND_VARIABLES if as_rows else limits.MAX_VARIABLES
    tokens = NumericTokenStream(text, path.name)
    if (file_type := tokens.read_token("MARKOV or BAYES")).upper() not in ("MARKOV", "BAYES"):
        raise ModelError(
            tokens.get_location(), f"the file starts with {format_excerpt(file_type)}", "start it with MARKOV or BAYES"
        )
    limits.check_limit(
        max_variables,
        count := tokens.read_integer("the number of variables", 1),
        "variables",
        tokens.get_location(),
        fix,
    )
    cardinalities = tokens.read_integers(count, "a number of states", 1, MAX_STATES)
    limits.check_limit(
        max_variables, count := tokens.read_integer("the number of factors"), "factors", tokens.get_location(), fix
    )
    arities, scope_variables = _read_scopes(tokens, count, len(cardinalities))
    pyagrum_orders = None
    if "#" in text:
        scopes = [tuple(scope.tolist()) for scope in np.split(scope_variables, np.cumsum(arities))[:-1]]
        if pyagrum_orders := find_pyagrum_axis_orders(text, file_type.upper(), scopes, path.name):
            scope_variables = concat_ints(list(chain.from_iterable(pyagrum_orders)))
    groups, sizes = list(_group_scopes(arities, scope_variables, cardinalities)), np.zeros(count, np.int64)
    budget = CellBudget(fix, limits.MAX_GROUND_CELLS if as_rows else limits.MAX_CELLS)
    budget.reserve_cells([int(cardinalities.sum())], location := tokens.get_location())
    for indices, _, shape in groups:
        sizes[indices] = budget.reserve_cells(shape, location, len(indices))
    starts = tokens.read_tables(sizes)
    tokens.check_exhausted()
    batches = []
    for indices, scope_matrix, shape in groups:
        entries = sliding_window_view(tokens.values, math.prod(shape))[starts[indices]]
        tables, table_ids = factorize_tables(entries.reshape(-1, *shape))
        batches.append(FactorBatch(indices, scope_matrix, table_ids, tables))

    notes: tuple[str, ...] = ("The file is as pyAgrum writes it, and was read in its order.",) if pyagrum_orders else ()
    is_directed = file_type.upper() == "BAYES" and _is_bayesian_network(batches, len(cardinalities))
    if is_directed:
        starts = starts[np.argsort(scope_variables[np.cumsum(arities) - 1])]
        batches = [
            batch._replace(indices=batch.scopes[:, -1]).select_factors(np.argsort(batch.scopes[:, -1]))
            for batch in batches
        ]
    elif file_type.upper() == "BAYES":
        notes += ("The tables are not one distribution for each variable, so they were read as undirected factors.",)
    return FlatNetwork(
        list(map("x{}".format, range(len(cardinalities)))),
        list(map(_make_state_labels, cardinalities.tolist())),
        batches,
        is_directed,
        notes=notes,
        get_factor_location=lambda index: tokens.get_location(starts[index] - 1),
    )


def _read_scopes(tokens: NumericTokenStream, count: int, variable_count: int) -> tuple[IntArray, IntArray]:
    """Consume `count` size-prefixed scopes, and return their sizes and their concatenated variables."""
    # Only a scope's size tells where the next one starts.
    offsets, position, values = [tokens.position], tokens.position, tokens.values.data
    token_count, max_size = len(values), limits.MAX_PARENTS + 1
    for _ in range(count):
        if position >= token_count or not 0 <= (size := values[position]) <= max_size:
            break
        offsets.append(position := position + 1 + int(size))
    starts, arities = np.array(offsets[:-1], np.int64), np.diff(offsets) - 1
    variables, is_variable = tokens.match_integers(concat_ranges(starts + 1, arities), 0, variable_count - 1)
    is_valid, factors = tokens.match_integers(starts, arities, arities)[1], np.repeat(np.arange(len(starts)), arities)
    keys = np.sort(factors * variable_count + variables)
    is_valid[concat_ints(factors[~is_variable], keys[1:][np.diff(keys) == 0] // variable_count)] = False
    tokens.position = offsets[valid_count := count_leading_true(is_valid)]
    if valid_count < count:
        _raise_scope_error(tokens, variable_count)
    return arities, variables


def _raise_scope_error(tokens: NumericTokenStream, variable_count: int) -> NoReturn:
    """Raise the error of the invalid scope at the position of `tokens`."""
    size = tokens.read_integer("a factor's number of variables", 0, limits.MAX_PARENTS + 1)
    tokens.read_integers(size, "a variable's number", 0, variable_count - 1)
    raise ModelError(tokens.get_location(), "a factor names a variable twice", "list each variable once")


def _group_scopes(
    arities: IntArray, variables: IntArray, cardinalities: IntArray
) -> Iterator[tuple[IntArray, IntArray, list[int]]]:
    """Yield the indices and the scopes of the factors of each shape, and that shape."""
    offsets = compute_offsets(arities)
    for indices in iter_group_indices(arities):
        scopes = variables[offsets[indices, None] + np.arange(arities[indices[0]])]
        for group in iter_group_indices(factorize_rows(list(cardinalities[scopes.T]), len(scopes))[1]):
            yield indices[group], scopes[group], cardinalities[scopes[group[0]]].tolist()


def _is_bayesian_network(batches: Sequence[FactorBatch], variable_count: int) -> bool:
    """Return whether `batches` are one normalized CPT per variable, with no cycle."""
    children = concat_ints(*(batch.scopes[:, -1] if batch.shape else -1 for batch in batches))
    if not np.array_equal(np.sort(children), np.arange(variable_count)) or not all(map(_has_only_cpts, batches)):
        return False
    sources = concat_ints(*(batch.scopes[:, :-1] for batch in batches))
    targets = concat_ints(*(batch.scopes[:, -1].repeat(len(batch.shape) - 1) for batch in batches))
    return not find_shortest_cycle(sources, targets, variable_count)


def _has_only_cpts(batch: FactorBatch) -> bool:
    return bool(batch.tables.max() <= 1 and abs(batch.tables.sum(axis=-1) - 1).max() <= _SUM_TOLERANCE)


def symmetrize_parent_order(network: FlatNetwork, location: str) -> FlatNetwork:
    """Return an equivalent network whose CPTs read the same whether the first or the last parent varies fastest.

    The UAI format specifies the last, but pyAgrum assumes the first. Parents a, b, c therefore become a, b, c, b', a',
    where b' and a' are deterministic copies. Reversing that list changes only entries of impossible configurations.
    """
    budget = CellBudget(f"export it as BIF, or with {format_option('standard', True)}", limits.MAX_GROUND_CELLS)
    wide_batches = [batch for batch in network.batches if len(batch.shape) > 2]
    budget.reserve_cells([sum(batch.cell_count * math.prod(batch.shape[:-2]) for batch in wide_batches)], location)
    # Copies are numbered in the order of their first use.
    parents = concat_ints(*(batch.scopes[:, -3::-1] for batch in wide_batches))
    users = concat_ints(*(batch.indices.repeat(len(batch.shape) - 2) for batch in wide_batches))
    parents = parents[np.argsort(users, kind="stable")]
    originals = parents[np.sort(np.unique(parents, return_index=True)[1])]
    copies = np.full(len(network.names), -1)
    copies[originals] = len(network.names) + np.arange(len(originals))

    batches = [_add_copy_axes(batch, copies) if len(batch.shape) > 2 else batch for batch in network.batches]
    cardinalities = network.compute_cardinalities()[originals]
    for group in iter_group_indices(cardinalities):
        budget.reserve_cells([cardinality := int(cardinalities[group[0]])] * 2, location, len(group))
        scopes = np.column_stack([originals[group], copies[originals[group]]])
        batches.append(FactorBatch(scopes[:, -1], scopes, np.zeros(len(group), np.int64), np.eye(cardinality)[None]))
    return network._replace(
        names=[*network.names, *map("{}.copy".format, map(network.names.__getitem__, originals.tolist()))],
        states=[*network.states, *map(network.states.__getitem__, originals.tolist())],
        batches=batches,
    )


def _add_copy_axes(batch: FactorBatch, copies: IntArray) -> FactorBatch:
    """Return `batch` with the `copies` of all its parents but the last, in reverse order, as further parents."""
    *parent_sizes, state_count = batch.shape
    copy_sizes = parent_sizes[-2::-1]
    return batch._replace(
        scopes=np.hstack([batch.scopes[:, :-1], copies[batch.scopes[:, -3::-1]], batch.scopes[:, -1:]]),
        tables=np.broadcast_to(
            batch.tables.reshape(-1, *parent_sizes, *[1] * len(copy_sizes), state_count),
            (len(batch.tables), *parent_sizes, *copy_sizes, state_count),
        ),
    )


def format_uai(network: FlatNetwork) -> Iterator[str]:
    """Yield the UAI text of the directed `network` in chunks."""
    variable_count, sizes = len(network.names), " ".join(map(str, map(len, network.states)))
    yield f"BAYES\n{variable_count}\n{sizes}\n{variable_count}\n"
    yield from format_factors(network.batches, _format_scopes)
    yield from format_factors(network.batches, _format_tables)


def format_variable_names(network: FlatNetwork) -> Iterator[str]:
    """Return chunks of one line of JSON per variable, with its name and its state labels."""
    states = map(cache(json.JSONEncoder(ensure_ascii=False).encode), network.states)
    return join_lines(map("[{}, {}]\n".format, map(encode_basestring, network.names), states, strict=True))


def _format_scopes(batch: FactorBatch) -> list[str]:
    arity = len(batch.shape)
    return list(map(f"{arity}{' {}' * arity}\n".format, *batch.scopes.T.tolist(), strict=True))


def _format_tables(batch: FactorBatch) -> Any:
    bodies = map("\n".join, format_table_rows(batch.tables, " "))
    return take_texts(map(f"\n{math.prod(batch.shape)}\n{{}}\n".format, bodies), batch.table_ids)
