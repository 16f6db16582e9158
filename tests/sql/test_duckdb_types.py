"""Every DuckDB type as a plain column, a key and a state. Each expected value comes from DuckDB itself."""

from collections import Counter
from itertools import product

import duckdb
import pandas as pd
import pytest

import prmdb
from prmdb.errors import ModelError, PrmdbError, QuestionError

# Three distinct values of each type. Most are not in the order of their texts.
SCALAR_VALUES = {
    "ENUM('low', 'mi''d', 'high')": ["mi'd", "high", "low"],
    "VARCHAR": ["nan", "it's", "B "],
    "VARCHAR COLLATE nocase": ["b", "C", "a"],
    "VARCHAR COLLATE de": ["z", "ä", "B"],
    "JSON": ['{"a": 1}', "[1, 2]", '"x"'],
    "UBIGINT": ["18446744073709551615", "18446744073709551614", "9"],
    "HUGEINT": [str(10**30 + 1), str(10**30), "-9"],
    "UHUGEINT": [str(2**128 - 1), str(2**128 - 2), "9"],
    "BIGNUM": [str(10**50 + 1), str(10**50), "9"],
    "DECIMAL(4,1)": ["10.1", "9.5", "-0.3"],
    "DECIMAL(38,20)": ["0.00000000000000000003", "0.00000100000000000001", "0.00000100000000000002"],
    "DECIMAL(18,2)": ["1234567890123456.78", "1234567890123456.79", "9.01"],
    "FLOAT": ["0.1", "10.3", "-inf"],
    "DOUBLE": ["nan", "inf", "123456789.123456"],
    "DATE": ["infinity", "0044-03-15 (BC)", "12024-01-01"],
    "TIMESTAMP": ["2024-01-01 10:00:00.000001", "-infinity", "2024-01-01 10:00:00"],
    "TIMESTAMP_S": ["2024-01-01 10:00:01", "infinity", "1900-01-01"],
    "TIMESTAMP_NS": ["2024-01-01 10:00:00.000000002", "2024-01-01 10:00:00.000000001", "1970-01-01"],
    # The first is the later instant, with the earlier local time in New York.
    "TIMESTAMPTZ": ["2024-11-03 01:10:00-05", "2024-11-03 01:50:00-04", "infinity"],
    "TIME": ["24:00:00", "09:00:00.5", "00:00:00"],
    "TIME_NS": ["09:00:00.000000002", "09:00:00.000000001", "00:00:00"],
    "TIMETZ": ["10:00:00+05", "09:00:00+00", "08:00:00-03"],
    "INTERVAL": ["1 month", "31 days", "-2 hours"],
    "UUID": [f"{digit}0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11" for digit in "f08"],
    "BLOB": [r"\xFF\x00", "a", r"\x27"],
    "BIT": ["101", "0101", "1"],
}
NESTED_VALUES = {
    "INTEGER[]": ["[1, NULL]", "[]", "[10, 2]"],
    "VARCHAR[2]": ["[a, b]", "['a, b', c]", "[A, b]"],
    "STRUCT(a INTEGER, b DATE)": ["{a: 1, b: infinity}", "{a: 1, b: NULL}", "{a: 2, b: 2024-01-01}"],
    "MAP(VARCHAR, INTEGER)": ["{a=1}", "{a=2}", "{}"],
}
EXECUTORS = ["numpy", "duckdb"]
STATE_MODEL = """
classes:
  T:
    table: t
    attributes:
      u: {p: 0.5}
      copy: {value: x}
      chosen: {value: CASE WHEN u THEN copy END}
      is_same: {value: copy IS NOT DISTINCT FROM x AND CAST(copy AS VARCHAR) IS NOT DISTINCT FROM CAST(x AS VARCHAR)}
"""


def connect_with_values(sql_type, values):
    """Return a connection with the table t(id, x), which has the `values`."""
    connection = duckdb.connect()
    connection.execute(f"SET TimeZone = 'America/New_York'; CREATE TABLE t (id INTEGER PRIMARY KEY, x {sql_type})")
    connection.executemany("INSERT INTO t VALUES (?, ?)", list(enumerate(values, 1)))
    return connection


