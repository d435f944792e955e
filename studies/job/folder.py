"""An output folder in use: its lock, its ledger, and the files that every job leaves in it."""

import errno
import json
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock, Timeout

from dropout_decay.base.errors import InputError, describe
from dropout_decay.base.files import check_json_version, content_hash, file_label, remove_scratch_files, write_text
from dropout_decay.base.progress import Progress
from dropout_decay.base.versions import versions
from dropout_decay.data.corpus import Corpus
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.formula import frozen
from dropout_decay.search.database import Database
from dropout_decay.search.runs import activity, ledger
from dropout_decay.search.runs.activity import Activity, reporting_activity
from dropout_decay.search.runs.cell import Cell, GptCell
from dropout_decay.search.runs.executor import Executor
from dropout_decay.search.runs.results import write_tables
from dropout_decay.search.runs.rows import CellRow, CommandRow
from dropout_decay.search.runs.runner import Runner
from dropout_decay.studies import displayable
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.plugins import plugin_flags
from dropout_decay.studies.config.study import Study
from dropout_decay.studies.displayable import to_json
from dropout_decay.studies.job.executors import check_placement, job_name, open_executor
from dropout_decay.studies.report.findings import read_findings
from dropout_decay.studies.report.page import write_page
from dropout_decay.studies.report.sections import plan_sections

_JSON_VERSIONS = {
    activity.FILE_NAME: activity.FORMAT_VERSION,
    "formula.json": frozen.FORMAT_VERSION,
    "holdout.json": displayable.FORMAT_VERSION,
    "search.json": displayable.FORMAT_VERSION,
}
_INPUTS = "inputs"
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


def prepare_cells(wanted: Iterable[tuple[Corpus, Protocol]], placement: Placement) -> list[GptCell]:
    """Check the placement, then build the tokens: all before anything trains or is written."""
    pairs = list(wanted)
    check_placement(placement, [protocol for _, protocol in pairs])
    earlier = _version_1_corpora(placement.output_dir)
    fingerprints = {fingerprint for _, _, fingerprint in earlier}
    # The largest first, so that the smaller caps find their tokens cached.
    largest_first = sorted(pairs, key=lambda pair: -pair[1].stream_token_caps[-1])
    cells = {pair: GptCell.prepare(*pair, placement.cache_dir, begun_with=fingerprints) for pair in largest_first}
    for (corpus, protocol), cell in cells.items():
        was_here = any(of[:2] == (corpus.name, protocol.fingerprint) for of in earlier)
        if was_here and corpus.sources and cell.corpus.fingerprint not in fingerprints:
            raise InputError(
                f"{placement.output_dir} cannot be resumed. An earlier release began it, which made other tokens of "
                f"{corpus.name}: it did not mix documents, nor keep shared passages out of validation. Those tokens "
                "are not in this cache, or the corpus has changed. Give the --cache-dir that holds them, or begin "
                "again with another --output-dir. `report`, `status` and `fit` still work on this folder."
            )
    return [cells[pair] for pair in pairs]


def _version_1_corpora(output_dir: Path | None) -> set[tuple[str, str, str]]:
    """The corpus, protocol and tokens of each cell that was begun on a cache of version 1."""
    if not (output_dir and (output_dir.expanduser() / ledger.FILE_NAME).is_file()):
        return set()
    cells = []
    with suppress(InputError):  # the job meets the same fault, unless the ledger is only empty
        cells = ledger.Ledger(output_dir.expanduser()).all(CellRow)
    return {
        (cell.corpus, cell.protocol_fingerprint, cell.corpus_fingerprint)
        for cell in cells
        if cell.protocol and cell.corpus_notes is None
    }


@dataclass(frozen=True)
class Job:
    folder: Path
    runner: Runner
    server: Database | None
    study_prefix: str
    """Tells this job's studies from others' on a server."""
    has_own_cells: bool
    cache_dir: Path | None
    _commands: list[CommandRow] = field(default_factory=list)

    def keep_formula(self, source: str, name: str | None = None) -> str:
        """A copy of a formula file, for a command that must work after that file has been fitted again."""
        path = Path(source).expanduser()
        path = path / "formula.json" if path.is_dir() else path
        if source in frozen.SHIPPED or not path.is_file():
            return source
        text, name = path.read_text(encoding="utf-8-sig"), file_label(name or frozen.formula_name(source))
        return str(write_text(self.folder / _INPUTS / content_hash(text)[:8] / f"{name}.json", text))

    def record_command(self, words: Sequence[str], file_name: str, study: Study) -> None:
        """Keep the study as it was understood, and the command that runs it again."""
        if self.has_own_cells:
            command, text = ["python", *sys.argv[:1]], None  # its arguments may hold secrets
        else:
            write_text(self.folder / f"{file_name}.resolved.toml", text := study.to_toml(paths_from=Path.cwd()))
            path = write_text(self.folder / _INPUTS / f"{file_name}-{content_hash(text)[:8]}.toml", text)
            command = ["dropout-decay", *words, str(path), *plugin_flags()]
        self._commands.append(CommandRow(shlex.join(command), versions(), text, last_run=time.time()))
        self.runner.ledger.add(self._commands[-1], overwrite=True)

    def record_notes(self, notes: Sequence[str]) -> None:
        """What the command is about to print."""
        self.runner.ledger.add(replace(self._commands[0], notes=list(notes), last_run=time.time()), overwrite=True)

    def record_report(self, file_name: str, report: object) -> None:
        write_text(self.folder / file_name, to_json(report) + "\n")


