"""Runs that begin alike form a tree of stages, of which each is trained at most once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import psutil

from dropout_decay.model.engine import Engine
from dropout_decay.model.layout import Capacity
from dropout_decay.model.run import Losses, Run
from dropout_decay.model.stack import State
from dropout_decay.model.training import Advance, Checkpoints, train_runs
from dropout_decay.search.cell import GptCell
from dropout_decay.search.stage_cache import StageCache, stage_keys

# For each stage, the keys to train, each with one of the runs that pass through it.
Plan = list[dict[str, Run]]
Keeper = Callable[[Run, Losses, State], None]
_STATE_BYTES_PER_PARAMETER = 12
_FILE_HEADER_BYTES = 4096
_HOST_MEMORY_SHARE = 0.5


class RunTree(Checkpoints):
    def __init__(
        self,
        cell: GptCell,
        runs: Sequence[Run],
        n_stages: int,
        engine: Engine,
        cache: StageCache,
        keepers: Mapping[Run, Keeper],
    ) -> None:
        """A keeper is given its run's last state, for which the last stage is trained again if need be."""
        self.cell, self.n_stages, self.engine, self.cache = cell, n_stages, engine, cache
        self.keys = {run: stage_keys(cell, run, engine, n_stages) for run in runs}
        every_key = {key for keys in self.keys.values() for key in keys}
        self.keepers, unknown = keepers, {self.keys[run][-1] for run in keepers}
        self.losses = {key: losses for key in every_key - unknown if (losses := cache.losses(key))}
        self.state_bytes = _STATE_BYTES_PER_PARAMETER * cell.protocol.params + _FILE_HEADER_BYTES
        self.stages_trained = 0
        self._in_memory: dict[str, State] = {}
        self._to_hand_on: set[str] = set()
        self._to_save: set[str] = set()
        self._passing: set[str] = set()
        # Checkpoints are written while the next stage trains.
        self._writer = ThreadPoolExecutor(1)

    def _plan(self, runs: Sequence[Run], can_start_from: Callable[[str], bool]) -> Plan:
        plan: Plan = [{} for _ in range(self.n_stages)]
        for run in runs:
            keys = self.keys[run]
            first = next((stage for stage, key in enumerate(keys) if key not in self.losses), self.n_stages)
            while 0 < first < self.n_stages and not can_start_from(keys[first - 1]):
                first -= 1
            for stage in range(first, self.n_stages):
                plan[stage].setdefault(keys[stage], run)
        return plan

    def count_untrained(self) -> list[int]:
        """By stage."""
        return list(map(len, self._plan(list(self.keys), self.cache.has_checkpoint)))

    def _load(self, key: str) -> bool:
        """Into memory at once, where no eviction can take it."""
        if key not in self._in_memory and (state := self.cache.checkpoint(key)):
            self._in_memory[key] = state
        return key in self._in_memory

    def _parents(self, plan: Plan, stage: int) -> list[str]:
        return [self.keys[run][stage - 1] for run in plan[stage].values()] if 0 < stage < self.n_stages else []

    def _legs(self, plan: Plan, threads: Sequence[int]) -> Iterator[range]:
        """Spans of stages within which no run starts or branches, so that its stack can simply go on."""
        first = 0
        for stage in range(1, self.n_stages + 1):
            goes_on = plan[stage - 1] and sorted(self._parents(plan, stage)) == sorted(plan[stage - 1])
            if not goes_on or threads[stage] != threads[stage - 1]:
                if plan[first]:
                    yield range(first, stage)
                first = stage

    def _choose_checkpoints(self, plan: Plan) -> None:
        """Whole stages, earliest first, in up to half the budget: more would only evict each other."""
        self._to_save = set()
        for keys in plan[: self.cell.protocol.n_stages - 1]:
            if (len(self._to_save) + len(keys)) * self.state_bytes > self.cache.budget_bytes / 2:
                break
            self._to_save.update(keys)
        self.cache.make_room(len(self._to_save) * self.state_bytes)

    def state_before(self, run: Run, stage: int) -> State:
        return self._in_memory[self.keys[run][stage - 1]]

    def _save_in_passing(self, key: str, parent: str | None, state: State) -> None:
        """Only for a resume, so it takes the place of the stage before."""
        self.cache.make_room(self.state_bytes)
        self.cache.put_checkpoint(key, state)
        self._passing.add(key)
        if parent in self._passing:
            self.cache.drop_checkpoint(parent)

    def stage_done(self, run: Run, stage: int, losses: Losses, export: Callable[[], State]) -> None:
        key, state = self.keys[run][stage], cache(export)
        if key in self._to_hand_on:
            self._in_memory[key] = state()
        # The checkpoint first, so that a stage whose losses are stored can be resumed from.
        if key in self._to_save:
            self._writer.submit(self.cache.put_checkpoint, key, state())
        elif stage + 1 < self.cell.protocol.n_stages and 2 * self.state_bytes <= self.cache.budget_bytes:
            self._writer.submit(self._save_in_passing, key, self.keys[run][stage - 1] if stage else None, state())
        for kept, keeper in self.keepers.items():
            if self.keys[kept][-1] == key:
                keeper(kept, Losses.join([*map(self.losses.__getitem__, self.keys[kept][:-1]), losses]), state())
        if key not in self.losses:  # else it was trained again only for want of a checkpoint
            self.losses[key] = losses
            self._writer.submit(self.cache.put_losses, key, losses)

    def _take_finished(self, waiting: list[Run]) -> dict[Run, Losses]:
        finished = [run for run in waiting if all(key in self.losses for key in self.keys[run])]
        waiting[:] = [run for run in waiting if run not in finished]
        return {run: Losses.join([self.losses[key] for key in self.keys[run]]) for run in finished}

    def _train_wave(
        self, waiting: list[Run], capacity: Capacity, threads: Sequence[int], advance: Advance
    ) -> Iterator[dict[Run, Losses]]:
        yield self._take_finished(waiting)
        plan = self._plan(waiting, self._load)
        self._choose_checkpoints(plan)
        for leg in self._legs(plan, threads):
            self._to_hand_on = {key for stage in range(leg.stop, self.n_stages) for key in self._parents(plan, stage)}
            self._to_hand_on &= plan[leg[-1]].keys()
            runs, protocol, splits = list(plan[leg[-1]].values()), self.cell.protocol, self.cell.corpus.splits
            for stack in train_runs(protocol, splits, runs, self.engine, capacity, advance, leg, self, threads[leg[0]]):
                self.stages_trained += len(stack) * len(leg)
                yield self._take_finished(waiting)
            for key in self._parents(plan, leg.start):
                self._in_memory.pop(key, None)

    def train(self, capacity: Capacity, threads: Sequence[int], advance: Advance) -> Iterator[dict[Run, Losses]]:
        """Yield runs as they finish. `threads` are for each lane, by stage."""
        # Relatives stand together, so that a request too large to branch in memory at once splits between them.
        waiting = sorted(self.keys, key=lambda run: (run.seed, self.keys[run]))
        wave = max(1, int(_HOST_MEMORY_SHARE * psutil.virtual_memory().available / (2 * self.state_bytes)))
        with self._writer:
            for first in range(0, len(waiting), wave):
                yield from self._train_wave(waiting[first : first + wave], capacity, threads, advance)
