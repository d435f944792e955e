"""Training the runs that an output folder does not hold yet."""

from collections.abc import Sequence
from functools import partial

from dropout_decay.model.engine import ENGINE_VERSION, Engine, choose_engine
from dropout_decay.model.layout import Capacity, measure_capacity
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run
from dropout_decay.model.training import train_runs
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.frozen import CorpusRecord
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.cell import Cell, cell_name
from dropout_decay.search.ledger import Ledger, Role
from dropout_decay.search.progress import Progress


def settle_engine(ledger: Ledger, device: str, precision: str) -> Engine:
    """The engine that the folder began with: runs are only paired if they round alike."""
    stored = Engine(**ledger.remember("job", "engine", lambda: choose_engine(device, precision).model_dump()))
    engine = choose_engine(
        stored.kind if device == "auto" else device, stored.precision if precision == "auto" else precision
    )
    if engine.replace(device=engine.kind) != stored.replace(device=stored.kind):
        versions = "" if stored.version == ENGINE_VERSION else f", engine version {stored.version}"
        raise InputError(
            f"{ledger.path.parent} holds runs from {stored}{versions}, which cannot be paired with runs from "
            f"{engine}. Choose another --output-dir."
        )
    return engine


class Runner:
    def __init__(self, ledger: Ledger, engine: Engine) -> None:
        self.ledger, self.engine, self.progress = ledger, engine, Progress()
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
                "protocol": cell.protocol.model_dump(mode="json"),
                "bits_per_byte_per_nat": cell.bits_per_byte_per_nat(),
            }

        self.ledger.remember("corpus", corpus.fingerprint, describe_corpus)
        return str(self.ledger.remember("cell", cell.key, describe_cell)["name"])

    def train(
        self, cell: Cell, schedules: Sequence[Schedule], seeds: Sequence[int], role: Role
    ) -> dict[Schedule, list[Losses]]:
        """Each schedule's losses by seed. A stack is stored as soon as it ends."""
        runs = [Run(schedule, seed) for schedule in schedules for seed in seeds]
        protocol, name = cell.protocol, self.register(cell)
        self.ledger.label(cell.key, role, runs)
        finished = self.ledger.find(cell.key, runs)
        missing = list({(run.schedule.dropout, run.seed): run for run in runs if run not in finished}.values())
        self.progress.expect(protocol, len(missing) - len(runs))
        self.stages_reused += (len(runs) - len(missing)) * protocol.n_stages
        if missing:
            advance = partial(self.progress.advance, protocol)
            with self.progress.showing(f"{role} {name}, {len(missing)} runs"):
                for stack in train_runs(
                    protocol, cell.corpus.splits, missing, self.engine, self.capacity(protocol), advance
                ):
                    self.ledger.add(cell.key, stack)
                    self.stages_trained += len(stack) * protocol.n_stages
            finished = self.ledger.find(cell.key, runs)
        return {schedule: [finished[Run(schedule, seed)] for seed in seeds] for schedule in schedules}
