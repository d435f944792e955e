"""The Optuna storage of a job: `study.db` in its folder, or a database server."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import optuna
from alembic.util import CommandError
from optuna.storages import RDBStorage

from dropout_decay.schedules.errors import InputError
from dropout_decay.search.database import Database

FILE_NAME = "study.db"


@dataclass(frozen=True)
class Storage:
    trials: RDBStorage
    database: Database


@contextmanager
def open_storage(folder: Path, server: Database | None = None) -> Iterator[Storage]:
    database = server or Database.of_file(folder / FILE_NAME)
    verbosity = optuna.logging.get_verbosity()
    try:
        trials = database.patiently(lambda: RDBStorage(database.url, database.engine_options), seconds=20)
    except (RuntimeError, CommandError) as error:
        raise InputError(f"{database} is in the format of another version of Optuna. {error}") from error
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield Storage(trials, database)
    finally:
        trials.remove_session()
        trials.engine.dispose()
        optuna.logging.set_verbosity(verbosity)
