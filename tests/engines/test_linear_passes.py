"""Wide buckets that are contracted in linear space give the marginals of the full joint distribution."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp

import prmdb
from oracle.runner import get_seeds
from prmdb.engines.elimination.linear_passes import LinearPasses


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_marginals_match_joint(cardinalities, scopes, tables):
    tokens = ["MARKOV", len(cardinalities), *cardinalities, len(scopes)]
    tokens += [token for scope in scopes for token in (len(scope), *scope)]
    tokens += [token for table in tables for token in (table.size, *table.flat)]
    Path("a.uai").write_text(" ".join(map(str, tokens)))
    log_joint, axes = np.zeros(cardinalities), np.indices(cardinalities, sparse=True)
    with np.errstate(divide="ignore"):
        for scope, table in zip(scopes, tables, strict=True):
            log_joint += np.log(table)[tuple(axes[variable] for variable in scope)]
    joint, variables = np.exp(log_joint - logsumexp(log_joint)), range(len(cardinalities))
    expected = np.concatenate([np.einsum(joint, variables, [variable]) for variable in variables])
    model = prmdb.import_model("a.uai", "out")
    actual = model.query([f"Net.x{variable}" for variable in variables], method="exact")
    assert actual.probability.to_numpy() == pytest.approx(expected, rel=1e-9, abs=1e-200)


@pytest.fixture
def contracted_flags(monkeypatch, set_tuning):
    """Makes every bucket wide, and lists whether each was contracted."""
    set_tuning(min_contracted_bucket_cells=1, max_cheap_bucket_log2_cells=-1)
    monkeypatch.setattr("prmdb.engines.elimination.plan.MAX_STEP_CELLS", 1)
    monkeypatch.setattr("prmdb.engines.elimination.contraction._MIN_MERGED_CELLS", 1)
    flags, contract_bucket = [], LinearPasses._contract_bucket

    def record_contraction(passes, step):
        flags.append(bool(result := contract_bucket(passes, step)))
        return result

    monkeypatch.setattr(LinearPasses, "_contract_bucket", record_contraction)
    return flags


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(4))
def test_random_networks_with_zeros_match_full_joint(seed, contracted_flags):
    rng = np.random.default_rng(seed)
    cardinalities = rng.choice([1, 2, 2, 2, 3, 4], 11).tolist()
    scopes = [rng.permutation(11)[: rng.integers(2, 4)].tolist() for _ in range(16)]
    tables = [rng.random([cardinalities[variable] for variable in scope]) for scope in scopes]
    for table in tables:
        table.flat[1:] *= rng.random(table.size - 1) > 0.15
    assert_marginals_match_joint(cardinalities, scopes, tables)
    assert any(contracted_flags)


def test_messages_with_one_scope_match_full_joint(contracted_flags):
    rng, scopes = np.random.default_rng(0), [(first, second) for first in range(4) for second in range(4, 11)]
    assert_marginals_match_joint([2] * 11, scopes, [rng.random((2, 2)) for _ in scopes])
    assert all(contracted_flags)


def test_products_that_would_underflow_run_in_log_space(contracted_flags):
    # No state of the triangle satisfies all its factors, so every term of the sum is below 1e-400.
    scopes = [(0, 1), (1, 2), (0, 2)] * 2 + [(2, 3), (3, 4)]
    tables = [np.array([[1e-200, 1], [0.5, 3e-200]])] * 6 + [np.array([[0.1, 1], [0.5, 0.2]])] * 2
    assert_marginals_match_joint([2] * 5, scopes, tables)
    assert set(contracted_flags) == {False, True}


def test_impossible_evidence_is_reported(contracted_flags):
    Path("a.uai").write_text("MARKOV 3 2 2 2 3 2 0 1 2 1 2 2 0 2" + " 4 0 1 1 0" * 3)
    with pytest.raises(prmdb.ImpossibleEvidenceError):
        prmdb.import_model("a.uai", "out").query("Net.x0", method="exact")
    assert contracted_flags
