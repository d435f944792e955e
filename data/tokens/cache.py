"""Tokens for a protocol: from the cache if it has them, otherwise built and stored first."""

import re
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy from filelock import FileLock

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.data.corpus import Corpus, cache_folder
from dropout_decay.data.difficulty import measure_difficulty
from dropout_decay.data.overlap import TextSample, sample_text
from dropout_decay.data.sources import Source, locate
from dropout_decay.data.tokens.leaks import RunFinder
from dropout_decay.data.tokens.pieces import in_order, mixed
from dropout_decay.data.tokens.splitting import Splits, characters_for, split_and_encode, tokenizer_sample_characters
from dropout_decay.data.tokens.store import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    Manifest,
    find_cache,
    hash_tokens,
    read_folder,
    read_manifest,
    write_folder,
)
from dropout_decay.data.tokens.tokenizer import MAX_VOCAB_SIZE, MIN_VOCAB_SIZE, Tokenizer
lazy from dropout_decay.base.progress import token_progress

_DECODE_BLOCK_TOKENS = 1 << 19


@dataclass(frozen=True, eq=False)
class TokenizedCorpus:
    name: str
    tokenizer: Tokenizer
    splits: Splits
    folder: Path
    manifest: Manifest | None
    """None for a cache from another program."""

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal training and validation tokens."""
        return hash_tokens(self.splits.train, self.splits.val)

    @cached_property
    def identity(self) -> str:
        """Equal for equal validation tokens, and so for protocols that differ only in their caps."""
        return hash_tokens(self.splits.val)

    @cached_property
    def difficulty(self) -> float | None:
        """Compressed bits per byte of validation text: lower for text that is easier to predict."""
        return measure_difficulty(self.tokenizer, self.splits.val) if self.tokenizer.has_text else None

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """The UTF-8 length of each token id, for bits per byte."""
        return self.tokenizer.token_bytes()

    @cached_property
    def text_sample(self) -> TextSample:
        """Of the text in both splits."""
        return sample_text(
            self.tokenizer.decode(tokens[start : start + _DECODE_BLOCK_TOKENS])
            for tokens in ((self.splits.train, self.splits.val) if self.tokenizer.has_text else ())
            for start in range(0, len(tokens), _DECODE_BLOCK_TOKENS)
        )

    @property
    def order(self) -> str:
        """ "mixed", or "kept" as it was stored."""
        return (self.manifest and self.manifest.order) or "kept"

    @cached_property
    def notes(self) -> list[str]:
        """How the splits were made, and what was left out of them."""
        if self.manifest is None or self.manifest.order is None:
            passages = RunFinder(self.tokenizer.spellings()).passages(self.splits.train)
            return [
                "These splits were made by another program or an earlier release, and are used as they are. "
                f"{passages.cover(self.splits.val).mean():.1%} of the validation tokens lie in a passage that is "
                "also in training."
            ]
        order = "mixed, so that validation and every prefix are alike" if self.order == "mixed" else "kept in order"
        return [f"The documents were {order}. {_set_aside(self.manifest)}", *self.manifest.notes]


def _set_aside(manifest: Manifest) -> str:
    share = manifest.set_aside_tokens / max(1, manifest.set_aside_tokens + manifest.train_tokens + manifest.val_tokens)
    return (
        f"{manifest.set_aside_tokens:,} tokens ({share:.1%} of those read) were set aside, so that validation shares "
        "no passage with training."
    )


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

    def check(self, corpus: TokenizedCorpus, description: str) -> TokenizedCorpus:
        n_train, n_val = len(corpus.splits.train), len(corpus.splits.val)
        can_be_short = n_train > 0 and n_val == self.val_tokens
        if (n_train >= self.train_tokens and n_val == self.val_tokens) or (self.allow_short_corpus and can_be_short):
            return corpus
        needed, manifest = self.train_tokens + self.val_tokens, corpus.manifest
        reasons = [_set_aside(manifest)] * bool(manifest.set_aside_tokens) + [*manifest.notes] if manifest else []
        raise InputError(
            f"{description} is too short by {max(needed - n_train - n_val, self.val_tokens - n_val):,} tokens: it has "
            f"{n_train + n_val:,}, and {needed:,} are needed ({self.train_tokens:,} for training and "
            f"{self.val_tokens:,} for validation). {''.join(f'{reason} ' for reason in reasons)}"
            "Use more text, or lower --stream-token-caps or --val-tokens"
            f"{'; only `prepare` takes --allow-short-corpus' if can_be_short else ''}."
        )


def prepare_tokens(
    corpus: Corpus,
    *,
    vocab_size: int,
    train_tokens: int,
    val_tokens: int,
    cache_dir: Path | None = None,
    allow_short_corpus: bool = False,
    begun_with: Collection[str] = (),
) -> TokenizedCorpus:
    """Exactly the tokens asked for, whatever the cache held before.

    `begun_with` has the fingerprints of a job that is being resumed. If a cache of version 1 holds the tokens of one,
    those are used, since the corpus would give other tokens now.
    """
    sizes = _Sizes(vocab_size, train_tokens, val_tokens, allow_short_corpus)
    cache_dir = cache_folder(cache_dir)

    def capped(whole: TokenizedCorpus) -> TokenizedCorpus:
        return replace(whole, splits=Splits(whole.splits.train[:train_tokens], whole.splits.val))

    if not corpus.sources:
        return capped(_from_cache(cache_dir, sizes))
    source = locate(corpus, cache_dir, vocab_size)
    if begun_with and not corpus.tokenizer:
        for earlier in map(capped, _version_1_caches(cache_dir, source, sizes)):
            if earlier.fingerprint in begun_with:
                return replace(earlier, name=corpus.name)
    return capped(_from_corpus(corpus, source, cache_dir, sizes))


def load_cached_splits(
    *,
    cache_dir: Path,
    vocab_size: int,
    max_required_train_tokens: int,
    val_tokens: int,
    allow_short_corpus: bool = False,
) -> tuple[Tokenizer, Splits]:
    """The published runner's entry point. `splits.train` is every training token that the cache has."""
    sizes = _Sizes(vocab_size, max_required_train_tokens, val_tokens, allow_short_corpus)
    whole = _from_cache(Path(cache_dir).expanduser(), sizes)
    return whole.tokenizer, whole.splits


