"""`prepare`: a token cache, ahead of any training."""

from dataclasses import dataclass
from pathlib import Path

from dropout_decay.search.runs.cell import GptCell
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import Study
from dropout_decay.studies.displayable import Displayable


@dataclass(frozen=True)
class PrepareReport(Displayable):
    corpus: str
    train_tokens: int
    val_tokens: int
    vocab_size: int
    fingerprint: str
    folder: Path
    difficulty: float | None
    """None for token ids without a tokenizer."""
    order: str
    """"mixed" or "kept"."""
    set_aside_tokens: int
    """So that validation shares no passage with training."""
    notes: list[str]


def prepare_corpus(study: Study, placement: Placement, allow_short_corpus: bool) -> PrepareReport:
    tokens = GptCell.prepare(study.open_corpus(), study.protocol, placement.cache_dir, allow_short_corpus).corpus
    sizes = len(tokens.splits.train), len(tokens.splits.val), tokens.tokenizer.vocab_size
    how = tokens.order, tokens.manifest.set_aside_tokens if tokens.manifest else 0, tokens.notes
    return PrepareReport(tokens.name, *sizes, tokens.fingerprint, tokens.folder, tokens.difficulty, *how)
