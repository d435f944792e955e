"""`fit`: regress a formula on results, and freeze it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.base.errors import InputError
from dropout_decay.data.corpus import check_encoding
from dropout_decay.schedules.formula.frozen import FitSummary
from dropout_decay.schedules.formula.terms import Formula, check_form
from dropout_decay.search.fit.evidence import gather
from dropout_decay.search.fit.fitting import fit_formula
from dropout_decay.studies.displayable import Displayable


@dataclass(frozen=True)
class FitReport(Displayable):
    formula: Path
    fitted: Formula
    explained_variance: float | None
    summary: FitSummary | None
    n_cells: int
    n_runs: int
    notes: list[str]


def fit_and_freeze(
    sources: Sequence[Path],
    out: Path,
    encoding: str = "utf-8-sig",
    only: Collection[str] | None = None,
    forms: Sequence[Sequence[str]] | None = None,
) -> FitReport:
    """`forms` are the candidates, each a list of terms; None means the built-in ones."""
    if not sources:
        raise InputError("Give at least one output folder or results table to fit on.")
    if out.is_dir() or out.suffix.lower() != ".json":
        raise InputError(f"--out must name a .json file, not {out}.")
    if forms is not None and not forms:
        raise InputError("Give at least one form to choose from, or leave the forms out for the built-in ones.")
    candidates = None if forms is None else [check_form(names) for names in forms]
    evidence = gather(sources, check_encoding(encoding), only)
    frozen, notes = fit_formula(evidence, candidates)
    try:
        frozen.save(out)
    except OSError as error:
        raise InputError(f"Cannot write {out} ({error.strerror}). Choose another --out.") from error
    n_runs = sum(cell.n_runs for cell in frozen.cells)
    return FitReport(out, frozen.formula, frozen.explained_variance, frozen.summary, len(frozen.cells), n_runs, notes)
