"""Having a job's runs trained by its workers.

The job alone asks for trials and tells their results, in an order that no worker can change. So the number of
workers, and whatever befalls them, changes how long a job takes and not which runs it trains.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from dropout_decay.model.run import Run
from dropout_decay.schedules.errors import InputError
from dropout_decay.search.activity import WorkerStatus
from dropout_decay.search.cell import Cell
from dropout_decay.search.cluster.queue import MOST_RETRIES, Ending, run_key
from dropout_decay.search.cluster.roll_call import RollCall
from dropout_decay.search.trainer import Finished, Item, Outcome, Trainer

_SECONDS_BETWEEN_LOOKS = 0.05
Inbox = SimpleQueue[list[Ending] | BaseException]


class SharedTrainer(Trainer):
    """Each piece of side-by-side work has a thread, but they take turns: one runs while the others wait for runs."""

    works_side_by_side = True

    def __init__(self, roll_call: RollCall) -> None:
        self.roll_call, self.queue, self.progress = roll_call, roll_call.queue, roll_call.progress
        self._inboxes: dict[str, Inbox] = {}
        self._turn, self._is_closing = threading.Lock(), threading.Event()
        self._fault: BaseException | None = None

    def workers(self) -> list[WorkerStatus]:
        return self.roll_call.present

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._turn.acquire()
        (watcher := threading.Thread(target=self._watch, daemon=True)).start()
        try:
            yield
            self.queue.finish()
        finally:
            self._is_closing.set()
            self.queue.database.stop_waiting.set()
            watcher.join()
            self.roll_call.crew.stop()

    def _watch(self) -> None:
        next_call, has_crew = 0.0, False
        try:
            while not self._is_closing.wait(_SECONDS_BETWEEN_LOOKS):
                if self._inboxes:
                    self._deliver()
                if self._inboxes and not has_crew:  # a job with nothing to train starts nobody
                    self.roll_call.crew.start()
                    has_crew = True
                if time.monotonic() > next_call:
                    self.roll_call.take(needs_workers=has_crew and bool(self._inboxes))
                    next_call = time.monotonic() + self.roll_call.interval
        except Exception as error:
            self._abort(error)

    def _deliver(self) -> None:
        # Listed first: a run that is asked for again after this must not be given the ending that it had before.
        awaited, by_inbox = set(self._inboxes), defaultdict(list)
        for ending in self.queue.endings():
            if ending.key in awaited:
                by_inbox[self._inboxes.pop(ending.key)].append(ending)
        for inbox, endings in by_inbox.items():
            inbox.put(endings)

    def _abort(self, fault: BaseException) -> None:
        self._fault = self._fault or fault
        self.queue.database.stop_waiting.set()
        for inbox in list(self._inboxes.values()):
            inbox.put(self._fault)

    @contextmanager
    def _off_turn(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    def for_each(self, work: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
        def in_turn(item: Item) -> Outcome:
            with self._turn:
                if self._fault:
                    raise self._fault
                return work(item)

        if len(items) < 2:
            return super().for_each(work, items)
        with self._off_turn(), ThreadPoolExecutor(len(items)) as pool:
            try:
                futures = [pool.submit(in_turn, item) for item in items]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException as error:
                self._abort(error)
                raise
        return [future.result() for future in futures]

    def train(self, cell: Cell, runs: Sequence[Run], n_stages: int, keep: Mapping[Run, Path]) -> Iterator[Finished]:
        alike, inbox, stage_work = defaultdict(list), Inbox(), cell.run_work / len(cell.stages)
        for run in runs:
            alike[run_key(cell.key, run, n_stages)].append(run)
        self.progress.expect(len(alike) * n_stages * stage_work)
        self.queue.add(cell.key, n_stages, {key: run for key, (run, *_) in alike.items()})
        self._inboxes.update(dict.fromkeys(alike, inbox))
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
            self.queue.forget([ending.key for ending in endings])
