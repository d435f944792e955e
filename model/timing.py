"""Measuring what runs would cost on this device, from a few steps on random tokens."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from dropout_decay.model import memory
from dropout_decay.model.engine import Engine
from dropout_decay.model.layout import lay_out, measure_capacity, run_in_lanes
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.stack import Stack

_WARM_UP_CALLS = 2


@dataclass(frozen=True)
class Cost:
    """Wall time per run, when that many runs train together."""

    step_seconds: float
    eval_batch_seconds: float
    memory_bytes: int

    def run_seconds(self, protocol: Protocol) -> float:
        return protocol.n_steps * self.step_seconds + protocol.n_eval_batches * self.eval_batch_seconds


def seconds_per_call(repeat: Callable[[int], None], duration: float) -> float:
    """Time `repeat(n)`, which must wait for its device, with ever larger `n` for about `duration` seconds."""
    calls, spent = 0, 0.0
    while spent < duration:
        batch = max(1, calls // 2)
        start = time.perf_counter()
        repeat(batch)
        calls, spent = calls + batch, spent + time.perf_counter() - start
    return spent / calls


def measure_cost(protocol: Protocol, n_runs: int, engine: Engine, duration: float = 1.0) -> Cost:
    """Lays the runs out as a job would, and times one stack in each lane."""
    layout = lay_out(protocol, n_runs, measure_capacity(protocol, engine))
    sizes = [len(stack) for stack in layout.stacks[-layout.lanes :]]
    n_tokens = 1000 * protocol.block_size
    tokens = torch.randint(protocol.vocab_size, (n_tokens,), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(engine.device, torch.int32)

    def time_lane(size: int, _: threading.Event) -> tuple[float, float, int]:
        stack = Stack(protocol, [1] * size, tokens, engine)
        starts = torch.arange(protocol.batch_size, device=engine.device)

        def train(n_steps: int) -> None:
            list(stack.train(n_steps, n_tokens, 0.14, protocol.lr, protocol.weight_decay))
            stack.master.head[0, 0, 0, 0].item()

        def evaluate(n_batches: int) -> None:
            stack.evaluate(starts.expand(n_batches, -1))[0].item()

        train(_WARM_UP_CALLS)
        evaluate(_WARM_UP_CALLS)
        return seconds_per_call(train, duration), seconds_per_call(evaluate, duration / 4), memory.used_bytes(engine)

    lanes = list(run_in_lanes(time_lane, sizes, layout, engine))
    memory.release(engine)
    return Cost(
        step_seconds=1 / sum(size / step for size, (step, _, _) in lanes),
        eval_batch_seconds=1 / sum(size / batch for size, (_, batch, _) in lanes),
        memory_bytes=max(used for _, (_, _, used) in lanes),
    )
