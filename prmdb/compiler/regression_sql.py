"""Builds the SQL for a fitted regression's linear predictors.

What a term reads from plain columns is one join to a constant table, so the cost is linear in the rows whatever the
number of levels. What it reads from random variables is a CASE or a sum of ramps, which every engine can evaluate.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise, product

import numpy as np
from sqlglot import exp

from prmdb.compiler.inline_tables import build_inline_table, build_level_key, format_level_key
from prmdb.compiler.instances import is_uncertain
from prmdb.model.spec import Coefficients, SmoothAxis, TermEffects
from prmdb.skeleton.rows import ColumnRef, LazyPredicate, ManyToOneJoin, Relation, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

type _Levels = Sequence[tuple[str | None, ...]]


def build_smooth_value(value: SqlExpr, is_date: bool) -> SqlExpr:
    """Build the plain `value` as a DOUBLE in which NaN is NULL. A date or a timestamp is its seconds since 1970."""
    if is_date:
        return build.call("epoch", build.cast(value, "TIMESTAMP"))
    return build.call("nullif", build.cast(value, "DOUBLE"), build.literal(float("nan")))


def build_predictors(coefficients: Coefficients, values: Mapping[str, SqlExpr], relation: Relation) -> list[SqlExpr]:
    """Return the linear predictor of each output on the rows of `relation`. `values` has each variable by its text."""
    plain_terms, uncertain_terms = list[_TermBuilder](), list[_TermBuilder]()
    for term in coefficients.terms:
        builder = _TermBuilder(term, values, relation)
        (uncertain_terms if builder.is_uncertain else plain_terms).append(builder)
    predictors = []
    for output, intercept in enumerate(coefficients.intercepts):
        parts = [term.add_plain_effects(term.effects[0, ..., output]) for term in plain_terms]
        plain_sum = [_defer_sum(parts)] if parts else []
        uncertain_parts = [term.build_uncertain_effect(output) for term in uncertain_terms]
        predictors.append(build.sum_of([build.literal(intercept), *plain_sum, *uncertain_parts]))
    return predictors


def build_predictive_sd(coefficients: Coefficients, values: Mapping[str, SqlExpr], relation: Relation) -> SqlExpr:
    """Return the sd of a real around its predictor: that of the residual, with the variance of the fitted mean."""
    assert coefficients.sd
    if not (variance := coefficients.variance):
        return build.literal(coefficients.sd)
    # An sd that read a random variable would make a linear normal model nonlinear, so such a term adds a constant.
    uncertain_terms = [term for term in variance.terms if any(is_uncertain(values[text]) for text in term.texts)]
    plain_part = variance._replace(
        intercepts=[variance.intercepts[0] + sum(float(np.median(term.effects)) for term in uncertain_terms)],
        terms=[term for term in variance.terms if term not in uncertain_terms],
    )
    mean_variance = build.call("greatest", *build_predictors(plain_part, values, relation), build.literal(0.0))
    return build.call("sqrt", build.sum_of([build.literal(coefficients.sd**2), mean_variance]))


def _defer_sum(parts: Sequence[Callable[[], SqlExpr]]) -> SqlExpr:
    """Return the sum of `parts` as one symbol, so that a CPD has one column input for all that they read."""
    return make_symbol(LazyPredicate((), cache(lambda: build.sum_of(build_part() for build_part in parts))))


def _clamp_value(value: SqlExpr, low: float, high: float) -> SqlExpr:
    """Build `value` limited to the range from `low` to `high`. NULL becomes `low`."""
    return build.call("least", build.call("greatest", value, build.literal(low)), build.literal(high))


def _factorize_levels(levels: _Levels, columns: Sequence[int]) -> tuple[_Levels, list[int]]:
    """Return the distinct values of `levels` in `columns`, and the index among those of each level."""
    indices: dict[tuple[str | None, ...], int] = {}
    codes = [indices.setdefault(tuple(level[column] for column in columns), len(indices)) for level in levels]
    return list(indices), codes


class _TermBuilder:
    """Builds the SQL of one term.

    `effects` has these axes: the levels of the uncertain variables, each uncertain smooth, the levels of the plain
    variables, each plain smooth, and the outputs. A smooth's axis has its knots, at least two, and then NULL.
    """

    def __init__(self, term: TermEffects, values: Mapping[str, SqlExpr], relation: Relation) -> None:
        self._values, self._relation = values, relation
        effects, axes = term.effects, list(term.smooths)
        for index, axis in enumerate(axes):
            knot_count = len(axis.knots)
            if knot_count < 2:
                axes[index] = axis._replace(knots=(0.0, 1.0))
            # The index -1 selects the zeros that are appended.
            knot_indices = range(knot_count) if knot_count > 1 else [knot_count - 1] * 2
            padded = np.insert(effects, effects.shape[index + 1], 0, axis=index + 1)
            effects = padded.take([*knot_indices, knot_count if axis.has_null else -1], axis=index + 1)
        uncertain = {text for text in term.texts if is_uncertain(values[text])}
        self.is_uncertain = bool(uncertain)
        self._uncertain_texts = [text for text in term.level_texts if text in uncertain]
        self._plain_texts = [text for text in term.level_texts if text not in uncertain]
        self._uncertain_axes = [axis for axis in axes if axis.text in uncertain]
        self._plain_axes = [axis for axis in axes if axis.text not in uncertain]
        (self._uncertain_levels, uncertain_codes), (self._plain_levels, plain_codes) = (
            _factorize_levels(term.levels, list(map(term.level_texts.index, texts)))
            for texts in (self._uncertain_texts, self._plain_texts)
        )
        grid = np.zeros((len(self._uncertain_levels), len(self._plain_levels), *effects.shape[1:]))
        grid[uncertain_codes, plain_codes] = effects
        uncertain_order, plain_order = (
            [2 + axes.index(axis) for axis in group] for group in (self._uncertain_axes, self._plain_axes)
        )
        self.effects = grid.transpose(0, *uncertain_order, 1, *plain_order, -1)
        self._columns: dict[str, Sequence[float]] = {}

    def build_uncertain_effect(self, output: int) -> SqlExpr:
        effects = [
            self._build_ramps(level_effects[..., output], self._uncertain_axes) for level_effects in self.effects
        ]
        if not self._uncertain_texts:
            return effects[0]
        values = [self._values[text] for text in self._uncertain_texts]
        conditions = (
            build.all_of(
                build.is_null(value) if text is None else build.equal(build.cast(value, "VARCHAR"), build.literal(text))
                for value, text in zip(values, level, strict=True)
            )
            for level in self._uncertain_levels
        )
        return build.case(zip(conditions, effects, strict=True), build.literal(0.0))

    def _build_ramps(self, effects: np.ndarray, axes: Sequence[SmoothAxis]) -> SqlExpr:
        """Build the interpolation of `effects` over its leading `axes`, as a sum of one ramp for each pair of knots."""
        if not axes:
            if self._plain_texts or self._plain_axes:
                return _defer_sum([self.add_plain_effects(effects)])
            return build.literal(float(effects[0]))
        value, knots = build.cast(self._values[axes[0].text], "DOUBLE"), axes[0].knots
        parts = [self._build_ramps(effects[0], axes[1:])]
        for index, (low, high) in enumerate(pairwise(knots)):
            slope = self._build_ramps((effects[index + 1] - effects[index]) / (high - low), axes[1:])
            distance = build.binary(exp.Sub, _clamp_value(value, low, high), build.literal(low))
            parts.append(build.binary(exp.Mul, slope, distance))
        return build.case([(build.is_null(value), self._build_ramps(effects[-1], axes[1:]))], build.sum_of(parts))

    def add_plain_effects(self, effects: np.ndarray) -> Callable[[], SqlExpr]:
        """Add `effects`, over the plain axes, to the term's table. Return the builder of their interpolation.

        The table has a row for each level and each segment between two knots, with a multilinear polynomial's
        coefficients. No builder may be called before the last effects are added.
        """
        names = []
        for powers in product((0, 1), repeat=len(self._plain_axes)):
            coefficients = effects
            for index, (axis, power) in enumerate(zip(self._plain_axes, powers, strict=True), 1):
                values = np.moveaxis(coefficients, index, -1)
                segments = np.diff(values[..., :-1]) / np.diff(axis.knots) if power else values[..., :-2]
                null_segment = values[..., -1:] * (1 - power)
                coefficients = np.moveaxis(np.concatenate([segments, null_segment], axis=-1), -1, index)
            names.append(name := f"effect{len(self._columns)}")
            self._columns[name] = coefficients.ravel().tolist()
        return partial(self._build_polynomial, names)

    def _build_polynomial(self, names: Sequence[str]) -> SqlExpr:
        def read_column(name: str) -> SqlExpr:
            return make_symbol(ColumnRef((self._join,), name))

        parts = list(map(read_column, names))
        for index, axis in reversed(list(enumerate(self._plain_axes))):
            value = _clamp_value(self._build_plain_value(axis), axis.knots[0], axis.knots[-1])
            distance = build.binary(exp.Sub, value, read_column(f"knot{index}"))
            parts = [
                build.sum_of([constant, build.binary(exp.Mul, slope, distance)])
                for constant, slope in zip(parts[::2], parts[1::2], strict=True)
            ]
        return build.call("coalesce", parts[0], build.literal(0.0))

    def _build_plain_value(self, axis: SmoothAxis) -> SqlExpr:
        return build_smooth_value(self._values[axis.text], axis.is_date)

    def _build_segment_knot(self, axis: SmoothAxis) -> SqlExpr:
        """Build the first knot of the segment that the value is in. The last knot stands for NULL."""
        value, knots = self._build_plain_value(axis), list(map(build.literal, axis.knots))
        branches = [(build.binary(exp.LT, value, high), low) for low, high in pairwise(knots[:-1])]
        return build.case([(build.is_null(value), knots[-1]), *branches], knots[-2])

    @cached_property
    def _join(self) -> ManyToOneJoin:
        shape = len(self._plain_levels), *(len(axis.knots) for axis in self._plain_axes)
        level_indices, *knot_indices = np.indices(shape).reshape(len(shape), -1).tolist()
        texts = {
            f"level{column}": [format_level_key(self._plain_levels[index][column]) for index in level_indices]
            for column in range(len(self._plain_texts))
        }
        knots = {
            f"knot{column}": [axis.knots[index] for index in indices]
            for column, (axis, indices) in enumerate(zip(self._plain_axes, knot_indices, strict=True))
        }
        column_types = dict.fromkeys(texts, "VARCHAR") | dict.fromkeys([*knots, *self._columns], "DOUBLE")
        table = Relation("effects", build_inline_table(texts, knots | self._columns), column_types, (*texts, *knots))
        source_keys = (
            *(build_level_key(self._values[text]) for text in self._plain_texts),
            *map(self._build_segment_knot, self._plain_axes),
        )
        return ManyToOneJoin("effects", self._relation, table, source_keys, table.build_key_columns(), is_partial=True)
