"""Rendering of a class graph as SVG."""

from rich.cells import cell_len, set_cell_size

from prmdb.errors import PrmdbError, RefusedError, format_list
from prmdb.options import InferenceOptions
from prmdb.report.graph import ClassGraph, build_class_graph
from prmdb.report.layout import ClusterEdge, ClusterSpec, Size2D, compute_layout
from prmdb.report.markup import render_template
from prmdb.session import Project

# Beyond these limits, the diagram is unreadable and slow to lay out.
MAX_ATTRIBUTES = 150
MAX_DEPENDENCIES = 400
MAX_CLASSES = 100
MAX_INTERCLASS_EDGES = 150

_MAX_NAME_WIDTH = 28


def render_notebook_svg(project: Project) -> str | None:
    """Return the class graph of `project` as SVG, or None on an error, so that a notebook shows the plain `repr`.

    Displaying a model should not raise; `check` reports the error.
    """
    try:
        return render_svg(build_class_graph(project, InferenceOptions()))
    except PrmdbError:
        return None


def is_drawable(graph: ClassGraph) -> bool:
    return len(graph.classes) <= MAX_CLASSES and len(graph.relations) <= MAX_INTERCLASS_EDGES


def render_svg(graph: ClassGraph) -> str:
    """Render `graph`. If it has too many attributes or edges, only the classes and their relations are drawn.

    Raises:
        RefusedError: If it has too many classes or relations to draw even those.
    """
    if not is_drawable(graph):
        problem = f"the limit is {MAX_CLASSES} classes, and {MAX_INTERCLASS_EDGES} pairs of classes with a reference"
        raise RefusedError("the class graph", problem, "draw a part of the model")
    attributes = [attribute for graph_class in graph.classes for attribute in graph_class.attributes]
    interclass_edge_count = len(graph.relations) + sum(
        dependency.parent.owner != dependency.child.owner for dependency in graph.dependencies
    )
    show_attributes = len(attributes) <= MAX_ATTRIBUTES and len(graph.dependencies) <= MAX_DEPENDENCIES
    show_attributes &= interclass_edge_count <= MAX_INTERCLASS_EDGES
    attributes, dependencies = (attributes, graph.dependencies) if show_attributes else ([], ())
    captions = [
        _format_count(graph_class.row_count, "row")
        if show_attributes
        else _format_count(len(graph_class.attributes), "attribute")
        for graph_class in graph.classes
    ]
    relations = [relation for relation in graph.relations if relation.source != relation.target]
    labels = [", ".join(relation.names) or "extends" for relation in relations]
    loops = {
        relation.source: f"↻ {', '.join(relation.names)}"
        for relation in graph.relations
        if relation.source == relation.target
    }

    clusters = [
        ClusterSpec(
            _measure_heading(graph_class.name, caption, loops.get(graph_class.name, "")),
            [(_measure_width(attribute.name, 7.3) + 24, 26) for attribute in graph_class.attributes if show_attributes],
        )
        for graph_class, caption in zip(graph.classes, captions, strict=True)
    ]
    attribute_indices = {attribute: index for index, attribute in enumerate(attributes)}
    class_indices = {graph_class.name: index for index, graph_class in enumerate(graph.classes)}
    cluster_edges = [
        ClusterEdge(
            class_indices[relation.source], class_indices[relation.target], (_measure_width(label, 6.7) + 10, 14)
        )
        for relation, label in zip(relations, labels, strict=True)
    ]
    layout = compute_layout(
        clusters,
        [(attribute_indices[dependency.parent], attribute_indices[dependency.child]) for dependency in dependencies],
        cluster_edges,
    )
    return render_template(
        "graph.svg",
        size=layout.size,
        classes=zip(graph.classes, captions, layout.clusters, layout.headings, strict=True),
        attributes=zip(attributes, layout.members, strict=True),
        dependencies=zip(dependencies, layout.member_edges, strict=True),
        relations=zip(relations, labels, layout.cluster_edges, strict=True),
        loops=loops,
        short=_truncate_name,
        listing=format_list,
    )


def _measure_heading(name: str, caption: str, loop_label: str) -> Size2D:
    return max(
        _measure_width(name, 8.6) + _measure_width(caption, 6.4) + 12, _measure_width(loop_label, 6.4)
    ), 32 if loop_label else 16


def _format_count(count: int | None, noun: str) -> str:
    return "" if count is None else f"{f'{count:,}' if count else 'no'} {noun}{'s' * (count != 1)}"


def _truncate_name(name: str) -> str:
    """Replace the middle of `name` with an ellipsis if it is wider than `_MAX_NAME_WIDTH`."""
    if cell_len(name) <= _MAX_NAME_WIDTH:
        return name
    half_width = _MAX_NAME_WIDTH // 2
    return f"{set_cell_size(name, half_width)}…{set_cell_size(name[::-1], half_width - 1)[::-1]}"


def _measure_width(name: str, character_width: float) -> float:
    """Return the rendered width of `name`. The font is monospaced, so no font metrics are needed."""
    return cell_len(_truncate_name(name)) * character_width
