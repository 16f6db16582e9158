"""Conversion of a flat network to a model with one class, one row, and one attribute per variable."""

from collections.abc import Sequence
from functools import cache

from prmdb.arrays import FloatArray
from prmdb.exchange.declarations import format_block, format_states_lines, infer_typed_states
from prmdb.exchange.imported_model import CptParent, ImportedModel, format_stored_distribution
from prmdb.exchange.network import FactorBatch, FlatNetwork, take_texts
from prmdb.exchange.potentials import get_potential_columns, split_priors_and_potentials, store_potentials
from prmdb.model.quoting import format_constant, quote_name
from prmdb.model.yaml_writer import format_sql_scalar
from prmdb_sql.option_names import format_option
from prmdb_sql.views import deduplicate_names

_AS_ROWS_HINT_THRESHOLD = 3000


def convert_to_attributes(network: FlatNetwork) -> ImportedModel:
    """Convert `network` to a model whose single class, Net, has an attribute for each variable.

    In an undirected network, each potential becomes an additional boolean attribute that is observed to be true.
    """
    model = ImportedModel(network.notes)
    get_typed_states, variables = cache(infer_typed_states), []
    for name, original_name, labels in zip(
        deduplicate_names(network.names), network.names, network.states, strict=True
    ):
        variables.append(CptParent(name, quote_name(name), get_typed_states(labels)))
        if name != original_name:
            model.notes.append(f"{original_name} is called {name}, because names ignore case.")

    cpts: dict[int, tuple[list[int], FloatArray]] = {}
    potentials: list[FactorBatch] = []
    if network.is_directed:
        for batch in network.batches:
            for (*parent_indices, child), table_id in zip(batch.scopes.tolist(), batch.table_ids, strict=True):
                cpts[child] = parent_indices, batch.tables[table_id]
    else:
        priors, potentials = split_priors_and_potentials(network)
        for ids, tables in priors:
            cpts |= {child: ([], table) for child, table in zip(ids.tolist(), tables, strict=True)}
    lines = []
    # Most variables of a large network have the same states, and many have the same prior.
    state_lines: dict[tuple[str, ...], list[str]] = {}
    prior_lines: dict[tuple[tuple[str, ...], bytes], list[str]] = {}
    for variable_index, (name, _, states) in enumerate(variables):
        parent_indices, table = cpts[variable_index]
        observed_lines = ["observed: null"] if name.lower() == "id" else []
        if variable_index in network.evidence:
            observed_lines = [
                f"observed: {format_sql_scalar(format_constant(states[network.evidence[variable_index]]))}"
            ]
        parents = [variables[parent_index] for parent_index in parent_indices]
        if (labels := network.states[variable_index]) not in state_lines:
            state_lines[labels] = format_states_lines(states)
        if parents:
            cpt_lines = model.declare_cpt(name, parents, states, table)
        elif not (cpt_lines := prior_lines.get(key := (labels, table.tobytes()), [])):
            cpt_lines = prior_lines[key] = model.declare_cpt(name, parents, states, table)
        lines += format_block(name, [*state_lines[labels], *observed_lines, *cpt_lines])
    lines += _format_potential_lines(model, potentials, variables)
    model.class_lines = format_block("Net", ["rows: [{id: 1}]", *format_block("attributes", lines)])
    model.example_query = f"Net[1].{variables[0].sql}"
    attribute_count = len(variables) + sum(len(batch.indices) for batch in potentials)
    if not network.is_directed and attribute_count > _AS_ROWS_HINT_THRESHOLD:
        model.notes.append(
            f"Inference on a network this large is much faster if it is imported with {format_option('as_rows', True)}."
        )
    model.summary = [("Net", 1, attribute_count)]
    return model


def _format_potential_lines(
    model: ImportedModel, potentials: list[FactorBatch], variables: Sequence[CptParent]
) -> list[str]:
    lines_by_index: dict[int, str] = {}
    scalars = [format_sql_scalar(variable.sql, in_flow=True) for variable in variables] if potentials else []
    for table_name, batch in store_potentials(model, potentials):
        # VALUE marks the position of each value, and occurs in no name of a table of potentials or of its columns.
        columns = [(name, "VALUE") for name in get_potential_columns(len(batch.shape))]
        line = f"fVALUE: {{observed: true, p: {format_stored_distribution(table_name, columns)}}}"
        format_line = line.replace("{", "{{").replace("}", "}}").replace("VALUE", "{}").format
        indices, scope_texts = batch.indices.tolist(), take_texts(scalars, batch.scopes.T).tolist()
        lines = map(format_line, indices, batch.table_ids.tolist(), *scope_texts, strict=True)
        lines_by_index.update(zip(indices, lines, strict=True))
    comment = "# Each factor is observed true, which has a probability in proportion to its entry."
    return [comment, *(line for _, line in sorted(lines_by_index.items()))] if potentials else []
