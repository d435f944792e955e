"""Tables and figures as text."""

import math
from collections.abc import Iterable, Sequence

# Wide enough that no figure is ever cut to fit; a narrow terminal wraps the lines instead.
_UNLIMITED_WIDTH = 1000


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        grid.add_row(*map(str, row))
    Console(width=_UNLIMITED_WIDTH, markup=False, highlight=False, emoji=False).print(grid)
    print()


def number(value: float, form: str = ".4f") -> str:
    return "-" if math.isnan(value) else "diverged" if math.isinf(value) else format(value, form)


def spread(mean: float, sd: float | None) -> str:
    return number(mean) + ("" if sd is None or math.isnan(sd) else f" ± {sd:.4f}")


def interval(low: float, high: float) -> str:
    return "-" if math.isnan(low) else f"{low:+.4f} to {high:+.4f}"


def rates(dropout: Sequence[float]) -> str:
    return " ".join(f"{rate:.3f}" for rate in (dropout if len(set(dropout)) > 1 else dropout[:1]))


def notes(lines: Iterable[str]) -> None:
    for line in lines:
        print(f"Note: {line}")
