"""`infer` and `status` in PostgreSQL, read back with psql."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import prmdb
from fixtures.school import MODEL, TABLES
from prmdb.api import StaleError
from prmdb.errors import DatabaseError, QuestionError, RefusedError
from prmdb_sql.database import Database
from prmdb_sql.errors import OutOfMemoryError

SMART_QUERY = "SELECT id, round(smart_true::numeric, 6) FROM posterior.student ORDER BY id"
EXPECTED_ROWS = [["1", "0.600000"], ["2", "0.400000"]]
OBJECTS_QUERY = (
    "SELECT oid::regclass FROM pg_class WHERE relnamespace::regnamespace::text LIKE 'posterior%' ORDER BY oid"
)
ALL_ATTRIBUTE_FORMS_MODEL = """
classes:
  Student:
    table: student
    attributes:
      smart: {p: 0.4}
      level: {states: [0.5, 1, 2], p: {0.5: 0.2, 1: 0.3, 2: 0.5}}
      passes: {value: count_if(exam.passed)}
      nickname: {value: CASE WHEN smart THEN name END}
  Star: {extends: Student, where: id = 1}
  Exam:
    table: exam
    attributes:
      passed: {p: CASE WHEN student.smart THEN 0.9 ELSE 0.4 END}
      score: {value: CASE WHEN passed THEN id * 1.5 END}
      grade: {states: [a, A, "it's 50% \\\\ $1?"], p: {a: 0.5, A: 0.5}}
  Day:
    sql: >
      SELECT DATE '2026-01-31' AS day, 1.50 AS price, true AS open, 7::HUGEINT AS n, TIMESTAMP '2026-01-31 10:00' AS t
    key: [day, price, open, n, t]
    attributes:
      rain: {p: 1e-200}
  Run: {rows: [{id: 1}]}
