"""Turning output folders and results tables into the cells that a fit uses, with where they came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, filterfalse
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.formula.frozen import (
    SHIPPED_FOLDER,
    CellRecord,
    CorpusRecord,
    Look,
    load_formula,
    pack_hashes,
    unpack_hashes,
)
from dropout_decay.schedules.knobs import formula_knobs
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.fit.cell_runs import FEWEST_SCHEDULES, FEWEST_VALUES, CellRuns
from dropout_decay.search.fit.sweeps import TableLayout
from dropout_decay.search.fit.tables import read_results
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.results import result_rows
from dropout_decay.search.runs.rows import CorpusRow, LookRow, SearchRow

_STAGE_COLUMNS = ["params", "unique_tokens", "sampled_tokens"]
_SEARCH_ROLES = ("search", "confirm")
# Fitting on a holdout's runs would spend it, and a control belongs to a joint search.
_UNUSED_ROLES = ("selection", "claim", "control")
_TOO_FEW = f"{{}}: left out, with fewer than {FEWEST_SCHEDULES} different schedules on one seed."
_RUN_COLUMNS = ["source", "cell", "run", "seed"]


@dataclass
class Evidence:
    cells: list[CellRuns] = field(default_factory=list)
    records: list[CellRecord] = field(default_factory=list)
    corpora: list[CorpusRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ramp: float = 0.0
    varied: list[str] = field(default_factory=list)
    """The knobs in which the runs differ."""
    constants: dict[str, float] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)
    """Those of both that the formula is to hold."""
    cell_names: set[str] = field(default_factory=set)
    """With those that were left out."""
    looks: list[Look] = field(default_factory=list)
    search_notes: list[str] = field(default_factory=list)

    def discount(self, outliers: Sequence[NDArray[np.bool_]]) -> None:
        """Leave those runs out, and say so."""
        cells, records = [], []
        for cell, record, is_outlier in zip(self.cells, self.records, outliers, strict=True):
            runs = [f"{label} ({loss:.3f})" for label, loss in zip(cell.labels, cell.final_losses, strict=True)]
            if named := list(compress(runs, is_outlier)):
                self.notes.append(f"{cell.name}: discounted {', '.join(named)}, too far from what the rest predict.")
            if (rest := cell.only(~is_outlier)).is_enough:
                cells.append(rest)
                records.append(record.replace(n_runs=len(rest.seeds)))
            else:
                self.notes.append(_TOO_FEW.format(cell.name))
        self.cells, self.records = cells, records


def _label(rows: pd.DataFrame, column: str) -> str | None:
    values = rows[column].dropna() if column in rows else ()
    return next((str(value) for value in values if value != ""), None)


def _varied_knobs(table: pd.DataFrame) -> list[str]:
    """Those that take three values or more in half the cells, which is the least that can show a best one."""
    counts = (
        table.groupby(["source", "cell", "stage"])[list(formula_knobs())].nunique().groupby(["source", "cell"]).max()
    )
    return [str(name) for name in counts if (counts[name] >= FEWEST_VALUES).mean() >= 0.5]


def _constant_knobs(table: pd.DataFrame, varied: Collection[str]) -> dict[str, float]:
    """Those that every run sets to one value, which the others' best values then rest on."""
    definitions = table["definition"].astype("string").fillna("") if "definition" in table else None
    return {
        name: float(table[name].iloc[0])
        for name in formula_knobs().keys() - set(varied)
        if table[name].nunique(dropna=False) == 1 and table[name].iloc[0] > 0
        if name == "dropout" or (definitions is not None and definitions.str.contains(f'"{name}"').all())
    }


