"""Training the runs that an output folder does not hold yet."""

from collections.abc import Sequence
from pathlib import Path

from dropout_decay.model.kept import SUFFIX, WEIGHTS_FOLDER
from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.files import content_hash, file_label
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.cell import Cell
from dropout_decay.search.ledger import Ledger, Role
from dropout_decay.search.progress import Progress
from dropout_decay.search.trainer import Trainer


class Runner:
    def __init__(self, ledger: Ledger, trainer: Trainer, progress: Progress, *, keeps_weights: bool = False) -> None:
        self.ledger, self.trainer, self.progress, self.keeps_weights = ledger, trainer, progress, keeps_weights
        self.stages_trained = self._stages_asked = 0
        self._names = {key: str(cell["name"]) for key, cell in ledger.facts("cell").items()}

    @property
    def stages_reused(self) -> int:
        return max(0, self._stages_asked - self.stages_trained)

    def expect(self, cell: Cell, n_runs: float) -> None:
        """Add runs to the work ahead; a negative number takes some away."""
        self.progress.expect(n_runs * cell.run_work)

    def register(self, cell: Cell) -> str:
        """Record what the cell is, and return its name in this folder."""
        if cell.key not in self._names:
            corpus = cell.corpus_record
            name = f"{cell.name}/{cell.key[:6]}" if cell.name in self._names.values() else cell.name
            record = cell.facts() | {
                "name": name,
                "corpus": corpus.name,
                "corpus_fingerprint": corpus.fingerprint,
                "corpus_identity": corpus.identity,
                "difficulty": cell.stages[0].difficulty,
                "bits_per_byte_per_nat": cell.bits_per_byte_per_nat(),
            }
            self.ledger.note("corpus", {str(corpus.fingerprint): corpus.model_dump()})
            self.ledger.note("cell", {cell.key: record})
            self._names[cell.key] = name
        return self._names[cell.key]

    def _weights_to_keep(self, cell_name: str, runs: Sequence[Run]) -> dict[Run, Path]:
        folder = self.ledger.path.parent / WEIGHTS_FOLDER / file_label(cell_name)
        paths = {}
        for run in runs:
            name, rates = run.schedule.name, run.schedule.dropout
            # A name may be given to other rates later, unless it states them.
            is_plain = run.schedule == Schedule.static(rates[0], len(rates))
            mark = "" if is_plain else f"-{content_hash([name, run.schedule.definition()])[:6]}"
            paths[run] = folder / f"{file_label(name)}{mark}-seed{run.seed}{SUFFIX}"
        return {run: path for run, path in paths.items() if not path.exists()}

    def train(
        self, cell: Cell, schedules: Sequence[Schedule], seeds: Sequence[int], role: Role, stages: range | None = None
    ) -> dict[Schedule, list[Losses]]:
        """Each schedule's losses by seed, up to the end of `stages`. Only whole runs enter the ledger."""
        name, n_stages = self.register(cell), len(cell.stages)
        for schedule in schedules:
            schedule.check_stages(n_stages)
        runs = [Run(schedule, seed) for schedule in schedules for seed in seeds]
        stages = stages or range(n_stages)
        whole_runs = runs if stages.stop == n_stages else []
        self.ledger.label(cell.key, role, whole_runs)
        finished = self.ledger.find(cell.key, whole_runs)
        self._stages_asked += len(runs) * len(stages)
        self.progress.found_done(len(finished) * cell.run_work * len(stages) / n_stages)
        # The trainer announces what it really has to train.
        self.expect(cell, (len(finished) - len(runs)) * len(stages) / n_stages)
        keep = self._weights_to_keep(name, runs) if self.keeps_weights and role in ("run", "claim") else {}
        if missing := [run for run in runs if run not in finished or run in keep]:
            with self.progress.showing(f"{role} {name}, {len(runs)} runs"):
                for ended in self.trainer.train(cell, missing, stages.stop, keep):
                    if whole_runs and ended.losses:
                        self.ledger.add(cell.key, ended.losses)
                    finished = ended.losses | finished
                    self.stages_trained += ended.stages_trained
        return {schedule: [finished[Run(schedule, seed)] for seed in seeds] for schedule in schedules}
