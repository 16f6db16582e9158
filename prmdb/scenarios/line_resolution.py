"""Name resolution and type checking of scenario lines: their action, class, attribute or column, and value."""

from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.column_copies import iter_copy_readers
from prmdb.compiler.model import censor_count
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import QuestionError, format_list, suggest_name
from prmdb.ground.evidence_changes import DO, FORGET, OBSERVE
from prmdb.ir.domain_types import infer_state_type
from prmdb.ir.domains import build_state_index, build_state_lookup, make_domain
from prmdb.ir.templates import FactorTemplate, StochasticCpd
from prmdb.model.expressions import parse_expression
from prmdb.model.quoting import quote_name
from prmdb.model.spec import format_state
from prmdb.scenarios import table
from prmdb.scenarios.line_errors import LineErrorCollector
from prmdb.scenarios.policies import PolicyMatches
from prmdb.scenarios.table import (
    ACTIONS,
    LineSubject,
    cast_losslessly,
    find_defining_classes,
    get_subject_template,
    split_key,
)
from prmdb.skeleton.checks import MessageParts
from prmdb.skeleton.classes import ModelClass, get_column_type
from prmdb.skeleton.rows import ColumnRef, build_composite_key_text, make_symbol, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal, template
from prmdb_sql.option_names import quote_option
from prmdb_sql.types import is_numeric

# The key of the root relation's only row.
_ROOT_KEY = "1"
_FINITE_NUMBER_SQL = "CASE WHEN isfinite(TRY_CAST(value AS DOUBLE)) THEN TRY_CAST(value AS DOUBLE) END"


class LineGroup(NamedTuple):
    """Lines with the same action, class and attribute (`name`). `location` is that of the first line.

    `lines` are those of the input. In `row_lines`, each policy is replaced by a line for each row that it matches.
    """

    lines: SqlExpr
    location: str
    action: int
    name: str
    row_lines: SqlExpr


