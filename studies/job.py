"""An output folder in use: its lock, its ledger, and the files that every job leaves in it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from dropout_decay.data.corpus import Corpus, cache_folder
from dropout_decay.model.engine import choose_engine
from dropout_decay.model.layout import measure_capacity
from dropout_decay.model.memory import GIB
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.files import write_text
from dropout_decay.search import ledger
from dropout_decay.search.cell import Cell
from dropout_decay.search.results import write_tables
from dropout_decay.search.runner import Runner, settle_engine
from dropout_decay.search.stage_cache import StageCache
from dropout_decay.studies.doctor import require_sound
from dropout_decay.studies.placement import Placement
from dropout_decay.studies.strict_json import to_json
from dropout_decay.studies.study import Study

_OUR_FILES = (
    "results.parquet",
    "results.csv",
    "trace.parquet",
    "study.db",
    "formula.json",
    "holdout.json",
    "search.json",
)


def prepare_cells(wanted: Iterable[tuple[Corpus, Protocol]], placement: Placement) -> list[Cell]:
    """Check the device and its memory, then build the tokens: all before anything trains or is written."""
    engine, pairs = choose_engine(placement.device, placement.precision), list(wanted)
    for _, protocol in pairs:
        measure_capacity(protocol, engine)
    # The largest first, so that the smaller caps find their tokens cached.
    largest_first = sorted(pairs, key=lambda pair: -pair[1].stream_token_caps[-1])
    cells = {pair: Cell.prepare(*pair, placement.cache_dir) for pair in largest_first}
    return [cells[pair] for pair in pairs]


@dataclass(frozen=True)
class Job:
    folder: Path
    runner: Runner

    def record_study(self, name: str, study: Study) -> None:
        write_text(self.folder / f"{name}.resolved.toml", study.to_toml())

    def record_report(self, file_name: str, report: object) -> None:
        write_text(self.folder / file_name, to_json(report) + "\n")

    def keep_to(self, kind: str, definition: Mapping[str, object]) -> None:
        """Refuse to go on in a folder that was begun with other settings. More keys may be added."""
        differences = [
            f"  {key}: {before} there, {definition.get(key, 'absent')} now"
            for key, before in self.runner.ledger.facts(kind).items()
            if definition.get(key) != before
        ]
        if differences:
            raise InputError(
                "\n".join([f"{self.folder} holds another {kind}. Choose another --output-dir, or undo:", *differences])
            )
        self.runner.ledger.note(kind, definition)


@contextmanager
def open_job(folder: Path, placement: Placement) -> Iterator[Job]:
    with ExitStack() as cleanup:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise InputError(f"Another job is using {folder}. Wait for it, or choose another --output-dir.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder} ({error.strerror}). Choose another --output-dir.") from error
        if not (folder / ledger.FILE_NAME).exists():
            for name in filter(lambda name: (folder / name).exists(), _OUR_FILES):
                raise InputError(f"{folder / name} is not from a job in that folder. Choose another --output-dir.")
        runs = ledger.Ledger(folder, create=True)
        cache = StageCache(cache_folder(placement.cache_dir) / "stages", int(placement.cache_gib * GIB))
        runner = Runner(runs, settle_engine(runs, placement.device, placement.precision), cache)
        if runner.engine.kind == "mps":
            runs.remember("job", f"checked with torch {torch.__version__}", lambda: require_sound(runner.engine))
        cleanup.callback(write_tables, runs)
        yield Job(folder, runner)
