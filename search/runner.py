"""Training the runs that an output folder does not hold yet."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from dropout_decay.model.engine import ENGINE_VERSION, Engine, choose_engine
from dropout_decay.model.layout import Capacity, measure_capacity
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.frozen import CorpusRecord
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.cell import Cell, cell_name
from dropout_decay.search.ledger import Ledger, Role
from dropout_decay.search.progress import Progress
from dropout_decay.search.run_tree import RunTree
from dropout_decay.search.stage_cache import StageCache


def settle_engine(ledger: Ledger, device: str, precision: str) -> Engine:
    """The engine that the folder began with: runs are only paired if they round alike."""
    stored = Engine(**ledger.remember("job", "engine", lambda: choose_engine(device, precision).model_dump()))
    engine = choose_engine(
        stored.kind if device == "auto" else device, stored.precision if precision == "auto" else precision
    )
    if engine.rounding != stored.rounding:
        versions = "" if stored.version == ENGINE_VERSION else f", engine version {stored.version}"
        raise InputError(
            f"{ledger.path.parent} holds runs from {stored}{versions}, which cannot be paired with runs from "
            f"{engine}. Choose another --output-dir."
        )
    return engine


class Runner:
    def __init__(self, ledger: Ledger, engine: Engine, cache: StageCache) -> None:
        self.ledger, self.engine, self.cache, self.progress = ledger, engine, cache, Progress()
        self.stages_trained = self.stages_reused = 0

    def capacity(self, protocol: Protocol) -> Capacity:
        def measure() -> object:
            return measure_capacity(protocol, self.engine).model_dump()

        return Capacity(**self.ledger.remember("capacity", protocol.fingerprint, measure))

    def register(self, cell: Cell) -> str:
        """Record what the cell is, and return its name in this folder."""
        corpus = cell.corpus

        def describe_corpus() -> object:
            return CorpusRecord.of(corpus.name, corpus.fingerprint, corpus.identity, corpus.passage_hashes).model_dump()

        def describe_cell() -> object:
            name = cell_name(corpus.name, cell.protocol)
            is_taken = any(other["name"] == name for other in self.ledger.facts("cell").values())
            return {
                "name": f"{name}/{cell.key[:6]}" if is_taken else name,
                "corpus": corpus.name,
                "corpus_fingerprint": corpus.fingerprint,
                "corpus_identity": corpus.identity,
                "difficulty": corpus.difficulty,
                "protocol": cell.protocol.model_dump(mode="json"),
                "bits_per_byte_per_nat": cell.bits_per_byte_per_nat(),
            }

        self.ledger.remember("corpus", corpus.fingerprint, describe_corpus)
        return str(self.ledger.remember("cell", cell.key, describe_cell)["name"])

    def train(
        self, cell: Cell, schedules: Sequence[Schedule], seeds: Sequence[int], role: Role, stages: range | None = None
    ) -> dict[Schedule, list[Losses]]:
        """Each schedule's losses by seed, up to the end of `stages`. Only whole runs enter the ledger."""
        protocol, name = cell.protocol, self.register(cell)
        runs = [Run(schedule, seed) for schedule in schedules for seed in seeds]
        stages = stages or range(protocol.n_stages)
        whole_runs = runs if stages.stop == protocol.n_stages else []
        self.ledger.label(cell.key, role, whole_runs)
        finished = self.ledger.find(cell.key, whole_runs)
        tree = RunTree(cell, [run for run in runs if run not in finished], stages.stop, self.engine, self.cache)
        n_asked, n_planned = len(runs) * len(stages), tree.count_untrained()
        self.progress.expect(protocol, (n_planned - n_asked) / protocol.n_stages)
        with self.progress.showing(f"{role} {name}, {len(runs)} runs") if n_planned else nullcontext():
            for ended in tree.train(self.capacity(protocol), partial(self.progress.advance, protocol)):
                finished |= ended
                if whole_runs:
                    self.ledger.add(cell.key, ended)
        self.stages_trained += tree.stages_trained
        self.stages_reused += max(0, n_asked - tree.stages_trained)
        return {schedule: [finished[Run(schedule, seed)] for seed in seeds] for schedule in schedules}
