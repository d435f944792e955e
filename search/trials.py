"""One Optuna study, driven by ask and tell so that a batch of trials trains together."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from statistics import fmean

import optuna
from optuna.trial import FrozenTrial, TrialState

from dropout_decay.model.run import Losses
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.annotations import describe_study, describe_trial, draw_leaders
from dropout_decay.search.base_sampler import distributions_of
from dropout_decay.search.budget import Budget
from dropout_decay.search.cell import Cell
from dropout_decay.search.ledger import Role
from dropout_decay.search.runner import Runner
from dropout_decay.search.samplers import Samplers, grid_of
from dropout_decay.search.settings import SearchSettings
from dropout_decay.search.storage import Storage

_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)
Trial = optuna.Trial | FrozenTrial


def mean_losses(runs: Sequence[Losses]) -> list[float]:
    """Validation loss by stage."""
    return [fmean(by_run) for by_run in zip(*(losses.val for losses in runs), strict=True)]


class Search:
    """A trial's score is its final loss, averaged over the seeds and over `cells`, of which there is usually one."""

    def __init__(
        self,
        cells: Sequence[Cell],
        settings: SearchSettings,
        centre: Sequence[float],
        runner: Runner,
        storage: Storage,
        *,
        name_prefix: str = "",
        is_control: bool = False,
    ) -> None:
        self.cells, self.settings, self.runner, self.storage = cells, settings, runner, storage.trials
        self.is_control, self.patiently = is_control, storage.database.patiently
        self.stages = cells[0].stages
        self.space = settings.space.static_control(self.stages) if is_control else settings.space
        self.ranges = self.space.ranges(self.stages)
        self.distributions = distributions_of(self.ranges)
        if any(len(cell.stages) != len(self.stages) for cell in cells):
            raise InputError('With scope = "shared", every cell must have the same number of stages.')
        subject = runner.register(cells[0]) if len(cells) == 1 else f"all {len(cells)} cells"
        self.name = f"{subject}, static control" if is_control else subject
        self.study, centre = self.patiently(lambda: self._open_study(name_prefix + self.name, centre))
        self.samplers = Samplers(settings, self.space, self.stages, centre, cells[0].key)

    def _open_study(self, name: str, centre: Sequence[float]) -> tuple[optuna.Study, Sequence[float]]:
        study = optuna.create_study(
            storage=self.storage,
            study_name=name,
            direction="minimize",
            # Off by default: the schedule with the best final loss is often the worst after the first stage.
            pruner=optuna.pruners.MedianPruner() if self.settings.pruner == "median" else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        stored, definitions = study.user_attrs, {self.runner.register(cell): cell.definition() for cell in self.cells}
        # Neighbouring cells may have found more by the time this study resumes, or is rebuilt from the ledger.
        centre = self.runner.ledger.remember("centre", self.name, lambda: stored.get("centre", list(centre)))
        if "centre" not in stored:
            study.set_metric_names(["final validation loss"])
            study.set_user_attr("protocols", [cell.facts().get("protocol") for cell in self.cells])
            study.set_user_attr("centre", centre)
        describe_study(study, definitions, self.settings.model_dump(mode="json"))
        return study, centre

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.patiently(lambda: self.study.get_trials(deepcopy=False, states=states or _FINISHED))

    def note(self, name: str, value: object) -> None:
        self.patiently(lambda: self.study.set_user_attr(name, value))

    def schedule(self, trial: Trial, cell: Cell) -> Schedule:
        return self.space.schedule(f"trial_{trial.number}", trial.params, cell.stages)

    def expect(self, n_trials: float) -> None:
        for cell in self.cells:
            self.runner.expect(cell, n_trials * len(self.settings.seeds))

    def train(
        self, trials: Sequence[Trial], seeds: Sequence[int], role: Role, stages: range | None = None
    ) -> list[list[Losses]]:
        """Each trial's runs: the first cell's by seed, then the next cell's."""

        def train_in(cell: Cell) -> list[list[Losses]]:
            schedules = [self.schedule(trial, cell) for trial in trials]
            return [*self.runner.train(cell, schedules, seeds, "control" if self.is_control else role, stages).values()]

        by_cell = self.runner.trainer.for_each(train_in, self.cells)
        return [list(chain(*of_trial)) for of_trial in zip(*by_cell, strict=True)]

    def run(self, most_trials: int | None, seconds: float) -> None:
        """Go on until either budget is spent. `most_trials` have been announced to the progress bar."""
        limit = most_trials or math.inf
        if self.settings.sampler == "grid":
            limit = min(limit, math.prod(map(len, grid_of(self.ranges, self.settings.grid_points).values())))
        else:
            self.patiently(self._enqueue_starts)
        done, clock = len(self.trials()), self.runner.trainer.clock
        trial_work = len(self.settings.seeds) * sum(cell.run_work for cell in self.cells)
        self.runner.progress.found_done(min(done, most_trials or 0) * trial_work)
        budget = Budget(
            self.runner.ledger, self.name, self.patiently(lambda: self.study.user_attrs.get("seconds", 0.0))
        )
        is_begun = bool(self.trials(TrialState.RUNNING))
        while size := budget.next_batch(done, self.settings.batch, limit, seconds, is_begun=is_begun):
            began, batch = clock(), self.patiently(partial(self._ask, size))
            self.expect(0 if most_trials else size)
            self._train_and_tell(batch)
            self.patiently(lambda: draw_leaders(self.study))
            done, is_begun = done + size, False
            budget.charge(done, clock() - began)
        self.expect(-max(0, (most_trials or 0) - done))

    def _enqueue_starts(self) -> None:
        """The formula itself, and then as corrected by neighbouring cells."""
        starts: list[dict[str, float]] = []
        for rates in (self.settings.start_rates(self.stages), self.samplers.centre):
            starts += [] if (values := self.space.nearest(rates, self.stages)) in starts else [values]
        for values in starts[len(self.trials(*TrialState)) :]:
            self.study.enqueue_trial(values)

    def _trial_id(self, number: int) -> int:
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        return self.storage.get_trial_id_from_study_id_trial_number(study_id, number)

    def _finish_asking(self, orphan: FrozenTrial, earlier: Sequence[FrozenTrial]) -> None:
        """Ask again in a copy of the study as it was: a sampler that met the half-made trial would answer otherwise."""
        copy = optuna.create_study(direction="minimize", sampler=self.samplers.for_trial(orphan.number))
        copy.add_trials(earlier)
        if fixed := orphan.system_attrs.get("fixed_params"):
            copy.enqueue_trial(fixed)
        copy.ask(self.distributions)
        asked, trial_id = copy.get_trials(deepcopy=False)[-1], self._trial_id(orphan.number)
        for key, value in asked.system_attrs.items():
            self.storage.set_trial_system_attr(trial_id, key, value)
        for name in [name for name in asked.params if name not in orphan.params]:
            self.storage.set_trial_param(trial_id, name, asked.params[name], self.distributions[name])

    def _ask(self, n_trials: int) -> list[optuna.Trial]:
        # Only the holder of the folder's lock asks, so a running trial was interrupted, and is taken up again.
        begun = self.trials(TrialState.RUNNING, TrialState.FAIL, *_FINISHED)
        orphans = {trial.number: trial for trial in begun if trial.state == TrialState.RUNNING}
        batch = []
        for number in [*orphans, *range(len(begun), len(begun) + n_trials)][:n_trials]:
            self.study.sampler = self.samplers.for_trial(number)
            if number in orphans:
                if orphans[number].params.keys() != self.distributions.keys():
                    self._finish_asking(orphans[number], begun[:number])
                trial = optuna.Trial(self.study, self._trial_id(number))
            else:
                trial = self.study.ask(self.distributions)
            for knob, value in self.schedule(trial, self.cells[0]).definition().items():
                trial.set_user_attr(knob, value)
            batch.append(trial)
        return batch

    def _tell(self, number: int, runs: Sequence[Losses]) -> bool:
        """Record the stages so far, unless they were before an interruption. Returns whether the trial goes on."""
        stored = self.storage.get_trial(trial_id := self._trial_id(number))
        if stored.state.is_finished():
            return False
        trial, by_stage = optuna.Trial(self.study, trial_id), mean_losses(runs)
        for stage, loss in enumerate(by_stage, 1):
            if stage not in stored.intermediate_values:
                trial.report(loss, stage)
        is_whole = len(by_stage) == len(self.stages)
        # The verdict is stored: after an interruption, batch-mates that have finished since could change it.
        if not is_whole and stored.user_attrs.get("stages_passed", 0) >= len(by_stage):
            return True
        if not is_whole and not trial.should_prune():
            trial.set_user_attr("stages_passed", len(by_stage))
            return True
        describe_trial(trial, self.schedule(trial, self.cells[0]), self.stages, runs[: len(self.settings.seeds)])
        # A diverged run is infinite, not NaN: a failed trial would be proposed again.
        self.study.tell(trial, by_stage[-1] if is_whole else None, None if is_whole else TrialState.PRUNED)
        return False

    def _train_and_tell(self, batch: list[optuna.Trial]) -> None:
        n_stages = len(self.stages)
        step = n_stages if self.settings.pruner == "none" else 1
        for stop in range(step, n_stages + 1, step):
            trained = zip(
                batch, self.train(batch, self.settings.seeds, "search", range(stop - step, stop)), strict=True
            )
            going_on = [trial for trial, runs in trained if self.patiently(partial(self._tell, trial.number, runs))]
            self.expect((len(batch) - len(going_on)) * (stop / n_stages - 1))
            batch = going_on
