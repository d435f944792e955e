"""A Dask worker for one job, which outlasts the job's absence. The job runs this module for each worker of its own."""

import os
import socket
import ssl
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distributed import Status
from distributed.utils import sync

from dropout_decay.base.errors import InputError
from dropout_decay.base.progress import Progress
from dropout_decay.base.signals import leaving_on_sigterm
from dropout_decay.search.cluster.network import JoinFile, Worker, running
from dropout_decay.search.cluster.tasks import Host

PATIENCE_SECONDS = 600
_SECONDS_TO_CONNECT = 10


@dataclass(frozen=True)
class WorkerReport:
    job: str
    runs_trained: int
    job_is_finished: bool


def _own_address(file: JoinFile, path: Path) -> str:
    """The one that faces the job. Dask would try wrong credentials for ever, so they are tried here first."""
    if file.host.startswith("127.") and file.machine != socket.gethostname():
        raise InputError(f"The job takes only workers on {file.machine}. Run its command again with --listen HOST.")
    address, context = (file.host, file.port), file.security.get_connection_args("worker")["ssl_context"]
    try:
        with socket.create_connection(address, _SECONDS_TO_CONNECT) as plain, context.wrap_socket(plain) as secure:
            return str(secure.getsockname()[0])
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"{path} is not for the job at {file.host}:{file.port} ({error.verify_message}). "
            "Copy the file from the job's folder again, and check this machine's clock."
        ) from None


def _serve(file: JoinFile, path: Path, host: Host) -> None:
    options = {"security": file.security, "nthreads": 1, "memory_limit": 0, "death_timeout": 6 * _SECONDS_TO_CONNECT}
    address = {"scheduler_ip": f"tls://{file.host}:{file.port}", "host": _own_address(file, path)}
    with running(Worker, plugins=(host,), **address, **options) as worker:
        Progress.notify(f"Connected to {file.job} at {file.host}:{file.port}.")
        try:
            while worker.status == Status.running:
                time.sleep(0.1)
        finally:
            if worker.status == Status.running:  # so that its runs go to another without being blamed for a death
                with suppress(OSError):
                    sync(worker.loop, worker.scheduler.retire_workers, workers=[worker.address], callback_timeout=5)


def work(path: Path, host: Host, patience: float = PATIENCE_SECONDS) -> WorkerReport:
    """Serve the job until it finishes, or has been gone for `patience` seconds."""
    deadline, has_said = time.monotonic() + patience, False
    while (file := JoinFile.read(path)).key:
        with suppress(OSError):
            _serve(file, path, host)
            deadline, has_said = time.monotonic() + patience, False
        if host.refusal:
            raise InputError(host.refusal)
        if host.job_is_finished or time.monotonic() >= deadline:
            return WorkerReport(file.job, host.runs_trained, host.job_is_finished)
        if not has_said:
            Progress.notify(f"Waiting up to {patience} s for the job at {file.host}:{file.port}.")
        has_said = True
        time.sleep(0.5)
    return WorkerReport(file.job, host.runs_trained, job_is_finished=True)


if __name__ == "__main__":
    try:
        with leaving_on_sigterm(), suppress(KeyboardInterrupt):
            work(Path(sys.argv[1]), Host(sys.argv[2]), patience=0)
    except InputError as error:
        sys.exit(str(error))
    os._exit(0)  # a user's function cannot be interrupted
