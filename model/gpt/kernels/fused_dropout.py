"""Dropout inside Triton kernels, and the residual addition and RMS norm that share its pass.

Its noise is a hash of (key, site, row, column), so nothing is stored or seeded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dropout_decay.model.gpt.kernels.interface import NOISE_LEVELS, NORM_EPSILON, Normed, Site

Decorator = Callable[[Callable[..., Any]], Any]
jit: Decorator = triton.jit
# Otherwise Triton compiles again for site 1, for multiples of 16, and for each alignment of the rates.
jit_for_any_site: Decorator = triton.jit(do_not_specialize=["site", "rates"])
LEVELS = tl.constexpr(NOISE_LEVELS)


def site_arguments(site: Site | None) -> dict[str, object]:
    """What a kernel needs to apply dropout; None compiles it out."""
    if site is None:
        return {"rates": None, "keys": None, "site": 0}
    return {"rates": site.rates, "keys": site.dropout.keys, "site": site.number}


@jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    # MurmurHash3's finaliser.
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@jit
def _noise(key: tl.tensor, site: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    # Rows and columns are hashed once each, which leaves two multiplications for an element.
    salt = _scramble(site.to(tl.uint32) + 1)
    by_row = _scramble(_scramble(rows.to(tl.uint32) ^ key.to(tl.uint32)) + salt)
    by_column = _scramble(_scramble(columns.to(tl.uint32) ^ (key >> 32).to(tl.uint32)) - salt)
    bits = (by_row[:, None] ^ by_column[None, :]) * 0x85EBCA6B
    return (bits ^ (bits >> 15)) * 0xC2B2AE35


@jit
def kept(rate: tl.tensor, key: tl.tensor, site: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return _noise(key, site, rows, columns) >= ((rate * LEVELS).to(tl.uint32) << 16)


@jit_for_any_site
def _write_noise(out: tl.tensor, key: tl.tensor, site: tl.tensor, COLUMNS: tl.constexpr, PADDED: tl.constexpr) -> None:
    rows, columns = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, PADDED)
    levels = (_noise(tl.load(key), site, rows, columns) >> 16).to(tl.float32) - LEVELS // 2
    tl.store(out + rows[:, None] * COLUMNS + columns[None, :], levels, columns[None, :] < COLUMNS)


def hashed_noise(key: int, site: int, shape: tuple[int, int], device: torch.device) -> Tensor:
    """The same noise as a tensor, with which the plain kernels must give the fused ones' results."""
    noise = torch.empty(shape, device=device)
    stored_key = torch.from_numpy(np.array([key], dtype=np.uint64).view(np.int64)).to(device)
    _write_noise[(shape[0],)](noise, stored_key, site, shape[1], triton.next_power_of_2(shape[1]))
    return noise


EPSILON = tl.constexpr(NORM_EPSILON)
TILE_ELEMENTS = 2048


@jit
def _tile(N: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    stacked_rows = tl.program_id(1).to(tl.int64) * N + rows
    inside = (rows[:, None] < N) & (columns[None, :] < WIDTH)
    return rows, columns, stacked_rows, stacked_rows[:, None] * WIDTH + columns[None, :], inside


@jit
def _drop(
    values: tl.tensor, rates: tl.tensor, keys: tl.tensor, site: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    if rates is not None:
        rate, key = tl.load(rates + tl.program_id(1)), tl.load(keys + tl.program_id(1))
        values = tl.where(kept(rate, key, site, rows, columns), values * (1 / (1 - rate)), 0.0)
    return values


@jit_for_any_site
def _forward(
    stream: tl.tensor, branch: tl.tensor, normed: tl.tensor, scales: tl.tensor,
    rates: tl.tensor, keys: tl.tensor, site: tl.tensor,
    N: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, stacked_rows, at, inside = _tile(N, WIDTH, ROWS, PADDED)
    added = _drop(tl.load(branch + at, inside, 0.0).to(tl.float32), rates, keys, site, rows, columns)
    total = tl.load(stream + at, inside, 0.0) + added
    scale = tl.rsqrt(tl.sum(total * total, 1) / WIDTH + EPSILON)
    tl.store(stream + at, total, inside)
    tl.store(normed + at, total * scale[:, None], inside)
    tl.store(scales + stacked_rows, scale, rows < N)


@jit_for_any_site
def _backward(
    d_stream: tl.tensor, d_normed: tl.tensor, normed: tl.tensor, scales: tl.tensor,
    rates: tl.tensor, keys: tl.tensor, site: tl.tensor,
    N: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, stacked_rows, at, inside = _tile(N, WIDTH, ROWS, PADDED)
    gradient = tl.load(d_normed + at, inside, 0.0).to(tl.float32)
    values = tl.load(normed + at, inside, 0.0).to(tl.float32)
    scale = tl.load(scales + stacked_rows[:, None], rows[:, None] < N, 0.0)
    total = tl.load(d_stream + at, inside, 0.0)
    total += scale * (gradient - values * (tl.sum(gradient * values, 1) / WIDTH)[:, None])
    tl.store(d_stream + at, total, inside)
    tl.store(d_normed + at, _drop(total, rates, keys, site, rows, columns), inside)


def _launch(kernel: triton.JITFunction, stream: Tensor, branch: Tensor, normed: Normed, site: Site | None) -> None:
    members, n_rows, width = stream.shape
    padded = triton.next_power_of_2(width)
    rows = max(1, TILE_ELEMENTS // padded)
    kernel[triton.cdiv(n_rows, rows), members](
        stream, branch, *normed, **site_arguments(site), N=n_rows, WIDTH=width, ROWS=rows, PADDED=padded
    )


def add_norm(stream: Tensor, branch: Tensor, site: Site | None, dtype: torch.dtype) -> Normed:
    normed = Normed(torch.empty_like(stream, dtype=dtype), stream.new_empty(*stream.shape[:2], 1))
    _launch(_forward, stream, branch, normed, site)
    return normed


def add_norm_backward(d_stream: Tensor, d_normed: Tensor, normed: Normed, site: Site | None) -> Tensor:
    _launch(_backward, d_stream, d_normed, normed, site)
    return d_normed
