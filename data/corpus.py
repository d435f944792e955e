"""What a user says about a corpus, before anything is read."""

import codecs
import io
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from dropout_decay.base.errors import InputError

BUILT_IN_CORPORA = ("python-docs", "python-code")
NAMED_CORPORA = (*BUILT_IN_CORPORA, "wikitext103", "tinystories", "openwebtext10k")


def cache_folder(chosen: Path | None) -> Path:
    return Path(chosen or platformdirs.user_cache_path("dropout-decay")).expanduser()


def check_encoding(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), codecs.lookup(encoding).name)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a text encoding. Examples: utf-8, utf-16, cp1252.") from None
    return encoding


@dataclass(frozen=True)
class Corpus:
    sources: tuple[str, ...]
    """Files, folders and globs, or one of `NAMED_CORPORA`. Empty for a cache that already exists."""
    encoding: str = "utf-8-sig"
    text_column: str | None = None
    """The column or key that holds the documents, if it is not called "text"."""
    keep_order: bool = False
    """Whether the documents come as they are stored. Otherwise they are mixed."""
    tokenizer: str | None = None
    """A file, a folder or a Hub name. Without one, a tokenizer is trained on the corpus."""

    def __post_init__(self) -> None:
        if isinstance(self.sources, str):
            raise InputError(f"A corpus takes a tuple of sources: write ({self.sources!r},).")
        if not all(source.strip() for source in self.sources):
            raise InputError("A corpus path is empty. Give a file, a folder, a glob or a corpus's name.")
        if len(self.sources) > 1 and (named := set(self.sources) & set(NAMED_CORPORA)):
            raise InputError(
                f"The named corpus {min(named)} cannot be joined with other sources. "
                f"Give it alone, or write ./{min(named)} for a path of that name."
            )
        check_encoding(self.encoding)

    @property
    def is_named(self) -> bool:
        return len(self.sources) == 1 and self.sources[0] in NAMED_CORPORA

    @property
    def name(self) -> str:
        """A short label, without folders or extensions."""
        if not self.sources:
            return "cached-data"
        path = Path(self.sources[0]).absolute()
        stems = (part.split(".")[0] for part in reversed(path.parts[1:]) if not re.search(r"[*?]", part))
        label = next(filter(None, stems), "corpus")
        return label if len(self.sources) == 1 else f"{label}+{len(self.sources) - 1}"
