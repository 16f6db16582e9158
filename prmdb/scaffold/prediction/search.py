"""The search for a target's parents: lists the candidates, drops the leaks, and selects among the rest."""

from collections.abc import Hashable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.budget import require_memory
from prmdb.errors import DataError, QuestionError
from prmdb.learning.regression.families import Family
from prmdb.learning.structure.selection import Selection, select_terms
from prmdb.options import InferenceOptions
from prmdb.scaffold.prediction.candidates import Candidate, iter_aggregate_candidates, iter_scalar_candidates
from prmdb.scaffold.prediction.cutoffs import find_cutoff
from prmdb.scaffold.prediction.exclusions import Leak, iter_leaks, list_sources, resolve_ban, resolve_banned_candidate
from prmdb.scaffold.prediction.extraction import RowSample
from prmdb.scaffold.prediction.leakage import LeakageDetector
from prmdb.scaffold.prediction.operands import OperandFinder, TableColumn
from prmdb.scaffold.prediction.paths import MAX_PATHS, Path, SchemaGraph
from prmdb.scaffold.prediction.target import Target
from prmdb.source.open_source import Source
from prmdb_sql.database import Database
from prmdb_sql.option_names import format_option
lazy from prmdb.scaffold.prediction.required import evaluate_required

_MAX_SCALAR_CANDIDATES, _MAX_AGGREGATE_CANDIDATES, _MIN_CANDIDATES_PER_PATH = 2_000, 1_500, 100
# The sample has at most this many labelled rows, and fewer if its candidates would exceed this many values.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES = 24_000, 20_000_000
# Each value is held as it was fetched, as a regressor, and as bins and a trend for screening.
_BYTES_PER_VALUE = 32
# The nats by which a candidate must beat another for each further step or operation.
_COST_PER_COMPLEXITY = 0.5


class SearchRequest(NamedTuple):
    """The column `target` to predict, the expressions that must be its parents, and what must not be read."""

    target: str
    required: Sequence[str] = ()
    banned: Sequence[str] = ()


class SearchResult(NamedTuple):
    """The outcome of a search. The column indices in `selection` refer to `candidates`, which start with the required.

    Attributes:
        row_count: The number of labelled rows in `sample`.
        skipped_paths: The range paths that were not searched, or only in part, to bound the cost.
    """

    candidates: Sequence[Candidate]
    required_count: int
    selection: Selection
    sample: RowSample
    row_count: int
    leaks: Sequence[Leak]
    row_counters: Sequence[TableColumn]
    skipped_paths: Sequence[Path]


def search_parents(
    source: Source, graph: SchemaGraph, target: Target, request: SearchRequest, options: InferenceOptions
) -> SearchResult:
    options.progress("listing the candidates", 0.0)
    sources_by_ban = {text: resolve_ban(text, graph) for text in request.banned}
    banned: set[Hashable] = set().union(*sources_by_ban.values())
    unreadable = {TableColumn(target.table, name) for name in (target.column.name, target.outline.frequency) if name}
    finder = OperandFinder(source.database, graph, unreadable | banned)
    candidates, skipped_paths = list_candidates(source.database, graph, finder, banned)
    banned |= {resolve_banned_candidate(text, graph, candidates) for text, names in sources_by_ban.items() if not names}
    candidates = [candidate for candidate in candidates if not banned & list_sources(candidate.expression)]

    options.progress("evaluating the candidates", 0.0)
    max_row_count = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // max(len(candidates), 1))
    sample = RowSample(source.database, graph, target, max_row_count)
    is_labelled = ~np.isnan(sample.outcomes)
    _check_outcomes(sample.outcomes[is_labelled], request)
    required = (
        evaluate_required(source, graph, target, sample, list(dict.fromkeys(request.required)))
        if request.required
        else []
    )
    required_sources: set[Hashable] = set()
    for candidate, _ in required:
        if banned & (sources := list_sources(candidate.expression)):
            raise QuestionError(
                format_option("require", candidate.text), "it reads what is banned", "remove one of the two"
            )
        required_sources |= sources
    byte_count = _BYTES_PER_VALUE * len(sample.outcomes) * len(candidates)
    require_memory(byte_count, format_option("target", request.target), "evaluating the candidate parents")
    values = sample.evaluate_candidates(candidates)
    leaks = list(iter_leaks(graph, LeakageDetector(sample.outcomes, not target.states), candidates, values))
    leaking = frozenset[Hashable]().union(*(leak.sources for leak in leaks))
    usable = required + [
        (candidate, column)
        for candidate, column in zip(candidates, values, strict=True)
        if not leaking & list_sources(candidate.expression)
    ]
    del values

    outcomes = sample.outcomes[is_labelled]
    selection = select_terms(
        [_convert_to_regressor(candidate, column[is_labelled]) for candidate, column in usable],
        outcomes.astype(np.int64) if target.states else outcomes,
        Family(len(target.states) or None),
        None if sample.weights is None else sample.weights[is_labelled],
        required=range(len(required)),
        costs=[_COST_PER_COMPLEXITY * candidate.complexity for candidate, _ in usable],
        progress=lambda fraction: options.progress("selecting the parents", fraction),
    )
    return SearchResult(
        [candidate for candidate, _ in usable],
        len(required),
        selection,
        sample,
        len(outcomes),
        [leak for leak in leaks if not leak.sources <= required_sources],
        [column for column in finder.row_counters if column not in required_sources],
        skipped_paths,
    )


def list_candidates(
    database: Database, graph: SchemaGraph, finder: OperandFinder, banned: set[Hashable]
) -> tuple[list[Candidate], list[Path]]:
    """Return the candidates, grouped by range path, and the range paths that are too large or too many to search."""
    candidates = list(islice(iter_scalar_candidates(graph, finder), _MAX_SCALAR_CANDIDATES))
    paths = [
        path
        for path in graph.list_range_paths()
        if not any(step in banned or TableColumn(step.table, None) in banned for step in path)
    ]
    skipped_paths, remaining_count = [], _MAX_AGGREGATE_CANDIDATES
    for index, path in enumerate(paths):
        if index >= MAX_PATHS or not remaining_count or graph.has_excessive_fan_out(database, path):
            skipped_paths.append(path)
            continue
        if (cutoff := find_cutoff(database, graph, finder, path)) and not cutoff.is_affordable:
            skipped_paths.append(path)
            continue
        # A path leaves at least half of the allowance to the later, longer ones.
        limit = min(remaining_count, max(remaining_count // 2, _MIN_CANDIDATES_PER_PATH))
        aggregates = list(islice(iter_aggregate_candidates(graph, finder, path, cutoff), limit))
        candidates += aggregates
        remaining_count -= len(aggregates)
    return candidates, skipped_paths


def _check_outcomes(outcomes: FloatArray, request: SearchRequest) -> None:
    location = format_option("target", request.target)
    if np.isinf(outcomes).any():
        raise DataError(location, "the column has a value that is infinite or NaN", "replace such values by NULL")
    if len(outcomes) < 2:
        raise DataError(location, "the column is known on fewer than 2 rows", "add rows on which the outcome is known")


def _convert_to_regressor(candidate: Candidate, values: FloatArray) -> np.ndarray:
    """Return `values` as the regression takes them: level codes become integers, with 0 for NULL."""
    return np.nan_to_num(values + 1).astype(np.int32) if candidate.is_categorical else values
