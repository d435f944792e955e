"""The versions that a result was made with."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

_PACKAGES = ("dropout-decay", "torch", "triton", "optuna", "numpy", "scipy", "pandas", "tokenizers")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):  # Triton is optional, and a bare checkout has no metadata
            found[package] = version(package)
    return found
