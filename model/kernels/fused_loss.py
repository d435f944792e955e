"""Triton: cross-entropy under capped logits, or its gradient written over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropout_decay.model.kernels.fused_noise import jit
from dropout_decay.model.kernels.interface import LOGIT_CAP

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


def _launch(logits: Tensor, targets: Tensor, out: Tensor | None, vocab: int) -> None:
    _, n_rows, padded = logits.shape
    chunk = min(LARGEST_CHUNK, triton.next_power_of_2(padded))
    _cross_entropy[(targets.numel(),)](logits, targets, out, n_rows, vocab, padded, chunk)


def losses(logits: Tensor, targets: Tensor, vocab: int) -> Tensor:
    out = torch.empty_like(targets, dtype=torch.float32)
    _launch(logits, targets, out, vocab)
    return out


def losses_backward(logits: Tensor, targets: Tensor, vocab: int) -> Tensor:
    _launch(logits, targets, None, vocab)
    return logits