def _choose_knobs(table: pd.DataFrame, asked: Collection[str] | None, evidence: Evidence) -> pd.DataFrame:
    """Settle which knobs are fitted, and return the runs that differ in nothing else."""
    varied = _varied_knobs(table)
    constants = _constant_knobs(table, varied)
    for name in set(asked or ()) - {*varied, *constants, *(["dropout"] * int(table["dropout"].notna().any()))}:
        raise InputError(f"The runs do not vary {name}: it must take {FEWEST_VALUES} values or more in half the cells.")
    if not varied and table["dropout"].isna().all():
        raise InputError(f"The runs vary none of {', '.join(formula_knobs())}. Name such a column with --columns.")
    is_new_run = ~table.duplicated(_RUN_COLUMNS)

    def keep(is_kept: pd.Series[bool], reason: str) -> pd.DataFrame:
        if n_runs := (~is_kept & is_new_run[is_kept.index]).sum():
            evidence.notes.append(f"Left out {n_runs} runs that {reason}.")
        return table[is_kept]

    if set(asked or (*varied, *constants)) <= {"dropout"}:
        varied, constants = ["dropout"], {}
        if (table := keep(table["varies_other_knobs"].fillna(0) == 0, "vary more than their dropout rates")).empty:
            raise InputError("Every run varies more than its dropout rates. Fit those knobs too, with --knobs.")
    evidence.varied, evidence.constants, evidence.asked = varied, constants, list(asked or (*varied, *constants))
    for name in varied:
        table = keep(
            table[name].notna().groupby([table[of] for of in _RUN_COLUMNS]).transform("all"), f"have no {name}"
        )
        for value in filterfalse(formula_knobs()[name].allows, table[name].unique()):
            raise InputError(
                f"{name} must be {formula_knobs()[name].rule}, not {value:g}. Mend it, or drop the column."
            )
    for name in sorted(formula_knobs().keys() - set(varied)):
        usual = table.groupby(["source", "cell", "stage"])[name].transform(lambda of: of.mode().min())
        is_usual = (table[name].isna() | (table[name] == usual)).groupby([table[of] for of in _RUN_COLUMNS])
        table = keep(is_usual.transform("all"), f"have another {name} than is most common in their cells")
    ramps = table["ramp"].fillna(0)
    evidence.ramp = float(min(ramps[is_new_run[table.index]].mode(), key=abs, default=0.0))
    return keep(ramps == evidence.ramp, f"have another ramp than the most common, {evidence.ramp:g}")


def _difficulty(name: str, rows: pd.DataFrame) -> float | None:
    values = rows["difficulty"].dropna() if "difficulty" in rows else pd.Series()
    if values.empty:
        return None
    # A table that was saved again may have rounded it.
    if values.max() - values.min() > 0.01:
        raise InputError(f"Cell {name} has more than one difficulty. Give each corpus its own cell names.")
    return float(values.min())


def _cell_runs(name: str, corpus: str, rows: pd.DataFrame, varied: Sequence[str], notes: list[str]) -> CellRuns | None:
    stages = rows[["stage", *_STAGE_COLUMNS]].drop_duplicates().sort_values("stage")
    if stages["stage"].tolist() != list(range(1, len(stages) + 1)):
        raise InputError(
            f"Cell {name} must have stages 1, 2, ..., each with one value of {', '.join(_STAGE_COLUMNS)}, but "
            f"has {stages['stage'].tolist()}. Give each protocol its own cell name, and keep every stage's row."
        )
    if not (stages["sampled_tokens"].diff().dropna() > 0).all():
        raise InputError(
            f"Cell {name} has sampled_tokens of {stages['sampled_tokens'].tolist()}, which must rise from stage to "
            "stage: each counts all the tokens since the run began. Add up those of the stages so far."
        )
    others = [knob for knob in varied if knob != "dropout"]
    rows = rows if "dropout" in varied else rows.assign(dropout=0.0)
    losses = rows[["source", "run", "seed", "stage", "dropout", *others, "val_loss"]].drop_duplicates()
    if len(repeated := losses[losses.duplicated(["source", "run", "seed", "stage"])]):
        run, seed, stage = repeated.iloc[0][["run", "seed", "stage"]]
        raise InputError(f"Cell {name} has differing rows for run {run}, seed {seed}, stage {stage}. Remove one.")
    wide = losses.pivot(index=["source", "run", "seed"], columns="stage")
    settings = [wide[knob] for knob in ("dropout", *others)]
    table = np.column_stack([wide.index.get_level_values("seed"), *settings, wide["val_loss", len(stages)]])
    is_finished = np.isfinite(table).all(1)
    if not is_finished.all():
        notes.append(f"{name}: left out {np.sum(~is_finished)} of {len(table)} runs as diverged or unfinished.")
    # Sorted, so that the order of rows cannot change the fit; a run that stands twice counts once.
    table, places = np.unique(table[is_finished], axis=0, return_index=True)
    names = rows.reindex(columns=["run", "schedule"]).dropna().set_index("run")["schedule"].to_dict()
    labels = np.array([f"{names.get(run, f'run {run}')} on seed {seed}" for _, run, seed in wide.index])
    difficulty, batches = _difficulty(name, rows), rows["tokens_per_step"].dropna().unique()
    stage_facts = tuple(
        Stage(params, unique, sampled, number, len(stages), difficulty, int(batches[0]) if len(batches) == 1 else None)
        for number, params, unique, sampled in stages.to_numpy().tolist()
    )
    rates, *values = np.split(table[:, 1:-1], len(settings), axis=1)
    outcomes = table[:, 0].astype(np.int64), table[:, -1], corpus, labels[is_finished][places]
    cell = CellRuns(name, stage_facts, rates, *outcomes, dict(zip(others, values, strict=True)))
    if not cell.is_enough:
        notes.append(_TOO_FEW.format(name))
        return None
    return cell


