"""Which figures and tables a folder's report has, in order. The page and every export are made from these."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dropout_decay.base.palette import COLOURS
from dropout_decay.studies.report import cell_figures, study_figures, tables
from dropout_decay.studies.report.figure import Figure
from dropout_decay.studies.report.findings import Claim, Findings, SearchedCells
from dropout_decay.studies.report.series import CellResults, Series, best_static, ranked
from dropout_decay.studies.report.table import Table
from dropout_decay.studies.report.verdict import counted

_TRIALS_DRAWN = 3
_TRIALS_LISTED = 10
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Section:
    title: str
    figures: list[Figure]
    tables: list[Table]
    formulas: dict[str, str] = field(default_factory=dict)
    """Each formula's text, by what it is."""
    kind: str = ""
    """For a section on one cell. Those of a kind are folded, but for the first."""


def _formula(findings: Findings) -> Iterator[Section]:
    frozen = findings.frozen
    formulas = {
        f"Held out as {of.label}:": of.formula.equations
        for of in findings.tested
        if of.formula and not (frozen and frozen.formula == of.formula)
    }
    if frozen:
        basis = f"{counted(sum(cell.n_runs for cell in frozen.cells), 'run')} in {counted(len(frozen.cells), 'cell')}"
        corpora = ", ".join(corpus.name for corpus in frozen.corpora)
        origin = f", and fitted on {basis} of {corpora}" if frozen.cells else ""
        formulas[f"Frozen in formula.json{origin}:"] = frozen.formula.equations
    if formulas:
        listed = [tables.coefficients(frozen.summary)] if frozen and frozen.summary else []
        yield Section("Formula", [], listed, formulas)


def _overviews(findings: Findings) -> Iterator[Section]:
    searches = findings.searches
    if findings.claims:
        tested, claims = findings.tested, findings.claims
        if len(claims) > 1:
            yield Section("Summary", [study_figures.summary(tested)], [tables.summary(tested)])
        splits = [tables.split(claims)] if any(claim.split for claim in claims) else []
        yield Section("Gains", [study_figures.gains(claims)], [tables.gains(tested), *splits])
    if searches:
        figures = [study_figures.fit(findings.frozen, searches)] if findings.frozen else []
        figures += [study_figures.progress(search) for search in searches if len(search.cells) > 1]
        title = "Search and fit" if findings.frozen else "Search"
        yield Section(title, [*filter(None, figures)], [tables.winners(searches)])


def _cell(
    kind: str,
    cell: CellResults,
    shown: Sequence[Series],
    reference: Series | None,
    others: Sequence[Figure | None],
    table: Table,
) -> Section:
    figures = [
        cell_figures.rates(shown),
        *others,
        cell_figures.curves(cell, shown, "validation"),
        cell_figures.curves(cell, shown, "training"),
        cell_figures.differences(cell, shown, reference) if reference else None,
    ]
    return Section(cell.name, [*filter(None, figures)], [table, tables.budget(cell)], kind=kind)


def _losses_caption(cell: CellResults, half: str) -> str:
    return f"Losses in nats, on the {half} half of the validation split." if cell.protocol else "Validation losses."


def _claim(claim: Claim, has_rivals: bool) -> Section:
    shown, twin = [claim.candidate, *claim.controls], claim.controls[0]
    table = tables.schedules(shown, twin, _losses_caption(claim.cell, "second"))
    sweep = cell_figures.static_sweep(claim.grid, shown, twin) if twin.schedule.is_static else None
    section = _cell("Holdout" if claim.is_holdout else "Comparison", claim.cell, shown, twin, [sweep], table)
    seeds = f", {claim.detail.rpartition(', ')[2]}" if "seeds from" in claim.detail else ""
    return replace(section, title=f"{claim.candidate.label} on " * has_rivals + section.title + seeds)


def _given(kind: str, cell: CellResults, listed: Sequence[Series]) -> Section:
    series = ranked(listed)
    static = best_static(series)
    varying = [of for of in series if not of.schedule.is_static]
    # The other static rates have their own figure.
    shown = [*varying[: len(COLOURS) - 1], *filter(None, [static])] if varying else series[: len(COLOURS)]
    table = tables.schedules(series, static, _losses_caption(cell, "first"))
    return _cell(kind, cell, shown, static, [cell_figures.static_sweep(series, shown)], table)


def _searched(cell: CellResults, search: SearchedCells, control: SearchedCells | None) -> Section:
    winner, *rest = search.leaders
    first = search.trials[0]
    marks = {first.number: " (first)", winner.number: " (winner)" if search.winner is not None else " (leader)"}
    by_number = {
        trial.number: replace(trial.by_cell[cell], label=f"trial_{trial.number}{marks.get(trial.number, '')}")
        for trial in (winner, *rest[: _TRIALS_LISTED - 1], first)
    }
    listed = list(by_number.values())
    shown = list(dict.fromkeys([*listed[:_TRIALS_DRAWN], by_number[first.number]]))
    if control:
        rival = replace(control.leaders[0].by_cell[cell], label="static control")
        shown, listed = [*shown, rival], [*listed, rival]
    others = [study_figures.progress(of) for of in (search, control) if of and len(of.cells) == 1]
    others.append(cell_figures.static_sweep([trial.by_cell[cell] for trial in search.trials], shown))
    caption = "The leading trials and the first, on the seeds that they were chosen on."
    reference = by_number[first.number]
    return _cell("Search", cell, shown, reference, others, tables.schedules(listed, reference, caption))


def _cells(findings: Findings) -> Iterator[Section]:
    yield from (_claim(claim, len(findings.tested) > 1) for claim in findings.claims)
    claimed = [claim.cell for claim in findings.claims]
    for cell in findings.cells:
        for kind, role in {"Run": "run", **({} if cell in claimed else {"Tuning of controls": "selection"})}.items():
            yield from (replace(_given(kind, cell, of), title=name) for name, of in cell.paired_groups(role).items())
    controls = {of.cells[0]: of for of in findings.searches if of.is_control}
    for search in findings.searches:
        for cell in [] if search.is_control else search.cells:
            yield _searched(cell, search, controls.get(search.cells[0]))


def plan_sections(findings: Findings) -> list[Section]:
    """Each figure and table comes with a name that is safe for a file, and that no other of its sort has."""
    sections = [*_formula(findings), *_overviews(findings)]
    uses: Counter[str] = Counter()
    for section in _cells(findings):
        stem = "-".join(re.findall("[a-z0-9]+", f"{section.kind} {section.title}".lower()))[:_LONGEST_NAME]
        uses[stem] += 1
        prefix = stem if uses[stem] == 1 else f"{stem}_{uses[stem]}"
        figures = [replace(of, name=f"{prefix}_{of.name}") for of in section.figures]
        listed = [replace(of, name=f"{prefix}_{of.name}") for of in section.tables]
        sections.append(replace(section, figures=figures, tables=listed))
    return sections
