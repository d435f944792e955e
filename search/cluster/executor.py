"""The job's side of the queue: starting workers, and waiting for the runs that they train."""

import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dropout_decay.base.errors import InputError
from dropout_decay.base.progress import Progress
from dropout_decay.search.cluster.queue import MOST_RETRIES, Queue, WorkerRow
from dropout_decay.search.cluster.worker import JOINING, Assignment, beat_seconds
from dropout_decay.search.database import DatabaseError
from dropout_decay.search.runs.activity import WorkerStatus, has_ended_here, process_name
from dropout_decay.search.runs.executor import Executor, Finished, Task
from dropout_decay.search.runs.ledger import Ledger

LOG_FOLDER = "logs"
_SECONDS_TO_LEAVE = 10


def worker_environment(password: str | None) -> dict[str, str]:
    """A worker imports what the job does. A command line or a script, which others can read, has no password."""
    return {"PYTHONPATH": os.pathsep.join(sys.path)} | ({"PGPASSWORD": password} if password else {})


class WorkerPool(ABC):
    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def tend(self) -> dict[str, str]:
        """The workers known to have died since the last call, with the causes."""

    @abstractmethod
    def is_spent(self) -> bool:
        """Whether it had workers, and none is left or still to come."""

    @abstractmethod
    def stop(self) -> None: ...


class LocalPool(WorkerPool):
    def __init__(self, assignments: Sequence[Assignment], environment: Mapping[str, str], folder: Path) -> None:
        self.assignments, self.environment, self.logs = assignments, environment, folder / LOG_FOLDER
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._restarts_left = (MOST_RETRIES + 1) * len(assignments)

    def _log(self, index: int) -> Path:
        return self.logs / f"worker-{index + 1}.log"

    def _spawn(self, index: int) -> None:
        self.logs.mkdir(exist_ok=True)
        with self._log(index).open("ab") as log:
            # A session of its own keeps the terminal's Ctrl-C from it: the job passes that on.
            self._processes[index] = process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                env={**os.environ, **self.environment},
                start_new_session=True,
            )
        assert process.stdin
        with suppress(BrokenPipeError):  # `tend` reports its death
            process.stdin.write(self.assignments[index].model_dump_json().encode() + b"\n")

    def start(self) -> None:
        for index in range(len(self.assignments)):
            self._spawn(index)

    def tend(self) -> dict[str, str]:
        died = {}
        for index, process in list(self._processes.items()):
            if (status := process.poll()) is None:
                continue
            self._processes.pop(index).communicate()
            if status > 0:
                died[process_name(process.pid)] = f"exited with status {status}; see {self._log(index)}"
                continue
            if status < 0:
                died[process_name(process.pid)] = f"was killed by {signal.Signals(-status).name}"
            # One that left in order was asked to by a signal, or gave up on a job that was suspended.
            if self._restarts_left:
                self._restarts_left -= 1
                self._spawn(index)
        return died

    def is_spent(self) -> bool:
        return bool(self.assignments) and not self._processes

    def stop(self) -> None:
        for process in self._processes.values():
            process.terminate()
            process.send_signal(signal.SIGCONT)
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_LEAVE)
            process.kill()
            process.communicate()


_SECONDS_BETWEEN_LOOKS = 0.02


@dataclass
class _Seen:
    beat: float
    work_done: float
    silence: float = 0.0


