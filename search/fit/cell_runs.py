"""One cell's finished runs, as the fit sees them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dropout_decay.schedules.schedule import Stage

Floats = NDArray[np.float64]
FEWEST_SCHEDULES = 4
FEWEST_VALUES = 3  # of a knob in a cell, to show how the loss bends
# Nats. Runs closer together than this differ largely by noise, and must not outweigh the rest.
_NEAR_THE_BEST = 0.02


@dataclass(frozen=True, eq=False)
class CellRuns:
    name: str
    stages: tuple[Stage, ...]
    rates: Floats  # [runs, stages]
    seeds: NDArray[np.int64]
    final_losses: Floats
    corpus: str
    labels: NDArray[np.str_]
    """For messages."""
    knobs: dict[str, Floats] = field(default_factory=dict)
    """The others that are fitted, each [runs, stages]."""

    def only(self, is_kept: NDArray[np.bool_]) -> Self:
        arrays = {name: getattr(self, name)[is_kept] for name in ("rates", "seeds", "final_losses", "labels")}
        return replace(self, **arrays, knobs={name: values[is_kept] for name, values in self.knobs.items()})

    @property
    def is_enough(self) -> bool:
        return (
            min(len(np.unique(np.hstack([self.rates, *self.knobs.values()]), axis=0)), self.n_contrasts + 1)
            >= FEWEST_SCHEDULES
        )

    @property
    def difficulty(self) -> float | None:
        return self.stages[0].difficulty

    @cached_property
    def _of_seed(self) -> NDArray[np.bool_]:
        """[seeds, runs]"""
        return np.asarray(np.unique(self.seeds)[:, None] == self.seeds)

    @property
    def n_contrasts(self) -> int:
        """Each seed has a level of its own, so only differences between its runs are evidence."""
        return len(self.seeds) - len(self._of_seed)

    @cached_property
    def weights(self) -> Floats:
        """Runs count for less the further they are from the best, where the surface matters least."""
        best = np.where(self._of_seed, self.final_losses, np.inf).min(1) @ self._of_seed
        excess = self.final_losses - best
        return np.asarray(1 / (excess + excess.mean() + _NEAR_THE_BEST))

    @cached_property
    def _level_shares(self) -> Floats:
        shares = self._of_seed * self.weights**2
        return np.asarray(shares / shares.sum(1, keepdims=True))

    def contrasts(self, values: Floats) -> Floats:
        """`values`, one row per run, less each seed's level and weighted."""
        centred = values - self._of_seed.T @ (self._level_shares @ values)
        return np.asarray((centred.T * self.weights).T)
