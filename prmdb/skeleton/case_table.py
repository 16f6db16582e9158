"""Scoring a table of cases with a flat network: a model whose only class lists the single row `{id: 1}`.

`import` writes such models. Given a source, the class takes its rows from the table of cases in it, and the network's
stored distributions are still read from the model's own database.
"""

from functools import partial

lazy import pyarrow as pa

from prmdb.errors import DataError, format_list
from prmdb.model.spec import ClassSpec, ModelSpec, StoredCptSpec
from prmdb.source.base import Source, materialize_table
from prmdb.source.open_source import open_source
from prmdb.source.tables import SourceTable
from prmdb.source.transactions import get_catalog_database
from prmdb_sql import build, catalog, publish
from prmdb_sql import results as results_tables
from prmdb_sql.option_names import quote_option


def is_flat_network(model: ModelSpec) -> bool:
    return [spec.rows for spec in model.classes.values()] == [({"id": 1},)]


def attach_case_table(model: ModelSpec, source: Source) -> None:
    """Set `source.case_table`, and add to `source` those of the network's distribution tables that it lacks.

    A source that holds only distribution tables and posteriors has no cases, so the class keeps its single row.

    Raises:
        DataError: If the table of cases is ambiguous, or has no column that the network would read.
    """
    (spec,) = model.classes.values()
    distributions = (case.distribution for attribute in spec.attributes.values() for case in attribute.cases)
    stored_names = {entry.table.lower() for entry in distributions if isinstance(entry, StoredCptSpec)}
    names = [
        name
        for name in _list_user_tables(source)
        if name.lower() not in stored_names or not _is_stored_cpt(source, name)
    ]
    if names:
        source.case_table = _select_case_table(spec, source, names).name
    if model.database is not None:
        for name in stored_names:
            source.add_fallback_table(name, partial(_copy_stored_table, model, source, name))


def bind_case_table(model: ModelSpec, source: Source) -> ModelSpec:
    """Return `model` with its flat network reading `source.case_table`, if that is set."""
    if source.case_table is None or not is_flat_network(model):
        return model
    classes = {name: spec._replace(rows=None, table=source.case_table) for name, spec in model.classes.items()}
    return model._replace(classes=classes)


def _list_user_tables(source: Source) -> list[str]:
    entries = catalog.list_entries(get_catalog_database(source)) if source.catalog else []
    results = [
        entry
        for entry in entries
        if (entry.comment or "").startswith((publish.MARKER_PREFIX, results_tables.RESULT_MARKER))
    ]
    result_names = {f"{entry.schema}.{entry.name}".removeprefix("main.") for entry in results}
    return [name for name in source.list_table_names() if name not in result_names]


def _is_stored_cpt(source: Source, name: str) -> bool:
    table = source.get_table(name)
    return table is not None and "probability" in map(str.lower, table.columns)


def _select_case_table(spec: ClassSpec, source: Source, names: list[str]) -> SourceTable:
    """Prefer the table named after the class; else take the only one that has a column for an attribute."""
    names = [name for name in names if name.lower() == spec.name.lower()] or names
    tables = [table for name in names if (table := source.get_table(name)) and _find_attribute_columns(spec, table)]
    if not tables:
        problem = f"no column of {format_list(names)} is named after an attribute of {spec.name}"
        attributes = format_list(attribute.name for attribute in spec.attributes.values())
        raise DataError(
            source.description, problem, f"name the columns after {attributes}; or leave out {quote_option('db')}"
        )
    if len(tables) > 1:
        problem = f"the cases for {spec.name} could be any of the tables {format_list(table.name for table in tables)}"
        raise DataError(source.description, problem, "in the model, replace `rows: [{id: 1}]` with `table: NAME`")
    for column in _find_attribute_columns(spec, tables[0]):
        observed = spec.attributes[column.lower()].observed
        if observed and not observed.chains and column.lower() != "id":
            problem = f"its column {column} would be ignored, because the model fixes {column} with `observed`"
            raise DataError(
                f"table {tables[0].name}", problem, f"remove the column, or `observed` at {observed.location}"
            )
    return tables[0]


def _find_attribute_columns(spec: ClassSpec, table: SourceTable) -> list[str]:
    return [column for column in table.columns if column.lower() in spec.attributes]


def _copy_stored_table(model: ModelSpec, source: Source, name: str) -> SourceTable:
    with open_source(model.database) as model_source:
        if (table := model_source.get_table(name)) is None:
            raise DataError(model_source.description, f"there is no table {name}", "import the network again")
        rows = pa.Table.from_batches(
            model_source.database.fetch_batches(build.select({}, table.relation, star=True), 2**20)
        )
    with source.database.register_arrow(rows) as relation:
        return materialize_table(source.database, name, build.select({}, relation, star=True))
