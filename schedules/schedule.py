"""A schedule, and the facts about a stage from which one can be computed."""

from dataclasses import dataclass

from dropout_decay.schedules.errors import InputError


@dataclass(frozen=True)
class Stage:
    """One stage of a protocol. `sampled_tokens` is cumulative, counted at the stage's end."""

    params: int
    unique_tokens: int
    sampled_tokens: int
    number: int
    """From 1."""
    n_stages: int
    difficulty: float | None = None
    """Of the corpus, where there is one at hand."""


@dataclass(frozen=True)
class Schedule:
    """A named dropout rate for each stage."""

    name: str
    dropout: tuple[float, ...]

    def __post_init__(self) -> None:
        # Adding 0.0 turns -0.0 into 0.0, so that equal schedules are stored alike.
        object.__setattr__(self, "dropout", tuple(float(rate) + 0.0 for rate in self.dropout))
        for rate in self.dropout:
            if not 0 <= rate < 1:
                raise InputError(f"{self.name}: a dropout rate must be at least 0 and below 1, not {rate}.")

    @classmethod
    def static(cls, rate: float, n_stages: int) -> "Schedule":
        return cls(f"static_{rate:.10g}", (rate,) * n_stages)

    def check_stages(self, n_stages: int) -> None:
        if len(self.dropout) != n_stages:
            raise InputError(f"{self.name} has {len(self.dropout)} rates for {n_stages} stages. Give one for each cap.")

    @property
    def is_static(self) -> bool:
        return len(set(self.dropout)) == 1
