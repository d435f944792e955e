"""How lines are told apart in every figure: by Okabe and Ito's colours for colour-blind readers, and by shape."""

from typing import Any

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "#777777"
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "x")


def line_style(index: int) -> dict[str, Any]:
    """Once the colours run out, they come again with other dashes and symbols."""
    colour, shape = COLOURS[index % len(COLOURS)], (index + index // len(COLOURS)) % len(_DASHES)
    return {
        "line": {"color": colour, "dash": _DASHES[shape], "width": 1.6 if index else 2.4},
        "marker": {"color": colour, "symbol": _SYMBOLS[shape], "size": 7},
    }