class LineResolver:
    """Resolves groups of scenario lines against the model.

    Attributes:
        selects: SELECTs of line, scenario, subject, action, key, value, is_policy, `kind` (the class that must contain
            the key) and `hierarchy` (that class's root ancestor).
        subject_ids: The id of each subject, in order of first occurrence.
    """

    def __init__(self, query: CompiledQuery, errors: LineErrorCollector, policies: PolicyMatches) -> None:
        self.query, self.errors, self.policies = query, errors, policies
        self.selects: list[SqlExpr] = []
        self.subject_ids: dict[LineSubject, int] = {}
        # The (subject id, action) pairs that change the structure or the CPDs of the network.
        self.structural_changes: set[tuple[int, int]] = set()

    def resolve_group(self, lines: SqlExpr, location: str, action_name: str, class_name: str, name: str) -> None:
        """Resolve `lines`, which share one action, class and attribute or column `name`.

        Invalid keys and values are recorded in `errors`.

        Raises:
            QuestionError: If the action, class or `name` is invalid.
        """
        if action_name not in ACTIONS:
            raise QuestionError(location, f"there is no action {action_name}", suggest_name(action_name, ACTIONS))
        group = LineGroup(lines, location, ACTIONS.index(action_name), name, lines)
        model_classes = self.query.skeleton.classes
        if not class_name and group.action == table.SET:
            self._reject_policies(group, "a parameter has no rows")
            return self._resolve_parameter(group)
        if class_name.lower() in self.query.compiled_model.resolver.named_instances:
            self._reject_policies(group, f"{class_name} is a single instance")
            return self._resolve_chain(group, None, class_name)
        if (model_class := model_classes.get(class_name.lower())) is None:
            problem = f"there is no class {class_name}" if class_name else "it names no class"
            raise QuestionError(
                location,
                problem,
                suggest_name(class_name, [known_class.name for known_class in model_classes.values()]),
            )
        if not model_class.has_rows:
            raise QuestionError(
                location,
                f"{model_class.name} has no rows",
                f"name its owner and a chain such as part.attribute, or an instance from {quote_option('new')}",
            )
        self.errors.report_invalid_lines(
            lines,
            template("key IS NULL AND policy IS NULL"),
            ["it names no key"],
            f"give the key of a {model_class.name}, or a condition in `where`",
        )
        self.errors.report_invalid_lines(
            lines, template("key IS NOT NULL AND policy IS NOT NULL"), ["it has both `key` and `where`"], "keep one"
        )
        if group.action == table.ADD:
            self._reject_policies(group, "`add` needs the key of the new row")
        group = group._replace(row_lines=self.policies.expand_lines(lines, model_class))
        if group.action in (table.ADD, table.REMOVE):
            return self._resolve_row(group, model_class)
        return (
            self._resolve_column(group, model_class)
            if group.action == table.SET
            else self._resolve_attribute(group, model_class)
        )

    def _reject_policies(self, group: LineGroup, reason: str) -> None:
        self.errors.report_invalid_lines(
            group.lines, template("policy IS NOT NULL"), [f"`where` does not apply: {reason}"], "leave `where` empty"
        )

    def _add_select(
        self,
        group: LineGroup,
        subject: LineSubject,
        model_class: ModelClass | None,
        value: SqlExpr | None = None,
        changes_structure: bool = True,
    ) -> None:
        """Append a SELECT of the lines of `group`, with their subject id, normalized key and `value` as text."""
        subject_id, key = self.subject_ids.setdefault(subject, len(self.subject_ids)), column("key")
        if changes_structure:
            self.structural_changes.add((subject_id, group.action))
        columns = {
            "line": column("line"),
            "scenario": column("scenario"),
            "subject": literal(subject_id),
            "action": literal(group.action),
            "key": build.call("coalesce", build_composite_key_text(tuple(split_key(model_class, key))), key)
            if model_class
            else literal(_ROOT_KEY),
            "value": build.cast(value or literal(None), "VARCHAR"),
            "is_policy": template("policy IS NOT NULL"),
            "kind": literal(model_class.name.lower() if model_class else ""),
            "hierarchy": literal(model_class.get_ancestors()[-1].name.lower() if model_class else ""),
        }
        columns["key"] = build.case([(columns["is_policy"], key)], columns["key"])
        is_applicable = None
        if model_class and model_class.superclass:
            # A policy on an attribute of a subclass skips the rows that lack the attribute.
            is_applicable = build.any_of([template("policy IS NULL"), self._build_member_test(key, model_class)])
        self.selects.append(build.select(columns, group.row_lines, where=is_applicable))

    def _build_member_test(self, key: SqlExpr, subclass: ModelClass) -> SqlExpr:
        relation = subclass.relation
        member_keys = select_from(relation, {"key": relation.build_key_text()}, subclass.build_membership())
        return build.is_in(key, self.query.skeleton.database.materialize_locally(member_keys))

    def _resolve_members(self, group: LineGroup, subclass: ModelClass) -> LineGroup:
        """Resolve the lines whose keys are certainly in `subclass` against that class, and return the other lines."""
        if self.query.compiled_model.compiler.subtypes.get_uncertain_predicates(subclass):
            return group
        key = build_composite_key_text(tuple(split_key(subclass, column("key"))))
        is_member = build.is_true(build.all_of([template("policy IS NULL"), self._build_member_test(key, subclass)]))
        members, others = (
            group._replace(
                lines=build.select({}, group.lines, star=True, where=condition),
                row_lines=build.select({}, group.row_lines, star=True, where=condition),
            )
            for condition in (is_member, build.not_(is_member))
        )
        if self.query.skeleton.database.has_rows(members.lines):
            self._resolve_attribute(members, subclass)
        return others

    def _report_invalid_values(
        self, group: LineGroup, parsed_value: SqlExpr, problem: str, fix: str, allow_empty: bool = False
    ) -> None:
        """Record an error for the lines of `group` whose `parsed_value` is NULL."""
        is_invalid = template("value IS NOT NULL AND $x IS NULL" if allow_empty else "$x IS NULL", x=parsed_value)
        message: MessageParts = [template("coalesce(value, 'an empty value')"), f" {problem}"]
        self.errors.report_invalid_lines(group.lines, is_invalid, message, fix)

    def _resolve_parameter(self, group: LineGroup) -> None:
        parameters = self.query.skeleton.model.parameters
        if group.name.lower() not in parameters:
            problem = f"`set` with no class changes a parameter, and there is none named {group.name or 'here'}"
            fix = (
                f"name the class, or a parameter: {suggest_name(group.name, parameters)}"
                if parameters
                else "name the class"
            )
            raise QuestionError(group.location, problem, fix)
        self._report_invalid_values(
            group, template(_FINITE_NUMBER_SQL), "is not a number", "put a number such as 0.5 in `value`"
        )
        self._add_select(
            group, LineSubject(table.PARAMETER, "", group.name.lower()), None, template(_FINITE_NUMBER_SQL)
        )

    def _resolve_row(self, group: LineGroup, model_class: ModelClass) -> None:
        self._add_select(group, LineSubject(table.ROW, model_class.name.lower(), ""), model_class)
        if group.action == table.REMOVE and group.name:
            problem = f"`remove` takes a whole row, not {group.name}"
            raise QuestionError(group.location, problem, "use `forget`, or `set` with no value")
        if group.name:
            self._resolve_column(group, model_class)
        elif group.action == table.ADD:
            self._report_invalid_values(
                group, literal(None), "has no target column", "name it in `attribute`", allow_empty=True
            )

    def _resolve_column(self, group: LineGroup, model_class: ModelClass) -> None:
        column_ref = _find_settable_column(group, model_class)
        owner_class = next(
            ancestor for ancestor in reversed(model_class.get_ancestors()) if column_ref in ancestor.columns.values()
        )
        relation, sql_type = (
            column_ref.chain[-1].target if column_ref.chain else model_class.relation,
            get_column_type(model_class.relation, column_ref),
        )
        value = cast_losslessly(column("value"), sql_type)
        if column_ref.column in relation.key:
            matches_key = build.equal(
                value, split_key(model_class, column("key"))[relation.key.index(column_ref.column)]
            )
            problem: MessageParts = [f"{column_ref.column} is part of the key, which `key` gives"]
            changes_key = build.not_(build.is_true(matches_key))
            return self.errors.report_invalid_lines(group.lines, changes_key, problem, "remove the row and add another")
        if accepts_any_number(owner_class, sql_type):
            value = template("coalesce(CAST($x AS TEXT), CAST($y AS TEXT))", x=value, y=template(_FINITE_NUMBER_SQL))
        fix = "give a value of that type, or leave `value` empty for NULL"
        self._report_invalid_values(
            group, value, f"does not fit {column_ref.column}, which is {sql_type}", fix, allow_empty=True
        )
        return self._add_select(
            group, LineSubject(table.COLUMN, owner_class.name.lower(), column_ref.column.lower()), model_class, value
        )

    def _resolve_attribute(self, group: LineGroup, model_class: ModelClass) -> None:
        name, compiled_model = group.name.lower(), self.query.compiled_model
        defining_classes = find_defining_classes(model_class, name)
        if defining_classes and group.action != table.ASK:
            for subclass in model_class.find_replacing_classes(name):
                group = self._resolve_members(group, subclass)
        if not defining_classes and "." in name:
            return self._resolve_chain(group, model_class, model_class.name)
        if group.action == DO and (target_class := _find_keyless_reference_target(model_class, name)):
            subject = LineSubject(table.REFERENCE, model_class.name.lower(), name)
            return self._add_select(group, subject, model_class, self._parse_key(group, target_class))
        if not defining_classes:
            hierarchy = [*model_class.get_ancestors(), *model_class.iter_descendants()]
            attribute_names = [
                attribute.name for related_class in hierarchy for attribute in related_class.spec.attributes.values()
            ]
            is_column_or_reference = name in model_class.columns or name in model_class.references
            fix = (
                "only `set` and `add` take a plain column or a reference"
                if is_column_or_reference
                else suggest_name(group.name, attribute_names)
            )
            problem = f"{model_class.name} has no attribute {group.name}" if name else "it names no attribute"
            raise QuestionError(group.location, problem, fix)
        if group.action == table.ASK:
            return self._add_select(
                group, LineSubject(table.ASKED, model_class.name.lower(), name), model_class, changes_structure=False
            )
        factor_template, *other_templates = {
            compiled_model.get_attribute(defining_class, name) for defining_class in defining_classes
        }
        if other_templates:
            problem = f"several subclasses of {model_class.get_ancestors()[-1].name} have a {group.name}"
            raise QuestionError(group.location, problem, "name the subclass in `class`")
        if group.action != FORGET and (reader := next(iter_copy_readers(factor_template), None)):
            raise reader.build_error(group.location)
        assert factor_template.attribute
        declaring_class = factor_template.attribute[0]
        subject = LineSubject(table.EVIDENCE, declaring_class.name.lower(), name)
        if (
            name not in declaring_class.spec.attributes
            and name in declaring_class.references
            and self._resolve_reference_edit(group, model_class, subject)
        ):
            return None
        is_forgotten = group.action == FORGET
        overrides_deterministic_cpd = group.action == DO and not isinstance(factor_template.cpd, StochasticCpd)
        return self._add_select(
            group,
            subject,
            model_class if declaring_class in model_class.get_ancestors() else declaring_class,
            None if is_forgotten else self._parse_state(group, factor_template),
            changes_structure=overrides_deterministic_cpd
            or (is_forgotten and factor_template.must_be_observed is not None),
        )

    def _resolve_chain(self, group: LineGroup, model_class: ModelClass | None, start: str) -> None:
        """Resolve lines about the slot chain `group.name` from `start`, a class or an instance from `--new`."""
        if group.action in (table.SET, table.ADD, table.REMOVE):
            problem = f"`{ACTIONS[group.action]}` changes rows, and {start} has none"
            raise QuestionError(group.location, problem, "use `observe` or `do`")
        category = {OBSERVE: table.EVIDENCE, table.ASK: table.ASKED}.get(group.action, table.CHAIN_EDIT)
        subject = LineSubject(
            category, start.lower() if model_class else "", group.name.lower(), f"{quote_name(start)}.{group.name}"
        )
        if not isinstance(parse_expression(subject.chain, group.location, QuestionError).tree, exp.Placeholder):
            problem = f"{group.name} is not an attribute or a chain of references to one"
            raise QuestionError(group.location, problem, "write it as in part.attribute")
        try:
            chain_template = get_subject_template(self.query, subject)
        except QuestionError as error:
            raise QuestionError(group.location, error.problem, error.fix) from None
        value = self._parse_state(group, chain_template) if group.action in (OBSERVE, DO) else None
        self._add_select(group, subject, model_class, value, changes_structure=category == table.CHAIN_EDIT)

    def _resolve_reference_edit(self, group: LineGroup, model_class: ModelClass, evidence_subject: LineSubject) -> bool:
        """Translate evidence lines about an uncertain reference into edits of its foreign key columns.

        Returns:
            Whether the lines are fully resolved. If not, the caller must also record them as evidence.
        """
        key_columns = model_class.get_foreign_key_columns(group.name.lower())
        if group.action == DO and len(key_columns) != 1:
            fix = "name the subclass that declares it in `class`, or use `observe`"
            raise QuestionError(
                group.location, f"the reference {group.name} has no single key column for `do` to set", fix
            )
        if group.action == DO:
            self._resolve_column(group._replace(action=table.SET), model_class)
            step = model_class.references.get(group.name.lower())
            if step and step.slot in self.query.compiled_model.compiler.stored_keys.evidence:
                # Unlike a key from `set`, this key is not evidence. The extra line marks it for
                # `apply_scenario_evidence`.
                self._add_select(group, evidence_subject, model_class, column("value"))
            return True
        for column_ref in key_columns:
            non_null_keys = select_from(
                model_class.relation,
                {"key": model_class.relation.build_key_text()},
                build.not_(build.is_null(make_symbol(column_ref))),
            )
            typed_key = build_composite_key_text(tuple(split_key(model_class, column("key"))))
            stored_lines_sql = (
                "SELECT * REPLACE (CAST(NULL AS TEXT) AS value) FROM $lines WHERE $key IN (SELECT key FROM $keys)"
            )
            lines = template(stored_lines_sql, lines=group.row_lines, key=typed_key, keys=non_null_keys)
            if self.query.skeleton.database.has_rows(lines):
                self._resolve_column(LineGroup(lines, group.location, table.SET, column_ref.column, lines), model_class)
        return False

    def _parse_key(self, group: LineGroup, target_class: ModelClass) -> SqlExpr:
        """Return an expression for each line's value as a key of `target_class`, and record errors for unknown keys."""
        keys = select_from(target_class.relation, {"key": target_class.relation.build_key_text()})
        key = template(
            "CASE WHEN $key IN (FROM $keys) THEN $key END",
            key=build_composite_key_text(tuple(split_key(target_class, column("value")))),
            keys=keys,
        )
        fix = "correct `value`, or use `set` for a row that is added"
        self._report_invalid_values(group, key, f"is not a key of {target_class.name}", fix)
        return key

    def _parse_state(self, group: LineGroup, factor_template: FactorTemplate) -> SqlExpr:
        """Return an expression for each line's state of `factor_template`, and record errors for invalid values."""
        sql_type, value = infer_state_type(self.query.skeleton, factor_template), column("value")
        if factor_template.attribute:
            declaring_class, name = factor_template.attribute
            if name not in declaring_class.spec.attributes and name in declaring_class.references:
                return self._parse_key(group, declaring_class.references[name].model_class)
        state = template(_FINITE_NUMBER_SQL) if is_numeric(sql_type) else build.try_cast(value, sql_type)
        domain_description = f"which is a {'number' if is_numeric(sql_type) else sql_type}"
        if known_states := factor_template.state_order or ((False, True) if sql_type == "BOOLEAN" else None):
            states, is_censored_count = (
                make_domain(known_states),
                factor_template.is_right_censored and group.action == OBSERVE,
            )
            value_and_type = (
                (censor_count(state, factor_template), "DOUBLE") if is_censored_count else (value, "VARCHAR")
            )
            state = build_state_lookup(
                states, build.call("greatest", build_state_index(*value_and_type, states), literal(-1))
            )
            domain_description = f"whose states are {format_list(map(format_state, known_states), 30)}"
        fix = "correct `value`; to retract an observation, use `forget`"
        self._report_invalid_values(group, state, f"is not a state of {factor_template}, {domain_description}", fix)
        return state


