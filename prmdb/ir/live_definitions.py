"""Finds the CPDs that read a table or a macro of the source, which a live view must evaluate on every read."""

from sqlglot import exp

from prmdb.ir.templates import FactorTemplate
from prmdb.skeleton.classes import Skeleton
from prmdb.source.transactions import get_catalog_database
from prmdb_sql.definitions import fetch_macros


class _MacroNameCache:
    """The lower-case names of the source's macros, or None before they are fetched."""

    names: frozenset[str] | None = None


def reads_live_definition(skeleton: Skeleton, template: FactorTemplate) -> bool:
    """Return whether `skeleton` is live, and the CPD of `template` reads a stored CPT or calls a macro."""
    if not skeleton.live:
        return False
    if (cache := skeleton.get_cache(_MacroNameCache)).names is None:
        cache.names = frozenset(macro.name.lower() for macro in fetch_macros(get_catalog_database(skeleton.source)))
    nodes = [node for expression in template.get_expressions() for node in expression.walk()]
    function_names = {
        name.lower()
        for node in nodes
        if isinstance(node, exp.Func)
        for name in ([node.name] if isinstance(node, exp.Anonymous) else node.sql_names())
    }
    return any(isinstance(node, exp.Table) for node in nodes) or not cache.names.isdisjoint(function_names)
