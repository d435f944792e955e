"""The Optuna storage of a job: `study.db` in its folder, or a database server.

It is a copy of the ledger's trials, for the dashboard and for users' own code, and is brought up to date whenever a
search opens it. A thread writes to it while the next runs train, so no worker waits for it.
"""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import optuna
from alembic.util import CommandError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial
from optuna_dashboard import save_note
from sqlalchemy.orm import Session

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.database import Database
from dropout_decay.search.trials.notes import describe_study, describe_trial, draw_leaders, note_with_winner

FILE_NAME = "study.db"
_SECONDS_BEHIND = 0.5  # for the next runs to be handed out first
_SECONDS_TO_LEAVE = 3


class Storage:
    def __init__(self, trials: RDBStorage, database: Database, prefix: str) -> None:
        """`prefix` tells this job's studies from others' on a server."""
        self.trials, self.database, self.prefix = trials, database, prefix
        self._writes: SimpleQueue[tuple[float, Callable[[], object]] | None] = SimpleQueue()
        self._hurry, self._ended = threading.Event(), Future[None]()
        # A daemon, since a call to a server that hangs cannot be interrupted.
        threading.Thread(target=self._write_all, daemon=True).start()

    def _write_all(self) -> None:
        try:
            for due, write in iter(self._writes.get, None):
                self._hurry.wait(due - time.monotonic())
                write()
            self._ended.set_result(None)
        except BaseException as error:  # the job waits for this thread
            self._ended.set_exception(error)

    def write_soon(self, write: Callable[[], object]) -> None:
        """It raises the error of any earlier write."""
        if self._ended.done():
            self._ended.result()
        self._writes.put((time.monotonic() + _SECONDS_BEHIND, write))

    def finish_writing(self, seconds: float | None = None) -> None:
        """With a limit, a write's error is not raised, since it would hide why the job is stopping."""
        self._hurry.set()
        self._writes.put(None)
        if wait([self._ended], seconds).done and seconds is None:
            self._ended.result()


@contextmanager
def open_storage(folder: Path, server: Database | None = None, prefix: str = "") -> Iterator[Storage]:
    database = server or Database.of_file(folder / FILE_NAME)
    verbosity = optuna.logging.get_verbosity()
    try:
        trials = database.patiently(lambda: RDBStorage(database.url, database.engine_options), seconds=20)
    except (RuntimeError, CommandError) as error:
        raise InputError(f"{database} is in the format of another version of Optuna. {error}") from error
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    storage = Storage(trials, database, prefix)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield storage
            storage.finish_writing()
    finally:
        storage.finish_writing(_SECONDS_TO_LEAVE)
        trials.remove_session()
        trials.engine.dispose()
        optuna.logging.set_verbosity(verbosity)


@contextmanager
def _one_transaction(storage: RDBStorage) -> Iterator[None]:
    """Optuna commits after each of its calls, unless its session is on a connection that has begun."""
    with storage.engine.connect() as connection:
        connection.begin()  # not as a block, in which Optuna could not try again when it fails to create a trial
        storage.scoped_session.registry.set(Session(connection))
        try:
            yield
            connection.commit()
        finally:
            storage.remove_session()


class _Unnoted(optuna.Trial):
    """All that a trial's first note needs. Optuna's own would read the trial back, and every other note twice."""

    def __init__(self, study: optuna.Study, trial_id: int) -> None:
        write = study._storage.set_study_system_attr
        storage: Any = SimpleNamespace(set_study_system_attr=write, get_study_system_attrs=lambda _: {})
        self.study, self.storage, self._trial_id = study, storage, trial_id


class StoredStudy:
    """Each step is safe to repeat from any point, since the database may go away in the middle of it."""

    def __init__(
        self, storage: Storage, name: str, stages: Sequence[Stage], cells: Mapping[str, Any], settings: dict[str, Any]
    ) -> None:
        self._storage, self._patiently = storage.trials, storage.database.patiently
        self._write_soon, self._latest = storage.write_soon, list[FrozenTrial]()
        # `stages` are the first cell's. A protocol and a user's own cell have different names for their prefixes.
        self._prefixes = {name: of.get("stream_token_caps", of.get("unique_tokens")) for name, of in cells.items()}
        self._prefixes[next(iter(cells))] = [stage.unique_tokens for stage in stages]

        def open_study() -> tuple[optuna.Study, int, list[FrozenTrial]]:
            study = optuna.create_study(
                storage=self._storage, study_name=storage.prefix + name, direction="minimize", load_if_exists=True
            )
            if not study.metric_names:
                study.set_user_attr("protocols", list(cells.values()))
                study.set_metric_names(["final validation loss"])
            describe_study(study, cells, settings)
            return study, self._storage.get_study_id_from_name(study.study_name), study.get_trials(deepcopy=False)

        self._study, self._id, self.trials_at_opening = self._patiently(open_study)
        self._n_finished = len(list(takewhile(lambda trial: trial.state.is_finished(), self.trials_at_opening)))
        self._has_winner = self._patiently(lambda: self._study.user_attrs.get("winner")) is not None

    def show(self, trials: Sequence[FrozenTrial]) -> None:
        """`trials` are all of the search's so far."""
        self._latest = list(trials)
        self._write_soon(partial(self._catch_up, len(trials)))

    def _catch_up(self, n_trials: int) -> None:
        """A trial that has ended by now is written once, and not first as running."""
        if (new := self._latest[self._n_finished : n_trials]) and self._has_winner:
            self._show_winner(None)
            # Last, so that a job which stops before this takes the winner back when it resumes.
            self._record_winner(None)
        for trial in new:
            self._patiently(partial(self._copy, trial))
            self._n_finished += trial.state.is_finished()
        if new and new[-1].state.is_finished():
            self._patiently(lambda: draw_leaders(self._study, trials=self._latest[:n_trials]))

    def name_winner(self, number: int) -> None:
        """It stays named until the search goes on."""
        self._write_soon(partial(self._record_winner, number))
        self._write_soon(partial(self._show_winner, number))

    def _record_winner(self, number: int | None) -> None:
        self._patiently(lambda: self._study.set_user_attr("winner", number))
        self._has_winner = number is not None

    def _show_winner(self, number: int | None) -> None:
        # A note is saved in pieces, so a second attempt must not start from what the first one left.
        note = self._patiently(lambda: note_with_winner(self._study, number))
        self._patiently(lambda: save_note(self._study, note))
        self._patiently(lambda: draw_leaders(self._study, number))

    def _copy(self, trial: FrozenTrial) -> None:
        storage, is_finished = self._storage, trial.state.is_finished()
        try:
            trial_id = storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
        except KeyError:
            with _one_transaction(storage):
                trial_id = storage.create_new_trial(self._id, trial)
                if is_finished:
                    describe_trial(_Unnoted(self._study, trial_id), trial, self._prefixes)
            return
        if not is_finished or (stored := storage.get_trial(trial_id)).state.is_finished():
            return
        with _one_transaction(storage):
            for name in trial.params.keys() - stored.params.keys():  # version 1 could stop in the middle of asking
                storage.set_trial_param(trial_id, name, trial.params[name], trial.distributions[name])
            for name in trial.user_attrs.keys() - stored.user_attrs.keys():
                storage.set_trial_user_attr(trial_id, name, trial.user_attrs[name])
            for stage in trial.intermediate_values.keys() - stored.intermediate_values.keys():
                storage.set_trial_intermediate_value(trial_id, stage, trial.intermediate_values[stage])
            storage.set_trial_state_values(trial_id, trial.state, trial.values)
            describe_trial(optuna.Trial(self._study, trial_id), trial, self._prefixes)
