import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The Trainer and the compiler collect garbage often, and would each time visit all that has been imported."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
