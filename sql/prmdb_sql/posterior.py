"""The format in which every engine passes its posteriors to a publisher."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr

SUMMARY_STATISTICS = ("mean", "sd", "lower", "upper")


class DenseColumns(NamedTuple):
    """The names of one DOUBLE column for each state of an attribute. `errors` is empty if the result is exact."""

    probabilities: tuple[str, ...]
    errors: tuple[str, ...]


class SparseColumns(NamedTuple):
    """The names of parallel list columns, for a computed attribute with many states.

    Each row lists only its own states, as text in ascending order, with their probabilities and errors.
    """

    states: str
    probabilities: str
    errors: str | None


class SummaryColumns(NamedTuple):
    """The names of the DOUBLE columns of a real attribute. `errors` is that of the mean, or None if it is exact."""

    mean: str
    sd: str
    lower: str
    upper: str
    errors: str | None

    def get_statistics(self) -> dict[str, str]:
        return dict(zip(SUMMARY_STATISTICS, (self.mean, self.sd, self.lower, self.upper), strict=True))


class AttributePosterior(NamedTuple):
    """The states of one attribute and the columns that hold its posterior.

    `labels` are castable to `sql_type`, and None is the NULL state. Only `DenseColumns` have any.
    """

    name: str
    labels: tuple[str | None, ...]
    sql_type: str
    is_numeric: bool
    is_declared: bool
    columns: DenseColumns | SparseColumns | SummaryColumns


class SharedRows(NamedTuple):
    """Rows in normal form: each of `instances` shares the row of `classes` that has the same `join_columns`."""

    instances: SqlExpr
    classes: SqlExpr
    join_columns: tuple[str, ...]

    def build_join(self, columns: Mapping[str, SqlExpr]) -> SqlExpr:
        """Select `columns` for each instance. The alias of `instances` is `t`."""
        conditions = (
            build.binary(exp.NullSafeEQ, build.column(name, "t"), build.column(name, "cohort"))
            for name in self.join_columns
        )
        join = build.join(self.classes, "cohort", build.all_of(conditions))
        return build.select(columns, self.instances, joins=[join])


class LivePlan(NamedTuple):
    """The `ctes` that the queries of a live run read, in order. Those in `constant_names` read none of the data."""

    ctes: Mapping[str, SqlExpr]
    constant_names: Sequence[str]


class ClassPosterior(NamedTuple):
    """The posteriors of all instances of one class.

    Attributes:
        query: A query with one row for each instance.
        keys: Maps the name of each key column to its column in `query`.
        root_class: For a subclass, the name of the root of its class hierarchy, whose posterior also has these rows.
        key_types: The source type of each key column, by its column in `query`.
        shared_rows: The rows of `query` in normal form, if many instances have the same posteriors.
    """

    name: str
    query: SqlExpr
    keys: dict[str, str]
    attributes: tuple[AttributePosterior, ...]
    root_class: str | None = None
    key_types: Mapping[str, str] = {}
    shared_rows: SharedRows | None = None

    def list_value_columns(self) -> list[str]:
        """Return the columns of `query` other than the keys."""
        return [
            name
            for attribute in self.attributes
            for field in attribute.columns
            for name in (field if isinstance(field, tuple) else (field,))
            if name
        ]
