"""Setting held-out outcomes to NULL in the source tables, before any view or class `sql` reads them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from sqlglot import exp

from prmdb.compiler.query import CompiledQuery
from prmdb.errors import DataError, ModelError, format_list
from prmdb.ir.edits import retract_evidence
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import FactorTemplate
from prmdb.learning.backtest.leakage import find_resolved_names
from prmdb.learning.backtest.lineage import SORT_PREDICATE, ColumnLineage, ColumnOrigin, RelationLineage, TableScan
from prmdb.learning.backtest.source_lineage import SourceLineage
from prmdb.model.spec import StoredCptSpec
from prmdb.skeleton.rows import ColumnRef, Relation, count_rows, find_symbols, make_symbol, select_from
from prmdb.source.base import Source
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option, quote_option

_POSITION, _IS_HELD_OUT = "prmdb position", "prmdb is held out"


class _MaskedSource(Source):
    """The `original` source, with `replacements` for some of its tables, by name."""

    def __init__(self, original: Source, replacements: Mapping[str, SourceTable]) -> None:
        vars(self).update(vars(original))
        self._original, self._replacements = original, replacements

    def get_table(self, name: str) -> SourceTable | None:
        table = self._original.get_table(name)
        return table and self._replacements.get(table.name, table)


class SourceMask:
    """Finds the source columns that hold a target's outcome, and masks them if the model reads them elsewhere.

    Raises:
        ModelError: If the model reads the outcome by a path on which it cannot be masked.
    """

    def __init__(
        self,
        query: CompiledQuery,
        target: QueryTarget,
        outcome_columns: set[ColumnRef],
        kept: set[FactorTemplate],
        is_walk_forward: bool,
    ) -> None:
        self._query, self._target, self._rowset = query, target, target.template.relation
        self._source = query.skeleton.source
        self._source_lineage = SourceLineage(self._source, query.skeleton.model)
        self._relations = {
            rowset: self._source_lineage.trace_class(model_class.name)
            for model_class in query.skeleton.classes.values()
            if (rowset := model_class.get_declared_relation())
        }
        outcomes = [self._trace_column(self._rowset, column) for column in outcome_columns]
        # That an outcome passes the target's own filters is given by its being scored.
        self._public = {origin for outcome in outcomes for origin in outcome.filters}
        self._outcome_keys = self._select_outcome_keys(outcomes)
        self._public_pair = self._find_public_pair(outcomes)
        direct = {pair for outcome in outcomes for pair in outcome.direct if pair[1].key in self._outcome_keys}
        self._scans, self._maskable_keys = {scan for scan, _ in direct}, {origin.key for _, origin in direct}
        self._masking_errors: list[ModelError] = []
        self.description = format_list(sorted(".".join(key) for key in self._maskable_keys or self._outcome_keys))

        readers = [(label, leaks) for label, origins in self._find_inputs(kept) if (leaks := self._find_leaks(origins))]
        for label, leaks in readers:
            if self._public_pair:
                fix = "select the two sides and the result into a table, and compute the feature from that"
                raise self._build_error(f"{label} reads their order, and the references need their values", fix)
            self._check_maskable(label, leaks)
        # With two scans of one table, as in a UNION ALL, one outcome is shown by several rows of the target's class.
        has_repeated_scan = len(self._scans) > len({scan.table.name for scan in self._scans})
        self.is_needed = bool(readers) or (has_repeated_scan and not is_walk_forward)
        for name in self._rowset.key if self.is_needed else ():
            if self._find_leaks(self._get_relation(self._rowset).get_column(name).origins):
                raise self._build_error(f"the key {self._rowset.name}.{name} depends on it", "use another key")

    def _get_relation(self, rowset: Relation) -> RelationLineage:
        return self._relations.get(rowset, RelationLineage())

    def _trace_column(self, rowset: Relation, column: ColumnRef) -> ColumnLineage:
        return self._get_relation(column.chain[-1].target if column.chain else rowset).get_column(column.column)

    def _select_outcome_keys(self, outcomes: list[ColumnLineage]) -> set[tuple[str, str]]:
        """Return the outcome's source columns, except keys such as `home` in `winner = home`, if others remain."""
        origins = {origin for outcome in outcomes for origin in outcome.origins}
        keys = {origin.key for origin in origins if not origin.predicate} or {origin.key for origin in origins}
        copies = filter(_is_copy, self._trace_key_columns())
        return keys - {origin.key for column in copies for _, origin in column.direct} or keys

    def _find_public_pair(self, outcomes: list[ColumnLineage]) -> tuple[tuple[str, str], ...] | None:
        """Return the outcome's two source columns, if keys sort them as in `least(winner, loser)` and it does not."""
        pair = tuple(sorted(self._outcome_keys))
        is_key, is_outcome = (
            any(origin.sorted_pair == pair for column in columns for origin in column.origins)
            for columns in (self._trace_key_columns(), outcomes)
        )
        return pair if pair and is_key and not is_outcome else None

    def _trace_key_columns(self) -> Iterator[ColumnLineage]:
        """Return the lineage of each column in the key, or in a reference, of the target's class."""
        joins = (join for join in self._query.skeleton.joins if join.source is self._rowset)
        expressions = (
            *self._rowset.build_key_columns(),
            *(expression for join in joins for expression in join.source_keys),
        )
        return (
            self._trace_column(self._rowset, column)
            for expression in expressions
            for column in find_symbols(expression, ColumnRef)
        )

    def _find_leaks(self, origins: Iterable[ColumnOrigin]) -> set[ColumnOrigin]:
        return {
            origin
            for origin in origins
            if origin not in self._public and origin.sorted_pair != self._public_pair
            for table, column in self._outcome_keys
            if origin.table == table and (origin.column == column or "*" in (origin.column, column))
        }

    def _find_inputs(self, kept: set[FactorTemplate]) -> Iterator[tuple[str, frozenset[ColumnOrigin]]]:
        """Yield a label and the origins of everything that the model reads, except observations that a fold hides."""
        skeleton, columns, rowsets = self._query.skeleton, list[tuple[Relation, ColumnRef]](), set[Relation]()
        for _, resolved in find_resolved_names(self._query, self._target):
            columns += (
                [(resolved.model_class.relation, resolved.member)]
                if resolved.model_class and isinstance(resolved.member, ColumnRef)
                else []
            )
            for step in filter(None, resolved.slot_chain):
                rowsets |= {step.join.source, step.join.target}
                for join in filter(
                    None, [definition.join for definition in step.slot.definitions] if step.slot else [step.join]
                ):
                    columns += [
                        (join.source, column)
                        for expression in join.source_keys
                        for column in find_symbols(expression, ColumnRef)
                    ]
        for template in self._query.compiled_model.attributes.values():
            rowsets.add(template.relation)
            for column in find_symbols(template.observed_value, ColumnRef) if template.observed_value else ():
                lineage = self._trace_column(template.relation, column)
                is_row_local = self._find_leaks(lineage.origins) <= {origin for _, origin in lineage.direct}
                is_hidden = (
                    template.relation is self._rowset
                    and template not in kept
                    and (is_row_local or template is self._target.template)
                )
                columns += [] if is_hidden else [(template.relation, column)]
        for model_class in skeleton.classes.values():
            if (
                model_class.relation in rowsets
                and (rowset := model_class.get_declared_relation())
                and rowset is not self._rowset
            ):
                origins = self._get_relation(rowset).row_origins
                yield (
                    f"the set of rows of {model_class.name}",
                    frozenset(origin for origin in origins if origin.predicate != SORT_PREDICATE),
                )
            for case in (case for attribute in model_class.spec.attributes.values() for case in attribute.cases):
                if isinstance(case.distribution, StoredCptSpec):
                    relation = self._source_lineage.trace_table(case.distribution.table)
                    yield f"the table {case.distribution.table}", relation.collect_origins() | relation.row_origins
        for rowset, column in columns:
            yield f"{rowset.name}.{column.column}", self._trace_column(rowset, column).origins

    def _check_maskable(self, label: str, leaks: set[ColumnOrigin]) -> None:
        for origin in sorted(leaks):
            if origin.barrier and (origin.barrier, origin.barrier_column) not in self._maskable_keys:
                fix = f"compute it in a class's `sql`, from tables, instead of in {origin.barrier}"
                raise self._build_error(f"{label} reads it through {origin.barrier}", fix)
            if not origin.barrier and origin.key not in self._maskable_keys:
                problem = f"{label} reads {'.'.join(origin.key)}, and the outcome is not computed from one row of that"
                raise self._build_error(problem, "store the outcome in a column of its own, and read that table")

    def _build_error(self, cause: str, fix: str) -> ModelError:
        problem = f"the outcome in {self.description} cannot be hidden on held-out rows: {cause}"
        error = ModelError(format_option("target", self._target.text), problem, fix)
        self._masking_errors.append(error)
        return error

    def _find_identifiers(self, rowset: Relation, scan: TableScan) -> dict[ColumnRef, SqlExpr]:
        """Return the columns of `rowset` that identify rows of `scan`, each with its expression over the table."""
        model_classes = (
            model_class for model_class in self._query.skeleton.classes.values() if model_class.relation is rowset
        )
        chains = [(), *((model_class.subclass_join,) for model_class in model_classes if model_class.subclass_join)]
        return {
            ColumnRef(chain, name): build.cast(lineage.expressions[scan], sql_type)
            for chain in chains
            for name, sql_type in (chain[0].target if chain else rowset).columns.items()
            if scan in (lineage := self._trace_column(rowset, ColumnRef(chain, name))).expressions
            if not any(origin.key in self._outcome_keys for _, origin in lineage.direct)
        }

    def mask_source(self, is_held_out: SqlExpr) -> tuple[Source, dict[str, SqlExpr]]:
        """Mask the source rows of the target's rows for which `is_held_out` holds.

        Returns:
            The masked source; and by table name, the masked rows with a column that marks the held-out ones.
        """
        database, tables, marked_tables = self._source.database, dict[str, SourceTable](), dict[str, SqlExpr]()
        for table in {scan.table.name: scan.table for scan in self._scans}.values():
            scans = (scan for scan in self._scans if scan.table.name == table.name)
            # Windows over the table's order are evaluated before the join that a subquery introduces.
            tests = {
                f"prmdb scan {index}": self._match_source_rows(scan, is_held_out) for index, scan in enumerate(scans)
            }
            identifiers = {name: identifier for name, (identifier, _) in tests.items()}
            numbered = build.select(
                {_POSITION: build.template("row_number() OVER ()"), **identifiers}, table.relation, star=True
            )
            is_masked = build.any_of(build.is_in(build.column(name), held_out) for name, (_, held_out) in tests.items())
            lineage = self._source_lineage.trace_base_table(table)
            columns = {
                name: build.case([(build.column(_IS_HELD_OUT), exp.Null())], build.column(name))
                if self._find_leaks(lineage.get_column(name).origins)
                else build.column(name)
                for name in table.columns
            }
            marked = build.select(
                {_IS_HELD_OUT: build.is_true(is_masked)}, database.materialize_query(numbered), star=True
            )
            marked_tables[table.name] = database.materialize_query(
                build.select({}, marked, star=True, order_by=[build.column(_POSITION)])
            )
            relation = database.materialize_query(build.select(columns, marked_tables[table.name]))
            tables[table.name] = table._replace(relation=relation, not_null=frozenset(), is_primary_key_valid=False)
        return _MaskedSource(self._source, self._source_lineage.recompute_views(tables)), marked_tables

    def _match_source_rows(self, scan: TableScan, is_held_out: SqlExpr) -> tuple[SqlExpr, SqlExpr]:
        """Return an identifier of the rows of `scan`, and a table of its values on the held-out rows."""
        identifiers, database = self._find_identifiers(self._rowset, scan), self._source.database
        identifier = {"identifier": _encode_row(map(make_symbol, identifiers))}
        held_out = database.materialize_query(select_from(self._rowset, identifier, is_held_out))
        is_ambiguous = build.all_of([build.not_(is_held_out), build.is_in(identifier["identifier"], held_out)])
        if not identifiers or self._query.skeleton.has_row(self._rowset, is_ambiguous):
            cause = f"held-out and training rows of {self._rowset.name} cannot be told apart in {scan.table.name}"
            raise self._build_error(
                cause, f"select a key of {scan.table.name} in the class's `sql`, or give {quote_option('by')}"
            )
        return _encode_row(identifiers.values()), held_out

    def retract_masked_observations(self, query: CompiledQuery, marked_tables: Mapping[str, SqlExpr]) -> CompiledQuery:
        """Return `query` without evidence computed from a masked cell, whose NULL `CASE … ELSE 0` makes a value."""
        pairs = zip(
            self._query.compiled_model.attributes.values(), query.compiled_model.attributes.values(), strict=True
        )
        for original, template in pairs:
            lineages = [
                self._trace_column(original.relation, column_ref)
                for column_ref in find_symbols(original.observed_value or exp.Null(), ColumnRef)
            ]
            direct = (pair for lineage in lineages for pair in lineage.direct)
            for scan in {
                scan for scan, origin in direct if scan.table.name in marked_tables and self._find_leaks([origin])
            }:
                identifiers = self._find_identifiers(original.relation, scan)
                identifiers = {column: expression for column, expression in identifiers.items() if not column.chain}
                columns = {"identifier": _encode_row(identifiers.values()), "is_masked": build.column(_IS_HELD_OUT)}
                rows = self._source.database.materialize_query(build.select(columns, marked_tables[scan.table.name]))
                masked = build.select({"identifier": build.column("identifier")}, rows, where=build.column("is_masked"))
                if identifiers or not all(map(_is_copy, lineages)):
                    is_masked = build.is_in(_encode_row(map(make_symbol, identifiers)), masked)
                    query = query.replace_templates([retract_evidence(query.get_template(template), is_masked)])
        return query

    def check_rows_remain(self, rowset: Relation, is_original_row: SqlExpr) -> None:
        """Refuse if masking changed the rows of the target's class, which are `rowset` in the masked question."""
        expected, actual = count_rows(self._source.database, {self._rowset: None, rowset: is_original_row}).values()
        if actual != expected:
            cause = f"the `sql` of {rowset.name} drops rows where it is NULL"
            raise self._build_error(cause, "remove that filter; rows with a NULL outcome are never scored")

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Add the masking as context to errors, which the unmasked data may not have."""
        try:
            yield
        except (DataError, ModelError) as error:
            if self.is_needed and error not in self._masking_errors:
                error.problem += f"\n  backtest sets {self.description} to NULL on held-out rows"
                error.fix = f"compute features from earlier rows only, with coalesce() for NULL; or else {error.fix}"
            raise


def _is_copy(column: ColumnLineage) -> bool:
    return any(isinstance(expression, exp.Column) for expression in column.expressions.values())


def _encode_row(values: Iterable[SqlExpr]) -> SqlExpr:
    """Encode values as one text that is never NULL, and equal exactly where all values are not distinct."""
    return build.cast(build.call("to_json", build.array(build.cast(value, "VARCHAR") for value in values)), "VARCHAR")
