"""Each command as a function.

`**settings` are the command's flags, spelled with underscores: `stage_steps=100`, `device="cpu"`. They are
laid over the study, which is a preset's name, a TOML file or a `Study`. Heavy imports wait until they are
needed, so that the commands that do not train answer at once.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

lazy import optuna

from dropout_decay.base.errors import InputError
from dropout_decay.model.protocol import LENGTHS
from dropout_decay.schedules.formula.frozen import load_formula
from dropout_decay.studies.commands.schedule import ScheduleReport, rates_for
from dropout_decay.studies.config.overrides import Command, Resolved, StudySource, resolve
from dropout_decay.studies.config.placement import check_own_cells
lazy from dropout_decay.search.fit.sweeps import TableLayout
lazy from dropout_decay.search.runs.own_cell import OwnCell
lazy from dropout_decay.studies import frames
lazy from dropout_decay.studies.claims.candidates import load_candidates
lazy from dropout_decay.studies.commands.cache import CacheReport, survey_cache
lazy from dropout_decay.studies.commands.calibrate import CalibrationReport, run_calibration
lazy from dropout_decay.studies.commands.dashboard import serve
lazy from dropout_decay.studies.commands.doctor import Diagnosis, diagnose
lazy from dropout_decay.studies.commands.fit import FitReport, run_fit
lazy from dropout_decay.studies.commands.holdout import HoldoutReport, run_holdout
lazy from dropout_decay.studies.commands.prepare import PrepareReport, prepare_corpus
lazy from dropout_decay.studies.commands.report import ReportFiles, write_report
lazy from dropout_decay.studies.commands.run import RunReport, run_experiment
lazy from dropout_decay.studies.commands.search import SearchReport, search_cells
lazy from dropout_decay.studies.commands.status import Status, read_status
lazy from dropout_decay.studies.commands.worker import WorkerReport, join
lazy from dropout_decay.studies.dry_run import Estimate, estimate
lazy from dropout_decay.studies.frames import Results


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Path) else list(given)


def _resolve(
    command: Command, study: StudySource | None, settings: dict[str, Any], *own_cells: Sequence[OwnCell] | None
) -> Resolved:
    resolved = resolve(command, study, **settings)
    if any(cells is not None for cells in own_cells):
        check_own_cells([cells or () for cells in own_cells], settings)
    return resolved


def resolve_search(
    command: Command, study: StudySource | None, settings: dict[str, Any], *own_cells: Sequence[OwnCell] | None
) -> Resolved:
    """`sampler` and `pruner` may be names or Optuna's objects."""
    given = {name: of for name in ("sampler", "pruner") if not isinstance(of := settings.get(name), str | None)}
    flags = {name: of for name, of in settings.items() if name not in (*given, "pruner", "callbacks")}
    resolved, callbacks = _resolve(command, study, flags, *own_cells), settings.get("callbacks") or ()
    for name, kind in {"sampler": optuna.samplers.BaseSampler, "pruner": optuna.pruners.BasePruner}.items():
        if name in given and not isinstance(given[name], kind):
            raise InputError(f"{name} is a name, or an instance of Optuna's {kind.__name__}, not {given[name]!r}.")
    if not (isinstance(callbacks, Iterable) and all(map(callable, callbacks := list(callbacks)))):
        raise InputError(f"callbacks is a list of functions of a study and a trial, not {callbacks!r}.")
    if "sampler" in given and flags.get("seed") is not None:
        raise InputError("seed is for the samplers that are given by name. Give yours its own, as TPESampler(seed=1).")
    search = resolved.study.search
    if isinstance(given.get("pruner"), optuna.pruners.NopPruner):
        search = search.replace(pruner="none")
        del given["pruner"]
    elif isinstance(settings.get("pruner"), str):
        search = search.replace(pruner=settings["pruner"])
    search = search.using(given.get("sampler"), given.get("pruner"), list(callbacks))
    _ = search.objects
    if search.pruner != "none" and own_cells[0] and not all(cell.trains_by_stage for cell in own_cells[0]):
        raise InputError(
            "A pruner cannot stop a function that trains a whole run. Leave it out, or train one stage at a time."
        )
    return resolved._replace(study=resolved.study.replace(search=search))


def calibrate(
    study: StudySource | None = None,
    *,
    cells: Sequence[OwnCell] | None = None,
    holdout_cells: Sequence[OwnCell] | None = None,
    **settings: Any,
) -> CalibrationReport:
    """Search every cell, fit and freeze a formula, and hold it out. Cells of your own replace the study's.

    It takes Optuna's objects as `run_search` does.
    """
    resolved = resolve_search("calibrate", study, settings, cells, holdout_cells)
    return run_calibration(*resolved, cells, holdout_cells or ())


