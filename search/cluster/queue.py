"""The runs that a job waits for, in three tables of a database that it shares with its workers.

Trials stay in Optuna's storage. They cannot serve as the queue: a trial is several runs, and a holdout's runs
are no trials. Each step here is one statement that is safe to repeat, so a process may stop between any two.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from dropout_decay.base.files import check_format_version
from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.database import PATIENCE_SECONDS, Database, DatabaseError

Outcome = TypeVar("Outcome")
# What a process that is leaving allows a call that hangs.
SECONDS_TO_LEAVE = 5


def _in_background(call: Callable[[], Outcome]) -> Future[Outcome]:
    """In a daemon thread, since Python waits at exit for an executor's."""

    def settle() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    future: Future[Outcome] = Future()
    threading.Thread(target=settle, daemon=True).start()
    return future


FILE_NAME = "queue.db"
FORMAT_VERSION = 1
MOST_RETRIES = 3
_ROWS_PER_STATEMENT = 500

# Two columns are stored under other names than the code's, which tables on users' servers already have.
_TABLES = sql.MetaData()
_JOBS = sql.Table(
    "dropout_decay_jobs",
    _TABLES,
    sql.Column("job", sql.Text, primary_key=True),
    sql.Column("format_version", sql.Integer, nullable=False),
    sql.Column("brief", sql.Text, nullable=False, key="spec"),
    sql.Column("engine", sql.Text),
    sql.Column("beat", sql.Double, nullable=False),
    sql.Column("is_finished", sql.Boolean, nullable=False),
)
_WORKERS = sql.Table(
    "dropout_decay_workers",
    _TABLES,
    sql.Column("job", sql.Text, primary_key=True),
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("device", sql.Text, nullable=False),
    sql.Column("beat", sql.Double, nullable=False),
    sql.Column("work_done", sql.Double, nullable=False),
    # Set when it leaves: empty, or what made it.
    sql.Column("farewell", sql.Text, key="exit_cause"),
)
_RUNS = sql.Table(
    "dropout_decay_runs",
    _TABLES,
    sql.Column("job", sql.Text, primary_key=True),
    sql.Column("key", sql.Text, primary_key=True),
    # Null for a run that the job asked for before it was resumed, and has not asked for since.
    sql.Column("position", sql.BigInteger),
    sql.Column("cell", sql.Text, nullable=False),
    sql.Column("n_stages", sql.Integer, nullable=False),
    sql.Column("schedule", sql.Text, nullable=False),
    sql.Column("seed", sql.BigInteger, nullable=False),
    sql.Column("worker", sql.Text),
    sql.Column("interruptions", sql.Integer, nullable=False, default=0),
    sql.Column("losses", sql.Text),
    sql.Column("stages_trained", sql.Integer),
    sql.Column("error", sql.Text),
)
_IS_OPEN = _RUNS.c.losses.is_(None) & _RUNS.c.error.is_(None) & (_RUNS.c.interruptions <= MOST_RETRIES)
_IS_ON_OFFER = _IS_OPEN & _RUNS.c.worker.is_(None) & _RUNS.c.position.is_not(None)


class JobRow(NamedTuple):
    name: str
    beat: float
    is_finished: bool


class WorkerRow(NamedTuple):
    name: str
    device: str
    beat: float
    work_done: float
    exit_cause: str | None
    n_runs: int


class Ending(NamedTuple):
    """A run with neither losses nor an error was interrupted too often."""

    key: str
    losses: Losses | None
    stages_trained: int
    error: str | None


class TakenRuns(NamedTuple):
    cell_key: str
    n_stages: int
    runs: dict[str, Run]


