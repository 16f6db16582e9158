"""Linear forms: on each row of a relation, a known offset plus a few latents with known coefficients."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray
from prmdb.density.derivatives import differentiate_expression
from prmdb.density.expressions import (
    NULL,
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    make_column,
    sort_subexpressions,
    substitute_expressions,
)
from prmdb.density.folding import expand_null_tests, is_affine
from prmdb.density.sql import SQL_OPERATORS, build_sql
from prmdb.engines.base import Unsupported
from prmdb.engines.sql_gaussian.latents import INDEX_COLUMN, IndexSpace, LatentLayout
from prmdb.ground.continuous.network import is_number_type
from prmdb.ground.continuous.translation import ExpressionTranslator
from prmdb.ground.continuous.value_types import ValueTypes
from prmdb.ir.templates import FactorTemplate, ParentRef
from prmdb.skeleton.rows import JoinPath, find_symbols
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database


class Term(NamedTuple):
    """The latent of `template`, whose coordinates are `latents`, times `coefficient`."""

    template: FactorTemplate
    latents: slice
    coefficient: Expression


class Side(NamedTuple):
    """The `terms` of a form on the row at the end of `chain`. The stored column `name` has its index in `space`."""

    name: str
    chain: JoinPath
    space: IndexSpace
    terms: tuple[Term, ...]

    @property
    def index_column(self) -> SqlExpr:
        return build.column(self.name, "t")

    def format_path(self) -> str:
        return ".".join(map(str, self.chain)) or self.space.relation.name


class LinearForm(NamedTuple):
    """`offset` plus the terms of `sides`, on a row of `template`. `columns` has the SQL of each column leaf."""

    template: FactorTemplate
    offset: Expression
    sides: tuple[Side, ...]
    columns: Sequence[SqlExpr]

    def get_expressions(self) -> list[Expression]:
        return [self.offset, *(term.coefficient for side in self.sides for term in side.terms)]

    def build_source_sql(self, root: Expression, predictor: SqlExpr | None = None) -> SqlExpr:
        """Return `root` as symbolic SQL over the rows of the relation, with `predictor` for its predictor leaf."""
        return build_sql(
            root,
            lambda leaf: (
                predictor
                if predictor and leaf.operator == "predictor"
                else build.cast(self.columns[leaf.value], "DOUBLE")
            ),
        )

    def build_stored_columns(self, other_roots: Iterable[Expression]) -> dict[str, SqlExpr]:
        """Return the columns of a table from which the form and `other_roots` can be evaluated."""
        # A side with no row has zero coefficients, so any index serves.
        columns = {
            side.name: build.call("coalesce", side.space.build_index(side.chain), build.literal(0))
            for side in self.sides
        }
        leaves = find_leaves([*self.get_expressions(), *other_roots], "column")
        return columns | {f"c{leaf.value}": self.build_source_sql(leaf) for leaf in leaves}


class FormBuilder:
    """Translates inlined SQL on the rows of `template` to expressions, and those to linear forms."""

    def __init__(self, layout: LatentLayout, types: ValueTypes, template: FactorTemplate) -> None:
        self.layout, self.template, self.translator = layout, template, ExpressionTranslator(template, types)
        self.translator.parents = []
        self._computed_columns: dict[Expression, Expression] = {}

    def add_parents(self, expressions: Iterable[SqlExpr]) -> None:
        """Assign a predictor leaf to each latent that `expressions` read."""
        parents = (parent for expression in expressions for parent in find_symbols(expression, ParentRef))
        self.translator.parents = list(dict.fromkeys([*self.translator.parents, *parents]))

    def translate(self, expression: SqlExpr) -> Expression:
        self.add_parents([expression])
        return remove_null_tests(self.translator.translate(expression))

    def build_form(self, root: Expression) -> LinearForm:
        """Return `root` as a form whose offset and coefficients are constants or columns, so that they are stored."""
        if not is_affine(root):
            raise Unsupported(f"{self.template} is not linear in the hidden reals")
        leaves, terms = find_leaves([root], "predictor"), dict[tuple[JoinPath, IndexSpace], list[Term]]()
        for leaf in leaves:
            chain, template = self.translator.parents[leaf.value]
            term = Term(template, self.layout.slices[template], self._add_column(differentiate_expression(root, leaf)))
            terms.setdefault((chain, self.layout.spaces[template]), []).append(term)
        sides = tuple(Side(f"i{index}", *key, tuple(terms[key])) for index, key in enumerate(terms))
        # A product with 0 simplifies to 0, even where its other factor is NULL.
        is_null = remove_null_tests(apply_operator("is_null", root))
        offset = apply_operator("where", is_null, NULL, substitute_expressions(root, dict.fromkeys(leaves, ZERO)))
        return LinearForm(self.template, self._add_column(offset), sides, self.translator.columns)

    def _add_column(self, root: Expression) -> Expression:
        """Return a leaf with the value of `root`, which reads only columns."""
        self.check_expressions([root])
        if root.operands and root not in self._computed_columns:
            self._computed_columns[root] = make_column(len(columns := self.translator.columns))
            columns.append(LinearForm(self.template, ZERO, (), columns).build_source_sql(root))
        return self._computed_columns.get(root, root)

    def check_expressions(self, roots: Iterable[Expression]) -> None:
        """Raise `Unsupported` unless `roots` can be written in SQL."""
        for node in sort_subexpressions(roots):
            if node.operands and node.operator not in SQL_OPERATORS:
                raise Unsupported(f"{self.template} needs the function {node.operator}, which has no SQL form")
            if node.operator == "column" and not is_number_type(
                self.translator.types.infer_type(self.template, self.translator.columns[node.value])
            ):
                raise Unsupported(f"{self.template} combines a text with a hidden real")


def remove_null_tests(root: Expression) -> Expression:
    """Return `root` without tests of whether a latent is NULL, which it never is."""
    return expand_null_tests(root, set(find_leaves([root], "predictor")))


def build_stored_sql(root: Expression) -> SqlExpr:
    """Return `root` as SQL over a stored table with the alias t. Its predictor leaf is the column `predictor`."""
    return build_sql(
        root, lambda leaf: build.column(f"c{leaf.value}" if leaf.operator == "column" else "predictor", "t")
    )


def scale_sql(coefficient: Expression, value: SqlExpr) -> SqlExpr:
    return (
        value
        if coefficient.value == 1 and coefficient.is_constant
        else build.binary(exp.Mul, build_stored_sql(coefficient), value)
    )


def _slice_vectors(side: Side, vectors: FloatArray) -> dict[str, np.ndarray]:
    """Return the columns of a table with the rows of `vectors` that `side` reads: one for each term and vector."""
    columns: dict[str, np.ndarray] = {INDEX_COLUMN: np.arange(side.space.size, dtype=np.int32)}
    for term_index, term in enumerate(side.terms):
        columns |= {f"x{term_index}_{index}": values for index, values in enumerate(vectors[term.latents].T)}
    return columns


def build_side_joins(tables: Mapping[Side, SqlExpr]) -> list[exp.Join]:
    """Return the joins from a stored table to the table that `_slice_vectors` gave for each side."""
    return [
        build.join(
            table,
            f"{side.name}_values",
            build.equal(side.index_column, build.column(INDEX_COLUMN, f"{side.name}_values")),
        )
        for side, table in tables.items()
    ]


def build_side_value(side: Side, vector_index: int) -> SqlExpr:
    """Return the sum of the terms of `side` at one vector, over the joins of `load_vectors`."""
    return build.sum_of(
        scale_sql(term.coefficient, build.column(f"x{term_index}_{vector_index}", f"{side.name}_values"))
        for term_index, term in enumerate(side.terms)
    )


@contextmanager
def load_vectors(database: Database, sides: Sequence[Side], vectors: FloatArray) -> Iterator[list[exp.Join]]:
    """Expose the rows of `vectors` that `sides` read, and yield the joins to them."""
    with ExitStack() as stack:
        tables = {side: stack.enter_context(database.load_arrays(_slice_vectors(side, vectors))) for side in sides}
        yield build_side_joins(tables)
