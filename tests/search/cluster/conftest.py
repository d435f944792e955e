import os
from contextlib import ExitStack
from itertools import count

import pytest

from dropout_decay import calibrate
from tests.search.cluster.support import HAS_POSTGRES, Command, running_postgres

# Long enough that a job can be caught in the act.
LONGER = {"trials": 16, "eval_batches": 48, "device": "cpu"}


@pytest.fixture(scope="session")
def postgres():
    if not (HAS_POSTGRES or os.environ.get("CI")):
        pytest.skip("PostgreSQL's server is not installed")
    with running_postgres() as server:
        yield server


@pytest.fixture
def start(tmp_path):
    """Start a command in the test's folder. Whatever is still running at the end is killed."""
    numbers = count()
    with ExitStack() as cleanup:
        yield lambda *arguments, **options: cleanup.enter_context(
            Command(tmp_path / f"command{next(numbers)}.log", *arguments, **options)
        )


@pytest.fixture(scope="session")
def longer(tiny):
    """A calibration's arguments, for a folder `out` and a cache of its own."""
    flags = [word for name, value in LONGER.items() for word in (f"--{name.replace('_', '-')}", value)]
    return ["calibrate", tiny, *flags, "--output-dir", "out", "--cache-dir", "cache"]


@pytest.fixture(scope="session")
def undisturbed(tiny, tmp_path_factory):
    """The output folder of that calibration, without workers."""
    places = {name: tmp_path_factory.mktemp(name) for name in ("output_dir", "cache_dir")}
    return calibrate(tiny, **LONGER, **places).output_dir
