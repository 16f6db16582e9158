"""UAI files that pyAgrum saved import with the marginals that pyAgrum computes."""

from pathlib import Path

import numpy as np
import pyagrum
import pytest

import prmdb
from prmdb.errors import ModelError


def save_random_network(seed, is_directed):
    """Save a network with unequal cardinalities and unsorted scopes as a.uai, and return its marginals."""
    generator = np.random.default_rng(seed)
    pyagrum.initRandom(seed + 1)
    network = pyagrum.BayesNet() if is_directed else pyagrum.MarkovRandomField()
    names = [f"v{index}" if seed % 2 else str(index) for index in range(6)]
    for name in names:
        network.add(name, int(generator.integers(2, 5)))
    order = generator.permutation(names).tolist()
    for index in range(1, 6):
        neighbors = generator.permutation(order[:index])[:3].tolist()
        if is_directed:
            for parent in neighbors:
                network.addArc(parent, order[index])
        else:
            network.addFactor([order[index], *neighbors])
    (network.generateCPTs if is_directed else network.generateFactors)()
    (pyagrum.saveBN if is_directed else pyagrum.saveMRF)(network, "a.uai")
    engine = (pyagrum.LazyPropagation if is_directed else pyagrum.ShaferShenoyMRFInference)(network)
    return np.concatenate([engine.posterior(name).tolist() for name in names])


@pytest.mark.parametrize("is_directed", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_marginals_match_pyagrum(seed, is_directed):
    expected = save_random_network(seed, is_directed)
    if seed >= 2:
        lines = Path("a.uai").read_text().splitlines()
        Path("a.uai").write_bytes("\r\n".join(map(str.rstrip, lines)).encode())
    result = prmdb.import_model("a.uai", "out").query([f"Net.x{index}" for index in range(6)])
    assert result.probability.to_numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("is_directed", "old", "new"), [(True, "\n  ", "\n"), (False, "# {", "# (")])
def test_partly_rewritten_file_is_rejected_as_ambiguous(is_directed, old, new):
    save_random_network(0, is_directed)
    Path("a.uai").write_text(Path("a.uai").read_text().replace(old, new))
    with pytest.raises(ModelError, match="axis order of the tables is ambiguous"):
        prmdb.import_model("a.uai", "out")