@pytest.fixture
def open_model(tmp_path):
    def open_text(text, connection):
        (tmp_path / "model.yaml").write_text(text)
        return prmdb.open(tmp_path / "model.yaml", db=connection)

    return open_text


def select_column(connection, query, *parameters):
    return [value for (value,) in connection.execute(query, parameters).fetchall()]


def normalize_states(connection, sql_type, states):
    """Return DuckDB's own text for the value that each printed state stands for."""
    cast = f"SELECT CAST(CAST(nullif(?, 'NULL') AS {sql_type.split(' COLLATE')[0]}) AS VARCHAR)"
    return [select_column(connection, cast, state)[0] for state in states]


def enumerate_aggregate(connection, aggregate):
    """Return the distribution of `aggregate` over the rows of t, each of which is included with probability 1/2."""
    ids, distribution = select_column(connection, "SELECT id FROM t"), Counter()
    for flags in product([False, True], repeat=len(ids)):
        included = [row_id for row_id, flag in zip(ids, flags, strict=True) if flag]
        query = f"SELECT CAST({aggregate} AS VARCHAR) FROM t WHERE list_contains(?::INTEGER[], id)"
        distribution[select_column(connection, query, included)[0]] += 0.5 ** len(ids)
    return dict(distribution)


def get_distribution(connection, sql_type, frame):
    frame = frame[frame.probability > 0]
    return dict(zip(normalize_states(connection, sql_type, frame.state), frame.probability, strict=True))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("sql_type", SCALAR_VALUES)
def test_state_keeps_type_value_and_order(open_model, sql_type, executor):
    connection = connect_with_values(sql_type, [*SCALAR_VALUES[sql_type], None])
    model = open_model(STATE_MODEL, connection)
    maximum = model.query("max(T.chosen)", executor=executor)
    assert get_distribution(connection, sql_type, maximum) == pytest.approx(enumerate_aggregate(connection, "max(x)"))
    ascending = select_column(connection, "SELECT CAST(x AS VARCHAR) FROM t ORDER BY x")
    assert normalize_states(connection, sql_type, maximum.state) == ascending
    model.infer(executor=executor)
    is_kept = "is_same AND typeof(copy) = typeof(x) AND copy IS NOT DISTINCT FROM x"
    assert select_column(connection, f"SELECT {is_kept} FROM posterior.t JOIN main.t USING (id)") == [True] * 4


@pytest.mark.parametrize("sql_type", SCALAR_VALUES)
def test_state_in_whatif_simulate_and_sample(open_model, tmp_path, sql_type):
    connection = connect_with_values(sql_type, [*SCALAR_VALUES[sql_type], None])
    model = open_model(STATE_MODEL, connection)
    texts = select_column(connection, "SELECT CAST(x AS VARCHAR) FROM t ORDER BY id")
    (tmp_path / "scenarios.csv").write_text("scenario,class,key,attribute,value\ns,T,1,u,true\n")
    changed = model.whatif(tmp_path / "scenarios.csv", "T[1].chosen")
    assert get_distribution(connection, sql_type, changed) == {texts[0]: pytest.approx(1)}
    simulated = model.simulate("SELECT CAST(max(copy) AS VARCHAR) AS x, bool_and(is_same) AS is_same FROM T", worlds=64)
    assert simulated.x.tolist() == select_column(connection, "SELECT CAST(max(x) AS VARCHAR) FROM t")
    assert simulated.is_same.tolist() == [True]
    model.sample(tmp_path / "world.duckdb")
    connection.execute(f"ATTACH '{tmp_path / 'world.duckdb'}' AS world (READ_ONLY)")
    for column in ("x", "copy"):
        sampled = f"SELECT typeof({column}), CAST({column} AS VARCHAR), id FROM world.t ORDER BY {column}"
        original = "SELECT typeof(x), CAST(x AS VARCHAR), id FROM memory.t ORDER BY x"
        assert connection.execute(sampled).fetchall() == connection.execute(original).fetchall()


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("sql_type", [*SCALAR_VALUES, *NESTED_VALUES])
def test_key_and_plain_column(open_model, sql_type, executor):
    connection = connect_with_values(sql_type, (SCALAR_VALUES | NESTED_VALUES)[sql_type])
    connection.execute("CREATE TABLE child AS SELECT id, x AS parent_key, id = 1 AS seen FROM t WHERE id < 3")
    prior = "(1 + hash(CAST(x AS VARCHAR) || '') % 97) / 100"
    model = open_model(
        f"""
        classes:
          T: {{table: t, key: x, attributes: {{u: {{p: "{prior}"}}}}}}
          Child:
            table: child
            key: id
            references: {{parent: {{to: T, via: parent_key}}}}
            attributes: {{seen: {{p: CASE WHEN parent.u THEN 0.8 ELSE 0.2 END}}}}
        """,
        connection,
    )
    odds = "p / (1 - p) * [4, 0.25, 1][id]"
    expected = select_column(connection, f"SELECT {odds} / (1 + {odds}) FROM (SELECT id, {prior} p FROM t) ORDER BY id")
    model.infer(executor=executor)
    published = "SELECT u_true FROM posterior.t AS p JOIN main.t USING (x) WHERE typeof(p.x) = typeof(t.x) ORDER BY id"
    assert select_column(connection, published) == pytest.approx(expected)
    # The name that a result gives an instance selects that instance.
    row = model.query("T.u", executor=executor).iloc[-1]
    assert model.query(row.variable, executor=executor).probability.iloc[-1] == pytest.approx(row.probability)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("sql_type", [*NESTED_VALUES, "VARIANT"])
