"""Tokens for a protocol: from the cache if it has them, otherwise built and stored first."""

import re
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dropout_decay.data.corpus import Corpus, cache_folder
from dropout_decay.data.difficulty import measure_difficulty
from dropout_decay.data.existing import find_cache
from dropout_decay.data.overlap import hash_passages
from dropout_decay.data.sources import Source, locate
from dropout_decay.data.splitting import Splits, split_and_encode
from dropout_decay.data.store import FORMAT_VERSION, hash_tokens, read_folder, read_manifest, write_folder
from dropout_decay.data.tokenizer import MAX_VOCAB_SIZE, MIN_VOCAB_SIZE, Tokenizer, Tokens
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.files import content_hash

_DECODE_BLOCK_TOKENS = 1 << 19


@dataclass(frozen=True, eq=False)
class TokenizedCorpus:
    name: str
    tokenizer: Tokenizer
    splits: Splits
    folder: Path

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal training and validation tokens."""
        return hash_tokens(self.splits.train, self.splits.val)

    @cached_property
    def identity(self) -> str:
        """Equal for equal validation tokens, and so for protocols that differ only in their caps."""
        return hash_tokens(self.splits.val)

    @cached_property
    def difficulty(self) -> float:
        """Compressed bits per byte of validation text: lower for text that is easier to predict."""
        return measure_difficulty(self.tokenizer, self.splits.val)

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """The UTF-8 length of each token id, for bits per byte."""
        return self.tokenizer.token_bytes()

    @cached_property
    def passage_hashes(self) -> NDArray[np.uint64]:
        """A sorted sample of the text in both splits, to compare with `overlap.shared_passages`."""
        texts = (
            self.tokenizer.decode(tokens[start : start + _DECODE_BLOCK_TOKENS])
            for tokens in (self.splits.train, self.splits.val)
            for start in range(0, len(tokens), _DECODE_BLOCK_TOKENS)
        )
        return np.array(hash_passages(texts), dtype=np.uint64)


@dataclass(frozen=True)
class _Sizes:
    vocab_size: int
    train_tokens: int
    val_tokens: int
    allow_short_corpus: bool

    def __post_init__(self) -> None:
        if not MIN_VOCAB_SIZE <= self.vocab_size <= MAX_VOCAB_SIZE:
            raise InputError(
                f"--vocab-size must be from {MIN_VOCAB_SIZE} (a token for each byte) to {MAX_VOCAB_SIZE:,}, "
                f"not {self.vocab_size}."
            )
        if min(self.train_tokens, self.val_tokens) < 1:
            raise InputError(
                f"--stream-token-caps and --val-tokens must be positive, not {self.train_tokens} and {self.val_tokens}."
            )

    def split(self, tokens: Tokens, description: str) -> Splits:
        """The published layout: the last `val_tokens` are validation, and all before them training."""
        needed = self.train_tokens + self.val_tokens
        can_be_short = len(tokens) > self.val_tokens
        if len(tokens) < needed and not (self.allow_short_corpus and can_be_short):
            raise InputError(
                f"{description} is too short by {needed - len(tokens):,} tokens: it has {len(tokens):,}, and "
                f"{needed:,} are needed ({self.train_tokens:,} for training and {self.val_tokens:,} for "
                "validation). Use more text, or lower --stream-token-caps or --val-tokens"
                f"{'; only `prepare` takes --allow-short-corpus' if can_be_short else ''}."
            )
        return Splits(tokens[: -self.val_tokens], tokens[-self.val_tokens :])


def prepare_tokens(
    corpus: Corpus,
    *,
    vocab_size: int,
    train_tokens: int,
    val_tokens: int,
    cache_dir: Path | None = None,
    allow_short_corpus: bool = False,
) -> TokenizedCorpus:
    """Exactly the tokens asked for, whatever the cache held before."""
    sizes = _Sizes(vocab_size, train_tokens, val_tokens, allow_short_corpus)
    cache_dir = cache_folder(cache_dir)
    whole = _from_corpus(corpus, cache_dir, sizes) if corpus.sources else _from_cache(cache_dir, sizes)
    splits = Splits(whole.splits.train[:train_tokens], whole.splits.val)
    return TokenizedCorpus(whole.name, whole.tokenizer, splits, whole.folder)


def load_cached_splits(
    *,
    cache_dir: Path,
    vocab_size: int,
    max_required_train_tokens: int,
    val_tokens: int,
    allow_short_corpus: bool = False,
) -> tuple[Tokenizer, Splits]:
    """The published runner's entry point. `splits.train` is every token before the validation split."""
    sizes = _Sizes(vocab_size, max_required_train_tokens, val_tokens, allow_short_corpus)
    whole = _from_cache(Path(cache_dir).expanduser(), sizes)
    return whole.tokenizer, whole.splits


