"""Who is still working for a job. The runs of a worker that died or fell silent go back to the queue."""

import time
from dataclasses import dataclass

from dropout_decay.schedules.errors import InputError
from dropout_decay.search.activity import WorkerStatus, has_ended_here
from dropout_decay.search.cluster.crew import Crew
from dropout_decay.search.cluster.queue import Queue, WorkerRow
from dropout_decay.search.cluster.worker import beat_seconds
from dropout_decay.search.ledger import Ledger
from dropout_decay.search.progress import Progress


@dataclass
class _Seen:
    beat: float
    work_done: float
    silence: float = 0.0


class RollCall:
    def __init__(self, queue: Queue, crew: Crew, ledger: Ledger, progress: Progress, heartbeat_seconds: float) -> None:
        self.queue, self.crew, self.ledger, self.progress = queue, crew, ledger, progress
        self.heartbeat_seconds, self.interval = heartbeat_seconds, beat_seconds(heartbeat_seconds) / 2
        self.present: list[WorkerStatus] = []
        self._seen = {row.name: _Seen(row.beat, row.work_done) for row in queue.workers()}
        self._last_cause = ""

    def _absence(self, row: WorkerRow, died: dict[str, str]) -> str | None:
        """None for a worker that is present, and empty for one that left in order."""
        seen = self._seen.setdefault(row.name, _Seen(0.0, 0.0))
        self.progress.advance(max(0.0, row.work_done - seen.work_done))
        # Silence is counted in calls, not by a clock: clocks differ, and an outage or a sleep stops both sides.
        seen.silence = seen.silence + self.interval if row.beat == seen.beat else 0.0
        seen.beat, seen.work_done = row.beat, row.work_done
        if row.farewell is not None:
            return row.farewell and f"left: {row.farewell}"
        if row.name in died:
            return died[row.name]
        # Containers can share a host's name without seeing its processes, so it must have missed a beat too.
        if has_ended_here(row.name) and time.time() - row.beat > 3 * self.interval:
            return "died"
        return f"was silent for {self.heartbeat_seconds:g} s" if seen.silence > self.heartbeat_seconds else None

    def take(self, *, needs_workers: bool) -> None:
        self.queue.beat_for_job()
        died, is_spent = self.crew.tend(), needs_workers and self.crew.is_spent()
        rows = self.queue.workers()
        absent = {row.name: cause for row in rows if (cause := self._absence(row, died)) is not None}
        self.queue.dismiss(absent)
        self.present = [WorkerStatus(row.name, row.device, row.n_runs) for row in rows if row.name not in absent]
        for name, cause in (died | {name: cause for name, cause in absent.items() if cause}).items():
            self._last_cause = f" Worker {name} {cause}"
            self.ledger.note_failure(f"worker {name}", cause)
            self.progress.notify(f"Worker {name} {cause.rstrip('.')}. Any runs that it held are offered again.")
        if is_spent and not self.present:
            raise InputError(f"No worker is left; their logs are in {self.ledger.path.parent}.{self._last_cause}")
