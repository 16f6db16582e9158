"""Results in PostgreSQL are never readable by a role that cannot read their source."""

import pytest

import prmdb
from fixtures.school import MODEL, TABLES

DEFAULT_PRIVILEGES = """
    ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO {0}; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {0};
"""
READ_SOURCE = "GRANT SELECT ON student, exam TO reader;"
ROW_SECURITY = "ALTER TABLE exam ENABLE ROW LEVEL SECURITY; CREATE POLICY first ON exam USING (id = 1);"
AS_VIEW = "ALTER TABLE exam RENAME TO stored; CREATE VIEW exam {} AS SELECT * FROM stored {};"
VIEW_MODEL = MODEL.replace("table: exam", "table: exam\n    references: {student: {to: Student, via: student_id}}")
READABLE = """
    SELECT relname FROM pg_class WHERE relnamespace::regnamespace::text LIKE 'posterior%'
        AND has_any_column_privilege('reader', oid, 'SELECT')
"""


@pytest.fixture
def school(postgres, model):
    model.write_text(VIEW_MODEL)
    postgres.sql(TABLES + "CREATE ROLE staff; CREATE ROLE clerk IN ROLE staff; GRANT staff TO reader")
    yield postgres
    postgres.sql("DROP OWNED BY reader, staff, clerk; DROP ROLE staff, clerk; REVOKE pg_read_all_data FROM reader;")
    postgres.sql(DEFAULT_PRIVILEGES.format("PUBLIC").replace("GRANT", "REVOKE").replace(" TO ", " FROM "))


@pytest.mark.parametrize(
    ("setup", "grantee", "is_readable"),
    [
        (READ_SOURCE, "reader", True),
        (READ_SOURCE, "staff", True),
        (READ_SOURCE, "PUBLIC", True),
        ("GRANT SELECT ON student TO reader", "PUBLIC", False),
        ("GRANT SELECT ON student TO reader; GRANT SELECT (id, student_id) ON exam TO reader", "staff", False),
        (READ_SOURCE + ROW_SECURITY, "reader", False),
        (AS_VIEW.format("", "") + READ_SOURCE, "reader", True),
        (AS_VIEW.format("WITH (security_invoker = on)", "") + READ_SOURCE, "reader", False),
        (AS_VIEW.format("", "WHERE current_user <> 'reader'") + READ_SOURCE, "reader", False),
        (ROW_SECURITY + AS_VIEW.format("", "") + READ_SOURCE, "PUBLIC", False),
    ],
)
def test_default_privileges_apply_only_to_readers_of_the_source(school, model, setup, is_readable, grantee):
    school.sql(f"{setup}; {DEFAULT_PRIVILEGES.format(grantee)}")
    prmdb.open(model, db=school.db).infer()
    assert bool(school.sql(READABLE)) == is_readable
    assert not school.sql(READABLE.replace("reader", "clerk"))


@pytest.mark.parametrize("changes_columns", [False, True])
def test_refresh_revokes_grants_once_the_source_is_protected(school, model, changes_columns):
    prmdb.open(model, db=school.db).infer()
    school.sql("GRANT SELECT ON posterior.exam TO reader; GRANT SELECT (id) ON posterior.student TO reader")
    school.sql(READ_SOURCE + ROW_SECURITY)
    model.write_text(VIEW_MODEL.replace("smart", "wise" if changes_columns else "smart"))
    notes = prmdb.open(model, db=school.db).infer().attrs["notes"]
    assert not school.sql(READABLE)
    assert any(note.endswith("source: reader.") for note in notes)


def test_irrevocable_access_is_refused(school, model):
    school.sql(ROW_SECURITY + "GRANT pg_read_all_data TO reader")
    with pytest.raises(prmdb.DatabaseError, match="would be readable by reader"):
        prmdb.open(model, db=school.db).infer()
    assert not school.sql(READABLE)


def test_overwrite_replaces_a_redefined_view(school, model):
    prmdb.open(model, db=school.db).infer()
    school.sql("DROP VIEW posterior.student; CREATE VIEW posterior.student AS SELECT name FROM student")
    prmdb.open(model, db=school.db).infer(overwrite=True)
    assert school.sql("SELECT round(smart_true::numeric, 2) FROM posterior.student WHERE id = 1") == [["0.60"]]
