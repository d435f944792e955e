"""Staged training on an expanding prefix."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError

import numpy as np
import torch
from torch import Tensor

from dropout_decay.data.splitting import Splits
from dropout_decay.model import memory
from dropout_decay.model.engine import Engine
from dropout_decay.model.evaluation import claim_half, selection_half, spread_windows
from dropout_decay.model.layout import Capacity, lay_out, measure_capacity, run_in_lanes
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run, TracePoint
from dropout_decay.model.stack import Stack
from dropout_decay.schedules.errors import InputError

Advance = Callable[[int], None]


def load_tokens(protocol: Protocol, splits: Splits, engine: Engine) -> Tensor:
    """The largest prefix, then the validation split, as one tensor on the device."""
    prefix = splits.train[: protocol.stream_token_caps[-1]]
    if (len(prefix), len(splits.val)) != (protocol.stream_token_caps[-1], protocol.val_tokens):
        raise InputError(
            f"The protocol needs {protocol.stream_token_caps[-1]:,} training and {protocol.val_tokens:,} "
            f"validation tokens, but the splits hold {len(splits.train):,} and {len(splits.val):,}."
        )
    return torch.from_numpy(np.concatenate([prefix, splits.val], dtype=np.int32)).to(engine.device)


def train_stack(
    protocol: Protocol, tokens: Tensor, runs: Sequence[Run], engine: Engine, advance: Advance = lambda _: None
) -> list[Losses]:
    """Train `runs` together. `advance` is told of each step, with the number of runs that took it."""

    def windows(region: range, n_batches: int, offset: int = 0) -> Tensor:
        return torch.from_numpy(spread_windows(protocol, region, n_batches) + offset).to(tokens.device)

    def read(losses: list[Tensor]) -> list[list[float]]:
        return torch.stack(losses, 1).nan_to_num(math.inf, math.inf).tolist() if losses else [[]] * len(runs)

    stack = Stack(protocol, [run.seed for run in runs], tokens, engine)
    val_offset = protocol.stream_token_caps[-1]
    val_windows = windows(selection_half(protocol), protocol.eval_batches, val_offset)
    trace_val_windows = windows(selection_half(protocol), protocol.trace_eval_batches, val_offset)
    val, train, trace_steps, trace_val, trace_train = [], [], [], [], []
    for stage, cap in enumerate(protocol.stream_token_caps):
        trace_train_windows = windows(range(cap), protocol.trace_eval_batches)
        rates = [run.schedule.dropout[stage] for run in runs]
        for step in stack.train(protocol.stage_steps, cap, rates, protocol.lr, protocol.weight_decay):
            if protocol.traces(step):
                trace_steps.append(step)
                trace_val.append(stack.evaluate(trace_val_windows))
                trace_train.append(stack.evaluate(trace_train_windows))
            advance(len(runs))
        val.append(stack.evaluate(val_windows))
        if protocol.train_eval_batches:
            train.append(stack.evaluate(windows(range(cap), protocol.train_eval_batches)))
    claim = stack.evaluate(windows(claim_half(protocol), protocol.eval_batches, val_offset))
    return [
        Losses(
            val=tuple(by_stage),
            train=tuple(on_prefix or [math.nan] * protocol.n_stages),
            claim=claimed,
            trace=tuple(map(TracePoint, trace_steps, *traced)),
        )
        for by_stage, on_prefix, (claimed,), *traced in zip(
            *map(read, (val, train, [claim], trace_val, trace_train)), strict=True
        )
    ]


def _train_or_split(
    protocol: Protocol, tokens: Tensor, runs: Sequence[Run], engine: Engine, advance: Advance
) -> list[Losses]:
    try:
        return train_stack(protocol, tokens, runs, engine, advance)
    except (RuntimeError, MemoryError) as error:
        if not memory.is_out_of_memory(error):
            raise
    memory.release(engine)
    if len(runs) == 1:
        raise InputError(
            f"{engine.device} ran out of memory on a single run of {protocol.shape}. Free some, "
            "or use a smaller model, --batch-size or --block-size."
        )
    halves = runs[: len(runs) // 2], runs[len(runs) // 2 :]
    return [losses for half in halves for losses in _train_or_split(protocol, tokens, half, engine, advance)]


def train_runs(
    protocol: Protocol,
    splits: Splits,
    runs: Sequence[Run],
    engine: Engine,
    capacity: Capacity | None = None,
    advance: Advance = lambda _: None,
) -> Iterator[dict[Run, Losses]]:
    """Train any number of runs, yielding each stack's losses as it ends."""
    for run in runs:
        run.schedule.check_stages(protocol.n_stages)
    if not runs:
        return
    tokens = load_tokens(protocol, splits, engine)
    layout = lay_out(protocol, len(runs), capacity or measure_capacity(protocol, engine))
    # Stack-mates that share a seed share their initial draw and their noise.
    by_seed = sorted(runs, key=lambda run: run.seed)

    def train(members: list[Run], stop: threading.Event) -> list[Losses]:
        def advance_or_stop(n_runs: int) -> None:
            if stop.is_set():
                raise CancelledError
            advance(n_runs)

        losses = _train_or_split(protocol, tokens, members, engine, advance_or_stop)
        memory.release(engine)
        return losses

    stacks = [by_seed[members.start : members.stop] for members in layout.stacks]
    for members, losses in run_in_lanes(train, stacks, layout, engine):
        yield dict(zip(members, losses, strict=True))
