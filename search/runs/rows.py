"""What the ledger holds. Each `Row` class is a table, whose first `N_KEYS` fields are its primary key."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from dropout_decay.base.files import content_hash
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.formula.frozen import CorpusRecord, Look
from dropout_decay.schedules.schedule import Stage

# What a run was for. A search's leaders are run again to "confirm" them, and a joint search has a static
# "control". A holdout's "selection" runs tune its controls. "claim" runs test what was chosen.
Role = Literal["run", "search", "confirm", "control", "selection", "claim"]


@dataclass(frozen=True)
class Row:
    N_KEYS: ClassVar[int] = 1


@dataclass(frozen=True)
class FolderRow(Row):
    """The one row of what the folder must keep to."""

    key: int = 1
    id: str = ""
    engine: dict[str, Any] | None = None
    checked_with_torch: str | None = None
    search: dict[str, Any] = field(default_factory=dict)
    """What its trials depend on."""
    address: str | None = None
    """Of the server that has its studies."""


@dataclass(frozen=True)
class CorpusRow(Row):
    fingerprint: str
    record: CorpusRecord


@dataclass(frozen=True)
class CellRow(Row):
    key: str
    name: str
    corpus: str
    corpus_fingerprint: str
    corpus_identity: str | None
    bits_per_byte_per_nat: float | None
    model: str
    stages: tuple[Stage, ...]
    protocol_fingerprint: str
    protocol: Protocol | None = None
    """None for a cell that a user's own function trains."""
    corpus_notes: list[str] | None = None
    """None for that too, and for tokens of cache version 1."""


@dataclass(frozen=True)
class RunRow(Row):
    id: str
    schedule: dict[str, Any]
    seed: int
    losses: Losses
    diverged: bool

    @classmethod
    def of(cls, key: str, run: Run, losses: Losses) -> Self:
        return cls(key, run.schedule.definition(), run.seed, losses, math.inf in (*losses.val, losses.claim))


@dataclass(frozen=True)
class LabelRow(Row):
    """A run was asked for. One run has as many labels as it has had roles and names."""

    N_KEYS = 3
    run: str
    role: Role
    name: str
    cell: str


@dataclass(frozen=True)
class SearchRow(Row):
    name: str
    cells: list[str]
    is_control: bool
    seconds: float = 0.0
    last_batch_seconds: float = 0.0
    winner: int | None = None
    """None until the leaders of all its trials have run again."""
    confirmed_loss: float | None = None
    notes: list[str] = field(default_factory=list)
    """On its winner."""


@dataclass(frozen=True)
class TrialRow(Row):
    N_KEYS = 2
    search: str
    number: int
    runs: list[list[str]]
    """By cell and seed. A pruned trial has none."""
    losses: list[float]
    """Their mean, by stage."""
    optuna: dict[str, Any] | None
    """Its `params`, `user_attrs` and `system_attrs`. Version 1 kept those in Optuna's storage alone."""


@dataclass(frozen=True)
class Comparison:
    """`gain` is the control's final loss less the candidate's, in nats, with its 95% interval."""

    corpus: str
    model: str
    control: str
    control_dropout: tuple[float, ...]
    control_loss: float
    loss: float
    gain: float
    low: float
    high: float
    wins: int
    seeds: int
    gain_bits_per_byte: float
    verdict: str
    is_holdout: bool
    candidate: str
    cell: str
    attempt: int = 1
    """Counts the sets of seeds on which this or a related candidate has been tested on this corpus."""
    seeds_needed: int | None = None
    """If there are too few: how many in all would settle it, if the gain and its spread stay as they are."""
    is_head_to_head: bool = False
    """Whether the control is another candidate."""


@dataclass(frozen=True)
class Novelty:
    """None where the formula's record is too thin to tell."""

    corpus_is_new: bool | None
    model_is_new: bool | None
    is_holdout: bool
    """Only for a corpus known to share nothing with the calibration's."""
    description: str


@dataclass(frozen=True)
class ClaimRow(Row):
    """A candidate against its controls in one cell, on one set of seeds."""

    id: str
    cell: str
    candidate_key: str
    seeds: list[int]
    runs: dict[str, list[str]]
    """By name and seed, the candidate's first."""
    comparisons: list[Comparison]
    novelty: Novelty | None = None
    """None for a joint search's winner, which is tested on the corpus that it searched."""
    selection_runs: list[str] = field(default_factory=list)
    formula: dict[str, Any] | None = None
    margin_per_sd: float | None = None
    least_gain: float = 0.0
    bits_per_byte_per_nat: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LookRow(Row):
    id: str
    look: Look

    @classmethod
    def of(cls, look: Look) -> Self:
        return cls(content_hash(look.model_dump(exclude={"attempt"}))[:32], look)


@dataclass(frozen=True)
class RoundingRow(Row):
    """What a CPU's rounding depends on: the device's limits for a protocol, or a run's threads by stage."""

    key: str
    limits: dict[str, int] | None = None
    threads: list[int] | None = None


@dataclass(frozen=True)
class CommandRow(Row):
    command: str
    versions: dict[str, str]
    study: str | None = None
    """The text of the study file that it names."""
    notes: list[str] = field(default_factory=list)
    """Those that it printed."""
    last_run: float = 0.0


@dataclass(frozen=True)
class Failure(Row):
    N_KEYS = 3
    time: str
    subject: str
    cause: str


def search_name(cell_names: Sequence[str], *, is_control: bool) -> str:
    subject = cell_names[0] if len(cell_names) == 1 else f"all {len(cell_names)} cells"
    return f"{subject}, static control" if is_control else subject