def run_search(
    study: StudySource | None = None, *, cells: Sequence[OwnCell] | None = None, **settings: Any
) -> SearchReport:
    """The `search` command: the Optuna studies alone. (`dropout_decay.search` is a package.)

    `sampler` and `pruner` may be Optuna's objects, and `callbacks` are those of `optuna.Study.optimize`.
    """
    resolved = resolve_search("search", study, settings, cells)
    return search_cells(*resolved, cells)


def fit(
    sources: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    encoding: str = "utf-8-sig",
    forms: Sequence[Sequence[str]] | None = None,
    knobs: Sequence[str] | None = None,
    columns: Any = (),
    sizes: Any = (),
) -> FitReport:
    """Regress a formula on output folders or results tables, and freeze it at `out`."""
    paths = [Path(source).expanduser() for source in _listed(sources)]
    return run_fit(
        paths, Path(out).expanduser(), TableLayout(encoding=encoding, columns=columns, sizes=sizes), forms, knobs
    )


def holdout(
    formula: Any, study: StudySource | None = None, *, cells: Sequence[OwnCell] | None = None, **settings: Any
) -> HoldoutReport:
    """Compare a candidate, or a list of them, with tuned controls: on each corpus and model, or in cells of your own.

    A candidate is a formula, a search's output folder, the name of one of the study's schedules, a `Schedule` or a
    list of rates.
    """
    resolved = _resolve("holdout", study, settings, cells)
    candidates = load_candidates(formula, resolved.study)
    return run_holdout(candidates, *resolved, cells)


def run(study: StudySource | None = None, **settings: Any) -> RunReport:
    """Train given schedules, for each model and seed."""
    resolved = resolve("run", study, **settings)
    return run_experiment(*resolved)


def dry_run(
    command: Command,
    study: StudySource | None = None,
    *,
    formula: Any = None,
    **settings: Any,
) -> Estimate:
    """The runs that a command would train, with their time and memory as measured on a few steps."""
    if (command == "holdout") != (formula is not None):
        raise InputError("A holdout takes a formula, and the other commands do not.")
    resolved = resolve(command, study, **settings)
    return estimate(command, *resolved, [] if formula is None else load_candidates(formula, resolved.study))


def schedule(
    formula: str | Path,
    study: StudySource | None = None,
    *,
    params: float | None = None,
    sampled_tokens: Any = None,
    **settings: Any,
) -> ScheduleReport:
    """A formula's settings for a protocol, or for a model of `params`. It trains nothing, and imports no torch."""
    for ours, theirs, given in (
        ("models", "params", params),
        *((of, "sampled_tokens", sampled_tokens) for of in LENGTHS),
    ):
        if settings.get(ours) is not None and given is not None:
            raise InputError(f"Give {ours} or {theirs}, not both.")
    return rates_for(load_formula(formula), *resolve("run", study, **settings), params, sampled_tokens)


def prepare(study: StudySource | None = None, *, allow_short_corpus: bool = False, **settings: Any) -> PrepareReport:
    """Build a token cache."""
    return prepare_corpus(*resolve("run", study, **settings), allow_short_corpus)


def worker(output_dir: str | Path | None = None, **settings: Any) -> WorkerReport:
    """Train a job's runs until it ends."""
    return join(output_dir, **settings)


def cache(*, cache_dir: str | Path | None = None, trim: float | None = None) -> CacheReport:
    """What the cache folder holds, after evicting checkpoints down to `trim` GiB."""
    return survey_cache(Path(cache_dir) if cache_dir else None, trim)


def report(output_dir: str | Path, *, export: Sequence[str] | str = ()) -> ReportFiles:
    """Write `report.html` for an output folder, finished or not, and its figures and tables in `export`'s formats."""
    return write_report(Path(output_dir).expanduser(), _listed(export))


def load_results(output_dir: str | Path) -> Results:
    """An output folder as pandas frames."""
    return frames.load_results(Path(output_dir).expanduser())


def status(output_dir: str | Path) -> Status:
    """What an output folder holds so far."""
    return read_status(Path(output_dir).expanduser())


def dashboard(output_dir: str | Path, *, port: int = 8080, storage: str | None = None) -> None:
    """Serve optuna-dashboard on loopback until interrupted. Port 0 takes any free one."""
    serve(Path(output_dir).expanduser(), port, storage)


def doctor(*, device: str = "auto", precision: str = "auto") -> Diagnosis:
    """Check a device against the CPU, and time it beside a plain loop."""
    return diagnose(device, precision)
