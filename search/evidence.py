"""Turning output folders and results tables into the cells that a fit uses, with where they came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.frozen import CellRecord, CorpusRecord
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.cell_runs import CellRuns
from dropout_decay.search.ledger import Ledger
from dropout_decay.search.results import result_rows
from dropout_decay.search.tables import read_results

FEWEST_SCHEDULES = 4
_STAGE_COLUMNS = ["params", "unique_tokens", "sampled_tokens"]
# Fitting on a holdout's runs would spend it.
_HOLDOUT_ROLES = ("selection", "claim")


@dataclass
class Evidence:
    cells: list[CellRuns] = field(default_factory=list)
    records: list[CellRecord] = field(default_factory=list)
    corpora: list[CorpusRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _label(rows: pd.DataFrame, column: str) -> str | None:
    values = rows[column].dropna() if column in rows else ()
    return next((str(value) for value in values if value != ""), None)


def _cell_runs(name: str, rows: pd.DataFrame, notes: list[str]) -> CellRuns | None:
    stages = rows[["stage", *_STAGE_COLUMNS]].drop_duplicates().sort_values("stage")
    if stages["stage"].tolist() != list(range(1, len(stages) + 1)):
        raise InputError(
            f"Cell {name} must have stages 1, 2, ..., each with one value of {', '.join(_STAGE_COLUMNS)}, but "
            f"has {stages['stage'].tolist()}. Give each protocol its own cell name, and keep every stage's row."
        )
    rows = rows[["source", "run", "seed", "stage", "dropout", "val_loss"]].drop_duplicates()
    if len(repeated := rows[rows.duplicated(["source", "run", "seed", "stage"])]):
        run, seed, stage = repeated.iloc[0][["run", "seed", "stage"]]
        raise InputError(f"Cell {name} has differing rows for run {run}, seed {seed}, stage {stage}. Remove one.")
    wide = rows.pivot(index=["source", "run", "seed"], columns="stage")
    table = np.column_stack([wide.index.get_level_values("seed"), wide["dropout"], wide["val_loss"].iloc[:, -1]])
    is_finished = np.isfinite(table).all(1)
    if not is_finished.all():
        notes.append(f"{name}: left out {np.sum(~is_finished)} of {len(table)} runs as diverged or unfinished.")
    # Sorted, so that the order of rows cannot change the fit; a run that stands twice counts once.
    table = np.unique(table[is_finished], axis=0)
    stage_facts = tuple(
        Stage(*values, len(stages)) for values in stages[[*_STAGE_COLUMNS, "stage"]].to_numpy().tolist()
    )
    cell = CellRuns(name, stage_facts, table[:, 1:-1], table[:, 0].astype(np.int64), table[:, -1])
    if min(len(np.unique(cell.rates, axis=0)), cell.n_contrasts + 1) < FEWEST_SCHEDULES:
        notes.append(f"{name}: left out, with fewer than {FEWEST_SCHEDULES} different schedules on one seed.")
        return None
    return cell


def gather(sources: Sequence[Path], encoding: str = "utf-8-sig", only: Collection[str] | None = None) -> Evidence:
    """`only` keeps the search trials of those cells."""
    evidence, frames, known_corpora = Evidence(), [], {}
    for index, source in enumerate(sources):
        if source.is_dir():
            ledger = Ledger(source)
            frame = pd.DataFrame(result_rows(ledger))
            known_corpora |= ledger.facts("corpus")
        else:
            frame = read_results(source, encoding)
        if "role" in frame:
            frame = frame[~frame["role"].isin(_HOLDOUT_ROLES)]
        if only is not None:
            frame = frame[frame["cell"].isin(only) & (frame["role"] == "search")]
        if frame.empty:
            raise InputError(f"{source} holds no finished runs to fit on; a holdout's runs do not count.")
        frames.append(frame.assign(source=index))

    table = pd.concat(frames, ignore_index=True)
    # Losses compare across sources only where fingerprints show the same tokens and protocol.
    prints = table.reindex(columns=["corpus_fingerprint", "protocol_fingerprint"]).fillna("").map(str)
    scope = (prints["corpus_fingerprint"] + prints["protocol_fingerprint"]).where(
        prints.ne("").all(axis=1), table["source"].map(str)
    )
    for (name, _), rows in table.groupby(["cell", scope]):
        if (cell := _cell_runs(str(name), rows, evidence.notes)) is None:
            continue
        fingerprint = _label(rows, "corpus_fingerprint")
        corpus = CorpusRecord(
            **known_corpora.get(fingerprint or "")
            or {
                "name": _label(rows, "corpus") or cell.name.split("/")[0],
                "fingerprint": fingerprint,
                "identity": _label(rows, "corpus_identity"),
            }
        )
        evidence.cells.append(cell)
        evidence.corpora += [] if corpus in evidence.corpora else [corpus]
        evidence.records.append(
            CellRecord(
                name=cell.name,
                stages=cell.stages,
                seeds=sorted(set(cell.seeds.tolist())),
                n_runs=len(cell.seeds),
                model=_label(rows, "model"),
                corpus_fingerprint=fingerprint,
                protocol_fingerprint=_label(rows, "protocol_fingerprint"),
            )
        )
    return evidence
