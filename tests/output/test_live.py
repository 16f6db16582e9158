"""Live views equal enumeration, and still do after the tables change."""

import duckdb
import pytest

from oracle.case import Edits
from oracle.changes import change_rows
from oracle.enumeration import EnumerationOracle
from oracle.features import LIVE
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, assert_published, get_seeds


def list_states(oracle):
    marginals = oracle.compute_marginals().items()
    return {(root, attribute, state) for (root, _, attribute), distribution in marginals for state in distribution}


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(10))
def test_live_views_reflect_inserts_updates_and_deletes(seed, tmp_path):
    generator = CaseGenerator(seed, LIVE)
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        trial.infer(Edits(), live=True)
        assert_published(trial, oracle := EnumerationOracle(generator.case))
        known_states = list_states(oracle)
        for _ in range(2):
            for _ in range(3):
                trial.execute(change_rows(generator))
            oracle = EnumerationOracle(generator.case)
            try:
                assert_published(trial, oracle)
            except duckdb.InvalidInputException as error:
                assert "a value not seen before" in str(error) and list_states(oracle) - known_states
                trial.infer(Edits(), live=True)
                assert_published(trial, oracle)
                known_states = list_states(oracle)
