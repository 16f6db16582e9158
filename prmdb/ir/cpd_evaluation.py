"""Evaluates a template's CPD once for each configuration of its parents and column inputs.

Simple rules are evaluated in NumPy, and any others in the database.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import BoolArray, FloatArray, IntArray, factorize_keys, factorize_rows, logsumexp
from prmdb.errors import translate_sql_errors
from prmdb.ir.array_evaluation import ArrayInput, IndexedStates, evaluate_in_arrays
from prmdb.ir.array_types import TypedArray
from prmdb.ir.domains import (
    INVALID_STATE,
    build_state_index,
    build_state_lookup,
    has_custom_order,
    has_spelling_variants,
    make_domain,
)
from prmdb.ir.state_fetching import factorize_states, fetch_exact_arrays
from prmdb.ir.templates import (
    MUST_SUM_TO_ONE,
    NEGATIVE_WEIGHT_TOLERANCE,
    NORMALIZE,
    SUM_TOLERANCE,
    UNKNOWN_DOMAIN,
    UNNORMALIZED,
    ChildState,
    DeterministicCpd,
    DiscreteDomain,
    FactorErrorBound,
    FactorTemplate,
    InterfaceCpd,
    StoppingCriteria,
)
from prmdb.model.spec import format_state
from prmdb.skeleton.rows import get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import resolve_collations
from prmdb_sql.database import Database
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS, join_on_row_id
from prmdb_sql.types import is_nested

# The number of probabilities per statement. Each takes about 200 bytes, in DuckDB and NumPy together.
BATCH_SIZE = 2**18
# The number of probabilities per pass in NumPy. Larger temporary arrays miss the CPU cache, and cause page faults.
CACHE_BATCH_CELLS = 2**15
# NumPy evaluates every branch of a CASE in every cell, so beyond this many cells a statement can be faster.
MAX_ARRAY_CELLS = 2**14
# Rules with no more branches than this are faster in NumPy for any number of cells.
MAX_ARRAY_BRANCHES = 32
_EVALUATION_FIX = "correct its function or its types; a boolean needs a cast to be a number, as in x::INT"


class ParentConfigurations(NamedTuple):
    """The configurations of parent states and column inputs for which a CPD is evaluated.

    Attributes:
        size: The number of configurations.
        parents: For each parent, its domain and its state index in each configuration (-1 for NULL).
        column_inputs: For each column input of the CPD, the column of the row table that holds it.
        get_table: Returns the row table, which may take a statement.
        row_ids: For each configuration, the row of that table that supplies its column inputs.
        load_column: Returns the values of a column of that table by row id, or None if they stay in the database.
    """

    size: int
    parents: Mapping[Any, tuple[DiscreteDomain, IntArray]]
    column_inputs: Mapping[Any, SqlExpr]
    get_table: Callable[[], SqlExpr] | None = None
    row_ids: IntArray | None = None
    load_column: Callable[[str], IndexedStates | TypedArray | None] | None = None


class InvalidCpdError(Exception):
    """A CPD has an invalid value or distribution in some parent configurations. The caller maps those to rows.

    Attributes:
        is_invalid: Whether each configuration is invalid.
        describe_error: Returns the problem and the fix for the configuration with a given index.
        placeholder_table: The result of the evaluation, with valid placeholders in the invalid configurations.
    """

    def __init__(
        self, is_invalid: BoolArray, describe_error: Callable[[int], tuple[str, str]], placeholder_table: Any
    ) -> None:
        super().__init__()
        self.is_invalid, self.describe_error, self.placeholder_table = is_invalid, describe_error, placeholder_table
        self.problem, self.fix = describe_error(int(is_invalid.argmax()))


def substitute_symbols(expression: SqlExpr, substitutions: Mapping[Any, SqlExpr]) -> SqlExpr:
    """Return `expression` with each symbol that is a key of `substitutions` replaced by its value."""
    return build.rewrite_tree(expression, lambda part: substitutions.get(get_symbol(part)))


def _evaluate_without_statement(
    configurations: ParentConfigurations, columns: Mapping[str, SqlExpr], child_domain: DiscreteDomain | None = None
) -> tuple[dict[str, Any], dict[str, str]] | None:
    """Return the arrays and the SQL types of `columns`, or None if they need a statement.

    The last axis of each array is the configuration. With `child_domain`, `columns` are weights, and the first axis is
    the child's state: NumPy is slow along a short last axis.
    """
    shape = (len(child_domain.values), configurations.size) if child_domain else (configurations.size,)
    if not child_domain and configurations.size > MAX_ARRAY_CELLS:
        return None
    get_input = partial(load_array_input, configurations, child_domain)
    return evaluate_in_arrays(columns, get_input, shape, allow_rounding=child_domain is not None)


def load_array_input(
    configurations: ParentConfigurations, child_domain: DiscreteDomain | None, symbol: Any
) -> ArrayInput:
    """Return the values of `symbol` in `configurations`, or a column of `child_domain` for the child's state."""
    if child_domain and isinstance(symbol, ChildState):
        return child_domain, np.arange(len(child_domain.values))[:, None]
    if symbol in configurations.parents:
        return configurations.parents[symbol]
    if not isinstance(column := configurations.column_inputs.get(symbol), exp.Column):
        return column
    if not configurations.load_column or not (values := configurations.load_column(column.name)):
        return None
    if isinstance(values, TypedArray):
        return values._replace(data=values.data[configurations.row_ids])
    return values[0], values[1][configurations.row_ids]


