"""Each command's report as tables for a terminal."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import astuple
from datetime import timedelta
from itertools import groupby
lazy from pathlib import Path

from dropout_decay.cli.formatting import interval, notes, number, rates, spread, table
from dropout_decay.schedules.schedule import describe_knobs
from dropout_decay.studies.budget import BUDGET_COLUMNS
lazy from dropout_decay.schedules.formula.frozen import FitSummary, Interval
lazy from dropout_decay.search.runs.rows import Comparison
lazy from dropout_decay.studies.commands.cache import CacheReport
lazy from dropout_decay.studies.commands.calibrate import CalibrationReport
lazy from dropout_decay.studies.commands.doctor import Diagnosis
lazy from dropout_decay.studies.commands.fit import FitReport
lazy from dropout_decay.studies.commands.holdout import HoldoutReport
lazy from dropout_decay.studies.commands.prepare import PrepareReport
lazy from dropout_decay.studies.commands.report import ReportFiles
lazy from dropout_decay.studies.commands.run import RunReport, ScheduleSummary
lazy from dropout_decay.studies.commands.schedule import ScheduleReport
lazy from dropout_decay.studies.commands.search import SearchedStudy, SearchReport
lazy from dropout_decay.studies.commands.status import Status
lazy from dropout_decay.studies.commands.worker import WorkerReport
lazy from dropout_decay.studies.dry_run import Estimate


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
        ["against", "first rate", "gain", "95% interval", "bits/byte", "wins", "verdict"],
        (
            [
                of.control,
                f"{of.control_dropout[0]:.3g}" if of.control_dropout else "",
                number(of.gain, "+.4f"),
                interval(of.low, of.high),
                number(of.gain_bits_per_byte, "+.4f"),
                f"{of.wins}/{of.seeds}",
                of.verdict + (f": about {of.seeds_needed} would settle it" if of.seeds_needed else ""),
            ]
            for of in comparisons
        ),
    )


def holdout(report: HoldoutReport | CalibrationReport) -> None:
    for cell in report.cells:
        comparisons = [of for of in report.comparisons if (of.cell, of.candidate) == (cell.cell, cell.candidate)]
        print(f"{cell.candidate} on {cell.cell}: {cell.novelty.description}.")
        others = describe_knobs(cell.schedules[cell.candidate])
        print(
            f"Its rates {rates(cell.dropout)}{f', with {others},' if others else ''} give {number(cell.loss)}", end=""
        )
        print(f" nats ({number(cell.bits_per_byte)} bits per byte).")
        _gains(comparisons)
        if split := cell.split:
            print(f"Over the best static rate under the protocol's optimizer, it gains {split.total:+.4f}: ", end="")
            print(f"{split.from_optimizer:+.4f} from tuning and {split.from_scheduling:+.4f} from scheduling.")
        attempt = f" This is attempt {number_} on this corpus." if (number_ := comparisons[0].attempt) > 1 else ""
        print(f"Against the hardest control, {cell.hardest_control}: {cell.verdict}.{attempt}\n")
    for candidate, pooled in groupby(report.pooled, lambda of: of.candidate):
        print(f"{candidate}, pooled over the cells:")
        _gains(list(pooled))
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
    fit(report.fit)
    print()
    holdout(report)
    _dashboard_hint(report.output_dir)


def schedule(report: ScheduleReport) -> None:
    print(report.formula.equations, end="\n\n")
    rows = [
        [of.model, f"{of.params:,}", *[knob] * bool(report.knobs), *(f"{value:{form}}" for value in values)]
        for of in report.models
        for knob, given in ({"dropout": of.dropout} | of.knobs).items()
        for form, values in [(".3f" if knob == "dropout" else ".4g", given if isinstance(given, list) else [given])]
        if given is not None
    ]
    table(["model", "params", *["knob"] * bool(report.knobs), *(f"{cap:,}" for cap in report.stream_token_caps)], rows)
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


def estimate(report: Estimate) -> None:
    for cell in report.cells:
        print(f"{cell.role} {cell.cell}: {cell.params:,} params, {cell.runs} runs", end="")
        print(f", about {timedelta(seconds=round(cell.seconds))}")
        table(
            list(BUDGET_COLUMNS),
            (list(map(format, astuple(of), BUDGET_COLUMNS.values(), strict=True)) for of in cell.stages),
        )
        if cell.schedules:
            table(["schedule", "rates"], ([name, rates(dropout)] for name, dropout in cell.schedules.items()))
    print(f"{report.n_runs} runs in about {timedelta(seconds=round(report.seconds))}", end="")
    print(f" and {report.memory_bytes / 2**30:.1f} GiB, from a few steps timed on {report.engine}.")


# The file holds every cell's rates; a long list would push the formula off the screen.
_MOST_CELLS_SHOWN = 8


def _span(interval: Interval, form: str) -> str:
    return "-".join(f"{end:.0f}" if end >= 100 else format(end, form) for end in (interval.low, interval.high))


def _forms(summary: FitSummary) -> None:
    ways = list(summary.forms[0].regret_leaving_out)
    print("\nRegret: predicted final loss above a cell's best, by what was left out of the fit.")
    table(
        ["form", *ways, ""],
        (
            [
                " + ".join(form.terms[:-1] or form.terms),
                *(f"{form.regret_leaving_out[way]:.4f}" for way in ways),
                "chosen" if form.is_chosen else "",
            ]
            for form in summary.forms
        ),
    )


def _intervals(summary: FitSummary) -> None:
    table(
        ["term", "coefficient", "95% interval"],
        ([name, f"{of.estimate:.3f}", f"{of.low:.3f} to {of.high:.3f}"] for name, of in summary.coefficients.items()),
    )
    shown = (
        summary.rates
        if len(summary.rates) <= _MOST_CELLS_SHOWN + 1
        else (*summary.rates[:_MOST_CELLS_SHOWN], summary.rates[-1])
    )
    rows = [
        [
            cell.name,
            *[knob] * bool(cell.knobs),
            " ".join(_span(of, ".2f" if knob == "dropout" else ".2g") for of in spans),
        ]
        for cell in shown
        for knob, spans in {"dropout": cell.rates, **cell.knobs}.items()
        if spans
    ]
    table(["cell", *["knob"] * bool(shown[0].knobs), "95% intervals, by stage"], rows)
    if n_others := len(summary.rates) - len(shown):
        print(f"The file has those of the other {n_others} cells.\n")


def fit(report: FitReport) -> None:
    print(report.fitted.equations)
    print(
        f"From {report.n_runs} runs in {report.n_cells} cells; {report.explained_variance:.0%} of variance explained."
    )
    if report.summary:
        _forms(report.summary)
        _intervals(report.summary)
    if cell := report.summary and report.summary.next_cell:
        print(
            f"The cell that would teach most next: {cell.params:,} params, a first cap of {cell.first_cap:,}, and "
            f"{cell.steps_factor:g} times the steps of {cell.like} ({cell.tokens_per_stage:,} tokens a stage)."
        )
    notes(report.notes)
    print(f"Frozen formula: {report.formula}")


_MOST_FAILURES = 10


def _state(report: Status) -> str:
    if report.state == "finished":
        return "The last job finished."
    if report.state == "running":
        left = f", about {timedelta(seconds=round(report.seconds_left))} left" if report.seconds_left else ""
        return f"A job is running: {report.share_done or 0:.0%} done{left}."
    if report.state == "stopped":
        return "No job is running. If the last one was cut short, the same command resumes it."
    return f"The last job {'failed' if report.state == 'failed' else 'was interrupted'}. The same command resumes it."


def status(report: Status) -> None:
    print(_state(report), end="\n\n")
    rows = ([of.cell, of.role, of.runs_finished, of.runs_started, of.runs_diverged or ""] for of in report.cells)
    table(["cell", "role", "runs finished", "runs started", "diverged"], rows)
    if report.workers:
        table(["worker", "device", "runs in hand"], ([of.name, of.device, of.runs] for of in report.workers))
    if report.failures:
        shown = report.failures[-_MOST_FAILURES:]
        print(f"Failures{f', the last {len(shown)} of {len(report.failures)}' if shown != report.failures else ''}:")
        print(*(f"  {of.time}  {of.subject}: {of.cause}" for of in shown), sep="\n", end="\n\n")
    print(f"Frozen formula: {report.formula or 'none yet'}")


def worker(report: WorkerReport) -> None:
    why = "The job has finished." if report.job_is_finished else "The job has long been silent."
    print(f"{why} This worker trained {report.runs_trained} runs.")


def cache(report: CacheReport) -> None:
    rows = ([of.kind, f"{of.files:,}", f"{of.bytes / 2**20:,.1f}", of.folder] for of in report.parts)
    table(["kind", "files", "MiB", "folder"], rows)
    if report.bytes_freed:
        print(f"Freed {report.bytes_freed / 2**20:,.1f} MiB of checkpoints.")


def report(files: ReportFiles) -> None:
    print(f"Report: {files.report}")
    if exported := [*files.figures, *files.tables]:
        print(f"Exported {len(exported)} files to {exported[0].parent}")
