"""Everything about a run but its corpus, schedule and seed, and the windows of tokens that its losses are taken on."""

import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_serializer, model_validator
lazy import numpy as np
lazy from numpy.typing import NDArray

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.base.record import Record, Whole
from dropout_decay.schedules.knobs import Step, applied_knobs
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.schedules.timeline import Timeline

_FIRST_FIELDS = (
    *("model", "stream_token_caps", "stage_steps", "batch_size", "block_size", "vocab_size", "val_tokens", "lr"),
    *("weight_decay", "grad_clip", "eval_batches", "train_eval_batches", "trace_eval_batches", "log_every"),
)
MOST_STAGES = 100
MOST_STEPS = 1_000_000
FEWEST_TOKEN_IDS = 257
LENGTHS = ("stage_steps", "epochs")

Positive = Annotated[Whole, Field(gt=0)]
Count = Annotated[Whole, Field(ge=0)]
# PyTorch's CPU generator reads 32 bits of a seed, so larger ones would repeat smaller ones.
Seed = Annotated[Whole, Field(ge=0, lt=2**32)]


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(seeds)) < len(seeds):
        raise ValueError(f"{list(seeds)} repeats a seed, which would count one run twice.")
    return seeds


Seeds = Annotated[tuple[Seed, ...], Field(min_length=1), AfterValidator(_distinct)]


class _Steps(Record):
    steps: tuple[Annotated[Positive, Field(le=MOST_STEPS)], ...] = Field(min_length=1, max_length=MOST_STAGES)


def _one_or_each(given: Any) -> int | tuple[int, ...]:
    """Stages of one length are stored as one number, however they were given."""
    try:
        steps = _Steps(steps=tuple(given) if isinstance(given, list | tuple) else (given,)).steps
    except InputError as error:
        raise ValueError(re.sub(r"steps( #1)?:? ", "", str(error))) from None
    return steps[0] if len(set(steps)) == 1 else steps


def unused_seeds(n_seeds: int, first: int, taken: Collection[int]) -> list[int]:
    return list(itertools.islice((seed for seed in itertools.count(first) if seed not in taken), n_seeds))


