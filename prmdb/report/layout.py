"""Layout of a class graph with Graphviz `dot`.

Graphviz receives only box sizes, so no user text reaches it and the layout does not depend on fonts.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pygraphviz  # type: ignore[import-untyped]

Size2D = tuple[float, float]
Point2D = tuple[float, float]

_POINTS_PER_INCH = 72
_ARROW_HALF_WIDTH = 0.42
# With more edges between clusters, layout optimization could take minutes, so its iterations are limited.
_MAX_EDGES_FOR_FULL_SEARCH = 80


class BoundingBox(NamedTuple):
    """A rectangle in SVG coordinates; (`x`, `y`) is its top left corner."""

    x: float
    y: float
    width: float
    height: float

    @property
    def middle(self) -> Point2D:
        return self.x + self.width / 2, self.y + self.height / 2


class EdgeCurve(NamedTuple):
    """A routed edge: its SVG `path`, the polygon points of its arrow `head`, and the center of its `label`."""

    path: str
    head: str
    label: Point2D


class ClusterSpec(NamedTuple):
    """The box sizes of a cluster's heading and member nodes."""

    heading_size: Size2D
    member_sizes: Sequence[Size2D]


class ClusterEdge(NamedTuple):
    """An edge between two different clusters, by index. `target` is placed above `source`."""

    source: int
    target: int
    label_size: Size2D


class GraphLayout(NamedTuple):
    """The computed geometry. Each list is in the order of the input."""

    size: Size2D
    clusters: list[BoundingBox]
    headings: list[BoundingBox]
    members: list[BoundingBox]
    member_edges: list[EdgeCurve]
    cluster_edges: list[EdgeCurve]


def compute_layout(
    clusters: Sequence[ClusterSpec], member_edges: Sequence[tuple[int, int]], cluster_edges: Sequence[ClusterEdge]
) -> GraphLayout:
    """Lay out `clusters`. `member_edges` are (parent, child) pairs of member indices, counted across all clusters."""
    graph = _build_dot_graph(clusters, member_edges, cluster_edges)
    output = json.loads(graph.draw(format="json0", prog="dot"))
    _, _, width, height = map(float, output["bb"].split(","))
    elements_by_id = {
        element["id"]: element for element in (*output["objects"], *output.get("edges", ())) if element.get("id")
    }
    return GraphLayout(
        (width, height),
        [_parse_cluster_box(elements_by_id[f"g{index}"], height) for index in range(len(clusters))],
        [_parse_node_box(elements_by_id[f"h{index}"], height) for index in range(len(clusters))],
        [
            _parse_node_box(elements_by_id[f"m{index}"], height)
            for index in range(sum(len(cluster_spec.member_sizes) for cluster_spec in clusters))
        ],
        [_parse_curve(elements_by_id[f"a{index}"], height) for index in range(len(member_edges))],
        [_parse_curve(elements_by_id[f"t{index}"], height) for index in range(len(cluster_edges))],
    )