def test_nested_state_is_refused(open_model, sql_type, executor):
    model = open_model(STATE_MODEL, connect_with_values(sql_type, NESTED_VALUES.get(sql_type, [1])))
    with pytest.raises(ModelError, match="a state is a single value"):
        model.query("T.copy", executor=executor)


EQUAL_VALUES = [
    ("VARCHAR COLLATE nocase", ["a", "b", "B", "B"]),
    ("INTERVAL", ["1 day", "30 days", "1 month", "1 month"]),
]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("sql_type", "values"), EQUAL_VALUES)
def test_equal_values_stay_distinguishable(open_model, sql_type, values, executor):
    connection = connect_with_values(sql_type, values)
    open_model(f"{STATE_MODEL}      is_equal: {{value: copy = '{values[1]}'}}", connection).infer(executor=executor)
    actual = connection.execute("SELECT CAST(copy AS VARCHAR), is_equal FROM posterior.t ORDER BY id").fetchall()
    assert actual == connection.execute(f"SELECT CAST(x AS VARCHAR), x = '{values[1]}' FROM t ORDER BY id").fetchall()


@pytest.mark.parametrize(("sql_type", "values"), EQUAL_VALUES)
def test_mode_counts_equal_values_together(open_model, sql_type, values):
    model = open_model(STATE_MODEL, connect_with_values(sql_type, values[:3]))
    result = model.query(f"coalesce(mode(T.chosen) = '{values[1]}', false)")
    # The second value wins with both its rows, or with one of them and without the first row.
    assert result.probability.tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("key_type", "foreign_key_type", "keys", "expected"),
    [
        ("VARCHAR COLLATE nocase", "VARCHAR", ["a", "b"], [16 / 17, 0.5]),
        ("VARCHAR COLLATE nocase", "VARCHAR COLLATE nocase", ["a", "b"], [16 / 17, 0.5]),
        ("VARCHAR", "VARCHAR COLLATE nocase", ["a", "A"], [0.8, 0.8]),
    ],
)
def test_foreign_key_uses_collation_of_target(open_model, key_type, foreign_key_type, keys, expected, executor):
    connection = connect_with_values(key_type, keys)
    connection.execute(f"CREATE TABLE child (id INTEGER, x {foreign_key_type}, seen BOOLEAN)")
    connection.execute("INSERT INTO child VALUES (1, 'a', true), (2, 'A', true)")
    model = """
        classes:
          T: {table: t, key: x, attributes: {u: {p: 0.5}}}
          Child:
            table: child
            references: {parent: {to: T, via: x}}
            attributes: {seen: {p: CASE WHEN parent.u THEN 0.8 ELSE 0.2 END}}
    """
    result = open_model(model, connection).query("T.u", executor=executor)
    assert result.probability[result.state == "true"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("sql_type", "values"),
    [
        ("DECIMAL(18,2)", ["11234567890123.57", "0.01"]),
        ("DECIMAL(38,20)", ["0.00000000000000000003", "0.00000100000000000001"]),
        ("HUGEINT", [str(10**30), str(10**20)]),
    ],
)
def test_sum_keeps_every_digit(open_model, sql_type, values):
    connection = connect_with_values(sql_type, values)
    result = open_model(STATE_MODEL, connection).query("sum(T.chosen)")
    expected = enumerate_aggregate(connection, "coalesce(sum(x), 0)")
    assert get_distribution(connection, sql_type, result) == pytest.approx(expected)