def _one_for_each_text(corpora: Sequence[CorpusRecord]) -> list[CorpusRecord]:
    """Cells that read one corpus to different lengths would each repeat most of the others' passages."""
    by_text: dict[object, list[CorpusRecord]] = {}
    for corpus in corpora:
        text = (corpus.name, corpus.identity) if corpus.passages or corpus.lines else corpus
        by_text.setdefault(text, []).append(corpus)
    merged = []
    for first, *others in by_text.values():
        kinds = [kind for kind in ("passages", "lines") if getattr(first, kind) is not None]
        hashes = {kind: {*chain(*(unpack_hashes(getattr(of, kind)) for of in (first, *others)))} for kind in kinds}
        unions = {kind: pack_hashes(sorted(union)) for kind, union in hashes.items()}
        merged.append(first.replace(fingerprint=None, **unions) if others else first)
    return merged


def gather(
    sources: Sequence[Path],
    layout: TableLayout | None = None,
    only: Collection[str] | None = None,
    knobs: Collection[str] | None = None,
) -> Evidence:
    """`only` keeps the search trials of those cells. By default, `knobs` are all that the runs vary."""
    evidence, frames = Evidence(), []
    known_corpora: dict[str | None, CorpusRecord] = {}
    for index, source in enumerate(sources):
        if source.is_dir():
            ledger = Ledger(source)
            frame = pd.DataFrame(result_rows(ledger))
            known_corpora |= {row.fingerprint: row.record for row in ledger.all(CorpusRow)}
            evidence.looks += (row.look for row in ledger.all(LookRow))
            evidence.search_notes += (note for of in ledger.all(SearchRow) if not of.is_control for note in of.notes)
        elif not source.exists() and (recorded := SHIPPED_FOLDER / f"{source}.parquet").is_file():
            frame = read_results(recorded)
            # A corpus that its cells read to several lengths is recorded once.
            by_name = {corpus.name: corpus for corpus in load_formula(str(source)).corpora}
            known_corpora |= dict(zip(frame["corpus_fingerprint"], frame["corpus"].map(by_name), strict=True))
        else:
            frame = read_results(source, layout, evidence.notes)
        if "role" in frame:
            frame = frame[~frame["role"].isin(_UNUSED_ROLES)]
        if only is not None and not frame.empty:
            frame = frame[frame["cell"].isin(only) & frame["role"].isin(_SEARCH_ROLES)]
        if frame.empty:
            raise InputError(f"{source} holds no finished runs to fit on; a holdout's runs do not count.")
        frames.append(frame.assign(source=index))

    table, numeric = (
        pd.concat(frames, ignore_index=True),
        [*formula_knobs(), "ramp", "varies_other_knobs", "tokens_per_step"],
    )
    table[numeric] = table.reindex(columns=numeric).astype(float)
    table = _choose_knobs(table, knobs, evidence)
    evidence.cell_names = set(table["cell"])
    # Losses compare across sources only where fingerprints show the same tokens and protocol.
    prints = table.reindex(columns=["corpus_fingerprint", "protocol_fingerprint"]).astype("string").fillna("")
    scope = (prints["corpus_fingerprint"] + prints["protocol_fingerprint"]).where(
        prints.ne("").all(axis=1), table["source"].map(str)
    )
    for (name, _), rows in table.groupby(["cell", scope]):
        fingerprint = _label(rows, "corpus_fingerprint")
        corpus = known_corpora.get(fingerprint) or CorpusRecord(
            name=_label(rows, "corpus") or str(name).split("/")[0],
            fingerprint=fingerprint,
            identity=_label(rows, "corpus_identity"),
        )
        if (cell := _cell_runs(str(name), corpus.name, rows, evidence.varied, evidence.notes)) is None:
            continue
        evidence.cells.append(cell)
        evidence.corpora += [] if corpus in evidence.corpora else [corpus]
        evidence.records.append(
            CellRecord(
                name=cell.name,
                stages=cell.stages,
                seeds=tuple(np.unique(cell.seeds).tolist()),
                n_runs=len(cell.seeds),
                model=_label(rows, "model"),
                corpus_fingerprint=fingerprint,
                protocol_fingerprint=_label(rows, "protocol_fingerprint"),
            )
        )
    evidence.corpora = _one_for_each_text(evidence.corpora)
    return evidence
