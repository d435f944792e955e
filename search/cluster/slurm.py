"""Workers as a Slurm job array, through submitit, which requeues those that are pre-empted or time out."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import submitit
import torch
from submitit.core.utils import DelayedSubmission, FailedJobError

from dropout_decay.base.errors import InputError
from dropout_decay.base.progress import Progress
from dropout_decay.search.cluster.executor import LOG_FOLDER, WorkerPool
from dropout_decay.search.cluster.worker import Assignment, work

_DEFAULT_MINUTES = 240
_MOST_TIMEOUTS = 100
_SECONDS_BETWEEN_LOOKS = 15
# submitit reads these itself. Any other option goes to sbatch as it is.
_OWN_OPTIONS = ("time", "signal_delay_s", "array_parallelism")


def _leave_whether_or_not_requeued() -> None:
    """submitit's handler raises if Slurm has requeued the job already, which must not pass for a run's failure."""
    warning = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
    requeue = signal.getsignal(warning)

    def leave(number: int, frame: FrameType | None) -> None:
        assert callable(requeue)
        try:
            requeue(number, frame)
        except Exception as error:
            raise SystemExit(f"submitit did not requeue this worker: {error}") from None

    signal.signal(warning, leave)


class _Task:
    def __call__(self, assignment: str) -> None:
        _leave_whether_or_not_requeued()
        torch.set_num_threads(int(os.environ.get("SLURM_CPUS_ON_NODE", torch.get_num_threads())))
        with suppress(KeyboardInterrupt):  # from the job, when it ends
            work(Assignment.model_validate_json(assignment))

    def checkpoint(self, assignment: str) -> DelayedSubmission:
        """With this, submitit requeues it at its time limit too. Its state is in the queue and the cache."""
        return DelayedSubmission(self, assignment)


def check_slurm(options: Mapping[str, str]) -> None:
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs sbatch, which is not on the path. Run this on a cluster's login node.")
    for name, value in options.items():
        if not (name.replace("_", "").isalnum() and value.isprintable()):
            raise InputError(f"--slurm takes sbatch's options as NAME=VALUE, not {name}={value!r}.")
        if name in _OWN_OPTIONS and not value.isdecimal():
            raise InputError(f"--slurm {name} must be a whole number (time is in minutes), not {value!r}.")


class SlurmPool(WorkerPool):
    def __init__(
        self,
        assignment: Assignment,
        n_workers: int,
        options: Mapping[str, str],
        environment: Mapping[str, str],
        folder: Path,
    ) -> None:
        self.assignment, self.n_workers, self.environment = assignment, n_workers, environment
        self.name, self.logs = f"dropout-decay-{assignment.job.rpartition('-')[2]}", folder.absolute() / LOG_FOLDER
        asks_for_gpu = any("gpu" in name or name == "gres" for name in options)
        gpu = {"gpus_per_node": 1} if assignment.device == "cuda" and not asks_for_gpu else {}
        others = {name: value or True for name, value in options.items() if name not in _OWN_OPTIONS}
        self.parameters: dict[str, Any] = {
            "time": _DEFAULT_MINUTES,
            **{name: int(value) for name, value in options.items() if name in _OWN_OPTIONS},
            "additional_parameters": {"requeue": True, **gpu, **others, "job_name": self.name},
        }
        self._next_look, self._has_members = 0.0, True

    def _slurm(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*command, "--me", f"--name={self.name}"], capture_output=True, text=True, check=False)

    def start(self) -> None:
        self.stop()  # an array that outlived a job that was killed
        executor = submitit.SlurmExecutor(self.logs, _MOST_TIMEOUTS, python=shlex.join([sys.executable, "-P"]))
        executor.update_parameters(stderr_to_stdout=True, **self.parameters)
        try:
            with _exported(self.environment):
                jobs = executor.map_array(_Task(), [self.assignment.model_dump_json()] * self.n_workers)
        except FailedJobError as error:
            raise InputError(f"Slurm refused the workers: {str(error).strip()} Check --slurm.") from None
        Progress.notify(f"Submitted Slurm job {jobs[0].job_id.partition('_')[0]}; its logs are in {self.logs}.")

    def tend(self) -> dict[str, str]:
        return {}

    def is_spent(self) -> bool:
        if time.monotonic() > self._next_look:
            self._next_look, listed = time.monotonic() + _SECONDS_BETWEEN_LOOKS, self._slurm("squeue", "--noheader")
            self._has_members = bool(listed.stdout.strip() or listed.returncode)
        return not self._has_members

    def stop(self) -> None:
        # submitit ignores the SIGTERM of a plain scancel. SIGINT lets a worker hand its runs back first.
        self._slurm("scancel", "--state=RUNNING", "--signal=INT")
        self._slurm("scancel")


@contextmanager
def _exported(environment: Mapping[str, str]) -> Iterator[None]:
    """sbatch passes its own environment to the job."""
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        yield
    finally:
        for name in environment:
            del os.environ[name]
        os.environ.update(before)
