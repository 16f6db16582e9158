"""Conversion of a UAI network to a relational model: a row per variable and per factor, and a class per shape."""

import numpy as np

from prmdb.arrays import factorize_keys, factorize_rows
from prmdb.exchange.declarations import format_block, format_states_lines
from prmdb.exchange.imported_model import ImportedModel, convert_to_long_format, format_stored_distribution
from prmdb.exchange.network import FlatNetwork
from prmdb.exchange.potentials import get_potential_columns, split_priors_and_potentials, store_potentials


def convert_to_rows(network: FlatNetwork) -> ImportedModel:
    """Convert `network` to a model with a row for each variable and each factor.

    Every table is treated as an undirected factor, which preserves the joint distribution.
    """
    model = ImportedModel(network.notes)
    priors, potentials = split_priors_and_potentials(network)
    observed_states = np.full(len(network.names), -1)
    observed_states[list(network.evidence)] = list(network.evidence.values())
    for ids, prior_tables in priors:
        states = tuple(range(prior_tables.shape[1]))
        representative_indices, distribution_ids = factorize_rows(
            [factorize_keys(column)[1] for column in prior_tables.T], len(ids)
        )
        distinct_priors = prior_tables[representative_indices]
        columns = convert_to_long_format(
            ["prior", "state"], [tuple(range(len(distinct_priors))), states], distinct_priors
        )
        distribution = format_stored_distribution(
            model.add_table(f"priors_{len(states)}", columns), [("prior", "prior")]
        )
        attribute_lines = format_block(
            "x", [*format_states_lines(states), "observed: nullif(seen, -1)", f"p: {distribution}"]
        )
        _add_class(
            model,
            f"Variable_{len(states)}",
            {"id": ids, "prior": distribution_ids, "seen": observed_states[ids]},
            [],
            attribute_lines,
        )
    model.example_query = f"Variable_{len(network.states[0])}[0].x"

    for table_name, batch in store_potentials(model, potentials):
        slot_names, shape = get_potential_columns(len(batch.shape))[1:], batch.shape
        reference_lines = [
            f"{slot_name}: {{to: Variable_{cardinality}, via: {slot_name}_id}}"
            for slot_name, cardinality in zip(slot_names, shape, strict=True)
        ]
        distribution = format_stored_distribution(
            table_name, [("potential", "potential"), *((slot_name, f"{slot_name}.x") for slot_name in slot_names)]
        )
        foreign_keys = {f"{slot_name}_id": scope for slot_name, scope in zip(slot_names, batch.scopes.T, strict=True)}
        class_name, attribute_lines = (
            "Factor_" + "x".join(map(str, shape)),
            [f"holds: {{observed: true, p: {distribution}}}"],
        )
        _add_class(
            model,
            class_name,
            {"id": batch.indices, "potential": batch.table_ids, **foreign_keys},
            reference_lines,
            attribute_lines,
        )
    return model


def _add_class(
    model: ImportedModel,
    name: str,
    columns: dict[str, np.ndarray],
    reference_lines: list[str],
    attribute_lines: list[str],
) -> None:
    lines = [f"table: {model.add_table(name, columns)}", *format_block("references", reference_lines)]
    model.class_lines += format_block(name, [*lines, *format_block("attributes", attribute_lines)])
    model.summary.append((name, len(columns["id"]), 1))
