"""Training the built-in GPT in this process, through the stage cache."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dropout_decay.model.engine import ENGINE_VERSION, Engine, choose_engine
from dropout_decay.model.kept import save_model
from dropout_decay.model.layout import Capacity, lay_out, measure_capacity
from dropout_decay.model.run import Losses, Run
from dropout_decay.model.stack import State
from dropout_decay.schedules.errors import InputError
from dropout_decay.search.activity import WorkerStatus, process_name
from dropout_decay.search.cell import Cell, GptCell
from dropout_decay.search.ledger import Ledger
from dropout_decay.search.progress import Progress
from dropout_decay.search.run_tree import RunTree
from dropout_decay.search.stage_cache import StageCache
from dropout_decay.search.trainer import Finished, Trainer


def engine_like(earlier: Engine, device: str, precision: str, holder: object) -> Engine:
    """An engine whose runs can be paired with those of `earlier`, which `holder` holds: they must round alike."""
    engine = choose_engine(
        earlier.kind if device == "auto" else device, earlier.precision if precision == "auto" else precision
    )
    if engine.rounding != earlier.rounding:
        ours, theirs = (
            f"{of}" if earlier.version == ENGINE_VERSION else f"{of}, engine version {of.version}"
            for of in (engine, earlier)
        )
        raise InputError(
            f"{holder} holds runs from {theirs}, which cannot be paired with runs from {ours}. "
            "Use the same release on that kind of device, or begin another job with another --output-dir."
        )
    return engine


def settle_engine(ledger: Ledger, device: str, precision: str) -> Engine:
    """The engine that the folder began with."""
    stored = Engine(**ledger.remember("job", "engine", lambda: choose_engine(device, precision).model_dump()))
    return engine_like(stored, device, precision, ledger.path.parent)


class GptTrainer(Trainer):
    def __init__(self, engine: Engine, cache: StageCache, progress: Progress, ledger: Ledger | None = None) -> None:
        """A `ledger` keeps whatever changes rounding, so that a resumed job goes on as it began."""
        self.engine, self.cache, self.progress, self.ledger = engine, cache, progress, ledger
        self._n_runs = 0

    def capacity(self, cell: GptCell) -> Capacity:
        def measure() -> dict[str, int]:
            return measure_capacity(cell.protocol, self.engine).model_dump()

        key = cell.protocol.fingerprint
        return Capacity(**(self.ledger.remember("capacity", key, measure) if self.ledger else measure()))

    def _threads(
        self, cell: GptCell, capacity: Capacity, run_keys: Sequence[str], untrained: Sequence[int]
    ) -> list[int]:
        """For each lane, by stage. They are stored: a resumed request has fewer runs left, but must round as before."""
        threads = [lay_out(cell.protocol, max(1, n_runs), capacity).threads_per_lane for n_runs in untrained]
        if self.ledger is None or lay_out(cell.protocol, 1, capacity).threads_per_lane == 1:
            return threads
        self.ledger.note("threads", dict.fromkeys(run_keys, threads))
        return list(self.ledger.fact("threads", run_keys[0]))

    def workers(self) -> list[WorkerStatus]:
        return [WorkerStatus(process_name(), self.engine.device, self._n_runs)]

    def train(self, cell: Cell, runs: Sequence[Run], n_stages: int, keep: Mapping[Run, Path]) -> Iterator[Finished]:
        assert isinstance(cell, GptCell)
        protocol, corpus = cell.protocol, cell.corpus

        def save(run: Run, losses: Losses, state: State) -> None:
            save_model(keep[run], state, protocol, corpus.tokenizer, run, losses, corpus.name)

        tree = RunTree(cell, runs, n_stages, self.engine, self.cache, dict.fromkeys(keep, save))
        capacity, untrained = self.capacity(cell), tree.count_untrained()
        threads = self._threads(cell, capacity, [keys[-1] for keys in tree.keys.values()], untrained)
        self.progress.expect(cell.run_work * sum(untrained) / protocol.n_stages)
        self._n_runs, counted, step_work = len(runs), 0, cell.run_work / protocol.n_steps
        for ended in tree.train(capacity, threads, lambda n_runs: self.progress.advance(n_runs * step_work)):
            yield Finished(ended, tree.stages_trained - counted)
            self._n_runs, counted = self._n_runs - len(ended), tree.stages_trained
