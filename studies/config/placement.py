"""Where a job runs and keeps its files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.base.record import Record, Whole
from dropout_decay.model.protocol import Protocol

MOST_WORKERS = 1000


def _joined(devices: Any) -> Any:
    return ",".join(map(str, devices)) if isinstance(devices, list | tuple) else devices


def _as_options(given: Any) -> Any:
    """True stands for no options, and the command line gives a list of NAME=VALUE."""
    if isinstance(given, bool):
        return {} if given else None
    pairs = [str(text).partition("=")[::2] for text in given] if isinstance(given, list | tuple) else given
    if not isinstance(pairs, list | dict):
        return given
    return {str(name).lstrip("-").replace("-", "_"): str(value) for name, value in dict(pairs).items()}


class Placement(Record):
    output_dir: Path | None = None
    cache_dir: Path | None = None
    cache_gib: float = Field(default=10.0, ge=0)
    device: Annotated[str, BeforeValidator(_joined)] = "auto"
    """Several are parted by commas."""
    precision: str = "auto"
    keep_weights: bool = False
    workers: Whole | None = Field(default=None, ge=0, le=MOST_WORKERS)
    storage: str | None = Field(default=None, repr=False, min_length=1)
    slurm: Annotated[dict[str, str] | None, BeforeValidator(_as_options)] = None
    heartbeat_seconds: float = Field(default=60.0, ge=1)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.slurm is not None and not self.storage:
            raise ValueError("--slurm needs --storage postgresql://..., since machines cannot safely share SQLite.")
        if self.slurm is not None and not self.workers:
            raise ValueError("--slurm needs --workers N, the size of the job array.")
        if self.trains_here and self.n_workers < len(self.devices):
            raise ValueError(f"--workers {self.workers} would leave some of {self.device} idle.")
        if self.keep_weights and self.has_workers:
            raise ValueError(
                "--keep-weights needs a job without workers. Run it with workers first, and then again with "
                "--keep-weights instead: with the same cache, only the last stages are trained again."
            )
        return self

    @property
    def devices(self) -> list[str]:
        return [device.strip() for device in self.device.split(",")]

    @property
    def has_workers(self) -> bool:
        return self.workers is not None or self.storage is not None or len(self.devices) > 1

    @property
    def n_workers(self) -> int:
        """That the job starts."""
        return len(self.devices) if self.workers is None else self.workers

    @property
    def trains_here(self) -> bool:
        return self.slurm is None and self.workers != 0

    def folder(self, name: str, identity: object) -> Path:
        """By default each distinct job has a folder of its own, in which the same command resumes."""
        if self.output_dir is not None:
            return self.output_dir.expanduser()
        label = re.sub(r"[^\w-]+", "-", name)
        return Path("outputs") / f"{label}-{content_hash([identity, self.device, self.precision])[:6]}"


_FOR_THE_GPT = {
    *Protocol.model_fields,
    *Placement.model_fields.keys() - {"output_dir", "cache_dir", "cache_gib"},
    *("models", "corpus", "holdout_corpus", "use_cached_data", "encoding", "text_column", "keep_order", "tokenizer"),
}


def check_own_cells(groups: Sequence[Any], settings: Mapping[str, object]) -> None:
    from dropout_decay.search.runs.own_cell import OwnCell

    if not groups[0]:
        raise InputError("Give at least one cell.")
    for cells in groups:
        if not (isinstance(cells, Sequence) and all(isinstance(cell, OwnCell) for cell in cells)):
            raise InputError(f"Cells are a list of OwnCell, not {cells!r:.200}.")
        if len({cell.key for cell in cells}) < len(cells):
            raise InputError("Two of the cells are the same. Remove one.")
    for name in sorted(_FOR_THE_GPT & {name for name, value in settings.items() if value is not None}):
        raise InputError(f"{name} is a setting of the built-in GPT. With your own cells, your function decides it.")
