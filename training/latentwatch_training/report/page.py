"""Render figures and findings as one self-contained HTML file."""

import html
from pathlib import Path
from typing import Any

import jinja2
import plotly.offline

from latentwatch.disk import replacing

Figure = dict[str, Any]  # as plotly.js takes it: data and layout

BLUE, ORANGE, GREEN, GREY, INK = "#1f6fb2", "#d95f02", "#1b8a5a", "#8a94a0", "#1c2430"
AXIS = {"gridcolor": "#e8ebef", "zeroline": False, "automargin": True, "exponentformat": "power"}


def figure(data: list[Figure], x: Figure, y: Figure, **layout: Any) -> Figure:
    """`x` and `y` describe the axes. Their `title` is plain text."""

    def axis(given: Figure) -> Figure:
        return AXIS | given | {"title": {"text": label(given.get("title", ""))}}

    return {"data": data, "layout": {"xaxis": axis(x), "yaxis": axis(y), **layout}}


def line(name: str, x: object, y: object, **style: object) -> Figure:
    return {"name": name, "x": x, "y": y, "mode": "lines", "line": style}


def markers(name: str, x: object, y: object, **style: object) -> Figure:
    return {"name": name, "x": x, "y": y, "mode": "markers", "marker": style}


def label(text: object, limit: int = 60) -> str:
    """Shorten and escape users' text, because Plotly interprets HTML tags in labels."""
    text = str(text)
    return html.escape(text if len(text) <= limit else text[: limit - 1] + "…", quote=False)


def write_page(path: Path, template: str, **content: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.policies["json.dumps_kwargs"] = {"default": lambda array: array.tolist()}
    page = templates.get_template(template).render(plotly=plotly.offline.get_plotlyjs(), **content)
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")
