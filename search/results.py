"""Writing an output folder's runs as tables: a row per run and stage, and a row per trace point."""

import csv
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.files import atomic_path
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.ledger import Entry, Ledger

FORMAT_VERSION = 1
Row = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class _Layout(NamedTuple):
    model: str
    stages: Sequence[Stage]
    fingerprint: str

    @classmethod
    def of(cls, cell: Row) -> "_Layout":
        if "protocol" in cell:
            protocol = Protocol(**cell["protocol"])
            return cls(str(protocol.shape), protocol.stages, protocol.fingerprint)
        return cls(cell["model"], [Stage(**stage) for stage in cell["stages"]], cell["protocol_fingerprint"])


def _described(ledger: Ledger) -> Iterator[tuple[Row, Entry, Row, _Layout]]:
    """Each run, after the columns that identify it, and before its cell's record and layout."""
    # In this order, so that each run has its cell even while a job is adding both.
    entries, cells = ledger.entries(), ledger.facts("cell")
    layouts = {key: _Layout.of(cell) for key, cell in cells.items()}
    numbers: dict[str, dict[object, int]] = {key: {} for key in cells}
    places = {key: place for place, key in enumerate(cells)}
    # By cell, because cells that are searched side by side ask for their runs in no fixed order.
    for entry in sorted(entries, key=lambda entry: places[entry.cell_key]):
        cell, layout, numbered = cells[entry.cell_key], layouts[entry.cell_key], numbers[entry.cell_key]
        identity = {
            "cell": cell["name"],
            "corpus": cell["corpus"],
            "model": layout.model,
            "role": entry.role,
            "schedule": entry.run.schedule.name,
            "run": numbered.setdefault((entry.role, entry.run.schedule), len(numbered)),
            "seed": entry.run.seed,
        }
        yield identity, entry, cell, layout


def result_rows(ledger: Ledger) -> list[Row]:
    return [
        identity
        | {
            "stage": index + 1,
            "params": stage.params,
            "unique_tokens": stage.unique_tokens,
            "sampled_tokens": stage.sampled_tokens,
            "dropout": entry.run.schedule.dropout[index],
            "val_loss": entry.losses.val[index],
            "train_loss": entry.losses.train[index],
            "val_bits_per_byte": entry.losses.val[index] * cell["bits_per_byte_per_nat"],
            # Shown for a holdout's claim alone, so that nothing else can be chosen by it.
            "claim_loss": entry.losses.claim if entry.role == "claim" and index + 1 == stage.n_stages else math.nan,
            "difficulty": math.nan if cell["difficulty"] is None else cell["difficulty"],
            "ramp": entry.run.schedule.ramp,
            "varies_other_knobs": entry.run.schedule.varies_other_knobs,
            "definition": json.dumps(entry.run.schedule.definition()),
            "corpus_fingerprint": cell["corpus_fingerprint"],
            "corpus_identity": cell["corpus_identity"],
            "protocol_fingerprint": layout.fingerprint,
            "format_version": FORMAT_VERSION,
        }
        for identity, entry, cell, layout in _described(ledger)
        for index, stage in enumerate(layout.stages)
    ]


def trace_rows(ledger: Ledger) -> list[Row]:
    return [
        identity | point._asdict() | {"format_version": FORMAT_VERSION}
        for identity, entry, _, _ in _described(ledger)
        for point in entry.losses.trace
    ]


def spreadsheet_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # a name must not run as a spreadsheet formula
    return "" if isinstance(value, float) and math.isnan(value) else value


def _write_parquet(rows: list[Row], path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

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
