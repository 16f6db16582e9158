"""Inference results: the posterior marginals of a query's targets, as arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ranges, expand_segments
from prmdb.budget import require_memory
from prmdb.ground.grounder import Grounding
from prmdb.ground.row_tables import RowTables
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DiscreteDomain, FactorTemplate
from prmdb.skeleton.rows import Relation
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.posterior import DenseColumns
lazy from prmdb.ground.continuous.network import ContinuousNetwork

# An entry's arrays, its columns in the result and their copies in a frame; and the texts of an instance's key and name.
_BYTES_PER_ENTRY, _BYTES_PER_INSTANCE = 110, 200


class GroundMarginals(NamedTuple):
    """Posterior marginals of ground variables. Only those of the targets are guaranteed to be filled in.

    Attributes:
        starts: The offset of each variable's states in `probabilities` and `errors`.
        probabilities: The concatenated marginals.
        errors: The sampling error of each probability, or None if the result was not sampled.
        log_evidence: The log probability of the evidence, which only variable elimination computes.
        sample_count: The number of sampled worlds.
        posterior_error_bound: In a recursive model, an absolute error that adds to each of `errors`.
        sweep_count: The number of sweeps of belief propagation, whose errors are unknown. None for other methods.
        get_chain_residuals: With `EngineSettings.aligns_streams`, maps indices into `probabilities` to each replicate's
            deviation from them. It is None unless the errors come from the spread of Gibbs chains.
    """

    starts: IntArray
    probabilities: FloatArray
    errors: FloatArray | None
    log_evidence: float | None
    sample_count: int = 0
    posterior_error_bound: float = 0.0
    sweep_count: int | None = None
    get_chain_residuals: Callable[[IntArray], FloatArray] | None = None


class SparseMarginals(NamedTuple):
    """A target's marginals in coordinate format, sorted by instance and then by state.

    A declared state has an entry even if its probability is 0.
    """

    states: DiscreteDomain
    instance_indices: IntArray
    state_indices: IntArray
    probabilities: FloatArray
    errors: FloatArray

    def select_entries(self, entry_indices: IntArray) -> SparseMarginals:
        return SparseMarginals(
            self.states,
            self.instance_indices[entry_indices],
            self.state_indices[entry_indices],
            self.probabilities[entry_indices],
            self.errors[entry_indices],
        )


class NumericSummary(NamedTuple):
    """The posterior mean, standard deviation and central interval of each instance of a target, in key order.

    `errors` are those of `means`: 0 if exact, and NaN if unknown. All five are NaN where the variable is NULL.
    """

    means: FloatArray
    sds: FloatArray
    lowers: FloatArray
    uppers: FloatArray
    errors: FloatArray
    # The index among the keys of each element, if only some instances are listed or they are reordered.
    instance_indices: IntArray | None = None

    def get_instance_indices(self) -> IntArray:
        return np.arange(len(self.means)) if self.instance_indices is None else self.instance_indices

    def select_top(self, top: int | None) -> NumericSummary:
        """Return the `top` instances by mean, highest first, or all of them in order if `top` is None."""
        if not top:
            return self
        order = np.argsort(-np.round(self.means, 12), kind="stable")[:top]
        means, sds, lowers, uppers, errors = (column[order] for column in self[:5])
        return NumericSummary(means, sds, lowers, uppers, errors, self.get_instance_indices()[order])


def make_dense_columns(target_index: int, states: DiscreteDomain, has_errors: bool) -> DenseColumns:
    """Return the names of the probability and error columns of a target, with one of each per state."""
    probabilities, errors = (
        tuple(f"{prefix}{target_index}_{index}" for index in range(len(states.values))) for prefix in "pe"
    )
    return DenseColumns(probabilities, errors if has_errors else ())


def sparsify_marginals(
    template: FactorTemplate, states: DiscreteDomain, probabilities: FloatArray, errors: FloatArray
) -> SparseMarginals:
    is_listed = (
        (probabilities > 0) | (errors > 0) | (np.arange(len(states.values)) < len(template.declared_states or ()))
    )
    instances, state_indices = np.nonzero(is_listed)
    return SparseMarginals(states, instances, state_indices, probabilities[is_listed], errors[is_listed])


def require_result_memory(template: FactorTemplate, instance_count: int, entry_count: int) -> None:
    byte_count = _BYTES_PER_ENTRY * entry_count + _BYTES_PER_INSTANCE * instance_count
    fix = f"choose fewer instances with {quote_option('where')}, or publish the posteriors with infer"
    require_memory(byte_count, "the result", f"the {entry_count:,} probabilities of {template}", fix)


def compute_state_scores(states: DiscreteDomain) -> list[float | None]:
    """Return the number that each state contributes to a mean: its value, its index if non-numeric, or None for
    NULL.
    """
    return [
        None if value is None else float(index if isinstance(value, str | tuple) else value)
        for index, value in enumerate(states.values)
    ]


def select_top_entries(entries: SparseMarginals, instance_count: int, top: int) -> IntArray:
    """Return the indices of the entries of the `top` instances by posterior mean, highest first."""
    scores = np.array(compute_state_scores(entries.states), float)[entries.state_indices]
    weights = entries.probabilities * ~np.isnan(scores)
    totals, masses = (
        np.bincount(entries.instance_indices, values, instance_count)
        for values in (weights * np.nan_to_num(scores), weights)
    )
    means = np.divide(totals, masses, out=np.full(instance_count, -np.inf), where=masses > 0)
    top_instances = np.argsort(-np.round(means, 12), kind="stable")[:top]
    sizes = np.bincount(entries.instance_indices, minlength=instance_count)
    return concat_ranges(compute_offsets(sizes)[top_instances], sizes[top_instances])


def build_key_text(parts: Sequence[SqlExpr]) -> SqlExpr:
    """Build the SQL that formats the key `parts` as a query writes them in brackets, quoted where necessary."""
    quoting_sql = (
        r"CASE WHEN regexp_full_match($x, '[\p{L}\p{N}_.-]+') THEN $x "
        "ELSE chr(39) || replace($x, chr(39), repeat(chr(39), 2)) || chr(39) END"
    )
    texts = (build.template(quoting_sql, x=build.cast(part, "VARCHAR")) for part in parts)
    return build.call("concat_ws", build.literal(", "), *texts)


# Maps (indices into the requested rows, variable ids, state indices) to probabilities and errors.
MarginalReader = Callable[[IntArray, IntArray, IntArray], tuple[FloatArray, FloatArray]]


def take_instances(marginals: SparseMarginals | NumericSummary, indices: IntArray) -> SparseMarginals | NumericSummary:
    """Return the marginals of the instances at `indices`, which may repeat, numbered in that order."""
    if isinstance(marginals, NumericSummary):
        means, sds, lowers, uppers, errors = (column[indices] for column in marginals[:5])
        return NumericSummary(means, sds, lowers, uppers, errors)
    starts = np.searchsorted(marginals.instance_indices, indices)
    sizes = np.searchsorted(marginals.instance_indices, indices, side="right") - starts
    return marginals.select_entries(concat_ranges(starts, sizes))._replace(instance_indices=expand_segments(sizes)[0])


def fetch_target_keys(
    grounding: Grounding | ContinuousNetwork, target: QueryTarget, rows: IntArray | None = None
) -> tuple[IntArray, Any]:
    """Return `rows`, by default the row ids of the instances of `target`, and their keys as text."""
    row_table = grounding.row_tables[target.template.relation]
    rows = np.flatnonzero(row_table.evaluate_predicate(target.row_filter)) if rows is None else rows
    if target.model_class and row_table.formatted_keys is None:
        row_table.formatted_keys = row_table.fetch_values(build_key_text(row_table.keys))
    return rows, row_table.formatted_keys[rows] if target.model_class else [""]


def collect_row_marginals(
    grounding: Grounding, template: FactorTemplate, rows: IntArray, read_marginals: MarginalReader
) -> SparseMarginals:
    """Return the marginals of `template` on `rows`, using `read_marginals` for the unobserved variables."""
    block = grounding.variable_blocks[template]
    entry_count = len(rows) * len(block.states.values) if template.declared_states else int(block.sizes[rows].sum())
    require_result_memory(template, len(rows), entry_count)
    entries = collect_domain_entries(grounding, template, rows, read_marginals)
    if template.declared_states:
        return sparsify_marginals(template, entries.states, *densify_marginals(entries, len(rows)))
    order = np.lexsort((entries.state_indices, entries.instance_indices))
    # Omit zero-probability states: a sampled count has thousands of states that occur in no sample.
    return entries.select_entries(order[entries.probabilities[order] > 0])


def collect_domain_entries(
    grounding: Grounding, template: FactorTemplate, rows: IntArray, read_marginals: MarginalReader
) -> SparseMarginals:
    """Return an entry for each state in the domain of each of `rows`, in domain order."""
    block = grounding.variable_blocks[template].select_rows(rows)
    instances, domain_indices = expand_segments(block.sizes)
    columns = _read_entries(grounding, instances, block.variables[instances], domain_indices, read_marginals)
    return SparseMarginals(block.states, instances, block.domains[block.starts[instances] + domain_indices], *columns)


def _read_entries(
    grounding: Grounding,
    instances: IntArray,
    variables: IntArray,
    domain_indices: IntArray,
    read_marginals: MarginalReader,
) -> tuple[FloatArray, FloatArray]:
    """Return the probability and the error of each entry. The arrays have one shape, and variable -1 is certain."""
    observed_states = np.append(grounding.network.observed, 0)[variables]
    probabilities, errors, is_unobserved = (
        (domain_indices == observed_states).astype(float),
        np.zeros(observed_states.shape),
        observed_states < 0,
    )
    probabilities[is_unobserved], errors[is_unobserved] = read_marginals(
        instances[is_unobserved], variables[is_unobserved], domain_indices[is_unobserved]
    )
    return probabilities, errors


def densify_marginals(entries: SparseMarginals, instance_count: int) -> tuple[FloatArray, FloatArray]:
    probabilities, errors = np.zeros((2, instance_count, len(entries.states.values)))
    probabilities[entries.instance_indices, entries.state_indices] = entries.probabilities
    errors[entries.instance_indices, entries.state_indices] = entries.errors
    return probabilities, errors


def format_sampling_note(world_count: int) -> str:
    return f"Sampled {world_count:,} worlds; each error is half the width of a 95% interval."


def _format_propagation_note(sweep_count: int) -> str:
    if not sweep_count:
        return (
            f"Belief propagation met no loop, so {format_option('method', 'exact')} "
            "can give these answers with their errors."
        )
    return f"Belief propagation converged at sweep {sweep_count:,}. Its error is unknown, and can be large."


class GroundResult:
    """The result of exact, sampled or approximate inference on a ground network."""

    def __init__(self, grounding: Grounding, marginals: GroundMarginals) -> None:
        self.grounding, self.marginals, self.log_evidence = grounding, marginals, marginals.log_evidence
        self.is_sampled = marginals.errors is not None
        self.has_errors = self.is_sampled or marginals.posterior_error_bound > 0
        self.method = "sampled" if self.is_sampled else "bounded" if self.has_errors else "exact"
        self.notes = (format_sampling_note(marginals.sample_count),) if self.is_sampled else ()
        if marginals.sweep_count is not None:
            self.method, self.has_errors, self.notes = (
                "approximate",
                False,
                (_format_propagation_note(marginals.sweep_count),),
            )

    @property
    def row_tables(self) -> RowTables:
        return self.grounding.row_tables

    def read_marginals(
        self, _: IntArray, variables: IntArray, domain_indices: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        indices, errors = self.marginals.starts[variables] + domain_indices, self.marginals.errors
        sampling_errors = np.zeros(len(indices)) if errors is None else errors[indices]
        return self.marginals.probabilities[indices], sampling_errors + self.marginals.posterior_error_bound

    def get_row_marginals(self, template: FactorTemplate, rows: IntArray) -> SparseMarginals:
        return collect_row_marginals(self.grounding, template, rows, self.read_marginals)

    def get_marginals(
        self, target: QueryTarget, top: int | None, rows: IntArray | None = None
    ) -> tuple[Any, SparseMarginals]:
        """Return the keys, as text, of all instances of `target`, and the marginals of all or of the `top` by posterior
        mean. If given, the row ids `rows` replace the row filter of `target`.
        """
        rows, keys = fetch_target_keys(self.grounding, target, rows)
        entries = self.get_row_marginals(target.template, rows)
        if self.method == "approximate":
            entries = entries._replace(errors=np.full(len(entries.errors), np.nan))
        return keys, entries.select_entries(select_top_entries(entries, len(rows), top)) if top else entries

    def get_table_marginals(self, targets: Sequence[QueryTarget]) -> dict[str, tuple[Any, SparseMarginals]]:
        """Return `get_marginals` by text, for those of `targets` that are constant tables on all rows of a class.

        The targets of one shape are read together, since a query of a wide model has thousands.
        """
        batches: dict[tuple[Relation, int], list[QueryTarget]] = {}
        for target in targets if self.method != "approximate" else ():
            template = target.template
            if template.constant_table and target.model_class and not (target.row_filter or target.top):
                batches.setdefault((template.relation, template.constant_table.shape[-1]), []).append(target)
        marginals = {}
        for (_, state_count), batch in batches.items():
            rows, keys = fetch_target_keys(self.grounding, batch[0])
            require_result_memory(batch[0].template, len(batch) * len(rows), len(batch) * len(rows) * state_count)
            blocks = [self.grounding.variable_blocks[target.template] for target in batch]
            instances, state_indices = expand_segments(np.full(len(rows), state_count))
            variables = np.array([block.variables for block in blocks])[:, instances]
            instance_matrix, state_matrix, _ = np.broadcast_arrays(instances, state_indices, variables)
            columns = _read_entries(self.grounding, instance_matrix, variables, state_matrix, self.read_marginals)
            for target, block, probabilities, errors in zip(batch, blocks, *columns, strict=True):
                marginals[target.text] = (
                    keys,
                    SparseMarginals(block.states, instances, state_indices, probabilities, errors),
                )
        return marginals


class InferenceResult(Protocol):
    """Posterior marginals, with the label of the `method` that computed them and notes for the user."""

    @property
    def method(self) -> str: ...

    @property
    def notes(self) -> tuple[str, ...]: ...

    @property
    def log_evidence(self) -> float | None: ...

    def get_marginals(self, target: QueryTarget, top: int | None) -> tuple[Any, SparseMarginals | NumericSummary]:
        """Return the keys, as text, and the marginals of the instances of `target`, or of the `top` by mean.

        A real-valued target has a `NumericSummary`.
        """
