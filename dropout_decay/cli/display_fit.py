"""A fit, for people to read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dropout_decay.cli.formatting import notes

if TYPE_CHECKING:
    from dropout_decay.studies.freezing import FitReport


def fit(report: FitReport) -> None:
    print(f"dropout = {report.fitted}")
    notes(report.notes)
    print(f"Frozen formula: {report.formula}")
