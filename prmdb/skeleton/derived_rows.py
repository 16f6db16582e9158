"""Derived relations for open-world models: an owner's numbered fillers or candidates, and an aggregate's terms."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb.budget import require_memory
from prmdb.errors import translate_sql_errors
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.rows import PARTITION_COLUMN, ColumnRef, JoinPath, ManyToOneJoin, Relation, make_symbol, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# The column that numbers an owner's rows from 1. It is the last part of their key.
POSITION_COLUMN = make_symbol(ColumnRef((), "place"))
# To store, number and read one pair of an owner and a candidate. Grounding makes a further estimate.
_BYTES_PER_PAIR = 150


def collapse_join_path(source: Relation, chain: JoinPath) -> ManyToOneJoin:
    """Return a single join from `source` to the row at the end of the join path `chain`."""
    if len(chain) == 1:
        return chain[0]
    target = chain[-1].target if chain else source
    name = ".".join(join.name for join in chain) or source.name
    return ManyToOneJoin(
        name, source, target, target.build_key_columns(chain), target.build_key_columns(), is_partial=True
    )


def _build_key_columns(prefix: str, relation: Relation, chain: JoinPath = ()) -> dict[str, SqlExpr]:
    """Return the key columns of `relation`, read through `chain`, under the names `prefix` + index."""
    return {f"{prefix}{index}": key for index, key in enumerate(relation.build_key_columns(chain))}


def _build_partition_columns(relation: Relation) -> dict[str, SqlExpr]:
    return dict(zip([PARTITION_COLUMN], relation.build_partition_columns(), strict=False))


def _create_relation(skeleton: Skeleton, name: str, owner: Relation, query: SqlExpr, key: Sequence[str]) -> Relation:
    with translate_sql_errors(owner.location, "correct the reference's `count` or `fill`"):
        table_expression = query if skeleton.live else skeleton.database.create_temp_table(query)[0]
        columns = skeleton.database.get_column_types(build.select({}, table_expression, star=True))
    return Relation(name, table_expression, columns, tuple(key), owner.location, owner.is_partitioned)


def _build_join(source: Relation, prefix: str, target: Relation, is_total: bool = True) -> ManyToOneJoin:
    """Build the join from `source` to `target`, whose key `source` stores in the columns named `prefix` + index."""
    source_keys = tuple(make_symbol(ColumnRef((), name)) for name in _build_key_columns(prefix, target))
    return ManyToOneJoin(
        target.name, source, target, source_keys, target.build_key_columns(), is_total=is_total, is_partial=not is_total
    )


def create_numbered_rows(
    skeleton: Skeleton, name: str, owner: Relation, count: SqlExpr, row_filter: SqlExpr | None
) -> ManyToOneJoin:
    """Create `count` numbered rows for each row of `owner` that satisfies `row_filter`, and return their join to
    `owner`.

    `count` must be deterministic.
    """
    positions = build.template("unnest(range(1, CAST($count AS BIGINT) + 1))", count=count)
    query = select_from(
        owner, {**_build_key_columns("k", owner), **_build_partition_columns(owner), "place": positions}, row_filter
    )
    return _build_join(
        _create_relation(skeleton, name, owner, query, [*_build_key_columns("k", owner), "place"]), "k", owner
    )


def create_block_rows(
    skeleton: Skeleton, to_owner: ManyToOneJoin, block_size: int
) -> tuple[ManyToOneJoin, ManyToOneJoin]:
    """Create a numbered row for each run of `block_size` numbered source rows of `to_owner` that have one owner.

    Returns:
        The join from a source row to its block, and the join from a block to its owner.
    """
    members, owner = to_owner.source, to_owner.target
    position = build.template("($place - 1) // $size + 1", place=POSITION_COLUMN, size=build.literal(block_size))
    keys = dict(zip(members.key, (*members.build_key_columns()[:-1], position), strict=True))
    query = select_from(members, {**keys, **_build_partition_columns(members)}, distinct=True)
    blocks = _create_relation(skeleton, f"blocks of {members.name}", owner, query, members.key)
    to_block = ManyToOneJoin("block", members, blocks, tuple(keys.values()), blocks.build_key_columns(), is_total=True)
    return to_block, _build_join(blocks, "k", owner)


def build_position_join(to_owner: ManyToOneJoin, position: int) -> ManyToOneJoin:
    """Build the join from an owner to the one of its numbered source rows of `to_owner` that has `position`."""
    members, owner = to_owner.source, to_owner.target
    source_keys = (*owner.build_key_columns(), build.literal(position))
    return ManyToOneJoin(members.name, owner, members, source_keys, members.build_key_columns(), is_partial=True)


class CandidateSource(NamedTuple):
    """The rows of `relation` that satisfy `row_filter`, each of which pairs an owner with a candidate.

    Attributes:
        kind: A number from 0 up. Sources of one kind have the same relation at the end of `candidate_path`, and
            candidates of different kinds are different.
    """

    relation: Relation
    owner_path: JoinPath
    candidate_path: JoinPath
    row_filter: SqlExpr | None
    kind: int

    @property
    def target(self) -> Relation:
        return self.candidate_path[-1].target if self.candidate_path else self.relation


def create_candidate_rows(
    skeleton: Skeleton, name: str, owner: Relation, sources: Sequence[CandidateSource]
) -> tuple[ManyToOneJoin, list[ManyToOneJoin], list[ManyToOneJoin]]:
    """Create a numbered row for each distinct pair of an `owner` row and a candidate.

    Returns:
        owner_join: The join from a pair to its owner.
        candidate_joins: For each kind, the join from a pair to its candidate, if that is of the kind.
        pair_joins: For each source, the join from its rows to their pairs.
    """
    targets = dict(sorted({source.kind: source.target for source in sources}.items()))
    null_keys: dict[str, SqlExpr] = {
        f"c{kind}_{index}": build.cast(exp.Null(), target.columns[column])
        for kind, target in targets.items()
        for index, column in enumerate(target.key)
    }
    pairs = [
        select_from(
            source.relation,
            {
                **_build_key_columns("k", owner, source.owner_path),
                **null_keys,
                **_build_key_columns(f"c{source.kind}_", source.target, source.candidate_path),
                **_build_partition_columns(source.relation),
            },
            source.row_filter,
        )
        for source in sources
    ]
    if not skeleton.source.is_remote:
        _require_pair_memory(skeleton, name, owner, build.union_all(pairs))
    position = build.template("row_number() OVER (PARTITION BY 0 ORDER BY 0)")
    position.set(
        "partition_by", list(map(build.column, [*_build_key_columns("k", owner), *_build_partition_columns(owner)]))
    )
    position.args["order"].set("expressions", list(map(build.column, null_keys)))
    distinct_pairs = build.select({}, build.union_all(pairs), star=True, distinct=True)
    query = build.select({"place": position}, distinct_pairs, star=True)
    relation = _create_relation(skeleton, name, owner, query, [*_build_key_columns("k", owner), "place"])
    owner_join = _build_join(relation, "k", owner)
    candidate_joins = [
        _build_join(relation, f"c{kind}_", target, is_total=len(targets) == 1) for kind, target in targets.items()
    ]
    pair_joins = [
        build_pair_join(
            name,
            source.relation,
            (*owner.build_key_columns(source.owner_path), *source.target.build_key_columns(source.candidate_path)),
            owner_join,
            candidate_joins[source.kind],
        )
        for source in sources
    ]
    return owner_join, candidate_joins, pair_joins


def build_pair_join(
    name: str, source: Relation, keys: tuple[SqlExpr, ...], to_owner: ManyToOneJoin, to_candidate: ManyToOneJoin
) -> ManyToOneJoin:
    """Build the join from `source` to the pair whose owner's key and candidate's key, in that order, are `keys`."""
    pair_keys = (*to_owner.source_keys[: to_owner.key_width], *to_candidate.source_keys[: to_candidate.key_width])
    return ManyToOneJoin(name, source, to_owner.source, keys, pair_keys, is_partial=True)


def _require_pair_memory(skeleton: Skeleton, name: str, owner: Relation, pairs: SqlExpr) -> None:
    """Raise unless the distinct rows of `pairs` fit in memory. They are counted in one pass, without being stored."""
    # The approximate count matters only where many paths lead to each pair. It is doubled to cover its error.
    query = "SELECT least(count(*), 2 * approx_count_distinct(pairs)) FROM $pairs AS pairs"
    with translate_sql_errors(owner.location, "correct the reference's `fill`"):
        ((pair_count,),) = skeleton.database.fetch_rows(build.template(query, pairs=pairs))
    purpose = f"the {pair_count:,} {name}, over all rows of {owner.name},"
    fix = "make `among` a chain that has fewer candidates, or write `fill: generic`"
    require_memory(_BYTES_PER_PAIR * pair_count, owner.location, purpose, fix)


def create_union_rows(
    skeleton: Skeleton, owner: Relation, parts: Sequence[tuple[Relation, JoinPath, SqlExpr | None]]
) -> tuple[ManyToOneJoin, list[ManyToOneJoin]]:
    """Create the union of the rows of `parts`. Each part is a relation, its join path to `owner`, and a row filter.

    Returns:
        owner_join: The join from the union to `owner`.
        part_joins: For each part, the join from the union to that part's relation.
    """

    def build_union_key(relation: Relation, part_index: int) -> Mapping[str, SqlExpr]:
        return {"part": build.literal(part_index), "member": relation.build_key_text()}

    selects = [
        select_from(
            relation,
            {
                **_build_key_columns("k", owner, owner_path),
                **build_union_key(relation, part_index),
                **_build_partition_columns(relation),
            },
            condition,
        )
        for part_index, (relation, owner_path, condition) in enumerate(parts)
    ]
    union = _create_relation(skeleton, f"terms of {owner.name}", owner, build.union_all(selects), ("part", "member"))
    joins = [
        ManyToOneJoin(
            relation.name,
            union,
            relation,
            union.build_key_columns(),
            tuple(build_union_key(relation, part_index).values()),
            is_partial=True,
        )
        for part_index, (relation, _, _) in enumerate(parts)
    ]
    return _build_join(union, "k", owner), joins