class Queue:
    def __init__(self, database: Database, job: str = "") -> None:
        self.database, self.job, self.patience = database, job, PATIENCE_SECONDS
        # One connection for each process, since a server allows few.
        self._engine = sql.create_engine(
            database.url,
            isolation_level="AUTOCOMMIT",
            pool_size=1,
            max_overflow=0,
            pool_timeout=None,
            **database.engine_options,
        )
        self._insert = postgresql.insert if database.is_server else sqlite.insert

    def close(self) -> None:
        self._engine.dispose()

    def _execute(self, statement: sql.Executable) -> list[Any]:
        def attempt() -> list[Any]:
            with self._engine.connect() as connection:
                result = connection.execute(statement)
                return list(result) if result.returns_rows else []

        return self._patiently(attempt)

    def _patiently(self, action: Callable[[], Outcome]) -> Outcome:
        """Off the calling thread, where Ctrl-C could leave the one connection in mid-statement."""
        pending = _in_background(lambda: self.database.patiently(action, self.patience))
        while not wait([pending], SECONDS_TO_LEAVE).done:
            if self.database.stop_waiting.is_set():
                raise DatabaseError(f"{self.database} does not answer.")
        return pending.result()

    def _select(self, table: sql.Table, *columns: Any) -> sql.Select[Any]:
        return sql.select(*columns).select_from(table).where(table.c.job == self.job)

    def _update(self, table: sql.Table, *conditions: Any) -> sql.Update:
        return table.update().where(table.c.job == self.job, *conditions)

    def _delete(self, table: sql.Table, *conditions: Any) -> None:
        self._execute(table.delete().where(table.c.job == self.job, *conditions))

    def _upsert(self, table: sql.Table, **values: object) -> None:
        insert = self._insert(table).values(job=self.job, **values)
        self._execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values))

    def jobs(self) -> list[JobRow]:
        if not self._patiently(lambda: sql.inspect(self._engine).has_table(_JOBS.name)):
            return []
        return [JobRow(*row) for row in self._execute(sql.select(_JOBS.c.job, _JOBS.c.beat, _JOBS.c.is_finished))]

    def spec(self) -> dict[str, Any]:
        ((version, spec),) = self._execute(self._select(_JOBS, _JOBS.c.format_version, _JOBS.c.spec))
        check_format_version(f"The job {self.job} in {self.database}", version, FORMAT_VERSION)
        return dict(json.loads(spec))

    def engine(self, unless_settled: Mapping[str, object] | None = None) -> dict[str, Any] | None:
        """The first engine that anyone offers is the job's."""
        if unless_settled:
            self._execute(self._update(_JOBS, _JOBS.c.engine.is_(None)).values(engine=json.dumps(unless_settled)))
        ((engine,),) = self._execute(self._select(_JOBS, _JOBS.c.engine))
        return dict(json.loads(engine)) if engine else None

    # What the job does.

    def open(self, spec: Mapping[str, object], engine: Mapping[str, object] | None) -> None:
        """Runs that ended or are in training meanwhile are kept. The job asks again for the others."""
        self._patiently(lambda: _TABLES.create_all(self._engine))
        if any(job.name == self.job for job in self.jobs()):
            self.spec()
        self._delete(_RUNS, _RUNS.c.losses.is_(None), _RUNS.c.worker.is_(None) | _RUNS.c.error.is_not(None))
        self._execute(self._update(_RUNS).values(position=None, interruptions=0))
        self._upsert(_JOBS, format_version=FORMAT_VERSION, spec=json.dumps(spec), beat=time.time(), is_finished=False)
        self.engine(unless_settled=engine)

    def beat_for_job(self, *, is_leaving: bool = False) -> None:
        self._execute(self._update(_JOBS).values(beat=0 if is_leaving else time.time()))

    def finish(self) -> None:
        self._execute(self._update(_JOBS).values(is_finished=True))
        self._delete(_RUNS)

    def add(self, cell_key: str, n_stages: int, runs: Mapping[str, Run]) -> None:
        # Runs that begin alike stand together, so that one worker is likely to take them all.
        ordered = sorted(runs.items(), key=lambda item: (item[1].seed, item[1].schedule.dropout))
        common = {"job": self.job, "cell": cell_key, "n_stages": n_stages}
        rows = [
            common | {"key": key, "position": at, "schedule": json.dumps(run.schedule.definition()), "seed": run.seed}
            for at, (key, run) in enumerate(ordered, time.time_ns())
        ]
        for first in range(0, len(rows), _ROWS_PER_STATEMENT):
            insert = self._insert(_RUNS).values(rows[first : first + _ROWS_PER_STATEMENT])
            self._execute(
                insert.on_conflict_do_update(index_elements=["job", "key"], set_={"position": insert.excluded.position})
            )

    def endings(self) -> list[Ending]:
        columns = _RUNS.c["key", "losses", "stages_trained", "error"]
        return [
            Ending(key, Losses.from_json(losses) if losses else None, stages_trained or 0, error)
            for key, losses, stages_trained, error in self._execute(self._select(_RUNS, *columns).where(~_IS_OPEN))
        ]

    def forget(self, keys: Collection[str]) -> None:
        self._delete(_RUNS, _RUNS.c.key.in_(keys))

    def workers(self) -> list[WorkerRow]:
        held = self._select(_RUNS, sql.func.count()).where(_IS_OPEN, _RUNS.c.worker == _WORKERS.c.name)
        columns = _WORKERS.c["name", "device", "beat", "work_done", "exit_cause"]
        return [WorkerRow(*row) for row in self._execute(self._select(_WORKERS, *columns, held.scalar_subquery()))]

    def dismiss(self, workers: Collection[str]) -> None:
        """Strike them off, and offer again each run that is held by nobody on the list."""
        if workers:
            self._delete(_WORKERS, _WORKERS.c.name.in_(workers))
        is_abandoned = _RUNS.c.worker.is_not(None) & _RUNS.c.worker.not_in(self._select(_WORKERS, _WORKERS.c.name))
        self._execute(
            self._update(_RUNS, _IS_OPEN, is_abandoned).values(worker=None, interruptions=_RUNS.c.interruptions + 1)
        )

    # What a worker does.

    def beat(self, worker: str, device: str, work_done: float, exit_cause: str | None = None) -> None:
        self._upsert(_WORKERS, name=worker, device=device, beat=time.time(), work_done=work_done, exit_cause=exit_cause)

    def next_request(self) -> tuple[str, int] | None:
        """The cell and number of stages of the run that has waited longest."""
        waiting = self._select(_RUNS, _RUNS.c.cell, _RUNS.c.n_stages).where(_IS_ON_OFFER)
        return next(((cell, n) for cell, n in self._execute(waiting.order_by(_RUNS.c.position).limit(1))), None)

    def fair_share(self, fewest_workers: int) -> int:
        """Of the open runs: taking more would leave another worker idle."""
        n_open = self._select(_RUNS, sql.func.count()).where(_IS_OPEN).scalar_subquery()
        n_workers = self._select(_WORKERS, sql.func.count()).where(_WORKERS.c.exit_cause.is_(None)).scalar_subquery()
        ((runs, workers),) = self._execute(sql.select(n_open, n_workers))
        return math.ceil(int(runs) / max(int(workers), fewest_workers, 1))

    def take(self, worker: str, cell_key: str, n_stages: int, most: int) -> TakenRuns:
        is_wanted = _RUNS.c.cell == cell_key, _RUNS.c.n_stages == n_stages
        chosen = self._select(_RUNS, _RUNS.c.key).where(_IS_ON_OFFER, *is_wanted).order_by(_RUNS.c.position).limit(most)
        is_listed = self._select(_WORKERS, 1).where(_WORKERS.c.name == worker).exists()
        # As a plain subquery, PostgreSQL may run this again for each row, and so pass the limit.
        is_chosen = _RUNS.c.key.in_(sql.select(chosen.with_for_update(skip_locked=True).cte()))
        self._execute(self._update(_RUNS, _IS_ON_OFFER, is_listed, is_chosen).values(worker=worker))
        # Read apart, because the take may have been repeated after its answer was lost.
        held = self._select(_RUNS, *_RUNS.c["key", "schedule", "seed"]).where(_IS_OPEN, _RUNS.c.worker == worker)
        rows = self._execute(held.where(*is_wanted))
        runs = {key: Run(Schedule("queued", **json.loads(schedule)), seed) for key, schedule, seed in rows}
        return TakenRuns(cell_key, n_stages, runs)

    def deliver(self, losses: Mapping[str, Losses], stages_trained: Mapping[str, int]) -> None:
        """The first result of a run stands, whoever holds it now."""
        texts = sql.case({key: of.to_json() for key, of in losses.items()}, value=_RUNS.c.key)
        counts = sql.case(dict(stages_trained), value=_RUNS.c.key)
        is_awaited = _RUNS.c.key.in_(losses) & _RUNS.c.losses.is_(None)
        self._execute(self._update(_RUNS, is_awaited).values(losses=texts, stages_trained=counts))

    def fail(self, worker: str, cause: str) -> None:
        self._execute(self._update(_RUNS, _IS_OPEN, _RUNS.c.worker == worker).values(error=cause))

    def hand_back(self, worker: str) -> None:
        self._execute(self._update(_RUNS, _IS_OPEN, _RUNS.c.worker == worker).values(worker=None))