def build_weight_columns(weight: SqlExpr, normalization: SqlExpr, exponent: SqlExpr) -> dict[str, SqlExpr]:
    """Return the expressions of a `StochasticCpd` in the order of the arguments of `write_log_probabilities`."""
    columns = {"weight": build.cast(weight, "DOUBLE"), "exponent": build.cast(exponent, "DOUBLE")}
    return columns | {"scaling": build.call("coalesce", normalization, build.literal(-1))}


def should_use_arrays(columns: Mapping[str, SqlExpr], cell_count: int) -> bool:
    """Return whether NumPy would evaluate `columns` in `cell_count` cells faster than a statement."""
    return cell_count <= MAX_ARRAY_CELLS or _count_branches(columns) <= MAX_ARRAY_BRANCHES


def _count_branches(columns: Mapping[str, SqlExpr]) -> int:
    return sum(isinstance(node, exp.If) for expression in columns.values() for node in expression.walk())


def _build_evaluation_query(
    database: Database, configurations: ParentConfigurations, columns: Mapping[str, SqlExpr]
) -> SqlExpr:
    """Return a query that evaluates `columns` in each configuration, whose index is in the result column `cell`."""
    arrays = {f"s{index}": state_indices for index, (_, state_indices) in enumerate(configurations.parents.values())}
    arrays |= {"cell": np.arange(configurations.size)} | (
        {} if configurations.row_ids is None else {ROW_ID_COLUMN: configurations.row_ids}
    )
    values = {
        f"s{index}": build_state_lookup(domain, build.column(f"s{index}"))
        for index, (domain, _) in enumerate(configurations.parents.values())
    }
    source = build.select(
        {name: values.get(name) or build.column(name) for name in arrays}, database.register_arrays(arrays)
    )
    substitutions = {
        **configurations.column_inputs,
        **{parent: build.column(f"s{index}", "cells") for index, parent in enumerate(configurations.parents)},
    }
    joins = []
    if configurations.get_table:
        joins.append(join_on_row_id(configurations.get_table(), ROW_TABLE_ALIAS, "cells"))
    selected = {name: substitute_symbols(expression, substitutions) for name, expression in columns.items()}
    return build.select({"cell": build.column("cell", "cells"), **selected}, source, "cells", joins=joins)


def scatter_column(indices: IntArray, column: Any) -> Any:
    """Return `column` with element i moved to `indices[i]`, since a query returns its rows in any order."""
    ordered = column.copy()
    ordered[indices] = column
    return ordered


