"""Accumulation of many scenarios' marginals, from any evaluation method, into one table of deltas from the baseline."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import (
    FloatArray,
    IntArray,
    compute_offsets,
    compute_unique,
    concat_ints,
    concat_ranges,
    factorize_keys,
    mark_run_starts,
)
from prmdb.compiler.grouping import Grouping
from prmdb.compiler.targets import format_variable_names
from prmdb.engines.results import SparseMarginals
from prmdb.engines.summaries import has_numeric_states, summarize_marginals
from prmdb.ground.evidence_changes import BASELINE_SCENARIO_ID
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DiscreteDomain
from prmdb.output.row_columns import name_row_column
from prmdb.scenarios.summary_rows import METHODS, SUMMARY_COLUMNS, SummaryRows
from prmdb.skeleton.aggregate_rows import GroupRelation

# Two exact methods agree within this relative error, so a smaller delta is reported as zero.
_ROUNDING_TOLERANCE = 1e-13
# Separates the text of a grouped target from the key of the group, in the internal name of a variable.
_GROUP_SEPARATOR = "\0"


class _ResultRows(NamedTuple):
    """The result as parallel arrays. `state_ranks` is the sort key of the states of one variable."""

    scenario_ids: IntArray
    variable_codes: IntArray
    state_codes: IntArray
    state_ranks: FloatArray
    baselines: FloatArray
    probabilities: FloatArray
    errors: FloatArray


class _StringEncoder(dict[str, int]):
    """A dictionary encoding, which assigns the next integer code to each new string."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))

    def encode_texts(self, texts: Iterable[str]) -> IntArray:
        return np.fromiter(map(self.__getitem__, texts), np.int64)

    def get_texts(self) -> np.ndarray:
        """Return the strings indexed by code, followed by None, which code -1 selects."""
        return np.array([*self, None], object)


