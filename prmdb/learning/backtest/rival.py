"""The rival forecast of `--against`: a probability on each row, computed from plain columns."""

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import DataError, QuestionError, translate_sql_errors
from prmdb.ground.row_tables import RowTable
from prmdb.ir.graph import QueryTarget
from prmdb.learning.backtest.folds import bind_row_expression
from prmdb_sql import build
from prmdb_sql.option_names import format_option


def fetch_rival_probabilities(query: CompiledQuery, target: QueryTarget, text: str, is_known: BoolArray) -> FloatArray:
    """Return the value of the expression `text` on each row of the target's class, with NaN for NULL."""
    location, relation = format_option("against", text), target.template.relation
    fix = f"give the probability that {target.text} is true, from plain columns"
    expression, _ = bind_row_expression(query, target, text, location, fix)
    row_table = RowTable(query.skeleton.database, relation, [expression], None)
    with translate_sql_errors(location, fix, QuestionError):
        value = build.cast(row_table.get_column(expression), "DOUBLE")
        probabilities = row_table.fetch_values(build.call("coalesce", value, build.literal(np.nan)))
    for row in np.flatnonzero(is_known & ((probabilities < 0) | (probabilities > 1)))[:1]:
        problem = f"it is {probabilities[row]:g} on {relation.name}[{row_table.fetch_key_text(row)}], outside 0 to 1"
        raise DataError(location, problem, f"{fix}; convert decimal odds with 1 / odds")
    if np.isnan(probabilities[is_known]).all():
        raise DataError(location, f"it is NULL on every row where {target.text} is known", fix)
    return probabilities
