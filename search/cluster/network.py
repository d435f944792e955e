"""Dask's servers as a job runs them: mutual TLS, no HTTP port, and a file that lets a worker in."""

import os
import socket
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import dask
import distributed
from distributed.utils import LoopRunner, silence_logging_cmgr, sync
from pydantic import Field

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import atomic_path, check_json_version
from dropout_decay.base.record import Record

FORMAT_VERSION = 1
_CREDENTIAL_SECONDS = 300 * 86_400  # Dask's certificates last a year
# Nobody looks at a dashboard, so the timers that feed it would only take the interpreter's lock from the trainer.
_QUIET = {"worker.profile.enabled": False, "admin.tick.interval": "1s", "admin.system-monitor.interval": "10s"}


class _Socket(ssl.SSLSocket):
    """A write to a dead peer leaves its error in OpenSSL's queue, where it would close the thread's other connections.

    See https://github.com/python/cpython/issues/148594.
    """

    def send(self, data: Any, flags: int = 0) -> int:
        try:
            return super().send(data, flags)
        except ssl.SSLError:  # such as a full buffer, which leaves nothing behind
            raise
        except OSError:
            with suppress(ssl.SSLError):  # Python empties the queue when it refuses a list of ciphers
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")
            raise


class _Security(distributed.Security):
    def _get_tls_context(self, tls: dict[str, Any], purpose: ssl.Purpose) -> Any:
        context = super()._get_tls_context(tls, purpose)  # type: ignore[no-untyped-call]
        context.sslsocket_class = _Socket
        return context


class JoinFile(Record):
    """Whoever reads it can run code as the job's owner. A job that has finished leaves one without credentials."""

    format_version: int = FORMAT_VERSION
    job: str
    machine: str = Field(default_factory=socket.gethostname)
    host: str = ""
    port: int = 0
    certificate: str = ""
    key: str = Field(default="", repr=False)
    made_at: float = Field(default_factory=time.time)

    @classmethod
    def read(cls, path: Path) -> Self:
        check_json_version(path, FORMAT_VERSION)
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not a job's join file"
            raise InputError(f"Cannot use {path} ({cause}). Give the job's folder, or its join.json.") from None

    def write(self, path: Path) -> None:
        with atomic_path(path) as scratch:
            scratch.touch(0o600)
            if not _is_private(scratch):
                raise InputError(f"{path.parent} cannot keep a file from other users. Choose another --output-dir.")
            scratch.write_text(self.model_dump_json(indent=2), encoding="utf-8")

    @property
    def security(self) -> distributed.Security:
        parts = {"cert": self.certificate, "key": self.key}
        roles = {f"tls_{role}_{part}": parts[part] for role in ("client", "scheduler", "worker") for part in parts}
        return _Security(require_encryption=True, tls_ca_file=self.certificate, **roles)  # type: ignore[no-untyped-call]


def _is_private(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid() and not path.stat().st_mode & 0o077


class _WithoutHttp:
    def start_http_server(self, *arguments: Any, **named: Any) -> None:
        """Dask has no setting that keeps this port shut."""


class Scheduler(_WithoutHttp, distributed.Scheduler): ...


class Worker(_WithoutHttp, distributed.Worker): ...


@contextmanager
def running(kind: type[Scheduler | Worker], **options: Any) -> Iterator[Any]:
    """On a thread of its own, so that signals reach the caller and a notebook's event loop is left alone."""

    async def start() -> Any:
        with dask.config.set({f"distributed.{name}": value for name, value in _QUIET.items()}):
            return await kind(protocol="tls", local_directory=scratch, **options)

    with ExitStack() as cleanup:
        # Dask imports from its scratch folder, which by default is one that all users share.
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dropout-decay-"))
        for logger in ("distributed", "tornado"):
            cleanup.enter_context(silence_logging_cmgr("critical", logger))
        (runner := LoopRunner()).start()
        cleanup.callback(runner.stop)
        server = sync(runner.loop, start)
        try:
            yield server
        finally:
            with suppress(OSError):  # a peer that is suspended never answers
                sync(runner.loop, server.close, timeout=1, callback_timeout=5)


def free_address(listen: str, former_port: int = 0) -> tuple[str, int]:
    """Without a port of its own, `listen` has the former one if that is free, or else any."""
    host, _, port = listen.partition(":")
    try:
        socket.create_server(address := (host, int(port or former_port))).close()
    except (OSError, OverflowError) as error:
        if former_port and not port:
            return free_address(listen)
        raise InputError(f"Cannot listen on {listen} ({error}). Give --listen an address of this machine.") from None
    return address


@contextmanager
def own_scheduler(path: Path, job: str, listen: str, heartbeat_seconds: float) -> Iterator[Scheduler]:
    """A resumed job keeps its credentials, and its port if that is free, so that copies of its file stay good."""
    check_json_version(path, FORMAT_VERSION)
    made = distributed.Security.temporary()
    file = JoinFile(job=job, certificate=made.tls_ca_file, key=made.tls_client_key)
    with suppress(InputError):
        old = JoinFile.read(path)
        if old.key and old.job == job and _is_private(path) and time.time() < old.made_at + _CREDENTIAL_SECONDS:
            file = old
    host, port = free_address(listen, file.port)
    options = {"security": file.security, "worker_ttl": heartbeat_seconds, "allowed_failures": 3}
    with running(Scheduler, host=host, port=port, **options) as scheduler:
        file.replace(machine=socket.gethostname(), host=scheduler.ip, port=scheduler.port).write(path)
        yield scheduler
    JoinFile(job=job).write(path)


def connect(address: str, security: distributed.Security | None = None) -> distributed.Client:
    try:
        return distributed.Client(address, security=security, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Cannot use the Dask scheduler at {address} ({error}). Check its address.") from None
