"""Log-space arithmetic on the cells of wide factor tables, compiled to layers of SELECTs.

A cell is either a SQL expression or a float. Floats are constant-folded and generate no SQL.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.layers import build_layers
from prmdb_sql.lookups import merge_lookups, qualify_outer_columns

CellValue = float | SqlExpr
LOG_ZERO = -math.inf

# DuckDB has neither log1p nor expm1, and without their Taylor series a tiny probability would round to 0.
_LOG1P = "CASE WHEN $x < 1e-4 THEN $x * (1 - $x * (5e-1 - $x / 3)) ELSE ln(1 + $x) END"
_ONE_MINUS_EXP = "CASE WHEN $x < 1e-4 THEN $x * (1 - $x * (5e-1 - $x / 6)) ELSE 1 - exp(-$x) END"
_LN = "CASE WHEN $x > 0 THEN ln($x) ELSE $never END"


def to_expression(cell: CellValue) -> SqlExpr:
    return build.literal(float(cell)) if isinstance(cell, float) else cell


def is_constant(cell: CellValue, value: float) -> bool:
    return isinstance(cell, float) and cell == value


def _identify_cell(cell: CellValue) -> float | str:
    """Return a key for a `cell` that is a constant or a column."""
    return cell if isinstance(cell, float) else cell.name


def build_log(expression: SqlExpr) -> SqlExpr:
    """Build the natural logarithm of `expression`, which is -inf unless `expression` is positive."""
    return build.template(_LN, x=expression, never=to_expression(LOG_ZERO))


def build_log_indicator(condition: SqlExpr) -> SqlExpr:
    """Build an expression that is 0 where `condition` is true and -inf elsewhere."""
    return build.case([(condition, to_expression(0.0))], to_expression(LOG_ZERO))


class ProjectionBuilder:
    """Collects a named column for each intermediate result, and compiles those that a query reads to SELECTs."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._definitions: dict[str, SqlExpr] = {}
        self._known_results: dict[Hashable, SqlExpr] = {}

    @property
    def column_count(self) -> int:
        return len(self._definitions)

    def bind_cell(self, cell: CellValue) -> CellValue:
        """Return a float `cell` unchanged, and otherwise a reference to a column that holds it."""
        return cell if isinstance(cell, float) else self.add_column(cell)

    def add_column(self, expression: SqlExpr) -> SqlExpr:
        """Return a reference to a column that holds `expression`, adding one unless `expression` is already a
        column.
        """
        if isinstance(expression, exp.Column):
            return expression
        self._definitions[name := f"{self._prefix}{len(self._definitions)}"] = expression
        return build.column(name)

    def add_lookups(self, lookups: Sequence[SqlExpr], merge: bool) -> list[SqlExpr]:
        """Return the value of each of `lookups`. If `merge` is set, a single subquery computes them all."""
        lookups = [qualify_outer_columns(lookup, "t") for lookup in lookups]
        if not merge:
            return lookups
        values = self.add_column(merge_lookups(lookups))
        return [build.call("list_extract", values, build.literal(index + 1)) for index in range(len(lookups))]

    def add_formula(self, text: str, **cells: CellValue) -> SqlExpr:
        """Add a column computed by the SQL template `text`, whose `$name` placeholders are filled from `cells`."""
        operands = {name: self.bind_cell(cell) for name, cell in cells.items()}
        if (key := (text, *operands, *map(_identify_cell, operands.values()))) not in self._known_results:
            expressions = {name: to_expression(cell) for name, cell in operands.items()}
            self._known_results[key] = self.add_column(build.template(text, **expressions))
        return self._known_results[key]

    def build_select(
        self, columns: Mapping[str, SqlExpr], source: SqlExpr, source_names: Collection[str]
    ) -> exp.Select:
        """Build the SELECT of `columns` from `source`, whose columns are `source_names`."""
        return build_layers(self._definitions, columns, source, source_names, self._prefix)

    def add_cells(self, cells: Sequence[CellValue]) -> CellValue:
        """Return the sum of `cells`, which in log space is their product."""
        constant_sum = math.fsum(cell for cell in cells if isinstance(cell, float))
        expressions = [cell for cell in cells if not isinstance(cell, float)]
        if constant_sum == LOG_ZERO or not expressions:
            return constant_sum
        terms: list[CellValue] = [*map(self.add_column, expressions), *([constant_sum] if constant_sum else [])]
        if (key := tuple(map(_identify_cell, terms))) not in self._known_results:
            self._known_results[key] = self.add_column(build.sum_of(map(to_expression, terms)))
        return self._known_results[key]

    def multiply_cells(self, first: CellValue, second: CellValue) -> CellValue:
        if isinstance(first, float) and isinstance(second, float):
            return first * second
        for factor, other_factor in ((first, second), (second, first)):
            if isinstance(factor, float) and factor in (0, 1):
                return other_factor if factor else 0.0
        return self.bind_cell(build.binary(exp.Mul, to_expression(first), to_expression(second)))

    def compute_logsumexp(self, log_terms: Sequence[CellValue]) -> tuple[CellValue, list[CellValue]]:
        """Return the logsumexp of `log_terms`, and each term's proportion of the sum (the softmax).

        The proportions are unspecified where the sum is 0.
        """
        nonzero_terms = {index: cell for index, cell in enumerate(log_terms) if not is_constant(cell, LOG_ZERO)}
        log_sum: CellValue
        proportions: dict[int, CellValue]
        if len(nonzero_terms) < 2:
            log_sum, proportions = next(iter(nonzero_terms.values()), LOG_ZERO), dict.fromkeys(nonzero_terms, 1.0)
        elif len(constants := {index: cell for index, cell in nonzero_terms.items() if isinstance(cell, float)}) == len(
            nonzero_terms
        ):
            max_constant = max(constants.values())
            log_sum = max_constant + math.log(math.fsum(math.exp(cell - max_constant) for cell in constants.values()))
            proportions = {index: math.exp(cell - log_sum) for index, cell in constants.items()}
        else:
            max_term = self.add_column(
                build.call("greatest", *map(to_expression, nonzero_terms.values()), to_expression(-1e300))
            )
            scaled = {
                index: self.add_formula("exp($x - $peak)", x=cell, peak=max_term)
                for index, cell in nonzero_terms.items()
            }
            scaled_sum = self.add_column(build.sum_of(scaled.values()))
            log_sum = self.add_column(build.binary(exp.Add, max_term, build_log(scaled_sum)))
            proportions = {
                index: self.add_formula("$x / greatest($mass, 1)", x=scaled_term, mass=scaled_sum)
                for index, scaled_term in scaled.items()
            }
        return log_sum, [proportions.get(index, 0.0) for index in range(len(log_terms))]

    def compute_log1p_ratio(self, log_numerator: CellValue, log_denominator: CellValue) -> CellValue:
        """Return ln(1 + exp(log_numerator - log_denominator)).

        The result is 0 where `log_numerator` is -inf, and otherwise at least about 1e-300.
        """
        if is_constant(log_numerator, LOG_ZERO):
            return 0.0
        log_ratio = self.add_formula(
            "CASE WHEN $top > $never THEN greatest($top - $bottom, -690) ELSE $top END",
            top=log_numerator,
            bottom=log_denominator,
            never=LOG_ZERO,
        )
        correction = self.add_formula(_LOG1P, x=self.add_formula("exp(-abs($gap))", gap=log_ratio))
        return self.add_formula("greatest($gap, 0) + $small", gap=log_ratio, small=correction)

    def compute_one_minus_exp(self, x: CellValue) -> CellValue:
        """Return 1 - exp(-x) for x >= 0, without cancellation near 0."""
        return -math.expm1(-x) if isinstance(x, float) else self.add_formula(_ONE_MINUS_EXP, x=x)
