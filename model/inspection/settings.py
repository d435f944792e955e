"""The options of sampling and probing. The command line reads these, so nothing here imports torch."""

from typing import Literal

from pydantic import Field

from dropout_decay.base.record import Record
from dropout_decay.model.protocol import Positive, Seed

MOST_SAMPLED_TOKENS = 10_000


class Sampling(Record):
    length: Positive = Field(default=40, le=MOST_SAMPLED_TOKENS)
    temperature: float = Field(default=1.0, ge=0, le=1000)
    top_k: Positive | None = None
    seed: Seed = 1


class Probing(Record):
    pooling: Literal["mean", "last"] = "mean"
    seed: Seed = 1
    text_column: str = "text"
    label_column: str = "label"
    group_column: str | None = None
    encoding: str = "utf-8-sig"
