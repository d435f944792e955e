"""Each command's report as tables for a terminal."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dropout_decay.studies.calibration import CalibrationReport, SearchedCell, SearchReport
    from dropout_decay.studies.doctor import Diagnosis
    from dropout_decay.studies.dry_run import Estimate
    from dropout_decay.studies.experiment import RunReport, ScheduleSummary
    from dropout_decay.studies.freezing import FitReport
    from dropout_decay.studies.holdout import HoldoutReport
    from dropout_decay.studies.preparation import PrepareReport
    from dropout_decay.studies.rates import ScheduleReport
    from dropout_decay.studies.status import Status

# Wide enough that no figure is ever cut to fit; a narrow terminal wraps the lines instead.
_UNLIMITED_WIDTH = 1000


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=_UNLIMITED_WIDTH, markup=False, highlight=False, emoji=False).print(table)
    print()


def _number(value: float, form: str = ".4f") -> str:
    return "-" if math.isnan(value) else "diverged" if math.isinf(value) else format(value, form)


def _spread(mean: float, sd: float | None) -> str:
    return _number(mean) + ("" if sd is None or math.isnan(sd) else f" ± {sd:.4f}")


def _rates(dropout: Sequence[float]) -> str:
    return " ".join(f"{rate:.3f}" for rate in (dropout if len(set(dropout)) > 1 else dropout[:1]))


def _notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {note}")


def _run_row(of: ScheduleSummary) -> list[str]:
    paired = "-" if of.wins is None else f"{of.wins}/{of.seeds}"
    return [
        of.schedule,
        _spread(of.final_loss, of.final_loss_sd),
        *map(_number, (of.trajectory_loss, of.gap, of.bits_per_byte)),
        *(["best static", ""] if of.is_best_static else [_number(of.gain, "+.4f"), paired]),
    ]


def run(report: RunReport) -> None:
    for model, group in groupby(report.summary, lambda summary: summary.model):
        summaries = list(group)
        print(f"{model}: validation loss in nats, over {summaries[0].seeds} seeds. The gap is over training loss.")
        _table(["schedule", "final ± sd", "trajectory", "gap", "bits/byte", "gain", "wins"], map(_run_row, summaries))
        if published := report.published:
            measured = {of.schedule: of for of in summaries}
            measured.update(("best_static", of) for of in summaries if of.is_best_static)
            static = published.losses.get("best_static")
            print(f"Published on {published.corpus}, with another tokenizer: compare gains, not losses.")
            _table(
                ["schedule", "published", "measured", "published gain", "measured gain"],
                (
                    [
                        name,
                        _spread(loss.mean, loss.sd),
                        _spread(measured[name].final_loss, measured[name].final_loss_sd),
                        _number(static.mean - loss.mean if static else math.nan, "+.4f"),
                        _number(measured[name].gain, "+.4f"),
                    ]
                    for name, loss in published.losses.items()
                    if name in measured
                ),
            )
    _notes(report.notes)
    print(f"Trained {report.stages_trained} stages, reused {report.stages_reused}. Results: {report.output_dir}")


def _comparisons(report: HoldoutReport | CalibrationReport) -> None:
    for index, cell in enumerate(report.cells):
        size = len(report.comparisons) // len(report.cells)
        print(f"{cell.corpus}, {cell.model}: {cell.novelty.description}.")
        print(f"The formula's rates {_rates(cell.dropout)} give {_number(cell.loss)} nats", end="")
        print(f" ({_number(cell.bits_per_byte)} bits per byte). Against:")
        _table(
            ["control", "first rate", "gain", "95% interval", "bits/byte", "wins", "the formula is"],
            (
                [
                    of.control,
                    f"{of.control_dropout[0]:g}",
                    _number(of.gain, "+.4f"),
                    "-" if math.isnan(of.low) else f"{of.low:+.4f} to {of.high:+.4f}",
                    _number(of.gain_bits_per_byte, "+.4f"),
                    f"{of.wins}/{of.seeds}",
                    of.verdict,
                ]
                for of in report.comparisons[index * size : (index + 1) * size]
            ),
        )
    _notes(report.notes)


def holdout(report: HoldoutReport) -> None:
    _comparisons(report)
    print(f"Results: {report.output_dir}")


def _studies(studies: Sequence[SearchedCell]) -> None:
    _table(
        ["cell", "trials", "first", "best", "best rates"],
        (
            [of.cell, of.trials, _number(of.first_loss), _number(of.best_loss), _rates(of.best_dropout)]
            for of in studies
        ),
    )


def search(report: SearchReport) -> None:
    _studies(report.studies)
    print(f"See the studies with: dropout-decay dashboard {shlex.quote(str(report.output_dir))}")


def calibration(report: CalibrationReport) -> None:
    _studies(report.studies)
    print(f"dropout = {report.fitted}\n")
    _comparisons(report)
    print(f"Frozen formula: {report.formula}")
    print(f"See the studies with: dropout-decay dashboard {shlex.quote(str(report.output_dir))}")


def fit(report: FitReport) -> None:
    print(f"dropout = {report.fitted}")
    print(
        f"From {report.n_runs} runs in {report.n_cells} cells; {report.explained_variance:.0%} of variance explained."
    )
    _notes(report.notes)
    print(f"Frozen formula: {report.formula}")


def schedule(report: ScheduleReport) -> None:
    print(f"dropout = {report.formula}\n")
    _table(
        ["model", "params", *(f"{cap:,}" for cap in report.stream_token_caps)],
        ([of.model, f"{of.params:,}", *(f"{rate:.3f}" for rate in of.dropout)] for of in report.models),
    )
    _notes(report.notes)


def prepare(report: PrepareReport) -> None:
    print(f"{report.corpus}: {report.train_tokens:,} training and {report.val_tokens:,} validation tokens")
    print(f"Vocabulary: {report.vocab_size:,}\nFingerprint: {report.fingerprint}\nCache: {report.folder}")


def status(report: Status) -> None:
    rows = ([of.cell, of.role, of.runs_finished, of.runs_started] for of in report.cells)
    _table(["cell", "role", "runs finished", "runs started"], rows)
    print(f"Frozen formula: {report.formula or 'none yet'}")


def estimate(report: Estimate) -> None:
    for cell in report.cells:
        print(f"{cell.role} {cell.cell}: {cell.runs} runs, about {timedelta(seconds=round(cell.seconds))}")
        _table(["schedule", "rates"], ([name, _rates(dropout)] for name, dropout in cell.schedules.items()))
    print(f"{report.n_runs} runs in about {timedelta(seconds=round(report.seconds))}", end="")
    print(f" and {report.memory_bytes / 2**30:.1f} GiB, from a few steps timed on {report.engine}.")


def doctor(report: Diagnosis) -> None:
    print(f"Engine: {report.engine}\nHardware: {report.hardware}")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in report.versions.items()), end="\n\n")
    rows = ([of.name, f"{of.error:.1e}", f"{of.limit:.1e}", "ok" if of.passed else "FAILED"] for of in report.checks)
    _table(["check", "error", "limit", ""], rows)
    for crash in report.crashes:
        print(f"FAILED {crash}")
    if speed := report.speed:
        times = {"plain PyTorch loop": speed.plain_loop, "lone run": speed.lone_run}
        times[f"each of {speed.stacked_runs} runs"] = speed.stacked_run
        rows = ([name, f"{time:.2f}", f"{speed.plain_loop / time:.1f}x"] for name, time in times.items())
        _table([speed.model, "ms per step", "speed"], rows)
    print("Verdict:", "this device trains correctly." if report.passed else "DO NOT TRAIN on this device.")
