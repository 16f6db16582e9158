"""The attribute that `predict` and `anomalies` read, and the columns that identify each instance in their results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.targets import compile_filtered_targets
from prmdb.errors import QuestionError
from prmdb.ir.graph import QueryTarget
from prmdb.model.expressions import parse_expression
from prmdb.output.row_columns import RowColumns
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.option_names import quote_option
from prmdb_sql.views import deduplicate_names

# The SQL types whose columns are returned as arrays of the same width.
_DTYPES = {
    "BOOLEAN": np.bool,
    "TINYINT": np.int8,
    "SMALLINT": np.int16,
    "INTEGER": np.int32,
    "BIGINT": np.int64,
    "UBIGINT": np.uint64,
    "DOUBLE": np.float64,
}


def resolve_attribute(query: CompiledQuery, command: str, text: str, where: str | None, top: int | None) -> QueryTarget:
    """Compile `text`, which must name an attribute of a class, on the rows of `where` that have that attribute."""
    model_class = query.compile_target(text).model_class
    expression = parse_expression(text, f"{command} {text}", QuestionError)
    chain = expression.chains[expression.tree.name] if isinstance(expression.tree, exp.Placeholder) else ()
    name = chain[1].name.lower() if len(chain) == 2 else ""
    if not (model_class and any(name in owner.variable_names for owner in model_class.get_ancestors())):
        fix = f"write Class.attribute, and select rows with {quote_option('where')}; query takes any expression"
        raise QuestionError(f"{command} {text}", "it is not an attribute of a class", fix)
    (target,) = compile_filtered_targets(query, [text], where, top)
    # A query reads an attribute that a subclass adds through a copy, which has no observations.
    template = query.get_template(query.compiled_model.get_attribute(model_class, name))
    return restrict_target(target._replace(template=template), template.row_filter)


def restrict_target(target: QueryTarget, condition: SqlExpr | None) -> QueryTarget:
    """Return `target` on those of its rows that satisfy `condition`. None selects all."""
    conditions = [row_filter for row_filter in (target.row_filter, condition) if row_filter]
    return target._replace(row_filter=build.all_of(conditions) if conditions else None)


def compile_instance_columns(
    query: CompiledQuery, target: QueryTarget, with_: Sequence[str], result_names: Sequence[str] = ()
) -> dict[str, SqlExpr]:
    """Return the key columns of the class of `target`, and then the plain columns `with_`, by their names in a result.

    A key keeps its name. One of `with_` that is among the other `result_names` gets a prefix.
    """
    assert target.model_class
    relation = target.model_class.relation
    columns: dict[str, SqlExpr] = dict(zip(relation.key, relation.build_key_columns(), strict=True))
    key_names, taken_names = ({name.lower() for name in names} for names in (relation.key, result_names))
    for text, column in RowColumns(query, with_, [target]).get_columns(target.model_class).items():
        if text.strip('"').lower() not in key_names:
            columns[f"row.{text}" if text.lower() in taken_names else text] = column
    return columns


def fetch_columns(database: Database, select: SqlExpr) -> list[Any]:
    """Return the columns of `select`: an array for a number or boolean, unless it needs None, and otherwise a list."""
    sql_types, rows = database.get_column_types(select).values(), database.fetch_rows(select)
    columns = zip(*rows, strict=True) if rows else [()] * len(sql_types)
    return [
        np.array(values, _DTYPES[sql_type])
        if sql_type == "DOUBLE" or (sql_type in _DTYPES and None not in values)
        else list(values)
        for sql_type, values in zip(sql_types, columns, strict=True)
    ]


def merge_columns(*parts: Mapping[str, Any]) -> dict[str, Any]:
    """Concatenate the columns of `parts`. A name that an earlier column has gets a numeric suffix."""
    names = deduplicate_names([name for part in parts for name in part])
    return dict(zip(names, (column for part in parts for column in part.values()), strict=True))
