"""Each command's report as tables for a terminal."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from dropout_decay.cli import display_fit
from dropout_decay.cli.formatting import interval, notes, number, rates, spread, table

if TYPE_CHECKING:
    from pathlib import Path

    from dropout_decay.studies.calibration import CalibrationReport
    from dropout_decay.studies.comparison import Comparison
    from dropout_decay.studies.doctor import Diagnosis
    from dropout_decay.studies.experiment import RunReport, ScheduleSummary
    from dropout_decay.studies.holdout import HoldoutReport
    from dropout_decay.studies.preparation import PrepareReport
    from dropout_decay.studies.rates import ScheduleReport
    from dropout_decay.studies.searching import SearchedStudy, SearchReport


def _run_row(of: ScheduleSummary) -> list[str]:
    paired = "-" if of.wins is None else f"{of.wins}/{of.seeds}"
    return [
        of.schedule,
        spread(of.final_loss, of.final_loss_sd),
        *map(number, (of.trajectory_loss, of.gap, of.bits_per_byte)),
        *(["best static", ""] if of.is_best_static else [number(of.gain, "+.4f"), paired]),
    ]


def run(report: RunReport) -> None:
    for model, group in groupby(report.summary, lambda summary: summary.model):
        summaries = list(group)
        print(f"{model}: validation loss in nats, over {summaries[0].seeds} seeds. The gap is over training loss.")
        table(["schedule", "final ± sd", "trajectory", "gap", "bits/byte", "gain", "wins"], map(_run_row, summaries))
        if published := report.published:
            measured = {of.schedule: of for of in summaries}
            measured.update(("best_static", of) for of in summaries if of.is_best_static)
            static = published.losses.get("best_static")
            print(f"Published on {published.corpus}, with another tokenizer: compare gains, not losses.")
            table(
                ["schedule", "published", "measured", "published gain", "measured gain"],
                (
                    [
                        name,
                        spread(loss.mean, loss.sd),
                        spread(measured[name].final_loss, measured[name].final_loss_sd),
                        number(static.mean - loss.mean if static else math.nan, "+.4f"),
                        number(measured[name].gain, "+.4f"),
                    ]
                    for name, loss in published.losses.items()
                    if name in measured
                ),
            )
    notes(report.notes)
    _closing(report)


def _closing(report: RunReport | HoldoutReport | SearchReport | CalibrationReport) -> None:
    share = report.stages_reused / max(1, report.stages_trained + report.stages_reused)
    print(f"Trained {report.stages_trained} stages and reused {report.stages_reused} ({share:.0%} saved).")
    print(f"Results: {report.output_dir}\nReport: {report.output_dir / 'report.html'}")


def _gains(comparisons: Sequence[Comparison]) -> None:
    table(
        ["control", "first rate", "gain", "95% interval", "bits/byte", "wins", "verdict"],
        (
            [
                of.control,
                f"{of.control_dropout[0]:.3g}",
                number(of.gain, "+.4f"),
                interval(of.low, of.high),
                number(of.gain_bits_per_byte, "+.4f"),
                f"{of.wins}/{of.seeds}",
                of.verdict,
            ]
            for of in comparisons
        ),
    )


def holdout(report: HoldoutReport | CalibrationReport) -> None:
    for index, cell in enumerate(report.cells):
        size = len(report.comparisons) // len(report.cells)
        print(f"{cell.corpus}, {cell.model}: {cell.novelty.description}.")
        ramp = f", with a ramp of {cell.ramp:g}," if cell.ramp else ""
        print(f"The formula's rates {rates(cell.dropout)}{ramp} give {number(cell.loss)} nats", end="")
        print(f" ({number(cell.bits_per_byte)} bits per byte). Against:")
        _gains(report.comparisons[index * size : (index + 1) * size])
    notes(report.notes)
    _closing(report)


def _studies(studies: Sequence[SearchedStudy]) -> None:
    table(
        ["study", "trials", "first", "winner", "fresh seeds", "winner's rates"],
        (
            [
                of.name,
                of.trials,
                *map(number, (of.first_loss, of.winner_loss, of.confirmed_loss or math.nan)),
                rates(of.schedule["dropout"]),
            ]
            for of in studies
        ),
    )


def _dashboard_hint(folder: Path) -> None:
    print(f"See the studies with: dropout-decay dashboard {shlex.quote(str(folder))}")


def search(report: SearchReport) -> None:
    _studies(report.studies)
    for of in report.studies:
        print(
            f"{of.name}: trial {of.winner} has", ", ".join(f"{name} {value:.3g}" for name, value in of.params.items())
        )
    for comparison in report.comparisons:
        print(f"\n{comparison.corpus}, {comparison.model}: the joint winner, on fresh seeds. Against:")
        _gains([comparison])
    notes(report.notes)
    _closing(report)
    _dashboard_hint(report.output_dir)


def calibration(report: CalibrationReport) -> None:
    _studies(report.studies)
    display_fit.fit(report.fit)
    print()
    holdout(report)
    _dashboard_hint(report.output_dir)


def schedule(report: ScheduleReport) -> None:
    print(f"dropout = {report.formula}\n")
    table(
        ["model", "params", *(f"{cap:,}" for cap in report.stream_token_caps)],
        ([of.model, f"{of.params:,}", *(f"{rate:.3f}" for rate in of.dropout)] for of in report.models),
    )
    notes(report.notes)


def prepare(report: PrepareReport) -> None:
    print(f"{report.corpus}: {report.train_tokens:,} training and {report.val_tokens:,} validation tokens")
    print(f"Vocabulary: {report.vocab_size:,}\nDifficulty: {number(report.difficulty or math.nan, '.3f')}")
    print(f"Fingerprint: {report.fingerprint}\nCache: {report.folder}")
    notes(report.notes)


def doctor(report: Diagnosis) -> None:
    print(f"Engine: {report.engine}\nHardware: {report.hardware}")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in report.versions.items()), end="\n\n")
    rows = ([of.name, f"{of.error:.1e}", f"{of.limit:.1e}", "ok" if of.passed else "FAILED"] for of in report.checks)
    table(["check", "error", "limit", ""], rows)
    for crash in report.crashes:
        print(f"FAILED {crash}")
    if speed := report.speed:
        times = {"plain PyTorch loop": speed.plain_loop, "lone run": speed.lone_run}
        times[f"each of {speed.stacked_runs} runs"] = speed.stacked_run
        rows = ([name, f"{time:.2f}", f"{speed.plain_loop / time:.1f}x"] for name, time in times.items())
        table([speed.model, "ms per step", "speed"], rows)
    print("Verdict:", "this device trains correctly." if report.passed else "DO NOT TRAIN on this device.")
