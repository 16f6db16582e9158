"""Formatting of active trails: the attributes and aggregates on them, joined by arrows labeled with slot chains."""

from itertools import pairwise

import numpy as np

from prmdb.arrays import IntArray, compute_unique, concat_ints
from prmdb.engines.results import build_key_text
from prmdb.explain.active_trails import ActiveTrails
from prmdb.explain.context import select_rows
from prmdb.explain.names import get_display_name
from prmdb_sql.row_ids import ROW_ID_COLUMN

# A longer trail is abbreviated to this many steps at each end.
_STEPS_PER_END = 6


def format_trails(trails: ActiveTrails, vertices: IntArray) -> tuple[list[str], list[str]]:
    """Return the name of each of `vertices`, and the text of its trail from the target."""
    formatter = _TrailFormatter(trails)
    trail_steps = [formatter.build_steps(vertex) for vertex in vertices.tolist()]
    names = formatter.format_names(compute_unique(concat_ints(*(shown_vertices for shown_vertices, _ in trail_steps))))
    paths = []
    for shown_vertices, arrows in trail_steps:
        steps = zip(arrows, pairwise(map(names.get, shown_vertices)), strict=True)
        # An uncertain reference is several vertices under one name.
        paths.append(
            " ".join([names[shown_vertices[0]], *(f"{arrow} {end}" for arrow, (start, end) in steps if start != end)])
        )
    return [names[vertex] for vertex in vertices.tolist()], paths


class _TrailFormatter:
    def __init__(self, trails: ActiveTrails) -> None:
        self.trails, self.display_names = trails, list(map(get_display_name, trails.templates))
        target = trails.graph.targets[0]
        self.target_text = None if target.template.is_attribute else target.text
        self._can_be_named = np.array([template.relation in trails.user_relations for template in trails.templates])
        self._is_always_shown = np.array([display_name.is_always_shown for display_name in self.display_names])

    def build_steps(self, vertex: int) -> tuple[list[int], list[str]]:
        """Return the vertices to display on the trail from the target to `vertex`, and the arrows between them."""
        vertices, is_down = self.trails.get_trail(vertex)
        template_ids, _ = self.trails.locate_vertices(vertices)
        is_reversal = is_down != np.roll(is_down, -1)
        is_named = (self._is_always_shown[template_ids] | is_reversal) & self._can_be_named[template_ids]
        is_named[[0, -1]] = True
        segments = list(pairwise(np.flatnonzero(is_named).tolist()))
        elided = segments[_STEPS_PER_END:-_STEPS_PER_END]
        if elided[1:]:
            segments[_STEPS_PER_END:-_STEPS_PER_END] = [(-1, elided[-1][1])]
        arrows = [
            f"… {len(elided):,} steps …" if first < 0 else self._format_arrow(vertices[first : last + 1], is_down[last])
            for first, last in segments
        ]
        return [self.trails.target, *(int(vertices[last]) for _, last in segments)], arrows

    def _format_arrow(self, vertices: IntArray, is_down: bool) -> str:
        """Return an arrow from parent to child, labeled with the slot chain through which the child reads the
        parent.
        """
        upward, labels = vertices[::-1] if is_down else vertices, []
        template_ids, _ = self.trails.locate_vertices(upward)
        for index, (child, parent) in enumerate(pairwise(upward.tolist())):
            if index and (references := self.display_names[template_ids[index]].references):
                is_same_reference = references == ".".join(self.display_names[template_ids[-1]].chain)
                labels.append("" if is_same_reference else references)
                break
            labels.append(self.trails.get_reference_path(child, parent))
        chain = ".".join(filter(None, labels))
        return (f"─{chain}→" if is_down else f"←{chain}─") if chain else "→" if is_down else "←"

    def format_names(self, vertices: IntArray) -> dict[int, str]:
        template_ids, rows = self.trails.locate_vertices(vertices)
        names: dict[int, str] = {}
        for template_id in compute_unique(template_ids).tolist():
            is_in_template = template_ids == template_id
            names |= zip(
                vertices[is_in_template].tolist(),
                self._format_row_names(template_id, rows[is_in_template]),
                strict=True,
            )
        return names | ({self.trails.target: self.target_text} if self.target_text else {})

    def _format_row_names(self, template_id: int, rows: IntArray) -> np.ndarray:
        relation, display_name = self.trails.templates[template_id].relation, self.display_names[template_id]
        row_table = self.trails.grounding.row_tables[relation]
        if display_name.text and row_table.row_count == 1:
            return np.full(len(rows), display_name.text, object)
        columns = row_table.database.fetch_arrays(
            select_rows(row_table, compute_unique(rows), {"key": build_key_text(row_table.keys)})
        )
        order = np.argsort(columns[ROW_ID_COLUMN])
        return display_name.format_names(
            relation, np.asarray(columns["key"], object)[order[np.searchsorted(columns[ROW_ID_COLUMN][order], rows)]]
        )