def _build_dot_graph(
    clusters: Sequence[ClusterSpec], member_edges: Sequence[tuple[int, int]], cluster_edges: Sequence[ClusterEdge]
) -> pygraphviz.AGraph:
    graph = pygraphviz.AGraph(directed=True, strict=False, compound=True, newrank=True, nodesep=0.25, ranksep=0.3)
    graph.node_attr.update(label="", shape="box", fixedsize=True)
    graph.edge_attr.update(arrowsize=0.75)
    member_clusters = [index for index, cluster_spec in enumerate(clusters) for _ in cluster_spec.member_sizes]
    internal_edges = [
        (parent, child) for parent, child in member_edges if member_clusters[parent] == member_clusters[child]
    ]
    if len(member_edges) - len(internal_edges) + len(cluster_edges) > _MAX_EDGES_FOR_FULL_SEARCH:
        graph.graph_attr.update(nslimit=2, mclimit=0.5)
    depths, levels = (
        _compute_depths(len(member_clusters), internal_edges),
        _compute_depths(len(clusters), [(cluster_edge.target, cluster_edge.source) for cluster_edge in cluster_edges]),
    )
    bottom_nodes = []
    for index, cluster_spec in enumerate(clusters):
        # The outer cluster only adds a margin between neighboring clusters.
        cluster = graph.add_subgraph(name=f"cluster_{index}", margin=5)
        cluster = cluster.add_subgraph(name=f"cluster{index}", id=f"g{index}", margin=11)
        cluster.add_node(f"h{index}", id=f"h{index}", **_build_size_attributes(cluster_spec.heading_size))
        members = [member for member, owner in enumerate(member_clusters) if owner == index]
        for member, size in zip(members, cluster_spec.member_sizes, strict=True):
            cluster.add_node(f"m{member}", id=f"m{member}", **_build_size_attributes(size))
            if not depths[member]:
                graph.add_edge(f"h{index}", f"m{member}", style="invis", weight=8)
        bottom_nodes.append(f"m{max(members, key=depths.__getitem__)}" if members else f"h{index}")

    def add_directed_edge(tail: str, head: str, points_up: bool, **attributes: Any) -> None:
        """Add an edge. Graphviz routes only downward edges well, so an upward edge is reversed and drawn with
        dir=back.
        """
        graph.add_edge(
            *((head, tail) if points_up else (tail, head)), dir="back" if points_up else "forward", **attributes
        )

    for index, (parent, child) in enumerate(member_edges):
        sort_keys = [
            (levels[member_clusters[endpoint]], member_clusters[endpoint], depths[endpoint])
            for endpoint in (parent, child)
        ]
        is_same_level = sort_keys[0][0] == sort_keys[1][0] and member_clusters[parent] != member_clusters[child]
        weight = 4 if member_clusters[parent] == member_clusters[child] else 1
        add_directed_edge(
            f"m{parent}", f"m{child}", sort_keys[0] > sort_keys[1] and not is_same_level, id=f"a{index}", weight=weight
        )
    for index, cluster_edge in enumerate(cluster_edges):
        upper, lower = sorted((cluster_edge.target, cluster_edge.source), key=levels.__getitem__)
        endpoints = (
            (f"h{lower}", bottom_nodes[upper]) if upper == cluster_edge.target else (bottom_nodes[upper], f"h{lower}")
        )
        clip_attributes = {"ltail": f"cluster{upper}", "lhead": f"cluster{lower}"}
        add_directed_edge(
            *endpoints,
            upper == cluster_edge.target,
            id=f"t{index}",
            label=_build_blank_label(cluster_edge.label_size),
            minlen=2,
            weight=2,
            **clip_attributes,
        )
    return graph


def _compute_depths(vertex_count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
    """Return the longest-path depth of each vertex. If a cycle blocks the traversal, it resumes at the lowest remaining
    index.
    """
    parents: dict[int, set[int]] = {vertex: set() for vertex in range(vertex_count)}
    for parent, child in edges:
        parents[child] |= {parent} - {child}
    depths: dict[int, int] = {}
    while parents:
        vertex = next(
            (candidate for candidate, candidate_parents in parents.items() if candidate_parents <= depths.keys()),
            min(parents),
        )
        depths[vertex] = max((depths.get(parent, -1) for parent in parents.pop(vertex)), default=-1) + 1
    return [depths[vertex] for vertex in range(vertex_count)]


def _build_size_attributes(size: Size2D) -> dict[str, float]:
    return {"width": size[0] / _POINTS_PER_INCH, "height": size[1] / _POINTS_PER_INCH}


def _build_blank_label(size: Size2D) -> str:
    return f'<<TABLE FIXEDSIZE="TRUE" WIDTH="{size[0]:.0f}" HEIGHT="{size[1]:.0f}"><TR><TD></TD></TR></TABLE>>'


def _parse_point(text: str, height: float) -> Point2D:
    """Parse a Graphviz point and flip its y axis, which points up, for a drawing of the given `height`."""
    x, y = map(float, text.split(","))
    return x, height - y


def _parse_cluster_box(cluster: Any, height: float) -> BoundingBox:
    left, bottom, right, top = map(float, cluster["bb"].split(","))
    return BoundingBox(left, height - top, right - left, top - bottom)


def _parse_node_box(node: Any, height: float) -> BoundingBox:
    x, y = _parse_point(node["pos"], height)
    box_width, box_height = (float(node[side]) * _POINTS_PER_INCH for side in ("width", "height"))
    return BoundingBox(x - box_width / 2, y - box_height / 2, box_width, box_height)


def _parse_curve(edge: Any, height: float) -> EdgeCurve:
    """Parse the `pos` of `edge`: the arrow tip, prefixed `s` at the start or `e` at the end, and then a cubic
    spline.
    """
    tip_text, *spline = edge["pos"].split()
    points = np.array([_parse_point(point_text, height) for point_text in spline])
    tip, base = np.array(_parse_point(tip_text[2:], height)), points[0 if tip_text[0] == "s" else -1]
    normal = (tip - base)[::-1] * (_ARROW_HALF_WIDTH, -_ARROW_HALF_WIDTH)
    label = _parse_point(edge["lp"], height) if "lp" in edge else (0, 0)
    return EdgeCurve(
        f"M{_format_points(points[:1])}C{_format_points(points[1:])}",
        _format_points([tip, base + normal, base - normal]),
        label,
    )


def _format_points(points: Any) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
