"""`cache`: what the cache folder holds, and trimming its checkpoints."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import GIB
from dropout_decay.data.corpus import cache_folder
from dropout_decay.data.tokens.store import MANIFEST_NAME
from dropout_decay.search.runs.cache_space import evict, stages_folder
from dropout_decay.studies.displayable import Displayable


@dataclass(frozen=True)
class CachePart:
    kind: str
    """"checkpoints", "losses", "tokens", "documents" or "downloads"."""
    folder: Path
    files: int
    bytes: int


@dataclass(frozen=True)
class CacheReport(Displayable):
    parts: list[CachePart]
    bytes_freed: int
    cache_dir: Path


def _measure(kind: str, folder: Path) -> CachePart:
    sizes = []
    for path in folder.rglob("*"):
        with suppress(OSError):  # a job may be evicting
            sizes += [path.stat().st_size] if path.is_file() else []
    return CachePart(kind, folder, len(sizes), sum(sizes))


def survey_cache(cache_dir: Path | None, trim_gib: float | None) -> CacheReport:
    root, stages = cache_folder(cache_dir), stages_folder(cache_dir)
    if cache_dir and not root.is_dir():
        raise InputError(f"{root} is not a folder. Check --cache-dir.")
    if trim_gib is not None and not 0 <= trim_gib < math.inf:
        raise InputError(f"--trim is the GiB of checkpoints to keep, 0 or more, not {trim_gib}.")
    freed = 0 if trim_gib is None else evict(stages, math.inf) - evict(stages, trim_gib * GIB)
    parts = [_measure(kind, stages / kind) for kind in ("checkpoints", "losses")]
    parts += [_measure("tokens", manifest.parent) for manifest in sorted(root.glob(f"*/{MANIFEST_NAME}"))]
    parts += [_measure(kind, root / kind) for kind in ("documents", "downloads") if (root / kind).is_dir()]
    return CacheReport(parts, freed, root)
