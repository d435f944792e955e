"""Staged training on an expanding prefix."""

import gc
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dropout_decay.data.tokens.splitting import Splits
from dropout_decay.model import memory
from dropout_decay.model.engine import Engine
from dropout_decay.model.evaluation import claim_half, selection_half, spread_windows
from dropout_decay.model.knobs import stage_knobs
from dropout_decay.model.layout import Capacity, lay_out, measure_capacity, run_in_lanes
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run, TracePoint
from dropout_decay.model.stack import Stack, State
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


class Checkpoints:
    """Where runs find the state that they go on from, and leave their stages. This one keeps nothing."""

    def state_before(self, run: Run, stage: int) -> State:
        raise LookupError(f"there is no checkpoint of {run.schedule.name} before stage {stage + 1}")

    def stage_done(self, run: Run, stage: int, losses: Losses, export: Callable[[], State]) -> None:
        """Called from the thread that trains, after each stage."""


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
        windows(selection_half(protocol), protocol.eval_batches, val_offset),
        windows(range(cap), protocol.train_eval_batches),
        windows(claim_half(protocol), protocol.eval_batches if is_last else 0, val_offset),
    )
    by_member = (stage_knobs(run.schedule, protocol, stage) for run in runs)
    knobs = [np.stack(knob, -1) for knob in zip(*by_member, strict=True)]
    trace_steps: list[int] = []
    traced: list[Tensor] = []
    for step in stack.train(protocol.stage_steps, cap, *knobs):
        if protocol.traces(step):
            trace_steps.append(step)
            traced += map(loss_on, at_trace_points)
        advance(len(runs))
    return [
        Losses((val,), (train,), claim, tuple(map(TracePoint, trace_steps, trace[::2], trace[1::2])))
        for val, train, claim, *trace in torch.stack([*map(loss_on, at_end), *traced], 1).tolist()
    ]


@dataclass(frozen=True)
class Course:
    """What the runs of one request have in common."""

    protocol: Protocol
    tokens: Tensor
    engine: Engine
    stages: range
    checkpoints: Checkpoints


def train_stack(course: Course, runs: Sequence[Run], advance: Advance = lambda _: None) -> list[Losses]:
    """Train `runs` together. `advance` is told of each step, with the number of runs that took it."""
    stack = Stack(course.protocol, [run.seed for run in runs], course.tokens, course.engine)
    if first := course.stages.start:
        states = [course.checkpoints.state_before(run, first) for run in runs]
        stack.restore(states, first * course.protocol.stage_steps)
    by_stage = []
    for stage in course.stages:
        by_stage.append(_train_stage(stack, runs, stage, advance))
        for member, (run, losses) in enumerate(zip(runs, by_stage[-1], strict=True)):
            course.checkpoints.stage_done(run, stage, losses, partial(stack.export, member))
    return [Losses.join(parts) for parts in zip(*by_stage, strict=True)]


def _train_or_split(course: Course, runs: Sequence[Run], advance: Advance) -> list[Losses]:
    protocol, engine = course.protocol, course.engine
    try:
        return train_stack(course, runs, advance)
    except (RuntimeError, MemoryError) as error:
        if not memory.is_out_of_memory(error):
            raise
    gc.collect()  # the error's frames may still hold the failed stack
    memory.release(engine)
    if len(runs) == 1:
        raise InputError(
            f"{engine.device} ran out of memory on a single run of {protocol.shape}. Free some, "
            "or use a smaller model, --batch-size or --block-size."
        )
    halves = runs[: len(runs) // 2], runs[len(runs) // 2 :]
    return [losses for half in halves for losses in _train_or_split(course, half, advance)]


def train_runs(
    protocol: Protocol,
    splits: Splits,
    runs: Sequence[Run],
    engine: Engine,
    capacity: Capacity | None = None,
    advance: Advance = lambda _: None,
    stages: range | None = None,
    checkpoints: Checkpoints | None = None,
    threads_per_lane: int | None = None,
) -> Iterator[dict[Run, Losses]]:
    """Train any number of runs, by default through every stage, yielding each stack's losses as it ends."""
    for run in runs:
        run.schedule.check_stages(protocol.n_stages)
    if not runs:
        return
    tokens = load_tokens(protocol, splits, engine)
    course = Course(protocol, tokens, engine, stages or range(protocol.n_stages), checkpoints or Checkpoints())
    layout = lay_out(protocol, len(runs), capacity or measure_capacity(protocol, engine), threads_per_lane)
    # Stack-mates that share a seed share their initial draw and their noise.
    by_seed = sorted(runs, key=lambda run: run.seed)

    def train(members: list[Run], stop: threading.Event) -> list[Losses]:
        def advance_or_stop(n_runs: int) -> None:
            if stop.is_set():
                raise CancelledError
            advance(n_runs)

        losses = _train_or_split(course, members, advance_or_stop)
        memory.release(engine)
        return losses

    stacks = [by_seed[members.start : members.stop] for members in layout.stacks]
    for members, losses in run_in_lanes(train, stacks, layout, engine):
        yield dict(zip(members, losses, strict=True))
