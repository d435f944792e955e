"""`worker`: finding a job, and working for it."""

import socket
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.base.progress import Progress
from dropout_decay.search.cluster.queue import FILE_NAME, Queue
from dropout_decay.search.cluster.worker import Assignment, WorkerReport, work
from dropout_decay.search.database import PATIENCE_SECONDS, Database
from dropout_decay.search.runs.ledger import Ledger

_SECONDS_FOR_A_JOB_TO_BEGIN = 60
# Enough for a server to restart, and short enough that a wrong password is soon reported.
_SECONDS_TO_CONNECT = 20
__all__ = ["WorkerReport", "join"]


def _seconds_of_waiting(place: object) -> Iterator[None]:
    """Workers are often started together with their job, and are ready first."""
    yield
    Progress.notify(f"Waiting up to {_SECONDS_FOR_A_JOB_TO_BEGIN} s for a job in {place}.")
    for _ in range(_SECONDS_FOR_A_JOB_TO_BEGIN):
        time.sleep(1)
        yield


def _job_of_folder(folder: Path, storage: str | None) -> tuple[Database, str]:
    for _ in _seconds_of_waiting(folder):
        with suppress(InputError):
            if Ledger(folder).folder.host:
                break
    home = Ledger(folder).folder
    if not home.job:
        raise InputError(f"The job in {folder} takes no workers. Run its command again with --workers N.")
    if address := storage or home.address:
        return Database.of_server(address), home.job
    if home.host != socket.gethostname():
        raise InputError(
            f"The job in {folder} is on SQLite, which only workers on {home.host} can safely share. "
            "Run its command again with --storage postgresql://..."
        )
    return Database.of_file(folder / FILE_NAME), home.job


def _await_job(queue: Queue, wanted: str | None) -> str | None:
    """The job to work for, or None if those that match have finished."""
    for _ in _seconds_of_waiting(queue.database):
        jobs = queue.jobs()
        matching = [job for job in jobs if wanted in (None, job.name)]
        running = [job.name for job in matching if not job.is_finished and time.time() - job.beat < PATIENCE_SECONDS]
        if len(running) > 1:
            raise InputError(f"{queue.database} has several jobs. Choose with --job: {', '.join(running)}.")
        if running or (wanted and matching):
            return next(iter(running), wanted)
    if any(job.is_finished for job in matching):
        return None
    hint = suggestion(wanted, [job.name for job in jobs]) if wanted and jobs else "Start one with the same --storage."
    raise InputError(f"{queue.database} has no {f'job {wanted}' if wanted else 'running job'}. {hint}")


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Path) else list(given)


def join(
    place: str | Path | None, storage: str | None = None, job: str | None = None, corpus: Any = (), **settings: Any
) -> WorkerReport:
    """Each of `corpus` is this machine's copy of one of the job's corpora."""
    if "://" in str(place):
        place, storage = None, str(place)
    folder = Path(place).expanduser() if place else None
    corpora = [[str(source) for source in _listed(sources)] for sources in _listed(corpus)]
    if folder:
        database, job = _job_of_folder(folder, storage)
    elif storage:
        database = Database.of_server(storage)
    else:
        raise InputError("Give the job's output folder, or its --storage.")
    assignment = Assignment(address=database.address, job="", corpora=tuple(map(tuple, corpora)), **settings)
    with closing(Queue(database)) as queue:
        queue.patience = _SECONDS_TO_CONNECT
        found = _await_job(queue, job)
    return (
        work(assignment.replace(job=found), database.password) if found else WorkerReport("", 0, job_is_finished=True)
    )
