"""Reading PostgreSQL: keys, schemas, types, privileges and snapshots."""

import pytest

import prmdb
from fixtures.school import TABLES, fetch_rows, read_column
from prmdb.errors import DatabaseError, DataError
from prmdb.source.open_source import open_source
from prmdb.source.tables import ForeignKey

READER = "reader:s3c%40r%2Fet"


def test_select_only_role_reads_keys_and_schemas(postgres):
    postgres.sql("""
        CREATE SCHEMA "my cup";
        CREATE TABLE "my cup".game (a INT, b INT, PRIMARY KEY (b, a)) PARTITION BY LIST (a);
        CREATE TABLE "my cup".rest PARTITION OF "my cup".game DEFAULT;
        CREATE TABLE bet (id INT PRIMARY KEY, x INT, y INT, FOREIGN KEY (y, x) REFERENCES "my cup".game (a, b));
        CREATE TABLE "Bet" (n INT, "N" INT PRIMARY KEY);
        CREATE TABLE "my cup.game" (x INT);
        INSERT INTO "my cup".game VALUES (1, 2);
        CREATE MATERIALIZED VIEW kept AS SELECT * FROM "my cup".game;
        GRANT USAGE ON SCHEMA "my cup" TO reader; GRANT SELECT ON ALL TABLES IN SCHEMA public, "my cup" TO reader;
        CREATE TABLE hidden (x INT);
        CREATE TABLE staff (id INT PRIMARY KEY, pay INT); GRANT SELECT (id) ON staff TO reader;
    """)
    with open_source(postgres.server.get_url(postgres.name, READER)) as source:
        game = f"{postgres.name}.my cup.game"
        assert source.list_table_names() == ["Bet", "bet", "kept", "my cup.game", "staff", game]
        assert source.get_table("PUBLIC.bet").foreign_keys == (ForeignKey(("y", "x"), game, ("a", "b")),)
        assert source.get_table('"my cup"."game"').primary_key == ("b", "a")
        assert fetch_rows(source, game) == fetch_rows(source, "kept") == [(1, 2)]
        assert (list(source.get_table("Bet").columns), list(source.get_table("staff").columns)) == (
            ["n_2", "N"],
            ["id"],
        )
        with pytest.raises(DataError, match="table hidden: permission denied"):
            source.get_table("hidden")


