"""Writing files so that a reader sees the old content or the new, never a part."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dropout_decay.schedules.errors import InputError

GIB = 2**30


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


def write_text(target: Path, text: str) -> None:
    with atomic_path(target) as scratch:
        scratch.write_text(text, encoding="utf-8")


def file_label(name: str) -> str:
    """As much of a user's name as is safe in a path."""
    label = re.sub(r"[^\w.-]+", "-", name).strip(".-")
    # What tells two long names apart may lie past the cut.
    return label if len(label) <= 60 else f"{label[:53]}-{content_hash(name)[:6]}"


def content_hash(content: object) -> str:
    """SHA-256 of JSON-like content, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, allow_nan=False).encode()).hexdigest()


def check_format_version(path: Path | str, found: object, supported: int) -> None:
    if found != supported:
        raise InputError(
            f"{path} has format version {found!r}, but this release reads version {supported}. "
            "Upgrade dropout-decay to open it."
        )


def check_json_version(path: Path, supported: int) -> None:
    """Refuse a JSON file of another version. One that is missing or damaged passes."""
    try:
        found = json.loads(path.read_bytes())["format_version"]
    except (OSError, ValueError, TypeError, KeyError):
        return
    check_format_version(path, found, supported)
