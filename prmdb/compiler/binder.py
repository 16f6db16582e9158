"""Expression binding: compiles a parsed expression to SQL over column references and parent templates."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.decomposition import ExpressionDecomposer
from prmdb.compiler.instances import BindingContext, InstanceRef
from prmdb.compiler.open_world.identity import compile_identity_test
from prmdb.compiler.resolver import ROOT_CHAIN, NameResolver, ResolutionContext, ResolvedName, SlotChain
from prmdb.compiler.scope import ExpressionScope
from prmdb.ir import domains
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, ParentRef, TemplateName
from prmdb.model import spec
from prmdb.model.expressions import is_aggregate, parse_expression
from prmdb.skeleton.blank_columns import build_blank_value, is_date_operand
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import get_column_type
from prmdb.skeleton.rows import ColumnRef, Relation, find_symbols, get_structural_key, get_symbol, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import infer_value_type, is_enum, is_numeric, parse_enum_labels

_EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ)
_INEQUALITIES = (exp.LT, exp.LTE, exp.GT, exp.GTE)


class ExpressionBinder:
    """Compiles parsed expressions to SQL over columns and parents, and owns the templates of common subexpressions."""

    def __init__(
        self,
        compiler: CompilerContext,
        resolver: NameResolver,
        get_template_order: Callable[[FactorTemplate], domains.StateOrder | None],
    ) -> None:
        self.compiler = compiler
        self.resolver = resolver
        self.skeleton = resolver.skeleton
        self._get_template_order = get_template_order
        self._has_reals = self.skeleton.model.find_real_attribute() is not None
        # Equal subexpressions are one variable.
        self.shared_templates: dict[Hashable, FactorTemplate] = {}

    def create_scope(
        self,
        context: ResolutionContext,
        relation: Relation,
        reference_uses: list[ReferenceUse],
        row_filter: SqlExpr | None = None,
    ) -> ExpressionScope:
        """Return the scope of an expression that is evaluated on the rows of `relation`."""
        return self.create_instance_scope(context, BindingContext(relation, None, reference_uses, row_filter))

    def create_instance_scope(self, context: ResolutionContext, binding: BindingContext) -> ExpressionScope:
        """Return the scope of an expression that is evaluated on the row or generic instance of `binding`."""
        bound_instances = {ROOT_CHAIN: self.compiler.instances.get_root_instance(binding.relation)}
        return ExpressionScope(
            context,
            binding.relation,
            bound_instances | ({(): InstanceRef((), binding.instance)} if context.model_class else {}),
            *binding[2:],
        )

    def bind_expression(self, expression: spec.ParsedExpression, scope: ExpressionScope) -> SqlExpr:
        """Compile `expression` in `scope`, and report errors at the expression's own location."""
        scope = scope._replace(context=scope.context._replace(location=expression.location))
        return self.bind_subexpression(expression.tree, expression, scope)

    def bind_plain(self, expression: spec.ParsedExpression, scope: ExpressionScope, fix: str) -> SqlExpr:
        """Compile `expression`, and raise an error that suggests `fix` if it reads a random variable."""
        sql_expr = self.bind_expression(expression, scope)
        if parents := find_symbols(sql_expr, ParentRef):
            problem = f"{parents[0].template} is uncertain, but this expression may read only plain columns"
            raise scope.context.error_type(expression.location, problem, fix)
        return sql_expr

    def get_state_order(self, sql_expr: SqlExpr) -> domains.StateOrder | None:
        """Return the ordered states that `sql_expr` can evaluate to, or None if they are not known."""
        return domains.infer_state_order(sql_expr, self._get_template_order)

    def bind_subexpression(
        self, sql_expr: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
    ) -> SqlExpr:
        """Compile `sql_expr`, which is a subtree of `expression`."""

        def bind_node(node: SqlExpr) -> SqlExpr | None:
            if isinstance(node, exp.Placeholder):
                return self._bind_name(node, expression, scope)
            if is_aggregate(node):
                return self.compiler.compile_aggregate(node, expression, scope, None)
            return self._bind_identity_test(node, expression, scope) or self._bind_comparison(node, expression, scope)

        return build.rewrite_tree(sql_expr, bind_node)

    def split_slot_chain(
        self, slot_chain: SlotChain, scope: ExpressionScope, text: str
    ) -> tuple[InstanceRef, SlotChain]:
        """Return the last bound instance on `slot_chain`, and the steps that remain from there.

        Raises an error that quotes `text` if a remaining step is multi-valued.
        """
        length = scope.get_bound_prefix_length(slot_chain)
        if any(step and step.is_many for step in slot_chain[length:]):
            fix = f"put it inside an aggregate, as in count({text}), or name one instance by its key"
            raise scope.context.error_type(scope.context.location, f"{text} has many values", fix)
        return scope.bound_instances[slot_chain[:length]], slot_chain[length:]

    def _bind_name(self, node: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope) -> SqlExpr:
        """Compile the dotted name at `node`. In a NULL test, a reference compiles to true or NULL, not to its key."""
        chain = expression.chains[node.name]
        resolved, accessor_compiler = self.resolver.resolve_name(chain, scope.context), self.compiler.accessors
        if not isinstance(resolved, ResolvedName):
            return resolved
        start, steps = self.split_slot_chain(resolved.slot_chain, scope, ".".join(segment.name for segment in chain))
        values = [
            accessor_compiler.compile_access(scope.get_binding_context(), start, steps, accessor)
            for accessor in accessor_compiler.get_accessors(resolved, is_null_test(node))
        ]
        if not isinstance(resolved.member, ColumnRef):
            return values[0] if len(values) == 1 else coalesce_alternatives(values, resolved.member or ())
        (column,) = values
        if (
            resolved.model_class
            and node is not expression.tree
            and isinstance(get_symbol(column), ColumnRef)
            and self.skeleton.is_blank_column(resolved.model_class.relation, resolved.member)
        ):
            column = build_blank_value(is_date_operand(node))
        if (
            resolved.model_class
            and self.skeleton.source.address
            and is_enum(sql_type := get_column_type(resolved.model_class.relation, resolved.member))
        ):
            # PostgreSQL compares an enum with a text literal in the enum's order, where DuckDB would compare texts.
            column = domains.annotate_state_order(column, parse_enum_labels(sql_type))
        if resolved.subscript is None:
            return column
        subscript = parse_expression(resolved.subscript, scope.context.location, scope.context.error_type)
        return build.call("list_extract", column, self.bind_expression(subscript, scope))

    def _bind_identity_test(
        self, node: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
    ) -> SqlExpr | None:
        """Compile `=` or `<>` between two references as a test of instance identity, since generic instances have no
        key.

        Returns None if `node` is anything else, or if comparing the keys is enough.
        """
        sides = [child.unnest() for child in node.iter_expressions()] if isinstance(node, exp.EQ | exp.NEQ) else []
        chains = [expression.chains[side.name] for side in sides if isinstance(side, exp.Placeholder)]
        if len(chains) < 2 or any(
            self._get_bare_word(side, expression) for side in sides if not scope.context.model_class
        ):
            return None
        resolved = [self.resolver.resolve_name(chain, scope.context) for chain in chains]
        references = [name for name in resolved if isinstance(name, ResolvedName) and name.member is None]
        is_same = compile_identity_test(self.compiler, references, scope, expression.text) if references[1:] else None
        return is_same and build.parenthesize(is_same if isinstance(node, exp.EQ) else build.not_(is_same))

    def _bind_comparison(
        self, node: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
    ) -> SqlExpr | None:
        """Compile a comparison, or return None if `node` is not one.

        Literals that are compared with a variable must be among its states. Text states compare in their declared
        order.
        """
        is_extremum = isinstance(node, exp.Anonymous) and node.name in ("greatest", "least")
        if isinstance(node, (*_EQUALITIES, *_INEQUALITIES)):
            parsed_operands = [node.this, node.expression]
        elif isinstance(node, exp.Between):
            parsed_operands = [node.this, node.args["low"], node.args["high"]]
        elif isinstance(node, exp.In) and node.expressions:
            parsed_operands = [node.this, *node.expressions]
        elif isinstance(node, exp.Case) and node.this:
            parsed_operands = [node.this, *(branch.this for branch in node.args["ifs"])]
        elif is_extremum:
            parsed_operands = node.expressions
        else:
            return None
        is_ordered = is_extremum or isinstance(node, (*_INEQUALITIES, exp.Between))
        operands, order = self._bind_operands(
            parsed_operands, is_ordered, isinstance(node, exp.Binary), expression, scope
        )
        rank_order = order if is_ordered and domains.has_custom_order(order) else None
        replacements = {
            id(parsed): domains.build_state_rank(operand, rank_order) if rank_order else build.parenthesize(operand)
            for parsed, operand in zip(parsed_operands, operands, strict=True)
        }

        def bind_child(part: SqlExpr) -> SqlExpr | None:
            is_comparison_syntax = part is node or (isinstance(part, exp.If) and id(part.this) in replacements)
            return (
                None
                if is_comparison_syntax
                else replacements.get(id(part)) or self.bind_subexpression(part, expression, scope)
            )

        compared = build.rewrite_tree(node, bind_child)
        return domains.build_state_from_rank(compared, rank_order) if is_extremum and rank_order else compared

    def _bind_operands(
        self,
        parsed_operands: list[SqlExpr],
        is_ordered: bool,
        is_binary: bool,
        expression: spec.ParsedExpression,
        scope: ExpressionScope,
    ) -> tuple[list[SqlExpr], domains.StateOrder | None]:
        """Return the compiled operands of a comparison, and the state order of the first operand that has one."""
        context = scope.context
        words = [
            self._get_bare_word(operand, expression) if context.model_class is None else None
            for operand in parsed_operands
        ]
        bound_operands: list[SqlExpr | None] = []
        for index, operand in enumerate(parsed_operands):
            if is_binary and is_aggregate(operand) and isinstance(parsed_operands[1 - index], exp.Literal):
                bound_operands.append(
                    self.compiler.compile_aggregate(operand, expression, scope, parsed_operands[1 - index])
                )
            else:
                bound_operands.append(None if words[index] else self.bind_subexpression(operand, expression, scope))
        ordered_operands = [
            (operand, order) for operand in bound_operands if operand and (order := self.get_state_order(operand))
        ]
        ordered_operand, order = ordered_operands[0] if ordered_operands else (None, None)
        if (
            is_ordered
            and any(other_order != order for _, other_order in ordered_operands)
            and any(domains.has_custom_order(other_order) for _, other_order in ordered_operands)
        ):
            problem = "text states of different attributes have no common order"
            raise context.error_type(
                context.location, problem, "compare them with = or <>, or turn them into numbers by CASE"
            )

        if not is_ordered:
            self._check_keys(parsed_operands, words, expression, context)
        operands = []
        for operand, word, sql_expr in zip(parsed_operands, words, bound_operands, strict=True):
            text = word or domains.get_literal_text(operand)
            state = domains.parse_state(text, order) if order and text is not None else None
            is_threshold = is_ordered and not domains.is_text_order(order) and not operand.is_string and not word
            is_parameter = word and word.lower() in self.skeleton.model.parameters
            if (
                order
                and ordered_operand
                and text is not None
                and state is None
                and not is_threshold
                and not is_parameter
            ):
                parent = get_symbol(ordered_operand.unnest())
                raise context.error_type(
                    context.location,
                    *domains.describe_invalid_state(text, str(parent.template if parent else "it"), order),
                )
            if state is not None:
                operands.append(build.literal(state))
            elif word and ordered_operand is None and not is_parameter and any(map(_is_parent_ref, bound_operands)):
                operands.append(build.literal(word))
            else:
                operands.append(sql_expr or self.bind_subexpression(operand, expression, scope))
        return operands, order

    def _check_keys(
        self,
        parsed_operands: list[SqlExpr],
        words: list[str | None],
        expression: spec.ParsedExpression,
        context: ResolutionContext,
    ) -> None:
        """Raise unless each literal or bare word that is compared with an open reference is a key of its target
        class.
        """
        names = (
            operand
            for operand, word in zip(parsed_operands, words, strict=True)
            if isinstance(operand, exp.Placeholder) and not word
        )
        for resolved in (self.resolver.resolve_name(expression.chains[name.name], context) for name in names):
            step = resolved.slot_chain[-1] if isinstance(resolved, ResolvedName) and resolved.member is None else None
            if step and step.slot and step.slot.is_open and step.model_class.has_rows and not step.is_inverse:
                for text in filter(None, (*words, *map(domains.get_literal_text, parsed_operands))):
                    if text.lower() not in self.skeleton.model.parameters:
                        self.resolver.resolve_key_text(step.model_class, text, context)

    def _get_bare_word(self, sql_expr: SqlExpr, expression: spec.ParsedExpression) -> str | None:
        """Return the identifier if `sql_expr` is a single name that has no key and is not an instance from `--new`."""
        chain = expression.chains[sql_expr.name] if isinstance(sql_expr, exp.Placeholder) else ()
        is_word = (
            len(chain) == 1 and chain[0].key is None and chain[0].name.lower() not in self.resolver.named_instances
        )
        return chain[0].name if is_word else None

    def get_value_template(self, sql_expr: SqlExpr, scope: ExpressionScope, name: TemplateName) -> FactorTemplate:
        """Return the deterministic template that equals the compiled `sql_expr`. Equal expressions share one
        template.
        """
        return self._intern_template(sql_expr, scope, name, lambda: self.decompose_expression(sql_expr, scope))

    def _intern_template(
        self, sql_expr: SqlExpr, scope: ExpressionScope, name: TemplateName, build_value: Callable[[], SqlExpr]
    ) -> FactorTemplate:
        key = (scope.relation, get_structural_key(sql_expr), get_structural_key(scope.row_filter))
        if key not in self.shared_templates:
            template = self.shared_templates[key] = FactorTemplate(name, scope.relation, scope.context.location)
            template.state_order, template.error_type, template.is_shared = (
                self.get_state_order(sql_expr),
                scope.context.error_type,
                True,
            )
            template.set_cpd(DeterministicCpd((build_value(),), (template.state_order,)), scope.row_filter)
            template.reference_uses = scope.reference_uses
        return self.shared_templates[key]

    def decompose_expression(self, sql_expr: SqlExpr, scope: ExpressionScope) -> SqlExpr:
        """Return `sql_expr` with templates in place of the parts that have too many parents for one table."""
        return self._create_decomposer(scope).decompose_expression(sql_expr)

    def decompose_conditions(
        self, conditions: Sequence[SqlExpr], values: Sequence[SqlExpr], has_default: bool, scope: ExpressionScope
    ) -> list[SqlExpr]:
        """Return equivalent `conditions` over few parents, for a list of cases that selects among `values`."""
        return self._create_decomposer(scope).decompose_conditions(conditions, values, has_default)

    def _create_decomposer(self, scope: ExpressionScope) -> ExpressionDecomposer:
        def create_variable(part: SqlExpr) -> SqlExpr:
            return make_symbol(ParentRef((), self._intern_template(part, scope, "part of an expression", lambda: part)))

        return ExpressionDecomposer(create_variable, self.get_state_order, self._has_reals)


