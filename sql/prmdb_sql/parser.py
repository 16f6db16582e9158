"""sqlglot's DuckDB parser, without the rules that would change the meaning of a query."""

from typing import ClassVar

from sqlglot import exp
from sqlglot.parsers.duckdb import DuckDBParser
from sqlglot.tokens import TokenType

from prmdb_sql.build import SqlExpr


class StrictDuckdbParser(DuckDBParser):
    """Parses subscripts and intervals as DuckDB does."""

    # With these, a subscript on anything named `array` or `list` would replace that thing by a list.
    ARRAY_CONSTRUCTORS: ClassVar[dict] = {}

    def __init__(self) -> None:
        super().__init__(dialect="duckdb")

    def _parse_bracket(self, this: SqlExpr | None = None) -> SqlExpr | None:
        is_keyword = self._prev.token_type == TokenType.ARRAY and isinstance(this, exp.Column) and not this.table
        return super()._parse_bracket(None if is_keyword and self._curr.token_type == TokenType.L_BRACKET else this)

    def _parse_interval(
        self, require_interval: bool = True, parse_function_unit: bool = True
    ) -> exp.Add | exp.Interval | None:
        """Parse an interval literal, except in `interval + 1`, where `interval` is a column name."""
        start, has_sign = self._index, self._next.token_type in (TokenType.PLUS, TokenType.DASH)
        interval = super()._parse_interval(require_interval, parse_function_unit)
        if has_sign and isinstance(interval, exp.Interval) and not interval.unit:
            self._retreat(start)
            return None
        return interval

    def _parse_interval_span(self, this: SqlExpr, parse_function_unit: bool = True) -> exp.Interval:
        """Keep the unit of `'1 mon'` inside the string, because outside it would be parsed as an alias."""
        interval = super()._parse_interval_span(this, parse_function_unit)
        if this.is_string and interval.this is not this:
            interval.set("fraction_in_string", True)
        return interval


class NormalizedParser(StrictDuckdbParser):
    """Parses the output of `syntax.normalize_query`, and keeps its function calls and type names verbatim."""

    FUNCTION_PARSERS: ClassVar[dict] = {
        "CAST": lambda self: self._parse_verbatim_cast(exp.Cast),
        "TRY_CAST": lambda self: self._parse_verbatim_cast(exp.TryCast),
    }

    def _parse_verbatim_cast(self, cast_type: type[SqlExpr]) -> SqlExpr:
        operand = self._parse_assignment()
        if not self._match(TokenType.ALIAS):
            self.raise_error("Expected AS after CAST")
        first_token, depth = self._curr, 0
        while self._curr and (depth or self._curr.token_type != TokenType.R_PAREN):
            depth += {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}.get(self._curr.token_type, 0)
            self._advance()
        return cast_type(this=operand, to=exp.Var(this=self._find_sql(first_token, self._prev)))
