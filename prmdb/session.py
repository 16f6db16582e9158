"""A model together with the location of its tables, from which each command opens its own connection."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from prmdb.budget import limit_run
from prmdb.compiler.model import CompiledModel
from prmdb.errors import DataError
from prmdb.model.identifier_columns import IdentifierColumns
from prmdb.model.loader import load_model
from prmdb.model.spec import ModelSpec, StoredCptSpec
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.skeleton.case_table import attach_case_table, bind_case_table, is_flat_network
from prmdb.skeleton.queries import find_table_references, get_qualified_name
from prmdb.source.csv.ambiguity import annotate_type_errors
from prmdb.source.file_listing import is_table_file
from prmdb.source.open_source import DbArgument, Source, open_source
from prmdb.source.tables import SourceTable
from prmdb_sql.option_names import quote_option
lazy from prmdb.compiler.instances import SelectionMode
lazy from prmdb.compiler.query import CompiledQuery
lazy from prmdb.skeleton.classes import ScenarioOverlay
lazy from prmdb.sve.solver import SveSolver


class Project(NamedTuple):
    """A loaded model and its data.

    `db`, if given, overrides the model's `database`, and `encoding` its `encoding`.
    No connection is held between commands. `table_content` stands for the file of large tables of a model that was
    fitted in memory, and is None for any other.
    """

    model: ModelSpec
    db: DbArgument = None
    encoding: str | None = None
    table_content: bytes | None = None

    @property
    def table_source(self) -> DbArgument:
        """The location of the tables: `db` if it is set, and otherwise the model's `database`."""
        return self.model.database if self.db is None else self.db

    @contextmanager
    def connect_source(
        self, options: InferenceOptions, write: bool = False, hold_snapshot: bool = False, allow_spark: bool = False
    ) -> Iterator[Source]:
        """Open the source of the tables, and apply the time and memory limits of `options` until the block exits.

        Args:
            write: Open the source for writing.
            hold_snapshot: Keep the snapshot of an external database open until `release_snapshot` is called. A command
                that reads tables other than the model's needs this.
            allow_spark: Accept a Spark source.
        """
        source_context = open_source(
            self.table_source,
            memory_limit=options.memory_limit,
            threads=options.threads,
            write=write,
            allow_spark=allow_spark,
            identifier_columns=IdentifierColumns(self.model),
            encoding=self.model.encoding if self.encoding is None else self.encoding,
        )
        with (
            limit_run(options.max_seconds, options.memory_limit),
            source_context as source,
            annotate_type_errors(source, self.model.text),
        ):
            is_file = bool(source.path and is_table_file(source.path))
            if is_flat_network(self.model) and (self.db is not None or is_file):
                attach_case_table(self.model, source)
            elif self.db is not None and is_file and not list_table_names(self.model):
                problem = "the model reads no table, so the rows of this file would be ignored"
                raise DataError(
                    source.description,
                    problem,
                    f"replace a class's `rows` by `table`, or leave out {quote_option('db')}",
                )
            if source.is_snapshot and not hold_snapshot:
                self.release_snapshot(source)
            yield source

    def release_snapshot(self, source: Source) -> list[SourceTable]:
        """Load and return the model's tables, then release any external database, to unblock its writers."""
        names = list_table_names(bind_case_table(self.model, source))
        tables = {table.name: table for name in names if (table := source.get_table(name))}
        source.release_snapshot()
        return list(tables.values())


def list_table_names(model: ModelSpec) -> list[str]:
    """Return the names by which `model` refers to source tables."""
    names: list[str] = []
    for spec in model.classes.values():
        names += (
            [spec.table] if spec.table else map(get_qualified_name, find_table_references(spec.sql)) if spec.sql else []
        )
        distributions = (case.distribution for attribute in spec.attributes.values() for case in attribute.cases)
        names += [distribution.table for distribution in distributions if isinstance(distribution, StoredCptSpec)]
    return names


def open_project(model_path: str | Path, db: DbArgument = None, encoding: str | None = None) -> Project:
    return Project(load_model(Path(model_path)), db, encoding)


def compile_query(
    source: Source,
    model: ModelSpec,
    modifiers: QueryModifiers,
    live: bool = False,
    overlay: ScenarioOverlay | None = None,
    unroll: bool = False,
    selection_mode: SelectionMode = SelectionMode.AUTO,
) -> CompiledQuery:
    """Compile `model` over `source`, and apply `modifiers`.

    `--forget` and `--do` are applied before `--given` and `--likelihood`, so that new evidence can replace a retracted
    observation.

    Args:
        live: Compile for live views over the source's tables.
        overlay: Edited rows that replace the source's.
        unroll: Compile the attributes of generic instances as ordinary templates. A recursive model is then refused.
        selection_mode: How the uncertain weights of an `among` are normalized.
    """
    compiled_model = CompiledModel(
        model,
        source,
        live,
        overlay,
        modifiers.new,
        modifiers.do,
        modifiers.forget,
        None if unroll else SveSolver,
        selection_mode,
    )
    query = CompiledQuery(compiled_model)
    for apply_modifier, texts in zip(
        (
            CompiledQuery.forget_observations,
            CompiledQuery.add_intervention,
            CompiledQuery.add_evidence,
            CompiledQuery.add_virtual_evidence,
        ),
        (compiled_model.forget, compiled_model.do, modifiers.given, modifiers.likelihood),
        strict=True,
    ):
        for text in texts:
            query = apply_modifier(query, text)
    return query
