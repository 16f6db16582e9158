"""Compiles the test of whether two slot chains end at the same instance."""

from collections.abc import Sequence
from itertools import product

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import guard_expression
from prmdb.compiler.open_world.paths import PathEnumerator
from prmdb.compiler.resolver import ResolvedName
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import RefusedError
from prmdb.model.spec import GenericFill
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def compile_identity_test(
    compiler: CompilerContext, pair: Sequence[ResolvedName], scope: ExpressionScope, text: str
) -> SqlExpr | None:
    """Return the condition that the two references in `pair` are the same instance. It is NULL if either is NULL.

    Returns None if both references are always rows, so that comparing their keys is enough.
    """
    accessor_compiler, enumerator = compiler.accessors, PathEnumerator(compiler, scope.reference_uses)
    split_chains = [compiler.binder.split_slot_chain(resolved.slot_chain, scope, text) for resolved in pair]
    steps = [step for _, slot_chain in split_chains for step in slot_chain if step]
    has_generic = any(isinstance(fill, GenericFill) for slot in compiler.skeleton.slots for fill in slot.get_fills())
    is_open = has_generic and not all(map(compiler.references.is_closed, steps))
    if not (
        is_open
        or any(start.generic for start, _ in split_chains)
        or any(step in compiler.instances.named_instances for step in steps)
    ):
        return None
    keys, existence_tests = (
        [
            accessor_compiler.compile_access(
                scope.get_binding_context(), *split_chain, *accessor_compiler.get_accessors(resolved, is_null_test)
            )
            for resolved, split_chain in zip(pair, split_chains, strict=True)
        ]
        for is_null_test in (False, True)
    )
    generic_paths = (
        [
            path
            for path in enumerator.follow_chain(enumerator.start_path(scope.get_binding_context(), start), slot_chain)
            if path.target.generic
        ]
        for start, slot_chain in split_chains
    )
    match_conditions = [build.is_true(build.equal(*keys))]
    for first, second in product(*generic_paths):
        if (instance := first.target.generic) and instance is second.target.generic:
            if first.origin_path or second.origin_path:
                problem = "generic instances that are reached through `among` cannot be compared"
                raise RefusedError(scope.context.location, problem, "compare the references that are chosen")
            row_keys = (instance.relation.build_key_columns(path.target.chain) for path in (first, second))
            same_row = map(build.equal, *row_keys, strict=False) if first.target.chain != second.target.chain else ()
            match_conditions.append(build.is_true(build.all_of([*first.conditions, *second.conditions, *same_row])))
    return guard_expression(existence_tests, build.any_of(match_conditions))
