"""Detection of the classes whose rows form time series, such as a strength for each team and period."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.results import build_key_text
from prmdb.skeleton.classes import ModelClass, SlotStep, get_column_type
from prmdb.skeleton.rows import ColumnRef, make_symbol, select_from
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.types import is_datetime, is_nested, is_numeric

_TIME_NAME_PATTERN = re.compile(
    r"(.*_)?(t|time|step|hour|day|date|week|month|quarter|term|semester|year|season|period|round|wave|visit)"
    r"(_(id|index|no|number))?"
)
_MIN_SERIES_LENGTH = 3
# The fraction of consecutive rows that must be evenly spaced, or be linked by a reference.
_MIN_CONSECUTIVE_FRACTION = 0.75
# Gaps that differ by less than this fraction are even, as those between months are.
_GAP_TOLERANCE = 0.15


def find_timeline(database: Database, model_class: ModelClass, keys: Sequence[str]) -> dict[str, Any] | None:
    """Return the record that timelines.js reads for the rows with `keys`, or None if they form no time series.

    A time column and a series column, or a time column alone, must identify the rows. So that a date of birth is not
    taken for a time axis, they must also be the key, follow a reference of the class to itself, or be evenly spaced.
    """
    relation, columns = model_class.relation, model_class.columns
    types = {name: get_column_type(relation, column) for name, column in columns.items()}
    key_names = [name for name, column in columns.items() if not column.chain and column.column in relation.key]
    joins = [step.join for step in model_class.references.values() if _is_self_reference(model_class, step)]
    date_names = [name for name in columns if is_datetime(types[name])]
    ordinal_names = [name for name in columns if not is_nested(types[name]) and _TIME_NAME_PATTERN.fullmatch(name)]
    # Key columns come first. The sort is stable, so a date precedes a number.
    time_names = sorted(dict.fromkeys(date_names + ordinal_names), key=lambda name: name not in key_names)
    numeric_keys = [name for name in key_names if joins and is_numeric(types[name]) and name not in time_names]
    if len(keys) < _MIN_SERIES_LENGTH or not time_names + numeric_keys:
        return None
    label_names = [
        name
        for name in columns
        if not (is_nested(types[name]) or types[name] in ("FLOAT", "DOUBLE") or name in model_class.variable_names)
    ]
    selected = {"key": build_key_text(relation.build_key_columns())}
    for index, join in enumerate(joins):
        selected[f"link {index}"] = build_key_text([make_symbol(ColumnRef((join,), key)) for key in relation.key])
    for name in label_names:
        selected[f"label {name}"] = build.cast(make_symbol(columns[name]), "VARCHAR")
    for name in time_names + numeric_keys:
        value = make_symbol(columns[name])
        if is_datetime(types[name]):
            value = build.template("CASE WHEN isfinite($x) THEN epoch_ms($x) END", x=value)
        elif not is_numeric(types[name]):  # A text such as the season '2023/24' is placed at its first number.
            value = build.template("regexp_extract($x, '[0-9]+')", x=build.cast(value, "VARCHAR"))
        selected[f"time {name}"] = build.try_cast(value, "DOUBLE")
    query = select_from(relation, selected, model_class.build_membership())
    frame = database.execute(query).df().set_index("key").reindex(list(keys))
    links = [frame.index.get_indexer(pd.Index(frame[f"link {index}"])) for index in range(len(joins))]
    labels: dict[str | None, tuple[IntArray, Any]] = {None: (np.zeros(len(keys), int), pd.Index([model_class.name]))}
    labels |= {name: pd.factorize(frame[f"label {name}"].fillna("NULL"), sort=True) for name in label_names}
    series_names = sorted(labels, key=lambda name: (name is not None and name not in key_names, len(labels[name][1])))
    for time_name in time_names + numeric_keys:
        times = frame[f"time {time_name}"].to_numpy(float)
        for series_name in series_names if np.isfinite(times).all() else ():
            codes, series_labels = labels[series_name]
            is_time = time_name in time_names
            is_key = {time_name, series_name} - {None} == set(key_names)
            if series_name != time_name and _is_time_series(times, codes, links, is_time, is_key):
                return {
                    "timeTitle": columns[time_name].column,
                    "seriesTitle": series_name and columns[series_name].column,
                    "isDate": is_datetime(types[time_name]),
                    "times": times.tolist(),
                    "seriesCodes": codes.tolist(),
                    "seriesLabels": series_labels.tolist(),
                }
    return None


def _is_self_reference(model_class: ModelClass, step: SlotStep) -> bool:
    return not step.is_inverse and step.join.target is model_class.relation and bool(step.join.source_keys)


def _is_time_series(
    times: FloatArray, series_codes: IntArray, links: Sequence[IntArray], is_time: bool, is_key: bool
) -> bool:
    """Return whether `times` orders the rows of each series.

    Args:
        links: For each reference of the class to itself, the index of each row's target, or -1.
        is_time: Whether the column's type or name is that of a time. If not, only `links` can show an order.
        is_key: Whether the time and series columns are the class's key.
    """
    if np.bincount(series_codes).max() < _MIN_SERIES_LENGTH:
        return False
    order = np.lexsort((times, series_codes))
    is_consecutive = np.diff(series_codes[order]) == 0
    earlier, later = order[:-1][is_consecutive], order[1:][is_consecutive]
    gaps = times[later] - times[earlier]
    if not gaps.all():
        return False
    masks = [(targets[later] == earlier) | (targets[earlier] == later) for targets in links]
    if is_time and 2 * len(gaps) >= len(times):
        masks.append(abs(gaps / np.median(gaps) - 1) < _GAP_TOLERANCE)
    return (is_time and is_key) or any(mask.mean() >= _MIN_CONSECUTIVE_FRACTION for mask in masks)
