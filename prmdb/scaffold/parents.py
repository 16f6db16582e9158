"""The choice of each attribute's parents in a starter model.

As in the K2 algorithm, parents precede their child in a fixed order, so the graph is acyclic. A categorical attribute
gets a table, unless a number helps to predict it. It then gets a regression, as a real attribute always does.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prmdb.learning.structure.greedy import CodedColumn, ParentPath, encode_quantiles, select_parents
from prmdb.scaffold.outline import ClassOutline
from prmdb.scaffold.parent_candidates import (
    ParentCandidate,
    iter_column_candidates,
    iter_referenced_candidates,
    sample_values,
)
from prmdb.scaffold.stored_copies import name_stored_copies
from prmdb_sql.database import Database
lazy from prmdb.learning.regression.families import Family
lazy from prmdb.learning.structure.selection import select_terms

_MAX_CANDIDATES = 40
# These bound the cost of the regressions, in `init` and in `learn`.
_MAX_REGRESSION_TERMS = 3
_MAX_REGRESSION_ROWS = 2_000
_MAX_REGRESSION_STATES = 10
_MIN_REGRESSION_ROWS = 10
# In a model with more attributes, terms are selected as a table's parents are, by the quantiles of the numbers.
_MAX_CROSS_VALIDATED_ATTRIBUTES = 60


class ParentChoice(NamedTuple):
    """The parents of an attribute, which are the terms of a regression if `is_regression`, and otherwise index a table.

    `moments` are the mean and the standard deviation of a real attribute on the sampled rows.
    """

    chains: Sequence[ParentPath]
    is_regression: bool = False
    moments: tuple[float, float] | None = None


def choose_parents(
    database: Database, outline: ClassOutline, outlines_by_table: Mapping[str, ClassOutline]
) -> dict[str, ParentChoice]:
    """Return the selected parents of each attribute of `outline`, by column name."""
    if not outline.attributes and not outline.real_attributes:
        return {}
    own_candidates = list(iter_column_candidates(outline))
    referenced_candidates = list(iter_referenced_candidates(outline, outlines_by_table))
    # A column with missing values is the more likely query target, so it follows the columns that may predict it.
    children = sorted((child for child in own_candidates if not child.is_number), key=lambda child: child.has_missing)
    referenced = [candidate for candidate in referenced_candidates if not candidate.is_number][:_MAX_CANDIDATES]
    numbers = [candidate for candidate in (*own_candidates, *referenced_candidates) if candidate.is_number]
    numbers = numbers[:_MAX_CANDIDATES]
    reals = [ParentCandidate((column.name,), column, True, is_number=True) for column in outline.real_attributes]
    copies = [
        ParentCandidate((copy_name,), outline.profile.columns[name], is_number=True)
        for name, copy_name in name_stored_copies(outline, outlines_by_table).items()
    ][:_MAX_CANDIDATES]
    candidates = [*children, *referenced, *numbers, *reals, *copies]
    selector = _ParentSelector(database, outline, outlines_by_table, candidates)
    # A complete attribute may be the parent of a real, so reading that real's copy too would count it twice.
    choices = {
        child.column.name: selector.select_categorical_parents(
            child,
            [*referenced, *children[:index][-_MAX_CANDIDATES:]],
            [*numbers, *copies] if child.has_missing else numbers,
        )
        for index, child in enumerate(children)
    }
    real_candidates = [*children[-_MAX_CANDIDATES:], *referenced, *numbers]
    return choices | {child.column.name: selector.select_real_parents(child, real_candidates) for child in reals}


class _ParentSelector:
    """Selects the parents of attributes of `outline` among `candidates`, on a sample of the rows."""

    def __init__(
        self,
        database: Database,
        outline: ClassOutline,
        outlines_by_table: Mapping[str, ClassOutline],
        candidates: Sequence[ParentCandidate],
    ) -> None:
        self.values, self.weights = sample_values(database, outline, outlines_by_table, candidates)
        attribute_count = sum(len(other.attributes + other.real_attributes) for other in outlines_by_table.values())
        self.is_cross_validated = attribute_count <= _MAX_CROSS_VALIDATED_ATTRIBUTES
        self.coded_columns = {candidate.chain: self._encode_candidate(candidate) for candidate in candidates}

    def select_categorical_parents(
        self, child: ParentCandidate, categories: Sequence[ParentCandidate], numbers: Sequence[ParentCandidate]
    ) -> ParentChoice:
        table = ParentChoice(self._select_table_parents(child, categories))
        # Binned numbers are far cheaper to score than a regression is to fit.
        if len(child.column.state_counts) > _MAX_REGRESSION_STATES or not self._select_table_parents(child, numbers):
            return table
        number_chains = {number.chain for number in numbers}
        has_missing_parent = any(self.coded_columns[chain].has_missing for chain in table.chains)
        if has_missing_parent and number_chains.isdisjoint(self._select_table_parents(child, [*categories, *numbers])):
            return table
        chains = self._select_regression_terms(child, [*categories, *numbers])
        return table if number_chains.isdisjoint(chains) else ParentChoice(chains, is_regression=True)

    def select_real_parents(self, child: ParentCandidate, candidates: Sequence[ParentCandidate]) -> ParentChoice:
        values = self.values[child.chain]
        values = values[~np.isnan(values)]
        if len(np.unique(values)) < 2:
            values = np.array([child.column.minimum, child.column.maximum])
        chains = self._select_regression_terms(child, candidates)
        return ParentChoice(chains, is_regression=True, moments=(float(values.mean()), float(values.std(ddof=1))))

    def _encode_candidate(self, candidate: ParentCandidate) -> CodedColumn:
        values = self.values[candidate.chain]
        if candidate.is_number:
            return CodedColumn(candidate.chain, *encode_quantiles(values), candidate.has_missing)
        state_count = len(candidate.column.state_counts)
        return CodedColumn(candidate.chain, values.astype(np.int64), state_count, candidate.has_missing)

    def _select_table_parents(self, child: ParentCandidate, candidates: Sequence[ParentCandidate]) -> list[ParentPath]:
        columns = [self.coded_columns[candidate.chain] for candidate in candidates]
        return select_parents(self.coded_columns[child.chain], columns, self.weights)

    def _select_regression_terms(
        self, child: ParentCandidate, candidates: Sequence[ParentCandidate]
    ) -> list[ParentPath]:
        """Return the terms for `child`. All are observed on every row, which keeps `learn` and inference exact."""
        candidates = [candidate for candidate in candidates if not candidate.has_missing]
        if not self.is_cross_validated:
            return self._select_table_parents(child, candidates)
        rows = np.flatnonzero(self.coded_columns[child.chain].codes)[:_MAX_REGRESSION_ROWS]
        columns = [self._get_regression_values(candidate)[rows] for candidate in candidates]
        outcomes = self._get_regression_values(child)[rows]
        if not candidates or len(rows) < _MIN_REGRESSION_ROWS or np.ptp(outcomes) == 0:
            return []
        family = Family(None if child.is_number else len(child.column.state_counts))
        selection = select_terms(columns, outcomes, family, max_terms=_MAX_REGRESSION_TERMS, with_interactions=False)
        return [candidates[term.columns[0]].chain for term in selection.terms]

    def _get_regression_values(self, candidate: ParentCandidate) -> np.ndarray:
        """Return the magnitudes of a number, or the state indices of a category."""
        return self.values[candidate.chain] if candidate.is_number else self.coded_columns[candidate.chain].codes - 1
