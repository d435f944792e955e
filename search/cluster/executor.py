"""The job's side of a Dask cluster: it cuts its runs into stacks, and submits each as a task."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

from distributed import Client, KilledWorker
from distributed.comm.core import CommClosedError

from dropout_decay.base.errors import InputError, describe
from dropout_decay.base.files import atomic_path
from dropout_decay.base.progress import Progress
from dropout_decay.search.cluster import tasks as remote
from dropout_decay.search.cluster.pools import Pool
from dropout_decay.search.runs.activity import WorkerStatus
from dropout_decay.search.runs.executor import Executor, Finished, Task
from dropout_decay.search.runs.identity import run_id
from dropout_decay.search.runs.ledger import Ledger

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_LEAVE = 5
_SCHEDULER_LOST = "The Dask scheduler is gone. No finished run is lost, and the same command resumes."


class _Waiting(NamedTuple):
    task: Task
    key: str
    holder: str | None
    """The worker that trained the longest beginning of this run, and so has its checkpoint."""


class _Submitted(NamedTuple):
    task: Task
    worker: str
    work_done: float = 0.0


def _beginnings(task: Task, key: str) -> list[str]:
    """The ids of a run's first stages, longest first."""
    longest = min(task.stages.stop, len(task.cell.stages) - 1)
    return [run_id(task.cell.key, task.runs[key], n_stages) for n_stages in range(longest, 0, -1)]


