"""The Dask cluster that a job asks for: its own, or one that exists."""

import hashlib
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path

import torch
from distributed import Client

from dropout_decay.base.progress import Progress
from dropout_decay.model.devices.engine import ENGINE_VERSION, Engine, choose_engine, present_devices
from dropout_decay.search.cluster.executor import DaskExecutor
from dropout_decay.search.cluster.network import connect, free_address, own_scheduler
from dropout_decay.search.cluster.pools import LocalPool, Pool
from dropout_decay.search.cluster.tasks import JobSpec, pack
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.studies.config.placement import JOIN_FILE, Placement
lazy from dropout_decay.search.cluster.slurm import SlurmPool


def _other_cluster(placement: Placement) -> Client:
    """A client of the job's own, whose closing cancels the job's tasks and no others."""
    if placement.scheduler:
        return connect(placement.scheduler)
    return connect(placement.client.scheduler.address, placement.client.security)


def check_cluster(placement: Placement) -> None:
    if placement.uses_other_cluster:
        _other_cluster(placement).close()
    else:
        free_address(placement.address)


def _environment(device: str, n_workers: int, *, is_for_own_cells: bool) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // n_workers))}
    if is_for_own_cells and device.startswith("cuda:"):  # a user's function takes whichever card it sees
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.partition(":")[2]
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible else index
    return environment


def _pool(job: str, folder: Path, placement: Placement, engine: Engine | None) -> Pool:
    logs, size, devices = folder / "logs", placement.n_workers, placement.devices
    if placement.slurm is not None:
        return SlurmPool(logs, folder / JOIN_FILE, size, job, placement.device, placement.slurm)
    if not size:
        return Pool(logs, is_ours=not placement.uses_other_cluster)
    if placement.device in ("auto", "cuda"):
        kind = (engine or choose_engine(placement.device)).kind
        devices = [device for device in present_devices() if device.startswith(kind)]
    workers = [(of, _environment(of, size, is_for_own_cells=not engine)) for of in islice(cycle(devices), size)]
    return LocalPool(logs, folder / JOIN_FILE, workers)


@contextmanager
def open_cluster(
    job: str, ledger: Ledger, placement: Placement, cells: Sequence[Cell], engine: Engine | None, progress: Progress
) -> Iterator[DaskExecutor]:
    folder, packed = ledger.path.parent.absolute(), pack(cells)
    cache_dir = placement.cache_dir and placement.cache_dir.expanduser().absolute()
    name = f"dropout-decay-{job}-{hashlib.sha256(packed).hexdigest()[:16]}"
    spec = JobSpec(name, engine, placement.device, placement.precision, cache_dir, placement.cache_gib, ENGINE_VERSION)
    with ExitStack() as cleanup:
        if placement.uses_other_cluster:
            client = _other_cluster(placement)
        else:
            own = own_scheduler(folder / JOIN_FILE, job, placement.address, placement.heartbeat_seconds)
            scheduler = cleanup.enter_context(own)
            client = connect(scheduler.address, scheduler.security)
            progress.notify(f"More workers can join with: dropout-decay worker {shlex.quote(str(folder))}")
            if scheduler.ip.startswith("127.") and placement.slurm is not None:
                progress.notify(f"Other nodes cannot reach {scheduler.ip}. Give --listen an address that they can.")
        cleanup.callback(client.close)
        executor = DaskExecutor(client, spec, _pool(job, folder, placement, engine), ledger, progress)
        yield cleanup.enter_context(executor.in_use(packed))
