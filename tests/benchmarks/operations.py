"""Count the operations of a training step as MPS is given it: the plain kernels in float32, with the device's noise.

    python tests/benchmarks/operations.py

It counts on a CPU. Views and bare allocations launch nothing, so they are listed apart.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from dropout_decay import load_study
from tests.model.support import count_operations

if __name__ == "__main__":
    for model in ("2x4x64", "12x8x320"):
        for seeds in ([1, 1, 1, 1], [1, 2, 3, 4]):
            launched, others = count_operations(load_study("quick").protocol.replace(model=model), seeds)
            counts = {"launched": launched.total(), "views_and_allocations": others.total()}
            print(json.dumps({"model": model, "seeds": seeds, **counts}))
