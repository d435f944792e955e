"""What turns runs into losses: this process, a job's workers, or a user's function."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from dropout_decay.model.run import Losses, Run
from dropout_decay.search.activity import WorkerStatus
from dropout_decay.search.cell import Cell

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Finished(NamedTuple):
    losses: dict[Run, Losses]
    stages_trained: int
    """Since the last of these."""


def namesakes(runs: Iterable[Run]) -> list[list[Run]]:
    """Grouped so that each group is one run under several names."""
    groups = defaultdict(list)
    for run in runs:
        groups[replace(run.schedule, name=""), run.seed].append(run)
    return list(groups.values())


class Trainer(ABC):
    works_side_by_side = False

    @abstractmethod
    def train(self, cell: Cell, runs: Sequence[Run], n_stages: int, keep: Mapping[Run, Path]) -> Iterator[Finished]:
        """Yield runs as they finish their first `n_stages`, and tell the job's progress of the work.

        `keep` has a file for each run whose weights are wanted, which only the built-in GPT in this process can give.
        """

    @abstractmethod
    def workers(self) -> list[WorkerStatus]:
        """The processes that train."""

    def clock(self) -> float:
        """Seconds, for budgets of time."""
        return time.monotonic()

    def for_each(self, work: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
        """For pieces of work that are independent: while one waits for its runs, another may ask for more."""
        return [work(item) for item in items]
