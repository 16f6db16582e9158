"""Types the NULL that replaces a column with no values, where DuckDB cannot choose an overload for an untyped one."""

import re

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_DATE_FUNCTION = re.compile(
    r"(iso)?(year|dow)(week)?|quarter|month(name)?|week(day|ofyear)?|day(name|of\w+)?|hour|minute|(milli|micro)?second|"
    r"century|decade|epoch(_[nu]s)?|date_?(part|trunc|diff|sub)|strftime|last_day|julian",
    re.IGNORECASE,
)
# These return the type of their argument.
_TRANSPARENT_TYPES = (exp.Paren, exp.Min, exp.Max, exp.Window, exp.Coalesce)


def is_date_operand(node: SqlExpr) -> bool:
    """Return whether `node` is an argument of a date function, or an operand beside an interval."""
    parent = node.parent
    if isinstance(parent, _TRANSPARENT_TYPES) and node.arg_key == "this":
        return is_date_operand(parent)
    if isinstance(parent, exp.Add | exp.Sub):
        return isinstance(parent.left, exp.Interval) or isinstance(parent.right, exp.Interval)
    if isinstance(parent, exp.Anonymous) and _DATE_FUNCTION.fullmatch(parent.name):
        # The other argument of such a function is a format or the name of a date part.
        is_first = node is parent.expressions[0]
        return is_first if parent.name.lower() == "strftime" else not is_first or not parent.expressions[1:]
    return isinstance(parent, exp.Extract)


def build_blank_value(is_date: bool) -> SqlExpr:
    return build.cast(exp.Null(), "DATE") if is_date else exp.Null()
