"""A CPD with cached subexpressions has the probabilities that DuckDB computes, at every value of its parameters."""

import numpy as np
import pytest

from prmdb.ir import cpd_evaluation
from prmdb.learning import model_fit
from prmdb.learning.parameters import partial_evaluation

MODEL = """
parameters: {slope: 0.3, offset: 0.2}
classes:
  Part:
    table: part
    attributes:
      worn: {p: 0.4}
      noise: {states: [0, 1, 2], p: %s}
"""
DISTRIBUTIONS = [
    "{weights: 'exp(-pow(state - worn::INT - load, 2) / slope + offset * state)'}",
    "{poisson: 'offset + slope * sqrt(load) + worn::INT'}",
    "{ordered_logit: 'offset * load + worn::INT', cuts: [0, slope]}",
    "[kind = 'belt': {weights: slope + state}, load > 0.5: {poisson: offset}, else: {0: 0.5, 1: 0.5}]",
    "[worn: {0: slope * load, 1: offset, 2: 1 - slope * load - offset}, else: {weights: 'coalesce(age, 1) + state'}]",
]
PARTS = {
    "load": np.linspace(0, 1, 25),
    "kind": ["belt", "gear", None, "Belt", "belt"] * 5,
    "age": [1.5, None, 2.0, 3.0, None] * 5,
    "noise": [0, 1, 1, 0, 1] * 5,
}


class ComparisonFinishedError(Exception):
    """Ends a fit before its first step."""


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("batch_cells", [21, 2**15])
def test_cached_cpd_matches_duckdb(open_model, monkeypatch, distribution, batch_cells):
    points = np.array([[0.3, 0.2], [0.05, 0.6], [0.45, 0.5]])

    def compare_probabilities(problem, settings):
        (cpd,) = problem.parameters.cpds
        results = [cpd._partial_cpd.evaluate_points(selected) for selected in (points[1:2], points)]
        monkeypatch.setattr(cpd_evaluation, "should_use_arrays", lambda *_: False)
        expected = np.array(list(map(cpd._evaluate_point, points)))
        np.testing.assert_allclose(np.concatenate(results), expected[[1, 0, 1, 2]], rtol=1e-12, atol=1e-14)
        is_valid = problem.parameters.evaluate_values(np.array([-3.0, -2.0])) is not None
        assert is_valid == (distribution == DISTRIBUTIONS[0])
        raise ComparisonFinishedError

    monkeypatch.setattr(partial_evaluation, "CACHE_BATCH_CELLS", batch_cells)
    monkeypatch.setattr(model_fit, "fit_parameters", compare_probabilities)
    with pytest.raises(ComparisonFinishedError):
        open_model(MODEL % distribution, part=PARTS).fit()


def test_poisson_is_fitted_where_its_tail_underflows(learn_model):
    model = """
        parameters: {rate: 1}
        classes: {Part: {table: part, attributes: {faults: {states: {from: 0, to: 250}, p: {poisson: rate}}}}}"""
    assert learn_model(model, part={"faults": [2, 3, 4] * 300}).value["rate"] == pytest.approx(3, abs=0.01)
