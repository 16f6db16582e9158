"""Type uncertainty: subclass membership, which is uncertain if the subclass's `where` reads attributes."""

from collections.abc import Iterator

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import BindingContext, is_constant, is_uncertain
from prmdb.compiler.resolver import ResolutionContext
from prmdb.errors import ModelError, translate_sql_errors
from prmdb.ir.domains import get_literal_text
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import build_target_exists, get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class MembershipCompiler:
    """Compiles the conditions under which a row or a generic instance belongs to a class."""

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler = compiler
        self.reference_uses: list[ReferenceUse] = []
        # The uncertain conjuncts of each class's own `where`, as parsed and as compiled for rows.
        self._uncertain_conjuncts: dict[ModelClass, list[tuple[SqlExpr, SqlExpr]]] = {}
        self._resolving: set[ModelClass] = set()

    def compile_row_filter(self, model_class: ModelClass) -> SqlExpr:
        """Return the part of the membership predicate of `model_class` that reads only columns, and record the rest."""
        if model_class.superclass is None:
            return build.literal(True)
        if model_class in self._resolving:
            problem = (
                f"whether a row is a {model_class.name} depends on something that {model_class.name} itself defines"
            )
            raise ModelError(
                model_class.spec.location, problem, f"write `where` over what {model_class.superclass.name} defines"
            )
        self._resolving.add(model_class)
        conditions = [
            model_class.superclass.build_condition(),
            *([build_target_exists((model_class.subclass_join,))] if model_class.subclass_join else []),
        ]
        conjuncts = list(
            self._bind_where(
                model_class, BindingContext(model_class.relation, None, self.reference_uses, conditions[0])
            )
        )
        self._uncertain_conjuncts[model_class] = [conjunct for conjunct in conjuncts if is_uncertain(conjunct[1])]
        conditions += [expression for _, expression in conjuncts if not is_uncertain(expression)]
        model_class.is_uncertain = model_class.superclass.is_uncertain or bool(self._uncertain_conjuncts[model_class])
        self._resolving.remove(model_class)
        return build.all_of(conditions) if model_class.subclass_join or conjuncts else build.literal(False)

    def _bind_where(self, model_class: ModelClass, binding: BindingContext) -> Iterator[tuple[SqlExpr, SqlExpr]]:
        """Yield each conjunct of the `where` of `model_class`, as parsed and as compiled for `binding`."""
        if where := model_class.spec.where:
            binder = self.compiler.binder
            scope = binder.create_instance_scope(
                ResolutionContext(model_class.superclass, where.location, is_membership=True), binding
            )
            for conjunct in build.iter_conjuncts(where.tree):
                yield conjunct, build.is_true(binder.bind_subexpression(conjunct, where, scope))

    def get_uncertain_predicates(self, model_class: ModelClass) -> list[SqlExpr]:
        """Return the conjuncts of a row's membership in `model_class` that read random variables."""
        model_class.build_condition()
        return [
            expression
            for ancestor in model_class.get_ancestors()
            for _, expression in self._uncertain_conjuncts.get(ancestor, ())
        ]

    def get_membership_conditions(self, model_class: ModelClass, binding: BindingContext) -> list[SqlExpr]:
        """Return the conditions that all hold if the instance of `binding` belongs to `model_class`.

        For a generic instance, conditions that are always true are omitted, and one that is always false is a literal.
        """
        if self.compiler.boundary and self.compiler.boundary.excludes_class(binding.instance, model_class):
            return [build.literal(False)]
        if binding.instance is None:
            return [model_class.build_membership(), *self.get_uncertain_predicates(model_class)]
        assert binding.instance.model_class
        if model_class in binding.instance.model_class.get_ancestors():
            return []
        if model_class.superclass is None or model_class.spec.where is None:
            return [build.literal(False)]
        conditions = [
            *self.get_membership_conditions(model_class.superclass, binding),
            *(self.fold_constant(expression, model_class) for _, expression in self._bind_where(model_class, binding)),
        ]
        conditions = [condition for condition in conditions if not is_constant(condition, True)]
        return [build.literal(False)] if any(is_constant(condition, False) for condition in conditions) else conditions

    def build_membership_test(self, model_class: ModelClass, binding: BindingContext) -> SqlExpr:
        return build.all_of(self.get_membership_conditions(model_class, binding))

    def fold_constant(self, condition: SqlExpr, model_class: ModelClass) -> SqlExpr:
        """Evaluate `condition` to a literal if it contains no symbol, and otherwise return it unchanged."""
        if any(get_symbol(part) is not None for part in condition.walk()):
            return condition
        with translate_sql_errors(model_class.spec.location, "correct the condition"):
            return build.literal(self.compiler.skeleton.database.fetch_rows(build.select({"holds": condition}))[0][0])

    def get_implied_states(self, model_class: ModelClass) -> dict[str, str]:
        """Return, by attribute name, the state that a generic `model_class` must have for its `where` to hold."""
        if self.compiler.boundary and model_class is self.compiler.boundary.root_class:
            return {}
        model_class.build_condition()
        states = {}
        for ancestor in model_class.get_ancestors():
            for conjunct, _ in self._uncertain_conjuncts.get(ancestor, ()):
                assert ancestor.spec.where
                name, state = _parse_equality(conjunct)
                chain = ancestor.spec.where.chains[name.name] if isinstance(name, exp.Placeholder) else ()
                if len(chain) != 1 or state is None:
                    problem = (
                        f"a generic {model_class.name} has no distribution, as `where` does not "
                        f"determine an attribute's state"
                    )
                    fix = f"write `where` as in kind = 'math', or use a generic {ancestor.get_ancestors()[1].name}"
                    raise ModelError(ancestor.spec.where.location, problem, fix)
                states[chain[0].name.lower()] = state
        return states


def _parse_equality(condition: SqlExpr) -> tuple[SqlExpr, str | None]:
    """Return `condition`, of the form `x = literal`, `x` or `NOT x`, as `x` and the text of its required state."""
    if isinstance(condition, exp.EQ):
        name, value = sorted(condition.iter_expressions(), key=lambda side: get_literal_text(side) is not None)
        return name.unnest(), get_literal_text(value)
    return (condition.this.unnest(), "false") if isinstance(condition, exp.Not) else (condition, "true")
