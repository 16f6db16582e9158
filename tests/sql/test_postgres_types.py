"""PostgreSQL's types through inference and back into its views. Each expected value comes from PostgreSQL itself."""

import pytest

import prmdb
from prmdb.errors import DataError

TYPE_DEFINITIONS = """
    CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'happy'); ALTER TYPE mood ADD VALUE 'so''so' AFTER 'sad';
    CREATE DOMAIN feeling AS mood; CREATE DOMAIN email AS citext; CREATE DOMAIN share AS numeric(4, 1);
    CREATE COLLATION case_blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    CREATE COLLATION accent_blind (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
"""
VALUES = {
    "mood": ["happy", "sad", "so'so"],
    "feeling": ["happy", "sad", "so'so"],
    "citext": ["b", "C", "a"],
    "email": ["b", "C", "a"],
    "text COLLATE case_blind": ["b", "C", "a"],
    "char(4)": ["b", "ab", "c"],
    "varchar(4)": ["b", "ab", "c"],
    "share": ["10.5", "9", "-1"],
    "numeric": ["100000000000000000000.1", "100000000000000000000.2", "9"],
    "smallint": ["10", "9", "-1"],
    "real": ["0.1", "10", "9"],
    "date": ["infinity", "0044-03-15 BC", "2024-01-01"],
    "timestamptz": ["2024-11-03 01:10-05", "2024-11-03 01:50-04", "-infinity"],
    "time": ["10:00", "09:00:00.5", "24:00"],
    "timetz": ["10:00+05", "09:00+00", "08:00-03"],
    "interval": ["1 month", "31 days", "-2 hours"],
    "bytea": [r"\xff00", r"\x61", r"\x5c"],
    "uuid": [f"{digit}0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11" for digit in "f08"],
}
KEY_ONLY_VALUES = {"inet": ["192.0.2.1", "192.0.2.0/24"], "money": ["1.5", "10"], "integer[]": ["{1,2}", "{}"]}


def create_tables(postgres, values_by_type):
    """Create the table t0, t1, ... (id, x) for each type, with x as its primary key."""
    script = TYPE_DEFINITIONS
    for index, (sql_type, values) in enumerate(values_by_type.items()):
        rows = ", ".join(f"({row_id}, $${value}$$)" for row_id, value in enumerate(values, 1))
        script += f"CREATE TABLE t{index} (id INT, x {sql_type} PRIMARY KEY); INSERT INTO t{index} VALUES {rows};"
    postgres.sql(script)


def open_model(model, postgres, table_count, attributes):
    classes = (f"  T{index}: {{table: t{index}, attributes: {attributes}}}\n" for index in range(table_count))
    model.write_text(f"classes:\n{''.join(classes)}")
    return prmdb.open(model, db=postgres.db)


def test_states_keep_order(postgres, model):
    create_tables(postgres, VALUES)
    loaded_model = open_model(model, postgres, len(VALUES), "{copy: {value: x}}")
    names = [f"T{index}" for index in range(len(VALUES))]
    actual = loaded_model.query(
        *(f"sum({name}.id) FILTER (WHERE {name}.copy = max({name}.copy))" for name in names)
    ).state
    (expected,) = postgres.sql(
        f"SELECT {', '.join(f'(SELECT id FROM {name} ORDER BY x DESC LIMIT 1)' for name in names)}"
    )
    assert dict(zip(VALUES, actual, strict=True)) == dict(zip(VALUES, expected, strict=True))


