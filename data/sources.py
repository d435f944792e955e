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
from dropout_decay.schedules.errors import InputError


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
        for n_opened, path in enumerate(files, 1):
            try:
                yield from read_text(path, corpus)
            except GeneratorExit:
                if n_opened < len(files):
                    print(f"The first {n_opened:,} of {len(files):,} files, by name, are enough.", file=sys.stderr)
                raise
            except InputError as error:
                if any(Path(source).is_dir() for source in corpus.sources):
                    cure = "If this file is no part of the corpus, give a glob in quotes, such as 'FOLDER/**/*.txt'."
                    raise InputError(f"{error} {cure}") from error
                raise

    paths = [os.path.normpath(Path(source).absolute()) for source in corpus.sources]
    return Source([*paths, corpus.encoding, corpus.text_column], files_version(files), read)
