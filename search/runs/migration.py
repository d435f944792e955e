"""Reading a ledger of version 1.

It had untyped facts, and no record of which runs made a trial or a claim. Those are recovered here, once: trials from
their runs' names, and claims from the losses in `holdout.json` and `search.json`.
"""

import itertools
import json
import math
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import sqlalchemy as sql

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run, mean_losses
from dropout_decay.schedules.formula.frozen import CorpusRecord, Look
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.search.runs.identity import run_id
from dropout_decay.search.runs.rows import (
    CellRow,
    ClaimRow,
    CommandRow,
    Comparison,
    CorpusRow,
    Failure,
    FolderRow,
    LabelRow,
    LookRow,
    Novelty,
    RoundingRow,
    Row,
    RunRow,
    SearchRow,
    TrialRow,
    search_name,
)

# By cell and role, then by schedule, then by seed: each run's id and losses.
Labelled = dict[tuple[str, str], dict[Schedule, dict[int, tuple[str, Losses]]]]


def _select(database: sql.Connection, table: str, *columns: str) -> Iterable[Any]:
    return database.execute(sql.table(table, *map(sql.column, columns)).select().order_by(sql.text("rowid")))


def rows_of_version_1(database: sql.Connection, folder: Path) -> Iterator[Row]:
    facts: dict[str, dict[str, Any]] = defaultdict(dict)
    for kind, key, value in _select(database, "facts", "kind", "key", "value"):
        facts[kind][key] = json.loads(value)
    job, cells = facts["job"], [_cell(key, cell) for key, cell in facts["cell"].items()]
    folder_id = job.get("id") or uuid.uuid4().hex
    yield FolderRow(1, folder_id, job.get("engine"), None, facts["search"], job.get("home", {}).get("address"))
    yield from cells
    yield from (CorpusRow(key, CorpusRecord(**record)) for key, record in facts["corpus"].items())
    yield from (RoundingRow(key, limits=limits) for key, limits in facts["capacity"].items())
    yield from (RoundingRow(key, threads=threads) for key, threads in facts["threads"].items())
    studies = {path.name: path.read_text("utf-8", "replace") for path in folder.glob("*.resolved.toml")}
    for command, versions in facts["command"].items():
        yield CommandRow(command, versions, next((text for name, text in studies.items() if name in command), None))
    yield from (Failure(*failure) for failure in facts["failure"].values())

    finished = {}
    for cell, schedule, seed, text in _select(database, "runs", "cell", "schedule", "seed", "losses"):
        run = Run(Schedule("", **json.loads(schedule)), seed)
        finished[key := run_id(cell, run)] = Losses.from_json(text)
        yield RunRow.of(key, run, finished[key])
    labelled: Labelled = defaultdict(lambda: defaultdict(dict))
    for cell, schedule, seed, role, name in _select(database, "labels", "cell", "schedule", "seed", "role", "name"):
        run = Run(Schedule(name, **json.loads(schedule)), seed)
        yield LabelRow(key := run_id(cell, run), role, name, cell)
        if key in finished:
            labelled[cell, role][run.schedule][seed] = key, finished[key]
    searched = _summary(folder / "search.json")
    yield from _searches(cells, labelled, facts, searched.get("studies", []))
    joint = (_claim(cells, labelled, "joint", [comparison], None) for comparison in searched.get("comparisons", []))
    claims = [replace(claim, notes=searched.get("notes", [])) for claim in joint if claim]
    claims += _holdouts(cells, labelled, folder, list(facts["holdout"].values()))
    yield from claims
    yield from _looks(cells, labelled, claims)


def _looks(cells: list[CellRow], labelled: Labelled, claims: list[ClaimRow]) -> Iterator[LookRow]:
    """Also those whose summaries a later holdout wrote over."""
    keys = {next(iter(claim.runs.values()))[0]: claim.candidate_key for claim in claims}
    for cell in cells:
        for schedule, runs in labelled[cell.key, "claim"].items():
            if schedule.name in ("formula", "joint"):
                key = next((keys[of] for of, _ in runs.values() if of in keys), content_hash(schedule.definition()))
                at: dict[str, Any] = {"corpus": cell.corpus, "identity": cell.corpus_identity}
                yield LookRow.of(Look(candidate=key, seeds=tuple(runs), attempt=1, **at))


def _cell(key: str, cell: dict[str, Any]) -> CellRow:
    to_bits = None if math.isnan(cell["bits_per_byte_per_nat"]) else cell["bits_per_byte_per_nat"]
    start = key, cell["name"], cell["corpus"], cell["corpus_fingerprint"], cell["corpus_identity"], to_bits
    if "protocol" not in cell:
        return CellRow(*start, cell["model"], tuple(Stage(**of) for of in cell["stages"]), cell["protocol_fingerprint"])
    protocol = Protocol(**cell["protocol"])
    stages = tuple(replace(stage, difficulty=cell["difficulty"]) for stage in protocol.stages)
    return CellRow(*start, str(protocol.shape), stages, protocol.fingerprint, protocol, cell.get("corpus_notes"))


