"""Whether a concept can be read from each layer's vectors by a linear classifier.

The classifier is shrunken linear discriminant analysis with equal priors: the nearest class mean, once the features are
whitened. Nothing in it is tuned, and its closed form makes training it again on shuffled labels cheap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dropout_decay.data.readers.labelled import Example
from dropout_decay.model.inspection.probe_design import N_FOLDS, N_SHUFFLES, Design, design
from dropout_decay.model.inspection.reader import Reader
from dropout_decay.model.inspection.settings import Probing
from dropout_decay.model.inspection.text import printable
from dropout_decay.model.inspection.view import OfRun, Origin, Section, View

# Keeps a feature that is constant but for rounding from being blown up to the size of the others.
_SMALLEST_SPREAD = 1e-4


def _whiten(train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
    """By the training rows alone. The fewer of them there are for each feature, the less is undone."""
    count, width = train.shape
    mean, spread = train.mean(0), train.std(0, correction=0).clamp(min=_SMALLEST_SPREAD)
    train, test = (((rows - mean) / spread).double() for rows in (train, test))
    root = torch.linalg.cholesky((train.T @ train + width * torch.eye(width)) / count)
    train, test = (torch.linalg.solve_triangular(root.T, rows, upper=True, left=False) for rows in (train, test))
    return train.float(), test.float()


def _predict(train: Tensor, test: Tensor, labellings: Tensor, n_classes: int) -> Tensor:
    members = F.one_hot(labellings.T, n_classes).flatten(1).float()
    counts, sums = members.sum(0), members.T @ train
    # A mean's squared length, less each row's product with itself, which would count a rare class's noise against it.
    lengths = (sums.square().sum(1) - train.square().sum(1) @ members) / (counts * (counts - 1)).clamp(min=1)
    scores = test @ sums.T / counts.clamp(min=1) - lengths / 2
    return scores.masked_fill_(counts == 0, -torch.inf).view(len(test), -1, n_classes).argmax(-1).T


def held_out_predictions(features: Tensor, labellings: Tensor, folds: Tensor) -> Tensor:
    """For each row of `labellings`, each example's class as predicted by a classifier trained on the other folds."""
    n_classes = int(labellings.max()) + 1
    predictions = torch.empty_like(labellings)
    at_once = max(1, 2**24 // (len(features) * n_classes))
    for fold in set(folds.tolist()):
        held_out = folds == fold
        train, test = _whiten(features[~held_out], features[held_out])
        parts = torch.split(labellings[:, ~held_out], at_once)
        predictions[:, held_out] = torch.cat([_predict(train, test, part, n_classes) for part in parts])
    return predictions


SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class LayerScore:
    layer: int
    """0 is the embedding, which has no context."""
    accuracy: float
    """Balanced: the mean over classes of the share of held-out examples that were classified rightly."""
    margin: float
    """Half of an approximate 95% interval."""
    shuffled_accuracy: float
    """The mean over the shuffles."""
    p_value: float
    """The share of labellings, the true one included, whose best layer did at least as well as this one."""


@dataclass(frozen=True)
class ProbedRun(OfRun):
    layers: list[LayerScore]
    best_layer: int
    found: bool

    def records(self) -> list[dict[str, Any]]:
        return [vars(layer) for layer in self.layers]

    @property
    def verdict(self) -> str:
        best, embedding = self.layers[self.best_layer], self.layers[0]
        if not self.found:
            return f"no evidence of the concept. No layer beats shuffled labels at p ≤ {SIGNIFICANCE}."
        verdict = f"the concept is found, best at layer {best.layer} with {best.accuracy:.1%}."
        if embedding.p_value <= SIGNIFICANCE and best.accuracy - embedding.accuracy <= embedding.margin:
            verdict += " Context adds nothing clear: the choice of tokens alone gives it away."
        return verdict


def _cells(of: LayerScore | None) -> list[str]:
    if of is None:
        return [""] * 3
    return [f"{of.accuracy:.1%} ± {100 * of.margin:.1f}", f"{of.shuffled_accuracy:.1%}", f"{of.p_value:.3f}"]


@dataclass(frozen=True)
class ProbeReport(View[ProbedRun]):
    classes: dict[str, int]
    chance: float
    probing: Probing

    def findings(self) -> list[Section]:
        classes = ", ".join(f"{printable(name)} {count:,}" for name, count in self.classes.items())
        caption = (
            f"Examples: {classes}.\nBalanced accuracy on held-out examples in {N_FOLDS} folds, beside that of "
            f"{N_SHUFFLES} shuffles of the labels. Chance is {self.chance:.1%}."
        )
        headings = [name for letter, _ in self.lettered for name in (f"{letter} accuracy", f"{letter} shuffled", "p")]
        rows = [
            [layer or "0 (embedding)", *(cell for score in scores for cell in _cells(score))]
            for layer, scores in enumerate(zip_longest(*(run.layers for run in self.runs)))
        ]
        verdicts = "\n".join(f"{letter}: {run.verdict}" for letter, run in self.lettered)
        return [Section(caption, ["layer", *headings], rows), Section(verdicts)]


def pooled_vectors(reader: Reader, texts: list[str], pooling: str) -> Tensor:
    """[1 + layers, texts, width]: the mean of each text's vectors, or its last."""
    sequences = reader.model.tokenizer.encode_batch(texts)
    if pooling == "last":
        sequences = [ids[-reader.block :] for ids in sequences]
    shape = reader.model.protocol.shape
    pooled = torch.zeros(shape.layers + 1, len(texts), shape.width)
    for windows, reading in reader.read_all(sequences, predicts=False):
        shares = torch.zeros(reading.vectors[0].shape[:2])
        for row, window in zip(shares, windows, strict=True):
            if pooling == "last":
                row[-1] = 1
            else:
                row[window.first_new - window.start :] = 1 / len(sequences[window.sequence])
        sums = torch.stack([torch.bmm(shares[:, None], layer)[:, 0] for layer in reading.vectors])
        pooled.index_add_(1, torch.tensor([window.sequence for window in windows]), sums)
    return pooled


def _recalls(features: Tensor, plan: Design) -> Tensor:
    """[labellings, classes]"""
    is_right = held_out_predictions(features, plan.labellings, plan.folds) == plan.labellings
    zeros = torch.zeros(len(plan.labellings), len(plan.classes), dtype=torch.float64)
    right, total = (zeros.scatter_add(1, plan.labellings, of.double()) for of in (is_right, torch.ones_like(is_right)))
    return right / total


def score_layers(vectors: Tensor, plan: Design) -> list[LayerScore]:
    recalls = torch.stack([_recalls(features, plan) for features in vectors])
    accuracies = recalls.mean(-1)
    # Against each labelling's best layer, so that looking at many layers finds nothing by noise. Ties count against.
    p_values = (accuracies.amax(0) >= accuracies[:, :1] - 1e-12).double().mean(1)
    # Agresti and Coull's two more right and two more wrong keep a perfect score from claiming no error.
    sizes = plan.independent + 4 / len(plan.classes)
    shrunk = (recalls[:, 0] * plan.independent + 2 / len(plan.classes)) / sizes
    margins = 1.96 * (shrunk * (1 - shrunk) / sizes).sum(1).sqrt() / len(plan.classes)
    columns = torch.stack([accuracies[:, 0], margins, accuracies[:, 1:].mean(1), p_values], 1)
    return [LayerScore(layer, *row) for layer, row in enumerate(columns.tolist())]


def probe(readers: Sequence[Reader], examples: Sequence[Example], probing: Probing) -> ProbeReport:
    plan = design(examples, probing.seed)
    runs = []
    for reader in readers:
        layers = score_layers(pooled_vectors(reader, plan.texts, probing.pooling), plan)
        best = max(layers, key=lambda layer: layer.accuracy)
        runs.append(ProbedRun(Origin.of(reader.model), layers, best.layer, best.p_value <= SIGNIFICANCE))
    return ProbeReport(runs, plan.notes, plan.classes, 1 / len(plan.classes), probing)
