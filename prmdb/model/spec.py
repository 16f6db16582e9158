"""Immutable representation of a parsed model file.

`name` fields keep the user's spelling, and mappings by name have lower-case keys. `location` fields give the file,
line and member for error messages.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import MAX_PREC, Context, Decimal
from pathlib import Path
from typing import Any, NamedTuple

from prmdb_sql.build import SqlExpr

_EXACT_DECIMAL_CONTEXT = Context(prec=MAX_PREC)

# Values of a parent that agree to this many decimals are one row of its fitted table.
KEY_DECIMALS = 9

State = bool | int | Decimal | str
CellValue = bool | int | Decimal | str | None
# A class's name and an attribute's, in lower case.
AttributeName = tuple[str, str]


class NameSegment(NamedTuple):
    """One segment of a dotted name. `Game[2026, 3]` has the name `Game` and the key `("2026", "3")`."""

    name: str
    key: tuple[str, ...] | None = None


NameChain = tuple[NameSegment, ...]


class ParsedExpression(NamedTuple):
    """A scalar SQL expression. Each name in `tree` is a placeholder, which `chains` maps to its dotted name."""

    tree: SqlExpr
    chains: Mapping[str, NameChain]
    text: str
    location: str


class BernoulliSpec(NamedTuple):
    """A boolean distribution, given by the probability of `true`."""

    probability: ParsedExpression


class CategoricalSpec(NamedTuple):
    """A probability for each listed state, or an unnormalized weight if `is_weights`."""

    values: Mapping[State, ParsedExpression]
    is_weights: bool
    location: str


class WeightFunctionSpec(NamedTuple):
    """One expression that gives the unnormalized weight of every state, which it reads as `state`."""

    weight: ParsedExpression


class OrderedLogitSpec(NamedTuple):
    """An ordered logit distribution, with one cut point between each state and the next."""

    score: ParsedExpression
    cuts: tuple[ParsedExpression, ...]


class PoissonSpec(NamedTuple):
    """A Poisson distribution over the states 0 to n."""

    rate: ParsedExpression


class LogitSpec(NamedTuple):
    """A boolean distribution, given by the log odds of `true`."""

    log_odds: ParsedExpression


class ParametricSpec(NamedTuple):
    """A distribution of a real or of a count with no top state. `family` is its first key, such as `normal`."""

    family: str
    arguments: tuple[ParsedExpression, ...]


class StoredCptSpec(NamedTuple):
    """A conditional probability table in the database. `on` maps its columns to the expressions that select rows."""

    table: str
    on: Mapping[str, ParsedExpression]
    location: str


class FittedCptSpec(NamedTuple):
    """A large table that `learn` fitted. Each of `rows` has the values of `parents`, then each state's probability.

    `default` has the probabilities for any other values.
    """

    parents: tuple[ParsedExpression, ...]
    rows: list[list[Any]]
    default: list[float]


DistributionSpec = (
    BernoulliSpec
    | CategoricalSpec
    | WeightFunctionSpec
    | OrderedLogitSpec
    | PoissonSpec
    | LogitSpec
    | ParametricSpec
    | StoredCptSpec
    | FittedCptSpec
)


class DistributionCase(NamedTuple):
    """One branch of an attribute's `p`. A `condition` of None is always true."""

    condition: ParsedExpression | None
    distribution: DistributionSpec


class SmoothAxis(NamedTuple):
    """The ascending knots of the number or date `text` in a fitted term. A date is in seconds since 1970."""

    text: str
    knots: tuple[float, ...]
    has_null: bool
    is_date: bool


@dataclass(frozen=True, eq=False)
class TermEffects:
    """The fitted effects of a regression's term.

    Attributes:
        levels: The combinations of values of the variables `level_texts`, as texts. It is `[()]` if there is none.
        effects: An array with an axis for `levels`, one for each of `smooths` and one for the outputs. A smooth's axis
            has its knots, and then NULL if it `has_null`.
    """

    level_texts: tuple[str, ...]
    levels: Sequence[tuple[str | None, ...]]
    smooths: tuple[SmoothAxis, ...]
    effects: Any

    @property
    def texts(self) -> tuple[str, ...]:
        return *self.level_texts, *(axis.text for axis in self.smooths)


class Coefficients(NamedTuple):
    """A fitted regression. It has an output for each of three or more `states`, and otherwise one output.

    `states` is empty for a boolean or a real, and only a real has an `sd`. A real may also have `variance`, whose
    intercept and terms add up to the variance of the fitted mean on a row.
    """

    states: tuple[str, ...]
    intercepts: list[float]
    sd: float | None
    terms: list[TermEffects]
    variance: Coefficients | None = None


class RegressionSpec(NamedTuple):
    """An attribute's `regression`. Each of `terms` lists texts of `variables`, and includes those that it implies.

    If `is_marked`, it is compiled with placeholders for coefficients that are yet to be fitted.
    """

    variables: Mapping[str, ParsedExpression]
    terms: tuple[tuple[str, ...], ...]
    coefficients: Coefficients | None
    is_marked: bool = False


