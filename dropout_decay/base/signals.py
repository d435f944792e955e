"""SIGTERM as an interruption, so that a program that is asked to stop first saves what it has."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def leaving_on_sigterm() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise Terminated

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
