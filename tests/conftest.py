import os

import pytest
import torch
from hypothesis import settings

from dropout_decay import calibrate
from dropout_decay.cli.main import main
from tests.support import TINY_STUDY, made_up_text

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# Read when Triton is imported. Without a GPU its interpreter runs the kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Through the environment, so that the processes a test starts keep out of the user's cache too."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """A folder with three unrelated corpora, and a tiny study on the first that holds out the second."""
    folder = tmp_path_factory.mktemp("workspace")
    for seed, name in enumerate(("first", "second", "third")):
        (folder / f"{name}.txt").write_text(made_up_text(seed))
    (folder / "tiny.toml").write_text(TINY_STUDY)
    return folder


@pytest.fixture(scope="session")
def tiny(workspace):
    return workspace / "tiny.toml"


@pytest.fixture(scope="session")
def calibration(workspace, tiny):
    return calibrate(tiny, output_dir=workspace / "calibration", cache_dir=workspace / "cache", device="cpu")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder. Returns stdout, or stderr if it was expected to fail."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        found = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return call
