"""What a run is asked to do, and what it measured. A diverged run's losses are infinite."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import NamedTuple

from dropout_decay.schedules.schedule import Schedule

# Where an output folder keeps the weights of a run.
WEIGHTS_FOLDER, SUFFIX = "weights", ".safetensors"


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
    """After the last stage, on the second half of the validation split; NaN before then."""
    trace: tuple[TracePoint, ...]

    @classmethod
    def join(cls, parts: Sequence[Losses]) -> Losses:
        """Of consecutive stages."""
        return cls(
            val=tuple(loss for part in parts for loss in part.val),
            train=tuple(loss for part in parts for loss in part.train),
            claim=parts[-1].claim,
            trace=tuple(point for part in parts for point in part.trace),
        )

    @classmethod
    def from_json(cls, text: str) -> Losses:
        stored = json.loads(text)
        trace = tuple(TracePoint(*point) for point in stored["trace"])
        return cls(tuple(stored["val"]), tuple(stored["train"]), stored["claim"], trace)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def final(self) -> float:
        return self.val[-1]

    @property
    def trajectory(self) -> float:
        return sum(self.val) / len(self.val)


def mean_losses(runs: Sequence[Losses]) -> list[float]:
    """Validation loss by stage."""
    return [fmean(by_run) for by_run in zip(*(losses.val for losses in runs), strict=True)]
