"""`--verbose` on PostgreSQL."""

import re

from fixtures.school import TABLES


def test_verbose_logs_postgres_statements_without_password(postgres, model, run_command):
    postgres.sql(f"{TABLES}; GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
    url = postgres.server.get_url(postgres.name, "reader:s3c%40r%2Fet")
    code, output = run_command("query", model, "Student.smart", "--db", url, "--verbose")
    assert code == 0
    assert re.search(r'^\[PostgreSQL \d+\.\d ms\] SELECT .*"exam"', output, re.MULTILINE)
    assert "s3c" not in output
