"""Connects a selector to its candidate pairs through a tree of blocks, so that no table is quadratic in the pairs.

A block is a run of consecutive pairs, or of consecutive blocks. Its variable is the offset of the chosen pair in it,
or NULL if that pair is outside it.
"""

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.open_world.candidates import CandidatePairs
from prmdb.compiler.resolver import ResolutionContext
from prmdb.ir.templates import FactorTemplate, ParentRef
from prmdb.skeleton.derived_rows import POSITION_COLUMN, create_block_rows
from prmdb.skeleton.rows import JoinPath, ManyToOneJoin, make_symbol, rebase_expression
from prmdb.tuning import get_tuning
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_OFFSET_IN_BLOCK = "CASE WHEN $offset // $size = ($place - 1) % $siblings THEN $offset % $size END"


def compile_chosen_test(
    compiler: CompilerContext, selector: FactorTemplate, candidates: CandidatePairs, max_count: int
) -> tuple[SqlExpr, JoinPath]:
    """Return the condition that `selector` chooses a pair, and the path from a pair through its blocks to its owner.

    No owner has more than `max_count` pairs.
    """
    tuning, chosen_position = get_tuning(), make_symbol(ParentRef((), selector))
    to_owner, block_size = candidates.to_owner, tuning.max_candidate_block_size
    if max_count <= tuning.max_unblocked_candidates:
        return build.equal(POSITION_COLUMN, rebase_expression((to_owner,), chosen_position)), (to_owner,)
    to_blocks: list[ManyToOneJoin] = []
    while block_size ** (len(to_blocks) + 1) < max_count:
        to_block, to_owner = create_block_rows(compiler.skeleton, to_owner, block_size)
        to_blocks.append(to_block)
    path, context = (*to_blocks, to_owner), ResolutionContext(None, selector.location)
    offset = build.template("nullif($place, 0) - 1", place=chosen_position)
    for level in range(len(to_blocks), -1, -1):
        offset = build.template(
            _OFFSET_IN_BLOCK,
            offset=rebase_expression((path[level],), offset),
            size=build.literal(block_size**level),
            place=POSITION_COLUMN,
            siblings=build.literal(block_size),
        )
        scope = compiler.binder.create_scope(context, path[level].source, candidates.scope.reference_uses)
        offset = make_symbol(ParentRef((), compiler.binder.get_value_template(offset, scope, selector.label or "")))
    return build.not_(build.is_null(offset)), path
