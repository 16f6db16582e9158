"""Rendering of the report as one self-contained HTML file, whose content security policy forbids network requests."""

import base64
import gzip
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from markupsafe import Markup

from prmdb.options import QueryModifiers
from prmdb.report import svg
from prmdb.report.contents import ChartSection, ReportContents
from prmdb.report.graph import ClassGraph
from prmdb.report.markup import ASSET_DIRECTORY, render_template
from prmdb.report.posteriors import ReportPosteriors

_SCRIPTS = (
    "common",
    "address",
    "search",
    "export",
    "tooltip",
    "labels",
    "cells",
    "posteriors",
    "scales",
    "plot",
    "renderers",
    "charts",
    "timelines",
    "main",
)


def render_page(
    title: str,
    model_file_name: str,
    contents: ReportContents,
    modifiers: QueryModifiers,
    graph: ClassGraph,
    report_posteriors: ReportPosteriors,
    sections: Sequence[ChartSection],
) -> str:
    """Return the HTML of the report, with its style sheet, scripts and data inlined."""
    charts = [chart for section in sections for chart in section.charts]
    timeline_tables = [table for table in report_posteriors.tables if table.get("timeline")]
    data = {"tables": report_posteriors.tables, "charts": [chart._asdict() for chart in charts]}
    script = "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    return render_template(
        "page.html",
        title=title,
        model=model_file_name,
        version=version("prmdb"),
        edits=[(option, text) for option, texts in modifiers._asdict().items() for text in texts],
        contents=contents,
        graph=graph,
        picture=Markup(svg.render_svg(graph)) if svg.is_drawable(graph) else None,
        posteriors=report_posteriors,
        sections=sections,
        timeline_tables=timeline_tables,
        style=Markup(_read_asset("page.css")),
        data=_encode_data(data),
        script=Markup(script),
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
    )


def _read_asset(name: str) -> str:
    return (ASSET_DIRECTORY / name).read_text(encoding="utf-8")


def _encode_data(data: Mapping[str, Any]) -> Markup:
    """Encode `data` as gzipped JSON in base64, so that no user text can close the enclosing element."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False, check_circular=False)
    return Markup(_encode_base64(gzip.compress(text.encode(), compresslevel=4, mtime=0)))


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
