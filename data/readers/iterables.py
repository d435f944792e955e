"""A corpus given as Python objects. It is saved as a file, which a resumed job and its workers can read again."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.data.corpus import NAMED_CORPORA, cache_folder
from dropout_decay.data.readers import discovery
from dropout_decay.data.readers.documents import not_text
from dropout_decay.data.readers.records import find_column, is_missing

DOCUMENTS_FOLDER = "documents"
# Too little text for any study, so a list this short is one of paths, perhaps mistyped.
_FEWEST_CHARACTERS = 1000
_LIKE_A_PATH = re.compile(r"[!-~]*[/*.][\w*]+/?", re.ASCII)


def _is_source(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, Path)
    exists = os.path.exists(os.path.expanduser(item))  # noqa: PTH110, PTH111 (Path's raise on a long text)
    return exists or item in NAMED_CORPORA or (len(item) < 4096 and bool(_LIKE_A_PATH.fullmatch(item)))


def is_documents(given: object) -> bool:
    """Whether it is the text itself, and not a source or a list of them."""
    if isinstance(given, str | bytes | Path) or not isinstance(given, Iterable):
        return False
    if not isinstance(given, list | tuple):
        return True
    if any(isinstance(item, Iterable) and not isinstance(item, str | Mapping) for item in given[:1]):
        return False  # several corpora
    first = given[:100]
    return sum(len(str(item)) for item in given[:1000]) >= _FEWEST_CHARACTERS and 2 * sum(map(_is_source, first)) < len(
        first
    )


def texts_of(given: Any, text_column: str | None = None) -> Iterator[str]:
    """The strings of an iterable, or of the text column of a data set, a frame or an iterable of dicts."""
    column, values = text_column or "text", given
    if isinstance(given, Mapping):
        raise InputError(f"The corpus is a mapping of {list(given)[:10]}. Choose a split or a column of it.")
    # Looping over a frame gives its columns' names, and looping over a data set decodes every column.
    if (names := getattr(given, "column_names", getattr(given, "columns", None))) is not None:
        column = find_column("The corpus", map(str, names), "text_column", column)
        if hasattr(given, "select_columns"):
            values = chain.from_iterable(batch[column] for batch in given.select_columns(column).iter(1000))
        else:
            values = given[column]
    for number, value in enumerate(values, start=1):
        if isinstance(value, Mapping):
            value = value[find_column(f"Document {number} of the corpus", value, "text_column", column)]
        elif hasattr(value, "as_py"):  # an element of an Arrow array
            value = value.as_py()
        if isinstance(value, str):
            yield value
        elif not is_missing(value):
            raise not_text(f"Document {number} of the corpus", value)


def save_documents(
    given: Any, text_column: str | None, cache_dir: Path | None, enough_characters: int | None = None
) -> str | list[str]:
    """The path of a file of the documents, named by its content. Reading stops at `enough_characters`."""
    documents = iter(given)
    if not isinstance(given, Mapping) and iter(given) is documents:  # it can be read only once
        if isinstance(first := next(documents, None), Path):
            return [str(path) for path in (first, *documents)]
        given = chain([first], documents)
    folder = cache_folder(cache_dir).absolute() / DOCUMENTS_FOLDER
    scratch, digest, size = folder / f".{uuid.uuid4().hex}", hashlib.sha256(), 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            for text in texts_of(given, text_column):
                line = json.dumps(text, ensure_ascii=False).encode(errors="replace") + b"\n"
                file.write(line)
                digest.update(line)
                size += len(text)
                if size > (enough_characters or discovery.MOST_BYTES_READ_WHOLE):
                    if enough_characters:
                        break
                    raise InputError(
                        f"The corpus has over {discovery.MOST_BYTES_READ_WHOLE:,} characters, too many to mix from "
                        "an iterable. Give a sample of it, or its files, or keep_order=True to use its beginning."
                    )
        target = folder / f"documents-{digest.hexdigest()[:12]}.jsonl"
        # One that is there already keeps its times, by which the token cache knows it.
        if not (target.exists() and target.stat().st_size == scratch.stat().st_size):
            scratch.replace(target)
    except OSError as error:
        raise InputError(f"Cannot save the corpus in {folder} ({error}). Choose another cache_dir.") from error
    finally:
        if scratch.exists():
            scratch.unlink()
    return str(target)