class QueueExecutor(Executor):
    def __init__(
        self, queue: Queue, pool: WorkerPool, ledger: Ledger, progress: Progress, heartbeat_seconds: float
    ) -> None:
        super().__init__(progress)
        self.queue, self.pool, self.ledger = queue, pool, ledger
        self._heartbeat_seconds, self._interval = heartbeat_seconds, beat_seconds(heartbeat_seconds) / 2
        self._present: list[WorkerStatus] = []
        self._seen = {row.name: _Seen(row.beat, row.work_done) for row in queue.workers()}
        self._last_cause, self._has_started, self._next_check, self._seconds_without_workers = "", False, 0.0, 0.0

    def workers(self) -> list[WorkerStatus]:
        return self._present

    def clock(self) -> float:
        """It stands still while there is no worker, as when they wait in Slurm's queue."""
        return time.monotonic() - self._seconds_without_workers

    @contextmanager
    def in_use(self) -> Iterator[Self]:
        try:
            yield self
            self._check_workers(is_waiting=False)
            self.queue.finish()
        finally:
            self.queue.database.stop_waiting.set()
            self.pool.stop()
            with suppress(DatabaseError):
                self.queue.beat_for_job(is_leaving=True)

    def train(self, tasks: Sequence[Task]) -> Iterator[Finished]:
        awaited = {key: task for task in tasks for key in task.runs}
        for task in tasks:
            self.queue.add(task.cell.key, task.stages.stop, task.runs)
        if tasks and not self._has_started:  # a job with nothing to train starts nobody
            self.pool.start()
            self._has_started = True
        with self.progress.showing(tasks[0].label if len(tasks) == 1 else f"{len(awaited)} runs"):
            while awaited:
                if not (endings := [ending for ending in self.queue.endings() if ending.key in awaited]):
                    self._wait()
                    continue
                if self.ledger.folder.engine is None:
                    self.ledger.change_folder(engine=self.queue.engine())
                losses = {ending.key: ending.losses for ending in endings if ending.losses}
                yield Finished(losses, sum(ending.stages_trained for ending in endings))
                for key, _, stages_trained, error in endings:
                    task = awaited.pop(key)
                    self.progress.expect((stages_trained - len(task.stages)) * task.stage_work)
                    if key not in losses:
                        run, gave_up = task.runs[key], f"its worker died or fell silent {MOST_RETRIES + 1} times"
                        cause = error or f"{gave_up}, perhaps for want of memory."
                        raise InputError(f"{run.schedule.name} of {task.cell.name}, seed {run.seed}, failed: {cause}")
                self.queue.forget(losses.keys())

    def _wait(self) -> None:
        began = time.monotonic()
        if began > self._next_check:
            self._check_workers(is_waiting=True)
            self._next_check = time.monotonic() + self._interval
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        if all(worker.device == JOINING for worker in self._present):
            self._seconds_without_workers += time.monotonic() - began

    def _absence(self, row: WorkerRow, died: dict[str, str]) -> str | None:
        """None for a worker that is present, and empty for one that left in order."""
        seen = self._seen.setdefault(row.name, _Seen(0.0, 0.0))
        self.progress.advance(max(0.0, row.work_done - seen.work_done))
        # Silence is counted in checks, not by a clock: clocks differ, and an outage or a sleep stops both sides.
        seen.silence = seen.silence + self._interval if row.beat == seen.beat else 0.0
        seen.beat, seen.work_done = row.beat, row.work_done
        if row.exit_cause is not None:
            return row.exit_cause and f"left: {row.exit_cause}"
        if row.name in died:
            return died[row.name]
        # Containers can share a host's name without seeing its processes, so it must have missed a beat too.
        if has_ended_here(row.name) and time.time() - row.beat > 3 * self._interval:
            return "died"
        return f"was silent for {self._heartbeat_seconds:g} s" if seen.silence > self._heartbeat_seconds else None

    def _check_workers(self, *, is_waiting: bool) -> None:
        self.queue.beat_for_job()
        died, is_spent = self.pool.tend(), is_waiting and self.pool.is_spent()
        rows = self.queue.workers()
        absent = {row.name: cause for row in rows if (cause := self._absence(row, died)) is not None}
        self.queue.dismiss(absent)
        self._present = [WorkerStatus(row.name, row.device, row.n_runs) for row in rows if row.name not in absent]
        for name, cause in (died | {name: cause for name, cause in absent.items() if cause}).items():
            self._last_cause = f" Worker {name} {cause}"
            self.ledger.add_failure(f"worker {name}", cause)
            self.progress.notify(f"Worker {name} {cause.rstrip('.')}. Any runs that it held are offered again.")
        if is_spent and not self._present:
            raise InputError(f"No worker is left; their logs are in {self.ledger.path.parent}.{self._last_cause}")
