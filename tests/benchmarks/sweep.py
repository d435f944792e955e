"""How well does `fit` predict the best settings of a cell that it has not seen, on somebody else's sweep?

    python tests/benchmarks/sweep.py step_law.parquet
    python tests/benchmarks/sweep.py step_law.parquet --runs 12 --repeats 10

Each cell is left out in turn. Its regret is the loss of its recorded run nearest to the fitted settings, in
logarithms, above its best. With --runs, each of the other cells keeps only so many runs, drawn at random.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from dropout_decay import Stage, fit


def regret(table, cell, folder, n_runs, seed):
    own, others = table[table.cell == cell], table[table.cell != cell]
    (others.groupby("cell").sample(n_runs, random_state=seed) if n_runs else others).to_parquet(
        folder / "sweep.parquet"
    )
    formula = fit(folder / "sweep.parquet", folder / "formula.json").fitted
    wanted = formula.knob_values([Stage(*own.iloc[0][["params", "unique_tokens", "sampled_tokens"]], 1, 1)])
    distances = sum(np.log(own[name] / value) ** 2 for name, value in wanted.items())
    return 100 * (own.val_loss[distances.idxmin()] / own.val_loss.min() - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--runs", type=int)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    table, seeds = (
        pd.read_parquet(arguments.table),
        range(arguments.first_seed, arguments.first_seed + arguments.repeats),
    )
    with tempfile.TemporaryDirectory() as folder:
        found = [
            [regret(table, cell, Path(folder), arguments.runs, seed) for cell in table.cell.unique()] for seed in seeds
        ]
    print(json.dumps({"mean_regret_percent": np.mean(found), "by_repeat": np.mean(found, 1).round(3).tolist()}))


if __name__ == "__main__":
    main()
