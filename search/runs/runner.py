"""The one loop of every job: take a program's requests, train the runs that the ledger lacks, and give back losses.

A program is a generator, such as a search or a holdout. It yields requests and is sent their losses, so it cannot
tell where or in what order they were trained.
"""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

from dropout_decay.base.files import content_hash, file_label
from dropout_decay.model.run import SUFFIX, WEIGHTS_FOLDER, Losses, Run
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.executor import Executor, Task
from dropout_decay.search.runs.identity import run_id
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import CellRow, CorpusRow, LabelRow, Role, RunRow


class Request(NamedTuple):
    cell: Cell
    schedules: Sequence[Schedule]
    seeds: Sequence[int]
    role: Role
    stages: range | None = None
    """To stop short of the last stage. Only whole runs enter the ledger."""

    def ids(self) -> list[list[str]]:
        """By schedule and seed."""
        stop = self.stages.stop if self.stages else None
        return [[run_id(self.cell.key, Run(of, seed), stop) for seed in self.seeds] for of in self.schedules]


Trained = list[list[Losses]]
"""By schedule and seed."""
type Program[Result] = Generator[list[Request], list[Trained], Result]


def side_by_side[Result](programs: Iterable[Program[Result]]) -> Program[list[Result]]:
    """Independent programs as one, which asks in each round for all that they ask for."""
    listed, results = list(programs), {}
    answers: dict[int, Any] = dict.fromkeys(range(len(listed)))
    while answers:
        asked = {}
        for place, answer in answers.items():
            try:
                asked[place] = listed[place].send(answer)
            except StopIteration as ended:
                results[place] = ended.value
        trained = iter((yield [request for requests in asked.values() for request in requests]) if asked else ())
        answers = {place: list(islice(trained, len(requests))) for place, requests in asked.items()}
    return [results[place] for place in range(len(listed))]


def _difference(cell: CellRow, namesake: CellRow) -> str:
    def settings(of: CellRow) -> dict[str, Any]:
        sizes = {name: [getattr(stage, name) for stage in of.stages] for name in ("unique_tokens", "sampled_tokens")}
        return of.protocol.model_dump(mode="json") if of.protocol else sizes | {"params": of.stages[0].params}

    theirs = settings(namesake)
    differences = [
        f"{name}={'-'.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in settings(cell).items()
        if value != theirs.get(name)
    ]
    return ",".join(differences) or ("other code" if cell.corpus_identity == namesake.corpus_identity else "other text")


class Runner:
    def __init__(self, ledger: Ledger, executor: Executor, *, keeps_weights: bool = False) -> None:
        self.ledger, self.executor, self.progress = ledger, executor, executor.progress
        self.stages_trained = self._stages_asked = 0
        self._keeps_weights, self._names = keeps_weights, {cell.key: cell.name for cell in ledger.all(CellRow)}

    @property
    def stages_reused(self) -> int:
        return max(0, self._stages_asked - self.stages_trained)

    def expect(self, cell: Cell, n_runs: float) -> None:
        """Add runs to the work ahead; a negative number takes some away."""
        self.progress.expect(n_runs * cell.run_work)

    def register(self, cell: Cell) -> str:
        """Record what the cell is, and return its name in this folder."""
        if cell.key not in self._names:
            row = cell.row(cell.name)
            if namesakes := self.ledger.all(CellRow, name=[cell.name]):
                name = f"{cell.name}/{_difference(row, namesakes[0])}"
                numbered = (f"{name} ({number})" for number in count(2))
                row = replace(row, name=next(of for of in chain([name], numbered) if of not in self._names.values()))
            self.ledger.add(CorpusRow(row.corpus_fingerprint, cell.corpus_record), row)
            self._names[cell.key] = row.name
        return self._names[cell.key]

    def run[Result](self, program: Program[Result]) -> Result:
        trained: Any = None
        while True:
            try:
                requests = program.send(trained)
            except StopIteration as ended:
                result: Result = ended.value
                return result
            trained = self.train(requests)

    def train(self, requests: Sequence[Request]) -> list[Trained]:
        losses: dict[str, Losses] = {}
        tasks: list[Task] = []
        ids = [request.ids() for request in requests]
        for request, of_request in zip(requests, ids, strict=True):
            tasks.append(self._task(request, of_request, losses, {key for task in tasks for key in task.runs}))
        whole = {key: run for of in tasks if of.stages.stop == len(of.cell.stages) for key, run in of.runs.items()}
        for ended in self.executor.train([task for task in tasks if task.runs]):
            if rows := [RunRow.of(key, whole[key], of) for key, of in ended.losses.items() if key in whole]:
                self.ledger.add(*rows)
            losses = ended.losses | losses
            self.stages_trained += ended.stages_trained
        return [[[losses[key] for key in by_seed] for by_seed in of_request] for of_request in ids]

    def _task(self, request: Request, ids: list[list[str]], losses: dict[str, Losses], taken: set[str]) -> Task:
        """The request's runs that are neither finished nor `taken` by another task. The finished go into `losses`."""
        cell, role, n_stages = request.cell, request.role, len(request.cell.stages)
        name, stages = self.register(cell), request.stages or range(n_stages)
        runs: list[tuple[str, Run]] = []
        for schedule, by_seed in zip(request.schedules, ids, strict=True):
            schedule.check_stages(n_stages)
            runs += ((key, Run(schedule, seed)) for key, seed in zip(by_seed, request.seeds, strict=True))
        if stages.stop == n_stages:
            self.ledger.add(*(LabelRow(key, role, run.schedule.name, cell.key) for key, run in runs))
            losses |= {row.id: row.losses for row in self.ledger.all(RunRow, id=list(dict(runs)))}
        is_kept = self._keeps_weights and role in ("run", "claim")
        keep = {path: run for _, run in runs if is_kept and not (path := self._weights_path(name, run)).exists()}
        missing = {key: run for key, run in runs[::-1] if run in keep.values() or not (key in losses or key in taken)}
        task = Task(cell, dict(reversed(missing.items())), stages, f"{role} {name}, {len(runs)} runs", keep)
        n_found, work = sum(key in losses and key not in missing for key, _ in runs), len(stages) * task.stage_work
        self.progress.found_done(n_found * work)
        self.progress.expect((n_found + len(missing) - len(runs)) * work)
        self._stages_asked += len(runs) * len(stages)
        return task

    def _weights_path(self, cell_name: str, run: Run) -> Path:
        name, rates = run.schedule.name, run.schedule.dropout
        # A name may be given to other rates later, unless it states them.
        is_plain = run.schedule == Schedule.static(rates[0], len(rates))
        mark = "" if is_plain else f"-{content_hash([name, run.schedule.definition()])[:6]}"
        folder = self.ledger.path.parent / WEIGHTS_FOLDER / file_label(cell_name)
        return folder / f"{file_label(name)}{mark}-seed{run.seed}{SUFFIX}"
