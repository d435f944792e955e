"""Writing GitHub's Markdown, in which a name must stay text."""

import re
from collections.abc import Iterable, Sequence

# An underscore inside a word is inert, and most schedules' names have one.
_ACTIVE = re.compile(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def escape(text: str) -> str:
    return _ACTIVE.sub(r"\\\g<0>", _one_line(text))


def code(text: str) -> str:
    """For a table's cell. Unlike escapes, this also stops optuna-dashboard from making a link of an address."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    inside = re.sub(r"(\\*)\|", r"\1\1\\|", _one_line(text))
    return f"{fence} {inside} {fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], is_numeric: Sequence[bool] = ()) -> str:
    """The cells are Markdown already."""
    rules = ["---:" if to_right else ":---" for to_right in is_numeric or [False] * len(headings)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rules, *rows))
