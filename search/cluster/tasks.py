"""The Dask tasks of a job. They need nothing of a worker but this package, so any cluster can run them."""

import asyncio
import pickle
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import cloudpickle
from distributed import Reschedule, Scheduler, SchedulerPlugin, Status, Worker, WorkerPlugin, get_worker

from dropout_decay.base.errors import InputError, describe
from dropout_decay.base.progress import Progress
from dropout_decay.data.tokens.cache import TokenizedCorpus
from dropout_decay.model.devices.engine import ENGINE_VERSION, Engine, choose_engine, engine_like
from dropout_decay.model.devices.layout import measure_limits
from dropout_decay.model.run import Run
from dropout_decay.search.cluster.network import connect
from dropout_decay.search.runs.activity import process_name
from dropout_decay.search.runs.cell import Cell, GptCell
from dropout_decay.search.runs.executor import Finished, Task
from dropout_decay.search.runs.gpt_executor import GptExecutor
from dropout_decay.search.runs.own_cell import OwnExecutor
from dropout_decay.search.runs.stage_cache import StageCache


class RefusedError(InputError):
    """The worker cannot serve the job, which says nothing about a run."""


@dataclass(frozen=True)
class JobSpec:
    name: str
    """Of the dataset on the scheduler that holds the job's cells, and of the topic of its events."""
    engine: Engine | None
    """None until the first worker has chosen one, by the `device` and `precision` that were asked for."""
    device: str
    precision: str
    cache_dir: Path | None
    cache_gib: float
    engine_version: int


@dataclass(eq=False)
class Host(WorkerPlugin):
    """What a worker was told on its own machine, and what it keeps between tasks."""

    device: str = "auto"
    cache_dir: Path | None = None
    cache_gib: float | None = None
    jobs: dict[str, tuple[dict[str, Cell], StageCache]] = field(default_factory=dict)
    members: dict[JobSpec, Member] = field(default_factory=dict)
    runs_trained: int = 0
    refusal: str = ""
    job_is_finished: bool = False
    joining: threading.Lock = field(default_factory=threading.Lock)
    # A stack fills the device, however many threads the worker has.
    training: threading.Lock = field(default_factory=threading.Lock)

    def setup(self, worker: Worker) -> None:
        _HOSTS[worker] = self


_HOSTS: WeakKeyDictionary[Worker, Host] = WeakKeyDictionary()


def pack(cells: Sequence[Cell]) -> bytes:
    """Cells that differ only in their caps share the longest prefix, so that no token is sent twice."""
    packed = {cell.key: cell for cell in cells}
    longest: dict[object, TokenizedCorpus] = {}
    for cell in sorted((of for of in cells if isinstance(of, GptCell)), key=lambda of: -len(of.corpus.splits.train)):
        corpus = longest.setdefault((cell.corpus.folder, cell.corpus.identity), replace(cell.corpus))
        packed[cell.key] = replace(cell, corpus=corpus)
        vars(packed[cell.key])["key"] = cell.key  # of its own prefix, which is all that it reads
    try:
        return bytes(cloudpickle.dumps(packed))
    except Exception as error:
        cure = "Have it open its files and connections itself, or leave out the workers."
        raise InputError(f"Your function cannot be sent to workers ({describe(error)}). {cure}") from error


@dataclass(frozen=True)
class Member:
    """A worker that has joined. For a user's own cells it has no engine, and takes one run at a time."""

    name: str
    engine: Engine | None = None
    most_runs: dict[str, int] = field(default_factory=dict)
    """At a time, by cell."""


def _measure(spec: JobSpec, device: str, cells: dict[str, Cell]) -> Member:
    if not (protocols := {key: cell.protocol for key, cell in cells.items() if isinstance(cell, GptCell)}):
        return Member(process_name())
    wanted = spec.engine or choose_engine(device if spec.device == "auto" else spec.device, spec.precision)
    engine = engine_like(wanted, device, "auto", "The job")
    limits = {key: measure_limits(protocol, engine) for key, protocol in protocols.items()}
    return Member(process_name(), engine, {key: of.stack_size * of.cores for key, of in limits.items()})


