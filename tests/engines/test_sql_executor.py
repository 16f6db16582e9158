"""Ground elimination in DuckDB: both table layouts, every command that uses it, and the planner's choice."""

import numpy as np
import pytest

import prmdb
from oracle.enumeration import EnumerationOracle
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, assert_exact, assert_published, get_seeds
from prmdb import budget
from prmdb.engines.elimination.sql.passes import SqlPasses
from prmdb.planner.component_batches import ComponentBatchEngine

LEAGUES = """
parameters: {edge: %s}
classes:
  Team:
    sql: SELECT range AS id FROM range(3 * %d)
    attributes:
      strong: {p: 0.4}
      rating: {value: CASE WHEN strong THEN id ELSE -1 END}
  Game:
    sql: SELECT range AS id, id AS a_id, id // 3 * 3 + (id + 1) %% 3 AS b_id, id %% 4 < 3 AS won FROM range(3 * %d)
    references: {a: {to: Team, via: a_id}, b: {to: Team, via: b_id}}
    attributes:
      won: {p: 0.5 + edge * (a.strong::INT - b.strong::INT)}
"""


@pytest.fixture
def open_leagues(open_model):
    """A function that opens `league_count` separate loops of three teams."""
    return lambda league_count=2, edge=0.3: open_model(LEAGUES % (edge, league_count, league_count))


@pytest.fixture
def sql_passes(monkeypatch):
    """The `SqlPasses` that have run."""
    instances, run_forward_pass = [], SqlPasses.run_forward_pass
    monkeypatch.setattr(
        SqlPasses, "run_forward_pass", lambda self, progress: instances.append(self) or run_forward_pass(self, progress)
    )
    return instances


@pytest.fixture
def force_batches(monkeypatch, set_tuning):
    """A function that leaves memory for a batch of `variable_count` variables, and returns the batches that run."""
    batches, run_batch = [], ComponentBatchEngine._run_batch
    monkeypatch.setattr(
        ComponentBatchEngine, "_run_batch", lambda *arguments: batches.append(arguments) or run_batch(*arguments)
    )

    def limit_batches(variable_count):
        monkeypatch.setattr("prmdb.planner.component_batches.get_available_memory", lambda: 1300 * variable_count)
        return batches

    return limit_batches


def assert_same_result(actual, expected):
    assert actual.drop(columns="probability").values.tolist() == expected.drop(columns="probability").values.tolist()
    np.testing.assert_allclose(actual.probability, expected.probability, atol=1e-12)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"sql{seed}" for seed in get_seeds(2)])
@pytest.mark.parametrize(("family", "max_columns"), [("everything", 0), ("everything", 4), ("zeros", 4)])
def test_each_layout_equals_enumeration(family, max_columns, seed, tmp_path, set_tuning):
    set_tuning(max_sql_bucket_columns=max_columns)
    generator = CaseGenerator(seed, FAMILIES[family])
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        targets, modifiers = generator.targets(), generator.edits()
        expected = EnumerationOracle(generator.case, modifiers).query(targets)
        assert_exact(trial.query(targets, modifiers, executor="duckdb"), expected)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"batches{seed}" for seed in get_seeds(3)])
def test_batches_equal_enumeration(seed, tmp_path, force_batches):
    force_batches(10)
    generator = CaseGenerator(seed, FAMILIES["tree"])
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        trial.infer(modifiers := generator.edits(), method="exact", executor="numpy")
        assert_published(trial, EnumerationOracle(generator.case, modifiers))


def test_stored_unions_of_messages_give_the_same_marginals(open_leagues, monkeypatch, sql_passes):
    monkeypatch.setattr("prmdb.engines.elimination.sql.passes._MAX_JOINED_BRANCHES", 0)
    model = open_leagues()
    assert_same_result(model.query("Team.strong", executor="duckdb"), model.query("Team.strong", executor="numpy"))
    assert any(layout.is_wide and layout.message_inputs for layout in sql_passes[0]._layouts)


def test_count_is_a_convolution(open_model, sql_passes):
    model = open_model(
        "classes: {Coin: {sql: SELECT range AS id FROM range(40), attributes: {up: {p: 0.1 + id / 50}}}}"
    )
    expected = np.ones(1)
    for index in range(40):
        expected = np.convolve(expected, [0.9 - index / 50, 0.1 + index / 50])
    actual = model.query("count_if(Coin.up)", executor="duckdb").probability
    np.testing.assert_allclose(actual, expected, rtol=1e-10)
    assert any(layout.step.substitution for layout in sql_passes[0]._layouts)


