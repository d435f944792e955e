"""One Optuna study for each cell, driven by ask and tell so that a batch of trials trains together."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import optuna
from optuna import samplers
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.storages import RDBStorage
from optuna.trial import TrialState
from sqlalchemy import URL

from dropout_decay.schedules.files import content_hash
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.cell import Cell
from dropout_decay.search.runner import Runner
from dropout_decay.search.settings import SearchSettings

FILE_NAME = "study.db"


@contextmanager
def open_storage(folder: Path) -> Iterator[RDBStorage]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    storage = RDBStorage(URL.create("sqlite", database=str((folder / FILE_NAME).absolute())).render_as_string())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()
        optuna.logging.set_verbosity(verbosity)


def _sampler(settings: SearchSettings, cell: Cell, trial_number: int) -> samplers.BaseSampler:
    """A new one for each trial: a single seeded sampler would repeat its first trials after a resume."""

    def seed(*purpose: int) -> int:
        return int(content_hash([settings.seed, cell.key, *purpose])[:8], 16)

    match settings.sampler:
        case "tpe":
            return samplers.TPESampler(seed=seed(trial_number), n_startup_trials=settings.batch, multivariate=True)
        case "gp":
            return samplers.GPSampler(seed=seed(trial_number), n_startup_trials=settings.batch)
        case "qmc":
            # The sequence keeps its place in the study, and needs the same scrambling throughout.
            return samplers.QMCSampler(seed=seed(), scramble=True, warn_independent_sampling=False)
        case "random":
            return samplers.RandomSampler(seed=seed(trial_number))


class CellSearch:
    def __init__(self, cell: Cell, settings: SearchSettings, runner: Runner, storage: RDBStorage) -> None:
        self.cell, self.settings, self.runner, self.storage = cell, settings, runner, storage
        self.family, self.stages = settings.schedule_family, cell.protocol.stages
        self.ranges = self.family.ranges(self.stages)
        self.distributions: dict[str, BaseDistribution] = {
            name: FloatDistribution(*bounds) for name, bounds in self.ranges.items()
        }
        # No pruning: the schedule with the best final loss is often the worst after the first stage.
        self.study = optuna.create_study(
            storage=storage,
            study_name=runner.register(cell),
            direction="minimize",
            pruner=optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        self.study.set_metric_names(["final validation loss"])
        self.study.set_user_attr("protocol", cell.protocol.model_dump(mode="json"))
        self.study.set_user_attr("family", settings.family)

    def _numbers(self, *states: TrialState) -> list[int]:
        return [trial.number for trial in self.study.get_trials(deepcopy=False, states=states)]

    def run(self) -> None:
        """Bring the study up to its budget of finished trials."""
        if not self.study.get_trials(deepcopy=False):
            self.study.enqueue_trial(self.family.clipped_start(self.stages))
        done = len(self._numbers(TrialState.COMPLETE))
        self.runner.progress.expect(self.cell.protocol, -min(done, self.settings.trials) * len(self.settings.seeds))
        while done < self.settings.trials:
            # Batches end at fixed trial numbers, so that a resumed study asks what an unbroken one would.
            batch = self._ask(min(self.settings.batch - done % self.settings.batch, self.settings.trials - done))
            self._train_and_tell(batch)
            done += len(batch)

    def _ask(self, n_trials: int) -> list[optuna.Trial]:
        # The folder is locked, so a running trial was left by a process that died, and is taken up again.
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        orphans = self._numbers(TrialState.RUNNING)
        first_new = len(self._numbers(*(state for state in TrialState if state != TrialState.WAITING)))
        batch = []
        for number in [*orphans, *range(first_new, first_new + n_trials)][:n_trials]:
            self.study.sampler = _sampler(self.settings, self.cell, number)
            if number in orphans:
                trial = optuna.Trial(self.study, self.storage.get_trial_id_from_study_id_trial_number(study_id, number))
                for name, bounds in self.ranges.items():
                    trial.suggest_float(name, *bounds)
            else:
                trial = self.study.ask(self.distributions)
            batch.append(trial)
        return batch

    def _train_and_tell(self, batch: list[optuna.Trial]) -> None:
        schedules = [
            Schedule(f"trial_{trial.number}", tuple(self.family.rates(trial.params, self.stages))) for trial in batch
        ]
        for trial, schedule in zip(batch, schedules, strict=True):
            trial.set_user_attr("dropout", list(schedule.dropout))
        losses = self.runner.train(self.cell, schedules, self.settings.seeds, "search")
        for trial, by_seed in zip(batch, losses.values(), strict=True):
            means = [fmean(by_stage) for by_stage in zip(*(of_seed.val for of_seed in by_seed), strict=True)]
            reported = self.study.get_trials(deepcopy=False)[trial.number].intermediate_values
            for stage, loss in enumerate(means, 1):
                if stage not in reported and math.isfinite(loss):
                    trial.report(loss, stage)
            # A diverged run is infinite, not NaN: a failed trial would be proposed again.
            self.study.tell(trial, means[-1])
