"""A worker: it reads what its job asks for, finds the same tokens on its own machine, and trains the queue's runs."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from dropout_decay.base.errors import InputError, describe
from dropout_decay.base.progress import Progress
from dropout_decay.base.record import Record
from dropout_decay.data.corpus import Corpus
from dropout_decay.model.devices.engine import ENGINE_VERSION, Engine, choose_engine, engine_like
from dropout_decay.model.protocol import Protocol
from dropout_decay.search.cluster.queue import Queue, TakenRuns
from dropout_decay.search.database import PATIENCE_SECONDS, Database, DatabaseError
from dropout_decay.search.runs.activity import process_name
from dropout_decay.search.runs.cell import GptCell
from dropout_decay.search.runs.executor import Task
from dropout_decay.search.runs.gpt_executor import GptExecutor
from dropout_decay.search.runs.stage_cache import StageCache


class CellSpec(Record):
    name: str
    protocol: Protocol
    corpus: Corpus
    fingerprint: str

    @classmethod
    def of(cls, cell: GptCell) -> Self:
        sources = cell.source.sources
        anywhere = sources if cell.source.is_named else tuple(str(Path(of).expanduser().absolute()) for of in sources)
        tokenizer = cell.source.tokenizer
        if tokenizer and Path(tokenizer).expanduser().exists():
            tokenizer = str(Path(tokenizer).expanduser().absolute())
        corpus = replace(cell.source, sources=anywhere, tokenizer=tokenizer)
        return cls(name=cell.name, protocol=cell.protocol, corpus=corpus, fingerprint=cell.corpus.fingerprint)


class JobSpec(Record):
    cells: dict[str, CellSpec]
    engine_version: int
    device: str
    """A kind, or "auto"."""
    precision: str
    cache_dir: Path | None
    cache_gib: float
    heartbeat_seconds: float
    n_workers: int
    """That the job starts itself."""


def _matching(wanted: CellSpec, corpus: Corpus, cache_dir: Path | None) -> GptCell:
    cell = GptCell.prepare(corpus, wanted.protocol, cache_dir, begun_with=[wanted.fingerprint])
    if cell.corpus.fingerprint != wanted.fingerprint:
        raise InputError(
            f"{', '.join(corpus.sources) or 'The cache'} has other tokens here than the job's {wanted.name} "
            f"(fingerprint {cell.corpus.fingerprint[:12]}, not {wanted.fingerprint[:12]})."
        )
    return cell


def find_cells(spec: JobSpec, copies: Sequence[Sequence[str]], cache_dir: Path | None) -> dict[str, GptCell]:
    """Each cell, from one of the `copies` of the job's corpora or else from the job's own path."""
    cells: dict[str, GptCell] = {}
    # The largest first, so that the smaller caps find their tokens cached.
    for key, wanted in sorted(spec.cells.items(), key=lambda item: -item[1].protocol.stream_token_caps[-1]):
        problems = []
        for corpus in [*(replace(wanted.corpus, sources=tuple(sources)) for sources in copies), wanted.corpus]:
            try:
                cells[key] = _matching(wanted, corpus, cache_dir)
                break
            except InputError as error:
                problems.append(str(error))
        else:
            raise InputError("\n".join([*problems, "Copy the job's corpus here, and give it to `worker` as --corpus."]))
    for sources in copies:
        if all(cell.source.sources != tuple(sources) for cell in cells.values()):
            raise InputError(f"{', '.join(sources)} does not have the tokens of any cell of the job. Check --corpus.")
    return cells


# A worker's device until it has checked its tokens and engine.
JOINING = "joining"
_LONGEST_BEAT_SECONDS = 2.0
_PAUSES = (0.02, 0.5)  # between looks at an empty queue: the shortest, and the longest


def beat_seconds(heartbeat_seconds: float) -> float:
    return min(_LONGEST_BEAT_SECONDS, heartbeat_seconds / 5)


class Assignment(Record):
    """It holds no password, so it may be stored."""

    address: str
    job: str
    device: str = "auto"
    corpora: tuple[tuple[str, ...], ...] = ()
    cache_dir: Path | None = None
    cache_gib: float | None = None


@dataclass(frozen=True)
class WorkerReport:
    job: str
    runs_trained: int
    job_is_finished: bool


class Worker:
    def __init__(self, assignment: Assignment, queue: Queue) -> None:
        self.assignment, self.queue, self.name, self.progress = assignment, queue, process_name(), Progress()
        self.spec, self.device, self.n_trained = JobSpec(**queue.spec()), JOINING, 0

    def _engine(self) -> Engine:
        spec, device = self.spec, self.assignment.device
        if spec.engine_version != ENGINE_VERSION:
            raise InputError(
                f"The job runs engine version {spec.engine_version}, and this worker has version {ENGINE_VERSION}. "
                "Install the same release of dropout-decay on both."
            )
        settled = self.queue.engine()
        if settled is None:
            offer = choose_engine(device if spec.device == "auto" else spec.device, spec.precision)
            settled = self.queue.engine(unless_settled=offer.model_dump())
        return engine_like(Engine(**settled or {}), device, "auto", f"The job {self.queue.job}")

    def _join(self) -> None:
        """Check that runs from here can stand beside the job's others."""
        assignment, spec = self.assignment, self.spec
        # The job's cache is used where this machine sees it, so that checkpoints are shared.
        cache_dir = assignment.cache_dir or (spec.cache_dir if spec.cache_dir and spec.cache_dir.is_dir() else None)
        self.cells = find_cells(spec, assignment.corpora, cache_dir)
        cache = StageCache(cache_dir, spec.cache_gib if assignment.cache_gib is None else assignment.cache_gib)
        self.executor = GptExecutor(self._engine(), cache, self.progress)
        self.limits = {key: self.executor.limits(cell.protocol) for key, cell in self.cells.items()}
        self.device = self.executor.engine.device
        self._beat()
        self.progress.notify(f"Worker {self.name} has joined {self.queue.job}, on {self.executor.engine}.")

    def _beat(self, exit_cause: str | None = None) -> None:
        self.queue.beat(self.name, self.device, self.progress.work_done, exit_cause)

    @contextmanager
    def _beating(self) -> Iterator[None]:
        def keep_beating() -> None:
            while not is_leaving.wait(beat_seconds(self.spec.heartbeat_seconds)):
                with suppress(InputError):  # the main thread meets the same fault
                    self._beat()

        is_leaving, exit_cause = threading.Event(), ""
        self.queue.hand_back(self.name)  # a process that died may have had this name
        self._beat()
        (heart := threading.Thread(target=keep_beating, daemon=True)).start()
        try:
            yield
        except Exception as error:
            exit_cause = describe(error)
            raise
        finally:
            is_leaving.set()
            self.queue.database.stop_waiting.set()
            heart.join()
            with suppress(InputError):  # the job will notice the silence
                self.queue.hand_back(self.name)
                self._beat(exit_cause)

    def _train(self, taken: TakenRuns) -> None:
        task, uncounted = Task(self.cells[taken.cell_key], taken.runs, range(taken.n_stages)), 0
        try:
            for losses, stages_trained in self.executor.train([task]):
                uncounted += stages_trained
                if losses:
                    self.queue.deliver(losses, dict.fromkeys(losses, 0) | {next(iter(losses)): uncounted})
                    self.n_trained, uncounted = self.n_trained + len(losses), 0
        except DatabaseError:  # which says nothing about the runs, so another worker may take them
            raise
        except Exception as error:
            self.queue.fail(self.name, f"{describe(error)} (on {self.name})")
            raise

    def _take(self, cell_key: str, n_stages: int) -> TakenRuns:
        if cell_key not in self.cells:  # the job was resumed with more cells
            self.spec = JobSpec(**self.queue.spec())
            self._join()
        limits = self.limits[cell_key]
        most = min(self.queue.fair_share(self.spec.n_workers), limits.stack_size * limits.cores)
        return self.queue.take(self.name, cell_key, n_stages, most)

    def work(self) -> WorkerReport:
        with self._beating():
            self._join()
            pause, idle_seconds, last_beat = _PAUSES[0], 0.0, 0.0
            while idle_seconds < PATIENCE_SECONDS:
                if (request := self.queue.next_request()) and (taken := self._take(*request)).runs:
                    self._train(taken)
                    pause, idle_seconds = _PAUSES[0], 0.0
                    continue
                job = next(job for job in self.queue.jobs() if job.name == self.queue.job)
                if job.is_finished:
                    return WorkerReport(job.name, self.n_trained, job_is_finished=True)
                if last_beat and not job.beat:
                    self.progress.notify(f"The job has stopped. Waiting {PATIENCE_SECONDS:.0f} s for it to resume.")
                time.sleep(pause)
                idle_seconds, last_beat = (idle_seconds + pause if job.beat == last_beat else 0.0), job.beat
                pause = min(1.2 * pause, _PAUSES[1])
        return WorkerReport(self.queue.job, self.n_trained, job_is_finished=False)


def work(assignment: Assignment, password: str | None = None) -> WorkerReport:
    with closing(Queue(Database(assignment.address, password), assignment.job)) as queue:
        return Worker(assignment, queue).work()
