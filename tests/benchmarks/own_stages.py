"""The share of stages that a default search reuses, on the example whose function trains one stage at a time.

python tests/benchmarks/own_stages.py
"""

import runpy
import tempfile
from pathlib import Path

import torch

from dropout_decay import run_search

EXAMPLE = Path(__file__).parents[2] / "docs/examples/own_stages.py"


def main():
    torch.set_num_threads(1)
    cell = runpy.run_path(str(EXAMPLE))["cell"]
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            found = run_search(cells=[cell], seed=seed, output_dir=Path(folder, "out"), cache_dir=Path(folder, "cache"))
        total = found.stages_trained + found.stages_reused
        print(f"study seed {seed}: {found.stages_reused} of {total} stages reused, {found.stages_reused / total:.0%}")


if __name__ == "__main__":
    main()
