"""Triton: gradient norms, then clipping, AdamW and the working copy in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropout_decay.model.kernels.fused_noise import Decorator
from dropout_decay.model.kernels.interface import ADAM_BETAS, ADAM_EPSILON, Update

BETA_1, BETA_2 = (tl.constexpr(beta) for beta in ADAM_BETAS)
EPSILON = tl.constexpr(ADAM_EPSILON)
NORM_CHUNK = 8192
UPDATE_CHUNK = 1024
# One compilation serves stacks of every size, whose factors lie at any alignment.
_jit_for_any_stack: Decorator = triton.jit(do_not_specialize=["members", *Update._fields])


@_jit_for_any_stack
def _partial_squares(grad: tl.tensor, out: tl.tensor, size: tl.tensor, CHUNK: tl.constexpr) -> None:
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(grad + tl.program_id(1).to(tl.int64) * size + at, at < size, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(values * values))


@_jit_for_any_stack
def _adamw(
    master: tl.tensor, working: tl.tensor, mean: tl.tensor, square: tl.tensor, grad: tl.tensor,
    clip: tl.tensor, shrink: tl.tensor, step_size: tl.tensor, root_correction: tl.tensor,
    members: tl.tensor, size: tl.tensor, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    within = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    at, inside = tl.program_id(1).to(tl.int64) * size + within, within < size
    member = tl.program_id(1) % members
    clipped = tl.load(grad + at, inside).to(tl.float32) * tl.load(clip + member)
    first = tl.load(mean + at, inside) * BETA_1 + clipped * (1 - BETA_1)
    second = tl.load(square + at, inside) * BETA_2 + clipped * clipped * (1 - BETA_2)
    move = tl.load(step_size + member) * first / (tl.sqrt(second) / tl.load(root_correction + member) + EPSILON)
    weight = tl.load(master + at, inside) * tl.load(shrink + member) - move
    tl.store(mean + at, first, inside)
    tl.store(square + at, second, inside)
    tl.store(master + at, weight, inside)
    if working is not None:
        tl.store(working + at, weight, inside)


def squared_norms(grad: Tensor) -> Tensor:
    layers, members, size = grad.flatten(2).shape
    partial = grad.new_empty(layers, members, triton.cdiv(size, NORM_CHUNK), dtype=torch.float32)
    _partial_squares[partial.shape[2], layers * members](grad, partial, size, NORM_CHUNK)
    return partial.sum((0, 2))


def adamw(master: Tensor, working: Tensor, mean: Tensor, square: Tensor, grad: Tensor, update: Update) -> None:
    layers, members, size = grad.flatten(2).shape
    _adamw[triton.cdiv(size, UPDATE_CHUNK), layers * members](
        master, None if working is master else working, mean, square, grad, *update, members, size, UPDATE_CHUNK
    )
