"""Detection of cells that scenarios leave NULL in columns declared NOT NULL.

Such cells are allowed, since a hypothetical row needs no name or date. They get a note, because a CPD that reads the
column may not handle NULL.
"""

from collections.abc import Iterator

from prmdb.errors import format_list
from prmdb.scenarios.table import ADD, COLUMN, ROW, ScenarioTable, find_defining_classes, select_lines_where
from prmdb.skeleton.classes import ModelClass, Skeleton
from prmdb_sql import build
from prmdb_sql.build import template

_OMITTED_CELLS_SQL = "SELECT * FROM $added ANTI JOIN $filled USING (scenario, key)"
_CLEARED_CELLS_SQL = "SELECT * FROM $filled WHERE value IS NULL"


def generate_null_notes(skeleton: Skeleton, scenarios: ScenarioTable) -> Iterator[str]:
    """Yield a note that lists the NOT NULL columns in which `scenarios` leave a NULL, if there are any."""
    column_names = (
        f"{model_class.name}.{name}"
        for model_class in skeleton.classes.values()
        for name in _find_null_columns(skeleton, scenarios, model_class)
    )
    if column_list := format_list(column_names):
        yield f"Scenarios leave NULL in {column_list}, which the tables declare NOT NULL. Rules that read it see NULL."


def _find_null_columns(skeleton: Skeleton, scenarios: ScenarioTable, model_class: ModelClass) -> Iterator[str]:
    """Yield the NOT NULL columns of `model_class` that an added row omits or that a line sets to NULL."""
    if not model_class.table or not (relation := model_class.get_declared_relation()):
        return
    row_lines = [
        lines
        for subject, lines in scenarios.list_subjects(ROW)
        if model_class in skeleton.classes[subject.class_name].get_ancestors()
    ]
    lines_by_column = {
        subject.name: lines
        for subject, lines in scenarios.list_subjects(COLUMN)
        if skeleton.classes[subject.class_name] is model_class
    }
    for column_name in sorted(model_class.table.not_null - {*relation.key}):
        null_selects = [select_lines_where(lines, "action", ADD) for lines in row_lines]
        if column_lines := lines_by_column.get(column_name.lower()):
            null_selects = [
                template(_OMITTED_CELLS_SQL, added=added_lines, filled=column_lines) for added_lines in null_selects
            ]
            null_selects.append(template(_CLEARED_CELLS_SQL, filled=column_lines))
        # In an attribute's own column, NULL only means unobserved.
        if (
            null_selects
            and not find_defining_classes(model_class, column_name.lower())
            and skeleton.database.has_rows(build.union_all(null_selects))
        ):
            yield column_name