class ScenarioResults:
    """The marginals of the baseline and of each scenario.

    Variables and states are identified by name, since two groundings of a model have no indices in common.
    """

    def __init__(self, scenario_count: int, target_texts: Sequence[str]) -> None:
        self._variable_names, self._state_labels = _StringEncoder(), _StringEncoder()
        self._target_ranks = {text: rank for rank, text in enumerate(target_texts)}
        # The rank of each variable's target, by the code of its name.
        self._variable_ranks: list[int] = []
        self.summaries = SummaryRows()
        self.is_baseline_sampled = self.is_approximate = False
        self.is_impossible, self.is_sampled = np.zeros((2, scenario_count), bool)
        # Whether a scenario's errors are those of its probabilities, and so independent of the baseline's.
        self.is_independent = np.zeros(scenario_count, bool)
        # Whether those errors come from the baseline's own draws instead, so that only their sum is a bound.
        self.is_correlated = np.zeros(scenario_count, bool)
        # In a recursive model, the bound on the absolute error of any one probability.
        self.posterior_error_bound = 0.0
        self._numeric_codes: list[IntArray] = []
        self._chunks: list[tuple[Any, ...]] = []
        self._unchanged_pairs: list[tuple[IntArray, IntArray]] = []

    def encode_instances(self, target: QueryTarget, keys: Any, indices: IntArray | None = None) -> IntArray:
        """Return the code of the name of each instance of `target` with `keys`, or of those at `indices` among them."""
        keys = keys[indices] if target.model_class and indices is not None else keys
        names = format_variable_names(target, keys)
        if isinstance(target.template.relation, GroupRelation):
            names = [f"{target.text}{_GROUP_SEPARATOR}{key}" for key in keys]
        codes = self._variable_names.encode_texts(names)
        rank = self._target_ranks.get(target.text, len(self._target_ranks))
        self._variable_ranks += [rank] * (len(self._variable_names) - len(self._variable_ranks))
        return codes if indices is None else np.broadcast_to(codes, len(indices))

    def encode_entries(self, variable_codes: IntArray, marginals: SparseMarginals) -> IntArray:
        """Return a key for the variable and state of each entry. `variable_codes` has one element per instance."""
        state_codes = self._state_labels.encode_texts(map(format_state, marginals.states.values))
        return variable_codes[marginals.instance_indices] << 30 | state_codes[marginals.state_indices]

    def add_marginals(self, scenario_ids: IntArray, variable_codes: IntArray, marginals: SparseMarginals) -> None:
        """Record `marginals`. `scenario_ids` and `variable_codes` have one element per instance."""
        state_values, is_numeric = marginals.states.values, has_numeric_states(marginals.states)
        if is_numeric:
            self._numeric_codes.append(variable_codes)
        state_ranks = np.array(
            [np.inf if value is None else value if is_numeric else index for index, value in enumerate(state_values)],
            float,
        )
        state_codes = self._state_labels.encode_texts(map(format_state, state_values))
        entry_ids = (scenario_ids[marginals.instance_indices], variable_codes[marginals.instance_indices])
        self._chunks.append(
            (
                *entry_ids,
                state_codes[marginals.state_indices],
                state_ranks[marginals.state_indices],
                marginals.probabilities,
                marginals.errors,
            )
        )

    def add_baseline(self, variable_codes: IntArray, marginals: SparseMarginals) -> None:
        self.add_marginals(np.full(len(variable_codes), BASELINE_SCENARIO_ID), variable_codes, marginals)

    def add_unchanged(self, scenario_ids: IntArray, variable_codes: IntArray) -> None:
        """Record the (scenario, variable) pairs whose marginals equal the baseline's."""
        self._unchanged_pairs.append((scenario_ids, variable_codes))

    def build_columns(self, scenario_names: np.ndarray, grouping: Grouping, interval: float | None) -> dict[str, Any]:
        """Return the result columns, sorted by scenario, variable and state, with one row per impossible scenario.

        Args:
            interval: If given, each numeric or boolean variable has one row, whose limits hold this central mass.
        """
        parts = list(self._iter_marginal_rows(interval)) if self._chunks else []
        parts += [self.summaries.build_columns(len(self._variable_names))] if self.summaries else []
        impossible_ids = np.flatnonzero(self.is_impossible)
        masks = [~self.is_impossible[part["scenario"]] for part in parts]
        parts.append({"scenario": impossible_ids, "method": np.full(len(impossible_ids), METHODS.index("impossible"))})
        is_kept = np.concatenate([*masks, np.ones(len(impossible_ids), bool)])

        def concat_column(name: str, default: float = np.nan) -> Any:
            chunks = [part[name] if name in part else np.full(len(part["scenario"]), default) for part in parts]
            return np.concatenate(chunks)[is_kept]

        scenario_ids, variable_codes = concat_column("scenario"), concat_column("variable", -1)
        variable_order = np.argsort(np.argsort([*self._variable_ranks, -1], kind="stable"))
        order = np.lexsort((concat_column("rank"), scenario_ids * len(variable_order) + variable_order[variable_codes]))
        variable_codes, names = variable_codes[order], self._variable_names.get_texts()
        group_columns = {}
        if grouping.texts:
            name_parts = [(name or "").partition(_GROUP_SEPARATOR) for name in names]
            names = np.array([text or None for text, _, _ in name_parts], object)
            group_columns = grouping.build_columns([key for _, _, key in name_parts])
        value_names = (
            "baseline",
            "probability",
            "delta",
            *(SUMMARY_COLUMNS if interval or self.summaries else ()),
            "error",
        )
        return {
            "scenario": scenario_names[scenario_ids[order]],
            "variable": names[variable_codes],
            **{name_row_column(text): values[variable_codes].tolist() for text, values in group_columns.items()},
            "state": self._state_labels.get_texts()[concat_column("state", -1)[order]],
            **{name: concat_column(name)[order] for name in value_names},
            "method": np.array(METHODS, object)[concat_column("method")[order]],
        }

    def _iter_marginal_rows(self, interval: float | None) -> Iterator[dict[str, Any]]:
        """Yield the rows by state, and with `interval` those that summarize the numeric variables instead."""
        rows = self._join_with_baseline()
        rows = rows._replace(errors=rows.errors + 2 * self.posterior_error_bound)
        method_codes = np.where(
            self.is_sampled | self.is_baseline_sampled,
            METHODS.index("sampled"),
            METHODS.index("bounded" if self.posterior_error_bound else "exact"),
        )
        if self.is_approximate:
            method_codes[:] = METHODS.index("approximate")
        if interval:
            is_numeric = np.isin(rows.variable_codes, concat_ints(*self._numeric_codes))
            columns = _summarize_rows(_ResultRows._make(array[is_numeric] for array in rows), interval)
            yield columns | {"method": method_codes[columns["scenario"]]}
            rows = _ResultRows._make(array[~is_numeric] for array in rows)
        columns = dict(
            zip(("scenario", "variable", "state", "rank", "baseline", "probability", "error"), rows, strict=True)
        )
        yield columns | {"delta": rows.probabilities - rows.baselines, "method": method_codes[rows.scenario_ids]}

    def _join_with_baseline(self) -> _ResultRows:
        """Full-outer-join each scenario's marginals with the baseline's: a row for each state that either has."""
        scenario_ids, variable_codes, state_codes, state_ranks, probabilities, errors = map(
            np.concatenate, zip(*self._chunks, strict=True)
        )
        state_count, variable_count = max(len(self._state_labels), 1), max(len(self._variable_names), 1)
        cell_codes = variable_codes * state_count + state_codes
        baseline_indices = np.flatnonzero(scenario_ids == BASELINE_SCENARIO_ID)
        baseline_indices = baseline_indices[np.unique(cell_codes[baseline_indices], return_index=True)[1]]
        scenario_indices = np.flatnonzero((scenario_ids != BASELINE_SCENARIO_ID) & ~self.is_impossible[scenario_ids])
        unchanged_pairs = concat_ints(*(ids * variable_count + codes for ids, codes in self._unchanged_pairs))
        unchanged_pairs = unchanged_pairs[~self.is_impossible[unchanged_pairs // variable_count]]

        pairs = compute_unique(
            concat_ints(
                scenario_ids[scenario_indices] * variable_count + variable_codes[scenario_indices], unchanged_pairs
            )
        )
        baseline_sizes = np.bincount(variable_codes[baseline_indices], minlength=variable_count)
        matched_indices = baseline_indices[
            concat_ranges(
                compute_offsets(baseline_sizes)[pairs % variable_count], baseline_sizes[pairs % variable_count]
            )
        ]
        baseline_keys = (
            np.repeat(pairs, baseline_sizes[pairs % variable_count]) * state_count + state_codes[matched_indices]
        )
        scenario_keys = scenario_ids[scenario_indices] * variable_count * state_count + cell_codes[scenario_indices]
        keys = compute_unique(concat_ints(baseline_keys, scenario_keys))
        baseline, probability, baseline_error, error, rank = np.zeros((5, len(keys)))
        indices = np.searchsorted(keys, scenario_keys)
        probability[indices], error[indices], rank[indices] = (
            probabilities[scenario_indices],
            errors[scenario_indices],
            state_ranks[scenario_indices],
        )
        indices = np.searchsorted(keys, baseline_keys)
        baseline[indices], baseline_error[indices], rank[indices] = (
            probabilities[matched_indices],
            errors[matched_indices],
            state_ranks[matched_indices],
        )

        scenario, variable = np.divmod(keys // state_count, variable_count)
        # A computed state that none of a scenario's worlds shows has no entry. Its delta has the baseline's error, and
        # a bound on unvisited worlds, which the smallest error among the variable's other states includes.
        is_missing = (probability == 0) & (error == 0)
        min_errors = np.full(len(pairs), np.inf)
        np.minimum.at(min_errors, np.searchsorted(pairs, scenario_keys // state_count), errors[scenario_indices])
        min_errors[np.isinf(min_errors)] = 0
        error[is_missing] = min_errors[np.searchsorted(pairs, keys[is_missing] // state_count)]
        paired_error = np.where(is_missing, np.maximum(error, baseline_error), error)
        combined = np.where(self.is_correlated[scenario], error + baseline_error, np.hypot(error, baseline_error))
        error = np.where(self.is_independent[scenario], combined, paired_error)
        is_unaffected = np.isin(keys // state_count, unchanged_pairs)
        equals_baseline = is_unaffected | (abs(probability - baseline) <= _ROUNDING_TOLERANCE * baseline)
        probability[equals_baseline], error[is_unaffected] = baseline[equals_baseline], 0
        baseline[baseline_sizes[variable] == 0] = np.nan
        return _ResultRows(scenario, variable, keys % state_count, rank, baseline, probability, error)


def _summarize_rows(rows: _ResultRows, interval: float) -> dict[str, Any]:
    """Return one row for each scenario and variable of `rows`, whose `state_ranks` are the values of their states."""
    order = np.lexsort((rows.state_ranks, rows.variable_codes, rows.scenario_ids))
    rows = _ResultRows._make(array[order] for array in rows)
    is_first = mark_run_starts(rows.scenario_ids << 32 | rows.variable_codes)
    representatives, state_indices = factorize_keys(rows.state_ranks)
    values = tuple(None if value == np.inf else value for value in rows.state_ranks[representatives].tolist())
    entries = DiscreteDomain(values, "DOUBLE"), np.cumsum(is_first) - 1, state_indices
    # The deltas of the probabilities sum to 0, so their errors bound that of the mean's delta as they would a mean's.
    summary, baseline = (
        summarize_marginals(SparseMarginals(*entries, np.nan_to_num(probabilities), rows.errors), interval)
        for probabilities in (rows.probabilities, rows.baselines)
    )
    return {
        "scenario": rows.scenario_ids[is_first],
        "variable": rows.variable_codes[is_first],
        "baseline": baseline.means,
        "delta": summary.means - baseline.means,
        **dict(zip((*SUMMARY_COLUMNS, "error"), summary, strict=False)),
    }
