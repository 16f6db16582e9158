"""The graph of the templates that are relevant to a query, and the integrity checks on the data that they read."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from sqlglot import exp

from prmdb.errors import RefusedError, format_list, translate_sql_errors
from prmdb.ir.domains import INVALID_STATE, build_state_index, find_literal_observation, make_domain
from prmdb.ir.real_observations import generate_observation_checks
from prmdb.ir.reals import mark_reals
from prmdb.ir.templates import FactorTemplate, link_templates
from prmdb.model.spec import format_state
from prmdb.skeleton import checks
from prmdb.skeleton.checks import IntegrityCheck, ReferenceUse
from prmdb.skeleton.classes import ModelClass, Skeleton
from prmdb.skeleton.column_types import get_column_type
from prmdb.skeleton.rows import (
    ColumnRef,
    ManyToOneJoin,
    Relation,
    get_structural_key,
    get_symbol,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import quote_option


class QueryTarget(NamedTuple):
    """The variables of `template` on the rows that satisfy `row_filter`, as requested by the query expression `text`.

    If `model_class` is set, the target has one result for each row of that class. If `top` is, only that many of them
    are returned, so the tolerance need not hold for the others.
    """

    text: str
    template: FactorTemplate
    row_filter: SqlExpr | None
    model_class: ModelClass | None = None
    top: int | None = None


class TemplateGraph(NamedTuple):
    """The templates that a query needs, after pruning. The graph and its templates are immutable.

    Attributes:
        templates: The templates whose factors are included.
        inputs: The templates that are read but contribute no factor.
        fully_observed: The templates that are observed on every row.
        use_all_evidence: Whether every observation is used, as when all attributes are inferred.
        barren: The attributes that were pruned because no evidence or target descends from them.
        d_separated: The attributes that were pruned because fully observed ones separate them from the query.
        row_filters: For some relations, the predicate of the only rows that are part of the network.
    """

    skeleton: Skeleton
    templates: tuple[FactorTemplate, ...]
    inputs: tuple[FactorTemplate, ...]
    fully_observed: frozenset[FactorTemplate]
    targets: tuple[QueryTarget, ...]
    reference_uses: tuple[ReferenceUse, ...]
    use_all_evidence: bool
    barren: tuple[FactorTemplate, ...]
    d_separated: tuple[FactorTemplate, ...]
    row_filters: Mapping[Relation, SqlExpr] = frozendict()

    def find_real_template(self) -> FactorTemplate | None:
        """Return a template or input that has no finite domain, an attribute if there is one, or else None."""
        reals = (template for template in (*self.templates, *self.inputs) if template.is_real)
        return min(reals, key=lambda template: not template.is_attribute, default=None)

    @property
    def has_reals(self) -> bool:
        return self.find_real_template() is not None

    def replace_templates(self, revisions: Iterable[FactorTemplate]) -> TemplateGraph:
        """Return a graph in which each of `revisions` replaces the template with the same id.

        It is not pruned again, and `fully_observed` keeps its members. To recompute those, edit the query instead.
        """
        members = (*self.templates, *self.inputs)
        current = {template: template for template in (*members, *revisions)}
        linked = link_templates(members, lambda template: current.get(template, template))
        mark_reals(linked.values())
        return self._replace(
            templates=tuple(linked[template] for template in self.templates),
            inputs=tuple(linked[template] for template in self.inputs),
            targets=tuple(target._replace(template=linked[target.template]) for target in self.targets),
        )

    def get_relations(self) -> list[Relation]:
        relations = [template.relation for template in (*self.templates, *self.inputs)]
        return list(
            dict.fromkeys(
                relations + [endpoint for join in self.get_joins() for endpoint in (join.source, join.target)]
            )
        )

    def get_query_rows(self) -> list[tuple[Relation, SqlExpr | None]]:
        """Return the relation and row filter of each target and of the query's evidence. None means all rows."""
        targets = [(target.template.relation, target.row_filter) for target in self.targets]
        return targets + [
            (template.relation, template.row_filter) for template in self.templates if template.is_query_evidence
        ]

    def get_joins(self) -> list[ManyToOneJoin]:
        """Return the distinct joins that lead to a parent variable or connect an aggregate to its terms."""
        joins = [join for template in self.templates for parent in template.parent_filters for join in parent.chain]
        return list(
            dict.fromkeys(joins + [cpd.join for template in self.templates if (cpd := template.get_aggregate_cpd())])
        )


def reject_reals(graph: TemplateGraph, operation: str, fix: str = "bin it into `states`") -> None:
    """Raise `RefusedError` if `graph` has a real variable, for an `operation` that needs finite domains."""
    if template := graph.find_real_template():
        problem = f"{operation} supports only attributes with finitely many states, and {template} is real-valued"
        raise RefusedError(template.location, problem, fix)


