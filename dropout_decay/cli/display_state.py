"""What a folder, a cache or a worker has to say of itself."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

from dropout_decay.cli.formatting import table

if TYPE_CHECKING:
    from dropout_decay.search.cluster.worker import Shift
    from dropout_decay.studies.caches import CacheReport
    from dropout_decay.studies.report.writing import ReportFiles
    from dropout_decay.studies.status import Status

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


def worker(report: Shift) -> None:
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