"""


@pytest.fixture
def school(postgres):
    postgres.sql(TABLES)
    return postgres


def run_infer(model, school, **options):
    return prmdb.open(model, db=school.db).infer(**options)


def test_restart_after_running_out_of_memory_leaves_no_partial_table(school, model, monkeypatch):
    fetch_batches, errors = Database.fetch_batches, [OutOfMemoryError("DuckDB", "out of memory", "")]

    def fail_once(*arguments):
        yield from fetch_batches(*arguments)
        if errors:
            raise errors.pop()

    run_infer(model, school)
    object_count = len(school.sql(OBJECTS_QUERY))
    monkeypatch.setattr(Database, "fetch_batches", fail_once)
    run_infer(model, school, memory_limit="1GB")
    assert not errors
    assert len(school.sql(OBJECTS_QUERY)) == object_count
    assert school.sql(SMART_QUERY) == EXPECTED_ROWS


def normalize_cell(cell):
    """Convert a cell from psql or DuckDB to a common text form."""
    text = {None: "", "t": "True", "f": "False"}.get(cell, str(cell))
    try:
        return f"{float(text):.9g}"
    except ValueError:
        return text


@pytest.mark.parametrize("options", [{}, {"method": "sample", "tolerance": 0.2}], ids=["exact", "sampled"])
@pytest.mark.parametrize("real", ["", "      height: {p: {normal: 170 + id, sd: 5}}\n"], ids=["discrete", "real"])
def test_views_match_duckdb(school, duckdb_client, model, options, real):
    school.sql("INSERT INTO exam SELECT i, 2, CASE WHEN i > 5 THEN i % 4 > 0 END FROM generate_series(3, 90) AS i")
    model.write_text(ALL_ATTRIBUTE_FORMS_MODEL.replace("  Star:", f"{real}  Star:"))
    result = run_infer(model, school, **options)
    assert result.equals(run_infer(model, school, out=duckdb_client.db, **options))
    for view in set(result.view) - {"posterior.run"}:
        header, *postgres_rows = school.table(f"SELECT * FROM {view}")
        assert header == [row[0] for row in duckdb_client.sql(f"DESCRIBE {view}")]
        duckdb_rows = duckdb_client.sql(f"FROM {view}")
        assert sorted(list(map(normalize_cell, row)) for row in postgres_rows) == sorted(
            list(map(normalize_cell, row)) for row in duckdb_rows
        )
    assert school.table("SELECT * FROM posterior.run")[0] == [
        row[0] for row in duckdb_client.sql("DESCRIBE posterior.run")
    ]
    assert school.sql("SELECT pg_typeof(day), pg_typeof(price) FROM posterior.day") == [["date", "numeric"]]


def test_status(school, model):
    loaded_model = prmdb.open(model, db=school.db)
    with pytest.raises(DatabaseError, match="no stored results"):
        loaded_model.status()
    loaded_model.infer(executor="duckdb")
    assert school.sql(SMART_QUERY) == EXPECTED_ROWS
    school.sql("UPDATE exam SET passed = passed WHERE id = 1")
    assert loaded_model.status().status.tolist() == ["current"]
    school.sql("UPDATE exam SET passed = false WHERE id = 2; DROP VIEW posterior.run")
    with pytest.raises(StaleError, match=r"values in exam have changed; posterior\.run dropped"):
        loaded_model.status()
    loaded_model.infer()
    assert loaded_model.status().status.tolist() == ["current"]


def test_dependent_views_reflect_each_run(school, model):
    run_infer(model, school)
    object_count = len(school.sql(OBJECTS_QUERY))
    school.sql("""
        CREATE VIEW bright AS SELECT * FROM posterior.student WHERE smart;
        CREATE MATERIALIZED VIEW kept AS SELECT m.*, created_at FROM posterior.marginals AS m, posterior.run;
        UPDATE exam SET passed = true""")
    model.write_text(MODEL.replace("      smart:", "      keen: {p: 0.5}\n      smart:"))
    run_infer(model, school)
    assert school.sql("SELECT id FROM bright ORDER BY id") == [["1"], ["2"]]
    assert school.sql("SELECT DISTINCT keen_true FROM posterior.student") == [["0.5"]]
    assert len(school.sql(OBJECTS_QUERY)) == object_count

    model.write_text(MODEL.replace("      smart:", "      keen: {states: [x, y], p: {x: 1}}\n      smart:"))
    assert "keen_before, keen_false, keen_true stay as NULL" in " ".join(run_infer(model, school).attrs["notes"])
    assert school.sql("SELECT DISTINCT keen, keen_true, keen_x FROM posterior.student") == [["x", "", "1"]]

    before = school.sql(OBJECTS_QUERY)
    for text in (MODEL.replace("smart", "wise"), MODEL.replace("Student:", "Pupil:")):
        model.write_text(text)
        with pytest.raises(DatabaseError, match=r"posterior\.student.* would be dropped.* read by bright"):
            run_infer(model, school)
    assert school.sql(OBJECTS_QUERY) == before


def test_grants_persist_after_column_change(school, model):
    run_infer(model, school)
    school.sql("""GRANT USAGE ON SCHEMA posterior TO reader; GRANT SELECT (id, passed) ON posterior.exam TO PUBLIC;
        GRANT SELECT ON student, exam, posterior.student, posterior.run TO reader""")
    model.write_text(MODEL.replace("smart", "wise").replace("      passed:", "      hard: {p: 0.5}\n      passed:"))
    run_infer(model, school)
    assert school.sql("SET ROLE reader; SELECT wise, passed FROM posterior.student JOIN posterior.exam USING (id)")
    reader = prmdb.open(model, db=school.server.get_url(school.name, "reader:s3c%40r%2Fet"))
    assert reader.status().status.tolist() == ["current"]


@pytest.mark.parametrize(
    "user_statement",
    [
        "CREATE TABLE posterior.notes AS SELECT 1",
        "DROP VIEW posterior.exam; CREATE TABLE posterior.exam AS SELECT 1",
        "CREATE OR REPLACE VIEW posterior.student AS SELECT id, true AS smart, 0::float8 AS smart_false,"
        " 1::float8 AS smart_true FROM student",
    ],
)
def test_schema_with_user_objects_is_not_modified(school, model, user_statement):
    run_infer(model, school)
    school.sql(user_statement)
    before = school.sql(OBJECTS_QUERY)
    with pytest.raises(DatabaseError, match="what prmdb did not make"):
        run_infer(model, school)
    assert school.sql(OBJECTS_QUERY) == before


def test_live_reserved_schema_and_other_model_are_rejected(school, model):
    with pytest.raises(RefusedError, match="must be in DuckDB"):
        run_infer(model, school, live=True)
    for schema in ("public", "pg_mine"):
        with pytest.raises(QuestionError, match="`schema`"):
            run_infer(model, school, schema=schema)
    run_infer(model, school)
    (other_model := model.with_name("other.yaml")).write_text(MODEL)
    with pytest.raises(DatabaseError, match="another model"):
        run_infer(other_model, school)


def test_different_model_with_same_file_name_cannot_replace_results(school, model):
    run_infer(model, school)
    (model.parent / "moved").mkdir()
    moved = model.rename(model.parent / "moved" / model.name)
    moved.write_text(MODEL.replace("0.4", "0.5"))
    with pytest.raises(DatabaseError, match="another model"):
        run_infer(moved, school)
    assert school.sql(SMART_QUERY) == EXPECTED_ROWS
    moved.write_text(MODEL)
    run_infer(moved, school)
    assert school.sql("SELECT model FROM posterior.run") == [[str(moved)]]


def test_infer_needs_write_access_only_to_result_schemas(school, model, duckdb_client):
    school.sql("GRANT SELECT ON student, exam TO reader")
    reader = prmdb.open(model, db=school.server.get_url(school.name, "reader:s3c%40r%2Fet"))
    with pytest.raises(DatabaseError, match=r"(?s)permission denied.*out='results.duckdb'"):
        reader.infer()
    reader.infer(out=duckdb_client.db)
    assert reader.status(out=duckdb_client.db).status.tolist() == ["current"]
    school.sql("CREATE SCHEMA posterior AUTHORIZATION reader; CREATE SCHEMA posterior_store AUTHORIZATION reader")
    reader.infer()
    assert school.sql(SMART_QUERY) == EXPECTED_ROWS


def test_locked_full_or_read_only_database_keeps_previous_results(school, model, concurrent_session):
    def assert_infer_fails(message):
        with pytest.raises(DatabaseError, match=message):
            run_infer(model, school)
        assert (school.sql(OBJECTS_QUERY), school.sql(SMART_QUERY)) == (before, EXPECTED_ROWS)

    run_infer(model, school)
    before = school.sql(OBJECTS_QUERY)
    school.sql(f"UPDATE exam SET passed = false; ALTER DATABASE {school.name} SET lock_timeout = 20")
    with concurrent_session("SELECT * FROM posterior.run"):
        assert_infer_fails("locked by another session")
    # Make the server raise disk_full at the last statement of publishing.
    school.sql("""
        CREATE FUNCTION no_room() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE EVENT TRIGGER no_room ON ddl_command_end WHEN TAG IN ('DROP TABLE') EXECUTE FUNCTION no_room()""")
    assert_infer_fails("disk is full")
    school.sql(f"ALTER DATABASE {school.name} SET default_transaction_read_only = on")
    assert_infer_fails("read-only")


def test_concurrent_runs_are_serialized(school, model):
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda _: run_infer(model, school), range(3)))) == 3
    assert (school.sql(SMART_QUERY), len(school.sql(OBJECTS_QUERY))) == (EXPECTED_ROWS, 7)


def test_long_names(school, model):
    long_name = "успеваемость_студента_за_весь_учебный_год"
    model.write_text(
        f"classes: {{{long_name}: {{table: student, attributes: {{{long_name}: {{p: 0.25}}}}}}}}", encoding="utf-8"
    )
    for _ in range(2):
        notes = " ".join(run_infer(model, school, schema=f"{long_name} \"'.").attrs["notes"])
    header, first_row, _ = school.table(f'SELECT * FROM "{long_name}"."{long_name}" ORDER BY id')
    assert first_row == ["1", "f", "0.75", "0.25"]
    assert header[3].endswith("_год_true")
    assert f"{long_name}_true is the column {header[3]}" in notes
    assert school.sql(f'SELECT DISTINCT class, attribute FROM "{long_name}".marginals') == [[long_name, long_name]]
    assert prmdb.open(model, db=school.db).status(schema=f"{long_name} \"'.").status.tolist() == ["current"]
