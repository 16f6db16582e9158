"""Factors for the hierarchical plan, each covering all rows of a template's relation.

A factor has one cell for each combination of child and parent states. A cell is a log probability, either a constant
or a SQL expression.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, product
from typing import Any, assert_never

import numpy as np
from sqlglot import exp

from prmdb.engines.base import Unsupported
from prmdb.engines.hierarchical.shared_tables import IS_VALID_DISTRIBUTION_SQL, build_shared_table
from prmdb.errors import PrmdbError, translate_sql_errors
from prmdb.ground.aggregates.encoding import get_ranked_values
from prmdb.ir import cpd_evaluation
from prmdb.ir.domains import (
    INVALID_STATE,
    UNOBSERVED,
    build_state_index,
    build_state_literal,
    build_state_lookup,
    make_domain,
)
from prmdb.ir.graph import TemplateGraph, build_observed_state_index
from prmdb.ir.live_definitions import reads_live_definition
from prmdb.ir.state_fetching import factorize_states, fetch_exact_arrays
from prmdb.ir.templates import (
    MUST_SUM_TO_ONE,
    NEGATIVE_WEIGHT_TOLERANCE,
    SUM_TOLERANCE,
    UNNORMALIZED,
    AggregateCpd,
    ChildState,
    DeterministicCpd,
    DiscreteDomain,
    FactorTemplate,
    InterfaceCpd,
    ParametricCpd,
    ParentRef,
    StochasticCpd,
    StoppingCriteria,
    sort_topologically,
)
from prmdb.skeleton.column_types import get_collated_type
from prmdb.skeleton.rows import ColumnRef, build_target_exists, make_symbol, rebase_expression, select_from
from prmdb_sql import build, logspace
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import build_identity_key, resolve_collations
from prmdb_sql.logspace import LOG_ZERO, CellValue, ProjectionBuilder
from prmdb_sql.lookups import find_lookups

MAX_CELLS = 1024

# Adds an expression over columns to the inputs that define a relation's equivalence classes, and returns its column.
AddInput = Callable[[SqlExpr], SqlExpr]


def get_uncertain_parents(graph: TemplateGraph, template: FactorTemplate) -> list[ParentRef]:
    """Return the parents of `template` that are not fully observed. An input of `graph` has none."""
    return (
        []
        if template in graph.inputs
        else [parent for parent in template.parent_filters if parent.template not in graph.fully_observed]
    )


def _build_presence_condition(parent: ParentRef) -> SqlExpr | None:
    """Return the predicate that the variable of `parent` exists, or None if it always does."""
    conditions = [] if all(join.is_total for join in parent.chain) else [build_target_exists(parent.chain)]
    conditions += (
        [build.is_true(rebase_expression(parent.chain, parent.template.row_filter))]
        if parent.template.row_filter
        else []
    )
    return build.all_of(conditions) if conditions else None


def _get_constant(expression: SqlExpr) -> float | None:
    """Return the value of a numeric literal, or None for any other `expression`."""
    expression = expression.unnest()
    return float(expression.name) if isinstance(expression, exp.Literal) and not expression.is_string else None


def _normalize_weights(
    projections: ProjectionBuilder, weights: Sequence[SqlExpr], must_sum_to_one: bool
) -> tuple[list[CellValue], SqlExpr]:
    """Return the log probabilities that are proportional to `weights`, and the predicate that those are valid."""
    clamped_weights = (build.template("CASE WHEN $x < 0 THEN 0 ELSE $x END", x=weight) for weight in weights)
    total = projections.add_column(build.sum_of(clamped_weights))
    is_valid = build.template(
        "$total BETWEEN $low AND $high AND $least >= $floor",
        total=total,
        low=build.literal(1 - SUM_TOLERANCE if must_sum_to_one else math.ulp(0)),
        high=build.literal(1 + SUM_TOLERANCE if must_sum_to_one else sys.float_info.max),
        least=build.call("least", *weights),
        floor=build.literal(-NEGATIVE_WEIGHT_TOLERANCE),
    )
    log_total = projections.add_column(logspace.build_log(total))
    cells = (build.binary(exp.Sub, logspace.build_log(weight), log_total) for weight in weights)
    return list(map(projections.add_column, cells)), is_valid


class HierarchicalFactors:
    """Computes the domain of each template in `graph`, and builds its factor on request.

    Raises:
        Unsupported: A factor is too large, is recursive, or is invalid for some parent configuration.
    """

    def __init__(self, graph: TemplateGraph) -> None:
        self.graph = graph
        self.database = graph.skeleton.database
        self.domains = {template: make_domain(template.declared_states or ()) for template in graph.inputs}
        self._constant_tables: dict[FactorTemplate, np.ndarray] = {}
        self._shared_tables: dict[FactorTemplate, SqlExpr] = {}
        self._value_types: dict[FactorTemplate, str] = {}
        for (template,), _ in sort_topologically(list(graph.templates)):
            try:
                self._prepare_template(template)
            except cpd_evaluation.InvalidCpdError as error:
                raise Unsupported(f"in {template}, {error.problem} for some states of its parents") from None

    def _prepare_template(self, template: FactorTemplate) -> None:
        """Compute the domain of `template`, and its table if that is the same on every row."""
        if isinstance(template.cpd, AggregateCpd):
            term_domain, is_nullable = self.domains[template.cpd.term], template.cpd.empty_value is None
            values = (*get_ranked_values(term_domain, template.cpd.empty_value), *([None] if is_nullable else []))
            self.domains[template] = DiscreteDomain(values, term_domain.sql_type if is_nullable else "BOOLEAN")
            return
        parents = get_uncertain_parents(self.graph, template)
        shape = [len(self.domains[parent.template].values) for parent in parents]
        if math.prod(shape) > MAX_CELLS:
            raise Unsupported(f"{template} has too many parent configurations for one column per cell")
        state_indices = np.indices(shape).reshape(len(shape), math.prod(shape))
        by_parent = {
            parent: (self.domains[parent.template], indices)
            for parent, indices in zip(parents, state_indices, strict=True)
        }
        configurations = cpd_evaluation.ParentConfigurations(math.prod(shape), by_parent, {})
        is_shared = (
            not template.get_column_inputs()
            and len(parents) == len(template.parent_filters)
            and not any(map(_build_presence_condition, parents))
        )
        is_constant = is_shared and not reads_live_definition(self.graph.skeleton, template)
        match template.cpd:
            case InterfaceCpd():
                self._solve_interface(template, configurations)
            case StochasticCpd():
                self.domains[template] = make_domain(template.declared_states or ())
                if is_constant:
                    self._constant_tables[template] = cpd_evaluation.compute_log_probabilities(
                        self.database, template, configurations
                    ).T
                elif is_shared:
                    parent_domains = {parent: self.domains[parent.template] for parent in parents}
                    self._shared_tables[template] = build_shared_table(
                        template, {ChildState(): self.domains[template], **parent_domains}
                    )
            case DeterministicCpd() if is_constant:
                self.domains[template], results = cpd_evaluation.evaluate_deterministic_cpd(
                    self.database, template, configurations
                )
                self._constant_tables[template] = np.where(
                    np.arange(len(self.domains[template].values))[:, None] == results, 0, LOG_ZERO
                )
            case DeterministicCpd():
                self.domains[template] = self._fetch_domain(template)
            case ParametricCpd():
                raise Unsupported(f"{template} is real-valued")
            case _:
                assert_never(template.cpd)

    def _solve_interface(self, template: FactorTemplate, configurations: cpd_evaluation.ParentConfigurations) -> None:
        try:
            self.domains[template], log_probabilities, error_bound = cpd_evaluation.evaluate_interface_cpd(
                self.database, template, configurations, StoppingCriteria(math.inf)
            )
        except PrmdbError as error:
            raise Unsupported(f"for some inputs of {template}, {error.problem}") from None
        if error_bound.description:
            raise Unsupported(f"{template} is recursive, and its error bound depends on the number of instances")
        self._constant_tables[template] = log_probabilities.T

    def _fetch_domain(self, template: FactorTemplate) -> DiscreteDomain:
        """Return the domain of a deterministic `template`, by evaluating it on every distinct input in the data."""
        assert isinstance(template.cpd, DeterministicCpd)
        input_columns: dict[str, SqlExpr] = {}

        def add_input(expression: SqlExpr) -> SqlExpr:
            input_columns[name := f"i{len(input_columns)}"] = expression
            return build.column(name)

        results = [
            cpd_evaluation.substitute_symbols(template.cpd.components[0], substitutions)
            for substitutions in self._build_substitutions(template, add_input)
        ]
        selected = input_columns or {"one": build.literal(1)}
        inputs = select_from(template.relation, selected, template.row_filter, distinct=True)
        values = build.select({"value": build.call("unnest", build.array(results))}, inputs)
        with translate_sql_errors(template.location, "correct the expression", template.error_type):
            value_type = resolve_collations(self.database, values, self.database.get_column_types(values))["value"]
            cpd_evaluation.check_state_type(template, value_type)
            identity_key = build_identity_key(build.column("value"), value_type)
            columns = {"identity": identity_key} if identity_key else {}
            distinct_values = build.select(columns, values, star=True, distinct=True, limit=MAX_CELLS)
            arrays, _ = fetch_exact_arrays(self.database, distinct_values)
        self._value_types[template] = value_type
        domain = factorize_states(self.database, arrays["value"], value_type, template.state_order)[0]
        if not (known_states := template.declared_states or ((False, True) if value_type == "BOOLEAN" else None)):
            return domain if domain.values else domain._replace(values=(None,))
        return make_domain(known_states)._replace(values=(*known_states, *([None] if None in domain.values else [])))

    def _build_substitutions(self, template: FactorTemplate, add_input: AddInput) -> list[dict[Any, SqlExpr]]:
        """Return, for each parent configuration, the SQL for every symbol in the CPD of `template`."""
        column_inputs: dict[Any, SqlExpr] = {
            column_input: add_input(make_symbol(column_input)) for column_input in template.get_column_inputs()
        }
        for column_ref in (column_input for column_input in column_inputs if isinstance(column_input, ColumnRef)):
            # Rows whose inputs are equal but distinguishable must not share an equivalence class.
            if identity_key := build_identity_key(
                make_symbol(column_ref), get_collated_type(self.graph.skeleton, template.relation, column_ref)
            ):
                add_input(identity_key)
        parent_values = []
        for parent in template.parent_filters:
            domain = self.domains[parent.template]
            if parent.template in self.graph.fully_observed:
                state_index = rebase_expression(
                    parent.chain, build_observed_state_index(self.graph.skeleton, parent.template)
                )
                values = [build_state_lookup(domain, add_input(state_index))]
            else:
                values = [build_state_literal(value, domain.sql_type) for value in domain.values]
            is_present = (presence := _build_presence_condition(parent)) and add_input(presence)
            parent_values.append([build.case([(is_present, value)]) if is_present else value for value in values])
        return [
            column_inputs | dict(zip(template.parent_filters, values, strict=True))
            for values in product(*parent_values)
        ]

    def build_factor(
        self, template: FactorTemplate, projections: ProjectionBuilder, add_input: AddInput, include_evidence: bool
    ) -> tuple[list[CellValue], SqlExpr | None]:
        """Build the factor of `template`. Unless `include_evidence` is set, the caller must apply its evidence.

        Returns:
            cells: The log probabilities, ordered by child state and then by parent configuration.
            is_invalid: The predicate of the rows on which the CPD is not a valid distribution, or None.
        """
        domain, is_invalid = self.domains[template], None
        by_state: list[list[CellValue]]
        if template in self.graph.inputs:
            by_state = [[0.0] for _ in domain.values]
        elif template in self._constant_tables:
            by_state = self._constant_tables[template].tolist()
        elif template in self._shared_tables:
            shared_table = projections.add_column(self._shared_tables[template])
            count = math.prod(len(self.domains[parent.template].values) for parent in template.parent_filters)
            by_state = [
                [
                    build.call("list_extract", shared_table, build.literal(state_index * count + index + 1))
                    for index in range(count)
                ]
                for state_index in range(len(domain.values))
            ]
            is_invalid = build.is_null(shared_table)
        else:
            configurations = self._build_substitutions(template, add_input)
            if isinstance(template.cpd, StochasticCpd):
                weights = self._build_weights(template, configurations, projections)
                cells = map(
                    partial(self._build_stochastic_cells, template, projections), configurations, weights, strict=True
                )
            else:
                cells = map(partial(self._build_deterministic_cells, template, projections), configurations)
            columns, validity_conditions = zip(*cells, strict=True)
            by_state = [list(row) for row in zip(*columns, strict=True)]
            is_invalid = build.not_(build.is_true(build.all_of(validity_conditions)))
        if template.row_filter:
            # A row without the attribute is assigned the first state, which its children ignore.
            is_present = add_input(build.is_true(template.row_filter))
            is_invalid = is_invalid and build.all_of([is_present, is_invalid])
            by_state = [
                [
                    projections.add_column(
                        build.case(
                            [(is_present, logspace.to_expression(cell))],
                            logspace.to_expression(LOG_ZERO if state_index else 0.0),
                        )
                    )
                    for cell in row
                ]
                for state_index, row in enumerate(by_state)
            ]
        if include_evidence and (evidence_index := self.build_evidence_index(template)):
            evidence_column = add_input(evidence_index)
            for state_index, row in enumerate(by_state):
                is_consistent = build.any_of(
                    build.equal(evidence_column, build.literal(allowed_index))
                    for allowed_index in (state_index, UNOBSERVED)
                )
                evidence = projections.add_column(logspace.build_log_indicator(is_consistent))
                row[:] = [projections.add_cells([cell, evidence]) for cell in row]
        return [cell for row in by_state for cell in row], is_invalid

    def list_finite_inputs(self, template: FactorTemplate) -> list[tuple[SqlExpr, Sequence[bool | int]]] | None:
        """Return each input of the factor of `template` with its possible values, or None if its CPD varies by row."""
        if template not in self._constant_tables and template not in self.graph.inputs:
            return None
        inputs: list[tuple[SqlExpr, Sequence[bool | int]]] = []
        if template.row_filter:
            inputs.append((build.is_true(template.row_filter), (False, True)))
        if evidence_index := self.build_evidence_index(template):
            inputs.append((evidence_index, (INVALID_STATE, UNOBSERVED, *range(len(self.domains[template].values)))))
        return inputs

    def is_normalized_by_row(self, template: FactorTemplate) -> bool:
        """Return whether `template` has a stochastic CPD that varies by row, and sums to 1 wherever it is valid."""
        if not isinstance(template.cpd, StochasticCpd) or self.list_finite_inputs(template) is not None:
            return False
        return _get_constant(template.get_expressions()[1]) not in (None, UNNORMALIZED)

    def build_evidence_index(self, template: FactorTemplate) -> SqlExpr | None:
        """Return the SQL for the index of the observed state, or None if `template` has no observations."""
        if not template.observed_value:
            return None
        state_index = build_state_index(
            template.observed_value,
            self.graph.skeleton.infer_type(template.relation, template.observed_value),
            self.domains[template],
        )
        return (
            build.case([(template.row_filter, state_index)], build.literal(UNOBSERVED))
            if template.row_filter
            else state_index
        )

    def _build_weights(
        self, template: FactorTemplate, configurations: list[dict[Any, SqlExpr]], projections: ProjectionBuilder
    ) -> Iterator[tuple[SqlExpr, ...]]:
        """Return, for each of the parent `configurations`, a column with the weight of each state."""
        domain, weight = self.domains[template], template.get_expressions()[0]
        states = [{ChildState(): build_state_literal(value, domain.sql_type)} for value in domain.values]
        cells = [configuration | state for configuration in configurations for state in states]
        lookup_values = {
            id(lookup): projections.add_lookups(
                [cpd_evaluation.substitute_symbols(lookup, cell) for cell in cells],
                # Spark has no correlated aggregates, so its translation joins a pivot of the table instead.
                merge=not self.database.is_distributed,
            )
            for lookup in find_lookups(weight)
        }

        def build_weight(index: int) -> SqlExpr:
            resolved = build.rewrite_tree(
                weight, lambda node: lookup_values[id(node)][index] if id(node) in lookup_values else None
            )
            return projections.add_column(
                build.cast(cpd_evaluation.substitute_symbols(resolved, cells[index]), "DOUBLE")
            )

        return batched(map(build_weight, range(len(cells))), len(states), strict=True)

    def _build_stochastic_cells(
        self,
        template: FactorTemplate,
        projections: ProjectionBuilder,
        substitutions: dict[Any, SqlExpr],
        weights: Sequence[SqlExpr],
    ) -> tuple[list[CellValue], SqlExpr]:
        """Return the log probability of each state in one parent configuration, and the predicate that they are
        valid.
        """
        domain, (_, normalization, exponent) = self.domains[template], template.get_expressions()
        if _get_constant(exponent) == 0 and (mode := _get_constant(normalization)) not in (None, UNNORMALIZED):
            return _normalize_weights(projections, weights, must_sum_to_one=mode == MUST_SUM_TO_ONE)
        log_weights = []
        for value, weight in zip(domain.values, weights, strict=True):
            child_substitutions = substitutions | {ChildState(): build_state_literal(value, domain.sql_type)}
            log_weights.append(
                projections.add_cells(
                    [logspace.build_log(weight), cpd_evaluation.substitute_symbols(exponent, child_substitutions)]
                )
            )
        log_total, normalization = (
            logspace.to_expression(projections.compute_logsumexp(log_weights)[0]),
            projections.add_column(cpd_evaluation.substitute_symbols(normalization, substitutions)),
        )
        log_normalizer = projections.add_column(
            build.case([(build.equal(normalization, build.literal(UNNORMALIZED)), build.literal(0.0))], log_total)
        )
        limits = {"unit": MUST_SUM_TO_ONE, "slack": SUM_TOLERANCE}
        is_valid = build.template(
            IS_VALID_DISTRIBUTION_SQL,
            total=log_total,
            scaling=normalization,
            **{name: build.literal(limit) for name, limit in limits.items()},
        )
        range_conditions = [
            build.template(
                "$x >= $floor AND isfinite($x)", x=weight_column, floor=build.literal(-NEGATIVE_WEIGHT_TOLERANCE)
            )
            for weight_column in weights
        ]
        return [
            projections.add_formula("$x - $scale", x=log_weight, scale=log_normalizer) for log_weight in log_weights
        ], build.all_of([is_valid, *range_conditions])

    def _build_deterministic_cells(
        self, template: FactorTemplate, projections: ProjectionBuilder, substitutions: dict[Any, SqlExpr]
    ) -> tuple[list[CellValue], SqlExpr]:
        """Return the log indicator of each state in one parent configuration, and the predicate that one state
        matches.
        """
        domain = self.domains[template]
        value = projections.add_column(cpd_evaluation.substitute_symbols(template.get_expressions()[0], substitutions))
        value_index = projections.add_column(build_state_index(value, self._value_types[template], domain))
        state_indices = (UNOBSERVED if state is None else index for index, state in enumerate(domain.values))
        matches = [build.equal(value_index, build.literal(state_index)) for state_index in state_indices]
        return [projections.add_column(logspace.build_log_indicator(is_match)) for is_match in matches], build.any_of(
            matches
        )
