"""Semantics and restrictions of the SQL that `simulate` accepts."""

from collections import Counter
from pathlib import Path

import duckdb
import pandas as pd
import pytest

import prmdb
from oracle.hard_models import format_communities
from prmdb.simulation import row_counts

WORLD_STATE_SQL = "SELECT string_agg(weeds, '' ORDER BY id) AS weeds FROM lawn"
BIMODAL_MODEL = """
classes:
  Coin:
    table: coin
    attributes:
      up: {p: 0.5}
  Pair:
    sql: SELECT a.id AS a, b.id AS b, true AS agree FROM coin a, coin b WHERE a.id < b.id
    references: {one: {to: Coin, via: a}, other: {to: Coin, via: b}}
    attributes:
      agree: {p: CASE WHEN one.up = other.up THEN 0.99 ELSE 0.01 END}
"""


def get_row_probabilities(frame):
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    return {tuple(row): probability for *row, probability, _ in rows}


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM lawn ORDER BY weeds DESC, id LIMIT 2 OFFSET 1",
        "SELECT id, rank() OVER (ORDER BY weeds) AS place, sum(weeds) OVER () AS total FROM lawn",
        "SELECT count(*), sum(weeds) FROM lawn WHERE weeds = 3",
        "SELECT weeds FROM price EXCEPT SELECT weeds FROM lawn",
        "SELECT cost, id FROM price FULL JOIN lawn USING (weeds)",
        "SELECT cost FROM price WHERE NOT EXISTS (SELECT 1 FROM main.lawn WHERE main.lawn.weeds = price.weeds)",
        "SELECT weeds % 2 FROM lawn",
        "WITH lawn AS (SELECT id, weeds FROM lawn WHERE weeds > 1) SELECT count(*) FROM lawn",
        "WITH a AS (SELECT id, weeds FROM lawn), lawn AS (SELECT max(weeds) AS most FROM a) FROM lawn",
        "SELECT n, max(weeds) FROM (WITH lawn AS (SELECT 1 AS n) FROM lawn) a, lawn GROUP BY n",
        "WITH RECURSIVE r(n) AS (SELECT 4 UNION SELECT weeds FROM r JOIN lawn ON id = n) SELECT count(*) FROM r",
        "SELECT id, step FROM lawn, range(weeds) AS t(step)",
        "SELECT d FROM lawn AS t(a, b, c, d)",
        "SELECT t['weeds'] FROM lawn t",
        "SELECT max(COLUMNS('^weed')) FROM lawn",
        "SELECT cost FROM lawn NATURAL JOIN price",
    ],
)
def test_query_matches_per_world_execution(lawns, sql):
    # Drawing `rain` too would change which worlds a seed gives, so queries that read every column use a looser
    # tolerance.
    expected = Counter()
    with duckdb.connect() as client:
        client.execute("CREATE TABLE price AS SELECT range AS weeds, 5 * range AS cost FROM range(1, 6)")
        for (weeds,), probability in get_row_probabilities(lawns.simulate(WORLD_STATE_SQL, worlds=2000)).items():
            rows = ", ".join(f"({index + 1}, 0, true, {weed_count})" for index, weed_count in enumerate(weeds))
            client.execute(f"CREATE OR REPLACE TABLE lawn AS FROM (VALUES {rows}) t(id, size, wet, weeds)")
            expected.update(dict.fromkeys(client.execute(sql).fetchall(), probability))
    is_wide = any(part in sql for part in ("t(a", "t[", "COLUMNS", "NATURAL"))
    assert get_row_probabilities(lawns.simulate(sql, worlds=2000)) == pytest.approx(
        expected, abs=0.06 if is_wide else 1e-12
    )


def test_threads_and_batches_do_not_change_the_answer(lawns, monkeypatch):
    for method in ("exact", "sample"):
        first = lawns.simulate(WORLD_STATE_SQL, worlds=500, method=method, threads=1)
        with monkeypatch.context() as patch:
            patch.setattr(row_counts, "MAX_BATCH_CELLS", 20 * 77)
            assert first.equals(lawns.simulate(WORLD_STATE_SQL, worlds=500, method=method, threads=2))
        assert not first.equals(lawns.simulate(WORLD_STATE_SQL, worlds=500, method=method, seed=1))


def test_attributes_replace_stored_columns_with_typed_values(lawns):
    frame = lawns.simulate("SELECT * FROM Garden WHERE id = 1 AND NOT flooded")
    assert list(frame) == ["id", "size", "wet", "weeds", "rain", "flooded", "probability", "error"]
    assert frame.iloc[0, :6].tolist() == [1, 10, True, 2, True, False]
    assert frame.probability[0] == pytest.approx(9 / 13, abs=3 * frame.error[0])


def test_error_is_zero_only_for_deterministic_results(lawns):
    assert lawns.simulate("SELECT sum(size) AS area FROM lawn").to_numpy().tolist() == [[70, 1, 0]]
    frame = lawns.simulate("SELECT flooded FROM lawn WHERE id = 4", worlds=100)
    assert (frame.probability.tolist(), frame.error.tolist()) == ([1], [0.03])
    assert lawns.simulate("SELECT rain FROM lawn WHERE false").shape == (0, 3)
    assert lawns.simulate("SELECT rain FROM lawn WHERE id = 2", worlds=1).error.tolist() == [1]


