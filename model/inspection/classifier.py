"""A linear classifier with a closed form, so that training it again on shuffled labels costs little.

It is shrunken linear discriminant analysis with equal priors: the nearest class mean, once the features are
whitened. Nothing in it is tuned, and each class counts the same however rare it is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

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
