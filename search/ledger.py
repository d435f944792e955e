"""`runs.db`: every run that an output folder has finished, and the settings that it must keep to."""

import json
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.files import check_format_version
from dropout_decay.schedules.schedule import Schedule

FILE_NAME = "runs.db"
FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (kind TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (kind, key));
CREATE TABLE runs (cell TEXT, schedule TEXT, seed INTEGER, losses TEXT NOT NULL, PRIMARY KEY (cell, schedule, seed));
CREATE TABLE labels (cell TEXT, schedule TEXT, seed INTEGER, role TEXT, name TEXT,
                     UNIQUE (cell, schedule, seed, role, name));
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

# What a run was for. A search's leaders are run again to "confirm" them, and a joint search has a static
# "control". A holdout's "selection" runs choose the static rate. "claim" runs test what was chosen.
Role = Literal["run", "search", "confirm", "control", "selection", "claim"]


class Entry(NamedTuple):
    cell_key: str
    role: Role
    run: Run
    losses: Losses


@dataclass(frozen=True)
class Failure:
    time: str
    subject: str
    cause: str


def _identity(cell_key: str, run: Run) -> tuple[str, str, int]:
    return cell_key, json.dumps(run.schedule.definition()), run.seed


class Ledger:
    """Runs with equal knobs and seed are one run, under as many labels as they were asked for by."""

    def __init__(self, folder: Path, *, create: bool = False) -> None:
        self.path = folder / FILE_NAME
        if not (create or self.path.is_file()):
            raise InputError(f"{folder} is not an output folder: it has no {FILE_NAME}. Check the path.")
        with self._transaction() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0 and not create:
                raise InputError(f"The job in {folder} has only just begun. Try again.")
            if version == 0:
                database.executescript(_SCHEMA)
            else:
                check_format_version(self.path, version, FORMAT_VERSION)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                yield database
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot use {self.path} ({error}). Check the disk, and run the same command again. If the file is "
                "damaged, choose another --output-dir: the stage cache still holds the finished runs."
            ) from error

    def facts(self, kind: str) -> dict[str, Any]:
        with self._transaction() as database:
            rows = database.execute("SELECT key, value FROM facts WHERE kind = ? ORDER BY rowid", [kind])
            return {key: json.loads(value) for key, value in rows}

    def fact(self, kind: str, key: str, default: object = None) -> Any:
        with self._transaction() as database:
            stored = database.execute("SELECT value FROM facts WHERE kind = ? AND key = ?", [kind, key]).fetchone()
        return json.loads(stored[0]) if stored else default

    def remember(self, kind: str, key: str, first_value: Callable[[], object]) -> Any:
        """The stored fact, which `first_value` supplies if there is none yet."""
        if (stored := self.fact(kind, key, default=...)) is ...:
            self.note(kind, {key: (stored := json.loads(json.dumps(first_value())))})
        return stored

    def note(self, kind: str, facts: Mapping[str, object]) -> None:
        """Store the facts that are new."""
        rows = [(kind, key, json.dumps(value)) for key, value in facts.items()]
        with self._transaction() as database:
            database.executemany("INSERT OR IGNORE INTO facts VALUES (?, ?, ?)", rows)

    def revise(self, kind: str, key: str, value: object) -> None:
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", [kind, key, json.dumps(value)])

    def note_failure(self, subject: str, cause: str) -> None:
        self.revise("failure", uuid.uuid4().hex, [datetime.now(UTC).isoformat(timespec="seconds"), subject, cause])

    def failures(self) -> list[Failure]:
        return [Failure(*fields) for fields in self.facts("failure").values()]

    def find(self, cell_key: str, runs: Iterable[Run]) -> dict[Run, Losses]:
        query = "SELECT losses FROM runs WHERE cell = ? AND schedule = ? AND seed = ?"
        with self._transaction() as database:
            return {
                run: Losses.from_json(text)
                for run in runs
                for (text,) in database.execute(query, _identity(cell_key, run))
            }

    def label(self, cell_key: str, role: Role, runs: Iterable[Run]) -> None:
        rows = [(*_identity(cell_key, run), role, run.schedule.name) for run in runs]
        with self._transaction() as database:
            database.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?, ?, ?, ?)", rows)

    def add(self, cell_key: str, finished: Mapping[Run, Losses]) -> None:
        rows = [(*_identity(cell_key, run), losses.to_json()) for run, losses in finished.items()]
        with self._transaction() as database:
            database.executemany("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?)", rows)

    def counts(self) -> list[tuple[str, Role, int, int]]:
        """For each cell and role: the runs finished, and the runs asked for so far."""
        with self._transaction() as database:
            return database.execute(
                "SELECT cell, role, COUNT(losses), COUNT(*) FROM labels LEFT JOIN runs USING (cell, schedule, seed) "
                "GROUP BY cell, role ORDER BY MIN(labels.rowid)"
            ).fetchall()

    def count_diverged(self) -> dict[tuple[str, Role], int]:
        with self._transaction() as database:
            rows = database.execute(
                "SELECT cell, role, COUNT(*) FROM runs JOIN labels USING (cell, schedule, seed) "
                "WHERE losses LIKE '%Infinity%' GROUP BY cell, role"
            )
            return {(cell, role): count for cell, role, count in rows}

    def entries(self) -> list[Entry]:
        """The finished runs, in the order in which they were asked for."""
        with self._transaction() as database:
            rows = database.execute(
                "SELECT cell, role, name, schedule, seed, losses FROM labels JOIN runs USING (cell, schedule, seed) "
                "ORDER BY labels.rowid"
            )
            return [
                Entry(cell, role, Run(Schedule(name, **json.loads(schedule)), seed), Losses.from_json(losses))
                for cell, role, name, schedule, seed, losses in rows
            ]
