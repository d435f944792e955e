"""What a holdout can test: a formula, a search's winner, or a schedule by its name or its rates."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.schedules.families.built_in import parse_anchor_decay
from dropout_decay.schedules.formula.frozen import (
    SHIPPED,
    CellRecord,
    FrozenFormula,
    Provenance,
    formula_name,
    load_formula,
)
from dropout_decay.schedules.schedule import Schedule, Stage, sizes_of
from dropout_decay.search.runs.ledger import FILE_NAME, Ledger
from dropout_decay.search.runs.rows import CellRow, CorpusRow, LookRow, RunRow, SearchRow, TrialRow
from dropout_decay.studies.claims.controls import CONTROLS, RECIPE_CONTROLS
from dropout_decay.studies.config.study import Study

_RATES = re.compile(r"(?:([^:]+):)?\s*([-+.\de]+(?:[ ,]+[-+.\de]+)*)\s*")


@dataclass(frozen=True)
class Candidate:
    name: str
    key: str
    """Equal for candidates that train alike, whatever their names."""
    source: str | Schedule
    """What gives it again."""
    provenance: Provenance
    for_stages: Callable[[Sequence[Stage]], Schedule]

    @classmethod
    def of_formula(cls, source: str | Path, name: str | None = None) -> Candidate:
        frozen = load_formula(source)
        formula = frozen.formula
        return cls(name or formula_name(source), formula.key, str(source), frozen, lambda of: formula.schedule(of, ""))

    @classmethod
    def of_schedule(cls, given: Schedule) -> Candidate:
        def for_stages(stages: Sequence[Stage]) -> Schedule:
            return replace(given, dropout=given.dropout * len(stages)) if len(given.dropout) == 1 else given

        return cls(given.name, content_hash(given.definition()), given, Provenance(), for_stages)

    @property
    def frozen(self) -> FrozenFormula | None:
        return self.provenance if isinstance(self.provenance, FrozenFormula) else None

    def schedule(self, stages: Sequence[Stage]) -> Schedule:
        schedule = replace(self.for_stages(stages), name=self.name)
        schedule.check_stages(len(stages))
        return schedule


def winners_key(schedules: Iterable[Schedule]) -> str:
    return content_hash([schedule.definition() for schedule in schedules])


def _winner(folder: Path) -> Candidate:
    ledger = Ledger(folder)
    searches = [search for search in ledger.all(SearchRow) if not search.is_control]
    if not searches or any(search.winner is None for search in searches):
        raise InputError(
            f"{folder} has no formula.json, and no search that has named its winner. Finish its job first."
        )
    cells, winners = {cell.key: cell for cell in ledger.all(CellRow)}, {}
    for search in searches:
        (trial,) = ledger.all(TrialRow, search=[search.name], number=[search.winner])
        for key, ids in zip(search.cells, trial.runs, strict=True):
            winners[key] = Schedule("", **ledger.all(RunRow, id=ids[:1])[0].schedule)
    searched, corpora = [cells[key] for key in winners], {row.fingerprint: row.record for row in ledger.all(CorpusRow)}
    seeds = tuple(sorted(ledger.seeds_chosen_on({cell.corpus for cell in searched})))
    records = [
        CellRecord(name=of.name, stages=of.stages, seeds=seeds, n_runs=0, corpus_fingerprint=of.corpus_fingerprint)
        for of in searched
    ]
    provenance = Provenance(
        cells=tuple(records),
        corpora=tuple(dict.fromkeys(corpora[cell.corpus_fingerprint] for cell in searched)),
        looks=tuple(row.look for row in ledger.all(LookRow)),
        notes=tuple(note for search in searches for note in search.notes),
    )

    def for_stages(stages: Sequence[Stage]) -> Schedule:
        alike = [cell for cell in searched if len(searched) == 1 or sizes_of(cell.stages) == sizes_of(stages)]
        if len(alike) != 1:
            raise InputError(
                f"{folder} has a winner for each of {len(searched)} cells, and {len(alike)} of them have this "
                "holdout's model size, caps and steps. Hold out the sizes of one, or `fit` a formula to them all."
            )
        return winners[alike[0].key]

    return Candidate(folder.resolve().name, winners_key(winners.values()), str(folder), provenance, for_stages)


def _of_rates(rates: Iterable[Any], name: str | None = None) -> Candidate:
    try:
        values = list(map(float, rates))
    except TypeError, ValueError:
        values = []
    if not values:
        raise InputError(f"{rates!r:.80} is not a formula, an output folder, a schedule or a list of rates.")
    return Candidate.of_schedule(Schedule(name or ",".join(f"{rate:g}" for rate in values), values))


def _load(source: Any, study: Study) -> Candidate:
    if isinstance(source, Schedule):
        return Candidate.of_schedule(source)
    if not isinstance(source, str | Path):
        return _of_rates(source)
    path = Path(source).expanduser()
    if isinstance(source, str) and source in study.run.schedules:
        if source in SHIPPED or path.exists():
            raise InputError(f"{source} is both a schedule of the study and a formula or folder. Rename the schedule.")
        return Candidate.of_schedule(Schedule(source, **study.run.schedules[source]))
    if source not in SHIPPED and (path / FILE_NAME).is_file() and not (path / "formula.json").exists():
        return _winner(path)
    if isinstance(source, str) and not path.exists():
        if written := _RATES.fullmatch(source):
            return _of_rates(re.split("[ ,]+", written[2]), written[1])
        if re.search(r":\s*\d+=", source):
            return Candidate.of_schedule(parse_anchor_decay(source, study.holdout_protocols()[0].stream_token_caps))
    return Candidate.of_formula(source)


def load_candidates(given: Any, study: Study) -> list[Candidate]:
    """`given` is one candidate or a list of them. A list of numbers is one candidate's rates."""
    sources = [given] if isinstance(given, str | Path | Schedule) or not isinstance(given, Iterable) else list(given)
    if all(isinstance(source, Real) for source in sources):
        sources = [sources]
    candidates = [_load(source, study) for source in sources]
    uses = Counter(candidate.name for candidate in candidates)
    # Two folders' files are both called formula.json.
    candidates = [
        replace(of, name=Path(of.source).resolve().parent.name)
        if uses[of.name] > 1 and isinstance(of.source, str)
        else of
        for of in candidates
    ]
    for number, candidate in enumerate(candidates):
        if same := [of.name for of in candidates[:number] if of.key == candidate.key]:
            raise InputError(f"{same[0]} and {candidate.name} are the same candidate. Leave one out.")
        if candidate.name in (*CONTROLS, *RECIPE_CONTROLS, *(of.name for of in candidates[:number])):
            raise InputError(f"A control or another candidate is called {candidate.name} too. Rename it.")
    return candidates
