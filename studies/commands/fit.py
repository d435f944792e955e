"""`fit`: regress a formula on results, and freeze it without losing what was there."""

import re
import shlex
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import atomic_path, check_json_version, content_hash
from dropout_decay.base.versions import versions
from dropout_decay.schedules.formula.frozen import FORMAT_VERSION, FitSummary, FrozenFormula, load_formula
from dropout_decay.schedules.formula.terms import Formula, check_form
from dropout_decay.search.fit.evidence import gather
from dropout_decay.search.fit.fitting import fit_formula
from dropout_decay.search.fit.sweeps import TableLayout
from dropout_decay.search.runs.ledger import FILE_NAME, JOB_FILES, Ledger
from dropout_decay.search.runs.rows import CommandRow, LookRow
from dropout_decay.studies.config.plugins import plugin_flags
from dropout_decay.studies.config.study import FitSettings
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


def check_destination(out: Path) -> None:
    if out.is_dir() or out.suffix.lower() != ".json":
        raise InputError(f"--out must name a .json file, not {out}.")
    is_a_jobs = out.name in JOB_FILES and out.with_name(FILE_NAME).exists()
    if is_a_jobs and out.name != "formula.json":
        raise InputError(f"{out} belongs to the jobs in that folder. Choose another --out.")
    content = out.read_bytes() if out.is_file() and not is_a_jobs else b""  # a job's own may be damaged
    if content.strip() and not all(f'"{key}"'.encode() in content for key in ("content_hash", "format_version")):
        raise InputError(f"{out} exists, and is not a frozen formula. Move it, or choose another place.")
    check_json_version(out, FORMAT_VERSION)


def _freeze(frozen: FrozenFormula, out: Path) -> list[str]:
    """A formula that this one replaces is kept beside it, and what that had seen passes on."""
    looks, notes, earlier = list(frozen.looks), [], None
    if out.with_name(FILE_NAME).is_file():
        looks += (row.look for row in Ledger(out.parent).all(LookRow))
    if out.is_file() and (content := out.read_bytes()).strip():
        with suppress(InputError):
            looks += (earlier := load_formula(out)).looks
        if not earlier or (earlier.formula, earlier.cells) != (frozen.formula, frozen.cells):
            with atomic_path(kept := out.with_suffix(f".{content_hash(content.hex())[:8]}.json")) as scratch:
                scratch.write_bytes(content)
            notes.append(f"The formula that was in {out} is kept as {kept.name}. Its claims stay in their reports.")
    others = [look for look in dict.fromkeys(looks) if look.candidate != frozen.formula.key]
    frozen.replace(looks=others).save(out)
    return notes


def fit_and_freeze(
    sources: Sequence[Path],
    out: Path,
    layout: TableLayout | None = None,
    only: Collection[str] | None = None,
    forms: Sequence[Sequence[str]] | None = None,
    knobs: Any = None,
) -> FitReport:
    """`forms` are the candidates, each a list of terms; None means the built-in ones."""
    if not sources:
        raise InputError("Give at least one output folder or results table to fit on.")
    if forms is not None and not forms:
        raise InputError("Give at least one form to choose from, or leave the forms out for the built-in ones.")
    if layout and layout.model_dump(exclude_defaults=True) and all(source.is_dir() for source in sources):
        raise InputError("--encoding, --columns and --sizes are for tables, and every source is an output folder.")
    candidates = None if forms is None else [check_form(names) for names in forms]
    try:
        check_destination(out)
        frozen = fit_formula(evidence := gather(sources, layout, only, FitSettings(knobs=knobs).knobs), candidates)
        cells = {re.sub("/.*", "", name) for name in evidence.cell_names} | evidence.cell_names
        for cell in {name.rpartition(":")[0] for name in (layout.sizes if layout else ())} - {"", *cells}:
            raise InputError(f"--sizes names the cell {cell!r}, but the cells are {', '.join(sorted(cells))}.")
        notes = evidence.notes + _freeze(frozen, out)
    except OSError as error:
        raise InputError(f"Cannot use {error.filename or out} ({error.strerror}). Check the path.") from error
    n_runs = sum(cell.n_runs for cell in frozen.cells)
    return FitReport(out, frozen.formula, frozen.explained_variance, frozen.summary, len(frozen.cells), n_runs, notes)


def run_fit(
    sources: Sequence[Path], out: Path, layout: TableLayout, forms: Sequence[Sequence[str]] | None, knobs: Any
) -> FitReport:
    report = fit_and_freeze(sources, out, layout, forms=forms, knobs=knobs)
    if out.name == "formula.json" and out.with_name(FILE_NAME).is_file():  # its report shows this formula
        flags = [word for form in forms or () for word in ("--terms", *form)] + plugin_flags()
        flags += ["--knobs", *(FitSettings(knobs=knobs).knobs or ())] if knobs else []
        for name, given in layout.model_dump(exclude_defaults=True).items():
            pairs = [given] if isinstance(given, str) else [f"{k}={','.join(map(str, v))}" for k, v in given.items()]
            flags += [f"--{name}", *pairs]
        command = shlex.join(["dropout-decay", "fit", *map(str, sources), "--out", str(out), *flags])
        Ledger(out.parent).add(CommandRow(command, versions(), None, report.notes, time.time()), overwrite=True)
    return report