def test_published_keys_have_source_types(postgres, model):
    create_tables(postgres, values_by_type := VALUES | KEY_ONLY_VALUES)
    loaded_model = open_model(model, postgres, len(values_by_type), "{u: {p: id / 10}}")
    for _ in range(2):
        loaded_model.infer()
    base_types = {"feeling": "mood", "email": "citext", "share": "numeric", "text COLLATE case_blind": "text"}
    for index, (sql_type, values) in enumerate(values_by_type.items()):
        has_type = f"pg_typeof(p.x) = '{base_types.get(sql_type, sql_type)}'::regtype"
        # PostgreSQL has no = for a domain over an enum.
        key = "t.x::mood" if sql_type == "feeling" else "t.x"
        joined = f"posterior.t{index} AS p JOIN public.t{index} AS t ON p.x = {key}"
        count = postgres.sql(f"SELECT count(*) FROM {joined} WHERE {has_type} AND abs(u_true - id / 10.0) < 1e-9")
        assert count == [[str(len(values))]], sql_type


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
def test_enum_compares_with_literal_in_enum_order(postgres, model, executor):
    create_tables(postgres, {"mood": VALUES["mood"]})
    attributes = "{copy: {value: x}, a: {value: x > 'sad'}, b: {value: copy < 'happy'}, c: {value: max(T0.x) > 'sad'}}"
    open_model(model, postgres, 1, attributes).infer(executor=executor)
    expected = postgres.sql("SELECT x, x > 'sad', x < 'happy', max(x) OVER () > 'sad' FROM t0 ORDER BY x")
    assert postgres.sql("SELECT copy, a, b, c FROM posterior.t0 WHERE copy = x ORDER BY copy") == expected


def test_learn_with_enum_parent(postgres, model, tmp_path):
    postgres.sql(f"""{TYPE_DEFINITIONS} CREATE TABLE t0 AS
        SELECT i AS id, (ARRAY['sad', 'happy']::mood[])[i % 2 + 1] AS x, i % 2 = 1 AS y
        FROM generate_series(1, 200) AS i""")
    open_model(model, postgres, 1, "{y: {parents: [x]}}").learn(out=tmp_path / "fitted.yaml")
    result = prmdb.open(tmp_path / "fitted.yaml", db=postgres.db).query("T0[1].y", forget=["T0[1].y"])
    assert result.probability.iloc[-1] > 0.95


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
@pytest.mark.parametrize("sql_type", ["citext", "email", "text COLLATE case_blind", "text COLLATE accent_blind"])
def test_case_insensitive_equality_and_foreign_key(postgres, model, sql_type, executor):
    postgres.sql(f"""{TYPE_DEFINITIONS}
        CREATE TABLE student (id {sql_type} PRIMARY KEY);
        CREATE TABLE exam (id INT PRIMARY KEY, student_id {sql_type} REFERENCES student, passed BOOLEAN);
        INSERT INTO student VALUES ('Léa'); INSERT INTO exam VALUES (1, 'léa', true), (2, 'LéA', true)""")
    loaded_model = prmdb.open(model, db=postgres.db)
    expected = 0.4 * 0.9**2 / (0.4 * 0.9**2 + 0.6 * 0.4**2)
    assert loaded_model.query("Student.smart", executor=executor).probability.tolist() == pytest.approx(
        [1 - expected, expected]
    )
    for name in ("léA", "lea"):
        (count,) = postgres.sql(f"SELECT count(*) FROM exam WHERE student_id = '{name}'")
        assert loaded_model.query(f"count_if(Exam.student_id = '{name}')").state.tolist() == count


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kathmandu", "UTC+3", "<+0530>-05:30", "-7", "EST5EDT"])
def test_session_time_zone_applies(postgres, model, zone):
    postgres.sql(f"""ALTER DATABASE {postgres.name} SET TimeZone = '{zone}';
        CREATE TABLE t0 AS SELECT 1 AS id, TIMESTAMPTZ '2024-07-01 01:00+00' AS x""")
    result = open_model(model, postgres, 1, "{copy: {value: x}}").query("T0[1].copy::TIMESTAMP", "T0[1].x::DATE")
    assert [result.state.tolist()] == postgres.sql("SELECT x::TIMESTAMP, x::DATE FROM t0")


def test_unknown_time_zone_is_refused_only_for_timestamptz(postgres, model):
    postgres.sql(f"""ALTER DATABASE {postgres.name} SET TimeZone = 'AAA3BBB,M3.2.0,M11.1.0';
        CREATE TABLE t0 AS SELECT 1 AS id; CREATE TABLE t1 AS SELECT 1 AS id, now() AS x""")
    assert open_model(model, postgres, 1, "{u: {p: 0.5}}").query("T0[1].u").probability.tolist() == [0.5, 0.5]
    with pytest.raises(DataError, match="does not know the session's time zone"):
        open_model(model, postgres, 2, "{u: {p: 0.5}}").query("T1[1].u")
