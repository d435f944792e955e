"""Triton: causal attention with each member's dropout inside the kernel; no score reaches memory.

A program owns one tile of positions in one head of one sequence. Heads are padded to a power of two
in registers only. QK norm bounds every score by the root of the head size, so the softmax needs no
running maximum.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropout_decay.model.gpt.kernels.fused_dropout import EPSILON, jit, jit_for_any_site, kept, site_arguments
from dropout_decay.model.gpt.kernels.interface import Saved, Site

LOG2_E = tl.constexpr(math.log2(math.e))
ROTATE_LAUNCH = {"TILE": 64, "num_warps": 4}
FORWARD_LAUNCH = {"TILE": 64, "num_warps": 4, "num_stages": 2}
BACKWARD_LAUNCH = {"TILE": 64, "num_warps": 4, "num_stages": 1}


@jit
def _locate(HEADS: tl.constexpr, HEAD: tl.constexpr, T: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The tile's first position, its head's number in the stack, and that head's offsets in qkv and mixed."""
    tiles: tl.constexpr = (T + TILE - 1) // TILE
    head = tl.program_id(0) // tiles
    sequence = (head // HEADS).to(tl.int64) * (T * HEADS * HEAD)
    column = (head % HEADS) * HEAD
    return (tl.program_id(0) % tiles) * TILE, head, 3 * sequence + column, sequence + column


@jit
def _load(
    base: tl.tensor, positions: tl.tensor,
    STRIDE: tl.constexpr, HEAD: tl.constexpr, PADDED: tl.constexpr, T: tl.constexpr
) -> tl.tensor:  # fmt: skip
    channels = tl.arange(0, PADDED)[None, :]
    return tl.load(base + positions[:, None] * STRIDE + channels, (positions[:, None] < T) & (channels < HEAD), 0.0)


@jit
def _store(
    base: tl.tensor, positions: tl.tensor, values: tl.tensor, STRIDE: tl.constexpr, HEAD: tl.constexpr, T: tl.constexpr
) -> None:  # fmt: skip
    channels = tl.arange(0, values.shape[1])[None, :]
    tl.store(base + positions[:, None] * STRIDE + channels, values, (positions[:, None] < T) & (channels < HEAD))


@jit
def _pairs(values: tl.tensor) -> tl.tensor:
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))


@jit
def _rotate(values: tl.tensor, rotations: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    real, imaginary = _pairs(values)
    cos, sin = _pairs(rotations)
    return tl.reshape(tl.join(real * cos - SIGN * imaginary * sin, imaginary * cos + SIGN * real * sin), values.shape)


@jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@jit
def _rotate_and_norm(
    qkv: tl.tensor, rotations: tl.tensor, statistics: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr, PADDED: tl.constexpr, T: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = HEADS * HEAD
    first, head, in_qkv, _ = _locate(HEADS, HEAD, T, TILE)
    own = first + tl.arange(0, TILE)
    turns = _load(rotations, own, HEAD, HEAD, PADDED, T)
    for part in tl.static_range(2):
        values = _load(qkv + in_qkv + part * WIDTH, own, 3 * WIDTH, HEAD, PADDED, T).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1) / HEAD + EPSILON)
        _store(qkv + in_qkv + part * WIDTH, own, _rotate(values, turns, 1) * scale[:, None], 3 * WIDTH, HEAD, T)
        tl.store(statistics + (3 * head + part) * T + own, scale, own < T)


@jit
def _unnormalised_weights(
    query: tl.tensor, key: tl.tensor, rows: tl.tensor, columns: tl.tensor, HEAD: tl.constexpr
) -> tl.tensor:
    weights = tl.exp2(_dot(query, tl.trans(key)) * (LOG2_E * HEAD**-0.5))
    return tl.where(rows[:, None] >= columns[None, :], weights, 0.0)