def _open(folder: Path, manifest: Manifest | None, sizes: _Sizes) -> TokenizedCorpus:
    """The published layout: the last `val_tokens` are validation, and those before them training."""
    tokenizer, tokens = read_folder(folder, sizes.vocab_size, manifest)
    boundary = max(0, len(tokens) - sizes.val_tokens)
    # Our own validation tokens may share passages with each other, so none of them can be lent to training.
    n_train = manifest.train_tokens if manifest and manifest.order else boundary
    splits = Splits(tokens[:n_train], tokens[max(n_train, boundary) :])
    return TokenizedCorpus(manifest.name if manifest else Corpus(()).name, tokenizer, splits, folder, manifest)


def _from_cache(cache_dir: Path, sizes: _Sizes) -> TokenizedCorpus:
    folder = find_cache(cache_dir, sizes.vocab_size, sizes.train_tokens, sizes.val_tokens)
    return sizes.check(_open(folder, read_manifest(folder), sizes), f"The cache in {folder}")


def _version_1_caches(cache_dir: Path, source: Source, sizes: _Sizes) -> Iterator[TokenizedCorpus]:
    for path in sorted(cache_dir.glob(f"*-v{sizes.vocab_size}-*/{MANIFEST_NAME}")):
        manifest = read_manifest(path.parent)
        if manifest and manifest.format_version == 1 and manifest.source_version == source.version:
            with suppress(InputError):
                yield _open(path.parent, manifest, sizes)


def _from_corpus(corpus: Corpus, source: Source, cache_dir: Path, sizes: _Sizes) -> TokenizedCorpus:
    tokenizer = Tokenizer.load(corpus.tokenizer) if corpus.tokenizer else None
    if tokenizer and tokenizer.vocab_size > sizes.vocab_size:
        raise InputError(
            f"The tokenizer {corpus.tokenizer} has {tokenizer.vocab_size:,} tokens, more than vocab_size "
            f"({sizes.vocab_size:,}). Leave vocab_size out, and it is the tokenizer's."
        )
    choices = [sizes.vocab_size, sizes.val_tokens, corpus.keep_order, tokenizer and tokenizer.to_json()]
    label = re.sub(r"[^A-Za-z0-9]+", "-", corpus.name).strip("-")[:40] or "corpus"
    folder = cache_dir / f"{label}-v{sizes.vocab_size}-{content_hash([FORMAT_VERSION, source.address, *choices])[:16]}"
    found = _read_if_current(folder, source, sizes) or _build(folder, corpus, source, tokenizer, sizes)
    if not len(found.splits.train) + len(found.splits.val):
        raise InputError(f"The corpus {', '.join(corpus.sources)} holds no text. Check the path and the export.")
    return sizes.check(found, f"The corpus {', '.join(corpus.sources)}, without repeated documents,")


def _read_if_current(folder: Path, source: Source, sizes: _Sizes) -> TokenizedCorpus | None:
    """Needs no lock: the checksum also exposes a folder that is halfway through being rebuilt."""
    manifest = read_manifest(folder)
    if manifest is None or manifest.source_version != source.version:
        return None
    if manifest.train_tokens < sizes.train_tokens and not manifest.is_whole_corpus:
        return None
    try:
        return _open(folder, manifest, sizes)
    except InputError:
        return None


def _build(folder: Path, corpus: Corpus, source: Source, tokenizer: Tokenizer | None, sizes: _Sizes) -> TokenizedCorpus:
    vocab_size, total = sizes.vocab_size, sizes.train_tokens + sizes.val_tokens
    if source.holds_tokens:
        tokenizer = tokenizer or Tokenizer.of_bare_ids(vocab_size)
    # Enough for one pass to do, unless more than a third is set aside.
    sample_size = 6 * total if source.holds_tokens else characters_for(total, vocab_size)
    sample_size += 2 * tokenizer_sample_characters(MIN_VOCAB_SIZE if tokenizer else vocab_size)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if built_meanwhile := _read_if_current(folder, source, sizes):
                return built_meanwhile
            pieces = in_order(source.read()) if corpus.keep_order else mixed(source.read, sample_size)
            with closing(pieces), token_progress(corpus.name, total) as advance:
                built = split_and_encode(
                    pieces,
                    tokenizer,
                    vocab_size=vocab_size,
                    train_tokens=sizes.train_tokens,
                    val_tokens=sizes.val_tokens,
                    advance=advance,
                )
            write_folder(
                folder,
                built,
                vocab_size,
                name=corpus.name,
                source_version=source.version,
                is_whole_corpus=len(built.splits.train) < sizes.train_tokens,
                order="kept" if corpus.keep_order else "mixed",
                notes=list(source.notes.values()),
            )
            return _open(folder, read_manifest(folder), sizes)
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {folder.parent} ({error}). Choose another --cache-dir."
        ) from error
