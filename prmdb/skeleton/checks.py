"""Integrity checks on the data. Each is a SELECT of the violating rows, so that a live view can also run it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from sqlglot import exp

from prmdb.errors import DataError, ErrorCollector, translate_sql_errors
from prmdb.skeleton.classes import ModelClass, Skeleton
from prmdb.skeleton.prechecks import (
    ForeignKeyPrecheck,
    IntegerColumn,
    Precheck,
    UniqueKeyPrecheck,
    is_precheck_satisfied,
)
from prmdb.skeleton.rows import (
    ColumnRef,
    JoinPath,
    ManyToOneJoin,
    Relation,
    SelectBuilder,
    build_composite_key_text,
    build_target_exists,
    get_symbol,
    rebase_expression,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.types import is_integer

_MAX_REPORTED_ROWS = 3

# The parts of an error message: literal strings, and SQL expressions that are evaluated on the violating row.
MessageParts = list[str | SqlExpr]


class RowViolation(NamedTuple):
    """The rows of `relation` that satisfy `condition`. The invalid row is at the end of the join path `chain`.

    `place`, `problem` and `condition` are symbolic. If `is_by_key`, they read the groups of rows with equal keys.
    """

    relation: Relation
    condition: SqlExpr
    place: SqlExpr
    problem: SqlExpr
    chain: JoinPath = ()
    is_by_key: bool = False


class IntegrityCheck(NamedTuple):
    """A constraint on the data.

    `query` returns the text columns `place` and `problem` for each violating row. `location` is where an error is
    reported if the query itself fails. `precheck` is a cheaper test that can prove that no row violates the constraint.

    `violation` states the same constraint row by row, if it is one on rows.
    """

    query: exp.Select
    fix: str
    location: str
    precheck: Precheck | None = None
    violation: RowViolation | None = None


class ReferenceUse(NamedTuple):
    """Records that the model follows the join path `chain` from the rows of `relation` that satisfy `guard`."""

    relation: Relation
    chain: JoinPath
    guard: SqlExpr | None


def build_row_check(
    relation: Relation,
    is_violation: SqlExpr,
    problem: Iterable[str | SqlExpr],
    fix: str,
    location: str = "",
    owner_path: JoinPath = (),
) -> IntegrityCheck:
    """Build a check that fails on the rows of `relation` where `is_violation` is true.

    The error identifies a derived row by the key of the row at the end of `owner_path`.
    """
    row_location = build_message(
        [f"{relation.location}, row ", (owner_path[-1].target if owner_path else relation).build_key_text(owner_path)]
    )
    columns = {"place": row_location, "problem": build_message(problem)}
    return IntegrityCheck(
        select_from(relation, columns, is_violation),
        fix,
        location or relation.location,
        violation=RowViolation(relation, is_violation, columns["place"], columns["problem"]),
    )


def build_message(parts: Iterable[str | SqlExpr]) -> SqlExpr:
    """Build SQL that concatenates literal strings and expressions."""
    return build.call("concat", *(build.literal(part) if isinstance(part, str) else part for part in parts))


def build_key_checks(relation: Relation) -> Iterator[IntegrityCheck]:
    """Yield a check that the key of `relation` is unique and non-NULL, unless that is already known."""
    if relation.is_key_verified:
        return
    keys = relation.build_key_columns()
    names, count = ", ".join(relation.key), build.template("count(*)")
    is_missing = build.any_of(map(build.is_null, keys))
    problem = build.case(
        [(is_missing, build_message([f"the key ({names}) is NULL in ", count, " of its rows"]))],
        build_message([f"the key ({names}) ", build_composite_key_text(keys), " is repeated, in ", count, " rows"]),
    )
    is_violation = build.any_of([is_missing, build.template("count(*) > 1")])
    columns = {"place": build.literal(relation.location), "problem": problem}
    violation = RowViolation(relation, is_violation, columns["place"], problem, is_by_key=True)
    is_integer_key = len(keys) == 1 and is_integer(relation.columns[relation.key[0]])
    precheck = UniqueKeyPrecheck(IntegerColumn(relation, relation.key[0])) if is_integer_key else None
    fix = "give each row a unique key, or name other columns with `key:`"
    query = select_key_groups(relation, columns, is_violation)
    yield IntegrityCheck(query, fix, relation.location, precheck, violation)


def select_key_groups(relation: Relation, columns: Mapping[str, SqlExpr], having: SqlExpr) -> exp.Select:
    """Select the symbolic `columns` from the groups of rows with equal keys that satisfy `having`."""
    builder = SelectBuilder(relation)
    keys = list(map(builder.resolve_expression, relation.build_key_columns()))
    return builder.build_select(columns, group_by=keys, having=builder.resolve_expression(having))


def _build_has_null_key(join: ManyToOneJoin) -> SqlExpr:
    return build.any_of(map(build.is_null, join.source_keys))


def _build_foreign_key_precheck(join: ManyToOneJoin) -> Precheck | None:
    """Return the precheck of `join`, or None unless each side of it is one integer column."""
    if len(join.source_keys) != 1:
        return None
    columns = []
    for relation, key in ((join.source, join.source_keys[0]), (join.target, join.target_keys[0])):
        column = get_symbol(key)
        if not isinstance(column, ColumnRef) or column.chain or not is_integer(relation.columns[column.column]):
            return None
        columns.append(IntegerColumn(relation, column.column))
    return ForeignKeyPrecheck(*columns)


def build_join_checks(skeleton: Skeleton, join: ManyToOneJoin) -> Iterator[IntegrityCheck]:
    """Yield the checks that each foreign key of `join` refers to an existing row of the required class."""
    message_prefix: MessageParts = [
        f"reference {join.name} points at ",
        build_composite_key_text(join.source_keys[: join.key_width]),
    ]
    if join in skeleton.join_checks:
        yield skeleton.join_checks[join]
    if join.may_dangle:
        is_dangling = build.not_(build.any_of([_build_has_null_key(join), build_target_exists((join,))]))
        problem: MessageParts = [*message_prefix, f", which is not a key of {join.target.name}"]
        stored_fix = f"add that row to {join.target.location}, or correct the value"
        scenario_fix = "correct the value; or, where the scenario removes that row, remove or `set` this one too"
        check = build_row_check(join.source, is_dangling, problem, scenario_fix if skeleton.overlay else stored_fix)
        yield check._replace(precheck=_build_foreign_key_precheck(join))
    for _, model_class, target in (constraint for constraint in skeleton.subclass_constraints if constraint[0] is join):
        is_wrong_class = build.all_of(
            [model_class.build_membership(), build_target_exists((join,)), build.not_(target.build_membership((join,)))]
        )
        fix = f"correct the value, or point the reference at {join.target.name}"
        yield build_row_check(join.source, is_wrong_class, [*message_prefix, f", which is not a {target.name}"], fix)


def build_null_reference_checks(reference_uses: Iterable[ReferenceUse]) -> Iterator[IntegrityCheck]:
    """Yield checks that required foreign keys are non-NULL, only on the rows from which the model follows them."""
    for relation, chain, guard in reference_uses:
        join, prefix = chain[-1], chain[:-1]
        if join.required_condition is None or not join.may_be_null:
            continue
        has_null_key = rebase_expression(prefix, build.all_of([join.required_condition, _build_has_null_key(join)]))
        is_violation = build.all_of([build_target_exists(prefix), has_null_key, *([guard] if guard else [])])
        columns = {
            "place": build_message([f"{join.source.location}, row ", join.source.build_key_text(prefix)]),
            "problem": build.literal(f"reference {join.name} is NULL, and the model follows it"),
        }
        fix = f"store the missing key, or declare the reference {join.name} with `fill: none` if there is none"
        yield IntegrityCheck(
            select_from(relation, columns, is_violation, distinct=True),
            fix,
            join.source.location,
            violation=RowViolation(relation, is_violation, columns["place"], columns["problem"], prefix),
        )


def build_subclass_checks(model_class: ModelClass) -> Iterator[IntegrityCheck]:
    """Yield the checks on the membership of a subclass.

    Its own rows must be rows of its superclass, and no row may certainly belong to two unrelated subclasses that define
    the same member name.
    """
    if model_class.subclass_join and model_class.superclass:
        join = model_class.subclass_join
        yield from build_key_checks(join.target)
        superclass_path = (
            ManyToOneJoin(model_class.superclass.name, join.target, join.source, join.target_keys, join.source_keys),
        )
        is_orphan = build.not_(
            build.all_of(
                [
                    build_target_exists(superclass_path),
                    build.is_true(model_class.superclass.build_membership(superclass_path)),
                ]
            )
        )
        problem = [f"a {model_class.name} must be a {model_class.superclass.name}, and none has this key"]
        yield build_row_check(join.target, is_orphan, problem, f"add it to {join.source.location}, or correct the key")
    for other in model_class.get_ancestors()[-1].iter_descendants():
        shared_names = (
            set()
            if model_class.is_uncertain or other.is_uncertain
            else _get_member_names(model_class) & _get_member_names(other)
        )
        if (
            shared_names
            and model_class.name < other.name
            and model_class not in other.get_ancestors()
            and other not in model_class.get_ancestors()
        ):
            problem = [
                f"it is both a {model_class.name} and a {other.name}, which both define "
                f"{', '.join(sorted(shared_names))}"
            ]
            is_in_both = build.all_of([model_class.build_membership(), other.build_membership()])
            yield build_row_check(
                model_class.relation,
                is_in_both,
                problem,
                "make the two subclasses exclude each other",
                model_class.spec.location,
            )


def _get_member_names(model_class: ModelClass) -> set[str]:
    return {
        *model_class.spec.attributes,
        *(name for name, step in model_class.references.items() if not step.is_inverse),
    }


def run_checks(database: Database, checks: Iterable[IntegrityCheck]) -> None:
    """Run `checks`, and raise a `DataError` for each of the first `_MAX_REPORTED_ROWS` violations of each."""
    errors = ErrorCollector()
    for check in checks:
        with (
            errors.collect_errors(),
            translate_sql_errors(check.location, "correct the expression, or the values that it reads"),
        ):
            if check.precheck and is_precheck_satisfied(database, check.precheck):
                continue
            # The messages take DuckDB much of the time to plan, and are only needed if the check fails.
            columns = [build.literal(1)] if check.violation and not database.is_distributed else check.query.expressions
            limit = exp.Limit(expression=build.literal(1))
            if not database.fetch_rows(exp.Select(**{**check.query.args, "expressions": columns, "limit": limit})):
                continue
            report_sql = "SELECT place, problem, count(*) OVER () FROM $found ORDER BY length(place), 1, 2 LIMIT $most"
            statement = build.template(report_sql, found=check.query, most=build.literal(_MAX_REPORTED_ROWS))
            for index, (location, problem, count) in enumerate(database.fetch_rows(statement), 1):
                suffix = f" (and {count - index:,} more like it)" if index == _MAX_REPORTED_ROWS < count else ""
                errors.add_error(DataError(location, problem + suffix, check.fix))
    errors.raise_if_any()