def generate_structure_checks(graph: TemplateGraph) -> Iterator[IntegrityCheck]:
    """Yield the key and subclass checks of the classes that `graph` uses.

    These must run first: a duplicate key makes joins multiply rows, so other checks would report misleading errors.
    """
    skeleton = graph.skeleton
    used_relations = {
        *graph.get_relations(),
        *(join.target for reference_use in graph.reference_uses for join in reference_use.chain),
    }
    for model_class in skeleton.classes.values():
        if model_class.has_rows and (graph.use_all_evidence or model_class.relation in used_relations):
            yield from (
                checks.build_subclass_checks(model_class)
                if model_class.superclass
                else checks.build_key_checks(model_class.relation)
            )


def generate_reference_checks(graph: TemplateGraph) -> Iterator[IntegrityCheck]:
    """Yield the checks of the foreign keys that `graph` reads."""
    skeleton = graph.skeleton
    followed_joins = [reference_use.chain[-1] for reference_use in graph.reference_uses]
    for join in dict.fromkeys(followed_joins + (skeleton.joins if graph.use_all_evidence else [])):
        yield from checks.build_join_checks(skeleton, join)
    yield from checks.build_null_reference_checks(graph.reference_uses)


def generate_value_checks(graph: TemplateGraph) -> Iterator[IntegrityCheck]:
    """Yield the checks of the foreign keys, observations and stored tables that `graph` reads."""
    skeleton = graph.skeleton
    yield from generate_reference_checks(graph)
    # Thousands of attributes may share a stored table's check, or the same observation and states.
    visited: set[Hashable] = set()
    for template in (*graph.templates, *graph.inputs):
        observation_key = (
            template.relation,
            get_structural_key(template.observed_value),
            repr(template.declared_states),
            template.is_attribute,
            template.is_generic,
        )
        if (
            (key := (*observation_key, *map(id, template.checks))) not in visited
            or template.must_be_observed
            or template.is_real
        ):
            visited.add(key)
            yield from generate_template_checks(skeleton, template)


def generate_template_checks(skeleton: Skeleton, template: FactorTemplate) -> Iterator[IntegrityCheck]:
    """Yield the checks of `template`: its own, that observations are valid states, and that required ones exist."""
    table = template.constant_table
    yield from (check for check in template.checks if not (table and table.satisfies_check(check)))
    if (
        template.observed_value
        and template.declared_states
        and template.is_attribute
        and _may_be_invalid(skeleton, template)
    ):
        is_invalid = build.equal(build_observed_state_index(skeleton, template), build.literal(INVALID_STATE))
        state_labels = format_list(map(format_state, template.declared_states), 30)
        problem: checks.MessageParts = [
            build.cast(template.observed_value, "VARCHAR"),
            f" is not a state of {template}, whose states are {state_labels}",
        ]
        fix = "correct the value, add it to `states`, or translate it with `observed:`"
        yield checks.build_row_check(template.relation, is_invalid, problem, fix, template.location)
    if template.observed_value and template.is_real:
        yield from generate_observation_checks(template)
    if template.must_be_observed:
        is_missing = build.all_of(
            [template.must_be_observed, build.is_null(template.observed_value or build.literal(None))]
        )
        if template.is_generic:
            texts = {"place": template.location, "problem": f"{template} is an input, and nothing binds it"}
            violations = select_from(
                template.relation, {name: build.literal(text) for name, text in texts.items()}, is_missing
            )
            fix = f"bind it where the reference is declared, as in `bind: {{{template.name.split('.')[-1]}: …}}`, "
            yield IntegrityCheck(
                build.select({}, violations, star=True, distinct=True),
                fix + f"add a `p` to the attribute, or use {quote_option('do')}",
                template.location,
            )
            return
        problem = [f"{template} is not observed, and has neither `p` nor `value`"]
        yield checks.build_row_check(
            template.relation, is_missing, problem, f"add a `p` at {template.location}", template.location
        )


def _may_be_invalid(skeleton: Skeleton, template: FactorTemplate) -> bool:
    """Return whether an observed value can be outside the states. A BOOLEAN column has no value but false and true."""
    if find_literal_observation(template) is not None:
        return False
    column = template.observed_value and get_symbol(template.observed_value)
    is_boolean = isinstance(column, ColumnRef) and get_column_type(template.relation, column) == "BOOLEAN"
    # A live view outlasts the column's type.
    return skeleton.live or not is_boolean or sorted(map(repr, template.declared_states or ())) != ["False", "True"]


def build_observed_state_index(skeleton: Skeleton, template: FactorTemplate) -> SqlExpr:
    """Return the SQL for the index of the observed state. `template` must have declared states and an observed
    value.
    """
    assert template.observed_value and template.declared_states
    with translate_sql_errors(template.location, "correct `observed`"):
        return build_state_index(
            template.observed_value,
            skeleton.infer_type(template.relation, template.observed_value),
            make_domain(template.declared_states),
        )


def count_observations(skeleton: Skeleton, model_class: ModelClass, templates: list[FactorTemplate]) -> tuple[int, int]:
    """Return the number of rows of `model_class`, and the number of observed values of `templates` on them."""
    counts = [build.call("count", template.observed_value) for template in templates if template.observed_value]
    columns = {"rows": build.template("count(*)"), "seen": build.fold_balanced(exp.Add, counts, 0)}
    return skeleton.database.fetch_rows(select_from(model_class.relation, columns, model_class.build_membership()))[0]
