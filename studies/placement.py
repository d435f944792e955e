"""Where a job runs and keeps its files."""

import re
from pathlib import Path

from pydantic import Field

from dropout_decay.schedules.files import content_hash
from dropout_decay.schedules.record import Record


class Placement(Record):
    output_dir: Path | None = None
    cache_dir: Path | None = None
    cache_gib: float = Field(default=10.0, ge=0)
    device: str = "auto"
    precision: str = "auto"

    def folder(self, name: str, identity: object) -> Path:
        """By default each distinct job has a folder of its own, in which the same command resumes."""
        if self.output_dir is not None:
            return self.output_dir.expanduser()
        label = re.sub(r"[^\w-]+", "-", name)
        return Path("outputs") / f"{label}-{content_hash([identity, self.device, self.precision])[:6]}"
