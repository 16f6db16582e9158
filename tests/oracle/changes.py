"""Random INSERT, UPDATE and DELETE statements. Each generator mutates a case and returns the equivalent statement."""

from sqlglot import exp

from oracle.enumeration import OracleNetwork
from oracle.instances import get_rows_by_key
from oracle.random_schema import PLAIN_COLUMNS, generate_cell, list_possible_keys
from oracle.serialization import build_insert
from oracle.values import to_cell, to_native


def change_rows(generator):
    """Apply one random change to the generator's case, which must have no subclasses, and return its SQL.

    The change keeps the evidence possible and the number of worlds small.
    """
    case, rng = generator.case, generator.rng
    while True:
        original_tables = case.copy().tables
        statement = rng.choice([_insert_row, _update_row, _update_row, _delete_row])(
            generator, rng.choice(case.list_root_classes())
        )
        if statement is not None and case.tables != original_tables:
            network = OracleNetwork(case)
            if network.count_worlds() <= 4 * generator.features.most_worlds and network.sample_world(rng) is not None:
                return statement.sql("duckdb", identify=True)
        case.tables = original_tables


def _generate_cells(generator, class_name):
    """Return new cell values for a row, grouped by the columns that change together, or None if a referenced table is
    empty.
    """
    case, rng = generator.case, generator.rng
    definition, columns = case.classes[class_name], case.get_table(class_name).columns
    groups = [{column: generate_cell(rng, generator.features, column)} for column in columns if column in PLAIN_COLUMNS]
    for reference in definition.references.values():
        if not (keys := list(get_rows_by_key(case, reference.to))):
            return None
        groups.append(dict(zip(reference.via, rng.choice(keys), strict=True)))
    for attribute, term in generator.catalogue.attributes[class_name].items():
        state = rng.choice([None, *term.samples])
        if attribute in columns:
            is_number = state is not None and columns[attribute] == "INTEGER"
            groups.append({attribute: int(state) if is_number else to_cell(state)})
        elif f"{attribute}_code" in columns:
            groups.append({f"{attribute}_code": None if state is None else 10 + term.samples.index(state)})
    return groups


def _insert_row(generator, class_name):
    case = generator.case
    definition, table = case.classes[class_name], case.get_table(class_name)
    key = generator.rng.choice(list_possible_keys({column: table.columns[column] for column in definition.key}))
    groups = _generate_cells(generator, class_name)
    if groups is None or key in get_rows_by_key(case, class_name):
        return None
    row = dict(zip(definition.key, key, strict=True))
    table.rows.append(row | {column: cell for group in groups for column, cell in group.items()})
    return build_insert(definition.table, table.columns, table.rows[-1:])


def _update_row(generator, class_name):
    case, rng = generator.case, generator.rng
    if not (rows := get_rows_by_key(case, class_name)):
        return None
    key, cells = rng.choice(list(rows)), rng.choice(_generate_cells(generator, class_name))
    # DuckDB rejects an update to the foreign keys of a referenced row.
    if _is_referenced(case, class_name, key) and any(
        reference.via[0] in cells for reference in case.classes[class_name].references.values()
    ):
        return None
    rows[key].update(cells)
    assignments = {exp.column(column): to_native(cell) for column, cell in cells.items()}
    return exp.update(
        exp.table_(case.classes[class_name].table), assignments, where=_build_key_predicate(case, class_name, key)
    )


def _delete_row(generator, class_name):
    case = generator.case
    rows = get_rows_by_key(case, class_name)
    if not (keys := [key for key in rows if not _is_referenced(case, class_name, key)]):
        return None
    key = generator.rng.choice(keys)
    case.get_table(class_name).rows.remove(rows[key])
    return exp.delete(exp.table_(case.classes[class_name].table), where=_build_key_predicate(case, class_name, key))


def _is_referenced(case, class_name, key):
    return any(
        reference.to == class_name and tuple(row.get(column) for column in reference.via) == key
        for source, definition in case.classes.items()
        for reference in definition.references.values()
        for row in case.get_table(source).rows
    )


def _build_key_predicate(case, class_name, key):
    return exp.and_(
        *(exp.column(column).eq(cell) for column, cell in zip(case.classes[class_name].key, key, strict=True))
    )
