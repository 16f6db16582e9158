import duckdb
import pytest

import prmdb
from prmdb.source.open_source import open_source
from prmdb_datasets import grades, league, printers, university

GENERATORS = [grades, league, printers, university]


def fetch_rows(path, query):
    with duckdb.connect(path, read_only=True) as connection:
        return connection.sql(query).fetchall()


def read_tables(path):
    return {name: fetch_rows(path, f"FROM {name}") for (name,) in fetch_rows(path, "SHOW TABLES")}


@pytest.mark.parametrize("generator", GENERATORS)
def test_seed_determines_data(tmp_path, generator):
    first, same_seed, other_seed = (
        read_tables(generator.generate(tmp_path / f"{n}.duckdb", seed=n // 2)) for n in range(3)
    )
    assert first == same_seed
    assert first != other_seed


@pytest.mark.parametrize(("generator", "foreign_keys"), [(grades, 1), (league, 2), (printers, 3), (university, 4)])
def test_keys_are_declared(tmp_path, generator, foreign_keys):
    path = generator.generate(tmp_path / "data.duckdb")
    with open_source(path) as source:
        tables = list(map(source.get_table, source.list_table_names()))
    assert all(table.primary_key for table in tables)
    assert sum(len(table.foreign_keys) for table in tables) == foreign_keys


@pytest.mark.parametrize("generator", GENERATORS)
def test_generated_tables_pass_model_check(tmp_path, generator):
    path = generator.generate(tmp_path / "data.duckdb")
    summary = prmdb.open(generator.MODEL, db=path).check()
    assert summary["rows"].sum() == sum(map(len, read_tables(path).values()))


def test_existing_file_is_not_overwritten(tmp_path):
    path = tmp_path / "mine.duckdb"
    path.write_text("mine")
    with pytest.raises(prmdb.DataError, match="already"):
        grades.generate(path)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    "invalid_arguments", [{"rooms": 0}, {"printers": -1}, {"computers": 1.5}, {"seen": 10}, {"seed": -1}]
)
def test_invalid_argument_error_names_parameter(tmp_path, invalid_arguments):
    with pytest.raises(prmdb.QuestionError, match=next(iter(invalid_arguments))):
        printers.generate(tmp_path / "data.duckdb", **invalid_arguments)


def test_printer_frequencies_match_model(tmp_path):
    path = printers.generate(tmp_path / "data.duckdb", rooms=10_000, printers=3, computers=4, seen=0.5)
    assert fetch_rows(path, "SELECT DISTINCT count(*) FROM printer GROUP BY room_id") == [(3,)]
    assert fetch_rows(path, "SELECT DISTINCT count(*) FROM computer GROUP BY room_id") == [(4,)]
    no_printer = 0.8**3
    can_print = (1 - no_printer) * (0.9 * 0.95 + 0.1 * 0.02) + no_printer * (0.9 * 0.05 + 0.1 * 0.01)
    (fractions,) = fetch_rows(path, "SELECT count(can_print) / count(*), avg(can_print::INT) FROM computer")
    assert fractions == pytest.approx((0.5, can_print), abs=0.02)


def test_grade_frequencies_match_model(tmp_path):
    path = grades.generate(tmp_path / "data.duckdb", students=10_000, registrations=3, seen=0.5)
    understands = 0.4 * 0.85 + 0.6 * 0.3
    (fractions,) = fetch_rows(path, "SELECT count(grade) / count(*), avg((grade = 'A')::INT) FROM registration")
    assert fractions == pytest.approx((0.5, understands * 0.7 + (1 - understands) * 0.1), abs=0.02)


@pytest.mark.parametrize("teams", [2, 5, 20, 23])
def test_league_is_a_double_round_robin(tmp_path, teams):
    path = league.generate(tmp_path / "data.duckdb", teams=teams)
    rounds = 2 * (teams - 1 + teams % 2)
    assert fetch_rows(path, "SELECT count(*), max(round) FROM game WHERE home <> away") == [
        (teams * (teams - 1), rounds)
    ]
    sides = "SELECT round, unnest([home, away]) AS team FROM game"
    assert fetch_rows(path, f"SELECT DISTINCT count(*) FROM ({sides}) GROUP BY round, team") == [(1,)]


def test_league_is_three_quarters_played(tmp_path):
    path = league.generate(tmp_path / "data.duckdb")
    assert fetch_rows(path, "SELECT count(home_goals), count(away_goals), count(*) FROM game") == [(280, 280, 380)]


def test_resized_university_has_unobserved_grade(tmp_path):
    path = university.generate(tmp_path / "data.duckdb", students=100)
    assert fetch_rows(path, "SELECT count(DISTINCT student_id), count(*) FROM registration") == [(100, 400)]
    assert fetch_rows(path, "SELECT grade FROM registration WHERE student_id = 'jane' AND course_id = 'databases'") == [
        (None,)
    ]
