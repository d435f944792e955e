"""Training the built-in GPT in this process. Runs that begin alike form a tree, whose stages are each trained once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from dropout_decay.base.progress import Progress
from dropout_decay.model.devices.engine import Engine
from dropout_decay.model.devices.layout import DeviceLimits, lay_out, measure_limits
from dropout_decay.model.gpt.stack import State
from dropout_decay.model.kept import save_model
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run
from dropout_decay.model.training import Advance, Span, StageEnd, train_runs
from dropout_decay.search.runs.activity import WorkerStatus, process_name
from dropout_decay.search.runs.cell import GptCell
from dropout_decay.search.runs.executor import Executor, Finished, Task
from dropout_decay.search.runs.identity import stage_keys
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import RoundingRow
from dropout_decay.search.runs.stage_cache import StageCache

# For each stage, the keys to train, each with one of the runs that pass through it.
Plan = list[dict[str, Run]]

_STATE_BYTES_PER_PARAMETER = 12
_FILE_HEADER_BYTES = 4096
_HOST_MEMORY_SHARE = 0.5


class GptExecutor(Executor):
    def __init__(self, engine: Engine, cache: StageCache, progress: Progress, ledger: Ledger | None = None) -> None:
        """A `ledger` keeps whatever changes rounding, so that a resumed job goes on as it began."""
        super().__init__(progress)
        self.engine, self.cache, self.ledger, self._n_runs = engine, cache, ledger, 0

    def _as_before(self, *rows: RoundingRow) -> RoundingRow:
        if self.ledger is None:
            return rows[0]
        self.ledger.add(*rows)
        return self.ledger.all(RoundingRow, key=[rows[0].key])[0]

    def limits(self, protocol: Protocol) -> DeviceLimits:
        measured = RoundingRow(protocol.fingerprint, limits=measure_limits(protocol, self.engine).model_dump())
        return DeviceLimits.model_validate(self._as_before(measured).limits)

    def workers(self) -> list[WorkerStatus]:
        return [WorkerStatus(process_name(), self.engine.device, self._n_runs)]

    def train(self, tasks: Sequence[Task]) -> Iterator[Finished]:
        for task in tasks:
            tree = _RunTree(task, self.engine, self.cache)
            protocol, untrained = tree.protocol, tree.count_untrained()
            limits = self.limits(protocol)
            threads = [lay_out(protocol, max(1, n_runs), limits).threads_per_stack for n_runs in untrained]
            if lay_out(protocol, 1, limits).threads_per_stack > 1:
                # A resumed task has fewer runs left, but must round as before.
                rows = (RoundingRow(keys[-1], threads=threads) for keys in tree.keys.values())
                threads = self._as_before(*rows).threads or threads
            self.progress.expect((sum(untrained) - len(task.runs) * len(task.stages)) * task.stage_work)
            self._n_runs = len(task.runs)
            with self.progress.showing(task.label):
                for ended in tree.train(limits, threads, self.progress):
                    self._n_runs -= len(ended.losses)
                    yield ended


class _RunTree:
    def __init__(self, task: Task, engine: Engine, cache: StageCache) -> None:
        cell = task.cell
        assert isinstance(cell, GptCell)
        self.task, self.protocol, self.corpus, self.n_stages = task, cell.protocol, cell.corpus, task.stages.stop
        self.engine, self.cache = engine, cache
        runs = (*task.runs.values(), *task.keep.values())
        self.keys = {run: stage_keys(cell.key, cell.protocol, run, engine.rounding, self.n_stages) for run in runs}
        # Weights are kept from a run's last state, for which its last stage is trained again if need be.
        self._kept = {self.keys[run][-1] for run in task.keep.values()}
        every_key = {key for keys in self.keys.values() for key in keys}
        self.losses = {key: losses for key in every_key - self._kept if (losses := cache.losses(key))}
        self.state_bytes = _STATE_BYTES_PER_PARAMETER * cell.protocol.params + _FILE_HEADER_BYTES
        self._in_memory: dict[str, State] = {}
        self._temporary: set[str] = set()
        # Checkpoints are written while the next stage trains.
        self._writer = ThreadPoolExecutor(1)

    def _plan(self, runs: Iterable[Run], can_start_from: Callable[[str], bool]) -> Plan:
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
        return list(map(len, self._plan(self.keys, self.cache.has_checkpoint)))

    def _load(self, key: str) -> bool:
        """Into memory at once, where no eviction can take it."""
        if key not in self._in_memory and (state := self.cache.checkpoint(key)):
            self._in_memory[key] = state
        return key in self._in_memory

    def _parents(self, plan: Plan, stage: int) -> list[str]:
        return [self.keys[run][stage - 1] for run in plan[stage].values()] if 0 < stage < self.n_stages else []

    def _unbranched(self, plan: Plan, threads: Sequence[int]) -> Iterator[range]:
        """Spans of stages within which no run starts or branches, so that its stack can simply go on."""
        first = 0
        for stage in range(1, self.n_stages + 1):
            goes_on = plan[stage - 1] and sorted(self._parents(plan, stage)) == sorted(plan[stage - 1])
            if not goes_on or threads[stage] != threads[stage - 1]:
                if plan[first]:
                    yield range(first, stage)
                first = stage

    def _choose_checkpoints(self, plan: Plan) -> tuple[set[str], set[str]]:
        """Those to branch from later, and those that are saved only to resume from.

        The first are whole stages, earliest first, in up to half the budget: more would only evict each other.
        """
        lasting: set[str] = set()
        before_last = plan[: self.protocol.n_stages - 1]
        for keys in before_last:
            if (len(lasting) + len(keys)) * self.state_bytes > self.cache.budget_bytes / 2:
                break
            lasting.update(keys)
        self.cache.make_room(len(lasting) * self.state_bytes)
        has_room = 2 * self.state_bytes <= self.cache.budget_bytes
        return lasting, {key for keys in before_last if has_room for key in keys} - lasting

    def _save_to_resume(self, key: str, parent: str | None, state: State) -> None:
        """It takes the place of the stage before."""
        self.cache.make_room(self.state_bytes)
        self.cache.put_checkpoint(key, state)
        self._temporary.add(key)
        if parent in self._temporary:
            self.cache.drop_checkpoint(parent)

    def _record(self, end: StageEnd, handed_on: set[str], lasting: set[str], temporary: set[str]) -> None:
        *earlier, key = self.keys[end.run][: end.stage + 1]
        if state := end.state:
            if key in handed_on:
                self._in_memory[key] = state
            # The checkpoint first, so that a stage whose losses are stored can be resumed from.
            if key in lasting:
                self._writer.submit(self.cache.put_checkpoint, key, state)
            elif key in temporary:
                self._writer.submit(self._save_to_resume, key, earlier[-1] if earlier else None, state)
            for path, run in self.task.keep.items():
                if self.keys[run][-1] == key:
                    losses = Losses.join([*map(self.losses.__getitem__, earlier), end.losses])
                    save_model(path, state, self.protocol, self.corpus.tokenizer, run, losses, self.corpus.name)
        if key not in self.losses:  # else it was trained again only for want of a checkpoint
            self.losses[key] = end.losses
            self._writer.submit(self.cache.put_losses, key, end.losses)

    def _take_finished(self, waiting: dict[str, Run], stages_trained: int) -> Finished:
        ids = [key for key, run in waiting.items() if all(map(self.losses.__contains__, self.keys[run]))]
        losses = {key: Losses.join([self.losses[of] for of in self.keys[waiting.pop(key)]]) for key in ids}
        return Finished(losses, stages_trained)

    def _train_group(
        self, waiting: dict[str, Run], limits: DeviceLimits, threads: Sequence[int], advance: Advance
    ) -> Iterator[Finished]:
        yield self._take_finished(waiting, 0)
        plan = self._plan(waiting.values(), self._load)
        lasting, temporary = self._choose_checkpoints(plan)
        for stages in self._unbranched(plan, threads):
            runs, first = list(plan[stages[-1]].values()), stages.start
            handed_on = {key for stage in range(stages.stop, self.n_stages) for key in self._parents(plan, stage)}
            handed_on &= plan[stages[-1]].keys()
            wanted = handed_on | lasting | temporary | self._kept
            starts = {run: self._in_memory[self.keys[run][first - 1]] for run in runs if first}
            span = Span(stages, starts, {(run, at) for run in runs for at in stages if self.keys[run][at] in wanted})
            splits = self.corpus.splits
            for ends in train_runs(self.protocol, splits, runs, self.engine, limits, advance, span, threads[first]):
                for end in ends:
                    self._record(end, handed_on, lasting, temporary)
                if ends[0].stage == stages[-1]:
                    yield self._take_finished(waiting, len(ends) * len(stages))
            for key in self._parents(plan, first):
                self._in_memory.pop(key, None)

    def train(self, limits: DeviceLimits, threads: Sequence[int], progress: Progress) -> Iterator[Finished]:
        """`threads` are for each stack, by stage."""
        # Relatives stand together, so that a task too large to branch in memory at once splits between them.
        waiting = sorted(self.task.runs.items(), key=lambda item: (item[1].seed, self.keys[item[1]]))
        size = max(1, int(_HOST_MEMORY_SHARE * psutil.virtual_memory().available / (2 * self.state_bytes)))
        step_work = self.task.stage_work * self.protocol.n_stages / self.protocol.n_steps

        def advance(n_runs: int) -> None:
            progress.advance(n_runs * step_work)

        with self._writer:
            for first in range(0, len(waiting), size):
                yield from self._train_group(dict(waiting[first : first + size]), limits, threads, advance)
