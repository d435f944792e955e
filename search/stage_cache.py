"""Trained stages on disk, shared by every job: their losses for good, and checkpoints within a budget."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch

from dropout_decay.model.engine import Engine
from dropout_decay.model.knobs import stage_knobs
from dropout_decay.model.run import Losses, Run
from dropout_decay.model.stack import State
from dropout_decay.schedules.files import atomic_path, content_hash
from dropout_decay.search.cell import Cell
from dropout_decay.search.progress import Progress

# Each version has a folder of its own.
FORMAT_VERSION = 1


def stage_keys(cell: Cell, run: Run, engine: Engine, n_stages: int) -> list[str]:
    """For each stage, a hash of all that its result depends on. Later stages' knobs are no part of it."""
    so_far = hashlib.sha256(content_hash([cell.key, run.seed, engine.rounding]).encode())
    keys = []
    for stage in range(n_stages):
        for knob in stage_knobs(run.schedule, cell.protocol, stage):
            so_far.update(knob.tobytes())
        keys.append(so_far.hexdigest()[:40])
    return keys


class StageCache:
    """Whatever is missing or damaged here is trained again, so no failure of the cache fails a job."""

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self.folder, self.budget_bytes = folder / f"v{FORMAT_VERSION}", budget_bytes
        self._has_warned = False

    def _losses_path(self, key: str) -> Path:
        return self.folder / "losses" / key[:2] / f"{key}.json"

    def _checkpoint_path(self, key: str) -> Path:
        return self.folder / "checkpoints" / f"{key}.safetensors"

    def _write(self, path: Path, write: Callable[[Path], object]) -> None:
        try:
            with atomic_path(path) as scratch:
                write(scratch)
        except (OSError, safetensors.SafetensorError) as error:
            if not self._has_warned:
                self._has_warned = True
                Progress.notify(
                    f"Cannot write to {self.folder} ({error}), so later jobs will train these stages again."
                )

    def losses(self, key: str) -> Losses | None:
        try:
            return Losses.from_json(self._losses_path(key).read_text(encoding="utf-8"))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def put_losses(self, key: str, losses: Losses) -> None:
        self._write(self._losses_path(key), lambda scratch: scratch.write_text(losses.to_json(), encoding="utf-8"))

    def has_checkpoint(self, key: str) -> bool:
        return self._checkpoint_path(key).is_file()

    def checkpoint(self, key: str) -> State | None:
        path = self._checkpoint_path(key)
        try:
            state = safetensors.torch.load(path.read_bytes())
        except (OSError, safetensors.SafetensorError):
            return None
        with suppress(OSError):
            os.utime(path)  # marks it as recently used
        return state

    def put_checkpoint(self, key: str, state: State) -> None:
        self._write(self._checkpoint_path(key), lambda scratch: safetensors.torch.save_file(state, scratch))

    def make_room(self, n_bytes: int) -> None:
        """Evict the checkpoints that were used longest ago, until `n_bytes` more fit in the budget."""
        files = []
        for path in (self.folder / "checkpoints").glob("*.safetensors"):
            with suppress(OSError):  # another job may be evicting too
                files.append((path.stat(), path))
        excess = sum(facts.st_size for facts, _ in files) + n_bytes - self.budget_bytes
        for facts, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if excess <= 0:
                return
            with suppress(OSError):
                path.unlink()
            excess -= facts.st_size
