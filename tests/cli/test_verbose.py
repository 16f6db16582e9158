"""`--verbose` and the statement log."""

import logging
import re
import sqlite3
from contextlib import closing

import pytest

from prmdb_sql import build
from prmdb_sql.connect import open_memory_database
from prmdb_sql.errors import StatementError


def test_verbose_logs_statements_on_stderr_for_one_command_only(prmdb, lawns):
    verbose = prmdb("query", lawns, "Lawn.rain", "--verbose")
    quiet = prmdb("query", lawns, "Lawn.rain")
    assert (verbose.code, verbose.out) == (0, quiet.out)
    assert re.search(r"^\[DuckDB \d+\.\d ms\] .*lawn\.csv", verbose.err, re.MULTILINE)
    assert "DuckDB" not in quiet.err
    assert not logging.getLogger("prmdb").handlers


def test_verbose_logs_sqlite_statements(prmdb, lawns):
    with closing(sqlite3.connect("lawns.sqlite")) as connection:
        connection.executescript("CREATE TABLE lawn (id INTEGER, wet BOOLEAN); INSERT INTO lawn VALUES (1, true)")
    result = prmdb("query", lawns, "Lawn.rain", "--db", "lawns.sqlite", "--verbose")
    assert result.code == 0
    assert re.search(r'^\[SQLite \d+\.\d ms\] SELECT .* FROM "lawn"', result.err, re.MULTILINE)


def test_verbose_escapes_control_characters(prmdb, lawns):
    result = prmdb("query", lawns, "Lawn.rain", "--where", "CAST(size AS TEXT) <> '\x1b[2J'", "--verbose")
    assert "\\x1b[2J" in result.err
    assert "\x1b" not in result.err


def test_statement_is_logged_once_with_password_masked(caplog):
    query = build.select({"url": build.literal("postgresql://ann:secret@localhost/shop")})
    with open_memory_database() as database, caplog.at_level(logging.DEBUG, "prmdb"):
        database.fetch_rows(query)
    (message,) = caplog.messages
    assert "postgresql://ann:***@localhost/shop" in message


def test_failed_statement_is_logged(caplog):
    with open_memory_database() as database, caplog.at_level(logging.DEBUG, "prmdb"), pytest.raises(StatementError):
        database.fetch_rows(build.select({}, build.table("absent"), star=True))
    (message,) = caplog.messages
    assert re.fullmatch(r'\[DuckDB \d+\.\d ms, failed\] SELECT .* FROM "absent".*', message)