TYPES = [
    ("numeric(10, 2)", ["0.99", None], "DECIMAL(10,2)", None),
    ("numeric(12)", ["123456789012"], "BIGINT", None),
    ("numeric", ["-0.125", "100.500"], "DECIMAL(18,3)", None),
    ("numeric", ["1" * 30], "HUGEINT", None),
    ("numeric", ["1" * 50], "VARCHAR", None),
    ("numeric(4, 1)", ["NaN", "1.5"], "DOUBLE", ["nan", "1.5"]),
    ("money", ["12.34"], "DECIMAL(18,2)", None),
    ("real", ["0.1", "-inf"], "FLOAT", None),
    ("char(5)", ["ab"], "VARCHAR", None),
    ("mood", ["sad", None], "ENUM('sad')", None),
    ("timetz", ["10:30:00+02"], "TIME WITH TIME ZONE", None),
    ("date[]", ["{2021-04-03,infinity}"], "DATE[]", ["[2021-04-03, infinity]"]),
    ("percent", ["12.5"], "DECIMAL(4,1)", None),
    ("date", ["2021-04-03", "infinity", "0044-03-15 BC"], "DATE", ["2021-04-03", "infinity", "0044-03-15 (BC)"]),
    ("timestamp(3)", ["0044-03-15 10:00:00 BC", "-infinity"], "TIMESTAMP", ["0044-03-15 (BC) 10:00:00", "-infinity"]),
    ("time", ["10:30:00.25"], "TIME", None),
    ("interval", ["1 month 2 days 03:00:00"], "INTERVAL", None),
    ("uuid", ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"], "UUID", None),
    ("bytea", [r"\x00"], "BLOB", None),
    ("jsonb", ['{"a": 1}'], "VARCHAR", None),
    ("inet", ["192.0.2.0/24"], "VARCHAR", None),
    ("int[]", ["{1,NULL}", "{}", None], "INTEGER[]", ["[1, NULL]", "[]", None]),
    ("text[]", ['{"a,b",NULL,"NULL"}'], "VARCHAR[]", ["['a,b', NULL, 'NULL']"]),
    ("int[]", ["{{1,2},{3,4}}"], "VARCHAR", ["[[1,2],[3,4]]"]),
]


def test_every_type_keeps_its_values(postgres):
    script = f"""ALTER DATABASE {postgres.name} SET DateStyle = 'German';
        CREATE TYPE mood AS ENUM ('sad'); CREATE DOMAIN share AS numeric(4, 1); CREATE DOMAIN percent AS share;
        CREATE TABLE zoned AS SELECT TIMESTAMPTZ '2021-04-03 10:00+02' AS x; CREATE TABLE empty (x numeric, y date);"""
    for index, (declared, values, _, _) in enumerate(TYPES):
        cells = ", ".join("(NULL)" if value is None else f"('{value}')" for value in values)
        script += f"CREATE TABLE t{index} (x {declared}); INSERT INTO t{index} VALUES {cells};"
    postgres.sql(script)
    actual = [read_column(postgres.db, f"t{index}") for index in range(len(TYPES))]
    assert actual == [(sql_type, texts or values) for _, values, sql_type, texts in TYPES]
    assert read_column(postgres.db, "empty") == ("BIGINT", [])
    assert read_column(postgres.db, "zoned")[0] == "TIMESTAMP WITH TIME ZONE"


def test_failing_or_writing_view_leaves_source_usable(postgres):
    postgres.sql(f"""{TABLES}
        CREATE VIEW late AS SELECT 1 / (1500000 - i) AS x, repeat('x', 20) FROM generate_series(1, 1500000) AS i;
        CREATE SEQUENCE tickets; CREATE VIEW ticket AS SELECT nextval('tickets')""")
    with open_source(postgres.db) as source:
        with pytest.raises(DataError, match="table late: division by zero"):
            source.get_table("late")
        with pytest.raises(DataError, match=r"table ticket: .*read-only"):
            source.get_table("ticket")
        assert len(fetch_rows(source, "exam")) == 2


def test_all_tables_come_from_one_snapshot(postgres):
    postgres.sql(f"{TABLES} CREATE TABLE a AS SELECT 1 AS x; CREATE TABLE b AS SELECT 1 AS x")
    with open_source(postgres.db) as source:
        assert len(fetch_rows(source, "student")) == 2
        postgres.sql("""INSERT INTO student VALUES (3, 'Cy'); INSERT INTO exam VALUES (3, 3, true);
            TRUNCATE a; INSERT INTO a VALUES (2); ALTER TABLE b RENAME TO old; CREATE TABLE b AS SELECT 2 AS x""")
        for name in "ab":
            with pytest.raises(DatabaseError, match=f"the table {name} was truncated or replaced"):
                source.get_table(name)
        assert len(fetch_rows(source, "exam")) == 2


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("ALTER TABLE student ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON student USING (id = 1)", "points at 2"),
        ("CREATE TABLE guest () INHERITS (student); INSERT INTO guest VALUES (1, 'Al')", "1 is repeated"),
    ],
)
def test_key_violations_in_visible_rows_are_reported(postgres, model, setup, message):
    postgres.sql(f"{TABLES} GRANT SELECT ON student, exam TO reader; {setup}")
    with pytest.raises(DataError, match=message):
        prmdb.open(model, db=postgres.server.get_url(postgres.name, READER)).query("Exam.passed")


def test_locked_table_raises_database_error(postgres, model, concurrent_session):
    postgres.sql(f"{TABLES} ALTER DATABASE {postgres.name} SET lock_timeout = 20")
    with concurrent_session("LOCK student"), pytest.raises(DatabaseError, match="locked by another session"):
        prmdb.open(model, db=postgres.db).check()


def test_lost_connection_raises_database_error(postgres):
    postgres.sql(TABLES)
    with open_source(postgres.db) as source:
        postgres.sql("""SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
            WHERE datname = current_database() AND application_name = 'prmdb'""")
        with pytest.raises(DatabaseError, match="connection"):
            source.get_table("exam")
