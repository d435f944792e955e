"""A trial's validation and training losses by stage, drawn for its page in the dashboard.

A note can show no markup and no embedded image, so what is stored is drawn in braille dots. Our own server shows
the SVG in its place.
"""

import html
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from optuna.trial import FrozenTrial

from dropout_decay.base.palette import COLOURS, GREY

_NAMES = "validation", "training"
_COLUMNS, _ROWS = 36, 8
# The bit of each dot of a braille character, by column and row.
_DOTS = (0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80)
_PANEL_WIDTH, _PANEL_HEIGHT = 420, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 400, 50, 215
TEXT_BLOCK = r"```\nLoss by stage\n[^`]*```\n*"
"""Matches what `as_text` writes."""


class Curves(NamedTuple):
    """A loss is infinite where a run diverged. A pruned trial has fewer than there are stages."""

    val: list[float]
    train: list[float]

    @classmethod
    def of(cls, trial: FrozenTrial, cell: str | None = None) -> Curves:
        """In one cell of a shared search, or else the means over all."""
        kept = trial.user_attrs if cell is None else trial.user_attrs["cells"][cell]
        val = [loss for _, loss in sorted(trial.intermediate_values.items())] if cell is None else kept["val_loss"]
        # A user's own training function need not report training losses.
        train = kept["train_loss"] if any(kept.get("train_loss", [])) else []
        return cls(*([math.inf if loss is None else loss for loss in losses] for losses in (val, train)))

    def limits(self) -> tuple[float, float] | None:
        if not (finite := [*filter(math.isfinite, self.val + self.train)]):
            return None
        return min(finite), max(*finite, min(finite) * 1.0001, min(finite) + 0.001)

    def placed(self, left: float, right: float, top: float, bottom: float) -> list[list[tuple[float, float]]]:
        """Each curve's finite points in a frame."""
        low, high = self.limits() or (0, 1)
        step, scale = (right - left) / max(1, len(self.val) - 1), (bottom - top) / (high - low)
        return [
            [(left + at * step, top + (high - loss) * scale) for at, loss in enumerate(losses) if math.isfinite(loss)]
            for losses in self
        ]


def as_text(curves: Curves) -> str:
    """A Markdown block, or nothing if no loss is finite."""
    if not (limits := curves.limits()):
        return ""
    grid = [[0] * _COLUMNS for _ in range(_ROWS)]
    ends: list[list[str]] = [[] for _ in grid]
    for name, points in zip(_NAMES, curves.placed(0, 2 * _COLUMNS - 1, 0, 4 * _ROWS - 1), strict=True):
        dots = list(points)
        for (x, y), (next_x, next_y) in pairwise(points):
            count = math.ceil(max(next_x - x, abs(next_y - y)))
            steps = range(0, count, 1 if name == "validation" else 3)
            dots += [(x + (next_x - x) * step / count, y + (next_y - y) * step / count) for step in steps]
        for x, y in dots:
            grid[round(y) // 4][round(x) // 2] |= _DOTS[round(x) % 2][round(y) % 4]
        if points:
            ends[round(points[-1][1]) // 4].append(name)
    labels = [f"{limits[1]:.3f}", *[""] * (_ROWS - 2), f"{limits[0]:.3f}"]
    margin = max(map(len, labels))
    lines = [
        f"{label:>{margin}} |{''.join(chr(0x2800 + bits) for bits in row)} {', '.join(names)}".rstrip()
        for label, row, names in zip(labels, grid, ends, strict=True)
    ]
    return "\n".join(["```", "Loss by stage", *lines, f"{'':{margin}} stages 1 to {len(curves.val)}", "```\n"])


def _panel(title: str, curves: Curves) -> Iterator[str]:
    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = GREY) -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{html.escape(words)}</text>'

    title = "".join(filter(str.isprintable, title))
    yield text(8, 16, title if len(title) <= 56 else f"{title[:27]}…{title[-28:]}", "start")
    if not (limits := curves.limits()):
        yield text(_LEFT, _TOP, "diverged", "start")
        return
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = _BOTTOM - share * (_BOTTOM - _TOP)
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#8884"/>'
        yield text(_LEFT - 8, y + 4, f"{limits[0] + share * (limits[1] - limits[0]):.4g}", "end")
    n_stages = len(curves.val)
    for at in range(0, n_stages, math.ceil(n_stages / 10)):
        yield text(_LEFT + at * (_RIGHT - _LEFT) / max(1, n_stages - 1), _BOTTOM + 18, str(at + 1))
    yield text((_LEFT + _RIGHT) / 2, _BOTTOM + 35, "Stage")
    for index, points in enumerate(curves.placed(_LEFT, _RIGHT, _TOP, _BOTTOM)):
        if not curves[index]:
            continue
        colour, left, name = COLOURS[index], _LEFT + 180 * index, _NAMES[index]
        pen = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{"6 4" if index else "none"}"'
        yield f'<path d="M{left} 32h22" {pen}/>'
        yield text(left + 28, 36, name + ", diverged" * (len(points) < len(curves[index])), "start", colour)
        yield f'<polyline class="{name}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}" {pen}/>'
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points)


def as_svg(trial: FrozenTrial) -> str:
    cells = trial.user_attrs.get("cells", {})
    panels = [(f"Mean loss over the {len(cells)} cells" if cells else "Loss, in nats", Curves.of(trial))]
    panels += [(cell, Curves.of(trial, cell)) for cell in cells]
    groups = (
        f'<g transform="translate({at % 2 * _PANEL_WIDTH} {at // 2 * _PANEL_HEIGHT})">{"".join(_panel(*panel))}</g>'
        for at, panel in enumerate(panels)
    )
    width, height = _PANEL_WIDTH * min(len(panels), 2), _PANEL_HEIGHT * math.ceil(len(panels) / 2)
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">{"".join(groups)}</svg>'
