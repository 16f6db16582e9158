"""The SELECTs of the published views. Only probabilities are stored; all other columns are computed on read."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.posterior import (
    SUMMARY_STATISTICS,
    AttributePosterior,
    ClassPosterior,
    DenseColumns,
    SparseColumns,
    SummaryColumns,
)

# Probabilities that agree to this many decimals are tied, so that rounding noise does not pick the state.
_TIE_DECIMALS = 12
# Up to this many states the most probable one is selected by a CASE, which PostgreSQL can run too.
_MAX_CASE_BRANCHES = 8
MARGINAL_TYPES = {
    "class": "VARCHAR",
    "key": "VARCHAR",
    "attribute": "VARCHAR",
    "state": "VARCHAR",
    "probability": "DOUBLE",
    "error": "DOUBLE",
    "method": "VARCHAR",
}
# The further columns of the marginals view of a model that has reals.
SUMMARY_TYPES = dict.fromkeys(SUMMARY_STATISTICS, "DOUBLE")


class MarginalSource(NamedTuple):
    """A class's posterior, and a table or query `rows` with the columns that its attributes refer to."""

    posterior: ClassPosterior
    rows: SqlExpr


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Make `names` unique, ignoring case. A repeated name gets the lowest unused suffix of `_2`, `_3`, …"""
    reserved = {name.lower() for name in names}
    assigned_names: dict[str, str] = {}
    for name in names:
        candidate, suffix = name, 1
        while candidate.lower() in assigned_names or (suffix > 1 and candidate.lower() in reserved):
            suffix += 1
            candidate = f"{name}_{suffix}"
        assigned_names[candidate.lower()] = candidate
    return list(assigned_names.values())


def get_reported_method(attributes: Iterable[AttributePosterior], run_method: str) -> str:
    """Return `exact` if none of `attributes` has error columns, and otherwise `run_method`.

    A sampling run can still compute some attributes exactly. An `approximate` run has no error columns, and is never
    exact.
    """
    is_exact = run_method != "approximate" and not any(attribute.columns.errors for attribute in attributes)
    return "exact" if is_exact else run_method


def build_class_columns(posterior: ClassPosterior) -> tuple[dict[str, SqlExpr], dict[str, str]]:
    """Return the columns of the class's view, and the description of each that a name conflict renamed, by its new
    name.
    """
    columns: list[tuple[str, str, SqlExpr]] = [
        (key, "a key", build.column(key_column)) for key, key_column in posterior.keys.items()
    ]
    columns += [
        (attribute.name, f"the state of {attribute.name}", _build_most_probable_state(attribute))
        for attribute in posterior.attributes
    ]
    order = list(range(len(posterior.keys)))
    for position, attribute in enumerate(posterior.attributes, len(posterior.keys)):
        statistics = _build_statistic_columns(attribute)
        order += [position, *range(len(columns), len(columns) + len(statistics))]
        columns += statistics
    names = deduplicate_names([preferred_name for preferred_name, _, _ in columns])
    renamed_columns = {
        name: description
        for name, (preferred_name, description, _) in zip(names, columns, strict=True)
        if name != preferred_name
    }
    return {names[index]: columns[index][2] for index in order}, renamed_columns


def _build_statistic_columns(attribute: AttributePosterior) -> list[tuple[str, str, SqlExpr]]:
    """Return the name, description and expression of the probability columns and the mean column of `attribute`."""
    name = attribute.name
    if isinstance(attribute.columns, SummaryColumns):
        return [
            (f"{name}_{statistic}", f"`{statistic}` of {name}", build.column(column))
            for statistic, column in attribute.columns.get_statistics().items()
        ]
    statistics: list[tuple[str, str, SqlExpr]] = []
    if attribute.is_declared and isinstance(attribute.columns, DenseColumns):
        for label, column in zip(_format_labels(attribute), attribute.columns.probabilities, strict=True):
            statistics.append((f"{name}_{label}", f"P({name} = {label})", build.column(column)))
    if attribute.is_numeric:
        statistics.append((f"{name}_mean", f"the mean of {name}", _build_mean(attribute)))
    return statistics


def _format_labels(attribute: AttributePosterior) -> list[str]:
    return ["NULL" if label is None else label for label in attribute.labels]


def _build_most_probable_state(attribute: AttributePosterior) -> SqlExpr:
    """Build the expression for the most probable state. The last state wins a tie. A real has its mean."""
    columns = attribute.columns
    if isinstance(columns, SummaryColumns):
        return build.column(columns.mean)
    if isinstance(columns, SparseColumns):
        states: SqlExpr = build.column(columns.states)
        state = _build_list_argmax(states, build.column(columns.probabilities))
        return build.cast(state, attribute.sql_type)
    labels = [build.literal(label) for label in attribute.labels]
    probabilities = [build.column(column) for column in columns.probabilities]
    if not 1 < len(labels) <= _MAX_CASE_BRANCHES:
        return _build_list_argmax(
            build.cast(build.array(labels), f"{attribute.sql_type}[]"), build.array(probabilities)
        )
    typed_labels = [build.cast(label, attribute.sql_type) for label in labels]
    if len(labels) > 2:
        scale = build.literal(10.0**_TIE_DECIMALS)
        rounded = [build.call("round", build.binary(exp.Mul, probability, scale)) for probability in probabilities]
        return build.case(zip(rounded[::-1], typed_labels[::-1], strict=True), operand=build.call("greatest", *rounded))
    first, second = typed_labels
    is_second = build.binary(exp.GTE, probabilities[1], build.literal(0.5 - 10.0**-_TIE_DECIMALS / 2))
    return build.case([(is_second, second)], first)


def _build_list_argmax(states: SqlExpr, probabilities: SqlExpr) -> SqlExpr:
    reversed_probabilities = build.call("list_reverse", build.cast(probabilities, f"DECIMAL(18, {_TIE_DECIMALS})[]"))
    position_from_end = build.call(
        "list_position", reversed_probabilities, build.call("list_max", reversed_probabilities)
    )
    return build.call("list_extract", states, exp.Neg(this=position_from_end))


def _build_mean(attribute: AttributePosterior) -> SqlExpr:
    """Build the posterior mean given that the attribute is not NULL, like SQL's `avg`."""
    columns = attribute.columns
    if isinstance(columns, SparseColumns):
        return build.template(
            """
            list_sum(list_transform($states, lambda state, i: CAST(state AS DOUBLE) * list_extract($chances, i)))
            / nullif(list_sum(list_transform($states, lambda state, i:
                CASE WHEN state IS NOT NULL THEN list_extract($chances, i) END)), 0)
            """,
            states=build.column(columns.states, "t"),
            chances=build.column(columns.probabilities, "t"),
        )
    assert isinstance(columns, DenseColumns)
    pairs = zip(attribute.labels, columns.probabilities, strict=True)
    values = {column: float(label) for label, column in pairs if label is not None}
    mean = build.sum_of(
        build.binary(exp.Mul, build.literal(value), build.column(column)) for column, value in values.items()
    )
    if None not in attribute.labels:
        return mean
    non_null_probability = build.sum_of(build.column(column) for column in values)
    return build.binary(exp.Div, mean, build.call("nullif", non_null_probability, build.literal(0)))


