"""Dropout noise inside Triton kernels: a hash of (key, site, row, column), so nothing is stored or seeded."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dropout_decay.model.kernels.interface import NOISE_LEVELS, Site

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
