"""Measuring what runs would cost on this device, from a few steps on random tokens, and a plain loop as a yardstick."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dropout_decay.model.devices import memory
from dropout_decay.model.devices.engine import Engine
from dropout_decay.model.devices.layout import lay_out, measure_limits, run_side_by_side
from dropout_decay.model.gpt.kernels.interface import ADAM_BETAS, LOGIT_CAP, NORM_EPSILON, rotary_table
from dropout_decay.model.gpt.passes import initial_weights
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.schedule import Schedule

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
    """Lays the runs out as a job would, and times as many stacks as would train at once."""
    layout = lay_out(protocol, n_runs, measure_limits(protocol, engine))
    sizes = [len(stack) for stack in layout.stacks[-layout.n_at_once :]]
    n_tokens = 1000 * protocol.block_size
    tokens = torch.randint(protocol.vocab_size, (n_tokens,), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(engine.device, torch.int32)

    static = protocol.knob_values(Schedule.static(0.14, protocol.n_stages), 0)
    knobs = {name: values.flat[0] for name, values in static.items()}

    def time_stack(size: int, _: threading.Event) -> Iterator[tuple[int, float, float, int]]:
        stack = Stack(protocol, [1] * size, tokens, engine)
        starts = torch.arange(protocol.batch_size, device=engine.device)

        def train(n_steps: int) -> None:
            list(stack.train(n_steps, n_tokens, **knobs))
            stack.master.head[0, 0, 0, 0].item()

        def evaluate(n_batches: int) -> None:
            stack.evaluate(starts.expand(n_batches, -1))[0].item()

        train(_WARM_UP_CALLS)
        evaluate(_WARM_UP_CALLS)
        yield (
            size,
            seconds_per_call(train, duration),
            seconds_per_call(evaluate, duration / 4),
            memory.used_bytes(engine),
        )

    timed = list(run_side_by_side(time_stack, sizes, layout, engine))
    memory.release(engine)
    return Cost(
        step_seconds=1 / sum(size / step for size, step, _, _ in timed),
        eval_batch_seconds=1 / sum(size / batch for size, _, batch, _ in timed),
        memory_bytes=max(used for *_, used in timed),
    )


def _norm(values: Tensor) -> Tensor:
    return F.rms_norm(values, values.shape[-1:], eps=NORM_EPSILON)


class PlainLoop:
    def __init__(self, protocol: Protocol, device: torch.device, rate: float) -> None:
        self.protocol, self.rate = protocol, rate
        kinds = initial_weights(protocol, [1], device)
        self.kinds = [[layer[0].clone().requires_grad_() for layer in kind] for kind in kinds]
        self.weights = [weight for kind in self.kinds for weight in kind]
        self.optimizer = torch.optim.AdamW(self.weights, protocol.lr, ADAM_BETAS, weight_decay=protocol.weight_decay)
        self.cos, self.sin = rotary_table(protocol).to(device).unbind(-1)

    def _rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return _norm(torch.cat([first * self.cos - second * self.sin, first * self.sin + second * self.cos], -1))

    def step(self, windows: Tensor) -> None:
        (embed,), *by_kind, (head,) = self.kinds
        stream = F.dropout(_norm(F.embedding(windows[:, :-1], embed)), self.rate)
        for qkv, out, up, down in zip(*by_kind, strict=True):
            heads = (_norm(stream) @ qkv).unflatten(-1, (-1, self.protocol.shape.head_size)).transpose(1, 2)
            query, key, value = heads.chunk(3, 1)
            mixed = F.scaled_dot_product_attention(
                self._rotate(query), self._rotate(key), value, dropout_p=self.rate, is_causal=True
            )
            stream = stream + F.dropout(mixed.transpose(1, 2).flatten(2) @ out, self.rate)
            stream = stream + F.dropout((_norm(stream) @ up).relu().square() @ down, self.rate)
        logits = LOGIT_CAP * torch.tanh(_norm(stream) @ head / LOGIT_CAP)
        torch.autograd.backward(F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()))
        torch.nn.utils.clip_grad_norm_(self.weights, self.protocol.grad_clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
