"""From the files, folders and globs that a user gave to a list of files in a stable order."""

import glob
import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from dropout_decay.data.corpus import NAMED_CORPORA
from dropout_decay.data.records import RECORD_READERS
from dropout_decay.data.streams import format_suffix
from dropout_decay.schedules.errors import InputError, suggestion

CORPUS_SUFFIXES = ("", ".txt", ".text", ".md", ".rst", ".raw", ".tokens", *RECORD_READERS)
HASHED_BYTES = 1 << 25
_CONTAINER_SUFFIXES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".pdf", ".docx", ".xlsx", ".arrow", ".npy")
# What lies beside a corpus without being part of it, our own cache included.
_COMPANION = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|tokenizer-v\d+|token-cache)\.json|"
    r"tokens-v\d+-uint\d+\.npy|icon\r|__macosx|__pycache__|\..*",
    re.IGNORECASE,
)


def find_files(sources: Iterable[str]) -> tuple[list[Path], list[Path]]:
    """The files to read, and those in the folders that are passed over for their extension."""
    files: list[Path] = []
    passed_over: list[Path] = []
    for source in sources:
        for path in _expand(source):
            if path.is_dir():
                for file in _in_natural_order(_walk(path)):
                    (files if format_suffix(file) in CORPUS_SUFFIXES else passed_over).append(file)
            elif not path.is_file():
                raise InputError(f"{path} is not a regular file. Save the text in one and give its path.")
            elif format_suffix(path) in _CONTAINER_SUFFIXES:
                raise InputError(f"{path} cannot be read as a corpus. Unpack it, or export its text.")
            else:
                files.append(path)
    if not files:
        raise InputError(
            f"No corpus files were found in {', '.join(sources)}. A folder is searched for "
            f"{' '.join(filter(None, CORPUS_SUFFIXES))}; to read others as text, give a glob such as "
            "'FOLDER/**/*.py'."
        )
    return list(dict.fromkeys(files)), passed_over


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
