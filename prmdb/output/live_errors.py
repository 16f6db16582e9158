"""The errors of live views: an invalid row fails a read of the rows whose posteriors can depend on it, and no other.

Each row is a node, identified by a hash of its relation and key. An error spreads between nodes in three phases:

0. An invalid key or reference changes what joins return. It spreads to the rows that refer to its row, and to the rows
   that aggregate over its row.
1. Every error follows the messages of the forward pass, towards the roots.
2. It then follows those of the backward pass.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from prmdb.engines.hierarchical.executor import HierarchicalExecutor
from prmdb.ir.graph import (
    TemplateGraph,
    generate_reference_checks,
    generate_structure_checks,
    generate_template_checks,
)
from prmdb.skeleton.checks import IntegrityCheck, MessageParts, RowViolation, build_message, select_key_groups
from prmdb.skeleton.rows import (
    JoinPath,
    ManyToOneJoin,
    Relation,
    SelectBuilder,
    build_composite_key_text,
    build_target_exists,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.posterior import ClassPosterior

ERRORS_CTE = "prmdb_errors"
_JOIN_PHASE, _FORWARD_PHASE = 0, 1
# A message starts with its check's rank, in this many digits, so that the least one names a cause and not its effect.
_RANK_DIGITS = 6
# DuckDB runs the recursive term, which reads every edge, only if there is an error.
_SPREAD_SQL = """
    WITH RECURSIVE prmdb_reached AS (
        SELECT node, phase, message FROM $seeds
        UNION
        SELECT edges.destination, edges.phase, min(prmdb_reached.message)
        FROM prmdb_reached JOIN (
            SELECT CASE WHEN is_up THEN child ELSE parent END AS origin,
                CASE WHEN is_up THEN parent ELSE child END AS destination, phase
            FROM $links CROSS JOIN (VALUES (0, false), (0, true), (1, true), (2, false)) AS moves(phase, is_up)
            WHERE CASE WHEN phase > 0 THEN has_message ELSE is_aggregated OR NOT is_up END
        ) AS edges ON edges.origin = prmdb_reached.node AND edges.phase >= prmdb_reached.phase
        GROUP BY 1, 2
    )
    SELECT node, substr(min(message), $rank_digits + 1) AS message FROM prmdb_reached GROUP BY node
