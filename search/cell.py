"""A protocol on a corpus."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from dropout_decay.data.cache import TokenizedCorpus, prepare_tokens
from dropout_decay.data.corpus import Corpus
from dropout_decay.model.evaluation import claim_half, selection_half, spread_windows
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.files import content_hash
from dropout_decay.schedules.schedule import Stage


def cell_name(corpus_name: str, protocol: Protocol) -> str:
    return f"{corpus_name}/{protocol.shape.name}/{protocol.stream_token_caps[0]}/{protocol.stage_steps}"


@dataclass(frozen=True, eq=False)
class Cell:
    protocol: Protocol
    corpus: TokenizedCorpus

    @classmethod
    def prepare(
        cls, corpus: Corpus, protocol: Protocol, cache_dir: Path | None, allow_short_corpus: bool = False
    ) -> Self:
        tokens = prepare_tokens(
            corpus,
            vocab_size=protocol.vocab_size,
            train_tokens=protocol.stream_token_caps[-1],
            val_tokens=protocol.val_tokens,
            cache_dir=cache_dir,
            allow_short_corpus=allow_short_corpus,
        )
        return cls(protocol, tokens)

    @cached_property
    def key(self) -> str:
        """Equal for cells that train alike, whatever their names."""
        return content_hash([self.corpus.fingerprint, self.protocol.fingerprint])

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(replace(stage, difficulty=self.corpus.difficulty) for stage in self.protocol.stages)

    def bits_per_byte_per_nat(self, *, claim: bool = False) -> float:
        """The factor that turns a validation loss into bits per byte of text, which compare across tokenizers."""
        protocol = self.protocol
        starts = spread_windows(protocol, (claim_half if claim else selection_half)(protocol), protocol.eval_batches)
        targets = self.corpus.splits.val[starts[..., None] + np.arange(1, protocol.block_size + 1)]
        return float(1 / (np.log(2) * self.corpus.token_bytes[targets].mean()))
