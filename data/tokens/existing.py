"""Opening a cache without its corpus, as --use-cached-data does."""

from pathlib import Path

from dropout_decay.data.tokens.store import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    Manifest,
    read_manifest,
    tokenizer_path,
    tokens_path,
)
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.files import check_json_version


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
