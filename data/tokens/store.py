"""Cache folders on disk, and finding one without its corpus. Each has the two published files, and ours a manifest."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import atomic_path, check_json_version, write_text
from dropout_decay.data.readers.streams import damaged
from dropout_decay.data.tokens.splitting import Built
from dropout_decay.data.tokens.tokenizer import Tokenizer, Tokens, token_dtype

# Raise this with any change to the layout or to how text becomes tokens: it is part of a folder's key.
FORMAT_VERSION = 2
MANIFEST_NAME = "token-cache.json"
_HASH_BLOCK_TOKENS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    name: str
    source_version: str
    vocab_size: int
    train_tokens: int
    val_tokens: int
    is_whole_corpus: bool
    checksum: str
    order: str | None = None
    """"mixed" or "kept". Version 1 has none of these three fields."""
    set_aside_tokens: int = 0
    notes: Sequence[str] = ()


def tokenizer_path(folder: Path, vocab_size: int) -> Path:
    return folder / f"tokenizer-v{vocab_size}.json"


def tokens_path(folder: Path, vocab_size: int) -> Path:
    return folder / f"tokens-v{vocab_size}-{token_dtype(vocab_size)}.npy"


def hash_tokens(*arrays: Tokens) -> str:
    """SHA-256 of the values and of where each array ends, whatever type they are stored in."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(len(array).to_bytes(8, "little"))
        for start in range(0, len(array), _HASH_BLOCK_TOKENS):
            digest.update(array[start : start + _HASH_BLOCK_TOKENS].astype("<u4").data)
    return digest.hexdigest()


def _checksum(tokenizer_json: str, tokens: Tokens) -> str:
    digest = hashlib.sha256(tokenizer_json.encode())
    digest.update(tokens.data)
    return digest.hexdigest()


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder has no manifest that this release can read."""
    try:
        manifest = Manifest(**json.loads((folder / MANIFEST_NAME).read_bytes()))
    except OSError, ValueError, TypeError, RecursionError:
        return None
    return manifest if manifest.format_version in (1, FORMAT_VERSION) else None


def write_folder(folder: Path, built: Built, vocab_size: int, **about: Any) -> None:
    """`about` has the fields of the manifest that the tokens do not show."""
    tokens = np.concatenate([built.splits.train, built.splits.val], dtype=token_dtype(vocab_size))
    tokenizer_json = built.tokenizer.to_json()
    manifest = Manifest(
        vocab_size=vocab_size,
        train_tokens=len(built.splits.train),
        val_tokens=len(built.splits.val),
        set_aside_tokens=built.set_aside_tokens,
        checksum=_checksum(tokenizer_json, tokens),
        **about,
    )
    write_text(tokenizer_path(folder, vocab_size), tokenizer_json)
    with atomic_path(tokens_path(folder, vocab_size)) as scratch:
        np.save(scratch, tokens)
    write_text(folder / MANIFEST_NAME, json.dumps(asdict(manifest), indent=2) + "\n")


def read_folder(folder: Path, vocab_size: int, manifest: Manifest | None) -> tuple[Tokenizer, Tokens]:
    """The tokenizer and the memory-mapped tokens, checked against each other and any manifest."""
    path = tokenizer_path(folder, vocab_size)
    try:
        tokenizer_json = path.read_text(encoding="utf-8-sig")
        tokenizer = Tokenizer.from_json(tokenizer_json)
        path = tokens_path(folder, vocab_size)
        tokens = np.lib.format.open_memmap(path, mode="r")
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Copy it there, or build a cache with --corpus.") from error
    except Exception as error:  # A damaged header reaches numpy's Python parser, whose errors vary.
        raise damaged(path, error) from error
    if tokens.ndim != 1 or tokens.dtype.kind != "u":
        raise damaged(path, f"it holds {tokens.dtype} of shape {tokens.shape}, not a flat array of tokens")
    if manifest is not None:
        if _checksum(tokenizer_json, tokens) != manifest.checksum:
            raise InputError(f"The cache in {folder} has changed since it was built. Rebuild it with --corpus.")
    elif (largest := int(tokens.max(initial=0))) >= tokenizer.vocab_size:
        raise InputError(
            f"{path} holds token {largest}, but the tokenizer beside it has only {tokenizer.vocab_size}. "
            "Copy both files from the same cache."
        )
    return tokenizer, tokens


def find_cache(cache_dir: Path, vocab_size: int, train_tokens: int, val_tokens: int) -> Path:
    """`cache_dir` if it holds the published files, or else the one folder of ours in it that fits."""
    published = tokenizer_path(cache_dir, vocab_size), tokens_path(cache_dir, vocab_size)
    is_ours = (cache_dir / MANIFEST_NAME).exists()
    if not is_ours and any(path.exists() for path in published):
        return cache_dir
    folders = [cache_dir] if is_ours else sorted(path.parent for path in cache_dir.glob(f"*/{MANIFEST_NAME}"))
    caches = {folder: manifest for folder in folders if (manifest := read_manifest(folder))}
    # A longer validation split than the cache's own would take in text that the tokenizer has seen.
    usable = {
        folder: manifest
        for folder, manifest in caches.items()
        if manifest.vocab_size == vocab_size and manifest.val_tokens >= val_tokens
    }
    long_enough = {folder: manifest for folder, manifest in usable.items() if manifest.train_tokens >= train_tokens}
    choices = long_enough or usable
    if len(choices) == 1:
        return next(iter(choices))
    if choices:
        raise InputError(
            f"{cache_dir} holds several caches. Give one of them as --cache-dir, or name the corpus with "
            f"--corpus:{_listing(choices)}"
        )
    for folder in folders:
        check_json_version(folder / MANIFEST_NAME, FORMAT_VERSION)
    others = "".join(f"\n  {path}" for path in sorted(cache_dir.glob("tokens-v*.npy")) if not is_ours)
    others += _listing(caches)
    raise InputError(
        f"{cache_dir} has no cache with a vocabulary of {vocab_size} and {val_tokens:,} validation tokens "
        f"({published[0].name} and {published[1].name}). Check --cache-dir, --vocab-size and --val-tokens, "
        f"or build one with --corpus.{' It holds:' if others else ''}{others}"
    )


def _listing(caches: dict[Path, Manifest]) -> str:
    return "".join(
        f"\n  {folder} (vocabulary {manifest.vocab_size}, {manifest.train_tokens:,} training and "
        f"{manifest.val_tokens:,} validation tokens)"
        for folder, manifest in caches.items()
    )
