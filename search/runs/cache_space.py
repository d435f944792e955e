"""Where the stage cache lies, and keeping its checkpoints within a budget."""

import os
from contextlib import suppress
from pathlib import Path

from dropout_decay.data.corpus import cache_folder

# Each version has a folder of its own.
FORMAT_VERSION = 1


def stages_folder(cache_dir: Path | None) -> Path:
    return cache_folder(cache_dir) / "stages" / f"v{FORMAT_VERSION}"


def evict(folder: Path, most_bytes: float) -> int:
    """Delete the checkpoints that were used longest ago, until the rest fit. Returns their bytes."""
    files = []
    with suppress(OSError), os.scandir(folder / "checkpoints") as entries:
        for entry in entries:
            with suppress(OSError):  # another job may be evicting too
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if total <= most_bytes:
            break
        with suppress(OSError):
            Path(path).unlink(missing_ok=True)
            total -= size
    return total
