"""Telling which of a schedule's sites a rate belongs to."""

import re
from collections.abc import Mapping

from torch import nn

from dropout_decay.schedules.errors import InputError, suggestion
from dropout_decay.schedules.schedule import SITES
from dropout_decay.schedules.training.discovery import Holder, matching, words

_ATTENTION = r"att|attn|attention"
_EMBEDDING = r"emb|embd|embed|embeddings?|pos|positional"
_FEED_FORWARD = r"mlp|ff|ffn|feedforward|feed_forward"


def sites_of(holders: list[Holder], told: Mapping[str, str]) -> list[str | None]:
    """None where neither the user nor the names say."""
    names = [holder.name for holder in holders]
    given: dict[str, str] = {}
    for pattern, site in told.items():
        if site not in SITES:
            raise InputError(f"unknown site {site!r}. {suggestion(str(site), SITES)}")
        given |= dict.fromkeys(matching(pattern, names), site)
    return [given.get(holder.name) or _by_name(holder) for holder in holders]


def _by_name(holder: Holder) -> str | None:
    *path, leaf = holder.name.split(".")
    user = words(type(holder.user).__name__)
    # First, so that `post_attention_dropout` is not taken for the attention weights'.
    if _has(rf"resid|residual|proj|projection|out|output|post|hidden|activation|{_FEED_FORWARD}", leaf):
        return "residual"
    if _has(_EMBEDDING, leaf):
        return "embedding"
    if _has(_ATTENTION, leaf):
        return "attention"
    if isinstance(holder.user, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return "residual"
    if _has(rf"output|{_FEED_FORWARD}", user) or any(_has(_FEED_FORWARD, part) for part in path):
        return "residual"
    if _has(_ATTENTION, user):
        # A bare number goes to the attention kernel, but a module may act on the weights or on the output.
        return "attention" if holder.owner is holder.user else None
    if _has(_EMBEDDING, user) or any(isinstance(child, nn.Embedding) for child in holder.user.children()):
        return "embedding"
    return "residual" if _has("block|layer", user) else None


def _has(alternatives: str, name: str) -> bool:
    return bool(re.search(rf"(^|_)({alternatives})\d*(_|$)", name.lower()))
