"""Simulated rows and sampled databases agree with enumeration."""

from collections import Counter
from decimal import Decimal
from numbers import Real

import duckdb
import pandas as pd
import pytest

import prmdb
from oracle import loopy
from oracle.enumeration import EnumerationOracle
from oracle.expressions import AttributeRead
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, get_seeds
from oracle.values import format_label, to_cell


def normalize_value(value):
    if pd.isna(value := to_cell(value)):
        return None
    return round(float(value), 9) if isinstance(value, Real | Decimal) else value


def get_columns(case, name):
    """Return the key columns of class `name`, and its own and inherited attributes."""
    attributes = dict.fromkeys(
        attribute for owner in case.get_ancestors(name) for attribute in case.classes[owner].attributes
    )
    return list(case.classes[case.root(name)].key or ["row"]), list(attributes)


def build_cross_join_query(case, oracle, names):
    """Return SQL that cross-joins the two classes in `names`, and the exact probability of each result row."""
    columns = [get_columns(case, name) for name in names]
    selected = [
        f't{index}."{column}" AS t{index}_{column}'
        for index, class_columns in enumerate(columns)
        for column in class_columns[0] + class_columns[1]
    ]
    members, expected = oracle.network.instances.members, Counter()
    readers = [
        {
            key: [oracle.network.ground(AttributeRead.of(name, key, attribute)) for attribute in attributes]
            for key in members[name]
        }
        for name, (_, attributes) in zip(names, columns, strict=True)
    ]
    for world, weight in oracle.worlds:
        first, second = (
            [
                tuple(map(normalize_value, [*key, *(read(world) for read in reads)]))
                for key, reads in class_readers.items()
            ]
            for class_readers in readers
        )
        expected.update({left_row + right_row: weight / oracle.evidence for left_row in first for right_row in second})
    return f'SELECT {", ".join(selected)} FROM "{names[0]}" t0, "{names[1]}" t1', expected


def index_by_row(frame):
    return {
        tuple(map(normalize_value, row)): (frequency, error) for *row, frequency, error in frame.itertuples(index=False)
    }


def assert_close(frame, expected):
    result = index_by_row(frame)
    assert result.keys() <= expected.keys(), "a row that no possible world gives"
    for row, probability in expected.items():
        frequency, error = result.get(row, (0, 0.002))
        assert abs(frequency - probability) <= 3 * error + 1e-9, row
    assert frame.probability.is_monotonic_decreasing


@pytest.mark.seeded
@pytest.mark.parametrize("method", ["exact", "sample"])
@pytest.mark.parametrize("family", ["chains", "pedigrees", "aggregates", "subclasses", "everything"])
def test_simulated_rows_have_their_joint_probabilities(family, method, tmp_path):
    refusal_count, seed_numbers = 0, get_seeds(4)
    for number in seed_numbers:
        generator = CaseGenerator(seed := f"simulate {method} {number}", FAMILIES[family])
        case, edits = generator.case, generator.edits()
        oracle = EnumerationOracle(case, edits)
        sql, expected = build_cross_join_query(case, oracle, generator.rng.choices(list(case.classes), k=2))
        with CaseRunner(case, tmp_path / str(number), seed).annotate_failures() as trial:
            try:
                frame = prmdb.open(trial.model).simulate(sql, worlds=3000, method=method, **edits.to_keywords())
            except prmdb.RefusedError:
                assert method == "sample" and oracle.has_hard_zeros
                refusal_count += 1
            else:
                assert_close(frame, expected)
    assert refusal_count <= max(1, len(seed_numbers) // 10)


@pytest.mark.seeded
@pytest.mark.parametrize("method", ["exact", "sample"])
def test_errors_are_95_percent_intervals(method, tmp_path):
    case, _ = loopy.build_league_case()
    _, expected = build_cross_join_query(case, EnumerationOracle(case), ["Team", "Team"])
    model, is_covered = prmdb.open(CaseRunner(case, tmp_path, "league").model), []
    for seed in get_seeds(10):
        frame = model.simulate("FROM team a, team b", worlds=2000, method=method, seed=seed)
        is_covered += [
            abs(frequency - expected[row]) <= error
            for row, (frequency, error) in index_by_row(frame).items()
            if frequency > 0.02
        ]
    assert 0.92 <= sum(is_covered) / len(is_covered) <= 0.99


@pytest.mark.seeded
@pytest.mark.parametrize("family", ["chains", "pedigrees", "subclasses", "everything"])
def test_sample_is_possible_world_and_valid_source(family, tmp_path):
    for number in get_seeds(4):
        generator = CaseGenerator(seed := f"world {number}", FAMILIES[family])
        case, edits, out = generator.case, generator.edits(), tmp_path / f"{number}.duckdb"
        oracle = EnumerationOracle(case, edits)
        with CaseRunner(case, tmp_path / str(number), seed).annotate_failures() as trial:
            prmdb.open(trial.model).sample(out, seed=number, **edits.to_keywords())
            sampled_values = {}
            with duckdb.connect(out, read_only=True) as world:
                for root in case.list_root_classes():
                    key, attributes = get_columns(case, root)
                    rows = world.table(root if case.storage == "rows" else case.classes[root].table).df()
                    rows = rows if "row" in rows else rows.assign(row=rows.index + 1)
                    for name in attributes:
                        cells = zip(rows[key].itertuples(index=False), rows.get(f"{name}_2", rows[name]), strict=True)
                        sampled_values |= {
                            AttributeRead.of(root, tuple(key_values), name): normalize_value(value)
                            for key_values, value in cells
                        }
            assert any(
                all(
                    is_matching_state(value, oracle.network.ground(read), read, oracle, world)
                    for read, value in sampled_values.items()
                )
                for world, _ in oracle.worlds
            ), sampled_values
            if case.storage != "rows" and not edits.do and not edits.forget:
                assert prmdb.open(trial.model, db=out).check().rows.equals(prmdb.open(trial.model).check().rows)


def is_matching_state(value, reader, read, oracle, world):
    """Compare `value` with the state in `world`, allowing right-censored counts and states stored as text."""
    state, node = normalize_value(reader(world)), oracle.network.get_node(read)
    is_right_censored = isinstance(value, float) and node.observed is not None and value > state
    texts = (format_label(reader(world)), str(state)) if state is not None else ()
    return value == state or is_right_censored or value in texts