"""
_RAISE_SQL = "CASE WHEN $message IS NULL THEN 0e0 ELSE error($message) END"


class LiveErrors:
    """Builds the query of the failed rows of `graph`, and the views' guards, which read it as `ERRORS_CTE`."""

    def __init__(self, graph: TemplateGraph, sql_executor: HierarchicalExecutor) -> None:
        self._graph, self._sql_executor = graph, sql_executor
        self._relation_indices: dict[Relation, int] = {}

    def _build_node(self, relation: Relation, keys: Iterable[SqlExpr]) -> SqlExpr:
        index = self._relation_indices.setdefault(relation, len(self._relation_indices))
        return build.call("hash", *keys, build.literal(index))

    def build_errors_query(self) -> SqlExpr:
        """Build the query of the `node` and the `message` of each row whose posterior cannot be computed."""
        seeds = list(self._iter_seeds())
        no_node, false = build.cast(build.literal(None), "UBIGINT"), build.literal(False)
        no_seeds = {"node": no_node, "phase": build.literal(0), "message": build.literal("")}
        no_links = {"child": no_node, "parent": no_node, "has_message": false, "is_aggregated": false}
        return build.template(
            _SPREAD_SQL,
            seeds=build.union_all(seeds or [build.select(no_seeds, where=false)]),
            links=build.union_all(list(self._iter_links()) or [build.select(no_links, where=false)]),
            rank_digits=build.literal(_RANK_DIGITS),
        )

    def _iter_checks(self) -> Iterator[tuple[IntegrityCheck, RowViolation, int]]:
        """Yield each check, with its violation and the phase in which that starts to spread."""
        graph = self._graph
        for check in (*generate_structure_checks(graph), *generate_reference_checks(graph)):
            assert check.violation
            yield check, check.violation, _JOIN_PHASE
        for template in (*graph.templates, *graph.inputs):
            for check in generate_template_checks(graph.skeleton, template):
                yield check, check.violation or _apply_to_all_rows(check, template.relation), _FORWARD_PHASE

    def _iter_seeds(self) -> Iterator[SqlExpr]:
        """Yield queries of the `node`, `phase` and `message` of the invalid rows.

        Every read plans all of them, so the checks of a relation share one scan.
        """
        cases: dict[tuple[Relation, JoinPath, bool], list[tuple[SqlExpr, SqlExpr, int]]] = defaultdict(list)
        checks = list(self._iter_checks())
        for rank, (check, violation, phase) in enumerate(checks):
            message = _build_ranked_message(rank, violation.place, violation.problem, check.fix)
            cases[violation.relation, violation.chain, violation.is_by_key].append(
                (violation.condition, message, phase)
            )
        for (relation, chain, is_by_key), branches in cases.items():
            subject = chain[-1].target if chain else relation
            join_conditions = [condition for condition, _, phase in branches if phase == _JOIN_PHASE]
            columns = {
                "node": self._build_node(subject, subject.build_key_columns(chain)),
                "phase": build.case(
                    [(build.any_of(join_conditions), build.literal(_JOIN_PHASE))], build.literal(_FORWARD_PHASE)
                ),
                "message": build.case((condition, message) for condition, message, _ in branches),
            }
            select_rows = select_key_groups if is_by_key else select_from
            yield select_rows(relation, columns, build.any_of(condition for condition, _, _ in branches))

        required_joins = {
            use.chain[0] for use in self._graph.reference_uses if use.guard is None and use.chain[0].is_total
        }
        for relation, rows in self._sql_executor.iter_failed_rows(required_joins):
            keys = tuple(build.column(f"k{index}") for index in range(len(relation.key)))
            key_parts: MessageParts = [", row ", build_composite_key_text(keys)] if relation.has_visible_keys else []
            location, fix = build_message([relation.location, *key_parts]), "run prmdb infer, which names the rows"
            message = _build_ranked_message(len(checks), location, build.column("problem"), fix)
            node = self._build_node(relation, keys)
            yield build.select({"node": node, "phase": build.literal(_FORWARD_PHASE), "message": message}, rows)

    def _iter_links(self) -> Iterator[SqlExpr]:
        """Yield, for each join that the model follows, a query of the pairs of nodes that it connects."""
        skeleton, message_joins = self._graph.skeleton, {message.join for message in self._sql_executor.messages}
        for join in self._list_joins():
            columns = {
                "child": self._build_node(join.source, join.source.build_key_columns()),
                "parent": self._build_node(join.target, join.target.build_key_columns((join,))),
                "has_message": build.literal(join in message_joins),
                "is_aggregated": build.literal(join in skeleton.inverted_joins),
            }
            yield select_from(join.source, columns, build_target_exists((join,)))

    def _list_joins(self) -> Sequence[ManyToOneJoin]:
        graph, joins = self._graph, [message.join for message in self._sql_executor.messages]
        joins += [join for reference_use in graph.reference_uses for join in reference_use.chain]
        joins += sorted(graph.skeleton.inverted_joins, key=lambda join: (join.source.name, join.name))
        expressions = [
            (relation, expression)
            for relation, builder in self._sql_executor.stage_builders.items()
            for expression in builder.input_expressions.values()
        ]
        expressions += [
            (model_class.relation, model_class.build_membership())
            for model_class in graph.skeleton.classes.values()
            if model_class.has_rows and not model_class.is_uncertain
        ]
        for relation, expression in expressions:
            (select_builder := SelectBuilder(relation)).resolve_expression(expression)
            joins += select_builder.list_joins()
        return list(dict.fromkeys(joins))

    def guard_posterior(self, posterior: ClassPosterior, relation: Relation) -> ClassPosterior:
        """Return `posterior` with a query that raises the error of each failed row of `relation` that is read."""
        keys: dict[str, SqlExpr] = {name: build.column(name) for name in posterior.keys.values()}
        is_same_node = build.equal(self._build_node(relation, keys.values()), build.column("node", "errors"))
        zero = build.template(_RAISE_SQL, message=build.column("message", "errors"))
        join = build.join(build.table(ERRORS_CTE), "errors", is_same_node, "LEFT")
        rows = build.select({"zero": zero}, posterior.query, star=True, joins=[join])
        # Each value depends on the test, or else a reader's filter on that value could discard a failed row first.
        values = {name: build.sum_of(map(build.column, (name, "zero"))) for name in posterior.list_value_columns()}
        return posterior._replace(query=build.select(keys | values, rows, where=build.template("zero = 0")))


def guard_scalar(value: SqlExpr) -> SqlExpr:
    """Return the DOUBLE `value`, which depends on every row, as an expression that raises if any row has an error."""
    zero = build.template(_RAISE_SQL, message=build.template("min(message)"))
    return build.sum_of([value, build.scalar_subquery(build.select({"zero": zero}, build.table(ERRORS_CTE)))])


def _build_ranked_message(rank: int, location: SqlExpr, problem: SqlExpr, fix: str) -> SqlExpr:
    return build_message([f"{rank:0{_RANK_DIGITS}}prmdb: ", location, ": ", problem, f"; {fix}"])


def _apply_to_all_rows(check: IntegrityCheck, reader: Relation) -> RowViolation:
    """Return the violation of all rows of `reader` by a `check` that names no row, such as that of a stored CPT."""
    location, problem = (
        build.scalar_subquery(build.select({name: build.call("min", build.column(name))}, check.query))
        for name in ("place", "problem")
    )
    return RowViolation(reader, build.not_(build.is_null(problem)), location, problem)
