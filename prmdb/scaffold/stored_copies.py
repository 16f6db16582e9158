"""Plain copies of the columns of real attributes.

The name of such a column means the attribute, which is unknown where the column is NULL, and so a regression cannot be
fitted on it. A copy under another name is a plain column, whose NULL has an effect of its own.
"""

from collections.abc import Container, Mapping

from prmdb.learning.structure.greedy import ParentPath
from prmdb.scaffold.outline import ClassOutline
from prmdb_sql import build
from prmdb_sql.views import deduplicate_names


def name_stored_copies(outline: ClassOutline, outlines_by_table: Mapping[str, ClassOutline]) -> dict[str, str]:
    """Return an unused name for a copy of each real attribute's column, by column name.

    The result is empty if the class cannot have a query, since a declared foreign key to other columns than a key
    needs the `table` of both classes.
    """
    if any(
        outline.profile.name in (table_name, foreign_key.target)
        and foreign_key.target_keys != outlines_by_table[foreign_key.target].key
        for table_name, other in outlines_by_table.items()
        for foreign_key in other.references.values()
    ):
        return {}
    used_names = [*outline.profile.columns, *outline.references]
    column_names = [column.name for column in outline.real_attributes]
    copy_names = deduplicate_names([*used_names, *(f"{name}_stored" for name in column_names)])[len(used_names) :]
    return dict(zip(column_names, copy_names, strict=True))


def add_stored_copies(
    outline: ClassOutline, outlines_by_table: Mapping[str, ClassOutline], used_chains: Container[ParentPath]
) -> ClassOutline:
    """Return `outline` with a query that selects those copies whose names are among `used_chains`."""
    copy_names = name_stored_copies(outline, outlines_by_table)
    if not (copy_names := {name: copy for name, copy in copy_names.items() if (copy,) in used_chains}):
        return outline
    rows = f"({outline.query})" if outline.query else build.render(build.table(outline.profile.name))
    copies = ", ".join(
        f"{build.render(build.column(name))} AS {build.render(build.identifier(copy))}"
        for name, copy in copy_names.items()
    )
    return outline._replace(query=f"SELECT *, {copies} FROM {rows}", copied_columns=tuple(copy_names))
