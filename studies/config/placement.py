"""Where a job runs and keeps its files."""

import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.base.record import Record, Whole
from dropout_decay.model.protocol import Protocol
lazy from dropout_decay.search.runs.own_cell import OwnCell

MOST_WORKERS = 1000
JOIN_FILE = "join.json"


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
    listen: str | None = None
    """HOST or HOST:PORT."""
    scheduler: str | None = Field(default=None, min_length=1)
    client: Any = Field(default=None, repr=False)
    heartbeat_seconds: float = Field(default=60.0, ge=1)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        given = [
            name for name in ("scheduler", "client", "workers", "slurm", "listen") if getattr(self, name) is not None
        ]
        if self.uses_other_cluster and (others := given[1:] or {"heartbeat_seconds"} & self.model_fields_set):
            raise ValueError(f"{given[0]} names a cluster that is set up already. Leave out {' and '.join(others)}.")
        if self.client is not None and not hasattr(getattr(self.client, "scheduler", None), "address"):
            raise ValueError(f"client is a Dask client that is connected, not {self.client!r:.80}.")
        if self.listen is not None and not re.fullmatch(r"(?!0[.0]*(:|$))[\w.-]+(:\d{1,5})?", self.listen):
            raise ValueError(f"--listen is HOST or HOST:PORT, by which others reach this machine, not {self.listen!r}.")
        if self.slurm is not None and not self.workers:
            raise ValueError("--slurm needs --workers N, the size of the job array.")
        if self.trains_here and self.n_workers < len(self.devices):
            raise ValueError(f"--workers {self.workers} would leave some of {self.device} idle.")
        return self

    @property
    def devices(self) -> list[str]:
        return [device.strip() for device in self.device.split(",")]

    @property
    def has_workers(self) -> bool:
        return self.workers is not None or self.listen is not None or self.uses_other_cluster or len(self.devices) > 1

    @property
    def address(self) -> str:
        """Of the job's own scheduler, which only Slurm's nodes reach unless the user says so."""
        return self.listen or ("127.0.0.1" if self.slurm is None else socket.gethostname())

    @property
    def uses_other_cluster(self) -> bool:
        return self.scheduler is not None or self.client is not None

    @property
    def n_workers(self) -> int:
        """That the job starts."""
        return self.workers if self.workers is not None else 0 if self.uses_other_cluster else len(self.devices)

    @property
    def trains_here(self) -> bool:
        return self.slurm is None and self.n_workers > 0

    def folder(self, name: str, identity: object) -> Path:
        """By default each distinct job has a folder of its own, in which the same command resumes."""
        if self.output_dir is not None:
            return self.output_dir.expanduser()
        label = re.sub(r"[^\w-]+", "-", name)
        return Path("outputs") / f"{label}-{content_hash([identity, self.device, self.precision])[:6]}"


_WORKER_SETTINGS = {"device", "workers", "listen", "scheduler", "client"}
_FOR_THE_GPT = {
    *Protocol.model_fields,
    *("precision", "keep_weights"),
    *("models", "corpus", "holdout_corpus", "use_cached_data", "encoding", "text_column", "keep_order", "tokenizer"),
}


def check_own_cells(groups: Sequence[Any], settings: Mapping[str, Any]) -> None:
    if not groups[0]:
        raise InputError("Give at least one cell.")
    for cells in groups:
        if not (isinstance(cells, Sequence) and all(isinstance(cell, OwnCell) for cell in cells)):
            raise InputError(f"Cells are a list of OwnCell, not {cells!r:.200}.")
        if len({cell.key for cell in cells}) < len(cells):
            raise InputError("Two of the cells are the same. Remove one.")
    for name in sorted(_FOR_THE_GPT & {name for name, value in settings.items() if value is not None}):
        raise InputError(f"{name} is a setting of the built-in GPT. With your own cells, your function decides it.")
    if (
        settings.get("device")
        and not Placement(**{of: settings[of] for of in _WORKER_SETTINGS & settings.keys()}).has_workers
    ):
        raise InputError("device only places workers. Without them, your function decides where it trains.")
