"""Triton: the MLP's widening products, with squared ReLU or its derivative applied before the store."""

import triton
import triton.language as tl
from torch import Tensor

from dropout_decay.model.kernels.fused_noise import jit

FORWARD_LAUNCH = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
BACKWARD_LAUNCH = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}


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


def _multiply(left: Tensor, right: Tensor, hidden: Tensor | None, launch: dict[str, int]) -> Tensor:
    members, n_rows, width = left.shape
    out = left.new_empty(members, n_rows, 4 * width)
    grid = (triton.cdiv(4 * width, launch["COLUMNS"]), triton.cdiv(n_rows, launch["ROWS"]), members)
    _product[grid](left, right, hidden, out, n_rows, width, *right.stride()[1:], **launch)
    return out


def expand(normed: Tensor, up: Tensor) -> Tensor:
    return _multiply(normed, up, None, FORWARD_LAUNCH)


def expand_backward(d_branch: Tensor, down: Tensor, saved: Tensor) -> Tensor:
    return _multiply(d_branch, down.mT, saved, BACKWARD_LAUNCH)
