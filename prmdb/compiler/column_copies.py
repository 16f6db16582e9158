"""Regressions that read a plain copy of an attribute's column, which no change to the attribute reaches.

`init` writes such a copy, as in `SELECT *, age AS age_stored`, so that a NULL has an effect of its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sqlglot import exp

from prmdb.errors import RefusedError
from prmdb.ir.templates import FactorTemplate


class CopyReader(NamedTuple):
    """The attribute `reader`, of the same class as `original`, has the column `copy_name` in its regression."""

    original: FactorTemplate
    reader: str
    copy_name: str

    def matches_template(self, template: FactorTemplate) -> bool:
        return template.is_attribute and template.relation is self.original.relation and template.name == self.reader

    def build_error(self, location: str, fix: str | None = None) -> RefusedError:
        problem = (
            f"the regression of {self.reader} reads {self.copy_name}, a plain copy of {self.original}, and so would "
            "still use the stored value"
        )
        return RefusedError(location, problem, fix or f"change {self.copy_name} with whatif's `set`")


def iter_copy_readers(template: FactorTemplate) -> Iterator[CopyReader]:
    """Yield the regressions of the class of the attribute `template` that read a copy of its column."""
    if not (template.is_attribute and template.attribute and (query := template.attribute[0].spec.sql)):
        return
    model_class, name = template.attribute
    copy_names = {
        item.alias.lower(): item.alias
        for item in query.expressions
        if isinstance(item, exp.Alias) and isinstance(item.this, exp.Column) and item.this.name.lower() == name
    }
    for attribute in model_class.spec.attributes.values():
        variables = attribute.regression.variables.values() if attribute.regression else ()
        names = {chain[0].name.lower() for variable in variables for chain in variable.chains.values() if not chain[1:]}
        for key in sorted((names & copy_names.keys()) - model_class.spec.attributes.keys()):
            yield CopyReader(template, attribute.name, copy_names[key])
