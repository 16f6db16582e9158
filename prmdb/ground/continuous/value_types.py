"""The SQL types and finite domains of templates and expressions, and the floats that encode their values."""

from collections.abc import Hashable, Iterable
from itertools import product
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.errors import translate_sql_errors
from prmdb.ground.continuous.network import NULL_TYPE, UnsupportedModelError, is_number_type
from prmdb.ir.domains import format_state, make_domain
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import AggregateCpd, DiscreteDomain, FactorTemplate, ParametricCpd, ParentRef
from prmdb.skeleton.rows import get_structural_key, get_symbol, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

EVALUATION_FIX = "correct its function or its types; a boolean needs a cast to be a number, as in x::INT"


class ValueTypes:
    """Infers types with DuckDB, and assigns a code to each text that occurs in the values of one graph."""

    def __init__(self, graph: TemplateGraph) -> None:
        self.database = graph.skeleton.database
        self.text_codes: dict[str, int] = {}
        self._templates = {template: template for template in (*graph.templates, *graph.inputs)}
        self._template_types: dict[FactorTemplate, str] = {}
        self._expression_types: dict[Hashable, str] = {}

    def encode_values(self, values: Iterable[Any], sql_type: str) -> FloatArray:
        """Return the floats for `values` of `sql_type`, in which None is NULL."""
        if not is_number_type(sql_type):
            codes = self.text_codes
            values = (None if value is None else codes.setdefault(format_state(value), len(codes)) for value in values)
        return np.array(list(values), float)

    def get_states(self, template: FactorTemplate) -> DiscreteDomain | None:
        """Return the values that `template` can take besides NULL, or None if they are not known."""
        template = self._templates[template]
        if states := template.declared_states or template.state_order:
            return make_domain(states)
        if (sql_type := self.get_template_type(template)) == "TUPLE":
            return DiscreteDomain(tuple(product(*self.list_component_states(template))), sql_type)
        return make_domain((False, True)) if sql_type == "BOOLEAN" else None

    def list_component_states(self, template: FactorTemplate) -> list[tuple[Any, ...]]:
        """Return the states, followed by None, of each component of the tuple-valued `template`."""
        domains = [self.get_states(get_symbol(component).template) for component in template.get_expressions()]
        if not all(domains):
            problem = "a joint distribution that reads a real needs a condition or declared states in each component"
            raise UnsupportedModelError(template.location, problem, "compare each number, as in (x > 0, y > 0)")
        return [(*domain.values, None) for domain in domains if domain]

    def get_template_type(self, template: FactorTemplate) -> str:
        """Return the SQL type of `template`. Within its own recursive definition, it is the empty string."""
        if template not in self._template_types:
            self._template_types[template] = ""
            self._template_types[template] = self._infer_template_type(self._templates[template])
        return self._template_types[template]

    def _infer_template_type(self, template: FactorTemplate) -> str:
        if states := template.declared_states or template.state_order:
            return make_domain(states).sql_type
        match cpd := template.cpd:
            case ParametricCpd():
                families = (NUMERIC_FAMILIES.get(case.family) for case in cpd.cases)
                supports = {family.support for family in families if family}
                return "BIGINT" if supports == {"count"} else "DOUBLE"
            case AggregateCpd():
                term_type = self.get_template_type(cpd.term)
                if cpd.function in ("avg", "median") and is_number_type(term_type):
                    return "DOUBLE"
                return "BIGINT" if (cpd.function, term_type) == ("sum", "BOOLEAN") else term_type
        value, *other_components = template.get_expressions()
        return "TUPLE" if other_components else self.infer_type(template, value)

    def infer_type(self, template: FactorTemplate, expression: SqlExpr) -> str:
        """Return the SQL type of `expression`, a part of the CPD of `template`. Raise if DuckDB cannot bind it."""
        if isinstance(parent := get_symbol(expression.unnest()), ParentRef):
            return self.get_template_type(parent.template)

        def replace_parent(node: SqlExpr) -> SqlExpr | None:
            return self.build_null(symbol.template) if isinstance(symbol := get_symbol(node), ParentRef) else None

        expression = build.rewrite_tree(expression, replace_parent)
        if (key := (template.relation, get_structural_key(expression))) not in self._expression_types:
            with translate_sql_errors(template.location, EVALUATION_FIX, template.error_type):
                query = select_from(template.relation, {"value": expression})
                self._expression_types[key] = self.database.get_column_types(query)["value"]
        return self._expression_types[key]

    def build_null(self, template: FactorTemplate) -> SqlExpr:
        """Return a NULL with the type of `template`."""
        sql_type = self.get_template_type(template)
        return exp.Null() if sql_type in ("", NULL_TYPE) else build.cast(exp.Null(), sql_type)