@dataclass(frozen=True)
class ModelShape:
    layers: int
    heads: int
    width: int
    name: str

    @classmethod
    def parse(cls, text: str) -> ModelShape:
        match = re.fullmatch(r"(?:([^=]+)=)?([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text.strip(), re.IGNORECASE)
        if not match:
            raise InputError(f"{text!r} is not a model. Write [NAME=]LAYERSxHEADSxWIDTH, such as 12x8x320.")
        layers, heads, width = map(int, match.groups()[1:])
        if width % (2 * heads):
            raise InputError(
                f"in {text!r}, {heads} heads do not divide the width {width} into an even size, which "
                f"rotary positions need. Use a width that is a multiple of {2 * heads}."
            )
        return cls(layers, heads, width, match[1] or f"{layers}x{heads}x{width}")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def __str__(self) -> str:
        return f"{self.layers}x{self.heads}x{self.width}"


class Protocol(Record):
    """Staged training on a growing or a fixed prefix. The defaults are the reference protocol."""

    model: str = Field(default="12x8x320", description="[NAME=]LAYERSxHEADSxWIDTH")
    stream_token_caps: tuple[Positive, ...] = Field(
        default=(250_000, 500_000, 1_000_000, 2_000_000, 4_000_000),
        min_length=1,
        max_length=MOST_STAGES,
        description="training tokens that each stage draws from",
    )
    stage_steps: Annotated[int | tuple[int, ...], BeforeValidator(_one_or_each)] = Field(
        default=1000, description="optimizer steps per stage: one number, or one for each stage"
    )
    epochs: float | None = Field(default=None, gt=0, description="in place of the steps: passes over the last cap")
    sampling: Literal["replacement", "epochs"] | None = Field(
        default=None, description="draw with replacement, or in shuffled epochs as --epochs does"
    )
    batch_size: Positive = Field(default=16, description="sequences per step")
    block_size: Positive = Field(default=128, description="tokens per sequence")
    vocab_size: int = Field(
        default=4096, ge=FEWEST_TOKEN_IDS, description="byte-level BPE vocabulary; with --tokenizer, its own"
    )
    val_tokens: Positive = Field(default=500_000, description="size of the validation split")
    lr: float = Field(default=3e-4, gt=0, description="AdamW learning rate")
    weight_decay: float = Field(default=0.1, ge=0, description="AdamW weight decay")
    grad_clip: float = Field(default=1.0, ge=0, description="largest gradient norm; 0 turns clipping off")
    eval_batches: Positive = Field(default=64, le=MOST_STEPS, description="validation batches after each stage")
    early_eval_batches: Positive | None = Field(
        default=None, description="fewer of them after the stages before the last, whose losses decide nothing"
    )
    train_eval_batches: Count = Field(default=32, le=MOST_STEPS, description="training-prefix batches after each stage")
    trace_eval_batches: Count = Field(default=8, le=MOST_STEPS, description="batches at each trace point")
    log_every: Count = Field(default=500, description="steps between trace points; 0 for none")

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**fields)
        if isinstance(given := fields.get("stage_steps"), list | tuple) and len(given) not in (1, self.n_stages):
            raise InputError(f"stage_steps takes one number, or one for each of {self.n_stages} stages, not {given}.")
        if self.epochs and "stage_steps" in fields:
            raise InputError("Give epochs or stage_steps, not both.")
        if self.epochs:
            steps = self.epochs * self.stream_token_caps[-1] / self.tokens_per_step / self.n_stages
            if not 0.5 < steps <= MOST_STEPS:
                raise InputError(
                    f"{self.epochs:g} epochs are {steps:.3g} steps a stage, and 1 to {MOST_STEPS:,} can be."
                )
            vars(self)["stage_steps"] = round(steps)

    @model_serializer(mode="wrap")
    def _as_given(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {
            name: value for name, value in dump(self).items() if name != ("stage_steps" if self.epochs else "epochs")
        }

    def replace(self, **changes: Any) -> Self:
        """Either way of giving the length of a run replaces the other."""
        kept = {
            name: of
            for name, of in self.model_dump().items()
            if not {name, *changes} >= set(LENGTHS) or name in changes
        }
        return type(self)(**kept | changes)

    @field_validator("model")
    @classmethod
    def _model_parses(cls, model: str) -> str:
        ModelShape.parse(model)
        return model

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        caps = self.stream_token_caps
        if any(later < earlier for earlier, later in pairwise(caps)):
            raise ValueError(f"stream_token_caps must rise from stage to stage, or stay equal, not {list(caps)}.")
        if caps[0] <= self.block_size:
            raise ValueError(f"the first cap ({caps[0]}) must exceed block_size ({self.block_size}).")
        if self.val_tokens // 2 <= self.block_size:
            raise ValueError(
                f"val_tokens ({self.val_tokens}) must be at least {2 * self.block_size + 2}, "
                "so that each half of the validation split holds a sequence."
            )
        return self

    @property
    def shape(self) -> ModelShape:
        return ModelShape.parse(self.model)

    @property
    def params(self) -> int:
        shape = self.shape
        return 12 * shape.layers * shape.width**2 + 2 * self.vocab_size * shape.width

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.block_size

    @property
    def n_stages(self) -> int:
        return len(self.stream_token_caps)

    @property
    def n_steps(self) -> int:
        return self.timeline.n_steps

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.stage_steps, self.n_stages)

    def steps_before(self, stage: int) -> int:
        return self.timeline.end(stage) - self.timeline.length(stage)

    @property
    def shuffles(self) -> bool:
        """Whether it draws in shuffled epochs."""
        return self.sampling == "epochs" if self.sampling else self.epochs is not None

    def traces(self, step: int) -> bool:
        """Whether a trace point is taken once `step` steps are done."""
        return bool(self.trace_eval_batches and self.log_every) and step % self.log_every == 0

    @property
    def n_eval_batches(self) -> int:
        """In a whole run: the stages', the trace's, and those of the claim."""
        n_points = self.n_steps // self.log_every if self.log_every else 0
        at_ends = sum(self.val_batches(stage) + self.train_eval_batches for stage in range(self.n_stages))
        return at_ends + 2 * n_points * self.trace_eval_batches + self.eval_batches

    def val_batches(self, stage: int) -> int:
        early = self.early_eval_batches if stage + 1 < self.n_stages else None
        return min(self.eval_batches, early or self.eval_batches)

    @property
    def stages(self) -> tuple[Stage, ...]:
        per_step, ends = self.tokens_per_step, self.timeline.end
        return tuple(
            Stage(self.params, cap, ends(number - 1) * per_step, number, self.n_stages, tokens_per_step=per_step)
            for number, cap in enumerate(self.stream_token_caps, 1)
        )

    def definition(self) -> dict[str, Any]:
        steps = self.stage_steps if isinstance(self.stage_steps, int) else list(self.stage_steps)
        fields = self.stable_fields(_FIRST_FIELDS, exclude=("epochs", "sampling")) | {"stage_steps": steps}
        return fields | ({"sampling": "epochs"} if self.shuffles else {})

    def knob_values(self, schedule: Schedule, stage: int) -> dict[str, NDArray[np.float64]]:
        """Each applied knob at each step of a stage. This is all that the trainer and the cache know of a schedule."""
        midpoints = np.arange(length := self.timeline.length(stage)) + 0.5
        steps = Step(stage, length, midpoints, (self.steps_before(stage) + midpoints) / self.n_steps)
        values = {of.name: of.at_step(schedule, steps, getattr(self, of.name, None)) for of in applied_knobs()}
        return {name: np.asarray(value) + np.zeros(length) for name, value in values.items()}

    @cached_property
    def fingerprint(self) -> str:
        """Leaves out the model's nickname, which changes no result."""
        return content_hash(self.definition() | {"model": str(self.shape)})


def spread_windows(protocol: Protocol, region: range, n_batches: int) -> NDArray[np.int64]:
    """[n_batches, batch size] starts of windows spread evenly across `region`, and wholly inside it."""
    last = region.stop - protocol.block_size - 1
    starts = np.linspace(region.start, last, n_batches * protocol.batch_size).astype(np.int64)
    return starts.reshape(n_batches, protocol.batch_size)


def selection_half(protocol: Protocol) -> range:
    """The validation tokens on which anything may be chosen."""
    return range(protocol.val_tokens // 2)


def claim_half(protocol: Protocol) -> range:
    """The validation tokens kept for a holdout's claim."""
    return range(protocol.val_tokens // 2, protocol.val_tokens)
