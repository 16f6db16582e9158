"""Publishing live views, which store no posteriors and run the plan when they are read."""

from collections.abc import Mapping, Sequence

from sqlglot import exp

from prmdb_sql import build, views
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.posterior import ClassPosterior, LivePlan
from prmdb_sql.publish import MARGINALS_VIEW, RUN_VIEW, DuckdbPublisher, OutputSchemas, StoredClass, ViewName

# Up to this many classes each view has its own copy of the plan, and so a read plans no other class's backward pass.
_MAX_PLAN_COPIES = 8
_SHARED_VIEW = "all classes"


class LivePublisher(DuckdbPublisher):
    """Creates views that read the CTEs of `plan`. Only the constant ones are stored, as tables."""

    def __init__(self, database: Database, schemas: OutputSchemas, plan: LivePlan) -> None:
        super().__init__(database, schemas)
        self._plan = plan
        self._classes: dict[ViewName, ClassPosterior] = {}

    def _prepare_log_evidence(self, log_evidence: SqlExpr) -> SqlExpr:
        return log_evidence

    def _store_class(self, name: str, posterior: ClassPosterior) -> StoredClass:
        self._classes[self.schemas.view_schema, name] = posterior
        return StoredClass(posterior.query, None, *views.build_class_columns(posterior))

    def _create_views(self, queries: Mapping[ViewName, SqlExpr]) -> Mapping[ViewName, Sequence[str]]:
        ctes = dict(self._plan.ctes)
        for name in self._plan.constant_names:
            self._create_relation("TABLE", table := self._get_storage_relation(name), ctes[name])
            ctes[name] = build.select({}, table, star=True)

        def add_plan(query: SqlExpr) -> SqlExpr:
            return build.with_ctes(ctes, build.select({}, query, star=True))

        is_shared = len(self._classes) > _MAX_PLAN_COPIES
        plan_readers = [(self.schemas.view_schema, MARGINALS_VIEW), (self.schemas.view_schema, RUN_VIEW)]
        plan_readers += [] if is_shared else self._classes
        queries = {name: add_plan(query) if name in plan_readers else query for name, query in queries.items()}
        if not is_shared:
            return super()._create_views(queries)

        # DuckDB binds a view when it creates it. Over a stub of the shared view, that does not bind the plan each time.
        shared_view, layout = self._get_storage_relation(_SHARED_VIEW), _SharedLayout(list(self._classes.values()))
        self._create_relation("VIEW", shared_view, build.select(layout.null_columns))
        for index, (view_name, posterior) in enumerate(self._classes.items()):
            columns, _ = views.build_class_columns(posterior)
            queries[view_name] = build.select(columns, layout.build_class_rows(index, shared_view))
        super()._create_views(queries)
        self.database.execute(exp.Drop(tables=[shared_view], kind="VIEW"))
        self._create_relation("VIEW", shared_view, add_plan(layout.build_union()))
        return {}


class _SharedLayout:
    """The columns of a union of the rows of `classes`: the class's index, a list of its probabilities, and its keys."""

    def __init__(self, classes: Sequence[ClassPosterior]) -> None:
        self._classes = classes
        column_types = {"class": "INTEGER", "cells": "DOUBLE[]"}
        names: dict[object, str] = {}
        self._key_names: list[dict[str, str]] = [{} for _ in classes]
        for index, posterior in enumerate(classes):
            for key, sql_type in posterior.key_types.items():
                # Classes share a key column of the same type, unless it is a text, which may have a collation.
                name = names.setdefault((key, sql_type, index if sql_type == "VARCHAR" else None), f"key{len(names)}")
                self._key_names[index][key], column_types[name] = name, sql_type
        self.null_columns = {name: build.cast(exp.Null(), sql_type) for name, sql_type in column_types.items()}

    def build_union(self) -> SqlExpr:
        branches = []
        for index, posterior in enumerate(self._classes):
            cells = build.cast(build.array(map(build.column, posterior.list_value_columns())), "DOUBLE[]")
            columns = {"class": build.literal(index), "cells": cells}
            columns |= {name: build.column(key) for key, name in self._key_names[index].items()}
            branches.append(build.select(self.null_columns | columns, posterior.query))
        return build.union_all(branches)

    def build_class_rows(self, index: int, union: SqlExpr) -> SqlExpr:
        """Select the columns of the `query` of the class at `index` from `union`."""
        columns: dict[str, SqlExpr] = {key: build.column(name) for key, name in self._key_names[index].items()}
        for position, name in enumerate(self._classes[index].list_value_columns(), 1):
            columns[name] = build.call("list_extract", build.column("cells"), build.literal(position))
        return build.select(columns, union, where=build.equal(build.column("class"), build.literal(index)))
