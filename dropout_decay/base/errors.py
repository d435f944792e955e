"""The one exception that stands for a user's mistake."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

NOT_REGISTERED = "If it is your own, register it first, or give its file as --plugin."


class InputError(ValueError):
    """Bad input. The message gives the cause and the cure; the command line exits 2 on it."""

    def __init__(self, message: str) -> None:
        super().__init__(without_passwords(message))


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    choices = list(known)
    if nearest := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def without_passwords(text: str) -> str:
    """For messages that repeat what a user typed, which may be a database's URL."""
    text = re.sub(r"(:/+[^\s:/@]*:)(\S*|[^\n@]*)@", r"\1***@", text)
    return re.sub(r"(password=)[^\s&]+", r"\1***", text)


def describe(error: BaseException) -> str:
    """For a record of failures."""
    return str(error) if isinstance(error, InputError) else without_passwords(f"{type(error).__name__}: {error}")
