"""Corpora, the tokenizer, the token cache and its splits."""

from dropout_decay.data.corpus import NAMED_CORPORA, Corpus
lazy from dropout_decay.data.tokens.cache import TokenizedCorpus, load_cached_splits, prepare_tokens

__all__ = ["NAMED_CORPORA", "Corpus", "TokenizedCorpus", "load_cached_splits", "prepare_tokens"]
