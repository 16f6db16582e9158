"""Models too large to enumerate, compared with dynamic programming and across engines."""

import statistics
from collections import defaultdict
from fractions import Fraction
from random import Random

import numpy as np
import pytest
from pytest import approx

from fixtures.result_helpers import get_distribution, get_probabilities

VALUES = (Fraction(-3, 2), Fraction(0), Fraction(33, 10))
AGGREGATES = {
    "sum": sum,
    "avg": statistics.mean,
    "median": statistics.median,
    "mode": lambda terms: min(statistics.multimode(terms)),
    "min": min,
}
MARKS = """
    classes:
      T:
        table: t
        attributes:
          counts: {p: p}
          mark: {states: [-1.5, 0, 3.3], p: {weights: "CASE WHEN state > 0 THEN w ELSE 1 END"}}
"""


def compute_count_distribution(rows):
    """Return the joint distribution of the number of included terms that equal each of `VALUES`."""
    distribution = {(0, 0, 0): 1.0}
    for _, p, w, counts, mark in rows:
        p = p if counts is None else float(counts)
        weights = [1, 1, w] if mark is None else [float(value) == mark for value in VALUES]
        previous, distribution = distribution, defaultdict(float)
        for value_counts, probability in previous.items():
            distribution[value_counts] += probability * (1 - p)
            for index, weight in enumerate(weights):
                distribution[(*value_counts[:index], value_counts[index] + 1, *value_counts[index + 1 :])] += (
                    probability * p * weight / sum(weights)
                )
    return {value_counts: probability for value_counts, probability in distribution.items() if probability}


def compute_aggregate_distribution(function, rows):
    distribution = defaultdict(float)
    for value_counts, probability in compute_count_distribution(rows).items():
        terms = [value for value, count in zip(VALUES, value_counts, strict=True) for _ in range(count)]
        distribution[f"{float(AGGREGATES[function](terms)):.15g}" if terms or function == "sum" else "NULL"] += (
            probability
        )
    return distribution


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("function", AGGREGATES)
def test_filtered_aggregates_with_observed_terms(open_model, connection, function, seed):
    rng = Random(seed)
    observations = [None, None, False, True][: 3 + seed % 2]
    rows = [
        (
            index,
            rng.uniform(0.05, 0.6),
            rng.uniform(0.5, 3),
            rng.choice(observations),
            rng.choice([None, None, -1.5, 0, 3.3]),
        )
        for index in range(24)
    ]
    rows[0] = (0, 0.5, 1, None, None)
    loaded_model = open_model(MARKS, "CREATE TABLE t (id INT, p DOUBLE, w DOUBLE, counts BOOL, mark DECIMAL(2, 1))")
    connection.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", rows)
    text, expected = f"{function}(T.mark) FILTER (WHERE T.counts)", compute_aggregate_distribution(function, rows)
    assert get_distribution(loaded_model.query(text, method="exact")) == approx(expected, rel=1e-9, abs=0)

    def sum_positive_mass(distribution):
        return sum(probability for value, probability in distribution.items() if value != "NULL" and float(value) > 0)

    if evidence := sum_positive_mass(expected):
        posterior = (
            0.5
            * sum_positive_mass(compute_aggregate_distribution(function, [(0, 0.5, 1, True, None), *rows[1:]]))
            / evidence
        )
        result = loaded_model.query("T[0].counts", given=[f"{text} > 0"], method="exact")
        assert get_probabilities(result) == approx({"T[0].counts": posterior})


