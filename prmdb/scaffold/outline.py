"""Schema inference for a starter model: the key, references and attributes of each table."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from prmdb.scaffold.class_queries import ClassRows, derive_class_rows
from prmdb.scaffold.foreign_keys import ForeignKeyCandidate
from prmdb.scaffold.frequencies import find_frequency_column, weight_state_counts
from prmdb.scaffold.key_discovery import discover_keys
from prmdb.scaffold.key_names import ROW_LABEL_NAMES, is_identifier_name
from prmdb.scaffold.name_heuristics import make_word_set, split_words
from prmdb.scaffold.profiles import ColumnProfile, TableProfile
from prmdb_sql.database import Database
from prmdb_sql.views import deduplicate_names

_SMALL_CARDINALITY = 3
_IDENTIFIER_WORDS = make_word_set("id zip zipcode postcode postalcode phone telephone fax ssn isbn")
_ID_AFFIX = re.compile(r"(?<=.)([_ ][iI][dD]|Id)$|(?<=[a-z])ID$|^[iI][dD]_(?=[^\W\d])")


class ClassOutline(NamedTuple):
    """The inferred class for one table.

    `query` is the SQL of the class, if it cannot read the table directly; `profile` then describes its result.
    `is_key_generated` is set if that query numbers the rows, and `copied_columns` are those that it selects twice.
    `rejected_references` are the foreign keys that have a `rejection_reason`. `inverse_names` has, for each of
    `references`, a name for its inverse that is unused in the target class.

    `attributes` are the categorical columns, and `real_attributes` the other numeric ones that have missing values.
    `covariates` are the remaining numbers and dates. `frequency` is the column, if any, that counts alike rows.
    """

    name: str
    profile: TableProfile
    key: tuple[str, ...]
    query: str | None
    is_key_generated: bool
    references: Mapping[str, ForeignKeyCandidate]
    rejected_references: Mapping[str, ForeignKeyCandidate]
    attributes: tuple[ColumnProfile, ...]
    real_attributes: tuple[ColumnProfile, ...] = ()
    covariates: tuple[ColumnProfile, ...] = ()
    frequency: str | None = None
    copied_columns: tuple[str, ...] = ()
    inverse_names: Mapping[str, str] = {}

    @property
    def structural_columns(self) -> set[str]:
        """The columns that hold the key or a foreign key, and so are not measurements."""
        foreign_keys = [*self.references.values(), *self.rejected_references.values()]
        return {*self.key, *(name for key in foreign_keys for name in (*key.source_keys, *key.stored_keys))}


def infer_outlines(database: Database, profiles: Mapping[str, TableProfile]) -> dict[str, ClassOutline]:
    """Return the class outline of each of `profiles`, by table name."""
    rows_by_table = derive_class_rows(database, profiles, discover_keys(database, profiles))
    class_names = deduplicate_names(list(map(_make_class_name, profiles)))
    referrers = defaultdict(list)
    for table_name, rows in rows_by_table.items():
        for foreign_key in rows.foreign_keys:
            referrers[foreign_key.target].append(table_name)
    return _name_inverses(
        {
            table_name: _classify_columns(database, _build_outline(class_name, rows), referrers[table_name])
            for class_name, (table_name, rows) in zip(class_names, rows_by_table.items(), strict=True)
        }
    )


def _build_outline(class_name: str, rows: ClassRows) -> ClassOutline:
    named_keys = list(zip(_make_reference_names(rows.profile, rows.foreign_keys), rows.foreign_keys, strict=True))
    return ClassOutline(
        class_name,
        rows.profile,
        rows.key,
        rows.query,
        rows.is_key_generated,
        references={name: foreign_key for name, foreign_key in named_keys if not foreign_key.rejection_reason},
        rejected_references={name: foreign_key for name, foreign_key in named_keys if foreign_key.rejection_reason},
        attributes=(),
    )


def _classify_columns(database: Database, outline: ClassOutline, referrers: Sequence[str]) -> ClassOutline:
    """Return `outline` with its attributes, covariates and frequency. `referrers` are the tables that refer to it."""
    profile, structural_columns = outline.profile, outline.structural_columns
    columns = [column for column in profile.columns.values() if column.name not in structural_columns]
    attributes = tuple(filter(_is_attribute, columns))
    # The rows of a linked table are individuals, such as order lines, and so have no frequency.
    is_linked = referrers or outline.references
    if not is_linked and (frequency := find_frequency_column(database, profile, outline.key, attributes)):
        weighted_attributes = tuple(
            weight_state_counts(database, profile, column, frequency)
            for column in attributes
            if column.name != frequency
        )
        return outline._replace(attributes=weighted_attributes, frequency=frequency)
    measurements = [column for column in columns if not _is_attribute(column) and _is_measurement(column)]
    real_attributes = tuple(
        column for column in measurements if column.is_number and column.non_null_count < profile.row_count
    )
    # The inverse of a declared foreign key is named after its table, and shadows a plain column.
    inverse_names = {table_name.split(".")[-1].lower() for table_name in referrers}
    covariates = tuple(
        column
        for column in measurements
        if column not in real_attributes and column.name.lower() not in inverse_names and not _is_row_counter(column)
    )
    return outline._replace(attributes=attributes, real_attributes=real_attributes, covariates=covariates)


def _name_inverses(outlines_by_table: Mapping[str, ClassOutline]) -> dict[str, ClassOutline]:
    """Return the outlines with their `inverse_names`, which are the default ones unless those are in use."""
    used_names = {
        table_name: [*outline.profile.columns, *outline.references, "row"]
        for table_name, outline in outlines_by_table.items()
    }
    named_outlines = {}
    for table_name, outline in outlines_by_table.items():
        targets = [table_name, *(foreign_key.target for foreign_key in outline.references.values())]
        inverse_names = {}
        for name, foreign_key in outline.references.items():
            suffix = f"_as_{name}" if targets.count(foreign_key.target) > 1 else ""
            target_names = used_names[foreign_key.target]
            inverse_names[name] = deduplicate_names([*target_names, table_name.split(".")[-1] + suffix])[-1]
            target_names.append(inverse_names[name])
        named_outlines[table_name] = outline._replace(inverse_names=inverse_names)
    return named_outlines


def _make_class_name(table_name: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in re.findall(r"[^\W_]+", table_name))
    return name if name.isidentifier() else f"Table{name}"


def _make_reference_names(profile: TableProfile, foreign_keys: Sequence[ForeignKeyCandidate]) -> list[str]:
    """Name each of `foreign_keys` by the default convention for references, unless that name would shadow a column."""
    columns = {name.lower() for name in profile.columns}
    names = []
    for foreign_key in foreign_keys:
        column_names = foreign_key.stored_keys or foreign_key.source_keys
        if foreign_key.source_keys[1:]:
            # Of several references to one table, each is named after a column that the others do not have.
            siblings = [key for key in foreign_keys if key.target == foreign_key.target and key is not foreign_key]
            shared_names = {name for key in siblings for name in key.stored_keys or key.source_keys}
            own_names = [name for name in column_names if siblings and name not in shared_names]
            name = _ID_AFFIX.sub("", own_names[0]) if own_names else foreign_key.target.split(".")[-1]
            names.append(f"{name}_row" if name.lower() in columns else name)
        else:
            name = _ID_AFFIX.sub("", column_names[0])
            names.append(column_names[0] if name.lower() in columns else name)
    return deduplicate_names(names)


def _is_attribute(column: ColumnProfile) -> bool:
    """Return whether `column` is categorical: it has a few distinct values that repeat, and is not an id."""
    if len(column.state_counts) < 2 or not column.name.strip() or "id" in split_words(column.name):
        return False
    has_repeats = column.distinct_count < column.non_null_count and column.distinct_count <= max(
        column.non_null_count / 2, _SMALL_CARDINALITY
    )
    return has_repeats or column.sql_type == "BOOLEAN"


def _is_measurement(column: ColumnProfile) -> bool:
    """Return whether `column` has dates, or finite numbers that vary and whose name is not that of an identifier."""
    if not column.name.strip() or column.ambiguity_error or is_identifier_name(column.name):
        return False
    if column.minimum is None or column.maximum is None:
        return column.is_date and column.non_null_count > 0
    return 0 < column.maximum - column.minimum < math.inf and _IDENTIFIER_WORDS.isdisjoint(split_words(column.name))


def _is_row_counter(column: ColumnProfile) -> bool:
    """Return whether `column` is a row label that was not chosen as the key."""
    return "".join(split_words(column.name)) in ROW_LABEL_NAMES and column.is_whole
