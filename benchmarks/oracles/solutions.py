"""Reader for the published solutions of the UAI competition networks."""

from itertools import islice
from pathlib import Path

import numpy as np


def read_solution(network: Path) -> list[np.ndarray]:
    """Return each variable's marginal, to six digits. A recomputed file replaces each incorrect published solution."""
    (path,) = (
        candidate for suffix in (".MAR", ".recomputed.MAR") if (candidate := Path(f"{network}{suffix}")).exists()
    )
    tokens = iter(path.read_text().split()[1:])
    return [np.array(list(islice(tokens, int(next(tokens)))), float) for _ in range(int(next(tokens)))]
