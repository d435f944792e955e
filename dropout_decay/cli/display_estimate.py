"""A dry run's estimate, for people to read."""

from __future__ import annotations

from dataclasses import astuple
from datetime import timedelta
from typing import TYPE_CHECKING

from dropout_decay.cli.formatting import rates, table
from dropout_decay.studies.budget import BUDGET_COLUMNS

if TYPE_CHECKING:
    from dropout_decay.studies.dry_run import Estimate


def estimate(report: Estimate) -> None:
    for cell in report.cells:
        print(f"{cell.role} {cell.cell}: {cell.params:,} params, {cell.runs} runs", end="")
        print(f", about {timedelta(seconds=round(cell.seconds))}")
        table(list(BUDGET_COLUMNS), (list(map(format, astuple(of), BUDGET_COLUMNS.values())) for of in cell.stages))
        if cell.schedules:
            table(["schedule", "rates"], ([name, rates(dropout)] for name, dropout in cell.schedules.items()))
    print(f"{report.n_runs} runs in about {timedelta(seconds=round(report.seconds))}", end="")
    print(f" and {report.memory_bytes / 2**30:.1f} GiB, from a few steps timed on {report.engine}.")
