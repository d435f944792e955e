"""Finding runs whose final loss their settings cannot explain, such as one that fell back to chance."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dropout_decay.search.fit.cell_runs import CellRuns, Floats

_LEAST_SURPRISE = 0.15  # nats
_USUAL_SPREADS = 3
# A model of the loss is rough far from its runs, so a suspect may miss its prediction by this share of it.
_ROUGHNESS = 0.5

Surface = Callable[[CellRuns], Floats]
"""One cell's final loss at any runs' settings, up to a constant."""


def _above_their_seeds(cell: CellRuns, values: Floats, among: NDArray[np.bool_], fewest: int) -> Floats:
    """Each value less the median of its seed's, or of the cell's if its seed has too few."""
    centred = values - np.median(values[among])
    for seed in np.unique(cell.seeds):
        if (peers := among & (cell.seeds == seed)).sum() >= fewest:
            centred[cell.seeds == seed] = values[cell.seeds == seed] - np.median(values[peers])
    return centred


def _suspects(cell: CellRuns) -> NDArray[np.bool_]:
    distances = np.abs(_above_their_seeds(cell, cell.final_losses, np.ones(len(cell.seeds), dtype=bool), 3))
    is_far = (distances > _USUAL_SPREADS * np.median(distances)) | (distances == distances.max())
    return np.asarray(is_far & (distances > _LEAST_SURPRISE) & (is_far.sum() < len(is_far) - 1))


def find_outliers(
    cells: Sequence[CellRuns], fit_surfaces: Callable[[Sequence[CellRuns]], Sequence[Surface]]
) -> list[NDArray[np.bool_]]:
    """The runs that lie far from the others in their cell, and also far from what those others predict."""
    suspects = list(map(_suspects, cells))
    if not any(of.any() for of in suspects):
        return suspects
    surfaces, found = fit_surfaces([cell.only(~of) for cell, of in zip(cells, suspects, strict=True)]), []
    for cell, is_suspect, surface in zip(cells, suspects, surfaces, strict=True):
        predicted = surface(cell)
        misses = np.abs(_above_their_seeds(cell, cell.final_losses - predicted, ~is_suspect, 1))
        allowed = _ROUGHNESS * (predicted - predicted.min()) + _USUAL_SPREADS * np.median(misses[~is_suspect])
        found.append(is_suspect & (misses > _LEAST_SURPRISE + allowed))
    return found
