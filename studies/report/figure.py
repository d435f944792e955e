"""A figure in a style fit for print: as the plain dicts that plotly.js takes, and as SVG or PDF through kaleido."""

import asyncio
import html
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import atomic_path

Trace = dict[str, Any]
INK, FAINT = "#222222", "#e8e8e8"
# About a column and a half of a paper, at which the type is 10 points.
EXPORT_WIDTH = 520
_LONGEST_LABEL = 44


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    data: list[Trace]
    layout: dict[str, Any]

    @property
    def plotly(self) -> dict[str, Any]:
        """As `plotly.graph_objects.Figure` takes it."""
        return {"data": self.data, "layout": _STYLE | self.layout}


_STYLE = {
    "height": 360,
    "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "margin": {"l": 60, "r": 14, "t": 14, "b": 48},
    "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "font": {"size": 12}},
    "showlegend": True,
    "hovermode": "closest",
    "hoverlabel": {"namelength": -1},
}


def axis(title: str, **settings: object) -> dict[str, Any]:
    frame = {"showline": True, "linecolor": INK, "ticks": "outside", "ticklen": 4, "gridcolor": FAINT}
    return {
        "title": {"text": title, "standoff": 8, "font": {"size": 14}},
        "zeroline": False,
        "automargin": True,
        **frame,
        **settings,
    }


def label(name: str) -> str:
    """plotly reads tags, entities and TeX. A long name keeps both ends, since either may tell it apart."""
    half = _LONGEST_LABEL // 2
    short = name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[1 - half :]}"
    return html.escape(short, quote=False).replace("$", "&#36;")


def numbers(values: Iterable[float]) -> list[float | None]:
    """A line breaks where a run diverged."""
    return [round(value, 6) if math.isfinite(value) else None for value in values]


def translucent(colour: str) -> str:
    return f"rgba({', '.join(map(str, bytes.fromhex(colour[1:])))}, 0.16)"


def rule(*, x: float | None = None, y: float | None = None, **line: object) -> dict[str, Any]:
    """A line across the whole plot."""
    ends = {"x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper"}
    ends = ends if y is None else {"y0": y, "y1": y, "x0": 0, "x1": 1, "xref": "paper"}
    return {"type": "line", "layer": "below", "line": {"width": 1, **line}, **ends}


IMAGE_FORMATS = ("svg", "pdf")


def write_images(figures: Mapping[Path, Figure]) -> None:
    """Each in the format of its path's suffix."""
    try:
        from kaleido import Kaleido, errors
    except ImportError as error:
        raise InputError("Exporting figures needs kaleido. Run: pip install 'dropout-decay[export]'") from error

    async def draw() -> None:
        # MathJax would come from the internet, and no label needs it.
        async with Kaleido(mathjax=False) as browser:
            for path, figure in figures.items():
                options = {"format": path.suffix[1:], "width": EXPORT_WIDTH}
                image = await browser.calc_fig(figure.plotly, opts=options)
                with atomic_path(path) as scratch:
                    scratch.write_bytes(image)

    try:
        # On a thread, because a notebook's own is already running an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, draw()).result()
    except (errors.ChromeNotFoundError, errors.BrowserFailedError) as error:
        raise InputError(
            "Exporting figures needs Chrome or Chromium, and none would start. Install one, set BROWSER_PATH, "
            "or save each figure from report.html."
        ) from error