class DaskExecutor(Executor):
    """Workers are known by their addresses. Dask's thread only fills the inbox, so nothing here needs a lock."""

    def __init__(self, client: Client, spec: remote.JobSpec, pool: Pool, ledger: Ledger, progress: Progress) -> None:
        super().__init__(progress)
        self.client, self.spec, self.pool, self.ledger = client, spec, pool, ledger
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._joining: set[str] = set()
        self._refused: set[str] = set()
        self._members: dict[str, remote.Member] = {}
        self._waiting: list[_Waiting] = []
        self._submitted: dict[int, _Submitted] = {}
        self._finished: list[Finished] = []
        self._holders: dict[str, str] = {}
        self._silent: dict[str, float] = {}
        self._numbers, self._last_failure, self._next_look, self._seconds_without_workers = count(), "", 0.0, 0.0

    @contextmanager
    def in_use(self, cells: bytes) -> Iterator[Self]:
        client, name, is_finished = self.client, self.spec.name, False
        topics = {name: self._on_progress, "all": self._on_event, "scheduler": self._on_event}
        for topic, handle in topics.items():
            client.subscribe_topic(topic, lambda event, handle=handle: self._inbox.put(partial(handle, event[1])))
        try:
            client.register_plugin(remote.Unpin(), name)
        except (ImportError, AttributeError) as error:
            raise InputError(f"Install this release of dropout-decay on the Dask scheduler too ({error}).") from None
        client.publish_dataset(cells, name=name, override=True)
        try:
            yield self
            is_finished = True
        finally:
            leave = partial(client.run, remote.leave, on_error="ignore")
            with suppress(Exception):  # a scheduler or a worker that is gone needs no farewell
                for topic in topics:
                    client.unsubscribe_topic(topic)
                for call in (client.unpublish_dataset, client.unregister_scheduler_plugin):
                    client.sync(call, name, callback_timeout=_SECONDS_TO_LEAVE)
                client.sync(leave, name, is_finished, callback_timeout=_SECONDS_TO_LEAVE)
            self.pool.stop()

    def workers(self) -> list[WorkerStatus]:
        held = Counter(of.worker for of in list(self._submitted.values()) for _ in of.task.runs)
        return [
            WorkerStatus(member.name, member.engine.device if member.engine else "your function", held[address])
            for address, member in list(self._members.items())
        ]

    def clock(self) -> float:
        """It stands still while there is no worker, as when they wait in Slurm's queue."""
        return time.monotonic() - self._seconds_without_workers

    def train(self, tasks: Sequence[Task]) -> Iterator[Finished]:
        for task in tasks:
            self._add(task)
        with self.progress.showing(tasks[0].label if len(tasks) == 1 else f"{len(self._waiting)} runs"):
            self._submit_stacks()
            while self._waiting or self._submitted:
                began, had_workers = time.monotonic(), bool(self._members)
                try:
                    self._read_inbox()
                    self._submit_stacks()
                finally:  # what finished beside a failure is kept
                    if finished := self._finished:
                        self._finished = []
                        yield Finished.join(finished)
                self._seconds_without_workers += 0 if had_workers else time.monotonic() - began

    def _add(self, task: Task) -> None:
        # Runs that begin alike stand together, so that one stack is likely to take them all.
        for key in sorted(task.runs, key=lambda key: (task.runs[key].seed, task.runs[key].schedule.dropout)):
            holders = map(self._holders.get, _beginnings(task, key))
            self._waiting.append(_Waiting(task, key, next((of for of in holders if of in self._members), None)))

    def _read_inbox(self) -> None:
        if time.monotonic() > self._next_look:
            self._look_for_workers()
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        with suppress(Empty):
            self._inbox.get(timeout=_SECONDS_BETWEEN_LOOKS)()
        while not self._inbox.empty():
            self._inbox.get()()

    def _when_done(self, future: Future[Any], handle: Callable[..., None], about: object) -> None:
        """Nothing may keep a task's future longer, or Dask would keep its result, and train it again if it is lost."""
        future.add_done_callback(lambda done: self._inbox.put(partial(handle, about, done)))

    async def _join(self, address: str) -> Any:
        return (await self.client.run(remote.join, self.spec, workers=[address]))[address]

    def _look_for_workers(self) -> None:
        try:
            present = self.client.nthreads()
        except (OSError, AttributeError) as error:  # a client that has given up has no `scheduler`
            raise InputError(_SCHEDULER_LOST) from error
        for address in present.keys() - {*self._joining, *self._members, *self._refused}:
            self._joining.add(address)
            loop: Any = self.client.loop
            join = asyncio.run_coroutine_threadsafe(self._join(address), loop.asyncio_loop)
            self._when_done(join, self._on_joined, address)
        if not (self.pool.tend(bool(self._refused)) or self._joining or self._members):
            logs = f"The logs are in {self.pool.logs}." if self.pool.size else ""
            raise InputError(f"No worker is left. {self._last_failure}{logs}".strip())

    def _submit_stacks(self) -> None:
        """Only for workers that are free, since a stack's best size depends on who has joined by then."""
        free = self._members.keys() - {stack.worker for stack in self._submitted.values()}
        n_open = len(self._waiting) + sum(len(stack.task.runs) for stack in self._submitted.values())
        share = math.ceil(n_open / max(len(self._members) + len(self._joining), self.pool.size, 1))
        holders = {of.holder for of in self._waiting}
        for worker in sorted(free, key=lambda worker: worker not in holders):
            if not self._waiting:
                return
            # Its own branches, then runs that nobody has begun, and then others' branches rather than nothing.
            order = sorted(self._waiting, key=lambda of: (of.holder != worker, of.holder is not None))
            task = order[0].task
            size = min(share, self._members[worker].most_runs.get(task.cell.key, 1))
            alike = (of.key for of in order if of.task is task and (of.holder == worker or order[0].holder != worker))
            runs = {key: task.runs[key] for key in islice(alike, size)}
            self._waiting = [of for of in self._waiting if not (of.task is task and of.key in runs)]
            keep = {path: run for path, run in task.keep.items() if run_id(task.cell.key, run) in runs}
            stack = remote.Stack(next(self._numbers), task.cell.key, runs, task.stages, keep)
            self._submitted[stack.number] = _Submitted(task._replace(runs=runs, keep=keep), worker)
            preferring = self.client.get_executor(pure=False, workers=[worker], allow_other_workers=True)
            self._when_done(preferring.submit(remote.train, self.spec, stack), self._on_trained, stack.number)

    def _on_joined(self, address: str, join: Future[remote.Member]) -> None:
        if address not in self._joining:  # it has left
            return
        self._joining.remove(address)
        if (error := join.exception()) is None:
            self._members[address] = member = join.result()
            self.spec = replace(self.spec, engine=self.spec.engine or member.engine)
        elif not isinstance(error, CommClosedError):
            self._refused.add(address)
            self._record_failure(address, f"was refused: {describe(error)}")
            if self.pool.is_ours:
                self.client.retire_workers([address])

    def _on_progress(self, report: tuple[int, str, float]) -> None:
        number, worker, work_done = report
        if stack := self._submitted.get(number):
            self.progress.advance(max(0.0, work_done - stack.work_done))
            self._submitted[number] = _Submitted(stack.task, worker, max(work_done, stack.work_done))

    def _on_event(self, event: dict[str, Any]) -> None:
        if event.get("action") == "worker-ttl-timed-out":
            self._silent |= dict.fromkeys(event["workers"], event["ttl"])
        elif event.get("action") == "remove-worker":
            self._refused.discard(address := event["worker"])
            self._joining.discard(address)
            if address in self._members and not event["expected"]:
                silence = self._silent.pop(address, None)
                self._record_failure(address, f"was silent for {silence:g} s" if silence else "died")
            self._members.pop(address, None)

    def _record_failure(self, address: str, cause: str) -> None:
        name = self._members[address].name if address in self._members else address
        self.ledger.add_failure(f"worker {name}", cause)
        self._last_failure = f"Worker {name} {cause.rstrip('.')}. "
        self.progress.notify(self._last_failure + "Any runs that it held go to another." * (address in self._members))

    def _on_trained(self, number: int, future: Future[Any]) -> None:
        task, worker, work_done = self._submitted.pop(number)
        if future.cancelled():
            raise InputError(_SCHEDULER_LOST)
        if isinstance(error := future.exception(), remote.RefusedError):
            self._members.pop(worker, None)  # it joined before the engine was settled, and must join again
            self._add(task)
            return
        if error:
            deaths = isinstance(error, KilledWorker) and error.allowed_failures + 1
            cause = f"its worker died or fell silent {deaths} times, perhaps for want of memory." if deaths else None
            run, others = next(iter(task.runs.values())), f", or one of the {len(task.runs) - 1} in its stack"
            subject = f"{run.schedule.name} of {task.cell.name}, seed {run.seed}{others * (len(task.runs) > 1)}"
            raise InputError(f"{subject}, failed: {cause or describe(error)}") from error
        finished, weights = future.result()
        if self.spec.engine and not self._holders:  # the first result ties the folder to its engine
            self.ledger.change_folder(engine=self.spec.engine.model_dump())
        for path, content in weights.items():
            with atomic_path(path) as scratch:
                scratch.write_bytes(content)
        self._holders |= {beginning: worker for key in task.runs for beginning in _beginnings(task, key)}
        self.progress.expect((finished.stages_trained - len(task.runs) * len(task.stages)) * task.stage_work)
        self.progress.advance(max(0.0, finished.stages_trained * task.stage_work - work_done))
        self._finished.append(finished)
