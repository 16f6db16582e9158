"""The thresholds that select an algorithm. They affect speed and memory, and whether a result is exact or sampled."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class TuningConfig:
    """The thresholds in effect. A cell is one entry of a factor's table."""

    min_variables_for_sql: int = 100_000
    """Below this many variables, building the SQL of a hierarchical plan takes longer than inference in NumPy."""

    min_variables_for_subgraph: int = 300_000
    """From this many variables on, only the rows that can affect the targets are grounded."""

    bytes_per_variable: int = 400
    """The estimated memory of a ground variable. A problem that would exceed the memory limit counts as large."""

    min_constant_table_attributes: int = 8
    """In a class with this many attributes, plain tables are read straight into arrays, and grounded in one batch."""

    min_component_count: int = 20
    """With fewer root rows than this, a hierarchical plan reads every row instead of the targets' components."""

    max_factor_size: int = 2**26
    """The cells of the largest bucket of ground elimination. A wider problem is sampled."""

    min_convolution_states: int = 1000
    """From this many possible values on, a count or sum is computed by tilted convolution."""

    max_cheap_bucket_log2_cells: float = 6.5
    """Up to this base-2 logarithm of a bucket's cells, variables are eliminated in parallel rounds, not by min-fill."""

    max_min_fill_variables: int = 1500
    """The largest remaining graph that is ordered one variable at a time, by min-fill."""

    min_order_search_cells: int = 2**22
    """Above this total number of cells, a randomized search for a better elimination order is worth its cost."""

    min_contracted_bucket_cells: int = 2**14
    """For marginals, a bucket of at least this many cells is computed by tensor contractions in linear space."""

    min_shared_bucket_cells: int = 2**10
    """Identical buckets of at least this many cells are computed once."""

    min_shared_bucket_count: int = 8
    """The number of identical buckets from which the elimination order keeps them together."""

    max_sql_bucket_columns: int = 256
    """The cells of the largest bucket that has a column for each in SQL. A wider one has a row for each."""

    min_rows_for_shared_posteriors: int = 10_000
    """From this many rows of a class on, `infer` stores the posteriors of each equivalence class once."""

    max_infer_sql_delay_seconds: float = 1.0
    """`infer` eliminates in DuckDB unless that is estimated to take this much longer than in NumPy."""

    max_spilled_elimination_seconds: float = 120.0
    """A plan that fits in memory only if it spills runs in DuckDB up to this estimated time, and is then sampled."""

    max_exact_interval_cells: int = 2**24
    """The cells that the exact distribution of a total may always read. Beyond that, its limits may be sampled."""

    max_unblocked_candidates: int = 64
    """Up to this many candidates of an `among` read its selector directly. More read it through a tree of blocks."""

    max_candidate_block_size: int = 4
    """The number of candidates, or of smaller blocks, in a block of that tree."""

    max_weight_totals: int = 40
    """The most states of an owner's total of uncertain weights. With more, an exponential race replaces the total."""

    max_shared_weight_totals: int = 10_000
    """The same, for one total that the stored keys of all owners share."""

    max_summed_real_weights: int = 8
    """The most real weights whose total is a term of the density of a stored key. More form an exponential race."""

    max_fetched_rows: int = 250_000
    """With reals in the database, a block of the precision matrix or a target stays there if it has more rows than
    this, and than twice the latents."""

    max_rejection_observations: int = 20
    """The most observations that the Gibbs sampler enforces by rejecting worlds."""

    max_cheap_map_cells: int = 2**12
    """The cells of the largest bucket that MAP search eliminates when the exact plan does not fit."""

    min_variables_for_deferred_map: int = 100_000
    """From this many variables on, MAP search always computes the values without random descendants last."""

    max_exact_em_cells: int = 2**16
    """EM is stochastic if its plan has a larger bucket than this, and also exceeds `max_exact_em_bytes`."""

    max_exact_em_bytes: int = 2**25
    """EM is stochastic if its plan needs more memory than this, and also exceeds `max_exact_em_cells`."""

    max_exact_information_bytes: int = 2**33
    """Mutual information is sampled if its passes, one for each state of the target, need more memory in total."""


_configs = [TuningConfig()]


def get_tuning() -> TuningConfig:
    """Return the thresholds in effect."""
    return _configs[-1]


@contextmanager
def override_tuning(**thresholds: Any) -> Iterator[None]:
    """Replace the fields `thresholds` in every thread, so that a test can run a large model's path on a small one."""
    _configs.append(replace(get_tuning(), **thresholds))
    try:
        yield
    finally:
        _configs.pop()