def _from_cache(cache_dir: Path, sizes: _Sizes) -> TokenizedCorpus:
    folder = find_cache(cache_dir, sizes.vocab_size, sizes.train_tokens, sizes.val_tokens)
    manifest = read_manifest(folder)
    tokenizer, tokens = read_folder(folder, sizes.vocab_size, manifest)
    name = manifest.name if manifest else Corpus(()).name
    return TokenizedCorpus(name, tokenizer, sizes.split(tokens, f"The cache in {folder}"), folder)


def _from_corpus(corpus: Corpus, cache_dir: Path, sizes: _Sizes) -> TokenizedCorpus:
    source = locate(corpus)
    key = content_hash([FORMAT_VERSION, source.address, sizes.vocab_size, sizes.val_tokens])
    label = re.sub(r"[^A-Za-z0-9]+", "-", corpus.name).strip("-")[:40] or "corpus"
    folder = cache_dir / f"{label}-v{sizes.vocab_size}-{key[:16]}"
    tokenizer, tokens = _read_if_current(folder, source, sizes) or _build(folder, corpus.name, source, sizes)
    if len(tokens) == 0:
        raise InputError(f"The corpus {', '.join(corpus.sources)} holds no text. Check the path and the export.")
    splits = sizes.split(tokens, f"The corpus {', '.join(corpus.sources)}, without repeated text,")
    return TokenizedCorpus(corpus.name, tokenizer, splits, folder)


def _read_if_current(folder: Path, source: Source, sizes: _Sizes) -> tuple[Tokenizer, Tokens] | None:
    """Needs no lock: the checksum also exposes a folder that is halfway through being rebuilt."""
    manifest = read_manifest(folder)
    if manifest is None or manifest.source_version != source.version:
        return None
    if manifest.train_tokens < sizes.train_tokens and not manifest.is_whole_corpus:
        return None
    try:
        return read_folder(folder, sizes.vocab_size, manifest)
    except InputError:
        return None


def _build(folder: Path, name: str, source: Source, sizes: _Sizes) -> tuple[Tokenizer, Tokens]:
    from filelock import FileLock

    from dropout_decay.data.progress import token_progress

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if built_meanwhile := _read_if_current(folder, source, sizes):
                return built_meanwhile
            total = sizes.train_tokens + sizes.val_tokens
            with closing(source.read()) as text, token_progress(name, total) as advance:
                tokenizer, splits = split_and_encode(
                    text,
                    vocab_size=sizes.vocab_size,
                    train_tokens=sizes.train_tokens,
                    val_tokens=sizes.val_tokens,
                    advance=advance,
                )
            write_folder(
                folder,
                tokenizer,
                splits,
                name=name,
                source_version=source.version,
                vocab_size=sizes.vocab_size,
                is_whole_corpus=len(splits.train) < sizes.train_tokens,
            )
            return read_folder(folder, sizes.vocab_size, read_manifest(folder))
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {folder.parent} ({error}). Choose another --cache-dir."
        ) from error
