"""Runs of one shape, trained together as one batched model. On CUDA, a whole step is replayed as one graph."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dropout_decay.model.devices.engine import Engine
from dropout_decay.model.gpt import passes
from dropout_decay.model.gpt.kernels.interface import ADAM_BETAS, NOISE_LEVELS, Dropout, Kernels, Update
from dropout_decay.model.gpt.passes import Weights, initial_weights
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.randomness import batch_starts, dropout_keys, shuffled_starts
from dropout_decay.schedules.knobs import SITES


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """PyTorch's default is one stream for all cards, on the first that was used."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class CapturedCall:
    """Stands for a function of tensors that stay in place. Every call has its effect exactly once."""

    def __init__(self) -> None:
        self.warmed_up = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, function: Callable[[], None]) -> None:
        if not self.warmed_up:
            # Kernels compile on their first launch, which a capture does not allow.
            function()
            self.warmed_up = True
            return
        if self.graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=_capture_stream(torch.cuda.current_device())):
                function()
            self.graph = graph
        self.graph.replay()


def direct_call(function: Callable[[], None]) -> None:
    function()


# Batches, keys and knobs go to the device for this many steps at a time, so that a step copies nothing.
PLANNED_STEPS = 4096
State = dict[str, Tensor]


class Stack:
    """A model and an AdamW state for each seed. Training and evaluation never wait for the device."""

    def __init__(
        self, protocol: Protocol, seeds: Sequence[int], tokens: Tensor, engine: Engine, kernels: Kernels | None = None
    ) -> None:
        self.protocol, self.seeds, self.tokens = protocol, tuple(seeds), tokens
        self.kernels = kernels or engine.build_kernels(protocol)
        self.steps_done = 0
        device, members = tokens.device, len(seeds)

        self.master = initial_weights(protocol, seeds, device, self.kernels.vocab_multiple)
        self._members_by_row = self.master.members_by_row() if engine.is_bound_by_dispatch else None
        if engine.is_bound_by_dispatch:
            # To AdamW, all the weights are then one layer, with a member for each row.
            packed = [of.in_one_buffer() for of in (self.master, *[self.master.zeros()] * 3)]
            (self.master, self.means, self.squares, self.grads), rows = zip(*packed, strict=True)
            master, *others = (of[None, :, None] for of in rows)
            self.working, self._updated = self.master, [(master, master, *others)]
        else:
            self.working = Weights(self.master.embed, *(kind.to(self.kernels.dtype) for kind in self.master[1:]))
            self.grads, self.means, self.squares = self.working.zeros(), self.master.zeros(), self.master.zeros()
            self._updated = list(zip(self.master, self.working, self.means, self.squares, self.grads, strict=True))

        # A captured graph reads and writes these in place.
        planned = min(PLANNED_STEPS, max(protocol.timeline.lengths))
        self._starts = torch.zeros(planned, members, protocol.batch_size, dtype=torch.int64, device=device)
        self._keys = torch.zeros(planned, members, dtype=torch.int64, device=device)
        self._factors = torch.zeros(planned, len(SITES) + 3, members, device=device)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self._eval_starts = torch.zeros(protocol.batch_size, dtype=torch.int64, device=device)
        self._eval_total = torch.zeros(members, device=device)
        self._offsets = torch.arange(protocol.block_size + 1, device=device)
        self._host_keys = np.zeros(members, dtype=np.uint64)
        captured = engine.captures(self.kernels)
        self._call_step, self._call_eval = (CapturedCall() if captured else direct_call for _ in range(2))

    def train(self, n_steps: int, cap: int, **knobs: ArrayLike) -> Iterator[int]:
        """Train on the first `cap` tokens, yielding the number of steps done after each one.

        `dropout` broadcasts to [kinds of site, n_steps, members], and the other knobs to [n_steps, members].
        """
        by_step = {name: np.asarray(of) + np.zeros((n_steps, len(self.seeds))) for name, of in knobs.items()}
        for first in range(0, n_steps, len(self._starts)):
            planned = {name: of[..., first : first + len(self._starts), :] for name, of in by_step.items()}
            for keys in self._plan(cap, planned):
                self._host_keys = keys
                self._call_step(self._step)
                self.steps_done += 1
                yield self.steps_done

    def evaluate(self, starts: Tensor) -> Tensor:
        """Each member's mean loss on the windows at `starts`, [batches, batch size]."""
        self._eval_total.zero_()
        for batch in starts:
            self._eval_starts.copy_(batch)
            self._call_eval(self._add_batch_loss)
        return self._eval_total / len(starts)

    def _state(self) -> dict[str, Tensor]:
        groups = {"weight": self.master, "mean": self.means, "square": self.squares}
        return {f"{group}.{name}": kind for group, kinds in groups.items() for name, kind in kinds._asdict().items()}

    def export(self, member: int) -> State:
        """A copy of one member's weights and moments, on the CPU and without the head's padding."""
        vocab = self.protocol.vocab_size
        return {
            name: kind[:, member, :, : vocab if name.endswith("head") else None].to("cpu", copy=True).contiguous()
            for name, kind in self._state().items()
        }

    def restore(self, members: Sequence[State], steps_done: int) -> None:
        """Go on from each member's exported state."""
        for name, kind in self._state().items():
            saved = torch.stack([member[name].to(kind.device) for member in members], 1)
            kind.copy_(F.pad(saved, (0, kind.shape[-1] - saved.shape[-1])))
        for working, master in zip(self.working, self.master, strict=True):
            working.copy_(master)
        self.steps_done = steps_done

    def _plan(self, cap: int, knobs: Mapping[str, NDArray[Any]]) -> NDArray[np.uint64]:
        """The one place where the knobs are applied: they become the factors that a step's kernels read."""
        rates, lrs = np.broadcast_to(knobs["dropout"], (len(SITES), *knobs["lr"].shape)), knobs["lr"]
        steps = range(self.steps_done, self.steps_done + len(lrs))
        counts = np.array(steps)[:, None] + 1
        factors = np.broadcast_arrays(
            *np.minimum(np.round(rates * NOISE_LEVELS), NOISE_LEVELS - 1) / NOISE_LEVELS,
            1 - lrs * knobs["weight_decay"],
            lrs / (1 - ADAM_BETAS[0] ** counts),
            np.sqrt(1 - ADAM_BETAS[1] ** counts),
        )
        keys = dropout_keys(self.seeds, steps)
        if (protocol := self.protocol).shuffles:
            begun = protocol.steps_before(protocol.stream_token_caps.index(cap))  # a new prefix begins a new epoch
            since = range(steps.start - begun, steps.stop - begun)
            starts = shuffled_starts(self.seeds, since, protocol.batch_size, protocol.block_size, cap)
        else:
            starts = batch_starts(self.seeds, steps, protocol.batch_size, cap - protocol.block_size)
        self._starts[: len(steps)] = torch.from_numpy(starts)
        self._keys[: len(steps)] = torch.from_numpy(keys.view(np.int64))
        with np.errstate(over="ignore"):  # an absurd learning rate is left to diverge
            self._factors[: len(steps)] = torch.from_numpy(np.stack(factors, 1).astype(np.float32))
        self._cursor.zero_()
        return keys

    def _windows(self, starts: Tensor) -> Tensor:
        return self.tokens[starts[..., None] + self._offsets].long()

    def _add_batch_loss(self) -> None:
        windows = self._windows(self._eval_starts).expand(len(self.seeds), -1, -1)
        self._eval_total.add_(passes.mean_losses(self.kernels, self.working, windows))

    def _step(self) -> None:
        starts, keys, factors = (
            table.index_select(0, self._cursor)[0] for table in (self._starts, self._keys, self._factors)
        )
        self._cursor.add_(1)
        rates, adamw_factors = factors[: len(SITES)], factors[len(SITES) :]
        dropout = Dropout(rates, keys, self._host_keys)
        passes.write_gradients(self.kernels, self.working, self._windows(starts), dropout, self.grads)
        squared_norm = reduce(torch.add, map(self.kernels.squared_norms, self.grads))
        clip = ((self.protocol.grad_clip or math.inf) / (squared_norm.sqrt() + 1e-6)).clamp(max=1)
        if (members := self._members_by_row) is not None:
            clip, adamw_factors = clip.index_select(0, members), adamw_factors.index_select(1, members)
        update = Update(clip, *adamw_factors)
        for master, working, mean, square, grad in self._updated:
            self.kernels.adamw(master, working, mean, square, grad, update)
