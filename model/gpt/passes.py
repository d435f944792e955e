"""The GPT's weights and its forward and backward passes, for every member of a stack at once.

The backward pass is written out rather than left to autograd, so that it can reuse buffers and call
fused kernels with no compiler.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dropout_decay.model.gpt.kernels.interface import SITES_PER_LAYER, Dropout, Kernels, Normed, Saved, Site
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

    def zeros(self) -> Weights:
        return Weights(*map(torch.zeros_like, self))

    def in_one_buffer(self) -> tuple[Weights, Tensor]:
        """A copy, and all of it as rows of the model's width, each of which belongs to one member."""
        buffer = torch.cat([kind.flatten() for kind in self])
        parts = torch.split(buffer, [kind.numel() for kind in self])
        return Weights(*map(Tensor.view_as, parts, self, strict=True)), buffer.view(-1, self.embed.shape[-1])

    def members_by_row(self) -> Tensor:
        """Of `in_one_buffer`."""
        _, members, _, width = self.embed.shape
        numbers = torch.arange(members, device=self.embed.device)
        return torch.cat([numbers.repeat_interleave(of[0, 0].numel() // width).repeat(len(of)) for of in self])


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


class _LayerTape(NamedTuple):
    before_attention: Normed
    attention: Saved
    mixed: Tensor
    before_mlp: Normed
    hidden: Tensor
    expansion: Tensor


class _Tape(NamedTuple):
    rows: Tensor
    embedded: Normed
    layers: list[_LayerTape]
    final: Normed


def _forward(kernels: Kernels, weights: Weights, inputs: Tensor, dropout: Dropout | None) -> tuple[Tensor, _Tape]:
    def site(number: int) -> Site | None:
        return None if dropout is None else Site(dropout, number)

    _, members, vocab, width = weights.embed.shape
    rows = (inputs + vocab * torch.arange(members, device=inputs.device)[:, None]).flatten()
    vectors = weights.embed.view(-1, width).index_select(0, rows).view(members, -1, width)
    embedded = kernels.add_norm(torch.zeros_like(vectors), vectors, None)
    stream = torch.zeros_like(vectors)
    normed = kernels.add_norm(stream, embedded.values, site(0))
    layers = []
    for layer in range(len(weights.qkv)):
        first_site = 1 + SITES_PER_LAYER * layer
        mixed, attention = kernels.attend(torch.bmm(normed.values, weights.qkv[layer]), site(first_site))
        before_mlp = kernels.add_norm(stream, torch.bmm(mixed, weights.out[layer]), site(first_site + 1))
        hidden, expansion = kernels.expand(before_mlp.values, weights.up[layer])
        if dropout is not None:
            layers.append(_LayerTape(normed, attention, mixed, before_mlp, hidden, expansion))
        normed = kernels.add_norm(stream, torch.bmm(hidden, weights.down[layer]), site(first_site + 2))
    return torch.bmm(normed.values, weights.head[0]), _Tape(rows, embedded, layers, normed)


def _inputs_and_targets(windows: Tensor) -> tuple[Tensor, Tensor]:
    return windows[..., :-1].flatten(1), windows[..., 1:].flatten(1).contiguous()


def predict(kernels: Kernels, weights: Weights, inputs: Tensor) -> Tensor:
    """The logits before their cap, without dropout, for `inputs` of [members, batch × block] tokens."""
    return _forward(kernels, weights, inputs, None)[0]


def mean_losses(kernels: Kernels, weights: Weights, windows: Tensor) -> Tensor:
    """Each member's loss, without dropout, on `windows` of [members, batch, block + 1] tokens."""
    inputs, targets = _inputs_and_targets(windows)
    return kernels.losses(predict(kernels, weights, inputs), targets).mean(1)


def write_gradients(kernels: Kernels, weights: Weights, windows: Tensor, dropout: Dropout, grads: Weights) -> None:
    """Overwrite `grads` with the gradient of each member's training loss."""
    inputs, targets = _inputs_and_targets(windows)
    logits, tape = _forward(kernels, weights, inputs, dropout)
    d_logits = kernels.losses_backward(logits, targets)
    kernels.long_product(tape.final.values.mT, d_logits, out=grads.head[0])
    normed, d_normed = tape.final, kernels.long_product(d_logits, weights.head[0].mT)
    del logits, d_logits
    d_stream = torch.zeros_like(d_normed, dtype=torch.float32)
    for layer in reversed(range(len(weights.qkv))):
        first_site = 1 + SITES_PER_LAYER * layer
        saved = tape.layers.pop()

        d_branch = kernels.add_norm_backward(d_stream, d_normed, normed, Site(dropout, first_site + 2))
        kernels.long_product(saved.hidden.mT, d_branch, out=grads.down[layer])
        d_expanded = kernels.expand_backward(d_branch, weights.down[layer], saved.expansion)
        kernels.long_product(saved.before_mlp.values.mT, d_expanded, out=grads.up[layer])
        normed, d_normed = saved.before_mlp, torch.bmm(d_expanded, weights.up[layer].mT)

        d_branch = kernels.add_norm_backward(d_stream, d_normed, normed, Site(dropout, first_site + 1))
        kernels.long_product(saved.mixed.mT, d_branch, out=grads.out[layer])
        d_mixed = torch.bmm(d_branch, weights.out[layer].mT)
        d_qkv = kernels.attend_backward(d_mixed, saved.attention, Site(dropout, first_site))
        kernels.long_product(saved.before_attention.values.mT, d_qkv, out=grads.qkv[layer])
        normed, d_normed = saved.before_attention, torch.bmm(d_qkv, weights.qkv[layer].mT)

    d_embedded = kernels.add_norm_backward(d_stream, d_normed, normed, Site(dropout, 0))
    kernels.add_norm_backward(d_stream.zero_(), d_embedded, tape.embedded, None)
    grads.embed.zero_().flatten(0, 2).index_add_(0, tape.rows, d_stream.flatten(0, 1))
