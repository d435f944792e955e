"""`status`: what an output folder holds so far. It imports neither torch nor Optuna, and takes no lock."""

from dataclasses import dataclass
from pathlib import Path

from dropout_decay.search.ledger import Ledger


@dataclass(frozen=True)
class CellStatus:
    cell: str
    role: str
    runs_finished: int
    runs_started: int


@dataclass(frozen=True)
class Status:
    cells: list[CellStatus]
    engine: dict[str, object] | None
    formula: Path | None
    output_dir: Path


def read_status(folder: Path) -> Status:
    ledger, formula = Ledger(folder), folder / "formula.json"
    counts, known = ledger.counts(), ledger.facts("cell")
    cells = [CellStatus(known[key]["name"], role, finished, started) for key, role, finished, started in counts]
    return Status(cells, ledger.facts("job").get("engine"), formula if formula.exists() else None, folder)
