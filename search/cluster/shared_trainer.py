"""Having a job's runs trained by its workers.

The job alone asks for trials and tells their results, in an order that no worker can change. So the number of
workers, and whatever befalls them, changes how long a job takes and not which runs it trains.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from dropout_decay.model.run import Run
from dropout_decay.schedules.errors import InputError
from dropout_decay.search.activity import WorkerStatus
from dropout_decay.search.cell import Cell
from dropout_decay.search.cluster.background import SECONDS_TO_LEAVE, in_background
from dropout_decay.search.cluster.queue import MOST_RETRIES, Ending, run_key
from dropout_decay.search.cluster.roll_call import RollCall
from dropout_decay.search.cluster.worker import JOINING
from dropout_decay.search.database import DatabaseError
from dropout_decay.search.trainer import Finished, Item, Outcome, Trainer, namesakes

_SECONDS_BETWEEN_LOOKS = 0.05
Inbox = SimpleQueue[list[Ending] | BaseException]


class SharedTrainer(Trainer):
    """Each piece of side-by-side work has a thread, but they take turns: one runs while the others wait for runs."""

    works_side_by_side = True

    def __init__(self, roll_call: RollCall) -> None:
        self.roll_call, self.queue, self.progress = roll_call, roll_call.queue, roll_call.progress
        # Each request's inbox, with the keys that are still to be delivered to it.
        self._requests: dict[Inbox, set[str]] = {}
        self._turn, self._is_closing = threading.Lock(), threading.Event()
        self._fault: BaseException | None = None
        self._seconds_unmanned = 0.0

    def workers(self) -> list[WorkerStatus]:
        return self.roll_call.present

    def clock(self) -> float:
        """It stands still while there is no worker, as when they wait in Slurm's queue."""
        return time.monotonic() - self._seconds_unmanned

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._turn.acquire()
        watcher = in_background(self._watch)
        try:
            yield
            self._is_closing.set()
            watcher.result()
            self.queue.finish()
        finally:
            self._is_closing.set()
            self.queue.database.stop_waiting.set()
            try:
                wait([watcher])
            finally:
                self.roll_call.crew.stop()
            with suppress(DatabaseError):
                self.queue.beat_for_job(is_leaving=True)

    def _watch(self) -> None:
        next_call, has_crew, last_look = 0.0, False, time.monotonic()
        try:
            while not self._is_closing.wait(_SECONDS_BETWEEN_LOOKS):
                if is_waiting := bool(self._requests):
                    self._deliver()
                if is_waiting and not has_crew:  # a job with nothing to train starts nobody
                    self.roll_call.crew.start()
                    has_crew = True
                if time.monotonic() > next_call:
                    self.roll_call.take(needs_workers=is_waiting)
                    next_call = time.monotonic() + self.roll_call.interval
                elapsed, last_look = time.monotonic() - last_look, time.monotonic()
                self._seconds_unmanned += elapsed * all(worker.device == JOINING for worker in self.workers())
        except Exception as error:
            self._abort(error)

    def _deliver(self) -> None:
        # Listed first: a request that comes later must not be given an ending that is about to be forgotten.
        requests, endings = list(self._requests.items()), self.queue.endings()
        for inbox, awaited in requests:
            if ended := [ending for ending in endings if ending.key in awaited]:
                awaited.difference_update(ending.key for ending in ended)
                inbox.put(ended)

    def _abort(self, fault: BaseException) -> None:
        self._fault = self._fault or fault
        self.queue.database.stop_waiting.set()
        for inbox in list(self._requests):
            inbox.put(self._fault)

    @contextmanager
    def _off_turn(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire(timeout=SECONDS_TO_LEAVE if self._fault else -1)

    def for_each(self, work: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
        def in_turn(item: Item) -> Outcome:
            with self._turn:
                if self._fault:
                    raise self._fault
                return work(item)

        if len(items) < 2:
            return super().for_each(work, items)
        futures = [in_background(partial(in_turn, item)) for item in items]
        with self._off_turn():
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException as error:
                self._abort(error)
                wait(futures, SECONDS_TO_LEAVE)
                raise
        return [future.result() for future in futures]

    def train(self, cell: Cell, runs: Sequence[Run], n_stages: int, keep: Mapping[Run, Path]) -> Iterator[Finished]:
        alike = {run_key(cell.key, group[0], n_stages): group for group in namesakes(runs)}
        inbox, stage_work = Inbox(), cell.run_work / len(cell.stages)
        self.progress.expect(len(alike) * n_stages * stage_work)
        self.queue.add(cell.key, n_stages, {key: run for key, (run, *_) in alike.items()})
        self._requests[inbox] = set(alike)
        while alike:
            with self._off_turn():
                endings = self._fault or inbox.get()
            if isinstance(endings, BaseException):
                raise endings
            self.roll_call.ledger.remember("job", "engine", self.queue.engine)
            losses = {run: of.losses for of in endings if of.losses for run in alike.pop(of.key)}
            stages_trained = sum(ending.stages_trained for ending in endings)
            self.progress.expect((stages_trained - len(endings) * n_stages) * stage_work)
            yield Finished(losses, stages_trained)
            for key, _, _, error in (ending for ending in endings if not ending.losses):
                run = alike[key][0]
                cause = error or f"its worker died or fell silent {MOST_RETRIES + 1} times, perhaps for want of memory."
                raise InputError(f"{run.schedule.name} of {cell.name}, seed {run.seed}, failed: {cause}")
            # Cells that are alike but for their names ask for the same runs.
            self.queue.forget({ending.key for ending in endings}.difference(*list(self._requests.values())))
        del self._requests[inbox]
