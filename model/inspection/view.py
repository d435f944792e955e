"""What every result of an inspection has: its runs, and one set of tables for terminals and notebooks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
lazy import pandas as pd

from dropout_decay.model.inspection.text import printable
from dropout_decay.model.kept import KeptModel

LETTERS = "AB"
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
)


@dataclass(frozen=True)
class Origin:
    """Which run a result came from."""

    path: Path
    schedule: str
    dropout: tuple[float, ...]
    seed: int
    model: str
    corpus: str
    val_loss: float

    @classmethod
    def of(cls, kept: KeptModel) -> Origin:
        schedule, shape = kept.run.schedule, str(kept.protocol.shape)
        return cls(
            kept.path, schedule.name, schedule.dropout, kept.run.seed, shape, kept.corpus_name, kept.losses.final
        )

    def __str__(self) -> str:
        rates = " ".join(f"{rate:.3g}" for rate in (self.dropout if len(set(self.dropout)) > 1 else self.dropout[:1]))
        return printable(
            f"{self.schedule} (dropout {rates}), seed {self.seed}, {self.model} on {self.corpus}, "
            f"validation loss {self.val_loss:.4f}"
        )


@dataclass(frozen=True)
class OfRun(ABC):
    origin: Origin

    @abstractmethod
    def records(self) -> list[dict[str, Any]]:
        """Its rows in the frame."""


class Section(NamedTuple):
    """A caption, and then a table or a passage. All of it is safe to print."""

    caption: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    passage: str = ""


@dataclass(frozen=True)
class View[Result: OfRun](ABC):
    runs: list[Result]
    notes: list[str]

    @abstractmethod
    def findings(self) -> list[Section]: ...

    @property
    def lettered(self) -> list[tuple[str, Result]]:
        return list(zip(LETTERS, self.runs, strict=False))

    def sections(self) -> list[Section]:
        return [
            Section("\n".join(f"{letter}: {run.origin}" for letter, run in self.lettered)),
            *self.findings(),
            *(Section(f"Note: {printable(note)}") for note in self.notes),
        ]

    def frame(self) -> pd.DataFrame:
        """A row for each run and each of its tokens, heads or layers."""
        return pd.DataFrame(
            {"run": letter, "schedule": run.origin.schedule, "seed": run.origin.seed, **record}
            for letter, run in self.lettered
            for record in run.records()
        )

    def _repr_html_(self) -> str:
        return TEMPLATES.get_template("sections.html").render(sections=self.sections())


def figure(value: float, form: str = ".2f") -> str:
    return "-" if math.isnan(value) else format(value, form)
