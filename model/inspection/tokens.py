"""How a text is cut into tokens, and a model's loss on each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dropout_decay.model.inspection.reader import Reader
from dropout_decay.model.inspection.text import Token, label
from dropout_decay.model.inspection.view import LETTERS, OfRun, Origin, Section, View, figure


@dataclass(frozen=True)
class ScoredToken(Token):
    loss: float
    """In nats. NaN for the first token, which nothing predicts."""
    expected: str
    """The label of the token that the model found likeliest here."""


@dataclass(frozen=True)
class ScoredText(OfRun):
    tokens: list[ScoredToken]
    mean_loss: float
    bits_per_byte: float

    def records(self) -> list[dict[str, Any]]:
        return [{"position": position, **vars(token)} for position, token in enumerate(self.tokens)]


def _token_table(runs: Sequence[tuple[str, ScoredText]]) -> Section:
    """Of runs that cut the text alike."""
    letters = [letter for letter, _ in runs]
    differences = ["B − A"] * (len(runs) - 1)
    rows = [
        [
            position,
            first.id,
            first.label,
            *(figure(token.loss) for token in (first, *others)),
            *(figure(token.loss - first.loss, "+.2f") for token in others),
            *(token.expected for token in (first, *others)),
        ]
        for position, (first, *others) in enumerate(zip(*(run.tokens for _, run in runs), strict=True))
    ]
    losses, expectations = ([f"{letter} {what}" for letter in letters] for what in ("loss", "expected"))
    caption = f"The tokens of {' and '.join(letters)}, with losses in nats."
    return Section(caption, ["position", "id", "token", *losses, *differences, *expectations], rows)


@dataclass(frozen=True)
class TokensReport(View[ScoredText]):
    @property
    def is_cut_alike(self) -> bool:
        return len({tuple((token.id, token.label) for token in run.tokens) for run in self.runs}) == 1

    def findings(self) -> list[Section]:
        tables = [self.lettered] if self.is_cut_alike else [[each] for each in self.lettered]
        totals = [
            [letter, len(run.tokens), figure(run.mean_loss, ".4f"), figure(run.bits_per_byte, ".4f")]
            for letter, run in self.lettered
        ]
        warning = "" if self.is_cut_alike else " The tokenizers differ, so compare bits per byte."
        caption = f"Over every token but the first.{warning}"
        return [*map(_token_table, tables), Section(caption, ["run", "tokens", "mean loss", "bits/byte"], totals)]


def _score(reader: Reader, text: str) -> ScoredText:
    tokens = reader.tokens(text)
    ids = [token.id for token in tokens]
    losses: list[float] = []
    expected = [""]
    for windows, reading in reader.read_all([ids[:-1]]):
        for window, logits in zip(windows, reading.logits, strict=True):
            log_odds = logits[window.first_new - window.start :].log_softmax(-1)
            losses += (-log_odds[range(len(log_odds)), ids[window.first_new + 1 : window.stop + 1]]).tolist()
            likeliest = log_odds[:, : len(reader.spellings)].argmax(-1).tolist()
            expected += (label(reader.spellings[index]) for index in likeliest)
    n_bytes = sum(len(reader.spellings[index]) for index in ids[1:])
    total = sum(losses) if losses else math.nan
    scored = [
        ScoredToken(token.id, token.text, token.label, loss, guess)
        for token, loss, guess in zip(tokens, [math.nan, *losses], expected, strict=True)
    ]
    return ScoredText(
        Origin.of(reader.model), scored, total / max(1, len(losses)), total / math.log(2) / max(1, n_bytes)
    )


def score_tokens(readers: Sequence[Reader], text: str) -> TokensReport:
    runs = [_score(reader, text) for reader in readers]
    notes = [
        f"{letter} reads {reader.block} tokens at a time, so each later token is predicted from the "
        f"{reader.block - reader.block // 2 + 1} to {reader.block} before it."
        for letter, reader, run in zip(LETTERS, readers, runs, strict=False)
        if len(run.tokens) > reader.block + 1
    ]
    return TokensReport(runs, notes)
