"""All that an output folder's files show, whether or not its job has finished."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.formula import Formula
from dropout_decay.schedules.frozen import FrozenFormula, load_formula
from dropout_decay.search.ledger import Ledger
from dropout_decay.studies.report.claims import Claim, holdout_claims, joint_claims
from dropout_decay.studies.report.searches import SearchedCells, find_searches
from dropout_decay.studies.report.series import CellRuns, read_cells
from dropout_decay.studies.report.summaries import HoldoutSummary, SearchSummary, read_summary

Content = TypeVar("Content")


class NamedFormula(NamedTuple):
    name: str
    formula: Formula


@dataclass(frozen=True)
class Findings:
    ledger: Ledger
    cells: list[CellRuns]
    searches: list[SearchedCells]
    holdouts: list[Claim]
    joint: list[Claim]
    frozen: FrozenFormula | None
    held_out: NamedFormula | None
    """The formula behind `holdouts`, if the folder records it. It need not be `frozen`."""
    unfinished: list[str]
    notes: list[str]

    @property
    def claims(self) -> list[Claim]:
        return [*self.holdouts, *self.joint]


def _unfinished(
    ledger: Ledger, cells: Sequence[CellRuns], searches: Sequence[SearchedCells], claims: Sequence[Claim]
) -> Iterator[str]:
    counts = ledger.counts()
    finished, asked = sum(count[2] for count in counts), sum(count[3] for count in counts)
    if finished < asked:
        yield f"Only {finished:,} of the {asked:,} runs begun so far have finished."
    elif not finished:
        yield "The job has only begun, or it stopped before its first run."
    if any(search.stored is None for search in searches):
        yield "The search has not named its winners, so its best trials so far are shown."
    claimed = [claim.cell for claim in claims]
    if names := [cell.name for cell in cells if cell.with_role("selection", "claim") and cell not in claimed]:
        yield f"No gain is claimed for {', '.join(names)}: the comparison has not finished, or a later one replaced it."


def read_findings(folder: Path) -> Findings:
    ledger, notes = Ledger(folder), []

    def read(name: str, reader: Callable[[Path], Content]) -> Content | None:
        try:
            return reader(folder / name) if (folder / name).exists() else None
        except InputError as error:
            notes.append(f"Left out of this report: {error}")
            return None

    # A job writes these after the runs that they sum up, so they are read before them.
    holdout = read("holdout.json", lambda path: read_summary(path, HoldoutSummary))
    search = read("search.json", lambda path: read_summary(path, SearchSummary))
    frozen = read("formula.json", load_formula)
    cells = read_cells(ledger)

    is_shared = ledger.facts("search").get("search scope") == "shared"
    searches = find_searches(cells, is_shared, search.studies if search else [])
    joint = list(joint_claims(cells, search.comparisons if search else []))
    holdouts = list(holdout_claims(cells, holdout)) if holdout else []
    if holdout and len(holdouts) < len(holdout.cells):
        notes.append("Left out of this report: results in holdout.json that this folder's runs do not bear out.")
    notes += holdout.notes if holdout and holdouts else []
    notes += search.notes if search and joint else []

    tried = [NamedFormula(of["name"], Formula(**of["formula"])) for of in ledger.facts("holdout").values()]
    known = [*([NamedFormula("formula.json", frozen.formula)] if frozen else []), *reversed(tried)]
    held_out = next((of for of in known if holdouts and all(claim.follows(of.formula) for claim in holdouts)), None)
    if frozen and holdouts and not (held_out and held_out.formula == frozen.formula):
        notes.append("The holdout is of another formula than the one now in formula.json, and says nothing about that.")
    elif holdouts and not held_out:
        notes.append("This folder does not record the formula that was held out, only the rates that it gave.")
    if tried and held_out and tried[-1].formula not in (held_out.formula, frozen and frozen.formula):
        notes.append(f"A holdout of {tried[-1].name} was also begun here. The gains shown are not its.")

    unfinished = list(_unfinished(ledger, cells, searches, [*holdouts, *joint]))
    return Findings(ledger, cells, searches, holdouts, joint, frozen, held_out, unfinished, notes)