class AttributeSpec(NamedTuple):
    """An attribute declaration.

    `states` is None only if `is_real`, or for a `value` that declares none. `is_real` is also true of a count with no
    top state. An attribute with no `value`, `cases`, `parents` or `regression` is an input.
    `reads_own_column` is true if `observed` is not declared, so that observations come from the column of the same
    name. `is_replacement` is true if it changes the states of an inherited private attribute, and so is a new variable.
    """

    name: str
    location: str
    states: tuple[State, ...] | None
    observed: ParsedExpression | None
    reads_own_column: bool
    value: ParsedExpression | None
    cases: tuple[DistributionCase, ...]
    is_private: bool
    parents: tuple[ParsedExpression, ...] | None = None
    is_real: bool = False
    regression: RegressionSpec | None = None
    is_replacement: bool = False


class GenericFill(NamedTuple):
    """Fills a reference with a new generic instance of its target class, or of `subclass`."""

    subclass: str | None = None


class ChainFill(NamedTuple):
    """Fills a reference with the instance that `chain` resolves to."""

    chain: ParsedExpression


class AmongFill(NamedTuple):
    """Fills a reference with a random choice from `candidates`, in proportion to `weight` (reference uncertainty)."""

    candidates: ParsedExpression
    weight: ParsedExpression | None
    is_distinct: bool


class FillCase(NamedTuple):
    """One branch of a reference's `fill`. A `condition` of None is always true, and a `fill` of None means `none`."""

    condition: ParsedExpression | None
    fill: GenericFill | ChainFill | AmongFill | None


class ReferenceSpec(NamedTuple):
    """A reference declaration.

    `to` names the target class, and `via` the foreign key columns, which may not be NULL unless there are `fills`.
    `filler_count` is the YAML key `count`.
    """

    name: str
    location: str
    to: str
    via: tuple[str, ...]
    inverse: str | None
    fills: tuple[FillCase, ...]
    is_private: bool
    filler_count: ParsedExpression | None = None
    bind: Mapping[str, ParsedExpression] = {}


class ClassSpec(NamedTuple):
    """A class declaration. At most one of the row sources `table`, `sql` and `rows` is set."""

    name: str
    location: str
    table: str | None
    sql: SqlExpr | None
    rows: tuple[Mapping[str, CellValue], ...] | None
    key: tuple[str, ...] | None
    extends: str | None
    where: ParsedExpression | None
    references: Mapping[str, ReferenceSpec]
    attributes: Mapping[str, AttributeSpec]
    frequency: ParsedExpression | None = None

    @property
    def has_row_source(self) -> bool:
        return self.table is not None or self.sql is not None or self.rows is not None


class KeptAttribute(NamedTuple):
    """An item of `backtest: {keep: …}`. `text` is `Class.attribute` or `Class.*`."""

    text: str
    location: str


class ModelSpec(NamedTuple):
    """A parsed model file. `text` is its source, with any database password removed.

    `origin_digest` tells apart the models that exist only in memory, whose `path` is no file. It is empty for others.
    """

    path: Path
    text: str
    database: Path | str | None
    parameters: Mapping[str, int | float]
    classes: Mapping[str, ClassSpec]
    encoding: str | None = None
    backtest_keep: tuple[KeptAttribute, ...] = ()
    origin_digest: str = ""

    @property
    def identity_path(self) -> Path:
        """The path by which published results record their model."""
        return self.path.with_name(f"{self.path.name}.{self.origin_digest}") if self.origin_digest else self.path

    def find_real_attribute(self) -> AttributeSpec | None:
        attributes = (attribute for spec in self.classes.values() for attribute in spec.attributes.values())
        return next((attribute for attribute in attributes if attribute.is_real), None)


def iter_expressions(spec: object) -> Iterator[ParsedExpression]:
    """Yield every expression in `spec`, which may be any part of a model."""
    if isinstance(spec, ParsedExpression):
        yield spec
    elif isinstance(spec, tuple | Mapping):
        for child in spec.values() if isinstance(spec, Mapping) else spec:
            yield from iter_expressions(child)


def format_term(texts: Sequence[str]) -> str:
    """Format a regression's term as a model file writes it."""
    return f"[{', '.join(texts)}]" if texts[1:] else texts[0]


def format_state(state: CellValue | float) -> str:
    """Format `state` as it appears in results: `true`, `A`, `3`, `2.5`, `NULL`."""
    if state is None:
        return "NULL"
    if isinstance(state, bool):
        return "true" if state else "false"
    if isinstance(state, float):
        return f"{state + 0.0:.15g}"
    return (
        f"{_EXACT_DECIMAL_CONTEXT.plus(_EXACT_DECIMAL_CONTEXT.normalize(state)):f}"
        if isinstance(state, Decimal)
        else str(state)
    )
