"""Helpers that compute marginals with prmdb and pyAgrum, and compare them."""

from collections import defaultdict
from pathlib import Path

import duckdb
import numpy as np

SAMPLES = Path(__file__).parent / "samples"


def infer_marginals(model):
    """Run exact inference on `model` and return {(class, key, attribute): {state: probability}}."""
    model.infer(out="results.duckdb", method="exact")
    distributions = defaultdict(dict)
    with duckdb.connect("results.duckdb") as connection:
        query = "SELECT (class, key, attribute), state, probability FROM posterior.marginals"
        for variable, state, probability in connection.execute(query).fetchall():
            distributions[variable][state] = probability
    Path("results.duckdb").unlink()
    return dict(distributions)


def infer_marginals_by_instance(model):
    return {f"{key}.{attribute}": states for (_, key, attribute), states in infer_marginals(model).items()}


def infer_marginals_by_attribute(model):
    return {attribute: states for (_, _, attribute), states in infer_marginals(model).items()}


def compute_agrum_marginals(network, evidence_file=None):
    """Return pyAgrum's posteriors for `network` as {name: {label: probability}}, in variable order."""
    import pyagrum

    engine = pyagrum.LazyPropagation(network)
    if evidence_file and Path(evidence_file).exists():
        for variable, state in np.array(Path(evidence_file).read_text().split()[1:], int).reshape(-1, 2).tolist():
            engine.addEvidence(variable, state)
    variables = map(network.variable, range(network.size()))
    return {
        network_variable.name(): dict(zip(network_variable.labels(), engine.posterior(index).tolist(), strict=True))
        for index, network_variable in enumerate(variables)
    }


def assert_marginals_close(actual, expected, tolerance=1e-6):
    """Compare the variables in `expected` with `actual`. The default `tolerance` allows for pyAgrum's single
    precision.
    """
    assert expected
    for name, states in expected.items():
        for state in {*states, *actual[name]}:
            difference = abs(actual[name].get(state, 0) - states.get(state, 0))
            assert difference <= tolerance, f"{name} is {actual[name]}, and should be {states}"
