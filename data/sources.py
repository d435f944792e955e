"""One interface to the three kinds of corpus: built in, downloaded, and the user's own files."""

import os
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.data.corpus import BUILT_IN_CORPORA, Corpus
from dropout_decay.data.discovery import files_version, find_files
from dropout_decay.data.downloads import DOWNLOADS, fetch
from dropout_decay.data.reading import DOCUMENT_END, read_text
from dropout_decay.data.stdlib import built_in_documents, stdlib_folder


@dataclass(frozen=True)
class Source:
    address: list[str | None]
    """Which corpus this is. It stays the same when the text is edited."""
    version: str
    """Changes whenever the text may have."""
    read: Callable[[], Generator[str, None, None]]
    """Streams the text, with a blank line after each document."""


def locate(corpus: Corpus) -> Source:
    if not corpus.is_named:
        return _own_files(corpus)
    name = corpus.sources[0]
    if name in BUILT_IN_CORPORA:
        folder = stdlib_folder()
        return Source(
            [name, str(folder)],
            sys.version,
            lambda: (document + DOCUMENT_END for document in built_in_documents(name, folder)),
        )
    download = DOWNLOADS[name]

    def read() -> Generator[str, None, None]:
        yield from read_text(fetch(download), Corpus((name,)), download.max_rows)

    return Source([name], download.sha256, read)


def _own_files(corpus: Corpus) -> Source:
    files, passed_over = find_files(corpus.sources)

    def read() -> Generator[str, None, None]:
        if passed_over:
            print(
                f"Passing over {len(passed_over)} file(s) of other types, such as {passed_over[0]}.",
                file=sys.stderr,
            )
        for path in files:
            yield from read_text(path, corpus)

    paths = [os.path.normpath(Path(source).absolute()) for source in corpus.sources]
    return Source([*paths, corpus.encoding, corpus.text_column], files_version(files), read)
