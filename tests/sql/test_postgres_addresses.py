"""The forms of address that psql accepts, and statement timeouts. All connections go to the private server."""

import pytest

import prmdb
from fixtures.school import MODEL, TABLES
from prmdb.errors import DatabaseError
from prmdb.source.open_source import open_source
from prmdb_sql import address
from prmdb_sql.postgres import server as server_module


@pytest.fixture
def socket_directory(postgres):
    postgres.sql(f"{TABLES} GRANT SELECT ON student, exam TO reader")
    return postgres.server.socket_directory


def test_every_form_of_address_connects(socket_directory, tmp_path, monkeypatch):
    (tmp_path / "services").write_text(f"[school]\nhost={socket_directory}\ndbname=school\nuser=postgres\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setattr(server_module, "_SYSTEM_SOCKET_DIRECTORY", socket_directory)
    encoded_directory = str(socket_directory).replace("/", "%2F")
    addresses = [
        f"host={socket_directory} dbname=school user=postgres",
        rf" user = reader password='s3c\@r/et'  dbname=school host='{socket_directory}' application_name='a \'b\' & c'",
        f"host={tmp_path},{socket_directory} port=5432,5432 dbname=school user=postgres target_session_attrs=any",
        "service=school",
        "postgresql:///?service=school",
        f"postgres://postgres@{encoded_directory}:1,{encoded_directory}:5432/school?application_name=ann@home",
        f"postgresql://postgres@{encoded_directory}/school?options=-c%20work_mem%3D8MB",
    ]
    for text in addresses:
        with open_source(text) as source:
            assert source.list_table_names() == ["exam", "student"], text
            assert "s3c" not in source.description
            expected = {key: value for key, value in source.address.keywords.items() if key != "password"}
            assert address.parse_address(source.description).keywords == expected


def test_address_without_host_uses_system_socket_directory(socket_directory, monkeypatch):
    monkeypatch.setattr(server_module, "_SYSTEM_SOCKET_DIRECTORY", socket_directory)
    connection_strings = []
    monkeypatch.setattr(server_module.postgresql, "connect", lambda text, **_: connection_strings.append(text))
    server_module._open_connection(address.parse_address("postgresql:///school"))
    assert f"host='{socket_directory}'" in connection_strings[0]


def test_written_models_omit_password_of_connection_string(socket_directory, model, run_command, tmp_path):
    text = f"host={socket_directory} dbname=school user=reader password=s3c@r/et"
    assert run_command("init", "--db", text, "--out", "first.yaml")[0] == 0
    model.write_text(f"database: {text}\n{MODEL}".replace("smart: {", "smart: {parents: [], "))
    for arguments in (["--db", text], []):
        code, output = run_command("learn", model, *arguments, "--out", "fitted.yaml")
        assert code == 0, output
        assert "s3c" not in output + (tmp_path / "fitted.yaml").read_text() + (tmp_path / "first.yaml").read_text()
    assert "s3c" not in run_command("check", text)[1]


@pytest.mark.parametrize("text", ["dbname=school password=two s3c", "dbname=school password='s3c"])
def test_invalid_connection_string_omits_password(text):
    with pytest.raises(DatabaseError, match="keyword=value") as raised:
        address.parse_address(text)
    assert "s3c" not in str(raised.value)


def test_partition_directory_is_not_an_address(tmp_path):
    (tmp_path / "user=7").mkdir()
    assert not address.is_postgres_address("user=7/*.csv", tmp_path)


@pytest.mark.parametrize("fast_row_count", [0, 5000])
def test_statement_timeout_is_named(postgres, model, fast_row_count):
    postgres.sql(
        "CREATE VIEW slow AS SELECT id, repeat('x', 100) AS name, pg_sleep(CASE WHEN id > "
        f"{fast_row_count} THEN 60 ELSE 0 END)::text AS delay FROM generate_series(1, 6000) id;"
        "ALTER DATABASE school SET statement_timeout = '300ms'"
    )
    model.write_text("classes: {Slow: {table: slow, attributes: {ok: {p: 0.5}}}}")
    with pytest.raises(DatabaseError, match=r"statement timeout of 0\.3 s expired") as raised:
        prmdb.open(model, db=postgres.db).check()
    assert "statement_timeout" in raised.value.fix