def compute_log_probabilities(
    database: Database, template: FactorTemplate, configurations: ParentConfigurations
) -> FloatArray:
    """Evaluate a stochastic CPD to a matrix with one row per configuration and one column per state of `template`.

    Raises:
        InvalidCpdError: The weights are not a valid distribution in some configuration.
    """
    domain = make_domain(template.declared_states or ())
    log_probabilities, errors = np.empty((configurations.size, len(domain.values))), dict[int, InvalidCpdError]()
    is_invalid = np.zeros(configurations.size, bool)
    for batch, (weights, exponents, normalizations) in _iter_weight_batches(database, template, configurations, domain):
        is_null = np.ma.getmaskarray(weights) | np.ma.getmaskarray(exponents)
        weights, exponents = np.ma.filled(weights, np.nan), np.ma.filled(exponents, np.nan)
        try:
            with np.errstate(all="ignore"):
                log_probabilities[batch] = _normalize_weights(
                    weights, exponents, is_null, np.ma.getdata(normalizations)[:, 0], domain
                )
        except InvalidCpdError as error:
            errors[batch.start] = error
            log_probabilities[batch], is_invalid[batch] = error.placeholder_table, error.is_invalid

    def describe_error(index: int) -> tuple[str, str]:
        batch_start = max(start for start in errors if start <= index)
        return errors[batch_start].describe_error(index - batch_start)

    if errors:
        raise InvalidCpdError(is_invalid, describe_error, log_probabilities)
    return log_probabilities


def select_configurations(configurations: ParentConfigurations, indices: IntArray) -> ParentConfigurations:
    parents = {key: (domain, state_indices[indices]) for key, (domain, state_indices) in configurations.parents.items()}
    return configurations._replace(
        size=len(indices),
        parents=parents,
        row_ids=None if configurations.row_ids is None else configurations.row_ids[indices],
    )


