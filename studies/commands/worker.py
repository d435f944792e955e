"""`worker`: finding a job, and working for it."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.base.progress import Progress
from dropout_decay.search.cluster.tasks import Host
from dropout_decay.search.cluster.worker import PATIENCE_SECONDS, WorkerReport, work
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import CellRow
from dropout_decay.studies.config.placement import JOIN_FILE, Placement

_SECONDS_FOR_A_JOB_TO_BEGIN = 60
__all__ = ["WorkerReport", "join"]


def _join_file(place: Path) -> Path:
    """Workers are often started together with their job, and are ready first."""
    for second in range(_SECONDS_FOR_A_JOB_TO_BEGIN):
        has_begun = False
        with suppress(InputError):
            has_begun = bool(Ledger(place).all(CellRow))
        for path in filter(Path.is_file, (place, place / JOIN_FILE)):
            return path
        if has_begun:
            raise InputError(f"The job in {place} takes no workers. Run its command again with --workers N.")
        if not second:
            Progress.notify(f"Waiting up to {_SECONDS_FOR_A_JOB_TO_BEGIN} s for a job in {place}.")
        time.sleep(1)
    raise InputError(f"{place} is neither a job's output folder nor its {JOIN_FILE}. Check the path.")


def join(place: str | Path | None, **settings: Any) -> WorkerReport:
    if not place or "://" in str(place) or settings.keys() - {"device", "cache_dir", "cache_gib"}:
        raise InputError(f"Give a worker the job's folder or its {JOIN_FILE}, and at most a device and a cache.")
    own = Placement(**{name: value for name, value in settings.items() if value is not None})
    host = Host(own.device, own.cache_dir, own.cache_gib if "cache_gib" in own.model_fields_set else None)
    return work(_join_file(Path(place).expanduser()), host, PATIENCE_SECONDS)
