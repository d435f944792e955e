"""Where a job's workers come from."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_STARTS_PER_WORKER = 5
_SECONDS_TO_LEAVE = 3


@dataclass
class Pool:
    """Workers that someone else starts."""

    logs: Path
    size: int = 0
    is_ours: bool = True
    """Whether the cluster is. A worker that is refused leaves ours, but stays in another."""

    def tend(self, some_are_refused: bool) -> bool:
        """Start whatever should be running, and say whether a worker may still come."""
        return self.is_ours or not some_are_refused

    def stop(self) -> None: ...


class LocalPool(Pool):
    """Plain processes. Dask's nannies would run the user's script again in each, and open a port of their own."""

    def __init__(self, logs: Path, join_file: Path, workers: Sequence[tuple[str, Mapping[str, str]]]) -> None:
        """Each of `workers` is a device, and additions to the environment."""
        super().__init__(logs, len(workers))
        self._join_file, self._workers, self._starts_left = join_file, workers, _STARTS_PER_WORKER * len(workers)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def tend(self, some_are_refused: bool) -> bool:
        for index, (device, environment) in enumerate(self._workers):
            status = self._processes[index].poll() if index in self._processes else 0
            # One that ended with an error of its own would only do so again.
            if status is not None and status <= 0 and self._starts_left:
                self._starts_left -= 1
                self.logs.mkdir(exist_ok=True)
                command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(self._join_file), device]
                environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
                with (self.logs / f"worker-{index + 1}.log").open("ab") as log:
                    # A session of its own keeps the terminal's Ctrl-C from it.
                    self._processes[index] = subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        env=environment,
                        start_new_session=True,
                    )
        return any(process.poll() is None for process in self._processes.values())

    def stop(self) -> None:
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_LEAVE)
            process.kill()
            process.wait()
