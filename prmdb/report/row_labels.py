"""The texts that identify a row on the page: its name, and the rows that it refers to."""

from collections.abc import Iterator, Sequence
from typing import Any

lazy import pandas as pd

from prmdb.engines.results import build_key_text
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import ManyToOneJoin, make_symbol, rebase_expression, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.types import is_numeric

_LABEL_COLUMNS = ("name", "title", "label")


def fetch_row_labels(database: Database, model_class: ModelClass | None, keys: Sequence[str]) -> dict[str, Any]:
    """Return the fields `labels` and `references` of the page's table for the rows of `model_class` with `keys`.

    `labels` has the name of each row, or is None if the class has no such column. If the key has a numeric column,
    `references` has a record for each foreign key: the `labels` of its targets, and each row's index among them
    (`codes`), which is -1 for a row with no target.
    """
    fields: dict[str, Any] = {"labels": None, "references": []}
    if model_class is None:
        return fields
    relation = model_class.relation
    has_numeric_key = any(is_numeric(relation.columns[column]) for column in relation.key)
    target_labels = dict(_iter_target_labels(model_class)) if has_numeric_key else {}
    columns = {f"reference {index}": label for index, label in enumerate(target_labels.values())}
    if (own_label := _build_label(model_class)) is not None:
        columns["label"] = own_label
    if not columns:
        return fields
    columns["key"] = build_key_text(relation.build_key_columns())
    frame = database.execute(select_from(relation, columns, model_class.build_membership())).df()
    # The target key of a reference that the model never follows is not checked for uniqueness.
    frame = frame.drop_duplicates("key").set_index("key").reindex(list(keys))
    if own_label is not None:
        fields["labels"] = frame["label"].astype(object).where(frame["label"].notna(), None).tolist()
    for index, name in enumerate(target_labels):
        codes, labels = pd.factorize(frame[f"reference {index}"])
        if len(labels):
            fields["references"].append({"name": name, "codes": codes.tolist(), "labels": labels.tolist()})
    return fields


def _build_label(model_class: ModelClass) -> SqlExpr | None:
    """Build the SQL for the first name, title or label column of `model_class` that is not part of its key."""
    for name in _LABEL_COLUMNS:
        if (column := model_class.columns.get(name)) and column.column not in model_class.relation.key:
            return build.cast(make_symbol(column), "VARCHAR")
    return None


def _iter_target_labels(model_class: ModelClass) -> Iterator[tuple[str, SqlExpr]]:
    """Yield the name of each reference with a foreign key, and the SQL for its target's name or else its key."""
    ancestors = model_class.get_ancestors()
    steps = (step for ancestor in ancestors[::-1] for step in ancestor.references.values() if not step.is_inverse)
    for slot in dict.fromkeys(step.slot for step in steps if step.slot):
        for definition in slot.definitions:
            if definition.join and definition.model_class in ancestors:
                yield slot.name, _build_target_label(definition.join, definition.target)
                break


def _build_target_label(join: ManyToOneJoin, target: ModelClass) -> SqlExpr:
    key_text, label = target.relation.build_key_text(), _build_label(target)
    return rebase_expression((join,), key_text if label is None else build.call("coalesce", label, key_text))
