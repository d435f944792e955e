"""Staged training on an expanding prefix."""

import gc
import math
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dropout_decay.base.errors import InputError
from dropout_decay.data.tokens.splitting import Splits
from dropout_decay.model.devices import memory
from dropout_decay.model.devices.engine import Engine
from dropout_decay.model.devices.layout import DeviceLimits, lay_out, measure_limits, run_side_by_side
from dropout_decay.model.gpt.stack import Stack, State
from dropout_decay.model.protocol import Protocol, claim_half, selection_half, spread_windows
from dropout_decay.model.run import Losses, Run, TracePoint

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


class StageEnd(NamedTuple):
    run: Run
    stage: int
    losses: Losses
    state: State | None


@dataclass(frozen=True)
class Span:
    """The stages that some runs train without a break."""

    stages: range
    starts: Mapping[Run, State] = field(default_factory=dict)
    """Each run's state before them, unless they begin with the first."""
    exported: Container[tuple[Run, int]] = ()
    """The runs and stages after which the state is wanted."""


def _train_stage(stack: Stack, runs: Sequence[Run], stage: int, advance: Advance) -> list[Losses]:
    protocol = stack.protocol
    cap, val_offset = protocol.stream_token_caps[stage], protocol.stream_token_caps[-1]

    def windows(region: range, n_batches: int, offset: int = 0) -> Tensor:
        return torch.from_numpy(spread_windows(protocol, region, n_batches) + offset).to(stack.tokens.device)

    def loss_on(starts: Tensor) -> Tensor:
        if not len(starts):
            return torch.full((len(runs),), math.nan, device=stack.tokens.device)
        return stack.evaluate(starts).nan_to_num(math.inf, math.inf)

    n_traced, is_last = protocol.trace_eval_batches, stage + 1 == protocol.n_stages
    at_trace_points = windows(selection_half(protocol), n_traced, val_offset), windows(range(cap), n_traced)
    at_end = (
        windows(selection_half(protocol), protocol.val_batches(stage), val_offset),
        windows(range(cap), protocol.train_eval_batches),
        windows(claim_half(protocol), protocol.eval_batches if is_last else 0, val_offset),
    )
    by_member = [protocol.knob_values(run.schedule, stage) for run in runs]
    knobs = {name: np.stack([values[name] for values in by_member], -1) for name in by_member[0]}
    trace_steps: list[int] = []
    traced: list[Tensor] = []
    for step in stack.train(protocol.timeline.length(stage), cap, **knobs):
        if protocol.traces(step):
            trace_steps.append(step)
            traced += map(loss_on, at_trace_points)
        advance(len(runs))
    return [
        Losses((val,), (train,), claim, tuple(map(TracePoint, trace_steps, trace[::2], trace[1::2], strict=True)))
        for val, train, claim, *trace in torch.stack([*map(loss_on, at_end), *traced], 1).tolist()
    ]


def train_stack(
    protocol: Protocol,
    tokens: Tensor,
    engine: Engine,
    span: Span,
    runs: Sequence[Run],
    advance: Advance = lambda _: None,
) -> Iterator[list[StageEnd]]:
    """Train `runs` together. `advance` is told of each step, with the number of runs that took it."""
    stack = Stack(protocol, [run.seed for run in runs], tokens, engine)
    if first := span.stages.start:
        stack.restore([span.starts[run] for run in runs], protocol.steps_before(first))
    for stage in span.stages:
        yield [
            StageEnd(run, stage, losses, stack.export(member) if (run, stage) in span.exported else None)
            for member, (run, losses) in enumerate(zip(runs, _train_stage(stack, runs, stage, advance), strict=True))
        ]


def train_runs(
    protocol: Protocol,
    splits: Splits,
    runs: Sequence[Run],
    engine: Engine,
    limits: DeviceLimits | None = None,
    advance: Advance = lambda _: None,
    span: Span | None = None,
    threads_per_stack: int | None = None,
) -> Iterator[list[StageEnd]]:
    """Train any number of runs, by default through every stage, yielding each stack's stages as they end.

    A stack that runs out of memory begins again in halves, so a stage may come twice.
    """
    for run in runs:
        run.schedule.check_stages(protocol.n_stages)
    if not runs:
        return
    tokens, span = load_tokens(protocol, splits, engine), span or Span(range(protocol.n_stages))
    layout = lay_out(protocol, len(runs), limits or measure_limits(protocol, engine), threads_per_stack)
    # Stack-mates that share a seed share their initial draw and their noise.
    by_seed = sorted(runs, key=lambda run: run.seed)

    def train_or_split(members: list[Run], stop: threading.Event) -> Iterator[list[StageEnd]]:
        def advance_or_stop(n_runs: int) -> None:
            if stop.is_set():
                raise CancelledError
            advance(n_runs)

        try:
            yield from train_stack(protocol, tokens, engine, span, members, advance_or_stop)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
        else:
            memory.release(engine)
            return
        gc.collect()  # the error's frames may still hold the failed stack
        memory.release(engine)
        if len(members) == 1:
            raise InputError(
                f"{engine.device} ran out of memory on a single run of {protocol.shape}. Free some, "
                "or use a smaller model, --batch-size or --block-size."
            )
        for half in (members[: len(members) // 2], members[len(members) // 2 :]):
            yield from train_or_split(half, stop)

    yield from run_side_by_side(train_or_split, [by_seed[of.start : of.stop] for of in layout.stacks], layout, engine)