def test_recursive_value_keeps_enum_order(open_model):
    sql_type = "ENUM('low', 'mi''d', 'high')"
    connection = connect_with_values(sql_type, SCALAR_VALUES[sql_type])
    model = """
        classes:
          T:
            sql: SELECT id, x, nullif(id - 1, 0) AS previous_id FROM t
            references: {previous: {to: T, via: previous_id, fill: none}}
            attributes:
              u: {p: 0.5}
              latest: {value: CASE WHEN u OR previous IS NULL THEN x ELSE previous.latest END}
    """
    assert open_model(model, connection).query("T[3].latest").state.tolist() == ["low", "mi'd", "high"]


def test_intervention_keeps_enum_order(open_model):
    sql_type = "ENUM('low', 'mi''d', 'high')"
    model = open_model(STATE_MODEL, connect_with_values(sql_type, ["low", "low"]))
    assert model.query("max(T.copy)", do=["T[1].copy=high"]).state.tolist() == ["high"]
    with pytest.raises(QuestionError, match="top is not a state"):
        model.query("max(T.copy)", do=["T[1].copy=top"])


def test_live_view_is_independent_of_reader_time_zone(open_model):
    connection = connect_with_values("TIMESTAMPTZ", SCALAR_VALUES["TIMESTAMPTZ"])
    open_model(STATE_MODEL, connection).infer(live=True)
    connection.execute("SET TimeZone = 'Asia/Tokyo'")
    assert select_column(connection, "SELECT copy = x FROM posterior.t JOIN main.t USING (id)") == [True] * 3


def test_status_detects_change_of_case_in_collated_column(open_model):
    connection = connect_with_values("VARCHAR COLLATE nocase", ["a"])
    model = open_model(STATE_MODEL, connection)
    model.infer()
    connection.execute("UPDATE t SET x = 'A'")
    with pytest.raises(PrmdbError, match="values in t have changed"):
        model.status()


def test_ordered_categorical_keeps_order(open_model):
    frame = pd.DataFrame({"id": [1, 2, 3], "x": pd.Categorical(["low", "high", None], ["low", "high"], ordered=True)})
    assert open_model(STATE_MODEL, {"t": frame}).query("max(T.copy)").state.tolist() == [frame.x.max()]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("rule", ["value: x", "observed: x, p: {weights: 1}"])
@pytest.mark.parametrize(("states", "expected"), [("a, A, b", ["a", "A", "b"]), ("a, b", ["a", "a", "b"])])
def test_collated_text_matches_declared_states(open_model, states, expected, rule, executor):
    connection = connect_with_values("VARCHAR COLLATE nocase", ["a", "A", "b"])
    model = f"classes: {{T: {{table: t, attributes: {{v: {{states: [{states}], {rule}}}}}}}}}"
    open_model(model, connection).infer(executor=executor)
    assert select_column(connection, "SELECT v FROM posterior.t ORDER BY id") == expected


def test_init_declares_states_in_enum_order(duckdb_client, run_command, tmp_path):
    duckdb_client.sql("""CREATE TYPE amount AS ENUM ('one', 'few', 'all');
        CREATE TABLE t AS SELECT i AS id, ['one', 'all', 'few'][i % 3 + 1]::amount AS x FROM range(60) AS r(i)""")
    assert run_command("init", "--db", duckdb_client.db, "--out", "first.yaml")[0] == 0
    assert "states: [one, few, all]" in (tmp_path / "first.yaml").read_text()
