"""Running many integrity checks on Spark as one statement that scans each table as few times as possible."""

from collections.abc import Iterator, Sequence

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.spark.database import SparkDatabase

# Spark SQL. Each run of 64 integers shares one bitmap word, so dense keys shuffle 1/64 as many rows.
_INVALID_KEYS_QUERY = """
    SELECT 1 AS found FROM $keys GROUP BY shiftright(CAST(key AS BIGINT), 6)
    HAVING count(*) > coalesce(bit_count(bit_or(shiftleft(CAST(1 AS BIGINT), CAST(key & 63 AS INT)))), 0)"""
_CONSTANT_PROJECTION = build.select({"found": build.literal(1)}).expressions


def has_violations(
    database: SparkDatabase, key_queries: Sequence[SqlExpr], violation_queries: Sequence[exp.Select]
) -> bool:
    """Return whether any of `violation_queries` has a row, or any of `key_queries` has a NULL or duplicate integer
    `key`.
    """
    queries_by_sql = {build.render(query): query for query in (*key_queries, *violation_queries)}
    pending_ids = {id(query) for sql, query in queries_by_sql.items() if database.has_rows_cache.get(sql) is not False}
    branches = [
        build.template(_INVALID_KEYS_QUERY, keys=database.translate_query(query).expression)
        for query in key_queries
        if id(query) in pending_ids
    ]
    branches += [
        database.translate_query(query).expression
        for query in _merge_filters([query for query in violation_queries if id(query) in pending_ids])
    ]
    if (
        branches
        and database.cluster.fetch_rows(build.template("SELECT count(*) FROM $all", all=build.union_all(branches)))[0][
            0
        ]
    ):
        return True
    database.has_rows_cache |= dict.fromkeys(queries_by_sql, False)
    return False


def _merge_filters(queries: Sequence[exp.Select]) -> Iterator[SqlExpr]:
    """Merge the `queries` that filter the same rows into one, by OR. An additional LEFT JOIN removes none of those
    rows.
    """
    conditions: dict[tuple[SqlExpr, ...], list[SqlExpr]] = {}
    for query in sorted(queries, key=lambda candidate: -len(candidate.args.get("joins") or ())):
        joins = query.args.get("joins") or ()
        clauses = {name for name, value in query.args.items() if value} - {"joins", "distinct"}
        if clauses != {"expressions", "from_", "where"} or any(join.side != "LEFT" for join in joins):
            yield exp.Select(**{**query.args, "expressions": _CONSTANT_PROJECTION})
            continue
        sources = (query.args["from_"], *joins)
        merged_sources = next(
            (other_sources for other_sources in conditions if other_sources[: len(sources)] == sources), sources
        )
        conditions.setdefault(merged_sources, []).append(query.args["where"].this)
    for (source, *joins), predicates in conditions.items():
        yield exp.Select(
            expressions=_CONSTANT_PROJECTION, from_=source, joins=joins, where=exp.Where(this=build.any_of(predicates))
        )
