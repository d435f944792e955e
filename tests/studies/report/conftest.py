import shutil

import pytest

from tests.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def calibrated(calibration, tmp_path):
    """A copy of a finished calibration's folder, which a test may spoil."""
    return shutil.copytree(calibration.output_dir, tmp_path / "calibrated")
