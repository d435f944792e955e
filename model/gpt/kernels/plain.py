"""The kernels as eager PyTorch, for the CPU, MPS, and GPUs that the Triton kernels do not serve.

They write in place wherever they can, but only to contiguous tensors, as MPS requires.
Dropout noise is uniform over the int16 range, and is drawn from a key and a site.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dropout_decay.model.gpt.kernels.interface import (
    ADAM_BETAS,
    ADAM_EPSILON,
    LOGIT_CAP,
    NOISE_LEVELS,
    NORM_EPSILON,
    Kernels,
    Normed,
    Saved,
    Site,
    Update,
)
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.randomness import derive

NoiseSource = Callable[[int, int, tuple[int, int], torch.device], Tensor]


def host_noise(key: int, site: int, shape: tuple[int, int], device: torch.device) -> Tensor:
    """Four values from each 64 random bits, many times cheaper on a CPU than `torch.rand`."""
    count = math.prod(shape)
    bits = np.random.SFC64((key, site)).random_raw(-(-count // 4))
    return torch.from_numpy(bits.view(np.int16)[:count]).view(shape).to(device)


def device_noise(key: int, site: int, shape: tuple[int, int], device: torch.device) -> Tensor:
    """From a freshly seeded generator: MPS can neither restore one's state nor shift integers reliably."""
    seed = int(derive(np.array([key], dtype=np.uint64), site)[0])
    generator = torch.Generator(device).manual_seed(seed)
    noise = torch.empty(shape, device=device)
    return noise.uniform_(-NOISE_LEVELS / 2, NOISE_LEVELS / 2, generator=generator)


