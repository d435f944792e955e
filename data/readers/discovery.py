"""From the files, folders and globs that a user gave to the files, or parts of them, that are read."""

import glob
import hashlib
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

lazy import pyarrow.parquet

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.data.corpus import NAMED_CORPORA
from dropout_decay.data.readers.documents import PLAIN_TEXT, Part
from dropout_decay.data.readers.records import JSON_LINES, PARQUET, TABLES
from dropout_decay.data.readers.streams import damaged, format_suffix, is_compressed
from dropout_decay.data.readers.token_files import TOKEN_FILES

HASHED_BYTES = 1 << 25
# A corpus of more bytes on disk than the first figure is sampled down to about the second.
MOST_BYTES_READ_WHOLE, SAMPLED_BYTES = 4 * 10**9, 2 * 10**9
_PARTS_IN_A_SAMPLE, _FEWEST_PARTS = 512, 16
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

_TEXT = (*PLAIN_TEXT, ".md", ".rst", *TABLES)
_SOURCE_CODE = re.compile(
    r"\.(py|pyi|c|h|cc|cpp|hpp|cu|cs|go|rs|java|kt|scala|swift|js|jsx|ts|tsx|rb|php|pl|lua|r|jl|hs|ml|sh|sql|tex|lean)"
)
# Fewer source files than this beside other text are taken for the scripts that made it.
_FEWEST_SOURCE_FILES = 5
_MANY_FILES, _SMALL_FILE_BYTES = 32, 1 << 15
_CONTAINERS = (".zip", ".tar", ".tgz", ".7z", ".rar", ".pdf", ".docx", ".xlsx", ".npz")
# What lies beside a corpus without being part of it, our own cache included.
_COMPANION = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_(infos?|dict)|tokenizer(-v\d+)?|token-cache)\.json|"
    r"tokens-v\d+-uint\d+\.npy|icon\r|__macosx|__pycache__|\..*",
    re.IGNORECASE,
)


def find_files(sources: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The files to read, and those in the folders that are passed over for their extension."""
    files: list[Path] = []
    passed_over: list[Path] = []
    for source in sources:
        for path in _expand(source):
            if path.is_dir():
                found = _in_natural_order(_walk(path))
                files += (chosen := _corpus_files(found))
                passed_over += sorted(set(found).difference(chosen))
            elif not path.is_file():
                raise InputError(f"{path} is not a regular file. Save the text in one and give its path.")
            elif format_suffix(path) in _CONTAINERS:
                raise InputError(f"{path} cannot be read as a corpus. Unpack it, or export its text.")
            else:
                files.append(path)
    if not files:
        raise InputError(
            f"No corpus files were found in {', '.join(sources)}. A folder is searched for source code and for "
            f"{' '.join(filter(None, (*_TEXT, *TOKEN_FILES)))}; to read others as text, give a glob such as "
            "'FOLDER/**/*.html'."
        )
    return list(dict.fromkeys(files)), passed_over


def _corpus_files(found: list[Path]) -> list[Path]:
    suffixes = {path: format_suffix(path) for path in found}
    text = [path for path in found if suffixes[path] in _TEXT]
    code = {path for path in found if _SOURCE_CODE.fullmatch(suffixes[path])}
    tokens = [path for path in found if suffixes[path] in TOKEN_FILES]
    if len(code) < _FEWEST_SOURCE_FILES and (text or tokens):
        return text or tokens
    # Among source files, JSON is configuration, and a file without an extension is a program or a build's.
    return [path for path in found if path in code or (suffixes[path] in _TEXT and suffixes[path] not in (".json", ""))]


def text_files_are_documents(files: Iterable[Path]) -> bool:
    """Many small text files are a document each, as notes or letters are, where a few large ones are shards."""
    sizes = sorted(path.stat().st_size for path in files if format_suffix(path) in PLAIN_TEXT)
    return len(sizes) >= _MANY_FILES and sizes[len(sizes) // 2] <= _SMALL_FILE_BYTES


def _parts_of(path: Path, most_bytes: int, encoding: str) -> Iterator[Part]:
    size, suffix = path.stat().st_size, format_suffix(path)
    can_seek = size > most_bytes and not is_compressed(path)
    if can_seek and suffix in PARQUET:
        try:
            n_groups = pyarrow.parquet.read_metadata(path).num_row_groups
        except pyarrow.ArrowException as error:
            raise damaged(path, error) from error
        yield from (Part(path, size // n_groups, row_group=group) for group in range(n_groups))
    elif can_seek and suffix in (*JSON_LINES, *PLAIN_TEXT) and "\n".encode(encoding).endswith(b"\n"):
        yield from (Part(path, most_bytes, start=start) for start in range(0, size, most_bytes))
    else:
        yield Part(path, size)


def even_sample(files: Sequence[Path], encoding: str) -> list[Part] | None:
    """Parts from all over a corpus that is too large to read whole, or None if it is not."""
    total = sum(path.stat().st_size for path in files)
    if total <= MOST_BYTES_READ_WHOLE:
        return None
    share, part_bytes = SAMPLED_BYTES / total, SAMPLED_BYTES // _PARTS_IN_A_SAMPLE
    parts = [part for path in files for part in _parts_of(path, part_bytes, encoding)]
    if len(parts) < _FEWEST_PARTS:  # their beginnings would not be like the whole
        return None
    # A part too large to be one of many gives its beginning. Multiples of the golden ratio spread the others
    # evenly, without a period that the order of the files could share.
    return [
        replace(part, share=share) if is_large else part
        for index, part in enumerate(parts)
        if (is_large := part.size > 8 * part_bytes) or index * _GOLDEN_RATIO % 1 < share
    ]


def _expand(source: str) -> list[Path]:
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (Path's raises on "~name.txt")
    if path.exists():
        return [path]
    # Brackets in the folders that exist are part of their names, not of the pattern.
    root = next(parent for parent in path.parents if parent.exists())
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not matches:
        hint = f" As a name: {suggestion(source, NAMED_CORPORA)}" if re.fullmatch(r"[\w-]+", source) else ""
        raise InputError(f"The corpus {source} matches no file or folder. Check the path.{hint}")
    return _in_natural_order(root / match for match in matches)


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    files: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not _COMPANION.fullmatch(name) and Path(parent, name).resolve() not in visited
        ]
        if "state.json" in names and any(name.endswith(".arrow") for name in names):
            # A saved data set. Beside its rows, `map` and `filter` leave copies of them.
            names = [name for name in names if name.endswith(".arrow") and not name.startswith("cache-")]
        files += (Path(parent, name) for name in names if not _COMPANION.fullmatch(name))
    return files


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted alike on every system, with part-2 before part-10."""

    def key(path: Path) -> tuple[list[str], str]:
        name = unicodedata.normalize("NFC", path.as_posix())
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name).split("/"), name

    return sorted(paths, key=key)


def files_version(files: Iterable[Path]) -> str:
    """A hash that changes whenever the files do, at a cost that does not grow with their size.

    The first `HASHED_BYTES` count by content. The rest count by status, whose change time moves
    with every write even if the modification time is put back.
    """
    digest = hashlib.sha256()
    budget = HASHED_BYTES
    for path in files:
        try:
            status = path.stat()
            digest.update(repr((path.name, status.st_size)).encode())
            if status.st_size > budget:
                digest.update(repr((status.st_ino, status.st_mtime_ns, status.st_ctime_ns)).encode())
            if budget > 0 and status.st_size > 0:
                with path.open("rb") as file:
                    digest.update(file.read(min(budget, status.st_size)))
                budget -= status.st_size
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return digest.hexdigest()
