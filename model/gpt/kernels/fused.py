"""The kernels in Triton, for CUDA GPUs with bf16. Dropout and attention have files of their own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropout_decay.model.gpt.kernels import fused_dropout
from dropout_decay.model.gpt.kernels.fused_attention import Attention
from dropout_decay.model.gpt.kernels.fused_dropout import Decorator, jit
from dropout_decay.model.gpt.kernels.interface import (
    ADAM_BETAS,
    ADAM_EPSILON,
    LOGIT_CAP,
    Kernels,
    Normed,
    Saved,
    Site,
    Update,
)
from dropout_decay.model.protocol import Protocol

PRODUCT_LAUNCH = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}


@jit
def _product(
    left: tl.tensor, right: tl.tensor, hidden: tl.tensor, out: tl.tensor,
    N: tl.constexpr, WIDTH: tl.constexpr, DEPTH_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    WIDE: tl.constexpr = 4 * WIDTH
    member = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    left += member * (N * WIDTH)
    right += member * (WIDTH * WIDE)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        depths = start + tl.arange(0, DEPTH)
        a = tl.load(left + rows * WIDTH + depths[None, :], (rows < N) & (depths[None, :] < WIDTH), 0.0)
        at = depths[:, None] * DEPTH_STRIDE + columns * COLUMN_STRIDE
        b = tl.load(right + at, (depths[:, None] < WIDTH) & (columns < WIDE), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    at, inside = (member * N + rows) * WIDE + columns, (rows < N) & (columns < WIDE)
    if hidden is None:
        # Not `maximum`, which would turn a diverged member's NaN into 0.
        total = tl.where(total < 0, 0.0, total * total)
    else:
        # The root recovers relu(z), which then need not be stored beside its square.
        total *= 2 * tl.sqrt(tl.load(hidden + at, inside, 0.0).to(tl.float32))
    tl.store(out + at, total, inside)


def _multiply(left: Tensor, right: Tensor, hidden: Tensor | None) -> Tensor:
    """The MLP's widening product, with squared ReLU applied before the store, or given `hidden` its derivative."""
    (members, n_rows, width), launch = left.shape, PRODUCT_LAUNCH
    out = left.new_empty(members, n_rows, 4 * width)
    grid = (triton.cdiv(4 * width, launch["COLUMNS"]), triton.cdiv(n_rows, launch["ROWS"]), members)
    _product[grid](left, right, hidden, out, n_rows, width, *right.stride()[1:], **launch)
    return out


CAP = tl.constexpr(LOGIT_CAP)
LARGEST_CHUNK = 4096


@jit
def _gates_and_odds(logits: tl.tensor, columns: tl.tensor, VOCAB: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    # 2 cap × gate is the capped logit plus a constant, and is too small to overflow.
    gates = tl.sigmoid(tl.load(logits + columns, columns < PADDED, 0.0).to(tl.float32) * (2 / CAP))
    return gates, tl.where(columns < VOCAB, tl.exp(gates * (2 * CAP)), 0.0)


@jit
def _cross_entropy(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor,
    N: tl.constexpr, VOCAB: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * PADDED
    target = tl.load(targets + row).to(tl.int32)
    gates, odds = _gates_and_odds(logits, tl.arange(0, CHUNK), VOCAB, PADDED)
    total = tl.sum(odds)
    for start in range(CHUNK, PADDED, CHUNK):
        total += tl.sum(_gates_and_odds(logits, start + tl.arange(0, CHUNK), VOCAB, PADDED)[1])
    if losses is not None:
        tl.store(losses + row, tl.log(total) - _gates_and_odds(logits, target, VOCAB, PADDED)[0] * (2 * CAP))
    else:
        for start in range(0, PADDED, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            if PADDED > CHUNK:
                gates, odds = _gates_and_odds(logits, columns, VOCAB, PADDED)
            error = odds * (1 / total) - (columns == target).to(tl.float32)
            tl.store(logits + columns, error * gates * (1 - gates) * (4 / N), columns < PADDED)


def _launch_cross_entropy(logits: Tensor, targets: Tensor, out: Tensor | None, vocab: int) -> Tensor:
    """Writes the losses to `out`, or without it their gradient over the logits."""
    _, n_rows, padded = logits.shape
    chunk = min(LARGEST_CHUNK, triton.next_power_of_2(padded))
    _cross_entropy[(targets.numel(),)](logits, targets, out, n_rows, vocab, padded, chunk)
    return logits if out is None else out


BETA_1, BETA_2 = (tl.constexpr(beta) for beta in ADAM_BETAS)
ADAM_FLOOR = tl.constexpr(ADAM_EPSILON)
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
    move = tl.load(step_size + member) * first / (tl.sqrt(second) / tl.load(root_correction + member) + ADAM_FLOOR)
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


class FusedKernels(Kernels):
    # cuBLAS is several times slower on rows that are not aligned.
    vocab_multiple = 64

    add_norm_backward = staticmethod(fused_dropout.add_norm_backward)
    squared_norms = staticmethod(squared_norms)
    adamw = staticmethod(adamw)

    def __init__(self, protocol: Protocol, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(protocol, device, dtype)
        self.attention = Attention(self.heads, self.rotations)

    def add_norm(self, stream: Tensor, branch: Tensor, site: Site | None) -> Normed:
        return fused_dropout.add_norm(stream, branch, site, self.dtype)

    def attend(self, qkv: Tensor, site: Site | None) -> tuple[Tensor, Saved]:
        return self.attention.forward(qkv, site)

    def attend_backward(self, d_mixed: Tensor, saved: Saved, site: Site) -> Tensor:
        return self.attention.backward(d_mixed, saved, site)

    def expand(self, normed: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        hidden = _multiply(normed, up, None)
        return hidden, hidden

    def expand_backward(self, d_branch: Tensor, down: Tensor, saved: Tensor) -> Tensor:
        return _multiply(d_branch, down.mT, saved)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _launch_cross_entropy(logits, targets, torch.empty_like(targets, dtype=torch.float32), self.vocab)

    def losses_backward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _launch_cross_entropy(logits, targets, None, self.vocab)
