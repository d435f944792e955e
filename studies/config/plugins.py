"""`--plugin`: Python files that register a user's families and terms before a command runs."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from dropout_decay.base.errors import InputError

# For the command that a report gives to make its results again.
loaded_plugins: list[str] = []


def plugin_flags() -> list[str]:
    return [word for plugin in loaded_plugins for word in ("--plugin", plugin)]


def load_plugins(files: Iterable[str]) -> None:
    for file in files:
        path = Path(file).expanduser()
        spec = importlib.util.spec_from_file_location(f"dropout_decay_plugin_{len(loaded_plugins)}", path)
        if not (path.is_file() and spec and spec.loader):
            raise InputError(f"--plugin takes a Python file, and {file} is not one.")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        loaded_plugins.append(file)
