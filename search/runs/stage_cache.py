"""Trained stages on disk, shared by every job: their losses for good, and checkpoints within a budget."""

import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import safetensors.torch

from dropout_decay.base.files import GIB, atomic_path
from dropout_decay.base.progress import Progress
from dropout_decay.model.gpt.stack import State
from dropout_decay.model.run import Losses
from dropout_decay.search.runs.cache_space import evict, stages_folder

# Listing a large cache is slow, so each listing sets this share of the budget aside for the writes that follow.
_SHARE_SET_ASIDE = 1 / 64


def _losses_checksum(key: str, losses: Losses) -> int:
    return zlib.crc32(f"{key}{losses.to_json()}".encode())


def _state_checksum(key: str, state: State) -> str:
    checksum = zlib.crc32(key.encode())
    for name, tensor in sorted(state.items()):
        checksum = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return str(checksum)


class StageCache:
    """Whatever is missing or damaged here is trained again, so no failure of the cache fails a job."""

    def __init__(self, cache_dir: Path | None, budget_gib: float) -> None:
        self.folder, self.budget_bytes = stages_folder(cache_dir), int(budget_gib * GIB)
        self._has_warned, self._set_aside = False, -1.0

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
            losses = Losses.from_json(text := self._losses_path(key).read_text(encoding="utf-8"))
        except OSError, ValueError, KeyError, TypeError:
            return None
        return losses if json.loads(text).get("checksum") == _losses_checksum(key, losses) else None

    def put_losses(self, key: str, losses: Losses) -> None:
        text = json.dumps(asdict(losses) | {"checksum": _losses_checksum(key, losses)})
        self._write(self._losses_path(key), lambda scratch: scratch.write_text(text, encoding="utf-8"))

    def has_checkpoint(self, key: str) -> bool:
        return self._checkpoint_path(key).is_file()

    def checkpoint(self, key: str) -> State | None:
        path = self._checkpoint_path(key)
        try:
            with safetensors.safe_open(path, "pt") as file:
                # Copied, because the file is mapped, and another machine may evict it.
                state = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
                checksum = (file.metadata() or {}).get("checksum")
        except OSError, safetensors.SafetensorError:
            return None
        with suppress(OSError):
            os.utime(path)  # marks it as recently used
        return state if checksum == _state_checksum(key, state) else None

    def put_checkpoint(self, key: str, state: State) -> None:
        metadata = {"checksum": _state_checksum(key, state)}
        self._write(self._checkpoint_path(key), lambda scratch: safetensors.torch.save_file(state, scratch, metadata))

    def drop_checkpoint(self, key: str) -> None:
        with suppress(OSError):
            self._checkpoint_path(key).unlink()

    def make_room(self, n_bytes: int) -> None:
        """Evict until `n_bytes` more fit in the budget."""
        if n_bytes > self._set_aside:
            self._set_aside = min(self.budget_bytes, max(n_bytes, _SHARE_SET_ASIDE * self.budget_bytes))
            evict(self.folder, self.budget_bytes - self._set_aside)
        self._set_aside -= n_bytes