def _summary(path: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged. The job's command then makes its claims again, from the finished runs."""
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _searches(cells: list[CellRow], labelled: Labelled, facts: dict[str, Any], summaries: list[Any]) -> Iterator[Row]:
    seeds = facts["search"].get("search seeds", [])
    searched = [cell for cell in cells if labelled[cell.key, "search"]]
    is_shared = len(searched) > 1 and facts["search"].get("search scope") == "shared"
    for group, role in itertools.product([searched] if is_shared else [[of] for of in searched], ("search", "control")):
        name = search_name([cell.name for cell in group], is_control=role == "control")
        by_number = defaultdict(list)
        for cell in group:
            for schedule, runs in labelled[cell.key, role].items():
                if runs.keys() >= set(seeds):
                    by_number[int(schedule.name.removeprefix("trial_"))].append([runs[seed] for seed in seeds])
        trials = {number: runs for number, runs in sorted(by_number.items()) if len(runs) == len(group)}
        if trials:
            # A summary of fewer trials is from before the search went on.
            summary: Any = next((of for of in summaries if of["name"] == name and of["trials"] >= len(trials)), {})
            spent = [facts["budget"].get(name, {}).get(key, 0.0) for key in ("seconds", "last_batch_seconds")]
            outcome = summary.get("winner"), summary.get("confirmed_loss")
            yield SearchRow(name, [cell.key for cell in group], role == "control", spent[0], spent[1], *outcome)
        for number, by_cell in trials.items():
            losses = mean_losses([losses for runs in by_cell for _, losses in runs])
            yield TrialRow(name, number, [[key for key, _ in runs] for runs in by_cell], losses, None)


def _claim(
    cells: list[CellRow], labelled: Labelled, candidate: str, stored: list[dict[str, Any]], seeds: list[int] | None
) -> ClaimRow | None:
    # Strict JSON has null for a loss that is infinite, and for a statistic that is undefined.
    nulls: dict[str, Any] = {key: math.inf if key.endswith("loss") else math.nan for key in stored[0]}
    known = (nulls | {key: at for key, at in of.items() if at is not None} for of in stored)
    comparisons = [Comparison(**of, candidate=candidate, cell="") for of in known]
    means = {candidate: comparisons[0].loss} | {of.control: of.control_loss for of in comparisons}
    count = stored[0]["seeds"]
    for cell in cells:
        found = {
            schedule.name: {seed: runs[seed][0] for seed in chosen}
            for schedule, runs in labelled[cell.key, "claim"].items()
            # A joint search's seeds were not stored. If a second job changed them, they are the first or the last.
            for chosen in ([seeds] if seeds else [list(runs)[:count], list(runs)[-count:]])
            if runs.keys() >= set(chosen)
            and math.isclose(fmean(runs[seed][1].claim for seed in chosen), means.get(schedule.name, math.nan))
        }
        if found.keys() == means.keys():
            ids, named = (
                {name: [*found[name].values()] for name in means},
                [replace(of, cell=cell.name) for of in comparisons],
            )
            return ClaimRow(content_hash(ids), cell.key, ids[candidate][0], [*found[candidate]], ids, named)
    return None


def _holdouts(cells: list[CellRow], labelled: Labelled, folder: Path, tried: list[Any]) -> Iterator[ClaimRow]:
    summary = _summary(folder / "holdout.json")
    formulas = [{"name": None, "formula": _summary(folder / "formula.json").get("formula")}, *reversed(tried)]
    for number, held in enumerate(summary.get("cells", [])):
        size = len(summary["comparisons"]) // len(summary["cells"])
        comparisons = summary["comparisons"][number * size : (number + 1) * size]
        if not (claim := _claim(cells, labelled, "formula", comparisons, summary["claim_seeds"])):
            continue
        grid = labelled[claim.cell, "selection"].values()
        selection = [runs[seed][0] for runs in grid for seed in summary["selection_seeds"] if seed in runs]
        to_bits = held["bits_per_byte"] and held["bits_per_byte"] / held["loss"]
        claim = replace(
            claim, novelty=Novelty(**held["novelty"]), selection_runs=selection, bits_per_byte_per_nat=to_bits
        )
        stages = next(cell.stages for cell in cells if cell.key == claim.cell)
        for of in reversed(formulas):
            with suppress(InputError, TypeError):  # it is absent, or needs a term or a difficulty that is
                schedule = (formula := Formula(**of["formula"])).schedule(stages, "formula")
                if schedule.ramp == held["ramp"] and math.dist(schedule.dropout, held["dropout"]) < 1e-9:
                    claim = replace(claim, formula=of["formula"], candidate_key=formula.key)
        yield replace(claim, notes=summary.get("notes", []))
