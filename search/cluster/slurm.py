"""Workers as a Slurm job array, through submitit, which requeues those that are pre-empted or time out."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import submitit
import torch
from submitit.core.utils import FailedJobError

from dropout_decay.base.errors import InputError
from dropout_decay.base.progress import Progress
from dropout_decay.search.cluster.pools import Pool
from dropout_decay.search.cluster.tasks import Host
from dropout_decay.search.cluster.worker import work

_DEFAULT_MINUTES = 240
_MOST_TIMEOUTS = 100
_SECONDS_BETWEEN_LOOKS = 15
# submitit reads these itself. Any other option goes to sbatch as it is.
_OWN_OPTIONS = ("time", "signal_delay_s", "array_parallelism")


class _Task(submitit.helpers.Checkpointable):
    """As a `Checkpointable`, it is requeued at its time limit too."""

    def __call__(self, join_file: Path) -> None:
        torch.set_num_threads(int(os.environ.get("SLURM_CPUS_ON_NODE", torch.get_num_threads())))
        with suppress(KeyboardInterrupt):  # from the job, when it ends
            work(join_file, Host())


def check_slurm(options: Mapping[str, str]) -> None:
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs sbatch, which is not on the path. Run this on a cluster's login node.")
    for name, value in options.items():
        if not (name.replace("_", "").isalnum() and value.isprintable()):
            raise InputError(f"--slurm takes sbatch's options as NAME=VALUE, not {name}={value!r}.")
        if name in _OWN_OPTIONS and not value.isdecimal():
            raise InputError(f"--slurm {name} must be a whole number (time is in minutes), not {value!r}.")


class SlurmPool(Pool):
    def __init__(
        self, logs: Path, join_file: Path, size: int, job: str, device: str, options: Mapping[str, str]
    ) -> None:
        super().__init__(logs, size)
        self._join_file, self._name = join_file, f"dropout-decay-{job.rpartition('-')[2]}"
        asks_for_gpu = any("gpu" in name or name == "gres" for name in options)
        gpu = {"gpus_per_node": 1} if device == "cuda" and not asks_for_gpu else {}
        others = {name: value or True for name, value in options.items() if name not in _OWN_OPTIONS}
        self._parameters = {
            "time": _DEFAULT_MINUTES,
            **{name: int(value) for name, value in options.items() if name in _OWN_OPTIONS},
            "additional_parameters": {"requeue": True, **gpu, **others, "job_name": self._name},
            "setup": [f"export PYTHONPATH={shlex.quote(os.pathsep.join(sys.path))}"],
        }
        self._next_look, self._has_members = 0.0, True

    def _slurm(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*command, "--me", f"--name={self._name}"], capture_output=True, text=True, check=False)

    def _start(self) -> None:
        self.stop()  # an array that outlived a job that was killed
        executor = submitit.SlurmExecutor(self.logs, _MOST_TIMEOUTS, python=shlex.join([sys.executable, "-P"]))
        executor.update_parameters(stderr_to_stdout=True, **self._parameters)
        try:
            jobs = executor.map_array(_Task(), [self._join_file] * self.size)  # type: ignore[no-untyped-call]
        except FailedJobError as error:
            raise InputError(f"Slurm refused the workers: {str(error).strip()} Check --slurm.") from None
        Progress.notify(f"Submitted Slurm job {jobs[0].job_id.partition('_')[0]}; its logs are in {self.logs}.")

    def tend(self, some_are_refused: bool) -> bool:
        if not self._next_look:
            self._start()
        if time.monotonic() > self._next_look:
            self._next_look, listed = time.monotonic() + _SECONDS_BETWEEN_LOOKS, self._slurm("squeue", "--noheader")
            self._has_members = bool(listed.stdout.strip() or listed.returncode)
        return self._has_members

    def stop(self) -> None:
        # submitit ignores the SIGTERM of a plain scancel, which would leave a worker running until Slurm kills it.
        self._slurm("scancel", "--state=RUNNING", "--signal=INT")
        self._slurm("scancel")