def _join(spec: JobSpec, worker: Worker, host: Host) -> Member:
    """Fetch the cells, once, and check that runs from here can be paired with the job's others."""
    try:
        if spec.engine_version != ENGINE_VERSION:
            raise InputError(
                f"The job runs engine version {spec.engine_version}, and this worker has version {ENGINE_VERSION}. "
                "Install the same release of dropout-decay on both."
            )
        with host.joining:
            if spec.name not in host.jobs:
                with connect(worker.scheduler.address, worker.security) as client:
                    cells = pickle.loads(client.get_dataset(spec.name))
                # The job's cache is used where this machine sees it, so that checkpoints are shared.
                folder = host.cache_dir or (spec.cache_dir if spec.cache_dir and spec.cache_dir.is_dir() else None)
                budget = spec.cache_gib if host.cache_gib is None else host.cache_gib
                host.jobs[spec.name] = cells, StageCache(folder, budget)
            if spec not in host.members:
                host.members[spec] = _measure(spec, host.device, host.jobs[spec.name][0])
        return host.members[spec]
    except Exception as error:
        host.refusal = describe(error)
        raise RefusedError(host.refusal) from error


async def join(spec: JobSpec, dask_worker: Worker) -> Member:
    """Not a task, which would wait behind whatever the worker is busy with."""
    host = _HOSTS.setdefault(dask_worker, Host())
    return await asyncio.to_thread(_join, spec, dask_worker, host)


class _Reporter(Progress):
    """Tells the job where a stack is and how far it has got, and ends one that is no longer wanted."""

    def __init__(self, topic: str, stack: int) -> None:
        super().__init__()
        self._worker, self._topic, self._stack, self._next_report = get_worker(), topic, stack, 0.0
        self._state = self._worker.state.tasks[self._worker.get_current_task()]
        self.advance(0)

    def advance(self, work: float) -> None:
        if self._state.state == "cancelled" or self._worker.status in (Status.closing, Status.closed):
            raise Reschedule
        super().advance(work)
        if time.monotonic() > self._next_report:
            self._next_report = time.monotonic() + 1
            self._worker.log_event(self._topic, [self._stack, self._worker.address, self.work_done])


@dataclass(frozen=True)
class Stack:
    """A `Task` without its cell, which the worker has already."""

    number: int
    cell_key: str
    runs: dict[str, Run]
    stages: range
    keep: dict[Path, Run]


def train(spec: JobSpec, stack: Stack) -> tuple[Finished, dict[Path, bytes]]:
    """The losses, and each file of weights that is wanted. Dask may retry this on a worker that has not joined."""
    host = _HOSTS.setdefault(get_worker(), Host())
    with host.training, tempfile.TemporaryDirectory() as scratch:
        engine, (cells, cache) = _join(spec, get_worker(), host).engine, host.jobs[spec.name]
        progress = _Reporter(spec.name, stack.number)
        executor = GptExecutor(engine, cache, progress) if engine else OwnExecutor(cache, progress)
        here = {path: Path(scratch, str(number)) for number, path in enumerate(stack.keep)}
        keep = {here[path]: run for path, run in stack.keep.items()}
        ended = list(executor.train([Task(cells[stack.cell_key], stack.runs, stack.stages, keep=keep)]))
        host.runs_trained += len(stack.runs)
        return Finished.join(ended), {path: file.read_bytes() for path, file in here.items()}


class Unpin(SchedulerPlugin):
    """Dask forgets that a task may go elsewhere if its preferred worker was the last to leave."""

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        scheduler.set_restrictions({task.key: None for task in scheduler.unrunnable if task.loose_restrictions})


def leave(name: str, is_finished: bool, dask_worker: Worker) -> None:
    """Someone else's cluster outlives the job, and should not keep its tokens."""
    host = _HOSTS.setdefault(dask_worker, Host())
    host.jobs.pop(name, None)
    host.job_is_finished = is_finished
