"""`status`: what an output folder holds so far. It imports neither torch nor Optuna, and takes no lock."""

from dataclasses import dataclass
from pathlib import Path

from dropout_decay.search.runs.activity import Activity, State, WorkerStatus, read_activity
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import CellRow, Failure
from dropout_decay.studies.displayable import Displayable


@dataclass(frozen=True)
class CellStatus:
    cell: str
    role: str
    runs_finished: int
    runs_started: int
    runs_diverged: int


@dataclass(frozen=True)
class Status(Displayable):
    cells: list[CellStatus]
    engine: dict[str, object] | None
    formula: Path | None
    output_dir: Path
    state: State
    """Of the last job in the folder."""
    share_done: float | None
    seconds_left: float | None
    workers: list[WorkerStatus]
    failures: list[Failure]


def read_status(folder: Path) -> Status:
    ledger, formula = Ledger(folder), folder / "formula.json"
    activity = read_activity(folder) or Activity("stopped")
    counts, cells = ledger.counts(), ledger.all(CellRow)
    return Status(
        cells=[CellStatus(cell.name, *count[1:]) for cell in cells for count in counts if count.cell == cell.key],
        engine=ledger.folder.engine,
        formula=formula if formula.exists() else None,
        output_dir=folder,
        state=activity.state,
        share_done=activity.share_done,
        seconds_left=activity.seconds_left,
        workers=activity.workers,
        failures=ledger.all(Failure),
    )
