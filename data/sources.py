"""One interface to the kinds of corpus: built in, downloaded, and the user's own files of text or tokens."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from dropout_decay.base.errors import InputError
from dropout_decay.data.corpus import BUILT_IN_CORPORA, Corpus
from dropout_decay.data.downloads import DOWNLOADS, fetch
from dropout_decay.data.readers import discovery
from dropout_decay.data.readers.documents import DocumentReader, Part
from dropout_decay.data.readers.streams import format_suffix
from dropout_decay.data.readers.token_files import TOKEN_FILES, map_tokens
from dropout_decay.data.stdlib import built_in_documents, stdlib_folder
from dropout_decay.data.tokens.pieces import Keyed, keyed_pieces

DOWNLOADS_FOLDER = "downloads"
# A token file does not say where its documents end, so it is cut into pieces of one length.
_PIECE_TOKENS = 512
_BLOCK_TOKENS = 2048 * _PIECE_TOKENS


@dataclass(frozen=True)
class Source:
    address: list[str | None]
    """Which corpus this is. It stays the same when the text is edited."""
    version: str
    """Changes whenever the text may have."""
    read: Callable[[], Generator[Keyed]]
    holds_tokens: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    """What reading has passed over so far, by its kind."""


def locate(corpus: Corpus, cache_dir: Path, vocab_size: int) -> Source:
    if not corpus.is_named:
        return _own_files(corpus, vocab_size)
    name = corpus.sources[0]
    if name in BUILT_IN_CORPORA:
        folder = stdlib_folder()
        return Source([name, str(folder)], sys.version, lambda: keyed_pieces(built_in_documents(name, folder)))
    download = DOWNLOADS[name]

    def read() -> Generator[Keyed]:
        documents = DocumentReader(Corpus((name,))).read(Part(fetch(download, cache_dir / DOWNLOADS_FOLDER)))
        return keyed_pieces(islice(documents, download.max_rows))

    return Source([name], download.sha256, read)


def _own_files(corpus: Corpus, vocab_size: int) -> Source:
    files, passed_over = discovery.find_files(corpus.sources)
    notes: dict[str, str] = {}
    if passed_over:
        notes["types"] = f"Passed over {len(passed_over):,} file(s) of other types, such as {passed_over[0].name}."
    holds_tokens = {format_suffix(path) in TOKEN_FILES for path in files}
    if len(holds_tokens) > 1:
        raise InputError(f"{', '.join(corpus.sources)} has both text and token files. Give one kind.")

    def read() -> Generator[Keyed]:
        if True in holds_tokens:
            return _token_pieces(files, corpus, vocab_size, notes)
        return keyed_pieces(_documents(files, corpus, notes))

    address = [
        *(os.path.normpath(Path(source).absolute()) for source in corpus.sources),
        corpus.encoding,
        corpus.text_column,
    ]
    return Source(address, discovery.files_version(files), read, True in holds_tokens, notes)


def _sampled(n_bytes: int) -> str:
    return f"The corpus is too large to read whole, so about {n_bytes / 1e9:.2g} GB were read, from all over it."


def _documents(files: Sequence[Path], corpus: Corpus, notes: dict[str, str]) -> Iterator[str]:
    reader = DocumentReader(corpus, text_files_are_documents=discovery.text_files_are_documents(files))
    if sample := None if corpus.keep_order else discovery.even_sample(files, corpus.encoding):
        notes["sample"] = _sampled(discovery.SAMPLED_BYTES)
    for n_opened, part in enumerate(sample or map(Part, files), 1):
        try:
            yield from reader.read(part)
        except GeneratorExit:
            if n_opened < len(files):
                notes["enough"] = f"The first {n_opened:,} of {len(files):,} files, by name, were enough."
            raise
        except InputError as error:
            if any(Path(source).is_dir() for source in corpus.sources):
                cure = "If this file is no part of the corpus, give a glob in quotes, such as 'FOLDER/**/*.txt'."
                raise InputError(f"{error} {cure}") from error
            raise
        finally:
            if reader.n_empty_rows:
                notes["empty"] = f"Skipped {reader.n_empty_rows:,} row(s) without text."


def _token_pieces(files: Sequence[Path], corpus: Corpus, vocab_size: int, notes: dict[str, str]) -> Generator[Keyed]:
    """The files are one stream, so how it was sharded does not matter."""
    total, stride = sum(path.stat().st_size for path in files), 1
    if total > discovery.MOST_BYTES_READ_WHOLE and not corpus.keep_order:
        stride = round(total / discovery.SAMPLED_BYTES)
        notes["sample"] = _sampled(total // stride)
    pending, piece_bytes, n_blocks = b"", 4 * _PIECE_TOKENS, 0
    for path in files:
        for start in range(0, len(map_tokens(path)), _BLOCK_TOKENS):
            if (n_blocks := n_blocks + 1) % stride:
                continue
            # Mapped anew for each block, so that the pages already read do not stay in memory.
            block = map_tokens(path)[start : start + _BLOCK_TOKENS]
            if block.min() < 0 or block.max() >= vocab_size:
                raise InputError(
                    f"{path} holds ids from {block.min():,} to {block.max():,} or more, and the vocabulary has "
                    f"{vocab_size:,}. Give the tokenizer that made them as --tokenizer, or its size as --vocab-size."
                )
            pending += np.asarray(block, "<u4").tobytes()
            whole = len(pending) - len(pending) % piece_bytes
            for piece in (pending[at : at + piece_bytes] for at in range(0, whole, piece_bytes)):
                yield xxh3_64_intdigest(piece), piece, 0
            pending = pending[whole:]
    if pending:
        yield xxh3_64_intdigest(pending), pending, 0
