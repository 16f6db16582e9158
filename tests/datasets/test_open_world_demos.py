"""Demos with generic instances: the generated tables, and posteriors computed independently of prmdb."""

import duckdb
import pytest

import prmdb
from prmdb_datasets import battalion, diagnosis
from prmdb_datasets.demos import DEMOS


def fetch_rows(path, query):
    with duckdb.connect(path, read_only=True) as connection:
        return connection.sql(query).fetchall()


@pytest.mark.parametrize(("generator", "table"), [(battalion, "unit_group"), (diagnosis, "event")])
def test_seed_determines_data(tmp_path, generator, table):
    paths = [generator.generate(tmp_path / f"{n}.duckdb", seed=n // 2) for n in range(3)]
    first, same_seed, other_seed = (fetch_rows(path, f"FROM {table}") for path in paths)
    assert first == same_seed != other_seed


def test_damage_report_frequencies_match_model(tmp_path):
    path = battalion.generate(tmp_path / "data.duckdb", battalions=2000, seen=0.5)
    assert fetch_rows(path, "SELECT DISTINCT count(*) FROM unit_group GROUP BY battery_id") == [(11,)]
    assert fetch_rows(path, "SELECT count(damage_reports) FROM unit_group WHERE battery_id <= 4") == [(0,)]
    hit, sheltered, hidden = 0.072, 0.38, 0.08 * 0.95 + 0.44 * 0.7 + 0.48 * 0.1
    damaged = hit * (0.65 - 0.2 * sheltered) + (1 - hit) * 0.02
    mean = 10 / 3 * (0.7 - 0.5 * hidden) * (0.9 * damaged + 0.02 * (1 - damaged))
    query = "SELECT count(damage_reports) / count(*), avg(damage_reports) FROM unit_group WHERE NOT armoured"
    assert fetch_rows(path, query)[0] == pytest.approx((0.5, mean), abs=0.015)


def test_computer_start_frequency_matches_model(tmp_path):
    path = diagnosis.generate(tmp_path / "data.duckdb", computers=20_000)
    worn = 0.3 * 0.1 + 0.7 * 0.01
    running = 0.98 * (0.4 * worn + 0.995 * (1 - worn))
    ((fraction,),) = fetch_rows(path, "SELECT avg(succeeded::INT) FROM event WHERE kind = 'start'")
    assert fraction == pytest.approx(0.99 * running + 0.05 * (1 - running), abs=0.006)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # From pyAgrum, on the ground network.
        ("battalion", [0.072, 0.45, 0.308085, 0.397865]),
        # From unrolling: the motor, the cable and the surface, before and after observing the fan.
        ("diagnosis", [0.586882, 0.172887, 0.259330, 0.890523, 0.060515, 0.090773]),
    ],
)
def test_demo_queries_match_reference_posteriors(tmp_path, name, expected):
    demo, actual = DEMOS[name], []
    project = prmdb.open(demo.model, db=demo.generate(tmp_path / "data.duckdb", demo.default_size))
    for step in demo.executed_steps:
        targets, *given = " ".join(step.arguments).split(" --given ")
        result = project.query(*targets.split(), given=given, method="exact")
        actual += result.probability[result.state == "true"].tolist()
    assert actual == pytest.approx(expected, abs=1e-6)
