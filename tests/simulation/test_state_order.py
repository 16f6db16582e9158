"""Text states and row order in simulated queries."""

import itertools
import math
from collections import Counter

import duckdb
import pytest

import prmdb

MODEL = """
classes:
  Site:
    table: site
    attributes:
      risk: {states: [low, medium, high], p: {low: 0.5, medium: 0.2, high: 0.3}}
      size: {states: [small, big], p: {small: 0.5, big: 0.5}}
      floored: {value: "greatest(risk, 'medium')"}
"""
TABLES = "CREATE TABLE site AS FROM (VALUES (1, 'medium'), (2, 'high')) t(id, threshold)"
PROBABILITIES = {"low": 0.5, "medium": 0.2, "high": 0.3}
# Labels whose alphabetical order is the declared order.
RANKED_LABELS = {"low": "1 low", "medium": "2 medium", "high": "3 high"}


def rank_labels(sql):
    for state, label in RANKED_LABELS.items():
        sql = sql.replace(f"'{state}'", f"'{label}'")
    return sql


def enumerate_rows(sql):
    expected, states = Counter(), {label: state for state, label in RANKED_LABELS.items()}
    with duckdb.connect() as connection:
        for world in itertools.product(PROBABILITIES, repeat=2):
            rows = f"(1, 'medium', '{world[0]}'), (2, 'high', '{world[1]}')"
            table = f"SELECT *, greatest(risk, 'medium') AS floored FROM (VALUES {rows}) t(id, threshold, risk)"
            connection.execute(rank_labels(f"CREATE OR REPLACE TABLE site AS {table}"))
            for row in set(connection.execute(rank_labels(sql)).fetchall()):
                expected[tuple(states.get(cell, cell) for cell in row)] += math.prod(map(PROBABILITIES.get, world))
    return expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT min(risk), max(risk), max(floored) FROM site",
        "SELECT id FROM site ORDER BY risk DESC, id LIMIT 1",
        "SELECT id, risk >= 'medium', 'high' > risk, risk BETWEEN 'low' AND 'medium' FROM site",
        "SELECT id FROM site WHERE risk >= threshold",
        "SELECT a.id FROM site a JOIN site b ON a.risk > b.risk",
        "WITH w AS (SELECT max(risk) AS worst FROM site) SELECT worst < 'high' FROM w",
        "SELECT risk > 'low', count(*) FROM site GROUP BY risk > 'low'",
        "SELECT count(*) FROM site HAVING max(risk) > 'medium'",
        "SELECT id, greatest(risk, 'medium') < 'high' FROM site",
        "SELECT max(coalesce(CASE WHEN id = 1 THEN risk END, 'medium')), max(if(id = 1, risk, 'low')) FROM site",
        "SELECT max(r) FROM (SELECT risk AS r FROM site UNION ALL SELECT 'medium')",
        "SELECT id FROM site WHERE (risk, id) > ('medium', 1)",
        "SELECT 'medium' < ANY (SELECT risk FROM site), 'medium' >= (SELECT max(risk) FROM site)",
        "SELECT id, lag(risk, 1, 'low') OVER w < 'medium' FROM site WINDOW w AS (ORDER BY id)",
        "SELECT len(list_filter(list(risk ORDER BY id), lambda r: r > 'medium')) FROM site",
        "SELECT CASE WHEN id = 1 THEN risk ELSE 'none' END, risk LIKE '%w', threshold = 'other' FROM site",
        "SELECT EXISTS (FROM site WHERE risk IN ('medium', 'high') LIMIT 1)",
    ],
)
def test_text_states_follow_declared_order(build_model, sql):
    frame = build_model(MODEL, TABLES).simulate(sql, worlds=4000)
    actual = {tuple(row): probability for *row, probability, _ in frame.itertuples(index=False)}
    assert actual == pytest.approx(dict(enumerate_rows(sql)), abs=0.035)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("risk = 'hihg'", "hihg is not a state of Site.risk"),
        ("risk NOT IN ('low', 'hihg')", "hihg"),
        ("risk IN ['hihg']", "hihg"),
        ("risk = ANY (['hihg'])", "hihg"),
        ("CASE risk WHEN 'hihg' THEN true END", "hihg"),
        ("(SELECT max(risk) FROM site) IS DISTINCT FROM 'hihg'", "hihg"),
        ("coalesce(risk, 'low') < 'hihg'", "hihg"),
        ("risk < threshold || '!'", "(medium|high)!"),
        ("risk < size", "no common order"),
    ],
)
def test_invalid_state_comparison_is_an_error(build_model, condition, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        build_model(MODEL, TABLES).simulate(f"SELECT id FROM site WHERE {condition}", worlds=100)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT rain FROM lawn LIMIT 1",
        "SELECT rain FROM lawn FETCH FIRST 1 ROW ONLY",
        "SELECT DISTINCT ON (rain) id FROM lawn",
        "SELECT first(rain) FROM lawn",
        "SELECT any_value(id) FROM lawn",
        "SELECT first(nullif(id, (SELECT min(id) FROM lawn)) IS NULL OR NULL) FROM lawn",
        "SELECT last(rain IGNORE NULLS) OVER () FROM lawn",
        "SELECT list((SELECT rain FROM lawn ORDER BY id LIMIT 1)) FROM lawn",
        "SELECT string_agg(weeds, ',') FROM lawn",
        "SELECT row_number() OVER w, rain FROM lawn WINDOW w AS (PARTITION BY rain)",
        "SELECT sum(weeds) OVER (ROWS 1 PRECEDING) FROM lawn",
        "SELECT ARRAY(SELECT weeds FROM lawn)",
        "FROM lawn POSITIONAL JOIN price",
    ],
)
def test_dependence_on_unspecified_row_order_is_refused(lawns, sql):
    with pytest.raises(prmdb.QuestionError, match="ORDER BY"):
        lawns.simulate(sql, worlds=100)


@pytest.mark.parametrize("function", ["any_value", "first", "last", "arbitrary"])
def test_arbitrary_value_of_a_constant_group_is_answered(tmp_path, function):
    (tmp_path / "model.yaml").write_text(MODEL)
    model = prmdb.open(tmp_path / "model.yaml", db=duckdb.connect().execute(TABLES))
    sql = "SELECT id, {0}(risk) AS risk, {0}(risk) > 'low' AS is_high FROM site GROUP BY id"
    expected = model.simulate(sql.format("min"), worlds=200)
    assert model.simulate(sql.format(function), worlds=200).equals(expected)
