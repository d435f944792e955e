"""The executor that a job asks for: this process, or workers here or elsewhere."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.base.progress import Progress
from dropout_decay.model.devices.checks import require_sound, require_sound_products
from dropout_decay.model.devices.engine import Engine, choose_engine, engine_like
from dropout_decay.model.devices.layout import measure_limits
from dropout_decay.model.protocol import Protocol
from dropout_decay.search.database import Database
from dropout_decay.search.runs.cell import Cell, GptCell
from dropout_decay.search.runs.executor import Executor
from dropout_decay.search.runs.gpt_executor import GptExecutor
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.own_cell import OwnExecutor
from dropout_decay.search.runs.stage_cache import StageCache
from dropout_decay.studies.config.placement import JOIN_FILE, Placement
lazy from dropout_decay.search.cluster.slurm import check_slurm
lazy from dropout_decay.studies.job.cluster import check_cluster, open_cluster


def check_placement(placement: Placement, protocols: Sequence[Protocol]) -> None:
    """Refuse, before anything is written, a database, device or cluster that cannot serve."""
    if placement.storage:
        Database.of_server(placement.storage).check()
    if placement.slurm is not None:
        if not find_spec("submitit"):
            raise InputError("--slurm needs submitit. Install dropout-decay with its `slurm` extra.")
        check_slurm(placement.slurm)
    if placement.has_workers:
        check_cluster(placement)
    if not placement.trains_here:
        if placement.device not in ("auto", "cpu", "cuda", "mps"):
            raise InputError(f"Workers elsewhere take a kind of device: cpu, cuda or mps, not {placement.device!r}.")
        return
    engines = [choose_engine(device, placement.precision) for device in placement.devices]
    if any(engine.rounding != engines[0].rounding for engine in engines):
        raise InputError(f"Runs from {' and '.join(map(str, engines))} cannot be paired. Give devices of one kind.")
    for protocol in protocols:
        measure_limits(protocol, engines[0])
        if engines[0].kind == "mps":
            require_sound_products(engines[0], protocol)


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


def _engine_elsewhere(ledger: Ledger, placement: Placement) -> Engine | None:
    """The folder's, if it has one yet."""
    if (stored := ledger.folder.engine) is None:
        return None
    engine = Engine(**stored)
    if placement.device not in ("auto", engine.kind) or placement.precision not in ("auto", engine.precision):
        raise InputError(
            f"{ledger.path.parent} holds runs from {engine}, which cannot be paired with runs from another kind of "
            "device or precision. Choose another --output-dir."
        )
    return engine


@contextmanager
def open_executor(
    ledger: Ledger, placement: Placement, cells: Sequence[Cell], progress: Progress
) -> Iterator[Executor]:
    engine = None
    if any(isinstance(cell, GptCell) for cell in cells):
        engine = _local_engine(ledger, placement) if placement.trains_here else _engine_elsewhere(ledger, placement)
    if placement.has_workers:
        with open_cluster(job_name(ledger), ledger, placement, cells, engine, progress) as executor:
            yield executor
        return
    (ledger.path.parent / JOIN_FILE).unlink(missing_ok=True)
    cache = StageCache(placement.cache_dir, placement.cache_gib)
    yield GptExecutor(engine, cache, progress, ledger) if engine else OwnExecutor(cache, progress)