def build_marginals_view(classes: Sequence[MarginalSource], run_method: str) -> SqlExpr:
    """Build the SELECT with a row for each instance, attribute and state. A class's dense attributes share one scan."""
    branches, summary_branches = [], []
    for source in classes:
        attributes = () if source.posterior.root_class else source.posterior.attributes
        if dense_attributes := [attribute for attribute in attributes if isinstance(attribute.columns, DenseColumns)]:
            branches.append(
                _build_long_format(source, dense_attributes, _build_dense_state_columns(dense_attributes, run_method))
            )
        for attribute in attributes:
            if isinstance(attribute.columns, SparseColumns):
                branches.append(
                    _build_long_format(
                        source, [attribute], _build_sparse_state_columns(attribute, attribute.columns, run_method)
                    )
                )
            elif isinstance(attribute.columns, SummaryColumns):
                summary_branches.append(_build_summary_rows(source, attribute, attribute.columns, run_method))
    if summary_branches:
        padded_columns: dict[str, SqlExpr] = {name: build.column(name) for name in MARGINAL_TYPES}
        padded_columns |= _build_null_columns(SUMMARY_TYPES)
        branches = [*(build.select(padded_columns, branch) for branch in branches), *summary_branches]
    if branches:
        return build.union_all(branches)
    return build.select(_build_null_columns(MARGINAL_TYPES), where=build.literal(False))


def _build_null_columns(types: Mapping[str, str]) -> dict[str, SqlExpr]:
    return {name: build.cast(exp.Null(), sql_type) for name, sql_type in types.items()}


