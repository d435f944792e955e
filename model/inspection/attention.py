"""Each layer's and head's attention between the tokens of a text, and the page that draws it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import write_text
from dropout_decay.model.inspection.reader import Reader
from dropout_decay.model.inspection.text import Token
from dropout_decay.model.inspection.view import LETTERS, TEMPLATES, OfRun, Origin, Section, View, figure

MOST_TOKENS = 512
# The page holds each weight as a whole number of these parts.
WEIGHT_LEVELS = 2**16 - 1
# Every release's page has both of these near its start.
_PAGE_MARKS = b"<title>Attention</title>", b'<script id="data" type="application/json">{"levels":'
_MARKED_BYTES = 2**20


@dataclass(frozen=True)
class Head:
    """Means over every token but the first, which can attend only to itself."""

    layer: int
    head: int
    entropy: float
    """In bits: 0 if a token attends to one other."""
    distance: float
    """How many tokens back it looks."""
    previous: float
    """The share that goes to the token just before."""


@dataclass(frozen=True)
class Attention(OfRun):
    tokens: list[Token]
    heads: list[Head]
    weights: NDArray[np.float32] = field(repr=False, compare=False)
    """[layer, head, attending token, attended token]"""

    def records(self) -> list[dict[str, Any]]:
        return [vars(head) for head in self.heads]

    def for_page(self) -> dict[str, Any]:
        rows, columns = np.tril_indices(len(self.tokens))
        triangles = np.round(self.weights[..., rows, columns] * WEIGHT_LEVELS).astype("<u2")
        return {
            "tokens": [token.label for token in self.tokens],
            "layers": self.weights.shape[0],
            "heads": self.weights.shape[1],
            "weights": base64.b64encode(triangles.tobytes()).decode(),
        }

    def by_layer(self) -> list[list[object]]:
        means = np.reshape([[of.entropy, of.distance, of.previous] for of in self.heads], (len(self.weights), -1, 3))
        return [
            [layer, figure(entropy), figure(distance), figure(previous, ".0%")]
            for layer, (entropy, distance, previous) in enumerate(means.mean(1), 1)
        ]


@dataclass(frozen=True)
class AttentionReport(View[Attention]):
    page: Path | None = None

    def findings(self) -> list[Section]:
        rows = [[letter, *row] for letter, run in self.lettered for row in run.by_layer()]
        headings = ["run", "layer", "entropy, bits", "tokens back", "on the previous token"]
        return [Section("Attention, as the mean over heads and over every token but the first.", headings, rows)]

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        data = {"levels": WEIGHT_LEVELS, "runs": [run.for_page() for run in self.runs]}
        return TEMPLATES.get_template("attention.html").render(runs=self.lettered, notes=self.notes, data=data)

    def save(self, path: Path) -> Self:
        try:
            if path.exists() and not _may_replace(path):
                raise InputError(f"{path} exists and is not an attention page. Choose another --out, or remove it.")
            write_text(path, self.to_html())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
        return replace(self, page=path)

    def _repr_html_(self) -> str:
        return TEMPLATES.get_template("framed.html").render(page=self.to_html())


def _may_replace(path: Path) -> bool:
    """An empty file, such as `mktemp` makes, has nothing to lose."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_MARKED_BYTES)
    return not start or all(mark in start for mark in _PAGE_MARKS)


def _summarise(weights: torch.Tensor) -> list[Head]:
    positions = torch.arange(weights.shape[-1])
    measures = (
        torch.special.entr(weights).sum(-1)[..., 1:] / np.log(2),
        (weights * (positions[:, None] - positions)).sum(-1)[..., 1:],
        weights.diagonal(-1, -2, -1),
    )
    means = torch.stack([measure.mean(-1) for measure in measures], -1).tolist()
    return [Head(layer, head, *of) for layer, heads in enumerate(means, 1) for head, of in enumerate(heads, 1)]


def watch_attention(readers: Sequence[Reader], text: str) -> AttentionReport:
    runs, notes = [], []
    for letter, reader in zip(LETTERS, readers, strict=False):
        tokens = reader.tokens(text)
        shown = tokens[: min(reader.block, MOST_TOKENS)]
        if len(shown) < len(tokens):
            limit = "as many as it reads at once" if len(shown) == reader.block else "as many as the page draws"
            notes.append(f"{letter} is shown on the first {len(shown)} of {len(tokens):,} tokens, {limit}.")
        weights = torch.cat(reader.read([[token.id for token in shown]], predicts=False).attention)
        runs.append(Attention(Origin.of(reader.model), shown, _summarise(weights), weights.numpy()))
    return AttentionReport(runs, notes)
