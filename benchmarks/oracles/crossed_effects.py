"""The posterior of crossed rater and item effects under ratings with unit noise, by SciPy's conjugate gradients."""

from pathlib import Path

import duckdb
import numpy as np
from scipy.sparse import coo_array, diags_array
from scipy.sparse.linalg import LinearOperator, cg

from benchmarks.workload import Answers

# Each sd takes a solve, so only those of the first rater and of the last item are computed.
SD_INDICES = [0, -1]


def solve_effects(directory: Path, intercept: float, rater_sd: float, item_sd: float) -> Answers:
    """Return the mean of every effect and the sds at `SD_INDICES`. Raters precede items, and ids are dense from 0."""
    query = "SELECT rater_id::INT, item_id::INT, y FROM read_parquet(?)"
    with duckdb.connect() as connection:
        raters, items, ratings = connection.execute(query, [str(directory / "rating.parquet")]).fetchnumpy().values()
    pair_counts = coo_array((np.ones(len(ratings)), (raters, items)))
    transposed, rater_count = pair_counts.T, pair_counts.shape[0]
    diagonal = np.r_[np.bincount(raters) + rater_sd**-2, np.bincount(items) + item_sd**-2]
    precision = LinearOperator(
        (len(diagonal), len(diagonal)),
        lambda x: diagonal * x + np.r_[pair_counts @ x[rater_count:], transposed @ x[:rater_count]],
        dtype=float,
    )

    def solve_system(vector: np.ndarray, tolerance: float) -> np.ndarray:
        solution, status = cg(precision, vector, rtol=tolerance, M=diags_array(1 / diagonal))
        assert status == 0, f"conjugate gradients did not reach the tolerance {tolerance:g}"
        return solution

    means = solve_system(np.r_[np.bincount(raters, ratings - intercept), np.bincount(items, ratings - intercept)], 1e-9)
    indices = np.arange(len(diagonal))
    variances = [solve_system((indices == indices[index]).astype(float), 1e-4)[index] for index in SD_INDICES]
    return Answers({"means": means, "some sds": np.sqrt(variances)})
