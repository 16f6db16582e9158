"""The observations that are d-connected to a target, and their retraction from the query."""

from collections.abc import Iterator

import numpy as np

from prmdb.arrays import IntArray, IntColumnsBuilder, compute_unique, concat_ints
from prmdb.compiler.query import CompiledQuery
from prmdb.explain.active_trails import ActiveTrails
from prmdb.explain.context import select_rows
from prmdb.ground.grounder import Grounding
from prmdb.ground.tables import find_domain_indices
from prmdb.ir.domains import build_state_index, format_state
from prmdb.ir.edits import retract_all_evidence, retract_evidence
from prmdb.ir.templates import FactorTemplate
from prmdb.scenarios.evidence import build_key_filter
from prmdb.skeleton.rows import build_composite_key_text, rebase_expression, select_from


class RelevantObservations:
    """The observations that active trails reach, numbered from 0.

    Each stored value is one observation, and these come first. Each `--given` or `--likelihood` is also one, however
    many templates and rows it has. `vertices[i]` belongs to observation `vertex_observations[i]`.

    `key_factors` maps each template of a stored key that is evidence through several, to all of those with their paths
    to the owner.
    """

    def __init__(self, trails: ActiveTrails, query: CompiledQuery) -> None:
        self.trails, self.query, self.skeleton, self.grounding = trails, query, query.skeleton, trails.grounding
        key_evidence = query.compiled_model.compiler.stored_keys.evidence.values()
        self.key_factors = {template: factors for factors in key_evidence if len(factors) > 1 for template in factors}
        listed_rows: dict[FactorTemplate, IntArray] = {}
        self._observed_expressions = {
            template: template.observed_value for template in trails.templates if template.observed_value is not None
        }
        columns, self.count = IntColumnsBuilder(), 0
        query_evidence: dict[str, list[FactorTemplate]] = {}
        for template in self._observed_expressions:
            if template.is_query_evidence:
                query_evidence.setdefault(template.location, []).append(template)
            elif template.attribute or template.stored_key:
                rows = trails.find_connected_rows(template, observed=True)
                if template.must_be_observed:
                    rows = rows[
                        ~self.grounding.row_tables[template.relation].evaluate_predicate(template.must_be_observed)[
                            rows
                        ]
                    ]
                for other in self.key_factors.get(template, ()):
                    rows = np.setdiff1d(rows, listed_rows.get(other, ()))
                listed_rows[template] = rows
                columns.append_batch(
                    owner=self.count + np.arange(len(rows)), vertex=trails.get_vertices(template, rows)
                )
                self.count += len(rows)
        self.stored_count = self.count
        for templates in query_evidence.values():
            if any(len(trails.find_connected_rows(template, observed=True)) for template in templates):
                for template in templates:
                    rows = self.grounding.row_tables.get_template_rows(template)
                    columns.append_batch(owner=self.count, vertex=trails.get_vertices(template, rows))
                self.count += 1
        self.vertex_observations, self.vertices = columns["owner"], columns["vertex"]
        self._template_ids, self._rows = trails.locate_vertices(self.vertices)

    def get_template_ids(self, observation_ids: IntArray) -> IntArray:
        """Return the index of each observation's template, or of its first one if it has several."""
        return self._template_ids[np.searchsorted(self.vertex_observations, observation_ids)]

    def group_by_template(self, observation_ids: IntArray) -> Iterator[tuple[FactorTemplate, IntArray, IntArray]]:
        """Yield each template that has some of `observation_ids`, with its rows and the observation id of each row."""
        selected = np.flatnonzero(np.isin(self.vertex_observations, observation_ids))
        for template_id in compute_unique(self._template_ids[selected]).tolist():
            indices = selected[self._template_ids[selected] == template_id]
            yield self.trails.templates[template_id], self._rows[indices], self.vertex_observations[indices]

    def retract_observations(self, observation_ids: IntArray) -> list[FactorTemplate]:
        """Return the templates that have `observation_ids`, revised without them. They read new temporary tables."""
        revisions = []
        for template, rows, _ in self.group_by_template(observation_ids):
            if template.is_query_evidence:
                revisions.append(retract_all_evidence(template))
            else:
                row_table = self.grounding.row_tables[template.relation]
                keys, _ = self.skeleton.database.create_temp_table(
                    select_rows(row_table, rows, {"key": build_composite_key_text(row_table.keys)})
                )
                is_retracted = build_key_filter(template.relation, keys)
                factors = self.key_factors.get(template)
                revisions += (
                    [
                        retract_evidence(self.query.get_template(factor), rebase_expression(to_owner, is_retracted))
                        for factor, to_owner in factors.items()
                    ]
                    if factors
                    else [retract_evidence(template, is_retracted)]
                )
        return revisions

    def locate_variables(self, observation_ids: IntArray, grounding: Grounding) -> tuple[IntArray, IntArray, IntArray]:
        """Return the observation ids, variables and observed states in a `grounding` where they are retracted.

        Variables that are still determined there are omitted, since retracting them has no effect.
        """
        columns = IntColumnsBuilder()
        for template, rows, row_observation_ids in self.group_by_template(observation_ids):
            block = grounding.variable_blocks[template].select_rows(rows)
            positions = find_domain_indices(block, self._fetch_state_indices(template, grounding)[rows])
            is_unobserved = np.append(grounding.network.observed, 0)[block.variables] < 0
            states = np.where(positions < 0, block.sizes, positions)
            columns.append_batch(
                owner=row_observation_ids[is_unobserved],
                variable=block.variables[is_unobserved],
                state=states[is_unobserved],
            )
        return columns["owner"], columns["variable"], columns["state"]

    def _fetch_state_indices(self, template: FactorTemplate, grounding: Grounding) -> IntArray:
        """Return the index of each row's observed value among the states of `template` in `grounding`."""
        row_table, expression = self.grounding.row_tables[template.relation], self._observed_expressions[template]
        sql_type = self.skeleton.infer_type(template.relation, expression)
        return concat_ints(
            row_table.fetch_values(
                build_state_index(
                    row_table.get_column(expression), sql_type, grounding.variable_blocks[template].states
                )
            )
        )

    def find_nearest_vertices(self, observation_ids: IntArray) -> IntArray:
        """Return each observation's vertex that is closest to the target."""
        order = np.lexsort((self.trails.distances[:, self.vertices].min(axis=0), self.vertex_observations))
        return self.vertices[order[np.searchsorted(self.vertex_observations[order], observation_ids)]]

    def get_value_labels(self, observation_ids: IntArray) -> list[str | None]:
        """Return the label of each stored observation's value, and None for query evidence."""
        labels_by_id: dict[int, str] = {}
        for template, rows, row_observation_ids in self.group_by_template(
            observation_ids[observation_ids < self.stored_count]
        ):
            labels_by_id |= zip(
                row_observation_ids.tolist(),
                self._get_stored_keys(template, rows)
                if template.stored_key
                else self._get_state_labels(template, rows),
                strict=True,
            )
        return list(map(labels_by_id.get, observation_ids.tolist()))

    def _get_state_labels(self, template: FactorTemplate, rows: IntArray) -> list[str]:
        assert isinstance(self.grounding, Grounding)
        states = self.grounding.variable_blocks[template].states.values
        return [format_state(states[index]) for index in self._fetch_state_indices(template, self.grounding)[rows]]

    def _get_stored_keys(self, template: FactorTemplate, rows: IntArray) -> list[str]:
        """Return the key that each of the `rows` stores for the reference whose evidence is `template`."""
        assert template.stored_key
        row_table, columns = (
            self.grounding.row_tables[template.relation],
            {"owner": template.relation.build_key_text(), "key": template.stored_key},
        )
        keys = dict(self.skeleton.database.fetch_rows(select_from(template.relation, columns, template.row_filter)))
        return [keys[owner] for owner in row_table.fetch_values(build_composite_key_text(row_table.keys))[rows]]