@jit_for_any_site
def _attention_forward(
    qkv: tl.tensor, mixed: tl.tensor, statistics: tl.tensor, rates: tl.tensor, keys: tl.tensor, site: tl.tensor,
    BATCH: tl.constexpr, HEADS: tl.constexpr, HEAD: tl.constexpr, PADDED: tl.constexpr,
    T: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = HEADS * HEAD
    first, head, in_qkv, in_mixed = _locate(HEADS, HEAD, T, TILE)
    own = first + tl.arange(0, TILE)
    rate = 0.0
    if rates is not None:
        rate, noise_key = tl.load(rates + head // (BATCH * HEADS)), tl.load(keys + head // (BATCH * HEADS))
    query = _load(qkv + in_qkv, own, 3 * WIDTH, HEAD, PADDED, T)
    total, result = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, PADDED), tl.float32)
    for start in range(0, first + 1, TILE):
        seen = start + tl.arange(0, TILE)
        key = _load(qkv + in_qkv + WIDTH, seen, 3 * WIDTH, HEAD, PADDED, T)
        value = _load(qkv + in_qkv + 2 * WIDTH, seen, 3 * WIDTH, HEAD, PADDED, T)
        weights = _unnormalised_weights(query, key, own, seen, HEAD)
        total += tl.sum(weights, 1)
        if rates is not None:
            weights = tl.where(kept(rate, noise_key, site, head % (BATCH * HEADS) * T + own, seen), weights, 0.0)
        result = _dot(weights, value, result)
    _store(mixed + in_mixed, own, result * (1 / (total * (1 - rate)))[:, None], WIDTH, HEAD, T)
    tl.store(statistics + (3 * head + 2) * T + own, 1 / total, own < T)