def _iter_weight_batches(
    database: Database, template: FactorTemplate, configurations: ParentConfigurations, domain: DiscreteDomain
) -> Iterator[tuple[slice, list[Any]]]:
    """Yield slices of `configurations`, each with its weights, exponents and normalizations as masked matrices."""
    columns, start, state_count = build_weight_columns(*template.get_expressions()), 0, len(domain.values)
    use_arrays = should_use_arrays(columns, configurations.size * state_count)
    while True:
        batch_size = max(1, (CACHE_BATCH_CELLS if use_arrays else BATCH_SIZE) // state_count)
        batch = slice(start, min(start + batch_size, configurations.size))
        selected = select_configurations(configurations, np.arange(batch.start, batch.stop))
        if not use_arrays:
            with (
                translate_sql_errors(template.location, _EVALUATION_FIX, template.error_type),
                database.temp_table_scope(),
            ):
                matrices = _fetch_state_matrices(database, selected, columns, domain)
        elif evaluated := _evaluate_without_statement(selected, columns, domain):
            matrices = [array.T for array in evaluated[0].values()]
        else:
            use_arrays = False
            continue
        yield batch, matrices
        if (start := batch.stop) == configurations.size:
            return


def _fetch_state_matrices(
    database: Database, configurations: ParentConfigurations, columns: Mapping[str, SqlExpr], domain: DiscreteDomain
) -> list[Any]:
    """Return a matrix for each of `columns`, by configuration and by the child's state in `domain`."""
    state_count = len(domain.values)
    parents = {
        key: (parent_domain, np.repeat(state_indices, state_count))
        for key, (parent_domain, state_indices) in configurations.parents.items()
    }
    parents[ChildState()] = (domain, np.tile(np.arange(state_count), configurations.size))
    row_ids = None if configurations.row_ids is None else np.repeat(configurations.row_ids, state_count)
    expanded = configurations._replace(size=configurations.size * state_count, parents=parents, row_ids=row_ids)
    arrays = database.fetch_arrays(_build_evaluation_query(database, expanded, columns))
    return [scatter_column(arrays["cell"], arrays[name]).reshape(-1, state_count) for name in columns]


@np.errstate(all="ignore")
def write_log_probabilities(
    weights: FloatArray, exponents: FloatArray, normalizations: Any, output: FloatArray
) -> BoolArray:
    """Write the log probabilities for `weights * exp(exponents)` to `output`, and return which are invalid.

    The last two axes of `output` are the state and the configuration, and the other arguments broadcast to it.
    `normalizations` must not vary by state. The result has one element along the state's axis.
    """
    np.add(np.log(np.maximum(weights, 0)), exponents, out=output)
    if np.any(is_normalized := normalizations == NORMALIZE):
        output -= np.where(is_normalized, np.maximum(output.max(axis=-2, keepdims=True), -1e300), 0)
    totals = np.exp(output).sum(axis=-2, keepdims=True)
    output -= np.where(normalizations == UNNORMALIZED, 0, np.log(totals))
    is_invalid = ~np.isfinite(totals) | (totals <= 0)
    is_invalid |= np.atleast_2d(weights < -NEGATIVE_WEIGHT_TOLERANCE).any(axis=-2, keepdims=True)
    if np.any(must_sum_to_one := normalizations == MUST_SUM_TO_ONE):
        is_invalid |= must_sum_to_one & (abs(totals - 1) > SUM_TOLERANCE)
    return is_invalid


def _normalize_weights(
    weights: FloatArray, exponents: FloatArray, is_null: BoolArray, normalizations: IntArray, domain: DiscreteDomain
) -> FloatArray:
    """Return the log probabilities for `weights * exp(exponents)`, or raise `InvalidCpdError`."""
    log_probabilities = np.empty_like(weights)
    is_invalid = write_log_probabilities(weights.T, exponents.T, normalizations, log_probabilities.T)[0]
    if is_invalid.any():
        linear_weights, log_probabilities[is_invalid] = weights * np.exp(exponents), -np.log(weights.shape[1])
        raise InvalidCpdError(
            is_invalid,
            lambda index: _describe_invalid_weights(
                linear_weights[index], is_null[index], int(normalizations[index]), domain
            ),
            log_probabilities,
        )
    return log_probabilities


def _describe_invalid_weights(
    weights: FloatArray, is_null: BoolArray, normalization: int, domain: DiscreteDomain
) -> tuple[str, str]:
    """Return the problem and the fix for the invalid `weights` of one configuration."""
    if normalization < 0:
        return "no case applies", "add a case for it, or end the list with `- else:`"
    if is_null.any():
        return "a probability is NULL", "handle the NULL with coalesce() or a separate case"
    if domain.sql_type == "BOOLEAN" and normalization == MUST_SUM_TO_ONE and not 0 <= weights[1] <= 1:
        return f"the probability is {weights[1]:.10g}", "keep it between 0 and 1"
    noun = "probability" if normalization == MUST_SUM_TO_ONE else "weight"
    for state, weight in zip(domain.values, weights, strict=True):
        if not -NEGATIVE_WEIGHT_TOLERANCE <= weight < np.inf:
            return (
                f"the {noun} of {format_state(state)} is {weight:.10g}",
                "make it a finite number, zero or more (cuts must ascend)",
            )
    if normalization == MUST_SUM_TO_ONE:
        return f"the probabilities sum to {weights.sum():.10g}", "make them sum to 1, or write them as `weights`"
    return "every weight is 0", "give at least one state a weight above 0"


def evaluate_interface_cpd(
    database: Database,
    template: FactorTemplate,
    configurations: ParentConfigurations,
    stopping_criteria: StoppingCriteria,
) -> tuple[DiscreteDomain, FloatArray, FactorErrorBound]:
    """Evaluate the CPD of one output of a generic instance, solving its class once for each distinct input.

    Returns:
        The output's domain, its log probabilities with one row per configuration, and their error bound.
    """
    cpd = template.cpd
    assert isinstance(cpd, InterfaceCpd)
    if not configurations.size:
        return (
            make_domain(template.declared_states) if template.declared_states else UNKNOWN_DOMAIN,
            np.zeros((0, 1)),
            FactorErrorBound(),
        )
    input_parents = {
        key: parent_states
        for key, parent_states in configurations.parents.items()
        if key not in cpd.previous_outputs.values()
    }
    representatives, configuration_codes = factorize_rows(
        [state_indices + 1 for _, state_indices in input_parents.values()], configurations.size
    )
    distinct = ParentConfigurations(
        len(representatives),
        {key: (domain, state_indices[representatives]) for key, (domain, state_indices) in input_parents.items()},
        {},
    )
    components = _evaluate_components(database, template, cpd.inputs, distinct)
    representatives, input_codes = factorize_rows([state_indices for _, state_indices in components], distinct.size)
    inputs = (
        np.array([state_indices[representatives] for _, state_indices in components], np.int64)
        .reshape(len(components), len(representatives))
        .T
    )
    joint = cpd.solve(tuple(domain for domain, _ in components), inputs, stopping_criteria)
    previous_states = {
        axis: configurations.parents[parent][1]
        for axis, parent in cpd.previous_outputs.items()
        if parent in configurations.parents
    }
    kept_axes = [*previous_states, cpd.axis]
    summed_axes = [joint_axis for joint_axis in range(len(joint.domains)) if joint_axis not in kept_axes]
    log_probabilities = joint.log_probabilities.transpose(
        0, *(joint_axis + 1 for joint_axis in (*kept_axes, *summed_axes))
    )
    log_probabilities = (
        logsumexp(log_probabilities.reshape(*log_probabilities.shape[: len(kept_axes) + 1], -1))[..., 0]
        if summed_axes
        else log_probabilities
    )
    if previous_states:
        # A configuration of previous outputs that has probability 0 still needs a distribution. Use a state that is
        # possible anyway, so that the support does not grow.
        totals = logsumexp(log_probabilities)
        log_probabilities = log_probabilities - np.where(totals == -np.inf, 0, totals)
        log_probabilities[
            totals[..., 0] == -np.inf, log_probabilities.reshape(-1, log_probabilities.shape[-1]).max(axis=0).argmax()
        ] = 0
    return (
        joint.domains[cpd.axis],
        log_probabilities[(input_codes[configuration_codes], *previous_states.values())],
        joint.error_bound,
    )


def evaluate_deterministic_cpd(
    database: Database, template: FactorTemplate, configurations: ParentConfigurations
) -> tuple[DiscreteDomain, IntArray]:
    """Return the domain of a deterministic `template`, and the index of its state in each configuration.

    Raises:
        InvalidCpdError: A value is not among the declared states.
    """
    assert isinstance(template.cpd, DeterministicCpd)
    if template.declared_states:
        with translate_sql_errors(template.location, _EVALUATION_FIX, template.error_type):
            return _match_declared_states(database, template, configurations)
    components = _evaluate_components(database, template, template.cpd, configurations)
    if len(components) == 1:
        # A bare NULL comes back as an integer, which would not mix with the texts of another branch.
        # A template that can be published needs a concrete type.
        (domain, results), integer_null_domain = components[0], UNKNOWN_DOMAIN._replace(sql_type="INTEGER")
        return (
            (UNKNOWN_DOMAIN if template.is_internal else integer_null_domain)
            if domain in (UNKNOWN_DOMAIN, integer_null_domain)
            else domain
        ), results
    representatives, results = factorize_rows([state_indices for _, state_indices in components], configurations.size)
    tuples = zip(
        *(
            [domain.values[state_index] for state_index in state_indices[representatives]]
            for domain, state_indices in components
        ),
        strict=True,
    )
    return DiscreteDomain(tuple(tuples), "TUPLE"), results


def _evaluate_components(
    database: Database, template: FactorTemplate, cpd: DeterministicCpd, configurations: ParentConfigurations
) -> list[tuple[DiscreteDomain, IntArray]]:
    """Return the domain and state indices of each component of `cpd`. One that just copies a parent needs no query."""
    orders = {f"v{index}": order for index, order in enumerate(cpd.state_orders)}
    columns, components = dict(zip(orders, cpd.components, strict=True)), {}
    for name, expression in columns.items():
        if get_symbol(expression) in configurations.parents and not has_custom_order(orders[name]):
            domain, state_indices = configurations.parents[get_symbol(expression)]
            all_values = (*(state for state in domain.values if state is not None), None)
            representatives, results = factorize_keys(
                state_indices := np.where(state_indices < 0, len(all_values) - 1, state_indices)
            )
            components[name] = (
                domain._replace(values=tuple(all_values[index] for index in state_indices[representatives])),
                results,
            )
    if computed := {name: expression for name, expression in columns.items() if name not in components}:
        if evaluated := _evaluate_without_statement(configurations, computed):
            arrays, types = evaluated
        else:
            with translate_sql_errors(template.location, _EVALUATION_FIX, template.error_type):
                query = _build_evaluation_query(database, configurations, computed)
                arrays, types = fetch_exact_arrays(database, query)
                # A value with an order is a declared state, which has no collation.
                types |= resolve_collations(
                    database, query, {name: types[name] for name in computed if not orders[name]}
                )
            arrays = {name: scatter_column(arrays["cell"], arrays[name]) for name in computed}
    for name in computed:
        check_state_type(template, types[name])
        components[name] = factorize_states(database, arrays[name], types[name], orders[name])
    return [components[name] for name in columns]


def check_state_type(template: FactorTemplate, sql_type: str) -> None:
    """Raise unless values of `sql_type` can be states of `template`."""
    if is_nested(sql_type) or sql_type == "VARIANT":
        problem = f"its value is a {sql_type}, and a state is a single value"
        fix = "select an element or cast it; write a joint distribution as (a, b), with nothing around it"
        raise template.error_type(template.location, problem, fix)


def _match_declared_states(
    database: Database, template: FactorTemplate, configurations: ParentConfigurations
) -> tuple[DiscreteDomain, IntArray]:
    """Return the domain of `template`, and the index in it of its value in each configuration."""
    domain, columns = make_domain(template.declared_states or ()), {"v0": template.get_expressions()[0]}
    if typed := _evaluate_without_statement(configurations, columns):
        index = build_state_index(build.parenthesize(columns["v0"]), typed[1]["v0"], domain)
        matched = _evaluate_without_statement(configurations, {"index": index})
        # The statement below describes an invalid value.
        if matched and INVALID_STATE not in (results := matched[0]["index"].data):
            return _append_null_state(domain, results.astype(np.int64))
    query, value = _build_evaluation_query(database, configurations, columns), build.column("v0")
    types = database.get_column_types(query)
    if has_spelling_variants(domain.values):
        types = resolve_collations(database, query, types)
    state_index = build_state_index(value, types["v0"], domain)
    arrays = database.fetch_arrays(build.select({"cell": build.column("cell"), "position": state_index}, query))
    results = scatter_column(arrays["cell"], arrays["position"]).astype(np.int64)
    is_invalid = results == INVALID_STATE
    results[is_invalid] = 0
    domain, results = _append_null_state(domain, results)

    def describe_error(index: int) -> tuple[str, str]:
        is_match = build.equal(build.column("cell"), build.literal(index))
        ((text,),) = database.fetch_rows(build.select({"text": build.cast(value, "VARCHAR")}, query, where=is_match))
        if template.is_query_evidence:
            return f"it is {text}, not true or false", "write a condition, as in X = state"
        return f"its value {text} is not one of its states", "add it to `states`, or change `value`"

    if is_invalid.any():
        raise InvalidCpdError(is_invalid, describe_error, (domain, results))
    return domain, results


def _append_null_state(domain: DiscreteDomain, state_indices: IntArray) -> tuple[DiscreteDomain, IntArray]:
    """Return `domain` and `state_indices`, with NULL as a last state if any index is negative."""
    if not (is_null := state_indices < 0).any():
        return domain, state_indices
    return domain._replace(values=(*domain.values, None)), np.where(is_null, len(domain.values), state_indices)
