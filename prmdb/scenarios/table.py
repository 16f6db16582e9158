"""The validated scenario table, with keys and values normalized to one text form, and helpers to query it."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, IntArray
from prmdb.compiler.query import CompiledQuery
from prmdb.ground.evidence_changes import EVIDENCE_ACTIONS
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, ParentRef
from prmdb.skeleton.classes import ModelClass, Skeleton
from prmdb.skeleton.rows import Relation, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal, template
from prmdb_sql.database import Database
from prmdb_sql.types import is_integer

ACTIONS = (*EVIDENCE_ACTIONS, "set", "add", "remove", "ask")
SET, ADD, REMOVE, ASK = range(len(EVIDENCE_ACTIONS), len(ACTIONS))
EVIDENCE, ASKED, COLUMN, ROW, PARAMETER = "evidence", "asked", "column", "row", "parameter"
# `do` and `forget` at the end of a slot chain, and `do` on an uncertain reference that has no single key column.
CHAIN_EDIT, REFERENCE = "chain edit", "reference"


class LineSubject(NamedTuple):
    """What a group of scenario lines refers to, by lower-case names, which are valid in every compilation of the model.

    Attributes:
        category: `EVIDENCE`, `ASKED`, `COLUMN`, `ROW`, `PARAMETER`, `CHAIN_EDIT` or `REFERENCE`.
        class_name: Empty for a parameter, and for a chain that starts at an instance from `--new`.
        name: The attribute, column, reference or parameter. Empty for a row.
        chain: If the subject is at the end of a slot chain, the query expression for it, as in `Computer.hd.status`.
    """

    category: str
    class_name: str
    name: str
    chain: str = ""

    def get_relation(self, skeleton: Skeleton) -> Relation:
        """Return the relation whose keys the lines hold."""
        return skeleton.classes[self.class_name].relation if self.class_name else skeleton.root_relation


class ScenarioTable(NamedTuple):
    """Validated scenarios. The boolean arrays have one element per scenario.

    Attributes:
        location: The name of the input in error messages.
        lines: A table of line, scenario (an index into `names`), subject (an index into `subjects`), action, key and
            value.
        is_impossible: Whether the scenario contradicts itself.
        changes_structure: Whether it changes rows, parameters or a deterministic CPD.
        only_observes: Whether it has only `observe` and `ask` lines.
    """

    location: str
    names: np.ndarray
    lines: SqlExpr
    subjects: tuple[LineSubject, ...]
    is_impossible: BoolArray
    changes_structure: BoolArray
    only_observes: BoolArray
    notes: tuple[str, ...] = ()

    def list_subjects(self, category: str) -> list[tuple[LineSubject, SqlExpr]]:
        """Return each subject of `category`, paired with a SELECT of its lines."""
        subjects = enumerate(self.subjects)
        return [
            (subject, select_lines_where(self.lines, "subject", subject_id))
            for subject_id, subject in subjects
            if subject.category == category
        ]

    def select_scenarios(self, database: Database, scenario_ids: IntArray) -> ScenarioTable:
        """Return a copy with only the lines of `scenario_ids`. Scenario ids and subject ids are unchanged."""
        select_sql = "SELECT * FROM $lines WHERE scenario IN (SELECT number FROM $chosen)"
        id_table = database.register_arrays({"number": scenario_ids})
        return self._replace(
            lines=database.create_temp_table(template(select_sql, lines=self.lines, chosen=id_table))[0]
        )


def select_lines_where(lines: SqlExpr, column_name: str, value: int) -> SqlExpr:
    return build.select({}, lines, star=True, where=build.equal(column(column_name), literal(value)))


class _ChainTemplateCache(dict[str, FactorTemplate]):
    """The template of each `LineSubject.chain`."""


def get_subject_template(query: CompiledQuery, subject: LineSubject) -> FactorTemplate:
    """Return the attribute of `subject`, or for a slot chain a template that copies the value at its end."""
    if subject.chain:
        if subject.chain not in (cache := query.skeleton.get_cache(_ChainTemplateCache)):
            value = query.compile_target(subject.chain).template
            chain_template = FactorTemplate(subject.chain, subject.get_relation(query.skeleton), value.location)
            chain_template.row_filter, chain_template.state_order = value.row_filter, value.state_order
            chain_template.set_cpd(DeterministicCpd((make_symbol(ParentRef((), value)),), (value.state_order,)))
            cache[subject.chain] = chain_template.freeze()
        return query.get_template(cache[subject.chain])
    return query.get_template(
        query.compiled_model.get_attribute(query.skeleton.classes[subject.class_name], subject.name)
    )


def find_defining_classes(model_class: ModelClass, attribute_name: str) -> list[ModelClass]:
    """Return the classes that can define `attribute_name` for `model_class`.

    The search order is that of a query: ancestors, then descendants, then the whole class hierarchy.
    """
    search_order = (
        model_class.find_variable_classes(attribute_name),
        model_class.iter_descendants(),
        model_class.get_ancestors()[-1].iter_descendants(),
    )
    return next(
        filter(
            None,
            (
                [candidate for candidate in candidates if attribute_name in candidate.variable_names]
                for candidates in search_order
            ),
        ),
        [],
    )


def cast_losslessly(text: SqlExpr, sql_type: str) -> SqlExpr:
    """Cast `text` to `sql_type`, giving NULL where it is not a value of that type.

    DuckDB's own TRY_CAST would round 1.6 to an integer, or to a decimal with fewer digits.
    """
    value = build.try_cast(text, sql_type)
    if not is_integer(sql_type) and not sql_type.startswith("DECIMAL"):
        return value
    is_exact_sql = "abs(TRY_CAST($written AS DOUBLE) - $value) <= 1e-14 * abs(CAST($value AS DOUBLE))"
    return build.case([(template(is_exact_sql, written=text, value=value), value)])


def split_key(model_class: ModelClass, key: SqlExpr) -> list[SqlExpr]:
    """Split the comma-separated text `key` into a typed expression per key column, which is NULL if malformed."""
    types = [model_class.relation.columns[name] for name in model_class.relation.key]
    if len(types) == 1:
        return [cast_losslessly(key, types[0])]
    part_sql = "CASE WHEN len(string_split($key, ',')) = $count THEN trim(split_part($key, ',', $at)) END"
    part_texts = (
        template(part_sql, key=key, count=literal(len(types)), at=literal(index + 1)) for index in range(len(types))
    )
    return list(map(cast_losslessly, part_texts, types, strict=False))