def _subject(key: str) -> str:
    """The cell's number, as in "cell #2 lr", or else nothing."""
    return key.partition("#")[2].partition(" ")[0]


def _keep_to(runs: ledger.Ledger, search: Mapping[str, object]) -> None:
    """Refuse to go on in a folder whose search had other settings. More cells may be added."""
    before, now = runs.folder.search, json.loads(json.dumps(search))
    # A setting is absent while it has its default, if it came after the first release.
    subjects = {_subject(key) for key in before}
    differences = [
        f"  {key}: {before.get(key, 'absent')} there, {now.get(key, 'absent')} now"
        for key in before | now
        if before.get(key) != now.get(key) and _subject(key) in subjects
    ]
    if differences:
        heading = f"{runs.path.parent} holds another search. Choose another output folder, or undo:"
        raise InputError("\n".join([heading, *differences]))
    runs.change_folder(search=now)


def _refuse_later_formats(folder: Path) -> None:
    """A job writes these anew, which would lose what a later release put in them."""
    for name, version in _JSON_VERSIONS.items():
        check_json_version(folder / name, version)


@contextmanager
def _locked_ledger(folder: Path) -> Iterator[ledger.Ledger]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=0):
            if not (folder / ledger.FILE_NAME).exists():
                for name in filter(lambda name: (folder / name).exists(), ledger.JOB_FILES):
                    raise InputError(f"{folder / name} is not from a job in that folder. Choose another --output-dir.")
            runs = ledger.Ledger(folder, create=True)
            _refuse_later_formats(folder)
            remove_scratch_files(folder)
            yield runs
    except Timeout:
        raise InputError(f"Another job is using {folder}. Wait for it, or choose another --output-dir.") from None
    except OSError as error:
        is_denied_here = isinstance(error, PermissionError) and Path(str(error.filename)).is_relative_to(folder)
        if folder.is_dir() and not (is_denied_here or error.errno in _DISK_FAULTS):  # such as a user's function's own
            raise
        raise InputError(
            f"Cannot write to {folder} ({error.strerror or error}). Make room there, or choose another --output-dir. "
            "Finished runs are kept, and the same command resumes."
        ) from error


@contextmanager
def _leaving_results(runs: ledger.Ledger) -> Iterator[None]:
    def write() -> None:
        write_tables(runs)
        write_page(findings := read_findings(runs.path.parent), plan_sections(findings))

    try:
        yield
    except BaseException as error:
        with suppress(InputError, OSError):  # the first error is the one to tell
            if isinstance(error, Exception):
                runs.add_failure("the job", describe(error))
            write()
        raise
    write()


@contextmanager
def open_job(
    folder: Path, placement: Placement, cells: Sequence[Cell], search: Mapping[str, object] | None = None
) -> Iterator[Job]:
    """`search` is what the folder's trials depend on, if the job has any."""
    if has_own_cells := not any(isinstance(cell, GptCell) for cell in cells):  # else `prepare_cells` has checked it
        check_placement(placement, [])
    with _locked_ledger(folder) as runs, ExitStack() as cleanup:
        if search is not None:
            _keep_to(runs, search)
        progress, server = Progress(), Database.of_server(placement.storage) if placement.storage else None
        executor: Executor | None = None

        def look() -> Activity:
            workers = executor.workers() if executor else []
            return Activity("running", progress.share_done, progress.seconds_left, workers)

        cleanup.enter_context(reporting_activity(folder, look))
        cleanup.enter_context(_leaving_results(runs))
        executor = cleanup.enter_context(open_executor(runs, placement, cells, progress))
        runs.change_folder(address=server and server.address)
        runner = Runner(runs, executor, keeps_weights=placement.keep_weights)
        for cell in cells:
            runner.register(cell)
        yield Job(folder, runner, server, f"{job_name(runs)}: " if server else "", has_own_cells, placement.cache_dir)
    for corpus in {cell.corpus.folder: cell.corpus for cell in cells if isinstance(cell, GptCell)}.values():
        progress.notify(f"{corpus.name}: {' '.join(corpus.notes)}")
