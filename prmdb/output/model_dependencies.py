"""The macros, types and variables of a DuckDB source that a model depends on, for detecting stale results."""

import re
from typing import NamedTuple

from prmdb.model.functions import AGGREGATES
from prmdb.output.fingerprints import compute_digest
from prmdb.source.base import Source
from prmdb.source.tables import SourceTable
from prmdb.source.transactions import get_catalog_database
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.definitions import Macro, fetch_macro_signatures, fetch_macros, fetch_views

_VARIABLES_SQL = "SELECT name, concat_ws(' ', name, type, value) FROM duckdb_variables()"
_TYPES_SQL = """
    SELECT type_name, concat_ws(' ', schema_name, type_name, logical_type, labels)
    FROM duckdb_types() WHERE NOT internal
"""


class ModelDependencies(NamedTuple):
    """`fingerprint` covers the model's text and the definitions that it uses; `tables` are those that they read."""

    fingerprint: str
    tables: list[SourceTable]


def find_model_dependencies(source: Source, model_text: str) -> ModelDependencies:
    """Collect, transitively, every macro, type and variable whose name occurs in `model_text`.

    Matching by name may include a definition that is never called, which can only make results stale too early.
    Without such definitions, the fingerprint is the digest of `model_text` alone.
    """
    database, unused = get_catalog_database(source), list[tuple[str, str | Macro]]()
    if source.catalog is not None:
        unused += [row for query in (_TYPES_SQL, _VARIABLES_SQL) for row in database.fetch_rows(build.template(query))]
        # Listing DuckDB's functions takes tens of milliseconds, so it is skipped for a model that calls none.
        unused += [(macro.name, macro) for macro in fetch_macros(database)] if _may_call_macro(model_text) else []

    def render_definition(definition: str | Macro) -> str:
        if isinstance(definition, str):
            return definition
        return f"{definition.schema} {fetch_macro_signatures(database, definition)} {definition.body}"

    definitions: list[str] = []
    text = model_text
    while matches := [(name, definition) for name, definition in unused if _contains_name(text, name)]:
        unused = [entry for entry in unused if entry not in matches]
        definitions += (new_definitions := sorted(render_definition(definition) for _, definition in matches))
        text = "\n".join(new_definitions)
    queries = "\n".join(definition for definition in definitions if _contains_name(definition, "FROM"))
    names = [name for name in source.list_table_names() if queries and _contains_name(queries, name.rpartition(".")[2])]
    tables = [table for name in names if (table := source.get_table(name))]
    return ModelDependencies(compute_digest("\n".join([model_text, *definitions])), tables)


def _may_call_macro(model_text: str) -> bool:
    """Return whether a line of `model_text` that is no comment has a parenthesis, other than an aggregate's."""
    return "(" in re.sub(rf"(?m)^\s*#.*|\b(?:{'|'.join(AGGREGATES)})\(", "", model_text)


def may_read_through_definitions(database: Database, model_text: str, table_name: str) -> bool:
    """Return whether a view or macro that `model_text` names, directly or transitively, mentions `table_name`."""
    unused = [(name.rpartition(".")[2], statement) for name, statement in fetch_views(database).items()]
    unused += [(macro.name, macro.body) for macro in fetch_macros(database)]
    text = model_text
    while matches := [(name, definition) for name, definition in unused if _contains_name(text, name)]:
        unused = [entry for entry in unused if entry not in matches]
        if _contains_name(text := "\n".join(definition for _, definition in matches), table_name):
            return True
    return False


def _contains_name(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE))