@jit
def _load_queries(
    qkv: tl.tensor, mixed: tl.tensor, d_mixed: tl.tensor, inverse_totals: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, PADDED: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    d_out = _load(d_mixed, rows, WIDTH, HEAD, PADDED, T)
    baseline = tl.sum(d_out.to(tl.float32) * _load(mixed, rows, WIDTH, HEAD, PADDED, T).to(tl.float32), 1)
    return _load(qkv, rows, 3 * WIDTH, HEAD, PADDED, T), d_out, baseline, tl.load(inverse_totals + rows, rows < T, 0.0)


@jit
def _tile_gradients(
    queries: tl.tensor, key: tl.tensor, value: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    dropout: tl.tensor, HEAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights that were kept, and the gradient of the scores."""
    query, d_out, baseline, inverse_total = queries
    rate, noise_key, site, first_row = dropout
    weights = _unnormalised_weights(query, key, rows, columns, HEAD) * inverse_total[:, None]
    survivors = tl.where(kept(rate, noise_key, site, first_row + rows, columns), weights * (1 / (1 - rate)), 0.0)
    d_scores = survivors * _dot(d_out, tl.trans(value)) - weights * baseline[:, None]
    return survivors.to(key.dtype), d_scores.to(key.dtype)


@jit
def _before_rotation(
    gradient: tl.tensor, normed: tl.tensor, scales: tl.tensor, rotations: tl.tensor, own: tl.tensor,
    HEAD: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    normed = normed.to(tl.float32)
    gradient -= normed * (tl.sum(gradient * normed, 1) / HEAD)[:, None]
    gradient *= (tl.load(scales + own, own < T, 0.0) * HEAD**-0.5)[:, None]
    return _rotate(gradient, _load(rotations, own, HEAD, HEAD, gradient.shape[1], T), -1)


@jit_for_any_site
def _attention_backward(
    qkv: tl.tensor, mixed: tl.tensor, statistics: tl.tensor, rotations: tl.tensor, d_mixed: tl.tensor, d_qkv: tl.tensor,
    rates: tl.tensor, keys: tl.tensor, site: tl.tensor,
    BATCH: tl.constexpr, HEADS: tl.constexpr, HEAD: tl.constexpr, PADDED: tl.constexpr,
    T: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = HEADS * HEAD
    first, head, in_qkv, in_mixed = _locate(HEADS, HEAD, T, TILE)
    own = first + tl.arange(0, TILE)
    member = head // (BATCH * HEADS)
    dropout = (tl.load(rates + member), tl.load(keys + member), site, head % (BATCH * HEADS) * T)
    qkv, d_qkv, mixed, d_mixed = qkv + in_qkv, d_qkv + in_qkv, mixed + in_mixed, d_mixed + in_mixed
    statistics += 3 * head * T

    # The diagonal tile serves this program's queries and its keys alike.
    queries = _load_queries(qkv, mixed, d_mixed, statistics + 2 * T, own, WIDTH, HEAD, PADDED, T)
    key = _load(qkv + WIDTH, own, 3 * WIDTH, HEAD, PADDED, T)
    value = _load(qkv + 2 * WIDTH, own, 3 * WIDTH, HEAD, PADDED, T)
    survivors, d_scores = _tile_gradients(queries, key, value, own, own, dropout, HEAD)
    d_value = _dot(tl.trans(survivors), queries[1])
    d_key = _dot(tl.trans(d_scores), queries[0])
    d_query = _dot(d_scores, key)

    for start in range(0, first, TILE):
        earlier = start + tl.arange(0, TILE)
        earlier_key = _load(qkv + WIDTH, earlier, 3 * WIDTH, HEAD, PADDED, T)
        earlier_value = _load(qkv + 2 * WIDTH, earlier, 3 * WIDTH, HEAD, PADDED, T)
        survivors, d_scores = _tile_gradients(queries, earlier_key, earlier_value, own, earlier, dropout, HEAD)
        d_query = _dot(d_scores, earlier_key, d_query)
    _store(d_qkv, own, _before_rotation(d_query, queries[0], statistics, rotations, own, HEAD, T), 3 * WIDTH, HEAD, T)

    for start in range(first + TILE, T, TILE):
        later = start + tl.arange(0, TILE)
        later_queries = _load_queries(qkv, mixed, d_mixed, statistics + 2 * T, later, WIDTH, HEAD, PADDED, T)
        survivors, d_scores = _tile_gradients(later_queries, key, value, later, own, dropout, HEAD)
        d_value = _dot(tl.trans(survivors), later_queries[1], d_value)
        d_key = _dot(tl.trans(d_scores), later_queries[0], d_key)
    _store(d_qkv + 2 * WIDTH, own, d_value, 3 * WIDTH, HEAD, T)
    _store(
        d_qkv + WIDTH, own, _before_rotation(d_key, key, statistics + T, rotations, own, HEAD, T), 3 * WIDTH, HEAD, T
    )


class Attention:
    def __init__(self, heads: int, rotations: Tensor) -> None:
        self.heads, self.rotations, self.block = heads, rotations, len(rotations)
        head_size = 2 * rotations.shape[1]
        padded = max(16, triton.next_power_of_2(head_size))
        self.sizes = {"HEADS": heads, "HEAD": head_size, "PADDED": padded, "T": self.block}

    def _grid(self, qkv: Tensor, launch: dict[str, int]) -> tuple[int]:
        return (len(qkv) * qkv.shape[1] // self.block * self.heads * triton.cdiv(self.block, launch["TILE"]),)

    def forward(self, qkv: Tensor, site: Site | None) -> tuple[Tensor, Saved]:
        members, n_rows, width = *qkv.shape[:2], qkv.shape[2] // 3
        mixed = qkv.new_empty(members, n_rows, width)
        # For each head and position: the query's scale, the key's scale and the inverse of the weights' total.
        statistics = qkv.new_empty(members, n_rows * self.heads * 3, dtype=torch.float32)
        _rotate_and_norm[self._grid(qkv, ROTATE_LAUNCH)](qkv, self.rotations, statistics, **self.sizes, **ROTATE_LAUNCH)
        _attention_forward[self._grid(qkv, FORWARD_LAUNCH)](
            qkv, mixed, statistics, **site_arguments(site), BATCH=n_rows // self.block, **self.sizes, **FORWARD_LAUNCH
        )
        return mixed, (qkv, mixed, statistics)

    def backward(self, d_mixed: Tensor, saved: Saved, site: Site) -> Tensor:
        d_qkv = torch.empty_like(saved[0])
        _attention_backward[self._grid(d_qkv, BACKWARD_LAUNCH)](
            *saved, self.rotations, d_mixed, d_qkv, **site_arguments(site),
            BATCH=d_qkv.shape[1] // self.block, **self.sizes, **BACKWARD_LAUNCH,
        )  # fmt: skip
        return d_qkv
