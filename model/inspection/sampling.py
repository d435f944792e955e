"""Generation, a token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dropout_decay.data.tokens.pieces import DOCUMENT_END
from dropout_decay.model.inspection.reader import Reader
from dropout_decay.model.inspection.settings import Sampling
from dropout_decay.model.inspection.text import Token, describe, label, printable
from dropout_decay.model.inspection.view import OfRun, Origin, Section, View

N_LIKELIEST = 3


@dataclass(frozen=True)
class Candidate:
    id: int
    label: str
    probability: float


@dataclass(frozen=True)
class DrawnToken(Token):
    probability: float
    """The model's own, before temperature and top-k."""
    likeliest: list[Candidate]


@dataclass(frozen=True)
class Continuation(OfRun):
    text: str
    """Without the prompt."""
    tokens: list[DrawnToken]

    def records(self) -> list[dict[str, Any]]:
        return [
            {"step": step, **vars(token), "likeliest": [of.label for of in token.likeliest]}
            for step, token in enumerate(self.tokens, 1)
        ]


def _cells(token: DrawnToken) -> list[str]:
    likeliest = "  ".join(f"{of.label} {of.probability:.0%}" for of in token.likeliest)
    return [token.label, f"{token.probability:.1%}", likeliest]


@dataclass(frozen=True)
class SampleReport(View[Continuation]):
    prompt: str
    sampling: Sampling

    def findings(self) -> list[Section]:
        top_k = f", top-k {self.sampling.top_k}" if self.sampling.top_k else ""
        caption = (
            f"At temperature {self.sampling.temperature:g}{top_k} and seed {self.sampling.seed}. "
            "The probabilities are the model's own, at temperature 1."
        )
        headings = [name for letter, _ in self.lettered for name in (f"{letter} drew", "p", f"{letter}'s likeliest")]
        steps = enumerate(zip(*(run.tokens for run in self.runs), strict=True), 1)
        rows = [[step, *(cell for token in tokens for cell in _cells(token))] for step, tokens in steps]
        texts = (
            Section(f"{letter} wrote:", passage=printable(self.prompt + run.text, keep="\n\t"))
            for letter, run in self.lettered
        )
        return [Section(caption, ["step", *headings], rows), *texts]


def _continue(reader: Reader, prompt: str, sampling: Sampling) -> Continuation:
    ids = reader.model.tokenizer.encode(prompt or DOCUMENT_END)
    rng = np.random.default_rng(sampling.seed)
    odds: list[tuple[float, list[Candidate]]] = []
    for _ in range(sampling.length):
        # A tokenizer that ran out of pairs to merge has fewer tokens than the model has outputs.
        logits = reader.read([ids[-reader.block :]]).logits[0, -1, : len(reader.spellings)].double()
        ranked = logits.argsort(descending=True, stable=True).numpy()
        allowed = ranked[: sampling.top_k]
        # The Gumbel-max draw. Each token has its own noise, so two runs differ only where their logits do.
        noisy = logits.numpy() + sampling.temperature * rng.gumbel(size=len(logits))
        ids.append(int(allowed[noisy[allowed].argmax()]))
        chances = logits.softmax(-1).numpy()
        likeliest = [
            Candidate(index, label(reader.spellings[index]), float(chances[index]))
            for index in ranked[:N_LIKELIEST].tolist()
        ]
        odds.append((float(chances[ids[-1]]), likeliest))
    drawn = describe(ids[-sampling.length :], reader.spellings)
    tokens = [DrawnToken(token.id, token.text, token.label, *of) for token, of in zip(drawn, odds, strict=True)]
    return Continuation(Origin.of(reader.model), "".join(token.text for token in tokens), tokens)


def sample(readers: Sequence[Reader], prompt: str, sampling: Sampling) -> SampleReport:
    notes = []
    if not prompt:
        notes.append("With no prompt, the text starts after a blank line, as a document does.")
    if prompt.endswith(" "):
        notes.append("A space usually begins the next token, so a prompt that ends in one is unlike the corpus.")
    return SampleReport([_continue(reader, prompt, sampling) for reader in readers], notes, prompt, sampling)
