"""A search: one Optuna study, driven by ask and tell so that a batch of trials trains together.

The study lives in memory, and is built from the ledger's trials. A batch enters the ledger whole, once it has ended.
One that was interrupted is asked for again, and is the same, since a sampler's answer depends on earlier trials alone.
"""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import chain, product, takewhile
from statistics import fmean
from typing import Any

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from dropout_decay.base.errors import InputError
from dropout_decay.model.protocol import unused_seeds
from dropout_decay.model.run import Losses, mean_losses
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.rows import Role, SearchRow, TrialRow, search_name
from dropout_decay.search.runs.runner import Program, Request, Runner, Trained
from dropout_decay.search.samplers.choice import Samplers
from dropout_decay.search.settings import SearchSettings
from dropout_decay.search.trials.storage import Storage, StoredStudy

_FIRST_CONFIRMING_SEED = 501
# A batch's last trial records what the callbacks then asked of the study.
_QUEUED, _STOPPED_BY = "dropout_decay:queued", "dropout_decay:stopped_by"
AnyTrial = optuna.Trial | FrozenTrial


class _StoppableStudy(optuna.Study):
    """Optuna's own can be stopped only within `optimize`."""

    is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True

    def take_sampler_state(self, other: optuna.Study) -> None:
        """What a sampler keeps in a study and not in itself, such as its place in a sequence."""
        for name, value in other._storage.get_study_system_attrs(other._study_id).items():
            self._storage.set_study_system_attr(self._study_id, name, value)


def _new_study(name: str, sampler: Any, pruner: Any) -> _StoppableStudy:
    storage = optuna.storages.InMemoryStorage()
    storage.create_new_study([StudyDirection.MINIMIZE], name)
    return _StoppableStudy(name, storage, sampler, pruner)


