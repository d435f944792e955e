"""How much memory a run needs, how much a device has, and keeping what a step frees for the next."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from dropout_decay.model.devices.engine import Engine
from dropout_decay.model.protocol import Protocol

_FRAGMENTATION = 1.25
# glibc's mallopt parameters, from malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4


def bytes_per_run(protocol: Protocol, engine: Engine) -> int:
    """An upper estimate for one member of a stack."""
    shape, low = protocol.shape, engine.dtype.itemsize
    # The master, two moments and the initial draw; the working copy and the gradient.
    state = protocol.params * (16 + 2 * low)
    if engine.fuses(protocol):
        per_layer, logits = 10 * low * shape.width, 2 * low * protocol.vocab_size
    else:
        per_layer = (16 * low + 16) * shape.width + 3 * low * shape.heads * protocol.block_size
        logits = (low + 8) * protocol.vocab_size
    # Four more layers' worth are in flight at a time, between training and evaluation.
    return int(_FRAGMENTATION * (state + protocol.tokens_per_step * ((shape.layers + 4) * per_layer + logits)))


def _control_group_limit() -> float:
    """Slurm and containers cap memory well below what the machine has."""
    try:
        group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        folder = Path("/sys/fs/cgroup") / group
        limits = [file.read_text() for up in (folder, *folder.parents) if (file := up / "memory.max").exists()]
    except OSError:
        return float("inf")
    return min((int(limit) for limit in limits if limit.strip().isdigit()), default=float("inf"))


def free_bytes(engine: Engine) -> int:
    if engine.kind == "cuda":
        cached = torch.cuda.memory_reserved(engine.device) - torch.cuda.memory_allocated(engine.device)
        return torch.cuda.mem_get_info(engine.device)[0] + cached
    if engine.kind == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return int(min(psutil.virtual_memory().available, _control_group_limit()))


def used_bytes(engine: Engine) -> int:
    """What this process holds on the device, its allocator's spare blocks included."""
    if engine.kind == "cuda":
        return torch.cuda.memory_reserved(engine.device)
    if engine.kind == "mps":
        return torch.mps.driver_allocated_memory()
    return int(psutil.Process().memory_info().rss)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception class of its own.
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def release(engine: Engine) -> None:
    """Give back a finished stack's blocks, which the next shape could not use."""
    if engine.kind != "cpu":
        torch.get_device_module(engine.kind).empty_cache()


@contextmanager
def reused_host_memory() -> Iterator[None]:
    """Stop glibc from returning freed blocks to the system: faulting them in again costs a third of a step."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)  # which could not be put back
    if platform.libc_ver()[0] != "glibc" or is_tuned:
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1), (_TOP_PAD, 64 << 20)):
        libc.mallopt(*setting)
    try:
        yield
    finally:
        # The defaults, with the two thresholds at the values that glibc's own tuning rises to.
        defaults = (_MMAP_MAX, 65536), (_TOP_PAD, 128 << 10), (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 64 << 20)
        for setting in defaults:
            libc.mallopt(*setting)
        libc.malloc_trim(0)
