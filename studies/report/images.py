"""Figures as SVG and PDF, which kaleido draws in a headless browser."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.files import atomic_path
from dropout_decay.studies.report.figure import EXPORT_WIDTH, Figure

IMAGE_FORMATS = ("svg", "pdf")


def write_images(figures: Mapping[Path, Figure]) -> None:
    """Each in the format of its path's suffix."""
    try:
        from kaleido import Kaleido, errors
    except ImportError as error:
        raise InputError("Exporting figures needs kaleido. Run: pip install 'dropout-decay[export]'") from error

    async def draw() -> None:
        # MathJax would come from the internet, and no label needs it.
        async with Kaleido(mathjax=False) as browser:
            for path, figure in figures.items():
                options = {"format": path.suffix[1:], "width": EXPORT_WIDTH}
                image = await browser.calc_fig(figure.plotly, opts=options)
                with atomic_path(path) as scratch:
                    scratch.write_bytes(image)

    try:
        # On a thread, because a notebook's own is already running an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, draw()).result()
    except (errors.ChromeNotFoundError, errors.BrowserFailedError) as error:
        raise InputError(
            "Exporting figures needs Chrome or Chromium, and none would start. Install one, set BROWSER_PATH, "
            "or save each figure from report.html."
        ) from error