def test_columns_colliding_with_result_columns_are_renamed(lawns):
    frame = lawns.simulate("SELECT 7 AS probability, 'x' AS Error, [1, 2] AS a, 0.5 AS a, NULL::INT AS method")
    assert list(frame)[:3] + list(frame)[-3:] == ["probability_2", "Error_2", "a", "method", "probability", "error"]
    assert frame.iloc[0].tolist() == [7, "x", "[1, 2]", 0.5, None, 1, 0]
    assert "probability_2" in frame.attrs["notes"][1]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("DELETE FROM lawn", "not a query"),
        ("SELECT 1; DROP TABLE lawn", "2 statements"),
        ("WITH gone AS (DELETE FROM lawn RETURNING id) FROM gone", "not a query"),
        ("FROM read_csv('other.csv')", r"not read_csv\(\)"),
        ("SELECT * FROM lawn, LATERAL read_text('other.csv')", r"not read_text\(\)"),
        ("FROM 'other.csv'", "no class or table other.csv"),
        ("SELECT * FROM (WITH \"other.csv\" AS (SELECT 1) SELECT 1), 'other.csv'", "no class or table other.csv"),
        ("FROM duckdb_tables()", r"not duckdb_tables\(\)"),
        ("FROM information_schema.tables", "no class or table"),
        ("FROM query('FROM lawn')", r"not query\(\)"),
        ("FROM (SUMMARIZE lawn)", "SUMMARIZE"),
        ("FROM (SHOW TABLES)", "SQL: "),
        ("SELECT nextval('numbers')", "volatile"),
        ("SELECT id FROM lawn ORDER BY weeds, random() LIMIT 1", "volatile"),
        ("FROM lawn USING SAMPLE 1", "seed"),
        ("WITH best AS (FROM lawn ORDER BY weeds) SELECT id FROM best LIMIT 1", "give LIMIT an ORDER BY"),
        ("SELECT id, row_number() OVER () FROM (FROM lawn ORDER BY weeds)", r"give row_number\(\) an ORDER BY"),
        ("PIVOT lawn ON weeds USING count(*)", "list them"),
        ("SELECT id FROM lawn ORDER BY weeds LIMIT 50%", "rewrite that part"),
        ("SELECT rian FROM lawn", "did you mean rain"),
        ("SELECT t.rian FROM lawn t", "did you mean rain"),
        ("FROM gardn", "did you mean Garden"),
        ("SELECT CASE WHEN weeds = 0 THEN 'none' ELSE '1' END::INT FROM lawn", "none"),
        ("missing.sql", "No such file"),
        (7, "not a query"),
    ],
)
def test_unsupported_sql_reports_reason(lawns, sql, message):
    Path("other.csv").write_text("a\n1\n")
    with pytest.raises(prmdb.QuestionError, match=message):
        lawns.simulate(sql, worlds=200)


def test_sql_file_error_reports_line(lawns):
    Path("best.sql").write_text("-- the wettest\nSELECT wet FROM lawn WHERE id = 1;\n")
    assert lawns.simulate("best.sql").wet.tolist() == [True]
    Path("best.sql").write_text("SELECT id\nFROM lawn\nWHERE id = = 1")
    with pytest.raises(prmdb.QuestionError, match=r"best\.sql:3"):
        lawns.simulate(Path("best.sql"))


@pytest.mark.parametrize("keywords", [{"worlds": 0}, {"worlds": 1.5}, {"tolerance": 0.1}])
def test_invalid_keywords_are_reported(lawns, keywords):
    with pytest.raises(prmdb.QuestionError, match=next(iter(keywords))):
        lawns.simulate("SELECT 1", **keywords)


@pytest.mark.parametrize("method", ["exact", "sample"])
@pytest.mark.parametrize("sql", ["SELECT rain FROM lawn", "SELECT 1"])
def test_impossible_evidence_is_named(lawns, sql, method):
    with pytest.raises(prmdb.ImpossibleEvidenceError, match=r"Garden\[2\].flooded"):
        lawns.simulate(sql, given="Garden[2].flooded", method=method)


def test_worlds_cover_both_modes(build_model):
    model = build_model(BIMODAL_MODEL, "CREATE TABLE coin AS SELECT range AS id FROM range(16)")
    frame = model.simulate("SELECT count_if(up) AS heads FROM coin", method="sample")
    assert get_row_probabilities(frame) == pytest.approx({(0,): 0.5, (16,): 0.5}, abs=0.03)


def test_disagreeing_chains_raise_tolerance_error(build_model):
    model = build_model(format_communities(size=21, label_count=7, affinity=0.999), "")
    with pytest.raises(prmdb.ToleranceError, match=r"the chains disagree about Person\[\d+\].camp") as raised:
        model.simulate("SELECT camp FROM Person WHERE id = 0", method="sample")
    assert "max_seconds" not in str(raised.value)


def test_table_shared_by_two_classes_requires_class_name(build_model):
    model = build_model(
        "classes: {A: {table: t, attributes: {x: {p: 1}}}, B: {table: t, attributes: {y: {p: 0}}}}",
        "CREATE TABLE t AS SELECT 1 AS id",
    )
    assert get_row_probabilities(model.simulate("SELECT x, y FROM a JOIN b USING (id)")) == {(True, False): 1}
    with pytest.raises(prmdb.QuestionError, match="more than one class"):
        model.simulate("FROM t")


def test_caller_connection_is_unchanged(lawns):
    scenarios = pd.DataFrame({"scenario": ["wetter"], "action": "set", "attribute": "chance", "value": "0.5"})
    with duckdb.connect("lawns.duckdb", read_only=True) as connection:
        prmdb.open("model.yaml", db=connection).simulate(WORLD_STATE_SQL, worlds=100, scenarios=scenarios)
        assert connection.sql("SELECT table_name FROM information_schema.tables ORDER BY 1").fetchall() == [
            ("lawn",),
            ("price",),
        ]