def accepts_any_number(model_class: ModelClass, sql_type: str) -> bool:
    """Return whether a column of `model_class` with type `sql_type` can be set to any number.

    This holds for the numeric columns of inline `rows`, whose type is only inferred from their current values.
    """
    return model_class.spec.rows is not None and is_numeric(sql_type)


def _find_keyless_reference_target(model_class: ModelClass, name: str) -> ModelClass | None:
    """Return the target class of the reference `name`, if it is uncertain, single-valued and has no one key column."""
    step = model_class.get_reference(name)
    is_settable = step and step.slot and step.slot.is_open and not step.is_inverse and not step.is_many
    return step.model_class if step and is_settable and len(model_class.get_foreign_key_columns(name)) != 1 else None


def _find_settable_column(group: LineGroup, model_class: ModelClass) -> ColumnRef:
    """Return the column named `group.name`, or the single foreign key column of the reference with that name."""
    name = group.name.lower()
    if name in model_class.columns:
        return model_class.columns[name]
    key_columns = model_class.get_foreign_key_columns(name)
    if len(key_columns) == 1:
        return key_columns[0]
    fix = (
        "use `observe` or `do` for an attribute"
        if find_defining_classes(model_class, name)
        else suggest_name(name, model_class.columns)
    )
    fix = (
        f"give a line for each of the columns {format_list(key_column.column for key_column in key_columns)}"
        if key_columns
        else fix
    )
    raise QuestionError(
        group.location, f"{model_class.name} has no column {group.name}" if name else "it names no column", fix
    )
