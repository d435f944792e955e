"""Tables and figures as text."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

lazy from rich.cells import cell_len


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """No figure is cut to fit: a narrow terminal wraps the lines. rich's own tables are slow on many rows."""
    lines = [list(headings), *([str(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
    heading, *body = (
        "  ".join(text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=False)).rstrip()
        for line in lines
    )
    print("\n".join([heading, "─" * (sum(widths) + 2 * len(widths) - 2), *body]), end="\n\n")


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
