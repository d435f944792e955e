"""The weights of a stack, and their GPT-2 initialisation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dropout_decay.model.protocol import Protocol

INITIAL_STD = 0.02


class Weights(NamedTuple):
    """Each is [layers, members, inputs, outputs]; the embedding and the head have one layer."""

    embed: Tensor
    qkv: Tensor
    out: Tensor
    up: Tensor
    down: Tensor
    head: Tensor

    def zeros(self) -> "Weights":
        return Weights(*map(torch.zeros_like, self))


def _draw(protocol: Protocol, seed: int, vocab_multiple: int) -> Weights:
    # On the CPU, so that a seed gives the same weights on every device.
    generator = torch.Generator().manual_seed(seed)
    layers, width, vocab = protocol.shape.layers, protocol.shape.width, protocol.vocab_size
    residual_std = INITIAL_STD / (2 * layers) ** 0.5

    def normal(*shape: int, std: float = INITIAL_STD) -> Tensor:
        return torch.empty(shape).normal_(std=std, generator=generator)

    return Weights(
        embed=normal(1, vocab, width),
        qkv=normal(layers, width, 3 * width),
        out=normal(layers, width, width, std=residual_std),
        up=normal(layers, width, 4 * width),
        down=normal(layers, 4 * width, width, std=residual_std),
        head=F.pad(normal(1, width, vocab), (0, -vocab % vocab_multiple)),
    )


def initial_weights(protocol: Protocol, seeds: Sequence[int], device: torch.device, vocab_multiple: int = 1) -> Weights:
    drawn = {seed: [kind.to(device) for kind in _draw(protocol, seed, vocab_multiple)] for seed in set(seeds)}
    return Weights(*(torch.stack(kind, 1) for kind in zip(*(drawn[seed] for seed in seeds), strict=True)))
