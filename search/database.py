"""The address of Optuna's database, and outlasting its absence."""

import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from sqlalchemy import URL, NullPool, create_engine, exc, make_url

from dropout_decay.base.errors import InputError
from dropout_decay.base.progress import Progress

PATIENCE_SECONDS = 600.0
_LONGEST_PAUSE = 2.0
_EXAMPLE = "postgresql://USER@HOST:5432/DATABASE"
# Without these, a server that vanishes without closing its connections would block a call for hours.
_POSTGRES_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 20, "keepalives_interval": 5, "keepalives_count": 4}

# What PostgreSQL tells the slower of two processes that create the same table or type.
_CREATED_MEANWHILE = ("23505", "42710", "42P07")


class DatabaseError(InputError):
    pass


@dataclass(frozen=True)
class Database:
    """The password is kept apart from the address, so that whatever stores or prints the address is safe."""

    address: str
    password: str | None = field(default=None, repr=False)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        return cls(URL.create("sqlite", database=str(path.absolute())).render_as_string())

    @classmethod
    def of_server(cls, text: str) -> Self:
        try:
            url = make_url(text)
        except exc.ArgumentError, ValueError:
            raise InputError(f"--storage is not a database URL. Write {_EXAMPLE}.") from None
        if url.get_backend_name() not in ("postgresql", "postgres"):
            raise InputError(
                f"--storage takes PostgreSQL, as {_EXAMPLE}. Leave it out for SQLite in the output folder."
            )
        if text.partition("://")[2].partition(":")[2].count("@") > 1 or "@" in text.partition("?")[2]:
            raise InputError("--storage has @ or ? in its password. Write %40 and %3F for them, or use PGPASSWORD.")
        if "sslpassword" in url.query:
            raise InputError("--storage would store sslpassword in the clear. Put it in ~/.pg_service.conf instead.")
        if not find_spec("psycopg"):
            raise InputError("PostgreSQL needs psycopg. Install dropout-decay with its `postgres` extra.")
        query = {key: value for key, value in url.query.items() if key != "password"}
        bare = URL.create("postgresql", url.username, None, url.host, url.port, url.database, query)
        return cls(bare.render_as_string(), url.password or next(iter(url.normalized_query.get("password", ())), None))

    @property
    def is_server(self) -> bool:
        return self.address.startswith("postgresql")

    @property
    def url(self) -> str:
        return self.address.replace("postgresql", "postgresql+psycopg", 1) if self.is_server else self.address

    @property
    def engine_options(self) -> dict[str, Any]:
        if not self.is_server:
            return {"connect_args": {"timeout": 20}}
        secret = {"password": self.password} if self.password else {}
        return {"connect_args": _POSTGRES_TIMEOUTS | secret, "pool_pre_ping": True}

    def __str__(self) -> str:
        return self.address if self.is_server else str(make_url(self.address).database)

    def check(self) -> None:
        engine = create_engine(self.url, poolclass=NullPool, **self.engine_options)
        self.patiently(lambda: engine.connect().close(), seconds=0)

    def patiently[Outcome](self, action: Callable[[], Outcome], seconds: float = PATIENCE_SECONDS) -> Outcome:
        """Repeat `action` while the database is away or busy. It must be safe to repeat from any point."""
        pause, waited = 0.1, 0.0
        while True:
            began = time.monotonic()
            try:
                return action()
            except Exception as error:
                if (fault := _database_fault(error)) is None:
                    raise
                reason = str(fault.orig or fault).strip().splitlines()[0]
                if not self._may_pass(fault) or waited >= seconds:
                    raise DatabaseError(f"Cannot use {self} ({reason}). {self._cure(fault)}") from None
            if not waited:
                Progress.notify(f"Waiting up to {seconds:.0f} s for {self} ({reason}).")
            time.sleep(pause)
            # Capped, so that a laptop's sleep does not use up the patience.
            waited += min(time.monotonic() - began, 30)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _may_pass(self, fault: exc.DBAPIError) -> bool:
        if self.is_server:
            lost_a_race = getattr(fault.orig, "sqlstate", None) in _CREATED_MEANWHILE
            is_away = isinstance(fault, exc.OperationalError | exc.InterfaceError) or fault.connection_invalidated
            return is_away or lost_a_race
        return _sqlite_code(fault) == sqlite3.SQLITE_BUSY or "already exists" in str(fault.orig)

    def _cure(self, fault: exc.DBAPIError) -> str:
        if self.is_server:
            return "Check the server, and the password in the URL, PGPASSWORD or ~/.pgpass. No finished run is lost."
        if _sqlite_code(fault) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return "Delete that file: the same command rebuilds it from the finished runs."
        return "Check the disk. No finished run is lost, and the same command resumes."


def _sqlite_code(fault: exc.DBAPIError) -> int:
    return int(getattr(fault.orig, "sqlite_errorcode", 0)) & 0xFF


def _database_fault(error: BaseException | None) -> exc.DBAPIError | None:
    """Optuna raises errors of its own from the driver's, or while it handles them."""
    while error is not None and not isinstance(error, exc.DBAPIError):
        error = error.__cause__ or error.__context__
    return error