def coalesce_alternatives(parents: list[SqlExpr], templates: Iterable[FactorTemplate]) -> SqlExpr:
    """Return the value of whichever of several subclasses' same-named attributes the instance has.

    `parents` holds the value of each of `templates`. They are cast to text if their types are incompatible.
    """
    state_lists = (template.declared_states for template in templates)
    type_groups = {
        "number" if is_numeric(sql_type := infer_value_type(declared_states)) else sql_type
        for declared_states in state_lists
        if declared_states
    }
    return build.call(
        "coalesce", *(build.cast(parent, "VARCHAR") if len(type_groups) > 1 else parent for parent in parents)
    )


def is_null_test(name: SqlExpr) -> bool:
    """Return whether `name` is only tested for NULL. A generic instance exists, although its key is NULL."""
    consumer = name.parent
    while isinstance(consumer, exp.Paren):
        consumer = consumer.parent
    is_counted = isinstance(consumer, exp.Anonymous) and consumer.name == "count"
    return is_counted or (isinstance(consumer, exp.Is) and isinstance(consumer.expression, exp.Null))


def _is_parent_ref(sql_expr: SqlExpr | None) -> bool:
    """Return whether `sql_expr` is one attribute, or the same-named attributes of several subclasses."""
    if isinstance(sql_expr, exp.Anonymous) and sql_expr.name == "coalesce":
        return all(_is_parent_ref(part.this if isinstance(part, exp.Cast) else part) for part in sql_expr.expressions)
    return sql_expr is not None and isinstance(get_symbol(sql_expr.unnest()), ParentRef)
