"""Every operator and function supported on Spark returns DuckDB's value, on inputs where the dialects differ."""

import datetime
import math
from decimal import Decimal
from itertools import cycle

import pytest
import sqlglot

from prmdb import RefusedError
from prmdb.model.expressions import parse_expression
from prmdb.source.open_source import open_source
from prmdb_sql import build
from prmdb_sql.connect import open_memory_database

NUMBERS = [0.0, -1.0, 0.5, 2.5, -2.5, 1.005, 1.6, 3.0, 1e300, math.inf, -math.inf, math.nan, None]
CELLS = {
    "x": [number for number in NUMBERS for _ in NUMBERS],
    "y": NUMBERS,
    "near": [0.5, 1.5, 2.5, -0.5, 1.6, 2.675, None],
    "n": [0, 7, -7, 2, 2_000_000_000, None],
    "d": [*map(Decimal, ["0.0000001", "2.5000000", "-2.5000000", "0.3000000"]), None],
    "s": ["", "a", "İΣ ΑΣ", "it's \\ ${env:HOME}", "a\nb", "é😀", "A_b", "x\n", "\xa0 a ", None],
    "written": ["1", "-2.50", "1e3", "word", None],
    "flag": [True, False, None, True],
    "born": [datetime.date(2020, 2, 29), datetime.date(1500, 1, 1), None],
}
EXPRESSIONS = r"""
    x / y; x * y - x + y; -x; abs(x); ln(x); log2(x); log10(x); exp(x); sqrt(x); pow(x, y); tanh(x); atan(x)
    greatest(x, y, 0.1); least(x, n); floor(x); ceil(x); round(x); round(x, 2); isfinite(x); isnan(x); isinf(x)
    x < y; x = y; x IS DISTINCT FROM y; x BETWEEN y AND 1; x IN (0.5, y); x NOT IN (3, 1); nullif(x, y); x::BOOLEAN
    near::INT; near::DECIMAL(9, 2); round(near, 2); n / 2; n // 2; n % 3; n / 0; 1.0 / 3.0 * n; n * 0.1; n::VARCHAR
    d * d * d * 1e21; d + 0.1 = 0.4; d::INT; d / 3; round(d, 1); floor(d); d::VARCHAR; (d * 0.5 + n)::VARCHAR
    coalesce(d, n, 1); CASE WHEN flag THEN 1 WHEN n THEN 0.25 END::VARCHAR; CASE n WHEN 7 THEN 'a' ELSE s END
    flag::INT + 1; flag = 1; flag IS NOT TRUE; flag AND n > 0 OR NOT flag; flag::VARCHAR; ifnull(flag, false)
    lower(s); length(s); s || 'z'; concat(s, n); concat_ws('-', s, n); replace(s, 'a', ''); s < 'b'; s NOT LIKE '_'
    s LIKE 'a%'; contains(s, '${env:HOME}'); starts_with(s, 'it''s \'); ends_with(s, chr(10)); n = '7'
    regexp_full_match(s, '[\p{L}\p{N}_.-]+'); TRY_CAST(written AS DOUBLE); list_position(['a', NULL], s)
    list_extract([1, 2], n % 4); year(born) + month(born) + day(born); born < '2000-01-01'; born - DATE '2020-01-01'
    trim(s); split_part(s, ' ', 2); born::VARCHAR; lgamma(5) * n; log(100) * n
    round(near / 1e12, 12); round(near / 1e10, 12); CASE WHEN n = 1 THEN 'never'::INT ELSE n END
    TRY_CAST(n AS BOOLEAN); TRY_CAST(n AS TINYINT); TRY_CAST(n AS DECIMAL(3, 1)); TRY_CAST(flag AS INT); floor(n)
    CASE x + y WHEN 0 THEN 1 WHEN 3 THEN 2 WHEN 0 THEN 3 ELSE n END; x / greatest(y, 1e0)
    CASE lower(s) WHEN NULL THEN 'n' WHEN 'a' THEN 'b' END; CASE WHEN x > 0 THEN ln(x) + y / x ELSE ln(x) END
"""


@pytest.fixture(scope="module")
def cells(cluster):
    import pyarrow

    rows = zip(range(len(CELLS["x"])), *map(cycle, CELLS.values()), strict=False)
    table = pyarrow.Table.from_pylist([dict(zip(["id", *CELLS], row, strict=True)) for row in rows])
    cluster[0].createDataFrame(table).createOrReplaceTempView("cells")
    return table


def parse_model_expression(text):
    expression, chains, *_ = parse_expression(text, "test")
    columns = {placeholder: build.column(chain[0].name) for placeholder, chain in chains.items()}
    return build.rewrite_tree(expression, lambda node: columns[node.name] if node.key == "placeholder" else None)


def evaluate_on_spark(session, columns):
    with open_source(session, allow_spark=True) as source:
        query = build.select({"id": build.column("id"), **columns}, source.get_table("cells").relation)
        return sorted(source.database.fetch_rows(build.select({}, source.database.materialize_query(query), star=True)))


def test_expressions_match_duckdb(session, cells):
    texts = [fragment.strip() for line in EXPRESSIONS.strip().split("\n") for fragment in line.split(";")]
    columns = {f"c{index}": parse_model_expression(text) for index, text in enumerate(texts)}
    with open_memory_database() as database, database.register_arrow(cells) as table:
        expected = sorted(database.fetch_rows(build.select({"id": build.column("id"), **columns}, table)))
    differences = {
        text: (cells.slice(row[0], 1).to_pylist(), spark_value, duckdb_value)
        for row, expected_row in zip(evaluate_on_spark(session, columns), expected, strict=True)
        for text, spark_value, duckdb_value in zip(texts, row[1:], expected_row[1:], strict=True)
        if spark_value
        != (
            pytest.approx(duckdb_value, rel=1e-14, abs=0, nan_ok=True)
            if isinstance(duckdb_value, float)
            else duckdb_value
        )
    }
    assert not differences


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("hash(n)", "hash()"),
        ("upper(s)", "upper()"),
        ("regexp_full_match(s, '\\w')", "a regular expression"),
        ("d * d * d * d * d", "a decimal of over 38 digits"),
        ("row_number() OVER ()", "a row's position"),
        ("written::INT", "casting some VARCHAR values to INTEGER"),
        ("x::VARCHAR", "casting some DOUBLE values to VARCHAR"),
    ],
)
def test_unsupported_expression_is_refused(text, reason, session, cells):
    with pytest.raises(RefusedError) as refusal:
        evaluate_on_spark(session, {"value": sqlglot.parse_one(text, dialect="duckdb")})
    assert refusal.value.problem.startswith(f"{reason} cannot be shown to mean the same")
