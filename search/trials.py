"""One Optuna study, driven by ask and tell so that a batch of trials trains together."""

import math
import time
from collections.abc import Sequence
from statistics import fmean

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from dropout_decay.model.run import Run
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.annotations import describe_study, describe_trial, draw_leaders
from dropout_decay.search.cell import Cell
from dropout_decay.search.ledger import Role
from dropout_decay.search.runner import Runner
from dropout_decay.search.samplers import Samplers, grid_of
from dropout_decay.search.settings import SearchSettings

_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)
Trial = optuna.Trial | FrozenTrial


class Search:
    """A trial's score is its final loss, averaged over the seeds and over `cells`, of which there is usually one."""

    def __init__(
        self,
        cells: Sequence[Cell],
        settings: SearchSettings,
        centre: Sequence[float],
        runner: Runner,
        storage: RDBStorage,
        *,
        is_control: bool = False,
    ) -> None:
        self.cells, self.settings, self.runner, self.storage = cells, settings, runner, storage
        self.is_control = is_control
        self.space = settings.space.static_control() if is_control else settings.space
        self.stages, self.ranges = cells[0].stages, self.space.ranges(cells[0].stages)
        if any(len(cell.stages) != len(self.stages) for cell in cells):
            raise InputError('With scope = "shared", every cell must have the same number of stages.')
        name = runner.register(cells[0]) if len(cells) == 1 else f"all {len(cells)} cells"
        self.study = optuna.create_study(
            storage=storage,
            study_name=f"{name}, static control" if is_control else name,
            direction="minimize",
            # Off by default: the schedule with the best final loss is often the worst after the first stage.
            pruner=optuna.pruners.MedianPruner() if settings.pruner == "median" else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        if "centre" not in self.study.user_attrs:
            self.study.set_metric_names(["final validation loss"])
            self.study.set_user_attr("protocols", [cell.protocol.model_dump(mode="json") for cell in cells])
            # Kept, because neighbouring cells may have found more by the time this study resumes.
            self.study.set_user_attr("centre", list(centre))
        protocols = {runner.register(cell): cell.protocol.model_dump(mode="json") for cell in cells}
        describe_study(self.study, protocols, settings.model_dump(mode="json"))
        self.samplers = Samplers(settings, self.space, self.stages, self.study.user_attrs["centre"], cells[0].key)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or _FINISHED)

    def schedule(self, trial: Trial, cell: Cell) -> Schedule:
        return self.space.schedule(f"trial_{trial.number}", trial.params, cell.stages)

    def expect(self, n_trials: float) -> None:
        for cell in self.cells:
            self.runner.progress.expect(cell.protocol, n_trials * len(self.settings.seeds))

    def mean_losses(
        self, trials: Sequence[Trial], seeds: Sequence[int], role: Role, stages: range | None = None
    ) -> list[list[float]]:
        """Each trial's validation loss by stage."""
        by_trial: list[list[tuple[float, ...]]] = [[] for _ in trials]
        for cell in self.cells:
            schedules = [self.schedule(trial, cell) for trial in trials]
            trained = self.runner.train(cell, schedules, seeds, "control" if self.is_control else role, stages)
            for runs, by_seed in zip(by_trial, trained.values(), strict=True):
                runs += [losses.val for losses in by_seed]
        return [[fmean(by_stage) for by_stage in zip(*runs, strict=True)] for runs in by_trial]

    def run(self, most_trials: int | None, seconds: float) -> None:
        """Go on until either budget is spent. `most_trials` have been announced to the progress bar."""
        limit = most_trials or math.inf
        if self.settings.sampler == "grid":
            limit = min(limit, math.prod(map(len, grid_of(self.ranges, self.settings.grid_points).values())))
        else:
            self._enqueue_starts()
        done, n_trained, batch_seconds = len(self.trials()), 0, 0.0
        spent = self.study.user_attrs.get("seconds", 0.0)
        while done < limit and (spent + batch_seconds < seconds or self.trials(TrialState.RUNNING)):
            began = time.monotonic()
            # Batches end at fixed trial numbers, so that a resumed study asks what an unbroken one would.
            batch = self._ask(int(min(self.settings.batch - done % self.settings.batch, limit - done)))
            self.expect(0 if most_trials else len(batch))
            self._train_and_tell(batch)
            draw_leaders(self.study)
            batch_seconds = time.monotonic() - began
            done, n_trained, spent = done + len(batch), n_trained + len(batch), spent + batch_seconds
            self.study.set_user_attr("seconds", spent)
        self.expect(n_trained - most_trials if most_trials else 0)

    def _enqueue_starts(self) -> None:
        """The formula itself, and then as corrected by neighbouring cells."""
        starts: list[dict[str, float]] = []
        for rates in (self.settings.start_rates(self.stages), self.samplers.centre):
            starts += [] if (values := self.space.nearest(rates, self.stages)) in starts else [values]
        for values in starts[len(self.trials(*TrialState)) :]:
            self.study.enqueue_trial(values)

    def _ask(self, n_trials: int) -> list[optuna.Trial]:
        distributions: dict[str, BaseDistribution] = {
            name: FloatDistribution(*bounds, log=name == "lr") for name, bounds in self.ranges.items()
        }
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        # The folder is locked, so a running trial was left by a process that died, and is taken up again.
        orphans = [trial.number for trial in self.trials(TrialState.RUNNING)]
        first_new = len(self.trials()) + len(orphans)
        batch = []
        for number in [*orphans, *range(first_new, first_new + n_trials)][:n_trials]:
            self.study.sampler = self.samplers.for_trial(number)
            if number in orphans:
                trial = optuna.Trial(self.study, self.storage.get_trial_id_from_study_id_trial_number(study_id, number))
                for name, bounds in self.ranges.items():
                    trial.suggest_float(name, *bounds, log=name == "lr")
            else:
                trial = self.study.ask(distributions)
            for knob, value in self.schedule(trial, self.cells[0]).definition().items():
                trial.set_user_attr(knob, value)
            batch.append(trial)
        return batch

    def _train_and_tell(self, batch: list[optuna.Trial]) -> None:
        n_stages = len(self.stages)
        step = n_stages if self.settings.pruner == "none" else 1
        for stop in range(step, n_stages + 1, step):
            losses = self.mean_losses(batch, self.settings.seeds, "search", range(stop - step, stop))
            for trial, by_stage in list(zip(batch, losses, strict=True)):
                reported = self.trials(*TrialState)[trial.number].intermediate_values
                for stage, loss in enumerate(by_stage, 1):
                    if stage not in reported:
                        trial.report(loss, stage)
                if stop == n_stages:
                    schedule = self.schedule(trial, self.cells[0])
                    runs = self.runner.ledger.find(self.cells[0].key, [Run(schedule, of) for of in self.settings.seeds])
                    describe_trial(trial, schedule, self.stages, list(runs.values()))
                    # A diverged run is infinite, not NaN: a failed trial would be proposed again.
                    self.study.tell(trial, by_stage[-1])
                elif trial.should_prune():
                    self.study.tell(trial, state=TrialState.PRUNED)
                    self.expect(stop / n_stages - 1)
                    batch = [other for other in batch if other is not trial]
