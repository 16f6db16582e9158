"""Conversion of a flat network's factors to one prior for each variable and stored tables of potentials."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, iter_group_indices
from prmdb.errors import ModelError
from prmdb.exchange.imported_model import ImportedModel, convert_to_long_format
from prmdb.exchange.network import FactorBatch, FlatNetwork, factorize_tables
from prmdb.model.states import BOOLEAN_STATES


class PriorBatch(NamedTuple):
    """The `variables` with one number of states, and a row of `tables` for each."""

    variables: IntArray
    tables: FloatArray


def split_priors_and_potentials(network: FlatNetwork) -> tuple[list[PriorBatch], list[FactorBatch]]:
    """Split the factors of `network`, which has one batch for each shape, into priors and the remaining potentials.

    Returns:
        priors: For each variable, its first unary factor, normalized; or a uniform distribution if it has none.
        potentials: The other non-constant factors, scaled to a maximum of 1, in the order of their first indices.
    """
    cardinalities, priors, potentials = network.compute_cardinalities(), {}, []
    for variables in iter_group_indices(cardinalities):
        cardinality = int(cardinalities[variables[0]])
        priors[cardinality] = PriorBatch(variables, np.full((len(variables), cardinality), 1 / cardinality))
    for batch in _scale_to_unit_maximum(network):
        is_potential = np.full(len(batch.indices), bool(batch.shape))
        if len(batch.shape) == 1:
            variables, first_factors = np.unique(batch.scopes[:, 0], return_index=True)
            prior, tables = priors[batch.shape[0]], batch.tables[batch.table_ids[first_factors]]
            prior.tables[prior.variables.searchsorted(variables)] = tables / tables.sum(axis=1, keepdims=True)
            is_potential[first_factors] = False
        if is_potential.any():
            potentials.append(batch.select_factors(is_potential))
    return list(priors.values()), sorted(potentials, key=lambda batch: batch.indices[0])


def _scale_to_unit_maximum(network: FlatNetwork) -> list[FactorBatch]:
    """Return the batches of `network` with each table divided by its largest entry."""
    batches, errors = [], []
    for batch in network.batches:
        entries = batch.tables.reshape(len(batch.tables), -1)
        maxima = entries.max(axis=1, keepdims=True)
        scaled = entries / np.where(maxima > 0, maxima, 1)
        for is_invalid, problem, fix in (
            (
                maxima[:, 0] == 0,
                "every entry of this factor is 0, so every assignment has probability 0",
                "make at least one entry positive",
            ),
            (
                ((entries > 0) & (scaled <= 1e-300)).any(axis=1),
                "this factor's entries span over 300 orders of magnitude",
                "replace the smallest entries with 0",
            ),
        ):
            errors += [(int(index), problem, fix) for index in batch.indices[is_invalid[batch.table_ids]][:1]]
        batches.append(batch._replace(tables=scaled.reshape(batch.tables.shape)))
    if errors:
        index, problem, fix = min(errors)
        raise ModelError(network.get_factor_location(index), problem, fix)
    return batches


def store_potentials(model: ImportedModel, potentials: list[FactorBatch]) -> list[tuple[str, FactorBatch]]:
    """Add a stored table to `model` for each of `potentials`, and return its name with the batch.

    The batch's `table_ids` are then the potential ids, which equal factors share.
    """
    stored = []
    for batch in potentials:
        probabilities, potential_ids = factorize_tables(batch.tables[batch.table_ids])
        axes = [tuple(range(size)) for size in probabilities.shape]
        columns = convert_to_long_format(
            [*get_potential_columns(len(batch.shape)), "state"],
            [*axes, BOOLEAN_STATES],
            np.stack([1 - probabilities, probabilities], -1),
        )
        table_name = model.add_table("potentials_" + "x".join(map(str, batch.shape)), columns)
        stored.append((table_name, batch._replace(table_ids=potential_ids, tables=probabilities)))
    return stored


def get_potential_columns(arity: int) -> list[str]:
    return ["potential", *(f"v{index + 1}" for index in range(arity))]
