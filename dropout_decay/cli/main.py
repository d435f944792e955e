"""The entry point."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dropout_decay import api
from dropout_decay.base.errors import InputError
from dropout_decay.base.signals import Terminated, leaving_on_sigterm
from dropout_decay.cli import display, inspecting
from dropout_decay.cli.arguments import parse_arguments
from dropout_decay.studies.config.overrides import resolve
from dropout_decay.studies.config.plugins import load_plugins
from dropout_decay.studies.displayable import to_json

_COMMANDS: dict[str, tuple[Callable[..., Any], Callable[[Any], None]]] = {
    "calibrate": (api.calibrate, display.calibration),
    "search": (api.run_search, display.search),
    "fit": (api.fit, display.fit),
    "holdout": (api.holdout, display.holdout),
    "run": (api.run, display.run),
    "schedule": (api.schedule, display.schedule),
    "prepare": (api.prepare, display.prepare),
    "status": (api.status, display.status),
    "report": (api.report, display.report),
    "worker": (api.worker, display.worker),
    "cache": (api.cache, display.cache),
    "dashboard": (api.dashboard, lambda _: None),
    "doctor": (api.doctor, display.doctor),
}


def _execute(command: Any, flags: dict[str, Any]) -> int:
    if command == "inspect":
        inspecting.execute(flags)
        return 0
    load_plugins(flags.pop("plugin", ()))
    as_json = flags.pop("json", False)
    flags.pop("mode", None)
    if flags.pop("print_toml", False):
        if as_json:
            raise InputError("--print-toml prints TOML. Leave --json out.")
        flags.pop("formula", None)
        print(resolve(command, flags.pop("study", None), **flags).study.to_toml(), end="")
        return 0
    function, show = _COMMANDS[command]
    if flags.pop("dry_run", False):
        function, show, flags = api.dry_run, display.estimate, {"command": command, **flags}
    report = function(**flags)
    if as_json:
        print(to_json(report))
    else:
        show(report)
    return 1 if command == "doctor" and not report.passed else 0


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as JSON and TOML must be, whatever the locale
    if argv is None:  # this is the whole process, which need not search PyTorch's objects for garbage as it ends
        atexit.register(gc.freeze)
    command = None
    try:
        flags = parse_arguments(argv)
        command = flags.pop("command")
        with leaving_on_sigterm():
            return _execute(command, flags)
    except InputError as mistake:
        print(f"dropout-decay: error: {mistake}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt as interruption:
        if command == "dashboard":
            return 0
        print("dropout-decay: interrupted. Finished stages are kept; the same command resumes.", file=sys.stderr)
        return 143 if isinstance(interruption, Terminated) else 130