OFFICES = """
    classes:
      Site:
        table: site
        attributes: {power: {states: [low, fair, full], p: {weights: {low: 1, fair: load, full: 4}}}}
      Room:
        table: room
        references: {site: {to: Site, via: site_id, fill: FILL}}
        attributes:
          warm: {p: "CASE WHEN site.power IS NULL THEN 0.5 WHEN site.power >= 'fair' THEN 0.8 ELSE 0.1 END"}
          best: {value: max(printer.speed) FILTER (WHERE printer.age < 8)}
          liked: {p: "0.2 + coalesce(best, 0.5) / 4"}
      Printer:
        table: printer
        references: {room: {to: Room, via: room_id, inverse: printer, fill: FILL}}
        attributes:
          speed:
            states: [0, 1, 2]
            p: {ordered_logit: "coalesce(room.warm::INT, 0.3) - age / 5", cuts: [-1, 0]}
          quiet: {p: "0.9 - speed / 4"}
      Laser:
        extends: Printer
        where: age % 3 = 0
        attributes:
          toner: {p: "CASE WHEN speed = 0 THEN 0 ELSE 0.7 END"}
          quiet: {p: "CASE WHEN toner THEN 0.3 ELSE 0.6 END"}
"""
OFFICE_ROWS = """
    CREATE TABLE site AS SELECT range AS id, 1 + range % 3 AS load FROM range(30);
    CREATE TABLE room AS SELECT range AS id, CASE WHEN range % 11 <> LOST THEN range * 7 % 29 END AS site_id,
        [true, false, NULL][1 + range % 3] AS liked FROM range(200);
    CREATE TABLE printer AS SELECT range AS id, CASE WHEN range % 13 <> LOST THEN range * range % 197 END AS room_id,
        range % 10 AS age, [true, false, NULL][1 + range // 7 % 3] AS quiet,
        nullif(range % 17 = 0 AND range % 5 = 0, false)::INT AS speed
    FROM range(900)
"""


@pytest.mark.parametrize("is_optional", [False, True])
@pytest.mark.parametrize(
    ("targets", "modifiers"),
    [
        (["Site.power", "Room.best", "Printer.speed", "Laser.toner", "Printer.toner"], {}),
        (["Printer[3].speed", "Room[16].best"], {"given": ["Printer[4].speed > 0"]}),
        (["Room[16].site.power"], {"do": ["Printer[4].speed = 2"], "forget": ["Room[16].liked"]}),
    ],
)
def test_executors_agree_on_subclasses_and_optional_references(open_model, is_optional, targets, modifiers):
    text = OFFICES.replace(", fill: FILL", ", fill: none" * is_optional)
    loaded_model = open_model(text, OFFICE_ROWS.replace("LOST", "1" if is_optional else "-1"))
    numpy_result, duckdb_result = (
        loaded_model.query(*targets, executor=executor, **modifiers) for executor in ("numpy", "duckdb")
    )
    for state in {*numpy_result.state, *duckdb_result.state}:
        assert get_probabilities(duckdb_result, state) == approx(get_probabilities(numpy_result, state), abs=1e-9)


VOTERS = """
    classes:
      V:
        sql: SELECT range AS id FROM range(6)
        attributes:
          leans: {p: 0.2 + id / 10}
          votes: {p: CASE WHEN leans THEN 0.7 ELSE 0 END}
      Pair:
        sql: SELECT a.range AS a_id, b.range AS b_id, (a_id + b_id) % 3 > 0 AS agree FROM range(6) a, range(6) b
          WHERE a_id < b_id
        key: [a_id, b_id]
        references: {a: {to: V, via: a_id}, b: {to: V, via: b_id}}
        attributes: {agree: {p: CASE WHEN a.leans = b.leans THEN 0.65 ELSE 0.35 END}}
"""


@pytest.mark.parametrize(
    ("modifiers", "limited_modules"),
    [
        ({"given": ["count_if(V.votes) = 2"]}, ["schedule"]),
        ({"likelihood": ["count_if(V.leans) > 2 = true: 0.1, false: 0.9"]}, []),
        ({"given": ["count_if(V.votes) = 2"]}, ["schedule", "blocks"]),
    ],
    ids=["block", "derived", "rejection"],
)
def test_interval_coverage_with_block_derived_and_rejection_updates(
    open_model, monkeypatch, modifiers, limited_modules
):
    for module in limited_modules:
        monkeypatch.setattr(f"prmdb.engines.gibbs.{module}._MAX_CELLS", 4)
    loaded_model = open_model(VOTERS)
    expected, is_covered = loaded_model.query("V.leans", method="exact", **modifiers).probability, []
    for seed in range(25):
        result = loaded_model.query("V.leans", method="sample", tolerance=0.02, seed=seed, **modifiers)
        is_covered += list(abs(result.probability - expected) <= result.error)
    assert np.mean(is_covered) >= 0.88