@pytest.mark.parametrize("max_columns", [0, 256])
def test_hard_zeros_are_exact_and_impossible_evidence_has_one_error(open_leagues, set_tuning, max_columns):
    set_tuning(max_sql_bucket_columns=max_columns)
    model, messages = open_leagues(edge=0.5), set()
    assert model.query("Team[0].strong", given="Team[1].strong", executor="duckdb").probability[0] == 0
    for executor in ("numpy", "duckdb"):
        with pytest.raises(prmdb.ImpossibleEvidenceError) as raised:
            model.query("Team.strong", given="Team[0].strong <> Team[1].strong", executor=executor)
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_equal_buckets_are_computed_once(open_leagues, sql_passes, monkeypatch):
    monkeypatch.setattr("prmdb.engines.elimination.sql.layout._MIN_COMPARED_BUCKETS", 2)
    model = open_leagues(200)
    assert_same_result(model.query("Team.strong", executor="duckdb"), model.query("Team.strong", executor="numpy"))
    assert len(sql_passes) == 1
    assert sql_passes[0]._representatives


def test_whatif_agrees_with_numpy(open_leagues, sql_passes):
    scenarios = """
        SELECT 's' || range AS scenario, 'observe' AS action, 'Team' AS class, range AS key, 'strong' AS attribute,
          'true' AS value FROM range(3)
    """
    actual, expected = (
        open_leagues().whatif(scenarios, target="Team[1].strong", executor=executor) for executor in ("duckdb", "numpy")
    )
    assert len(sql_passes) == 2
    np.testing.assert_allclose(actual[["probability", "delta"]], expected[["probability", "delta"]], atol=1e-12)


@pytest.mark.parametrize("max_columns", [0, 256])
def test_learn_gets_the_expected_counts_of_numpy(
    open_leagues, set_tuning, sql_passes, tmp_path, monkeypatch, max_columns
):
    set_tuning(max_sql_bucket_columns=max_columns)
    iterates = []
    # Only the E-step at each start runs.
    monkeypatch.setattr(
        "prmdb.learning.parameters.fitting.run_exact_em",
        lambda _, start, *rest: iterates.append(start) or (start, [start.objective], True),
    )
    open_leagues(4).learn(out=tmp_path / "duckdb.yaml", executor="duckdb")
    assert sql_passes
    del iterates[1:]
    open_leagues(4).learn(out=tmp_path / "numpy.yaml", executor="numpy")
    assert iterates[0].log_likelihood == pytest.approx(iterates[1].log_likelihood, abs=1e-12)
    np.testing.assert_allclose(iterates[0].counts, iterates[1].counts, atol=1e-12)


def test_auto_prefers_duckdb_only_for_infer_and_only_within_the_delay(open_leagues, sql_passes, set_tuning):
    model = open_leagues()
    model.query("Team.strong")
    assert not sql_passes
    assert "Plan: exact, on the ground network, in DuckDB" in model.explain(plan=True)
    model.infer()
    assert len(sql_passes) == 1
    set_tuning(max_infer_sql_delay_seconds=0)
    assert "DuckDB is not used: it would take about" in model.explain(plan=True)
    model.infer()
    assert len(sql_passes) == 1


def test_auto_spills_tables_that_exceed_the_memory_limit(open_model, monkeypatch, set_tuning):
    monkeypatch.setattr(budget, "_get_resident_bytes", lambda: 0)
    set_tuning(min_convolution_states=10**9)
    model = open_model("classes: {Coin: {sql: SELECT range AS id FROM range(4000), attributes: {up: {p: id / 4000}}}}")
    keywords = {"plan": True, "method": "exact", "memory_limit": "150MB"}
    assert "NumPy is not used: the tables exceed the memory limit" in model.explain("count_if(Coin.up)", **keywords)
    with pytest.raises(prmdb.RefusedError, match="too little for DuckDB to spill"):
        model.explain("count_if(Coin.up)", **keywords | {"memory_limit": "80MB"})
    set_tuning(max_spilled_elimination_seconds=1)
    with pytest.raises(prmdb.RefusedError, match="spilling it would take DuckDB about"):
        model.explain("count_if(Coin.up)", **keywords)


def test_batches_merge_the_states_of_computed_attributes(open_leagues, force_batches, connection):
    model = open_leagues(4)
    expected = model.query("Team.rating", "Team[4].strong", where="id > 1")
    model.infer(executor="numpy")
    view_query = (
        "SELECT id, round(rating_mean, 9), round(log_evidence, 9) FROM posterior.team, posterior.run ORDER BY 1"
    )
    expected_rows = connection.execute(view_query).fetchall()
    batches = force_batches(18)
    assert "connected components are solved in" in model.explain(plan=True)
    model.infer(executor="numpy")
    assert len(batches) > 1
    assert connection.execute(view_query).fetchall() == expected_rows
    assert_same_result(model.query("Team.rating", "Team[4].strong", where="id > 1"), expected)


def test_impossible_evidence_in_a_batch_names_its_rows(open_leagues, force_batches):
    batches = force_batches(16)
    with pytest.raises(prmdb.ImpossibleEvidenceError, match=r"Game\[2\]\.won = true"):
        open_leagues(4, edge=0.5).query("Team.strong", given="Team[0].strong <> Team[1].strong")
    assert batches
