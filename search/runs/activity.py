"""`activity.json`: what the job in a folder is doing now, for `status` to read without disturbing it."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import psutil
from pydantic import TypeAdapter

from dropout_decay.base.files import check_json_version, write_text

FILE_NAME = "activity.json"
FORMAT_VERSION = 1
_SECONDS_BETWEEN_WRITES = 2
_SILENT_SECONDS = 120

# A job that was killed cannot say so: it is "stopped" once its process is gone or it has long been silent.
State = Literal["running", "finished", "interrupted", "failed", "stopped"]


def process_name(pid: int | None = None) -> str:
    return f"{socket.gethostname()}:{pid or os.getpid()}"


def has_ended_here(name: str) -> bool:
    """Whether the process of that name was on this machine, and is gone."""
    host, _, pid = name.rpartition(":")
    try:
        return host == socket.gethostname() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError) as error:
        return isinstance(error, psutil.NoSuchProcess)


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    """HOST:PID"""
    device: str
    runs: int
    """In training now."""


@dataclass(frozen=True)
class Activity:
    state: State
    share_done: float | None = None
    seconds_left: float | None = None
    workers: list[WorkerStatus] = field(default_factory=list)
    process: str = field(default_factory=process_name)
    written_at: float = field(default_factory=time.time)


def read_activity(folder: Path) -> Activity | None:
    """None if the folder has no such record, or a damaged one: the next job writes it anew."""
    check_json_version(path := folder / FILE_NAME, FORMAT_VERSION)
    try:
        found = TypeAdapter(Activity).validate_json(path.read_bytes())
    except OSError, ValueError:
        return None
    is_gone = has_ended_here(found.process) or time.time() - found.written_at > _SILENT_SECONDS
    has_stopped = found.state == "running" and is_gone
    return replace(found, state="stopped", seconds_left=None, workers=[]) if has_stopped else found


@contextmanager
def reporting_activity(folder: Path, look: Callable[[], Activity]) -> Iterator[None]:
    def write(activity: Activity) -> None:
        with suppress(OSError):  # the job meets a full disk itself, and says so
            write_text(folder / FILE_NAME, json.dumps({"format_version": FORMAT_VERSION, **asdict(activity)}))

    def keep_writing() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_WRITES):
            write(look())

    has_ended, last = threading.Event(), Activity("finished", share_done=1.0)
    write(look())
    (writer := threading.Thread(target=keep_writing, daemon=True)).start()
    try:
        yield
    except BaseException as error:
        last = Activity("failed" if isinstance(error, Exception) else "interrupted", look().share_done)
        raise
    finally:
        has_ended.set()
        writer.join()
        write(replace(last, written_at=time.time()))
