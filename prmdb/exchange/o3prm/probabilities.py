"""Translation of an O3PRM attribute's raw table or rule list to the lines of a `p`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prmdb.errors import ModelError
from prmdb.exchange.imported_model import (
    MAX_INLINE_CASES,
    CptParent,
    ImportedModel,
    format_cpt_cases,
    format_cpt_rows,
    format_distribution,
)
from prmdb.exchange.network import CellBudget, normalize_cpt
from prmdb.exchange.o3prm.formulas import FormulaValue, read_formula
from prmdb.exchange.o3prm.schema import O3Attribute
from prmdb.exchange.o3prm.types import O3Type


class O3CptFormatter:
    """Formats the CPT of one attribute. `parameter_sql` maps parameter names to SQL."""

    def __init__(
        self,
        attribute: O3Attribute,
        parents: Sequence[CptParent],
        parent_types: Sequence[O3Type],
        parameter_sql: Mapping[str, str],
    ) -> None:
        self.attribute, self.parents, self.parent_types, self.parameter_sql = (
            attribute,
            parents,
            parent_types,
            parameter_sql,
        )
        self.module, self.states = attribute.owner.module, attribute.type.states
        self.location = self.module.get_location(attribute.token)
        self.shape = [len(parent_type.labels) for parent_type in parent_types]

    def format_lines(self, model: ImportedModel, table_name: str, budget: CellBudget) -> list[str]:
        """Return the lines of the `p`. A large constant CPT is added to `model` as a stored table named after
        `table_name`.
        """
        cell_count, body = (
            budget.reserve_cells([*self.shape, len(self.states)], self.location),
            self.attribute.definition.children[3],
        )
        if body.data == "table":
            # The file has a row for each state, and a column for each combination of the parents.
            tokens = self._get_formula_tokens(body.children[0], cell_count)
            rows = [
                self._parse_row(tokens[index :: cell_count // len(self.states)])
                for index in range(cell_count // len(self.states))
            ]
            row_indices = np.arange(len(rows))
        else:
            patterns = list(map(self._parse_pattern, body.children[::2]))
            rows = [
                self._parse_row(self._get_formula_tokens(formulas, len(self.states)))
                for formulas in body.children[1::2]
            ]
            row_indices = self._select_rules(patterns, budget)
        is_constant = not any(isinstance(value, str) for row in rows for value in row)
        if is_constant and (body.data == "table" or len(rows) > MAX_INLINE_CASES):
            return model.declare_cpt(
                table_name, self.parents, self.states, np.array(rows)[row_indices].reshape(*self.shape, -1)
            )
        texts = [format_distribution(self.states, row) for row in rows]
        if body.data == "table":
            return format_cpt_rows(self.parents, texts)
        parent_states = [
            [
                None if index is None else parent.states[index]
                for parent, index in zip(self.parents, pattern, strict=True)
            ]
            for pattern in patterns
        ]
        return format_cpt_cases(self.parents, list(zip(parent_states, texts, strict=True))[::-1])

    def _get_formula_tokens(self, formulas: Any, expected_count: int) -> list[Any]:
        if len(tokens := formulas.children) != expected_count:
            problem = f"{self.attribute.token} has {len(tokens):,} probabilities here, expected {expected_count:,}"
            raise ModelError(self.module.get_location(tokens[0]), problem, f"list exactly {expected_count:,}")
        return tokens

    def _parse_row(self, tokens: Sequence[Any]) -> list[FormulaValue]:
        """Evaluate and normalize one distribution. A row that reads parameters is validated later, per instance, with
        the model.
        """
        values = [read_formula(token, self.parameter_sql, self.module) for token in tokens]
        if any(isinstance(value, str) for value in values):
            return values
        return normalize_cpt(np.array(values), lambda _: self.module.get_location(tokens[0])).tolist()

    def _parse_pattern(self, tree: Any) -> list[int | None]:
        if len(labels := tree.children) != len(self.parent_types):
            problem = f"the rule has {len(labels)} labels for {len(self.parent_types)} parents"
            raise ModelError(self.module.get_location(labels[0]), problem, "list a label or `*` for each parent")
        pairs = zip(labels, self.parent_types, strict=True)
        return [
            None if label == "*" else parent_type.get_label_index(label, self.module) for label, parent_type in pairs
        ]

    def _select_rules(self, patterns: Sequence[Sequence[int | None]], budget: CellBudget) -> np.ndarray:
        """Return, for each parent configuration, the index of the last of `patterns` that matches it."""
        rule_indices = np.full(self.shape, -1)
        for rule_index, pattern in enumerate(patterns):
            selector = tuple(slice(None) if index is None else index for index in pattern)
            budget.reserve_cells([rule_indices[selector].size], self.location)
            rule_indices[selector] = rule_index
        if rule_indices.min() < 0:
            missing = zip(self.parent_types, np.unravel_index(rule_indices.argmin(), rule_indices.shape), strict=True)
            problem = (
                f"no rule of {self.attribute.token} fits "
                f"{', '.join(o3_type.labels[index] for o3_type, index in missing)}"
            )
            raise ModelError(
                self.location, problem, "add a matching rule, or start with a rule that has `*` for every parent"
            )
        return rule_indices
