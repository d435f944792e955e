"""`status`: what an output folder holds so far. It imports neither torch nor Optuna, and takes no lock."""

from dataclasses import dataclass
from pathlib import Path

from dropout_decay.search.activity import Activity, State, WorkerStatus, read_activity
from dropout_decay.search.ledger import Failure, Ledger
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
    counts, known = ledger.counts(), ledger.facts("cell")
    diverged = ledger.count_diverged()
    return Status(
        cells=[
            CellStatus(known[key]["name"], role, finished, started, diverged.get((key, role), 0))
            for key, role, finished, started in counts
        ],
        engine=ledger.fact("job", "engine"),
        formula=formula if formula.exists() else None,
        output_dir=folder,
        state=activity.state,
        share_done=activity.share_done,
        seconds_left=activity.seconds_left,
        workers=activity.workers,
        failures=ledger.failures(),
    )
