"""Writing files so that a reader sees the old content or the new, never a part."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dropout_decay.base.errors import InputError

GIB = 2**30
_MOST_CHARACTERS, _MOST_LEVELS, _MOST_DIGITS = 1 << 28, 32, 100
_LONG_NUMBER = re.compile(rf"[0-9](?<![\w/][0-9])[0-9a-fA-F_xo]{{{_MOST_DIGITS}}}")
# Python's TOML parser takes quadratic time over such a key.
_LONG_DOTTED_KEY = re.compile(rf"""\.(?:[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*\.){{{_MOST_LEVELS}}}""")


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `target` once the block has ended without an error."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch_files(folder: Path) -> None:
    """Those that a killed process left. Nobody else may be writing to the folder."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}.*"):
        path.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> Path:
    with atomic_path(target) as scratch:
        # A name from a file system need not be valid Unicode.
        scratch.write_bytes(text.encode("utf-8", "replace"))
    return target


def file_label(name: str) -> str:
    """As much of a user's name as is safe in a path."""
    label = re.sub(r"[^\w.-]+", "-", name).strip(".-")
    # What tells two long names apart may lie past the cut.
    return label if len(label) <= 60 else f"{label[:53]}-{content_hash(name)[:6]}"


def content_hash(content: object) -> str:
    """SHA-256 of JSON-like content, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, allow_nan=False).encode()).hexdigest()


def check_format_version(path: Path | str, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(
            f"{path} has format version {found!r:.40}, but this release reads up to version {newest}. "
            "Upgrade dropout-decay to open it."
        )


def check_json_version(path: Path, newest: int) -> None:
    """Refuse a JSON file of a later version. One that is missing or damaged passes."""
    try:
        found = json.loads(path.read_bytes())["format_version"]
    except OSError, ValueError, TypeError, KeyError, RecursionError:
        return
    check_format_version(path, found, newest)


def read_settings(path: Path, parse: Callable[[str], Any]) -> Any:
    """A TOML or JSON file's content, after refusing what would exhaust the parser or the code that follows it."""
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(_MOST_CHARACTERS + 1)
    too_deep = InputError(f"{path} is nested more than {_MOST_LEVELS} levels deep. Check that it is the right file.")
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{path} has over {_MOST_CHARACTERS:,} characters. Check that it is the right file.")
    if number := _LONG_NUMBER.search(text):
        line = text.count("\n", 0, number.start()) + 1
        raise InputError(f"{path}, line {line}: a number has over {_MOST_DIGITS} digits. Shorten it.")
    if _LONG_DOTTED_KEY.search(text):
        raise too_deep
    try:
        level = [content := parse(text)]
    except RecursionError:
        raise too_deep from None
    for _ in range(_MOST_LEVELS + 1):
        holders = (
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        )
        level = [inner for holder in holders for inner in holder]
    if level:
        raise too_deep
    return content
