"""Estimates of how much of each column is included in each table's key, from a sample of the column's values.

All pairs together take two statements for each table, and so one pass over its rows and one over its keys.
"""

import math
import re
from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np

from prmdb.scaffold.foreign_keys import SENTINEL_TEXTS, KeyedTables
from prmdb.scaffold.profiles import ColumnProfile, TableProfile, fetch_aggregates
from prmdb_sql import build

_SAMPLE_SIZE = 64
_INTEGER_PATTERN = re.compile(r"-?[0-9]{1,30}")
_SAMPLE_SQL = "min_by($x, $priority, $size) FILTER ($x IS NOT NULL)"
_MATCHES_SQL = "SELECT p.text FROM $probes AS p SEMI JOIN $rows AS t ON p.text = CAST($key AS VARCHAR)"


class ValueSample(NamedTuple):
    """The values of a column on some rows, as text.

    Attributes:
        counts: The number of sampled rows with each value.
        integer_range: The column's minimum and maximum if its values are integers, of any SQL type; otherwise None.
        controls: For such a column, each value plus the step between values. Their share that are keys of a table
            estimates the probability that a value is one by chance.
    """

    counts: Counter[str]
    integer_range: tuple[float, float] | None
    controls: frozenset[str]


class Inclusion(NamedTuple):
    """The comparison of a `ValueSample` with a key.

    Attributes:
        matched_fraction: The share of the sampled rows that match, of those that match or have no sentinel.
        chance_probability: The probability of so many matches if an integer is as likely to be a key as its control.
    """

    matched_fraction: float
    chance_probability: float


def can_be_foreign_key(column: ColumnProfile) -> bool:
    """Return whether `column` has values of a suitable type. Frames store nullable integers as floats."""
    return column.non_null_count > 0 and (column.has_key_type or column.is_whole or column.is_date)


class InclusionEstimator:
    """Compares samples of the columns of `tables` with their single-column keys."""

    def __init__(self, tables: KeyedTables) -> None:
        self.tables = tables

    @cached_property
    def samples(self) -> dict[str, dict[str, ValueSample]]:
        """A sample of each column that can be a foreign key, by table name and column name."""
        return {table_name: self._fetch_samples(profile) for table_name, profile in self.tables.profiles.items()}

    def estimate_inclusion(self, sample: ValueSample, target: str) -> Inclusion:
        keys = self._probed_keys[target]
        matches = keys.intersection(sample.counts)
        if not matches:
            return Inclusion(0.0, 1.0)
        misses = sample.counts.keys() - matches - SENTINEL_TEXTS
        matched_count, missed_count = (sum(map(sample.counts.__getitem__, texts)) for texts in (matches, misses))
        match_rate = (len(keys & sample.controls) + 1) / (len(sample.controls) + 2)
        # A union bound on the binomial tail.
        chance_probability = math.comb(len(matches) + len(misses), len(misses)) * match_rate ** len(matches)
        return Inclusion(matched_count / (matched_count + missed_count), min(chance_probability, 1.0))

    @cached_property
    def _probed_keys(self) -> dict[str, set[str]]:
        """For each table with a single-column key, the sampled values and controls that are among its keys."""
        samples = [sample for columns in self.samples.values() for sample in columns.values()]
        texts = {text for sample in samples for text in (*sample.counts, *sample.controls)}
        database, keys_by_table = self.tables.database, {}
        with database.load_arrays({"text": np.array(["", *texts], dtype=object)}) as probes:
            for table_name, key in self.tables.keys.items():
                if len(key) == 1:
                    rows = self.tables.profiles[table_name].table.relation
                    query = build.template(_MATCHES_SQL, probes=probes, rows=rows, key=build.column(key[0], "t"))
                    keys_by_table[table_name] = {text for (text,) in database.fetch_rows(query)}
        return keys_by_table

    def _fetch_samples(self, profile: TableProfile) -> dict[str, ValueSample]:
        columns = list(filter(can_be_foreign_key, profile.columns.values()))
        projection = {str(index): build.column(column.name, "t") for index, column in enumerate(columns)}
        rows = build.select(
            {**projection, "priority": build.template("hash(row_number() OVER ())")}, profile.table.relation
        )
        aggregates = []
        for index, column in enumerate(columns):
            values = build.template(
                _SAMPLE_SQL,
                x=build.column(str(index)),
                priority=build.column("priority"),
                size=build.literal(_SAMPLE_SIZE),
            )
            aggregates.append(build.cast(build.cast(values, "HUGEINT[]") if column.is_whole else values, "VARCHAR[]"))
        value_lists = fetch_aggregates(self.tables.database, rows, aggregates)
        return {
            column.name: _summarize_sample(column, texts) for column, texts in zip(columns, value_lists, strict=True)
        }


def _summarize_sample(column: ColumnProfile, texts: list[str]) -> ValueSample:
    counts = Counter(texts)
    integers = [int(text) for text in counts if _INTEGER_PATTERN.fullmatch(text)]
    if not integers or not all(_INTEGER_PATTERN.fullmatch(text) for text in counts.keys() - SENTINEL_TEXTS):
        return ValueSample(counts, None, frozenset())
    step = math.gcd(*(value - integers[0] for value in integers)) or 1
    minimum = min(integers) if column.minimum is None else column.minimum
    maximum = max(integers) if column.maximum is None else column.maximum
    return ValueSample(counts, (minimum, maximum), frozenset(str(value + step) for value in integers))
