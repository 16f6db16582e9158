"""On seeded random whole-class models with hard zeros, Spark agrees with DuckDB and with enumeration."""

import duckdb
import pytest

import prmdb
from oracle.case import Edits
from oracle.enumeration import EnumerationOracle
from oracle.features import TREE
from oracle.generator import CaseGenerator
from oracle.runner import EXACT_TOLERANCE, CaseRunner, _group_by_variable, assert_exact, assert_published, get_seeds
from oracle.serialization import DATABASE, write_case
from scenarios.batches import ScenarioBatch
from scenarios.random_scenarios import EVIDENCE_MOVES, ROW_MOVES

# A model of CSV files declares its keys and references, as one of Spark's tables must.
CSV_FEATURES = TREE._replace(storages=("csv",), keys=("integer", "text", "composite"))


def create_generator(seed, command, max_worlds):
    """Create a case generator. Odd seeds add subclasses and nullable references."""
    has_extra_features = seed % 2 == 1
    features = CSV_FEATURES._replace(
        most_worlds=max_worlds, subclasses=has_extra_features, optional_references=has_extra_features
    )
    return CaseGenerator(f"{command}{seed}", features)


class SparkTrial(CaseRunner):
    """A trial that loads the case's tables into both Spark and a DuckDB file."""

    def __init__(self, case, directory, seed, session):
        super().__init__(case, directory, seed)
        self.session, self.schema, self.file = session, f"seed_{seed}", directory / "typed" / DATABASE
        typed = case.copy()
        typed.storage = "duckdb"
        write_case(typed, self.file.parent)
        with duckdb.connect(self.file) as connection:
            for name in case.tables:
                session.createDataFrame(connection.table(f'"{name}"').to_arrow_table()).createOrReplaceTempView(name)

    def _call_api(self, method, /, *texts, **keywords):
        """Call `method` on both backends, assert that the results match, and return Spark's."""
        self._steps.append(f"{method}: {texts}, {keywords}")
        keywords.pop("out", None)
        executor_options = {} if method == "whatif" else {"executor": "duckdb"}
        spark_result = getattr(prmdb.open(self.model, db=self.session), method)(*texts, **keywords)
        assert_frames_close(
            spark_result, getattr(prmdb.open(self.model, db=self.file), method)(*texts, **keywords, **executor_options)
        )
        return spark_result

    def view(self, name):
        ours = self.session.table(f"{self.schema}.{name}").toArrow()
        with duckdb.connect(self.file) as connection:
            duckdb_result = connection.sql(f'FROM {self.schema}."{name}" ORDER BY ALL').df()
            assert_frames_close(connection.sql("FROM ours ORDER BY ALL").df(), duckdb_result)
        return ours.to_pylist()

    def read_published(self):
        rows = (tuple(row.values()) for row in self.view("marginals"))
        return _group_by_variable((row[:3], *row[3:]) for row in rows), self.session.table(
            f"{self.schema}.run"
        ).first().log_evidence


def assert_frames_close(actual, expected):
    from pandas.testing import assert_frame_equal

    assert_frame_equal(actual, expected, rtol=0, atol=EXACT_TOLERANCE, check_dtype=False)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", sorted({*get_seeds(4), 4}))
def test_query(seed, session, tmp_path):
    generator = create_generator(seed, "query", 100)
    targets, edits = generator.targets(3), generator.edits()
    with SparkTrial(generator.case, tmp_path, seed, session).annotate_failures() as trial:
        assert_exact(trial.query(targets, edits), EnumerationOracle(generator.case, edits).query(targets))


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(3))
def test_infer(seed, session, tmp_path):
    generator = create_generator(seed, "infer", 100)
    edits = generator.edits()
    with SparkTrial(generator.case, tmp_path, seed, session).annotate_failures() as trial:
        trial.infer(edits, schema=trial.schema)
        assert_published(trial, EnumerationOracle(generator.case, edits))
        for name in generator.case.classes:
            trial.view(name.lower())


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
def test_whatif(seed, session, tmp_path):
    generator = create_generator(seed, "whatif", 30)
    batch = ScenarioBatch(generator, generator.targets(1), Edits(), [EVIDENCE_MOVES, ROW_MOVES], 6)
    with SparkTrial(generator.case, tmp_path, seed, session).annotate_failures() as trial:
        for row, *expected in batch.iter_comparisons(trial):
            assert [row.baseline, row.probability] == pytest.approx(expected, abs=EXACT_TOLERANCE, nan_ok=True)
