"""Dividing runs into stacks, and running those stacks side by side."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from queue import SimpleQueue

import torch

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import GIB
from dropout_decay.base.record import Record
from dropout_decay.model.devices.engine import Engine
from dropout_decay.model.devices.memory import bytes_per_run, free_bytes, reused_host_memory
from dropout_decay.model.protocol import Protocol

# A stack's size, as elements of its residual stream. Past these it is no faster per run: a CPU's
# caches overflow, and a GPU is full.
_STACK_ELEMENTS = {"cpu": 2**18, "mps": 2**22, "cuda": 2**24}
_LARGEST_STACK = 128
# A thread with less to do spends its time waiting for the interpreter's lock, or for other threads.
_THREAD_ELEMENTS = 2**16
_SLOW_RUN_ELEMENTS = 2**14
_MOST_AT_ONCE = 8
_USABLE_MEMORY = 0.8


class DeviceLimits(Record):
    """What a device takes at once. A job stores this, since the layout can change its rounding."""

    stack_size: int
    runs_in_memory: int
    cores: int
    is_slow: bool = False
    """As a CPU is in float32, where even a small run is worth a core of its own."""


@dataclass(frozen=True)
class Layout:
    """`n_at_once` of the stacks train side by side, each in a thread of its own."""

    stacks: tuple[range, ...]
    n_at_once: int
    threads_per_stack: int


def _elements(protocol: Protocol) -> int:
    return protocol.tokens_per_step * protocol.shape.width


def _fills_whole_vectors(protocol: Protocol) -> bool:
    """A CPU rounds differently at a ragged end or an odd address, which would tie a run to its place in a stack."""
    tokens, width, vocab = protocol.tokens_per_step, protocol.shape.width, protocol.vocab_size
    return not (tokens * vocab % 32 or tokens % 16 or width * vocab % 16 or width * width % 16)


def measure_limits(protocol: Protocol, engine: Engine) -> DeviceLimits:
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
    is_slow = (engine.kind, engine.precision) == ("cpu", "float32")
    return DeviceLimits(stack_size=min(fastest, in_memory), runs_in_memory=in_memory, cores=cores, is_slow=is_slow)


def _share_cores(protocol: Protocol, n_runs: int, limits: DeviceLimits) -> tuple[int, int]:
    """Cores work on separate stacks where there are enough.

    Sharing each small operation among them is slower, and collapses when another program wants a core.
    """
    cores = max(1, min(limits.cores, n_runs * _elements(protocol) // _THREAD_ELEMENTS))
    if limits.is_slow and _SLOW_RUN_ELEMENTS <= _elements(protocol) < _THREAD_ELEMENTS:
        cores = max(cores, min(limits.cores, 2))  # more would queue for the interpreter's lock
    n_at_once = min(cores, n_runs, limits.runs_in_memory, _MOST_AT_ONCE)
    most_threads = max(1, _elements(protocol) // _THREAD_ELEMENTS)
    is_unstacked = min(limits.stack_size, limits.runs_in_memory // n_at_once) == 1
    # A last round that left cores idle would waste more than sharing operations does.
    while (
        is_unstacked and most_threads > 1 and n_at_once > 1 and math.ceil(n_runs / n_at_once) * n_at_once > 1.2 * n_runs
    ):
        n_at_once -= 1
    return n_at_once, min(cores // n_at_once, most_threads)


def lay_out(protocol: Protocol, n_runs: int, limits: DeviceLimits, threads_per_stack: int | None = None) -> Layout:
    """Stacks of nearly equal size, in whole rounds. On a CPU, only `threads_per_stack` can change a run's bits."""
    n_at_once, threads = _share_cores(protocol, n_runs, limits)
    threads = threads_per_stack or threads
    n_at_once = max(1, min(n_at_once, limits.cores // threads))
    # Threads divide a stack's products in a way that depends on its size.
    size = 1 if threads > 1 else min(limits.stack_size, limits.runs_in_memory // n_at_once)
    n_stacks = min(n_runs, n_at_once * math.ceil(n_runs / size / n_at_once))
    stacks = tuple(range(n_runs * i // n_stacks, n_runs * (i + 1) // n_stacks) for i in range(n_stacks))
    return Layout(stacks, n_at_once, threads)


def run_side_by_side[Item, Outcome](
    work: Callable[[Item, threading.Event], Iterable[Outcome]], items: Sequence[Item], layout: Layout, engine: Engine
) -> Iterator[Outcome]:
    """Yield whatever `work` does, as it comes. `work` should give up soon after its event is set."""
    stop = threading.Event()
    arrivals: SimpleQueue[Outcome | Future[None]] = SimpleQueue()

    def in_thread(item: Item) -> None:
        # Both settings belong to this thread. Unused embeddings' moments decay into slow denormals.
        torch.set_num_threads(layout.threads_per_stack if engine.kind == "cpu" else threads_before)
        torch.set_flush_denormal(True)
        with torch.inference_mode(), torch.cuda.device(engine.cuda_device):
            for outcome in work(item, stop):
                arrivals.put(outcome)

    threads_before = torch.get_num_threads()
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, threads_before)
        if engine.kind == "cpu":
            cleanup.enter_context(reused_host_memory())
        pool = ThreadPoolExecutor(layout.n_at_once)
        cleanup.callback(pool.shutdown, cancel_futures=True)
        cleanup.callback(stop.set)
        for item in items:
            pool.submit(in_thread, item).add_done_callback(arrivals.put)
        for _ in items:
            while not isinstance(arrival := arrivals.get(), Future):
                yield arrival
            arrival.result()
