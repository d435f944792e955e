"""Corpora, the tokenizer, the token cache and its splits."""

from typing import TYPE_CHECKING

from dropout_decay.data.corpus import NAMED_CORPORA, Corpus

if TYPE_CHECKING:
    from dropout_decay.data.tokens.cache import TokenizedCorpus, load_cached_splits, prepare_tokens

__all__ = ["NAMED_CORPORA", "Corpus", "TokenizedCorpus", "load_cached_splits", "prepare_tokens"]


def __getattr__(name: str) -> object:
    # Commands that only name a corpus should not wait for numpy and tokenizers.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dropout_decay.data.tokens import cache

    return getattr(cache, name)
