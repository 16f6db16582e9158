import subprocess
import sys
from math import comb

import pytest
from pytest import approx

from fixtures.result_helpers import get_distribution, get_error_message, get_probabilities, get_probability

THREE_ROWS = "[{id: 1, x: 3, k: a}, {id: 2, x: 1, k: b}, {id: 3, x: 2, k: a}]"
FAMILY = """
classes:
  Person:
    rows: [{id: 1}, {id: 2, m: 1}, {id: 3, m: 2}]
    references: {mother: {to: Person, via: m, fill: none, inverse: children}}
    attributes: {carrier: {p: 0.5}, n: {value: "%s"}}
"""


@pytest.mark.parametrize("expression", ["greatest(count_if(T.s), 1)", "greatest(1, count_if(T.s))"])
def test_greatest_of_count_and_constant_keeps_large_counts(open_single_class, expression):
    result = open_single_class("s: {p: 0.5}", rows=THREE_ROWS).query(expression)
    assert get_distribution(result) == approx({"1": 4 / 8, "2": 3 / 8, "3": 1 / 8})


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("count_if(T.s) > -1", 1),
        ("count_if(T.s) = 1.5", 0),
        ("1 < count_if(T.s)", 4 / 8),
        ("count_if(T.s) BETWEEN 1 AND 2", 6 / 8),
        ("count_if(T.s) IS DISTINCT FROM 1", 5 / 8),
        ("sum(T.x * T.s::INT) / sum(T.x) >= 0.5", 5 / 8),
    ],
)
def test_count_compares_numerically(open_single_class, expression, expected):
    assert get_probability(open_single_class("s: {p: 0.5}", rows=THREE_ROWS).query(expression)) == approx(expected)


def test_aggregate_filter_references_owner_row(open_single_class):
    loaded_model = open_single_class('best: {value: "max(T.x) FILTER (WHERE T.k = k)"}', rows=THREE_ROWS)
    assert list(loaded_model.query("T.best").state) == ["3", "1", "3"]


def test_class_aggregate_label_omits_row_key(open_single_class):
    result = open_single_class("s: {p: 0.5}", rows=THREE_ROWS).query("T.x - avg(T.x)")
    assert result.variable[0] == "T[1].x - avg(T.x)"


def test_two_multi_valued_chains_in_one_aggregate_are_rejected(open_model):
    member = "{rows: [{p: 1}], references: {p: {to: P, via: p}}, attributes: {x: {p: 0.5}}}"
    loaded_model = open_model(f"classes: {{P: {{rows: [{{id: 1}}]}}, A: {member}, B: {member}}}")
    assert "two different multi-valued chains" in get_error_message(
        loaded_model.query, "count_if(P[1].a.x AND P[1].b.x)"
    )


@pytest.mark.parametrize("given", ["count_if(Coin.heads) = 1900", "avg(Coin.heads::INT) = 0.95"])
def test_term_posterior_given_count_in_far_tail(open_model, given):
    loaded_model = open_model(
        "classes: {Coin: {sql: SELECT range AS id FROM range(2000), attributes: {heads: {p: 0.3}}}}"
    )
    assert get_probability(loaded_model.query("Coin[1].heads", given=given)) == approx(0.95)


def test_sum_of_large_integers_is_exact(open_single_class):
    loaded_model = open_single_class("s: {p: 0.5}", rows="[{id: 1, x: 100000000000000}, {id: 2, x: 1}]")
    expected = dict.fromkeys(["0", "1", "100000000000000", "100000000000001"], 0.25)
    assert get_distribution(loaded_model.query("sum(T.x) FILTER (WHERE T.s)")) == approx(expected)


def test_sum_with_millions_of_states_requires_simulate(open_model):
    # The sum is as likely to be above half the total as below it.
    loaded_model = open_model("""
        classes:
          Deal:
            sql: SELECT range AS id, (1000 + range * range * 7919 % 900001) / 100 AS price FROM range(60)
            attributes: {won: {p: 0.5}}
    """)
    assert "simulate" in get_error_message(
        loaded_model.query, "sum(Deal.price) FILTER (WHERE Deal.won) > sum(Deal.price) / 2"
    )
    result = loaded_model.simulate("SELECT sum(price) FILTER (WHERE won) > sum(price) / 2 AS above FROM deal")
    assert list(result.probability) == approx([0.5, 0.5], abs=0.03)


def test_recursive_value_counts_generations(open_model):
    loaded_model = open_model(FAMILY % "coalesce(mother.n, 0) + 1")
    assert list(loaded_model.query("Person.n").state) == ["1", "2", "3"]


def test_recursive_sum_over_tree(tmp_path):
    path = tmp_path / "family.yaml"
    branching = FAMILY.replace("{id: 3, m: 2}", "{id: 3, m: 1}")
    path.write_text(branching % "sum(children.n) + carrier::INT")
    # Use a subprocess with a timeout, so that non-termination fails the test instead of hanging the run.
    command = [sys.executable, "-m", "prmdb_cli", "query", str(path), "Person[1].n", "--format", "csv"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    distribution = {line.split(",")[1]: float(line.split(",")[2]) for line in process.stdout.splitlines()[1:]}
    assert distribution == approx({str(k): comb(3, k) / 8 for k in range(4)}), process.stderr


def test_aggregates_over_an_empty_class(open_model):
    loaded_model = open_model("classes: {T: {table: t, attributes: {s: {p: 0.5}}}}", "CREATE TABLE t (id INT)")
    result = loaded_model.query("count_if(T.s)", "sum(T.s::INT)", "bool_or(T.s)", "bool_and(T.s)", "median(T.s::INT)")
    assert list(result.state) == ["0", "0", "false", "true", "NULL"]
    assert get_probabilities(loaded_model.query("T.s")) == {}


def test_nested_aggregate_over_same_chain_is_uncorrelated(open_model):
    loaded_model = open_model("""
        classes:
          Room: {rows: [{id: a}, {id: b}]}
          Pupil:
            rows: [{r: a, score: 1}, {r: a, score: 2}, {r: b, score: 8}, {r: b, score: 9}, {r: b, score: 10}]
            references: {room: {to: Room, via: r, inverse: pupils}}
    """)
    query_template = "count_if(Room.pupils.score > avg(Room.pupils.%sscore))"
    assert get_distribution(loaded_model.query(query_template % "")) == {"3": 1}
    assert get_distribution(loaded_model.query(query_template % "room.pupils.")) == {"2": 1}
