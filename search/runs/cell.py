"""A cell: everything about a run but its schedule and seed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from dropout_decay.base.files import content_hash
from dropout_decay.data.corpus import Corpus
from dropout_decay.data.overlap import TextSample
from dropout_decay.data.tokens.cache import TokenizedCorpus, prepare_tokens
from dropout_decay.model.protocol import Protocol, claim_half, selection_half, spread_windows
from dropout_decay.schedules.formula.frozen import CorpusRecord, pack_hashes
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.runs.rows import CellRow


def cell_name(corpus_name: str, protocol: Protocol) -> str:
    caps, steps = protocol.stream_token_caps, protocol.stage_steps
    prefix = f"{caps[0]}{'-fixed' * (len(caps) > 1 and caps[0] == caps[-1])}"
    return (
        f"{corpus_name}/{protocol.shape.name}/{prefix}/{steps if isinstance(steps, int) else '-'.join(map(str, steps))}"
    )


def record_corpus(
    name: str, fingerprint: str, identity: str | None, text: TextSample, files: str | None = None
) -> CorpusRecord:
    passages, lines = pack_hashes(sorted(text.passages + text.unspaced)), pack_hashes(text.lines)
    return CorpusRecord(
        name=name, fingerprint=fingerprint, identity=identity, passages=passages, lines=lines, files=files
    )


class Cell(ABC):
    """What searches, fits and holdouts need to know of a model and its data."""

    @cached_property
    @abstractmethod
    def key(self) -> str:
        """Equal for cells that train alike, whatever their names."""

    @cached_property
    @abstractmethod
    def stages(self) -> tuple[Stage, ...]: ...

    @cached_property
    @abstractmethod
    def corpus_record(self) -> CorpusRecord: ...

    @cached_property
    @abstractmethod
    def text_sample(self) -> TextSample: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def model_name(self) -> str: ...

    @abstractmethod
    def definition(self) -> dict[str, Any]:
        """All that `key` depends on, in a form that can show a user what has changed."""

    def row(self, name: str) -> CellRow:
        """What the results table and the report need of the cell."""
        corpus, to_bits = self.corpus_record, self.bits_per_byte_per_nat()
        about_corpus = corpus.name, str(corpus.fingerprint), corpus.identity, None if math.isnan(to_bits) else to_bits
        return CellRow(self.key, name, *about_corpus, self.model_name, self.stages, self.key)

    @abstractmethod
    def bits_per_byte_per_nat(self, *, claim: bool = False) -> float:
        """The factor that turns a validation loss into bits per byte of text, which compare across tokenizers."""

    @property
    def run_work(self) -> int:
        """Parameters × tokens, so that cells of different sizes share one measure of progress."""
        return self.stages[-1].params * self.stages[-1].sampled_tokens


@dataclass(frozen=True, eq=False)
class GptCell(Cell):
    """A protocol of the built-in GPT on a corpus."""

    protocol: Protocol
    corpus: TokenizedCorpus
    source: Corpus

    @classmethod
    def prepare(
        cls,
        corpus: Corpus,
        protocol: Protocol,
        cache_dir: Path | None,
        allow_short_corpus: bool = False,
        begun_with: Collection[str] = (),
    ) -> Self:
        tokens = prepare_tokens(
            corpus,
            vocab_size=protocol.vocab_size,
            train_tokens=protocol.stream_token_caps[-1],
            val_tokens=protocol.val_tokens,
            cache_dir=cache_dir,
            allow_short_corpus=allow_short_corpus,
            begun_with=begun_with,
        )
        return cls(protocol, tokens, corpus)

    @cached_property
    def key(self) -> str:
        return content_hash([self.corpus.fingerprint, self.protocol.fingerprint])

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(replace(stage, difficulty=self.corpus.difficulty) for stage in self.protocol.stages)

    @cached_property
    def corpus_record(self) -> CorpusRecord:
        corpus = self.corpus
        files = None
        if self.source.is_named:
            files = corpus.name
        elif corpus.manifest and self.source.sources:
            files = content_hash([corpus.manifest.source_version, self.source.text_column])
        return record_corpus(corpus.name, corpus.fingerprint, corpus.identity, self.text_sample, files)

    @cached_property
    def text_sample(self) -> TextSample:
        return self.corpus.text_sample

    @property
    def name(self) -> str:
        return cell_name(self.corpus.name, self.protocol)

    @property
    def model_name(self) -> str:
        return self.protocol.shape.name

    def definition(self) -> dict[str, Any]:
        return self.protocol.definition() | {"corpus fingerprint": self.corpus.fingerprint}

    def row(self, name: str) -> CellRow:
        protocol = self.protocol
        row = replace(super().row(name), protocol=protocol, corpus_notes=self.corpus.notes)
        return replace(row, model=str(protocol.shape), protocol_fingerprint=protocol.fingerprint)

    def bits_per_byte_per_nat(self, *, claim: bool = False) -> float:
        protocol = self.protocol
        if not self.corpus.tokenizer.has_text:
            return math.nan
        starts = spread_windows(protocol, (claim_half if claim else selection_half)(protocol), protocol.eval_batches)
        targets = self.corpus.splits.val[starts[..., None] + np.arange(1, protocol.block_size + 1)]
        return float(1 / (np.log(2) * self.corpus.token_bytes[targets].mean()))
