"""What a set of kernels must do. Tensors lead with the member axis M; N is batch × block."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dropout_decay.model.protocol import Protocol
from dropout_decay.model.randomness import Keys
from dropout_decay.schedules.knobs import SITES

NORM_EPSILON = 1e-6
LOGIT_CAP = 15.0
ROTARY_BASE = 10_000
ADAM_BETAS = (0.9, 0.95)
ADAM_EPSILON = 1e-8
# Noise has 16 bits, so a rate acts as the nearest multiple of 1/65536.
NOISE_LEVELS = 2**16
SITES_PER_LAYER = 3

Saved = tuple[Tensor, ...]


@dataclass(frozen=True)
class Dropout:
    """One step's dropout. The keys are on the host for generators, and on the device for captured graphs."""

    rates: Tensor  # [kinds of site, M], in the order of `SITES`
    keys: Tensor  # [M], int64
    host_keys: Keys

    @cached_property
    def keep_rates(self) -> Tensor:
        """[kinds of site, M, 1, 1], once for all the step's sites, like `thresholds`."""
        return (1 - self.rates)[..., None, None]

    @cached_property
    def thresholds(self) -> Tensor:
        """Noise below them drops its element."""
        return ((self.rates - 0.5) * NOISE_LEVELS)[..., None, None]


class Site(NamedTuple):
    """A place where dropout applies: 0 is the embedding, and then each layer's attention and two branches."""

    dropout: Dropout
    number: int

    @property
    def kind(self) -> int:
        """Its place in `SITES`."""
        name = "embedding" if self.number == 0 else "attention" if self.number % SITES_PER_LAYER == 1 else "residual"
        return SITES.index(name)

    @property
    def rates(self) -> Tensor:
        return self.dropout.rates[self.kind]

    @property
    def keep_rates(self) -> Tensor:
        return self.dropout.keep_rates[self.kind]


class Normed(NamedTuple):
    values: Tensor  # [M, N, width], in the working precision
    scale: Tensor  # [M, N, 1], the reciprocal root mean square


class Update(NamedTuple):
    """AdamW's factors for one step, each [M]."""

    clip: Tensor
    shrink: Tensor  # 1 − lr × weight decay
    step_size: Tensor  # lr, over the first moment's bias correction
    root_correction: Tensor  # the root of the second moment's bias correction


def rotary_table(protocol: Protocol) -> Tensor:
    """Cosines and sines, [block, head size / 2, 2].

    The kernels pair neighbouring channels: the usual split into halves, with the weights' columns reordered.
    """
    half = protocol.shape.head_size // 2
    angles = torch.outer(torch.arange(protocol.block_size), ROTARY_BASE ** (-torch.arange(half) / half))
    return torch.stack([angles.cos(), angles.sin()], -1)


class Kernels(ABC):
    """Any argument that is an activation or a gradient may be overwritten."""

    # The output layer's columns are padded to a multiple of this.
    vocab_multiple = 1

    def __init__(self, protocol: Protocol, device: torch.device, dtype: torch.dtype) -> None:
        shape = protocol.shape
        self.heads, self.head_size, self.block = shape.heads, shape.head_size, protocol.block_size
        self.vocab, self.dtype = protocol.vocab_size, dtype
        self.rotations = rotary_table(protocol).to(device)

    def long_product(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        """`bmm`, where the sum runs over a step's tokens or the vocabulary."""
        return torch.bmm(left, right, out=out)

    @abstractmethod
    def add_norm(self, stream: Tensor, branch: Tensor, site: Site | None) -> Normed:
        """Add the dropped-out branch to the float32 stream, in place, and normalise the sum."""

    @abstractmethod
    def add_norm_backward(self, d_stream: Tensor, d_normed: Tensor, normed: Normed, site: Site | None) -> Tensor:
        """Add the norm's gradient to `d_stream`, in place, and return the branch's."""

    @abstractmethod
    def attend(self, qkv: Tensor, site: Site | None) -> tuple[Tensor, Saved]:
        """Causal attention with rotary positions and QK norm: [M, N, 3 × width] to [M, N, width]."""

    @abstractmethod
    def attend_backward(self, d_mixed: Tensor, saved: Saved, site: Site) -> Tensor:
        """The gradient of `qkv`."""

    @abstractmethod
    def expand(self, normed: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """relu(normed @ up)², and what its backward pass needs."""

    @abstractmethod
    def expand_backward(self, d_branch: Tensor, down: Tensor, saved: Tensor) -> Tensor:
        """The gradient of `normed @ up`, from that of the layer's output."""

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each token's cross-entropy under capped logits, [M, N]."""

    @abstractmethod
    def losses_backward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The gradient of each member's mean loss."""

    @abstractmethod
    def squared_norms(self, grad: Tensor) -> Tensor:
        """Each member's sum of squares, from [layers, M, rows, columns]."""

    @abstractmethod
    def adamw(
        self, master: Tensor, working: Tensor, mean: Tensor, square: Tensor, grad: Tensor, update: Update
    ) -> None:
        """Update one kind of weight, [layers, M, rows, columns]. `working` may be `master` itself."""
