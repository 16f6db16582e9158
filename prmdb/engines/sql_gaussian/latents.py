"""The numbering of the unknown reals, and the value of each template as SQL over them and over plain columns."""

from collections.abc import Hashable

from sqlglot import exp

from prmdb.engines.base import Unsupported
from prmdb.ir.domains import build_state_lookup, make_domain
from prmdb.ir.graph import TemplateGraph, build_observed_state_index
from prmdb.ir.templates import (
    DeterministicCpd,
    FactorTemplate,
    ParameterAnnotation,
    ParametricCpd,
    ParentRef,
    StochasticCpd,
)
from prmdb.skeleton.rows import (
    ColumnRef,
    JoinPath,
    ManyToOneJoin,
    Relation,
    build_target_exists,
    count_rows,
    find_symbols,
    get_structural_key,
    get_symbol,
    make_symbol,
    rebase_expression,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

INDEX_COLUMN = "index"
NULL_DOUBLE = build.cast(exp.Null(), "DOUBLE")


def build_key_columns(relation: Relation) -> dict[str, SqlExpr]:
    """Return the symbols of the key of `relation`, under the names k0, k1, …."""
    return {f"k{index}": key for index, key in enumerate(relation.build_key_columns())}


def add_row_index(query: SqlExpr, relation: Relation) -> SqlExpr:
    """Return `query`, which has the key columns of `relation`, with each row's zero-based rank by key."""
    rank = build.template("row_number() OVER (ORDER BY 0) - 1")
    rank.this.args["order"].set("expressions", list(map(build.column, build_key_columns(relation))))
    return build.select({INDEX_COLUMN: build.cast(rank, "INTEGER")}, query, star=True)


def join_by_key(relation: Relation, rows: SqlExpr) -> ManyToOneJoin:
    """Return the join from `relation` to `rows`, which has the key columns of some of its rows."""
    target = Relation(relation.name, rows, {}, tuple(build_key_columns(relation)))
    return ManyToOneJoin(relation.name, relation, target, relation.build_key_columns(), target.build_key_columns())


class IndexSpace:
    """The `size` rows of `relation` that satisfy `condition`, numbered in key order. None selects all rows."""

    def __init__(self, relation: Relation, condition: SqlExpr | None, size: int) -> None:
        self.relation, self.condition, self.size = relation, condition, size
        self.join = join_by_key(
            relation, add_row_index(select_from(relation, build_key_columns(relation), condition), relation)
        )

    def build_index(self, chain: JoinPath) -> SqlExpr:
        """Return the index of the row at the end of `chain`, which is NULL if that row is not in the space."""
        return make_symbol(ColumnRef((*chain, self.join), INDEX_COLUMN))


class LatentLayout:
    """The latent vector of `graph`: a coordinate for each hidden row of each real that another template reads.

    Attributes:
        spaces: The hidden rows of each such template. Templates with the same hidden rows share a space.
        slices: The coordinates of each such template.

    Raises:
        Unsupported: If a hidden variable that is read is not normal.
    """

    def __init__(self, graph: TemplateGraph) -> None:
        self.graph, self.size = graph, 0
        self.spaces: dict[FactorTemplate, IndexSpace] = {}
        self.slices: dict[FactorTemplate, slice] = {}
        self._templates = {template: template for template in (*graph.templates, *graph.inputs)}
        self._spaces_by_key: dict[Hashable, IndexSpace] = {}
        self._values: dict[FactorTemplate, SqlExpr | None] = {}
        parents = {parent for template in graph.templates for parent in template.get_parent_templates()}
        for template in graph.templates:
            if template not in parents or not (space := self.find_hidden_rows(template)):
                continue
            cases = template.cpd.cases if isinstance(template.cpd, ParametricCpd) else ()
            if not cases or {case.family for case in cases} - {"normal", "constant", "flat"}:
                raise Unsupported(f"{template} is hidden, is read by another variable, and is not normal")
            if template.frequency:
                raise Unsupported(f"{template} is hidden, is read by another variable, and has a `frequency`")
            self.spaces[template], self.slices[template] = space, slice(self.size, self.size + space.size)
            self.size += space.size

    def find_hidden_rows(self, template: FactorTemplate) -> IndexSpace | None:
        """Return the rows on which `template` is random and unobserved, or None if there are none."""
        if template in self.graph.fully_observed or template in self.graph.inputs or not template.cpd.is_random:
            return None
        conditions = [build.is_true(template.row_filter)] if template.row_filter else []
        conditions += [build.is_null(template.observed_value)] if template.observed_value else []
        if isinstance(cpd := template.cpd, ParametricCpd) and any(case.family == "constant" for case in cpd.cases):
            parents = (
                parent for case in cpd.cases if case.condition for parent in find_symbols(case.condition, ParentRef)
            )
            if any(parent.template not in self.graph.fully_observed for parent in parents):
                raise Unsupported(f"the case of {template} depends on a variable that is not observed on every row")
            conditions.append(self.select_case(cpd, [build.literal(case.family != "constant") for case in cpd.cases]))
        condition = build.all_of(conditions) if conditions else None
        if (key := (template.relation, get_structural_key(condition))) not in self._spaces_by_key:
            size = count_rows(self.graph.skeleton.database, {template.relation: condition})[template.relation]
            self._spaces_by_key[key] = IndexSpace(template.relation, condition, size)
        return self._spaces_by_key[key] if self._spaces_by_key[key].size else None

    def select_case(self, cpd: ParametricCpd, values: list[SqlExpr]) -> SqlExpr:
        """Return the inlined SQL for the one of `values` that belongs to the case of `cpd` that applies."""
        if cpd.cases[0].condition is None:
            return self.inline_parents(values[0])
        conditions = (case.condition or build.literal(True) for case in cpd.cases)
        return self.inline_parents(build.case(zip(conditions, values, strict=True)))

    def inline_parents(self, expression: SqlExpr) -> SqlExpr:
        """Return `expression` with plain literals for its parameters, and with only latents as its parents."""
        return build.rewrite_tree(expression, self.inline_node)

    def inline_node(self, node: SqlExpr) -> SqlExpr | None:
        if isinstance(node, exp.Literal) and build.get_annotation(node, ParameterAnnotation) is not None:
            return exp.Literal(**node.args)
        if not isinstance(parent := get_symbol(node), ParentRef):
            return None
        value = rebase_expression(parent.chain, self.build_value(parent.template))
        if all(join.is_total for join in parent.chain):
            return build.parenthesize(value)
        return build.case([(build_target_exists(parent.chain), value)])

    def build_value(self, template: FactorTemplate) -> SqlExpr:
        """Return the value of `template` on its own row. It is NULL where it is hidden and has no coordinate."""
        if template not in self._values:
            self._values[template] = None
            template = self._templates[template]
            value = self._build_unfiltered_value(template)
            self._values[template] = build.case([(template.row_filter, value)]) if template.row_filter else value
        if (result := self._values[template]) is None:
            raise Unsupported(f"{template} is a recursive value")
        return result

    def _build_unfiltered_value(self, template: FactorTemplate) -> SqlExpr:
        observed, cpd = template.observed_value, template.cpd
        if observed and template.declared_states:
            state_index = build_observed_state_index(self.graph.skeleton, template)
            observed = build_state_lookup(make_domain(template.declared_states), state_index)
        if template in self.graph.inputs or isinstance(cpd, StochasticCpd):
            return observed or exp.Null()
        if isinstance(cpd, DeterministicCpd) and len(cpd.components) == 1:
            return self.inline_parents(cpd.components[0])
        if not isinstance(cpd, ParametricCpd):
            raise Unsupported(f"{template} is an aggregate, a tuple or the output of a generic instance")
        leaf, space = make_symbol(ParentRef((), template)), self.spaces.get(template)
        if space and space.condition is None:
            return leaf
        branches = [(build.not_(build.is_null(space.build_index(()))), leaf)] if space else []
        constants = [case.arguments[0] if case.family == "constant" else NULL_DOUBLE for case in cpd.cases]
        if all(value is NULL_DOUBLE for value in constants):
            return build.case(branches, observed or NULL_DOUBLE)
        branches += [(build.not_(build.is_null(observed)), observed)] if observed else []
        return build.case(branches, self.select_case(cpd, constants))
