"""`--with`: plain columns of the row that each variable of a result belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.resolver import ResolutionContext
from prmdb.engines.results import build_key_text
from prmdb.errors import QuestionError, translate_sql_errors
from prmdb.ir.graph import QueryTarget
from prmdb.model.expressions import parse_expression
from prmdb.output.result import Result
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option

# A name, which may be quoted, and a key in brackets.
_INSTANCE_PATTERN = re.compile(r"""(?<![\w.])("(?:[^"]|"")+"|\w+)\[((?:'[^']*'|[^\]'])*)\]""")
# The names by which the columns of a posterior are recognized, whether or not a given result has them.
_RESERVED_NAMES = ("scenario", "state", "baseline", "probability", "delta", "mean", "sd", "lower", "upper", "error")
# With more keys than this, all rows of a class are fetched.
_MAX_LISTED_KEYS = 1000


def name_row_column(text: str, taken_names: Iterable[str] = ("variable", "method")) -> str:
    """Return the name of the result column for the plain expression `text`, with a prefix if that name is taken."""
    return f"row.{text}" if text.lower() in (*taken_names, *_RESERVED_NAMES) else text


class RowColumns:
    """The expressions `texts` over plain columns, compiled for each class on which they are valid.

    Construction raises `QuestionError` unless each is valid on some class: of `targets`, if any are given.
    `expressions` are the user's other expressions that the result names.
    """

    def __init__(
        self,
        query: CompiledQuery,
        texts: Sequence[str],
        targets: Sequence[QueryTarget] = (),
        expressions: Iterable[str] = (),
    ) -> None:
        self._query, self._texts = query, list(dict.fromkeys(texts))
        self._columns: dict[ModelClass, dict[str, SqlExpr]] = defaultdict(dict)
        # A user may spell a key in other ways than a result does.
        self._typed_instances = set(map(self._find_instance, (*expressions, *(target.text for target in targets))))
        if not texts:
            return
        classes = [model_class for model_class in query.skeleton.classes.values() if model_class.has_rows]
        target_classes = [
            target.model_class or ((instance := self._find_instance(target.text)) and instance[0]) for target in targets
        ]
        for text in self._texts:
            errors = {}
            for model_class in classes:
                try:
                    self._columns[model_class][text] = self._compile_column(model_class, text)
                except QuestionError as error:
                    errors[model_class] = error
            candidates = list(filter(None, target_classes)) if target_classes else classes
            if not candidates:
                problem, fix = "no expression refers to a row", "ask for Class.attribute or Class[key].attribute"
                raise QuestionError(format_option("with_", text), problem, fix)
            if all(model_class in errors for model_class in candidates):
                raise errors[candidates[0]]

    def get_columns(self, model_class: ModelClass) -> dict[str, SqlExpr]:
        """Return the expression of each text that is valid on `model_class`."""
        return self._columns[model_class]

    def _compile_column(self, model_class: ModelClass, text: str) -> SqlExpr:
        context = ResolutionContext(model_class, format_option("with_", text), QuestionError, columns_only=True)
        binder = self._query.binder
        column = binder.bind_plain(
            parse_expression(text, context.location, QuestionError),
            binder.create_scope(context, model_class.relation, []),
            "ask for it as an expression of its own",
        )
        with translate_sql_errors(context.location, "correct the expression", QuestionError):
            self._query.skeleton.infer_type(model_class.relation, column)
        return column

    def _find_instance(self, variable: str) -> tuple[ModelClass, str] | None:
        """Return the class and the key text of the first row that the name `variable` mentions."""
        for name, key in _INSTANCE_PATTERN.findall(variable):
            if model_class := self._query.skeleton.classes.get(name.strip('"').replace('""', '"').lower()):
                return model_class, key
        return None

    def add_to(self, result: Result) -> Result:
        """Return `result` with the columns after `variable`. They are NULL for a variable whose class lacks them."""
        if not self._texts:
            return result
        variable_codes: dict[str | None, int] = {}
        codes = [variable_codes.setdefault(name, len(variable_codes)) for name in result.columns["variable"]]
        keys_by_class: dict[ModelClass, dict[int, str]] = defaultdict(dict)
        for variable, code in variable_codes.items():
            if variable and (instance := self._find_instance(variable)):
                keys_by_class[instance[0]][code] = instance[1]
        values = {text: np.full(len(variable_codes), None, object) for text in self._texts}
        for model_class, keys in keys_by_class.items():
            if self._columns[model_class]:
                rows = self._fetch_rows(model_class, set(keys.values()))
                for index, text in enumerate(self._columns[model_class]):
                    values[text][list(keys)] = np.fromiter((rows[key][index] for key in keys.values()), object)
        columns: dict[str, Any] = {}
        for name, column in result.columns.items():
            columns[name] = column
            if name == "variable":
                for text in self._texts:
                    columns[name_row_column(text, result.columns)] = values[text][codes].tolist()
        return result._replace(columns=columns)

    def _fetch_rows(self, model_class: ModelClass, keys: set[str]) -> dict[str, tuple[Any, ...]]:
        """Return the values of the columns on the row with each of `keys`, which are as written in brackets."""
        relation, skeleton = model_class.relation, self._query.skeleton
        key_text = build_key_text(relation.build_key_columns())
        columns = {f"c{index}": column for index, column in enumerate(self._columns[model_class].values())}

        def fetch_where(condition: SqlExpr | None) -> dict[str, tuple[Any, ...]]:
            with translate_sql_errors(format_option("with_"), "correct the expression", QuestionError):
                rows = skeleton.database.fetch_rows(select_from(relation, {"key": key_text, **columns}, condition))
            return {row[0]: row[1:] for row in rows}

        is_listed = len(keys) <= _MAX_LISTED_KEYS
        rows = fetch_where(exp.In(this=key_text, expressions=list(map(build.literal, keys))) if is_listed else None)
        for key in (key for key in keys - rows.keys() if (model_class, key) in self._typed_instances):
            context = ResolutionContext(None, format_option("with_"), QuestionError)
            (chain,) = parse_expression(f"x[{key}].x", context.location, QuestionError).chains.values()
            join = self._query.binder.resolver.resolve_instance(model_class, chain[0].key or (), context).join
            matches = fetch_where(build.all_of(map(build.equal, join.target_keys, join.source_keys, strict=True)))
            rows |= dict(zip([key], matches.values(), strict=False))
        # A row that a scenario adds is not in the tables.
        return dict.fromkeys(keys, (None,) * len(columns)) | rows
