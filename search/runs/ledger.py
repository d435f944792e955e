"""`runs.db`: every run, trial and claim that an output folder has finished, and the settings that it must keep to."""

import itertools
import json
import sqlite3
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

import sqlalchemy as sql
from pydantic import BaseModel, TypeAdapter
from sqlalchemy.dialects import sqlite

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import atomic_path, check_format_version
from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.migration import rows_of_version_1
from dropout_decay.search.runs.rows import CellRow, Failure, FolderRow, LabelRow, Role, Row, RunRow

FILE_NAME = "runs.db"
FORMAT_VERSION = 2
# What a job writes beside it.
JOB_FILES = (
    *("results.parquet", "results.csv", "trace.parquet", "study.db", "join.json", "report.html"),
    *("formula.json", "holdout.json", "search.json", "activity.json"),
)


class _Text(sql.TypeDecorator[str]):
    """A name from a file system need not be valid Unicode."""

    impl, cache_ok = sql.Text, True

    def process_bind_param(self, value: str | None, dialect: sql.Dialect) -> str | None:
        return value and value.encode("utf-8", "replace").decode()


_SCALARS: dict[object, Any] = {str: _Text, int: sql.Integer, float: sql.Double, bool: sql.Boolean, Role: sql.Text}
_METADATA = sql.MetaData()


def _table(kind: type[Row]) -> sql.Table:
    def column(place: int, name: str, annotation: Any) -> sql.Column[Any]:
        is_optional = get_origin(annotation) is UnionType
        stored = _SCALARS.get(get_args(annotation)[0] if is_optional else annotation, sql.JSON(none_as_null=True))
        return sql.Column(name, stored, primary_key=place < kind.N_KEYS, nullable=is_optional)

    columns = (column(place, field.name, field.type) for place, field in enumerate(fields(kind)))
    return sql.Table(kind.__name__.removesuffix("Row").lower(), _METADATA, *columns)


_TABLES = {kind: _table(kind) for kind in Row.__subclasses__()}
_RUNS, _LABELS = _TABLES[RunRow], _TABLES[LabelRow]


_reader: Callable[[Any], TypeAdapter[Any]] = cache(lambda kind: TypeAdapter(list[kind]))  # type: ignore[valid-type]


def _plain(value: Any) -> Any:
    return value.model_dump() if isinstance(value, BaseModel) else vars(value)


def _connect(path: Path | str) -> sql.Engine:
    return sql.create_engine(
        "sqlite://",
        creator=partial(sqlite3.connect, path, timeout=60, check_same_thread=False),
        poolclass=sql.NullPool if isinstance(path, Path) else sql.StaticPool,
        json_serializer=partial(json.dumps, default=_plain),
    )


class Entry(NamedTuple):
    cell_key: str
    role: Role
    run_id: str
    run: Run
    losses: Losses


class Count(NamedTuple):
    cell: str
    role: Role
    finished: int
    asked: int
    diverged: int


class Ledger:
    def __init__(self, folder: Path, *, create: bool = False) -> None:
        """Only the holder of the folder's lock may `create`. Others see an older version migrated, in memory alone."""
        self.path = folder / FILE_NAME
        if not (create or self.path.is_file()):
            raise InputError(f"{folder} is not an output folder: it has no {FILE_NAME}. Check the path.")
        self._engine = _connect(self.path)
        with self._transaction() as database:
            version = database.exec_driver_sql("PRAGMA user_version").scalar()
            if not (version or create):
                raise InputError(f"The job in {folder} has only just begun. Try again.")
            check_format_version(self.path, version or FORMAT_VERSION, FORMAT_VERSION)
            if version == FORMAT_VERSION:
                return
            rows = list(rows_of_version_1(database, folder)) if version else []
        if create:
            with atomic_path(self.path) as scratch:
                self._begin(scratch, rows)
            self._engine = _connect(self.path)
        else:
            self._begin(":memory:", rows)

    def _begin(self, place: Path | str, rows: Sequence[Row]) -> None:
        self._engine = _connect(place)
        with self._transaction() as database:
            database.exec_driver_sql("BEGIN")  # or the driver would commit each table alone
            _METADATA.create_all(database, checkfirst=False)
            database.exec_driver_sql(f"PRAGMA user_version = {FORMAT_VERSION}")
        self.add(*rows, FolderRow(id=uuid.uuid4().hex))

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as database:
                yield database
        except sql.exc.DBAPIError as error:
            raise InputError(
                f"Cannot use {self.path} ({error.orig}). Check the disk, and run the same command again. If the file "
                "is damaged, choose another --output-dir: the stage cache still holds the finished runs."
            ) from error

    def all[AnyRow: Row](self, kind: type[AnyRow], **among: Collection[object]) -> list[AnyRow]:
        """In the order of their first writing, and only those whose named fields are among the given values."""
        table = _TABLES[kind]
        query = table.select().where(*(table.c[name].in_(values) for name, values in among.items()))
        with self._transaction() as database:
            rows = database.execute(query.order_by(sql.text("rowid"))).mappings()
            return list(_reader(kind).validate_python(list(map(dict, rows))))

    def add(self, *rows: Row, overwrite: bool = False) -> None:
        """In one transaction. A row whose key is there already is left alone, unless it is to `overwrite`."""
        with self._transaction() as database:
            for kind, alike in itertools.groupby(rows, type):
                insert = sqlite.insert(table := _TABLES[kind])
                update = insert.on_conflict_do_update(index_elements=table.primary_key, set_=dict(insert.excluded))
                database.execute(update if overwrite else insert.on_conflict_do_nothing(), list(map(vars, alike)))

    @property
    def folder(self) -> FolderRow:
        return self.all(FolderRow)[0]

    def change_folder(self, **changes: Any) -> None:
        self.add(replace(self.folder, **changes), overwrite=True)

    def add_failure(self, subject: str, cause: str) -> None:
        self.add(Failure(datetime.now(UTC).isoformat(timespec="seconds"), subject, cause))

    def seeds_chosen_on(self, corpora: Collection[str]) -> set[int]:
        """Those of every finished run on these corpora that was not for a claim."""
        cells = _TABLES[CellRow]
        labels = _LABELS.join(_RUNS, _RUNS.c.id == _LABELS.c.run).join(cells, cells.c.key == _LABELS.c.cell)
        query = sql.select(_RUNS.c.seed).select_from(labels).distinct()
        with self._transaction() as database:
            return set(database.scalars(query.where(_LABELS.c.role != "claim", cells.c.corpus.in_(corpora))))

    def counts(self) -> list[Count]:
        """Of the runs asked for so far, by cell and role."""
        counts = sql.func.count(_RUNS.c.id), sql.func.count(), sql.func.count().filter(_RUNS.c.diverged)
        query = sql.select(_LABELS.c.cell, _LABELS.c.role, *counts).outerjoin(_RUNS, _RUNS.c.id == _LABELS.c.run)
        with self._transaction() as database:
            rows = database.execute(query.group_by(*_LABELS.c["cell", "role"]).order_by(sql.text("min(label.rowid)")))
            return [Count(*row) for row in rows]

    def entries(self) -> list[Entry]:
        """The finished runs under each of their labels, in the order in which they were asked for."""
        runs = {row.id: row for row in self.all(RunRow)}
        return [
            Entry(label.cell, label.role, row.id, Run(Schedule(label.name, **row.schedule), row.seed), row.losses)
            for label in self.all(LabelRow)
            if (row := runs.get(label.run))
        ]
