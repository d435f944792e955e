"""Opening a user's file, compressed or not, so that any failure to read it names the file."""

import bz2
import io
import lzma
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from isal import igzip, isal_zlib

from dropout_decay.base.errors import InputError

_GzipError: type[Exception] = isal_zlib.error  # type: ignore[assignment]  # its stub has it as an instance
MAX_ROW_CHARACTERS = 1 << 26


def _open_zstd(path: Path) -> Any:
    # A window of 2 GiB is the largest that the format allows, and the one that forum dumps use.
    return zstd.open(path, options={zstd.DecompressionParameter.window_log_max: 31})


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": igzip.open,
    ".gzip": igzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in DECOMPRESSORS


def format_suffix(path: Path) -> str:
    """The extension that tells the format: ".csv" for "Runs.CSV.gz"."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def damaged(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path} is cut short, damaged or not what its extension says ({cause}). Copy or export it again."
    )


def wrong_encoding(path: Path, encoding: str) -> InputError:
    return InputError(
        f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its encoding "
        "with --encoding (such as cp1252 or utf-16)."
    )


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as stream:
            yield stream
    except (OSError, EOFError, _GzipError, lzma.LZMAError, zstd.ZstdError) as error:
        # The system's errors have a description; those of the decompressors do not.
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {reason}. Check the path and its permissions.") from error
        raise damaged(path, error) from error


@contextmanager
def as_text(stream: IO[bytes], path: Path, encoding: str) -> Iterator[IO[str]]:
    """The stream's text, with every kind of line end read as a newline."""
    try:
        yield io.TextIOWrapper(stream, encoding)
    except UnicodeError as error:
        if getattr(error, "reason", "") in ("unexpected end of data", "truncated data"):
            raise damaged(path, "it ends inside a character, or needs another --encoding") from error
        raise wrong_encoding(path, encoding) from error


def bounded_lines(stream: IO[str], path: Path) -> Iterator[str]:
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path} has a line of over {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
            )
        yield line
