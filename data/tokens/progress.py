"""A progress bar on stderr that appears only if the work turns out to be slow."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

_QUIET_SECONDS = 1.5


@contextmanager
def token_progress(name: str, total: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, redirect_stdout=False)
    task = progress.add_task(f"Tokenizing {escape(name)}", total=total)
    show_from = time.monotonic() + _QUIET_SECONDS

    def advance(tokens: int) -> None:
        progress.advance(task, tokens)
        if console.is_interactive and time.monotonic() > show_from:
            progress.start()

    try:
        yield advance
    finally:
        if progress.live.is_started:
            progress.stop()
