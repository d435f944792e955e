"""Dividing runs into stacks, and running those stacks side by side."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

import torch

from dropout_decay.model.engine import Engine
from dropout_decay.model.memory import bytes_per_run, free_bytes, reused_host_memory
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.files import GIB
from dropout_decay.schedules.record import Record

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# A stack's size, as elements of its residual stream. Past these it is no faster per run: a CPU's
# caches overflow, and a GPU is full.
_STACK_ELEMENTS = {"cpu": 2**18, "mps": 2**22, "cuda": 2**24}
_LARGEST_STACK = 128
# A thread with less to do spends its time waiting for the interpreter's lock, or for other threads.
_THREAD_ELEMENTS = 2**16
_MOST_LANES = 8
_USABLE_MEMORY = 0.8


class Capacity(Record):
    """What a device takes at once. A job stores this, since the layout can change its rounding."""

    stack_size: int
    runs_in_memory: int
    cores: int


@dataclass(frozen=True)
class Layout:
    """Each lane is a thread that trains one stack after another."""

    stacks: tuple[range, ...]
    lanes: int
    threads_per_lane: int


def _elements(protocol: Protocol) -> int:
    return protocol.tokens_per_step * protocol.shape.width


def _fills_whole_vectors(protocol: Protocol) -> bool:
    """A CPU rounds differently at a ragged end or an odd address, which would tie a run to its place in a stack."""
    tokens, width, vocab = protocol.tokens_per_step, protocol.shape.width, protocol.vocab_size
    return not (tokens * vocab % 32 or tokens % 16 or width * vocab % 16 or width * width % 16)


def measure_capacity(protocol: Protocol, engine: Engine) -> Capacity:
    needed, free = bytes_per_run(protocol, engine), free_bytes(engine)
    if needed > free:
        raise InputError(
            f"One run of {protocol.shape} with batch {protocol.batch_size} and block {protocol.block_size} "
            f"needs about {needed / GIB:.1f} GiB, but {engine.device} has {free / GIB:.1f} GiB free. "
            "Use a smaller model, --batch-size or --block-size, or another --device."
        )
    in_memory = max(1, int(_USABLE_MEMORY * free / needed))
    fastest = min(_LARGEST_STACK, max(1, _STACK_ELEMENTS[engine.kind] // _elements(protocol)))
    if engine.kind == "cpu" and not _fills_whole_vectors(protocol):
        fastest = 1
    cores = torch.get_num_threads() if engine.kind == "cpu" else 1
    return Capacity(stack_size=min(fastest, in_memory), runs_in_memory=in_memory, cores=cores)


def _lanes_and_threads(protocol: Protocol, n_runs: int, capacity: Capacity) -> tuple[int, int]:
    """Cores work on separate stacks where there are enough.

    Sharing each small operation among them is slower, and collapses when another program wants a core.
    """
    cores = max(1, min(capacity.cores, n_runs * _elements(protocol) // _THREAD_ELEMENTS))
    lanes = min(cores, n_runs, capacity.runs_in_memory, _MOST_LANES)
    most_threads = max(1, _elements(protocol) // _THREAD_ELEMENTS)
    is_unstacked = min(capacity.stack_size, capacity.runs_in_memory // lanes) == 1
    # A last round that left lanes idle would waste more than sharing operations does.
    while is_unstacked and most_threads > 1 and lanes > 1 and math.ceil(n_runs / lanes) * lanes > 1.2 * n_runs:
        lanes -= 1
    return lanes, min(cores // lanes, most_threads)


def lay_out(protocol: Protocol, n_runs: int, capacity: Capacity, threads_per_lane: int | None = None) -> Layout:
    """Stacks of nearly equal size, as many for each lane. On a CPU, only `threads_per_lane` can change a run's bits."""
    lanes, threads = _lanes_and_threads(protocol, n_runs, capacity)
    threads = threads_per_lane or threads
    lanes = max(1, min(lanes, capacity.cores // threads))
    # Threads divide a stack's products in a way that depends on its size.
    size = 1 if threads > 1 else min(capacity.stack_size, capacity.runs_in_memory // lanes)
    n_stacks = min(n_runs, lanes * math.ceil(n_runs / size / lanes))
    stacks = tuple(range(n_runs * i // n_stacks, n_runs * (i + 1) // n_stacks) for i in range(n_stacks))
    return Layout(stacks, lanes, threads)


def run_in_lanes(
    work: Callable[[Item, threading.Event], Outcome], items: Sequence[Item], layout: Layout, engine: Engine
) -> Iterator[tuple[Item, Outcome]]:
    """Yield each item with its outcome as it ends. `work` should give up soon after its event is set."""
    stop = threading.Event()

    def in_lane(item: Item) -> Outcome:
        # Both settings belong to this thread. Unused embeddings' moments decay into slow denormals.
        torch.set_num_threads(layout.threads_per_lane if engine.kind == "cpu" else threads_before)
        torch.set_flush_denormal(True)
        with torch.inference_mode(), torch.cuda.device(engine.cuda_device):
            return work(item, stop)

    threads_before = torch.get_num_threads()
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, threads_before)
        if engine.kind == "cpu":
            cleanup.enter_context(reused_host_memory())
        pool = ThreadPoolExecutor(layout.lanes)
        cleanup.callback(pool.shutdown, cancel_futures=True)
        cleanup.callback(stop.set)
        futures = {pool.submit(in_lane, item): item for item in items}
        for future in as_completed(futures):
            yield futures[future], future.result()
