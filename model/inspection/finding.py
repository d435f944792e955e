"""From the paths that a user gives to one or two files of kept weights."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from dropout_decay.model.inspection.text import printable
from dropout_decay.model.kept import SUFFIX, WEIGHTS_FOLDER
from dropout_decay.schedules.errors import InputError

MOST_RUNS = 2
_MOST_LISTED = 40


def _files_at(path: Path) -> list[Path]:
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise InputError(
            f"There is no run at {printable(str(path))[:200]}. Give the text first, in quotes, "
            "and then one or two weights files or folders."
        ) from error
    if not path.is_dir():
        if path.suffix.lower() != SUFFIX:
            raise InputError(f"{path} is not a run. Give a {SUFFIX} file from --keep-weights, or its folder.")
        return [path]
    folder = path / WEIGHTS_FOLDER if (path / WEIGHTS_FOLDER).is_dir() else path
    search = folder.rglob if WEIGHTS_FOLDER in folder.resolve().parts else folder.glob
    # A hidden file is one that is still being written.
    if files := sorted(file for file in search(f"*{SUFFIX}") if not file.name.startswith(".")):
        return files
    raise InputError(
        f"{path} holds no kept weights. Repeat its `run` or `holdout` with --keep-weights. After `calibrate`, use "
        "`holdout DIR --study DIR/study.resolved.toml --output-dir DIR --keep-weights`."
    )


def find_runs(paths: Sequence[Path]) -> list[Path]:
    files = [file for path in paths for file in _files_at(path)]
    if not files:
        raise InputError("No run was given. Give one or two weights files or folders.")
    if len(files) > MOST_RUNS:
        listing = "".join(f"\n  {printable(shlex.quote(str(file)))}" for file in files[:_MOST_LISTED])
        rest = f"\n  and {len(files) - _MOST_LISTED} more" if len(files) > _MOST_LISTED else ""
        raise InputError(f"That is {len(files)} runs. Choose one, or two to see side by side, by path:{listing}{rest}")
    return files
