"""Users' text on its way into a model, and tokens on their way to a reader."""

import codecs
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from dropout_decay.base.errors import InputError

MOST_CHARACTERS = 200_000
_SHORT_ESCAPES = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}
# Python reads a byte that is no part of a character as this code point plus the byte.
_STRAY_BYTES = range(0xDC00, 0xDD00)


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    """The characters that end in this token: none, if it only begins one."""
    label: str
    """Safe to print, with nothing invisible."""


def as_trained(text: str) -> str:
    """With accents composed and one kind of line end, as the corpus was."""
    if not isinstance(text, str):
        raise InputError(f"The text must be a string, not a {type(text).__name__}. It comes before the runs.")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"The text has over {MOST_CHARACTERS:,} characters. Give a part of it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not UTF-8 at character {error.start + 1}. Convert it to UTF-8.") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _escape(character: str) -> str:
    code = ord(character)
    if code < 0x80 or code in _STRAY_BYTES:
        return _SHORT_ESCAPES.get(character, f"\\x{code & 0xFF:02x}")
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def printable(text: str, keep: str = "") -> str:
    """With an escape for each character that is invisible or that a terminal would obey, except those in `keep`."""
    return "".join(each if each.isprintable() or each in keep else _escape(each) for each in text)


def _spelled_out(text: str) -> str:
    return printable(text.replace("\\", "\\\\")).replace(" ", "␣")


def label(spelling: bytes) -> str:
    return _spelled_out(spelling.decode(errors="surrogateescape"))


def describe(ids: Iterable[int], spellings: list[bytes]) -> list[Token]:
    """A token that ends a character begun by another shows its bytes, and then the character."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    tokens = []
    for index in ids:
        is_continuation = bool(decoder.getstate()[0])
        text, shown = decoder.decode(spellings[index]), label(spellings[index])
        tokens.append(Token(index, text, f"{shown} → {_spelled_out(text[0])}" if is_continuation and text else shown))
    return tokens
