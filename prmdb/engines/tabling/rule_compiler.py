"""Compiles the attributes of generic instances, and the expressions of a query, to rules over slot chains."""

from functools import reduce

from sqlglot import exp

from prmdb.compiler.binder import ExpressionBinder, is_null_test
from prmdb.compiler.cpds import compile_definition
from prmdb.compiler.distributions import build_bernoulli_cpd
from prmdb.compiler.instances import BindingContext
from prmdb.compiler.model import CompiledModel
from prmdb.compiler.resolver import ResolutionContext, ResolvedName, SlotChain
from prmdb.compiler.scope import ExpressionScope
from prmdb.compiler.state_literals import build_likelihood
from prmdb.engines.base import Unsupported
from prmdb.engines.tabling.rules import Chain, Member, Rule
from prmdb.errors import ModelError, QuestionError
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, ParametricCpd, ParentRef, StochasticCpd
from prmdb.model import spec
from prmdb.model.expressions import is_aggregate
from prmdb.skeleton.checks import run_checks
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import ColumnRef, make_symbol
from prmdb_sql.build import SqlExpr


class RuleCompiler(ExpressionBinder):
    """A binder that leaves each slot chain unresolved, as a parent of its own. It raises `Unsupported` for rows."""

    def __init__(self, compiled_model: CompiledModel) -> None:
        super().__init__(compiled_model.compiler, compiled_model.resolver, lambda template: template.state_order)
        self.compiled_model, self.empty_chain = compiled_model, Chain()
        self._parents: dict[tuple[Chain, ModelClass | None], ParentRef] = {}
        self._chains: dict[ParentRef, Chain] = {}
        self._attribute_rules: dict[tuple[ModelClass, str], Rule] = {}
        self._expression_rules: dict[tuple[ModelClass | None, str], Rule] = {}

    def intern_chain(self, steps: SlotChain, *members: Member) -> Chain:
        """Return the chain of `steps` and `members`. A chain from the root must start at an instance from `--new`."""
        if steps and steps[0] is None:
            if not steps[1:] or steps[1] not in self.compiler.instances.named_instances:
                raise Unsupported("the query reads rows")
            steps = steps[1:]
        # The overrides of a reference share one chain, and so one history.
        shared_steps = (step.slot.get_step() if step and step.slot and not step.is_inverse else step for step in steps)
        return reduce(Chain.append_member, (*shared_steps, *members), self.empty_chain)

    def bind_subexpression(
        self, sql_expr: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
    ) -> SqlExpr:
        if any(map(is_aggregate, sql_expr.walk())):
            raise Unsupported(f"{expression.text} has an aggregate")
        return super().bind_subexpression(sql_expr, expression, scope)

    def decompose_expression(self, sql_expr: SqlExpr, scope: ExpressionScope) -> SqlExpr:
        return sql_expr

    def _bind_identity_test(self, node: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope) -> None:
        return None

    def _bind_name(self, node: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope) -> SqlExpr:
        segments = expression.chains[node.name]
        resolved = self.resolver.resolve_name(segments, scope.context)
        if not isinstance(resolved, ResolvedName):
            return resolved
        if resolved.subscript or (resolved.member is None and not is_null_test(node)):
            raise Unsupported(f"{expression.text} reads a key or a list")
        name = None if resolved.member is None else segments[-1].name.lower()
        chain = self.intern_chain(resolved.slot_chain, name)
        if (key := (chain, resolved.model_class)) not in self._parents:
            template = self._create_template(".".join(segment.name for segment in segments), scope.context)
            if not isinstance(resolved.member, ColumnRef | None) and len(resolved.member) == 1:
                (attribute,) = resolved.member
                template.declared_states, template.state_order = attribute.declared_states, attribute.state_order
            self._parents[key] = ParentRef((), template)
            self._chains[self._parents[key]] = chain
        return make_symbol(self._parents[key])

    def _create_template(self, name: str, context: ResolutionContext) -> FactorTemplate:
        template = FactorTemplate(name, self.skeleton.root_relation, context.location)
        template.error_type = context.error_type
        return template

    def create_expression_scope(self, expression: spec.ParsedExpression, owner: ModelClass | None) -> ExpressionScope:
        """Return the scope of `expression` in the class `owner`, or in a query if that is None."""
        context = ResolutionContext(owner, expression.location, ModelError if owner else QuestionError)
        return self.create_scope(context, self.skeleton.root_relation, [])

    def _create_rule(self, template: FactorTemplate, cpd: DeterministicCpd | StochasticCpd) -> Rule:
        template.set_cpd(cpd)
        run_checks(self.skeleton.database, template.checks)
        return Rule(self.skeleton.database, template, self._chains)

    def compile_expression(self, expression: spec.ParsedExpression, owner: ModelClass | None) -> Rule:
        """Return the rule for the value of `expression` in the class `owner`, or in a query if that is None."""
        if (key := (owner, expression.text)) not in self._expression_rules:
            scope, tree = self.create_expression_scope(expression, owner), expression.tree
            parts = tuple(
                self.bind_subexpression(part, expression, scope)
                for part in (tree.expressions if isinstance(tree, exp.Tuple) else [tree])
            )
            cpd = DeterministicCpd(parts, tuple(map(self.get_state_order, parts)))
            self._expression_rules[key] = self._create_rule(self._create_template(expression.text, scope.context), cpd)
        return self._expression_rules[key]

    def compile_likelihood(self, expression: spec.ParsedExpression, weights: dict[str, float]) -> Rule:
        """Return a rule that is true with a probability proportional to the weight of the state of `expression`."""
        scope = self.create_expression_scope(expression, None)
        template = self._create_template(expression.location, scope.context)
        template.declared_states = (False, True)
        likelihood = build_likelihood(self, self.bind_expression(expression, scope), weights, scope)
        return self._create_rule(template, build_bernoulli_cpd(likelihood))

    def compile_attribute(self, model_class: ModelClass, name: str) -> Rule:
        """Return the rule of the attribute `name` as `model_class` itself declares it."""
        if (model_class, name) not in self._attribute_rules:
            attribute = model_class.spec.attributes[name]
            context = ResolutionContext(model_class, attribute.location)
            template = self._create_template(f"{model_class.name}.{attribute.name}", context)
            template.declared_states = self.compiled_model.get_attribute(model_class, name).declared_states
            cpd = compile_definition(self, template, attribute, context, BindingContext(template.relation, None, []))
            if isinstance(cpd, ParametricCpd):
                raise Unsupported(f"{template} is real-valued")
            if template.must_be_observed:
                fix = f"add `bind: {{{attribute.name}: …}}` where the reference is declared, or a `p` to the attribute"
                raise ModelError(attribute.location, f"{template} is an input, and nothing binds it", fix)
            self._attribute_rules[model_class, name] = self._create_rule(
                template, cpd if isinstance(cpd, StochasticCpd) else DeterministicCpd((cpd,))
            )
        return self._attribute_rules[model_class, name]
