"""A password is sent to the server and never appears in output, errors or written files."""

import subprocess
import traceback

import pytest

import prmdb
from fixtures.school import MODEL, TABLES
from prmdb.errors import DatabaseError
from prmdb.model.loader import load_model
from prmdb_sql import address

LOGIN = "reader:s3c%40r%2Fet"


@pytest.fixture
def url(postgres):
    postgres.sql(
        f"{TABLES} GRANT SELECT ON student, exam TO reader; GRANT CREATE ON DATABASE {postgres.name} TO reader"
    )
    return postgres.server.get_url(postgres.name, LOGIN)


@pytest.mark.parametrize(
    ("url_text", "password", "redacted"),
    [
        ("postgresql://ann:s3c%40@db.invalid:5433/shop", "s3c@", "postgresql://ann@db.invalid:5433/shop"),
        ("postgres://ann:s3c@r/e:t #?@db.invalid/shop", "s3c@r/e:t #?", "postgresql://ann@db.invalid/shop"),
        ("postgresql+psycopg://ann:s3c@[2001:db8::1]/shop", "s3c", "postgresql://ann@[2001:db8::1]/shop"),
        ("postgresql:///shop?password=s3c&user=ann", "s3c", "postgresql:///shop?user=ann"),
    ],
)
def test_url_repr_omits_password(url_text, password, redacted):
    parsed = address.parse_url(url_text)
    assert (parsed.keywords.pop("password"), repr(parsed)) == (password, redacted)
    assert address.parse_url(redacted).keywords == parsed.keywords


@pytest.mark.parametrize(
    "url_text",
    ["ann:s3c/shop", "ann:s3c?x=1@db.invalid/shop", "db.invalid/shop?password=a&s3c"],
)
def test_ambiguous_url_error_omits_password(url_text):
    with pytest.raises(DatabaseError) as raised:
        address.parse_url(f"postgresql://{url_text}")
    assert "s3c" not in str(raised.value)


def test_output_results_and_written_models_omit_password(postgres, url, model, run_command, tmp_path):
    model.write_text(f"database: {url}\n{MODEL}")
    command_lines = [
        ["infer", model],
        ["status", model],
        ["infer", model, "--db", url, "--out", "results.duckdb"],
        ["explain", model, "--plan"],
        ["sample", model, "--out", "world.duckdb"],
        ["init", "--db", url, "--out", "first.yaml"],
    ]
    for arguments in command_lines:
        code, output = run_command(*arguments)
        assert code == 0, output
        assert "s3c" not in output
    dump = subprocess.run(
        [postgres.server.bin_directory / "pg_dump", postgres.db], capture_output=True, check=True
    ).stdout
    assert b"posterior.run" in dump
    assert b"s3c" not in dump
    assert [path.name for path in tmp_path.iterdir() if b"s3c" in path.read_bytes()] == [model.name]
    assert load_model(model).text == f'database: "{address.strip_password(url)}"\n{MODEL}'


def test_password_is_read_from_environment(postgres, url, model, monkeypatch):
    loaded_model = prmdb.open(model, db=postgres.server.get_url(postgres.name, "reader"))
    with pytest.raises(DatabaseError, match="PGPASSWORD"):
        loaded_model.check()
    monkeypatch.setenv("PGPASSWORD", "s3c@r/et")
    assert loaded_model.check().rows.tolist() == [2, 2]


def test_connection_error_omits_password(postgres, url, model):
    invalid_urls = [url.replace("%2F", "x"), url.replace(postgres.name, "gone"), f"{url}1", f"{url}&sslmode=maybe"]
    for invalid_url in invalid_urls:
        with pytest.raises(DatabaseError, match="cannot connect") as raised:
            prmdb.open(model, db=invalid_url).check()
        assert "s3c" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("password", ["s3c", "s3c" * 40])
def test_misplaced_url_error_omits_password(sqlite, model, run_command, tmp_path, password):
    sqlite.sql(TABLES)
    url, db = f"postgresql://ann:{password}@/shop?host={tmp_path}", ["--db", sqlite.db]
    (broken := tmp_path / "broken.yaml").write_text(f"database: '{url}\n{MODEL}")
    (misspelt := tmp_path / "misspelt.yaml").write_text(f"classes: {url}")
    command_lines = [
        [url],
        ["check", url],
        ["check", model, url],
        ["check", model, "--threads", url],
        ["check", broken],
        ["check", misspelt],
        ["query", model, url, *db],
        ["infer", model, *db, "--out", url],
        ["sample", model, *db, "--out", url],
        ["whatif", model, url, *db, "--target", "Student[1].smart"],
        ["simulate", model, url, *db],
    ]
    results = [run_command(*arguments) for arguments in command_lines]
    assert all(code for code, _ in results)
    assert [output for _, output in results if "s3c" in output] == []
