"""The workers that a job starts itself."""

import os
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dropout_decay.search.activity import process_name
from dropout_decay.search.cluster.queue import MOST_RETRIES
from dropout_decay.search.cluster.worker import Assignment

LOG_FOLDER = "logs"
_SECONDS_TO_LEAVE = 10


def worker_environment(password: str | None) -> dict[str, str]:
    """A worker imports what the job does. A command line or a script, which others can read, has no password."""
    return {"PYTHONPATH": os.pathsep.join(sys.path)} | ({"PGPASSWORD": password} if password else {})


class Crew(ABC):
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


class LocalCrew(Crew):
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
