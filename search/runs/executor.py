"""Where runs are trained: in this process, by a job's workers, or by a user's function."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dropout_decay.base.progress import Progress
from dropout_decay.model.run import Losses, Run
from dropout_decay.search.runs.activity import WorkerStatus
from dropout_decay.search.runs.cell import Cell


class Task(NamedTuple):
    """Some runs of one cell, to be trained up to the end of `stages`."""

    cell: Cell
    runs: dict[str, Run]
    """By their ids."""
    stages: range
    """Any stages before these have been asked for already."""
    label: str = ""
    keep: Mapping[Path, Run] = {}
    """The files of weights that are wanted, which only the built-in GPT can give."""

    @property
    def stage_work(self) -> float:
        return self.cell.run_work / len(self.cell.stages)


class Finished(NamedTuple):
    losses: dict[str, Losses]
    stages_trained: int
    """Since the last of these."""

    @classmethod
    def join(cls, parts: Sequence[Finished]) -> Finished:
        losses = {key: of for part in parts for key, of in part.losses.items()}
        return cls(losses, sum(part.stages_trained for part in parts))


class Executor(ABC):
    def __init__(self, progress: Progress) -> None:
        """`progress` expects every stage of every task. An executor corrects that by what it really has to train."""
        self.progress = progress

    @abstractmethod
    def train(self, tasks: Sequence[Task]) -> Iterator[Finished]:
        """Yield the runs as they finish, in any order."""

    @abstractmethod
    def workers(self) -> list[WorkerStatus]:
        """The processes that train."""

    def clock(self) -> float:
        """Seconds, for budgets of time."""
        return time.monotonic()
