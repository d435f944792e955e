"""The executor that a job asks for: this process, workers here or elsewhere, or a user's function."""

import shlex
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from itertools import cycle, islice

import torch

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.base.progress import Progress
from dropout_decay.model.devices.checks import require_sound
from dropout_decay.model.devices.engine import ENGINE_VERSION, Engine, choose_engine, engine_like, present_devices
from dropout_decay.model.devices.layout import measure_limits
from dropout_decay.model.protocol import Protocol
from dropout_decay.search.cluster import queue as queues
from dropout_decay.search.cluster.executor import LocalPool, QueueExecutor, WorkerPool, worker_environment
from dropout_decay.search.cluster.worker import Assignment, CellSpec, JobSpec
from dropout_decay.search.database import Database
from dropout_decay.search.runs.cell import Cell, GptCell
from dropout_decay.search.runs.executor import Executor
from dropout_decay.search.runs.gpt_executor import GptExecutor
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.own_cell import OwnExecutor
from dropout_decay.search.runs.stage_cache import StageCache
from dropout_decay.studies.config.placement import Placement


def check_placement(placement: Placement, protocols: Sequence[Protocol]) -> None:
    """Refuse, before anything is written, a database, device or cluster that cannot serve."""
    if placement.storage:
        with closing(queues.Queue(Database.of_server(placement.storage))) as queue:
            queue.patience = 0
            queue.jobs()
    if placement.slurm is not None:
        if not find_spec("submitit"):
            raise InputError("--slurm needs submitit. Install dropout-decay with its `slurm` extra.")
        from dropout_decay.search.cluster.slurm import check_slurm

        check_slurm(placement.slurm)
    if not placement.trains_here:
        if placement.device not in ("auto", "cpu", "cuda", "mps"):
            raise InputError(f"Workers elsewhere take a kind of device: cpu, cuda or mps, not {placement.device!r}.")
        return
    engines = [choose_engine(device, placement.precision) for device in placement.devices]
    if any(engine.rounding != engines[0].rounding for engine in engines):
        raise InputError(f"Runs from {' and '.join(map(str, engines))} cannot be paired. Give devices of one kind.")
    for protocol in protocols:
        measure_limits(protocol, engines[0])


def job_name(ledger: Ledger) -> str:
    """Its name on a server. A folder that is copied, or deleted and begun again, is another job."""
    folder = ledger.path.parent.resolve()
    return f"{folder.name}-{content_hash([ledger.folder.id, str(folder)])[:6]}"


def _local_engine(ledger: Ledger, placement: Placement) -> Engine:
    """The engine that the folder began with."""
    device, precision = placement.devices[0], placement.precision
    ledger.change_folder(engine=(first := ledger.folder.engine or choose_engine(device, precision).model_dump()))
    engine = engine_like(Engine(**first), device, precision, ledger.path.parent)
    if engine.kind == "mps" and ledger.folder.checked_with_torch != torch.__version__:
        require_sound(engine)
        ledger.change_folder(checked_with_torch=str(torch.__version__))
    return engine


def _is_asked_for(engine: Engine, kind: str, precision: str) -> bool:
    return kind in ("auto", engine.kind) and precision in ("auto", engine.precision)


def _engine_elsewhere(ledger: Ledger, placement: Placement) -> Engine | None:
    """The folder's, if it has one yet."""
    if (stored := ledger.folder.engine) is None:
        return None
    engine = Engine(**stored)
    if not _is_asked_for(engine, placement.device, placement.precision):
        raise InputError(
            f"{ledger.path.parent} holds runs from {engine}, which cannot be paired with runs from another kind of "
            "device or precision. Choose another --output-dir."
        )
    return engine


def _open_queue(queue: queues.Queue, ledger: Ledger, spec: JobSpec, engine: Engine | None) -> None:
    queue.job = job_name(ledger)
    queue.open(spec.model_dump(mode="json"), engine.model_dump() if engine else None)
    if (settled := queue.engine()) is None:
        return
    offered = Engine(**settled)
    if not _is_asked_for(offered, spec.device, spec.precision) or (engine and engine.rounding != offered.rounding):
        # A worker chose it for an earlier command, which kept no run. Such workers must not deliver to this one.
        queue.finish()
        ledger.change_folder(id=uuid.uuid4().hex)
        _open_queue(queue, ledger, spec, engine)


def _pool(ledger: Ledger, placement: Placement, queue: queues.Queue, engine: Engine | None) -> WorkerPool:
    database, folder, n_workers = queue.database, ledger.path.parent, placement.n_workers
    assignment = Assignment(address=database.address, job=queue.job, device=placement.device)
    environment = worker_environment(database.password)
    if placement.slurm is not None:
        from dropout_decay.search.cluster.slurm import SlurmPool

        return SlurmPool(assignment, n_workers, placement.slurm, environment, folder)
    devices = placement.devices
    if engine and placement.device in ("auto", "cuda"):
        devices = [device for device in present_devices() if device.startswith(engine.kind)]
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // max(1, n_workers)))}
    assignments = [assignment.replace(device=device) for device in islice(cycle(devices), n_workers)]
    return LocalPool(assignments, environment | threads, folder)


@contextmanager
def open_executor(
    ledger: Ledger, placement: Placement, cells: Sequence[Cell], progress: Progress, server: Database | None
) -> Iterator[Executor]:
    gpt_cells = [cell for cell in cells if isinstance(cell, GptCell)]
    if not gpt_cells:
        yield OwnExecutor(StageCache(placement.cache_dir, placement.cache_gib), progress)
        return
    if not placement.has_workers:
        cache = StageCache(placement.cache_dir, placement.cache_gib)
        yield GptExecutor(_local_engine(ledger, placement), cache, progress, ledger)
        return
    folder = ledger.path.parent
    engine = _local_engine(ledger, placement) if placement.trains_here else _engine_elsewhere(ledger, placement)
    spec = JobSpec(
        cells={cell.key: CellSpec.of(cell) for cell in gpt_cells},
        engine_version=ENGINE_VERSION,
        device=placement.device.partition(":")[0].partition(",")[0],
        precision=placement.precision,
        cache_dir=placement.cache_dir and placement.cache_dir.expanduser().absolute(),
        cache_gib=placement.cache_gib,
        heartbeat_seconds=placement.heartbeat_seconds,
        n_workers=placement.n_workers,
    )
    with closing(queues.Queue(server or Database.of_file(folder / queues.FILE_NAME))) as queue:
        _open_queue(queue, ledger, spec, engine)
        where = ["--storage", server.address, "--job", queue.job] if server else [str(folder)]
        progress.notify(f"More workers can join with: {shlex.join(['dropout-decay', 'worker', *where])}")
        pool = _pool(ledger, placement, queue, engine)
        with QueueExecutor(queue, pool, ledger, progress, placement.heartbeat_seconds).in_use() as executor:
            yield executor
