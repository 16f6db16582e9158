"""Compiles a query: its targets and evidence become templates, and its interventions revise existing templates."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from copy import copy

from sqlglot import exp

from prmdb.compiler import distributions
from prmdb.compiler.binder import coalesce_alternatives
from prmdb.compiler.column_copies import CopyReader, iter_copy_readers
from prmdb.compiler.cpds import get_attribute_conditions
from prmdb.compiler.instances import InstanceRef, build_row_filter, is_constant, is_uncertain
from prmdb.compiler.model import CompiledModel
from prmdb.compiler.open_world.paths import PathEnumerator
from prmdb.compiler.real_evidence import add_real_observation, match_real_observation
from prmdb.compiler.resolver import ROOT_CHAIN, ResolutionContext, ResolvedName, cast_key_text
from prmdb.compiler.scope import ExpressionScope, iter_outermost_terms
from prmdb.compiler.state_literals import build_likelihood, parse_state_literal
from prmdb.errors import QuestionError, translate_sql_errors
from prmdb.ir.domain_types import build_observed_state
from prmdb.ir.edits import apply_intervention, retract_evidence
from prmdb.ir.graph import QueryTarget
from prmdb.ir.row_evaluation import has_matching_row
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, ParentRef
from prmdb.model import spec
from prmdb.model.edits import parse_assignment, parse_likelihood
from prmdb.model.expressions import is_aggregate, parse_expression
from prmdb.skeleton.aggregate_rows import GroupRelation
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import (
    ColumnRef,
    build_composite_key_text,
    find_symbols,
    get_structural_key,
    get_symbol,
    make_symbol,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.types import infer_value_type


class CompiledQuery:
    """A compiled model, together with the evidence and interventions of one query.

    Each edit returns a new query, which shares the compiled model, and leaves this one unchanged.
    """

    def __init__(self, compiled_model: CompiledModel) -> None:
        self.compiled_model = compiled_model
        self.binder = compiled_model.binder
        self.skeleton = compiled_model.skeleton
        self.evidence: tuple[FactorTemplate, ...] = ()
        self.reference_uses: list[ReferenceUse] = []
        # The regressions that an edit does not reach, each with the location of that edit.
        self.stale_readers: tuple[tuple[CopyReader, str], ...] = ()
        self._interventions: dict[Hashable, tuple[str, SqlExpr]] = {}
        self._revisions: dict[FactorTemplate, FactorTemplate] = {}

    def get_template(self, template: FactorTemplate) -> FactorTemplate:
        """Return this query's revision of `template`, which may come from any query on the same compiled model."""
        return self._revisions.get(template) or template.original

    def get_attributes(self) -> Mapping[tuple[ModelClass, str], FactorTemplate]:
        """Return `CompiledModel.attributes` with this query's edits applied."""
        return {key: self.get_template(template) for key, template in self.compiled_model.attributes.items()}

    def replace_templates(self, revisions: Iterable[FactorTemplate]) -> CompiledQuery:
        """Return a query in which each of `revisions` replaces the template with the same id."""
        query = self._copy()
        query._revisions.update((revision, revision) for revision in revisions)
        return query

    def _copy(self) -> CompiledQuery:
        query = copy(self)
        query.reference_uses = self.reference_uses.copy()
        query._interventions, query._revisions = self._interventions.copy(), self._revisions.copy()
        return query

    def create_target_scope(
        self, expression: spec.ParsedExpression, where: str | None, groups: GroupRelation | None
    ) -> tuple[ExpressionScope, ModelClass | None, SqlExpr | None]:
        """Return the scope of a target, the class for whose rows or `groups` it has instances, and their predicate."""
        scope, model_class = self._create_scope(expression)
        if groups:
            return self.binder.create_scope(scope.context, groups, self.reference_uses), groups.model_class, None
        row_filter = scope.row_filter
        if model_class and where:
            context = ResolutionContext(model_class, format_option("where", where), QuestionError, columns_only=True)
            condition = parse_expression(where, context.location, QuestionError)
            row_scope = self.create_row_scope(model_class, context)
            where_filter = build.is_true(
                self.binder.bind_plain(condition, row_scope, f"use {quote_option('given')} to condition on it")
            )
            with translate_sql_errors(context.location, "correct the condition", QuestionError):
                self.skeleton.database.fetch_rows(
                    select_from(model_class.relation, {"n": build.template("count(*)")}, where_filter)
                )
            row_filter = build.all_of([row_filter, where_filter]) if row_filter else where_filter
        return scope, model_class, row_filter

    def compile_target(self, text: str, where: str | None = None, groups: GroupRelation | None = None) -> QueryTarget:
        """Compile the query expression `text`.

        Args:
            where: If it ranges over a class, the condition on their columns that selects the rows.
            groups: If it aggregates over a whole class, the groups of that class for each of which it is evaluated.
        """
        expression = parse_expression(text, f"query {text}", QuestionError)
        scope, model_class, row_filter = self.create_target_scope(expression, where, groups)
        parsed = expression.tree
        if isinstance(parsed, exp.Tuple):
            components = (self.binder.bind_subexpression(part, expression, scope) for part in parsed.expressions)
            parts = [
                ParentRef((), self.binder.get_value_template(sql_expr, scope, f"a part of {text}"))
                for sql_expr in components
            ]
            template = self._create_template(text, scope)
            template.set_cpd(
                DeterministicCpd(tuple(map(make_symbol, parts)), tuple(part.template.state_order for part in parts))
            )
            return QueryTarget(text, template.freeze(), row_filter, model_class)
        sql_expr = self.binder.bind_expression(expression, scope).unnest()
        parent = get_symbol(sql_expr)
        if isinstance(parent, ParentRef) and not parent.template.row_filter:
            if model_class and not parent.chain:
                return QueryTarget(text, self.get_template(parent.template), row_filter, model_class)
            if not model_class and not self.skeleton.overlay and (row_predicate := self._build_row_predicate(parent)):
                return QueryTarget(text, self.get_template(parent.template), row_predicate)
        template = self._create_value_template(text, sql_expr, scope)
        template.declared_states = _get_common_states(_get_alternative_parents(sql_expr, expression))
        return QueryTarget(text, template.freeze(), row_filter, model_class)

    def compile_all_targets(self) -> dict[ModelClass, list[QueryTarget]]:
        """Return a target for every attribute of each class with rows: its own, inherited ones, and those of
        subclasses.
        """
        targets = {}
        for model_class in (candidate for candidate in self.skeleton.classes.values() if candidate.has_rows):
            related_classes = [*reversed(model_class.get_ancestors()), *model_class.iter_descendants()]
            names = {
                name: text for related_class in related_classes for name, text in related_class.variable_names.items()
            }
            targets[model_class] = [
                self._compile_attribute_target(model_class, name, text) for name, text in names.items()
            ]
        return targets

    def compile_membership_target(self, model_class: ModelClass) -> QueryTarget | None:
        """Return a target for whether each candidate row belongs to `model_class`, or None if membership is certain."""
        if not (predicates := self.compiled_model.compiler.subtypes.get_uncertain_predicates(model_class)):
            return None
        scope, text = (
            self.create_row_scope(model_class, ResolutionContext(None, model_class.spec.location)),
            f"being a {model_class.name}",
        )
        return QueryTarget(
            text, self._create_value_template(text, build.all_of(predicates), scope), scope.row_filter, model_class
        )

    def _compile_attribute_target(self, model_class: ModelClass, name: str, text: str) -> QueryTarget:
        row_filter = model_class.build_membership() if model_class.superclass else None
        inherited = model_class.find_variable_classes(name)
        if inherited and not model_class.find_replacing_classes(name):
            return QueryTarget(
                text, self.get_template(self.compiled_model.get_attribute(model_class, name)), row_filter, model_class
            )
        defining_classes = (subclass for subclass in model_class.iter_descendants() if name in subclass.variable_names)
        templates = list(
            dict.fromkeys(
                self.compiled_model.get_attribute(subclass, name) for subclass in (*inherited, *defining_classes)
            )
        )
        alternatives = [ParentRef((), template) for template in templates]
        scope = self.binder.create_scope(
            ResolutionContext(model_class, templates[0].location), model_class.relation, []
        )
        template = self._create_value_template(
            f"{model_class.name}.{text}", coalesce_alternatives(list(map(make_symbol, alternatives)), templates), scope
        )
        template.declared_states = _get_common_states(alternatives)
        return QueryTarget(text, template.freeze(), row_filter, model_class)

    def add_evidence(self, text: str) -> CompiledQuery:
        """Return a query that conditions on the boolean expression `text` (`--given`), one template per conjunct."""
        query, expression = self._copy(), parse_expression(text, format_option("given", text), QuestionError)
        for conjunct in build.iter_conjuncts(expression.tree):
            scope, _ = query._create_scope(expression._replace(tree=conjunct))
            if query._observe_real(conjunct, expression, scope):
                continue
            template = query._create_value_template(
                expression.location, self.binder.bind_subexpression(conjunct, expression, scope), scope
            )
            query._observe_true(template)
        return query

    def _observe_real(self, conjunct: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope) -> bool:
        """If `conjunct` equates a real attribute with a known number, make that its observation and return True."""
        if not self.skeleton.model.find_real_attribute() or not (
            observation := match_real_observation(self.binder, conjunct, expression, scope)
        ):
            return False
        try:
            edit_targets = self._resolve_edit_targets(expression._replace(tree=observation.name))
        except QuestionError:
            if observation.is_count:
                return False
            raise
        for template, row_filter, _ in edit_targets:
            self._revisions[template] = revision = add_real_observation(
                self.skeleton, self.get_template(template), row_filter, observation.value, expression.location
            )
            self.stale_readers += tuple((reader, expression.location) for reader in iter_copy_readers(template))
            # A count's support may depend on its parents, so it is checked even if no target depends on it.
            if template.is_generic or observation.is_count:
                self.evidence += (revision,)
        return True

    def add_virtual_evidence(self, text: str) -> CompiledQuery:
        """Return a query with the weights in `text` (`--likelihood`) as an observed child: Pearl's virtual evidence."""
        query = self._copy()
        location = format_option("likelihood", text)
        expression, weights = parse_likelihood(text, location)
        scope, _ = query._create_scope(expression)
        likelihood = build_likelihood(self.binder, self.binder.bind_expression(expression, scope), weights, scope)
        template = self._create_template(location, scope)
        template.set_cpd(distributions.build_bernoulli_cpd(likelihood))
        query._observe_true(template)
        return query

    def soften_observations(self, template: FactorTemplate, row_filter: SqlExpr, weight: float) -> CompiledQuery:
        """Return a query in which the observations of `template` on the rows of `row_filter` are virtual evidence.

        The likelihood is 1 for the observed state, and `weight` for every other.
        """
        template = self.get_template(template)
        is_observed_state = build.equal(
            make_symbol(ParentRef((), template)), build_observed_state(self.skeleton, template)
        )
        likelihood = FactorTemplate(f"the observation of {template}", template.relation, template.location)
        likelihood.row_filter = row_filter
        probability = build.case([(is_observed_state, build.literal(1.0))], build.literal(weight))
        likelihood.set_cpd(distributions.build_bernoulli_cpd(probability), row_filter)
        query = self.replace_templates([retract_evidence(template, row_filter)])
        query._observe_true(likelihood)
        return query

    def forget_observations(self, text: str) -> CompiledQuery:
        """Return a query without the observations of the attribute that `text` names (`--forget`)."""
        query, expression = self._copy(), parse_expression(text, format_option("forget", text), QuestionError)
        for template, row_filter, _ in query._resolve_edit_targets(expression):
            query._revisions[template] = retract_evidence(query.get_template(template), row_filter)
        return query

    def add_intervention(self, text: str) -> CompiledQuery:
        """Return a query with the assignment `text` as an intervention (`--do`), unless it contradicts another."""
        query = self._copy()
        expression, state = parse_assignment(text, format_option("do", text))
        for template, row_filter, scope in query._resolve_edit_targets(expression):
            value = parse_state_literal(
                self.binder, state, make_symbol(ParentRef((), template)), scope._replace(relation=template.relation)
            )
            previous_text, previous_value = query._interventions.setdefault(
                (template, get_structural_key(row_filter)), (text, value)
            )
            if previous_value != value:
                raise QuestionError(
                    expression.location,
                    f"it contradicts {format_option('do', previous_text)}",
                    f"remove one of the two {quote_option('do')} options",
                )
            query._revisions[template] = apply_intervention(query.get_template(template), row_filter, value)
            query.stale_readers += tuple((reader, expression.location) for reader in iter_copy_readers(template))
        return query

    def _observe_true(self, template: FactorTemplate) -> None:
        template.declared_states, template.observed_value, template.is_query_evidence = (
            (False, True),
            build.literal(True),
            True,
        )
        self.evidence += (template.freeze(),)

    def _create_scope(self, expression: spec.ParsedExpression) -> tuple[ExpressionScope, ModelClass | None]:
        """Return the scope of `expression`, and the class whose rows it ranges over, if it names one outside an
        aggregate.
        """
        chains = [
            expression.chains[item.name] for item in iter_outermost_terms(expression.tree) if not is_aggregate(item)
        ]
        first_names = {chain[0].name.lower() for chain in chains if chain[0].key is None and chain[1:]}
        model_classes = [
            model_class
            for name, model_class in self.skeleton.classes.items()
            if name in first_names - {*self.compiled_model.resolver.named_instances}
        ]
        context = ResolutionContext(None, expression.location, QuestionError)
        if not model_classes:
            return self.binder.create_scope(context, self.skeleton.root_relation, self.reference_uses), None
        if model_classes[1:]:
            problem = f"it ranges over the rows of both {model_classes[0].name} and {model_classes[1].name}"
            raise QuestionError(context.location, problem, "reach one from the other by a reference, or give a key")
        return self.create_row_scope(model_classes[0], context), model_classes[0]

    def create_row_scope(self, model_class: ModelClass, context: ResolutionContext) -> ExpressionScope:
        """Return the scope in which the name of `model_class` refers to the current row."""
        scope = self.binder.create_scope(
            context,
            model_class.relation,
            self.reference_uses,
            model_class.build_membership() if model_class.superclass else None,
        )
        return scope._replace(
            bound_instances={
                **scope.bound_instances,
                (*ROOT_CHAIN, self.compiled_model.resolver.get_class_step(model_class)): InstanceRef(),
            }
        )

    def _create_template(self, name: str, scope: ExpressionScope) -> FactorTemplate:
        template = FactorTemplate(name, scope.relation, scope.context.location)
        template.row_filter, template.error_type = scope.row_filter, QuestionError
        return template

    def _create_value_template(self, name: str, sql_expr: SqlExpr, scope: ExpressionScope) -> FactorTemplate:
        template = self._create_template(name, scope)
        template.state_order = self.binder.get_state_order(sql_expr)
        template.set_cpd(
            DeterministicCpd((self.binder.decompose_expression(sql_expr, scope),), (template.state_order,))
        )
        return template

    def _build_row_predicate(self, parent: ParentRef) -> SqlExpr | None:
        """Return the predicate that selects the row that `parent` reaches from the root relation, or None if there is
        none.
        """
        relation = parent.template.relation
        if not parent.chain:
            return build.literal(True)
        key = parent.chain[0].source_keys[: parent.chain[0].key_width]
        if parent.chain[1:] and self.skeleton.overlay:
            # The join path may end at a different row in each scenario.
            root_relation = self.skeleton.root_relation
            target_keys = select_from(
                root_relation,
                {
                    "row": build_composite_key_text(
                        (*root_relation.build_partition_columns(), *relation.build_key_columns(parent.chain))
                    )
                },
            )
            row = build_composite_key_text((*relation.build_partition_columns(), *relation.build_key_columns()))
            return build.is_true(build.is_in(row, target_keys))
        if parent.chain[1:]:
            texts = {
                f"k{index}": build.cast(part, "VARCHAR")
                for index, part in enumerate(relation.build_key_columns(parent.chain))
            }
            key_texts = self.skeleton.database.fetch_rows(select_from(self.skeleton.root_relation, texts))[0]
            if None in key_texts:
                return None
            key = tuple(
                cast_key_text(text, relation.columns[name]) for text, name in zip(key_texts, relation.key, strict=True)
            )
        return build.all_of(map(build.equal, relation.build_key_columns(), key, strict=False))

    def _resolve_edit_targets(
        self, expression: spec.ParsedExpression
    ) -> list[tuple[FactorTemplate, SqlExpr, ExpressionScope]]:
        """Return the template, row filter and scope of the attribute that `expression` names in an edit.

        There are several results if sibling classes each add an attribute of that name.
        """
        scope, model_class = self._create_scope(expression)
        resolved = self._resolve_attribute_name(expression, scope, allow_chain=not model_class)
        edit_targets = []
        for parent, _ in self._resolve_variables(resolved, scope, expression):
            template, row_filter = (
                parent.template,
                (scope.row_filter or build.literal(True)) if model_class else self._build_row_predicate(parent),
            )
            if row_filter and template.row_filter:
                row_filter = build.all_of([row_filter, template.row_filter])
                row_filter = (
                    row_filter
                    if model_class
                    or self.skeleton.overlay
                    or has_matching_row(self.skeleton, template.relation, row_filter)
                    else None
                )
            edit_targets += [(template, row_filter, scope)] if row_filter else []
        if not edit_targets:
            raise QuestionError(
                expression.location, f"there is no {expression.text}: it is NULL", "name another instance"
            )
        return edit_targets

    def resolve_chain_variables(self, text: str, is_edited: SqlExpr) -> list[tuple[ParentRef, SqlExpr | None]]:
        """Return the variables that the slot chain `text` can end at, from the rows that satisfy `is_edited`.

        Each is paired with the predicate of the rows from which the chain reaches it.
        """
        expression = parse_expression(text, text, QuestionError)
        scope, _ = self._create_scope(expression)
        resolved = self._resolve_attribute_name(expression, scope, allow_chain=True)
        return list(self._resolve_variables(resolved, scope, expression, is_edited))

    def _resolve_attribute_name(
        self, expression: spec.ParsedExpression, scope: ExpressionScope, allow_chain: bool
    ) -> ResolvedName:
        """Resolve `expression`, and raise unless it names an attribute. With `allow_chain` it may follow references."""
        sql_expr, resolved = expression.tree.unnest(), None
        if isinstance(sql_expr, exp.Placeholder):
            resolved = self.compiled_model.resolver.resolve_name(expression.chains[sql_expr.name], scope.context)
        is_plain = isinstance(resolved, ResolvedName) and (
            resolved.member is None or isinstance(resolved.member, ColumnRef)
        )
        if not isinstance(resolved, ResolvedName) or is_plain or (not allow_chain and resolved.slot_chain[2:]):
            problem = (
                f"{expression.text} is {'a plain column or a key, and ' * is_plain}not an attribute of an instance"
            )
            fix = "use whatif's `set`" if is_plain else "write Class[key].attribute, or Class.attribute for every row"
            raise QuestionError(expression.location, problem, fix)
        return resolved

    def _resolve_variables(
        self,
        resolved: ResolvedName,
        scope: ExpressionScope,
        expression: spec.ParsedExpression,
        is_edited: SqlExpr | None = None,
    ) -> Iterator[tuple[ParentRef, SqlExpr | None]]:
        """Yield the variables of the attribute `resolved`, unrolling the generic instances along its slot chain.

        Each is paired with the predicate of its path. A path that no row with `is_edited` takes is skipped.
        """
        compiler = self.compiled_model.compiler
        start, steps = self.binder.split_slot_chain(resolved.slot_chain, scope, expression.text)
        enumerator = PathEnumerator(compiler, self.reference_uses)
        for path in enumerator.follow_chain(enumerator.start_path(scope.get_binding_context(), start), steps):
            row_filter = build_row_filter(path.conditions)
            if (
                row_filter
                and not self.skeleton.overlay
                and not has_matching_row(self.skeleton, path.relation, row_filter)
            ):
                continue
            edited_rows = is_edited and build.all_of([is_edited, row_filter or build.literal(True)])
            if edited_rows and not path.origin_path and not has_matching_row(self.skeleton, path.relation, edited_rows):
                continue
            if path.origin_path or any(map(is_uncertain, path.conditions)):
                problem = f"{expression.text} refers to different instances in different worlds"
                raise QuestionError(
                    expression.location, problem, "name the instance by its key, or set the reference too"
                )
            if path.target.generic:
                compiler.instances.unroll_instance(path.target.generic)
            accessors = compiler.accessors.get_accessors(resolved)
            for accessor in accessors:
                if accessors[1:] and accessor.attribute and path.target.generic:
                    binding = path.target.generic.get_binding_context([])
                    conditions = get_attribute_conditions(compiler, binding, *accessor.attribute)
                    if any(is_constant(condition, False) for condition in conditions):
                        continue
                (parent,) = find_symbols(
                    compiler.accessors.compile_access(scope.get_binding_context(), path.target, (), accessor), ParentRef
                )
                compiler.instances.define_template(parent.template)
                if (
                    (instance := path.target.generic)
                    and instance.model_class
                    and accessor.name.lower() in compiler.subtypes.get_implied_states(instance.model_class)
                ):
                    problem = f"{accessor.name} is what makes {instance.name} a {instance.model_class.name}"
                    raise QuestionError(
                        expression.location,
                        problem,
                        f"make it a {instance.model_class.get_ancestors()[-1].name} instead",
                    )
                yield parent, row_filter


def _get_alternative_parents(sql_expr: SqlExpr, expression: spec.ParsedExpression) -> list[ParentRef]:
    """Return the attribute that a bare slot chain names: one parent, or one for each sibling class that adds
    the name.
    """
    is_bare = isinstance(expression.tree.unnest(), exp.Placeholder)
    return find_symbols(sql_expr, ParentRef) if is_bare and not find_symbols(sql_expr, ColumnRef) else []


def _get_common_states(parents: list[ParentRef]) -> tuple[spec.State, ...] | None:
    """Return the declared states of `parents` if all have the same ones, and otherwise None."""
    # By type too, since True == 1.
    distinct = {
        (parent.template.declared_states, infer_value_type(parent.template.declared_states or ())) for parent in parents
    }
    return distinct.pop()[0] if len(distinct) == 1 else None
