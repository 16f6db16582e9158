"""servers: the `grades` job with its tables in PostgreSQL, and in SQLite.

The tables are loaded first, with their keys, untimed. The server is a private one with its default settings, on the
same machine. prmdb publishes into PostgreSQL, and from SQLite into a new DuckDB file.

The baseline is prmdb on the same tables in DuckDB, plus the least that the driver must do. For PostgreSQL, ADBC fetches
both tables as Arrow, then ingests each key with its probabilities and commits. For SQLite, Python's sqlite3 fetches
both tables, and writes nothing. Each side's time is the median of three, and the answers must agree to rounding.
"""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

import prmdb
from benchmarks import generated, private_postgres, prmdb_side
from benchmarks.clock import Clock
from benchmarks.workload import Answers, Comparison, Job, Side, Workload, allow_slowdown
from benchmarks.workloads.grades import CHECKED_STATES

REPEAT_COUNT = 3
TABLES = {
    "student": "id INTEGER PRIMARY KEY",
    "registration": "id INTEGER PRIMARY KEY, student_id INTEGER NOT NULL REFERENCES student, grade TEXT",
}
# The columns of each class's view, for the attributes that are checked.
RESULT_COLUMNS = {
    "student": {"Student.smart": ["smart_true"]},
    "registration": {
        "Registration.understands": ["understands_true"],
        "Registration.grade": ["grade_C", "grade_B", "grade_A"],
    },
}


def _fetch_arrow_table(db: Path, query: str) -> Any:
    with duckdb.connect(db, read_only=True) as connection:
        return connection.sql(query).to_arrow_table()


def _connect_postgres(url: str) -> Any:
    from adbc_driver_postgresql import dbapi

    return dbapi.connect(url)


@contextmanager
def load_into_postgres(job: Job) -> Iterator[str]:
    with private_postgres.run_server() as server:
        with _connect_postgres(server.get_url()) as connection, connection.cursor() as cursor:
            connection.adbc_connection.set_autocommit(True)
            for name, columns in TABLES.items():
                cursor.execute(f"CREATE TABLE {name} ({columns})")
                cursor.adbc_ingest(name, _fetch_arrow_table(job.db, f"FROM {name}"), mode="append")
            # Otherwise the first timed read would include deferred work from the load.
            cursor.executemany("VACUUM ANALYZE", None)
            cursor.executemany("CHECKPOINT", None)
        yield server.get_url()


def load_into_sqlite(job: Job) -> Path:
    path = job.get_temp_path("grades.sqlite")
    if not path.exists():
        with closing(sqlite3.connect(path)) as connection, connection, duckdb.connect(job.db, read_only=True) as source:
            for name, columns in TABLES.items():
                rows = source.execute(f"FROM {name}").fetchall()
                connection.execute(f"CREATE TABLE {name} ({columns})")
                connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", rows)
    return path


def _build_results_query(name: str) -> str:
    columns = ", ".join(
        f'"{column}"' for attribute_columns in RESULT_COLUMNS[name].values() for column in attribute_columns
    )
    return f"SELECT id, {columns} FROM posterior.{name} ORDER BY id"


def _run_infer(job: Job, db: Path | str, out: Path | None = None) -> None:
    prmdb.open(job.model, db=db).infer(out=out, method="exact")


def _copy_database(job: Job) -> Path:
    return Path(shutil.copy(job.db, job.get_temp_path("copy.duckdb")))


def infer_from_postgres(job: Job, clock: Clock) -> Answers:
    with load_into_postgres(job) as url:
        for _ in range(REPEAT_COUNT):
            with clock.measure_run():
                _run_infer(job, url)
        probabilities = {}
        with _connect_postgres(url) as connection, connection.cursor() as cursor:
            for name, attributes in RESULT_COLUMNS.items():
                frame = cursor.execute(_build_results_query(name)).fetch_df()
                probabilities |= {
                    attribute: frame[columns].squeeze(axis=1).to_numpy() for attribute, columns in attributes.items()
                }
    return Answers(probabilities)


def run_postgres_baseline(job: Job, clock: Clock) -> Answers:
    _run_infer(job, copy := _copy_database(job))
    results = {name: _fetch_arrow_table(copy, _build_results_query(name)) for name in RESULT_COLUMNS}
    with load_into_postgres(job) as url:
        for run_index in range(REPEAT_COUNT):
            copy = _copy_database(job)
            with clock.measure_run(), _connect_postgres(url) as connection, connection.cursor() as cursor:
                for name in TABLES:
                    cursor.execute(f"SELECT * FROM {name}").fetch_arrow_table()
                _run_infer(job, copy)
                for name, rows in results.items():
                    cursor.adbc_ingest(f"{name}_{run_index}", rows)
                connection.commit()
    return prmdb_side.read_marginals(copy, CHECKED_STATES)


def infer_from_sqlite(job: Job, clock: Clock) -> Answers:
    path, out = load_into_sqlite(job), job.get_temp_path("results.duckdb")
    for _ in range(REPEAT_COUNT):
        out.unlink(missing_ok=True)
        with clock.measure_run():
            _run_infer(job, path, out)
    return prmdb_side.read_marginals(out, CHECKED_STATES)


def run_sqlite_baseline(job: Job, clock: Clock) -> Answers:
    path = load_into_sqlite(job)
    for _ in range(REPEAT_COUNT):
        copy = _copy_database(job)
        with clock.measure_run(), closing(sqlite3.connect(path)) as connection:
            for name in TABLES:
                connection.execute(f"SELECT * FROM {name}").fetchall()
            _run_infer(job, copy)
    return prmdb_side.read_marginals(copy, CHECKED_STATES)


COMPARISONS = (
    Comparison(
        Side("prmdb, PostgreSQL", infer_from_postgres),
        Side("DuckDB, plus ADBC's read and write", run_postgres_baseline),
        allow_slowdown(1.5),
    ),
    Comparison(
        Side("prmdb, SQLite", infer_from_sqlite),
        Side("DuckDB, plus sqlite3's read", run_sqlite_baseline),
        allow_slowdown(1.5),
    ),
)
WORKLOADS = [
    Workload(20, "servers", partial(generated.prepare_grades, student_count=100_000), COMPARISONS, max_seeds=1)
]