class Search:
    """A trial's score is its final loss, averaged over the seeds and over `cells`, of which there is usually one."""

    def __init__(
        self,
        cells: Sequence[Cell],
        settings: SearchSettings,
        runner: Runner,
        storage: Storage,
        is_control: bool = False,
        for_a_fit: bool = False,
    ) -> None:
        self.cells, self.settings, self.runner, self.stages = cells, settings, runner, cells[0].stages
        if any(len(cell.stages) != len(self.stages) for cell in cells):
            raise InputError('With scope = "shared", every cell must have the same number of stages.')
        self.space = settings.space.static_control(self.stages) if is_control else settings.space
        self.start = settings.start_schedule(self.stages)
        self.samplers = Samplers(settings, self.space, self.stages, self.start, cells[0].key, for_a_fit)
        self.confirming_seeds = unused_seeds(settings.leader_seeds, _FIRST_CONFIRMING_SEED, settings.seeds)
        self._own_sampler, pruner = settings.objects.for_a_search()
        is_grid = settings.sampler == "grid" or isinstance(self._own_sampler, optuna.samplers.GridSampler)
        firsts = [] if is_grid else [self.space.nearest(of, self.stages) for of in settings.first_trials(self.stages)]
        self._planned = dict(enumerate(values for at, values in enumerate(firsts) if values not in firsts[:at]))
        self._n_first = len(self._planned)

        definitions = {runner.register(cell): cell.definition() for cell in cells}
        self.name = search_name(list(definitions), is_control=is_control)
        runner.ledger.add(SearchRow(self.name, [cell.key for cell in cells], is_control))
        (self.row,) = runner.ledger.all(SearchRow, name=[self.name])
        self._stored = StoredStudy(storage, self.name, self.stages, definitions, settings.model_dump(mode="json"))
        # Off by default: the schedule with the best final loss is often the worst after the first stage.
        named = optuna.pruners.MedianPruner() if settings.pruner == "median" else optuna.pruners.NopPruner()
        self.study = _new_study(self.name, self._own_sampler, pruner or named)
        self._storage = storage
        self._restore()

    def static_control(self) -> Search:
        return Search(self.cells, self.settings, self.runner, self._storage, is_control=True)

    def _restore(self) -> None:
        rows = sorted(self.runner.ledger.all(TrialRow, search=[self.name]), key=lambda row: row.number)
        distributions = self.samplers.distributions
        self.study.add_trials(
            create_trial(
                state=TrialState.COMPLETE if row.runs else TrialState.PRUNED,
                value=row.losses[-1],
                distributions=distributions,
                intermediate_values=dict(enumerate(row.losses, 1)),
                **row.optuna,
            )
            for row in rows
            if row.optuna
        )
        # A job of ledger version 1 kept its trials' parameters in Optuna's storage alone, and may have ended mid-batch.
        beyond = self._stored.trials_at_opening[len(self.trials) :]
        if any(trial.state.is_finished() for trial in beyond):
            self._planned |= {of.number: of.params for of in beyond if of.params.keys() == distributions.keys()}
            self.study.add_trials(adopted := list(takewhile(lambda trial: trial.state.is_finished(), beyond)))
            self.runner.ledger.add(*map(self._row_of, adopted), overwrite=True)
        if not self.row.is_control and len(self.trials) > (self.settings.most_trials or math.inf):
            raise InputError(
                f"{self.name} already has {len(self.trials)} trials in this folder, and a smaller budget cannot take "
                f"them back. Give --trials {len(self.trials)}, or another --output-dir, which reuses the finished runs."
            )
        if self._own_sampler:
            self._replay()
        asked = self.trials[-1].system_attrs if self.trials else {}
        for values in asked.get(_QUEUED, ()):
            self.study.enqueue_trial(values)
        if asked.get(_STOPPED_BY) in self.settings.objects.callback_hashes:
            self.study.stop()
        self._stored.show(self.trials)
        n_found = min(len(self.trials), self.settings.most_trials or 0) * len(self.settings.seeds)
        self.runner.progress.found_done(n_found * sum(cell.run_work for cell in self.cells))

    def _replay(self) -> None:
        """Ask a user's sampler for the finished trials again. Otherwise a seeded one would begin with them anew."""
        trials, size = self.trials, self.settings.batch
        for first in range(0, len(trials), size):
            earlier = _new_study(self.name, self._own_sampler, self.study.pruner)
            earlier.add_trials(trials[:first])
            earlier.take_sampler_state(self.study)
            for trial in trials[first : first + size]:
                if values := trial.system_attrs.get("fixed_params"):
                    earlier.enqueue_trial(values)
                earlier.ask(self.samplers.distributions)
            self.study.take_sampler_state(earlier)
        if isinstance(self._own_sampler, optuna.samplers.GridSampler) and self._own_sampler.is_exhausted(self.study):
            self.study.stop()

    @property
    def trials(self) -> list[FrozenTrial]:
        """Less any that a callback has queued."""
        return [trial for trial in self.study.get_trials(deepcopy=False) if trial.state != TrialState.WAITING]

    def ranked(self, n_trials: int | None = None) -> list[FrozenTrial]:
        """Those of the first `n_trials` that ran to the end, best first."""
        complete = [trial for trial in self.trials[:n_trials] if trial.state == TrialState.COMPLETE]
        return sorted(complete, key=lambda trial: trial.values[0])

    def schedule(self, trial: AnyTrial, cell: Cell) -> Schedule:
        return self.space.schedule(f"trial_{trial.number}", trial.params, cell.stages)

    def expect(self, n_trials: float) -> None:
        for cell in self.cells:
            self.runner.expect(cell, n_trials * len(self.settings.seeds))

    def move_centre(self, centre: Schedule) -> None:
        """From the second batch on, search about this schedule, and begin with it."""
        self.samplers = replace(self.samplers, centre=centre)
        values = self.space.nearest(centre, self.stages)
        if all(trial.params != values for trial in self.trials):
            self._planned.setdefault(self.settings.batch, values)

    def run(self, most_trials: int | None, seconds: float) -> Program[None]:
        """Go on until either budget is spent."""
        limit = min(most_trials or math.inf, self.samplers.n_points)
        size, clock = self.settings.batch, self.runner.executor.clock
        while (done := len(self.trials)) < limit and self.row.seconds + self.row.last_batch_seconds < seconds:
            if self.study.is_stopped:
                return
            if self._n_first > 1 and (best := self.ranked(self._n_first)):
                self.samplers = replace(self.samplers, centre=self.schedule(best[0], self.cells[0]))
            # Batches end at fixed trial numbers, so a resumed study asks what an unbroken one would.
            began, numbers = clock(), range(done, int(min(done - done % size + size, limit)))
            batch = list(map(self._ask, numbers))
            self.expect(0 if self.settings.most_trials else len(batch))
            self._stored.show(self.trials)
            yield from self._train_and_tell(batch)
            spent = clock() - began
            self.row = replace(self.row, seconds=self.row.seconds + spent, last_batch_seconds=spent, winner=None)
            self.runner.ledger.add(self.row, *map(self._row_of, self.trials[done:]), overwrite=True)
            self._stored.show(self.trials)
            self._call_back(self.trials[done:])

    def run_given(self, first: int, trials: Sequence[dict[str, float]]) -> Program[None]:
        """`first` is the number of the first."""
        self._planned |= enumerate(trials, first)
        yield from self.run(first + len(trials), math.inf)

    def _call_back(self, batch: Sequence[FrozenTrial]) -> None:
        """A resumed search keeps the trials that callbacks queued, and stays stopped while it has that callback."""
        objects, stopped_by = self.settings.objects, None
        for trial, (callback, code) in product(batch, zip(objects.callbacks, objects.callback_hashes, strict=True)):
            callback(self.study, deepcopy(trial))
            stopped_by = stopped_by or (code if self.study.is_stopped else None)
        queued = [of.system_attrs["fixed_params"] for of in self.study.get_trials(states=[TrialState.WAITING])]
        if queued or stopped_by:
            last = deepcopy(batch[-1])
            last.system_attrs.update({_QUEUED: queued, _STOPPED_BY: stopped_by})
            self.runner.ledger.add(self._row_of(last), overwrite=True)

    def name_winner(self) -> Program[FrozenTrial]:
        """The best of many trials owes its place partly to noise, so the leaders first run again on fresh seeds."""
        settings, ranked = self.settings, self.ranked()
        self.expect(-max(0, (settings.most_trials or 0) - len(self.trials)))
        if not ranked:
            raise InputError(f"The pruner stopped every trial of {self.name}. Choose one that lets some finish.")
        winner, confirmed = ranked[0], None
        if leaders := ranked[: settings.n_leaders]:
            trained = yield from self._train(leaders, self.confirming_seeds, "confirm")
            finals = [mean_losses(runs)[-1] for runs in trained]
            # Every seed counts equally, those of the search too.
            winner, confirmed = min(
                zip(leaders, finals, strict=True),
                key=lambda pair: pair[0].values[0] * len(settings.seeds) + pair[1] * settings.leader_seeds,
            )
        self.row = replace(self.row, winner=winner.number, confirmed_loss=confirmed)
        self.runner.ledger.add(self.row, overwrite=True)
        self._stored.name_winner(winner.number)
        return winner

    def _ask(self, number: int) -> optuna.Trial:
        if values := self._planned.get(number) or self.samplers.fixed_values(number):
            self.study.enqueue_trial(values)
        self.study.sampler = self._own_sampler or self.samplers.for_trial(number)
        trial = self.study.ask(self.samplers.distributions)
        for knob, value in self.schedule(trial, self.cells[0]).definition().items():
            trial.set_user_attr(knob, value)
        return trial

    def _requests(
        self, trials: Sequence[AnyTrial], seeds: Sequence[int], role: Role, stages: range | None = None
    ) -> list[Request]:
        role = "control" if self.row.is_control else role
        return [Request(cell, [self.schedule(of, cell) for of in trials], seeds, role, stages) for cell in self.cells]

    def _train(self, *request: Any) -> Program[Trained]:
        """Each trial's runs: the first cell's by seed, then the next cell's."""
        by_cell = yield self._requests(*request)
        return [list(chain(*of_trial)) for of_trial in zip(*by_cell, strict=True)]

    def _train_and_tell(self, batch: list[optuna.Trial]) -> Program[None]:
        n_stages, seeds = len(self.stages), self.settings.seeds
        step = n_stages if self.settings.pruner == "none" else 1
        for stop in range(step, n_stages + 1, step):
            trained = yield from self._train(batch, seeds, "search", range(stop - step, stop))
            going_on = []
            for trial, runs in zip(batch, trained, strict=True):
                for stage, loss in list(enumerate(mean_losses(runs), 1))[-step:]:
                    trial.report(loss, stage)
                if stop < n_stages and not trial.should_prune():
                    going_on.append(trial)
                    continue
                self._note_losses(trial, runs)
                # A diverged run is infinite, not NaN: a failed trial would be proposed again.
                self.study.tell(trial, *((loss,) if stop == n_stages else (None, TrialState.PRUNED)))
            self.expect((len(batch) - len(going_on)) * (stop / n_stages - 1))
            if not (batch := going_on):
                return

    def _note_losses(self, trial: optuna.Trial, runs: Sequence[Losses]) -> None:
        """For the dashboard. A trial's losses are means over its cells, so a shared search lists each cell's too."""

        def means(by_run: Iterable[Sequence[float]]) -> list[float | None]:
            return [round(of, 4) if math.isfinite(of) else None for of in map(fmean, zip(*by_run, strict=True))]

        if any(training := means(of.train for of in runs)):
            trial.set_user_attr("train_loss", training)
        if len(self.cells) > 1:
            size = len(self.settings.seeds)
            by_cell = {
                self.runner.register(cell): {
                    "dropout": self.schedule(trial, cell).dropout,
                    "val_loss": means(of.val for of in runs[first : first + size]),
                    "train_loss": means(of.train for of in runs[first : first + size]),
                }
                for cell, first in zip(self.cells, range(0, len(runs), size), strict=True)
            }
            trial.set_user_attr("cells", by_cell)

    def _row_of(self, trial: FrozenTrial) -> TrialRow:
        requests = self._requests([trial], self.settings.seeds, "search") if trial.state == TrialState.COMPLETE else []
        losses = [loss for _, loss in sorted(trial.intermediate_values.items())]
        kept = {"params": trial.params, "user_attrs": trial.user_attrs, "system_attrs": trial.system_attrs}
        return TrialRow(self.name, trial.number, [request.ids()[0] for request in requests], losses, kept)