def _build_summary_rows(
    source: MarginalSource, attribute: AttributePosterior, columns: SummaryColumns, run_method: str
) -> SqlExpr:
    """Build the marginals rows of the real `attribute`, whose state and probability are NULL."""
    values = {
        **_build_instance_columns(source.posterior),
        "attribute": build.literal(attribute.name),
        "error": build.column(columns.errors) if columns.errors else _build_default_error(run_method),
        "method": build.literal(get_reported_method([attribute], run_method)),
        **{statistic: build.column(column) for statistic, column in columns.get_statistics().items()},
    }
    return build.select(_build_null_columns(MARGINAL_TYPES) | values, source.rows)


def _build_instance_columns(posterior: ClassPosterior) -> dict[str, SqlExpr]:
    key_parts = [build.cast(build.column(column), "VARCHAR") for column in posterior.keys.values()]
    key = key_parts[0] if len(key_parts) == 1 else build.call("concat_ws", build.literal(", "), *key_parts)
    return {"class": build.literal(posterior.name), "key": key}


def count_marginals_per_row(posterior: ClassPosterior) -> int | None:
    """Return the number of marginals rows for each instance, or None if it depends on which states are possible."""
    attributes = () if posterior.root_class else posterior.attributes
    discrete = [attribute for attribute in attributes if not isinstance(attribute.columns, SummaryColumns)]
    is_fixed = all(attribute.is_declared and isinstance(attribute.columns, DenseColumns) for attribute in discrete)
    real_count = len(attributes) - len(discrete)
    return real_count + sum(len(attribute.labels) for attribute in discrete) if is_fixed else None


def _build_default_error(run_method: str) -> SqlExpr:
    """Build the error of an attribute without error columns: NULL for an `approximate` run, and otherwise 0."""
    return build.cast(build.literal(None if run_method == "approximate" else 0), "DOUBLE")


def _build_dense_state_columns(attributes: Sequence[AttributePosterior], run_method: str) -> dict[str, SqlExpr]:
    cells: dict[str, list[SqlExpr]] = {name: [] for name in ("attribute", "state", "probability", "error", "method")}
    default_error = _build_default_error(run_method)
    for attribute in attributes:
        assert isinstance(attribute.columns, DenseColumns)
        state_count = len(attribute.labels)
        cells["attribute"] += [build.literal(attribute.name)] * state_count
        cells["state"] += map(build.literal, _format_labels(attribute))
        cells["probability"] += map(build.column, attribute.columns.probabilities)
        cells["error"] += [build.column(error_column) for error_column in attribute.columns.errors or ()] or [
            default_error
        ] * state_count
        cells["method"] += [build.literal(get_reported_method([attribute], run_method))] * state_count
    return {
        name: expressions[0]
        if all(expression == expressions[0] for expression in expressions) and name != "state"
        else _build_unnest(build.array(expressions))
        for name, expressions in cells.items()
    }


def _build_sparse_state_columns(
    attribute: AttributePosterior, columns: SparseColumns, run_method: str
) -> dict[str, SqlExpr]:
    return {
        "attribute": build.literal(attribute.name),
        "state": _build_unnest(build.column(columns.states)),
        "probability": _build_unnest(build.column(columns.probabilities)),
        "error": _build_unnest(build.column(columns.errors)) if columns.errors else _build_default_error(run_method),
        "method": build.literal(get_reported_method([attribute], run_method)),
    }


def _build_unnest(items: SqlExpr) -> SqlExpr:
    return build.call("unnest", items)


def _build_long_format(
    source: MarginalSource, attributes: Sequence[AttributePosterior], state_columns: dict[str, SqlExpr]
) -> SqlExpr:
    """Build the marginals rows of `attributes`, omitting the zero-probability states of computed attributes."""
    all_states = build.select({**_build_instance_columns(source.posterior), **state_columns}, source.rows)
    columns: dict[str, SqlExpr] = {name: build.column(name) for name in MARGINAL_TYPES}
    columns["state"] = build.call("coalesce", build.column("state"), build.literal("NULL"))
    computed_names = [build.literal(attribute.name) for attribute in attributes if not attribute.is_declared]
    is_computed = exp.In(this=build.column("attribute"), expressions=computed_names)
    is_omitted = build.all_of([is_computed, build.equal(build.column("probability"), build.literal(0))])
    return build.select(columns, all_states, where=build.not_(is_omitted) if computed_names else None)
