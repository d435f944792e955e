"""Writing an output folder's runs as tables: a row per run and stage, and a row per trace point."""

import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from dropout_decay.base.files import atomic_path
from dropout_decay.schedules.knobs import KNOBS
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.ledger import Entry, Ledger
from dropout_decay.search.runs.rows import CellRow

FORMAT_VERSION = 1
Columns = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _described(ledger: Ledger) -> Iterator[tuple[Columns, Entry, CellRow]]:
    """Each run, after the columns that identify it, and before its cell."""
    # In this order, so that each run has its cell even while a job is adding both.
    entries, cells = ledger.entries(), {cell.key: cell for cell in ledger.all(CellRow)}
    numbers: dict[str, dict[object, int]] = {key: {} for key in cells}
    places = {key: place for place, key in enumerate(cells)}
    for entry in sorted(entries, key=lambda entry: places[entry.cell_key]):
        cell, numbered = cells[entry.cell_key], numbers[entry.cell_key]
        identity = {
            "cell": cell.name,
            "corpus": cell.corpus,
            "model": cell.model,
            "role": entry.role,
            "schedule": entry.run.schedule.name,
            "run": numbered.setdefault((entry.role, entry.run.schedule), len(numbered)),
            "seed": entry.run.seed,
        }
        yield identity, entry, cell


def _knob_columns(schedule: Schedule, cell: CellRow, stage: int) -> Iterator[tuple[str, float]]:
    for name, knob in KNOBS.items():
        otherwise = math.nan if cell.protocol is None else getattr(cell.protocol, name, None)
        value = knob.in_stage(schedule, stage, otherwise)
        yield from zip((f"{name}_{part}" for part in knob.parts), value, strict=True) if knob.parts else [(name, value)]


def result_rows(ledger: Ledger) -> list[Columns]:
    return [
        identity
        | {
            "stage": index + 1,
            "params": stage.params,
            "unique_tokens": stage.unique_tokens,
            "sampled_tokens": stage.sampled_tokens,
            "tokens_per_step": stage.tokens_per_step or math.nan,
            **dict(_knob_columns(entry.run.schedule, cell, index)),
            "val_loss": entry.losses.val[index],
            "train_loss": entry.losses.train[index],
            "val_bits_per_byte": entry.losses.val[index] * (cell.bits_per_byte_per_nat or math.nan),
            # Shown for a holdout's claim alone, so that nothing else can be chosen by it.
            "claim_loss": entry.losses.claim if entry.role == "claim" and index + 1 == stage.n_stages else math.nan,
            "difficulty": math.nan if stage.difficulty is None else stage.difficulty,
            "varies_other_knobs": entry.run.schedule.varies_other_knobs,
            "definition": definition,
            "run_id": entry.run_id,
            "corpus_fingerprint": cell.corpus_fingerprint,
            "corpus_identity": cell.corpus_identity,
            "protocol_fingerprint": cell.protocol_fingerprint,
            "format_version": FORMAT_VERSION,
        }
        for identity, entry, cell in _described(ledger)
        for definition in [json.dumps(entry.run.schedule.definition())]
        for index, stage in enumerate(cell.stages)
    ]


def trace_rows(ledger: Ledger) -> list[Columns]:
    return [
        identity | point._asdict() | {"format_version": FORMAT_VERSION}
        for identity, entry, _ in _described(ledger)
        for point in entry.losses.trace
    ]


def spreadsheet_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # a name must not run as a spreadsheet formula
    return "" if isinstance(value, float) and math.isnan(value) else value


def _write_parquet(rows: list[Columns], path: Path) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        pq.write_table(pa.Table.from_pylist(rows), file)


def write_tables(ledger: Ledger) -> None:
    folder = ledger.path.parent
    if rows := result_rows(ledger):
        _write_parquet(rows, folder / "results.parquet")
        with atomic_path(folder / "results.csv") as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *(map(spreadsheet_cell, row.values()) for row in rows)])
    if rows := trace_rows(ledger):
        _write_parquet(rows, folder / "trace.parquet")
