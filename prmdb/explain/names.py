"""Display names for the vertices of active trails, in query syntax. Most auxiliary templates are not displayed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from prmdb.ir.templates import AggregateCpd, FactorTemplate, InterfaceCpd
from prmdb.model.quoting import format_chain
from prmdb.skeleton.rows import Relation


class DisplayName(NamedTuple):
    """How a template is named in a trail.

    Attributes:
        chain: The slot chain from the template's row to what it represents.
        text: The name of a template without a `chain`.
        is_always_shown: If false, the template is named only where a trail changes direction.
        references: The slot chain through which it reads its parents.
    """

    chain: tuple[str, ...] = ()
    text: str = ""
    is_always_shown: bool = False
    references: str = ""

    def format_names(self, relation: Relation, keys: Any) -> Any:
        """Return the names of the template's variables on the rows of `relation` that have `keys`."""
        if not relation.has_visible_keys:
            return [self.text or format_chain(self.chain)] * len(keys)
        if self.chain:
            return format_attribute_names(relation, keys, self.chain)
        return f"{self.text} on {format_chain([relation.name])}[" + keys + "]"


def get_display_name(template: FactorTemplate) -> DisplayName:
    if template.is_attribute:
        return DisplayName((template.name,), is_always_shown=True)
    if template.is_query_evidence:
        return DisplayName(text=template.name, is_always_shown=True)
    if (label := template.label) is None:
        return DisplayName(text=template.name)
    if label.kind == "choice":
        # The choice among candidates, its weight and their total all stand for the reference.
        return DisplayName(label.references, is_always_shown=True)
    if not label.references:
        return DisplayName(
            text=template.name, is_always_shown=label.kind == "aggregate" and isinstance(template.cpd, AggregateCpd)
        )
    references = ".".join(label.references)
    if label.kind == "aggregate":
        return DisplayName(text=label.text, references=references)
    chain = (*label.references, *([label.text] if label.kind == "member" else []))
    return DisplayName(
        chain,
        is_always_shown=isinstance(template.cpd, InterfaceCpd) or template.attribute is not None,
        references=references,
    )


def format_attribute_names(relation: Relation, keys: Any, chain: Iterable[str]) -> Any:
    return f"{format_chain([relation.name])}[" + keys + f"].{format_chain(chain)}"
