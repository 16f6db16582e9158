"""Inputs at the limits of floating-point precision and of MCMC mixing, compared with closed forms."""

import math

import pytest
from pytest import approx

from fixtures.result_helpers import get_distribution, get_error_message, get_probabilities, get_probability

PRINTERS = """
    classes:
      Room: {table: room, attributes: {served: {value: bool_or(printer.ok)}}}
      Printer: {table: printer, attributes: {ok: {p: 0.5}}}
      Job: {table: job, attributes: {done: {p: CASE WHEN printer.ok THEN 0.9 ELSE 0.1 END}}}
      Desk: {table: desk, attributes: {happy: {p: CASE WHEN room.served THEN 0.9 ELSE 0.1 END}}}
"""
FAILED_JOBS = """
    CREATE TABLE room (id INT PRIMARY KEY);
    CREATE TABLE printer (id INT PRIMARY KEY, room_id INT REFERENCES room);
    CREATE TABLE job (id INT PRIMARY KEY, printer_id INT REFERENCES printer, done BOOL);
    CREATE TABLE desk (id INT PRIMARY KEY, room_id INT REFERENCES room, happy BOOL);
    INSERT INTO room VALUES (1);
    INSERT INTO printer VALUES (1, 1), (2, 1);
    INSERT INTO job SELECT range, 1 + range % 2, false FROM range(800);
"""


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
@pytest.mark.parametrize("desk_count", [0, 400, 1000])
def test_strong_evidence_on_parents_and_children_of_aggregate(open_model, connection, executor, desk_count):
    loaded_model = open_model(PRINTERS, FAILED_JOBS)
    connection.execute("INSERT INTO desk SELECT range, 1, true FROM range(?)", [desk_count])
    # Either printer works at odds of 9^-400, and each happy desk multiplies those by 9.
    expected = {0: 0, 400: 2 / 3, 1000: 1}[desk_count]
    assert get_probability(loaded_model.query("Room.served", executor=executor)) == approx(expected, abs=1e-9)
    assert list(get_probabilities(loaded_model.query("Printer.ok", executor=executor)).values()) == approx(
        [expected / 2] * 2, abs=1e-9
    )


def test_sum_and_avg_keep_precision_with_many_observed_terms(open_model):
    loaded_model = open_model(
        "classes: {T: {table: t, attributes: {x: {p: 0.25}}}}",
        """CREATE TABLE t AS SELECT range AS id, CASE WHEN range > 0 THEN true END AS x, 9000000000001 AS big,
           CASE WHEN range > 0 THEN 123456.78 ELSE 124456.78 END AS pay FROM range(100000)""",
    )
    assert get_distribution(loaded_model.query("avg(T.pay) FILTER (WHERE T.x)")) == approx(
        {"123456.78": 0.75, "123456.79": 0.25}
    )
    totals = {str(9000000000001 * 99999): 0.75, str(9000000000001 * 100000): 0.25}
    assert get_distribution(loaded_model.query("sum(T.big) FILTER (WHERE T.x)")) == approx(totals)


def test_integer_sum_exceeding_precision_is_rejected(open_single_class):
    loaded_model = open_single_class("s: {p: 0.5}", rows="[{id: 1, x: 9007199254740993}, {id: 2, x: 1}]")
    assert "too many digits" in get_error_message(loaded_model.query, "sum(T.x) FILTER (WHERE T.s)")


def test_recursive_sum_with_second_attribute_in_term(open_model):
    loaded_model = open_model("""
        classes:
          Part:
            sql: SELECT range AS id, CASE WHEN range > 0 THEN (range - 1) // 2 END AS whole_id FROM range(15)
            references: {whole: {to: Part, via: whole_id, inverse: parts, fill: none}}
            attributes:
              bad: {p: 0.5}
              bad_inside: {value: "sum(parts.bad_inside + parts.bad::INT)"}
    """)
    assert get_distribution(loaded_model.query("Part[0].bad_inside")) == approx(
        {str(k): math.comb(14, k) / 2**14 for k in range(15)}
    )


def test_sampler_weights_modes_when_target_differs_little_between_them(open_model):
    loaded_model = open_model("""
        classes:
          Voter:
            sql: SELECT range AS id FROM range(12)
            attributes: {leans: {p: 0.6}, votes: {p: CASE WHEN leans THEN 0.58 ELSE 0.5 END}}
          Pair:
            sql: SELECT a.range AS a_id, b.range AS b_id, true AS agree FROM range(12) a, range(12) b WHERE a_id < b_id
            key: [a_id, b_id]
            references: {a: {to: Voter, via: a_id}, b: {to: Voter, via: b_id}}
            attributes: {agree: {p: CASE WHEN a.leans = b.leans THEN 0.99 ELSE 0.01 END}}
    """)
    result = loaded_model.query("Voter[0].votes", method="sample")
    expected = 0.5 + 0.08 * 0.6**12 / (0.6**12 + 0.4**12)
    assert get_distribution(result)["true"] == approx(expected, abs=2 * result.error.max())


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("T.s::INT * 0.01 + 1234567890123.45", ["1234567890123.45", "1234567890123.46"]),
        ("T.s::INT * 0.01 + 123456789012345678.45", ["123456789012345678.45", "123456789012345678.46"]),
        ("T.s::HUGEINT + 9007199254740992 * T.id", ["9007199254740992", "9007199254740993"]),
        ("CASE WHEN T.s THEN 1e-1 + 2e-1 ELSE 3e-1 END", ["0.3"]),
    ],
)
def test_computed_states_keep_precision_of_sql_type(open_single_class, expression, expected, executor):
    assert list(open_single_class("s: {p: 0.5}").query(expression, executor=executor).state) == expected


def test_sum_that_loses_term_to_rounding_is_rejected(open_single_class):
    loaded_model = open_single_class("s: {p: 0.5}", rows="[{id: 1, v: 1.0e-20}, {id: 2, v: 1}]")
    assert "too many digits" in get_error_message(loaded_model.query, "sum(T.v::DOUBLE * T.s::INT) > 0")


@pytest.mark.parametrize("limit", ["2G", ".5GB", "1 GiB", "900000000b"])
def test_engines_accept_duckdb_memory_limit_formats(open_single_class, limit):
    result = open_single_class("x: {p: 0.25}").query("T[1].x", memory_limit=limit)
    assert list(result.probability) == approx([0.75, 0.25])