def _inverse_rms(values: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(values, dim=-1, keepdim=True)
    return norm.square_().div_(values.shape[-1]).add_(NORM_EPSILON).rsqrt_()


def _remove_radial(gradient: Tensor, normed: Tensor) -> Tensor:
    """A norm's output cannot grow along itself, so that part of the gradient goes."""
    along = (gradient * normed).sum(-1, keepdim=True)
    return gradient.addcmul_(normed, along, value=-1 / normed.shape[-1])


def _rotate(values: Tensor, turns: Tensor) -> Tensor:
    torch.view_as_complex(values.view(*values.shape[:-1], -1, 2)).mul_(turns)
    return values


class PlainKernels(Kernels):
    def __init__(
        self, protocol: Protocol, device: torch.device, dtype: torch.dtype, noise: NoiseSource, longest_sum: int = 0
    ) -> None:
        """Given a `longest_sum`, a product of more terms is summed in pieces."""
        super().__init__(protocol, device, dtype)
        self.noise, self.longest_sum = noise, longest_sum
        self.turns = torch.view_as_complex(self.rotations)
        self.turns_back = torch.view_as_complex(self.rotations * torch.tensor([1.0, -1.0], device=device))
        self.future = torch.full((self.block, self.block), -math.inf).triu(1).to(device, dtype)
        self.masks: dict[int, Tensor] = {}  # by site, from a forward pass until its backward pass

    def long_product(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        if not 0 < (most := self.longest_sum) < right.shape[1]:
            return torch.bmm(left, right, out=out)
        first, *rest = zip(torch.split(left, most, 2), torch.split(right, most, 1), strict=True)
        total = torch.bmm(*(part.contiguous() for part in first), out=out)
        for parts in rest:
            total += torch.bmm(*(part.contiguous() for part in parts))
        return total

    def _draw_mask(self, site: Site, like: Tensor) -> Tensor:
        """1 where an element is kept, in `like`'s shape and type."""
        keys = site.dropout.host_keys.tolist()
        shape = (like.numel() // len(keys) // like.shape[-1], like.shape[-1])
        drawn = {key: self.noise(key, site.number, shape, like.device) for key in set(keys)}
        noise = drawn[keys[0]] if len(drawn) == 1 else torch.stack([drawn[key] for key in keys])
        threshold = site.dropout.thresholds[site.kind].to(noise.dtype)
        # A comparison is only vectorised on a CPU when it writes its operands' type.
        kept = torch.ge(noise, threshold, out=noise.new_empty(len(keys), *shape))
        return kept.to(like.dtype).view_as(like)

    def add_norm(self, stream: Tensor, branch: Tensor, site: Site | None) -> Normed:
        if site is None:
            stream.add_(branch.float())
        else:
            mask = self.masks[site.number] = self._draw_mask(site, stream).div_(site.keep_rates)
            stream.addcmul_(branch.float(), mask)
        scale = _inverse_rms(stream)
        return Normed((stream * scale).to(self.dtype), scale)

    def add_norm_backward(self, d_stream: Tensor, d_normed: Tensor, normed: Normed, site: Site | None) -> Tensor:
        d_stream.addcmul_(_remove_radial(d_normed.float(), normed.values.float()), normed.scale)
        d_branch = d_stream if site is None else self.masks.pop(site.number).mul_(d_stream)
        return d_branch.to(self.dtype)

    def _split_heads(self, values: Tensor) -> Tensor:
        """[M, N, parts × width] to a view [parts, M × batch, heads, block, head size]."""
        parts = values.shape[-1] // (self.heads * self.head_size)
        return values.view(-1, self.block, parts, self.heads, self.head_size).permute(2, 0, 3, 1, 4)

    def _merge_heads(self, parts: list[Tensor], members: int) -> Tensor:
        by_position = [part.view(-1, self.heads, self.block, self.head_size).transpose(1, 2) for part in parts]
        return torch.cat(by_position, 2).view(members, -1, len(parts) * self.heads * self.head_size)

    def _undo_dropout_loss(self, values: Tensor, site: Site) -> Tensor:
        # In float32: a factor rounded to bf16 would bias every element the same way.
        return (values.float() / site.keep_rates).to(self.dtype)

    def attend(self, qkv: Tensor, site: Site | None) -> tuple[Tensor, Saved]:
        parts = self._split_heads(qkv).contiguous().flatten(1, 2)
        normed = _rotate(parts[:2].float(), self.turns)
        scale = _inverse_rms(normed)
        query, key = normed.mul_(scale).to(self.dtype)
        weights = torch.baddbmm(self.future, query, key.mT, alpha=self.head_size**-0.5).softmax(-1)
        if site is None:
            return self._merge_heads([torch.bmm(weights, parts[2])], len(qkv)), (weights,)
        mask = self._draw_mask(site, weights)
        kept = weights * mask
        mixed = self._undo_dropout_loss(self._merge_heads([torch.bmm(kept, parts[2])], len(qkv)), site)
        return mixed, (query, key, parts[2], normed, scale, weights, mask, kept)

    def attend_backward(self, d_mixed: Tensor, saved: Saved, site: Site) -> Tensor:
        query, key, value, normed, scale, weights, mask, kept = saved
        d_heads = self._split_heads(self._undo_dropout_loss(d_mixed, site)).reshape(value.shape)
        d_value = torch.bmm(kept.mT, d_heads)
        d_weights = torch.bmm(d_heads, value.mT).mul_(mask)
        d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, self.dtype)
        d_normed = query.new_empty(normed.shape)
        torch.bmm(d_scores, key, out=d_normed[0])
        torch.bmm(d_scores.mT, query, out=d_normed[1])
        d_rotated = _remove_radial(d_normed.float(), normed).mul_(scale * self.head_size**-0.5)
        return self._merge_heads([*_rotate(d_rotated, self.turns_back).to(self.dtype), d_value], len(d_mixed))

    def expand(self, normed: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        positive = torch.bmm(normed, up).relu_()
        return positive * positive, positive

    def expand_backward(self, d_branch: Tensor, down: Tensor, saved: Tensor) -> Tensor:
        return torch.bmm(d_branch + d_branch, down.mT).mul_(saved)

    @staticmethod
    def _gates_and_odds(logits: Tensor) -> tuple[Tensor, Tensor]:
        # cap × tanh(z / cap) is 2 cap × sigmoid(2z / cap) less a constant. Sigmoid and exp2 are the
        # quick functions on a CPU, and capped logits cannot overflow, so no maximum is subtracted.
        gates = logits.float().mul_(2 / LOGIT_CAP).sigmoid_()
        return gates, (gates * (2 * LOGIT_CAP / math.log(2))).exp2_()

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        gates, odds = self._gates_and_odds(logits)
        return odds.sum(-1).log_() - 2 * LOGIT_CAP * gates.gather(-1, targets[..., None]).squeeze(-1)

    def losses_backward(self, logits: Tensor, targets: Tensor) -> Tensor:
        gates, odds = self._gates_and_odds(logits)
        total = odds.sum(-1, keepdim=True)
        odds.scatter_add_(-1, targets[..., None], -total).mul_(4 / targets.shape[1] / total)
        torch.ops.aten.sigmoid_backward(odds, gates, grad_input=odds)
        return odds.to(self.dtype)

    def squared_norms(self, grad: Tensor) -> Tensor:
        by_layer: Tensor = torch.linalg.vector_norm(grad.float(), dim=-1).square_()
        return by_layer.transpose(0, 1).flatten(1).sum(1)

    def adamw(
        self, master: Tensor, working: Tensor, mean: Tensor, square: Tensor, grad: Tensor, update: Update
    ) -> None:
        clip, shrink, step_size, root_correction = (factor.view(-1, 1, 1) for factor in update)
        epsilon, inverse_step = ADAM_EPSILON * root_correction, -1 / (step_size * root_correction)
        # A layer at a time, so that the passes over it find it in the cache.
        for layer in range(len(master)):
            clipped = grad[layer].float().mul_(clip)
            mean[layer].lerp_(clipped, 1 - ADAM_BETAS[0])
            square[layer].lerp_(clipped.square_(), 1 - ADAM_BETAS[1])
            divisor = torch.sqrt(square[layer], out=clipped).add_(epsilon).mul_(inverse_step)
            master[layer].mul_(shrink).addcdiv_(mean[layer], divisor)
            if working is not master:
                working[layer].copy_(master[layer])
