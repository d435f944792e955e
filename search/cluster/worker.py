"""A process that trains a job's runs until the job ends."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.model.engine import ENGINE_VERSION, Engine, choose_engine
from dropout_decay.schedules.errors import InputError, describe
from dropout_decay.schedules.record import Record
from dropout_decay.search.activity import process_name
from dropout_decay.search.cluster.brief import Brief, find_cells
from dropout_decay.search.cluster.queue import Claim, Queue
from dropout_decay.search.database import PATIENCE_SECONDS, Database, DatabaseError
from dropout_decay.search.gpt_trainer import GptTrainer, engine_like
from dropout_decay.search.progress import Progress
from dropout_decay.search.stage_cache import StageCache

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
class Shift:
    job: str
    runs_trained: int
    job_is_finished: bool


class Worker:
    def __init__(self, assignment: Assignment, queue: Queue) -> None:
        self.assignment, self.queue, self.name, self.progress = assignment, queue, process_name(), Progress()
        self.brief, self.device, self.n_trained = Brief(**queue.brief()), JOINING, 0

    def _engine(self) -> Engine:
        brief, device = self.brief, self.assignment.device
        if brief.engine_version != ENGINE_VERSION:
            raise InputError(
                f"The job runs engine version {brief.engine_version}, and this worker has version {ENGINE_VERSION}. "
                "Install the same release of dropout-decay on both."
            )
        settled = self.queue.engine()
        if settled is None:
            offer = choose_engine(device if brief.device == "auto" else brief.device, brief.precision)
            settled = self.queue.engine(unless_settled=offer.model_dump())
        return engine_like(Engine(**settled or {}), device, "auto", f"The job {self.queue.job}")

    def _join(self) -> None:
        """Check that runs from here can stand beside the job's others."""
        assignment, brief = self.assignment, self.brief
        # The job's cache is used where this machine sees it, so that checkpoints are shared.
        cache_dir = assignment.cache_dir or (brief.cache_dir if brief.cache_dir and brief.cache_dir.is_dir() else None)
        self.cells = find_cells(brief, assignment.corpora, cache_dir)
        cache = StageCache(cache_dir, brief.cache_gib if assignment.cache_gib is None else assignment.cache_gib)
        self.trainer = GptTrainer(self._engine(), cache, self.progress)
        self.capacities = {key: self.trainer.capacity(cell) for key, cell in self.cells.items()}
        self.device = self.trainer.engine.device
        self._beat()
        self.progress.notify(f"Worker {self.name} has joined {self.queue.job}, on {self.trainer.engine}.")

    def _beat(self, farewell: str | None = None) -> None:
        self.queue.beat(self.name, self.device, self.progress.work_done, farewell)

    @contextmanager
    def _on_the_list(self) -> Iterator[None]:
        def keep_beating() -> None:
            while not is_leaving.wait(beat_seconds(self.brief.heartbeat_seconds)):
                with suppress(InputError):  # the main thread meets the same fault
                    self._beat()

        is_leaving, farewell = threading.Event(), ""
        self.queue.hand_back(self.name)  # a process that died may have had this name
        self._beat()
        (heart := threading.Thread(target=keep_beating, daemon=True)).start()
        try:
            yield
        except Exception as error:
            farewell = describe(error)
            raise
        finally:
            is_leaving.set()
            self.queue.database.stop_waiting.set()
            heart.join()
            with suppress(InputError):  # the job will notice the silence
                self.queue.hand_back(self.name)
                self._beat(farewell)

    def _train(self, claim: Claim) -> None:
        cell, uncounted = self.cells[claim.cell_key], 0
        try:
            for losses, stages_trained in self.trainer.train(cell, list(claim.keys), claim.n_stages, keep={}):
                uncounted += stages_trained
                if keys := [claim.keys[run] for run in losses]:
                    counts = dict.fromkeys(keys, 0) | {keys[0]: uncounted}
                    self.queue.deliver(dict(zip(keys, losses.values(), strict=True)), counts)
                    self.n_trained, uncounted = self.n_trained + len(keys), 0
        except DatabaseError:  # which says nothing about the runs, so another worker may take them
            raise
        except Exception as error:
            self.queue.fail(self.name, f"{describe(error)} (on {self.name})")
            raise

    def _take(self, cell_key: str, n_stages: int) -> Claim:
        if cell_key not in self.cells:  # the job was resumed with more cells
            self.brief = Brief(**self.queue.brief())
            self._join()
        capacity = self.capacities[cell_key]
        most = min(self.queue.fair_share(self.brief.n_workers), capacity.stack_size * capacity.cores)
        return self.queue.claim(self.name, cell_key, n_stages, most)

    def work(self) -> Shift:
        with self._on_the_list():
            self._join()
            pause, idle_seconds, last_beat = _PAUSES[0], 0.0, 0.0
            while idle_seconds < PATIENCE_SECONDS:
                if (request := self.queue.next_request()) and (claim := self._take(*request)).keys:
                    self._train(claim)
                    pause, idle_seconds = _PAUSES[0], 0.0
                    continue
                job = next(job for job in self.queue.jobs() if job.name == self.queue.job)
                if job.is_finished:
                    return Shift(job.name, self.n_trained, job_is_finished=True)
                if last_beat and not job.beat:
                    self.progress.notify(f"The job has stopped. Waiting {PATIENCE_SECONDS:.0f} s for it to resume.")
                time.sleep(pause)
                idle_seconds, last_beat = (idle_seconds + pause if job.beat == last_beat else 0.0), job.beat
                pause = min(1.2 * pause, _PAUSES[1])
        return Shift(self.queue.job, self.n_trained, job_is_finished=False)


def work(assignment: Assignment, password: str | None = None) -> Shift:
    with closing(Queue(Database(assignment.address, password), assignment.job)) as queue:
        return Worker(assignment, queue).work()
