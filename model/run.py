"""What a run is asked to do, and what it measured. A diverged run's losses are infinite."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dropout_decay.schedules.schedule import Schedule


@dataclass(frozen=True)
class Run:
    schedule: Schedule
    seed: int


class TracePoint(NamedTuple):
    step: int
    val_loss: float
    train_loss: float


@dataclass(frozen=True)
class Losses:
    val: tuple[float, ...]
    """After each stage, on the first half of the validation split."""
    train: tuple[float, ...]
    """After each stage, on that stage's prefix; NaN if the protocol takes no such batches."""
    claim: float
    """After the last stage, on the second half of the validation split."""
    trace: tuple[TracePoint, ...]

    @property
    def final(self) -> float:
        return self.val[-1]

    @property
    def trajectory(self) -> float:
        return sum(self.val) / len(self.val)

    @property
    def diverged(self) -> bool:
        return math.isinf(self.final)
