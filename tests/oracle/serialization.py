"""Writes a case as model.yaml, with its tables inline, in a directory of CSV files, or in a DuckDB file."""

import csv

import duckdb
from ruamel.yaml import YAML
from sqlglot import exp

from oracle.distributions import to_yaml_value
from oracle.values import BOOLEAN, format_label, to_native

DATABASE = "data.duckdb"


def write_case(case, directory):
    """Write `case` to `directory` and return the path of the model file."""
    directory.mkdir(parents=True, exist_ok=True)
    inline = {definition.table for definition in case.classes.values()} if case.storage == "rows" else set()
    document = {}
    if case.storage == "duckdb":
        document["database"] = DATABASE
        _write_duckdb(case, directory / DATABASE)
    elif files := {name: table for name, table in case.tables.items() if name not in inline}:
        document["database"] = "data"
        _write_csv(files, directory / "data")
    if case.parameters:
        document["parameters"] = {name: to_native(value) for name, value in case.parameters.items()}
    document["classes"] = {name: _serialize_class(case, definition) for name, definition in case.classes.items()}
    yaml = YAML()
    yaml.default_flow_style, yaml.width = None, 4096
    yaml.dump(document, directory / "model.yaml")
    return directory / "model.yaml"


def _serialize_class(case, definition):
    document = {"extends": definition.extends, "where": definition.where and str(definition.where)}
    if definition.table and case.storage == "rows":
        document["rows"] = _serialize_rows(case.tables[definition.table])
    else:
        document["table"] = definition.table
    if definition.table and case.storage != "duckdb" and definition.key != ("id",):
        document["key"] = _serialize_columns(definition.key)
    document["references"] = {
        name: _serialize_reference(reference) for name, reference in definition.references.items() if reference.declared
    }
    document["attributes"] = {
        name: _serialize_attribute(attribute) for name, attribute in definition.attributes.items()
    }
    return {key: value for key, value in document.items() if value}


def _serialize_columns(columns):
    return columns[0] if len(columns) == 1 else list(columns)


def _serialize_rows(table):
    """Return the rows for inline storage. The first row names every column, and the others omit their NULLs."""
    return [
        {column: to_native(row.get(column)) for column in table.columns if not position or row.get(column) is not None}
        for position, row in enumerate(table.rows)
    ]


def _serialize_reference(reference):
    document = {
        "to": reference.to,
        "via": _serialize_columns(reference.via),
        "inverse": reference.inverse or reference.unused_inverse,
        "fill": reference.fill.to_document() if reference.fill else reference.optional and "none",
        "count": reference.count and to_yaml_value(reference.count),
        "bind": {name: str(expression) for name, expression in reference.bind.items()},
    }
    return {key: value for key, value in document.items() if value}


def _serialize_attribute(attribute):
    document = {}
    if attribute.states and (attribute.value or not is_boolean(attribute.states)):
        document["states"] = _serialize_states(attribute.states)
    if attribute.observed or attribute.ignores_column:
        document["observed"] = attribute.observed and str(attribute.observed)
    if attribute.value:
        return document | {"value": str(attribute.value)}
    if not attribute.cases:
        return document
    cases = [{str(condition or "else"): distribution.to_document()} for condition, distribution in attribute.cases]
    return document | {"p": cases if len(cases) > 1 else cases[0]["else"]}


def is_boolean(states):
    # In Python, (0, 1) == (False, True).
    return states == BOOLEAN and states[0] is False


def _serialize_states(states):
    if len(states) > 2 and states == tuple(range(len(states))):
        return {"from": 0, "to": len(states) - 1}
    return [to_native(state) for state in states]


def _write_csv(tables, directory):
    directory.mkdir()
    for name, table in tables.items():
        with (directory / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, table.columns)
            writer.writeheader()
            writer.writerows(
                {name: format_label(cell) for name, cell in row.items() if cell is not None} for row in table.rows
            )


def _write_duckdb(case, path):
    by_table = {definition.table: definition for definition in case.classes.values()}
    with duckdb.connect(path) as connection:
        connection.begin()
        for name, table in case.tables.items():
            parts = [f"{_quote_identifiers(column)} {sql_type}" for column, sql_type in table.columns.items()]
            parts += _format_constraints(case, by_table[name]) if name in by_table else []
            connection.execute(f"CREATE TABLE {_quote_identifiers(name)} ({', '.join(parts)})")
            # A foreign key to the same table holds only if the parent came in an earlier statement.
            for rows in [[row] for row in table.rows] if name in by_table else [table.rows]:
                connection.execute(build_insert(name, table.columns, rows).sql("duckdb", identify=True))
        connection.commit()


def _format_constraints(case, definition):
    if definition.key:
        yield f"PRIMARY KEY ({_quote_identifiers(*definition.key)})"
    for reference in definition.references.values():
        if reference.foreign_key:
            target = case.classes[reference.to]
            yield (
                f"FOREIGN KEY ({_quote_identifiers(*reference.via)}) REFERENCES "
                f"{_quote_identifiers(target.table)} ({_quote_identifiers(*target.key)})"
            )


def _quote_identifiers(*names):
    return ", ".join(exp.to_identifier(name, quoted=True).sql("duckdb") for name in names)


def build_insert(table, columns, rows):
    cells = [tuple(to_native(row.get(column)) for column in columns) for row in rows]
    return exp.insert(exp.values(cells), exp.table_(table))
