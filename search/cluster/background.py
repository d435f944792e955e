"""Calls that an interruption cannot cut in two, and that cannot keep a process from leaving."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Outcome = TypeVar("Outcome")
# What a process that is leaving allows a call that hangs.
SECONDS_TO_LEAVE = 5


def in_background(call: Callable[[], Outcome]) -> Future[Outcome]:
    """In a daemon thread, since Python waits at exit for an executor's."""

    def settle() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    future: Future[Outcome] = Future()
    threading.Thread(target=settle, daemon=True).start()
    return future
