"""Constructs the compiler's components: the one implementation of `CompilerContext`."""

from collections.abc import Callable

from prmdb.compiler.aggregates import compile_aggregate
from prmdb.compiler.binder import ExpressionBinder
from prmdb.compiler.context import CompilerContext, InstanceBoundary, SolverFactory
from prmdb.compiler.cpds import define_cpd
from prmdb.compiler.instances import GenericInstance, SelectionMode
from prmdb.compiler.open_world.accessors import AccessorCompiler
from prmdb.compiler.open_world.analysis import OpenWorldAnalyzer
from prmdb.compiler.open_world.count_constraints import CountConstraints
from prmdb.compiler.open_world.generic_instances import GenericInstanceRegistry
from prmdb.compiler.open_world.number_uncertainty import CountedReferenceCompiler
from prmdb.compiler.open_world.references import ReferenceResolver
from prmdb.compiler.open_world.stored_keys import StoredKeyEvidence
from prmdb.compiler.open_world.type_uncertainty import MembershipCompiler
from prmdb.compiler.resolver import NameResolver
from prmdb.compiler.scope import ExpressionScope
from prmdb.ir import domains
from prmdb.ir.templates import FactorTemplate
from prmdb.model import spec
from prmdb.skeleton.classes import ModelClass
from prmdb_sql.build import SqlExpr


class Compiler(CompilerContext):
    """A compiler for the skeleton of `resolver`. Without `create_solver`, it unrolls every generic instance."""

    def __init__(
        self,
        resolver: NameResolver,
        get_template_order: Callable[[FactorTemplate], domains.StateOrder | None],
        create_solver: SolverFactory | None = None,
        boundary: InstanceBoundary | None = None,
        selection_mode: SelectionMode = SelectionMode.AUTO,
    ) -> None:
        self.skeleton, self.boundary, self.selection_mode = resolver.skeleton, boundary, selection_mode
        self.constraints, self.auxiliary_evidence = [], {}
        self.binder = ExpressionBinder(self, resolver, get_template_order)
        self.analyzer = OpenWorldAnalyzer(self)
        self.subtypes = MembershipCompiler(self)
        self.instances = GenericInstanceRegistry(self)
        self.references = ReferenceResolver(self)
        self.counts = CountedReferenceCompiler(self)
        self.accessors = AccessorCompiler(self)
        self.stored_keys = StoredKeyEvidence(self)
        self.count_constraints = CountConstraints(self)
        self.solver = create_solver(self) if create_solver else None

    def define_cpd(
        self, template: FactorTemplate, base_class: ModelClass, name: str, instance: GenericInstance | None
    ) -> None:
        define_cpd(self, template, base_class, name, instance)

    def compile_aggregate(
        self, aggregate: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope, threshold: SqlExpr | None
    ) -> SqlExpr:
        return compile_aggregate(self, aggregate, expression, scope, threshold)
