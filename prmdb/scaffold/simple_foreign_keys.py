"""Inference of single-column foreign keys, from names and from the inclusion of values.

The less a name suggests the target, the more the values must: few may dangle, and integers must fit the target's keys
better than chance would have it.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from prmdb.errors import format_list
from prmdb.scaffold.foreign_keys import ForeignKeyCandidate, KeyedTables
from prmdb.scaffold.inclusion import Inclusion, InclusionEstimator
from prmdb.scaffold.key_names import NameMatch, is_same_name, match_reference_name
from prmdb.scaffold.profiles import ColumnProfile, TableProfile, fetch_aggregates
from prmdb_sql import build
from prmdb_sql.external_tables import is_unique_key

MAX_DANGLING_FRACTION = 0.2
_MAX_DANGLING_FRACTION_WITHOUT_NAME = 0.05
_SAMPLING_MARGIN = 0.2
_MAX_VALIDATIONS = 3
# With fewer distinct values than these, all of them, or most of them, may be keys of another table by chance.
_MIN_DISTINCT_COUNT = 3
_MIN_DISTINCT_COUNT_IF_DANGLING = 10
# The limits on `chance_probability` and on `_compute_range_probability`, by whether the name has a key affix.
_MAX_CHANCE_PROBABILITY = {True: 1e-3, False: 1e-6}
_MAX_RANGE_PROBABILITY = {True: 0.05, False: 0.009}
_MIN_DECISIVE_RATIO = 10
# Counts and scores seldom start above this.
_MAX_SMALL_INTEGER = 100
_EQUAL_COUNT_SQL = "count(*) FILTER (CAST($x AS VARCHAR) = CAST($key AS VARCHAR))"


class _Match(NamedTuple):
    """A table whose key a column may refer to.

    Attributes:
        chance_probability: How likely an unrelated column is to fit the key so well; 0 if that is not in doubt.
        is_convincing: Whether the name and the sampled values together suffice for a reference.
    """

    target: str
    name_match: NameMatch
    max_dangling_fraction: float
    chance_probability: float = 0.0
    is_convincing: bool = True


class SimpleForeignKeyDetector:
    """Finds the table, if any, that one column refers to."""

    def __init__(self, tables: KeyedTables) -> None:
        self.tables = tables
        self.estimator = InclusionEstimator(tables)
        self.targets = [name for name, key in tables.keys.items() if len(key) == 1 and tables.profiles[name].row_count]
        self.targets.sort(key=tables.get_precedence, reverse=True)

    def infer_foreign_key(
        self, profile: TableProfile, column: ColumnProfile, extended_tables: Mapping[str, str]
    ) -> ForeignKeyCandidate | None:
        """Return the validated foreign key of `column`, a rejected one that is worth reporting, or None.

        Args:
            extended_tables: For each table whose key is known to be a foreign key, the target of that.
        """
        name = self.tables.names[profile.name].columns[column.name]
        name_matches = self._match_names(profile, column)
        named_targets = [target for target in name_matches if name_matches[target] >= NameMatch.QUALIFIED]
        named_targets.sort(key=name_matches.__getitem__, reverse=True)
        hinted_targets = [
            target for target in name_matches if name_matches[target] == NameMatch.HINT and column.is_text
        ]
        alternate_keys = list(self._iter_alternate_keys(profile, column, named_targets or hinted_targets))
        if foreign_key := self._find_alternate_key(profile, [key for key, is_named in alternate_keys if is_named]):
            return foreign_key
        # A column that is named as the key of one table is no foreign key to another one, whatever its values are.
        is_own_key = (column.name,) == self.tables.keys[profile.name]
        is_claimed = named_targets or (is_own_key and self.tables.names[profile.name].is_entity_name(name))
        targets = named_targets if is_claimed and name.is_key_like else name_matches
        matches = [match for target in targets if (match := self._match(profile, column, target, name_matches[target]))]
        matches.sort(key=lambda match: (-match.name_match, match.chance_probability))
        for _, group in groupby(filter(lambda match: match.is_convincing, matches), lambda match: match.name_match):
            if foreign_key := self._choose_foreign_key(profile, column, list(group), extended_tables):
                return foreign_key
        if foreign_key := self._find_alternate_key(profile, [key for key, is_named in alternate_keys if not is_named]):
            return foreign_key
        if is_own_key or not name.is_key_like or name.is_number_like or not name.stem_words:
            return None
        return self._explain_rejection(profile, column, named_targets, matches)

    def _match_names(self, profile: TableProfile, column: ColumnProfile) -> dict[str, NameMatch]:
        """Return the tables that `column` may refer to, in order of precedence, with the match of its name to each."""
        names, targets = self.tables.names[profile.name], self.targets
        if (column.name,) == self.tables.keys[profile.name] and profile.name in targets:
            targets = targets[: targets.index(profile.name)]
            targets = [target for target in targets if not names.is_partition_of(self.tables.names[target])]
        return {
            target: match_reference_name(
                names.columns[column.name],
                self.tables.names[target],
                self.tables.keys[target][0],
                target == profile.name,
            )
            for target in targets
        }

    def _match(self, profile: TableProfile, column: ColumnProfile, target: str, name_match: NameMatch) -> _Match | None:
        """Compare the sample of `column` with the keys of `target`. Return None if that rules the reference out."""
        if column.is_date and name_match < NameMatch.QUALIFIED:
            return None
        sample = self.estimator.samples[profile.name][column.name]
        inclusion = self.estimator.estimate_inclusion(sample, target)
        is_named = name_match >= NameMatch.QUALIFIED
        max_dangling_fraction = MAX_DANGLING_FRACTION if is_named else _MAX_DANGLING_FRACTION_WITHOUT_NAME
        if inclusion.matched_fraction < 1 - max_dangling_fraction - _SAMPLING_MARGIN:
            return None
        match = _Match(target, name_match, max_dangling_fraction)
        if sample.integer_range:
            return self._match_integers(profile, column, match, inclusion)
        name = self.tables.names[profile.name].columns[column.name]
        if is_named or (name_match and not name.is_generic):
            return match
        if column.distinct_count >= _MIN_DISTINCT_COUNT_IF_DANGLING:
            return match
        is_own_key = (column.name,) == self.tables.keys[profile.name]
        is_convincing = column.distinct_count >= _MIN_DISTINCT_COUNT and not is_own_key
        return match._replace(max_dangling_fraction=0, is_convincing=is_convincing)

    def _match_integers(
        self, profile: TableProfile, column: ColumnProfile, match: _Match, inclusion: Inclusion
    ) -> _Match | None:
        """Return `match` with the strength of the evidence, given that small integers are keys of almost any table."""
        names, target_names = self.tables.names[profile.name], self.tables.names[match.target]
        (key,) = self.tables.keys[match.target]
        name, key_sample = names.columns[column.name], self.estimator.samples[match.target].get(key)
        column_range = self.estimator.samples[profile.name][column.name].integer_range
        assert column_range
        is_own_key = (column.name,) == self.tables.keys[profile.name]
        if not key_sample or not key_sample.integer_range:
            return match if match.name_match >= NameMatch.QUALIFIED else None
        if inclusion.chance_probability <= _MAX_CHANCE_PROBABILITY[name.is_key_like]:
            return match if match.name_match or not name.is_measurement else None
        (minimum, maximum), (key_minimum, key_maximum) = column_range, key_sample.integer_range
        is_counter = minimum in (0, 1) and column.non_null_count == maximum - minimum + 1 <= 2 * column.distinct_count
        if is_own_key and is_counter and names.last_words & {name.stem} and maximum != key_maximum:
            return None
        is_identifier = name.is_key_like and not name.is_number_like
        is_key_name = is_same_name(name, target_names.columns[key])
        if match.name_match >= NameMatch.QUALIFIED and (is_identifier or (is_key_name and name.is_key_like)):
            return match
        if is_own_key and match.name_match < NameMatch.KEY:
            return None
        if match.name_match and is_identifier and name.stem_words:
            return match
        if name.is_self_role and match.name_match and minimum >= key_minimum:
            return match
        if name.is_measurement and not is_key_name:
            return None
        if match.name_match:
            is_spread = 2 * maximum >= key_minimum + key_maximum - 1 or key_minimum > _MAX_SMALL_INTEGER
            is_varied = match.name_match >= NameMatch.KEY or column.distinct_count >= _MIN_DISTINCT_COUNT
            return match if is_spread and is_varied else None
        if maximum > key_maximum or (minimum < key_minimum and not is_identifier) or is_counter:
            return None
        range_probability = _compute_range_probability(column_range, key_sample.integer_range)
        mean_gap = (key_maximum - key_minimum + 1) / max(column.distinct_count, 1)
        is_convincing = (
            range_probability <= _MAX_RANGE_PROBABILITY[is_identifier]
            and max(key_maximum - maximum, minimum - key_minimum) <= 5 * mean_gap
            and column.distinct_count >= _MIN_DISTINCT_COUNT_IF_DANGLING
        )
        if match.target == profile.name and not is_convincing:
            return None
        return match._replace(
            max_dangling_fraction=0, chance_probability=range_probability, is_convincing=is_convincing
        )

    def _choose_foreign_key(
        self, profile: TableProfile, column: ColumnProfile, matches: list[_Match], extended_tables: Mapping[str, str]
    ) -> ForeignKeyCandidate | None:
        """Return the best valid foreign key among `matches`, whose names match equally well; rejected if it is tied."""
        name = self.tables.names[profile.name].columns[column.name]
        targets = {match.target for match in matches}
        matches = [
            match
            for match in matches
            if extended_tables.get(match.target) not in targets
            and match.chance_probability <= _MIN_DECISIVE_RATIO * matches[0].chance_probability
        ] or matches
        if name.is_self_role:
            matches = [match for match in matches if match.target == profile.name] or matches
        if matches[1:] and matches[0].chance_probability and not name.is_key_like:
            return None
        validated = [
            self._validate(profile, column, match.target, match.max_dangling_fraction)
            for match in matches[:_MAX_VALIDATIONS]
        ]
        valid_keys = [foreign_key for foreign_key in validated if not foreign_key.rejection_reason]
        if not valid_keys:
            return None
        best = min(valid_keys, key=lambda foreign_key: foreign_key.dangling_count)
        tied_targets = [key.target for key in valid_keys if key.dangling_count == best.dangling_count]
        if not tied_targets[1:] or (column.name,) == self.tables.keys[profile.name]:
            return best
        return best._replace(
            rejection_reason=f"its values are keys of several tables, such as {format_list(tied_targets)}"
        )

    def _iter_alternate_keys(
        self, profile: TableProfile, column: ColumnProfile, named_targets: list[str]
    ) -> Iterator[tuple[ForeignKeyCandidate, bool]]:
        """Yield candidates that lead to a column of one of `named_targets` that is not its key but may be unique.

        Each comes with whether `column` is named after that column, as `country_code` is after `code`.
        """
        name = self.tables.names[profile.name].columns[column.name]
        for target in named_targets[:_MAX_VALIDATIONS]:
            target_profile, target_names = self.tables.profiles[target], self.tables.names[target]
            (key,) = self.tables.keys[target]
            if target == profile.name or name.text.endswith(target_names.columns[key].text):
                continue
            for other in target_profile.columns.values():
                other_name = target_names.columns[other.name]
                is_named = other_name.is_key_like and name.text.endswith(other_name.text)
                if (
                    other.name != key
                    and (is_named or (other.is_text and column.is_text))
                    and 2 * other.distinct_count >= other.non_null_count == target_profile.row_count
                ):
                    yield ForeignKeyCandidate((column.name,), target, (other.name,)), is_named

    def _find_alternate_key(
        self, profile: TableProfile, candidates: list[ForeignKeyCandidate]
    ) -> ForeignKeyCandidate | None:
        for candidate in candidates[:_MAX_VALIDATIONS]:
            foreign_key = self.tables.validate_foreign_key(profile, candidate, _MAX_DANGLING_FRACTION_WITHOUT_NAME)
            target_rows = self.tables.profiles[candidate.target].table.relation
            if not foreign_key.rejection_reason and is_unique_key(
                self.tables.database, target_rows, candidate.target_keys
            ):
                return foreign_key
        return None

    def _explain_rejection(
        self, profile: TableProfile, column: ColumnProfile, named_targets: list[str], matches: list[_Match]
    ) -> ForeignKeyCandidate | None:
        """Return the rejected foreign key to the table that `column` is named after, or that has all its values."""
        if named_targets:
            foreign_key = self._validate(profile, column, named_targets[0], MAX_DANGLING_FRACTION)
            return foreign_key if foreign_key.rejection_reason else None
        if not matches or (foreign_key := self._validate(profile, column, matches[0].target, 0)).dangling_count:
            return None
        noun = "few values" if column.is_text else "small numbers"
        return foreign_key._replace(
            rejection_reason=f"its values are keys of {foreign_key.target}, but {noun} can be so by chance"
        )

    def _validate(
        self, profile: TableProfile, column: ColumnProfile, target: str, max_dangling_fraction: float
    ) -> ForeignKeyCandidate:
        candidate = ForeignKeyCandidate((column.name,), target, self.tables.keys[target])
        foreign_key = self.tables.validate_foreign_key(profile, candidate, max_dangling_fraction)
        if target == profile.name and foreign_key.is_one_to_one and not foreign_key.rejection_reason:
            key = build.column(foreign_key.target_keys[0])
            equal_count = build.template(_EQUAL_COUNT_SQL, x=build.column(column.name), key=key)
            if (
                2 * fetch_aggregates(self.tables.database, profile.table.relation, [equal_count])[0]
                > column.non_null_count
            ):
                return foreign_key._replace(rejection_reason="on most rows it is a copy of the row's own key")
        return foreign_key


def _compute_range_probability(column_range: tuple[float, float], key_range: tuple[float, float]) -> float:
    """Return about the probability that an unrelated column's range ends so near to `key_range`, inside it.

    Each end is taken as uniform between 0 and the key's. Many columns start at 0 or 1, so that is no evidence.
    """
    (minimum, maximum), (key_minimum, key_maximum) = column_range, key_range
    upper_probability = (key_maximum - maximum + 1) / max(abs(key_maximum), 1)
    lower_probability = (abs(minimum - key_minimum) + 1) / max(abs(key_minimum), 1)
    return min(upper_probability, 1) * min(lower_probability, 1)
