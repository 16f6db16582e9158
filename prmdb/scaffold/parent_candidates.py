"""The candidate parents of a starter model's attributes, and their values on a sample of the rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.learning.structure.greedy import ParentPath
from prmdb.scaffold.outline import ClassOutline
from prmdb.scaffold.profiles import ColumnProfile, build_state_code
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.views import deduplicate_names

_SAMPLE_ROWS = 20_000
_SAMPLE_SQL = "SELECT * FROM $rows WHERE hash(hash($position)) % $stride = 0"


class ParentCandidate(NamedTuple):
    """A column of the row itself, or of the row that `reference` points to.

    `has_missing` is set for an attribute that is unobserved on some rows. `is_number` is set for a number or a date
    that is read by its magnitude, and not as a state.
    """

    chain: ParentPath
    column: ColumnProfile
    has_missing: bool = False
    reference: str | None = None
    is_number: bool = False


def iter_column_candidates(outline: ClassOutline, reference: str | None = None) -> Iterator[ParentCandidate]:
    """Yield the categorical attributes of `outline` and then its plain numbers, as read through `reference`."""
    prefix = (reference,) if reference else ()
    for column in outline.attributes:
        has_missing = column.non_null_count < outline.profile.row_count
        yield ParentCandidate((*prefix, column.name), column, has_missing, reference)
    for column in outline.covariates:
        yield ParentCandidate((*prefix, column.name), column, reference=reference, is_number=True)


def iter_referenced_candidates(
    outline: ClassOutline, outlines_by_table: Mapping[str, ClassOutline]
) -> Iterator[ParentCandidate]:
    """Yield the candidates that `outline` reads through a reference that is never NULL."""
    profile = outline.profile
    for name, foreign_key in outline.references.items():
        if foreign_key.non_null_count < profile.row_count:
            continue
        target = outlines_by_table[foreign_key.target]
        if not _is_reachable(target, outline, outlines_by_table):
            yield from iter_column_candidates(target, name)
        # The reference itself can be a parent if the target has few rows and all of them are referenced.
        column = profile.columns[foreign_key.source_keys[0]]
        if not foreign_key.source_keys[1:] and 1 < len(column.state_counts) == target.profile.row_count:
            yield ParentCandidate((name,), column)


def sample_values(
    database: Database,
    outline: ClassOutline,
    outlines_by_table: Mapping[str, ClassOutline],
    candidates: Sequence[ParentCandidate],
) -> tuple[dict[ParentPath, FloatArray], FloatArray | None]:
    """Return each candidate's values on a sample of the rows, in random order; and the rows' frequencies, if any.

    A state is a code from 1, and 0 means missing. A number or a date is its magnitude, and NaN means missing.
    """
    aliases = {name: f"r{index}" for index, name in enumerate(outline.references)}
    joins = []
    for name in dict.fromkeys(candidate.reference for candidate in candidates if candidate.reference):
        foreign_key, alias = outline.references[name], aliases[name]
        target = outlines_by_table[foreign_key.target].profile
        condition = foreign_key.build_join_condition(outline.profile, target, alias)
        joins.append(build.join(target.table.relation, alias, condition, "LEFT"))
    columns = {
        str(index): _build_value(candidate, aliases[candidate.reference] if candidate.reference else "t")
        for index, candidate in enumerate(candidates)
    }
    if outline.frequency:
        columns["frequency"] = build.cast(build.column(outline.frequency, "t"), "DOUBLE")
    position = deduplicate_names([*outline.profile.columns, "position"])[-1]
    sample = build.template(
        _SAMPLE_SQL,
        rows=build.select(
            {position: build.template("row_number() OVER ()")}, outline.profile.table.relation, star=True
        ),
        position=build.column(position),
        stride=build.literal(math.ceil(outline.profile.row_count / _SAMPLE_ROWS)),
    )
    order = build.template("hash(hash($position))", position=build.column(position, "t"))
    arrays = {
        label: np.ma.masked_invalid(np.ma.asarray(array, float)).filled(np.nan)
        for label, array in database.fetch_arrays(build.select(columns, sample, joins=joins, order_by=[order])).items()
    }
    return {candidate.chain: arrays[str(index)] for index, candidate in enumerate(candidates)}, arrays.get("frequency")


def _is_reachable(start: ClassOutline, end: ClassOutline, outlines_by_table: Mapping[str, ClassOutline]) -> bool:
    """Return whether `end` is `start`, or can be reached from it by following references."""
    reached = [start.profile.name]
    for name in reached:
        reached += {foreign_key.target for foreign_key in outlines_by_table[name].references.values()}.difference(
            reached
        )
    return end.profile.name in reached


def _build_value(candidate: ParentCandidate, alias: str) -> SqlExpr:
    if not candidate.is_number:
        return build_state_code(candidate.column, alias)
    value = build.column(candidate.column.name, alias)
    return build.cast(build.call("epoch", value) if candidate.column.is_date else value, "DOUBLE")
